"""A setup's latency against its batch, draw by draw, before any load is applied."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from bayes_sd.law import bends
from bayes_sd.law import latency as law
from bayes_sd.law.first_token import Delays, backlog, bunching_of
from bayes_sd.law.latency import COSTS, DRAFT_COSTS, TERM_OF_COST, Terms
from bayes_sd.law.load import in_flight_at
from bayes_sd.model.batch_cap import LARGEST_BATCH, cache_cap, scheduler_cap
from bayes_sd.model.findings import TWO_SPEEDS
from bayes_sd.model.hierarchy import NOISES
from bayes_sd.model.ideal import Ideal
from bayes_sd.model.measured_range import doublings_beyond
from bayes_sd.model.setups import Deployment, Setup
from bayes_sd.model.spread import Lengths
from bayes_sd.model.thresholds import Rules
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.acceptance import rounds_at
from bayes_sd.prediction.draws import DEFAULT_COUNT, Draws
from bayes_sd.prediction.feasibility import Feasibility
from bayes_sd.prediction.lengths import Requests, requests_of
from bayes_sd.prediction.lost_hits import PROMPT, with_lost_hits

# Two points for each doubling. The law is a straight line between them.
BATCHES = 2.0 ** (np.arange(2 * np.log2(LARGEST_BATCH) + 1) / 2)
# Past the measured range of a column: the `[extrapolation]` prior of each slowdown that may drift.
_BEYOND = {
    "k": dict.fromkeys(("c1_draft", "c2_draft"), "k"),
    "input_tokens": dict.fromkeys(("c1_prefill", "c2_prompt", "c2_decode", "c2_context"), "lengths_c2")
    | {"c1_verify": "lengths_c1"},
    "output_tokens": dict.fromkeys(("c2_decode", "c2_context"), "lengths_c2") | {"c1_verify": "lengths_c1"},
}
# More work is never quicker, so only the costs that grow with a column anyway may drift down.
_GROW_WITH = {"k": ("c1_draft", "c2_draft"), "input_tokens": ("c2_prompt",), "output_tokens": ()}
_TWO_SPEEDS_SCALE = 0.4  # of the gap between them: its 90% band then covers both


@dataclass(frozen=True)
class Curve:
    """`latency` and `c2_prefill` are BATCHES × draws. The other arrays have one value for each draw."""

    setup: Setup
    labels: tuple[str, ...]  # of the setup, or of each that was `joined`
    new_run: bool
    rules: Rules
    ideal: Ideal
    latency: np.ndarray
    cap: np.ndarray  # the server's own, in requests
    saturation: np.ndarray  # how much slower than `latency` a server is while requests queue
    unheld: np.ndarray  # the seconds of `latency` in which a request takes none of what sets the cap
    fits: bool | np.ndarray  # whether the server starts and takes the requests
    rounds: np.ndarray
    rounds_cv2: np.ndarray
    c1_prefill: np.ndarray
    c2_prefill: np.ndarray  # of one prompt
    least_ttft: law.Array  # at the hardware's limit
    least_decoding: np.ndarray
    pool_service: np.ndarray  # the seconds for which a prompt holds a rank of a separate prefill pool, or 0
    chunks: float  # the uncached prompt over the token budget
    in_step: bool | np.ndarray  # whether all requests take equally many rounds
    delays: Delays
    lengths: Lengths
    queued_cv: law.Array  # see `Requests`
    slowness: law.Array  # the noise of a new run and server start, as a factor in `latency`
    ttft_noise: dict[bool, np.ndarray]  # a factor, by whether requests start together

    def at(self, batch: np.ndarray, values: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Latency or other `values`, and the slope in the batch. The last axis of `batch` is the draws."""
        values = self.latency if values is None else values
        below = np.clip((2 * np.log2(batch)).astype(np.intp), 0, len(BATCHES) - 2)
        cells = below * len(self.cap) + np.arange(len(self.cap))
        low, start = values.take(cells), BATCHES[below]
        slope = (values.take(cells + len(self.cap)) - low) / (start * (2**0.5 - 1))
        return low + slope * (batch - start), slope

    def with_backlog(self, gaps: float) -> "Curve":
        """As open-loop arrivals of this `variability` meet it. The capacity is still the plain curve's."""
        if self.setup.server.pools:
            return self
        in_flight, bunching = in_flight_at(BATCHES, gaps)[:, None], bunching_of(gaps, self.queued_cv)
        # The likelihood's noise is on the whole latency, so a slow run's backlog is slow too.
        prefill = self.slowness * self.c2_prefill
        found = backlog(np, self.latency, in_flight, prefill, self.rounds, bunching)
        found += self.ideal.further_prompts(in_flight, gaps) * prefill
        return replace(self, latency=self.latency + found)


def joined(curves: Sequence[Curve]) -> Curve:
    """Curves of one deployment and the same requests, with their draws end to end.

    With few draws NumPy's calls cost more than its arithmetic, so one wide curve is quicker than many.
    """
    first, count = curves[0], len(curves[0].cap)

    def end_to_end(*values: Any) -> Any:
        if isinstance(values[0], dict):
            return {key: end_to_end(*(value[key] for value in values)) for key in values[0]}
        if hasattr(values[0], "_fields"):
            return type(values[0])(*map(end_to_end, *values))
        return np.concatenate(values, axis=-1) if np.shape(values[0])[-1:] == (count,) else values[0]

    own: dict[str, Any] = {
        "labels": tuple(curve.labels[0] for curve in curves),
        **{
            name: np.repeat([vars(one)[name] for one in curves], count)
            for name in ("fits", "chunks", "in_step", "least_ttft")
        },
    }
    rest = {
        name: end_to_end(*(vars(curve)[name] for curve in curves)) for name in vars(first).keys() - own.keys()
    }
    return Curve(**own, **rest)


class Curves:
    """Makes curves from one posterior, keeping what setups share."""

    def __init__(self, posterior: Posterior, count: int = DEFAULT_COUNT, *, ties: bool = True) -> None:
        self.posterior, self.draws = posterior, Draws(posterior, count, ties=ties)
        self.ideal, self.feasibility = Ideal(posterior.priors, posterior.law), Feasibility(posterior)
        self._bend, self._noise = cache(self._find_bend), cache(self._find_noise)
        self._factor = cache(self._find_factor)

    def curve(self, setup: Setup, *, new_run: bool = True) -> Curve:
        """With `new_run`, it also holds what differs between one server start and run and the next."""
        target, requests = setup.deployment, self.requests(setup)
        costed, (rounds, rounds_cv2) = requests.costed, self.rounds(requests.costed, new_run=new_run)
        quiet = dict.fromkeys((False, True), np.ones_like(rounds))
        label = self.draws.tied(setup).server_label
        factor, load_error, ttft_noise = self._noise(target, label) if new_run else (1.0, 1.0, quiet)
        limit, excess = self.terms(costed, self.slowdowns(costed), rounds)
        prompts, nothing = self.ideal.prompts([setup], BATCHES)[:, None], Terms(0.0, 0.0, 0.0, 0.0)
        latency = factor * self.latency(setup, limit, excess, rounds, load_error)
        # Not even a lucky run beats the hardware.
        latency = _never_falling(np.maximum(latency, law.latency(limit, nothing, prompts, rounds)))
        cap, is_budgets, recomputed = self._cap(costed, rounds)
        c1_prefill, c2_prefill = (
            (limit.c1_prefill + excess.c1_prefill)[0],
            (limit.prefills + excess.prefills) / prompts,
        )
        priors = self.posterior.priors
        curve = Curve(
            setup=setup,
            labels=(label,),
            new_run=new_run,
            rules=self.posterior.rules,
            ideal=self.ideal,
            latency=latency,
            cap=cap,
            saturation=self._factor("saturation", target),
            fits=self.feasibility.refusal(setup) is None,
            rounds=rounds,
            rounds_cv2=rounds_cv2,
            c1_prefill=c1_prefill,
            # A request takes none of the token budget before its prefill.
            unheld=is_budgets * np.minimum(c1_prefill, latency[0] / 2),
            c2_prefill=c2_prefill,
            least_ttft=float(limit.c1_prefill[0, 0] + limit.prefills[0, 0]),
            least_decoding=rounds * (limit.fixed + limit.load)[0],
            pool_service=c2_prefill[0] * (self.ideal.pool_service([costed]) if setup.server.pools else 0.0),
            chunks=setup.uncached
            / max(setup.server.token_budget, self.token_budget(setup))
            * (not setup.server.pools),
            in_step=costed.stays_in_step,
            delays=Delays(
                *(priors.median(f"ttft.{name}") * self._factor(name, target) for name in Delays._fields)
            ),
            lengths=requests.lengths,
            queued_cv=requests.queued_cv,
            slowness=factor,
            ttft_noise=ttft_noise,
        )
        if not np.any(recomputed) or setup.server.pools:
            return curve
        prefilling = np.minimum(cap * curve.at(cap, curve.c2_prefill)[0] / curve.at(cap)[0], 1.0)
        return replace(curve, saturation=curve.saturation * (1 + recomputed * prefilling))

    def requests(self, setup: Setup) -> Requests:
        return requests_of(self.posterior, self.draws, self.ideal, setup)

    def token_budget(self, setup: Setup) -> float:
        """What the deployment's runs needed beyond the default, or 0."""
        return float(self.posterior.measured_range["token_budget"].get(setup.deployment.label, 0.0))

    def _cap(self, setup: Setup, rounds: np.ndarray) -> tuple[np.ndarray, np.ndarray, law.Array]:
        """The batch cap, whether the token budget sets it, and the prefills that a full cache repeats."""
        target, rules = setup.deployment, self.posterior.rules
        limits, shared = self.draws.limits(target), rules.shared_prefix
        by_scheduler, by_budget = scheduler_cap(setup, limits, rounds, self.token_budget(setup))
        by_cache = cache_cap(
            setup, limits, 2 * shared * self.draws.uniform("shared prefix") if setup.hits else 0.0
        )
        preempted: law.Array = 0.0
        # Where a run filled the server, its cap and `saturation` were measured.
        if target.label not in self.posterior.measured_range["filled"]:
            sd = self.posterior.priors.median("extrapolation.full_cache")
            luck = np.exp(sd * self.draws.normal(f"full_cache[{target.label}]"))
            by_cache = np.clip(by_cache * luck, 1, LARGEST_BATCH)
            # vLLM admits until the cache is full. The running requests then grow, and push the newest out.
            usual = rules.preempted * setup.output_tokens / setup.request_tokens * (by_cache < by_scheduler)
            preempted = usual * 2 * self.draws.uniform(f"preempted[{target.label}]")
        return np.minimum(by_cache, by_scheduler), by_budget & (by_scheduler < by_cache), preempted

    def slowdowns(self, setup: Setup, *, beyond: bool = True) -> np.ndarray:
        """Costs × draws.

        `beyond` adds uncertainty, the further the setup's k and lengths are from the measured ones, and the
        prefix hits that its drafter may cost.
        """
        target, measured_range, priors = (
            setup.deployment,
            self.posterior.measured_range,
            self.posterior.priors,
        )
        found = np.zeros((len(COSTS), self.draws.count))
        for row, name in enumerate(COSTS):
            if owner := setup.drafter if name in DRAFT_COSTS else target:
                found[row] = self._factor(name, owner)
        if not beyond:
            return found
        for column, drifting in _BEYOND.items():
            for name, prior in (
                drifting.items() if (distance := doublings_beyond(measured_range, setup, column)) else ()
            ):
                drift = self.draws.normal(f"{name} beyond the {column} of {target.label}")
                drift = drift if name in _GROW_WITH[column] else np.maximum(drift, 0.0)
                found[COSTS.index(name)] *= np.exp(distance * priors.median(f"extrapolation.{prior}") * drift)
        measured = {record["workload"].lower() for record in measured_range["workloads"]}
        if target.expert_share and measured and setup.workload.lower() not in measured:
            luck = self.draws.normal(f"experts of {target.model} on {setup.workload}")
            found[COSTS.index("c1_expert")] *= np.exp(priors.median("extrapolation.experts") * luck)
        found[PROMPT] = with_lost_hits(self.draws, self.ideal, setup, found[PROMPT])
        return found

    def terms(
        self, setup: Setup, slowdowns: np.ndarray, rounds: np.ndarray, paid: law.Array = 1.0
    ) -> tuple[Terms, Terms]:
        """The limit and the excess, as BATCHES × draws. `paid` picks some of the costs."""
        limit, excess = self.ideal.at([setup], BATCHES, float(rounds.mean()), self.token_budget(setup))
        chosen = TERM_OF_COST.T * paid
        return Terms(*(chosen @ limit.T)[..., None]), Terms(*((chosen[:, None] * excess) @ slowdowns))

    def latency(
        self, setup: Setup, limit: Terms, excess: Terms, rounds: np.ndarray, load_error: law.Array = 1.0
    ) -> np.ndarray:
        """BATCHES × draws."""
        prompts, bend = self.ideal.prompts([setup], BATCHES)[:, None], self._bend(setup.deployment, setup.k)
        return self._past_the_runs(setup, law.latency(limit, excess, prompts, rounds, bend, load_error))

    def _past_the_runs(self, setup: Setup, latency: np.ndarray) -> np.ndarray:
        """The slope at the largest measured batch is a local one, so the rise beyond it is less certain."""
        ranges, target = self.posterior.measured_range["ranges"], setup.deployment.label
        if self.posterior.runs.empty or target not in ranges:
            return latency
        edge = np.searchsorted(BATCHES[:-1], ranges.get(setup.label, ranges[target])["batch"][1])
        luck = self.posterior.rules.beyond_batch_sd * self.draws.normal(f"load beyond the runs of {target}")
        latency[edge:] = latency[edge] + (latency[edge:] - latency[edge]) * np.exp(luck)
        return latency

    def rounds(self, setup: Setup, *, new_run: bool = False) -> tuple[np.ndarray, np.ndarray]:
        return rounds_at(self.draws, setup, new_run=new_run)

    def _find_factor(self, term: str, owner: Any) -> np.ndarray:
        return np.exp(self.draws.log_slowdown(term, owner))

    def _find_bend(self, target: Deployment, k: int) -> np.ndarray:
        steps = [self.draws.log_slowdown(name, target) for name in bends.BENDS]
        return np.exp(bends.steps_to(BATCHES * (k + 1)) @ steps)

    def _find_noise(
        self, target: Deployment, label: str
    ) -> tuple[np.ndarray, np.ndarray, dict[bool, np.ndarray]]:
        """Factors on the latency, on its load, and on TTFT by whether requests start together."""
        draws, rules = self.draws, self.posterior.rules
        gaps = [
            _TWO_SPEEDS_SCALE * math.log(one.figures["ratio"])
            for one in self.posterior.findings
            if one.cause == TWO_SPEEDS and one.deployment == target.label
        ]

        def error(name: str, *others: float) -> np.ndarray:
            scale = np.hypot(draws.noise_scale(name, target), math.hypot(*others))
            return scale * (draws.noise if name in NOISES else draws.normal)(f"{name} of {label}")

        ttft_noise = {
            together: np.exp(error("ttft", sd, *gaps))
            for together, sd in ((False, rules.ttft_sd), (True, rules.closed_ttft_sd))
        }
        return np.exp(error("run") + error("sweep", *gaps)), np.exp(error("sweep_c2")), ttft_noise


def _never_falling(latency: np.ndarray) -> np.ndarray:
    """A bend can outweigh a step of load. `accumulate` is slow along this axis."""
    for row in range(1, len(latency)):
        np.maximum(latency[row - 1], latency[row], out=latency[row])
    return latency

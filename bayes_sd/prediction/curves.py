"""A setup's latency against its batch, draw by draw, before any load is applied."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from bayes_sd.draws import DEFAULT_COUNT, Draws
from bayes_sd.law import bends
from bayes_sd.law import latency as law
from bayes_sd.law.first_token import Delays, backlog, bunching_of
from bayes_sd.law.load import in_flight_at
from bayes_sd.law.rounds import moments, rounds_for, rounds_variance, survival_of
from bayes_sd.model.batch_cap import LARGEST_BATCH, cache_cap, scheduler_cap
from bayes_sd.model.cost_terms import COST_TERMS, work_of
from bayes_sd.model.hierarchy import SWEEP_ERRORS
from bayes_sd.model.reach import doublings_beyond, largest_batch
from bayes_sd.model.setups import Deployment, Drafter, Setup
from bayes_sd.model.spread import Lengths
from bayes_sd.model.thresholds import Rules
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.acceptance_origin import published_for
from bayes_sd.prediction.feasibility import Feasibility
from bayes_sd.prediction.lengths import Requests, requests_of

# Two points for each doubling. The law is a straight line between them.
BATCHES = 2.0 ** (np.arange(2 * np.log2(LARGEST_BATCH) + 1) / 2)
_NOISES = ("run", "ttft", *SWEEP_ERRORS)
_TINY = 1e-9
_LEAST_CHANCE = 1e-4  # keeps the logit of a stated 0 or 1 finite


@dataclass(frozen=True)
class Curve:
    """`latency` is BATCHES × draws. The other arrays have one value for each draw."""

    setup: Setup
    labels: tuple[str, ...]  # of the setup, or of each that was `joined`
    new_run: bool
    rules: Rules
    latency: np.ndarray
    cap: np.ndarray  # the server's own, in requests
    saturation: np.ndarray  # how much slower than `latency` a server is while requests queue
    fits: bool | np.ndarray  # whether the server starts and takes the requests
    rounds: np.ndarray
    rounds_cv2: np.ndarray
    c1_prefill: np.ndarray
    c2_prefill: np.ndarray
    chunks: float  # the uncached prompt over the token budget
    delays: Delays
    lengths: Lengths
    queued_cv: law.Array  # see `Requests`
    slowness: law.Array  # the noise of a new run and server start, as a factor in `latency`
    stretch: np.ndarray  # the factor by which `latency` has a lone request's prefill longer than TTFT does
    ttft_noise: dict[bool, np.ndarray]  # a factor, by whether requests start together

    def at(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Latency, and its slope in the batch. The last axis of `batch` is the draws."""
        below = np.clip((2 * np.log2(batch)).astype(np.intp), 0, len(BATCHES) - 2)
        cells = below * len(self.cap) + np.arange(len(self.cap))
        low, start = self.latency.take(cells), BATCHES[below]
        slope = (self.latency.take(cells + len(self.cap)) - low) / (start * (2**0.5 - 1))
        return low + slope * (batch - start), slope

    def with_backlog(self, gaps: float) -> "Curve":
        """As open-loop arrivals of this `variability` meet it. The capacity is still the plain curve's."""
        if not gaps or not self.rules.backlog:
            return self
        in_flight, bunching = in_flight_at(BATCHES, gaps)[:, None], bunching_of(gaps, self.queued_cv)
        # The likelihood's noise is on the whole latency, so a slow run's backlog is slow too.
        found = backlog(np, self.latency, in_flight, self.slowness * self.c2_prefill, self.rounds, bunching)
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
        "fits": np.repeat([curve.fits for curve in curves], count),
        "chunks": np.repeat([curve.chunks for curve in curves], count),
    }
    rest = {
        name: end_to_end(*(vars(curve)[name] for curve in curves)) for name in vars(first).keys() - own.keys()
    }
    return Curve(**own, **rest)


class Curves:
    """Makes curves from one posterior, keeping what setups share."""

    def __init__(self, posterior: Posterior, count: int = DEFAULT_COUNT) -> None:
        self.posterior, self.draws = posterior, Draws(posterior, count)
        self._hierarchy = self.draws.hierarchy
        self._cost, self._server = cache(self._find_cost), cache(self._find_server)
        self._walk, self._bend = cache(self._find_walk), cache(self._find_bend)
        self._noise = cache(self._find_noise)
        self._offset = cache(self._find_offset)
        self._limits = cache(self.draws.limits)
        self.feasibility = Feasibility(posterior)

    def curve(self, setup: Setup, *, new_run: bool = True) -> Curve:
        """With `new_run`, it also holds what differs between one server start and run and the next."""
        target, requests = setup.deployment, self.requests(setup)
        costed, server = requests.costed, self._server(target)
        costs, (rounds, rounds_cv2) = self.costs(costed), self.rounds(costed, new_run=new_run)
        parts, quiet = self.terms(costed, costs, rounds), dict.fromkeys((False, True), np.ones_like(rounds))
        factor, c2_factor, ttft_noise = (
            self._noise(target, setup.server_label) if new_run else (1.0, 1.0, quiet)
        )
        latency = _never_falling(self.latency(costed, parts, c2_factor) * factor)
        cap, recomputed = self._cap(costed, rounds)
        curve = Curve(
            setup=setup,
            labels=(setup.server_label,),
            new_run=new_run,
            rules=self.posterior.rules,
            latency=latency,
            cap=cap,
            saturation=server["saturation"],
            fits=self.feasibility.refusal(setup) is None,
            rounds=rounds,
            rounds_cv2=rounds_cv2,
            c1_prefill=costs.c1_prefill,
            c2_prefill=parts.c2_prefill,
            chunks=setup.uncached / max(setup.server.token_budget, self.token_budget(setup)),
            delays=Delays(*(server[name] for name in Delays._fields)),
            lengths=requests.lengths,
            queued_cv=requests.queued_cv,
            slowness=factor,
            stretch=factor * self._offset("batch", 1, target)[0],
            ttft_noise=ttft_noise,
        )
        if not np.any(recomputed):
            return curve
        prefilling = np.minimum(cap * parts.c2_prefill / curve.at(cap)[0], 1.0)
        return replace(curve, saturation=curve.saturation * (1 + recomputed * prefilling))

    def requests(self, setup: Setup) -> Requests:
        return requests_of(self.posterior, self.draws, setup)

    def token_budget(self, setup: Setup) -> float:
        """What the deployment's runs needed beyond the default, or 0."""
        return float(self.posterior.reach["token_budget"].get(setup.deployment.label, 0.0))

    def _cap(self, setup: Setup, rounds: np.ndarray) -> tuple[np.ndarray, law.Array]:
        """The batch cap, and the prefills that a full cache repeats for each request that it admits."""
        target, rules = setup.deployment, self.posterior.rules
        limits, shared = self._limits(target), rules.shared_prefix
        by_scheduler = scheduler_cap(setup, limits, rounds, self.token_budget(setup))
        by_cache = cache_cap(
            setup, limits, 2 * shared * self.draws.uniform("shared prefix") if setup.hits else 0.0
        )
        if target.label in self.posterior.reach["filled"]:  # its cap and `saturation` were measured
            return np.minimum(by_cache, by_scheduler), 0.0
        doubt = self.posterior.priors.median("extrapolation.full_cache")
        by_cache = np.clip(
            by_cache * np.exp(doubt * self.draws.normal(f"full_cache[{target.label}]")), 1, LARGEST_BATCH
        )
        # vLLM admits until the cache is full. The running requests then grow, and push the newest out.
        preempted = rules.preempted * setup.output_tokens / setup.request_tokens * (by_cache < by_scheduler)
        return np.minimum(by_cache, by_scheduler), preempted * 2 * self.draws.uniform(
            f"preempted[{target.label}]"
        )

    def costs(self, setup: Setup) -> law.Costs:
        """With more doubt the further the setup's k and lengths are from the measured ones."""
        target, reach, priors = setup.deployment, self.posterior.reach, self.posterior.priors
        costs = {}
        for name, term in COST_TERMS.items():
            owner = target if term.owner == "deployment" else setup.drafter
            costs[name] = self._cost(name, owner)
            for column, (prior, shared_with) in term.beyond.items():
                if owner and (distance := doublings_beyond(reach, setup, column)):
                    drift = self.draws.normal(f"beyond_{column}_{shared_with}[{target.label}]")
                    # More work is never quicker, so only a cost that grows with it anyway may drift down.
                    drift = drift if column == term.grows_with else np.maximum(drift, 0.0)
                    costs[name] = costs[name] * np.exp(
                        distance * priors.median(f"extrapolation.{prior}") * drift
                    )
        measured = {record["workload"].lower() for record in reach["workloads"]}
        if measured and setup.workload.lower() not in measured and "extrapolation.experts" in priors.entries:
            luck = self.draws.normal(f"beyond_experts[{target.model}, {setup.workload}]")
            costs["c1_expert"] = costs["c1_expert"] * np.exp(priors.median("extrapolation.experts") * luck)
        return law.Costs(**costs)

    def terms(self, setup: Setup, costs: law.Costs, rounds: np.ndarray) -> law.Terms:
        """`c1` is BATCHES × draws: it has offsets, and grows with the coverage of any experts."""
        target, tokens = setup.deployment, setup.k + 1
        is_text = self._hierarchy.routes_text(setup)
        variety = np.exp(self.draws.quantity(self._hierarchy.variety(target))) if is_text else 1.0
        coverage = (
            law.expert_coverage(target.expert_share, BATCHES[:, None] * tokens, variety)
            if target.expert_share
            else 0.0
        )
        return law.terms(costs, work_of(setup), rounds, coverage, self._offset("tokens", tokens, target))

    def latency(self, setup: Setup, parts: law.Terms, c2_factor: np.ndarray | float = 1.0) -> np.ndarray:
        """BATCHES × draws."""
        target = setup.deployment
        bent = self._bend("batch", 1, target), self._bend("tokens", setup.k + 1, target)
        smooth = law.latency(parts, BATCHES[:, None] * c2_factor, *bent, c2_factor * bent[0][0])
        # The slope at the edge of the runs is a local one, however many runs there are.
        edge = np.clip(2 * np.log2(largest_batch(self.posterior.reach, setup)), 0, len(BATCHES) - 1 - _TINY)
        at_edge = smooth[int(edge)] + edge % 1 * (smooth[int(edge) + 1] - smooth[int(edge)])
        doubt = self.posterior.priors.median("extrapolation.batch") * self.draws.normal(
            f"beyond_batch[{target.label}]"
        )
        smooth[int(edge) + 1 :] += (smooth[int(edge) + 1 :] - at_edge) * np.expm1(doubt)
        return smooth * self._offset("batch", 1, target)

    def survival(self, setup: Setup, *, new_run: bool = False) -> np.ndarray:
        """The share of all steps that accept each position: k values if they are stated, else k × draws."""
        survival = setup.stated_survival()
        if survival is not None and not (setup.looks_up and setup.acceptance_is_measured):
            return survival
        hierarchy, draws = self._hierarchy, self.draws
        shift = (
            np.exp(draws.quantity(hierarchy.acceptance_noise(setup)))
            * draws.noise(f"acceptance[{setup.server_label}]")
            * new_run
        ) - self._acceptance_fall(setup)
        if survival is None:
            published = published_for(self.posterior, setup)
            logits = [draws.quantity(hierarchy.acceptance(at + 1, setup, published)) for at in range(setup.k)]
            survival = survival_of(np, _continued(setup, np.array(logits) + shift))
        hit = _logistic(draws.quantity(hierarchy.hit(setup)) + shift) if setup.looks_up else 1.0
        return survival.reshape(setup.k, -1) * hit

    def rounds(self, setup: Setup, *, new_run: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """A request's expected rounds, and their squared coefficient of variation between requests."""
        survival = self.survival(setup, new_run=new_run)
        rounds = rounds_for(setup.decoded, survival, fixed_length=setup.fixed_length) * np.ones(
            self.draws.count
        )
        return rounds, rounds_variance(setup.decoded, *moments(survival)) / np.maximum(rounds, 1) ** 2

    def _acceptance_fall(self, setup: Setup) -> law.Array:
        """Of the logit, for prompts beyond those that the drafter was measured on. Shorter ones may gain."""
        assert setup.drafter is not None
        posterior, rules, drafter = self.posterior, self.posterior.rules, setup.drafter
        low, high = posterior.reach["ranges"].get(drafter.label, {}).get("input_tokens", (0, 0))
        luck, fall = self.draws.normal(f"beyond_acceptance[{setup.acceptance_group}]"), 0.0
        if high and not low <= setup.input_tokens <= high:
            distance = math.log2(setup.input_tokens / np.clip(setup.input_tokens, low, high))
            fall = distance * posterior.priors.median("extrapolation.acceptance") * np.maximum(luck, 0.0)
        trained = (drafter.entry and drafter.entry.context) or rules.trained_prompt
        if (distance := math.log2(setup.input_tokens / max(high, trained))) > 0:
            like_target = drafter.traits.whole_model or setup.looks_up or drafter.method.endswith("mtp")
            scale = posterior.priors.median("extrapolation.untrained") * (
                rules.long_context_drafter if like_target else 1
            )
            fall = fall + distance * scale * np.maximum(luck + rules.untrained_lean, 0.0)
        return fall

    def _find_cost(self, name: str, owner: Deployment | Drafter | None) -> np.ndarray:
        if owner is None or not COST_TERMS[name].work(owner):
            return np.zeros(self.draws.count)
        quantity = self._hierarchy.cost(name, owner)
        cost = np.exp(self.draws.quantity(quantity))
        if name == "c1_verify" and isinstance(owner, Deployment) and not self.draws.was_fitted(quantity.name):
            return _at_least(cost, self._least_verify(owner))
        return cost

    def _least_verify(self, target: Deployment) -> float:
        """Physics bounds a round, but a model's own runs overrule what its size is taken to be."""
        posterior = self.posterior
        has_runs = len(posterior.runs) and any(
            parts["model"] == target.model for parts in posterior.reach["deployments"].values()
        )
        if has_runs or target.expert_share or target.memory_bytes is None:
            return 0.0
        return posterior.rules.least_verify * COST_TERMS["c1_verify"].work(target)["memory"]

    def _find_walk(self, walk: str, target: Deployment) -> tuple[np.ndarray, np.ndarray]:
        """Slopes and intercepts, as knots × draws."""
        knots = bends.SLOPE_KNOTS[walk]
        changes = [self._slope_change(walk, step, target) for step in range(knots - 1)]
        slopes, intercepts = bends.stretches(np, np.transpose(changes), bends.walk_over(walk, knots))
        return slopes.T.copy(), intercepts.T.copy()

    def _slope_change(self, walk: str, step: int, target: Deployment) -> np.ndarray:
        """Amortising has an end, so a falling trend is not carried to sizes that no server was seen at."""
        quantity = self._hierarchy.slope_change(walk, step, target)
        change, ((shared, _), (drift, _)) = self.draws.quantity(quantity), quantity.effects
        if any(map(self.draws.was_fitted, (quantity.name, shared.name))):
            return change
        return change - np.minimum(self.draws.effect(drift), 0.0)

    def _find_bend(self, walk: str, per_request: int, target: Deployment) -> np.ndarray:
        (slopes, intercepts), sizes = self._walk(walk, target), BATCHES * per_request
        stretch = bends.stretch_of(walk, sizes)
        return bends.bend(slopes[stretch], intercepts[stretch], sizes[:, None])

    def _find_offset(self, walk: str, per_request: int, target: Deployment) -> np.ndarray:
        knots = range(bends.OFFSET_KNOTS)
        offsets = np.exp(
            [self.draws.quantity(self._hierarchy.knot_offset(walk, knot, target)) for knot in knots]
        )
        knot, fraction = bends.offset_below(BATCHES * per_request)
        return bends.between(offsets[knot], offsets[knot + 1], fraction[:, None])

    def _find_server(self, target: Deployment) -> dict[str, np.ndarray]:
        hierarchy = self._hierarchy
        quantities = {name: hierarchy.ttft(name, target) for name in Delays._fields}
        quantities |= {name: hierarchy.noise(name, target) for name in _NOISES}
        quantities["saturation"] = hierarchy.saturation(target)
        return {name: np.exp(self.draws.quantity(quantity)) for name, quantity in quantities.items()}

    def _find_noise(
        self, target: Deployment, label: str
    ) -> tuple[np.ndarray, np.ndarray, dict[bool, np.ndarray]]:
        server = self._server(target)
        run, ttft, sweep, c2 = (self.draws.noise(f"{name}[{label}]") for name in _NOISES)
        doubts = {False: self.posterior.rules.ttft_sd, True: self.posterior.rules.closed_ttft_sd}
        ttft_noise = {
            together: np.exp(np.hypot(server["ttft"], doubt) * ttft) for together, doubt in doubts.items()
        }
        whole = np.exp(server["run"] * (run + server["sweep"] * sweep))
        return whole, np.exp(server["run"] * server["sweep_c2"] * c2), ttft_noise


def _at_least(draws: np.ndarray, least: float) -> np.ndarray:
    """Their distribution given that they are over `least`. Each keeps its rank, and so what it shares."""
    possible = np.sort(draws[draws >= least])
    if len(possible) in (0, len(draws)):
        return np.maximum(draws, least)
    ranks = draws.argsort().argsort()
    return np.interp(ranks, np.linspace(0, len(draws) - 1, len(possible)), possible)


def _never_falling(latency: np.ndarray) -> np.ndarray:
    """A knot's offset can outweigh a step of load. Such a dip is levelled from both sides."""
    rising, from_above = latency.copy(), latency.copy()
    for row in range(1, len(latency)):  # `accumulate` is slow along this axis
        np.maximum(rising[row - 1], rising[row], out=rising[row])
        np.minimum(from_above[-row], from_above[-row - 1], out=from_above[-row - 1])
    return (rising + from_above) / 2


def _continued(setup: Setup, logits: np.ndarray) -> np.ndarray:
    """Acceptance at each position. The fitted curve goes on from the last that the setup states."""
    survival = np.array(setup.acceptance_by_position.split(), dtype=float)
    if not len(survival):
        return _logistic(logits)
    stated = np.clip(survival / np.maximum([1.0, *survival[:-1]], _TINY), _LEAST_CHANCE, 1 - _LEAST_CHANCE)
    chances = _logistic(logits - logits[len(stated) - 1] + np.log(stated[-1] / (1 - stated[-1])))
    chances[: len(stated)] = stated[:, None]
    return chances


def _logistic(logit: np.ndarray) -> np.ndarray:
    return np.maximum((1 + np.tanh(logit / 2)) / 2, _TINY)

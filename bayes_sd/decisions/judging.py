"""A setup under the user's demand.

SLOs are judged on what is `promised`, which includes the noise of a new run. Speed is compared on what is
`believed`, which leaves that noise out.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from bayes_sd.decisions.candidates import Demand
from bayes_sd.decisions.slo import SLO
from bayes_sd.errors import InputError
from bayes_sd.model.findings import CLIENT_LIMIT
from bayes_sd.model.setups import Setup
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.bands import finished_rate
from bayes_sd.prediction.curves import Curve, joined
from bayes_sd.prediction.draws import DEFAULT_COUNT
from bayes_sd.prediction.outcome import Load, Outcome, Predictor, capacity
from bayes_sd.prediction.replay import Replay, Replayed
from bayes_sd.runs.load_profile import Profile

LEAST_DRAWS, MOST_DRAWS = 100, 20_000
_ALPHA_STEPS = 5
# A chance within so many standard errors of the confidence is worked out again, from so many times the draws.
_CLOSE, _FINER = 2.5, 4
_SAME_RATE, _SETTLING_STEPS = 1.001, 5
# Any overload is further from an SLO than any finite latency.
_OVERLOAD_STRAIN = 1e9
# The curves that are kept for the next question hold so many draws together, and the replays so many.
_CURVE_DRAWS, _REPLAY_DRAWS = 128_000, 16_000
# Shares of a rate to fall back to: a hair below it, against rounding, and then further and further.
_LOWER_RATES = 1 - np.array([1e-9, *np.geomspace(1e-3, 0.9, 24)])
# The search for a limit cuts its interval into parts, several times. With few draws a rough one will do.
_ROUGH_SEARCH, _EXACT_SEARCH = (8, 2), (2, 12)

type Served = Outcome | Replayed


class Steady(NamedTuple):
    """A replica under a load that does not change."""

    predictor: Predictor
    curve: Curve

    def __call__(self, load: Load) -> Outcome:
        return Outcome(self.predictor, self.curve, load)


type Server = Steady | Replay


class _CachingPredictor(Predictor):
    """An answer comes back to the same few setups again and again."""

    def __init__(self, posterior: Posterior, draws: int) -> None:
        super().__init__(posterior, draws)
        self._kept = lru_cache(_CURVE_DRAWS // draws)(super().curve)

    def curve(self, setup: Setup, *, new_run: bool = True) -> Curve:
        return self._kept(setup, new_run=new_run)

    @cached_property
    def client_limits(self) -> dict[str, float]:
        runs, findings = self.posterior.runs, self.posterior.findings
        if runs.empty or not (held := {one.deployment for one in findings if one.cause == CLIENT_LIMIT}):
            return {}
        labels = np.array([setup.deployment.label for setup in self.posterior.setups(runs)])
        return {label: runs.achieved_rps[labels == label].max() for label in held}


type Predictors = Callable[[int], _CachingPredictor]


def predictors_for(posterior: Posterior) -> Predictors:
    """One for each number of draws, which all the judges of a question share."""
    return cache(partial(_CachingPredictor, posterior))


class Judge:
    def __init__(self, predictors: Predictors, demand: Demand, slos: Sequence[SLO], draws: int) -> None:
        if not isinstance(draws, int) or not LEAST_DRAWS <= draws <= MOST_DRAWS:
            raise InputError(
                f"draws must be a whole number from {LEAST_DRAWS} to {MOST_DRAWS:,}, not {draws!r}"
            )
        self._predictors, self.demand, self.slos, self.draws = predictors, demand, slos, draws
        self.predictor = predictors(draws)
        self.posterior = self.predictor.posterior
        self._promised = lru_cache(max(_REPLAY_DRAWS // draws, 1))(self.server)
        self._limits: dict[Setup, np.ndarray] = {}
        self.settled_rate = cache(self._settled_rate)

    def asked(self, demand: Demand, slos: Sequence[SLO]) -> "Judge":
        """Another question, on the same draws."""
        return Judge(self._predictors, demand, slos, self.draws)

    @cached_property
    def rougher(self) -> "Judge":
        """A quick one, to set aside what has no chance."""
        return Judge(self._predictors, self.demand, self.slos, LEAST_DRAWS)

    @cached_property
    def finer(self) -> "Judge":
        """One with more draws, for what is too close to call."""
        draws = min(_FINER * max(self.draws, DEFAULT_COUNT), MOST_DRAWS)
        return self if draws == self.draws else Judge(self._predictors, self.demand, self.slos, draws)

    def margin(self, confidence: float) -> float:
        """How far from the confidence a share of the draws must be, to be surely on its side."""
        return _CLOSE * math.sqrt(confidence * (1 - confidence) / self.draws)

    def load(self, replicas: Sequence[int] | np.ndarray, *, across_range: bool = False) -> Load:
        """On one replica, for each count of them. Traffic split at random stays as bursty as it was."""
        low, high, closed, gaps, client_cap, *_ = self.demand
        counts = np.asarray(replicas, dtype=float)
        if across_range and low < high:
            place = self.predictor.draws.uniform("load in its range")
            amounts = (low + (high - low) * place) / counts[:, None]
        else:
            amounts = high / counts
        return Load(np.ceil(amounts) if closed else amounts, closed, gaps, client_cap)

    def open_load(self, rates: np.ndarray) -> Load:
        """On one replica, with the demand's arrivals, or Poisson ones in place of a closed loop."""
        return Load(rates, False, 1.0 if self.demand.closed else self.demand.gaps, self.demand.client_cap)

    @property
    def replays(self) -> bool:
        """Whether the requests differ in more than a steady load's do."""
        return not self.demand.closed and bool(self.demand.profile or self.demand.rejected.counted)

    def server(self, setup: Setup, curve_of: Callable[[Setup], Curve] | None = None) -> Server:
        """One replica under this traffic, at any scale. By default it is a new server start and run."""
        curve_of, profile = curve_of or self.predictor.curve, self.demand.profile or Profile.steady()
        if not self.replays:
            return Steady(self.predictor, curve_of(setup))
        curves = [curve_of(replace(setup, **mix)) for mix in profile.mixes]
        arrivals, rejected = self.open_load(np.empty(0)), self.demand.rejected.counted
        return Replay(self.predictor, curves, profile, arrivals, self.client_limit(setup), rejected)

    def promised(self, setup: Setup, replicas: Sequence[int] | np.ndarray) -> Served:
        """A new server start and run, at the hard end of every range. SLOs are promised on this."""
        return self.promised_at(setup, self.load(replicas))

    def promised_at(self, setup: Setup, load: Load) -> Served:
        return self._promised(setup)(load)

    def promised_together(self, setups: Sequence[Setup], replicas: Sequence[int]) -> Served:
        """`promised` for setups of one deployment, with their draws end to end. A replay takes only one."""
        return self._together(setups)(self.load(replicas))

    def _together(self, setups: Sequence[Setup]) -> Server:
        if len(setups) == 1:
            return self._promised(setups[0])
        return Steady(self.predictor, joined(list(map(self.predictor.curve, setups))))

    def believed(self, setup: Setup, replicas: Sequence[int] | np.ndarray) -> Served:
        """Without run-to-run noise, which no choice controls, and evenly across every range."""
        return self.server(setup, self.believed_curve)(self.load(replicas, across_range=True))

    def believed_curve(self, setup: Setup) -> Curve:
        if not (self.demand.alpha and setup.k):
            return self.predictor.curve(setup, new_run=False)
        low, high = self.demand.alpha
        alphas = low + (high - low) * (np.arange(_ALPHA_STEPS) + 0.5) / _ALPHA_STEPS
        curves = [self.predictor.curve(replace(setup, alpha=alpha), new_run=False) for alpha in alphas]
        step = (self.predictor.draws.uniform("alpha in its range") * _ALPHA_STEPS).astype(int)
        mixed: dict[str, Any] = {
            name: np.choose(step, [getattr(curve, name) for curve in curves])
            for name in ("latency", "rounds", "rounds_cv2")
        }
        return replace(curves[0], **mixed)

    def client_limit(self, setup: Setup) -> float:
        """The most requests/s that reached this deployment, if a client held some of its runs back."""
        return self.predictor.client_limits.get(setup.deployment.label, math.inf)

    def finished_rate(self, outcome: Served) -> np.ndarray:
        """Loads × draws: the requests/s that one replica gets through. A trace's are at its peak."""
        if isinstance(outcome, Outcome):
            return finished_rate(outcome, self.posterior.measured_range["fill"])
        return np.broadcast_to(outcome.load.amounts[:, None], outcome.overloaded.shape)

    def excess(self, outcome: Served) -> np.ndarray:
        """Loads × draws: the rate over the most that can be promised, or 0 where it is within that."""
        amounts = outcome.load.amounts.reshape(len(outcome.overloaded), -1)
        excess = np.zeros(outcome.overloaded.shape)
        if outcome.overloaded.any():
            excess = np.where(outcome.overloaded, 1 + amounts / np.maximum(outcome.capacity, 1e-12), 0.0)
        if isinstance(outcome, Outcome) and (limit := self.client_limit(outcome.curve.setup)) < math.inf:
            rates = amounts / outcome.metric("latency") if outcome.load.closed else amounts
            excess = np.maximum(excess, np.where(rates > limit, 1 + rates / limit, 0.0))
        return excess

    def meets(self, outcome: Served) -> np.ndarray:
        """Loads × draws: the server keeps up, and every SLO holds in that same draw."""
        return np.logical_and.reduce(
            [self.excess(outcome) == 0, *(within(outcome, slo) for slo in self.slos)]
        )

    def strain(self, outcome: Served) -> np.ndarray:
        """Loads × draws: the worst metric over its limit, so at most 1 where `meets`. It orders overloads."""
        worst, excess = np.zeros(outcome.overloaded.shape), self.excess(outcome)
        for name, limit, _ in self.slos:
            worst = np.maximum(worst, outcome.metric(name) / limit)
        return np.where(excess > 0, _OVERLOAD_STRAIN * excess, worst)

    def rate_limits(self, setup: Setup) -> np.ndarray:
        """For each draw of a new run, the highest requests/s at which one replica meets every SLO.

        Under a profile of several periods it has a row for each, in terms of that period's peak rate.
        """
        if setup not in self._limits:
            self._limits[setup] = self._search_limits(setup, self._promised(setup))
        return self._limits[setup]

    def rate_limits_of(self, setups: Sequence[Setup]) -> list[np.ndarray]:
        """`rate_limits` of each. On few draws it is quicker to search those of a deployment together."""
        missing = [] if self.replays else [setup for setup in setups if setup not in self._limits]
        for _, group in groupby(missing, lambda setup: setup.deployment):
            alike = list(group)
            limits = self._search_limits(alike[0], self._together(alike))
            self._limits.update(zip(alike, np.split(limits, len(alike)), strict=True))
        return list(map(self.rate_limits, setups))

    def _search_limits(self, setup: Setup, server: Server) -> np.ndarray:
        if isinstance(server, Replay):
            width = server.capacity
        else:
            width = np.minimum(capacity(server.curve, self.demand.client_cap), self.client_limit(setup))[None]
        is_rough = self.draws == LEAST_DRAWS and len(width) == 1
        parts, steps = _ROUGH_SEARCH if is_rough else _EXACT_SEARCH
        low = np.zeros_like(width) if self.slos else width * (1 - 1e-9)
        for _ in range(steps if self.slos else 0):
            width = width / parts
            rates = np.maximum(low + width * np.arange(1, parts)[:, None], 1e-12)
            met = self.meets(server(self.open_load(rates)))
            low = low + width * (np.logical_and.accumulate(met).sum(axis=0) if is_rough else met)
        return low[0] if len(low) == 1 else low

    def safe_rate(self, setup: Setup, confidence: float) -> float:
        """The highest requests/s at which one replica meets the SLOs with this confidence."""
        return self.kept_promise(setup, safe_rate(self.rate_limits(setup), confidence), confidence)

    def rate_bounds(self, setup: Setup, confidence: float) -> tuple[float, float]:
        """The lowest and the highest that `safe_rate` may be, but for Monte Carlo error."""
        limits, margin = self.rate_limits(setup), self.margin(confidence)
        return safe_rate(limits, confidence + margin), safe_rate(limits, confidence - margin)

    def _settled_rate(self, setup: Setup, confidence: float) -> float:
        """`safe_rate` on more draws."""
        low, high = self.rate_bounds(setup, confidence)
        if high <= _SAME_RATE * low or self.finer is self:
            return self.safe_rate(setup, confidence)
        finer, is_known = self.finer, False
        for _ in range(_SETTLING_STEPS):
            middle = math.sqrt(low * high) or high / 8
            if finer.meets(finer.promised_at(setup, self.open_load(np.array([middle])))).mean() >= confidence:
                low, is_known = middle, True
            else:
                high = middle
        return low if is_known else finer.kept_promise(setup, low, confidence)

    def settled_limits(self, setup: Setup, confidence: float) -> np.ndarray:
        """`rate_limits`, scaled to agree with the `settled_rate`."""
        limits, rate = self.rate_limits(setup), self.settled_rate(setup, confidence)
        return limits * rate / own if (own := safe_rate(limits, confidence)) else np.maximum(limits, rate)

    def kept_promise(self, setup: Setup, rate: float, confidence: float) -> float:
        """The rate, or the nearest below it, at which asking again gives the confidence.

        A draw may meet its SLOs at its own limit and miss them at a lower rate, which `rate_limits` misses.
        """
        for shares in np.split(_LOWER_RATES, [1, 5, 13]) if rate > 0 else ():
            outcome = self.promised_at(setup, self.open_load(rate * shares))
            if (met := self.meets(outcome).mean(axis=1) >= confidence).any():
                return float(rate * shares[met.argmax()])
        return 0.0

    def error_of(self, chance: np.ndarray) -> np.ndarray:
        """The Monte Carlo standard error of a share of the draws."""
        count = np.fmin(self.draws, self.posterior.verdict.ess_bulk)
        return np.sqrt(np.maximum(chance * (1 - chance), 1 / count) / count)


def within(outcome: Served, slo: SLO) -> np.ndarray:
    if isinstance(outcome, Replayed):
        return outcome.within(slo.metric, slo.seconds)
    return outcome.metric(slo.metric) <= slo.seconds


def safe_rate(limits: np.ndarray, confidence: float) -> Any:
    """The highest rate that is within at least this share of the `limits`, along their last axis."""
    count = limits.shape[-1]
    return np.sort(limits).T[int(np.clip((1 - confidence) * count + 1e-9, 0, count - 1))]

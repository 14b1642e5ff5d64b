"""Sides under load, draw by draw: who wins, by what ratio, and at which load the winner changes."""

import math
from typing import NamedTuple

import numpy as np

from bayes_sd.decisions.compare.sides import Side
from bayes_sd.law.load import in_flight_at
from bayes_sd.model.measured_range import bounds_of
from bayes_sd.prediction.curves import Curve
from bayes_sd.prediction.outcome import Load, Outcome, capacity

_LADDER = 20
# The ladder runs between these shares of the highest capacity, or from so few requests in flight.
_TOP_SHARE, _LIGHT_SHARE, _LIGHT_BATCH = 0.98, 0.02, 0.05
# Latency climbs steeply just before a side's capacity, so these shares of it get a rung too.
_STEEP_SHARES = (0.85, 0.95)
# A moderate batch is at least the first, unless half the cap is less; it is never below the second.
_MODERATE_BATCH, _LEAST_BATCH = 2.0, 1.2
# A moderate rate is at most half of this quantile of the capacity.
_LOW_CAPACITY = 0.1
# A lead within so many Monte Carlo errors would make two equal sides swap places again and again.
_CLEAR_LEAD = 3


class Contest(NamedTuple):
    """One metric, as sides × draws, with loads in front where there are several."""

    values: np.ndarray
    # A time is infinite past capacity. Between two such sides, the one that gets more through is ahead.
    capacities: np.ndarray
    higher_is_better: bool = False

    def ratios(self, to: int = 0) -> np.ndarray:
        base = self.values[..., [to], :]
        with np.errstate(invalid="ignore", divide="ignore"):
            ratios = self.values / base
        throughputs = self.capacities[to] / self.capacities
        return np.where(
            np.isinf(self.values) & np.isinf(base), throughputs, np.nan_to_num(ratios, nan=1.0, posinf=np.inf)
        )

    def p_best(self) -> np.ndarray:
        """Sides that tie in a draw share it."""
        scores = -self.values if self.higher_is_better else self.values
        scores = np.where(np.isinf(scores).all(axis=-2, keepdims=True), -self.capacities, scores)
        best = np.isclose(scores, scores.min(axis=-2, keepdims=True), rtol=1e-9, atol=0)
        return (best / best.sum(axis=-2, keepdims=True)).mean(axis=-1)

    def p_within(self, threshold: float, to: int = 0) -> np.ndarray:
        """The larger value is at most 1 + `threshold` times the smaller, whichever side is the baseline."""
        ratios = self.ratios(to)
        return ((ratios <= 1 + threshold) & (ratios >= 1 / (1 + threshold))).mean(axis=-1)


class Race:
    """The sides' curves, under one kind of load."""

    def __init__(self, sides: list[Side], kind: Load, *, new_run: bool) -> None:
        self.sides, self.kind = sides, kind
        self.curves = [side.predictor.curve(side.setup, new_run=new_run) for side in sides]

    def outcomes(self, amounts: np.ndarray) -> list[Outcome]:
        # Each fit's benchmarks drained by their own share; the sides must run the same batch.
        fills = [side.posterior.measured_range["fill"] if self.kind.closed else 1.0 for side in self.sides]
        return [
            Outcome(side.predictor, curve, self.kind._replace(amounts=amounts * fills[0] / fill))
            for side, curve, fill in zip(self.sides, self.curves, fills, strict=True)
        ]

    def aligned(self, draws: list[np.ndarray]) -> np.ndarray:
        return np.stack([each[..., side.order] for side, each in zip(self.sides, draws, strict=True)], -2)

    def capacities(self, concurrency: float = math.inf) -> np.ndarray:
        most = min(concurrency, self.kind.client_cap)
        return self.aligned([capacity(curve, most) for curve in self.curves])

    def contest(self, outcomes: list[Outcome], metric: str) -> Contest:
        return Contest(self.aligned([outcome.metric(metric) for outcome in outcomes]), self.capacities())

    def ladder(self) -> np.ndarray:
        """From an almost idle server to the most that any side sustains."""
        if self.kind.closed:
            top = max(2.0, *(np.median(curve.cap) for curve in self.curves))
            return np.unique(np.geomspace(1, top, 2 * _LADDER).round())
        capacities = np.median(self.capacities(), axis=1)
        top = _TOP_SHARE * capacities.max()
        light = min(
            _LIGHT_BATCH / max(np.median(curve.latency[0]) for curve in self.curves), _LIGHT_SHARE * top
        )
        steps = [*np.geomspace(light, top / 2, _LADDER), *np.linspace(top / 2, top, _LADDER // 2 + 1)]
        steps += [share * most for most in capacities for share in _STEEP_SHARES]
        return np.unique([float(f"{step:.3g}") for step in steps])

    def moderate_load(self) -> float:
        """One that every measured side sustains with ease, in the middle of the measured batches."""

        def own(side: Side, curve: Curve) -> float:
            low, high = bounds_of(side.posterior.measured_range, side.setup, "batch")
            batch = min(
                max(math.sqrt(low * high), _MODERATE_BATCH), max(np.median(curve.cap) / 2, _LEAST_BATCH)
            )
            if self.kind.closed:
                return round(batch)
            latency = np.median(curve.at(np.full_like(curve.cap, batch))[0])
            rate = in_flight_at(np.array([batch]), self.kind.gaps)[0] / latency
            return float(min(rate, np.quantile(capacity(curve, self.kind.client_cap), _LOW_CAPACITY) / 2))

        loads = np.array(list(map(own, self.sides, self.curves)))
        measured = [side.measured for side in self.sides]
        return float(f"{(loads[measured] if any(measured) else loads).min():.2g}")


class Crossover(NamedTuple):
    before: int  # sides
    after: int
    loads: np.ndarray  # for each draw: 0 if `after` is ahead from the start, and infinite if it never is


def crossovers(contest: Contest, ladder: np.ndarray, *, closed: bool) -> list[Crossover]:
    """One for each change in the side that is likeliest to be best, going up the ladder."""
    chances, found = contest.p_best(), []
    leader, since = int(chances[0].argmax()), 0
    for step, shares in enumerate(chances):
        if shares.max() > shares[leader] + _CLEAR_LEAD / math.sqrt(contest.values.shape[-1]):
            after = int(shares.argmax())
            with np.errstate(divide="ignore"):
                behind = np.log(contest.ratios(leader)[since:, after])
            loads = _first_crossing(behind, ladder[since:], None if closed else contest.capacities[leader])
            found.append(Crossover(leader, after, loads))
            leader, since = after, step
    return found


def _first_crossing(behind: np.ndarray, ladder: np.ndarray, capacities: np.ndarray | None) -> np.ndarray:
    """Where `behind` (loads × draws) turns negative. A leader's capacity is the latest that it can."""
    step, draws = (behind < 0).argmax(axis=0), np.arange(behind.shape[1])
    previous = np.maximum(step - 1, 0)
    above, below = behind[previous, draws], behind[step, draws]
    with np.errstate(invalid="ignore", divide="ignore"):
        along = np.where(np.isinf(below), 1.0, np.nan_to_num(above / (above - below), nan=1.0))
        loads = ladder[previous] + np.clip(along, 0, 1) * (ladder[step] - ladder[previous])
    if capacities is not None:
        loads = np.where(np.isinf(below), (ladder[previous] + np.minimum(loads, capacities)) / 2, loads)
    return np.where((behind < 0).any(axis=0), np.where(step == 0, 0.0, loads), np.inf)

"""How many replicas each setup needs."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from bayes_sd.decisions.judging import Judge, Served, safe_rate
from bayes_sd.decisions.slo import SLO
from bayes_sd.model.setups import Deployment, Setup
from bayes_sd.prediction.bands import quantiles

MAX_REPLICAS = 10_000
# So many setups get all the draws, and besides them the best few without speculation.
_EXACT_SETUPS, _EXACT_PLAIN = 12, 2
# Fewer do where a trace is replayed, which takes longer.
_REPLAYED_SETUPS, _REPLAYED_PLAIN = 4, 1
_CLOSE_CALLS = 2  # that get further draws
# The rough pass lowers the confidence by this much, since its few draws say little about a far quantile.
ROUGH_MARGIN = 0.1
# A server counts as nearly idle at this share of its capacity.
_IDLE_SHARE = 0.02
_EXACT_IDLE = 8  # setups that get all the draws when nothing meets the SLOs


def kind_of(setup: Setup) -> tuple[str, bool, bool]:
    """An answer weighs the best of each kind against the others: by GPU type, pools and data parallelism."""
    server = setup.server
    return setup.deployment.stack, bool(server.pools), not server.pools and server.data_parallel > 1


def best_of_each_kind(setups: Sequence[Setup], order: Sequence[int], *, any_gpu: bool = False) -> list[int]:
    """Places in `order`, which has the best setup first. By default only its GPU type counts."""
    firsts = {kind_of(setups[index]): place for place, index in reversed(list(enumerate(order)))}
    return [place for kind, place in firsts.items() if any_gpu or kind[0] == kind_of(setups[order[0]])[0]]


def safe_rates(
    judge: Judge,
    setups: Sequence[Setup],
    confidence: float,
    cost: Callable[[int, float], float],
    *,
    any_gpu: bool = False,
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Each setup's safe rate for one replica, and the draws' limits behind those that were found exactly.

    Among many setups, only those whose `cost(index, rate)` is roughly the lowest get all the draws, and the
    `best_of_each_kind`. Where Monte Carlo error could change the lowest, its contenders get more.
    """
    rates, promising = np.zeros(len(setups)), list(range(len(setups)))
    most, most_plain = (_REPLAYED_SETUPS, _REPLAYED_PLAIN) if judge.replays else (_EXACT_SETUPS, _EXACT_PLAIN)
    if len(setups) > most:
        limits = judge.rougher.rate_limits_of(setups)
        rates = np.array([safe_rate(draws, confidence) for draws in limits])
        hoped = [safe_rate(draws, confidence - ROUGH_MARGIN) for draws in limits]
        promising.sort(key=lambda index: (cost(index, hoped[index]), -hoped[index], -limits[index].mean()))
        plain = [index for index in promising if not setups[index].k]
        others = [promising[place] for place in best_of_each_kind(setups, promising, any_gpu=any_gpu)]
        promising = list(dict.fromkeys(promising[:most] + plain[:most_plain] + others))
    rates[promising] = [judge.safe_rate(setups[index], confidence) for index in promising]
    exact = {index: judge.rate_limits(setups[index]) for index in promising}
    bounds = {index: judge.rate_bounds(setups[index], confidence) for index in promising}
    at_worst = min(cost(index, low) for index, (low, _) in bounds.items())
    close = [index for index, (_, high) in bounds.items() if cost(index, high) < at_worst]
    close.sort(key=lambda index: (cost(index, rates.item(index)), -rates.item(index)))
    for index in close[:_CLOSE_CALLS]:
        rates[index] = judge.settled_rate(setups[index], confidence)
        exact[index] = judge.settled_limits(setups[index], confidence)
    return rates, exact


def lower_confidences(confidence: float) -> list[float]:
    """Where a reader may ask what would be saved: a little more risk, twice as much, and even odds."""
    return [
        level for level in (1 - 1.4 * (1 - confidence), 2 * confidence - 1, 0.5) if 0.5 <= level < confidence
    ]


def nearly_idle(judge: Judge, setup: Setup) -> int:
    """The replicas at which each has almost no load."""
    most = float(np.median(judge.promised(setup, [MAX_REPLICAS]).capacity))
    if judge.demand.profile:  # a surge may be far above the peak rate
        most /= max(judge.demand.profile.surge_ratio, 1)
    return min(math.ceil(judge.demand.high / max(_IDLE_SHARE * most, 1e-12)), MAX_REPLICAS)


def nearest_when_idle(judge: Judge, setups: Sequence[Setup], confidence: float) -> tuple[int, Served]:
    """The setup that comes nearest to the SLOs with almost no load, and its outcome there."""

    def distance(judge: Judge, index: int) -> float:
        return quantiles(judge.strain(judge.promised(setups[index], [MAX_REPLICAS])), [confidence]).item()

    near = sorted(range(len(setups)), key=partial(distance, judge.rougher))
    nearest = min(near[: _REPLAYED_SETUPS if judge.replays else _EXACT_IDLE], key=partial(distance, judge))
    return nearest, judge.promised(setups[nearest], [MAX_REPLICAS])


def furthest_off(idle: Served, slos: Sequence[SLO]) -> str:
    """The metric that an idle server misses by most."""
    worst = max(slos, key=lambda slo: np.median(idle.metric(slo.metric)) / slo.seconds, default=None)
    return worst.metric if worst else "capacity"


def replicas_to_try(
    judge: Judge, setups: Sequence[Setup], replica_costs: np.ndarray, confidence: float
) -> list[list[int]]:
    """For each setup: the fewest that it needs, and counts around the fewest that its deployment needs.

    The cheapest choice at each of the `lower_confidences` is among them too.
    """

    def needed(rate: float) -> float:
        return math.ceil(judge.demand.high / rate) if rate > 0 else math.inf

    rates, limits = safe_rates(
        judge, setups, confidence, lambda index, rate: needed(rate) * replica_costs[index]
    )
    fewest: dict[Deployment, float] = defaultdict(lambda: math.inf)
    for setup, rate in zip(setups, rates, strict=True):
        fewest[setup.deployment] = min(fewest[setup.deployment], needed(rate))
    bolder: dict[int, set[float]] = defaultdict(set)
    for level in lower_confidences(confidence):
        needs = {index: needed(safe_rate(draws, level)) for index, draws in limits.items()}
        if math.isfinite(needs[index := min(needs, key=lambda index: needs[index] * replica_costs[index])]):
            # The search leaves each draw's limit a little low, so one fewer may do.
            bolder[index] |= {needs[index] - 1, needs[index]}
    counts = []
    for index, (setup, rate) in enumerate(zip(setups, rates, strict=True)):
        if math.isinf(least := fewest[setup.deployment]):
            # No number will do. Nearly idle servers show how near it can come.
            tried: set[float] = {nearly_idle(judge.rougher, setup)}
        else:
            tried = {least - 1, least, least + 1, 2 * least, needed(rate) if rate else least, *bolder[index]}
        counts.append(sorted({int(min(max(count, 1), MAX_REPLICAS)) for count in tried}))
    return counts

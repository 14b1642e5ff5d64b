"""What one replica takes in each hour of a trace, with that hour's own lengths, hits and surges."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayes_sd.decisions.judging import Judge, Served, safe_rate
from bayes_sd.decisions.plan.hours import Hours
from bayes_sd.decisions.question import Question
from bayes_sd.decisions.sizing import MAX_REPLICAS
from bayes_sd.model.setups import Setup
from bayes_sd.prediction.outcome import Load
from bayes_sd.runs.load_profile import Profile

# So many setups are replayed, and besides them the best without speculation.
_REPLAYED = 3
# Draws × levels of load, to which a long trace is kept, and the fewest draws that it gets.
_MOST_CELLS, _LEAST_DRAWS = 100_000, 200
# Steady hours whose lengths differ by less than this share are worked out once.
_ALIKE = 0.03


class OwnHours:
    """`busy` marks the hours that have requests. `judge` gives a row for each of those that differ."""

    def __init__(self, question: Question, hours: Hours, end: float) -> None:
        self._question, trace = question, question.asked.trace
        assert trace and trace.requests.times
        edges = np.append(hours.starts, end)
        self.busy = np.diff(np.searchsorted(trace.requests.times.seconds, edges)) > 0
        self.lengths = trace.lengths_by_period(question.asked.given, edges)
        periods = np.array([edges[:-1], edges[1:]])[:, self.busy]
        self._profile = trace.profile(question.asked.given, periods, hours.peaks[self.busy])
        distinct, self._like, self._factor = _distinct(self._profile)
        self._distinct = self._profile.only(distinct)
        draws = min(question.draws, max(_MOST_CELLS // len(self._distinct.share), _LEAST_DRAWS))
        demand, rough = question.judge.demand, question.judge.rougher
        self.judge = Judge(question.predictors, demand._replace(profile=self._distinct), question.slos, draws)
        self._rough = rough.asked(demand._replace(profile=self._profile), question.slos)

    def promising(self, cost: Callable[[int, np.ndarray], float]) -> list[int]:
        """The setups that are roughly the cheapest for the hours' sustained loads, the best first."""
        question, profile = self._question, self._profile
        rough, setups = question.judge.rougher, question.candidates.setups
        if len(setups) <= _REPLAYED:
            return list(range(len(setups)))
        # Each is tried on the heaviest mix alone, and the others are counted in requests of that one.
        most = np.median(
            [rough.promised(replace(setups[0], **mix), [1]).capacity for mix in profile.mixes], 1
        )
        heaviest, needs = profile.mixes[most.argmin()], (profile.busiest_rps * most.min() / most).max(axis=1)

        def guess(index: int) -> tuple[float, float]:
            limits = rough.rate_limits(replace(setups[index], **heaviest))
            rates = safe_rate(limits, question.confidence) * profile.peak_rps / needs
            return cost(index, self._for_all_hours(rates)), -limits.mean()

        order = sorted(range(len(setups)), key=guess)
        return list(dict.fromkeys(order[:_REPLAYED] + [index for index in order if not setups[index].k][:1]))

    def limits(self, index: int) -> np.ndarray:
        """Hours × draws: the share of an hour's traffic that one replica takes, times its peak rate."""
        found = np.atleast_2d(self.judge.rate_limits(self._question.candidates.setups[index]))
        return self._for_all_hours(found[self._like] * self._factor[:, None])

    def believed(self, setup: Setup, replicas: np.ndarray) -> Served:
        """With a row for each busy hour, on few draws."""
        load = self._rough.open_load(self._profile.peak_rps / replicas[self.busy])
        return self._rough.server(setup, self._rough.believed_curve)(load)

    def idle_load(self, replicas: int) -> Load:
        return self.judge.open_load(self._distinct.peak_rps / replicas)

    def hardest_hour(self, index: int) -> Profile:
        """That in which an idle server of a setup is furthest from the SLOs."""
        idle = self.judge.promised_at(self._question.candidates.setups[index], self.idle_load(MAX_REPLICAS))
        return self._distinct.only(np.median(self.judge.strain(idle), axis=1).argmax(keepdims=True))

    def _for_all_hours(self, of_busy: np.ndarray) -> np.ndarray:
        found = np.full((len(self.busy), *of_busy.shape[1:]), np.inf)
        found[self.busy] = of_busy
        return found


def _distinct(profile: Profile) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The periods to work out. For every period: the place of the one like it, and a factor on its limits."""
    periods = np.arange(len(profile.peak_rps))
    first = np.searchsorted(profile.period, periods)
    is_steady = (np.bincount(profile.period) == 1) & ~profile.surge[first].any(axis=1)
    lengths = np.log(profile.longer[first]) // _ALIKE
    keys = np.column_stack([np.where(is_steady, -1, periods), profile.mix[first], lengths])
    _, found, like = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    distinct, spare = np.sort(found), profile.peak_rps / profile.rps[first]
    return distinct, np.searchsorted(distinct, found[like]), spare / spare[found[like]]


def safe_throughout(limits: np.ndarray, peaks: np.ndarray, confidence: float) -> np.ndarray:
    """Each hour's rate. Hours of other lengths may fail in other draws, so each must be a little safer."""

    def is_safe(rates: np.ndarray) -> bool:
        return bool(rates.all()) and p_throughout(limits, peaks, np.ceil(peaks / rates)) >= confidence

    ordered = np.sort(limits)
    high = int((1 - confidence) * limits.shape[1] + 1e-9)
    # Some draws may miss at any rate. Those are lost anyway.
    low = min(int((limits == 0).sum(axis=1).max()), high)
    while low < high:
        rank = (low + high + 1) // 2
        low, high = (rank, high) if is_safe(ordered[:, rank]) else (low, rank - 1)
    return ordered[:, low] if is_safe(ordered[:, low]) else np.zeros(len(peaks))


def p_throughout(limits: np.ndarray, peaks: np.ndarray, replicas: np.ndarray) -> float:
    """The share of the draws in which every hour meets the SLOs."""
    return float((limits >= (peaks / np.maximum(replicas, 1) * (1 - 1e-12))[:, None]).all(axis=0).mean())

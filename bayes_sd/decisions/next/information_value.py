"""What a decision would gain from results that are not in yet, worked out on the stored draws.

Each draw is a possible truth, and has its own simulated results. The choice is made again from those results
by regression, and then judged in that draw. So the gain is that of a rule which could really be followed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bayes_sd.decisions.risk import regret

# The least chance of a promise afterwards that makes runs worth suggesting.
WORTH_PROVING = 0.05
# A set of runs must take this share of the tolerance off the expected regret.
_LEAST_GAIN = 0.2
# A margin, in standard deviations, that no result can overturn.
_CERTAIN = 40.0
# Only this many of the benchmarks that explain most, for each kind of uncertainty, are played through.
_SHORTLIST = 20
# `at_best` keeps so many principal components. It finds each from so many rows, and needs draws for each.
_DIRECTIONS, _ROWS_FOR_EACH, _DRAWS_FOR_EACH = 40, 10, 20
# A draw that decides its own regression would otherwise be divided by zero.
_MOST_LEVERAGE = 0.99


@dataclass(frozen=True, eq=False)
class Stakes:
    """The options of one decision. Arrays are options × draws, but for `costs` and `chances`."""

    costs: np.ndarray
    times: np.ndarray  # finite: what is kept low among options of one cost
    promised: np.ndarray  # how hard a new run presses on the SLO, which it meets up to 1
    chances: np.ndarray  # that it does
    met: np.ndarray  # whether the option meets the SLO, run-to-run noise aside
    confidence: float
    risk: Callable[[np.ndarray], np.ndarray]

    @cached_property
    def regrets(self) -> np.ndarray:
        """The share of cost and time that hindsight would save; 1 for missing an SLO that could be met."""
        costs, possible = self.costs[:, None], self.met.any(axis=0)
        allowed = self.met | ~possible
        cheapest = np.where(possible, np.where(self.met, costs, np.inf).min(axis=0), costs)
        times = np.where(allowed, self.times, np.inf)
        fastest = np.array([times[self.costs <= cost].min(axis=0) for cost in self.costs])
        return np.where(allowed, 1 - cheapest / costs * (1 - regret(self.times, fastest)), 1.0)

    @cached_property
    def _margins(self) -> np.ndarray:
        """Normal scores that are positive where the promise holds, whatever the shape of the uncertainty."""
        count = self.promised.shape[1]
        scores = np.array([_probit((rank + 0.5) / count) for rank in range(count)])
        ranks = self.promised.argsort(axis=1).argsort(axis=1)
        return np.array(list(map(_probit, self.chances)))[:, None] - scores[ranks]

    @cached_property
    def unknowns(self) -> tuple[np.ndarray, np.ndarray]:
        """Log times above margins: their means, and each draw's departure from those."""
        values = np.concatenate([np.log(self.times), self._margins])
        means = values.mean(axis=1, keepdims=True)
        return means, values - means

    @cached_property
    def variances(self) -> np.ndarray:
        return np.maximum(self.unknowns[1].var(axis=1), 1e-18)

    @cached_property
    def premiums(self) -> np.ndarray:
        """What the risk measure adds to a mean log time."""
        return np.log(self.risk(self.times)) - np.log(self.times).mean(axis=1)


@dataclass(frozen=True, eq=False)
class Outlook:
    """The decision as it would stand once some results are in."""

    stakes: Stakes
    basis: np.ndarray  # orthonormal rows that span those results, over the draws
    explained: np.ndarray  # of each draw's departures
    left: np.ndarray  # the share of each unknown's variance

    @classmethod
    def now(cls, stakes: Stakes) -> "Outlook":
        departures = stakes.unknowns[1]
        return cls(stakes, departures[:0], np.zeros_like(departures), np.ones(len(departures)))

    def news(self, results: np.ndarray) -> np.ndarray:
        """Orthonormal rows for what `results` (figures × draws) add to those that are in."""
        centred = results - results.mean(axis=1, keepdims=True)
        centred = centred - centred @ self.basis.T @ self.basis
        # A NaN would pass for "no news", and so for advice to stop.
        sizes, directions = np.linalg.eigh(np.asarray_chkfinite(centred @ centred.T))
        kept = sizes > max(1e-10 * sizes[-1], 1e-14)
        return (directions[:, kept] / np.sqrt(sizes[kept])).T @ centred

    def after(self, results: np.ndarray) -> "Outlook":
        news, departures = self.news(results), self.stakes.unknowns[1]
        slopes = departures @ news.T
        left = self.left - (slopes**2).sum(axis=1) / (departures.shape[1] * self.stakes.variances)
        basis, explained = np.concatenate([self.basis, news]), self.explained + slopes @ news
        return Outlook(self.stakes, basis, explained, np.maximum(left, 1e-12))

    @cached_property
    def _decided(self) -> tuple[np.ndarray, np.ndarray]:
        """From each draw's results: the option that would be chosen, and whether it could be promised."""
        stakes, (means, departures) = self.stakes, self.stakes.unknowns
        # Each draw is left out of its own regression, or noise would look like knowledge.
        leverage = np.minimum((self.basis**2).sum(axis=0), _MOST_LEVERAGE)
        estimates = departures * -leverage
        estimates += self.explained
        estimates /= 1 - leverage
        estimates += means
        log_times, margins = np.split(estimates, 2)
        time_sd, margin_sd = np.split(np.sqrt(self.left[:, None]), 2)
        safe = margins >= (_probit(stakes.confidence) - 1e-9) * margin_sd
        ranks = np.unique(stakes.costs, return_inverse=True)[1][:, None]
        by_cost = log_times + (1e3 * ranks + stakes.premiums[:, None] * time_sd)
        choices, is_promised = np.where(safe, by_cost, np.inf).argmin(axis=0), safe.any(axis=0)
        # Where nothing is safe the safest is chosen, and of options that are sure to miss, the fastest.
        margins, log_times = margins[:, ~is_promised], log_times[:, ~is_promised]
        misses = np.where(margins < -_CERTAIN / 2, 1e10 + log_times, -np.maximum(margins / margin_sd, -1e9))
        choices[~is_promised] = misses.argmin(axis=0)
        return choices, is_promised

    @property
    def choices(self) -> np.ndarray:
        """In each draw, as `recommend` chooses: the fastest of the cheapest safe options, or the safest."""
        return self._decided[0]

    @property
    def p_safe(self) -> float:
        """The chance that some option can be promised."""
        return float(self._decided[1].mean())

    @cached_property
    def regret(self) -> float:
        return float(np.take_along_axis(self.stakes.regrets, self.choices[None], axis=0).mean())


class Benchmark(NamedTuple):
    server: int  # benchmarks of one server need one start
    signal: np.ndarray  # figures × draws: what it would show without noise
    noise: np.ndarray
    start_cost: float
    run_cost: float

    @property
    def results(self) -> np.ndarray:
        return self.signal + self.noise


class Step(NamedTuple):
    benchmark: int
    cost: float
    outlook: Outlook


def at_best(stakes: Stakes, benchmarks: Sequence[Benchmark]) -> Outlook:
    """After all of the benchmarks, repeated until their noise is gone."""
    signals = np.concatenate([(each.signal.T / each.noise.std(axis=1).clip(1e-4)).T for each in benchmarks])
    signals -= signals.mean(axis=1, keepdims=True)
    # A few directions hold nearly all of it. They are found on some of the rows, to stay quick.
    some = signals[np.random.default_rng(0).permutation(len(signals))[: _ROWS_FOR_EACH * _DIRECTIONS]]
    directions = np.linalg.eigh(some @ some.T)[1][:, -min(_DIRECTIONS, signals.shape[1] // _DRAWS_FOR_EACH) :]
    return Outlook.now(stakes).after(directions.T @ some)


def steps(stakes: Stakes, benchmarks: Sequence[Benchmark], best: Outlook) -> Iterator[Step]:
    """Greedily, the benchmark that takes most off the expected regret for its cost, given those before."""
    outlook, started, waiting = Outlook.now(stakes), set(), list(range(len(benchmarks)))
    unknowns = _open_questions(stakes, outlook, best)
    while waiting:
        costs = np.array(
            [each.run_cost + each.start_cost * (each.server not in started) for each in benchmarks]
        )[waiting]
        news = [outlook.news(benchmarks[index].results) for index in waiting]
        owners, rows = np.repeat(np.arange(len(news)), list(map(len, news))), np.concatenate(news)
        explained = [((each @ rows.T) ** 2).sum(axis=0) for each in unknowns]
        shares = np.array([np.bincount(owners, each, len(news)) for each in explained]) / costs
        shortlist = np.unique(np.argsort(-shares, axis=1)[:, :_SHORTLIST])
        regrets = np.array([outlook.after(benchmarks[waiting[place]].results).regret for place in shortlist])
        gains = (outlook.regret - regrets) / costs[shortlist]
        # Some choices turn only on two results together. Then the one that explains most goes first.
        place = shortlist[gains.argmax()] if gains.max() > 0 else shares.sum(axis=0).argmax()
        index = waiting.pop(place)
        started.add(benchmarks[index].server)
        outlook = outlook.after(benchmarks[index].results)
        yield Step(index, float(costs[place]), outlook)


def step_on(server: int, outlook: Outlook, benchmarks: Sequence[Benchmark], best: Outlook) -> Step:
    """The most useful benchmark of a server that is not started yet, after the results of `outlook`."""
    own = [index for index, each in enumerate(benchmarks) if each.server == server]
    step = next(steps(outlook.stakes, [benchmarks[index] for index in own], best))
    return Step(own[step.benchmark], step.cost, outlook.after(benchmarks[own[step.benchmark]].results))


def helps(now: Outlook, after: Outlook, tolerance: float, *, is_promised: bool) -> bool:
    """Whether results should improve the choice or, where nothing is promised yet, allow a promise."""
    if not is_promised and after.p_safe >= WORTH_PROVING:
        return True
    return after.regret <= now.regret - _LEAST_GAIN * tolerance


def _open_questions(stakes: Stakes, now: Outlook, best: Outlook) -> list[np.ndarray]:
    """The gaps between the options' times, and their margins, weighted by how often each could be chosen."""
    count = len(stakes.costs)
    weights = np.bincount(np.concatenate([now.choices, best.choices]), minlength=count)[:, None] + 1.0
    weights /= weights.sum()
    times, margins = np.split(stakes.unknowns[1], 2)
    is_open = np.abs(stakes.unknowns[0][count:]) < _CERTAIN / 2
    gaps = times - (weights * times).sum(axis=0)
    found = [gaps * np.sqrt(weights), margins * np.sqrt(weights * is_open)]
    return [each / np.linalg.norm(each) for each in found if each.any()] or [times]


def _probit(chance: float) -> float:
    """SciPy has it too, but takes longer to import than this takes to run."""
    return NormalDist().inv_cdf(chance) if 0 < chance < 1 else _CERTAIN * (2 * chance - 1)

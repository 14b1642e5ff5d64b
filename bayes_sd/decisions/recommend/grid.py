"""`recommend`'s rule for many loads and SLOs at once: the cheapest safe choice, and the fastest at that cost.

A replica's draws depend only on its own load, and serve every limit. So they are worked out once for each
such load, and only where a setup might still win.
"""

from collections.abc import Sequence
from functools import cache
from itertools import batched, product
from typing import NamedTuple

import numpy as np

from bayes_sd.decisions.batch_jobs import is_batch_job
from bayes_sd.decisions.judging import Judge, Served
from bayes_sd.decisions.ranking import Goal
from bayes_sd.decisions.sizing import ROUGH_MARGIN
from bayes_sd.model.setups import Setup
from bayes_sd.prediction.bands import band, quantiles

# Past this many setups, a rough pass keeps those that come nearest to winning somewhere.
MOST_SETUPS = 32
# As shares of a setup's capacity: the loads of the rough pass, and those at which the search starts.
_ROUGH_SHARES, _FIRST_SHARES = np.geomspace(0.005, 1, 48), np.array([0.03, 0.15, 0.4, 0.7])
_PROBES, _AT_ONCE = 6, 32


class Point(NamedTuple):
    """One replica of a setup under one load."""

    chances: np.ndarray  # for each combination of limits
    latency: dict[str, float]  # its band
    batch: float


class Choice(NamedTuple):
    setup: int
    replicas: int
    cost: float
    by_token: bool = False  # chosen for a batch job


class Grid:
    """`judges` differ only in their load. `limits` has the rising limits of each of their SLOs."""

    def __init__(
        self, judges: Sequence[Judge], limits: Sequence[Sequence[float]], setups: Sequence[Setup], goal: Goal
    ) -> None:
        self._judges, self._limits, self._setups, self._goal = judges, limits, setups, goal
        self.combinations = list(product(*(range(len(steps)) for steps in limits)))
        self._points: dict[int, dict[float, Point]] = {}
        self._risks: dict[tuple[int, int, int], float] = {}
        self._believed = cache(lambda setup: judges[0].server(setups[setup], judges[0].believed_curve))

    def choices(
        self, order: Sequence[int], costs: np.ndarray, counts: np.ndarray, wanted: np.ndarray | None = None
    ) -> dict[tuple[int, int], Choice]:
        """By load and combination, where one is `wanted` and found. Likely winners go first in `order`.

        `costs` are those of one replica of each setup, and `counts` the replicas to choose from, rising.
        """
        amounts = np.array([judge.load(counts).amounts for judge in self._judges])
        least = np.full((len(self._judges), len(self.combinations)), np.inf)
        if wanted is not None:
            least[~wanted] = 0.0
        tied: dict[tuple[int, int], list[Choice]] = {}
        for setup in self._contenders(order, costs, counts, amounts):
            totals = (costs[setup] * counts).round(9)
            places = self._fewest(setup, amounts, np.searchsorted(totals, least, side="right"))
            for load, combination in np.argwhere(places >= 0).tolist():
                cell, place = (load, combination), places[load, combination]
                rivals = tied[cell] if totals[place] == least[cell] else []
                tied[cell] = [*rivals, Choice(setup, int(counts[place]), float(totals[place]))]
                least[cell] = totals[place]
        return {cell: self._fastest(rivals, cell[0]) for cell, rivals in tied.items()}

    def for_batch_jobs(
        self,
        chosen: dict[tuple[int, int], Choice],
        order: Sequence[int],
        costs: np.ndarray,
        counts: np.ndarray,
    ) -> dict[tuple[int, int], Choice]:
        """Where the `chosen` show a closed loop to be a batch job, the choices with the cheapest tokens."""
        found = {}
        amounts = np.array([judge.load(counts).amounts for judge in self._judges])
        for (load, combination), hourly in chosen.items():
            judge = self._judges[load]
            (clients,) = judge.load([hourly.replicas]).amounts
            if not is_batch_job(judge, self.points(hourly.setup, [clients])[0].batch, clients):
                continue
            safe = {}
            for setup in dict.fromkeys([hourly.setup, *order[:MOST_SETUPS]]):
                self.points(setup, amounts.ravel())  # all at once
                for count, amount, point in zip(
                    counts, amounts[load], self.points(setup, amounts[load]), strict=True
                ):
                    if point.chances[combination] >= self._goal.confidence:
                        choice = Choice(setup, int(count), round(float(costs[setup] * count), 9), True)
                        safe[choice] = costs[setup] * point.latency["median"] / amount
            best = min(safe, key=safe.__getitem__)
            rivals = [each for each in safe if each.cost == best.cost]
            found[load, combination] = self._fastest(rivals, load)
        return found

    def points(self, setup: int, amounts: Sequence[float] | np.ndarray) -> list[Point]:
        judge, known = self._judges[0], self._points.setdefault(setup, {})
        wanted = np.asarray(amounts).tolist()
        if missing := sorted(set(wanted) - known.keys()):
            for some in batched(missing, _AT_ONCE):
                outcome = judge.promised_at(
                    self._setups[setup], judge.load([1])._replace(amounts=np.array(some))
                )
                latency = band(outcome.metric("latency"), self._goal.prob)
                (batches,) = quantiles(outcome.running, [0.5])
                for row, chances in enumerate(self._chances(outcome)):
                    bounds = {part: float(values[row]) for part, values in latency.items()}
                    known[some[row]] = Point(chances, bounds, float(batches[row]))
        return [known[amount] for amount in wanted]

    def _chances(self, outcome: Served) -> np.ndarray:
        """Loads × combinations. Each draw is counted at the tightest limits that it meets, and all looser."""
        loads, draws = outcome.overloaded.shape
        shape = (loads, *(len(steps) + 1 for steps in self._limits))
        tightest = [
            np.searchsorted(steps, outcome.metric(slo.metric))
            for slo, steps in zip(self._judges[0].slos, self._limits, strict=True)
        ]
        cells = np.ravel_multi_index(np.broadcast_arrays(np.indices((loads, draws))[0], *tightest), shape)
        keeps_up = self._judges[0].excess(outcome) == 0
        met = np.bincount(cells[keeps_up], minlength=np.prod(shape)).reshape(shape)
        for axis in range(1, len(shape)):
            met = np.delete(met, -1, axis).cumsum(axis)
        return met.reshape(loads, -1) / draws

    def _fewest(self, setup: int, amounts: np.ndarray, affordable: np.ndarray) -> np.ndarray:
        """For each load and combination, the first safe place among the `affordable` counts, or else -1."""
        self.points(setup, self._ladder(self._judges[0], setup, amounts, _FIRST_SHARES))
        loads = np.indices(affordable.shape)[0]
        while True:
            low, high = self._bracket(setup, amounts)
            if not (is_open := low < np.minimum(high, affordable)).any():
                break
            middle = np.sqrt((low + 1) * np.maximum(high, 1)).astype(int) - 1
            places = np.where(high < affordable, middle.clip(low), affordable - 1)
            probes = np.unique(amounts[loads[is_open], places[is_open]])
            self.points(setup, probes[np.linspace(0, len(probes) - 1, _PROBES).round().astype(int)])
        # A lighter load is nearly always safer, but no choice is taken on that alone.
        while len(cells := np.argwhere(high < affordable)):
            load, combination = cells.T
            found = self.points(setup, amounts[load, high[load, combination]])
            chances = np.array([point.chances[own] for point, own in zip(found, combination, strict=True)])
            if not len(unsafe := cells[chances < self._goal.confidence]):
                break
            high[*unsafe.T] += 1 + high[*unsafe.T] // 8
        return np.where(high < affordable, high, -1)

    def _bracket(self, setup: int, amounts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the points so far: the first place that may be safe, and the first that should be."""
        known = self._points[setup]
        tried = np.array(list(known))[:, None]
        is_safe = np.array([point.chances for point in known.values()]) >= self._goal.confidence
        safe = np.where(is_safe, tried, 0.0).max(axis=0)
        unsafe = np.where(tried > safe, tried, np.inf).min(axis=0)
        return (
            np.array([np.searchsorted(-row, -unsafe, side="right") for row in amounts]),
            np.array([np.searchsorted(-row, -safe, side="left") for row in amounts]),
        )

    def _ladder(self, judge: Judge, setup: int, amounts: np.ndarray, shares: np.ndarray) -> np.ndarray:
        if judge.demand.closed:
            return np.unique(np.ceil(amounts.max() * shares))
        most = np.median(judge.promised(self._setups[setup], [1]).capacity)
        return min(most or np.inf, amounts.max()) * shares

    def _contenders(
        self, order: Sequence[int], costs: np.ndarray, counts: np.ndarray, amounts: np.ndarray
    ) -> Sequence[int]:
        if len(order) <= MOST_SETUPS:
            return order
        rough, levels = self._judges[0].rougher, self._goal.confidence - np.array([0, ROUGH_MARGIN])
        totals, times = [], []
        for setup in order:
            ladder = self._ladder(rough, setup, amounts, _ROUGH_SHARES)
            outcome = rough.promised_at(self._setups[setup], rough.load([1])._replace(amounts=ladder))
            is_safe = self._chances(outcome) >= levels[:, None, None]
            safe = np.where(is_safe, ladder[:, None], 0.0).max(axis=1).ravel()
            places = np.array([np.searchsorted(-row, -safe) for row in amounts])
            totals.append(np.append((costs[setup] * counts).round(9), np.inf)[places].ravel())
            own = np.take_along_axis(amounts, places.clip(max=len(counts) - 1), axis=1).ravel()
            (medians,) = quantiles(outcome.metric(self._goal.metric), [0.5])
            times.append(medians[np.searchsorted(ladder, own).clip(max=len(ladder) - 1)])
        ranks = np.lexsort((times, totals), axis=0).argsort(axis=0)
        best = np.where(np.isfinite(totals), ranks, len(order)).min(axis=1)
        best[0] = -1
        return [order[place] for place in np.sort(best.argsort(kind="stable")[:MOST_SETUPS])]

    def _fastest(self, rivals: list[Choice], load: int) -> Choice:
        def risk(choice: Choice) -> float:
            if (key := (choice.setup, choice.replicas, load)) not in self._risks:
                share = self._judges[load].load([choice.replicas], across_range=True)
                believed = self._believed(choice.setup)(share)
                self._risks[key] = self._goal.risk(believed.metric(self._goal.metric)).item()
            return self._risks[key]

        return min(sorted(rivals), key=risk) if len(rivals) > 1 else rivals[0]

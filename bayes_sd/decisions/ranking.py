"""Candidates scored draw by draw, and put in order."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, groupby

import numpy as np
import pandas as pd

from bayes_sd.decisions.judging import LEAST_DRAWS, Judge, Served, within
from bayes_sd.decisions.risk import regret
from bayes_sd.model.setups import Setup
from bayes_sd.prediction.bands import band, quantiles

# Past this many candidates a rough pass comes first, and only contenders get all the draws.
EXACT_CANDIDATES, _CONTENDERS = 400, 20
# The rough pass may have the risk of two candidates wrong by this factor.
_ROUGHLY = 1.1
# It may have a chance wrong by this many standard errors.
_ROUGH_ERRORS = 3
# At most so many that may be the cheapest safe choice get all the draws, and so do the rough pass's leaders.
_MOST_POSSIBLE, _LEADERS = 160, 12
# A trace takes longer to replay, so all these counts are divided by this.
_FEWER_REPLAYS = 10
# After so many close calls have had more draws, only the first candidate still gets them.
_MOST_CLOSE = 4
_EXACT_AT_ONCE, ROUGH_AT_ONCE = 64, 160
# A rival is told apart only if it is slower this surely, and typically by this much.
_SURELY, _NOTICEABLE = 0.9, 0.01


@dataclass(frozen=True)
class Goal:
    confidence: float
    metric: str  # to keep low among candidates of one cost
    risk: Callable[[np.ndarray], np.ndarray]
    prob: float  # of the bands


def rank(
    judge: Judge,
    setups: Sequence[Setup],
    choices: pd.DataFrame,
    goal: Goal,
    quoted: Callable[[pd.DataFrame], Iterable[int]] = lambda table: (),
) -> pd.DataFrame:
    """`choices` (setup, replicas, cost) with scores: those that meet the SLO by cost, then the misses.

    The first and the `quoted` rows get all the draws, since the best of many rough chances is too high.
    """
    fewer, settled = _FEWER_REPLAYS if judge.replays else 1, _CloseCalls(judge, setups, goal)
    if len(choices) <= EXACT_CANDIDATES // fewer or judge.draws == LEAST_DRAWS:
        table, times = _score(judge, choices, _draws(judge, setups, choices, goal.metric), goal)
        return _finished(settled(table, times), times, goal)
    rougher = judge.rougher
    draws = _draws(rougher, setups, choices, goal.metric, rough=True)
    rough = _in_order(_score(rougher, choices, draws, goal)[0], goal)
    waiting, batches = _contenders(rough, goal, fewer), []
    chosen: list[int] = []
    while waiting:
        chosen += sorted(waiting)
        batches.append(_draws(judge, setups, choices.loc[sorted(waiting)], goal.metric))
        draws = {name: np.concatenate([batch[name] for batch in batches]) for name in draws}
        exact, times = _score(judge, choices.loc[chosen], draws, goal)
        table = pd.concat([exact, rough.drop(index=chosen).assign(p_best=0.0)])
        table = _finished(settled(table, times), times, goal)
        if table.index[0] in chosen:
            waiting = list(set(quoted(table)) - set(chosen))
        else:
            waiting = [row for row in table.index if row not in chosen][: len(chosen)]
    return table


def rank_safe(judge: Judge, setups: Sequence[Setup], choices: pd.DataFrame, goal: Goal) -> pd.DataFrame:
    """`rank` for choices whose loads are known to be safe, some of them only from more draws."""
    table, times = _score(judge, choices, _draws(judge, setups, choices, goal.metric), goal)
    for row in table.index[table.p_slo < goal.confidence]:
        chances = _finer_chances(judge, setups[table.setup[row]], table.replicas[row])
        table.loc[row, list(chances)] = list(chances.values())
    return _finished(_in_order(table, goal), times, goal)


class _CloseCalls:
    """Works a chance out again from more draws, wherever Monte Carlo error in it could change the choice."""

    def __init__(self, judge: Judge, setups: Sequence[Setup], goal: Goal) -> None:
        self._judge, self._setups, self._goal = judge, setups, goal
        self._chances: dict[int, dict[str, float]] = {}

    def __call__(self, table: pd.DataFrame, exact: Collection[int]) -> pd.DataFrame:
        """The table in order. Only its `exact` rows, which had all the draws, are looked at again."""
        is_close = (table.p_slo - self._goal.confidence).abs() < self._judge.margin(self._goal.confidence)
        close = table[is_close & table.index.isin(exact)].sort_values(["cost", "risk"])
        while True:
            table.update(pd.DataFrame.from_dict(self._chances, orient="index"))
            table = _in_order(table, self._goal)
            top, waiting = table.iloc[0], close.drop(index=list(self._chances))
            if len(self._chances) >= _MOST_CLOSE:
                waiting = waiting[waiting.index == top.name]
            elif top.meets_slo:
                waiting = waiting[
                    (waiting.cost < top.cost) | ((waiting.cost == top.cost) & (waiting.risk <= top.risk))
                ]
            if waiting.empty:
                return table
            row = waiting.index[0]
            self._chances[row] = _finer_chances(
                self._judge, self._setups[waiting.setup[row]], waiting.replicas[row]
            )


def _finer_chances(judge: Judge, setup: Setup, replicas: int) -> dict[str, float]:
    finer = judge.finer
    found = {name: holds.mean() for name, holds in _events(finer, finer.promised(setup, [replicas])).items()}
    return found | {"p_slo_error": float(finer.error_of(found["p_slo"]))}


def _events(judge: Judge, outcome: Served) -> dict[str, np.ndarray]:
    """The draws behind each chance of a candidate."""
    each = {f"p_{slo.metric}": within(outcome, slo) for slo in judge.slos}
    met = np.logical_and.reduce([judge.excess(outcome) == 0, *each.values()])
    return {"p_slo": met, "p_overload": outcome.overloaded, **each}


def _contenders(rough: pd.DataFrame, goal: Goal, fewer: int) -> list[int]:
    """The rows that may turn out the cheapest safe choice, that won a draw, or that lead the rough pass."""
    margin = _ROUGH_ERRORS * np.sqrt(goal.confidence * (1 - goal.confidence) / LEAST_DRAWS) + 1 / LEAST_DRAWS
    possible = rough[rough.p_slo >= goal.confidence - margin].sort_values(["cost", "risk"])
    for _, sure in possible[possible.p_slo >= min(goal.confidence + margin, 1)].head(1).iterrows():
        rival = (possible.cost == sure.cost) & (possible.risk <= _ROUGHLY * sure.risk)
        possible = possible[(possible.cost < sure.cost) | rival]
    winners = rough[rough.p_best > 0].sort_values("p_best", ascending=False).index[: _CONTENDERS // fewer]
    return list(
        dict.fromkeys(
            [*possible.index[: _MOST_POSSIBLE // fewer], *winners, *rough.index[: _LEADERS // fewer]]
        )
    )


def _score(
    judge: Judge, choices: pd.DataFrame, draws: dict[str, np.ndarray], goal: Goal
) -> tuple[pd.DataFrame, dict[int, np.ndarray]]:
    """Also each choice's draws of the goal's metric."""
    times, costs = draws["times"], choices.cost.to_numpy()
    p_slo = draws["p_slo"].mean(axis=1)
    columns = {
        "p_slo": p_slo,
        "p_slo_error": judge.error_of(p_slo),
        "p_best": _p_best(times, draws["believed_strain"], costs),
        "expected_regret": _expected_regret(times, costs),
        "p_overload": draws["p_overload"].mean(axis=1),
        "risk": goal.risk(times),
        **dict(
            zip(("strain", "sure_strain"), quantiles(draws["strain"], [0.5, goal.confidence]), strict=True)
        ),
        **{name: quantiles(draws[name], [0.5])[0] for name in ("batch", "rate")},
    }
    for metric in dict.fromkeys(["latency", *(slo.metric for slo in judge.slos)]):
        columns |= {f"{metric}_s_{part}": values for part, values in band(draws[metric], goal.prob).items()}
    for slo in judge.slos:
        columns[f"p_{slo.metric}"] = draws[f"p_{slo.metric}"].mean(axis=1)
    return choices.assign(**columns), dict(zip(choices.index, times, strict=True))


def _draws(
    judge: Judge, setups: Sequence[Setup], choices: pd.DataFrame, metric: str, *, rough: bool = False
) -> dict[str, np.ndarray]:
    """Each is choices × draws. Choices of one setup must stand together.

    To save time, a rough pass ranks by the promised times too, run-to-run noise included.
    """
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    for together, counts in _pieces(setups, choices, rough=rough and not judge.replays):
        promised = judge.promised_together(together, counts)
        believed = promised if rough else judge.believed(together[0], counts)
        strains = judge.strain(promised)
        piece = {
            **_events(judge, promised),
            "batch": promised.running,
            "rate": judge.finished_rate(promised),
            "strain": strains,
            "believed_strain": strains if rough or judge.replays else judge.strain(believed),
            "times": believed.metric(metric),
            **{name: promised.metric(name) for name in ("latency", *(slo.metric for slo in judge.slos))},
        }
        for name, values in piece.items():
            found[name] += np.hsplit(values, len(together))
    return {name: np.concatenate(parts) for name, parts in found.items()}


def _pieces(
    setups: Sequence[Setup], choices: pd.DataFrame, *, rough: bool
) -> Iterator[tuple[list[Setup], tuple[int, ...]]]:
    """The choices in order, as setups × counts of replicas that can be computed in one go."""
    counts_of = defaultdict(list)
    for owner, count in zip(choices.setup.tolist(), choices.replicas.tolist(), strict=True):
        counts_of[owner].append(count)
    most = ROUGH_AT_ONCE if rough else _EXACT_AT_ONCE
    for (_, counts), alike in groupby(counts_of, lambda owner: (setups[owner].deployment, counts_of[owner])):
        for owners in batched(alike, max(most // len(counts), 1) if rough else 1):
            for some in batched(counts, most):
                yield [setups[owner] for owner in owners], some


def _p_best(times: np.ndarray, strains: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """A draw's best is the fastest of the cheapest that meet the SLO in it, or else the nearest miss."""
    met = strains <= 1
    cheapest = np.where(met, costs[:, None], np.inf).min(axis=0)
    fastest = np.where(met & (costs[:, None] == cheapest), times, np.inf).argmin(axis=0)
    winners = np.where(met.any(axis=0), fastest, strains.argmin(axis=0))
    return np.bincount(winners, minlength=len(costs)) / len(winners)


def _expected_regret(times: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Against each draw's fastest candidate that costs no more."""
    order = np.argsort(costs)
    least = np.minimum.accumulate(times[order])
    return regret(times, least[np.searchsorted(costs[order], costs, side="right") - 1]).mean(axis=1)


def _in_order(table: pd.DataFrame, goal: Goal) -> pd.DataFrame:
    met = table.p_slo >= goal.confidence
    misses = table[~met].sort_values(["p_slo", "strain", "cost"], ascending=[False, True, True])
    return pd.concat([table[met].sort_values(["cost", "risk"]), misses]).assign(meets_slo=met)


def _finished(table: pd.DataFrame, times: dict[int, np.ndarray], goal: Goal) -> pd.DataFrame:
    close, first = [], table.index[0]
    if table.meets_slo[first] and first in times:
        for rival in table.index[table.meets_slo & (table.cost == table.cost[first])][1:]:
            if rival in times and (
                (times[first] <= times[rival]).mean() < _SURELY
                or np.median(regret(times[rival], times[first])) < _NOTICEABLE
            ):
                close.append(rival)
    return table.assign(
        too_close_to_call=table.index.isin(close), on_frontier=table.index.isin(_frontier(table, goal))
    )


def _frontier(table: pd.DataFrame, goal: Goal) -> list[int]:
    """Those that keep up, and are noticeably faster than everything that costs less."""
    steady = (
        table[1 - table.p_overload >= goal.confidence].sort_values(["cost", "risk"]).drop_duplicates("cost")
    )
    rows, to_beat = [], np.inf
    for row, risk in steady.risk.items():
        if risk < to_beat:
            rows.append(row)
            to_beat = risk * (1 - _NOTICEABLE)
    return rows

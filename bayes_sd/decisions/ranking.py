"""Candidates scored draw by draw, and put in order."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, groupby

import numpy as np
import pandas as pd

from bayes_sd.decisions.judging import LEAST_DRAWS, Judge
from bayes_sd.decisions.risk import regret
from bayes_sd.decisions.slo import strain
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
    if len(choices) <= EXACT_CANDIDATES or judge.draws == LEAST_DRAWS:
        return _finished(*_score(judge, choices, _draws(judge, setups, choices, goal.metric), goal), goal)
    rougher = judge.rougher()
    draws = _draws(rougher, setups, choices, goal.metric, rough=True)
    rough = _in_order(_score(rougher, choices, draws, goal)[0], goal)
    waiting, batches = _contenders(rough, goal), []
    chosen: list[int] = []
    while waiting:
        chosen += sorted(waiting)
        batches.append(_draws(judge, setups, choices.loc[sorted(waiting)], goal.metric))
        draws = {name: np.concatenate([batch[name] for batch in batches]) for name in draws}
        exact, times = _score(judge, choices.loc[chosen], draws, goal)
        table = _finished(pd.concat([exact, rough.drop(index=chosen).assign(p_best=0.0)]), times, goal)
        if table.index[0] in chosen:
            waiting = list(set(quoted(table)) - set(chosen))
        else:
            waiting = [row for row in table.index if row not in chosen][: len(chosen)]
    return table


def _contenders(rough: pd.DataFrame, goal: Goal) -> list[int]:
    """What may turn out the cheapest safe choice, what won a draw, and the nearest of the rest."""
    margin = _ROUGH_ERRORS * np.sqrt(goal.confidence * (1 - goal.confidence) / LEAST_DRAWS) + 1 / LEAST_DRAWS
    possible = rough[rough.p_slo >= goal.confidence - margin].sort_values(["cost", "risk"])
    for _, sure in possible[possible.p_slo >= min(goal.confidence + margin, 1)].head(1).iterrows():
        rival = (possible.cost == sure.cost) & (possible.risk <= _ROUGHLY * sure.risk)
        possible = possible[(possible.cost < sure.cost) | rival]
    winners = rough[rough.p_best > 0].sort_values("p_best", ascending=False).index[:_CONTENDERS]
    return list(dict.fromkeys([*possible.index[:_MOST_POSSIBLE], *winners, *rough.index[:_LEADERS]]))


def _score(
    judge: Judge, choices: pd.DataFrame, draws: dict[str, np.ndarray], goal: Goal
) -> tuple[pd.DataFrame, dict[int, np.ndarray]]:
    """Also each choice's draws of the goal's metric."""
    times, costs = draws["times"], choices.cost.to_numpy()
    p_slo = (draws["strain"] <= 1).mean(axis=1)
    columns = {
        "p_slo": p_slo,
        "p_slo_error": judge.error_of(p_slo),
        "p_best": _p_best(times, draws["believed_strain"], costs),
        "expected_regret": _expected_regret(times, costs),
        "p_overload": draws["overloaded"].mean(axis=1),
        "risk": goal.risk(times),
        "strain": quantiles(draws["strain"], [0.5])[0],
        "batch": quantiles(draws["batch"], [0.5])[0],
    }
    for metric in dict.fromkeys(["latency", *(slo.metric for slo in judge.slos)]):
        columns |= {f"{metric}_s_{part}": values for part, values in band(draws[metric], goal.prob).items()}
    for metric, limit, _ in judge.slos:
        columns[f"p_{metric}"] = (draws[metric] <= limit).mean(axis=1)
    return choices.assign(**columns), dict(zip(choices.index, times, strict=True))


def _draws(
    judge: Judge, setups: Sequence[Setup], choices: pd.DataFrame, metric: str, *, rough: bool = False
) -> dict[str, np.ndarray]:
    """Each is choices × draws. Choices of one setup must stand together.

    A rough pass saves time by believing what is promised.
    """
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    for together, counts in _pieces(setups, choices, rough=rough):
        promised = judge.promised_together(together, counts)
        believed = promised if rough else judge.believed(together[0], counts)
        strains = strain(promised, judge.slos)
        piece = {
            "overloaded": promised.overloaded,
            "batch": promised.running,
            "strain": strains,
            "believed_strain": strains if rough else strain(believed, judge.slos),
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
    table = _in_order(table, goal)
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

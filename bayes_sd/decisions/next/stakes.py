"""The options that results could make the best, with what is at stake in each draw."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from bayes_sd.decisions.judging import Judge
from bayes_sd.decisions.next.benchmarks import finite
from bayes_sd.decisions.next.information_value import Stakes
from bayes_sd.decisions.ranking import Goal
from bayes_sd.decisions.sizing import MAX_REPLICAS
from bayes_sd.model.setups import Setup
from bayes_sd.prediction.bands import quantiles

_MOST_SETUPS, _MOST_OPTIONS = 24, 96
_NEED_LEVELS = [0.02, 0.15, 0.35, 0.55, 0.75, 0.9, 0.97]
# Bad results call for more replicas than the highest of those quantiles, and must find a count nearby.
_BEYOND_NEEDS = np.array([1.08, 1.2, 1.4])
# A choice made under uncertainty takes more replicas than the draw needs, so each count gets this share of
# its setup's wins.
_SHARED_WINS = 0.25


def with_possible_needs(judge: Judge, setups: list[Setup], choices: pd.DataFrame) -> pd.DataFrame:
    """`choices` has the replicas that are safe today. Results may show that far fewer will do, or more."""
    rough, parts = judge.rougher, [choices]
    for index, own in choices.groupby("setup"):
        limits = rough.rate_limits(setups[index])
        if len(limits := limits[limits > 0]):
            needs = quantiles(judge.demand.high / limits, _NEED_LEVELS)
            counts = np.unique(np.ceil([*needs, *_BEYOND_NEEDS * needs[-1]]).clip(1, MAX_REPLICAS))
            each = own.cost.iloc[0] / own.replicas.iloc[0]
            parts.append(
                pd.DataFrame(
                    {"setup": index, "replicas": counts.astype(int), "cost": (counts * each).round(9)}
                )
            )
    merged = pd.concat(parts).drop_duplicates(["setup", "replicas"])
    return merged.sort_values(["setup", "replicas"], ignore_index=True)


def contenders(ranked: pd.DataFrame, also: Collection[int] = ()) -> pd.DataFrame:
    """Today's choice first. Then those that win most draws, the safer ones beside them, and `also` setups."""
    wins = ranked.groupby("setup", sort=False).p_best.sum().sort_values(ascending=False, kind="stable")
    setups = [ranked.setup.iloc[0], *wins.index[:_MOST_SETUPS]]
    near = ranked[ranked.setup.isin(setups)]
    promise = near.p_best + near.setup.map(wins) * _SHARED_WINS * (near.p_slo > 0)
    kept = [ranked.index[0], *promise.sort_values(ascending=False, kind="stable").index[: _MOST_OPTIONS - 1]]
    kept += list(ranked[ranked.setup.isin(also)].drop_duplicates("setup").index)
    return ranked.loc[list(dict.fromkeys(kept))]


def stakes_of(judge: Judge, setups: list[Setup], options: pd.DataFrame, goal: Goal) -> Stakes:
    times, pressure, met = (np.empty((len(options), judge.draws)) for _ in range(3))
    for index, rows in options.groupby("setup").indices.items():
        counts = options.replicas.to_numpy()[rows]
        promised, believed = judge.promised(setups[index], counts), judge.believed(setups[index], counts)
        times[rows], met[rows] = finite(believed, goal.metric), judge.meets(believed)
        if judge.slos or judge.demand.closed:
            pressure[rows] = judge.strain(promised)
        else:
            # The promise is only to keep up.
            pressure[rows] = promised.load.amounts[:, None] / np.minimum(
                promised.capacity, judge.client_limit(setups[index])
            )
    # A close call was settled on more draws, and today's choice must be the one that `recommend` makes.
    chances = (pressure <= 1).mean(axis=1)
    is_close = np.abs(chances - goal.confidence) < judge.margin(goal.confidence)
    chances = np.where(is_close & ((chances >= goal.confidence) != options.meets_slo), options.p_slo, chances)
    costs = options.cost.to_numpy()
    return Stakes(costs, times, pressure, chances, met.astype(bool), goal.confidence, goal.risk)

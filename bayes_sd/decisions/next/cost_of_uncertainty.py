"""A short form of `next`: what uncertainty costs a recommendation, and the most useful run."""

from itertools import islice, tee
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.cases.table import stated, without_load
from bayes_sd.decisions.drafters import must_measure
from bayes_sd.decisions.next.benchmarks import USUAL_TIMING, runs_for
from bayes_sd.decisions.next.information_value import WORTH_PROVING, Outlook, at_best, helps, step_on, steps
from bayes_sd.decisions.next.stakes import contenders, stakes_of, with_possible_needs
from bayes_sd.decisions.question import Question
from bayes_sd.decisions.ranking import Goal, rank
from bayes_sd.prediction.bands import shown_columns

# Beside today's choice, so many of the setups that win most draws are weighed.
_RIVALS = 5
# The defaults of `next`.
_TOLERANCE, _RUNS = 0.01, 4


def cost_of_uncertainty(
    question: Question, ranked: pd.DataFrame, goal: Goal, *, auto: bool
) -> dict[str, Any]:
    """`cost` and `regret` are what very many runs should take off. `run` is None if they are not worth it."""
    judge, setups, top = question.judge, question.candidates.setups, ranked.iloc[0]
    wins = ranked.groupby("setup", sort=False).p_best.sum()
    unmeasured = must_measure(question.posterior, setups, ranked)
    near = ranked[ranked.setup.isin([top.setup, *unmeasured, *wins[wins > 0].nlargest(_RIVALS).index])]
    if auto:
        choices = with_possible_needs(judge, setups, near[["setup", "replicas", "cost"]])
        near = rank(judge, setups, choices, goal)
    options = contenders(near, unmeasured)
    stakes = stakes_of(judge, setups, options, goal)
    pool = runs_for(judge, setups, options, goal, USUAL_TIMING)
    benchmarks = [run.benchmark for run in pool]
    now, best = Outlook.now(stakes), at_best(stakes, benchmarks)
    gain = max(now.regret - best.regret, 0.0)
    # Where results call for more replicas, they prevent a miss. That takes nothing from the saving elsewhere.
    saving = float(np.maximum(top.cost - stakes.costs[best.choices], 0).mean()) if top.meets_slo else 0.0
    found = {"cost": saving, "regret": gain, "p_safe": best.p_safe, "run": None}
    is_worth_it = gain >= _TOLERANCE if top.meets_slo else best.p_safe >= WORTH_PROVING
    plan, ahead = tee(islice(steps(stakes, benchmarks, best), _RUNS if is_worth_it else 0))
    if any(helps(now, each.outlook, _TOLERANCE, is_promised=top.meets_slo) for each in ahead):
        step = next(plan)
    elif unmeasured:
        step = step_on(unmeasured[0], now, benchmarks, best)
    else:
        return found
    run = pool[step.benchmark]
    case = stated(shown_columns(question.candidates.cases).iloc[run.setup].to_dict(), question.posterior.by)
    load = {"concurrency": int(run.amount)} if run.closed else {"rps": run.amount}
    share = float(np.clip((now.regret - step.outlook.regret) / gain, 0, 1)) if gain else 0.0
    return found | {"run": without_load(case) | load | {"gpu_minutes": step.cost, "share": share}}

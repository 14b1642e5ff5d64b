"""A closed loop that is a batch job, and so is priced by its tokens and not by the hour.

Every server keeps up with a closed loop, because a slow one is sent less. So where no SLO calls for speed,
or the server that meets them only makes its clients queue, the cheapest hour says nothing about the bill.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bayes_sd.decisions.judging import Judge
from bayes_sd.decisions.sizing import ROUGH_MARGIN
from bayes_sd.model.setups import Setup
from bayes_sd.prediction.bands import token_cost

# A server queues its clients if it runs less than this share of them.
_RUNNING = 0.9


def is_batch_job(judge: Judge, running: float, clients: float) -> bool:
    """From the requests that run on a replica of the choice that is cheapest by the hour, and its clients."""
    in_flight = clients * judge.posterior.measured_range["fill"]
    return not judge.slos or running < _RUNNING * in_flight


def token_costs(
    judge: Judge, setups: Sequence[Setup], choices: pd.DataFrame, confidence: float
) -> np.ndarray | None:
    """For each choice, or None if the hour's `cost` is what counts.

    All at one hourly cost get the figure of the best among them. They then rank by speed, which in a closed
    loop comes to the same, and keeps the uncertainty about which is best.
    """
    if not judge.demand.closed or choices.cost.min() == choices.cost.max():
        return None
    rough, parts = judge.rougher, []
    for index, own in choices.groupby("setup"):
        outcome = rough.promised(setups[index], own.replicas.to_numpy())
        parts.append(
            own.assign(
                misses=rough.meets(outcome).mean(axis=1) < confidence - ROUGH_MARGIN,
                rate=np.median(rough.finished_rate(outcome), axis=1) * own.replicas,
                running=np.median(outcome.running, axis=1),
                clients=outcome.load.amounts,
            )
        )
    table = pd.concat(parts).sort_values(["misses", "cost", "rate"], ascending=[True, True, False])
    if not is_batch_job(judge, table.running.iloc[0], table.clients.iloc[0]):
        return None
    costs = np.empty(len(choices))
    for _, alike in table.groupby("cost"):
        best = alike.iloc[0]
        setup = setups[best.setup]
        rate = np.median(judge.finished_rate(judge.promised(setup, [best.replicas])))
        costs[alike.index] = token_cost(best.cost / best.replicas, rate * setup.output_tokens)
    return costs

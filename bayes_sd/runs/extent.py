"""How long a run was. A short one measures milder times than steady traffic has."""

import numpy as np
import pandas as pd


def request_counts(runs: pd.DataFrame) -> np.ndarray:
    """A run that does not give its count is taken to be long."""
    return runs.requests.fillna(np.inf).to_numpy()


def sending_seconds(runs: pd.DataFrame) -> pd.Series:
    """For how long an open loop offered its rate before it drained, or NaN if the run does not say.

    It is infinite for a run that was stopped, or a window of live traffic: they have no time without load.
    """
    drains = (runs.unfinished.fillna(0) == 0) & (runs.achieved_rps < runs.rps)
    sent = runs.requests.fillna(runs.achieved_rps * runs.duration_s) + runs.failed.fillna(0)
    return (sent / runs.rps).where(drains, np.inf)

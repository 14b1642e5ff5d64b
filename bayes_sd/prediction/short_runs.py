"""What a benchmark of so many requests would measure, which is milder than steady traffic at its rate."""

import numpy as np
import pandas as pd

from bayes_sd.law.load import share_of_rate
from bayes_sd.model.spread_calibration import requests_of
from bayes_sd.prediction.curves import Curve
from bayes_sd.prediction.outcome import Load, Outcome, Predictor

_BISECTIONS = 10


def as_measured(predictor: Predictor, curve: Curve, load: Load, runs: pd.DataFrame) -> Outcome:
    """`runs` has a row for each load. Only their lengths and the way in which they ended are read."""
    load = load._replace(requests=requests_of(runs)[:, None])
    # A run that was stopped, or a window of live traffic, has no time in which nothing is offered.
    drains = (runs.unfinished.fillna(0) == 0) & (runs.achieved_rps < runs.rps) & runs.requests.notna()
    if load.closed or not drains.any():
        return Outcome(predictor, curve, load)
    rate, seconds = load.amounts[:, None], np.where(drains, runs.requests / runs.rps, np.inf)[:, None]
    low, high = np.zeros_like(rate * curve.cap), np.ones_like(rate * curve.cap)
    for _ in range(_BISECTIONS):
        share = (low + high) / 2
        latency = Outcome(predictor, curve, load._replace(amounts=rate * share)).metric("latency")
        with np.errstate(invalid="ignore"):
            is_over = share > share_of_rate(latency, seconds, curve.lengths.outputs.cv)
        low, high = np.where(is_over, low, share), np.where(is_over, share, high)
    return Outcome(predictor, curve, load._replace(amounts=rate * high))

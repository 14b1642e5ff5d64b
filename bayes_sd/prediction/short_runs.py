"""What a benchmark of so many requests would measure, which is milder than steady traffic at its rate."""

import numpy as np
import pandas as pd

from bayes_sd.law.load import share_of_rate
from bayes_sd.prediction.curves import Curve
from bayes_sd.prediction.outcome import Load, Outcome, Predictor
from bayes_sd.runs.extent import request_counts, sending_seconds

_BISECTIONS = 10


def as_measured(predictor: Predictor, curve: Curve, load: Load, runs: pd.DataFrame) -> Outcome:
    """`runs` has a row for each load. Only their counts, and whether they drained, are read."""
    load = load._replace(requests=request_counts(runs)[:, None])
    rate, seconds = load.amounts[:, None], sending_seconds(runs).fillna(np.inf).to_numpy()[:, None]
    if load.closed or np.isinf(seconds).all():
        return Outcome(predictor, curve, load)
    low, high = np.zeros_like(rate * curve.cap), np.ones_like(rate * curve.cap)
    for _ in range(_BISECTIONS):
        share = (low + high) / 2
        latency = Outcome(predictor, curve, load._replace(amounts=rate * share)).metric("latency")
        with np.errstate(invalid="ignore"):
            is_over = share > share_of_rate(latency, seconds, curve.lengths.outputs.cv)
        low, high = np.where(is_over, low, share), np.where(is_over, share, high)
    return Outcome(predictor, curve, load._replace(amounts=rate * high))

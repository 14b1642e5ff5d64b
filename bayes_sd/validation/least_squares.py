"""The baseline: the law's six costs by least squares on mean latency, as in the paper.

Each deployment and drafter is fitted alone. The length terms are added only where the lengths vary, since
the paper fits each length pair apart and so could say nothing about a new one.
"""

import numpy as np
import pandas as pd
from scipy.optimize import least_squares, nnls

from bayes_sd.catalogue import Catalogue, load_catalogue
from bayes_sd.law.latency import open_loop_latency
from bayes_sd.law.load import variability
from bayes_sd.model.priors import default_priors
from bayes_sd.model.setups import Setup, setups_of
from bayes_sd.model.thresholds import RULES
from bayes_sd.runs import validate_cases, validate_runs
from bayes_sd.screening.operating_points import screen

_VARIED_LENGTHS = 1.5


def least_squares_latency(
    runs: pd.DataFrame, cases: pd.DataFrame, catalogue: Catalogue | None = None
) -> np.ndarray:
    """Mean latency of each case: infinite past the law's pole, and NaN where no run is of its deployment."""
    cases = validate_cases(cases, catalogue=catalogue)
    c1, c2 = _costs(runs, cases, catalogue)
    return _latency(c1, c2, cases)


def least_squares_capacity(
    runs: pd.DataFrame, cases: pd.DataFrame, catalogue: Catalogue | None = None
) -> np.ndarray:
    """Requests/s at each case's concurrency, or 1 / C2 without one."""
    cases = validate_cases(cases, catalogue=catalogue)
    c1, c2 = _costs(runs, cases, catalogue)
    with np.errstate(divide="ignore"):
        return 1 / (c1 / cases.concurrency.fillna(np.inf).to_numpy() + c2)


def _costs(runs: pd.DataFrame, cases: pd.DataFrame, catalogue: Catalogue | None) -> np.ndarray:
    catalogue = catalogue or load_catalogue()
    runs = validate_runs(runs, catalogue=catalogue)
    seen, asked = (setups_of(table, catalogue, default_priors()) for table in (runs, cases))
    screened = screen(runs, seen)
    # Below saturation only: a closed loop counts unless it is the run that found a sweep's ceiling.
    has_rates = runs.rps.notna().groupby([setup.label for setup in seen]).transform("any")
    usable = (
        screened.steady
        & ~(has_rates & (runs.arrivals == "closed") & (runs.concurrency >= RULES.ceiling_concurrency))
    ).to_numpy()
    found = np.full((2, len(cases)), np.nan)
    for target, drafter in {(setup.deployment, setup.drafter) for setup in asked}:
        rows = [
            row
            for row, setup in enumerate(seen)
            if usable[row] and setup.deployment == target and setup.drafter in (None, drafter)
        ]
        wanted = [
            row for row, setup in enumerate(asked) if (setup.deployment, setup.drafter) == (target, drafter)
        ]
        if not rows:
            continue
        varied = np.ptp(np.log([seen[row].context for row in rows])) > np.log(_VARIED_LENGTHS)
        features = np.stack([_features(seen[row], varied) for row in rows], axis=-1)
        if (known := np.isfinite(features).all(axis=(0, 1))).any():
            rows = np.compress(known, rows).tolist()
            costs = _fit(features[..., known], runs.iloc[rows], screened.iloc[rows])
            found[:, wanted] = costs @ np.stack([_features(asked[row], varied) for row in wanted], axis=-1)
    return found


def _features(setup: Setup, varied_lengths: bool) -> np.ndarray:
    """What each cost multiplies in C1 and in C2."""
    survival = setup.stated_survival()
    rounds = np.nan if survival is None else setup.output_tokens / (1 + survival.sum())
    phases, nothing = [1.0, rounds, rounds * setup.k], [0.0] * 3
    prompt, context = (
        (setup.input_tokens / 1000, rounds * setup.context / 1000) if varied_lengths else (1.0, 0.0)
    )
    return np.array([[*phases, *nothing, 0.0], [*nothing, prompt, *phases[1:], context]])


def _fit(features: np.ndarray, runs: pd.DataFrame, screened: pd.DataFrame) -> np.ndarray:
    latency = screened.latency.to_numpy()
    linear = (features[0] + screened.batch.to_numpy() * features[1]) / latency
    scale = np.maximum(np.linalg.norm(linear, axis=1), 1e-12)
    # The slight ridge splits evenly what the runs cannot tell apart, such as verify and draft at one k.
    ridge = 1e-3 * np.eye(len(scale))
    start = nnls(
        np.vstack([linear.T / scale, ridge]), np.concatenate([np.ones(len(latency)), np.zeros(len(scale))])
    )[0]

    def residuals(scaled: np.ndarray) -> np.ndarray:
        c1, c2 = (scaled / scale) @ features
        return np.concatenate([np.minimum(_latency(c1, c2, runs) / latency, 100) - 1, ridge @ scaled])

    return np.where(scale > 1e-12, least_squares(residuals, start + 1e-9, bounds=(0, np.inf)).x / scale, 0.0)


def _latency(c1: np.ndarray, c2: np.ndarray, rows: pd.DataFrame) -> np.ndarray:
    rate, gaps = rows.rps.to_numpy(), variability(rows.arrivals.to_numpy(), rows.burstiness.to_numpy())
    with np.errstate(divide="ignore"):
        in_open_loop = np.where(
            rate * c2 >= 1, np.inf, np.maximum(open_loop_latency(c1, c2, rate, gaps), c1 + c2)
        )
    return np.where(rows.arrivals == "closed", c1 + rows.concurrency.to_numpy() * c2, in_open_loop)

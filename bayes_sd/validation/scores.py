"""Predictions for runs that a fit never saw, and how good they were."""

import numpy as np
import pandas as pd

from bayes_sd.errors import InputError
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.bands import quantiles, simulate
from bayes_sd.prediction.outcome import TIME_METRICS, Predictor
from bayes_sd.runs import CASE_COLUMNS, validate_cases

BANDS = (50, 80, 90, 95)
_SCORED_LEVELS = (np.arange(50) + 0.5) / 50
# An overloaded draw counts as this many times the median, so that the score stays finite.
_OVERLOAD = 10.0


def observed_values(runs: pd.DataFrame, screened: pd.DataFrame, metric: str) -> np.ndarray:
    """NaN for a run that is not steady or does not give the metric."""
    if metric not in TIME_METRICS:
        raise InputError(f"cannot validate {metric!r}; choose from {', '.join(TIME_METRICS)}")
    values = runs[f"{metric}_s"]
    if metric == "latency":
        values = values.fillna(runs.ttft_s + (runs.output_tokens - 1) * runs.tpot_s)
    return np.where(screened.steady & (values > 0), values, np.nan)


def _offered(posterior: Posterior, runs: pd.DataFrame) -> pd.DataFrame:
    """Runs as cases: what was known before they ran. Measured acceptance is a result, so it goes."""
    cases = runs[[*CASE_COLUMNS, *posterior.by]].assign(
        acceptance_length=np.nan, acceptance_by_position="", drafts=np.nan
    )
    if len(posterior.runs):
        inferred = posterior.screened.length_cv.groupby(posterior.runs.workload).median()
        cases["output_tokens_sd"] = cases.output_tokens_sd.fillna(
            cases.workload.map(inferred) * cases.output_tokens
        )
    return validate_cases(cases, catalogue=posterior.catalogue)


def predictive_draws(posterior: Posterior, runs: pd.DataFrame, metric: str) -> np.ndarray:
    """Runs × draws."""
    predictor = Predictor(posterior)
    draws = np.empty((len(runs), predictor.draws.count))
    for part in simulate(predictor, _offered(posterior, runs), metric, runs=runs):
        draws[part.rows] = part.values
    return draws


def compared(draws: np.ndarray, observed: np.ndarray) -> pd.DataFrame:
    """For each run: the 90% band, the share of draws below what was `observed`, and the score."""
    median, lower, upper = quantiles(draws, [0.5, 0.05, 0.95])
    with np.errstate(divide="ignore"):
        ceiling = _OVERLOAD * np.where(np.isfinite(median), median, observed)
        residuals = np.log(observed) - np.log(
            np.clip(quantiles(draws, _SCORED_LEVELS), ceiling / _OVERLOAD**2, ceiling)
        )
    # Twice the mean pinball loss over all levels is the continuous ranked probability score.
    score = 2 * ((_SCORED_LEVELS[:, None] - (residuals < 0)) * residuals).mean(axis=0)
    below = (draws < observed[:, None]).mean(axis=1)
    return pd.DataFrame(
        {
            "observed": observed,
            "median": median,
            "lower": lower,
            "upper": upper,
            "below": below,
            "crps": score,
        }
    )


def scores(predictions: pd.DataFrame) -> dict[str, float]:
    """Errors and widths are relative, and medians over the runs. CRPS is of the logarithm, and a mean."""
    observed, median = predictions.observed, predictions["median"]
    width = ((predictions.upper - predictions.lower) / 2 / median).fillna(np.inf)
    found = {
        "runs": len(predictions),
        "error": (median / observed - 1).abs().median(),
        **{f"coverage_{band}": ((predictions.below - 0.5).abs() <= band / 200).mean() for band in BANDS},
        "half_width": width.median(),
        "crps": predictions.crps.mean(),
    }
    answered = predictions.get("least_squares", observed * np.nan).dropna()
    ratio = answered / observed[answered.index]
    # A point estimate's CRPS is its absolute error.
    return found | {
        "least_squares_error": (ratio - 1).abs().median(),
        "least_squares_crps": np.log(ratio.clip(1 / _OVERLOAD, _OVERLOAD)).abs().mean(),
    }

"""Corrects the mechanisms of `spread` by measured percentiles.

For each metric and percentile, every source has a correction, which is normal around a shared one for each
deployment. Their posterior is Laplace's approximation. Runs have Student-t noise, so that one cold first
request teaches little, and the two kinds of variance are set by expectation–maximisation.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.law import tails
from bayes_sd.law.tails import PERCENTILES
from bayes_sd.model.priors import NOISE_TAILS, Priors
from bayes_sd.model.spread import SOURCES, TIMINGS, State, corrections_for, parts_of
from bayes_sd.runs.extent import request_counts

# For "latency_p95" and the like: "shared" and "deployments" (a mean and a covariance), "variation", "noise".
Calibration = dict[str, dict[str, Any]]

_PRIOR_DEPLOYMENTS, _PRIOR_RUNS = 4.0, 8.0  # what the prior variances are worth
# Times the prior's. A source with a small share in the runs could otherwise take a huge correction, which
# would be absurd in a case where its share is large.
_MOST_VARIATION = 4.0
# A run without a percentile lends its nearest one, with this much more uncertainty.
_BORROWED, _BORROWED_SD = {50: (), 90: (95, 99), 95: (99, 90), 99: (95, 90)}, 0.25
_LONG_RUN = 500.0  # requests; the learned noise already holds the sampling error of a run this long
_SAMPLING_ERROR = 1.4  # of a log distance from the mean, times the root of the requests
_ROUNDING = 0.002  # of a median over a mean
# A step follows a run no further than this, in the logarithm: a percentile may even lie below the mean.
# One that is further above still counts in full as an outlier.
_LARGEST_RESIDUAL = 1.0
# The first steps take no run for an outlier, if its deployment has this many that could bear it out.
_EM_STEPS, _NORMAL_STEPS, _LEAST_BACKING = 16, 4, 3
_NUDGE, _TINY = 1e-4, 1e-9


def uncalibrated(priors: Priors) -> Calibration:
    """The mechanisms as they are, with the priors' uncertainty."""
    found = {}
    for timing, sources in SOURCES.items():
        mechanism, deployment, run = (
            (np.array(list(sources.values())) * priors.median(f"percentiles.{name}")) ** 2
            for name in ("mechanism", "deployment", "run")
        )
        for percentile in PERCENTILES:
            found[f"{timing}_p{percentile}"] = {
                "shared": [[0.0] * len(sources), np.diag(mechanism).tolist()],
                "deployments": {},
                "variation": deployment.tolist(),
                "noise": run.tolist(),
            }
    return found


def calibrate(
    runs: pd.DataFrame, state: State, deployments: np.ndarray, priors: Priors, inherited: Calibration
) -> Calibration:
    """`runs` are the steady ones, and `state` is the fitted law at each."""
    calibration = uncalibrated(priors)
    for timing in TIMINGS:
        for percentile in PERCENTILES:
            weak = calibration[name := f"{timing}_p{percentile}"]
            seen, added_variance, law = _measured(runs, state, timing, percentile)
            most = _MOST_VARIATION * np.array(weak["variation"])
            start = inherited.get(name, weak)
            calibration[name] = _regress(seen, added_variance, law, deployments, start, most)
    return calibration


def _measured(
    runs: pd.DataFrame, state: State, timing: str, percentile: int
) -> tuple[np.ndarray, np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """What each run shows or NaN, the variance that this adds, and the law for it from runs × sources.

    That is the logarithm of the median over the mean, or of an upper percentile's distance over the mean.
    """
    parts, expected, requests = (
        list(parts_of(timing, state).values()),
        state.mean(timing),
        request_counts(runs),
    )
    sampling = _SAMPLING_ERROR**2 * np.maximum(1 / requests - 1 / _LONG_RUN, 0)
    mean, middle = runs[f"{timing}_s"].to_numpy(), runs[f"{timing}_p50_s"].to_numpy()

    def log_median(corrections: np.ndarray) -> np.ndarray:
        return np.log(
            tails.median(expected, parts, corrections_for(timing, state, list(corrections.T))) / expected
        )

    with np.errstate(divide="ignore", invalid="ignore"):
        if percentile == 50:
            cv = np.minimum(tails.deviation(parts) / expected, 1.0)
            return np.log(middle / mean), sampling * (cv / 2) ** 2 + _ROUNDING**2, log_median
        mean = np.where(mean > 0, mean, middle / np.exp(log_median(np.zeros((len(runs), len(parts))))))
        offered = (percentile, *_BORROWED[percentile])
        values = [runs[f"{timing}_p{each}_s"].to_numpy() for each in offered]
        given = [value > 0 for value in values]
        seen = np.log(np.maximum(np.select(given, values, np.nan) / mean - 1, _TINY))
    measured = np.select(given, offered, percentile)

    def log_excess(corrections: np.ndarray) -> np.ndarray:
        by_part = corrections_for(timing, state, list(corrections.T))
        return np.log(tails.upper_excess(parts, measured, by_part, requests) / expected + _TINY)

    # The percentile of a single request is that request.
    return np.where(requests > 1, seen, np.nan), sampling + ~given[0] * _BORROWED_SD**2, log_excess


def _trust(squared_residuals: np.ndarray) -> np.ndarray:
    return (NOISE_TAILS + 1) / (NOISE_TAILS + squared_residuals)


def _regress(
    seen: np.ndarray,
    added_variance: np.ndarray,
    law: Callable[[np.ndarray], np.ndarray],
    deployments: np.ndarray,
    start: dict[str, Any],
    most_variation: np.ndarray,
) -> dict[str, Any]:
    if not (rows := np.isfinite(seen)).any():
        return start | {"deployments": {}}
    labels, group = np.unique(deployments[rows], return_inverse=True)
    seen, added_variance, size = seen[rows], added_variance[rows], len(most_variation)
    prior_mean, prior_precision = np.array(start["shared"][0]), np.linalg.inv(start["shared"][1])
    variation, noise = np.array(start["variation"]), np.array(start["noise"])
    own, is_backed = np.tile(prior_mean, (len(labels), 1)), np.bincount(group)[group] >= _LEAST_BACKING
    for step in range(_EM_STEPS):
        at = np.zeros((len(rows), size))
        at[rows] = own[group]
        fitted = law(at)
        features = np.transpose(
            [(law(at + nudge) - fitted)[rows] / _NUDGE for nudge in _NUDGE * np.eye(size)]
        )
        residual = np.maximum(seen - fitted[rows], -_LARGEST_RESIDUAL)
        unfollowed = np.maximum(residual - _LARGEST_RESIDUAL, 0.0)
        straightened = residual - unfollowed + (features * at[rows]).sum(axis=1)
        # One error moves all of a run's sources, each by its own noise.
        moved = np.abs(features) * np.sqrt(noise)
        scatter = moved.sum(axis=1) ** 2 + added_variance + _TINY
        if step < _NORMAL_STEPS:
            trust = np.where(is_backed, 1.0, np.minimum(_trust(residual**2 / scatter), 1.0))
        weight = trust / scatter

        gram, pull = np.zeros((len(labels), size, size)), np.zeros((len(labels), size))
        np.add.at(gram, group, weight[:, None, None] * features[:, :, None] * features[:, None, :])
        np.add.at(pull, group, (weight * straightened)[:, None] * features)
        given = np.linalg.inv(gram + np.diag(1 / variation))
        follows = given / variation  # how a deployment's corrections move with the shared ones
        shared_cov = np.linalg.inv(prior_precision + (gram @ follows).sum(axis=0))
        shared = shared_cov @ (prior_precision @ prior_mean + np.einsum("dji,dj->i", follows, pull))
        own = np.einsum("dij,dj->di", given, pull) + follows @ shared
        own_cov = given + follows @ shared_cov @ follows.transpose(0, 2, 1)
        if step < _NORMAL_STEPS - 1:
            continue

        # Each variance moves by as much as the runs could tell about it (MacKay's form of the update).
        apart = follows - np.eye(size)
        left = np.einsum("dii->di", given + apart @ shared_cov @ apart.transpose(0, 2, 1))
        squares, count = ((own - shared) ** 2).sum(axis=0), (1 - left / variation).sum(axis=0)
        variation = (squares + _PRIOR_DEPLOYMENTS * np.array(start["variation"])) / (
            count + _PRIOR_DEPLOYMENTS
        )
        variation = np.minimum(variation, most_variation)
        squared = (straightened + unfollowed - (features * own[group]).sum(axis=1)) ** 2
        squared = (squared + np.einsum("ni,nij,nj->n", features, own_cov[group], features)) / scatter
        trust = _trust(squared)
        says = moved * (moved.sum(axis=1) / scatter)[:, None]
        noise = (noise * (says.T @ (squared * trust)) + _PRIOR_RUNS * np.array(start["noise"])) / (
            says.sum(axis=0) + _PRIOR_RUNS
        )
    return {
        "shared": [shared.tolist(), shared_cov.tolist()],
        "deployments": {
            str(label): [own[index].tolist(), own_cov[index].tolist()] for index, label in enumerate(labels)
        },
        "variation": variation.tolist(),
        "noise": noise.tolist(),
    }

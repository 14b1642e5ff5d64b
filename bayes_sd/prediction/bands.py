"""Posterior predictive bands for a table of cases."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.errors import BayesSDWarning, InputError
from bayes_sd.law.load import variability
from bayes_sd.model.setups import Setup, setups_of
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.caveats import caveats, extrapolations
from bayes_sd.prediction.outcome import TIME_METRICS, Load, Outcome, Predictor, capacity

METRICS = (*TIME_METRICS, "speedup", "batch", "capacity")
_LOADS_AT_ONCE = 32


class Simulated(NamedTuple):
    """For the cases at `rows`, which share a setup and a kind of load."""

    rows: list[int]
    values: np.ndarray  # rows × draws
    p_overload: np.ndarray
    extrapolated: list[list[str]]


def quantiles(draws: np.ndarray, levels: list[float] | np.ndarray) -> np.ndarray:
    """Over the last axis, levels first. They are order statistics, since infinity cannot be interpolated."""
    ranks = np.clip(np.ceil(np.asarray(levels) * draws.shape[-1] - 1e-9).astype(int) - 1, 0, None)
    return np.moveaxis(np.sort(draws, axis=-1)[..., ranks], -1, 0)


def band(draws: np.ndarray, prob: float) -> dict[str, np.ndarray]:
    if not isinstance(prob, int | float) or not 0 < prob < 1:
        raise InputError(f"prob must be between 0 and 1, such as 0.9, not {prob!r}")
    return dict(
        zip(
            ("median", "lower", "upper"), quantiles(draws, [0.5, (1 - prob) / 2, (1 + prob) / 2]), strict=True
        )
    )


def without_speculation(setup: Setup) -> Setup:
    # A stated cache size is the one left beside the drafter.
    cache = setup.kv_cache_tokens if setup.drafter is None else math.nan
    return replace(
        setup,
        drafter=None,
        k=0,
        alpha=math.nan,
        acceptance_length=math.nan,
        acceptance_by_position="",
        kv_cache_tokens=cache,
    )


def grouped_loads(posterior: Posterior, cases: pd.DataFrame) -> Iterator[tuple[list[int], Setup, Load]]:
    """Validated cases that differ only in the amount of their load, to be computed together."""
    closed = (cases.arrivals == "closed").to_numpy()
    amounts = np.where(closed, cases.concurrency, cases.rps)
    gaps = variability(cases.arrivals.to_numpy(), cases.burstiness.to_numpy())
    client_caps = np.where(closed, math.inf, cases.concurrency.fillna(math.inf))
    setups = setups_of(cases, posterior.catalogue, posterior.priors)
    groups = defaultdict(list)
    for row, key in enumerate(
        zip(map(id, setups), closed.tolist(), gaps.tolist(), client_caps.tolist(), strict=True)
    ):
        groups[key].append(row)
    for (_, *kind), rows in groups.items():
        for start in range(0, len(rows), _LOADS_AT_ONCE):
            some = rows[start : start + _LOADS_AT_ONCE]
            yield some, setups[some[0]], Load(amounts[some], *kind)


def simulate(
    predictor: Predictor, cases: pd.DataFrame, metric: str, *, new_run: bool = True
) -> Iterator[Simulated]:
    if metric not in METRICS:
        raise InputError(f"no metric is named {metric!r}; choose from {', '.join(METRICS)}")
    posterior = predictor.posterior
    if (
        metric != "capacity"
        and (
            cases.rps.isna() & cases.concurrency.isna() | cases.rps.isna() & (cases.arrivals != "closed")
        ).any()
    ):
        raise InputError("say what the load is: --rps for a request rate, or --concurrency for a closed loop")
    for rows, setup, load in grouped_loads(posterior, cases):
        curve = predictor.curve(setup, new_run=new_run)
        if not curve.fits:
            target = setup.deployment
            message = (
                f"{target.model} at {target.precision} does not fit in {target.gpus} x {target.hardware} "
                f"with a request of {setup.input_tokens + setup.output_tokens:,.0f} tokens; give more --gpus"
            )
            warnings.warn(message, BayesSDWarning, stacklevel=4)
        if metric == "capacity":
            caps = (
                np.nan_to_num(load.amounts, nan=math.inf, posinf=math.inf)
                if load.closed
                else np.full(len(rows), load.client_cap)
            )
            values = np.array([capacity(curve, cap) for cap in caps])
            p_overload = (values <= (0 if load.closed else np.nan_to_num(load.amounts)[:, None])).mean(axis=1)
            batches = np.minimum(np.median(curve.cap), caps)
        else:
            outcome = Outcome(predictor, curve, load)
            values = (
                outcome.running
                if metric == "batch"
                else speedup(predictor, outcome)
                if metric == "speedup"
                else outcome.metric(metric)
            )
            p_overload, batches = outcome.overloaded.mean(axis=1), np.median(outcome.running, axis=1)
        extrapolated = [extrapolations(posterior, setup, batch) for batch in batches]
        if metric == "speedup" and "baseline" in extrapolations(posterior, without_speculation(setup)):
            extrapolated = [list(dict.fromkeys([*found, "baseline"])) for found in extrapolated]
        yield Simulated(rows, values, p_overload, extrapolated)


def speedup(predictor: Predictor, on: Outcome) -> np.ndarray:
    """Mean latency off over on. Where both are overloaded, the ratio of the rates that they get through."""
    off = predictor.outcome(without_speculation(on.curve.setup), on.load, new_run=on.curve.new_run)
    with np.errstate(invalid="ignore", divide="ignore"):
        throughputs = on.capacity / off.capacity
        return np.where(
            on.overloaded & off.overloaded, throughputs, off.metric("latency") / on.metric("latency")
        )


def predict(
    posterior: Posterior, cases: pd.DataFrame, *, metric: str, prob: float, new_run: bool = True
) -> pd.DataFrame:
    """The completed `cases`, less their empty columns, with a band for each."""
    if (
        posterior.runs.empty
        and metric != "capacity"
        and cases.rps.isna().all()
        and cases.concurrency.isna().all()
    ):
        warnings.warn(
            "no load was given, so it is taken to be one request at a time; give --rps",
            BayesSDWarning,
            stacklevel=3,
        )
        cases = cases.assign(arrivals="closed", concurrency=1.0)
    found = {name: np.empty(len(cases)) for name in ("median", "lower", "upper", "p_overload")}
    extrapolated: list[list[str]] = [[]] * len(cases)
    for part in simulate(Predictor(posterior), cases, metric, new_run=new_run):
        for name, values in (band(part.values, prob) | {"p_overload": part.p_overload}).items():
            found[name][part.rows] = values
        for row, names in zip(part.rows, part.extrapolated, strict=True):
            extrapolated[row] = names
    for message in caveats(posterior, extrapolated):
        warnings.warn(message, BayesSDWarning, stacklevel=3)
    return shown_columns(cases).assign(**found, extrapolates=[" ".join(names) for names in extrapolated])


def shown_columns(cases: pd.DataFrame) -> pd.DataFrame:
    """Without the columns that are blank throughout, and with whole numbers as integers."""
    shown = cases.drop(columns="source").loc[:, lambda table: (table.notna() & (table != "")).any()]
    whole = [name for name in ("gpus", "k", "concurrency") if name in shown and shown[name].notna().all()]
    return shown.astype(dict.fromkeys(whole, int))

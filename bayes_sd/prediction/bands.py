"""Posterior predictive bands for a table of cases."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.errors import InputError, warn
from bayes_sd.law.load import variability
from bayes_sd.model.setups import Setup
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.acceptance_origin import acceptance_origin
from bayes_sd.prediction.caveats import (
    batch_is_beyond,
    caveats,
    drafter_warnings,
    extrapolations,
    spread_warnings,
    start_warnings,
)
from bayes_sd.prediction.curves import Curve
from bayes_sd.prediction.outcome import TIME_METRICS, Load, Outcome, Predictor, capacity
from bayes_sd.prediction.short_runs import as_measured
from bayes_sd.runs.review import first_of

if TYPE_CHECKING:
    import xarray as xr

TOKEN_COST = "cost_per_million_tokens"
# Without a load, these are at capacity.
_NEED_NO_LOAD = ("capacity", "throughput", TOKEN_COST)
METRICS = (*TIME_METRICS, "speedup", "batch", *_NEED_NO_LOAD)
_LOADS_AT_ONCE = 32
_WHOLE = ("gpus", "k", "concurrency", "pipeline_parallel", "max_model_len", "max_num_batched_tokens")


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


def token_cost(hourly: float | np.ndarray, throughput: float | np.ndarray) -> np.ndarray:
    """Of a million output tokens, from the cost of an hour and the output tokens of a second."""
    with np.errstate(divide="ignore"):
        return np.divide(1e6 * hourly, 3600 * throughput)


def finished_rate(outcome: Outcome, fill: float) -> np.ndarray:
    """Loads × draws: the requests/s that get through. `fill` is the share of a closed loop that is busy."""
    amounts = np.asarray(outcome.load.amounts, dtype=float).reshape(len(outcome.overloaded), -1)
    if outcome.load.closed:
        return np.maximum(amounts * fill, 1.0) / outcome.metric("latency")
    return np.minimum(amounts, outcome.capacity)


def grouped_loads(posterior: Posterior, cases: pd.DataFrame) -> Iterator[tuple[list[int], Setup, Load]]:
    """Validated cases that differ only in the amount of their load, to be computed together."""
    closed = (cases.arrivals == "closed").to_numpy()
    amounts = np.where(closed, cases.concurrency, cases.rps)
    gaps = variability(cases.arrivals.to_numpy(), cases.burstiness.to_numpy())
    client_caps = np.where(closed, math.inf, cases.concurrency.fillna(math.inf))
    setups = posterior.setups(cases)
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
    predictor: Predictor,
    cases: pd.DataFrame,
    metric: str,
    *,
    new_run: bool = True,
    hourly: np.ndarray | None = None,
    runs: pd.DataFrame | None = None,
) -> Iterator[Simulated]:
    """`hourly` is the price of each case's replica, which only the cost of tokens needs.

    With `runs`, each case is a benchmark as long as its run, and not steady traffic.
    """
    if metric not in METRICS:
        raise InputError(f"no metric is named {metric!r}; choose from {', '.join(METRICS)}")
    if metric == TOKEN_COST and hourly is None:
        raise InputError(f"{TOKEN_COST} needs the price of a GPU-hour, as in --price H100=2.5")
    posterior = predictor.posterior
    has_load = cases.rps.notna() | (cases.concurrency.notna() & (cases.arrivals == "closed"))
    at_capacity = metric == "capacity" or (metric in _NEED_NO_LOAD and not has_load.any())
    if not at_capacity and not has_load.all():
        if has_load.any():
            place = first_of(cases.source[~has_load].tolist())
            raise InputError(f"{place}: it has no load; fill in rps, or concurrency for a closed loop")
        raise InputError("say what the load is: --rps for a request rate, or --concurrency for a closed loop")
    times = [metric] if metric in TIME_METRICS else []
    for rows, setup, load in grouped_loads(posterior, cases):
        curve = predictor.curve(setup, new_run=new_run)
        warn(*start_warnings(predictor.feasibility, setup), *spread_warnings(posterior, [setup], times))
        warn(*drafter_warnings(posterior, setup), *acceptance_origin(posterior, setup))
        if at_capacity:
            values, p_overload, batches = _capacities(curve, load)
        else:
            asked = predictor, curve, load
            outcome = Outcome(*asked) if runs is None else as_measured(*asked, runs.iloc[rows])
            values = _values(predictor, outcome, metric)
            p_overload, batches = outcome.overloaded.mean(axis=1), np.median(outcome.running, axis=1)
        if metric in ("throughput", TOKEN_COST):
            values = values * setup.output_tokens
        if metric == TOKEN_COST and hourly is not None:
            values = token_cost(hourly[rows, None], values)
        # A load only decides whether the batch is beyond the runs, so one load on each side speaks for all.
        sides = [batch_is_beyond(posterior, setup, batch) for batch in batches]
        on_side = dict(zip(sides, batches, strict=True))
        found = {side: extrapolations(posterior, setup, batch) for side, batch in on_side.items()}
        if metric == "speedup" and "baseline" in extrapolations(posterior, without_speculation(setup)):
            found = {side: list(dict.fromkeys([*names, "baseline"])) for side, names in found.items()}
        yield Simulated(rows, values, p_overload, [found[side] for side in sides])


def _capacities(curve: Curve, load: Load) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each load, which may be NaN: the draws, the chance of overload, and the batch at capacity."""
    if load.closed:
        caps, rates = np.where(np.isnan(load.amounts), math.inf, load.amounts), np.zeros(len(load.amounts))
    else:
        caps, rates = np.full(len(load.amounts), load.client_cap), np.nan_to_num(load.amounts)
    values = np.array([capacity(curve, cap) for cap in caps])
    return values, (values <= rates[:, None]).mean(axis=1), np.minimum(np.median(curve.cap), caps)


def _values(predictor: Predictor, outcome: Outcome, metric: str) -> np.ndarray:
    if metric == "speedup":
        return _speedup(predictor, outcome)
    if metric in _NEED_NO_LOAD:
        return finished_rate(outcome, predictor.posterior.measured_range["fill"])
    return outcome.running if metric == "batch" else outcome.metric(metric)


def _speedup(predictor: Predictor, on: Outcome) -> np.ndarray:
    """Mean latency off over on. Where both are overloaded, the ratio of the rates that they get through."""
    off = predictor.outcome(without_speculation(on.curve.setup), on.load, new_run=on.curve.new_run)
    with np.errstate(invalid="ignore", divide="ignore"):
        throughputs = on.capacity / off.capacity
        return np.where(
            on.overloaded & off.overloaded, throughputs, off.metric("latency") / on.metric("latency")
        )


def predict(
    posterior: Posterior,
    cases: pd.DataFrame,
    *,
    metric: str,
    prob: float,
    new_run: bool = True,
    hourly: np.ndarray | None = None,
) -> pd.DataFrame:
    """The completed `cases`, less their empty columns, with a band for each."""
    if (
        posterior.runs.empty
        and metric not in _NEED_NO_LOAD
        and cases.rps.isna().all()
        and cases.concurrency.isna().all()
    ):
        warn("no load was given, so it is taken to be one request at a time; give --rps")
        cases = cases.assign(arrivals="closed", concurrency=1.0)
    found = {name: np.empty(len(cases)) for name in ("median", "lower", "upper", "p_overload")}
    extrapolated: list[list[str]] = [[]] * len(cases)
    for part in simulate(Predictor(posterior), cases, metric, new_run=new_run, hourly=hourly):
        for name, values in (band(part.values, prob) | {"p_overload": part.p_overload}).items():
            found[name][part.rows] = values
        for row, names in zip(part.rows, part.extrapolated, strict=True):
            extrapolated[row] = names
    _warn_of_caveats(posterior, cases, extrapolated)
    return shown_columns(cases).assign(**found, extrapolates=[" ".join(names) for names in extrapolated])


def labelled_draws(
    posterior: Posterior, cases: pd.DataFrame, *, metric: str, new_run: bool, hourly: np.ndarray | None = None
) -> "xr.DataArray":
    """The draws behind `predict`, as case × sample."""
    import xarray as xr

    predictor = Predictor(posterior)
    values, extrapolated = np.empty((len(cases), predictor.draws.count)), []
    for part in simulate(predictor, cases, metric, new_run=new_run, hourly=hourly):
        values[part.rows] = part.values
        extrapolated += part.extrapolated
    _warn_of_caveats(posterior, cases, extrapolated)
    shown = shown_columns(cases)
    coords = {
        name: ("case", shown[name].to_numpy()) for name in shown if name not in ("case", "sample", metric)
    }
    return xr.DataArray(values, coords, ("case", "sample"), metric)


def _warn_of_caveats(posterior: Posterior, cases: pd.DataFrame, extrapolated: list[list[str]]) -> None:
    # Setups are slow to make for many cases, and only serve to choose findings and to name an engine.
    needed = posterior.findings or any("version" in names for names in extrapolated)
    warn(*caveats(posterior, extrapolated, about=posterior.setups(cases) if needed else []))


def shown_columns(cases: pd.DataFrame) -> pd.DataFrame:
    """Without the columns that are blank throughout, and with whole numbers as integers."""
    shown = cases.drop(columns="source").loc[:, lambda table: (table.notna() & (table != "")).any()]
    whole = [name for name in _WHOLE if name in shown and shown[name].notna().all()]
    return shown.astype(dict.fromkeys(whole, int))

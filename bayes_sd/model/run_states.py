"""The fitted law at each steady run, and what its percentiles add: the lengths' spread and the tails."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.law import tails
from bayes_sd.law.load import variability
from bayes_sd.law.rounds import moments, rounds_variance
from bayes_sd.law.tails import PERCENTILES, Spread
from bayes_sd.model.design import Design
from bayes_sd.model.draws_at_runs import IN_LIKELIHOOD, Variables
from bayes_sd.model.likelihood import at_runs
from bayes_sd.model.priors import Priors
from bayes_sd.model.setups import Setup
from bayes_sd.model.spread import Lengths, State, parts_of
from bayes_sd.model.spread_calibration import Calibration, calibrate
from bayes_sd.model.thresholds import RULES
from bayes_sd.runs.extent import request_counts

# Less is more likely the server's own jitter, which has its source already.
_LEAST_CV = 0.08
_CVS, _TAILS = np.append(0.0, np.geomspace(0.04, 3.0, 100)), np.linspace(0, 1, 7)
_UNKNOWN_TAIL = 0.5
_TAIL_PULL = 0.02  # a residual of the log percentiles that is worth a tail at either end
_LEAST_DECODING = 0.3  # share of the latency; below it, the outputs' lengths hardly show
_RUNS_WEIGHED = 40  # of each workload, evenly spread


class Tails(NamedTuple):
    calibration: Calibration
    # For each run, of its outputs: see `Spread`. NaN where no run of its workload says.
    length_cv: np.ndarray
    length_tail: np.ndarray


def learn_tails(
    runs: pd.DataFrame,
    setups: list[Setup],
    screened: pd.DataFrame,
    design: Design,
    variables: Variables,
    priors: Priors,
    inherited: Calibration,
) -> Tails:
    is_steady = screened.steady.to_numpy()[design.rows]
    state, steady = _at(_states(runs, setups, screened, design, variables), is_steady), design.rows[is_steady]
    cv, tail = np.array(runs.output_tokens_sd / runs.output_tokens), np.full(len(runs), _UNKNOWN_TAIL)
    workloads = np.array([setup.request_label for setup in setups])
    for label in np.unique(workloads[steady]):
        some, rows = np.flatnonzero(workloads[steady] == label), workloads == label
        some = some[:: max(len(some) // _RUNS_WEIGHED, 1)]
        found, tail[rows] = _output_spread(runs.iloc[steady[some]], _at(state, some))
        cv[rows & np.isnan(cv)] = found
    prompts, outputs, guessed = state.lengths
    lengths = Lengths(
        prompts._replace(tail=tail[steady]),
        outputs._replace(cv=np.nan_to_num(cv[steady]), tail=tail[steady]),
        guessed,
    )
    deployments = np.array([setups[row].deployment.label for row in steady], dtype=str)
    calibration = calibrate(
        runs.iloc[steady], state._replace(lengths=lengths), deployments, priors, inherited
    )
    return Tails(calibration, cv, tail)


def _states(
    runs: pd.DataFrame, setups: list[Setup], screened: pd.DataFrame, design: Design, variables: Variables
) -> State:
    median = {name: np.median(variables[name], axis=(0, 1)).astype(float) for name in IN_LIKELIHOOD}
    data, found, kept = design.data, at_runs(np, median, design.arrays), [setups[row] for row in design.rows]
    runs, screened = runs.iloc[design.rows], screened.iloc[design.rows]
    # A run's own acceptance, or else the curve that was inferred for it.
    stated = [setup.stated_survival() for setup in kept]
    own = np.array([moments(np.zeros(0) if survival is None else survival) for survival in stated]).T
    per_round, pairs = np.where(data["infers_rounds"] > 0, found.inferred_moments, own)
    prompts, outputs = (
        np.array([getattr(setup, name) for setup in kept]).T for name in ("prompt_shape", "output_shape")
    )
    lengths = Lengths(
        Spread(screened.prompt_cv.to_numpy(), _UNKNOWN_TAIL, prompts),
        Spread(0.0, _UNKNOWN_TAIL, outputs),
        1.0 * np.isnan([setup.prompt_cv for setup in kept]),
    )
    return State(
        latency=np.maximum(screened.latency.to_numpy(), found.first.mean),
        first=found.first,
        batch=data["batch"],
        in_flight=data["in_flight"],
        elasticity=found.elasticity,
        gaps=variability(runs.arrivals.to_numpy(), runs.burstiness.to_numpy()),
        free_to_swing=1.0,
        rounds_cv2=rounds_variance(data["decoded"], per_round, pairs) / np.maximum(found.rounds, 1) ** 2,
        lengths=lengths,
        burst=found.burst,
        stalled=1 - data["prefills_apart"],
    )


def _at(nested: Any, rows: np.ndarray) -> Any:
    """The same named tuples, for some of the runs."""
    if isinstance(nested, tuple):
        return type(nested)(*(_at(field, rows) for field in nested))
    return nested[..., rows] if isinstance(nested, np.ndarray) else nested


def _output_spread(runs: pd.DataFrame, state: State) -> tuple[float, float]:
    """The `cv` and `tail` that explain what the other sources leave of a workload's latency percentiles."""
    stated = (runs.output_tokens_sd / runs.output_tokens).to_numpy()
    cv, tail = (axis.reshape(-1, 1) for axis in np.meshgrid(_CVS, _TAILS))
    cv = np.where(np.isnan(stated), cv, stated)
    outputs = Spread(cv, tail)
    parts = list(
        parts_of("latency", state._replace(lengths=state.lengths._replace(outputs=outputs))).values()
    )
    plain, mean = [0.0] * len(parts), state.latency
    middle = tails.median(mean, parts, plain)
    has_mean = (runs.latency_s > 0).to_numpy()
    centre, seen_centre = (
        np.where(has_mean, mean, middle),
        runs.latency_s.fillna(runs.latency_p50_s).to_numpy(),
    )
    residuals = [runs.latency_sd_s.to_numpy() / runs.latency_s.to_numpy() - tails.deviation(parts) / mean]
    with np.errstate(divide="ignore", invalid="ignore"):
        for percentile in PERCENTILES[1:]:
            expected = mean + tails.upper_excess(parts, percentile, plain, request_counts(runs))
            residuals.append(
                np.log(runs[f"latency_p{percentile}_s"].to_numpy() / seen_centre * centre / expected)
            )
    squares = np.where(np.isfinite(residuals), np.square(residuals), 0.0).sum(axis=0)
    best = (squares + (2 * _TAIL_PULL * (tail - _UNKNOWN_TAIL)) ** 2).argmin(axis=0)
    says = np.isfinite(residuals).any(axis=(0, 1)) & (state.mean("tpot") > _LEAST_DECODING * mean)
    if not says.any():
        return np.nan, _UNKNOWN_TAIL
    each = cv[best, np.arange(len(runs))][says]
    # Load adds spread too, which matters where the lengths add little.
    found = np.quantile(each, 0.5 if np.median(each) > RULES.uneven_latency_cv else RULES.calm_quantile)
    return float(found) if found > _LEAST_CV else 0.0, float(np.median(tail[best, 0][says]))

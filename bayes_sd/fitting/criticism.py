"""Each deployment, server start and run, held against the fit's own band."""

import math

import numpy as np
import pandas as pd

from bayes_sd.fitting.problem import Problem
from bayes_sd.model.design import Design
from bayes_sd.model.draws_at_runs import Variables, at_draws
from bayes_sd.model.findings import (
    ODD_RUN,
    ODD_START,
    ODD_TTFT,
    TWO_SPEEDS,
    UNFOLLOWED,
    Finding,
    finding,
)

_CHECKED_DRAWS = 10  # of each chain
_OUTSIDE = 4.6  # scales from the centre: the 99% band of the noise, a Student-t of 4 degrees
# Residuals, as log ratios. A smaller one changes no decision, however steady the other runs are.
_FAR_OFF, _ODD_START, _ODD_RUN, _ODD_TTFT = map(math.log, (2.0, 1.2, 1.2, 3.0))


def criticise(problem: Problem, variables: Variables) -> list[Finding]:
    """With the findings that needed no draws. A run that one of those explains is not named again."""
    explained = {row for one in problem.findings for row in one.rows}
    split = {one.deployment for one in problem.findings if one.cause == TWO_SPEEDS}
    rows, found = problem.design.rows, list(problem.findings)
    table = _residuals(problem.design, variables).assign(row=rows, sweep=problem.runs.sweep.to_numpy()[rows])
    labels = np.array([problem.setups[row].deployment.label for row in rows])
    is_timed = ~problem.screened.impossible.to_numpy()[rows]
    for label, runs in table[is_timed].groupby(labels[is_timed]):
        if abs(runs.residual.median()) > _FAR_OFF:
            found.append(finding(UNFOLLOWED, label, runs.row, {"ratio": math.exp(runs.residual.median())}))
        elif label not in split:
            found += _odd_ones(label, runs[~runs.row.isin(explained)])
    return found


def _residuals(design: Design, variables: Variables) -> pd.DataFrame:
    """Log ratios to the fit: `residual` as `predict` sees it, the others within the run's server start."""
    every = max(variables["log_slowdown"].shape[1] // _CHECKED_DRAWS, 1)
    some = {name: values[:, ::every] for name, values in variables.items()}
    plain = at_draws(design, some | {"start_error": np.zeros_like(some["start_error"])})
    fitted = np.median([expected.observed["log_latency"].location for expected in plain], axis=0)
    data, own = design.data, [expected.observed for expected in at_draws(design, some)]
    table = pd.DataFrame({"start": data["run_start"], "residual": data["observed_log_latency"] - fitted})
    for name, places in (("latency", table.index), ("ttft", data["timed"])):
        location, scale = np.median([seen[f"log_{name}"] for seen in own], axis=0)
        table[name] = pd.Series(data[f"observed_log_{name}"] - location, places)
        table[f"{name}_band"] = pd.Series(_OUTSIDE * scale, places)
    return table


def _odd_ones(label: str, runs: pd.DataFrame) -> list[Finding]:
    found = []
    for _, start in runs.groupby("start"):
        # Its mean error shrinks with its runs, but the band for a new start does not.
        if abs(residual := start.residual.median()) > max(_ODD_START, start.latency_band.median()):
            named = (start.sweep.iloc[0], "")
            found.append(finding(ODD_START, label, start.row, {"ratio": math.exp(residual)}, starts=named))
            runs = runs.drop(start.index)
    for cause, name, least in ((ODD_RUN, "latency", _ODD_RUN), (ODD_TTFT, "ttft", _ODD_TTFT)):
        odd = runs[runs[name].abs() > runs[f"{name}_band"].clip(lower=least)]
        if len(odd):
            found.append(finding(cause, label, odd.row, {"ratio": math.exp(max(odd[name], key=abs))}))
            runs = runs.drop(odd.index)
    return found

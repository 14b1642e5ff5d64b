"""Hardware, engines, precisions or drafters side by side, draw by draw so that shared uncertainty cancels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.cases.filling import LOAD_COLUMNS
from bayes_sd.cases.hardware import require_figures
from bayes_sd.cases.table import Cases, crossed, without_load
from bayes_sd.decisions.answers import as_plain_dict, columns_of
from bayes_sd.decisions.compare import comparison_text
from bayes_sd.decisions.compare.comparison_tables import Tables
from bayes_sd.decisions.compare.contest import Race
from bayes_sd.decisions.compare.fairness import confounding, never_measured
from bayes_sd.decisions.compare.sides import Side, own_columns, sides_of
from bayes_sd.decisions.prices import Price, hourly_prices
from bayes_sd.decisions.slo import time_metric
from bayes_sd.display import Displayed, View
from bayes_sd.errors import Detail, InputError
from bayes_sd.law.load import variability
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.acceptance_origin import acceptance_origin
from bayes_sd.prediction.caveats import caveats, drafter_warnings
from bayes_sd.prediction.outcome import Load
from bayes_sd.runs import CASE_COLUMNS, validate_cases

MAX_LOADS = 64
# The other ways to extrapolate are told by `never_measured`, with the side's name.
_AMOUNTS = ("acceptance", "batch", "k", "input_tokens", "output_tokens")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Displayed):
    """Ratios and differences are to the first side. `load` names the column of loads: rps or concurrency."""

    headline: str
    metric: str
    load: str
    prob: float
    threshold: float
    sides: pd.DataFrame  # each side's case columns, its price and whether it was measured
    table: pd.DataFrame  # a row for each metric, load and side
    by_load: pd.DataFrame  # the same for `metric` alone, from an idle server up to capacity
    crossovers: pd.DataFrame  # the loads at which the likeliest winner changes
    phases: pd.DataFrame  # seconds of mean latency in each phase, at the first load
    warnings: list[str]

    def _view(self) -> View:
        shown = ("metric", self.load, "side", "median", "lower", "upper", "ratio", "p_best")
        return View(self.headline, table=columns_of(self.table, *shown))

    def to_dict(self) -> dict[str, Any]:
        return as_plain_dict(self)


def compare(
    posteriors: Sequence[Posterior],
    cases: Cases,
    columns: Mapping[str, Any],
    *,
    metric: str,
    price: Price,
    threshold: float,
    prob: float,
    new_run: bool,
) -> Comparison:
    metric = time_metric(metric)
    if not isinstance(threshold, int | float) or not 0 < threshold < 1:
        raise InputError(f"threshold must be between 0 and 1, such as 0.05 for 5%, not {threshold!r}")
    if isinstance(cases, Mapping):
        columns, cases = {**cases, **columns}, None
    sides, varied = sides_of(posteriors, cases, without_load(columns))
    kind = _loads(sides[0], {name: columns.get(name) for name in LOAD_COLUMNS})
    race, messages = _race_of_those_that_start(sides, kind, new_run)
    sides, load = race.sides, "concurrency" if kind.closed else "rps"
    amounts = kind.amounts if len(kind.amounts) else np.array([race.moderate_load()])
    hourly = hourly_prices(price, [side.setup.deployment for side in sides], posteriors[0].catalogue)
    tables = Tables(race, load, threshold, prob)

    outcomes, ladder = race.outcomes(amounts), race.ladder()
    parts = [tables.times(outcomes, amounts, metric)]
    for within in amounts if kind.closed else [math.nan]:
        parts += tables.throughputs(within, hourly)
    table = pd.concat(parts, ignore_index=True)
    rungs = race.outcomes(ladder)
    by_load, changes = tables.times(rungs, ladder, metric), tables.crossovers(rungs, ladder, metric)
    phases = tables.phases(amounts[0])

    confounded = confounding(sides, varied)
    messages += never_measured(sides) + confounded
    messages += [message for side in sides for message in caveats(side.posterior, about=[side.setup])]
    for side in sides:
        messages += drafter_warnings(side.posterior, side.setup)
        messages += map(Detail, acceptance_origin(side.posterior, side.setup))
    messages += _extrapolating(posteriors[0], times=parts[0], capacities=parts[1])
    return Comparison(
        headline=comparison_text.headline(
            race.contest(outcomes, metric),
            sides,
            table=table,
            by_load=by_load,
            crossovers=changes,
            phases=phases,
            threshold=threshold,
            prob=prob,
            chosen_load=not len(kind.amounts),
            confounded=bool(confounded),
        ),
        metric=metric,
        load=load,
        prob=prob,
        threshold=threshold,
        sides=_sides_table(sides, hourly),
        table=table,
        by_load=by_load,
        crossovers=changes,
        phases=phases,
        warnings=list(dict.fromkeys(messages)),
    )


def _extrapolating(posterior: Posterior, *, times: pd.DataFrame, capacities: pd.DataFrame) -> list[str]:
    beyond = [
        [name for name in dict.fromkeys(" ".join(rows.extrapolates).split()) if name in _AMOUNTS]
        for _, rows in times.groupby("side", sort=False)
    ]
    messages = caveats(posterior, beyond, noun="side", about=())
    if "batch" in " ".join(capacities.extrapolates).split():
        messages.append(
            "Capacity, and so cost, needs a larger batch than was measured. Its band is wider for it; "
            "with --concurrency it is the throughput at that batch."
        )
    return messages


def _sides_table(sides: list[Side], hourly: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame([side.case for side in sides])
    known = (*CASE_COLUMNS, *own_columns(side.posterior for side in sides))
    table = table[[name for name in known if name in table]].astype({"gpus": int, "k": int})
    table.insert(0, "side", [side.name for side in sides])
    return table.assign(cost_per_hour=hourly, measured=[side.measured for side in sides])


def _loads(side: Side, columns: Mapping[str, Any]) -> Load:
    """Its amounts are empty if none was given."""
    rows = crossed(None, columns)
    if len(rows) > MAX_LOADS:
        raise InputError(f"{len(rows):,} loads are past the limit of {MAX_LOADS}")
    rows = rows if len(rows) else pd.DataFrame(index=[1])
    loads = validate_cases(rows.assign(**side.case), source="cases", catalogue=side.posterior.catalogue)
    closed = bool(loads.arrivals.iloc[0] == "closed")
    if len(loads[["arrivals", "burstiness", *([] if closed else ["concurrency"])]].drop_duplicates()) > 1:
        raise InputError(
            "compare takes one kind of load: several rates, or several closed-loop concurrencies"
        )
    cap = math.inf if closed else float(loads.concurrency.fillna(math.inf).iloc[0])
    gaps = float(variability(loads.arrivals.to_numpy(), loads.burstiness.to_numpy())[0])
    return Load(pd.unique(loads["concurrency" if closed else "rps"].dropna().to_numpy()), closed, gaps, cap)


def _race_of_those_that_start(sides: list[Side], kind: Load, new_run: bool) -> tuple[Race, list[str]]:
    kept, messages, causes = [], [], set()
    for side in sides:
        require_figures(side.posterior, side.setup.deployment.hardware)
        if refusal := side.predictor.feasibility.refusal(side.setup):
            messages.append(f"{side.name} is left out: {refusal.reason}.")
            causes.add(refusal.cause)
            continue
        kept.append(side)
        if risk := side.predictor.feasibility.risk(side.setup):
            messages.append(f"{side.name} may fail to start: {risk.reason}.")
    if len(kept) < 2:
        advice = "; give more --gpus" if "memory" in causes else ""
        raise InputError(f"{' '.join(messages)} Nothing is left to compare{advice}")
    return Race(kept, kind, new_run=new_run), messages

"""Each kind of plot: its table, and the chart of that table."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from bayes_sd.cases.table import case_columns
from bayes_sd.errors import InputError
from bayes_sd.posterior import Posterior
from bayes_sd.reporting import charts, tables
from bayes_sd.reporting.chart import Chart
from bayes_sd.reporting.cost_lines import costs_table
from bayes_sd.reporting.frontier import frontier_servers, frontier_table
from bayes_sd.reporting.plotted import servers_of
from bayes_sd.runs import validate_cases

KINDS = ("bands", "speedup", "phases", "costs", "best-k", "frontier")


def table_of(
    posterior: Posterior, kind: str, metric: str, prob: float, columns: Mapping[str, Any]
) -> pd.DataFrame:
    if kind not in KINDS:
        raise InputError(f"no plot is named {kind!r}; choose from {', '.join(KINDS)}")
    if kind != "bands" and metric != "latency":
        raise InputError("only the bands plot takes a metric")
    if kind == "costs":
        return costs_table(posterior, columns, prob)
    if kind == "best-k":
        return tables.best_k_table(*tables.best_k_grid(posterior, columns))
    if kind == "frontier":
        return frontier_table(frontier_servers(posterior, columns), prob)
    servers = servers_of(posterior, columns)
    if kind == "phases":
        return tables.phases_table(servers, prob)
    if "speedup" in (kind, metric):
        return tables.speedup_table(servers, prob)
    return tables.bands_table(servers, metric, prob)


def predicted_chart(posterior: Posterior, predicted: pd.DataFrame, metric: str, prob: float) -> Chart:
    """What `predict` gave, over the runs that measured the same setups."""
    cases = validate_cases(
        predicted.loc[:, predicted.columns.isin(case_columns(posterior))], catalogue=posterior.catalogue
    )
    # `predict` leaves out a column that is blank throughout.
    cases = cases.assign(**{name: "" for name in posterior.by if name not in cases})
    return charts.bands_chart(tables.with_measured(posterior, cases, predicted, metric), metric, prob)


def chart_of(table: pd.DataFrame, kind: str, metric: str, prob: float) -> Chart:
    if kind == "costs":
        return charts.costs_chart(table, prob)
    if kind == "best-k":
        return charts.best_k_chart(table)
    if kind == "frontier":
        return charts.frontier_chart(table, prob)
    if kind == "phases":
        return charts.phases_chart(table, prob)
    return charts.bands_chart(table, "speedup" if kind == "speedup" else metric, prob)

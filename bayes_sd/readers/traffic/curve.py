"""A traffic curve: requests per second over time, from a table, a Grafana export or Prometheus."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.errors import InputError
from bayes_sd.files import decode, read_start, read_text, user_path
from bayes_sd.readers.documents import is_json, parse_json, whole
from bayes_sd.readers.find import is_url
from bayes_sd.readers.metrics.series import TimeSeries, series_in
from bayes_sd.readers.times import (
    DAY,
    HOUR,
    check_span,
    columns_of_times,
    may_be_dates,
    read_times,
    usual_step,
)
from bayes_sd.readers.traffic.from_metrics import METRICS, fleet_traffic
from bayes_sd.readers.traffic.rates import as_rates, asked_columns, rate_columns, read_amounts
from bayes_sd.runs.cells import tidy
from bayes_sd.runs.reading import MAX_ROWS, read_cells

# A step this many times the usual one is a gap, and no mere jitter.
_UNEVEN = 1.5
type TrafficSource = pd.DataFrame | pd.Series | str | Path | Traffic


class Traffic(NamedTuple):
    """`rps[i]` holds from `edges[i]` to `edges[i + 1]`, in seconds from `origin` or else from hour 0."""

    edges: np.ndarray
    rps: np.ndarray
    origin: pd.Timestamp | None
    warnings: list[str]


def read_traffic(given: TrafficSource, column: str | Iterable[str] | None = None) -> Traffic:
    """`column` names the rate among several. More than one, or "all", are added up.

    Where a column does not say its unit, that follows its name, as in "Sum=requests_per_hour".
    """
    asked = asked_columns(column)
    if isinstance(given, Traffic):
        if column:
            raise InputError("--column names a rate in a traffic curve, and a trace has none")
        return given
    if isinstance(given, str | Path) and (history := _from_prometheus(given)):
        series, source = history
        times, rps, warnings = fleet_traffic(series, asked, source)
        check_span(times, source)
        return Traffic(times - times[0], rps, pd.Timestamp(times[0], unit="s", tz="UTC"), warnings)
    cells, source = _cells(given)
    table = tidy(cells, source, every_column=True)
    if len(table.columns) < 2 or len(table) < 2:
        raise InputError(f"{source}: a traffic curve needs a time column, a rate column and two rows or more")
    if not any(re.search(r"[^\W\d_]{2}", re.sub(r"(?<=\d)_?[ap]m|req_s", "", name)) for name in table):
        raise InputError(f"{source}: it has no headings; put a first row such as time,rps above the numbers")
    messages: list[str] = []
    timing = columns_of_times(table)
    chosen = rate_columns(table.drop(columns=timing), asked, source)
    typed = cells.set_axis(table.columns, axis="columns")
    read = {name: read_amounts(table[name], typed[name], unit, source) for name, unit in chosen.items()}
    rates = pd.DataFrame({name: amounts for name, (amounts, _) in read.items()}, table.index)
    known = rates.notna().any(axis=1).to_numpy()
    if known.sum() < 2:
        raise InputError(f"{source}: a traffic curve needs two rows or more with a rate")
    if not known.all():
        blank = table.index[~known]
        messages.append(f"{source}: {len(blank):,} rows have no rate and are left out, first row {blank[0]}.")
    infer = partial(_unit_of_times, name=timing[0], source=source, messages=messages)
    seconds, origin = read_times(table.loc[known, timing], source, messages, infer)
    for name, (_, unit) in read.items():
        rates.loc[known, name] = as_rates(rates[name][known], seconds, unit, source, messages)
    curve = pd.DataFrame({"second": seconds, "rps": rates[known].sum(axis=1).to_numpy()}, table.index[known])
    curve = curve.drop_duplicates().sort_values("second", kind="stable")
    if (repeated := curve.second.duplicated(keep=False)).any():
        first, second = curve.index[repeated][:2]
        raise InputError(
            f"{source} rows {first} and {second}: one time has two rates. Give each "
            "series its own column (in Grafana, join them by time), and use UTC if the clocks changed"
        )
    if len(curve) < 2:
        raise InputError(f"{source}: a traffic curve needs two different times")
    if not curve.rps.any():
        raise InputError(f"{source}: every rate is 0, so there is nothing to plan for")
    check_span(curve.second.to_numpy(), source)
    steps = np.diff(curve.second)
    usual = usual_step(steps)
    if steps.max() > _UNEVEN * usual:
        messages.append(
            f"{source}: the times are uneven. Each rate is taken to hold until the next, "
            f"for as long as {steps.max() / 60:,.0f} minutes after row {curve.index[steps.argmax()]}."
        )
    return Traffic(
        np.append(curve.second, curve.second.iloc[-1] + usual), curve.rps.to_numpy(), origin, messages
    )


def _unit_of_times(numbers: np.ndarray, name: str, source: str, messages: list[str]) -> float | None:
    """A spreadsheet's dates, or else the unit in which the curve covers a day or a week."""
    steps = np.diff(np.unique(numbers))
    if may_be_dates(numbers) and ((steps < 1).all() or name == "date"):
        return DAY
    spans = np.ptp(numbers) + np.array([0.0, np.median(steps)]) if len(steps) else np.zeros(0)
    for unit, word in ((1.0, "seconds"), (60.0, "minutes"), (HOUR, "hours")):
        if np.isin(spans * unit, [DAY, 7 * DAY]).any():
            messages.append(
                f"{source}: column {name} has no unit. It is read as {word}, which make whole days."
            )
            return unit
    return None


def _from_prometheus(given: str | Path) -> tuple[list[TimeSeries], str] | None:
    """None for a table."""
    if is_url(given):
        from bayes_sd.readers.metrics.prometheus import fetch  # It imports httpx, which files don't need.

        return fetch(str(given), METRICS)
    path = user_path(given)
    if not is_json(decode(read_start(path))):
        return None
    answers = whole(parse_json(read_text(path), path))
    return [each for answer in answers for each in series_in(answer, str(path))], str(path)


def _cells(given: TrafficSource) -> tuple[pd.DataFrame, str]:
    if isinstance(given, str | Path):
        return read_cells(user_path(given)), str(given)
    if isinstance(given, pd.Series):
        given = given.to_frame(given.name if isinstance(given.name, str) else "rps")
    if not isinstance(given, pd.DataFrame):
        raise InputError(f"traffic must be a file, a DataFrame or a Series, not {type(given).__name__}")
    if len(given) > MAX_ROWS:
        raise InputError(f"traffic: more than the limit of {MAX_ROWS:,} rows")
    if given.index.dtype.kind in "mM" or len(given.columns) == 1 or given.index.name not in (None, "row"):
        given = given.rename_axis(given.index.name or "time").reset_index(allow_duplicates=True)
    return given, "traffic"

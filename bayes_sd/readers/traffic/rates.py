"""Which columns of a traffic curve hold requests, and in what unit. Nothing is a rate unless it says so."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
import pandas as pd

from bayes_sd.errors import InputError
from bayes_sd.readers.times import DAY, HOUR, usual_step
from bayes_sd.runs.cells import only_numbers, read_numbers
from bayes_sd.runs.columns import known_column, snake_case
from bayes_sd.runs.numbers import AMBIGUITY, AMBIGUOUS

# The seconds over which a value counts requests; or a count for each row's interval; or a running total.
type Unit = float | Literal["count", "counter"]

_REQUESTS = r"(?:requests?|reqs?|queries|calls|hits|ops|arrivals)"
_PER = rf"(?:^|{_REQUESTS}_(?:[a-z]+_)?)per"
_SPANS = {"s|sec|second": 1.0, "m|min|minute": 60.0, "h|hr|hour": HOUR, "d|day": DAY}
_RATES = {
    re.compile(rf"(?:^|_)(?:(?:[rq]|req)p|(?:{_PER}|{_REQUESTS}|[rqc])_)(?:{span})(?:_|$)"): seconds
    for span, seconds in _SPANS.items()
} | {
    re.compile(rf"(?:^|_)hourly_{_REQUESTS}"): HOUR,
    re.compile(rf"(?:^|_)daily_{_REQUESTS}"): DAY,
    # A bare rate is for a second, in this field and in PromQL.
    re.compile(r"^(?:ops|(?:request_|req_|arrival_)?rate)$"): 1.0,
}
# Grafana names a series after its query. One that is scaled, as by * 60, has more at its end.
_QUERY = re.compile(
    r"(?:sum_(?:by_\w+_)?)?(i?rate|increase)_\w*(?:request_success_total|requests_total|seconds_count)\w*?_(\d+)([smhd])"
)
_COUNT = re.compile(rf"(?:number_of|no_of|num|n|count_of)_{_REQUESTS}|{_REQUESTS}_count")
_NOT_REQUESTS = re.compile(
    r"(?:^|_)(?:tok(?:ens?)?|tps|[kmg]?b(?:ytes|its)?|err(?:ors?)?|fail\w*|latency|ms)(?:_|$)"
)
_WITH_UNIT = re.compile(r"(.*\d)\s*(K|k|Mil)?\s*([A-Za-z/][A-Za-z/ ]*)?")
_WHOLE = re.compile(r"\d*|[1-9]\d{0,2}(?:[.,]\d{3})+")
_MULTIPLES = {"": 1, "k": 1e3, "mil": 1e6}
# A column is one of numbers if this share of its first cells are.
_FIRST_CELLS, _MOSTLY = 100, 0.5
# What only ever rises over this many points is more likely a running total.
_RISING_POINTS = 6
# Steps this close to the usual one are even.
_JITTER = 0.05


def asked_columns(column: str | Iterable[str] | None) -> dict[str, Unit | None]:
    """Each name, with any unit that follows its last equals sign."""
    asked: dict[str, Unit | None] = {}
    for text in [column] if isinstance(column, str) else column or []:
        name, _, said = str(text).rpartition("=")
        unit: Unit | None = "count" if said == "count" else "counter" if said == "counter" else _per(said)
        asked |= {name: unit} if name and unit and said.replace("/", "_").isidentifier() else {text: None}
    return asked


def _per(text: str) -> float | None:
    name = snake_case(text)
    if _NOT_REQUESTS.search(name):
        return None
    if query := _QUERY.fullmatch(name):
        return int(query[2]) * (_per(f"per_{query[3]}") or 0) if query[1] == "increase" else 1.0
    return next((seconds for spelling, seconds in _RATES.items() if spelling.search(name)), None)


def only_rises(values: np.ndarray) -> bool:
    return bool(len(values) >= _RISING_POINTS and (np.diff(values) >= 0).all() and values[-1] > values[0])


def increases(counter: np.ndarray) -> np.ndarray:
    """From each reading to the next. A counter that fell was restarted, and has counted from 0 since."""
    return np.where(np.diff(counter) < 0, counter[1:], np.diff(counter))


def rate_columns(
    table: pd.DataFrame, asked: Mapping[str, Unit | None], source: str
) -> dict[str, Unit | None]:
    """The columns to add up, each with the unit that the user gave it."""
    numeric = [
        name
        for name in table
        if name != "unnamed_0"
        and table[name].dropna().head(_FIRST_CELLS).astype(str).str.match(r"\W*\d").mean() >= _MOSTLY
    ]
    if list(asked) == ["all"] and "all" not in table and numeric:
        return dict.fromkeys(numeric, asked["all"])
    named = {
        snake_case(name) if snake_case(name) in table else (known_column(name) or (name,))[0]: unit
        for name, unit in asked.items()
    }
    if unknown := [name for name in named if name not in table]:
        raise InputError(
            f"{source}: no column is named {unknown[0]!r}; it has {', '.join(table.columns[:20])}"
        )
    if named:
        return named
    rated = [name for name in table if _per(name)] or [name for name in table if _COUNT.fullmatch(name)]
    if len(found := rated or numeric or list(table)) == 1:
        return dict.fromkeys(found)
    if not rated and not numeric:
        raise InputError(f"{source}: no column holds a rate; name one rps")
    raise InputError(
        f"{source}: say which column is the rate, with --column, or add them up with --column all. "
        f"It has {', '.join(found[:20])}"
    )


def read_amounts(
    cells: pd.Series, typed: pd.Series, told: Unit | None, source: str
) -> tuple[np.ndarray, Unit | None]:
    """From the cells as they were read and as they were typed, with NaN for a blank.

    A unit in a cell goes before the user's, and that before the heading's. Rates come as requests/s.
    Counts come with the user's unit, or with None if only their heading says that they are counts.
    """
    name = str(cells.name)
    unit = told or _per(name)
    is_count = isinstance(unit, str) or (unit is None and _COUNT.fullmatch(name) is not None)
    scales = np.full(len(cells), 1 / unit if isinstance(unit, float) else 1 if is_count else np.nan)
    plain = cells.tolist()
    # Requests are whole, so in a count or over a long span 3.600 has a thousands separator.
    if is_count or (isinstance(unit, float) and unit >= HOUR):
        texts = [cell.strip() if isinstance(cell, str) else cell for cell in typed.tolist()]
        if all(isinstance(text, str) and _WHOLE.fullmatch(text) for text in texts):
            plain = [re.sub(r"\D", "", text) or None for text in texts]
    for row, cell in enumerate(plain):
        if isinstance(cell, str) and cell.strip().lower() in ("undefined", "no data"):
            plain[row] = None
        elif isinstance(cell, str) and (found := _WITH_UNIT.fullmatch(cell.strip()[:100])):
            per = _per(re.sub("^/", "per ", found[3] or ""))
            if per or not found[3]:
                plain[row], is_count = found[1], is_count and not per
                scales[row] = (1 / per if per else scales[row]) * _MULTIPLES[(found[2] or "").lower()]
    read = read_numbers(pd.Series(plain, dtype=object))
    numbers = only_numbers(read)
    for row in np.flatnonzero(read.notna() & ~((numbers >= 0) & np.isfinite(numbers)))[:1]:
        cause = AMBIGUITY if AMBIGUOUS.fullmatch(str(plain[row])) else "is not a request rate of 0 or more"
        raise InputError(
            f"{source} row {cells.index[row]}, column {name}: {str(cells.iloc[row])[:40]!r} {cause}"
        )
    if _NOT_REQUESTS.search(name) and told is None and np.isnan(scales[numbers > 0]).any():
        raise InputError(
            f"{source}: column {name} does not count requests. Give a column rps; tokens a second "
            "are that times the tokens of a request"
        )
    if np.isnan(scales[numbers > 0]).any():
        raise _unclear(name, source, "could be a count for each interval or a rate")
    return numbers * np.nan_to_num(scales), unit if is_count else 1.0


def as_rates(
    amounts: pd.Series, seconds: np.ndarray, unit: Unit | None, source: str, messages: list[str]
) -> np.ndarray:
    """Counts are of the interval that starts at their row's time."""
    values, name = amounts.to_numpy(), str(amounts.name)
    times, firsts, places = np.unique(seconds, return_index=True, return_inverse=True)
    if isinstance(unit, float) or len(times) < 2:
        return values
    steps = np.diff(times)
    if unit == "counter":
        totals = pd.Series(values[firsts]).interpolate(limit_direction="both").to_numpy()
        rates = increases(totals) / steps
        # The last row has no interval of its own, so it repeats the rate before it.
        return np.asarray(np.append(rates, rates[-1])[places])
    usual = usual_step(steps)
    if unit is None and only_rises(values[firsts]):
        raise _unclear(name, source, "only rises, so it may be a running total")
    if steps.min() < (1 - _JITTER) * usual:
        raise _unclear(name, source, "has counts for intervals of unclear length")
    peaks = " A busier hour within one does not show." if usual > (1 + _JITTER) * HOUR else ""
    messages.append(f"{source}: column {name} is read as the requests in each {usual / 60:g} minutes.{peaks}")
    return np.asarray(values / usual)


def _unclear(name: str, source: str, cause: str) -> InputError:
    return InputError(
        f"{source}: column {name} {cause}. Say what it is with --column {name}=UNIT, or all=UNIT. "
        "UNIT is rps, requests_per_minute, requests_per_hour, requests_per_day, count (in each row's "
        "interval) or counter (a running total)"
    )

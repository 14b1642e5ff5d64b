"""The one reader of dates and times, as programs, spreadsheets and people write them."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from bayes_sd.errors import InputError
from bayes_sd.runs.cells import only_numbers, read_numbers
from bayes_sd.runs.numbers import AMBIGUITY, AMBIGUOUS

HOUR, DAY = 3600.0, 86400.0
MAX_DAYS = 370
_NAMES = re.compile(
    r"(?:start_|unix_|epoch_)?(?:time|timestamp|date|datetime|date_time|epoch|ts|t|start)(?:_.*)?"
)
_UNITS = {
    "(?:s|secs?|seconds?)": 1.0,
    "(?:mins?|minutes?)": 60.0,
    "(?:h|hrs?|hours?)": HOUR,
    "days?": DAY,
}
_PARTS_OF_A_SECOND = {"(?:ms|millis(?:econds)?)": 1e-3, "us": 1e-6, "ns": 1e-9}
_CLOCK = re.compile(
    r"(\d{1,3})(?::([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?|(?=\s*[ap]))\s*(?:([ap])\.?m\.?)?", re.I
)
_DAY_OR_MONTH_FIRST = re.compile(r"\d{1,2}[./-]\d{1,2}[./-]\d")
_HAS_DATE = re.compile(r"\d{4}|\d-[a-z]{3}-\d\d|\d[./-]\d\d?[./-]\d\d", re.I)
# A column is one of numbers if over this share of its first cells are; the rest are then mistakes.
_FIRST_CELLS, _MOSTLY = 100, 0.5
# A Unix time from 2001 on is above this, in seconds.
_EPOCH = 1e9
# A spreadsheet counts days: these are the years 2000 to 2100, and 1970.
_SPREADSHEET_DAYS, _SPREADSHEET_1970 = (36526, 73050), 25569


class UnitUnknown(InputError):
    """The times are numbers, and nothing tells what they count."""


class Times(NamedTuple):
    seconds: np.ndarray  # from `origin`, or from hour 0 without one
    origin: pd.Timestamp | None


# From a column's numbers, the seconds in their unit, or None if that is not clear.
type InferUnit = Callable[[np.ndarray], float | None]


def columns_of_times(table: pd.DataFrame) -> list[str]:
    """Those named as times, or else the first."""
    named = [
        name
        for name in table
        if _NAMES.fullmatch(name)
        or re.fullmatch(f"(?:elapsed_)?(?:{'|'.join(_UNITS)})(?:_of_.*|_utc)?", name)
    ]
    return named or [table.columns[0]]


def read_times(table: pd.DataFrame, source: str, messages: list[str], infer: InferUnit) -> Times:
    """From one column, or from a date or day beside a time of day. `infer` is for numbers without a unit."""
    alone = len(table.columns) == 1
    parts = [_column(table[name], name, source, messages, alone, infer) for name in table]
    dated = [part for part in parts if part.origin is not None]
    for part in dated:
        if part.origin != pd.Timestamp(part.origin).normalize() or (part.seconds % DAY).any():
            return part
    offsets = [part.seconds for part in parts if part.origin is None] + [part.seconds for part in dated[:1]]
    return Times(np.sum(offsets, axis=0), dated[0].origin if dated else None)


def read_moment(text: str) -> float | None:
    """One date or Unix time, as Unix seconds. It is in UTC unless it says otherwise."""
    with suppress(InputError):
        origin = read_times(pd.DataFrame({"time": [text]}), "", [], lambda _: None).origin
        return None if origin is None else origin.timestamp()
    return None


def check_span(seconds: np.ndarray, source: str) -> None:
    if (days := np.ptp(seconds) / DAY) > MAX_DAYS:
        raise InputError(f"{source}: it spans {days:,.0f} days, past the limit of {MAX_DAYS}")


def usual_step(steps: np.ndarray) -> float:
    return float(np.quantile(steps, 0.5, method="lower"))


def _column(
    cells: pd.Series, name: str, source: str, messages: list[str], alone: bool, infer: InferUnit
) -> Times:
    def refuse(bad: np.ndarray, cause: str) -> None:
        if bad.any():
            row = int(bad.argmax())
            raise InputError(
                f"{source} row {cells.index[row]}, column {name}: {str(cells.iloc[row])[:40]!r} {cause}"
            )

    refuse(cells.isna().to_numpy(), "is blank where a time should be")
    cells = _parsed(cells)
    advice = "is not a time like the others; write times as 2026-01-31 14:00, 14:00 or Unix time"
    if cells.dtype.kind in "fiu":
        refuse(~np.isfinite(numbers := cells.to_numpy(float, na_value=np.nan)), advice)
        return _from_numbers(numbers, name, source, infer)
    if cells.dtype.kind == "M":
        return _since_first(cells, cells.iloc[0])
    if cells.dtype.kind == "m":
        return Times(cells.dt.total_seconds().to_numpy(), None)
    texts = cells.astype(str).str.replace(r"\s+", " ", regex=True).str.strip(" '\u200b\ufeff")
    first = texts[texts != ""].head(_FIRST_CELLS)
    if (np.isfinite(only_numbers(read_numbers(first))) | first.str.fullmatch(AMBIGUOUS)).mean() > _MOSTLY:
        numbers = only_numbers(read_numbers(texts))
        refuse(np.isnan(numbers) & texts.str.fullmatch(AMBIGUOUS).to_numpy(), AMBIGUITY)
        refuse(~np.isfinite(numbers), advice)
        return _from_numbers(numbers, name, source, infer)
    if _CLOCK.fullmatch(texts.iloc[0]):
        clocks = [_CLOCK.fullmatch(text) for text in texts]
        refuse(np.array([clock is None for clock in clocks]), advice)
        seconds = np.array([_clock_seconds(clock) for clock in clocks if clock])
        # 23:00, 00:00 is the next day.
        return Times(np.unwrap(seconds, period=DAY) if alone and _wraps(seconds) else seconds, None)

    parsed = _dates(texts)
    refuse(min(parsed, key=lambda dates: dates.isna().sum()).isna().to_numpy(), advice)
    # Read the wrong way round, consecutive days are months apart.
    found = sorted(
        (
            _since_first(dates, _as_written(dates.iloc[0], texts.iloc[0]))
            for dates in parsed
            if dates.notna().all()
        ),
        key=lambda times: float(np.ptp(times.seconds)),
    )
    if (
        len(found) == 2
        and np.ptp(found[0].seconds) == np.ptp(found[1].seconds)
        and found[0].origin != found[1].origin
    ):
        messages.append(
            f"{source}: {texts.iloc[0]!r} could be day or month first, so only the time of day is shown."
        )
        start = pd.Timestamp(found[0].origin)
        return Times(found[0].seconds + (start - start.normalize()).total_seconds(), None)
    return found[0]


def _wraps(seconds: np.ndarray) -> bool:
    """Whether the clock runs one way in short steps, but for midnight. A shuffled day does not."""

    def one_way(steps: np.ndarray) -> bool:
        return bool((steps >= 0).all() or (steps <= 0).all())

    return not one_way(np.diff(seconds)) and one_way(np.diff(np.unwrap(seconds, period=DAY)))


def _clock_seconds(clock: re.Match[str]) -> float:
    hours = int(clock[1]) % 12 + 12 * (clock[4].lower() == "p") if clock[4] else int(clock[1])
    return hours * HOUR + int(clock[2] or 0) * 60 + float(clock[3] or 0)


def _parsed(cells: pd.Series) -> pd.Series:
    """Numbers or ISO dates, where all are, which Arrow reads many times faster than the general way."""
    if cells.dtype.kind in "fiumM":
        return cells
    for kind in (pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            read: pd.Series = pa.array(cells, from_pandas=True).cast(kind).to_pandas().set_axis(cells.index)
            zone = read.dtype.kind == "M" and read.dt.tz and pd.Timestamp(cells.iloc[0]).tz
            return read.dt.tz_convert(zone) if zone else read
    return cells
    return read if read.dtype.kind == "f" else cells


def _dates(texts: pd.Series) -> list[pd.Series]:
    """Day first and month first, where it may be either. One format for all is the quick way."""
    texts = texts.where(texts.str.contains(_HAS_DATE))
    is_either = _DAY_OR_MONTH_FIRST.match(str(texts.iloc[0]))
    with warnings.catch_warnings(action="ignore"):
        for layout in (None if is_either else "ISO8601", "mixed"):
            readings = [
                pd.to_datetime(texts, format=layout, dayfirst=day_first, utc=True, errors="coerce")
                for day_first in ((True, False) if is_either else (False,))
            ]
            if any(dates.notna().all() for dates in readings):
                break
    if is_either and layout == "mixed":  # pandas turns a date round if it fits only the other way.
        first = pd.to_numeric(texts.str.extract(r"^(\d+)")[0])
        return [
            readings[0].where(readings[0].dt.day == first),
            readings[1].where(readings[1].dt.month == first),
        ]
    return readings


def _as_written(moment: pd.Timestamp, text: str) -> pd.Timestamp:
    """In the time zone that its text has, or in none."""
    with warnings.catch_warnings(action="ignore"):
        return moment.tz_convert(pd.to_datetime(text, errors="coerce").tz)


def _since_first(dates: pd.Series, origin: pd.Timestamp) -> Times:
    return Times((dates - dates.iloc[0]).dt.total_seconds().to_numpy(), origin)


def _from_numbers(numbers: np.ndarray, name: str, source: str, infer: InferUnit) -> Times:
    if numbers.min() >= _EPOCH:
        # Seconds, milliseconds, microseconds or nanoseconds.
        seconds = numbers / 1000.0 ** int(np.log10(numbers.min() / _EPOCH) // 3)
        return Times((seconds - seconds[0]).round(3), pd.Timestamp(round(seconds[0]), unit="s", tz="UTC"))
    for spelling, unit in (_UNITS | _PARTS_OF_A_SECOND).items():
        if re.search(f"(?:^|_){spelling}(?:_of_.*|_utc)?$", name):
            return Times(numbers * unit, None)
    if (inferred := infer(numbers)) is None:
        raise UnitUnknown(
            f"{source}: the numbers in column {name} could be hours, minutes or seconds, or parts of one; "
            "name the column hour, minute, time_s or time_ms, or write dates"
        )
    if inferred == DAY and may_be_dates(numbers):
        seconds = (numbers - _SPREADSHEET_1970) * DAY
        # A spreadsheet keeps milliseconds, but people round its days further.
        seconds = seconds.round(0 if np.allclose(seconds, seconds.round(), rtol=0, atol=0.05) else 3)
        return Times((seconds - seconds[0]).round(3), pd.Timestamp(seconds[0], unit="s").round("ms"))
    return Times(numbers * inferred, None)


def may_be_dates(numbers: np.ndarray) -> bool:
    return bool(_SPREADSHEET_DAYS[0] < numbers.min() < _SPREADSHEET_DAYS[1])

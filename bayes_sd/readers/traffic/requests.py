"""The requests of one log, as checked numbers."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.errors import InputError
from bayes_sd.files import user_path
from bayes_sd.readers.times import DAY, Times, UnitUnknown, may_be_dates, read_times
from bayes_sd.readers.traffic.prefixes import cached_tokens
from bayes_sd.readers.traffic.request_files import check_count, named_columns, read_log
from bayes_sd.runs.cells import marks_of_counts, only_numbers, read_numbers
from bayes_sd.runs.columns import snake_case

type Log = pd.DataFrame | str | Path

_MOST_TOKENS = 1e8
# The seconds that whole numbers count, by the heading of the prompts: in Mooncake, BurstGPT and vLLM.
_UNIT_BY_LAYOUT = {"inputlength": 1e-3, "requesttokens": 1.0, "inputlens": 1.0}
# No log has more requests a second than this.
_BUSIEST = 2000


class Requests(NamedTuple):
    """In order of time. A request without both lengths has NaN for them, and counts only as an arrival."""

    source: str
    prompts: np.ndarray
    outputs: np.ndarray
    cached: np.ndarray | None
    times: Times | None
    notes: list[str]


def read_requests(log: Log) -> Requests:
    if isinstance(log, pd.DataFrame):
        source = "trace"
        check_count(len(log), source)
        table = log.assign(time=log.index) if log.index.dtype.kind in "mM" else log
        table = table.set_axis(pd.RangeIndex(1, len(log) + 1, name="row"))
    elif isinstance(log, str | Path):
        source, table = str(log), read_log(user_path(log))
    else:
        raise InputError(f"a trace must be a file or a DataFrame, not {type(log).__name__}")
    names = named_columns(table.columns, source)
    counts = [table[names[role]] for role in ("input", "output", "cached") if role in names]
    marks = set().union(*map(marks_of_counts, counts))
    prompts, outputs = (_tokens(table[names[role]], marks, source) for role in ("input", "output"))
    whole = (prompts > 0) & (outputs > 0)
    if not whole.any():
        raise InputError(f"{source}: no request in it has both a prompt and an output")
    notes = []
    if not whole.all():
        notes.append(
            f"{source}: {(~whole).sum():,} of {len(whole):,} requests have no prompt or no output, first in "
            f"{table.index.name} {table.index[whole.argmin()]}. They count only in the rate."
        )
    if "model" in names and (models := table[names["model"]].astype("str").nunique()) > 1:
        notes.append(f"{source}: its requests name {models} models, and all are counted as one model's.")
    cached = None
    if "cached" in names and not np.isnan(told := _tokens(table[names["cached"]], marks, source)).all():
        _refuse(table[names["cached"]], whole & (told > prompts), source, "is more than the whole prompt")
        cached = np.nan_to_num(told)  # A server may leave out a count of 0.
    times = _times(table, names, marks, source, notes)
    order = np.arange(len(table)) if times is None else np.argsort(times.seconds, kind="stable")
    times = times and Times(times.seconds[order], times.origin)
    prompts, outputs = (np.where(whole, tokens, np.nan)[order] for tokens in (prompts, outputs))
    if cached is not None:
        cached = cached[order]
    elif "hash_ids" in names:
        ids = _hash_ids(table[names["hash_ids"]], source)
        cached = cached_tokens([ids[row] for row in order], prompts, times and times.seconds, source, notes)
    return Requests(source, prompts, outputs, cached, times, notes)


def _refuse(cells: pd.Series, bad: np.ndarray, source: str, cause: str) -> None:
    if bad.any():
        place = f"{source} {cells.index.name} {cells.index[bad.argmax()]}, column {cells.name}"
        raise InputError(f"{place}: {str(cells.iloc[bad.argmax()])[:40]!r} {cause}")


def _tokens(cells: pd.Series, marks: set[str], source: str) -> np.ndarray:
    """NaN for a blank."""
    read = read_numbers(cells, marks)
    numbers = only_numbers(read)
    is_count = (numbers >= 0) & (numbers <= _MOST_TOKENS) & (numbers == np.floor(numbers))
    _refuse(cells, read.notna().to_numpy() & ~is_count, source, "is not a whole number of tokens")
    return numbers


def _times(
    table: pd.DataFrame, names: dict[str, Any], marks: set[str], source: str, notes: list[str]
) -> Times | None:
    headings = [names[role] for role in ("date", "time") if role in names]
    if not headings:
        return None
    columns = pd.DataFrame({snake_case(heading): table[heading] for heading in headings})
    if len(marks) == 1:  # Its times are then written in the same way.
        columns = columns.apply(read_numbers, marks=marks)
    usual = _UNIT_BY_LAYOUT.get(snake_case(names["input"]).replace("_", ""))
    try:
        times = read_times(columns, source, notes, lambda numbers: _unit(numbers, usual))
    except UnitUnknown as error:
        notes.append(f"{error}. Until then they are not used.")
        return None
    # Elapsed times start at the first request. A time of day stays as it is.
    is_elapsed = times.origin is None and read_numbers(columns.iloc[:1, -1]).dtype.kind == "f"
    return Times(times.seconds - times.seconds.min(), None) if is_elapsed else times


def _unit(numbers: np.ndarray, usual: float | None) -> float | None:
    """Numbers with fractions are seconds, unless they are a spreadsheet's days."""
    if not (numbers % 1).any():
        return usual
    if numbers.max() >= 1 and not may_be_dates(numbers):
        return 1.0
    # As seconds they would be too dense to be true, or as days they fall on whole seconds.
    seconds = numbers * DAY
    on_seconds = (
        np.allclose(seconds, seconds.round(), rtol=0, atol=1e-3) and (numbers != numbers.round(6)).any()
    )
    is_dense = np.ptp(numbers) < 1 or len(numbers) > _BUSIEST * np.ptp(numbers)
    return DAY if on_seconds or (is_dense and usual != 1) else usual if usual == 1 else None


def _hash_ids(cells: pd.Series, source: str) -> list[np.ndarray]:
    found, count = [], 0
    for cell, is_blank in zip(cells, cells.isna(), strict=True):
        ids = () if is_blank else re.findall(r"-?\w+", cell) if isinstance(cell, str) else cell
        try:
            is_read = isinstance(ids, np.ndarray) and ids.dtype == np.int64 and ids.ndim == 1
            ids = [str(ids)] if isinstance(ids, int) else ids  # as a spreadsheet keeps a list of one
            found.append(np.asarray(ids) if is_read else np.fromiter(map(hash, ids), np.int64))
        except TypeError:
            _refuse(cells, np.arange(len(cells)) == len(found), source, "is not a list of block ids")
        check_count(0, source, count := count + len(found[-1]))
    return found

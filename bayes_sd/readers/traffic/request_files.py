"""The columns of a log of requests, whatever its format and however its writer named them."""

import csv
import io
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from bayes_sd.errors import InputError
from bayes_sd.files import (
    MAX_TEXT_BYTES,
    ZIP_START,
    check_size,
    decode,
    opened,
    read_bytes,
    read_start,
    read_text,
)
from bayes_sd.readers.documents import is_json, parse_json, parse_large_json
from bayes_sd.runs.columns import snake_case
from bayes_sd.runs.reading import MAX_ROWS, PARQUET_START, find_delimiter, parquet_file, read_cells

# The larger of Azure's week-long traces has 27 million requests in 1.1 GB.
MAX_BYTES, MAX_REQUESTS, MAX_HASH_IDS = 2048 * 2**20, 30_000_000, 50_000_000
_TIMES = (
    *("arrival_time", "arrival", "arrived_at", "start_time", "start_times", "request_start", "timestamp"),
    *("time", "datetime", "date_time", "created", "created_at", "start", "ts", "t"),
)
# For each thing that a log may tell, its names, the likeliest to mean it first.
_NAMES = {
    "input": (
        *("input_tokens", "prompt_tokens", "input_length", "context_tokens", "request_tokens", "input_lens"),
        *("input_len", "prompt_len", "prompt_length", "num_prompt_tokens", "num_prefill_tokens", "isl"),
    ),
    "output": (
        *("output_tokens", "completion_tokens", "output_length", "generated_tokens", "response_tokens"),
        *("output_lens", "output_len", "generation_tokens", "num_generation_tokens", "num_decode_tokens"),
        "osl",
    ),
    "time": tuple(name + unit for name in _TIMES for unit in ("", "_s", "_seconds", "_ms", "_us", "_ns")),
    "date": ("date",),
    "cached": ("cached_tokens", "num_cached_tokens"),
    "hash_ids": ("hash_ids",),
    "model": ("model", "model_name"),
}
_HEADINGS = [each for name in chain(*_NAMES.values()) for each in (name, name.replace("_", ""))]
# Where the OpenAI API's answers keep their counts.
_WITHIN = re.compile(r"^(?:response_)?(?:usage_)?(?:(?:prompt|input)_tokens_details_)?(?=.+_tokens$)")
_DEEPEST = 4
_ROWS_AT_ONCE = 20_000


def named_columns(headings: Iterable[Any], source: str) -> dict[str, Any]:
    """The heading for each key of `_NAMES` that the log has."""
    headings = list(headings)
    plain: dict[str, Any] = {}
    for heading in headings:
        for name in (snake_case(heading), _WITHIN.sub("", snake_case(heading))):
            plain.setdefault(name.replace("_", ""), heading)
    found = {
        role: plain[matches[0]]
        for role, names in _NAMES.items()
        if (matches := [key for name in names if (key := name.replace("_", "")) in plain])
    }
    for role in ("input", "output"):
        if role not in found:
            has = ", ".join(str(heading)[:40] for heading in headings[:20]) or "none"
            raise InputError(f"{source}: a trace needs a column {role}_tokens for each request. It has {has}")
    if twice := [heading for heading in found.values() if headings.count(heading) > 1]:
        raise InputError(f"{source}: two columns are named {twice[0]}; keep one")
    return found


def read_log(path: Path) -> pd.DataFrame:
    """A row for each request, with the cells as they were written. The index has their row or record."""
    start = read_start(path)
    size = check_size(path, MAX_BYTES, "a trace", "; give a part of it, with the busiest hours")
    if start.startswith(PARQUET_START):
        return _parquet(path)
    # Beyond the limits of a table that someone may have edited, the file must be as a program wrote it.
    is_large = not start.startswith(ZIP_START) and (
        size > MAX_TEXT_BYTES or read_bytes(path).count(b"\n") >= MAX_ROWS
    )
    if is_json(decode(start)):
        return _from_records(_large_json(path) if is_large else parse_json(read_text(path), path), path)
    if is_large:
        return _large_csv(path, start)
    return read_cells(path, _HEADINGS)


def _large_csv(path: Path, start: bytes) -> pd.DataFrame:
    from pyarrow import csv as arrow_csv

    header = io.StringIO(decode(start.partition(b"\n")[0]), newline=None).readline()
    delimiter = find_delimiter(header, _HEADINGS)
    headings = next(csv.reader([header], delimiter=delimiter))
    names = named_columns(headings, f"{path}, whose first line must be its headings at this size")
    kinds = {
        name: pa.float64() if role in ("input", "output", "cached") else pa.string()
        for role, name in names.items()
    }
    try:
        with (
            opened(path) as file,
            arrow_csv.open_csv(
                file,
                parse_options=arrow_csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
                convert_options=arrow_csv.ConvertOptions(include_columns=list(kinds), column_types=kinds),
            ) as batches,
        ):
            return _from_batches(batches, path, first_row=2)
    except (pa.ArrowException, UnicodeError) as error:
        cause = f"a table of over {MAX_ROWS:,} rows must be plain UTF-8 CSV"
        raise InputError(f"{path}: {cause} ({str(error)[:120]!r})") from error


def _parquet(path: Path) -> pd.DataFrame:
    with opened(path) as content, parquet_file(content, path) as file:
        names = named_columns(file.schema_arrow.names, str(path))
        return _from_batches(file.iter_batches(columns=list(names.values())), path, first_row=1)


def _from_batches(batches: Iterable[pa.RecordBatch], path: Path, first_row: int) -> pd.DataFrame:
    kept, count = [], 0
    for batch in batches:
        kept.append(batch)
        check_count(count := count + len(batch), str(path))
    if not count:
        raise InputError(f"{path}: there are no requests in it")
    frame = pa.Table.from_batches(kept).to_pandas(ignore_metadata=True)
    return frame.set_axis(pd.RangeIndex(first_row, first_row + count, name="row"))


def check_count(requests: int, source: str, hash_ids: int = 0) -> None:
    for count, limit, what in ((requests, MAX_REQUESTS, "requests"), (hash_ids, MAX_HASH_IDS, "hash ids")):
        if count > limit:
            raise InputError(f"{source}: more than the limit of {limit:,} {what}; give its busiest hours")


def _large_json(path: Path) -> Iterator[Any]:
    """JSON Lines are read a line at a time, so that any prompts in them are never all in memory."""
    with opened(path) as file:
        first = file.readline(MAX_TEXT_BYTES).removeprefix(BOM_UTF8).strip()
        if first.startswith(b"["):
            raise InputError(f"{path}: too long for one JSON list; write a request on each line")
        if not first.endswith(b"}") or b'"input_lens"' in first:
            yield from parse_large_json(path)
            return
        for number, line in enumerate(chain([first], file), start=1):
            try:
                if not line.isspace():
                    yield msgspec.json.decode(line)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path} line {number}: not valid JSON ({error})") from error


def _from_records(documents: Iterable[Any], path: Path) -> pd.DataFrame:
    parts: list[pd.DataFrame] = []
    rows: list[dict[str, Any]] = []
    count = hash_ids = 0
    for record in chain.from_iterable(each if isinstance(each, list) else [each] for each in documents):
        if isinstance(record, InputError):
            raise record
        if not isinstance(record, dict):
            raise InputError(f"{path} record {count + 1}: not a JSON object")
        if "total_input_tokens" in record or "input_lens" in record:
            parts.append(_from_benchmark(record, path, is_alone=not count))
            count += len(parts[-1])
        else:
            rows.append(row := dict(_fields(record)))
            count, hash_ids = count + 1, hash_ids + sum(len(v) for v in row.values() if type(v) is np.ndarray)
        check_count(count, str(path), hash_ids)
        if len(rows) == _ROWS_AT_ONCE:
            parts.append(_known_fields(rows, path))
            rows = []
    frame = pd.concat([*parts, _known_fields(rows, path)] if rows else parts or [pd.DataFrame()])
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="record"))


def _fields(record: Mapping[str, Any], within: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if type(value) is dict:
            if depth < _DEEPEST:
                yield from _fields(value, f"{within}{key}.", depth + 1)
        elif type(value) is list and key == "hash_ids":
            # A list of Python numbers would take five times the memory.
            with suppress(TypeError):
                value = np.fromiter(map(hash, value), np.int64, len(value))
            yield within + key, value
        else:
            yield within + key, value[:100] if type(value) in (str, list) else value


def _known_fields(rows: list[dict[str, Any]], path: Path) -> pd.DataFrame:
    names = named_columns(dict.fromkeys(chain.from_iterable(rows)), str(path)).values()
    return pd.DataFrame({name: pd.Series([row.get(name) for row in rows], dtype=object) for name in names})


def _from_benchmark(result: Mapping[str, Any], path: Path, *, is_alone: bool) -> pd.DataFrame:
    """A result of `vllm bench serve`. In a closed loop the server set the times, so they are no demand."""
    if not is_alone:
        raise InputError(f"{path}: it holds several benchmark results; a trace is one")
    is_open = pd.to_numeric(str(result.get("request_rate")), errors="coerce") < np.inf
    names = ["input_lens", "output_lens", *(["start_times"] if is_open and "start_times" in result else [])]
    lists = [result.get(name) for name in names]
    if not all(isinstance(cells, list) for cells in lists):
        raise InputError(f"{path}: this result has no list of requests; run the tool with --save-detailed")
    if len({len(cells or ()) for cells in lists}) > 1:
        raise InputError(f"{path}: its lists {', '.join(names)} differ in length")
    return pd.DataFrame({name: pd.Series(result[name], dtype=object) for name in names})

"""Reading a table from CSV, TSV, xlsx or Parquet, as people save them."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from bayes_sd.errors import InputError, warn
from bayes_sd.files import MAX_TEXT_BYTES, ZIP_START, read_bytes, read_start, read_text, user_path
from bayes_sd.runs.cells import tidy
from bayes_sd.runs.header import HEADER_WITHIN, Row, find_header, header_and_body, is_blank

MAX_ROWS = 200_000
MAX_COLUMNS = 2_000
MAX_UNPACKED_BYTES = 256 * 2**20
PARQUET_START = b"PAR1"
BINARY_TABLE_STARTS = (ZIP_START, PARQUET_START)
# One known heading may be chance. A further sheet is worth a warning only if it looks more like runs.
_COLUMNS_OF_A_TABLE, _COLUMNS_OF_A_RUN_SHEET = 2, 3
# To refuse a huge file early, lines and cells are counted before it is parsed. Some of them may be empty.
_LINES_FOR_A_ROW, _CELLS_FOR_A_COLUMN = 5, 10
# The delimiter is chosen from the start of a file: enough to hold the widest header, or a few rows.
_WIDEST_HEADER, _FEW_ROWS = 2**18, 2**14
_END = "end of the file"
# The apostrophe that `to_csv_text` puts before text that a spreadsheet would run as a formula.
_GUARD = re.compile(r"^'(?='*[=+\-@\t\r])")


def read_table(path: str | Path) -> pd.DataFrame:
    """Read a table without validating it.

    Headings are put in snake case, `_ms` columns of the run table become `_s`, and numbers are read.
    The index, named "row", holds each row's number in the file.
    """
    path = user_path(path)
    return _tidied(read_cells(path), path)


def read_cells(path: Path, headings: Collection[str] = ()) -> pd.DataFrame:
    """The cells as they are in the file. `headings` help to find a header that has none of our columns."""
    start = read_start(path)
    if start.startswith(PARQUET_START):
        return _read_parquet(path)
    if start.startswith(ZIP_START):
        return _frame(_sheet_rows(path, headings), path, headings)
    return _frame(text_rows(read_text(path, kind="a table"), path, headings), path, headings, is_text=True)


def table_from_rows(rows: list[Row], path: Path, *, unknown: str | None = None) -> pd.DataFrame:
    """`unknown` is the cause with which to refuse rows that are nothing like a run table."""
    if unknown and find_header(rows)[0] < _COLUMNS_OF_A_TABLE:
        raise InputError(f"{path}: {unknown}")
    return _tidied(_frame(rows, path, (), is_text=True), path)


def _tidied(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    frame = tidy(frame, str(path), every_column=True)
    frame.attrs["source"] = str(path)
    return frame


def _check_shape(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{path}: more than the limit of {MAX_ROWS:,} rows")
    if columns > MAX_COLUMNS:
        raise InputError(f"{path}: more than the limit of {MAX_COLUMNS:,} columns")


@contextmanager
def parquet_file(content: IO[bytes], path: Path) -> Iterator[Any]:
    """PyArrow's reader, whose errors become messages."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(content) as file:
            yield file
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path}: a damaged or cut-off Parquet file: {error}") from error


def _read_parquet(path: Path) -> pd.DataFrame:
    with parquet_file(io.BytesIO(read_bytes(path, kind="a table")), path) as file:
        _check_shape(path, file.metadata.num_rows, file.metadata.num_columns)
        # Without the pandas metadata, a saved index is an ordinary column and is not lost.
        frame = file.read().to_pandas(ignore_metadata=True)
    frame = frame.drop(columns="__index_level_0__", errors="ignore")
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row")).dropna(how="all")


def _sheet_rows(path: Path, headings: Collection[str]) -> list[Row]:
    """The rows of the sheet that looks most like a run table."""
    import openpyxl

    file = io.BytesIO(read_bytes(path, kind="a table"))
    try:
        with zipfile.ZipFile(file) as archive:
            if "xl/workbook.xml" not in archive.namelist():
                raise InputError(
                    f"{path}: a zip file of several files, and no .xlsx workbook; unpack it or save as CSV"
                )
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path}: unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MB")
        with warnings.catch_warnings(action="ignore"):
            sheets = {}
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some programs write a wrong size, which would cut rows off.
                sheets[sheet.title] = _filled(enumerate(map(list, sheet.values), start=1), path)
    except InputError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML parsers raise.
        raise InputError(f"{path}: a damaged or cut-off .xlsx file: {error}") from error
    known = {title: find_header(rows, headings)[0] for title, rows in sheets.items() if rows}
    if not known:
        raise InputError(f"{path}: the workbook is empty")
    best = max(known, key=known.__getitem__)
    if others := [title for title in known if title != best and known[title] >= _COLUMNS_OF_A_RUN_SHEET]:
        warn(f"{path}: read only the sheet {best!r}; save {', '.join(map(repr, others))} as separate files")
    return sheets[best]


def text_rows(text: str, path: Path, headings: Collection[str] = ()) -> list[Row]:
    """The rows that hold something."""
    _check_shape(path, text.count("\n") // _LINES_FOR_A_ROW, 0)
    # An open quote silently swallows every later row, and with them this last one.
    rows = _filled(_split(f"{text}\n{_END}", find_delimiter(text, headings)), path)
    number, cells = rows.pop()
    if cells != [_END]:
        raise InputError(f"{path} row {number}: a quote is never closed; the file may be cut off")
    return rows


def find_delimiter(text: str, headings: Collection[str] = ()) -> str:
    """The one that gives a header with the most headings that we know. CleverCSV breaks a tie."""
    start = text[:_WIDEST_HEADER]
    known = {}
    for delimiter in [each for each in ",;\t|" if each in start] or ",":
        top = islice((row for row in _split(start, delimiter) if any(row[1])), HEADER_WITHIN)
        known[delimiter] = find_header(list(top), headings)[0]
    best = [delimiter for delimiter, count in known.items() if count == max(known.values())]
    if len(best) > 1:
        import clevercsv

        with suppress(clevercsv.Error):
            dialect = clevercsv.Detector().detect(text[:_FEW_ROWS], delimiters=best)
            return (dialect and dialect.delimiter) or best[0]
    return best[0]


def _split(text: str, delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))  # A tool may put a long list in a cell.
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return enumerate(reader, start=1)


def _filled(rows: Iterator[Row], path: Path) -> list[Row]:
    kept: list[Row] = []
    for number, cells in rows:
        _check_shape(path, len(kept) - HEADER_WITHIN, len(cells) // _CELLS_FOR_A_COLUMN)
        if not all(map(is_blank, cells)):
            kept.append((number, cells))
    return kept


def _frame(rows: list[Row], path: Path, headings: Collection[str], *, is_text: bool = False) -> pd.DataFrame:
    header, body = header_and_body(rows, path, headings, is_text=is_text)
    _check_shape(path, len(body), len(header))
    lines = [header, *(_unguarded(cells) if is_text else cells for _, cells in body)]
    grid = np.full((len(lines), max(map(len, lines))), None, dtype=object, order="F")
    for line, cells in zip(grid, lines, strict=True):
        line[: len(cells)] = cells
    names = {
        place: f"column_{place + 1}" if is_blank(name) else str(name)
        for place, name in enumerate(grid[0])
        if not all(map(is_blank, grid[:, place]))
    }
    index = pd.Index([number for number, _ in body], name="row", dtype=int)
    return pd.DataFrame(grid[1:, list(names)], index, list(names.values()), dtype=object, copy=False)


def _unguarded(cells: list[str]) -> list[str]:
    return [_GUARD.sub("", cell) for cell in cells] if "'" in "".join(cells) else cells

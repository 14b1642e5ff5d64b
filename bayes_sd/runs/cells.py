"""Headings and cells as people type them, turned into our column names, numbers and text."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.errors import InputError
from bayes_sd.files import encodable
from bayes_sd.runs.columns import (
    FALSE_WORDS,
    NUMBER_COLUMNS,
    SHARE_COLUMNS,
    SWITCH_COLUMNS,
    TEXT_COLUMNS,
    TRUE_WORDS,
    WHOLE_COLUMNS,
    canonical_value,
    known_column,
    snake_case,
)
from bayes_sd.runs.numbers import (
    AMBIGUITY,
    AMBIGUOUS,
    decimal_marks,
    marks_if_thousands,
    marks_if_unclear,
    parse_number,
)

_BLANKS = frozenset(("", "-", "--", "–", "—", "na", "n/a", "n.a.", "#n/a", "nan", "null", "<na>"))
# What comes along, unseen, with text copied from a web page.
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"), "") | {0xA0: " ", 0x202F: " "}
_WITH_UNIT = re.compile(r"(.*\d)\s*(ms|s|sec)", re.IGNORECASE)
_SWITCH = dict.fromkeys(TRUE_WORDS, 1.0) | dict.fromkeys(FALSE_WORDS, 0.0)
# As vLLM reads its arguments: 32k is 32,000 and 32K is 32,768.
_MULTIPLES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def tidy(frame: pd.DataFrame, source: str, *, every_column: bool = False) -> pd.DataFrame:
    """Give known columns their names and units, and read their numbers.

    A cell that is not a number stays as it was typed, for validation to report.
    `every_column` also puts the other headings in snake case and reads their numbers.
    """
    if frame.columns.nlevels > 1:
        raise InputError(f"{source}: its columns have {frame.columns.nlevels} levels of headings; keep one")
    headings = _headings(frame.columns, source, every_column)
    columns = {name: frame.iloc[:, position] for position, (name, _) in enumerate(headings)}
    units = dict(headings)
    typed = {
        name: _distinct_cells(values)
        for name, values in columns.items()
        if (name in NUMBER_COLUMNS or (every_column and name not in TEXT_COLUMNS and values.dtype == object))
        and values.dtype.kind not in "fiu"
    }
    marks = _marks_by_column({name: cells for name, (_, cells) in typed.items()})
    for name, (codes, cells) in typed.items():
        numbers = _numbers(cells, marks[name], name, units[name])
        if name in NUMBER_COLUMNS or (str not in map(type, numbers) and not any(map(_is_label, cells))):
            columns[name] = _by_row(numbers, codes, frame.index)
            if len(marks[name]) > 1:
                _refuse_ambiguous(columns[name], name, source)
        else:
            columns[name] = columns[name].infer_objects()
    for heading, (name, per_unit) in zip(frame.columns, headings, strict=True):
        columns[name] = _in_our_unit(columns[name], name, str(heading), 1 if name in typed else per_unit)
    # Positions, not labels, line the columns up: a user's index may repeat.
    aligned = {name: values.reset_index(drop=True) for name, values in columns.items()}
    return pd.DataFrame(aligned, index=pd.RangeIndex(len(frame))).set_axis(frame.index)


def read_numbers(values: pd.Series, marks: set[str] | None = None) -> pd.Series:
    """One column on its own, in which a cell that is no number stays text.

    `marks` are the decimal marks of its table, which count if its own numbers do not show one.
    """
    if _has_no_text(values):
        with suppress(OverflowError, TypeError):
            return values.astype(float)
    codes, cells = _distinct_cells(values)
    marks = decimal_marks(cells) or marks or marks_if_unclear(cells)
    return _by_row(_numbers(cells, marks, "rps", 1), codes, values.index)


def marks_of_counts(values: pd.Series) -> set[str]:
    """The decimal marks that a column of whole numbers implies, since 1.200 in it is a thousand and more."""
    if _has_no_text(values) or not re.search("[.,]", "".join(map(str, values.tolist()))):
        return set()
    cells = _distinct_cells(values)[1]
    if all(str(cell).endswith((".000", ",000")) for cell in cells if cell):
        return set()  # They may have been printed with three decimals.
    return decimal_marks(cells) or marks_if_thousands(cells)


def _has_no_text(values: pd.Series) -> bool:
    return values.dtype.kind in "fiu" or pd.api.types.infer_dtype(values) in ("integer", "floating")


def only_numbers(values: pd.Series) -> np.ndarray:
    """A column whose numbers have been read, with NaN for the text that is left in it."""
    numbers = values if values.dtype.kind in "fiu" else values.mask(values.map(type).eq(str))
    return np.asarray(numbers.to_numpy(dtype=float, na_value=np.nan))


def _in_our_unit(values: pd.Series, column: Any, heading: str, per_unit: float) -> pd.Series:
    is_numeric = values.dtype.kind in "fiu"
    # Where other engines' tables count the GPUs that share the experts, 1 means off.
    if column in ("expert_parallel", "prefill_expert_parallel") and is_numeric and (values > 1).any():
        return (values > 1).astype(float).where(values.notna())
    # Even under such a heading, a spreadsheet may keep 40% as 0.4.
    if column in SHARE_COLUMNS and "%" in heading and is_numeric and (values > 1).any():
        per_unit = 100
    return values if per_unit == 1 else values.astype(float).map(lambda cell: _scaled(cell, per_unit))


def _scaled(number: float, per_unit: float) -> float:
    # Rounding makes 103.272 ms the same number as 0.103272 s, so that duplicates are still found.
    return number if per_unit == 1 else float(f"{number / per_unit:.15g}")


def _headings(names: Iterable[Any], source: str, every_column: bool) -> list[tuple[Any, float]]:
    names = list(names)
    exact = {snake_case(name) for name in names}
    headings: dict[Any, tuple[Any, float]] = {}
    for name in names:
        known = known_column(name)
        # Beside the column itself, a synonym such as model_id is the user's own column.
        if known is None or (known[0] in exact and known[0] != snake_case(name) and known[0][-2:] != "_s"):
            known = ((snake_case(name) or name) if every_column else name, 1)
        if known[0] in headings:
            raise InputError(
                f"{source}: columns {headings[known[0]][0]!r} and {name!r} both give {known[0]}; keep one"
            )
        headings[known[0]] = (name, known[1])
    return [(column, per_unit) for column, (_, per_unit) in headings.items()]


def _distinct_cells(values: pd.Series) -> tuple[np.ndarray, list[float | str]]:
    """Each different cell, as a float or as text, and for each row which one it holds (-1 for none)."""
    if values.dtype == object and pd.api.types.infer_dtype(values) != "string":
        values = pd.Series([_plain(cell) for cell in values.tolist()], dtype=object)
    codes, cells = pd.factorize(values)
    return codes, [cell if isinstance(cell, float) else _stripped(str(cell)) for cell in cells.tolist()]


def _refuse_ambiguous(values: pd.Series, column: str, source: str) -> None:
    """Validation comes too late: once the other cells are numbers, nothing shows that 1.234 is unclear."""
    for row, cell in values.items():
        if isinstance(cell, str) and AMBIGUOUS.fullmatch(cell):
            raise InputError(f"{source} row {row}, column {column}: {cell!r} {AMBIGUITY}")


def _by_row(numbers: list[float | str], codes: np.ndarray, index: pd.Index) -> pd.Series:
    dtype = object if str in map(type, numbers) else float
    return pd.Series(np.array([*numbers, math.nan], dtype=dtype)[codes], index, dtype)


def _plain(cell: Any) -> float | str | None:
    if isinstance(cell, float | str):
        return cell
    if isinstance(cell, list | tuple | np.ndarray):
        return " ".join(map(str, cell))
    return None if cell is None or cell is pd.NA or cell is pd.NaT else str(cell)


def _stripped(text: str) -> str:
    if text.isascii():
        return text.strip()
    # macOS stores an accent as a character of its own, which would make two labels of one.
    return unicodedata.normalize("NFC", encodable(text)).translate(_INVISIBLE).strip()


def _is_label(cell: float | str) -> bool:
    """Whether reading the cell as a number would lose something, as with 007 or a long id."""
    return isinstance(cell, str) and re.fullmatch(r"0\d+|\d{16,}", cell) is not None


def _marks_by_column(columns: dict[Any, list[float | str]]) -> dict[Any, set[str]]:
    """A column's own numbers show its decimal mark. Failing that, our columns do, and then the user's."""
    own = {name: decimal_marks(cells) for name, cells in columns.items()}
    ours = (marks for name, marks in own.items() if name in NUMBER_COLUMNS)
    of_table = set().union(*ours) or set().union(*own.values()) or _likely_marks(columns)
    return {name: marks or of_table for name, marks in own.items()}


def _likely_marks(columns: dict[Any, list[float | str]]) -> set[str]:
    """For a table in which no number proves a decimal mark."""
    unclear = {name: marks for name, cells in columns.items() if (marks := marks_if_unclear(cells))}
    # No mean prompt is under ten tokens, and no count has a fraction.
    thousands = [cell for cell in columns.get("input_tokens", ()) if re.fullmatch(r"\d[.,]\d{3}", str(cell))]
    thousands += [cell for name in unclear if name in WHOLE_COLUMNS for cell in columns[name]]
    return marks_if_thousands(thousands) or set().union(*unclear.values())


def _numbers(cells: list[float | str], marks: set[str], column: Any, per_unit: float) -> list[float | str]:
    # Most columns hold only numbers without units or thousands separators, which this reads much faster.
    joined = "".join(map(str, cells))
    if "_" not in joined and ("," not in marks or (len(marks) == 1 and "." not in joined)):
        plain = [str(cell).replace(",", ".") for cell in cells] if "," in marks else cells
        with suppress(ValueError):
            return [math.nan if cell == "" else _scaled(float(cell), per_unit) for cell in plain]
    return [_number(cell, marks, column, per_unit) for cell in cells]


def _number(cell: float | str, marks: set[str], column: Any, per_unit: float) -> float | str:
    """The cell in our unit, or as it was typed if it is not a number."""
    if isinstance(cell, float):
        return _scaled(cell, per_unit)
    word, text = cell.lower(), cell
    if word in _BLANKS or (word == "none" and column in NUMBER_COLUMNS):
        return math.nan
    if column == "max_model_len" and word == "auto":
        return math.nan
    if column in SWITCH_COLUMNS and word in _SWITCH:
        return _SWITCH[word]
    if column in ("max_model_len", "max_num_batched_tokens") and cell[-1] in _MULTIPLES:
        text, per_unit = cell[:-1].strip(), 1 / _MULTIPLES[cell[-1]]
    elif column in SHARE_COLUMNS and cell.endswith("%"):
        text, per_unit = cell[:-1].strip(), 100
    elif column in NUMBER_COLUMNS and column.endswith("_s") and (time := _WITH_UNIT.fullmatch(cell)):
        text, per_unit = time[1], 1000 if time[2].lower() == "ms" else 1
    number = parse_number(text, marks)
    if number is None and column in WHOLE_COLUMNS and not cell.endswith("000"):
        number = parse_number(cell, marks_if_thousands([cell]))
    return cell if number is None else _scaled(number, per_unit)


def as_text(values: pd.Series, column: str) -> np.ndarray:
    """A text column as an array of stripped strings, with "" for blank."""
    codes, cells = _distinct_cells(values)
    typed = (cell if isinstance(cell, str) else str(cell).removesuffix(".0") for cell in cells)
    texts = ["" if text.lower() in _BLANKS else canonical_value(column, text) for text in typed]
    return np.array([*texts, ""], dtype=object)[codes]


def parse_shares(text: str) -> list[float] | None:
    """Read "0.9 0.8", "0,9 0,8", "[0.9, 0.8]" or "90% 80%"; None if it is none of these."""
    text = re.sub(r"\s+%", "%", text.strip("[]() "))
    separators = r"[\s;|,]+" if "." in text else r",?[\s;|]+"
    try:
        shares = [
            float(part.rstrip("%").replace(",", ".")) / (100 if part.endswith("%") else 1)
            for part in re.split(separators, text)
            if part
        ]
    except ValueError:
        return None
    return shares if all(map(math.isfinite, shares)) else None


def format_shares(shares: Iterable[float]) -> str:
    return " ".join(f"{share:.6g}" for share in shares)

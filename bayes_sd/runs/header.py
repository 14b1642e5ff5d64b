"""Finding the table among a file's rows: below titles, and between notes and totals."""

import re
from collections.abc import Collection
from pathlib import Path
from statistics import multimode
from typing import Any

from bayes_sd.errors import InputError, warn
from bayes_sd.runs.columns import SHARE_COLUMNS, known_column, snake_case

HEADER_WITHIN = 50
# No heading of ours is this long, and a longer cell costs time to compare.
_LONGEST_HEADING = 40
# In a table of this many columns or more, a row with only one cell, of several words, is a remark.
_WIDE_TABLE = 5
_TOTALS = ("total", "totals", "grand total", "sum", "average", "avg", "mean")
# Under these headings, a word such as "average" may be the user's label for a run.
_LABELS = ("workload", "sweep")
_TIME_UNIT = r"s|secs?|seconds|ms|msec|milliseconds|min|minutes|h|hours"
_RATE_UNIT = r"[rq]p([smh])|(?:1|[a-z]*) ?(?:/|per) ?(s|m|h|d)[a-z]*"
_UNIT = re.compile(rf"({_TIME_UNIT})|{_RATE_UNIT}|tokens?|tok|count|requests?|gb|%|:?-+:?")

# A row's number in the file, and its cells.
Row = tuple[int, list[Any]]


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def count_filled(cells: list[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def find_header(rows: list[Row], headings: Collection[str] = ()) -> tuple[int, int]:
    """How many of our columns, or of `headings`, the header names, and its position below any title rows.

    If no row names any, the header is the first row that is as wide as most are.
    """
    if not rows:
        return 0, 0
    top = [cells for _, cells in rows[:HEADER_WITHIN]]
    texts = {
        cell for cells in top for cell in cells if isinstance(cell, str) and 0 < len(cell) < _LONGEST_HEADING
    }
    wanted = set(map(snake_case, headings))
    meanings: dict[str, object] = {text: meaning for text in texts if (meaning := known_column(text))}
    meanings |= {text: text for text in texts if wanted and snake_case(text) in wanted}
    known = [len({meanings[cell] for cell in cells if cell in meanings}) for cells in top]
    if max(known):
        return max(known), known.index(max(known))
    widths = [count_filled(cells) for cells in top]
    usual = max(multimode(widths))
    return 0, next(position for position, width in enumerate(widths) if width >= usual)


def header_and_body(
    rows: list[Row], path: Path, headings: Collection[str], *, is_text: bool
) -> tuple[list[Any], list[Row]]:
    """In text, unlike a sheet, a row of the wrong length means that its cells are in the wrong columns."""
    if not rows:
        raise InputError(f"{path}: the file is empty")
    position = find_header(rows, headings)[1]
    header = rows[position][1]
    below, printed = rows[position + 1 :], [header]
    if below[1:] and (units := _units(below[0][1])):
        place, printed = f"{path} row {below[0][0]}", [header, below[0][1]]
        header = [_with_unit(name, units.get(column), place) for column, name in enumerate(header)]
    totals = () if snake_case(header[0]) in _LABELS else _TOTALS
    is_wide = count_filled(header) >= _WIDE_TABLE
    body: list[Row] = []
    for number, cells in below:
        if cells in printed:  # Files joined end to end repeat it.
            continue
        first = str(cells[0]).strip().lower()
        if first.startswith(("# ", "```")) or first.rstrip(":") in totals or (is_wide and _is_remark(cells)):
            note = next(str(cell) for cell in cells if not is_blank(cell))
            warn(f"{path} row {number}: left out as a note or a total: {note[:60]!r}")
            continue
        if is_text and len(cells) > len(header) and count_filled(cells[len(header) :]):
            raise InputError(
                f"{path} row {number}: {len(cells)} cells under {len(header)} headings; "
                "put quotes round a value that holds a comma, and use a decimal point"
            )
        if is_text and number == rows[-1][0] and _is_cut_off(cells, header, body):
            raise InputError(
                f"{path} row {number}: {len(cells)} cells under {len(header)} headings; the file is cut off"
            )
        body.append((number, cells))
    return header, body


def _units(cells: list[Any]) -> dict[int, re.Match[str]]:
    """By column, if the row is one of units: it has some, and no figure."""
    texts = ["" if is_blank(cell) else str(cell).strip("[]() ").lower() for cell in cells]
    if any(re.search(r"\d(?!/)", text) for text in texts):
        return {}
    return {column: unit for column, text in enumerate(texts) if (unit := _UNIT.fullmatch(text))}


def _with_unit(name: Any, unit: re.Match[str] | None, place: str) -> Any:
    """A unit completes a heading that has none, and must not contradict one that has."""
    if unit is None or is_blank(name):
        return name
    known, time, per = known_column(name), unit[1], unit[2] or unit[3]
    if unit[0] == "%" and known and known[0] in SHARE_COLUMNS:
        return f"{name} %"
    if known is None:
        has_it = snake_case(name).endswith(f"_{snake_case(unit[0])}")
        return f"{name} {unit[0]}" if (time or per) and not has_it else name
    if (time and known[0].endswith("_s") and known[1] != (known_column(f"ttft {time}") or (0, 0))[1]) or (
        known[0].endswith("rps") and per not in (None, "s")
    ):
        raise InputError(f"{place}: the unit {unit[0]!r} contradicts the heading {name!r}; change one")
    return name


def _is_remark(cells: list[Any]) -> bool:
    """Several words alone on their row: a run needs more than one cell."""
    filled = (cell for cell in cells if not is_blank(cell))
    return " " in str(next(filled)).strip() and next(filled, None) is None


def _is_cut_off(cells: list[Any], header: list[Any], earlier: list[Row]) -> bool:
    """A short last row, in a file that does not otherwise leave out trailing blanks."""
    return bool(earlier) and len(cells) < min(len(header), *(len(row) for _, row in earlier))

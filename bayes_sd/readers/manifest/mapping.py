"""Anyone's own JSON or table, read through a manifest's mapping from our columns to its fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_sd.errors import InputError
from bayes_sd.runs.columns import column_of, snake_case


class FieldsMissing(InputError):
    """The file has none of the mapped fields, so the mapping is not meant for it."""


@dataclass(frozen=True)
class FieldMapping:
    # Our heading, which carries the unit, as in ttft_ms -> the name or dotted path of their field.
    fields: Mapping[str, str]
    # The dotted path of the list of runs in a JSON document.
    records: str | None = None


def map_documents(documents: list[Any], mapping: FieldMapping, path: Path) -> pd.DataFrame:
    """A field is looked for in the run's record, and then in the document around it."""
    pairs = []
    for document in documents:
        listed = _at(document, mapping.records) if mapping.records else document
        if listed is None:
            raise FieldsMissing(f"{path}: it has no {mapping.records!r}, which the manifest gives as records")
        pairs += [(record, document) for record in (listed if isinstance(listed, list) else [listed])]
    cells = {
        heading: [
            own if (own := _at(record, field)) is not None else _at(whole, field) for record, whole in pairs
        ]
        for heading, field in mapping.fields.items()
    }
    _check_found(
        {heading for heading, column in cells.items() if any(c is not None for c in column)}, mapping, path
    )
    for heading, column in cells.items():
        if any(isinstance(cell, dict) for cell in column):
            raise InputError(
                f"{path}: {mapping.fields[heading]!r} holds several values; name one, after a dot"
            )
    return pd.DataFrame(cells, index=pd.RangeIndex(1, len(pairs) + 1), dtype=object)


def map_columns(table: pd.DataFrame, mapping: FieldMapping, path: Path) -> pd.DataFrame:
    """Other columns stay as they are, unless they would be taken for one that is mapped."""
    theirs = {snake_case(name): name for name in table} | {name: name for name in table}
    found = {
        heading: theirs.get(field, theirs.get(snake_case(field)))
        for heading, field in mapping.fields.items()
        if field in theirs or snake_case(field) in theirs
    }
    _check_found(set(found), mapping, path)
    if table.columns.has_duplicates:
        raise InputError(f"{path}: two columns are named {table.columns[table.columns.duplicated()][0]!r}")
    meant = {column_of(heading) for heading in found}
    rest = table.drop(columns=list(set(found.values())))
    rest = rest.rename(columns=lambda name: f"own_{name}" if column_of(name) in meant else name)
    return rest.assign(**{heading: table[name] for heading, name in found.items()})


def _check_found(found: set[str], mapping: FieldMapping, path: Path) -> None:
    if missing := [heading for heading in mapping.fields if heading not in found]:
        cause = (
            f"{path}: it has no field {mapping.fields[missing[0]]!r}, which the manifest maps to {missing[0]}"
        )
        raise InputError(cause) if found else FieldsMissing(cause)


def _at(value: Any, path: str) -> Any:
    """A key may hold dots itself, and a number picks from a list."""
    if isinstance(value, dict):
        if path in value:
            return value[path]
        inner = (_at(value[key], path[len(key) + 1 :]) for key in value if path.startswith(f"{key}."))
        return next((found for found in inner if found is not None), None)
    index, dot, rest = path.partition(".")
    if isinstance(value, list) and index.isdecimal() and int(index) < len(value):
        return _at(value[int(index)], rest) if dot else value[int(index)]
    return None

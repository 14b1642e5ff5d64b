"""Printing tables and answers as text, CSV or JSON."""

from __future__ import annotations

import json
import math
import re
import shutil
import textwrap
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    import pandas as pd

    from bayes_sd.decisions.plan.fleet_plan import Plan
    from bayes_sd.decisions.recommend.recommendation import Recommendation

# Prose is no wider than this, on any terminal.
_WIDTH = 110
_UNBROKEN = re.compile(r"\d (?:ms\b|s\b|x )|k = |--\w+ ")

format_option = click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "csv", "json"], case_sensitive=False),
    default="table",
    show_default=True,
    help="How to print the result.",
)


def terminal_width() -> int | None:
    """None for a file or a pipe, unless COLUMNS is set."""
    return shutil.get_terminal_size(fallback=(0, 0)).columns or None


def print_prose(text: str, bullet: str = "") -> None:
    click.echo(_wrapped(_UNBROKEN.sub(lambda found: _glued(found[0]), text), bullet))


def _glued(words: str) -> str:
    """So that `_wrapped` keeps them on one line."""
    return words.replace(" ", "\0")


def _wrapped(text: str, bullet: str = "") -> str:
    return textwrap.fill(
        text,
        min(terminal_width() or _WIDTH, _WIDTH),
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    ).replace("\0", " ")


def print_decision(answer: Recommendation | Plan) -> None:
    print_prose(answer.decision)
    if answer.basis:
        print_prose(answer.basis)
    if answer.command:
        click.echo("\n" + textwrap.indent(answer.command, "    "))


def print_table(table: pd.DataFrame, output_format: str) -> None:
    if output_format == "json":
        print_json(table.to_dict("records"))
    elif output_format == "csv":
        from bayes_sd.runs import to_csv_text

        click.echo(to_csv_text(table), nl=False)
    else:
        click.echo("\n\n".join(_within(table, terminal_width())))


def as_text(table: pd.DataFrame) -> str:
    return table.to_string(index=False, na_rep="", float_format="{:.4g}".format)


def width_of(text: str) -> int:
    return max(map(len, text.splitlines()))


def _within(table: pd.DataFrame, width: int | None) -> list[str]:
    """A table that is too wide is printed in parts, each with some of its columns and the rows' numbers."""
    whole = as_text(table)
    if width is None or table.empty or width_of(whole) <= width:
        return [whole]
    numbers = ["#", *map(str, range(1, len(table) + 1))]
    margin = [number.rjust(len(numbers[-1])) for number in numbers]
    parts = [margin]
    for place in range(table.shape[1]):
        cells = as_text(table.iloc[:, [place]]).splitlines()
        if parts[-1] is not margin and len(parts[-1][0]) + 1 + len(cells[0]) > width:
            parts.append(margin)
        parts[-1] = [f"{line} {cell}" for line, cell in zip(parts[-1], cells, strict=True)]
    return ["\n".join(part) for part in parts]


def print_cases(table: pd.DataFrame, output_format: str, heading: str, *, always: Collection[str]) -> None:
    """As text, the columns that are the same in every row stand once above the table."""
    if output_format != "table":
        print_table(table, output_format)
        return
    from bayes_sd.runs import CASE_COLUMNS, RESULT_COLUMNS

    table = table.drop(columns=[name for name in RESULT_COLUMNS if name in table and name not in always])
    same = [
        name
        for name in table
        if name in CASE_COLUMNS and name not in always and table[name].nunique(dropna=False) == 1
    ]
    for line in heading.split("\n"):
        print_prose(line)
    print_shared(table[same].iloc[0].to_dict())
    print_table(table.drop(columns=same).loc[:, lambda rest: (rest != "").any()], output_format)


def print_shared(values: Mapping[str, Any]) -> None:
    words = [
        f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in values.items()
    ]
    click.echo(_wrapped(", ".join(map(_glued, words))) + "\n")


def print_json(value: Any) -> None:
    from msgspec.json import format as indented  # json's own indenting is ten times slower

    click.echo(indented(json.dumps(_plain(value), allow_nan=False), indent=2))


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity: both become null."""
    if type(value) in (str, int, bool, float):
        return None if type(value) is float and not math.isfinite(value) else value
    import numpy as np
    import pandas as pd

    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if value is pd.NA or value is pd.NaT or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value.isoformat() if hasattr(value, "isoformat") else value

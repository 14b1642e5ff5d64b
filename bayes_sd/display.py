"""How a fit, its priors and the answers show themselves at a prompt and in a notebook."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import pandas as pd

from bayes_sd.errors import Detail

MOST_ROWS = 12
# Notebooks typeset what stands between two dollar signs, unless it has one of these classes.
_PLAIN = "tex2jax_ignore mathjax_ignore"


class View(NamedTuple):
    """Blank points and commands are left out. Points that are a `Detail` are folded away."""

    lead: str
    points: Sequence[str | None] = ()
    commands: Sequence[str | None] = ()
    table: pd.DataFrame | None = None

    def text(self) -> str:
        points = [f"- {point}" for point in self.points if point and not isinstance(point, Detail)]
        return "\n".join([self.lead, *points, *filter(None, self.commands)])

    def html(self) -> str:
        points = list(filter(None, self.points))
        parts = [
            f"<p><strong>{escape(self.lead)}</strong></p>",
            _list([point for point in points if not isinstance(point, Detail)]),
            *(f'<pre style="white-space: pre-wrap">{escape(one)}</pre>' for one in self.commands if one),
            _folded("Details", _list([point for point in points if isinstance(point, Detail)])),
        ]
        if self.table is not None and (rows := len(self.table)):
            table = self.table.to_html(index=False, border=0, na_rep="", float_format=number)
            parts.append(table if rows <= MOST_ROWS else _folded(f"{rows:,} rows", table))
        return f'<div class="{_PLAIN}">{"".join(parts)}</div>'


class Displayed:
    """A dataclass that inherits this needs `repr=False`."""

    def _view(self) -> View:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._view().text()

    def _repr_html_(self) -> str:
        return self._view().html()


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _list(points: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(point)}</li>' for point in points)}</ul>" if points else ""


def _folded(title: str, content: str) -> str:
    return f"<details><summary>{title}</summary>{content}</details>" if content else ""

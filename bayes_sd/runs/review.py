"""A table on its way through validation: its columns as arrays, and what was found wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from string import Formatter

import numpy as np


@dataclass(frozen=True)
class Finding:
    """One thing to say about some rows. `cause` may hold `{column}` fields, filled from the row."""

    rows: np.ndarray
    column: str
    cause: str
    # For a value that is absent, not wrong: the settings that would supply it, such as "hardware=H100".
    remedy: tuple[str, ...] = ()

    def covers(self, rows: int) -> bool:
        """Whether to report it once for a table of so many rows. A size is reported for each model."""
        return len(self.rows) >= rows and self.column != "params_b"

    def only(self, rows: np.ndarray) -> "Finding":
        return replace(self, rows=rows)


@dataclass
class Review:
    columns: dict[str, np.ndarray]
    places: Sequence[str]
    errors: list[Finding] = field(default_factory=list)
    gaps: list[Finding] = field(default_factory=list)
    cautions: list[Finding] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.refused = np.zeros(len(self.places), dtype=bool)

    def __getitem__(self, column: str) -> np.ndarray:
        return self.columns[column]

    def has(self, column: str) -> np.ndarray:
        values = self.columns[column]
        present: np.ndarray = values != "" if values.dtype == object else ~np.isnan(values)
        return present

    def fill(self, column: str, value: object, where: np.ndarray | bool = True) -> None:
        """Give blank cells a value."""
        values = self.columns[column]
        np.copyto(
            values, np.asarray(value, dtype=values.dtype), where=where & ~self.has(column) & ~self.refused
        )

    def clear(self, column: str, where: np.ndarray) -> None:
        """Blank some cells, but not in a refused row, whose message may quote them."""
        self.columns[column][where & ~self.refused] = "" if self.columns[column].dtype == object else np.nan

    def refuse(self, where: np.ndarray, column: str, cause: str) -> None:
        """Record an error. A row keeps only its first, since later ones often follow from it."""
        rows = np.flatnonzero(where & ~self.refused)
        if len(rows):
            self.refused[rows] = True
            self.errors.append(Finding(rows, column, cause))

    def require(self, where: np.ndarray, column: str, cause: str, *remedy: str) -> None:
        rows = np.flatnonzero(where & ~self.refused)
        if len(rows):
            self.gaps.append(Finding(rows, column, cause, remedy))

    def refuse_gaps_without_remedy(self) -> None:
        for gap in (gap for gap in self.gaps if not gap.remedy):
            self.refuse(np.isin(np.arange(len(self.places)), gap.rows), gap.column, gap.cause)

    def caution(self, where: np.ndarray, column: str, cause: str) -> None:
        rows = np.flatnonzero(where & ~self.refused)
        if len(rows):
            self.cautions.append(Finding(rows, column, cause))

    def cause(self, finding: Finding, row: int | None = None) -> str:
        """In the words of one of its rows, by default the first."""
        row = finding.rows[0] if row is None else row
        names = (name for _, name, _, _ in Formatter().parse(finding.cause) if name)
        return finding.cause.format_map({name: self.columns[name][row] for name in names})

    def describe(self, finding: Finding) -> str:
        """The finding in words, for the first of its rows."""
        where = first_of([self.places[row] for row in finding.rows])
        return f"{where}, column {finding.column}: {self.cause(finding)}"


def first_of(places: Sequence[str]) -> str:
    return places[0] + (f" (and {len(places) - 1:,} more)" if len(places) > 1 else "")


def literal(text: object) -> str:
    """A user's text, quoted and safe to put in a `Finding.cause`."""
    return repr(str(text)[:80]).replace("{", "{{").replace("}", "}}")

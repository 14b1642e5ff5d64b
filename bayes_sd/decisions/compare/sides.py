"""The sides of a comparison: their cases, made like for like, and their names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.cases.filling import Filler
from bayes_sd.cases.table import (
    Cases,
    check_one_precision,
    complete_cases,
    crossed,
    listed,
    stated,
    without_load,
)
from bayes_sd.errors import InputError
from bayes_sd.model.measured_range import PARTS, SPEED_SETTINGS
from bayes_sd.model.setups import Setup
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.caveats import extrapolations
from bayes_sd.prediction.outcome import Predictor
from bayes_sd.runs import CASE_COLUMNS, read_table
from bayes_sd.runs.columns import ACCEPTANCE_COLUMNS, REQUEST_COLUMNS, canonical_value

MAX_SIDES = 24
_CHOICES_SHOWN = 20
_SPECULATION = ("method", "drafter", "k")
ABOUT_DRAFTING = frozenset({*_SPECULATION, "drafter_params_b", *ACCEPTANCE_COLUMNS})
_NEVER_MEASURED = {*PARTS, "deployment", "version", "variant", "size", "drafter", "baseline"}
_NAMES = {
    **dict.fromkeys(("model", "hardware", "precision", "engine", "method", "drafter", "workload"), "{}"),
    "gpus": "x{}",
}


@dataclass(frozen=True, eq=False)
class Side:
    name: str
    case: dict[str, Any]
    setup: Setup
    predictor: Predictor
    # Two fits number their draws from the same seed, so each takes its own order to be independent.
    order: np.ndarray

    @property
    def posterior(self) -> Posterior:
        return self.predictor.posterior

    @property
    def described(self) -> dict[str, Any]:
        """The case, with one spelling for each GPU, model and precision, and blanks for default settings."""
        target = self.setup.deployment
        variant = dict.fromkeys((*SPEED_SETTINGS, *self.posterior.by), "") | dict(
            target.variant + target.workers
        )
        return self.case | {part: getattr(target, part) for part in PARTS} | variant

    @property
    def measured(self) -> bool:
        """Whether the fit's own runs include this deployment, with this drafter or without any."""
        found = extrapolations(self.posterior, self.setup)
        return not self.posterior.runs.empty and _NEVER_MEASURED.isdisjoint(found)

    @property
    def lacks_only_its_speculation(self) -> bool:
        """Whether the fit's own runs include this deployment, but with other drafters or none."""
        return (
            not self.measured
            and self.setup.deployment.label in self.posterior.measured_range["deployments"]
            and not self.posterior.runs.empty
        )


def sides_of(
    posteriors: Sequence[Posterior], cases: Cases, columns: Mapping[str, Any]
) -> tuple[list[Side], list[str]]:
    """The sides, and the columns by which the user told them apart."""
    by = own_columns(posteriors)
    asked = _asked(len(posteriors), cases, columns, by)
    owners = range(len(asked)) if len(posteriors) > 1 else [0] * len(asked)
    varied = differing_columns(asked, (*CASE_COLUMNS, *by))
    if len(posteriors) == 1 and not varied:
        raise InputError(
            "say what to compare: two or more values of one option, such as --hardware H100,H200, or two fits"
        )
    asked = [_without_idle_drafter(case) for case in asked]
    fillers = [Filler(posterior) for posterior in posteriors]
    _take_common_values([fillers[owner] for owner in owners], asked)
    # Drafters that shared their draws would seem surely to differ by their size alone.
    ties = not {"drafter", "drafter_params_b"} & set(varied)
    predictors = [Predictor(posterior, ties=ties) for posterior in posteriors]

    def completed(owner: int, case: dict[str, Any]) -> pd.DataFrame:
        own = {name: value for name, value in case.items() if name not in by or name in posteriors[owner].by}
        return complete_cases(posteriors[owner], None, own)

    # Every side serves the same requests: those of the side that comes first by name, not by order.
    leading = min(zip(owners, asked, strict=True), key=lambda side: (side[0], str(sorted(side[1].items()))))
    requests = _given(completed(*leading).iloc[0].to_dict(), by)
    shared = {name: requests[name] for name in REQUEST_COLUMNS if name in requests and name not in varied}
    sides: dict[tuple[int, str], Side] = {}
    pairs = []
    for owner, case in zip(owners, asked, strict=True):
        table, count = completed(owner, shared | case), predictors[owner].draws.count
        (setup,) = posteriors[owner].setups(table)
        pairs.append((case, whole := _given(table.iloc[0].to_dict(), by)))
        order = np.random.default_rng(owner).permutation(count) if owner else np.arange(count)
        sides.setdefault((owner, repr(setup)), Side("", whole, setup, predictors[owner], order))
    if len(posteriors) == 1:
        check_one_precision(pairs, posteriors[0])
    if len(sides) < 2:
        raise InputError("the sides are one and the same, so there is nothing to compare")
    return _named(list(sides.values()), varied, by), varied


def own_columns(posteriors: Iterable[Posterior]) -> tuple[str, ...]:
    """The user's own, by which any of the fits tells variants apart."""
    return tuple(dict.fromkeys(column for posterior in posteriors for column in posterior.by))


def _asked(fits: int, cases: Cases, columns: Mapping[str, Any], by: tuple[str, ...]) -> list[dict[str, Any]]:
    table = read_table(cases) if isinstance(cases, str | Path) else cases
    lists = listed(columns)
    if fits > 1 and table is None:
        if uneven := [name for name, values in lists.items() if len(values) not in (1, fits)]:
            raise InputError(f"with {fits} fits, give {uneven[0]} once, or once for each fit in order")
        crossed(None, {name: values[0] for name, values in lists.items()}, by)  # refuses unknown names
        return [
            _given({name: values[fit % len(values)] for name, values in lists.items()}, by)
            for fit in range(fits)
        ]
    rows = crossed(table, lists, by)
    if any(name in rows and rows[name].notna().any() for name in ("rps", "concurrency")):
        raise InputError(
            "each case is a side, and all take the same load: give it with --rps or --concurrency"
        )
    if fits > 1 and len(rows) != fits:
        raise InputError(f"{fits} fits need one case each, not {len(rows)} in all")
    if len(rows) > MAX_SIDES:
        raise InputError(f"{len(rows):,} sides are past the limit of {MAX_SIDES}; recommend searches more")
    return [_given(rows.iloc[index].to_dict(), by) for index in range(len(rows))]


def _given(row: Mapping[str, Any], by: tuple[str, ...]) -> dict[str, Any]:
    return without_load(stated(row, by))


def _without_idle_drafter(case: dict[str, Any]) -> dict[str, Any]:
    """In `--method none,eagle3 --k 4`, the k belongs to the other side."""
    if canonical_value("method", str(case.get("method", ""))) != "none":
        return case
    return {name: value for name, value in case.items() if name not in ABOUT_DRAFTING} | {
        "method": "none",
        "k": 0,
    }


def _take_common_values(fillers: list[Filler], cases: list[dict[str, Any]]) -> None:
    """Like for like: a column left out takes the one value at which every side was measured."""
    unclear = []
    for column in (*PARTS, "k", "input_tokens", "output_tokens"):
        open_sides = [pair for pair in zip(fillers, cases, strict=True) if column not in pair[1]]
        choices = [filler.measured_choices(case, column) for filler, case in open_sides]
        common = [value for value in (choices or [[]])[0] if all(value in each for each in choices)]
        if column == "k" and any(case.keys() & ABOUT_DRAFTING for case in cases):
            common = [k for k in common if k]
        if len(common) == 1 and common[0] != "":
            for _, case in open_sides:
                case[column] = common[0]
        elif len(common) > 1 and column != "engine":
            unclear.append(
                f"--{column.replace('_', '-')} ({', '.join(map(as_words, common[:_CHOICES_SHOWN]))})"
            )
    if unclear:
        raise InputError(f"the sides were measured in several ways, so choose: {'; '.join(unclear)}")


def differing_columns(cases: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> list[str]:
    return [name for name in columns if len({as_words(case.get(name, "")) for case in cases}) > 1]


def as_words(value: Any) -> str:
    return f"{value:g}" if isinstance(value, int | float) else str(value)


def _named(sides: list[Side], varied: list[str], by: tuple[str, ...]) -> list[Side]:
    described = [side.described for side in sides]
    columns = varied or differing_columns(described, (*PARTS, *SPEED_SETTINGS, *by, *_SPECULATION))
    if "gpus" in columns:
        columns = [*columns, "hardware"]
    columns = [name for name in dict.fromkeys((*PARTS, *CASE_COLUMNS, *by)) if name in columns]

    def name_of(case: dict[str, Any]) -> str:
        idle = case["method"] == "none" and not ABOUT_DRAFTING.isdisjoint(columns)
        case = case | {"eager": "true" if case["eager"] else "false"}
        parts = [
            _NAMES.get(name, name + "={}").format(as_words(case[name]))
            for name in columns
            if case.get(name, "") != "" and not (idle and name in _SPECULATION)
        ]
        return " ".join([*parts, "no speculation"] if idle else parts)

    names = [name_of(case | side.case) for case, side in zip(described, sides, strict=True)]
    if len(set(names)) < len(names) or "" in names:
        noun = "fit" if sides[0].predictor is not sides[-1].predictor else "side"
        names = [
            f"{name} ({noun} {number})" if name else f"{noun} {number}"
            for number, name in enumerate(names, start=1)
        ]
    return [replace(side, name=name) for side, name in zip(sides, names, strict=True)]

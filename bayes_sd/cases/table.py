"""Cases to predict: what the user gave, with the rest taken from the fit."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.cases.filling import LOAD_COLUMNS, Filler
from bayes_sd.cases.similar_runs import spelling
from bayes_sd.catalogue import Catalogue
from bayes_sd.catalogue.lookup import Source
from bayes_sd.errors import InputError, warn
from bayes_sd.model.setups import DRAFTER_COLUMNS
from bayes_sd.posterior import Posterior
from bayes_sd.runs import CASE_COLUMNS, read_table, validate_cases
from bayes_sd.runs.cells import as_text
from bayes_sd.runs.columns import TEXT_COLUMNS
from bayes_sd.runs.precision import precision_in_name
from bayes_sd.runs.validation import prepared

MAX_CASES = 200_000
type Cases = pd.DataFrame | Mapping[str, Any] | str | Path | None


def complete_cases(
    posterior: Posterior,
    cases: Cases = None,
    options: Mapping[str, Any] | None = None,
    *,
    guessed: dict[str, Any] | None = None,
) -> pd.DataFrame:
    """Validated cases, in order. An option replaces a column; one with several values multiplies the rows.

    With `guessed`, a column for which the fit has several values takes the most measured, and is noted there.
    """
    if isinstance(cases, Mapping):
        options, cases = {**cases, **(options or {})}, None
    source = str(cases) if isinstance(cases, str | Path) else "cases"
    frame = prepared(
        crossed(read_table(cases) if isinstance(cases, str | Path) else cases, options or {}, posterior.by),
        source,
    )
    if frame.empty and cases is not None:
        raise InputError(f"{source}: there are no cases in it")
    frame = frame if len(frame) else pd.DataFrame(index=[1])
    describing = [column for column in case_columns(posterior) if column not in LOAD_COLUMNS]
    texts = (*TEXT_COLUMNS, *posterior.by)
    given = {
        column: (as_text(frame[column], column) if column in texts else frame[column].to_numpy(object))
        for column in describing
        if column in frame
    }
    filler, rows = Filler(posterior, guessed), []
    done: dict[tuple[Any, ...], dict[str, Any]] = {}
    for index in range(len(frame)):
        cells_given = tuple(
            (column, cells[index])
            for column, cells in given.items()
            if cells[index] != "" and not pd.isna(cells[index])
        )
        if cells_given not in done:
            done[cells_given] = filler.fill(dict(cells_given))
        rows.append(done[cells_given])
    check_one_precision([(dict(asked), case) for asked, case in done.items()], posterior)
    filled = pd.DataFrame(rows, index=frame.index).reindex(columns=describing)
    filled = filled.assign(**{column: filled[column].fillna("").astype("str") for column in posterior.by})
    frame = frame.assign(**{column: filled[column].array for column in describing})
    warn(*filler.assumptions)
    return validate_cases(frame, source=source, catalogue=posterior.catalogue)


def case_columns(posterior: Posterior) -> tuple[str, ...]:
    """With the user's own, by which the fit tells variants apart."""
    return (*CASE_COLUMNS, *posterior.by)


def check_one_precision(
    cases: Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]], posterior: Posterior
) -> None:
    """Each case as asked and as completed. A precision that nobody asked for must not decide between GPUs."""
    taken: dict[tuple[str, str], set[str]] = defaultdict(set)
    for asked, case in cases:
        if "precision" not in asked:
            model = spelling(posterior.catalogue, "model", case["model"])
            taken[model, precision_in_name(str(asked.get("model", "")))].add(case["precision"])
    for precisions in taken.values():
        if len(precisions) > 1:
            raise InputError(
                "say which precision you mean, with --precision, so that it is the same on every GPU. "
                f"The fit has {', '.join(sorted(precisions))}"
            )


def crossed(cases: pd.DataFrame | None, options: Mapping[str, Any], by: tuple[str, ...] = ()) -> pd.DataFrame:
    if cases is not None and not isinstance(cases, pd.DataFrame):
        raise InputError(f"cases must be a DataFrame, a dict or a file, not {type(cases).__name__}")
    if unknown := [name for name in options if name not in (*CASE_COLUMNS, *by)]:
        raise InputError(f"{unknown[0]} is not a case column; they are {', '.join((*CASE_COLUMNS, *by))}")
    choices = listed(options)
    if empty := [name for name, values in choices.items() if not values]:
        raise InputError(f"{empty[0]} is an empty list")
    each = math.prod(map(len, choices.values()))
    if (count := each * (1 if cases is None else len(cases))) > MAX_CASES:
        raise InputError(f"{count:,} cases are past the limit of {MAX_CASES:,}")
    grid = pd.DataFrame(
        itertools.product(*choices.values()), columns=list(choices), index=range(1, each + 1), dtype=object
    )
    if cases is None:
        return grid
    cases = prepared(cases, "cases")
    return cases.iloc[np.repeat(np.arange(len(cases)), each)].assign(
        **{name: np.tile(grid[name], len(cases)) for name in grid}
    )


def values_of(option: Any) -> list[Any]:
    return list(option) if isinstance(option, Iterable) and not isinstance(option, str) else [option]


def listed(options: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The options that were given, each as a list."""
    return {name: values_of(value) for name, value in options.items() if value is not None}


def stated(row: Mapping[str, Any], by: tuple[str, ...] = ()) -> dict[str, Any]:
    """The case columns that a row gives."""
    return {
        name: value
        for name, value in row.items()
        if name in (*CASE_COLUMNS, *by) and not pd.isna(value) and value != ""
    }


def without_load(case: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in case.items() if name not in LOAD_COLUMNS}


def with_entries(posterior: Posterior, sources: Source | Iterable[Source] | None) -> Posterior:
    """With further entries to ask about. Those that it measured must stay as they were fitted."""
    given = [sources] if isinstance(sources, str | Path | Mapping) else list(sources or ())
    if not given:
        return posterior
    old, new = posterior.catalogue, posterior.catalogue.extended(*given)
    for target in posterior.measured_range["deployments"].values() if len(posterior.runs) else ():
        for name, find in ((target["model"], Catalogue.llm), (target["hardware"], Catalogue.gpu)):
            if find(old, name) != find(new, name):
                raise InputError(
                    f"the fit measured {name} with other figures. To change them, fit again with --catalogue"
                )
    new_fit = replace(posterior, catalogue=new)
    if len(posterior.runs):
        drafting = posterior.runs.drop_duplicates(["model", *DRAFTER_COLUMNS])
        for was, now in zip(posterior.setups(drafting), new_fit.setups(drafting), strict=True):
            if was.drafter and was.drafter != now.drafter:
                raise InputError(
                    f"the fit measured {was.drafter.title} at another size. To change it, fit again with "
                    "--catalogue"
                )
    return new_fit

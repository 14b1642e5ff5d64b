"""Cases to predict: what the user gave, with the rest taken from the fit."""

import itertools
import math
import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.errors import BayesSDWarning, InputError
from bayes_sd.model.screening import SET_ASIDE
from bayes_sd.posterior import Posterior
from bayes_sd.runs import CASE_COLUMNS, read_table, validate_cases
from bayes_sd.runs.cells import as_text
from bayes_sd.runs.columns import ACCEPTANCE_COLUMNS, TEXT_COLUMNS
from bayes_sd.runs.validation import prepared

MAX_CASES = 200_000
type Cases = pd.DataFrame | Mapping[str, Any] | str | Path | None

_SIZES = ("params_b", "active_params_b", "experts", "experts_per_token", "kv_bytes_per_token")
_LOAD = ("arrivals", "rps", "concurrency", "burstiness")
_DESCRIBING = tuple(column for column in CASE_COLUMNS if column not in _LOAD)
_DEPLOYMENT = ("model", "hardware", "gpus", "precision", "engine")
# For a fit without runs, which has nothing to take them from.
_ASSUMED = {"input_tokens": 1024.0, "output_tokens": 256.0}
_SAME_LENGTH = 1.15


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
        crossed(read_table(cases) if isinstance(cases, str | Path) else cases, options or {}), source
    )
    if frame.empty and cases is not None:
        raise InputError(f"{source}: there are no cases in it")
    frame = frame if len(frame) else pd.DataFrame(index=[1])
    given = {
        column: (as_text(frame[column], column) if column in TEXT_COLUMNS else frame[column].to_numpy(object))
        for column in _DESCRIBING
        if column in frame
    }
    filler, rows = _Filler(posterior, guessed), []
    done: dict[tuple[Any, ...], dict[str, Any]] = {}
    for index in range(len(frame)):
        stated = tuple(
            (column, cells[index])
            for column, cells in given.items()
            if cells[index] != "" and not pd.isna(cells[index])
        )
        if stated not in done:
            done[stated] = filler.fill(dict(stated))
        rows.append(done[stated])
    filled = pd.DataFrame(rows, index=frame.index).reindex(columns=list(_DESCRIBING))
    frame = frame.assign(**{column: filled[column].array for column in _DESCRIBING})
    for message in filler.assumptions:
        warnings.warn(message, BayesSDWarning, stacklevel=3)
    return validate_cases(frame, source=source, catalogue=posterior.catalogue)


def crossed(cases: pd.DataFrame | None, options: Mapping[str, Any]) -> pd.DataFrame:
    if cases is not None and not isinstance(cases, pd.DataFrame):
        raise InputError(f"cases must be a DataFrame, a dict or a file, not {type(cases).__name__}")
    if unknown := [name for name in options if name not in CASE_COLUMNS]:
        raise InputError(f"{unknown[0]} is not a case column; they are {', '.join(CASE_COLUMNS)}")
    choices = {name: values_of(value) for name, value in options.items() if value is not None}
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


def measured_choices(posterior: Posterior, case: Mapping[str, Any], column: str) -> list[Any]:
    """The values of a column among the fit's runs that are most like an unfinished case."""
    filler = _Filler(posterior)
    if not filler.has_runs:
        return []
    known = (*_DEPLOYMENT, "method", "drafter", "k", "workload", "input_tokens", "output_tokens")
    stated = {name: str(value) if name in TEXT_COLUMNS else value for name, value in case.items()}
    return filler._choices(filler._narrowed(filler.everything, stated, known), column)


class _Filler:
    """Narrows the fit's runs to those like a case, and takes each value on which they agree."""

    def __init__(self, posterior: Posterior, guessed: dict[str, Any] | None = None) -> None:
        self.posterior, self.guessed = posterior, guessed
        self.assumptions: dict[str, None] = {}
        self._key = cache(self._find_key)
        self.has_runs = not posterior.runs.empty
        if self.has_runs:
            kept = posterior.screened.status != SET_ASIDE
            runs = posterior.runs[kept].assign(length_cv=posterior.screened.length_cv)
        else:
            runs = pd.DataFrame(posterior.reach["deployments"].values())
        self.columns = {
            name: runs[name].to_numpy(object if name in TEXT_COLUMNS else float)
            for name in runs
            if name in (*_DESCRIBING, "length_cv")
        }
        self.keys = {}
        for name in self.columns.keys() & TEXT_COLUMNS:
            codes, spellings = runs[name].factorize(use_na_sentinel=False)
            self.keys[name] = np.array([self._key(name, value) for value in spellings])[codes]
        self.everything = np.arange(len(runs))

    def _find_key(self, column: str, value: str) -> str:
        """One spelling for all that mean the same."""
        catalogue = self.posterior.catalogue
        entry = (
            catalogue.llm(value)
            if column == "model"
            else catalogue.gpu(value)
            if column == "hardware"
            else None
        )
        return (entry.name if entry else value).lower()

    def _matching(self, rows: np.ndarray, column: str, value: Any) -> np.ndarray:
        if column in TEXT_COLUMNS:
            return rows[self.keys[column][rows] == self._key(column, value)]
        if column.endswith("_tokens") and isinstance(value, int | float):
            return rows[
                (self.columns[column][rows] < value * _SAME_LENGTH)
                & (self.columns[column][rows] > value / _SAME_LENGTH)
            ]
        return rows[self.columns[column][rows] == value]

    def _narrowed(self, rows: np.ndarray, case: dict[str, Any], columns: Iterable[str]) -> np.ndarray:
        """A value that no run has leaves the rows as they are."""
        for column in columns:
            if column in case and len(matching := self._matching(rows, column, case[column])):
                rows = matching
        return rows

    def _choices(self, rows: np.ndarray, column: str) -> list[Any]:
        values = self.columns[column][rows]
        if column in TEXT_COLUMNS:
            return list(values[np.unique(self.keys[column][rows], return_index=True)[1]])
        values = np.sort(values[~np.isnan(values)])
        if column.endswith("put_tokens") and len(values):
            groups = np.split(values, np.flatnonzero(values[1:] > values[:-1] * _SAME_LENGTH) + 1)
            return [round(float(np.median(group)), 1) for group in groups]
        return np.unique(values).tolist()

    def _take(self, case: dict[str, Any], rows: np.ndarray, column: str, *, required: bool = True) -> None:
        if column in case:
            return
        choices = self._choices(rows, column)
        if len(choices) == 1:
            case[column] = choices[0]
        elif "" in choices:  # there is no other way to ask for the runs that left it out
            case[column] = ""
        elif choices and required and self.guessed is not None:
            case[column] = self.guessed[column] = self._most_measured(case, rows, column, choices)
        elif choices and required:
            shown = ", ".join(
                f"{value:g}" if isinstance(value, float) else value or "(blank)" for value in choices[:20]
            )
            option = "--" + column.replace("_", "-")
            raise InputError(
                f"say which {column} you mean, with {option}. The fit has {shown}"
                + ", …" * (len(choices) > 20)
            )

    def _most_measured(self, case: dict[str, Any], rows: np.ndarray, column: str, choices: list[Any]) -> Any:
        """Runs with speculation count first. A tie goes to the middle choice."""
        if self.has_runs:
            rows = self._narrowed(rows, case, ("method", "drafter", "workload"))
            rows = drafting if len(drafting := rows[self.columns["k"][rows] > 0]) else rows
        counts = np.array([len(self._matching(rows, column, value)) for value in choices])
        tied = np.flatnonzero(counts >= 0.9 * counts.max())
        return choices[tied[len(tied) // 2]]

    def fill(self, case: dict[str, Any]) -> dict[str, Any]:
        self._note_unknown_names(case)
        rows = self._deployment(case)
        if case.get("k") == 0 or case.get("method") == "none":
            # In a list such as --k 0,2,4 the drafter belongs to the other cases.
            case["k"] = case.get("k", 0)
            if case["k"] == 0:
                case["method"] = "none"
                for column in ("drafter", "drafter_params_b", *ACCEPTANCE_COLUMNS):
                    case.pop(column, None)
        if not self.has_runs:
            for column in sorted(_ASSUMED.keys() - case.keys()):
                case[column] = _ASSUMED[column]
                self.assumptions[f"{column} was not given, so it is taken to be {case[column]:g}"] = None
            return case
        if case.get("method") != "none":
            rows = self._speculation(case, rows)
        rows = self._narrowed(rows, case, ("workload", "input_tokens", "output_tokens"))
        for column in ("workload", "input_tokens", "output_tokens"):
            self._take(case, rows, column, required=column != "workload" or self._needs_acceptance(case))
            rows = self._narrowed(rows, case, [column])
        spreads = self.columns["length_cv"][rows]
        if (
            "output_tokens_sd" not in case
            and isinstance(case["output_tokens"], int | float)
            and np.isfinite(spreads).any()
        ):
            case["output_tokens_sd"] = round(float(np.nanmedian(spreads)) * case["output_tokens"], 1)
        if self._needs_acceptance(case) and not np.isnan(self.columns["alpha"][rows]).any():
            self._take(case, rows, "alpha")
        return case

    def _note_unknown_names(self, case: dict[str, Any]) -> None:
        """They get an answer all the same, so a typing slip would otherwise pass unseen."""
        new = {
            column: case[column]
            for column in ("hardware", "method")
            if column in case and self._key(column, case[column]) not in self.keys.get(column, ())
        }
        if "hardware" in new and self.posterior.catalogue.gpu(new["hardware"]) is None:
            place = f"hardware {new['hardware']} is not in the catalogue or the fit"
            self.assumptions[f"{place}, so it could be anything from a CPU core to a fast GPU"] = None
        method = new.get("method", "none")
        if method != "none" and f"method.{method}" not in self.posterior.priors.entries:
            self.assumptions[f"method {method} is not a known one, so it is taken to be like eagle"] = None

    def _needs_acceptance(self, case: dict[str, Any]) -> bool:
        return case["method"] != "none" and not case.keys() & {
            "alpha",
            "acceptance_length",
            "acceptance_by_position",
        }

    def _deployment(self, case: dict[str, Any]) -> np.ndarray:
        rows = self._narrowed(self.everything, case, _DEPLOYMENT)
        for column in _DEPLOYMENT:
            measured = all(
                len(self._matching(rows, name, case[name])) for name in ("model", "hardware") if name in case
            )
            if self.has_runs or column in ("model", "hardware") or "model" in (self.guessed or {}):
                # On a GPU that was never measured, which of several engines hardly says anything.
                self._take(case, rows, column, required=column != "engine" or measured)
            elif column == "precision" and measured:
                self._take(case, rows, column, required=False)
            rows = self._narrowed(rows, case, [column])
        if self.has_runs and len(same := self._matching(self.everything, "model", case["model"])):
            # A model outside the catalogue is known by the fit's spelling of it.
            if self.posterior.catalogue.llm(case["model"]) is None:
                case["model"] = self.columns["model"][same[0]]
            for column in _SIZES:
                self._take(case, same, column, required=False)
        if self.has_runs and len(same := self._matching(rows, "hardware", case["hardware"])):
            if self.posterior.catalogue.gpu(case["hardware"]) is None:
                case["hardware"] = self.columns["hardware"][same[0]]
            if not np.isnan(self.columns["max_num_seqs"][same]).any():
                self._take(case, same, "max_num_seqs", required=False)
        return rows

    def _speculation(self, case: dict[str, Any], rows: np.ndarray) -> np.ndarray:
        if case.keys() & {"k", "method", "drafter", *ACCEPTANCE_COLUMNS}:
            # A drafter measured with this model elsewhere is a better guess than none.
            wider = self._narrowed(self.everything, case, ["model"])
            drafting = [some[self.columns["k"][some] > 0] for some in (rows, wider, self.everything)]
            rows = next((some for some in drafting if len(some)), rows)
            if "method" not in case and not len(drafting[-1]):
                raise InputError(
                    "the fit has no run with speculation, so say which method you mean, "
                    "such as --method eagle3"
                )
        rows = self._narrowed(rows, case, ("method", "drafter", "k"))
        self._take(case, rows, "k")
        self._take(case, rows, "method")
        if case["method"] != "none" and case["k"] == 0:
            raise InputError(f"say how many tokens {case['method']} drafts, with --k")
        own = self._matching(
            self._matching(self.everything, "model", case["model"]), "method", case["method"]
        )
        own = self._narrowed(own, case, _DEPLOYMENT)
        self._take(case, own, "drafter")
        if "drafter" in case and len(same := self._matching(self.everything, "drafter", case["drafter"])):
            case["drafter"] = self.columns["drafter"][same[0]]
            self._take(
                case,
                np.intersect1d(same, own) if not case["drafter"] else same,
                "drafter_params_b",
                required=False,
            )
        return self._narrowed(rows, case, ("method", "drafter"))

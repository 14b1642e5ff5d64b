"""What a case leaves out, taken from the runs that are most like it."""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.catalogue import Catalogue
from bayes_sd.errors import InputError
from bayes_sd.model.screening import SET_ASIDE
from bayes_sd.posterior import Posterior
from bayes_sd.runs import CASE_COLUMNS
from bayes_sd.runs.columns import ACCEPTANCE_COLUMNS, TEXT_COLUMNS

LOAD_COLUMNS = ("arrivals", "rps", "concurrency", "burstiness")
DESCRIBING = tuple(column for column in CASE_COLUMNS if column not in LOAD_COLUMNS)
STATED_ACCEPTANCE = ("alpha", "acceptance_length", "acceptance_by_position")
# Lengths within this ratio count as one.
SAME_LENGTH = 1.15
_SIZES = ("params_b", "active_params_b", "experts", "experts_per_token", "kv_bytes_per_token")
_DEPLOYMENT = ("model", "hardware", "gpus", "precision", "engine")
# For a fit without runs, which has nothing to take them from.
_ASSUMED = {"input_tokens": 1024.0, "output_tokens": 256.0}


def spelling(catalogue: Catalogue, column: str, value: str) -> str:
    """One for all the values of a text column that mean the same."""
    find = {"model": catalogue.llm, "hardware": catalogue.gpu}.get(column)
    entry = find(value) if find else None
    return (entry.name if entry else value).lower()


class Filler:
    """Narrows the fit's runs to those like a case, and takes each value on which they agree."""

    def __init__(self, posterior: Posterior, guessed: dict[str, Any] | None = None) -> None:
        self.posterior, self.guessed = posterior, guessed
        self.assumptions: dict[str, None] = {}
        self._key = cache(partial(spelling, posterior.catalogue))
        self.has_runs = not posterior.runs.empty
        if self.has_runs:
            kept = posterior.screened.status != SET_ASIDE
            runs = posterior.runs[kept].assign(length_cv=posterior.screened.length_cv)
        else:
            runs = pd.DataFrame(posterior.reach["deployments"].values())
        self.columns = {
            name: runs[name].to_numpy(object if name in TEXT_COLUMNS else float)
            for name in runs
            if name in (*DESCRIBING, "length_cv")
        }
        self.keys = {}
        for name in self.columns.keys() & TEXT_COLUMNS:
            codes, spellings = runs[name].factorize(use_na_sentinel=False)
            self.keys[name] = np.array([self._key(name, value) for value in spellings])[codes]
        self.everything = np.arange(len(runs))

    def _matching(self, rows: np.ndarray, column: str, value: Any) -> np.ndarray:
        if column in TEXT_COLUMNS:
            return rows[self.keys[column][rows] == self._key(column, value)]
        if column.endswith("_tokens") and isinstance(value, int | float):
            return rows[
                (self.columns[column][rows] < value * SAME_LENGTH)
                & (self.columns[column][rows] > value / SAME_LENGTH)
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
            groups = np.split(values, np.flatnonzero(values[1:] > values[:-1] * SAME_LENGTH) + 1)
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

    def measured_choices(self, case: Mapping[str, Any], column: str) -> list[Any]:
        """The values of a column among the runs that are most like an unfinished case."""
        if not self.has_runs:
            return []
        known = (*_DEPLOYMENT, "method", "drafter", "k", "workload", "input_tokens", "output_tokens")
        stated = {name: str(value) if name in TEXT_COLUMNS else value for name, value in case.items()}
        return self._choices(self._narrowed(self.everything, stated, known), column)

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
        return case["method"] != "none" and case.keys().isdisjoint(STATED_ACCEPTANCE)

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

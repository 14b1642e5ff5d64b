"""Narrowing a fit's runs to those like a case, and the values that those have."""

import math
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.catalogue import Catalogue
from bayes_sd.model.findings import SET_ASIDE
from bayes_sd.model.measured_range import PARTS
from bayes_sd.posterior import Posterior
from bayes_sd.runs import CASE_COLUMNS
from bayes_sd.runs.columns import TEXT_COLUMNS
from bayes_sd.servers.spec import own_precision

# Lengths within this ratio count as one.
SAME_LENGTH = 1.15
# What a blank means, in the settings whose default is the same everywhere.
SETTING_DEFAULTS: dict[str, Any] = {"kv_cache_dtype": "auto", "eager": 0.0, "pipeline_parallel": 1.0}
SETTING_DEFAULTS |= dict.fromkeys(("data_parallel", "prefill_data_parallel"), 1.0)
SETTING_DEFAULTS |= dict.fromkeys(("expert_parallel", "prefill_expert_parallel"), 0.0)
_LENGTHS = ("input_tokens", "output_tokens")


def spelling(catalogue: Catalogue, column: str, value: str) -> str:
    """One for all the values of a text column that mean the same."""
    find = {"model": catalogue.llm, "hardware": catalogue.gpu}.get(column)
    entry = find(value) if find else None
    return (entry.name if entry else value).lower()


class SimilarRuns:
    """Rows are positions among the kept runs, or in a fit without runs among its deployments."""

    def __init__(self, posterior: Posterior) -> None:
        self.key = cache(partial(spelling, posterior.catalogue))
        self._texts = {*TEXT_COLUMNS, *posterior.by}
        if posterior.runs.empty:
            runs = pd.DataFrame(posterior.measured_range["deployments"].values())[list(PARTS)]
        else:
            kept = posterior.screened.status != SET_ASIDE
            runs = _spelled_out(posterior.runs[kept], posterior.catalogue)
        self.columns = {
            name: runs[name].to_numpy(object if name in self._texts else float)
            for name in runs
            if name in (*CASE_COLUMNS, *posterior.by, "stated_precision")
        }
        self.keys = {}
        for name in self.columns.keys() & self._texts:
            codes, spellings = runs[name].factorize(use_na_sentinel=False)
            self.keys[name] = np.array([self.key(name, value) for value in spellings])[codes]
        self.everything = np.arange(len(runs))

    def matching(self, rows: np.ndarray, column: str, value: Any) -> np.ndarray:
        if column in self._texts:
            return rows[self.keys[column][rows] == self.key(column, str(value))]
        values = self.columns[column][rows]
        if column in _LENGTHS and isinstance(value, int | float):
            return rows[(values < value * SAME_LENGTH) & (values > value / SAME_LENGTH)]
        return rows[values == value]

    def narrowed(self, rows: np.ndarray, case: Mapping[str, Any], columns: Iterable[str]) -> np.ndarray:
        """A value that no run has leaves the rows as they are."""
        for column in columns:
            if column in case and column in self.columns:
                matching = self.matching(rows, column, case[column])
                rows = matching if len(matching) else rows
        return rows

    def exactly(self, rows: np.ndarray, case: Mapping[str, Any], columns: Iterable[str]) -> np.ndarray:
        for column in columns:
            rows = self.matching(rows, column, case[column]) if column in case else rows
        return rows

    def choices(self, rows: np.ndarray, column: str) -> list[Any]:
        values = self.columns[column][rows]
        if column in self._texts:
            return list(values[np.unique(self.keys[column][rows], return_index=True)[1]])
        values = np.sort(values[~np.isnan(values)])
        if column in _LENGTHS and len(values):
            groups = np.split(values, np.flatnonzero(values[1:] > values[:-1] * SAME_LENGTH) + 1)
            return [round(float(np.median(group)), 1) for group in groups]
        return np.unique(values).tolist()


def _spelled_out(runs: pd.DataFrame, catalogue: Catalogue) -> pd.DataFrame:
    """With what each blank precision and setting stands for."""
    own = {model: own_precision(model, catalogue.llm(model)) for model in runs.model.unique()}
    filled = {
        name: runs[name].replace("", default).fillna(default) for name, default in SETTING_DEFAULTS.items()
    }
    stated = runs.precision != ""
    return runs.assign(
        stated_precision=stated, precision=runs.precision.where(stated, runs.model.map(own)), **filled
    )


def measured_like(
    posterior: Posterior, workload: str, side: str, lengths: dict[str, float]
) -> dict[str, Any]:
    """The measured workload that is nearest in the length of one `side`, with its `distance`, or {}."""

    def distance(record: dict[str, Any], side: str) -> float:
        low, high = record[f"{side}_tokens"]
        return abs(math.log(min(max(lengths[side], low), high) / lengths[side]))

    found = [
        record | {"distance": distance(record, side), "rank": sum(distance(record, each) for each in lengths)}
        for record in posterior.measured_range["workloads"]
        if record["workload"].lower() == workload.lower()
    ]
    return min(found, key=lambda one: (not is_measured(one), one["rank"]), default={})


def is_measured(record: dict[str, Any]) -> bool:
    return bool(record) and record["distance"] < math.log(SAME_LENGTH)

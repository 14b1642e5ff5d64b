"""The runs and the catalogue of a fit of an earlier format, in today's terms. Every run keeps its meaning."""

import json
import re
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.catalogue import Catalogue, load_catalogue
from bayes_sd.runs.columns import (
    COLUMNS,
    LAYOUT_COLUMNS,
    LOOKUP_COLUMNS,
    NUMBER_COLUMNS,
    POOL_COLUMNS,
    SERVER_COLUMNS,
    SHAPE_COLUMNS,
    TEXT_COLUMNS,
)
from bayes_sd.runs.server_settings import own_name
from bayes_sd.servers.spec import own_precision

_PRECISION_IN_FORMAT_1 = re.compile(r"(?<![a-z0-9])((?:nv|mx)?fp[48]|int[48]|w[48]a\d+|awq|gptq)(?![a-z0-9])")
# These fields of an entry would give the runs another precision or cache than they had.
_NEVER_ADDED = ("aliases", "precision_by_name", "fp8_cache_checkpoints", "fp8_cache_on_blackwell")
_WITHDRAWN = "costed_by_length"


def own_names(runs: pd.DataFrame) -> dict[str, str]:
    """New names for the user's own columns whose names have since got a meaning."""
    own = [column for column in NUMBER_COLUMNS if column in runs and runs[column].dtype.kind not in "fi"]
    own += [*LAYOUT_COLUMNS, *POOL_COLUMNS, *LOOKUP_COLUMNS]
    if not set(SERVER_COLUMNS) - {*own} <= set(runs):
        own += [*SERVER_COLUMNS, "prefix_hit_rate", *SHAPE_COLUMNS]
    return {column: own_name(runs, column) for column in own if column in runs}


def with_todays_columns(runs: pd.DataFrame) -> pd.DataFrame:
    blanks = {
        column: pd.Series("", runs.index, dtype="str") if column in TEXT_COLUMNS else np.nan
        for column in COLUMNS
        if column not in runs
    }
    return runs.assign(**blanks)[[*COLUMNS, *(name for name in runs if name not in COLUMNS)]]


def with_todays_entries(saved: dict[str, dict[str, Any]], runs: pd.DataFrame) -> Catalogue:
    """Entries and fields are added, and none is changed.

    What was measured outside the catalogue stays there.
    """
    for entry in saved["llm"].values():
        entry.pop(_WITHDRAWN, None)
    then, today = Catalogue.from_json(json.dumps(saved)), load_catalogue()
    shipped = json.loads(today.to_json())
    for kind, find, measured in (("llm", Catalogue.llm, runs.model), ("gpu", Catalogue.gpu, runs.hardware)):
        outside = {one.name for name in set(measured) if not find(then, name) and (one := find(today, name))}
        for name, new in shipped[kind].items():
            if old := saved[kind].get(name):
                # Otherwise the user gave that name to something else.
                if all(old.get(key) == new.get(key) for key in ("layers", "memory_gb")):
                    saved[kind][name] = {key: new[key] for key in new.keys() - _NEVER_ADDED} | old
            elif name not in outside and not any(
                find(then, each) for each in (name, *new.get("aliases", ()))
            ):
                saved[kind][name] = new
    return Catalogue.from_json(json.dumps({"drafter": shipped["drafter"]} | saved))


def with_fitted_precision(runs: pd.DataFrame, catalogue: Catalogue) -> pd.DataFrame:
    """A blank of format 1 is written out where it would now mean something else."""
    written = {}
    for model in runs.model.unique():
        named = _PRECISION_IN_FORMAT_1.search(model.lower())
        then = named[0] if named else "fp4" if "gpt-oss" in model.lower() else "bf16"
        written[model] = "" if then == own_precision(model, catalogue.llm(model)) else then
    return runs.assign(precision=runs.precision.mask(runs.precision == "", runs.model.map(written)))

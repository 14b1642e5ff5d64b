"""Fits of earlier formats. Before format 5 the draws belong to other physics, so the runs are fitted again.

The runs, their labels, the catalogue and the notes carry over, and the earlier draws are kept beside the new.
"""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import h5py
import pandas as pd

from bayes_sd.catalogue import Catalogue
from bayes_sd.errors import InputError, warn
from bayes_sd.files import cache_folder
from bayes_sd.fitting.problem import pose
from bayes_sd.fitting.run import fit_posterior
from bayes_sd.model.priors import Priors
from bayes_sd.posterior import Posterior, Variable
from bayes_sd.storage import file, load, save
from bayes_sd.storage.earlier_tables import (
    own_names,
    with_fitted_precision,
    with_todays_columns,
    with_todays_entries,
)
from bayes_sd.storage.priors import starting_point


class _Earlier(NamedTuple):
    version: int
    runs: pd.DataFrame
    catalogue: Catalogue
    by: list[str]
    variant: list[str]  # its law and pooling, where it had a choice
    methods: dict[str, dict]
    prior_name: str
    seed: int
    notes: list[str]
    added_terms: list[str]
    draws: dict[str, Variable]


def migrated(content: bytes, path: Path) -> Posterior:
    """The new fit is kept in the cache folder, so only the first opening takes a fit's time."""
    with file.opened(content, path) as (stored, version):
        if version == 5:  # its model is today's, with no effect of size
            posterior = file.read(stored)
            return replace(
                posterior, priors=Priors(posterior.priors.entries | {"variation.size": {"median": 0.0}})
            )
        earlier = _read(stored, version)
    if earlier.runs.empty:
        warn(f"{path} is an earlier release's reference, which holds no runs; today's answers in its place")
        return replace(load("reference"), earlier_draws=earlier.draws)
    lost = f" It lacks what was added to the model: {', '.join(earlier.added_terms)}." * bool(
        earlier.added_terms
    )
    prior = "weak" if earlier.prior_name.endswith("weak") else "reference"
    notice = (
        f"This fit was saved in format {earlier.version}, so its runs are fitted again with today's model, "
        f"from the {prior} prior.{lost}"
    )
    warn(notice)
    kept = (
        cache_folder()
        / "migrated"
        / f"{hashlib.sha256(content + file.content_of(file.REFERENCE)).hexdigest()}.nc"
    )
    with suppress(InputError):
        return load(kept)
    start = starting_point(prior)
    start = start._replace(priors=Priors(start.priors.entries | earlier.methods))
    fitted = fit_posterior(
        pose(earlier.runs, earlier.catalogue, start, earlier.by, *earlier.variant), seed=earlier.seed
    )
    notes = list(dict.fromkeys([*earlier.notes, *fitted.notes, notice]))
    fitted = replace(fitted, notes=notes, earlier_draws=earlier.draws)
    with suppress(InputError):  # without a cache it only takes longer
        save(fitted, kept)
    return fitted


def _read(stored: h5py.File, version: int) -> _Earlier:
    runs, group = file.table(stored, "runs"), stored["posterior"]
    renamed = own_names(runs) if version <= 2 else {}
    runs = with_todays_columns(runs.rename(columns=renamed))
    catalogue = with_todays_entries(file.record(stored, "catalogue"), runs)
    if version == 1 and len(runs):
        runs = with_fitted_precision(runs, catalogue)
    dimensions = {
        name: [axis[0].name.rpartition("/")[2] for axis in list(values.dims)[2:]]
        for name, values in group.items()
        if values.ndim >= 2
    }
    by, added = (file.record(stored, "by"), file.record(stored, "added_terms")) if version > 1 else ([], [])
    by = [renamed.get(column, column) for column in by]
    methods = {name: one for name, one in file.record(stored, "priors").items() if name.startswith("method.")}
    prior_name, seed, notes = (file.record(stored, name) for name in ("prior_name", "seed", "notes"))
    return _Earlier(
        version,
        runs,
        catalogue,
        by,
        [file.record(stored, name) for name in ("law", "pooling") if version > 2],
        methods,
        prior_name,
        seed,
        notes,
        added,
        file.variables(group, dimensions),
    )

"""One NetCDF file for a fit, in the layout that ArviZ opens. docs/reference.md describes it."""

import hashlib
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
import pandas as pd

from bayes_sd.catalogue import Catalogue
from bayes_sd.errors import InputError
from bayes_sd.files import MODELS_DIR, replacing, user_path
from bayes_sd.model.findings import Finding
from bayes_sd.model.priors import Priors
from bayes_sd.model.thresholds import Rules
from bayes_sd.posterior import Posterior, Variable, Verdict

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 6
REFERENCE = MODELS_DIR / "reference.nc"
MAX_BYTES = 4 * 2**30

_HDF5 = b"\x89HDF\r\n\x1a\n"
# HDF5 ignores bytes after its end. A checksum there catches damage before HDF5's parser can meet it.
_SEAL = b"\nbayes_sd sha256 "
_SEAL_BYTES = len(_SEAL) + 64
_AS_JSON = ("spread", "measured_range", "prior_name", "seed", "notes", "versions", "law", "pooling")
# The groups that hold labelled draws, and the field of a `Posterior` that each fills.
GROUPS = {"posterior": "variables", "earlier_posterior": "earlier_draws"}


def write(posterior: Posterior, draws: "xr.DataTree", path: str | Path) -> None:
    """`draws` holds the groups that ArviZ reads."""
    tree = draws.copy()
    tree.attrs.update(created_by="bayes_sd", format_version=FORMAT_VERSION)
    tree["bayes_sd"] = _own_group(posterior)
    content = bytes(tree.to_netcdf(engine="h5netcdf"))
    with replacing(path) as scratch:
        scratch.write_bytes(content + _seal(content))


def _seal(content: bytes | memoryview) -> bytes:
    return _SEAL + hashlib.sha256(content).hexdigest().encode()


def check_replaceable(path: str | Path) -> None:
    """A slip such as `-o results/*.json` must not cost a benchmark's results."""
    path = user_path(path)
    if not path.exists():
        return
    if not path.is_file() or not (path.suffix == ".nc" or path.stat().st_size == 0 or h5py.is_hdf5(path)):
        raise InputError(f"{path} exists and is not a saved fit; name another file, or remove it first")


def _own_group(posterior: Posterior) -> "xr.Dataset":
    import xarray as xr

    records = {name: getattr(posterior, name) for name in _AS_JSON} | {
        "verdict": asdict(posterior.verdict),
        "priors": posterior.priors.entries,
        "catalogue": json.loads(posterior.catalogue.to_json()),
        "runs": _columns(posterior.runs),
        "screened": _columns(posterior.screened),
        "cases": _columns(posterior.cases),
        "by": posterior.by,
        "findings": [one._asdict() for one in posterior.findings],
        "rules": asdict(posterior.rules),
        "added_terms": posterior.added_terms,
        "cells": posterior.cells,
        "inherited": [[*effect, *prior] for effect, prior in posterior.inherited.items()],
        "dimensions": {
            group: {name: list(variable.coords) for name, variable in getattr(posterior, field).items()}
            for group, field in GROUPS.items()
        },
    }
    return xr.Dataset(attrs={name: json.dumps(record) for name, record in records.items()})


def _columns(table: pd.DataFrame) -> list[dict[str, Any]]:
    """A user's own column may hold anything. What JSON has no type for is kept as its text."""

    def plain(cell: Any) -> Any:
        if isinstance(cell, str | int | float | None):
            return cell
        return None if cell is pd.NA or cell is pd.NaT else str(cell)

    def kind(column: pd.Series) -> str:
        return str(column.dtype) if str(column.dtype) in ("float64", "int64", "bool", "str") else "object"

    return [
        {"name": str(name), "dtype": kind(column), "cells": list(map(plain, column.tolist()))}
        for name, column in table.items()
    ]


def content_of(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 30} GB for a fit")
        with path.open("rb", buffering=0) as opened:
            if opened.read(len(_HDF5)) != _HDF5:
                raise InputError(f"{path}: not a saved fit; `bayes-sd fit RUNS -o fit.nc` makes one")
            opened.seek(0)
            content = opened.read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    # A file that another NetCDF tool wrote again has no seal.
    seal = content[-_SEAL_BYTES:]
    if seal.startswith(_SEAL) and seal != _seal(memoryview(content)[:-_SEAL_BYTES]):
        raise InputError(
            f"{path}: the file is damaged: its checksum does not match. Fit again, or restore a copy"
        )
    return content


@contextmanager
def opened(content: bytes, path: Path) -> Iterator[tuple[h5py.File, int]]:
    """With its format. By h5py, since importing xarray would add a quarter to the time of an answer."""
    try:
        with h5py.File(io.BytesIO(content), "r") as file:
            yield file, _version(file, path)
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, IndexError) as error:
        raise InputError(
            f"{path}: the file is damaged or cut short ({error}). Fit again, or restore a copy"
        ) from error


def _version(file: h5py.File, path: Path) -> int:
    if "format_version" not in file.attrs:
        raise InputError(f"{path}: a NetCDF file, but not a fit that bayes-sd saved")
    version = int(np.squeeze(file.attrs["format_version"]))
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: saved in format {version}, newer than the {FORMAT_VERSION} that this release reads; "
            "upgrade bayes-sd"
        )
    return version


def record(file: h5py.File, name: str) -> Any:
    return json.loads(np.squeeze(file["bayes_sd"].attrs[name]).item())


def table(file: h5py.File, name: str) -> pd.DataFrame:
    columns = record(file, name)
    return pd.DataFrame({one["name"]: pd.Series(one["cells"], dtype=one["dtype"]) for one in columns})


def variables(group: h5py.Group, dimensions: dict[str, list[str]]) -> dict[str, Variable]:
    labels = {}
    for dimension in {each for some in dimensions.values() for each in some}:
        stored = group[dimension]
        labels[dimension] = (stored.asstr() if h5py.check_string_dtype(stored.dtype) else stored)[:].tolist()
    return {
        name: Variable({each: labels[each] for each in some}, group[name][:])
        for name, some in dimensions.items()
    }


def read(file: h5py.File) -> Posterior:
    """One of today's format."""
    dimensions = record(file, "dimensions")
    return Posterior(
        cells=list(map(tuple, record(file, "cells"))),
        sample_stats={
            name: values[:].astype(bool) if "dtype" in values.attrs else values[:]
            for name, values in file["sample_stats"].items()
            if values.ndim == 2
        },
        verdict=Verdict(**record(file, "verdict")),
        runs=table(file, "runs"),
        cases=table(file, "cases"),
        screened=table(file, "screened"),
        priors=Priors(record(file, "priors")),
        inherited={tuple(each[:3]): tuple(each[3:]) for each in record(file, "inherited")},
        catalogue=Catalogue.from_json(json.dumps(record(file, "catalogue"))),
        by=tuple(record(file, "by")),
        findings=[Finding(**one) for one in record(file, "findings")],
        rules=Rules(**record(file, "rules")),
        added_terms=tuple(record(file, "added_terms")),
        variables=variables(file["posterior"], dimensions["posterior"]),
        earlier_draws=variables(file.get("earlier_posterior"), dimensions["earlier_posterior"]),
        **{name: record(file, name) for name in _AS_JSON},
    )

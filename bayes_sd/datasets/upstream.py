"""Getting a public data set's upstream files, from GitHub or from a folder, checked against the registry."""

import hashlib
import lzma
import tarfile
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
import pooch

from bayes_sd.errors import InputError
from bayes_sd.files import DATA_DIR, read_toml

GITHUB = "https://raw.githubusercontent.com"
# No upstream file is near this size, so a longer one fails its checksum without being read whole.
_MAX_FILE_BYTES = 10_000_000


@dataclass(frozen=True)
class Dataset:
    name: str
    description: str
    runs: int
    megabytes: int
    repository: str
    commit: str
    directory: str  # Blank for the top of the repository.
    licence: str
    credit: str
    # Empty for a set that is only read as a table from a folder.
    sha256: dict[str, str] = field(default_factory=dict)
    # Files that the source later replaced: a label -> their `commit` and `sha256`.
    earlier: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Another name that a local archive may have.
    archive: str = ""

    @property
    def prefix(self) -> str:
        return f"{self.directory}/" if self.directory else ""


@cache
def registry() -> dict[str, Dataset]:
    entries = read_toml(DATA_DIR / "public.toml")
    return {name: Dataset(name=name, **entry) for name, entry in entries.items()}


def downloadable() -> list[Dataset]:
    return [dataset for dataset in registry().values() if dataset.sha256]


def find_dataset(name: str) -> Dataset:
    if name not in registry():
        raise InputError(f"there is no public data set {name!r}; choose from {', '.join(registry())}")
    return registry()[name]


def dataset_files(dataset: Dataset, folder: Path | None) -> dict[str, bytes]:
    """File name -> content, downloaded unless `folder` is given. Earlier files are under their label."""
    if not dataset.sha256:
        raise InputError(
            f"{dataset.name} has no files to convert; give a folder that holds {dataset.name}.csv"
        )
    files = _fetch_files(dataset) if folder is None else _read_local_files(dataset, folder)
    for label, pin in dataset.earlier.items():
        part = replace(dataset, name=f"{dataset.name}-{label}", earlier={}, **pin)
        files |= {f"{label}/{name}": content for name, content in dataset_files(part, folder).items()}
    return files


def _fetch_files(dataset: Dataset) -> dict[str, bytes]:
    """File name -> content. Only files missing from the cache are downloaded."""
    store = pooch.create(
        path=platformdirs.user_cache_path("bayes-sd") / "data" / dataset.name,
        base_url=f"{GITHUB}/{dataset.repository}/{dataset.commit}/{dataset.prefix}",
        registry={name: f"sha256:{digest}" for name, digest in dataset.sha256.items()},
    )
    files = {}
    for name in dataset.sha256:
        try:
            files[name] = Path(store.fetch(name)).read_bytes()
        except OSError as error:
            raise InputError(
                f"cannot fetch {store.get_url(name)}: {error}. Files fetched so far are kept, so try again, "
                "or read a local copy with --from FOLDER"
            ) from error
        except ValueError as error:
            raise InputError(f"{store.get_url(name)} does not match its pinned checksum") from error
    return files


def _read_local_files(dataset: Dataset, folder: Path) -> dict[str, bytes]:
    """File name -> content, from `<name>.tar.xz` or from files unpacked under their upstream paths."""
    archive = folder / f"{dataset.name}.tar.xz"
    archives = [archive, folder / f"{dataset.archive or dataset.name}.tar.xz"]
    top = dataset.directory or next(iter(dataset.sha256)).partition("/")[0]
    roots = [root for root in (folder / dataset.name, folder) if (root / top).exists()]
    places = [*archives, *(root / dataset.directory for root in roots)]
    place = next((place for place in places if place.exists()), None)
    if place is None:
        raise InputError(
            f"{folder} has no copy of {dataset.name}: expected {dataset.name}.csv, {archive.name} "
            f"or the folder {top}"
        )
    try:
        files = _read_archive(dataset, place) if place in archives else _read_unpacked(dataset, place)
    except (OSError, EOFError, tarfile.TarError, lzma.LZMAError) as error:
        raise InputError(f"cannot read {place}: {error}") from error
    for name, digest in dataset.sha256.items():
        if name not in files:
            raise InputError(f"{place} lacks {name}, a file of {dataset.name}")
        if hashlib.sha256(files[name]).hexdigest() != digest:
            raise InputError(
                f"{name} in {place} does not match its pinned checksum: "
                f"take it from {dataset.repository} at commit {dataset.commit}"
            )
    return {name: files[name] for name in dataset.sha256}


def _read_archive(dataset: Dataset, archive: Path) -> dict[str, bytes]:
    files = {}
    with tarfile.open(archive, "r:xz") as members:
        for member in members:
            name = member.name.rpartition(dataset.prefix)[2] if dataset.prefix else member.name
            if not dataset.prefix and name not in dataset.sha256:  # Inside a folder, as GitHub packs it.
                name = name.partition("/")[2]
            if name in dataset.sha256 and member.isfile() and (content := members.extractfile(member)):
                data = content.read(_MAX_FILE_BYTES)
                # One archive may hold a file at several commits.
                if name not in files or hashlib.sha256(data).hexdigest() == dataset.sha256[name]:
                    files[name] = data
    return files


def _read_unpacked(dataset: Dataset, directory: Path) -> dict[str, bytes]:
    files = {}
    for name in dataset.sha256:
        if (directory / name).is_file():
            with (directory / name).open("rb") as content:
                files[name] = content.read(_MAX_FILE_BYTES)
    return files

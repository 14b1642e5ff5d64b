"""Reading each file or DataFrame that a user names, and stacking their runs."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, cast

import pandas as pd

from bayes_sd.catalogue import Catalogue
from bayes_sd.errors import InputError
from bayes_sd.files import encodable
from bayes_sd.readers.fill.replicas import mixture_test
from bayes_sd.readers.find import File, find_files, is_url
from bayes_sd.readers.manifest.proposal import Proposal, UnknownFormat
from bayes_sd.readers.manifest.settings import Settings
from bayes_sd.readers.metrics.history import METRICS, read_history
from bayes_sd.readers.recognise import read_file
from bayes_sd.readers.records import RUN_TABLE, Contents, Flag, NoRuns, Unrelated
from bayes_sd.runs import validation
from bayes_sd.runs.cells import as_text, tidy
from bayes_sd.runs.columns import COLUMNS, TEXT_COLUMNS, TIME_COLUMNS

type Source = str | os.PathLike[str] | pd.DataFrame


@dataclass
class Table:
    """A run table. It stays in columns, since it may have a hundred thousand rows."""

    name: str
    frame: pd.DataFrame
    hints: list[str]
    flags_by_row: list[list[Flag]] = field(default_factory=list)


@dataclass
class Input:
    """One file or DataFrame: a run table, or the contents of a tool's or a server's file."""

    file: File | None
    contents: Contents
    table: Table | None = None

    @property
    def count(self) -> int:
        return len(self.table.frame if self.table else self.contents.runs)

    @property
    def places(self) -> list[str]:
        if self.table:
            return [f"{self.table.name} row {label}" for label in self.table.frame.index.tolist()]
        return [run.place for run in self.contents.runs]

    @property
    def flags_by_row(self) -> list[list[Flag]]:
        return self.table.flags_by_row if self.table else [run.flags for run in self.contents.runs]

    @property
    def tool_named_workloads(self) -> list[bool]:
        """For each run, whether its workload is only the name of the tool's data set."""
        if self.table:
            return [False] * self.count
        return [run.values.get("workload") == run.defaults.get("workload") for run in self.contents.runs]


def read_inputs(
    sources: Source | Iterable[Source],
    settings: Settings,
    catalogue: Catalogue,
    skipped: list[str],
    proposals: dict[File, Proposal],
) -> list[Input]:
    """A file in nobody's format that seems to hold results is added to `proposals`, with a mapping for it."""
    is_list = isinstance(sources, Iterable) and not isinstance(sources, str | pd.DataFrame | Mapping)
    listed: list[Any] = list(cast(Iterable[Any], sources)) if is_list else [sources]
    for source in listed:
        if not isinstance(source, str | os.PathLike | pd.DataFrame):
            raise InputError(f"runs come from paths or pandas DataFrames, not from a {type(source).__name__}")
    frames = [source for source in listed if isinstance(source, pd.DataFrame)]
    inputs = []
    for number, frame in enumerate(frames, start=1):
        name = validation.source_name(frame, f"table {number}" if len(frames) > 1 else "table")
        inputs.append(_table_input(None, frame, name))
    for url in filter(is_url, listed):
        from bayes_sd.readers.metrics.prometheus import fetch  # It imports httpx, which files don't need.

        is_mixture = mixture_test(settings.for_file(None), catalogue)
        inputs.append(Input(None, read_history(*fetch(url, METRICS), is_mixture)))
    for file in find_files(s for s in listed if not isinstance(s, pd.DataFrame) and not is_url(s)):
        if settings.skips(file.path):
            continue
        try:
            read = read_file(file.path, settings.mapping_for(file.path))
            item = (
                Input(file, read) if isinstance(read, Contents) else _table_input(file, read, str(file.path))
            )
        except InputError as error:
            if isinstance(error, UnknownFormat) and error.proposal:
                proposals[file] = error.proposal
            elif file.named and not isinstance(error, NoRuns):
                raise
            if file.named or not isinstance(error, Unrelated):
                skipped.append(str(error))
        else:
            inputs.append(item)
    _read_saved_histories(inputs, settings, catalogue)
    skipped += [message for item in inputs for message in item.contents.refused]
    return inputs


def _read_saved_histories(inputs: list[Input], settings: Settings, catalogue: Catalogue) -> None:
    """Prometheus's answers may be saved a metric or a day to a file."""
    by_folder = defaultdict(list)
    for item in inputs:
        if item.file and item.contents.series:
            by_folder[item.file.path.parent].append((item, item.file.path))
    for folder, members in by_folder.items():
        first, path = members[0]
        series = [each for item, _ in members for each in item.contents.series]
        is_mixture = mixture_test(settings.for_file(path), catalogue)
        try:
            first.contents = read_history(series, str(folder if members[1:] else path), is_mixture)
        except InputError as error:
            first.contents = Contents(refused=[str(error)])


def _table_input(file: File | None, frame: pd.DataFrame, name: str) -> Input:
    frame = validation.prepared(frame, name)
    if frame.empty:
        raise InputError(f"{name}: there are no runs in it")
    hints = validation.heading_hints(frame, name)
    if frame.columns.intersection([*TIME_COLUMNS, "achieved_rps"]).empty:
        cause = "no column of results, such as latency_s, ttft_s, tpot_s or their _ms forms"
        validation.raise_all([f"{name}: {cause}", *hints])
    for column in frame.columns.intersection(TEXT_COLUMNS):
        frame[column] = pd.Series(as_text(frame[column], column), frame.index, object)
    # As objects, the user's own columns stack with those of other files whatever their types.
    for column in frame.columns.difference(COLUMNS, sort=False):
        cells = [
            encodable(cell) or None if isinstance(cell, str) else cell for cell in frame[column].tolist()
        ]
        values = pd.Series(cells, frame.index, object)
        frame[column] = values.where(values.notna())
    return Input(file, Contents(rank=RUN_TABLE), Table(name, frame, hints))


def drop_summaries(inputs: list[Input]) -> list[str]:
    """Empty the files whose benchmark a fuller file of their folder covers. Returns a note for each."""
    families = defaultdict(list)
    for item in inputs:
        if item.file and item.contents.family:
            families[item.file.path.absolute().parent, item.contents.family].append(
                (item.file.path, item.contents)
            )
    notes = []
    for members in families.values():
        fullest, best = min(members, key=lambda member: member[1].rank)
        for path, contents in members:
            if contents.rank > best.rank:
                contents.runs.clear()
                notes.append(f"{path}: not counted, since {fullest.name} covers the same benchmark")
    return notes


def stacked(inputs: list[Input]) -> pd.DataFrame:
    """Every input's runs, in order, under our headings."""
    frames = []
    for is_table, items in groupby((item for item in inputs if item.count), lambda item: bool(item.table)):
        if is_table:
            frames += [item.table.frame for item in items if item.table]
        else:  # One frame for many files, since each costs more to build than its file does to read.
            frames.append(
                pd.DataFrame([run.values for item in items for run in item.contents.runs], dtype=object)
            )
    return tidy(pd.concat(frames, ignore_index=True).dropna(axis="columns", how="all"), "runs")

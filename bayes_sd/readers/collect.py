"""From whatever a user names to one run table."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, cast

import numpy as np
import pandas as pd

from bayes_sd.catalogue import Catalogue, load_catalogue
from bayes_sd.errors import BayesSDWarning, InputError
from bayes_sd.readers import completing
from bayes_sd.readers.formats import read_file
from bayes_sd.readers.model_config import read_model_config
from bayes_sd.readers.records import Contents, NoRuns, Run, ServerReport
from bayes_sd.readers.repeats import repeated_runs
from bayes_sd.readers.settings import MODEL_CONFIG, Settings
from bayes_sd.readers.sources import File, find_files
from bayes_sd.runs import validation
from bayes_sd.runs.cells import as_text, tidy
from bayes_sd.runs.columns import TEXT_COLUMNS, TIME_COLUMNS
from bayes_sd.runs.review import Finding, Review, first_of

type Source = str | os.PathLike[str] | pd.DataFrame


@dataclass
class _Input:
    """One file or DataFrame, read."""

    file: File | None
    contents: Contents
    hints: list[str] = field(default_factory=list)

    @property
    def is_table(self) -> bool:
        return self.contents.rank == 0


def read_runs(
    sources: Source | Iterable[Source],
    *,
    set: Mapping[str, Any] | None = None,
    pattern: str | None = None,
    manifest: str | os.PathLike[str] | None = None,
    catalogue: Catalogue | None = None,
    complete: bool = True,
) -> pd.DataFrame:
    """Read benchmark results and run tables into one validated run table.

    `sources` is a file, folder, glob or DataFrame, or a list of them. What the files don't say comes
    from `set` ({"hardware": "H100"}), from a `pattern` on the path ("{model}/k{k}/*.json") or from a
    TOML `manifest`. With `complete=False`, what is still unknown stays blank; otherwise it is an error.

    A bad file in a folder or glob is skipped with a `BayesSDWarning`, and so is an unusable run in a
    file of several. The messages are also listed in the result's `attrs["skipped"]`.
    """
    catalogue = catalogue or load_catalogue()
    settings = Settings(set, pattern, manifest)
    skipped: list[str] = []
    inputs = _read_all(sources, skipped)
    notes = _drop_summaries(inputs)
    notes += _complete(inputs, settings, catalogue, skipped, keep_reports=not complete)

    owners = [item for item in inputs for _ in item.contents.runs]
    runs = [run for item in inputs for run in item.contents.runs]
    if not runs:
        validation.raise_all(_by_cause(skipped) or ["there are no runs to read"])
    frame = tidy(pd.DataFrame([run.values for run in runs], dtype=object), "runs")
    from_tools = np.array([not owner.is_table for owner in owners])
    review = validation.examine(frame, [run.place for run in runs], catalogue, from_tools=from_tools)
    hints = [hint for item in inputs for hint in item.hints]
    if complete:
        review.refuse_gaps_without_remedy()
    keep = _usable(review, owners, skipped, hints)

    copies = repeated_runs(
        review, keep, [id(o) for o in owners], [o.contents.rank for o in owners], catalogue
    )
    keep[list(copies)] = False
    if copies:
        original = next(iter(copies.values()))
        where = first_of([review.places[row] for row in copies])
        notes.append(f"{where}: the same run as {review.places[original]}, counted once")
    gaps = [_describe_gap(review, gap, owners) for gap in _within(review.gaps, keep)]

    _warn([f"skipped {message}" for message in _by_cause(skipped)])
    if complete and gaps:
        validation.raise_all(gaps + hints)
    _warn(
        hints
        + notes
        + _flags(runs, keep)
        + [review.describe(c) for c in _within(review.cautions, keep)]
        + gaps
    )
    if complete:
        review.fill("gpus", 1)
    table = validation.finished(review, frame.infer_objects())[keep].reset_index(drop=True)
    table = validation.without_duplicates(
        table, [run.place for run, kept in zip(runs, keep, strict=True) if kept]
    )
    table.attrs["skipped"] = skipped
    return table


def _read_all(sources: Source | Iterable[Source], skipped: list[str]) -> list[_Input]:
    is_list = isinstance(sources, Iterable) and not isinstance(sources, str | pd.DataFrame | Mapping)
    listed: list[Any] = list(cast(Iterable[Any], sources)) if is_list else [sources]
    for source in listed:
        if not isinstance(source, str | os.PathLike | pd.DataFrame):
            raise InputError(f"runs come from paths or pandas DataFrames, not from a {type(source).__name__}")
    frames = [source for source in listed if isinstance(source, pd.DataFrame)]
    inputs = [
        _table_input(
            None, frame, validation.source_name(frame, f"table {number}" if len(frames) > 1 else "table")
        )
        for number, frame in enumerate(frames, start=1)
    ]
    for file in find_files(source for source in listed if not isinstance(source, pd.DataFrame)):
        try:
            read = read_file(file.path)
            item = (
                _Input(file, read) if isinstance(read, Contents) else _table_input(file, read, str(file.path))
            )
        except InputError as error:
            if file.named and not isinstance(error, NoRuns):
                raise
            skipped.append(str(error))
        else:
            inputs.append(item)
            skipped += item.contents.refused
    return inputs


def _table_input(file: File | None, frame: pd.DataFrame, source: str) -> _Input:
    frame = validation.prepared(frame, source)
    if frame.empty:
        raise InputError(f"{source}: there are no runs in it")
    hints = validation.heading_hints(frame, source)
    if frame.columns.intersection([*TIME_COLUMNS, "achieved_rps"]).empty:
        cause = "no column of results, such as latency_s, ttft_s, tpot_s or their _ms forms"
        validation.raise_all([f"{source}: {cause}", *hints])
    for column in frame.columns.intersection(TEXT_COLUMNS):
        frame[column] = as_text(frame[column], column)
    names, cells = list(frame.columns), frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    runs = [
        Run(f"{source} row {label}", dict(zip(names, row, strict=True)))
        for label, row in zip(frame.index, cells, strict=True)
    ]
    return _Input(file, Contents(runs, rank=0), hints)


def _drop_summaries(inputs: list[_Input]) -> list[str]:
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


def _complete(
    inputs: list[_Input], settings: Settings, catalogue: Catalogue, skipped: list[str], *, keep_reports: bool
) -> list[str]:
    """Give every run what its file does not say. Returns notes about settings that found no use."""
    read_config = cache(read_model_config)
    if keep_reports and not any(item.contents.runs for item in inputs):
        # With no run to attach them to, `import` shows what the reports hold.
        for contents in (item.contents for item in inputs):
            contents.runs, contents.servers = [Run(str(r.path), r.values) for r in contents.servers], []
    servers = [(item.file, report) for item in inputs if item.file for report in item.contents.servers]
    unused = dict.fromkeys(report.path for _, report in servers)
    for item in (item for item in inputs if item.contents.runs):
        values = settings.for_file(item.file.path if item.file else None)
        reports = _reports_near(item.file, servers)
        for run in item.contents.runs:
            served_as = run.values.get("model")
            completing.apply_settings(run, values, catalogue, typed=item.is_table)
            completing.infer_no_speculation(run)
            if reports:
                for path in completing.add_server_reports(run, served_as, reports, catalogue):
                    unused.pop(path, None)
            completing.estimate_acceptance(run)
            completing.add_model_size(run, values.get(MODEL_CONFIG), catalogue, read_config)
    skipped += [f"{path}: describes a server, and no run beside it has its model and k" for path in unused]
    notes = settings.unused_entries()
    if settings.unmatched:
        message = (
            f"--pattern {settings.pattern!r} does not match {first_of([str(p) for p in settings.unmatched])}"
        )
        if not settings.matched:
            raise InputError(message)
        notes.append(message)
    return notes


def _reports_near(file: File | None, servers: list[tuple[File, ServerReport]]) -> list[ServerReport]:
    """Those in the nearest folder at or above the file that has any; failing that, those the user named."""
    if file is not None and servers:
        for folder in file.path.absolute().parents:
            if near := [report for _, report in servers if report.path.absolute().parent == folder]:
                return near
    return [report for source, report in servers if source.named]


def _usable(review: Review, owners: list[_Input], skipped: list[str], hints: list[str]) -> np.ndarray:
    """Which runs to keep. A mistake in a table that the user named stops everything: it can be put right."""
    must_pass = np.array([owner.is_table and (owner.file is None or owner.file.named) for owner in owners])
    if fatal := _within(review.errors, must_pass):
        validation.raise_all([review.describe(error) for error in fatal] + hints)
    for error in review.errors:
        by_file = defaultdict(list)
        for row in error.rows:
            by_file[id(owners[row])].append(row)
        skipped += [review.describe(error.only(np.array(rows))) for rows in by_file.values()]
    if review.refused.all():
        validation.raise_all([review.describe(error) for error in review.errors] + hints)
    return ~review.refused


def _within(findings: list[Finding], rows: np.ndarray) -> list[Finding]:
    return [
        finding.only(finding.rows[rows[finding.rows]]) for finding in findings if rows[finding.rows].any()
    ]


def _describe_gap(review: Review, gap: Finding, owners: list[_Input]) -> str:
    owner = owners[gap.rows[0]]
    message = review.describe(gap)
    if owner.is_table and owner is owners[gap.rows[-1]] and gap.covers(len(owner.contents.runs)):
        source = review.places[gap.rows[0]].rpartition(" row ")[0]
        message = f"{source}: column {gap.column} is missing or empty: {review.cause(gap)}"
    options = " or ".join(f"--set {setting}" for setting in gap.remedy)
    return f"{message}. Add {options}" if options else message


def _flags(runs: list[Run], keep: np.ndarray) -> list[str]:
    places = defaultdict(list)
    for row in np.flatnonzero(keep):
        for flag in runs[row].flags:
            places[flag].append(runs[row].place)
    return [f"{first_of(where)}, column {column}: {cause}" for (column, cause), where in places.items()]


def _by_cause(messages: list[str]) -> list[str]:
    """One line for each cause, naming every place."""
    places = defaultdict(list)
    for message in messages:
        place, _, cause = message.partition(": ")
        places[cause].append(place)
    return [f"{_joined(where)}: {cause}" for cause, where in places.items()]


def _joined(places: list[str]) -> str:
    file = places[0].rpartition(" row ")[0]
    return ", ".join([places[0], *(place.removeprefix(f"{file} row ") for place in places[1:])])


def _warn(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, BayesSDWarning, stacklevel=3)

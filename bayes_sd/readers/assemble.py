"""From whatever a user names to one run table: find, recognise and read the files, fill in, and check."""

import os
from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.catalogue import Catalogue, load_catalogue
from bayes_sd.errors import InputError, warn
from bayes_sd.files import user_path
from bayes_sd.readers.fill.inputs import complete_inputs
from bayes_sd.readers.find import File
from bayes_sd.readers.manifest.proposal import Proposal
from bayes_sd.readers.manifest.settings import Settings
from bayes_sd.readers.manifest.starter import is_for_one_model, mapping_entries, offer_starter, value_entries
from bayes_sd.readers.messages import Remark, grouped, of_finding, parsed, skipped_lines, within_a_screen
from bayes_sd.readers.read import Input, Source, drop_summaries, read_inputs, stacked
from bayes_sd.readers.repeats import repeated_runs
from bayes_sd.runs import validation
from bayes_sd.runs.review import Finding, Review
from bayes_sd.runs.rules import read_capped_rates
from bayes_sd.runs.server_settings import set_invalid_settings_aside
from bayes_sd.runs.workloads import tell_workloads_apart


def read_runs(
    sources: Source | Iterable[Source],
    *,
    set: Mapping[str, Any] | None = None,
    pattern: str | None = None,
    manifest: str | os.PathLike[str] | None = None,
    catalogue: Catalogue | None = None,
    complete: bool = True,
    verbose: bool = False,
    starter: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """Read benchmark results and run tables into one validated run table.

    `sources` is a file, folder, glob, DataFrame or Prometheus URL, or a list of them. What the files
    don't say comes from `set` ({"hardware": "H100"}), from a `pattern` on the path ("{model}/k{k}/*.json")
    or from a TOML `manifest`. With `complete=False`, what is still unknown stays blank; otherwise it is
    an error.

    A bad file in a folder or glob is skipped with a `BayesSDWarning`, and so is an unusable run in a
    file of several. The messages are also listed in the result's `attrs["skipped"]`. Warnings are grouped
    by cause, unless `verbose`. Where missing values may differ by file, or files are in no known format,
    a manifest to check and fill in is saved as `starter`, if that is given.
    """
    catalogue = catalogue or load_catalogue()
    settings = Settings(set, pattern, manifest)
    skipped: list[str] = []
    proposals: dict[File, Proposal] = {}
    inputs = read_inputs(sources, settings, catalogue, skipped, proposals)
    to_start = user_path(starter) if starter is not None and manifest is None else None
    known_files = [item.file.path for item in inputs if item.file]
    mappings = mapping_entries({file.path: each for file, each in proposals.items()}, known_files, set or {})
    notes = drop_summaries(inputs)
    only_servers = not complete and not any(item.count for item in inputs)
    notes += complete_inputs(inputs, settings, catalogue, skipped, keep_reports=only_servers)

    owners = [item for item in inputs for _ in range(item.count)]
    if not owners or any(file.named for file in proposals):
        lines = skipped_lines(skipped, verbose=verbose) or ["there are no runs to read"]
        validation.raise_all(lines, *offer_starter(to_start, mappings))
    places = [place for item in inputs for place in item.places]
    frame, set_aside = set_invalid_settings_aside(stacked(inputs), places)
    from_tools = np.array([owner.table is None for owner in owners])
    review = validation.examine(frame, places, catalogue, from_tools=from_tools)
    hints = [hint for item in inputs if item.table for hint in item.table.hints]
    if complete:
        review.refuse_gaps_without_remedy()
    keep = _usable(review, owners, skipped, hints)
    copies = repeated_runs(
        review, keep, [id(o) for o in owners], [o.contents.rank for o in owners], catalogue
    )
    keep[list(copies)] = False
    notes += [
        f"{places[row]}: the same run as {places[other]}, counted once" for row, other in copies.items()
    ]
    read_capped_rates(review, convert=complete)
    tell_workloads_apart(review, np.array([named for item in inputs for named in item.tool_named_workloads]))

    gaps = [] if only_servers else _within(review.gaps, keep)
    asked = grouped((r for gap in gaps for r in _gap_remarks(review, gap, owners)), verbose=verbose)
    if to_start and (gaps or mappings):
        paths = [owner.file.path if owner.file else None for owner in owners]
        asked += offer_starter(to_start, mappings, value_entries(review, gaps, paths, catalogue))
    lines = [f"skipped {line}" for line in skipped_lines(skipped, verbose=verbose)]
    if complete and gaps:
        warn(*within_a_screen(lines, verbose=verbose))
        raise InputError("\n".join(asked + grouped(parsed(hints))))
    cautions = _within(review.cautions, keep)
    remarks = [remark for caution in cautions for remark in of_finding(review, caution)]
    remarks = [*parsed([*hints, *set_aside]), *remarks, *_flags(inputs, places, keep), *parsed(notes)]
    lines += grouped(remarks, verbose=verbose)
    warn(*within_a_screen(lines, verbose=verbose), *(["\n".join(asked)] if asked else []))

    if complete:
        review.fill("gpus", 1)
    table = validation.finished(review, frame.infer_objects())[keep].reset_index(drop=True)
    table = validation.without_duplicates(table, list(compress(places, keep)))
    table.attrs["skipped"] = skipped
    validation.remember_warnings(table, cautions, hints)
    return table


def _usable(review: Review, owners: list[Input], skipped: list[str], hints: list[str]) -> np.ndarray:
    """Which runs to keep. A mistake in a table that the user named stops everything: it can be put right."""
    must_pass = np.array(
        [owner.table is not None and (owner.file is None or owner.file.named) for owner in owners]
    )
    if fatal := _within(review.errors, must_pass):
        validation.raise_all([review.describe(error) for error in fatal] + hints)
    if review.refused.all():
        validation.raise_all([review.describe(error) for error in review.errors] + hints)
    skipped += [str(remark) for error in review.errors for remark in of_finding(review, error)]
    return ~review.refused


def _within(findings: list[Finding], rows: np.ndarray) -> list[Finding]:
    return [
        finding.only(finding.rows[rows[finding.rows]]) for finding in findings if rows[finding.rows].any()
    ]


def _gap_remarks(review: Review, gap: Finding, owners: list[Input]) -> list[Remark]:
    owner = owners[gap.rows[0]]
    options = " or ".join(f"--set {setting}" for setting in gap.remedy)
    advice = f". Add {options}" if options else ""
    if options and is_for_one_model(review, gap):
        values = " or ".join(gap.remedy)
        advice = f". Give {values} for these runs alone, in their table or a manifest"
    if owner.table and owner is owners[gap.rows[-1]] and gap.covers(owner.count):
        cause = f"column {gap.column} is missing or empty: {review.cause(gap)}{advice}"
        return [Remark(owner.table.name, "", cause)]
    return of_finding(review, gap, advice)


def _flags(inputs: list[Input], places: list[str], keep: np.ndarray) -> list[Remark]:
    flags_by_row = (flags for item in inputs for flags in item.flags_by_row)
    flagged = compress(zip(places, flags_by_row, strict=True), keep)
    return [Remark(place, *flag) for place, flags in flagged for flag in flags]

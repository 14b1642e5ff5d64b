"""Finding a run that several files hold: a report in two formats, a summary, an earlier import."""

from collections import defaultdict

import numpy as np

from bayes_sd.catalogue import Catalogue
from bayes_sd.readers.fill.blanks import agree
from bayes_sd.readers.records import Contents
from bayes_sd.runs.review import Review

_MEASURED = ("latency_s", "ttft_s", "tpot_s", "achieved_rps")
_SERVER = ("model", "hardware", "gpus", "precision", "method", "k")
_IDENTITY = (*_SERVER, "alpha", "input_tokens")
# Two real runs do not agree to five digits in three measures; copies rounded to six digits do.
_TOLERANCE, _LEAST_MEASURES = 1e-5, 3
# GuideLLM's CSV rounds the rate to two decimals.
_RATE_ROUNDING = 0.0051


def merge_printed_copies(files: list[Contents], catalogue: Catalogue, skipped: list[str]) -> list[str]:
    """A printed result may also be saved, or pasted again. The most exact copy takes what the others add."""
    copies = defaultdict(list)
    for run in (run for contents in files for run in contents.runs if run.fingerprint):
        copies[run.fingerprint].append(run)
    dropped, notes = set(), []
    for runs in copies.values():
        first, *others = sorted(runs, key=lambda run: run.is_printed)
        for copy in (run for run in others if run.is_printed):
            dropped.add(id(copy))
            shared = (name for name in _SERVER if name in first.values and name in copy.values)
            differing = next(
                (n for n in shared if not agree(n, first.values[n], copy.values[n], catalogue)), None
            )
            if differing is None:
                first.values, first.defaults = copy.values | first.values, copy.defaults | first.defaults
                notes.append(f"{copy.place}: the same run as {first.place}, counted once")
                continue
            # One of the two was pasted in the wrong place. Only a tool's own file is sure not to have been.
            cause = f"the same figures stand elsewhere under another {differing}, so their origin is unclear"
            skipped.append(f"{copy.place}: {cause}")
            if first.is_printed and id(first) not in dropped:
                dropped.add(id(first))
                skipped.append(f"{first.place}: {cause}")
    for contents in files:
        contents.runs = [run for run in contents.runs if id(run) not in dropped]
    return notes


def repeated_runs(
    review: Review, keep: np.ndarray, files: list[int], ranks: list[int], catalogue: Catalogue
) -> dict[int, int]:
    """Each row that repeats a run of another file, with the row that stays."""
    copies: dict[int, int] = {}
    if len(set(files)) < 2 or not any(ranks):
        return copies
    measured = np.column_stack([review[column] for column in _MEASURED])
    rows = np.flatnonzero(
        keep & review.has("latency_s") & (np.isfinite(measured).sum(axis=1) >= _LEAST_MEASURES)
    )
    rows = rows[np.argsort(measured[rows, 0], kind="stable")]
    breaks = np.flatnonzero(np.diff(np.log(measured[rows, 0])) > _TOLERANCE) + 1
    for group in np.split(rows, breaks):
        originals: list[int] = []
        for row in sorted(group.tolist(), key=lambda row: (ranks[row], row)):
            for other in originals if ranks[row] else ():
                differs = np.abs(measured[row] / measured[other] - 1) > _TOLERANCE
                if (
                    files[row] != files[other]
                    and not differs.any()
                    and _compatible(review, row, other, catalogue)
                ):
                    copies[row] = other
                    break
            else:
                originals.append(row)
    return dict(sorted(copies.items()))


def _compatible(review: Review, row: int, other: int, catalogue: Catalogue) -> bool:
    rates, caps = review["rps"][[row, other]], review["concurrency"][[row, other]]
    if abs(rates[0] - rates[1]) > _RATE_ROUNDING or (np.isnan(rates).all() and abs(caps[0] - caps[1]) > 0):
        return False
    pairs = ((column, review[column][row], review[column][other]) for column in _IDENTITY)
    return all(
        agree(column, one, two, catalogue)
        for column, one, two in pairs
        if all(value != "" and value == value for value in (one, two))
    )

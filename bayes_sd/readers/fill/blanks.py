"""Filling one run's blanks from the user's settings, a config.json and the server's own reports."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bayes_sd.catalogue import Catalogue, model_basename
from bayes_sd.errors import InputError
from bayes_sd.readers.fill.speculation import is_off
from bayes_sd.readers.manifest.settings import MODEL_CONFIG
from bayes_sd.readers.records import DRAFTED_K, IF_MIXTURE, ServerReport, ToolRun
from bayes_sd.runs.columns import (
    ACCEPTANCE_COLUMNS,
    ENGINES,
    LOOKUP_COLUMNS,
    NUMBER_COLUMNS,
    REJECTION,
    canonical_value,
)
from bayes_sd.runs.precision import precision_in_name
from bayes_sd.runs.sizes import size_in_name

KEPT_OWN = "kept the file's own value"
_SPECULATION = ("method", "drafter", "drafter_params_b", "k", *LOOKUP_COLUMNS, REJECTION, *ACCEPTANCE_COLUMNS)
# Wide enough for a number that was saved with fewer digits.
_SAME_NUMBER = 1e-4
# On the same traffic, a client's tokens per chunk are at least this share of the acceptance length.
_CHUNKS_FAR_BELOW = 0.7


def agree(column: str, one: Any, other: Any, catalogue: Catalogue) -> bool:
    """Whether two values of a column mean the same."""
    if column in NUMBER_COLUMNS or column == ENGINES or column.startswith(IF_MIXTURE):
        try:
            return math.isclose(float(one), float(other), rel_tol=_SAME_NUMBER)
        except (TypeError, ValueError, OverflowError):
            return str(one) == str(other)
    one, other = (canonical_value(column, str(value).strip()) for value in (one, other))
    if one != other and column in ("model", "drafter", "hardware"):
        find = catalogue.gpu if column == "hardware" else catalogue.llm
        return find(one) is not None and find(one) == find(other)
    return bool(one == other)


def apply_settings(
    run: ToolRun, settings: Mapping[str, Any], catalogue: Catalogue, *, in_table: bool
) -> None:
    """Settings fill what the file leaves blank. Only a tool's name for the model is replaced.

    That name is whatever the server was told to answer to: often an alias or a path.
    """
    run.add({name: value for name, value in run.defaults.items() if name not in settings} | run.values)
    was_off, is_closed_loop = is_off(run.values), not in_table and run.values.get("arrivals") == "closed"
    for column, value in settings.items():
        stated = run.values.get(column)
        if value is None or column == MODEL_CONFIG or (was_off and column in _SPECULATION):
            continue
        if column == "rps" and is_closed_loop:
            continue
        if stated is None or (column == "engine" and str(value).lower().startswith(f"{stated} ")):
            run.values[column] = value
            run.filled_by_settings.add(column)
        elif column == "model" and not in_table:
            run.values[column] = value
            if "precision" not in settings and not precision_in_name(str(value)):
                run.add({"precision": precision_in_name(str(stated))} | run.values)
            if catalogue.llm(str(stated)) and not agree(column, stated, value, catalogue):
                run.flags.append((column, f"the file says {stated!r}; replaced by {value!r} as asked"))
        elif not agree(column, stated, value, catalogue):
            run.flags.append((column, f"{KEPT_OWN}, not {_shown(value)}: a setting only fills blanks"))


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def add_model_size(
    run: ToolRun, config: Any, catalogue: Catalogue, read_config: Callable[[Path], dict[str, float]]
) -> None:
    """From the config that the user names, or that of a model served from a folder on this machine."""
    model = str(run.values.get("model", ""))
    is_unknown = model and "params_b" not in run.values and not catalogue.llm(model)
    if config is not None:
        run.values = read_config(Path(config)) | run.values
    elif is_unknown and os.path.isfile(f"{model}/config.json"):  # noqa: PTH113 (Path's raises on a long name)
        try:
            run.values = read_config(Path(model)) | run.values
        except InputError as error:
            run.flags.append(("params_b", str(error)))


def add_own_server(run: ToolRun, report: ServerReport, served_as: Any, catalogue: Catalogue) -> None:
    # A run that names no model asked for the server's, whatever the user calls that.
    asked = served_as or report.values.get("model")
    if not add_server_reports(run, asked, [report], catalogue):
        run.flags.append(
            ("model", "the server described beside it has another model or k, so it was not used")
        )


def add_server_reports(
    run: ToolRun, served_as: Any, reports: list[ServerReport], catalogue: Catalogue
) -> list[Path]:
    """Fill blanks from the reports that fit the run, where they agree. Returns the files of those."""
    stated = run.values | ({"k": 0, "method": "none"} if is_off(run.values) else {})
    fitting = [report for report in reports if _fits(report, stated, served_as, catalogue)]
    paths = list(dict.fromkeys(report.path for report in fitting))
    taken = {}
    for column in dict.fromkeys(column for report in fitting for column in report.values):
        first, *others = (report.values[column] for report in fitting if column in report.values)
        if column in (*ACCEPTANCE_COLUMNS, DRAFTED_K) or column in stated:
            continue
        if all(agree(column, first, other, catalogue) for other in others):
            taken[column] = first
        elif column in ("model", "k", "method", "drafter", ENGINES):
            run.flags.append((column, "the logs and /metrics dumps beside it disagree, so none was used"))
            return paths
    # The name that a client asked for may be an alias, and the server knows the checkpoint behind it.
    checkpoints = {r.values.get("model") if served_as in r.served_as else None for r in fitting} - {None}
    if len(checkpoints) == 1 and run.values.get("model") == served_as and not catalogue.llm(str(served_as)):
        (checkpoint,) = checkpoints
        if model_basename(str(checkpoint)) != model_basename(str(served_as)) and (
            catalogue.llm(str(checkpoint)) or size_in_name(str(checkpoint))
        ):
            taken["model"] = checkpoint
    counted = [report.values for report in fitting if "drafts" in report.values]
    if counted and not any(column in stated for column in ACCEPTANCE_COLUMNS):
        fullest = max(counted, key=lambda values: values["drafts"])
        # The count stays out: it is the whole server's, and would be counted again for each of its runs.
        taken |= {
            c: fullest[c] for c in ("acceptance_length", "acceptance_by_position", DRAFTED_K) if c in fullest
        }
        if run.tokens_per_chunk and run.tokens_per_chunk < _CHUNKS_FAR_BELOW * fullest["acceptance_length"]:
            cause = (
                "the server's average is far above this run's tokens per chunk; other traffic may be in it"
            )
            run.flags.append(("acceptance_length", cause))
    if taken:
        run.add(taken)
        where = "the server's lines in the same file" if run.server else " and ".join(map(str, paths))
        run.flags.append(
            (", ".join(dict.fromkeys(name.removeprefix(IF_MIXTURE) for name in taken)), f"taken from {where}")
        )
    return paths


def check_given_k(run: ToolRun, served_as: Any, reports: list[ServerReport], catalogue: Catalogue) -> None:
    """One `--set k=0` for a folder also reaches the runs whose k only their server's log gives."""
    if "k" not in run.filled_by_settings:
        return
    own = (r for r in reports if "k" in r.values and _fits(r, {"model": served_as}, served_as, catalogue))
    stated = [report.values["k"] for report in own]
    if stated and not any(agree("k", k, run.values["k"], catalogue) for k in stated):
        cause = (
            f"set to {_shown(run.values['k'])}, but the server described beside it has {_shown(stated[0])}"
        )
        run.flags.append(("k", cause))


def _fits(report: ServerReport, stated: Mapping[str, Any], served_as: Any, catalogue: Catalogue) -> bool:
    ours = [name for name in (stated.get("model"), served_as) if name is not None]
    theirs = [name for name in (report.values.get("model"), *report.served_as) if name is not None]
    if ours and theirs and not any(agree("model", one, other, catalogue) for one in ours for other in theirs):
        return False
    # One catalogue entry covers a model at every precision.
    named, served = precision_in_name(str(served_as or "")), report.values.get("precision")
    if named and served not in (None, named) and served_as not in theirs:
        return False
    shared = [column for column in ("k", "method") if column in stated and column in report.values]
    return all(agree(column, stated[column], report.values[column], catalogue) for column in shared)

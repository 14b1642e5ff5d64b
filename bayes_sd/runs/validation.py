"""The one place where runs and cases are validated."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from bayes_sd.catalogue import Catalogue, load_catalogue
from bayes_sd.errors import InputError, warn
from bayes_sd.files import encodable
from bayes_sd.runs import rules
from bayes_sd.runs.cells import as_text, only_numbers, tidy
from bayes_sd.runs.columns import COLUMNS, SERVER_COLUMNS, TEXT_COLUMNS, intended_column, snake_case
from bayes_sd.runs.numbers import AMBIGUITY, AMBIGUOUS
from bayes_sd.runs.parallelism import check_layout
from bayes_sd.runs.review import Finding, Review, first_of, literal
from bayes_sd.runs.server_settings import EXPECTED, invalid_cells, set_invalid_settings_aside, shown
from bayes_sd.runs.sizes import fill_sizes
from bayes_sd.runs.workloads import tell_workloads_apart

_MESSAGES_SHOWN = 8
# Each different text that is not a number is a finding of its own, up to this many.
_MOST_BAD_TEXTS = 1000
_OF_SPECULATION = re.compile(r"accept|draft|specul|spec_(?:tok|dec)|(?:^|_)(?:mtp|eagle)")


def validate_runs(
    frame: pd.DataFrame, *, source: str = "table", catalogue: Catalogue | None = None
) -> pd.DataFrame:
    """A new table with every known column, checked and completed. Exact duplicates count once."""
    runs, places = _validate(frame, source, catalogue, cases=False)
    return without_duplicates(runs, places)


def validate_cases(
    frame: pd.DataFrame, *, source: str = "cases", catalogue: Catalogue | None = None
) -> pd.DataFrame:
    """As `validate_runs`, for rows to predict: they need no results or load, and all stay, in order."""
    return _validate(frame, source, catalogue, cases=True)[0]


def _validate(
    frame: pd.DataFrame, source: str, catalogue: Catalogue | None, *, cases: bool
) -> tuple[pd.DataFrame, list[str]]:
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"{source}: expected a pandas DataFrame, not {type(frame).__name__}")
    if source in ("table", "cases"):
        source = source_name(frame, source)
    warned = frame.attrs.get("warned", ())
    frame = prepared(frame, source)
    if frame.empty:
        raise InputError(f"{source}: there are no {'cases' if cases else 'runs'} in it")
    places = [f"{source} row {label}" for label in frame.index]
    frame, set_aside = (frame, []) if cases else set_invalid_settings_aside(frame, places)
    review = examine(frame, places, catalogue, cases=cases)
    messages = [review.describe(error) for error in review.errors]
    for gap in review.gaps:
        if gap.column in frame or not gap.covers(len(frame)):
            messages.append(review.describe(gap))
        else:
            messages.append(f"{source}: no column {gap.column}: {review.cause(gap)}")
    if messages:
        raise_all(messages + heading_hints(frame, source))
    if not cases:
        rules.read_capped_rates(review, convert=True)
        tell_workloads_apart(review, False)
    hints = [hint for hint in heading_hints(frame, source) if hint.partition(": ")[2] not in warned]
    cautions = [caution for caution in review.cautions if caution.cause not in warned]
    warn(*hints, *set_aside, *map(review.describe, cautions))
    review.fill("gpus", 1)
    return finished(review, frame), list(review.places)


def remember_warnings(runs: pd.DataFrame, cautions: list[Finding], hints: list[str]) -> None:
    """So that validating the same table again, as fitting it does, does not repeat them."""
    runs.attrs["warned"] = sorted(
        {*(c.cause for c in cautions), *(hint.partition(": ")[2] for hint in hints)}
    )


def source_name(frame: pd.DataFrame, default: str) -> str:
    """The file that `read_table` read the frame from, as long as its row numbers are still the file's."""
    return str(frame.attrs.get("source", default)) if frame.index.name == "row" else default


def prepared(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    """The frame under our headings, with an index of known columns moved into it, and no empty rows."""
    if levels := [name for name in frame.index.names if name in COLUMNS and name not in frame.columns]:
        frame = frame.reset_index(levels)
    return tidy(frame, source).dropna(how="all")


def examine(
    frame: pd.DataFrame,
    places: Sequence[str],
    catalogue: Catalogue | None,
    *,
    cases: bool = False,
    from_tools: np.ndarray | bool = False,
) -> Review:
    """Apply every rule to a prepared frame. Nothing is raised: the review lists what was found."""
    review = Review({}, places)
    for column in frame.columns.intersection(SERVER_COLUMNS):
        if (wrong := invalid_cells(frame, column)).any():
            cell = shown(frame[column].iloc[wrong.argmax()]).replace("{", "{{").replace("}", "}}")
            review.refuse(wrong, column, f"{cell} is not {EXPECTED[column]}")
    for column in COLUMNS:
        if column not in frame:
            blank, dtype = ("", object) if column in TEXT_COLUMNS else (np.nan, float)
            review.columns[column] = np.full(len(frame), blank, dtype)
        elif column in TEXT_COLUMNS:
            review.columns[column] = as_text(frame[column], column)
        else:
            review.columns[column] = _numbers(frame[column], column, review)
    with np.errstate(invalid="ignore", over="ignore"):
        rules.check_ranges(review)
        rules.check_requests(review)
        blank_is_unknown = review.has("source") | from_tools | _hints_at_speculation(frame)
        rules.check_speculation(review, cases=cases, blank_is_unknown=blank_is_unknown)
        rules.read_forced_acceptance(review, frame)
        fill_sizes(review, catalogue or load_catalogue())
        rules.check_deployment(review)
        rules.check_load(review, cases=cases)
        rules.fill_untold_settings(review, frame)
        check_layout(review, frame, cases=cases)
        if not cases:
            rules.check_results(review)
            rules.fill_precision(review)
            rules.check_split_deployments(review)
    return review


def _hints_at_speculation(frame: pd.DataFrame) -> np.ndarray:
    """Rows in which a column of the user's own, such as acceptance_rate, is filled."""
    found = np.zeros(len(frame), dtype=bool)
    for name in frame.columns.difference(COLUMNS, sort=False):
        if _OF_SPECULATION.search(snake_case(name)):
            cells = pd.Series(as_text(frame[name], "method"))
            found |= ~cells.isin(("", "0", "none")).to_numpy()
    return found


def _numbers(values: pd.Series, column: str, review: Review) -> np.ndarray:
    numbers = only_numbers(values).copy()  # The rules fill it in place.
    if values.dtype == object:
        is_text = values.notna().to_numpy() & np.isnan(numbers)
        for text in values[is_text].unique()[:_MOST_BAD_TEXTS]:
            cause = AMBIGUITY if AMBIGUOUS.fullmatch(text) else "is not a number"
            review.refuse((values == text).to_numpy(), column, f"{literal(text)} {cause}")
        review.refuse(is_text, column, "is not a number")
    return numbers


def heading_hints(frame: pd.DataFrame, source: str) -> list[str]:
    """Unknown columns pass through, which would hide a misspelt one."""
    hints = []
    for name in frame.columns.difference(COLUMNS, sort=False):
        meant = None if str(name).startswith("own_") else intended_column(name)
        if meant is not None and meant not in frame:
            unit = f" (seconds) or {meant[:-2]}_ms" if meant.endswith("_s") else ""
            hints.append(f"{source}: column {name!r} is not used; did you mean {meant}{unit}?")
        elif snake_case(name) == "acceptance_rate" and not {"alpha", "acceptance_length"} & set(frame):
            hints.append(
                f"{source}: column {name!r} is not used, as tools define it differently. For vLLM's "
                "accepted / drafted, give acceptance_length = 1 + k × that share"
            )
    return hints


def raise_all(messages: list[str], *advice: str) -> None:
    hidden = len(messages) - _MESSAGES_SHOWN
    more = [f"… and {hidden:,} more"] * (hidden > 0)
    raise InputError("\n".join([*messages[:_MESSAGES_SHOWN], *more, *advice]))


def finished(review: Review, frame: pd.DataFrame) -> pd.DataFrame:
    review.fill("source", np.array([encodable(place) for place in review.places], dtype=object))
    known = {
        column: pd.array(values, dtype="str") if column in TEXT_COLUMNS else values
        for column, values in review.columns.items()
    }
    return pd.DataFrame(
        known | {name: frame[name].reset_index(drop=True) for name in frame if name not in known}
    )


def without_duplicates(runs: pd.DataFrame, places: Sequence[str]) -> pd.DataFrame:
    repeated = runs.duplicated([column for column in COLUMNS if column != "source"], keep=False)
    if not repeated.any():
        return runs
    # The user's own columns count too: a repeat number tells two equal results apart.
    rows = np.flatnonzero(
        runs[repeated].drop(columns="source").astype(str).duplicated().reindex(runs.index, fill_value=False)
    )
    if len(rows):
        where = first_of([places[row] for row in rows.tolist()])
        warn(f"{where}: an exact duplicate of an earlier run, counted once")
    return runs.drop(index=runs.index[rows]).reset_index(drop=True)

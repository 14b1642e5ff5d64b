"""The columns for a server's settings: what they may hold, and a user's own cells under the same names."""

import numpy as np
import pandas as pd

from bayes_sd.runs.cells import as_text, only_numbers
from bayes_sd.runs.columns import LARGEST_NUMBER, SERVER_COLUMNS
from bayes_sd.runs.review import first_of

EXPECTED = {
    "kv_cache_dtype": "auto or fp8",
    "gpu_memory_utilization": "a share above 0 and up to 1, such as 0.9",
    "max_model_len": "a whole number of tokens",
    "max_num_batched_tokens": "a whole number of tokens",
    "eager": "true or false",
    "pipeline_parallel": "a number of stages that divides gpus, the product of both parallel sizes",
}


def invalid_cells(frame: pd.DataFrame, column: str) -> np.ndarray:
    """Which cells of a tidied table hold something that the setting cannot be."""
    if column == "kv_cache_dtype":
        return ~np.isin(as_text(frame[column], column), ("", "auto", "fp8"))
    values = pd.Series(only_numbers(frame[column]))
    if column == "eager":
        fits = values.isin((0, 1))
    elif column == "gpu_memory_utilization":
        fits = values.between(0, 1, inclusive="right")
    else:
        fits = values.between(1, LARGEST_NUMBER) & (values % 1 == 0)
    if column == "pipeline_parallel" and "gpus" in frame:
        fits &= ~(only_numbers(frame["gpus"]) % values > 0)
    return frame[column].notna().to_numpy() & ~fits.to_numpy()


def set_invalid_settings_aside(frame: pd.DataFrame, places: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """Move them to a column of the user's own, with a warning for each: the runs themselves are good."""
    messages = []
    for column in frame.columns.intersection(SERVER_COLUMNS):
        if (wrong := invalid_cells(frame, column)).any():
            own, rows = own_name(frame, column), np.flatnonzero(wrong)
            where = first_of([places[row] for row in rows])
            messages.append(
                f"{where}, column {column}: {shown(frame[column].iloc[rows[0]])} is not "
                f"{EXPECTED[column]}, so it is not used; it is kept in the column {own}"
            )
            frame = frame.assign(**{own: frame[column].where(wrong), column: frame[column].mask(wrong)})
    return frame, messages


def shown(cell: object) -> str:
    return f"{cell:g}" if isinstance(cell, float | int | np.number) else repr(str(cell)[:80])


def own_name(frame: pd.DataFrame, column: str) -> str:
    """A free name under which to keep the user's own cells of one of our columns."""
    name = f"own_{column}"
    return own_name(frame, name) if name in frame else name

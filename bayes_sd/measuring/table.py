"""The run table that a measurement adds to, one run at a time, and the columns its runs share."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from bayes_sd.errors import BayesSDWarning, InputError, warn
from bayes_sd.files import user_path
from bayes_sd.measuring.server import Description
from bayes_sd.readers import read_runs
from bayes_sd.readers.fill.speculation import follow_schedule
from bayes_sd.readers.manifest.settings import MODEL_CONFIG, Settings
from bayes_sd.readers.records import ToolRun
from bayes_sd.runs import RESULT_COLUMNS, read_table, write_table
from bayes_sd.runs.columns import (
    COLUMNS,
    ENGINES,
    LAYOUT_COLUMNS,
    LOOKUP_COLUMNS,
    NUMBER_COLUMNS,
    REQUEST_COLUMNS,
    SERVER_COLUMNS,
    SIZE_COLUMNS,
    canonical_value,
)
from bayes_sd.runs.precision import precision_in_name

Row = dict[str, Any]

# Runs with the same value here come from one command against one configuration of a server.
SETUP_ID = "setup_id"
# A table may lack these columns, so they are left out of that id, and compared where the table has them.
_COMPARED = (
    *(*SERVER_COLUMNS, *LAYOUT_COLUMNS, *LOOKUP_COLUMNS),
    *(ENGINES, "prefix_caching", "parallel_drafting"),
)
_MEASURED = (
    *RESULT_COLUMNS,
    *REQUEST_COLUMNS,
    *("arrivals", "rps", "concurrency", "burstiness"),
    *("acceptance_length", "acceptance_by_position", "drafts", SETUP_ID),
)


class Contradiction(InputError):
    """The server is not the one that the user described, which waiting will not change."""


def given_columns(values: Mapping[str, Any] | None) -> Row:
    """The user's --set values, checked now: after the runs, a typo would have cost their time.

    None is a blank, which takes the place of what the server tells.
    """
    given = Settings(values, None, None).for_file(None)
    if measured := [name for name in given if name in _MEASURED]:
        raise InputError(f"--set {measured[0]}: that column is measured, so it cannot be set")
    if needed := [name for name in ("model", "k") if name in given and given[name] is None]:
        raise InputError(f"--set {needed[0]}: a run needs it, so it cannot be blank")
    any_run = pd.DataFrame({"concurrency": [1], "latency_s": [1.0], "model": [given.get("model", "unnamed")]})
    any_run = any_run.set_axis(pd.Index([1], name="row"))
    any_run.attrs["source"] = "--set"
    with warnings.catch_warnings(action="ignore", category=BayesSDWarning):
        checked = read_runs(any_run, set=values, complete=False).iloc[0]
    if given.pop(MODEL_CONFIG, None) is not None:
        given = checked[list(SIZE_COLUMNS)].dropna().to_dict() | given
    return given


def shared_columns(server: Description, given: Row) -> Row:
    """What the server states. The user's values override it, as its name for a model may be an alias."""
    k = server.columns["k"]
    says_off = canonical_value("method", str(given.get("method"))) == "none"
    for column, agrees in (("k", given.get("k") == k), ("method", says_off == (k == 0))):
        if given.get(column) is not None and not agrees:
            state = f"speculates with k = {k}" if k else "does not speculate"
            raise Contradiction(
                f"--set {column} contradicts the server, which {state}. To change that, restart vLLM "
                "with another --speculative-config"
            )
    columns = {"sweep": server.sweep} | server.columns | given
    # The name that the user gives the model may hide what the checkpoint's own says.
    if given.get("model") and (named := precision_in_name(str(server.columns.get("model", "")))):
        columns.setdefault("precision", named)
    for column, example in {"hardware": "H100", **({"method": "eagle3"} if k else {})}.items():
        if columns.get(column) is None:
            option = f"--set {column}={example} or the like"
            warn(f"the server does not tell its {column}, which a fit needs: add {option}")
    return columns


def at_its_own_k(row: Row) -> Row:
    """Under a schedule by batch size, a run's k may be below the server's."""
    follow_schedule(run := ToolRun("", row))
    return run.values


def setup_id(url: str, columns: Row, *settings: object) -> str:
    # The first two change when a server restarts, which must not keep a measurement from resuming.
    lasting = {
        name: str(value)
        for name, value in columns.items()
        if value is not None and name not in ("sweep", "kv_cache_tokens", *_COMPARED)
    }
    # Without the hardware's name, only the address tells two machines apart.
    where = None if "hardware" in lasting else url
    digest = hashlib.sha256(json.dumps([lasting, where, settings], sort_keys=True).encode())
    # The letter keeps a spreadsheet from taking it for a number.
    return f"s{digest.hexdigest()[:10]}"


class RunTable:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)
        if self.path.suffix.lower() not in (".csv", ".tsv"):
            raise InputError(f"cannot save runs in {path}: name a .csv or .tsv file")
        # Two servers may be measured into one table at once.
        self._lock = FileLock(self.path.with_name(f".{self.path.name}.lock"))
        try:
            with self._lock:
                self._read()
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror or error}") from error

    def rows_of(self, columns: Row) -> list[Row]:
        """The runs of the set-up that these columns describe."""
        compared = [name for name in _COMPARED if columns.get(name) is not None]
        return [
            row
            for row in self._read()
            if row.get(SETUP_ID) == columns[SETUP_ID]
            and all(_same(name, row[name], columns[name]) for name in compared if row.get(name, "") != "")
        ]

    def add(self, row: Row) -> None:
        with self._lock:
            write_table(as_frame([*self._read(), row]), self.path)

    def _read(self) -> list[Row]:
        if not self.path.exists() or (self.path.is_file() and self.path.stat().st_size == 0):
            return []
        table = read_table(self.path)
        if SETUP_ID not in table:
            raise InputError(
                f"{self.path} was not written by `bayes-sd measure`, so it is left alone. Choose another "
                "file with -o; `bayes-sd fit` takes several"
            )
        return [
            {name: cell for name, cell in row.items() if pd.notna(cell)} for row in table.to_dict("records")
        ]


def _same(column: str, saved: Any, told: Any) -> bool:
    if column in (*NUMBER_COLUMNS, ENGINES):
        return bool(saved == told)
    return canonical_value(column, str(saved).lower()) == canonical_value(column, str(told).lower())


def as_frame(rows: list[Row]) -> pd.DataFrame:
    frame = pd.DataFrame(rows).dropna(axis="columns", how="all")
    return frame[
        [name for name in COLUMNS if name in frame] + [name for name in frame if name not in COLUMNS]
    ]

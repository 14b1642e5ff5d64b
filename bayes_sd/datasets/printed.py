"""What the sets of console output share: the importer's reading of a page, as rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bayes_sd.readers.logs.scan import Scan
from bayes_sd.readers.logs.transcripts import read_scan
from bayes_sd.runs.columns import COLUMNS, NUMBER_COLUMNS, canonical_value

# Checkpoints that are published quantised, under a name that does not say so.
_UNNAMED_PRECISIONS = {"gpt-oss": "fp4", "DeepSeek-V4": "fp4", "DeepSeek-R1": "fp8"}


def printed_runs(name: str, text: str) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each result's row, and the arguments of its server."""
    scan = Scan().read([text])
    read_scan(scan, Path(name))
    for result, run in ((each, run) for each in scan.results for run in each.runs):
        if run.server is None or result.launch is None or (command := result.launch.command) is None:
            continue
        row: dict[str, Any] = {
            column: float(value) if column in NUMBER_COLUMNS else canonical_value(column, value)
            for column, value in (run.defaults | run.server.values | run.values).items()
            if column in COLUMNS
        }
        row.setdefault("method", "none")
        unnamed = (precision for model, precision in _UNNAMED_PRECISIONS.items() if model in row["model"])
        row.setdefault("precision", next(unnamed, "bf16"))
        yield row | {"source": f"{name}:{result.line}"}, command.arguments

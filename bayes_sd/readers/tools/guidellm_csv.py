"""GuideLLM's CSV, put back into the shape of its JSON report."""

import json
from pathlib import Path
from typing import Any

from bayes_sd.readers.records import SUMMARY, Contents, Record, ToolRun, read_each
from bayes_sd.readers.tools.guidellm import read_benchmark
from bayes_sd.runs.columns import snake_case
from bayes_sd.runs.header import Row

# The report's name for a metric -> its heading from 0.4 on, where three header rows spell it.
_HEADINGS = {
    "request_latency": "request_latency_successful_sec",
    "time_to_first_token_ms": "time_to_first_token_successful_ms",
    "inter_token_latency_ms": "inter_token_latency_successful_ms",
    "requests_per_second": "server_throughput_successful_requests_sec",
    "prompt_token_count": "token_metrics_successful_input_tokens",
    "output_token_count": "token_metrics_successful_output_tokens",
    "iter_tokens_per_iteration": "token_streaming_successful_iter_tokens_iter",
}
_STATUSES = ("successful", "incomplete", "errored")
_OLD_PERCENTILES = "min_0_1_1_5_10_25_75_90_95_99_max"


def header_rows(first: list[str]) -> int:
    """How many header rows a GuideLLM CSV that starts with this row has; 0 if it is not one."""
    names = set(map(snake_case, first))
    return 3 if {"run_info", "request_counts"} <= names else int("successful_request_latency_mean" in names)


def read_csv(rows: list[Row], path: Path) -> Contents:
    depth = header_rows(rows[0][1])
    names = [
        snake_case(" ".join(parts)) for parts in zip(*(cells for _, cells in rows[:depth]), strict=False)
    ]
    as_benchmark = _new_benchmark if depth == 3 else _old_benchmark
    first = Record(dict(zip(names, rows[depth][1], strict=False)), "") if len(rows) > depth else None

    def read(row: Record) -> ToolRun:
        cells = Record(dict(zip(names, row.data, strict=False)), row.place)
        if len(row.data) != len(names) or _is_shifted(cells, first):
            raise row.error(
                "the cells do not line up with the headings, as happens in the CSV of GuideLLM 0.4 to 0.6 "
                "or in a cut-off file; import the JSON report instead"
            )
        return read_benchmark(Record(as_benchmark(cells), row.place))

    contents = read_each((Record(cells, f"{path} row {number}") for number, cells in rows[depth:]), read)
    contents.rank = SUMMARY
    return contents


def _is_shifted(cells: Record, first: Record | None) -> bool:
    """Before 0.7 a row has columns only for the statuses that occurred, and the header is the first row's.

    Width does not settle it: a spreadsheet pads rows, and errored columns can stand in for incomplete ones.
    """
    version = _embedded(cells, "runtime_info_metadata").text("guidellm_version") or ""
    if (
        first is None
        or "run_info_profile" not in cells.data
        or (version and version[:4] not in ("0.4.", "0.5.", "0.6."))
    ):
        return False
    return _occurred(cells) != _occurred(first)


def _occurred(cells: Record) -> list[bool]:
    return [cells.get(f"request_counts_{status}") not in (None, "0") for status in _STATUSES]


def _embedded(cells: Record, name: str) -> Record:
    try:
        return Record(json.loads(cells.text(name) or "null"), cells.place)
    except (ValueError, RecursionError):
        return Record(None, cells.place)


def _summary(cells: Record, heading: str, percentiles: str) -> dict[str, Any]:
    summary = {name: cells.number(f"{heading}_{name}") for name in ("mean", "median", "std_dev")}
    # The list is the minimum, nine percentiles from 0.1 to 99 without the median, and the maximum.
    listed = _embedded(cells, f"{heading}_{percentiles}").data
    is_whole = isinstance(listed, list) and len(listed) == 11
    tail = {"p90": listed[7], "p95": listed[8], "p99": listed[9]} if is_whole else {}
    return {"successful": summary | {"percentiles": tail}}


def _old_benchmark(cells: Record) -> dict[str, Any]:
    return {
        "type_": cells.get("type"),
        "run_id": cells.get("run_id"),
        "duration": cells.get("duration"),
        "args": {"strategy": _embedded(cells, "args").get("strategy") or _named_strategy(cells.text("name"))},
        "worker": _embedded(cells, "worker").data,
        "request_totals": {status: cells.get(f"{status}_requests") for status in _STATUSES},
        "metrics": {name: _summary(cells, f"successful_{name}", _OLD_PERCENTILES) for name in _HEADINGS},
    }


def _new_benchmark(cells: Record) -> dict[str, Any]:
    model = _embedded(cells, "run_info_backend").text("model")
    return {
        "type_": cells.get("benchmark_type"),
        "run_id": cells.get("run_info_run_id"),
        "duration": cells.get("timings_duration_sec"),
        "config": {
            "strategy": _strategy(cells),
            "backend": {"model": model or _embedded(cells, "runtime_info_arguments").text("model")},
        },
        "request_totals": {status: cells.get(f"request_counts_{status}") for status in _STATUSES},
        "metrics": {name: _summary(cells, heading, "percentiles") for name, heading in _HEADINGS.items()},
    }


def _named_strategy(name: str | None) -> dict[str, Any]:
    """From a name such as constant@2.50, concurrent@8 or throughput@512."""
    kind, _, load = (name or "").partition("@")
    key = {"concurrent": "streams", "throughput": "max_concurrency"}.get(kind, "rate")
    return {"type_": kind, key: None if load == "unlimited" else load}


def _strategy(cells: Record) -> dict[str, Any]:
    """Up to 0.6 the name is only the type; the load is in the profile, by the row's place in the run."""
    named, profile = _named_strategy(cells.text("benchmark_strategy")), _embedded(cells, "run_info_profile")
    position = cells.number("run_info_run_index")
    done = profile.get("completed_strategies")
    for index, strategy in enumerate(done if isinstance(done, list) else ()):
        if index == position and isinstance(strategy, dict) and strategy.get("type_") == named["type_"]:
            return strategy
    return {"max_concurrency": profile.get("max_concurrency")} | {key: v for key, v in named.items() if v}

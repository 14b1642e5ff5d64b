"""The summary of `evalscope perf`, with the arguments and percentiles that it saves beside it."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from bayes_sd.errors import InputError
from bayes_sd.files import read_text
from bayes_sd.readers.documents import parse_json
from bayes_sd.readers.records import (
    PERCENTILES,
    Contents,
    Record,
    ToolRun,
    Unrelated,
    burst_or_load,
    correct_tpot,
    known,
    new_run,
    read_each,
)
from bayes_sd.runs.lengths import shape_column

# Without streaming the first token comes with the last, so TTFT is at least this share of the latency.
_NOT_STREAMED = 0.99
_COMPLETED = ("Succeed requests", "Success Requests")
# A time -> its name among the percentiles, and its names among the means, in older and newer versions.
_TIMES = {
    "latency": ("Latency", "Average latency", "Avg Latency"),
    "ttft": ("TTFT", "Average time to first token", "Avg TTFT"),
    "tpot": ("TPOT", "Average time per output token", "Avg TPOT"),
}


def is_result(data: dict[str, Any]) -> bool:
    is_arguments = {"parallel", "number", "url", "api"} <= data.keys()
    return is_arguments or "Percentiles" in data or any(name in data for name in _COMPLETED)


def read_results(records: list[Record], path: Path) -> Contents:
    if records[0].get(*_COMPLETED) is None:
        cause = f"{path}: evalscope's arguments or percentiles, which are read with benchmark_summary.json"
        raise Unrelated(cause) if path.with_name("benchmark_summary.json").exists() else InputError(cause)
    # Files beside a list of summaries could be of any one of them.
    alone = len(records) == 1 and path.name == "benchmark_summary.json"
    arguments, percentiles = (
        _beside(path, f"benchmark_{name}.json") if alone else None for name in ("args", "percentile")
    )
    return read_each(records, lambda record: _read(record, Record(arguments, record.place), percentiles))


def _beside(summary: Path, name: str) -> Any:
    with suppress(InputError):
        return parse_json(read_text(summary.with_name(name)), summary.with_name(name))[0]
    return None


def _seconds(record: Record, *names: str) -> float | None:
    for name in names:
        for unit, per_second in (("s", 1), ("ms", 1000)):
            if time := record.number(f"{name} ({unit})", per_unit=per_second):
                return time if time > 0 else None  # -1 stands for not measured.
    return None


def _read(record: Record, arguments: Record, percentiles: Any) -> ToolRun:
    completed = record.required(*_COMPLETED)
    failed = record.number("Failed requests", "Failed Requests")
    run = new_run(record, completed, failed)
    rows = {row.text("Percentiles"): row.data for row in Record({"rows": percentiles}, "").parts("rows")}
    levels = {p: Record(rows.get(f"{p}%"), record.place) for p in PERCENTILES}
    for metric, (short, *means) in _TIMES.items():
        run.add({f"{metric}_s": _seconds(record, *means, short)})
        run.add({f"{metric}_p{p}_s": _seconds(level, short) for p, level in levels.items()})
    run.add(
        {
            "model": arguments.text("model"),
            "input_tokens": record.number("Average input tokens per request", "Avg Input Tokens"),
            "output_tokens": record.number("Average output tokens per request", "Avg Output Tokens"),
            "duration_s": _seconds(record, "Time taken for tests", "Test Duration"),
            "achieved_rps": record.number("Request throughput (req/s)", "Req Throughput (req/s)"),
        }
    )
    for column, name in (("input_tokens", "Input tokens"), ("output_tokens", "Output tokens")):
        lengths = [level.number(name) for level in levels.values()]
        run.add(shape_column(column, run.values.get(column), lengths))
    if "duration_s" in run.values:  # The stated throughput is rounded.
        run.add({"achieved_rps": completed / run.values["duration_s"]})
    if run.values.get("ttft_s", 0) >= _NOT_STREAMED * run.values.get("latency_s", 0) > 0:
        run.drop("ttft", "tpot")
    correct_tpot(run)
    rate = record.number("Request Rate (req/s)", "Request rate (req/s)")
    if rate is None and isinstance(arguments.get("rate"), int | float):
        rate = arguments.number("rate")
    cap = (
        None if arguments.get("open_loop") is True else record.number("Number of concurrency", "Concurrency")
    )
    # -1 stands for no limit, of either kind.
    rate, cap = (value if value is not None and value > 0 else None for value in (rate, cap))
    run.add(burst_or_load(run, rate or (math.inf if cap else None), cap, completed + (failed or 0)))
    run.defaults |= known({"workload": arguments.text("dataset_path", "dataset")})
    run.tokens_per_chunk = record.number("Avg Decoded Tok/Iter")
    return run

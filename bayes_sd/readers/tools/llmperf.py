"""The summary of llmperf's token benchmark. Times are seconds."""

from pathlib import Path
from typing import Any

from bayes_sd.readers.records import (
    PERCENTILES,
    Contents,
    NoRuns,
    Record,
    ToolRun,
    drop_hidden_reasoning,
    length_columns,
    load_columns,
    new_run,
    read_each,
    time_columns,
    tpot_from_latency,
)


def is_result(data: dict[str, Any]) -> bool:
    return "results_num_completed_requests" in data or {"end_to_end_latency_s", "error_code"} <= data.keys()


def read_results(records: list[Record], path: Path) -> Contents:
    if records[0].get("results_num_completed_requests") is None:
        raise NoRuns(f"{path}: llmperf's single responses, which give no load; its summary is what is read")
    return read_each(records, _read)


def _read(record: Record) -> ToolRun:
    run = new_run(
        record, record.required("results_num_completed_requests"), record.number("results_number_errors")
    )
    for metric, name in (("latency", "end_to_end_latency_s"), ("ttft", "ttft_s")):
        run.add(time_columns(metric, record, _keys(name)))
    for column in ("input_tokens", "output_tokens"):
        run.add(length_columns(column, record, _keys(f"number_{column}")))
    run.add(
        {
            "model": record.text("model"),
            "achieved_rps": record.number("results_num_completed_requests_per_min", per_unit=60),
            **load_columns(None, record.number("num_concurrent_requests")),
        }
    )
    # Its own inter-token latency includes the wait for the first token.
    run.add({"tpot_s": tpot_from_latency(run.values)})
    drop_hidden_reasoning(run, record.number("mean_output_tokens"))
    return run


def _keys(name: str) -> dict[str, str]:
    keys = {"mean": "mean", "std": "stddev"} | {f"p{p}": f"quantiles_p{p}" for p in PERCENTILES}
    return {statistic: f"results_{name}_{key}" for statistic, key in keys.items()}

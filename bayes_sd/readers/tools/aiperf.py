"""AIPerf's exports: the JSON summary (GenAI-Perf's too), the CSV summary and the per-request JSON Lines."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from bayes_sd.readers.records import (
    FULL_RESULT,
    LAST_RESORT,
    PERCENTILES,
    SUMMARY,
    Contents,
    Record,
    ToolRun,
    check_no_ramp,
    drop_hidden_reasoning,
    length_columns,
    load_columns,
    new_run,
    per_second,
    read_each,
    time_columns,
)
from bayes_sd.runs.columns import snake_case
from bayes_sd.runs.header import Row

# AIPerf's inter-token latency is per token; its inter-chunk latency is the time of a step.
_TIMES = {
    "latency": ("request_latency",),
    "ttft": ("time_to_first_token", "ttft"),
    "tpot": ("inter_token_latency",),
}
# Not output_token_count, which leaves out reasoning tokens.
_LENGTHS = {"input_tokens": "input_sequence_length", "output_tokens": "output_sequence_length"}
_CACHED = "usage_prompt_cache_read_tokens"
_STATISTICS = {"mean": "avg", "std": "std"} | {f"p{p}": f"p{p}" for p in PERCENTILES}
_CSV_NAMES = {
    "token_weighted_acceptance_length": "spec_decode_token_weighted_acceptance_length",
    "num_input_token": "input_sequence_length",
    "num_output_token": "output_sequence_length",
}


def is_summary(data: dict[str, Any]) -> bool:
    return "input_config" in data and bool(
        {"records", "request_latency", "error_request_count"} & data.keys()
    )


def is_request(data: dict[str, Any]) -> bool:
    return "metrics" in data and Record(data, "").get("metadata.request_start_ns") is not None


def is_csv(first: list[str]) -> bool:
    return list(map(snake_case, first[:2])) in (["metric", "avg"], ["metric", "value"])


def read_summary(summary: Record, path: Path, rank: int = FULL_RESULT) -> Contents:
    contents = read_each([summary], _read)
    contents.rank, contents.family = rank, "aiperf " + re.sub(r"_(aiperf|genai_perf)$", "", path.stem)
    return contents


def read_csv(rows: list[Row], path: Path) -> Contents:
    """Stacked tables, each under its own `Metric,…` header, with the unit in the row's name."""
    metrics: dict[str, Any] = {}
    header: list[str] = []
    for _, cells in rows:
        if is_csv(cells):
            header = ["avg" if name == "value" else name for name in map(snake_case, cells[1:])]
            continue
        label, _, unit = cells[0].partition("(")
        summary = {name: number for name, number in zip(header, cells[1:], strict=False) if number != "N/A"}
        metrics.setdefault(
            _CSV_NAMES.get(snake_case(label), snake_case(label)), summary | {"unit": unit.strip(") ")}
        )
    return read_summary(Record(metrics, str(path)), path, rank=SUMMARY)


def read_requests(requests: list[Record], path: Path) -> Contents:
    records = [Record(each.data, f"{path} request {number}") for number, each in enumerate(requests, start=1)]
    measured = [record for record in records if record.text("metadata.benchmark_phase") != "warmup"]
    good = [r for r in measured if not r.get("error") and r.get("metrics.request_latency") is not None]
    summary: dict[str, Any] = {
        "request_count": {"avg": len(good)},
        "error_request_count": {"avg": len(measured) - len(good)},
    }
    for names in (*_TIMES.values(), *((name,) for name in (*_LENGTHS.values(), _CACHED))):
        is_time = names in _TIMES.values()
        metrics = (record.part(*(f"metrics.{name}" for name in names)) for record in good)
        values = [
            m.required("value") / (per_second(m) if is_time else 1) for m in metrics if m.data is not None
        ]
        if values:
            with np.errstate(all="ignore"):
                summary[names[0]] = {"unit": "s", "avg": np.mean(values), "std": np.std(values)}
                summary[names[0]]["sum"] = np.sum(values)
                summary[names[0]] |= {f"p{p}": np.percentile(values, p) for p in PERCENTILES}
    if good:
        start = min(record.required("metadata.request_start_ns") for record in good)
        seconds = (max(record.required("metadata.request_end_ns") for record in good) - start) / 1e9
        summary["benchmark_duration"] = {"unit": "s", "avg": seconds}
        summary["request_throughput"] = {"avg": len(good) / seconds if seconds > 0 else None}
    return read_summary(Record(summary, str(path)), path, rank=LAST_RESORT)


def _read(record: Record) -> ToolRun:
    metrics = record.part("records") if record.get("records") else record
    completed = metrics.number("request_count.avg", "request_count.value")
    failed = metrics.number("error_request_count.avg")
    if completed is not None or failed:
        run = new_run(record, completed or 0, failed or 0)
    elif metrics.get("request_throughput") and metrics.get("benchmark_duration") is None:
        run = ToolRun(record.place, {})  # An older GenAI-Perf counts no requests, and ends with this.
    else:
        raise record.error("request_count is missing; the file may be cut off")
    for metric, names in _TIMES.items():
        summary = metrics.part(*names)
        run.add(time_columns(metric, summary, _STATISTICS, per_second(summary)))
    for column, name in _LENGTHS.items():
        run.add(length_columns(column, metrics.part(name), _STATISTICS))
    duration, config = metrics.part("benchmark_duration"), record.part("input_config")
    run.add(
        {
            "model": _model(config),
            "prefix_hit_rate": _prefix_hit_rate(metrics, completed or 0),
            "achieved_rps": metrics.number("request_throughput.avg"),
            "duration_s": duration.number("avg", per_unit=per_second(duration)),
            # Weighted by steps, as vLLM's is. AIPerf's plain acceptance length is a mean over requests.
            "acceptance_length": metrics.number("spec_decode_token_weighted_acceptance_length.avg"),
            "drafts": metrics.number("total_spec_decode_steps.avg"),
        }
    )
    run.add(_load(config, run.values.get("duration_s")))
    if metrics.get("reasoning_token_count") is None and metrics.get("output_token_count") is None:
        drop_hidden_reasoning(run, config.number("input.output_tokens.mean", "output_tokens_mean"))
    if record.get("was_cancelled") is True:
        run.flags.append(("duration_s", "the benchmark was cancelled before its end"))
    return run


def _prefix_hit_rate(metrics: Record, completed: float) -> float | None:
    """A server may report cached tokens only for the requests that had some, so their mean is not used."""
    prompt = metrics.number("usage_prompt_tokens.avg", "input_sequence_length.avg")
    cached = metrics.number(f"total_{_CACHED}.avg", f"{_CACHED}.sum")
    return min(cached / (completed * prompt), 1) if cached is not None and prompt and completed else None


def _model(config: Record) -> str | None:
    names = config.get("endpoint.model_names", "models.items", "model_names")
    if not isinstance(names, list) or len(names) != 1:
        return None
    return names[0] if isinstance(names[0], str) else Record(names[0], config.place).text("name")


def _load(config: Record, duration_s: float | None) -> dict[str, Any]:
    load = config.part("loadgen", "perf_analyzer.stimulus")
    if isinstance(config.get("phases"), list):
        measured = [
            r
            for r in config.parts("phases")
            if r.text("kind", "name") != "warmup" and not r.get("exclude_from_results")
        ]
        if len(measured) != 1:
            raise config.error(f"its results pool {len(measured)} phases, so they are not one load")
        load = measured[0]
    pattern = load.text("type", "arrival_pattern", "request_rate_mode") or "poisson"
    if (
        pattern in ("fixed_schedule", "user_centric")
        or load.get("rate_series")
        or config.get("input.fixed_schedule")
    ):
        raise config.error("a replayed or changing schedule is not one steady load")
    for ramp in ("rate_ramp", "concurrency_ramp", "request_rate_ramp_duration", "concurrency_ramp_duration"):
        seconds = f"{ramp}.duration" if isinstance(load.get(ramp), dict) else ramp
        check_no_ramp(config, load.number(seconds), duration_s)
    arrivals = "constant" if pattern == "constant" else "poisson"
    columns = load_columns(load.number("rate", "request_rate"), load.number("concurrency"), arrivals)
    # The shape of the gamma law between arrivals, which vLLM calls burstiness.
    return columns | {
        "burstiness": load.number("smoothness", "arrival_smoothness") if pattern == "gamma" else None
    }

"""GuideLLM reports, 0.2 to 0.8."""

from pathlib import Path
from typing import Any

from bayes_sd.errors import InputError
from bayes_sd.readers.records import (
    Contents,
    Record,
    ToolRun,
    burst_or_load,
    check_no_ramp,
    known,
    length_columns,
    load_columns,
    new_run,
    read_each,
    time_columns,
)
from bayes_sd.runs.columns import snake_case

# GuideLLM's own "time per output token" divides by every token and, from 0.4, includes the wait for
# the first. Its inter-token latency is what the run table calls TPOT.
_TIMES = {
    "latency": ("request_latency", 1),
    "ttft": ("time_to_first_token_ms", 1000),
    "tpot": ("inter_token_latency_ms", 1000),
}
_STATISTICS = {"mean": "mean", "std": "std_dev", "p50": "median"}
_STATISTICS |= {name: f"percentiles.{name}" for name in ("p90", "p95", "p99")}
# Where a report of 0.2 or 0.3 states no cap, GuideLLM's settings applied this one.
_DEFAULT_CAP = 512


def is_report(data: dict[str, Any]) -> bool:
    benchmarks = data.get("benchmarks")
    if not isinstance(benchmarks, list):
        return False
    # Other tools call their list so too.
    first = benchmarks[0] if benchmarks and isinstance(benchmarks[0], dict) else {}
    return not first or not first.keys().isdisjoint(("type_", "id_", "config", "run_id", "benchmarks"))


def read_report(report: Record, path: Path) -> Contents:
    benchmarks = report.get("benchmarks")
    if not benchmarks:
        raise InputError(f"{path}: the report holds no benchmarks")
    if isinstance(benchmarks[0], dict) and "benchmarks" in benchmarks[0]:
        raise InputError(f"{path}: a report of GuideLLM 0.1; reports of 0.2 and later can be read")
    model = report.text("args.model", "args.backend_kwargs.model", "config.spec.backend.model")
    records = (Record(data, f"{path} benchmark {number}") for number, data in enumerate(benchmarks, start=1))
    contents = read_each(records, lambda record: read_benchmark(record, model))
    for run in contents.runs:
        run.defaults |= known({"workload": _data_set(report)})
    return contents


def _data_set(report: Record) -> str | None:
    """The prompts' file or data set. Synthetic ones are told by their lengths, and get no name."""
    listed = report.parts("config.spec.data") or report.parts("args.data")
    names = [each.data if isinstance(each.data, str) else each.text("source", "path") for each in listed]
    names = names or [each.text("request_loader.data") for each in report.parts("benchmarks")[:1]]
    return "+".join(name for name in names if name and "prompt_tokens" not in name)[:200] or None


def read_benchmark(record: Record, model: str | None = None) -> ToolRun:
    # These come last in the file, and YAML that is cut off still parses.
    if record.get("type_") is None or record.get("duration") is None:
        raise record.error("not a whole GuideLLM benchmark; the file may be cut off")
    totals, metrics = record.part("metrics.request_totals", "request_totals"), record.part("metrics")
    if totals.number("successful") is None:
        raise record.error("request_totals is missing")
    completed, unfinished = totals.required("successful"), totals.number("incomplete")
    run = new_run(record, completed, totals.number("errored"))
    values = {
        "model": record.text("config.backend.model", "worker.backend_model") or model,
        "achieved_rps": metrics.number("requests_per_second.successful.mean"),
        "unfinished": unfinished,
        "duration_s": record.number("duration"),
    }
    for column, name in (("input_tokens", "prompt_token_count"), ("output_tokens", "output_token_count")):
        metrics.required(f"{name}.successful.mean")
        values |= length_columns(column, metrics.part(f"{name}.successful"), _STATISTICS)
    for metric, (name, per_unit) in _TIMES.items():
        values |= time_columns(metric, metrics.part(f"{name}.successful"), _STATISTICS, per_unit)
    values["prefix_hit_rate"] = _prefix_hit_rate(record)
    # What falls into the warm-up is not in the results.
    ramp = record.number("config.strategy.rampup_duration") or 0
    check_no_ramp(record, ramp - (record.number("warmup_duration") or 0), record.number("duration"))
    sent = completed + (unfinished or 0) + (totals.number("errored") or 0)
    run.add(values | _load(record.part("config.strategy", "args.strategy"), run, sent))
    run.tokens_per_chunk = metrics.number("iter_tokens_per_iteration.successful.mean")
    if run_id := record.text("config.run_id", "run_id"):
        run.defaults["sweep"] = f"guidellm-{run_id[:8]}"
    return run


def _prefix_hit_rate(record: Record) -> float | None:
    """From the requests that a report keeps, where the server told their cached tokens."""
    prompts = [request.part("input_metrics") for request in record.parts("requests.successful")]
    cached = [prompt.number("cached_tokens") for prompt in prompts]
    if not any(cached):
        return None
    total = sum(prompt.number("total_tokens") or 0 for prompt in prompts)
    return min(sum(filter(None, cached)) / total, 1) if total else None


def _load(strategy: Record, run: ToolRun, sent: float) -> dict[str, Any]:
    kind, cap = snake_case(strategy.text("type_")), strategy.number("max_concurrency")
    if kind == "synchronous":
        return load_columns(None, 1)
    if kind == "concurrent":
        return {"arrivals": "closed", "concurrency": strategy.number("streams")}
    if kind == "throughput":
        return burst_or_load(run, float("inf"), cap or _DEFAULT_CAP, sent)
    if kind in ("constant", "poisson"):
        return {"arrivals": kind, "rps": strategy.number("rate"), "concurrency": cap}
    raise strategy.error(f"the strategy {kind!r} is not one steady load")

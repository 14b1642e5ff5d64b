"""Lifecycle reports of inference-perf. All its times are seconds."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from bayes_sd.errors import InputError
from bayes_sd.files import read_text
from bayes_sd.readers.documents import parse_yaml
from bayes_sd.readers.records import (
    SUMMARY,
    Contents,
    Record,
    ToolRun,
    correct_tpot,
    length_columns,
    load_columns,
    new_run,
    read_each,
    time_columns,
)

_TIMES = {"latency": "request_latency", "ttft": "time_to_first_token", "tpot": "time_per_output_token"}
_STATISTICS = {"mean": "mean", "p50": "median", "p90": "p90", "p95": "p95", "p99": "p99"}
# Lengths within this share of the median count as equal to it.
_SHORT_OF_MEDIAN = 0.95


def is_report(data: dict[str, Any]) -> bool:
    return "load_summary" in data and "successes" in data


def is_config(text: str, path: Path) -> bool:
    return path.name == "config.yaml" and all(f"\n{key}:" in f"\n{text}" for key in ("load", "server"))


def read_report(report: Record, path: Path) -> Contents:
    config = _config(path.with_name("config.yaml"))
    contents = read_each([report], lambda record: _read(record, config))
    for run in contents.runs:
        run.add({"model": config.text("server.model_name")})
        if "arrivals" not in run.values:
            run.flags.append(("rps", "this summary pools every stage; fit the stage_N files instead"))
            contents.rank = SUMMARY
    contents.family = "inference-perf"
    # A file for one adapter covers only a share of its stage's load.
    if path.name.startswith("adapter_"):
        contents.rank = SUMMARY
    return contents


def _config(path: Path) -> Record:
    """Stage files name no model, but the tool saves its configuration beside them."""
    with suppress(InputError):
        return Record(parse_yaml(read_text(path), path), str(path))
    return Record(None, str(path))


def _output_length(good: Record, config: Record, run: ToolRun) -> float:
    """The tool tokenises the answer's text again, and so misses special tokens that the server generated."""
    mean, median = good.required("output_len.mean"), good.number("output_len.median")
    if not median or mean > _SHORT_OF_MEDIAN * median:
        return mean
    # Answers that were really shorter would have been quicker too.
    latency = good.part("latency.request_latency")
    took_as_long = (latency.number("mean") or 0) > _SHORT_OF_MEDIAN * (latency.number("median") or math.inf)
    may_be_textless = good.number("output_len.min") == 0 or config.text("server.ignore_eos") == "true"
    upper = good.number("output_len.p75", "output_len.p90") or math.inf
    if not (took_as_long and may_be_textless and upper <= median / _SHORT_OF_MEDIAN):
        return mean
    run.flags.append(("output_tokens", "the median is used: answers of one length were counted short"))
    return median


def _read(record: Record, config: Record) -> ToolRun:
    run = new_run(record, record.required("successes.count"), record.number("failures.count"))
    good = record.part("successes")
    for metric, name in _TIMES.items():
        run.add(time_columns(metric, good.part(f"latency.{name}"), _STATISTICS))
    run.add(length_columns("input_tokens", good.part("prompt_len", "prompt_tokens"), _STATISTICS))
    output = _output_length(good, config, run)
    if output == good.number("output_len.mean"):
        run.add(length_columns("output_tokens", good.part("output_len"), _STATISTICS))
    run.add(
        {
            "output_tokens": output,
            # Not load_summary.achieved_rate, which is the rate of sending.
            "achieved_rps": good.number("throughput.requests_per_sec"),
            "duration_s": record.number("benchmark_time_seconds"),
        }
    )
    # Versions of 2025 averaged over streamed events, which can be two for a token or one for several.
    correct_tpot(run)
    # A concurrent stage states a made-up rate. Even the "constant" load type draws exponential gaps.
    concurrency = record.number("load_summary.concurrency")
    run.add(load_columns(None if concurrency else record.number("load_summary.requested_rate"), concurrency))
    return run

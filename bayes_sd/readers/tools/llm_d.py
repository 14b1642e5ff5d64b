"""llm-d's benchmark reports, 0.1 and 0.2, which hold another tool's result and the servers that it ran on."""

import math
from pathlib import Path
from typing import Any

from bayes_sd.readers.logs.pools import pool_columns
from bayes_sd.readers.logs.server_arguments import engine_name, server_arguments
from bayes_sd.readers.records import (
    COPIES,
    PERCENTILES,
    ROLE,
    SUMMARY,
    Contents,
    Record,
    ToolRun,
    burst_or_load,
    correct_tpot,
    known,
    length_columns,
    new_run,
    per_second,
    read_each,
    time_columns,
)

_TIMES = {"latency": "request_latency", "ttft": "time_to_first_token", "tpot": "time_per_output_token"}
_STATISTICS = {"mean": "mean", "std": "stddev"} | {f"p{p}": f"p{p}" for p in PERCENTILES}
_RESULTS = ("results.request_performance.aggregate", "metrics")
_SIZES = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "dp": "data_parallel_size"}
_MOST_WORKERS = 1000


def is_report(data: dict[str, Any]) -> bool:
    return "scenario" in data and Record(data, "").part(*_RESULTS).get("requests") is not None


def read_reports(reports: list[Record], path: Path) -> Contents:
    contents = read_each(reports, _read)
    contents.rank = SUMMARY  # The tool's own file is kept beside it.
    return contents


def _read(report: Record) -> ToolRun:
    results, load = report.part(*_RESULTS), report.part("scenario.load")
    sent = results.required("requests.total")
    failed, unfinished = results.number("requests.failures"), results.number("requests.incomplete")
    run = new_run(report, sent - (failed or 0) - (unfinished or 0), failed)
    is_guidellm = load.text("standardized.tool", "name") == "guidellm"
    for metric, name in (_TIMES | ({"tpot": "inter_token_latency"} if is_guidellm else {})).items():
        summary = results.part(f"latency.{name}")
        run.add(time_columns(metric, summary, _STATISTICS, per_second(summary)))
    for column, name in (("input_tokens", "input_length"), ("output_tokens", "output_length")):
        run.add(length_columns(column, results.part(f"requests.{name}"), _STATISTICS))
    correct_tpot(run)
    achieved = results.number("throughput.request_rate.mean", "throughput.requests_per_sec")
    run.add(
        {"achieved_rps": achieved, "unfinished": unfinished, "duration_s": results.number("time.duration")}
    )
    stages, stage = load.parts("args.load.stages"), load.number("metadata.stage") or 0
    own = next((each for number, each in enumerate(stages) if number == stage), load)
    rate = own.number("standardized.rate_qps", "args.request_rate", "rate")
    cap = own.number("standardized.concurrency", "args.max_concurrency", "concurrency_level")
    run.add(burst_or_load(run, rate, None if cap == math.inf else cap, sent))
    if is_guidellm and "rps" in run.values:  # It spaces requests evenly unless told otherwise.
        run.defaults["arrivals"] = "constant"
        run.drop("arrivals")
    run.add(_servers(report.part("scenario")))
    return run


def _servers(scenario: Record) -> dict[str, Any]:
    workers = []
    for part in scenario.parts("stack"):
        if "inference_engine" in (part.text("standardized.kind"), part.text("metadata.kind")):
            stated = part.part("standardized")
            worker = _worker(stated.part("accelerator"), part.part("native"), stated.text("role"))
            count = min(max(stated.number("replicas") or 1, 1), _MOST_WORKERS)
            workers += [worker | known({"model": stated.text("model.name")})] * int(count)
    # In 0.1, three lists have an item for each server.
    listed = (scenario.parts(name) for name in ("host.accelerator", "platform.engine", "host.type"))
    workers += [_worker(gpu, engine, role.data) for gpu, engine, role in zip(*listed, strict=False)]
    columns = known({"model": scenario.text("model.name")})
    if any(worker.get(ROLE) == "prefill" for worker in workers):
        return pool_columns(workers) | columns
    # Without prefill servers, llm-d still calls the others decode servers.
    if any(worker != workers[0] for worker in workers):
        raise scenario.error("its servers differ, so the share of the load that each had is not known")
    if not workers:
        return columns
    return workers[0] | columns | {ROLE: None, COPIES: len(workers) if workers[1:] else None}


def _worker(gpu: Record, engine: Record, role: Any) -> dict[str, Any]:
    flags = engine.get("args")
    # A switch has no value.
    arguments = (
        {str(k): True if v is None else v for k, v in flags.items()} if isinstance(flags, dict) else {}
    )
    sizes = known({name: gpu.get(f"parallelism.{short}") for short, name in _SIZES.items()})
    columns = server_arguments(sizes | {"ep_size": gpu.get("parallelism.ep")} | arguments)
    version = engine.text("version") if engine.text("name") == "vllm" else None
    stated = {"hardware": gpu.text("model"), "engine": version and engine_name("vllm", version), ROLE: role}
    return known({"gpus": gpu.get("count")} | columns | stated)

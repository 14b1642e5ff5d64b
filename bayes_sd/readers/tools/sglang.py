"""Results of SGLang's serving benchmark."""

from typing import Any

from bayes_sd.readers.logs.pools import pool_columns
from bayes_sd.readers.logs.server_arguments import engine_name, sglang_arguments
from bayes_sd.readers.records import ROLE, Record, ToolRun, burst_or_load, new_run
from bayes_sd.readers.tools.vllm import fingerprint, flat_times, lengths_and_rate


def is_result(data: dict[str, Any]) -> bool:
    # Not by `backend`: this tool can benchmark vLLM, and its other keys are vLLM's.
    return "mean_e2e_latency_ms" in data


def read_result(record: Record) -> ToolRun:
    if record.get("request_rate") == "trace":
        raise record.error("a replayed trace is not one steady load")
    completed = record.required("completed")
    # Failures are counted only by the per-request lists of --output-details.
    sent = len(record.numbers("output_lens"))
    run = new_run(record, completed, max(sent - completed, 0) if sent else None)
    run.add(lengths_and_rate(record, completed))
    run.add(
        burst_or_load(run, record.number("request_rate"), record.number("max_concurrency"), sent or completed)
    )
    for metric, name in (("latency", "e2e_latency"), ("ttft", "ttft"), ("tpot", "tpot")):
        run.add(flat_times(record, metric, name))
    run.fingerprint = fingerprint(record)
    info = record.part("server_info")
    workers = [_server(each) | {ROLE: role} for role in ("prefill", "decode") for each in info.parts(role)]
    workers = workers or [_server(info)]
    run.add(pool_columns(workers) if ROLE in workers[0] else workers[0])
    if length := record.number("accept_length"):
        run.add({"acceptance_length": length})
        run.flags.append(
            ("acceptance_length", "SGLang reports its average since the server started, not this run's")
        )
    return run


def _server(info: Record) -> dict[str, Any]:
    if not info.text("model_path"):
        return {}
    values = {"model": info.text("model_path"), "engine": engine_name("sglang", info.text("version") or "")}
    return values | sglang_arguments(info.data)

"""The aggregates of InferenceX, formerly InferenceMAX. Times are seconds, and lengths are nominal."""

import math
import re
from pathlib import Path
from typing import Any

from bayes_sd.readers.records import COPIES, Contents, Record, ToolRun, load_columns, read_each
from bayes_sd.readers.tools.vllm import flat_times
from bayes_sd.runs.lengths import uniform_spread

# Its harness draws both lengths evenly from 80% to 100% of the nominal ones.
MEAN_LENGTH_SHARE, LENGTH_SD_SHARE = 0.9, 0.2 / math.sqrt(12)
# Older aggregates give the lengths only in the file's name, in units of 1,024.
_LENGTHS_IN_NAME = re.compile(r"_(\d{1,3})k(\d{1,3})k(?![a-z\d])")
_ENGINES = {"trt": "trtllm"}


def drawn_lengths(prompt: float, output: float) -> dict[str, Any]:
    """The columns of lengths that are drawn evenly from 80% to 100% of these."""
    columns: dict[str, Any] = {}
    for column, nominal in (("input_tokens", prompt), ("output_tokens", output)):
        columns[column] = MEAN_LENGTH_SHARE * nominal
        columns |= uniform_spread(column, columns[column], 1 / MEAN_LENGTH_SHARE - 1)
    return columns


def is_aggregate(data: dict[str, Any]) -> bool:
    return {"hw", "conc", "framework"} <= data.keys()


def read_aggregates(records: list[Record], path: Path) -> Contents:
    named = _LENGTHS_IN_NAME.search(path.name)
    lengths = (1024.0 * int(named[1]), 1024.0 * int(named[2])) if named else (None, None)
    return read_each(records, lambda record: _read(record, *lengths))


def _read(record: Record, prompt: float | None, output: float | None) -> ToolRun:
    # Dynamo and MoRI run the pools, and the engine's name follows theirs.
    framework = re.sub(
        "^(?:dynamo|mori|llm-?d)-|-disagg$", "", (record.text("framework") or "").strip().lower()
    )
    layout, method = _layout(record), record.text("spec_decoding")
    output_gpus = layout["gpus"] * (layout.get("decode_workers") or layout.get(COPIES) or 1)
    run = ToolRun(
        record.place,
        {
            "model": record.text("model"),
            "precision": record.text("precision"),
            # After the dash comes the runner's name, as in h200-trt.
            "hardware": (record.text("hw") or "").partition("-")[0].upper(),
            **layout,
            "engine": _ENGINES.get(framework, framework),
            **load_columns(None, record.required("conc")),
        },
        # Records without spec_decoding are older than any run with speculation.
        defaults={"workload": "random"} | ({"k": 0} if method is None else {}),
    )
    run.add({"k": 0} if method == "none" else {"method": method})
    for metric, name in (("latency", "e2el"), ("ttft", "ttft"), ("tpot", "tpot")):
        run.add(flat_times(record, metric, name, unit=""))
    prompt, output = record.number("isl") or prompt, record.number("osl") or output
    if prompt and output:
        run.add({"input_tokens": prompt, "output_tokens": output})
        if _lengths_vary(run.values, output):
            run.add(drawn_lengths(prompt, output))
            run.flags.append(
                ("input_tokens", "taken as 90% of the nominal lengths, as InferenceX draws them")
            )
        if tokens := record.number("output_tput_per_gpu"):
            run.add({"achieved_rps": tokens * output_gpus / run.values["output_tokens"]})
    return run


def _layout(record: Record) -> dict[str, Any]:
    if record.get("prefill_tp") is None:
        if (
            _is_true(record, "disagg")
            or _is_true(record, "is_multinode")
            or "dynamo" in str(record.get("framework"))
        ):
            raise record.error(
                "prefill and decode ran on separate servers, which the record does not describe"
            )
        return _worker(record, "")
    prefill, decode = _worker(record, "prefill_"), _worker(record, "decode_")
    # One server on several nodes is recorded as a prefill pool alone.
    if not decode["gpus"] or not _is_true(record, "disagg"):
        copies = record.number("prefill_num_workers") or 1
        return prefill | {COPIES: copies if copies > 1 else None}
    workers = {f"{pool}_workers": record.required(f"{pool}_num_workers") for pool in ("prefill", "decode")}
    return decode | workers | {f"prefill_{name}": value for name, value in prefill.items()}


def _worker(record: Record, pool: str) -> dict[str, Any]:
    """A pool's count of GPUs goes before its tp, which may be 1 under data-parallel attention."""
    in_pool, workers = record.number(f"num_{pool}gpu"), record.number(f"{pool}num_workers")
    gpus = in_pool / workers if in_pool and workers else record.required(f"{pool}tp")
    return {
        "gpus": gpus,
        "data_parallel": gpus if _is_true(record, f"{pool}dp_attention") else None,
        "expert_parallel": True if (record.number(f"{pool}ep") or 1) > 1 else None,
    }


def _is_true(record: Record, name: str) -> bool:
    return str(record.get(name)).lower() == "true"


def _lengths_vary(times: dict[str, Any], nominal: float) -> bool:
    """The mean times show how many tokens an answer had."""
    if not {"latency_s", "ttft_s", "tpot_s"} <= times.keys():
        return True
    return bool(
        (times["latency_s"] - times["ttft_s"]) / times["tpot_s"] < nominal * (1 + MEAN_LENGTH_SHARE) / 2
    )

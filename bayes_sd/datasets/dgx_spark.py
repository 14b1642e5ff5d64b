"""The `dgx-spark` set: `vllm bench serve` results, with a `meta.json` for the server in each folder."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import pandas as pd

from bayes_sd.runs.columns import SIZE_COLUMNS
from bayes_sd.runs.lengths import uniform_spread

# For models outside the catalogue: billions of parameters, those active, experts, experts per token.
# The parameters are round figures. Gemma's E2B leaves out its per-layer embeddings.
_SIZES: dict[str, tuple[float, ...]] = {
    r"Qwen3\.6-35B-A3B": (35, 3, 256, 8),
    r"gemma-4-26B-A4B": (25.2, 3.8, 128, 8),
    r"Nemotron-(3-Nano|3-Nano-Omni|Cascade-2)-30B": (31.6, 3.2, 128, 6),
    r"Nemotron-3-Super-120B": (120, 12, 512, 22),
    r"Mistral-Small-4-119B": (119, 6.5, 128, 4),
    r"gemma-4-31B": (30.7,),
    r"gemma-4-E2B": (2.3,),
    r"Qwen3\.[68]-27B": (27,),
    r"Muse-Glimmer-30B": (30,),
    r"granite-4\.1-8b": (8,),
    r"LFM2\.5-2\.6B": (2.6,),
    r"Ministral-3-8B": (8.4,),
    r"Nemotron-3-Nano-4B": (4,),
}
# The results leave out these arguments, which the source's logs give: --random-range-ratio, and
# --random-input-len and --random-output-len of the reasoning test and of the others.
_RANGE_RATIO = 0.9
_REASONING_LENGTHS, _USUAL_LENGTHS = (1024, 4096), (4000, 500)
# Below this share of the asked length, outputs were cut short, and their spread is unknown.
_WHOLE_OUTPUTS = 0.9
_GEMMA_DRAFTER = "google/gemma-4-26B-A4B-it-assistant"


def dgx_spark(files: Mapping[str, bytes]) -> pd.DataFrame:
    rows = []
    for name, content in files.items():
        path, run = PurePosixPath(name), json.loads(content)
        if not run.get("completed"):  # A meta.json, or a run in which every request failed.
            continue
        meta = json.loads(files[str(path.with_name("meta.json"))])
        rows.append(
            {
                **_server(meta),
                **_speculation(run, meta),
                **_traffic(run, path.name),
                **{
                    f"{metric}{suffix}_s": run[f"{statistic}_{key}_ms"] / 1000
                    for metric, key in (("latency", "e2el"), ("ttft", "ttft"), ("tpot", "tpot"))
                    for suffix, statistic in [("", "mean"), *((f"_p{p}", f"p{p}") for p in (50, 90, 95, 99))]
                },
                "latency_sd_s": run["std_e2el_ms"] / 1000,
                "sweep": str(path.parent),
                "source": name,
            }
        )
    return pd.DataFrame(rows)


def _server(meta: Mapping[str, Any]) -> dict[str, Any]:
    model, server = meta["model"], meta["server_config"]
    size = next((size for pattern, size in _SIZES.items() if re.search(pattern, model, re.I)), ())
    # Mistral ships Ministral 3 in FP8, whatever the profile says.
    precision = "fp8" if "Ministral" in model else _first(r"(fp[48])", meta["profile"]) or "bf16"
    numbers = {
        column: int(value)
        for column in ("max_num_seqs", "max_num_batched_tokens")
        if (value := _first(rf"{column.replace('_', '-')} (\d+)", server.get("extra_vllm_args", "")))
    }
    return {
        "model": model,
        **dict(zip(SIZE_COLUMNS, size, strict=False)),
        "precision": precision,
        "hardware": "GB10",
        "gpus": 1,
        "engine": "vllm " + (meta.get("vllm_version_reported") or _first(r":v([\d.]+)", meta["vllm_image"])),
        "kv_cache_dtype": server["kv_cache_dtype"].removesuffix("_e4m3"),
        "gpu_memory_utilization": server["gpu_memory_utilization"],
        "max_model_len": server["max_model_len"],
        **numbers,
    }


def _speculation(run: Mapping[str, Any], meta: Mapping[str, Any]) -> dict[str, Any]:
    shares = run.get("spec_decode_per_position_acceptance_rates")
    if not shares:
        return {"method": "none", "k": 0}
    arguments = meta["server_config"].get("extra_vllm_args", "")
    return {
        "method": _first(r'"method":"(\w+)"', arguments) or "mtp",
        "drafter": _GEMMA_DRAFTER
        if "gemma" in meta["model"]
        else _first(r'"model":"(.+?)"', arguments) or None,
        "k": len(shares),
        "acceptance_length": run["spec_decode_acceptance_length"],
        "acceptance_by_position": " ".join(f"{share:.5f}" for share in shares),
        "drafts": run["spec_decode_num_drafts"],
    }


def _traffic(run: Mapping[str, Any], test: str) -> dict[str, Any]:
    requests = run["completed"]
    row = {
        "workload": "sharegpt" if "sharegpt" in test else "random",
        "input_tokens": run["total_input_tokens"] / requests,
        "output_tokens": run["total_output_tokens"] / requests,
        "arrivals": "poisson",
        "rps": run["request_rate"],
        "burstiness": run["burstiness"],
        "concurrency": run["max_concurrency"],
        "achieved_rps": requests / run["duration"],
        "requests": requests,
        "failed": run["failed"],
        "duration_s": run["duration"],
    }
    if row["workload"] == "random":
        prompt, output = _REASONING_LENGTHS if "reasoning" in test else _USUAL_LENGTHS
        row |= uniform_spread("input_tokens", prompt, _RANGE_RATIO)
        if row["output_tokens"] > _WHOLE_OUTPUTS * output:
            row |= uniform_spread("output_tokens", output, _RANGE_RATIO)
    return row


def _first(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""

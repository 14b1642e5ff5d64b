"""The `gpustack` set: pages of GPUStack's performance lab, each result below its server's command."""

import math
from collections.abc import Mapping
from pathlib import PurePosixPath

import pandas as pd

from bayes_sd.datasets.printed import printed_runs
from bayes_sd.files import decode

_GPUS = {"a100": "A100-80GB-SXM", "h100": "H100-SXM", "h200": "H200-SXM"}
# This page's MTP runs are under the heading "Speculative Decoding && Quantization". Only its
# recommended command names their FP8 checkpoint.
_QUANTISED_WITH_MTP = "qwen3.5-35b-a3b/h200-latency.md"
# Results of a server that differs from the command above them, as a bare comment says.
_OTHER_ARGUMENTS = {"qwen3-8b/h100-latency.md:284": {"attention_backend": "flashinfer"}}


def gpustack(files: Mapping[str, bytes]) -> pd.DataFrame:
    rows = []
    for name, content in files.items():
        for row, arguments in printed_runs(name, decode(content)):
            # Left out: a single draining wave, and a drafter whose depth SGLang chose.
            if row.get("concurrency", 0) >= row["requests"] or "k" not in row:
                continue
            if name == _QUANTISED_WITH_MTP and row["k"]:
                row |= {"model": f"{row['model']}-FP8", "precision": "fp8"}
            if other := _OTHER_ARGUMENTS.get(row["source"]):
                arguments, row["sweep"] = arguments | other, row["source"]
            if "latency_p50_s" not in row:  # The mean is then derived, which uneven lengths make inexact.
                del row["latency_s"]
            flags = (
                f"{flag.replace('_', '-')}{'' if value is True else f'={value}'}"
                for flag, value in arguments.items()
                if flag not in ("model", "model_path")
            )
            rows.append(
                row
                | {
                    "hardware": _GPUS[PurePosixPath(name).stem.removesuffix("-latency")],
                    "workload": "sharegpt",
                    "tree_topk": float(arguments.get("speculative_eagle_topk", math.nan)),
                    "tree_tokens": float(arguments.get("speculative_num_draft_tokens", math.nan)),
                    "server_flags": " ".join(flags) or None,
                }
            )
    # A page repeats some results in its summary.
    results = ["model", "duration_s", "ttft_s", "latency_p95_s", "latency_p99_s"]
    return pd.DataFrame(rows).drop_duplicates(results, ignore_index=True)

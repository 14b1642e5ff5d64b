"""The `atom` set: AMD's nightly benchmarks on MI355X, from three commits of their dashboard."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from bayes_sd.files import decode
from bayes_sd.readers.tools.inferencex import drawn_lengths
from bayes_sd.runs.precision import precision_in_name

# The start of a series' name -> its model, and its precision where the name gives none.
_MODELS = {
    "DeepSeek-R1": ("deepseek-ai/DeepSeek-R1-0528", "fp8"),
    "DeepSeek-V3.2": ("deepseek-ai/DeepSeek-V3.2", "fp8"),
    "DeepSeek-V4-Pro": ("deepseek-ai/DeepSeek-V4-Pro", "fp4"),
    "GLM-5-": ("zai-org/GLM-5", "fp8"),
    **{name: (f"zai-org/{name}", "fp8") for name in ("GLM-4.7", "GLM-5.1", "GLM-5.2")},
    **{name: (f"moonshotai/{name}", "fp4") for name in ("Kimi-K2-Thinking", "Kimi-K2.5")},
    "Kimi-K2.7": ("moonshotai/Kimi-K2.7-Code", "fp4"),
    "Llama-3.3-70B": ("meta-llama/Llama-3.3-70B-Instruct", "bf16"),
    **{name: (f"MiniMaxAI/{name}", "fp8") for name in ("MiniMax-M2.5", "MiniMax-M2.7", "MiniMax-M3")},
    "Qwen3-Next": ("Qwen/Qwen3-Next-80B-A3B-Instruct", "fp8"),
    "Qwen3.5-397B": ("Qwen/Qwen3.5-397B-A17B", "bf16"),
    "gpt-oss-120b": ("openai/gpt-oss-120b", "fp4"),
}
_MINIMAX_M3 = {"params_b": 428, "active_params_b": 23, "experts": 128, "experts_per_token": 4}
# Where a name has no k, the source's benchmark settings give it.
_SPECULATION = {"DSpark": ("dspark", 7), "-MTP-tp": ("mtp", 3), "-mtp-tp": ("mtp", 1)}
_FIGURE = re.compile(r"(ATOM\S*)::(.+) (\d+)/(\d+) c=(\d+) (.+)")
# A night whose requests in flight are outside these shares of its concurrency had a stall.
_IN_FLIGHT = (0.8, 1.05)
_CASE = ["model", "precision", "engine", "layout", "gpus", "input_tokens", "output_tokens", "method", "k"]


def atom(files: Mapping[str, bytes]) -> pd.DataFrame:
    """Of each month's nights for one case, that with the median TPOT."""
    nights = {key: row for name, content in files.items() for key, row in _nights(name, decode(content))}
    runs = pd.DataFrame(nights.values())
    latency = runs["ttft_s"] + runs["tpot_s"] * (runs["output_tokens"] - 1)
    runs = runs[(runs["achieved_rps"] * latency / runs["concurrency"]).between(*_IN_FLIGHT)]
    cases = runs.sort_values("tpot_s", kind="stable").groupby([*_CASE, "concurrency"])
    medians = runs.loc[[nights.index[(len(nights) - 1) // 2] for _, nights in cases]]
    return medians.drop(columns="layout").reset_index(drop=True)


def _nights(name: str, script: str) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    dashboard, _ = json.JSONDecoder().raw_decode(script, script.index("{"))
    for night in dashboard["entries"]["Benchmark"]:
        runs: dict[tuple[str, ...], dict[str, Any]] = defaultdict(dict)
        for figure in night["benches"]:
            if parts := _FIGURE.fullmatch(figure["name"]):
                runs[parts.groups()[:5]][parts[6]] = figure["value"]
                runs[parts.groups()[:5]].setdefault("notes", figure.get("extra", ""))
        date = f"{pd.Timestamp(night['date'], unit='ms'):%Y-%m-%d}"
        for key, figures in runs.items():
            # "PD" series have separate prefill servers, whose layout the dashboard does not give.
            if "MI355X" in figures["notes"] and "-PD-" not in key[1] and figures.get("TPOT (ms)"):
                yield (night["date"], *key), _row(key, figures, date) | {"source": f"{name}#{night['date']}"}


def _row(key: tuple[str, ...], figures: Mapping[str, Any], date: str) -> dict[str, Any]:
    backend, series, prompt, output, clients = key
    model, precision = next(known for start, known in _MODELS.items() if series.startswith(start))
    method, k = next((known for sign, known in _SPECULATION.items() if sign in series), ("none", 0))
    if stated := re.search(r"mtp(\d)", series.lower()):
        method, k = "mtp", int(stated[1])
    lengths = drawn_lengths(int(prompt), int(output))
    if int(prompt) % 1000 == 0:  # These are run by vllm bench serve, with equal lengths.
        lengths = {"input_tokens": int(prompt), "output_tokens": int(output)}
        lengths |= {"input_tokens_sd": 0, "output_tokens_sd": 0}
    layout = "".join(re.findall(r"DPA|TBO|dp\d|ep\d", series))
    return {
        "model": model,
        **(_MINIMAX_M3 if model.endswith("MiniMax-M3") else {}),
        "precision": precision_in_name(series) or precision,
        "hardware": "MI355X",
        "gpus": figures["_gpu_count"],
        "data_parallel": figures["_gpu_count"] if "dp" in layout.lower() else None,
        "expert_parallel": 1 if "ep" in layout else None,
        "kv_cache_dtype": "fp8",
        # Overlapping two batches has no column, and is kept apart as an engine.
        "engine": f"{backend.lower()}{'-tbo' * ('TBO' in layout)} {date[:7]}",
        "layout": layout,
        "method": method,
        "k": k,
        "acceptance_length": figures.get("Accept Length (tok/fwd)"),
        "workload": "random",
        **lengths,
        "arrivals": "closed",
        "concurrency": int(clients),
        "ttft_s": figures["TTFT (ms)"] / 1000,
        "tpot_s": figures["TPOT (ms)"] / 1000,
        "achieved_rps": figures["throughput (tok/s)"] / lengths["output_tokens"],
        "series": series,
        "date": date,
    }

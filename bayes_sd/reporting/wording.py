"""Cases in a few words, for titles and labels."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from bayes_sd.decisions.sentences import settings
from bayes_sd.display import number
from bayes_sd.model.measured_range import SPEED_SETTINGS

_PHRASES = {
    "model": "{}",
    "precision": "{}",
    "hardware": "{}",
    "gpus": "{} GPUs",
    "engine": "{}",
    "variant": "{}",
    "max_num_seqs": "batch cap {}",
    "kv_cache_tokens": "{} tokens of KV cache",
    "method": "{}",
    "drafter": "drafter {}",
    "drafter_params_b": "{}B drafter",
    "k": "k = {}",
    "alpha": "α = {}",
    "acceptance_length": "acceptance length {}",
    "acceptance_by_position": "acceptance {}",
    "workload": "{}",
    "input_tokens": "{} tokens in",
    "output_tokens": "{} tokens out",
    "arrivals": "{} arrivals",
    "burstiness": "burstiness {}",
    "rps": "{} requests/s",
    "concurrency": "concurrency {}",
}
_SPECIAL = {
    ("gpus", 1): "1 GPU",
    ("k", 0): "no speculation",
    ("method", "none"): "no speculation",
    ("arrivals", "closed"): "closed loop",
    ("arrivals", "poisson"): "Poisson arrivals",
    ("arrivals", "constant"): "evenly spaced arrivals",
}
DESCRIBING = tuple(_PHRASES)
_TIMINGS = {"latency": "latency", "ttft": "TTFT", "tpot": "TPOT"}
_OTHER_METRICS = {
    "speedup": ("Speedup", "latency off / on"),
    "batch": ("Running batch", "requests"),
    "capacity": ("Capacity", "requests/s"),
    "throughput": ("Throughput", "output tokens/s"),
    "cost_per_million_tokens": ("Cost", "per million output tokens"),
}


def describe(case: Mapping[str, Any], columns: Collection[str] = DESCRIBING) -> str:
    phrases: list[str] = []
    for name, phrase in _PHRASES.items():
        value = case.get(name, "")
        if name not in columns or pd.isna(value) or value == "":
            continue
        if name == "gpus" and "hardware" in columns:
            phrases[-1] = f"{value:g} × {phrases[-1]}" if value != 1 else phrases[-1]
        elif name in ("model", "drafter"):
            phrases.append(phrase.format(short_name(value)))
        else:
            text = value if isinstance(value, str) else number(round(value) if "put_" in name else value)
            phrases.append(_SPECIAL.get((name, value), phrase.format(text)))
    return ", ".join(dict.fromkeys(phrases))


def with_variants(table: pd.DataFrame, by: tuple[str, ...]) -> pd.DataFrame:
    """With a column `variant` that says each row's settings in words, if any row has some."""
    columns = [name for name in (*SPEED_SETTINGS, *by) if name in table]
    rows = table[["gpus", *columns]].iterrows() if columns else ()
    words = [", ".join(settings(row, by, short=True)) for _, row in rows]
    return table.assign(variant=[each or "default settings" for each in words]) if any(words) else table


def as_option(column: str, value: str, by: tuple[str, ...]) -> list[str]:
    """The words that give a value on the command line."""
    return ["--where", f"{column}={value}"] if column in by else [f"--{column.replace('_', '-')}", value]


def short_name(model: str) -> str:
    """Without the organisation, if it is a plain Hugging Face name."""
    organisation, _, name = model.partition("/")
    return name if name and organisation.replace("-", "").isalnum() else model


def load_label(column: str, servers: str = "") -> str:
    on = f" on {servers}" if servers else ""
    return f"Requests in flight{on}" if column == "concurrency" else f"Offered load{on} (requests/s)"


def name_and_unit(metric: str) -> tuple[str, str]:
    if metric in _OTHER_METRICS:
        return _OTHER_METRICS[metric]
    timing, _, percentile = metric.partition("_")
    return f"{percentile or 'Mean'} {_TIMINGS[timing]}", "s"


def metric_name(metric: str) -> str:
    """As it stands inside a sentence."""
    return name_and_unit(metric)[0].replace("Mean", "mean")

"""The sets `aiconfigurator` and `disaggregated`: NVIDIA's measurements that our labels vouch for."""

import csv
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from bayes_sd.files import DATA_DIR, decode, read_toml
from bayes_sd.readers.tools.inferencex import drawn_lengths

# InferenceX serves R1-0528, which the sample lists under either name of its architecture.
_RENAMED = dict.fromkeys(
    ("deepseek-ai/DeepSeek-V3", "deepseek-ai/DeepSeek-R1"), "deepseek-ai/DeepSeek-R1-0528"
)


def aiconfigurator(files: Mapping[str, bytes]) -> pd.DataFrame:
    return pd.DataFrame(
        _row(run, labels)
        | {"gpus": labels["gpus"], "data_parallel": labels["gpus"] if "dp_attention" in labels else None}
        | {"expert_parallel": 1 if float(run["moe_ep_size"]) > 1 else None}
        for run, labels in _labelled(files, _labels()["runs"])
    )


def disaggregated(files: Mapping[str, bytes]) -> pd.DataFrame:
    rows = []
    for run, labels in _labelled(files, _labels()["disaggregated"]["runs"]):
        row = _row(run, labels | {"origin": "inferencex"})
        # The sample's versions of TensorRT-LLM are those of Dynamo, which runs the pools.
        row["engine"] = f"{run['backend']} {row['date'][:7]}"
        for pool, prefix in (("prefill", "prefill_"), ("decode", "")):
            workers, layout = labels[pool].split()
            gpus = float(run[f"{pool}_tp_size"]) * float(run[f"{pool}_attention_dp_size"])
            row[f"{pool}_workers"], row[f"{prefix}gpus"] = int(workers), gpus
            row[f"{prefix}data_parallel"] = gpus if layout in ("dp", "dep") else 1
            row[f"{prefix}expert_parallel"] = int(layout in ("tep", "dep"))
        rows.append(row)
    return pd.DataFrame(rows)


def _labels() -> dict[str, Any]:
    return read_toml(DATA_DIR / "aiconfigurator-labels.toml")


def _labelled(
    files: Mapping[str, bytes], groups: list[dict[str, Any]]
) -> Iterator[tuple[dict[str, str], dict[str, Any]]]:
    """Each line of the sample that one of the groups lists, with that group's labels."""
    ((name, content),) = files.items()
    labels = {
        line: group
        for group in groups
        for first, last in re.findall(r"(\d+)-?(\d*)", group["lines"])
        for line in range(int(first), int(last or first) + 1)
    }
    for line, run in enumerate(csv.DictReader(decode(content).splitlines()), start=2):
        if line in labels:
            yield run | {"source": f"{name}#{line}"}, labels[line]


def _row(run: Mapping[str, str], labels: Mapping[str, Any]) -> dict[str, Any]:
    notes = dict(re.findall(r"(\w+)=([\d-]+)", run["silicon_data_source"]))
    row: dict[str, Any] = {
        "model": _RENAMED.get(run["model_path"], run["model_path"]),
        "precision": run["precision"] or "bf16",
        "hardware": run["system"].removesuffix("_sxm").upper(),
        "engine": f"{run['backend']} {run['backend_version']}".strip(),
        "method": "mtp" if labels["k"] else "none",
        "k": labels["k"],
        "input_tokens": float(run["isl"]),
        "output_tokens": float(run["osl"]),
        "arrivals": "closed",
        "concurrency": int(notes["silicon_concurrency"]),
        "ttft_s": float(run["silicon_ttft_ms"]) / 1000,
        "tpot_s": float(run["silicon_tpot_ms"]) / 1000,
        "origin": labels["origin"],
        "date": notes.get("measured"),
        "source": run["source"],
    }
    if labels["origin"] == "inferencex":
        row |= {"workload": "random"} | drawn_lengths(row["input_tokens"], row["output_tokens"])
    return row

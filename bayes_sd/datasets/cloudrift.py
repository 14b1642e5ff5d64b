"""The `cloudrift` set: console output of `vllm bench serve`, with the server's Compose file below it.

The registry pins only the results of a single server without speculation, each once.
"""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

import pandas as pd

from bayes_sd.datasets.printed import printed_runs
from bayes_sd.files import decode

# A part of the file's name -> the GPU. Older files name it nowhere else.
_GPUS = {
    "4090": "RTX-4090",
    "5090": "RTX-5090",
    "pro6000": "RTX-PRO-6000",
    **{name.lower(): name for name in ("L40S", "H100", "H200", "B200", "MI350X")},
}
# The RTX PRO 6000's editions differ in bandwidth and power.
_EDITIONS = {"Blackwell Max-Q": "-Max-Q", "Blackwell Server Edition": "-Server"}
# Folders are dated as 2026-03-09, or end in a month and year, as _11_2025.
_MONTH = re.compile(r"/(\d{4})-(\d\d)-|_(\d\d)_(\d{4})/")


def cloudrift(files: Mapping[str, bytes]) -> pd.DataFrame:
    rows = []
    for name, content in files.items():
        text = decode(content)
        ((row, arguments),) = printed_runs(name, text)
        gpu = next(gpu for part, gpu in _GPUS.items() if part in PurePosixPath(name).name.lower())
        rows.append(
            row
            | {
                "hardware": gpu + next((edition for sign, edition in _EDITIONS.items() if sign in text), ""),
                # An image such as `latest` names no version.
                "engine": row["engine"] if " " in row["engine"] else f"{row['engine']} {_month(name)}",
                "expert_parallel": 1 if "enable_expert_parallel" in arguments else None,
                "sweep": name.removesuffix("_benchmark.txt"),  # The harness starts a server for each result.
                "source": name,
            }
        )
    return pd.DataFrame(rows)


def _month(path: str) -> str:
    ((year, month, older_month, older_year),) = _MONTH.findall(path)
    return f"{year or older_year}-{month or older_month}"

"""A JSON file in which a harness notes how the server was started, beside that server's results."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from bayes_sd.readers.logs.scan import gpu_in
from bayes_sd.readers.logs.server_arguments import engine_name
from bayes_sd.readers.logs.server_log import names_in
from bayes_sd.readers.logs.shell_lines import ANY_FLAGS, Command, image_version, parse_command
from bayes_sd.readers.records import Contents, Record, ServerReport, known
from bayes_sd.runs.columns import column_of, snake_case

# Names that only a server's arguments have.
_SIGNS = {
    *("max_model_len", "gpu_memory_utilization", "kv_cache_dtype", "max_num_seqs", "max_num_batched_tokens"),
    *("tensor_parallel_size", "speculative_config", "enable_prefix_caching"),
}
_RESULT = re.compile(r"latency|ttft|tpot|itl|e2el|throughput")


def _flattened(data: dict[str, Any]) -> dict[str, Any]:
    """The top level, and the settings one level below it. A drafter's settings stay its own."""
    nested = (value for name, value in data.items() if isinstance(value, dict) and "spec" not in name)
    return {snake_case(name): value for part in (*nested, data) for name, value in part.items()}


def is_notes(data: dict[str, Any]) -> bool:
    flat = _flattened(data)
    has_results = any(_RESULT.search(name) or column_of(name) == "duration_s" for name in flat)
    return isinstance(flat.get("model"), str) and len(flat.keys() & _SIGNS) > 1 and not has_results


def read_notes(notes: Record, path: Path) -> Contents:
    flat = _flattened(notes.data)
    command = Command("vllm", flat)
    texts = {name: value for name, value in flat.items() if isinstance(value, str)}
    quoted = [
        flags for text in texts.values() if text.startswith("--") and (flags := parse_command("", text))
    ]
    for flags in quoted:
        command = command.amended(flags)
    # Notes that do not quote the server's flags may leave any out, so a missing one is not at its default.
    values = (command if quoted else replace(command, hidden=frozenset({ANY_FLAGS}))).server_columns()
    versions = [text for name, text in texts.items() if name.startswith("vllm_version")]
    versions += filter(None, (image_version(text) for text in texts.values() if "vllm" in text))
    hardware = gpu_in(texts.get("hardware") or texts.get("gpu_name") or texts.get("gpu") or "")
    engine = engine_name("vllm", versions[0]) if versions else None
    values |= known({"hardware": hardware or None, "engine": engine})
    served_as = names_in(flat.get("served_model_name") or flat.get("served_name"))
    return Contents(servers=[ServerReport(path, values, served_as)])

"""The arguments of `vllm serve`, as a log or a sweep records them."""

import json
from contextlib import suppress
from typing import Any

from bayes_sd.readers.records import ENGINES, Record
from bayes_sd.runs.columns import snake_case

# With any of these, a server holds only some of the engines that data_parallel_size counts.
_BALANCED_ELSEWHERE = ("data_parallel_rank", "data_parallel_external_lb", "data_parallel_hybrid_lb")


def server_arguments(arguments: dict[Any, Any]) -> dict[str, Any]:
    """Columns from `vllm serve` arguments, whose names may be dashed, dotted or nested."""
    flat = {snake_case(key): value for key, value in arguments.items()}
    config = flat.get("speculative_config")
    if isinstance(config, str):
        with suppress(ValueError, RecursionError):
            config = json.loads(config)
    if isinstance(config, dict):
        flat |= {f"speculative_config_{snake_case(key)}": value for key, value in config.items()}
    given = Record({key: value for key, value in flat.items() if isinstance(value, str | int | float)}, "")
    quantization = given.text("quantization")
    values = {
        "gpus": _gpus(given),
        ENGINES: _engines(given),
        "max_num_seqs": given.get("max_num_seqs"),
        # A quantised checkpoint runs under any dtype, so the dtype is not the precision of the weights.
        "precision": quantization if quantization == "fp8" else None,
        "method": given.text("speculative_config_method", "spec_method"),
        "drafter": given.text("speculative_config_model", "spec_model"),
        "k": given.get("speculative_config_num_speculative_tokens", "spec_tokens"),
    }
    if "speculative_config" in flat and config is None and values["k"] is None:
        values["k"] = 0
    return {name: value for name, value in values.items() if value is not None}


def _gpus(given: Record) -> Any:
    tensor, pipeline = given.get("tensor_parallel_size", "tp"), given.get("pipeline_parallel_size", "pp")
    try:
        return tensor if pipeline is None else float(tensor or 1) * float(pipeline)
    except (ValueError, OverflowError):
        return f"{tensor or 1} × {pipeline}"  # For validation to report.


def _engines(given: Record) -> Any:
    if any(given.get(name) is not None and given.get(name) is not False for name in _BALANCED_ELSEWHERE):
        return None
    return given.get("data_parallel_size", "dp")

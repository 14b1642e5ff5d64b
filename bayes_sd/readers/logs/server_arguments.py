"""A server's launch arguments as columns, whether a log, a command, a sweep or a result records them."""

import json
import re
from contextlib import suppress
from typing import Any

from bayes_sd.catalogue import model_basename
from bayes_sd.errors import InputError
from bayes_sd.readers.records import COPIES, IF_MIXTURE, ROLE, SCHEDULE, Record, known
from bayes_sd.runs.columns import (
    ENGINES,
    LOOKUP_COLUMNS,
    REJECTION,
    SOURCE_BUILD,
    canonical_value,
    snake_case,
)
from bayes_sd.runs.precision import precision_in_name

# With any of these, a server holds only some of the engines that data_parallel_size counts.
_BALANCED_ELSEWHERE = ("data_parallel_rank", "data_parallel_external_lb", "data_parallel_hybrid_lb")
# For these vLLM puts the method's name, or the target's, where a drafter's would be.
_WITHOUT_DRAFTER = ("ngram", "ngram_gpu", "suffix", "mtp")
_SGLANG_METHODS = {"nextn": "mtp", "standalone": "draft_model"}
# SGLang drafts a whole block in one step with these, so its count of steps is not k.
_SGLANG_IN_ONE_STEP = ("ngram", "dflash", "dspark")
# The defaults, which hold only where all of a server's arguments are known.
UNLESS_STATED = {"gpus": 1, "pipeline_parallel": 1, "kv_cache_dtype": "auto", "eager": False}


def server_arguments(arguments: dict[Any, Any]) -> dict[str, Any]:
    """From `vllm serve` arguments, whose names may be dashed, dotted or nested."""
    flat = {snake_case(key): value for key, value in arguments.items()}
    config = flat.get("speculative_config")
    if isinstance(config, str):
        with suppress(ValueError, RecursionError):
            config = json.loads(config)
    if isinstance(config, dict):
        flat |= {f"speculative_config_{snake_case(key)}": value for key, value in config.items()}
    if flat.get("ep") is True:  # vLLM's short form of the switch.
        flat["enable_expert_parallel"] = flat.pop("ep")
    given = _scalars(flat)
    method = given.text("speculative_config_method", "spec_method")
    method = "mtp" if method and method.endswith("_mtp") else method
    drafter = given.text("speculative_config_model", "spec_model", "speculative_model")
    is_balanced_elsewhere = any(_switch_or_value(given, name) for name in _BALANCED_ELSEWHERE)
    values = _common(given, given.text("model", "model_tag")) | {
        ENGINES: None if is_balanced_elsewhere else _ranks(given),
        ROLE: _role(flat),
        "max_num_seqs": given.get("max_num_seqs"),
        "gpu_memory_utilization": given.get("gpu_memory_utilization"),
        "max_num_batched_tokens": given.get("max_num_batched_tokens"),
        "eager": _switch(given, "enforce_eager"),
        "prefix_caching": _switch(given, "enable_prefix_caching"),
        "method": method,
        "drafter": None if method in _WITHOUT_DRAFTER and drafter in _no_drafter(given, method) else drafter,
        "k": given.get("speculative_config_num_speculative_tokens", "spec_tokens", "num_speculative_tokens"),
        "parallel_drafting": _switch(given, "speculative_config_parallel_drafting") or None,
    }
    if "speculative_config" in flat and config is None and values["k"] is None:
        values["k"] = 0
    if ranks := _ranks(given):
        values[IF_MIXTURE + "data_parallel"] = ranks
        values[IF_MIXTURE + "gpus"] = _product(values["gpus"], ranks)
    return known(values | _drafting(flat))


def _drafting(flat: dict[str, Any]) -> dict[str, Any]:
    """The settings of speculation that change what a run measures."""
    config = Record({name.removeprefix("speculative_config_"): value for name, value in flat.items()}, "")
    # vLLM reports a window of 0 for drafters that have none.
    values = {name: _scalars(config.data).get(name) or None for name in LOOKUP_COLUMNS}
    if tiers := config.get("num_speculative_tokens_per_batch_size"):
        values[SCHEDULE] = tiers if isinstance(tiers, str) else json.dumps(tiers, default=str)
    if config.get(REJECTION) == "synthetic":
        values[REJECTION] = "synthetic"
        with suppress(InputError):
            rates = config.numbers("synthetic_acceptance_rates")
            stated = config.number("synthetic_acceptance_length")
            values["synthetic_acceptance_length"] = 1 + sum(rates) if rates else stated
    return values


def _role(flat: dict[str, Any]) -> str | None:
    """A server with kv_both may be either, or may only keep its cache elsewhere."""
    transfer = str(flat.get("kv_transfer_config") or flat.get("kv_transfer_config_kv_role"))
    return "prefill" if "kv_producer" in transfer else "decode" if "kv_consumer" in transfer else None


def engine_name(family: str, version: str, month: str = "") -> str:
    """A build from source has no version to go by, so it is named by its month if that is known."""
    if SOURCE_BUILD.fullmatch(version):
        built = re.search(r"\.d(20\d\d)(\d\d)\d\d$", version)
        return f"{family} {f'{built[1]}-{built[2]}' if built else month}".strip()
    return f"{family} {version.partition('+')[0]}".strip()


def sglang_arguments(arguments: dict[Any, Any]) -> dict[str, Any]:
    """Only these fields are taken: the launch arguments also hold the API key."""
    given = _scalars({snake_case(key): value for key, value in arguments.items()})
    model, drafter = given.text("model_path", "model"), given.text("speculative_draft_model_path")
    no_cache = _switch(given, "disable_radix_cache")
    values = _common(given, model) | {
        "max_num_seqs": given.get("max_running_requests"),
        "kv_cache_tokens": given.get("max_total_num_tokens"),
        "eager": _switch(given, "disable_cuda_graph"),
        "prefix_caching": None if no_cache is None else not no_cache,
    }
    if (mode := given.text("disaggregation_mode")) in ("prefill", "decode"):
        values[ROLE] = mode
    if not _switch(given, "enable_dp_attention"):
        values[COPIES] = _ranks(given)
    elif ranks := _ranks(given):
        # The ranks then share one copy of the model on tp_size GPUs, and the limit on requests.
        values[IF_MIXTURE + "data_parallel"] = ranks
        with suppress(ValueError, ArithmeticError):
            values[IF_MIXTURE + "max_num_seqs"] = max(float(str(values["max_num_seqs"])) // float(ranks), 1)
    algorithm = (given.text("speculative_algorithm", "speculative_algo") or "").lower()
    if not algorithm:
        return known(values | {"k": 0 if "speculative_algorithm" in arguments else None})
    # NEXTN is reported as EAGLE, with the target as its own drafter.
    own_head = algorithm in ("eagle", "nextn") and drafter in (None, model)
    # For a tree of drafts, k is its depth. The verified tokens include the one that the target always adds.
    k = given.get("speculative_num_steps")
    if algorithm in _SGLANG_IN_ONE_STEP:
        verified = str(given.get("speculative_num_draft_tokens"))
        k = float(verified) - 1 if verified.isdecimal() else None
    method = "mtp" if own_head else _SGLANG_METHODS.get(algorithm, algorithm)
    return known(values | {"method": method, "drafter": None if own_head else drafter, "k": k})


def _scalars(flat: dict[str, Any]) -> Record:
    kept = {key: value for key, value in flat.items() if isinstance(value, str | int | float)}
    return Record(kept, "")


def _common(given: Record, model: str | None) -> dict[str, Any]:
    tensor = given.get("tensor_parallel_size", "tp_size", "tp")
    pipeline = given.get("pipeline_parallel_size", "pp_size", "pp")
    context = given.get("max_model_len", "max_seq_len", "context_length")
    has_ep_size = str(given.get("ep_size", "expert_parallel_size", "ep") or 1) not in ("1", "1.0")
    has_ep_switch = _switch(given, "enable_expert_parallel") or _switch(given, "enable_ep_moe")
    return {
        "precision": _precision(given, model),
        "gpus": tensor if pipeline is None else _product(tensor, pipeline),
        "expert_parallel": has_ep_size or has_ep_switch or None,
        "pipeline_parallel": pipeline,
        "kv_cache_dtype": given.text("kv_cache_dtype", "cache_dtype"),
        "max_model_len": None if str(context) in ("-1", "auto") else context,
    }


def _product(one: Any, other: Any) -> float | str:
    try:
        return float(one or 1) * float(other)
    except (ValueError, OverflowError):
        return f"{one or 1} × {other}"  # For validation to report.


def _precision(given: Record, model: str | None) -> str | None:
    named, quantization = precision_in_name(model or ""), given.text("quantization", "q")
    # A method such as gptq or compressed-tensors leaves the width to the checkpoint.
    if quantization and named in ("", "bf16", "fp16"):
        return precision_in_name(quantization) or None
    return named or None


def unquantised_precision(dtype: str | None) -> str | None:
    """Where a server states that there is no quantisation, its dtype is the precision of the weights."""
    return canonical_value("precision", dtype.removeprefix("torch.")) if dtype else None


def _no_drafter(given: Record, method: str | None) -> set[str | None]:
    model = given.text("model", "model_tag")
    return {method, "ngram", "[ngram]", model, model and model_basename(model)}


def _switch(given: Record, name: str) -> bool | None:
    if given.get(f"no_{name}") is True:
        return False
    value = given.get(name)
    return None if value is None else str(value).lower() in ("true", "1", "1.0", "yes")


def _switch_or_value(given: Record, name: str) -> bool:
    return given.get(name) is not None and given.get(name) is not False


def _ranks(given: Record) -> Any:
    count = given.get("data_parallel_size", "dp_size", "dp")
    return None if str(count) == "1" else count

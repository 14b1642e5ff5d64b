"""Why vLLM would not start a server, or would not take a request."""

import re
from typing import NamedTuple

from bayes_sd.catalogue import LLM
from bayes_sd.servers.memory import TILE
from bayes_sd.servers.spec import SELF_DRAFTING, ServerSpec, bits_of, format_of
from bayes_sd.servers.versions import CUDA_13_FROM, SPLIT_TILES_FROM, Version, has_method

# NVIDIA's compute capability that vLLM's kernels for each format need.
_LEAST_CAPABILITY = {"fp4": 8.0, "fp8": 7.5, "int4": 7.5, "int8": 7.5, "w8a8": 7.5, "w4a8": 9.0}
# And that which its attention backends need, as of 0.35.
_FOR_CUDA_13, _FOR_FP8_CACHE, _FOR_LATENT_FP8_CACHE, _FOR_SPARSE_LATENT = 7.5, 8.0, 8.9, 9.0
# Their activations overflow it.
_NOT_IN_FP16 = ("Gemma-2-", "Gemma-3-")
SGLANG_METHODS = ("eagle", "eagle3", "mtp", "draft_model", "ngram", "dflash", "dspark")
# The speculators library ends a checkpoint's name with its method. SGLang translates only its DSpark.
_SPECULATORS_FORMAT = re.compile(r"(?i)\.(eagle3?|peagle|dflash2?)(/|$)")


class Refusal(NamedTuple):
    cause: str  # "memory", "context", "parallelism", "precision", "speculation" or "settings"
    reason: str
    place: str = ""  # the servers that `reason` names, if it may hold for others too


def refusal_of_model(server: ServerSpec) -> Refusal | None:
    """What the model's shape and the GPU rule out."""
    llm, stages = server.llm, server.pipeline_parallel
    if server.gpus % stages:
        return Refusal("parallelism", f"{server.gpus} GPUs do not divide into {stages} pipeline stages")
    if reason := _illegal_layout(server):
        return Refusal("parallelism", reason)
    if llm.layers and stages > llm.layers:
        return Refusal("parallelism", f"{llm.name} has too few layers for {stages} pipeline stages")
    if reason := _undivided(server, server.llm):
        return Refusal("parallelism", reason, f"{server.tensor_parallel} GPUs")
    capability = server.gpu.compute_capability if server.gpu else None
    if capability and capability < _LEAST_CAPABILITY.get(format_of(server.precision), 0):
        return Refusal(
            "precision",
            f"vLLM cannot run {server.precision} weights on the {server.hardware}",
            server.hardware,
        )
    if (
        llm.name.startswith(_NOT_IN_FP16)
        and server.precision != "fp32"
        and (server.lacks_bf16 or server.precision == "fp16")
    ):
        return Refusal("precision", f"vLLM cannot run {llm.name} in fp16, the 16-bit format of this server")
    if server.max_num_seqs and server.max_num_seqs > server.token_budget:
        reason = f"max_num_seqs {server.max_num_seqs} is above max_num_batched_tokens {server.token_budget}"
        return Refusal("settings", reason)
    return refusal_of_model(prefill) if (prefill := server.prefill_worker) else None


def _illegal_layout(server: ServerSpec) -> str | None:
    llm, prefill = server.llm, server.prefill_worker
    if server.gpus % (server.data_parallel * server.pipeline_parallel):
        return f"{server.gpus} GPUs do not divide into {server.data_parallel} data-parallel ranks"
    if llm.active_params_b >= llm.params_b and server.expert_parallel:
        return f"{llm.name} has no experts, which expert parallelism needs"
    if llm.active_params_b >= llm.params_b and server.data_parallel > 1:
        return f"{llm.name} has no experts, so its data-parallel ranks would be replicas: give --replicas"
    if server.expert_parallel and llm.experts and server.expert_gpus > llm.experts:
        return f"{llm.name} has too few experts for each of {server.expert_gpus} GPUs to hold one"
    if not server.expert_parallel and (llm.expert_size or 0) % server.expert_gpus:
        return f"the experts of {llm.name} cannot be sliced {server.expert_gpus} ways"
    sizes = sorted((server.tensor_parallel, prefill.tensor_parallel)) if prefill else (1, 1)
    if sizes[1] % sizes[0]:
        return f"a cache cannot be sent between tensor-parallel sizes of {sizes[0]} and {sizes[1]}"
    return None


def refusal_of_drafter(server: ServerSpec) -> Refusal | None:
    llm, drafter = server.llm, server.speculation
    if drafter is None:
        return None
    if drafter.is_mtp and not drafter.checkpoint and llm.mtp_layers == 0:
        return Refusal("speculation", f"{llm.name} has no MTP head, which {drafter.method} needs")
    if drafter.method in SELF_DRAFTING and llm.heads and "zaya" not in server.checkpoint.lower():
        return Refusal("speculation", f"{drafter.method} needs a ZAYA checkpoint, which {llm.name} is not")
    if (prefill := server.prefill_worker) and (found := refusal_of_drafter(prefill)):
        return found
    if drafter.llm is None:
        return None
    if None not in (llm.vocabulary, drafter.llm.vocabulary) and llm.vocabulary != drafter.llm.vocabulary:
        return Refusal("speculation", f"{drafter.llm.name} has another vocabulary than {llm.name}")
    reason = _undivided(server, drafter.llm)  # A draft model is split over the GPUs as its target is.
    return Refusal("speculation", reason, f"{server.tensor_parallel} GPUs") if reason else None


def refusal_of_length(server: ServerSpec, tokens: float) -> Refusal | None:
    """For a request of this many tokens, prompt and output together."""
    drafter, limits = server.speculation, {f"the context of {server.llm.name}": server.model_context}
    if server.max_model_len and server.model_context and server.max_model_len > server.model_context:
        reason = f"is above the context of {server.llm.name}, {server.model_context:,}"
        return Refusal("context", f"max_model_len {server.max_model_len:,} {reason}")
    if drafter and drafter.llm:
        limits[f"the context of the drafter {drafter.llm.name}"] = drafter.llm.context_of(drafter.checkpoint)
    for name, limit in (limits | {"max_model_len": server.max_model_len}).items():
        if limit and tokens > limit:
            return Refusal("context", f"a request of {tokens:,.0f} tokens is longer than {name}, {limit:,}")
    return None


def refusal_of_sglang(server: ServerSpec) -> Refusal | None:
    """The speculation that SGLang 1.0.1 cannot run."""
    if not (drafter := server.speculation) or not server.k:
        return None
    if not drafter.is_mtp and drafter.method not in SGLANG_METHODS:
        reason = f"SGLang has no {drafter.method}, only {', '.join(SGLANG_METHODS)}"
    elif not sglang_loads(drafter.checkpoint):
        reason = f"SGLang cannot load {drafter.checkpoint}, which is in the speculators format"
    elif server.pipeline_parallel > 1:
        reason = "SGLang cannot speculate across pipeline stages"
    else:
        return None
    return Refusal("speculation", reason)


def sglang_loads(drafter: str) -> bool:
    return not _SPECULATORS_FORMAT.search(drafter)


def refusal_of_version(server: ServerSpec, version: Version) -> Refusal | None:
    release, llm = f"vLLM {version[0]}.{version[1]}", server.llm
    if server.family == "sglang" and (found := refusal_of_sglang(server)):
        return found
    if (prefill := server.prefill_worker) and (found := refusal_of_version(prefill, version)):
        return found
    if server.speculation and not has_method(version, server.speculation.method):
        return Refusal("speculation", f"{release} cannot run {server.speculation.method}")
    if (drafter := server.speculation) and drafter.vllm_from and version < drafter.vllm_from:
        first = ".".join(map(str, drafter.vllm_from))
        return Refusal(
            "speculation", f"{drafter.checkpoint or 'mtp'} is known to load only from vLLM {first}"
        )
    # Publishers' own FP8 checkpoints have a scale for each tile.
    is_tiled = bits_of(server.precision) == 8 and llm.precision == server.own_precision == "fp8"
    slices = 1 if server.expert_parallel else server.expert_gpus
    if is_tiled and version < SPLIT_TILES_FROM and (llm.expert_size or 0) % (TILE * slices):
        reason = f"{release} cannot split the FP8 experts of {llm.name} over {slices} GPUs"
        return Refusal("parallelism", reason)
    return _refusal_of_gpu(server, version, release)


def _refusal_of_gpu(server: ServerSpec, version: Version, release: str) -> Refusal | None:
    llm, place = server.llm, server.hardware
    if not server.gpu or not (capability := server.gpu.compute_capability):
        return None
    if version >= CUDA_13_FROM and capability < _FOR_CUDA_13:
        reason = f"{release} is not built for the {place}, as releases to 0.19 were (see --vllm-version)"
    elif llm.latent and llm.index_bytes_per_token and capability < _FOR_SPARSE_LATENT:
        reason = f"vLLM cannot run the sparse attention of {llm.name} on the {place}"
    elif server.fp8_cache and capability < (_FOR_LATENT_FP8_CACHE if llm.latent else _FOR_FP8_CACHE):
        reason = f"vLLM cannot keep an FP8 cache for {llm.name} on the {place}"
    else:
        return None
    return Refusal("precision", reason, place)


def _undivided(server: ServerSpec, llm: LLM) -> str | None:
    split = server.tensor_parallel
    if llm.heads and llm.heads % split:
        return f"the {llm.heads} attention heads of {llm.name} do not divide among {split} GPUs"
    for heads in filter(None, (llm.kv_heads, llm.window_kv_heads)):
        if heads % split and split % heads:
            return f"the {heads} KV heads of {llm.name} can be neither split nor copied over {split} GPUs"
    return None

"""A server's weights and cache on one GPU, from its description."""

import math

from bayes_sd.catalogue import LLM, model_basename
from bayes_sd.servers import memory
from bayes_sd.servers.memory import BYTES_PER_WEIGHT, CacheShape
from bayes_sd.servers.spec import ServerSpec, Speculation, bits_of, format_of, own_precision
from bayes_sd.servers.versions import (
    HYBRID_PREFIXES_FROM,
    KEEPS_RESUME_STATE_FROM,
    LOGS_CONCURRENCY_FROM,
    NEWEST,
    likely_version,
)

# Llama-3.1-8B's, from which those of a model outside the catalogue are scaled.
_TYPICAL_PARAMS_B, _TYPICAL_KV_BYTES, _TYPICAL_LAYERS = 8.0, 131_072, 32
_KV_EXPONENT, _LAYERS_EXPONENT, _FEWEST_LAYERS = 0.4, 0.3, 16.0
# Attention and embeddings are outside the experts, even if the published sizes are too rounded to show it.
_MOST_IN_EXPERTS = 0.995
# Sparse latent attention keeps its rotary part at 16 bits and adds scales: 656 bytes in place of 1,152.
_SPARSE_LATENT_FP8_SHARE = 656 / 1152
# The tokens in a block of the cache. A hybrid's block is the multiple of this that holds a state.
_GPU_BLOCK, _CPU_BLOCK = 16, 128


def usual_layers(params_b: float) -> float:
    return max(_TYPICAL_LAYERS * (params_b / _TYPICAL_PARAMS_B) ** _LAYERS_EXPONENT, _FEWEST_LAYERS)


def layers_of(llm: LLM) -> float:
    return llm.layers or usual_layers(llm.params_b)


def expert_share(llm: LLM) -> float:
    """Of the routed experts, for each token; 0 in a dense model."""
    if not llm.experts or not llm.experts_per_token or llm.experts_per_token >= llm.experts:
        return 0.0
    return llm.experts_per_token / llm.experts


def routed_params_b(llm: LLM) -> float:
    if not (share := expert_share(llm)):
        return 0.0
    return min((llm.params_b - llm.active_params_b) / (1 - share), _MOST_IN_EXPERTS * llm.params_b)


def weight_bytes(server: ServerSpec) -> float:
    """The target's and the drafter's."""
    target = _weights(server) / server.pipeline_parallel
    drafter = server.speculation
    if drafter is None:
        return target
    if drafter.is_mtp and not drafter.checkpoint:
        # One more layer like the target's, with all its experts.
        return target * (1 + (server.llm.mtp_layers or 1) / layers_of(server.llm))
    if not drafter.whole_model and model_basename(drafter.checkpoint) == model_basename(server.checkpoint):
        # It ships inside the target, in layers like the target's.
        return target * (1 + drafter.layers / layers_of(server.llm))
    bits = bits_of(own_precision(drafter.checkpoint, drafter.llm)) if drafter.whole_model else 16
    # It sits on the last stage of a pipeline, and the fullest GPU decides the cache's size.
    return target + drafter.params * BYTES_PER_WEIGHT[bits] / server.tensor_parallel


def _weights(server: ServerSpec) -> float:
    llm, precision, tensor_parallel = server.llm, server.precision, server.tensor_parallel
    bits, routed = bits_of(precision), routed_params_b(llm)
    narrow, wide = BYTES_PER_WEIGHT[bits], BYTES_PER_WEIGHT[max(bits, 16)]
    # FP4 checkpoints of mixtures, and those that were trained at 4 bits, quantise only the experts.
    only_experts = (
        routed
        and bits == 4
        and (format_of(precision) == "fp4" or bits_of(llm.precision_of(server.checkpoint)) == 4)
    )
    rest = wide if only_experts else narrow
    if bits == 4 and llm.expert_size:
        narrow *= memory.tile_padding(llm.expert_size / (1 if server.expert_parallel else server.expert_gpus))
    kept = min(llm.unquantised_params_b + (llm.recurrent_params_b if bits == 4 else 0), llm.params_b - routed)
    split = (llm.params_b - routed - kept) * rest + (kept + llm.extra_params_b) * wide
    dense = (split + llm.copied_params_b * rest * (tensor_parallel - 1)) / tensor_parallel
    return 1e9 * (dense + routed * narrow * _share_of_experts(server))


def _share_of_experts(server: ServerSpec) -> float:
    """On the fullest GPU. Where whole experts do not divide evenly, the first GPUs take one more."""
    if server.expert_parallel and (experts := server.llm.experts):
        return math.ceil(experts / server.expert_gpus) / experts
    return 1 / server.expert_gpus


def cache_shape(server: ServerSpec, *, padded: bool = True) -> CacheShape:
    """On a GPU of one rank, with the drafter's layers. Padding takes memory, but no step reads it."""
    llm, drafter = server.llm, server.speculation
    shape = _shape(llm, server, padded=padded)
    if drafter is None or not drafter.params:
        return shape
    return shape._replace(growing=shape.growing + _drafter_bytes_per_token(drafter, server))


def _drafter_bytes_per_token(drafter: Speculation, server: ServerSpec) -> float:
    llm, stages = server.llm, server.pipeline_parallel
    target = _shape(llm, server, padded=False)
    if not drafter.whole_model:
        # A head's layers are like the target's full ones.
        return stages * drafter.layers * target.growing / (llm.full_layers or layers_of(llm))
    if drafter.llm and drafter.llm.kv_bytes_per_token:
        return stages * _shape(drafter.llm, server, padded=False).per_token
    return stages * target.per_token * (drafter.params / 1e9 / llm.active_params_b) ** _KV_EXPONENT


def _shape(llm: LLM, server: ServerSpec, *, padded: bool) -> CacheShape:
    width = max(bits_of(server.precision), 16) / 16
    if server.fp8_cache:
        width = _SPARSE_LATENT_FP8_SHARE if llm.latent and llm.index_bytes_per_token else 0.5
    kv_bytes = llm.kv_bytes_per_token or (
        _TYPICAL_KV_BYTES * (llm.active_params_b / _TYPICAL_PARAMS_B) ** _KV_EXPONENT
    )
    split, stages = server.tensor_parallel, server.pipeline_parallel
    # An index has one head, so every GPU holds all of it.
    growing = kv_bytes * width * memory.share_of_heads(llm.kv_heads, split) + llm.index_bytes_per_token
    windowed = llm.window_bytes_per_token * width
    windowed *= memory.share_of_heads(llm.window_kv_heads or llm.kv_heads, split)
    full = llm.full_layers or 0
    if padded and full and llm.window_layers:
        filled = memory.padded_layers(full, llm.window_layers)
        growing, windowed = growing * filled[0] / full, windowed * filled[1] / llm.window_layers
    state, blocks = llm.state_bytes / split, 1
    if full and llm.recurrent_layers:
        filled = memory.padded_layers(full, llm.recurrent_layers)
        state *= filled[1] / llm.recurrent_layers if padded else 1
        blocks = max(filled) // min(filled)
    version = likely_version(server.engine)
    caches, keeps = (
        bool(state) and version >= first for first in (HYBRID_PREFIXES_FROM, KEEPS_RESUME_STATE_FROM)
    )
    return CacheShape(growing / stages, windowed / stages, llm.window, state / stages, blocks, caches, keeps)


def logged_tokens(server: ServerSpec, cache: float) -> float:
    """The "KV cache size" that vLLM logs for a cache of this many bytes on each GPU."""
    shape, length = cache_shape(server), server.max_model_len or server.model_context
    if (
        not length
        or (server.version or NEWEST) < LOGS_CONCURRENCY_FROM
        or not (shape.windowed or shape.state)
    ):
        # A recurrent group of layers is counted as if it held tokens too.
        return cache / (shape.per_token * (1 + shape.state_blocks if shape.state else 1))
    block = _block_bytes(server, shape)
    tokens = block / shape.growing
    # A window need not start where a block does.
    windowed = math.ceil(min(shape.window + server.tokens_in_flight, length) / tokens) + 1
    states = (1 + server.k + shape.caches_state) * shape.state_blocks if shape.state else 0
    needed = (math.ceil(length / tokens) + states) * block + windowed * tokens * shape.windowed
    return cache / needed * length


def _block_bytes(server: ServerSpec, shape: CacheShape) -> float:
    least = (_GPU_BLOCK if server.gpu else _CPU_BLOCK) * shape.growing
    return max(math.ceil(shape.block_bytes / least), 1) * least


def state_blocks(server: ServerSpec, cache: float) -> float:
    """How many blocks a hybrid model's cache has. Any other model has no such limit."""
    shape = cache_shape(server)
    return math.floor(cache / _block_bytes(server, shape)) if shape.state else math.inf

"""A setup in the physical terms that `law.step` takes."""

from bayes_sd.law.step import Serving
from bayes_sd.model.setups import Setup, excess_square
from bayes_sd.servers import footprint
from bayes_sd.servers.memory import request_bytes
from bayes_sd.servers.spec import bits_of
from bayes_sd.servers.versions import NEWEST

_PCIE_GB_S, _NETWORK_GB_S = 25.0, 50.0
# The compute capability, Ampere's and Ada's, on which vLLM chooses FlashAttention 2.
_FLASH_ATTENTION_2 = 8
# From this release a look-up that finds nothing is padded to k drafts, which are verified.
_LOOKUPS_PADDED_FROM = (0, 35)
_LOOKUP_HITS = 0.5  # the share of steps with a draft, before that
_WIDE_BYTES = 2
# FLOPs for each head and pair of tokens. Latent attention decodes against its latent, and prefills expanded.
_LATENT_DECODING, _LATENT_PREFILLING = 2176, 640
# A sparse model's index scores every token of the context, with 64 heads at 8 bits: FLOPs for each of its
# bytes.
_INDEX_FLOPS = 64


def serving_of(setup: Setup, token_budget: float = 0.0, *, prefilling: bool = False) -> Serving:
    """`token_budget` is what the deployment's runs needed, if that is more than the setup's own.

    With separate pools it describes a decode worker, or else the one that is `prefilling`.
    """
    target, drafter = setup.deployment, setup.drafter
    worker = setup.server.prefill_worker if prefilling else None
    server = worker or setup.server
    llm, gpu, bits = server.llm, server.gpu, bits_of(server.precision)
    routed = 1e9 * footprint.routed_params_b(llm)
    dense, per_weight = 1e9 * llm.params_b - routed, target.weight_bytes / (1e9 * llm.params_b)
    # A 4-bit mixture often has only its experts quantised.
    kept_wide = dense if routed and bits == 4 else min(1e9 * llm.unquantised_params_b, dense)
    linked = bool(gpu and gpu.link_gb_s)
    link = (gpu.link_gb_s if server.gpus <= gpu.nvlink_domain else _NETWORK_GB_S) if gpu and linked else None
    kind, shape = drafter.traits.kind if drafter else "", target.cache_read
    is_padded = server.family == "vllm" and ((server.version or NEWEST) >= _LOOKUPS_PADDED_FROM)
    # A long prompt has more tokens, and each attends to more. Uncached tokens attend to the cached ones too.
    prompt = (setup.input_tokens + excess_square(setup.input_tokens_sd, setup.input_tokens)) * (
        1 + setup.hits
    )
    context, index = setup.mean_length, llm.index_bytes_per_token / server.pipeline_parallel
    attended = min(context, llm.sparse_tokens or context)
    cache = (shape.growing - index) * attended + index * context + shape.windowed * min(context, shape.window)
    return Serving(
        bandwidth=target.bandwidth,
        peak=target.peak,
        wide_peak=1e12 * gpu.tflops["bf16"] if gpu else target.peak,
        link=1e9 * (link or _PCIE_GB_S),
        pcie=not linked,
        tensor_parallel=server.tensor_parallel,
        data_parallel=server.data_parallel,
        pipeline_parallel=server.pipeline_parallel,
        expert_parallel=server.expert_parallel,
        # A CPU has no graphs to lose.
        graph_tokens=server.cuda_graph_tokens if gpu or server.eager else 1e9,
        token_budget=max(server.token_budget, token_budget),
        has_knee=gpu is not None,
        unsplit=bool(gpu and int(gpu.compute_capability or 0) == _FLASH_ATTENTION_2),
        layers=target.layers,
        recurrent_layers=llm.recurrent_layers,
        width=target.width,
        latent=llm.latent,
        sparse=llm.sparse_tokens > 0,
        converts=target.converts_weights,
        dense_params=dense,
        dense_bytes=dense * per_weight,
        wide_bytes=kept_wide * max(_WIDE_BYTES - per_weight, 0.0),
        expert_params=routed * target.expert_share,
        expert_bytes=routed * per_weight,
        expert_share=target.expert_share,
        experts_per_token=(llm.experts_per_token or 0) * bool(routed),
        has_drafter=drafter is not None,
        k=setup.k,
        verified=setup.k * (_LOOKUP_HITS if kind == "lookup" and not is_padded else 1.0),
        passes=setup.passes * (kind == "sequential"),
        block_passes=kind == "parallel",
        drafter_params=drafter.params if drafter else 0.0,
        drafter_layers=drafter.layers if drafter else 0.0,
        drafter_share=drafter.prefill_share if drafter else 0.0,
        uncached=setup.uncached,
        prompt_flops=_attention_flops(setup, prompt / 2, _LATENT_PREFILLING),
        context=context,
        cache_bytes=cache * server.pipeline_parallel,
        cache_flops=_attention_flops(setup, context, _LATENT_DECODING),
        state_bytes=shape.state * server.pipeline_parallel,
        sent_bytes=request_bytes(footprint.cache_shape(worker), setup.input_tokens) if worker else 0.0,
    )


def _attention_flops(setup: Setup, context: float, latent: float) -> float:
    """For one token that attends to so many, over all layers and heads."""
    target = setup.deployment
    llm = target.server.llm
    full = llm.full_layers or target.layers - llm.window_layers - llm.recurrent_layers
    if llm.latent and llm.heads:
        for_each = latent * llm.heads
    elif llm.heads and llm.kv_heads and llm.kv_bytes_per_token:
        # Each head multiplies by a key and a value, which a cached head holds in as many bytes as that takes
        # FLOPs.
        for_each = llm.heads / llm.kv_heads * llm.kv_bytes_per_token / full
    else:
        for_each = 4 * target.width
    pairs = full * min(context, llm.sparse_tokens or context) + llm.window_layers * min(context, llm.window)
    return for_each * pairs + _INDEX_FLOPS * llm.index_bytes_per_token * context

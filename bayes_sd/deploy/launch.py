"""The settings that a server needs, beyond those that were asked for, to start as it was priced."""

import math
import re
from dataclasses import dataclass, replace

from bayes_sd.servers import footprint, memory
from bayes_sd.servers.spec import ServerSpec, bits_of, format_of
from bayes_sd.servers.versions import (
    BLOCKS_UNRESERVED_FROM,
    GRAPHS_PROFILED_FROM,
    LEAST_MEMORY_SHARE,
    ONLINE_FP8_STREAMS_FROM,
    Version,
    defaults_of,
    graph_tokens,
)

DRAFTER_PLACEHOLDER = "YOUR_DRAFTER"
# They read the target's hidden states, which only some of vLLM's models pass between pipeline stages.
_READ_HIDDEN_STATES = ("eagle3", "p_eagle", "dflash", "dspark")
_DTYPES = {"fp16": "float16", "fp32": "float32"}
# The context that a model outside the catalogue may have.
_USUAL_CONTEXT = 131_072
# Wider graphs would take much of the cache, and a step of this size is bound by its arithmetic anyway.
_WIDEST_GRAPH, _GRAPH_STEP = 2048, 256


@dataclass(frozen=True)
class LaunchPlan:
    """`server` has every limit that the command must set."""

    server: ServerSpec
    version: Version
    quantises: bool  # to FP8, from 16-bit weights, on loading
    needs_checkpoint: bool  # the named one has another precision, and vLLM cannot convert it
    fits_length: bool  # the model's context is not known, and may be more than the cache holds
    graph_tokens: int | None = None  # where CUDA graphs have to be wider than the default
    prefill: "LaunchPlan | None" = None  # of a prefill worker; this one is then a decode worker's

    @property
    def pools(self) -> list[tuple[str, int, "LaunchPlan"]]:
        """Each pool's name, its workers and their plan. An ordinary replica has one, without a name."""
        if not (self.prefill and (pools := self.server.pools)):
            return [("", 1, self)]
        return [("prefill", pools.prefill_workers, self.prefill), ("decode", pools.decode_workers, self)]

    @property
    def trusts_remote_code(self) -> bool:
        return self.server.needs_remote_code(self.version)

    @property
    def model(self) -> str:
        model = placeholder_for(self.server.precision) if self.needs_checkpoint else self.server.checkpoint
        # Only a folder's name can start with a dash, and an engine would take it for an option.
        return f"./{model}" if model.startswith("-") else model

    @property
    def dtype(self) -> str | None:
        """None where the checkpoint's own will do."""
        server = self.server
        if server.precision in _DTYPES:
            return _DTYPES[server.precision]
        if server.lacks_bf16:
            return "float16"
        is_converted = server.own_precision in _DTYPES and bits_of(server.precision) == 16
        return "bfloat16" if is_converted else None

    @property
    def drafts_across_stages(self) -> bool:
        drafter = self.server.speculation
        return bool(drafter and drafter.method in _READ_HIDDEN_STATES and self.server.pipeline_parallel > 1)


def plan_launch(
    server: ServerSpec,
    version: Version,
    *,
    share: float,
    cache: float,
    longest: float,
    mean_length: float,
    was_served: bool,
) -> LaunchPlan:
    """`share` is the memory share that was priced, and `cache` the bytes on each GPU that it surely leaves.

    `longest` is the longest request to allow for, and `mean_length` that of one which is decoding.
    `was_served` says that runs used this very checkpoint.
    """
    defaults = defaults_of(version, server.gpu)
    # Where the priced engine is not known, the command must not count on a newer release's larger share.
    usual = min(each.gpu_memory_utilization or LEAST_MEMORY_SHARE for each in (defaults, server.defaults))
    if server.gpu and not server.gpu_memory_utilization and share > usual:
        server = replace(server, gpu_memory_utilization=share)
    if server.token_budget > server.defaults.max_num_batched_tokens:
        server = replace(server, max_num_batched_tokens=server.token_budget)
    most = min(footprint.state_blocks(server, cache), server.token_budget)
    if not server.max_num_seqs and most < defaults.max_num_seqs:
        server = replace(server, max_num_seqs=max(int(most), 1))
    if server.speculation and server.speculation.drafts_block and version < BLOCKS_UNRESERVED_FROM:
        server = _with_room_for_blocks(server, server.max_num_seqs or defaults.max_num_seqs)
    held, context = _longest_request(server, cache), server.model_context
    if context and held < context and not server.max_model_len:
        server = replace(server, max_model_len=min(_round_length(server, cache, longest), context))

    own, wanted = server.own_precision, server.precision
    matches = format_of(own) == format_of(wanted) or min(bits_of(own), bits_of(wanted)) >= 16
    # Runs outrank a name, unless the catalogue knows that name for 16-bit weights.
    matches = matches or (was_served and (bits_of(own) < 16 or not server.llm.heads))
    quantises = not matches and format_of(wanted) == "fp8" and bits_of(own) == 16
    if quantises and version < ONLINE_FP8_STREAMS_FROM and server.gpu and not was_served:
        quantises = footprint.weight_bytes(replace(server, precision=own)) < share * server.gpu.usable_bytes
    fits_length = not context and not server.max_model_len and held < _USUAL_CONTEXT
    graphs = _wider_graphs(server, version, cache, mean_length)
    return LaunchPlan(server, version, quantises, not matches and not quantises, fits_length, graphs)


def with_prefill(decode: LaunchPlan, prefill: LaunchPlan) -> LaunchPlan:
    """A request passes through both pools, so both get the shorter limit on its length."""
    length = min(filter(None, (decode.server.max_model_len, prefill.server.max_model_len)), default=None)
    decode, prefill = (
        replace(each, server=replace(each.server, max_model_len=length)) for each in (decode, prefill)
    )
    return replace(decode, prefill=prefill)


def _wider_graphs(server: ServerSpec, version: Version, cache: float, mean_length: float) -> int | None:
    """Drafts multiply a step's tokens, so that a batch which the cache holds would lose its graphs."""
    if (
        not (server.gpu and server.k)
        or server.eager
        or server.is_prefill_worker
        or version < GRAPHS_PROFILED_FROM
    ):
        return None
    held = cache / memory.request_bytes(footprint.cache_shape(server), mean_length, server.k)
    requests = min(held, server.max_num_seqs or server.defaults.max_num_seqs)
    tokens = min(
        math.ceil(requests * (server.k + 1) / _GRAPH_STEP) * _GRAPH_STEP, server.token_budget, _WIDEST_GRAPH
    )
    return tokens if tokens > graph_tokens(version, server.gpu, server.llm) else None


def _with_room_for_blocks(server: ServerSpec, requests: int) -> ServerSpec:
    """vLLM refuses to start if nothing is left of the budget. This leaves the one that was priced."""
    budget, reserved = server.token_budget, server.k - 1
    if requests * reserved < budget:
        return server
    requests = max(budget // (server.k + 1), 1)
    return replace(server, max_num_seqs=requests, max_num_batched_tokens=budget + requests * reserved)


def _longest_request(server: ServerSpec, cache: float) -> float:
    return memory.longest_request(footprint.cache_shape(server), cache, server.k, server.tokens_in_flight)


def _round_length(server: ServerSpec, cache: float, longest: float) -> int:
    """The largest power of two that fits, or if requests need more, all that does."""
    # Some releases and drafters keep every token in windowed layers too.
    shape = footprint.cache_shape(server)._replace(window=math.inf)
    cautious = (cache - memory.admitted_bytes(shape, 0, server.k, 0)) / shape.per_token
    for room in (cautious, _longest_request(server, cache)):
        if room >= 1 and (rounded := 2 ** int(math.log2(room))) >= longest:
            return int(rounded)
    return max(int(room + 1e-3), 1)


def placeholder_for(precision: str) -> str:
    return f"YOUR_{re.sub(r'[^A-Z0-9]+', '_', precision.upper())}_CHECKPOINT"

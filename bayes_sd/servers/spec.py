"""Everything that decides how one server is started."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from bayes_sd.catalogue import GPU, LLM, model_basename
from bayes_sd.catalogue.entries import GPUS_IN_A_NODE
from bayes_sd.runs.precision import precision_in_name
from bayes_sd.servers.versions import (
    BLACKWELL_FP8_CACHE_FROM,
    FIXED_CACHE_SHARE,
    Defaults,
    Version,
    defaults_of,
    engine_family,
    graph_tokens,
    likely_version,
    parse_version,
    sglang_graph_requests,
    version_in,
)

# NVIDIA's quantised Llama checkpoints declare an FP8 cache, and so do those named "…-FP8-KV".
_DECLARES_FP8_CACHE = re.compile(r"nvidia(/|--)llama.*fp[48]|fp8[-_]kv|kv[-_]?(cache[-_]?)?fp8")
_BF16_CAPABILITY = 8.0
# A diffusion checkpoint drafts for itself with these.
SELF_DRAFTING = ("single_forward", "double_forward")


@dataclass(frozen=True)
class Speculation:
    method: str
    k: int
    checkpoint: str = ""  # blank if it is not known, or not needed
    params: float = 0.0  # 0 for a method that only looks drafts up
    whole_model: bool = False  # a language model of its own, and not a head on the target
    llm: LLM | None = None  # of a whole model in the catalogue
    stated_layers: int | None = None  # of a head
    vllm_from: Version | None = None  # the first release that is known to load it
    drafts_block: bool = False  # by the catalogue, all k in one pass
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None

    @property
    def layers(self) -> int:
        """Of a head. Most of those that draft a block by diffusion have five."""
        return self.stated_layers or (5 if self.method in ("dflash", "dspark", "dfly") else 1)

    @property
    def is_mtp(self) -> bool:
        return self.method.endswith("mtp")

    @property
    def lacks_checkpoint(self) -> bool:
        """Whether it has weights apart from the target's, and nobody has named them."""
        return self.params > 0 and not (self.is_mtp or self.checkpoint or self.method in SELF_DRAFTING)


@dataclass(frozen=True)
class Pools:
    """Separate prefill and decode workers. The last three fields describe one prefill worker."""

    prefill_workers: int
    decode_workers: int
    prefill_gpus: int
    prefill_data_parallel: int = 1
    prefill_expert_parallel: bool = False

    def gpus(self, decode_gpus: int) -> int:
        return self.decode_workers * decode_gpus + self.prefill_workers * self.prefill_gpus


@dataclass(frozen=True)
class ServerSpec:
    """One replica or, with `pools`, one of its decode workers. None stands for the engine's default.

    Each data-parallel rank has its own scheduler and cache, so the limits and the budget are for one rank.
    """

    checkpoint: str
    llm: LLM  # outside the catalogue, only its sizes are known
    precision: str
    hardware: str
    gpu: GPU | None
    engine: str = ""
    gpus: int = 1
    pipeline_parallel: int = 1
    fp8_cache: bool = False
    eager: bool = False
    gpu_memory_utilization: float | None = None
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    speculation: Speculation | None = None
    data_parallel: int = 1  # attention ranks, which share one copy of the routed experts
    expert_parallel: bool = False  # each GPU holds whole experts, and not a slice of every one
    pools: Pools | None = None
    is_prefill_worker: bool = False

    @property
    def tensor_parallel(self) -> int:
        return max(self.gpus // (self.data_parallel * self.pipeline_parallel), 1)

    @property
    def expert_gpus(self) -> int:
        """Those that share one layer's routed experts."""
        return self.tensor_parallel * self.data_parallel

    @property
    def prefill_worker(self) -> "ServerSpec | None":
        if (pools := self.pools) is None:
            return None
        return replace(
            self,
            gpus=pools.prefill_gpus,
            pipeline_parallel=1,
            data_parallel=pools.prefill_data_parallel,
            expert_parallel=pools.prefill_expert_parallel,
            pools=None,
            is_prefill_worker=True,
            max_num_batched_tokens=None,
            max_num_seqs=None,
            # A drafter with weights has a cache, which must be filled and sent with the target's.
            speculation=self.speculation if self.speculation and self.speculation.params else None,
        )

    @property
    def nodes(self) -> int:
        """The fewest that take equal shares of a worker, each of whole ranks or of a part of one."""
        most, rank = self.gpu.node_gpus if self.gpu else GPUS_IN_A_NODE, self.gpus // self.data_parallel or 1
        shares = range(min(most, self.gpus), 0, -1)
        return self.gpus // next(n for n in shares if not self.gpus % n and not (n % rank and rank % n))

    @property
    def replica_gpus(self) -> int:
        """Those of both pools."""
        return self.pools.gpus(self.gpus) if self.pools else self.gpus

    @property
    def k(self) -> int:
        return self.speculation.k if self.speculation else 0

    @property
    def version(self) -> Version | None:
        return version_in(self.engine)

    @cached_property
    def defaults(self) -> Defaults:
        usual = defaults_of(self.version, self.gpu)
        if usual.gpu_memory_utilization and (self.pools or self.is_prefill_worker):
            return usual._replace(gpu_memory_utilization=min(usual.gpu_memory_utilization, FIXED_CACHE_SHARE))
        return usual

    @property
    def token_budget(self) -> int:
        """A `max_num_seqs` above the default needs a budget that lets so many requests decode."""
        raised = self.max_num_seqs if (self.max_num_seqs or 0) > self.defaults.max_num_seqs else None
        usual = max(self.defaults.max_num_batched_tokens, (raised or 0) * (self.k + 1))
        return self.max_num_batched_tokens or usual

    @property
    def family(self) -> str:
        """Of its engine, such as "vllm" or "sglang"."""
        return engine_family(self.engine)

    @property
    def cuda_graph_tokens(self) -> int:
        """The most tokens of one rank's step that run under CUDA graphs. A larger step runs eagerly."""
        if self.eager:
            return 0
        if self.family == "sglang":
            return (self.max_num_seqs or sglang_graph_requests(self.gpu, self.tensor_parallel)) * (self.k + 1)
        return graph_tokens(likely_version(self.engine), self.gpu, self.llm)

    @property
    def tokens_in_flight(self) -> int:
        """Each stage runs a step. On a GPU, asynchronous scheduling prepares one while another runs."""
        return self.token_budget * max(self.pipeline_parallel, 2 if self.gpu else 1)

    @property
    def model_context(self) -> int | None:
        return self.llm.context_of(self.checkpoint)

    @property
    def lacks_bf16(self) -> bool:
        capability = self.gpu.compute_capability if self.gpu else None
        return capability is not None and capability < _BF16_CAPABILITY

    @property
    def has_fp8_cache_anyway(self) -> bool:
        """Whether `--kv-cache-dtype auto` gives one."""
        is_chosen = (
            self.llm.fp8_cache_on_blackwell
            and bool(self.gpu and self.gpu.is_data_centre_blackwell)
            and self.family == "vllm"
            and likely_version(self.engine) >= BLACKWELL_FP8_CACHE_FROM
        )
        return is_chosen or declares_fp8_cache(self.checkpoint, self.llm)

    def needs_remote_code(self, version: Version) -> bool:
        native_from = parse_version(self.llm.native_from or None)
        return self.llm.remote_code and not (native_from and version >= native_from)

    @property
    def own_precision(self) -> str:
        return own_precision(self.checkpoint, self.llm)


def own_precision(checkpoint: str, llm: LLM | None) -> str:
    """What a checkpoint's weights are stored in."""
    return precision_in_name(checkpoint) or (llm.precision_of(checkpoint) if llm else "bf16")


def declares_fp8_cache(checkpoint: str, llm: LLM) -> bool:
    """`--kv-cache-dtype auto` follows the checkpoint."""
    name = model_basename(checkpoint).lower()
    # A folder hides its publisher, but an id from another publisher is another checkpoint.
    listed = (each.lower() for each in llm.fp8_cache_checkpoints)
    is_id = re.fullmatch(r"\w[\w.-]*/[^/]+", checkpoint)
    is_listed = checkpoint.lower() in listed if is_id else name in map(model_basename, listed)
    return llm.kv_cache_dtype == "fp8" or is_listed or bool(_DECLARES_FP8_CACHE.search(checkpoint.lower()))


def bits_of(precision: str) -> int:
    found = re.search(r"32|16|8|4", precision)
    if found:
        return int(found[0])
    return 4 if re.search("awq|gptq", precision) else 16


def format_of(precision: str) -> str:
    """One spelling for the precisions that name the same checkpoint, such as nvfp4 and fp4."""
    return precision_in_name(precision) or precision


def checkpoint_for(name: str, llm: LLM | None) -> str:
    """A bare name such as Llama-3.1-8B stands for the publisher's checkpoint, if it says nothing else."""
    if llm is None or name != model_basename(name) or not llm.checkpoint:
        return name
    return llm.checkpoint if is_short_for(name, llm.checkpoint) else name


def is_short_for(name: str, checkpoint: str) -> bool:
    """Whether every word of the name is in the checkpoint's."""
    short, whole = (
        re.findall(r"[a-z]+|\d+(?:\.\d+)?", model_basename(text).lower()) for text in (name, checkpoint)
    )
    return set(short) <= set(whole)

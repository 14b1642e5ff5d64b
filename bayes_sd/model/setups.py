"""What a row describes, in physical terms: a deployment, its drafter and its requests."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.catalogue import Catalogue, DrafterEntry
from bayes_sd.law.rounds import alpha_for_length, geometric
from bayes_sd.law.tails import LEVELS, PERCENTILES, Spread
from bayes_sd.model.catalogued import as_catalogued, entry_for
from bayes_sd.model.headroom import default_share
from bayes_sd.model.priors import Method, Priors
from bayes_sd.model.resizing import UsualSizes
from bayes_sd.runs.columns import LAYOUT_COLUMNS, LOOKUP_COLUMNS, POOL_COLUMNS, TEXT_COLUMNS
from bayes_sd.servers import footprint
from bayes_sd.servers.memory import CacheShape, request_bytes
from bayes_sd.servers.rows import describe_server, non_default_settings
from bayes_sd.servers.spec import ServerSpec, Speculation, bits_of, checkpoint_for

DEPLOYMENT_COLUMNS = (
    *("model", "precision", "hardware", "gpus", "engine"),
    *("params_b", "active_params_b", "experts", "experts_per_token", "kv_bytes_per_token"),
    *("kv_cache_dtype", "eager", "pipeline_parallel", "max_num_batched_tokens"),
    *(*LAYOUT_COLUMNS, *POOL_COLUMNS),
)
DRAFTER_COLUMNS = ("method", "drafter", "drafter_params_b")
_WORKER_COUNTS = ("prefill_workers", "decode_workers")
_SETUP_COLUMNS = (
    *("alpha", "acceptance_length", "acceptance_by_position", "workload"),
    *("input_tokens", "output_tokens", "output_tokens_sd", "max_num_seqs", "kv_cache_tokens"),
    *("gpu_memory_utilization", "max_model_len", "max_num_batched_tokens"),
    *("input_tokens_sd", "prefix_hit_rate", "input_tokens_shape", "output_tokens_shape"),
    *LOOKUP_COLUMNS,
)
# What a step reads for each parameter. Quantised checkpoints keep scales and the output layer wider.
_BYTES_READ = {32: 4.0, 16: 2.0, 8: 1.03, 4: 0.56}
# A drafter of no stated size has at least this share of the target's parameters.
_SMALLEST_DRAFTER = 1e-3
# A transformer layer has about this many parameters for each square of its width.
_PARAMS_PER_WIDTH_SQUARED = 12
_TYPICAL_TOKENS_PER_ROUND = 2
_GAMMA_CVS = np.linspace(0, 3, 61)
_GAMMA_P99 = Spread(_GAMMA_CVS).ratio(LEVELS[99])


@dataclass(frozen=True)
class Deployment:
    model: str
    precision: str
    hardware: str
    gpus: int
    engine: str
    active_params: float
    layers: float
    weight_bytes: float  # read in a pass that touches every expert
    expert_bytes: float  # the part of weight_bytes that sits in routed experts
    converts_weights: bool  # they are quantised to a format that the GPU cannot compute in
    expert_share: float  # of the experts, for each token; 0 in a dense model
    kv_is_guess: bool
    bandwidth: float  # bytes/s of one GPU
    peak: float  # FLOP/s of one GPU
    memory_bytes: float | None  # of one GPU; None outside the catalogue
    memory_share: float  # where a row does not give gpu_memory_utilization
    cache_read: CacheShape
    # Without what only sizes the cache, which `Setup.server` adds.
    server: ServerSpec = field(compare=False, repr=False)
    resized: str = ""  # its sizes, where they are not the model's usual ones
    # (column, value) of each setting that changes speed and is not at its default.
    variant: tuple[tuple[str, str], ...] = ()
    # The same of the counts of prefill and decode workers. They change no worker's costs, so they make no
    # variant.
    workers: tuple[tuple[str, str], ...] = ()

    @property
    def prefill_ranks(self) -> int:
        """Those that prefill side by side in a separate pool, or 0 without one."""
        pools = self.server.pools
        return pools.prefill_workers * pools.prefill_data_parallel if pools else 0

    @property
    def width(self) -> float:
        """About the size of a token's hidden state."""
        return math.sqrt(self.active_params / (_PARAMS_PER_WIDTH_SQUARED * self.layers))

    @cached_property
    def stack(self) -> str:
        return f"{self.model} {self.precision} on {self.hardware}"

    @cached_property
    def base_label(self) -> str:
        """What its variants have in common."""
        return ", ".join(filter(None, (f"{self.stack} x{self.gpus}", self.engine, self.resized)))

    @cached_property
    def label(self) -> str:
        return self.base_label + "".join(f", {column}={value}" for column, value in self.variant)


@dataclass(frozen=True)
class Drafter:
    deployment: Deployment
    method: str
    name: str
    traits: Method
    params: float
    layers: float
    speculation: Speculation = field(compare=False, repr=False)  # at k = 0
    resized: str = ""  # its size, where that is not the usual one for its name
    entry: DrafterEntry | None = field(default=None, compare=False, repr=False)

    @property
    def weight_bytes(self) -> float:
        return 2 * self.params

    @cached_property
    def title(self) -> str:
        return " ".join(filter(None, (self.method, self.name, self.resized)))

    @cached_property
    def label(self) -> str:
        return f"{self.deployment.label}, {self.title}"

    @property
    def prefill_share(self) -> float:
        """The drafter reads the prompt too: this much of the target's work."""
        target = self.deployment
        return self.params / target.active_params if self.traits.whole_model else self.layers / target.layers


@dataclass(frozen=True)
class Setup:
    """Everything in a row but its load and its results. NaN means not given."""

    deployment: Deployment
    drafter: Drafter | None
    k: int
    alpha: float
    acceptance_length: float
    acceptance_by_position: str
    workload: str
    input_tokens: float
    output_tokens: float
    output_tokens_sd: float
    max_num_seqs: float
    kv_cache_tokens: float
    gpu_memory_utilization: float
    max_model_len: float
    max_num_batched_tokens: float
    input_tokens_sd: float
    prefix_hit_rate: float
    input_tokens_shape: str
    output_tokens_shape: str
    checkpoint: str
    prompt_lookup_min: float = math.nan
    prompt_lookup_max: float = math.nan
    longest_request: float = 0.0  # in tokens, where a decision knows of one

    @cached_property
    def server(self) -> ServerSpec:
        counts: dict[str, Any] = {
            name: int(value) if (value := getattr(self, name)) > 0 else None
            for name in ("max_model_len", "max_num_batched_tokens", "max_num_seqs", *LOOKUP_COLUMNS)
        }
        window = {name: counts.pop(name) for name in LOOKUP_COLUMNS}
        return replace(
            self.deployment.server,
            checkpoint=self.checkpoint,
            gpu_memory_utilization=self.gpu_memory_utilization if self.gpu_memory_utilization > 0 else None,
            speculation=replace(self.drafter.speculation, k=self.k, **window) if self.drafter else None,
            **counts,
        )

    @property
    def request_tokens(self) -> float:
        return self.input_tokens + self.output_tokens

    @property
    def mean_length(self) -> float:
        """Of a request while it decodes. Long answers stay for longer, and so count for more."""
        return (
            self.input_tokens
            + (self.output_tokens + excess_square(self.output_tokens_sd, self.output_tokens)) / 2
        )

    @property
    def hits(self) -> float:
        return self.prefix_hit_rate if self.prefix_hit_rate > 0 else 0.0

    def with_hits(self, hits: float) -> "Setup":
        return replace(self, prefix_hit_rate=hits) if hits > 0 else self

    @property
    def uncached(self) -> float:
        """The prompt tokens that are prefilled. The last one always is, for its logits."""
        return max(self.input_tokens * (1 - self.hits), min(self.input_tokens, 1.0))

    @cached_property
    def prompt_shape(self) -> np.ndarray:
        """Each of `tails.PERCENTILES` of the uncached prompt over its mean, or NaN."""
        return _shape(self.input_tokens_shape)

    @cached_property
    def output_shape(self) -> np.ndarray:
        return _shape(self.output_tokens_shape)

    @property
    def prompt_cv(self) -> float:
        """Of the uncached part. Where hits make it more uneven than the whole, only its shape shows that."""
        whole, by_shape = self.input_tokens_sd / self.input_tokens, _cv_by(self.prompt_shape)
        return float(np.fmax(whole, by_shape)) if self.hits or math.isnan(whole) else whole

    @property
    def stays_in_step(self) -> bool:
        """Whether its requests are known to take equally many rounds."""
        return self.output_tokens_sd < 1 and self.k == 0

    @property
    def output_cv(self) -> float:
        return (
            self.output_tokens_sd / self.output_tokens
            if self.output_tokens_sd >= 0
            else _cv_by(self.output_shape)
        )

    @property
    def rough_rounds(self) -> float:
        """For what cannot wait for a fit."""
        survival = self.stated_survival()
        return self.decoded / (_TYPICAL_TOKENS_PER_ROUND if survival is None else 1 + float(survival.sum()))

    @property
    def context(self) -> float:
        """The cache that a step reads for a request, in tokens. Windows cut it, and a state adds to it."""
        shape = self.deployment.cache_read
        if not (shape.windowed or shape.state):
            return self.mean_length
        return request_bytes(shape, self.mean_length, self.k) / shape.per_token

    @property
    def decoded(self) -> float:
        """Prefill emits the first token."""
        return max(self.output_tokens - 1, 0.0)

    @property
    def passes(self) -> int:
        return max(self.k, 1) if self.drafter else 0

    @property
    def prompt_work(self) -> float:
        """Uncached tokens, weighted for the drafter's prefill and for attention, to the cached ones too."""
        drafting = self.drafter.prefill_share if self.drafter else 0.0
        attended = (self.input_tokens + excess_square(self.input_tokens_sd, self.input_tokens)) * (
            1 + self.hits
        )
        attention = attended / (_PARAMS_PER_WIDTH_SQUARED * self.deployment.width)
        return self.uncached * (1 + attention) * (1 + drafting)

    @property
    def looks_up(self) -> bool:
        return self.drafter is not None and self.drafter.traits.kind == "lookup"

    @property
    def fixed_length(self) -> bool:
        return self.output_tokens_sd < 1

    @property
    def drafter_group(self) -> str:
        """A drafter with its target, on any server."""
        assert self.drafter is not None
        return f"{self.deployment.model}, {self.drafter.title}"

    @property
    def acceptance_group(self) -> str:
        return self.drafter_group + (f", {self.workload}" if self.workload else "")

    @property
    def teaches_acceptance(self) -> bool:
        """As a run. An `alpha` was forced or assumed, and teaches nothing."""
        return self.k > 0 and (self.acceptance_is_measured or math.isnan(self.alpha))

    @property
    def request_label(self) -> str:
        """Rows with one label send about the same requests."""
        prompt, output = (
            2 ** round(math.log2(max(tokens, 1))) for tokens in (self.input_tokens, self.output_tokens)
        )
        cached = f", {share:g} cached" if (share := round(self.hits, 1)) else ""
        return f"{self.workload} about {prompt} in, {output} out{cached}".strip()

    @cached_property
    def server_label(self) -> str:
        return f"{(self.drafter or self.deployment).label}, k {self.k}"

    @cached_property
    def label(self) -> str:
        """Rows with one label are the same server under about the same requests."""
        forced = "" if math.isnan(self.alpha) else f", alpha {self.alpha:g}"
        workers = "".join(f", {column}={value}" for column, value in self.deployment.workers)
        return f"{self.server_label}{workers}{forced}, {self.request_label}"

    def sweep_label(self, sweep: str) -> str:
        """Of the server start that a row belongs to, given its `sweep` cell."""
        return f"{self.deployment.label}, {sweep}" if sweep else self.label

    def stated_survival(self) -> np.ndarray | None:
        """Acceptance by position as the row gives it, or None if it has to be inferred."""
        if self.k == 0:
            return np.zeros(0)
        positions = np.array(self.acceptance_by_position.split(), dtype=float)
        if len(positions) >= self.k:
            return positions[: self.k]
        if not math.isnan(self.acceptance_length):
            return geometric(alpha_for_length(self.acceptance_length, self.k), self.k)
        return None if math.isnan(self.alpha) else geometric(self.alpha, self.k)

    @property
    def acceptance_is_measured(self) -> bool:
        return self.k > 0 and (bool(self.acceptance_by_position) or not math.isnan(self.acceptance_length))


def excess_square(sd: float, mean: float) -> float:
    """How far the mean square over the mean lies above the mean."""
    return sd**2 / mean if sd > 0 else 0.0


def _shape(cell: str) -> np.ndarray:
    return np.array(cell.split() or ["nan"] * len(PERCENTILES), dtype=float)


def _cv_by(shape: np.ndarray) -> float:
    """That of the gamma distribution with this p99."""
    return float(np.interp(shape[-1], _GAMMA_P99, _GAMMA_CVS))


def setups_of(
    rows: pd.DataFrame,
    catalogue: Catalogue,
    priors: Priors,
    by: tuple[str, ...] = (),
    fitted: pd.DataFrame | None = None,
) -> list[Setup]:
    """One for each row of a validated table. Equal rows share one object.

    `fitted` are the runs of the fit that the rows are put to, if they are not those runs themselves.
    """
    described, usual = (*DEPLOYMENT_COLUMNS, *by), UsualSizes(rows if fitted is None else fitted, catalogue)

    @cache
    def deployment(*values: Any) -> tuple[Deployment, str]:
        row = dict(zip(described, values, strict=True))
        server, resized = usual.of_target(describe_server(row, catalogue))
        own = tuple((column, row[column]) for column in by if row[column])
        target = _deployment(server, priors, resized, non_default_settings(server) + own)
        return target, checkpoint_for(row["model"], server.llm)

    @cache
    def drafter(target: Deployment, method: str, name: str, params_b: float) -> Drafter | None:
        if method == "none":
            return None
        return _drafter(
            target, method, name, *usual.of_drafter(target.model, method, name, params_b), catalogue, priors
        )

    @cache
    def setup(*values: Any) -> Setup:
        first, second = len(described), len(described) + len(DRAFTER_COLUMNS)
        target, checkpoint = deployment(*values[:first])
        rest = dict(zip(_SETUP_COLUMNS, values[second + 1 :], strict=True))
        return Setup(
            target, drafter(target, *values[first:second]), int(values[second]), **rest, checkpoint=checkpoint
        )

    # NaN equals nothing, but one NaN object is its own cache key.
    columns = (*described, *DRAFTER_COLUMNS, "k", *_SETUP_COLUMNS)
    cells = [[value if value == value else math.nan for value in rows[name].tolist()] for name in columns]
    return [setup(*values) for values in zip(*cells, strict=True)]


def plain_setup(
    target: Deployment, input_tokens: float, output_tokens: float, drafter: Drafter | None = None
) -> Setup:
    """With even lengths, k = 0, and nothing else stated."""
    blanks: dict[str, Any] = {name: "" if name in TEXT_COLUMNS else math.nan for name in _SETUP_COLUMNS}
    blanks |= {"input_tokens": input_tokens, "output_tokens": output_tokens}
    blanks["max_num_batched_tokens"] = target.server.max_num_batched_tokens or math.nan
    return Setup(target, drafter, 0, **blanks, checkpoint=target.server.checkpoint)


def typical_setups(setups: Sequence[Setup]) -> dict[str, Setup]:
    """Each deployment, then each drafter, at the deployment's median lengths: where its costs are quoted."""
    lengths = pd.DataFrame([(setup.input_tokens, setup.output_tokens) for setup in setups])
    medians = lengths.groupby([setup.deployment.label for setup in setups]).quantile(0.5, "lower").round(1)
    owners = {setup.deployment.label: (setup.deployment, None) for setup in setups} | {
        setup.drafter.label: (setup.deployment, setup.drafter) for setup in setups if setup.drafter
    }
    return {
        label: plain_setup(target, medians.at[target.label, 0], medians.at[target.label, 1], drafter)
        for label, (target, drafter) in owners.items()
    }


def _deployment(
    server: ServerSpec, priors: Priors, resized: str, variant: tuple[tuple[str, str], ...]
) -> Deployment:
    llm, gpu, bits = server.llm, server.gpu, bits_of(server.precision)
    routed, shape = footprint.routed_params_b(llm), footprint.cache_shape(server, padded=False)
    # Weight-only formats, and those that the GPU lacks, compute in 16 bits.
    native = re.search(r"fp[48]|(?<=a)8", server.precision)
    arithmetic = f"fp{native[0][-1]}" if native and gpu and f"fp{native[0][-1]}" in gpu.tflops else "bf16"
    if gpu is None:
        tflops, bandwidth = (priors.median(f"unknown_hardware.{rate}") for rate in ("tflops", "bandwidth"))
    else:
        tflops, bandwidth = gpu.tflops[arithmetic], gpu.bandwidth_gb_s
    read = 1e9 * _BYTES_READ[bits]
    return Deployment(
        model=llm.name,
        precision=server.precision,
        hardware=server.hardware,
        gpus=server.gpus,
        engine=server.engine,
        active_params=llm.active_params_b * 1e9,
        layers=footprint.layers_of(llm),
        weight_bytes=llm.params_b * read,
        expert_bytes=routed * read,
        converts_weights=bits < 16 and arithmetic == "bf16",
        expert_share=footprint.expert_share(llm) if routed > 0 else 0.0,
        kv_is_guess=not llm.kv_bytes_per_token,
        bandwidth=bandwidth * 1e9,
        peak=tflops * 1e12,
        memory_bytes=gpu.usable_bytes if gpu else None,
        memory_share=default_share(server, priors),
        cache_read=shape,
        server=server,
        resized=resized,
        variant=tuple(one for one in variant if one[0] not in _WORKER_COUNTS),
        workers=tuple(one for one in variant if one[0] in _WORKER_COUNTS),
    )


def _drafter(
    target: Deployment,
    method: str,
    name: str,
    params_b: float,
    resized: str,
    catalogue: Catalogue,
    priors: Priors,
) -> Drafter:
    traits = priors.method(method)
    if traits.kind == "lookup":
        return Drafter(target, method, name, traits, 0.0, 0.0, Speculation(method, 0))
    entry = entry_for(catalogue, target.model, method, name)
    params_b = params_b or (entry and entry.params_b) or 0.0
    params = params_b * 1e9 if params_b > 0 else max(traits.size, _SMALLEST_DRAFTER) * target.active_params
    llm = catalogue.llm(name) if name else None
    # SGLang names the target as the drafter of its own MTP head.
    is_own_head = method.endswith("mtp") and target.model in (name, llm and llm.name)
    llm = llm if traits.whole_model else None
    checkpoint = "" if is_own_head else checkpoint_for(name, llm)
    speculation = as_catalogued(Speculation(method, 0, checkpoint, params, traits.whole_model, llm), entry)
    whole = (llm and llm.layers) or footprint.usual_layers(params / 1e9)
    layers = whole if traits.whole_model else float(speculation.layers)
    return Drafter(target, method, name, traits, params, layers, speculation, resized, entry)

"""What one engine step should take on given hardware, split into the law's costs.

A matrix product takes the longer of reading its weights and multiplying by them. Below that knee further
tokens are nearly free, and above it they cost their full price. That is why speculation's gain falls with
load. The constants are the `[cost]` and `[physics]` entries of models/priors.toml.
"""

from typing import Any, NamedTuple

import numpy as np

from bayes_sd.law.latency import Array, Costs

_FLOPS_PER_WEIGHT = 2
_BYTES_PER_ACTIVATION = 2
_TINY = 1e-12
_HARDLY_ANY = 1e-6  # other requests, so that a lone one is the limit of few


class Serving(NamedTuple):
    """A server and its requests in physical terms. A field is a number, or one for each run."""

    # One GPU, and the layout.
    bandwidth: Array  # bytes/s
    peak: Array  # FLOP/s in the format that the weights are multiplied in
    wide_peak: Array  # FLOP/s at 16 bits
    link: Array  # bytes/s to the other GPUs
    pcie: Array
    tensor_parallel: Array
    data_parallel: Array
    pipeline_parallel: Array
    expert_parallel: Array
    graph_tokens: Array  # the most in a step under CUDA graphs
    token_budget: Array
    has_knee: Array  # whether it is known where the hardware turns from memory-bound to compute-bound
    unsplit: Array  # its attention kernel does not split the context when it verifies drafts
    # The model.
    layers: Array
    recurrent_layers: Array
    width: Array
    latent: Array
    sparse: Array  # each token chooses the part of the cache that it attends to
    converts: Array  # its weights are widened before they are multiplied
    dense_params: Array
    dense_bytes: Array
    wide_bytes: (
        Array  # more than `dense_bytes`, for the weights that a quantised checkpoint leaves at 16 bits
    )
    expert_params: Array  # of the routed experts, for one token
    expert_bytes: Array  # of all of them
    expert_share: Array
    experts_per_token: Array
    # The drafter.
    has_drafter: Array
    k: Array
    verified: Array  # drafts in a step: k, unless a look-up that finds nothing drafts nothing
    passes: Array  # of a sequential drafter in a round
    block_passes: Array  # 1 for a drafter that proposes all k at once
    drafter_params: Array
    drafter_layers: Array
    drafter_share: Array  # of the target's work on a token of the prompt or the context
    # A request.
    uncached: Array  # prompt tokens to prefill
    prompt_flops: Array  # of attention, for each of those
    context: Array  # mean tokens held while it decodes
    cache_bytes: Array  # that a step reads for it on each GPU of its rank
    cache_flops: Array  # of attention over that cache, for one token
    state_bytes: Array  # of its recurrent layers, on each GPU
    sent_bytes: Array  # of its cache, by each GPU of a prefill worker to the decode pool


class Step:
    """`constants` has a namespace for each section of the priors. `batch` is the requests in the replica."""

    def __init__(self, constants: Any, serving: Serving) -> None:
        self._c, self._s = constants, serving
        physics, s = constants.physics, serving
        self._knee = np.where(s.has_knee, physics.knee, 1.0)
        self._flop = physics.matmul * np.where(s.converts, physics.converted, 1.0) / s.peak
        verify = constants.c1_verify
        layer = (
            verify.overhead
            + verify.routing * (s.expert_share > 0)
            + verify.latent * s.latent
            + np.log2(s.tensor_parallel) * np.where(s.pcie, verify.network_pcie, verify.network)
            + verify.all_to_all * (s.data_parallel > 1)
            + verify.eager * (s.graph_tokens == 0)
        )
        attention = constants.c2_prompt.attention * s.prompt_flops / (s.wide_peak * s.tensor_parallel)
        self._prompt_token = attention + constants.c2_prompt.overhead
        self._overhead = verify.step + s.layers * layer + s.recurrent_layers * verify.recurrent

    def costs(self, batch: Array, rounds: Array) -> Costs:
        """The seconds that a request loses to each cost: in all for prefill, and else in one round."""
        c, s = self._c, self._s
        # The stages of a pipeline each work on a part of the batch.
        stepping = np.maximum(batch / s.pipeline_parallel, 1.0)
        requests, width = _busiest(stepping, s.data_parallel, c.physics.imbalance), 1 + s.verified
        tokens, routed = requests * width, stepping * width
        lone, decoding, verifying = self._dense(1.0), self._dense(requests), self._dense(tokens)
        experts = self._experts(routed)
        reading, attending = self._attention(1.0), self._attention(width)
        busy = self._overhead + verifying + experts + requests * attending
        launching = self._launching(tokens, busy)

        def prefill(chunk: Array, all_chunks: Array) -> Array:
            """What a rank's chunk of prompt adds to a step that decodes anyway."""
            added = self._dense(tokens + chunk) - verifying + self._experts(routed + all_chunks) - experts
            added = added + chunk * self._prompt_token
            return (added + self._launching(tokens + chunk, busy + added)) * (1 + s.drafter_share)

        # Prompts that meet in one step share its read of the weights, and different ranks prefill side by
        # side.
        others, chunks = stepping - 1 + _HARDLY_ANY, np.maximum(s.uncached / s.token_budget, 1.0)
        steps, on_a_rank = (
            -(rounds + 1) * np.expm1(-others * chunks / (rounds + 1) / ranks)
            for ranks in (1, s.data_parallel)
        )
        prompts = others * s.uncached
        prompt = steps / others * prefill(prompts / s.data_parallel / on_a_rank, prompts / steps)

        drafting = s.passes * (self._drafter(requests) - self._drafter(1.0))
        drafting += s.block_passes * (self._drafter(requests * np.maximum(s.k, 1)) - self._drafter(1.0))
        handover = (s.sent_bytes > 0) * c.c1_prefill.handover + s.sent_bytes * c.c1_prefill.transfer
        for_each_token = c.c1_context.layers + c.c1_context.unsplit * s.unsplit
        return Costs(
            c1_prefill=c.c1_prefill.overhead + handover + self._overhead + lone + self._experts(1.0),
            c2_prompt=stepping * prompt,
            c1_verify=self._overhead + lone + launching,
            c1_expert=experts,
            c2_decode=decoding - lone + requests * c.c2_decode.overhead,
            c2_context=requests * reading,
            c1_round=s.has_drafter * c.c1_round.overhead + s.block_passes * self._drafter_pass(),
            c1_draft=s.passes * self._drafter_pass() + s.k * c.c1_draft.token,
            c2_round=s.has_drafter * requests * c.c2_round.overhead,
            c2_draft=verifying - decoding + drafting + requests * s.verified * c.c2_draft.overhead,
            c1_context=(s.k > 0) * for_each_token * s.context * (s.layers - s.recurrent_layers),
            c2_draft_context=requests
            * (attending - reading + (s.passes + s.block_passes) * s.drafter_share * reading),
        )

    def prefill_only(self) -> Array:
        """The seconds for which a prompt holds one rank of a busy worker that does nothing else."""
        s = self._s
        step = self._overhead + self._dense(s.token_budget) + self._experts(s.token_budget * s.data_parallel)
        step = step + s.token_budget * self._prompt_token
        step = step + self._launching(s.token_budget, step)
        return step * (1 + s.drafter_share) * s.uncached / s.token_budget / s.pipeline_parallel

    def _dense(self, tokens: Array) -> Array:
        """The weights that every token uses, and the hidden state's way through layers and GPUs."""
        c, s = self._c, self._s
        read = c.c1_verify.memory * (s.dense_bytes + c.c1_verify.wide * s.wide_bytes) / s.bandwidth
        compute = _FLOPS_PER_WEIGHT * s.dense_params * tokens * self._flop
        state = _BYTES_PER_ACTIVATION * s.width * s.layers * tokens
        # Two all-reduces in a layer, in each of which a GPU sends nearly twice the state.
        sent = 4 * (1 - 1 / s.tensor_parallel) * c.physics.link
        moving = state * (c.physics.states / s.bandwidth + sent / s.link)
        return _roofline(read, compute, self._knee) / s.tensor_parallel + moving

    def _experts(self, tokens: Array) -> Array:
        """The routed experts see the tokens of all ranks."""
        c, s = self._c.c1_expert, self._s
        gpus, chosen = s.tensor_parallel * s.data_parallel, s.experts_per_token
        touched = 1 - (1 - s.expert_share) ** tokens**c.skew
        # With whole experts on each GPU, the step waits for the GPU that has most of those touched.
        count = np.maximum(touched * chosen / (s.expert_share + _TINY), 1.0)
        uneven = np.where(s.expert_parallel, _busiest(count, gpus, c.imbalance) * gpus / count, 1.0)
        read = c.memory * uneven * touched * s.expert_bytes / s.bandwidth
        compute = c.compute * _FLOPS_PER_WEIGHT * s.expert_params * tokens * self._flop
        state = _BYTES_PER_ACTIVATION * s.width * s.layers * tokens
        sent = 2 * np.minimum(chosen, s.data_parallel - 1) * c.all_to_all
        moving = state * (c.states * chosen / s.bandwidth + sent / s.link)
        return (s.expert_share > 0) * (_roofline(read, compute, c.knee) + moving) / gpus

    def _attention(self, tokens: Array) -> Array:
        """For one request with so many new tokens. A recurrent layer writes a state for each."""
        c, s = self._c.c2_context, self._s
        read = c.memory * (1 + c.again * (tokens - 1)) * s.cache_bytes / s.bandwidth
        choosing = c.choosing * s.sparse * tokens * s.layers
        compute = c.compute * tokens * s.cache_flops / (s.wide_peak * s.tensor_parallel)
        return read + choosing + compute + c.state * (1 + tokens) * s.state_bytes / s.bandwidth

    def _drafter(self, tokens: Array) -> Array:
        c, s = self._c, self._s
        read = c.c1_draft.memory * _BYTES_PER_ACTIVATION * s.drafter_params / s.bandwidth
        compute = c.physics.matmul * _FLOPS_PER_WEIGHT * s.drafter_params * tokens / s.wide_peak
        return _roofline(read, compute, self._knee) / s.tensor_parallel

    def _drafter_pass(self) -> Array:
        c, s = self._c.c1_draft, self._s
        return c.overhead + c.layers * s.drafter_layers + self._drafter(1.0)

    def _launching(self, tokens: Array, busy: Array) -> Array:
        """Past the CUDA graphs the host launches each kernel, and a GPU that is quicker waits for it."""
        c, s = self._c.physics, self._s
        # The batch swings, so some steps are past the limit before the mean one is.
        beyond = (s.graph_tokens > 0) / (1 + (s.graph_tokens / tokens) ** c.graph_edge)
        return beyond * (_roofline(busy, c.launch * s.layers, c.knee) - busy)


def _roofline(memory: Array, compute: Array, knee: Array) -> Array:
    """The longer of two times. A real kernel turns from one to the other gradually."""
    longer = np.maximum(np.maximum(memory, compute), _TINY)
    return longer * (1 + (np.minimum(memory, compute) / longer) ** knee) ** (1 / knee)


def _busiest(count: Array, places: Array, imbalance: Array) -> Array:
    """How many of `count` things the fullest of some places gets."""
    even = count / places
    return np.clip(even + imbalance * np.sqrt(even * np.log(places)), 1.0, count)

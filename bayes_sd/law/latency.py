"""Latency from phase costs and load.

Plain arithmetic only, so that the same functions serve floats, NumPy arrays and PyTensor graphs.
"""

from typing import Any, NamedTuple

Array = Any


class Costs(NamedTuple):
    """Seconds. A c1 cost is paid at any load; a c2 cost is paid once for each request in flight.

    Each has a row in `model.cost_terms`.
    """

    c1_prefill: Array  # per request
    c2_prompt: Array  # per prompt token: c2_prefill is this times the prompt
    c1_verify: Array  # per round
    c1_expert: Array  # per round, if every expert is touched
    c2_decode: Array  # per round: c2_verify is this plus the context's part
    c2_context: Array  # per round and token of context
    c1_round: Array  # per round while a drafter is loaded, whatever k is
    c1_draft: Array  # per pass of the drafter
    c2_round: Array  # per round while a drafter is loaded, whatever k is
    c2_draft: Array  # per drafted token, to propose and to verify it
    c1_context: Array  # per round and token of context, if there are drafts to verify
    c2_draft_context: Array  # per pass of the drafter and token of context


class Work(NamedTuple):
    """What one request asks of the server."""

    prompt: Array  # tokens to prefill
    context: Array  # mean tokens held while decoding
    k: Array
    passes: Array  # of the drafter in a round: k, but 1 at k = 0, to keep its cache current
    drafts: Array  # 1 if k is above 0


class Terms(NamedTuple):
    """L = c1 + B·(c2_prefill + c2_rounds)."""

    c1: Array
    c2_prefill: Array
    c2_rounds: Array


def terms(costs: Costs, work: Work, rounds: Array, coverage: Array, token_offset: Array = 1.0) -> Terms:
    """`coverage` is the share of the experts that a round touches. For `token_offset` see `bends`."""
    verify = token_offset * costs.c1_verify + coverage * costs.c1_expert
    fixed = verify + costs.c1_round + work.passes * costs.c1_draft
    fixed = fixed + work.drafts * work.context * costs.c1_context
    reading = work.context * (costs.c2_context + work.passes * costs.c2_draft_context)
    shared = costs.c2_decode + reading + costs.c2_round + work.k * costs.c2_draft
    return Terms(costs.c1_prefill + rounds * fixed, work.prompt * costs.c2_prompt, rounds * shared)


def latency(
    parts: Terms, batch: Array, batch_bend: Array = 1.0, token_bend: Array = 1.0, lone_bend: Array = 1.0
) -> Array:
    """Mean latency with `batch` requests in flight. With the bends at 1 this is C1 + B·C2.

    `lone_bend` is `batch * batch_bend` for one request. Its own prefill is as TTFT has it, and never bent.
    """
    load = batch * batch_bend
    return parts.c1 + (1 + load - lone_bend) * parts.c2_prefill + load * token_bend * parts.c2_rounds


def expert_coverage(share_per_token: Array, tokens: Array, variety: Array = 1.0) -> Array:
    """The share of the experts that `tokens` touch, each using `share_per_token` of them.

    Every token after the first counts as `variety` tokens that choose at random.
    """
    return 1 - (1 - share_per_token) ** (1 + variety * (tokens - 1))


def coverage_growth(xp: Any, share_per_token: Array, tokens: Array, variety: Array = 1.0) -> Array:
    """The slope of `expert_coverage` in the logarithm of the tokens."""
    untouched = 1 - expert_coverage(share_per_token, tokens, variety)
    return -untouched * variety * tokens * xp.log1p(-share_per_token)


def open_loop_latency(c1: Array, c2: Array, rate: Array, variability: Array = 1.0) -> Array:
    """The straight law under Little's law, below capacity. `variability`: 1 for Poisson, 0 for even gaps."""
    return (c1 + variability * c2) / (1 - rate * c2)

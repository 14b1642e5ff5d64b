"""Latency from phase costs and load.

Plain arithmetic only, so that the same functions serve floats, NumPy arrays and PyTensor graphs.
"""

from typing import Any, NamedTuple

import numpy as np

Array = Any


class Costs(NamedTuple):
    """A c1 cost is paid at any load, and a c2 cost for each request in flight.

    The comments say what each is quoted for.
    """

    c1_prefill: Array  # a request
    c2_prompt: Array  # a prompt token: c2_prefill is this times the prompt
    c1_verify: Array  # a round
    c1_expert: Array  # a round that touches every expert
    c2_decode: Array  # a round: c2_verify is this plus the context's part
    c2_context: Array  # a round and a token of context
    c1_round: Array  # a round while a drafter is loaded, whatever k is
    c1_draft: Array  # a pass of the drafter
    c2_round: Array  # a round while a drafter is loaded, whatever k is
    c2_draft: Array  # a drafted token, to propose and to verify it
    c1_context: Array  # a round with drafts to verify, and a token of context
    c2_draft_context: Array  # a pass of the drafter and a token of context


COSTS = Costs._fields
TARGET_COSTS, DRAFT_COSTS = COSTS[:6], COSTS[6:]
PHASES = {
    "prefill": ("c1_prefill", "c2_prompt"),
    "draft": ("c1_round", "c1_draft", "c2_round", "c2_draft", "c2_draft_context"),
    "verify": ("c1_verify", "c1_expert", "c2_decode", "c2_context", "c1_context"),
}


class Terms(NamedTuple):
    """The costs at one batch, in seconds, added up by how they enter the latency."""

    c1_prefill: Array
    prefills: Array  # the request's own, and those of the others that arrive during its stay
    fixed: Array  # in each round
    load: Array  # in each round, and growing with the batch


_FIXED = ("c1_verify", "c1_round", "c1_draft", "c1_context")
# Costs × terms: a row of costs times this is a row of terms.
TERM_OF_COST = np.eye(len(Terms._fields))[[0, 1, *(2 if name in _FIXED else 3 for name in COSTS[2:])]]


def latency(
    limit: Terms, excess: Terms, prompts: Array, rounds: Array, bend: Array = 1.0, load_error: Array = 1.0
) -> Array:
    """Mean latency: what the hardware's `limit` takes, and the `excess` over it.

    `prompts` is how many prefills a request sits through, its own included: as a rule, the batch. A `bend`
    scales the excess of what grows with the load, and `load_error` all of that.
    """
    prefill = (limit.prefills + excess.prefills) / prompts
    alone = limit.c1_prefill + excess.c1_prefill + prefill + rounds * (limit.fixed + excess.fixed)
    return alone + load_error * (
        _under_load(limit, prompts, rounds) + bend * _under_load(excess, prompts, rounds)
    )


def _under_load(terms: Terms, prompts: Array, rounds: Array) -> Array:
    return terms.prefills * (1 - 1 / prompts) + rounds * terms.load


def expert_coverage(share_per_token: Array, tokens: Array) -> Array:
    """The share of the experts that `tokens` touch, each choosing `share_per_token` of them at random."""
    return 1 - (1 - share_per_token) ** tokens


def open_loop_latency(c1: Array, c2: Array, rate: Array, variability: Array = 1.0) -> Array:
    """The straight law under Little's law, below capacity. `variability`: 1 for Poisson, 0 for even gaps."""
    return (c1 + variability * c2) / (1 - rate * c2)

"""The mean time to the first token.

Each step prefills the prompts that arrived during the one before, in order and as far as its token budget
goes. So prefills form a gated queue, and a request waits for the rest of one step and the whole of its own.
"""

from typing import Any, NamedTuple

import numpy as np

from bayes_sd.law.latency import Array
from bayes_sd.law.load import batch_seen

# A random arrival shares the rest of the current step, and the whole of its own, with others.
_STEPS_SHARED = 1.5
# The share of a server's time that prefills are taken never to pass: the wait has a pole at 1.
MOST_PREFILLING = 0.9
# The share of a closed loop's requests that open it together: most harnesses send ten for each client.
USUAL_OPENING = 0.1
# The share of the batch's prefills that a later request waits for: by chance, and if all take equally long.
_REGROUPED, _REGROUPED_IN_STEP = 0.04, 0.5


class Crowding(NamedTuple):
    """How prefill work bunches, apart from any cost. It is all zeros in a closed loop."""

    same_step: Array
    bunching: Array  # the squared coefficients of variation of the gaps and of the prompts, together
    neighbours: Array


class Delays(NamedTuple):
    """What the runs teach about a deployment's scheduler."""

    wait: Array  # steps of a busy server
    burst: Array  # the share of the batch that starts with a request, as in a closed loop
    queue: Array  # a factor on the wait for other requests' prefills


class FirstToken(NamedTuple):
    """The parts of the mean, in seconds."""

    overhead: Array
    own: Array  # its prefill
    steps: Array
    queue: Array
    burst: Array

    @property
    def mean(self) -> Array:
        return self.overhead + self.own + self.steps + self.queue + self.burst


def crowding(gaps: Array, per_step: Array, prompt_cv: Array) -> Crowding:
    """`gaps` is the arrivals' `variability`, and `per_step` the arrivals in a mean step."""
    neighbours = batch_seen(per_step, np.maximum(gaps, 1.0)) - per_step - 1
    same_step = np.minimum(gaps, 1.0) * _STEPS_SHARED * per_step / (1 + per_step)
    return Crowding(same_step, bunching_of(gaps, prompt_cv), neighbours)


def bunching_of(gaps: Array, prompt_cv: Array) -> Array:
    return gaps + np.minimum(gaps, 1.0) * prompt_cv**2


def burst_factor(opening: Array, batch: Array, chunks: Array, in_step: Array) -> Array:
    """On `Delays.burst`. The share `opening` of a closed loop's requests are its first wave.

    Those wait for half of its prefills. Requests that stay `in_step` end together and start together again,
    though no more of them than two steps can prefill.
    """
    again = _REGROUPED + in_step * _REGROUPED_IN_STEP / np.hypot(1, (batch - 1) * chunks / 2)
    return (np.minimum(opening, 1.0) / 2 + again) / (USUAL_OPENING / 2 + _REGROUPED)


def prefilling(xp: Any, in_flight: Array, c2_prefill: Array, latency: Array) -> Array:
    """The share of a server's time that goes to prefills."""
    return xp.minimum(in_flight * c2_prefill / latency, MOST_PREFILLING)


def backlog(
    xp: Any, latency: Array, in_flight: Array, c2_prefill: Array, rounds: Array, bunching: Array
) -> Array:
    """What the prefills that a request finds on arrival add to the law's `latency`.

    The law charges it only for those that arrive during its stay, but its rounds wait for both. This is the
    mean work in their queue (Pollaczek and Khinchine; Kingman), at the rate in_flight / (latency + backlog).
    """
    free = latency * (1 - prefilling(xp, in_flight, c2_prefill, latency))
    found = bunching * in_flight * c2_prefill**2 * rounds / (rounds + 1)
    return found / (free + xp.sqrt(free**2 + 2 * found))


def first_token(
    xp: Any,
    *,
    latency: Array,
    c1_prefill: Array,
    c2_prefill: Array,
    rounds: Array,
    chunks: Array,
    batch: Array,
    in_flight: Array,
    delays: Delays,
    crowd: Crowding,
) -> FirstToken:
    """`chunks` is the uncached prompt over the token budget, and `in_flight` the time average of the batch.

    `xp` is NumPy or `pytensor.tensor`. `latency` includes the `backlog`.
    """
    step = (latency - c1_prefill) / (rounds + 1)
    share = prefilling(xp, in_flight, c2_prefill, latency)
    # The steps that a request meets hold neither its own prefill and backlog, nor what piles up behind them.
    piled = c2_prefill * (1 + crowd.bunching * share / (2 * (1 - share)))
    piled = piled / (1 - xp.minimum(crowd.bunching, 1.0) * share)
    others = 1 - xp.minimum((c1_prefill + piled) / latency, 1.0)
    ahead = xp.minimum(step, others * latency / (rounds + 1))
    # Each further chunk of a prompt is a step of its own, in which the others decode.
    decoding = xp.clip(step * (1 - share) - c2_prefill / (rounds + 1), 0.0, ahead * (1 - share))
    own = c2_prefill + xp.maximum(chunks - 1, 0.0) * decoding
    # The queue stands still for those decodes too, so it is busier than the GPU's prefills alone.
    busy = xp.minimum(share + (1 - share) * others * in_flight * chunks / (rounds + 1), MOST_PREFILLING)
    # An arrival falls more often into a long step, and makes the next one longer.
    long_steps = busy * (0.5 + busy) / (1 - busy**2)
    met = others * (crowd.same_step + crowd.neighbours) + crowd.bunching * long_steps
    steps = delays.wait * (1 - 1 / batch) * ahead
    return FirstToken(
        c1_prefill, own, steps, delays.queue * met * own, delays.burst * (batch - 1) * c2_prefill
    )

"""Why requests differ: for each timing, the parts of it that vary, by the scheduler's mechanisms.

`law.tails` turns parts into percentiles, and `spread_calibration` corrects each by measured ones.
"""

from typing import NamedTuple

import numpy as np

from bayes_sd.law.first_token import FirstToken, prefilling
from bayes_sd.law.latency import Array
from bayes_sd.law.tails import Part, Spread
from bayes_sd.model.thresholds import RULES, Rules

# Each timing's sources, with how rough the mechanism is: a multiple of the `[percentiles]` priors.
SOURCES = {
    "latency": {
        **{"outputs": 0.25, "prompts": 1.0, "queue": 1.0, "rounds": 1.0},
        **{"stalls": 1.0, "swings": 1.0, "load": 2.0, "burst": 2.0, "rest": 2.0, "pauses": 2.5},
    },
    "ttft": {"prompts": 0.4, "guessed_prompts": 2.0, "queue": 0.8, "steps": 1.0, "burst": 2.5, "rest": 2.0},
    "tpot": {
        **{"outputs": 2.0, "rounds": 1.0},
        **{"stalls": 1.0, "swings": 1.0, "load": 2.0, "burst": 2.0, "rest": 2.0},
    },
}
TIMINGS = tuple(SOURCES)
_TINY = 1e-12


class Lengths(NamedTuple):
    """How the requests' lengths vary."""

    prompts: Spread  # their uncached part
    outputs: Spread
    prompts_guessed: Array  # 1 where nothing states their spread, and the outputs' stands in


class State(NamedTuple):
    """A server at an operating point, leaving out any queue for a place in the batch."""

    latency: Array
    first: FirstToken
    batch: Array
    in_flight: Array
    elasticity: Array  # d log latency / d log batch
    gaps: Array  # the arrivals' variability; 0 in a closed loop
    free_to_swing: Array  # the share of the batch's variance that its cap leaves
    rounds_cv2: Array
    lengths: Lengths
    burst: Array  # see `Delays`; 0 in an open loop
    stalled: Array = 1.0  # 0 where prompts are prefilled in a pool of their own

    @property
    def starts_together(self) -> np.ndarray:
        return (np.asarray(self.burst) > 0) & (self.batch > 1)

    def mean(self, timing: str) -> Array:
        """For TPOT, that of a request's whole decoding."""
        if timing == "tpot":
            return np.maximum(self.latency - self.first.mean, _TINY)
        return self.latency if timing == "latency" else self.first.mean


def parts_of(timing: str, state: State, rules: Rules = RULES) -> dict[str, Part]:
    """By source, in the order of `SOURCES`."""
    first, lengths, decoding = state.first, state.lengths, state.mean("tpot")
    # A share 2·burst of the requests wait for up to a whole batch's prefills.
    burst = Spread(np.sqrt(2 / (3 * np.clip(state.burst, _TINY, 0.5)) - 1))
    felt = Part(first.burst * rules.burst_felt**0.5, burst)
    if timing == "ttft":
        return {
            "prompts": Part(first.own * (1 - lengths.prompts_guessed), lengths.prompts),
            "guessed_prompts": Part(first.own * lengths.prompts_guessed, lengths.prompts),
            "queue": _queue(state, rules),
            "steps": _steps(state, rules),
            "burst": Part(first.burst, burst),
            "rest": Part(first.mean, Spread(rules.ttft_rest_cv)),
        }
    if timing == "tpot":
        # Short answers average over few rounds, and count as much as long ones.
        short = 1 + lengths.outputs.cv**2
        return {
            "outputs": Part(decoding, Spread(rules.uneven_tpot_cv * np.minimum(lengths.outputs.cv, 1.0))),
            "rounds": Part(decoding, Spread(np.sqrt(state.rounds_cv2 * short))),
            **_others(state, decoding, short, rules),
            "burst": felt,
            "rest": Part(decoding, Spread(rules.latency_rest_cv)),
        }
    return {
        "outputs": Part(decoding, lengths.outputs),
        "prompts": Part(first.own, lengths.prompts),
        "queue": _queue(state, rules),
        "rounds": Part(decoding, Spread(np.sqrt(state.rounds_cv2))),
        **_others(state, state.latency, 1.0, rules),
        "burst": felt,
        "rest": Part(state.latency, Spread(rules.latency_rest_cv)),
        "pauses": _pauses(state, rules),
    }


def corrections_for(timing: str, state: State, by_source: list[Array]) -> list[Array]:
    """A closed loop's TTFT tail is its opening burst, so it neither teaches nor uses the other sources."""
    together = state.starts_together
    if timing != "ttft" or not together.any():
        return by_source
    burst = by_source[list(SOURCES[timing]).index("burst")]
    return [np.where(together, burst, correction) for correction in by_source]


def _steps(state: State, rules: Rules) -> Part:
    """A random arrival at an idle server has no step to wait for."""
    busy = np.maximum(1 - 1 / state.batch, _TINY) ** np.minimum(state.gaps, 1.0)
    # That spreads the waits most when the server is half idle. A busier one's steps are less even instead.
    share = np.minimum(busy, 1 - np.minimum(state.gaps, 1.0) / 2)
    return Part(state.first.steps * share / busy, Spread(np.sqrt((1 + rules.waiting_cv**2) / share - 1)))


def _queue(state: State, rules: Rules) -> Part:
    """Mostly nothing and now and then a prompt's prefill, until the queue is seldom empty."""
    first = state.first
    # The prompt that is met is more often a long one.
    met = (
        rules.prefill_met
        * first.own
        * (1 + 2 * state.lengths.prompts.cv**2)
        * np.maximum(state.gaps, 1.0) ** 0.5
    )
    return Part(first.queue, Spread(np.sqrt(met / (first.queue + _TINY) + rules.busy_queue_cv**2)))


def _pauses(state: State, rules: Rules) -> Part:
    """A stop, as for garbage collection, lasts as long whatever the requests do, so it matters to short ones.

    Toward capacity its backlog both delays each request more, and lasts for more of them. In a closed loop
    the opening burst hides it.
    """
    slack = 1 - np.clip(state.elasticity, 0, rules.most_pressure) * (1 - 1 / state.batch)
    return Part(np.where(state.starts_together, 0.0, rules.pause_s / slack**2), Spread(1.0))


def _others(state: State, time: Array, short: Array, rules: Rules) -> dict[str, Part]:
    """What other requests add to `time`. Their number is negative binomial, since each slows the rest."""
    pressure = np.clip(state.elasticity, 0, rules.most_pressure)
    met = np.maximum(state.batch - 1, _TINY)
    share = np.minimum(prefilling(np, met * state.stalled, state.first.own, state.latency), pressure)
    crowded = pressure * met / state.batch
    slack = 1 - crowded
    each = short * state.free_to_swing / (slack * met)
    # Every prefill holds up all the decodes in its step, and in an open loop more arrive meanwhile.
    chained = each / (1 - np.minimum(state.gaps, 1.0) * share)
    stalls = Spread(np.sqrt(chained * (state.gaps + state.lengths.prompts.cv**2)))
    swings = Spread(np.sqrt(each * state.gaps * rules.swings_felt))
    # A whole batch meets these alike, so a short run sees few of them, and its tail is short.
    return {
        "stalls": Part(share * time, stalls, state.batch),
        "swings": Part(np.sqrt(np.maximum(crowded**2 - share**2, 0.0)) * time, swings, state.batch),
        "load": Part(crowded * time, Spread(rules.load_cv / slack), state.batch),
    }

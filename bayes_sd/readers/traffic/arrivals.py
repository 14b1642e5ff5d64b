"""The rate of a trace over time, and how its requests bunch within a steady stretch."""

import math

import numpy as np

from bayes_sd.readers.times import Times
from bayes_sd.readers.traffic.curve import Traffic

# The curve takes the shortest of these steps whose busiest has enough requests to be known within 5%.
_STEPS_S, _ENOUGH = (60, 300, 900, 3600), 400
# Gaps are compared within blocks of this many, so that a rate that drifts is not taken for bursts.
_BLOCK, _LEAST_GAPS = 250, 30
_STANDARD_ERRORS = 4
# If this share of the gaps is zero, the times were rounded to some tick. One this long hides the bursts.
_TIED, _COARSEST_TICK_S = 0.05, 5.0
# No log rounds its times more than this, so equal times that are further apart are real batches.
_COARSEST_CLOCK_S = 61.0


def rate_curve(times: Times) -> Traffic:
    """Steps begin at round times of day. At either end, under half a step is joined to its neighbour."""
    seconds, origin = times
    past = 0.0 if origin is None else origin.minute * 60 + origin.second + origin.microsecond / 1e6
    # Each request stands for one gap, and the last has none after it.
    first, last = seconds[0], seconds[-1] + (seconds[-1] - seconds[0]) / max(len(np.unique(seconds)) - 1, 1)
    for step in _STEPS_S:
        inner = np.arange(math.ceil((first + past) / step + 0.5), (last + past) / step - 0.5) * step - past
        edges = np.concatenate([[first], inner, [last]])
        counts = np.diff(np.searchsorted(seconds, edges))
        if counts.max() >= _ENOUGH:
            break
    return Traffic(edges, counts / np.diff(edges), origin, [])


def burstiness(seconds: np.ndarray) -> float | None:
    """The gamma shape of the gaps, or None if they do not tell.

    It is 1 unless they are surely burstier than Poisson. Evener ones count as Poisson too, as they
    become when they are spread over replicas.
    """
    if len(seconds) <= _LEAST_GAPS or _tick(seconds) > _COARSEST_TICK_S:
        return None
    gaps = np.diff(unrounded(seconds))
    size = len(gaps) // max(len(gaps) // _BLOCK, 1)
    blocks = gaps[: len(gaps) // size * size].reshape(-1, size)
    blocks = blocks[blocks.any(axis=1)]
    # The median, since the one gap of an outage would swamp a mean.
    variability = float(np.median(blocks.var(axis=1, ddof=1) / blocks.mean(axis=1) ** 2))
    # For exponential gaps, its standard error is 2 / √n.
    is_bursty = variability > 1 + _STANDARD_ERRORS * 2 / math.sqrt(len(gaps))
    return float(f"{1 / variability:.2g}") if is_bursty else 1.0


def unrounded(seconds: np.ndarray) -> np.ndarray:
    """Where the clock was rounded, the requests of one tick are spread over it at random."""
    if not 0 < (tick := _tick(seconds)) <= _COARSEST_CLOCK_S:
        return seconds
    return np.sort(seconds + np.random.default_rng(0).uniform(0, tick, len(seconds)))


def ties_in_words(seconds: np.ndarray) -> str | None:
    """A caveat for a trace in which many requests have the same time, since that may decide an answer."""
    if (tick := _tick(seconds)) <= _COARSEST_TICK_S:
        return None
    taken = "spread over that time" if tick <= _COARSEST_CLOCK_S else "sent at once"
    return (
        f"many of its requests share a time, every {tick:.0f} seconds or more, and are taken to be {taken}. "
        "If they were not, give finer times, or the load as a rate"
    )


def _tick(seconds: np.ndarray) -> float:
    gaps = np.diff(seconds)
    return float(np.quantile(gaps[gaps > 0], 0.1)) if np.mean(gaps == 0) > _TIED else 0.0

"""Little's law for open-loop traffic, and how its arrivals bunch."""

import numpy as np

from bayes_sd.law.latency import Array

_IDLE, _INVERSE_POINTS = 1e-6, 400  # the grid on which `batch_seen` is inverted


def variability(arrivals: Array, burstiness: Array) -> Array:
    """The squared coefficient of variation of the gaps between arrivals: 1 for Poisson."""
    return np.where(arrivals == "poisson", 1 / np.where(np.isnan(burstiness), 1.0, burstiness), 0.0)


def batch_seen(in_flight: Array, gaps: Array) -> Array:
    """The batch that a request runs in, from the time average λ·L and the arrivals' `variability`.

    Under Poisson arrivals a request meets the time average, and adds itself. Bursts add more, though not
    on a server so idle that even a burst's requests seldom overlap.
    """
    shape = 1 / np.maximum(gaps, 1.0)
    overlap = (shape * in_flight / (shape * in_flight + 1)) ** shape
    return np.maximum(in_flight + np.minimum(gaps, 1.0) + (1 / shape - 1) * overlap, 1.0)


def share_of_rate(latency: Array, seconds: Array, length_cv: Array) -> Array:
    """The share of its rate that is felt in a benchmark which starts idle, sends for `seconds` and drains.

    Its first requests find nobody there, and nobody follows its last ones, each for the mean time that a
    request in flight has left.
    """
    return 1 / (1 + (1 + length_cv**2) / 2 * latency / seconds)


def further_prompts(in_flight: Array, gaps: Array) -> Array:
    """How many more prefills than its batch a request of an open loop sits through.

    Evenly spaced, it meets its own and the whole part of λ·L others: on average half a prompt more than λ·L.
    """
    return np.maximum(1 - gaps, 0.0) * np.clip(in_flight - 1, 0.0, 0.5)


def in_flight_at(batch: np.ndarray, gaps: float) -> np.ndarray:
    """The inverse of `batch_seen`."""
    if gaps <= 1:
        return batch - gaps
    in_flight = np.concatenate([[0.0], np.geomspace(_IDLE, batch.max(), _INVERSE_POINTS)])
    return np.interp(batch, batch_seen(in_flight, gaps), in_flight)

"""Little's law for open-loop traffic, and how its arrivals bunch."""

from typing import NamedTuple

import numpy as np

from bayes_sd.law.latency import Array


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


class Crowding(NamedTuple):
    """How arrivals bunch, apart from any cost. It is all zeros for evenly spaced ones."""

    same_step: Array
    at_random: Array
    neighbours: Array


def crowding(gaps: Array, per_step: Array) -> Crowding:
    """`per_step` is the arrivals in a mean step. A random one shares a step and a half with others."""
    at_random = np.minimum(gaps, 1.0)
    neighbours = batch_seen(per_step, np.maximum(gaps, 1.0)) - per_step - 1
    return Crowding(at_random * 1.5 * per_step / (1 + per_step), at_random, neighbours)


def prefills_met(crowd: Crowding, prefilling: Array) -> Array:
    """How many more of others' prefills delay a first token than if arrivals were evenly spaced.

    `prefilling` is the share of the time spent on prefills, below 1. A random arrival falls more often into
    a long step. The neighbours in its burst come on top, and lengthen the step for yet more.
    """
    long_steps = prefilling * (0.5 + prefilling) / (1 - prefilling**2)
    return crowd.same_step + crowd.at_random * long_steps + crowd.neighbours / (1 - prefilling)


def in_flight_at(batch: np.ndarray, gaps: float) -> np.ndarray:
    """The inverse of `batch_seen`."""
    if gaps <= 1:
        return batch - gaps
    in_flight = np.concatenate([[0.0], np.geomspace(1e-6, batch.max(), 400)])
    return np.interp(batch, batch_seen(in_flight, gaps), in_flight)

"""Percentiles of a time that is a sum of parts, each of which varies between requests in its own way."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bayes_sd.law.latency import Array

PERCENTILES = (50, 90, 95, 99)
Z = {percentile: NormalDist().inv_cdf(percentile / 100) for percentile in PERCENTILES}

# Uniform lengths vary no more than this, so wider ones have a tail. From the second on it is near a gamma's.
_WIDEST_UNIFORM, _SURELY_SKEWED = 1 / math.sqrt(3), 0.88
# Of the gamma against the uniform: the least in lengths that are surely skewed, and the most in any.
_LEAST_SKEW, _MOST_SKEW = 0.8, 1.2
_LEAST_MEDIAN = 0.02  # of the mean
_BLOM = 3 / 8  # the percentile of few values is nearer the centre: Blom's plotting position
_TINY = 1e-30


class Level(NamedTuple):
    """Which percentile: the share of requests below it, and the standard normal there."""

    share: Array
    z: Array


LEVELS = {percentile: Level(percentile / 100, z) for percentile, z in Z.items()}


def level_in(percentile: Array, count: Array) -> Level:
    """Where a percentile of `count` independent values lies among all."""
    if np.ndim(percentile) == 0 and np.isinf(count).all():
        return LEVELS[percentile]
    from scipy.special import ndtri  # slow to import, and questions about steady traffic do not need it

    share = percentile / 100 + (1 - _BLOM) * (1 - percentile / 50) / (count + 1 - 2 * _BLOM)
    return Level(share, ndtri(share))


class Spread(NamedTuple):
    """A positive quantity around its mean. With `cv` alone it is a gamma."""

    cv: Array
    # Of lengths: 0 for a benchmark's uniform draws, and 1 for the longest tail of real traffic.
    tail: Array | None = None
    # Each of `PERCENTILES` over the mean, along the first axis. Where it is NaN, the rest decides.
    shape: Array | None = None

    def ratio(self, level: Level) -> Array:
        """The percentile over the mean."""
        # Wilson and Hilferty's cube. It falls to 0 for an event that is rarer than the percentile.
        root = np.maximum(1 + self.cv * (level.z / 3 - self.cv / 9), 0.0)
        ratio = root * root * root
        if self.tail is not None:
            least = _LEAST_SKEW * np.clip(
                (self.cv - _WIDEST_UNIFORM) / (_SURELY_SKEWED - _WIDEST_UNIFORM), 0, 1
            )
            uniform = 1 + self.cv * math.sqrt(12) * (level.share - 0.5)
            ratio = np.maximum(uniform + (least + self.tail * (_MOST_SKEW - least)) * (ratio - uniform), 0.0)
        if self.shape is None:
            return ratio
        weights = (np.interp(level.z, list(Z.values()), row) for row in np.eye(len(Z)))
        stated = sum(map(np.multiply, weights, self.shape))
        return np.where(np.isnan(stated), ratio, stated)


class Part(NamedTuple):
    mean: Array  # seconds
    spread: Spread
    shared_by: Array = 1.0  # how many requests meet the same value of it


def upper_excess(
    parts: Sequence[Part], percentile: Array, corrections: Sequence[Array], requests: Array = math.inf
) -> Array:
    """How far a percentile of so many `requests` lies above their mean.

    The parts' distances add as independent deviations do. A correction is the logarithm of a factor on one
    part's distance, so no part's growth shortens the tail.
    """
    squares = 0.0
    for part, correction in zip(parts, corrections, strict=True):
        level = level_in(percentile, 1 + (requests - 1) / part.shared_by)
        distance = part.mean * np.maximum(part.spread.ratio(level) - 1, 0.0) * np.exp(correction)
        squares = squares + distance * distance
    return np.sqrt(squares)


def deviation(parts: Sequence[Part]) -> Array:
    return np.sqrt(sum((part.mean * part.spread.cv) ** 2 for part in parts)) + _TINY


def median(mean: Array, parts: Sequence[Part], corrections: Sequence[Array]) -> Array:
    """A skewed part pulls the median down as far as it dominates the spread.

    A correction moves one part's median by that many of its standard deviations.
    """
    total, found = deviation(parts), mean
    for (size, spread, _), correction in zip(parts, corrections, strict=True):
        seen = 1 + (spread.ratio(LEVELS[50]) - 1) * size * spread.cv / total
        found = found + size * (seen * np.exp(correction * np.minimum(spread.cv, 1.0)) - 1)
    return np.maximum(found, _LEAST_MEDIAN * mean)

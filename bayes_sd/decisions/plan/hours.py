"""A traffic curve by the hours of the clock, and what given replicas make of each."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.readers.times import HOUR
from bayes_sd.readers.traffic.curve import Traffic


class Hours(NamedTuple):
    """The curve, cut into pieces that each have one rate and lie within one hour of the clock."""

    rps: np.ndarray
    minutes: np.ndarray
    hour: np.ndarray  # of each piece
    starts: np.ndarray  # of each hour, as `Traffic.edges`
    peaks: np.ndarray  # of each hour

    def total(self, by_piece: np.ndarray | float = 1.0) -> np.ndarray:
        """For each hour, weighted by the minutes."""
        return np.bincount(self.hour, self.minutes * by_piece)


def cut_into_hours(curve: Traffic) -> Hours:
    origin, edges = curve.origin, curve.edges
    past = 0.0 if origin is None else origin.minute * 60 + origin.second + origin.microsecond / 1e6
    on_the_hour = np.arange(math.floor((edges[0] + past) / HOUR) + 1, math.ceil((edges[-1] + past) / HOUR))
    starts = np.append(edges[0], on_the_hour * HOUR - past)
    cuts = np.union1d(edges, starts)
    rps, hour = (
        curve.rps[np.searchsorted(edges, cuts[:-1], "right") - 1],
        np.searchsorted(starts, cuts[:-1], "right") - 1,
    )
    return Hours(
        rps, np.diff(cuts) / 60, hour, starts, np.maximum.reduceat(rps, np.searchsorted(cuts, starts))
    )


def hour_labels(curve: Traffic, starts: np.ndarray) -> pd.DatetimeIndex | list[str]:
    if curve.origin is not None:
        return curve.origin + pd.to_timedelta(starts, unit="s")
    minutes = (starts - min(starts[0], 0) // (24 * HOUR) * 24 * HOUR) // 60
    return [f"{minute // 60:02.0f}:{minute % 60:02.0f}" for minute in minutes]


def hour_by_hour(hours: Hours, replicas: np.ndarray, limits: np.ndarray) -> dict[str, np.ndarray]:
    """`limits` has the draws of what a replica takes: the same throughout, or a row for each hour."""

    def p_miss(rps: np.ndarray, count: np.ndarray) -> np.ndarray:
        # The margin keeps a rate that is exactly a limit from missing it by a rounding error.
        each = np.where(count > 0, rps / np.maximum(count, 1), np.inf) * (1 - 1e-12)
        below = (
            np.searchsorted(np.sort(limits), each)
            if limits.ndim == 1
            else (limits < each[:, None]).sum(axis=1)
        )
        return np.where(rps > 0, below / limits.shape[-1], 0.0)

    def minutes_missed(count: np.ndarray) -> np.ndarray:
        if limits.ndim == 1:
            return hours.total(p_miss(hours.rps, count[hours.hour]))
        return hours.total() * p_miss(hours.peaks, count)

    return {
        "minutes": hours.total(),
        "mean_rps": hours.total(hours.rps) / hours.total(),
        "peak_rps": hours.peaks,
        "replicas": replicas.astype(int),
        "p_slo": 1 - p_miss(hours.peaks, replicas),
        "violation_minutes": minutes_missed(replicas),
        "p_slo_one_lost": 1 - p_miss(hours.peaks, replicas - 1),
        "violation_minutes_one_lost": minutes_missed(replicas - 1),
    }

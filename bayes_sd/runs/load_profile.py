"""The loads that a trace's requests meet: a few levels, each with its share of the requests.

A level has a sustained rate, the arrivals in shorter windows where it is a surge, and a mix of lengths.
Only what chance cannot explain counts as a change, since the latency law allows for chance already.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# A fleet keeps up if it takes the mean rate of any stretch this long. Anything shorter is a surge.
SUSTAINED_S = 900.0
WINDOWS_S = SUSTAINED_S / 2 ** (np.arange(1, 23) / 2)
_STANDARD_ERRORS = 3.0
# Up to this share of a steady stream's requests look like surges, so fewer than that need a stricter test.
_BY_CHANCE = 0.008
# How many requests are sampled, to see what arrives around each: in all, and at least and most in a period.
_SAMPLES, _LEAST_SAMPLES, _MOST_SAMPLES = 25_000, 8, 2_000
# Mean lengths within this ratio are one mix.
_SAME_MIX, _MOST_MIXES = 1.3, 5
# With the requests ranked from the heaviest load down, a new level begins at each of these shares of them,
# unless its load is within this ratio of the level before.
_SHARES, _SAME_LEVEL = np.array([0.003, 0.007, 0.015, 0.03, 0.05, 0.08, 0.13, 0.22, 0.35, 0.55, 0.8]), 1.04
# More periods get only every third of those shares.
_FEW_PERIODS = 48
# The rough cost of an uncached, an output and a prompt token. It only converts between mixes of lengths.
_WORK = np.array([1.0, 4.0, 0.05])
# In ranking surges, arrivals count as spread over at least this long.
_SHORTEST_SURGE_S = 3.0


@dataclass(frozen=True, eq=False)
class Profile:
    """The arrays after `mixes` have a row for each level, in order of period.

    Loads are counted in requests of the level's own mix.
    """

    peak_rps: np.ndarray  # by period: the rate that stands for all of its levels together
    busiest_rps: np.ndarray  # periods × mixes: the highest sustained rate
    mixes: list[dict[str, Any]]  # case columns
    period: np.ndarray
    share: np.ndarray  # of its period's requests
    mix: np.ndarray
    rps: np.ndarray
    surge: np.ndarray  # levels × WINDOWS_S: the arrivals around a request, or 0 if the rate explains them
    longer: np.ndarray  # levels × 2: how many times its mix's its prompts and outputs are, at least 1

    @classmethod
    def steady(cls) -> "Profile":
        """One rate, with the lengths of the case."""
        one, zero = np.ones(1), np.zeros(1, int)
        return cls(one, one[None], [{}], zero, one, zero, one, np.zeros((1, len(WINDOWS_S))), np.ones((1, 2)))

    def only(self, periods: np.ndarray) -> "Profile":
        """`periods` must be in order."""
        own = np.isin(self.period, periods)
        levels = (each[own] for each in (self.share, self.mix, self.rps, self.surge, self.longer))
        period = np.searchsorted(periods, self.period[own])
        return Profile(self.peak_rps[periods], self.busiest_rps[periods], self.mixes, period, *levels)

    @property
    def surge_rps(self) -> np.ndarray:
        """Of each level, over ten seconds or more: a shorter window's rate says little."""
        return (self.surge / np.maximum(WINDOWS_S, 10)).max(axis=1)

    @property
    def surge_ratio(self) -> float:
        return float((self.surge_rps / self.peak_rps[self.period]).max())

    @property
    def is_steady(self) -> bool:
        return len(self.share) == 1 and not self.surge.any()


class _Around(NamedTuple):
    """What arrives in a window around each sampled request."""

    seconds: np.ndarray
    sums: np.ndarray  # 4 × samples: requests, uncached tokens, output tokens and prompt tokens
    squares: np.ndarray

    def departure(self, rates: np.ndarray, gap_variance: float) -> np.ndarray:
        """From `rates`, in standard errors. One huge prompt is its own standard error, and so no surge."""
        expected = rates * self.seconds
        spread = self.squares * np.maximum(expected / self.sums, 1.0) * gap_variance
        return (self.sums - expected) / np.sqrt(spread)


def profile_of(
    seconds: np.ndarray,
    tokens: np.ndarray,
    periods: np.ndarray,
    peak_rps: np.ndarray,
    gap_variance: float,
    columns_of: Callable[[np.ndarray], dict[str, Any]],
) -> Profile:
    """`tokens` are each request's uncached, output and prompt tokens.

    `gap_variance` is that of the gaps between arrivals over their squared mean, which is 1 for Poisson.
    `periods` has the starts and ends of stretches that each have requests. `columns_of` gives the case
    columns of the requests that a mask picks.
    """
    starts, ends = periods
    bounds = np.searchsorted(seconds, np.asarray(starts))
    counts = np.diff(bounds, append=len(seconds))
    taken = np.minimum(counts, np.clip(_SAMPLES // len(counts), _LEAST_SAMPLES, _MOST_SAMPLES))
    period = np.repeat(np.arange(len(counts)), taken)
    place = np.arange(len(period)) - (np.cumsum(taken) - taken)[period]
    samples = bounds[period] + ((place + 0.5) * counts[period] / taken[period]).astype(int)
    # A sliver of an hour, at either end of the trace, is too short to have a rate of its own.
    first = np.clip(ends - SUSTAINED_S, starts[0], starts)
    last = np.clip(starts + SUSTAINED_S, ends, ends[-1])
    around = _windows(seconds, tokens, seconds[samples], first[period], last[period])
    doublings = np.arange(max(np.ceil(np.log2((last - first).max() / SUSTAINED_S)), 0) + 1)
    long, short = (
        [around(width) for width in widths] for widths in (SUSTAINED_S * 2 ** doublings[::-1], WINDOWS_S)
    )
    (rates, surge), lengths = _loads(long, short, gap_variance), _lengths(long + short[1::2])
    mix = _mixes(np.log(lengths))
    # Each request belongs with the sampled one that stands for it.
    of_request = np.repeat(mix, np.diff([0, *((samples[1:] + samples[:-1] + 1) // 2), len(seconds)]))
    members = [of_request == each for each in range(mix.max() + 1)]
    own = np.array([tokens[:, some].mean(axis=1) for some in members])[mix].T
    # What arrives is counted in requests like those nearest to the sample, and those in requests of its mix.
    each = (_WORK @ lengths) / (lengths / own).max(axis=0)
    rps, arrivals = _WORK @ rates[1:] / each, (_WORK @ surge[:, 1:] / each).T
    busiest = np.zeros((len(counts), len(members)))
    np.maximum.at(busiest, (period, mix), rps)

    hardness = np.maximum(rps, (arrivals / (WINDOWS_S + _SHORTEST_SURGE_S)).max(axis=1))
    shares = _SHARES[1::3] if len(counts) > _FEW_PERIODS else _SHARES
    levels, sizes = _levels(period * len(members) + mix, hardness, taken[period], shares)
    return Profile(
        peak_rps=peak_rps,
        busiest_rps=busiest,
        mixes=[columns_of(some) for some in members],
        period=period[levels],
        share=sizes / taken[period[levels]],
        mix=mix[levels],
        rps=rps[levels],
        surge=arrivals[levels],
        longer=np.maximum(lengths / own, 1.0)[:2, levels].T,
    )


def _windows(
    seconds: np.ndarray, tokens: np.ndarray, middles: np.ndarray, first: np.ndarray, last: np.ndarray
) -> Callable[[float], _Around]:
    """A window that would pass the `first` or `last` moment of its period is moved inside."""
    totals = np.zeros((7, len(seconds) + 1))
    totals[0] = np.arange(len(seconds) + 1)
    np.cumsum(tokens, axis=1, out=totals[1:4, 1:])
    np.cumsum(tokens**2, axis=1, out=totals[4:, 1:])

    def around(width: float) -> _Around:
        span = np.minimum(width, last - first)
        start = np.clip(middles - span / 2, first, last - span)
        low, high = np.searchsorted(seconds, start), np.searchsorted(seconds, start + span)
        inside = np.maximum(totals.take(high, axis=1) - totals.take(low, axis=1), 1.0)
        return _Around(span, inside[:4], inside[[0, 4, 5, 6]])

    return around


def _loads(long: list[_Around], short: list[_Around], gap_variance: float) -> tuple[np.ndarray, np.ndarray]:
    """The sustained rates, and windows × 4 × samples of what arrives in a surge.

    A rate is that of the longest window which no shorter one contradicts (Lepski's method).
    """
    rates = long[0].sums / long[0].seconds
    for found in long[1:]:
        differs = (np.abs(found.departure(rates, gap_variance)) > _STANDARD_ERRORS).any(axis=0)
        rates = np.where(differs, found.sums / found.seconds, rates)
    # So many windows are tried that a stricter test is needed for any of them to count.
    departures = np.array([found.departure(rates, gap_variance).max(axis=0) for found in short])
    is_surge = departures.max(axis=0) > _STANDARD_ERRORS + 0.5
    if is_surge.mean() < _BY_CHANCE:
        is_surge = departures.max(axis=0) > _STANDARD_ERRORS + 2
    counts = (departures > _STANDARD_ERRORS - 1) & is_surge
    return rates, np.array([found.sums for found in short]) * counts[:, None]


def _lengths(windows: list[_Around]) -> np.ndarray:
    """3 × samples: the mean lengths, likewise of the longest window which no shorter one contradicts."""
    means = windows[0].sums[1:] / windows[0].sums[0]
    for _, sums, squares in windows[1:]:
        count, tokens = sums[0], sums[1:]
        # Around the earlier means, so that it takes many requests to contradict them.
        scatter = squares[1:] - 2 * means * tokens + count * means**2
        differs = (tokens - count * means) ** 2 > (_STANDARD_ERRORS + 1) ** 2 * np.maximum(scatter, count)
        means = np.where(differs.any(axis=0), tokens / count, means)
    return means


def _mixes(logs: np.ndarray) -> np.ndarray:
    """A number for each sample. The group whose lengths vary most is halved, until all are alike."""
    mix = np.zeros(logs.shape[1], int)
    for count in range(1, _MOST_MIXES):
        groups = [logs[:, mix == each] for each in range(count)]
        scatter = [
            some.var(axis=1) * some.shape[1] * (np.ptp(some, axis=1) > np.log(_SAME_MIX)) for some in groups
        ]
        if not np.any(scatter):
            break
        group, kind = np.unravel_index(np.argmax(scatter), np.shape(scatter))
        values = groups[group][kind]
        mix[(mix == group) & (logs[kind] > (values.min() + values.max()) / 2)] = count
    return mix


def _levels(
    group: np.ndarray, hardness: np.ndarray, of_period: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The samples that stand for the others, in order of `group`, and how many each stands for."""
    order = np.lexsort((-hardness, group))
    group, hardness = group[order], hardness[order]
    first = np.searchsorted(group, group)
    by_share = np.searchsorted(shares, (np.arange(len(group)) - first) / of_period[order], "right")
    by_hardness = np.log(hardness[first] / hardness) // np.log(_SAME_LEVEL)
    starts = np.flatnonzero(np.diff(group, prepend=-1) | np.diff(by_share, prepend=-1))
    starts = starts[(starts == first[starts]) | (np.diff(by_hardness[starts], prepend=-1) != 0)]
    sizes = np.diff(starts, append=len(group))
    # Times grow faster than the load, so a level's harder requests count for more.
    return order[starts + sizes // 3], sizes

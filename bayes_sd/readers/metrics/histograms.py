"""Percentiles of times and the spread of lengths, where the buckets of vLLM's histograms settle them."""

import math
import re
from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayes_sd.readers.records import PERCENTILES, known
from bayes_sd.runs.lengths import spread_of

TIMES = {
    "latency": "e2e_request_latency_seconds",
    "ttft": "time_to_first_token_seconds",
    # Not inter_token_latency_seconds, which is per step and so rises with speculation.
    "tpot": "request_time_per_output_token_seconds",
}
LENGTHS = {"input_tokens": "request_prompt_tokens", "output_tokens": "request_generation_tokens"}
UNCACHED = "request_prefill_kv_computed_tokens"
_BOUND = re.compile(r"\+Inf|\d+(?:\.\d+)?(?:e[+-]?\d\d?)?")
# Lengths that are rebuilt from buckets stand at these levels, each for as many requests.
_LEVELS = (np.arange(1000) + 0.5) / 1000
# Their mean must be within this ratio of the histogram's own, which is exact.
_SAME_MEAN = 1.15
# With fewer requests than this beyond a bound, its share is mostly chance.
_LEAST_BEYOND = 5
# Across a bucket wider than this ratio, the shape between its bounds is a guess.
_WIDEST_BUCKET = 2.6


def histogram_columns(
    mean: Callable[[str], float | None], buckets: Callable[[str], Mapping[str, float]]
) -> dict[str, Any]:
    """Both functions take a histogram's name. `buckets` gives its counts by their `le` label."""
    columns: dict[str, Any] = {}
    for metric, histogram in TIMES.items():
        counts = _counts(buckets(histogram))
        columns[f"{metric}_s"] = mean(histogram)
        columns |= known({f"{metric}_p{p}_s": percentile(counts, p / 100) for p in PERCENTILES})
    for column, histogram in LENGTHS.items():
        columns[column] = mean(histogram)
        if (lengths := _lengths(_counts(buckets(histogram)), mean(histogram))) is not None:
            columns |= spread_of(column, lengths)
    if (uncached := _lengths(_counts(buckets(UNCACHED)), mean(UNCACHED))) is not None:
        columns["input_tokens_shape"] = spread_of("input_tokens", uncached).get("input_tokens_shape")
    return columns


def _normal_quantile(levels: ArrayLike) -> np.ndarray:
    from scipy.special import ndtri  # Slow to import, and few files have histograms.

    return np.asarray(ndtri(levels))


def _counts(buckets: Mapping[str, float]) -> dict[float, float]:
    # A bucket that only another start of the pod had is NaN.
    counts = {float(le): count for le, count in buckets.items() if _BOUND.fullmatch(le) and count >= 0}
    # Buckets are not scraped at one instant, so one may hold a request more than the next.
    bounds = sorted(counts)
    return dict(zip(bounds, accumulate((counts[bound] for bound in bounds), max), strict=True))


def _lengths(counts: Mapping[float, float], mean: float | None) -> np.ndarray | None:
    """Lengths with these counts and this mean, log-normal between bounds. It takes three filled buckets."""
    total = counts.get(math.inf, 0)
    inner = {
        float(_normal_quantile(count / total)): math.log(bound)
        for bound, count in counts.items()
        if bound > 0 and min(count, total - count) >= _LEAST_BEYOND
    }
    if len(inner) < 2 or not mean:
        return None
    scores, logs = np.array(list(inner.items())).T
    wanted = _normal_quantile(_LEVELS)
    # The outer buckets continue the line of their neighbours, as far as any request went.
    slopes = np.diff(logs) / np.diff(scores)
    beyond = slopes[0] * np.minimum(wanted - scores[0], 0) + slopes[-1] * np.maximum(wanted - scores[-1], 0)
    lowest = max((bound for bound, count in counts.items() if count == 0), default=0)
    highest = min(bound for bound, count in counts.items() if count == total)
    lengths: np.ndarray = np.exp(np.interp(wanted, scores, logs) + beyond).clip(lowest, highest)
    scale = mean / lengths.mean()
    return lengths * scale if 1 / _SAME_MEAN < scale < _SAME_MEAN else None


def percentile(counts: Mapping[float, float], level: float) -> float | None:
    """`counts` has the requests at or below each bound. Between two bounds they are taken as log-normal.

    Prometheus's straight line would put a narrow distribution's p99 at its bucket's top, so a bucket
    that holds the whole tail gives nothing.
    """
    total = counts.get(math.inf, 0)
    for (low, below), (high, within) in pairwise(sorted(counts.items())):
        if below < level * total <= within:
            if min(below, total - within) < _LEAST_BEYOND or not 0 < high <= _WIDEST_BUCKET * low:
                return None
            z_low, z, z_high = _normal_quantile([below / total, level, within / total])
            return float(low * (high / low) ** ((z - z_low) / (z_high - z_low)))
    return None

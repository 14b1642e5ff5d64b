"""Turning a window of one engine's counters into a run, or into the reason it is not one."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, pstdev
from typing import Any, NamedTuple

from bayes_sd.readers.metrics.counters import CounterChange
from bayes_sd.readers.metrics.histograms import histogram_columns
from bayes_sd.readers.metrics.scrape import Metrics

# A window is scraped at the ends of this many equal parts, to see whether its load held still.
PARTS = 4
# With fewer requests, or in a window of fewer latencies, the means are mostly noise and edges.
_MIN_REQUESTS = 10
_MIN_LATENCIES = 3
# The significance level of the chi-squared test that the parts have one rate.
_BY_CHANCE = 0.01
# On a busy server even a small change is significant, so the rates' sd must also be this share of their mean.
_RATE_SPREAD_LIMIT = 0.2
# The requests in flight may change by this many standard deviations, or by this share of the completions.
_DEVIATIONS, _BACKLOG_LIMIT = 3, 0.05
# However few they are, they may not change by more than this share of the completions.
_MOST_BACKLOG = 0.5
# Waiting for more of the latency than this, with a queue that never empties, is an overload.
_QUEUED_SHARE = 0.5
# Beyond this share of lost requests, completions no longer measure the load.
_LOST_LIMIT = 0.2

# The time of a scrape in seconds, and what it read.
Scrape = tuple[float, Metrics]


class Reason(NamedTuple):
    kind: str  # as in "12 windows: 3 idle"
    text: str  # for one window


def why_not_a_run(scrapes: Sequence[Scrape]) -> Reason | None:
    """The law describes a steady state, so a window that clearly had none would bias the fit."""
    from scipy.special import chdtrc  # Slow to import, and only metrics need it.

    (start, first), (end, last) = scrapes[0], scrapes[-1]
    change = CounterChange(first, last)
    completed, before, after = change.completed, _in_flight(first), _in_flight(last)
    if completed == 0 and after == 0:
        return Reason("idle", "idle")
    if completed < _MIN_REQUESTS:
        text = f"only {completed} requests finished, and a run needs {_MIN_REQUESTS}; try a longer --duration"
        return Reason("with too few requests", text)
    latency = change.mean("e2e_request_latency_seconds")
    if latency is None:
        return Reason("without a latency", "the server recorded no latency")
    if latency * _MIN_LATENCIES > end - start:
        text = f"requests took {latency:.3g} s, too long for this window; try a longer --duration"
        return Reason("too short for their requests", text)

    # The number in flight is roughly Poisson, so its two readings differ by about the root of their sum.
    by_chance = max(_DEVIATIONS * math.sqrt(before + after), _BACKLOG_LIMIT * completed)
    if abs(after - before) > min(by_chance, _MOST_BACKLOG * completed):
        return Reason("not steady", f"not steady: requests in flight went from {before:g} to {after:g}")
    rates = [CounterChange(a, b).completed / (t_b - t_a) for (t_a, a), (t_b, b) in pairwise(scrapes)]
    spread = pstdev(rates) / fmean(rates)
    if spread > _RATE_SPREAD_LIMIT and chdtrc(len(rates) - 1, completed * spread**2) < _BY_CHANCE:
        text = f"not steady: the rate moved between {min(rates):.3g} and {max(rates):.3g} requests/s"
        return Reason("not steady", text)

    queued = change.mean("request_queue_time_seconds") or 0
    if queued > _QUEUED_SHARE * latency and all(
        metrics.total("num_requests_waiting") for _, metrics in scrapes
    ):
        text = "overloaded: the queue never emptied, so completions show the capacity and not the demand"
        return Reason("overloaded", text)
    if (lost := change.failed + _abandoned(change)) > _LOST_LIMIT * completed:
        text = f"{lost} requests failed or were cancelled, so completions understate the load"
        return Reason("losing requests", text)
    return None


def window_run(scrapes: Sequence[Scrape]) -> dict[str, Any]:
    (start, first), (end, last) = scrapes[0], scrapes[-1]
    change = CounterChange(first, last)
    rate = change.completed / (end - start)
    return {
        **histogram_columns(change.mean, change.buckets),
        "prefix_hit_rate": change.prefix_hit_rate,
        # In a steady state, what completes is what arrived.
        "arrivals": "poisson",
        "rps": rate,
        "achieved_rps": rate,
        "requests": change.completed - change.failed,
        "failed": change.failed,
        "duration_s": end - start,
        **change.acceptance,
    }


def _in_flight(metrics: Metrics) -> float:
    return (metrics.total("num_requests_running") or 0) + (metrics.total("num_requests_waiting") or 0)


def _abandoned(change: CounterChange) -> int:
    """A request whose client hangs up is counted at its first token and never again."""
    # Those running at the end may have had their first token. Not subtracting the ones running at the
    # start makes this a lower bound, as it should be: the gauge lags the counters.
    return max(
        0, round(change.started - change.completed - (change.after.total("num_requests_running") or 0))
    )

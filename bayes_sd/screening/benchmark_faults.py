"""Faults of a benchmark that would pass for limits of the server: a warm-up stall, and a client's limit."""

import numpy as np
import pandas as pd

from bayes_sd.model.batch_cap import Limits, batch_cap
from bayes_sd.model.findings import CLIENT_LIMIT, STALL, Finding, finding
from bayes_sd.model.headroom import SURE, least_cache
from bayes_sd.model.priors import default_priors
from bayes_sd.model.setups import Setup
from bayes_sd.servers import footprint

# Mean over median TTFT. Uneven prompts give up to about 3; once one run has stalled, less will do.
_STALL_RATIO, _FURTHER_STALL_RATIO = 5.0, 2.0
_LEAST_STALL_SHARE = 0.02  # of the latency: less changes no answer
_SLOWEST_PREFILL = 0.1  # of peak FLOP/s: up to that time, the slow requests may just have missed the cache
_LEAST_USUAL_CAP = 16  # hardly anyone sets max_num_seqs lower without saying so
_PLAIN_QUEUE = 0.3  # median TTFT over latency, at which most requests queued
_PEAK_SDS = 3  # how far an open loop's batch swings above its mean
_LONGEST_WAIT = 1.5  # times a request's own time, in a closed loop whose median request did not wait
_STALL_SD = 0.03  # of the log latency: the requests after a stall meet an uneven batch

# A server that falls behind for a time T makes the mean request wait T / 2, and a run's slowest request takes
# up to this many mean latencies to drain. Any more lost time was lost before the requests were sent.
_DRAIN_LATENCIES = 6
_CHANCE_SDS = 3  # by which random arrivals may fall short
_LEAST_SHORTFALL = 0.1  # of the offered rate
_ALIKE = 1.15  # the ratio within which two runs' latencies, or their rates, are the same
_MOST_WAITING = 0.15  # TTFT over latency: more may be a queue at the server,
_MOST_SLOWDOWN = 3  # unless the run is within this factor of the quickest
_BINDING = 0.8  # of a stated client cap: that limit is known, and the run is read by it
# A closed loop of so many requests for each client hardly feels its end, so nearly all its clients are busy.
_LONG_LOOP, _LEAST_BUSY = 10, 0.6

_REASONS = {
    STALL: "a warm-up stall: its median TTFT is used in place of the mean",
    CLIENT_LIMIT: "held back by a client or gateway: it is used at the load that got through",
}


def without_faults(runs: pd.DataFrame, setups: list[Setup]) -> tuple[pd.DataFrame, np.ndarray]:
    """The runs as the server met them, and each one's fault or ""."""
    latency, stall = _latency(runs), runs.ttft_s - runs.ttft_p50_s
    stalled = _stalled(runs, setups, latency)
    held = _held_back(runs, setups, latency) & ~stalled
    closed = runs.arrivals == "closed"
    mended = runs.assign(
        latency_s=runs.latency_s.mask(stalled, runs.latency_s - stall),
        ttft_s=runs.ttft_s.mask(stalled),
        achieved_rps=runs.achieved_rps.mask(stalled & closed, runs.achieved_rps * latency / (latency - stall))
        # An open loop that stalled at its end may have fallen short of its rate for that alone.
        .mask(stalled & ~closed),
        arrivals=runs.arrivals.mask(held, "closed"),
        concurrency=runs.concurrency.mask(held, np.maximum(runs.achieved_rps * latency, 1)),
    )
    return mended, np.select([stalled, held], [STALL, CLIENT_LIMIT], "")


def with_faults(screened: pd.DataFrame, faults: np.ndarray) -> pd.DataFrame:
    """What screening made of the mended runs. Their percentiles are not those of the load they name."""
    is_faulty = faults != ""
    return screened.assign(
        fault=faults,
        reason=screened.reason.mask(screened.reason == "", [_REASONS.get(fault, "") for fault in faults]),
        latency_sd=np.hypot(screened.latency_sd, _STALL_SD * (faults == STALL)),
        ttft=screened.ttft.mask(faults == CLIENT_LIMIT),
        steady=screened.steady & ~is_faulty,
    )


def fault_findings(runs: pd.DataFrame, setups: list[Setup], screened: pd.DataFrame) -> list[Finding]:
    rows = np.flatnonzero(screened.fault != "")
    labels = np.array([setups[row].deployment.label for row in rows], dtype=str)
    found = []
    for (label, fault), some in (
        runs.iloc[rows].assign(row=rows).groupby([labels, screened.fault.values[rows]])
    ):
        if fault == STALL:
            figures = {"ratio": (some.ttft_s / some.ttft_p50_s).max()}
        else:
            figures = {"least_rps": some.achieved_rps.min(), "most_rps": some.achieved_rps.max()}
        found.append(finding(fault, label, some.row, figures))
    return found


def _latency(runs: pd.DataFrame) -> pd.Series:
    return runs.latency_s.fillna(runs.ttft_s + (runs.output_tokens - 1) * runs.tpot_s)


def _stalled(runs: pd.DataFrame, setups: list[Setup], latency: pd.Series) -> np.ndarray:
    """A few requests waited far longer than prefills explain, on a server that cannot have been full."""
    closed, excess = runs.arrivals == "closed", runs.ttft_s - runs.ttft_p50_s
    ratio = (runs.ttft_s / runs.ttft_p50_s).to_numpy()
    suspect = (ratio > _FURTHER_STALL_RATIO) & (excess > _LEAST_STALL_SHARE * latency) & (excess < latency)
    if not (suspect & (ratio > _STALL_RATIO)).any():
        return np.zeros(len(runs), dtype=bool)
    prefill = np.array([_slowest_prefill(setup) for setup in setups])
    # A closed loop's first requests start together, and wait for each other's prefills.
    opening = (runs.concurrency / runs.requests).fillna(1.0) * runs.concurrency / 2
    suspect &= excess > prefill + np.minimum(prefill, runs.ttft_p50_s) * opening.where(closed, 0.0)

    in_flight = runs.concurrency.where(closed, runs.rps * latency)
    swing = _PEAK_SDS * np.sqrt(in_flight / runs.burstiness.fillna(1.0).clip(upper=1))
    peak, running = in_flight + swing.where(~closed, 0.0), in_flight * (1 - runs.ttft_s / latency)
    labels = np.array([(setup.drafter or setup.deployment).label for setup in setups])
    queues = runs.ttft_p50_s > np.maximum(_PLAIN_QUEUE * latency, prefill)
    shown_cap = running.where(queues).groupby(labels).transform("min")
    shown_room = running.where(closed & ~suspect & ~queues).groupby(labels).transform("max")
    least_cap = np.fmin(np.fmax(_ALIKE * shown_room, _LEAST_USUAL_CAP), shown_cap)
    too_long = (closed & (runs.ttft_p99_s > _LONGEST_WAIT * (latency - excess)) & shown_cap.isna()).to_numpy()
    stalled = suspect.to_numpy(copy=True)
    for row in np.flatnonzero(stalled & ~too_long):
        stalled[row] = peak.iloc[row] <= _least_cap(setups[row], least_cap.iloc[row])
    deployments = np.array([setup.deployment.label for setup in setups])
    return stalled & np.isin(deployments, deployments[stalled & (ratio > _STALL_RATIO)])


def _slowest_prefill(setup: Setup) -> float:
    target = setup.deployment
    return 2 * target.active_params * setup.prompt_work / (target.peak * target.gpus * _SLOWEST_PREFILL)


def _least_cap(setup: Setup, max_num_seqs: float) -> float:
    """What the row's own settings and the least likely cache allow."""
    target = setup.deployment
    cache = least_cache(target.server, target.memory_share, default_priors(), SURE)
    tokens = cache / footprint.cache_shape(target.server).per_token
    return float(batch_cap(setup, Limits(np.array([tokens]), np.array([max_num_seqs])))[0])


def _held_back(runs: pd.DataFrame, setups: list[Setup], latency: pd.Series) -> np.ndarray:
    """Less load arrived than the run names, and no queue at the server accounts for the rest."""
    closed = runs.arrivals == "closed"
    lost = runs.failed.fillna(0) + runs.unfinished.fillna(0)
    sent = runs.achieved_rps * (1 + (lost / runs.requests).fillna(0))
    shortfall, duration = 1 - sent / runs.rps, runs.duration_s.fillna(runs.requests / runs.achieved_rps)
    by_chance = _CHANCE_SDS / np.sqrt(duration * sent * runs.burstiness.fillna(1.0))
    unexplained = shortfall - by_chance.where(runs.arrivals != "constant", 0.0)
    missing = unexplained * duration > _DRAIN_LATENCIES * latency

    # Without its duration, a run that fell short is held against one that kept up at that throughput.
    settings, kept_up = np.array([setup.label for setup in setups]), shortfall <= _LEAST_SHORTFALL
    for row in np.flatnonzero(duration.isna() & (shortfall > 2 * _LEAST_SHORTFALL)):
        alike = kept_up & (settings == settings[row]) & (_ALIKE * latency > latency.iloc[row])
        missing.iloc[row] = (alike & (sent < _ALIKE * sent.iloc[row])).any()

    quickest = latency.groupby(settings).transform("min")
    calm = (runs.ttft_s.fillna(runs.ttft_p50_s) < _MOST_WAITING * latency) | (
        (latency < _MOST_SLOWDOWN * quickest) & kept_up.groupby(settings).transform("any")
    )
    in_flight = sent * latency
    in_open = missing & (shortfall > _LEAST_SHORTFALL) & calm & ~(in_flight > _BINDING * runs.concurrency)
    is_idle = closed & (runs.concurrency > 1) & (in_flight < _LEAST_BUSY * runs.concurrency)
    in_closed = is_idle & (runs.requests.fillna(duration * sent) >= _LONG_LOOP * runs.concurrency)
    # A loop of unknown length may have been short, unless one with fewer clients, all busy, did the same.
    is_busy = closed & (in_flight > _BINDING * runs.concurrency)
    for row in np.flatnonzero(is_idle & duration.isna()):
        alike = is_busy & (settings == settings[row]) & (_ALIKE * latency > latency.iloc[row])
        in_closed.iloc[row] = (
            alike & (sent < _ALIKE * sent.iloc[row]) & (_ALIKE * sent > sent.iloc[row])
        ).any()
    return np.where(closed, in_closed, in_open)

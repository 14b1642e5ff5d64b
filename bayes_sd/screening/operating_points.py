"""What each run can tell the model: a steady operating point, the capacity, or nothing."""

from statistics import NormalDist

import numpy as np
import pandas as pd

from bayes_sd.law.load import batch_seen, share_of_rate, variability
from bayes_sd.model.findings import SATURATED, SET_ASIDE, USED
from bayes_sd.model.setups import Setup
from bayes_sd.model.thresholds import RULES
from bayes_sd.runs.extent import sending_seconds
from bayes_sd.screening.benchmark_faults import with_faults, without_faults
from bayes_sd.screening.prefill_load import length_cvs, token_budgets

_NUDGE = 1e-6  # for a slope by finite differences
_TINY = 1e-9


def screen(runs: pd.DataFrame, setups: list[Setup]) -> pd.DataFrame:
    """For each run its `status` and `reason`, and the observation that the likelihood takes from it.

    `latency` at `batch` is the operating point, with `latency_sd` for how it had to be derived. `feedback` is
    d log batch / d log latency. `running` is the batch that was being served, and `at_cap` says that
    requests queued behind it. `fault` names a fault of the benchmark that was taken out first. `decoding` is
    observed in place of the latency, where a run gives only TPOT.
    """
    mended, faults = without_faults(runs, setups)
    return with_faults(_screened(mended, setups), faults)


def _screened(runs: pd.DataFrame, setups: list[Setup]) -> pd.DataFrame:
    latency, latency_sd = _mean_latency(runs, [setup.request_label for setup in setups])
    ttft, ttft_sd = _mean_ttft(runs, latency)
    closed = (runs.arrivals == "closed").to_numpy()
    offered, achieved, concurrency = (
        runs[name].to_numpy() for name in ("rps", "achieved_rps", "concurrency")
    )
    throughput = np.where(np.isnan(achieved) & closed, concurrency / latency, achieved)
    server = pd.Series([(setup.drafter or setup.deployment).label for setup in setups])
    setting = pd.Series([setup.label for setup in setups])
    unfinished = runs.unfinished.fillna(0).to_numpy()

    prefill = _unqueued_ttft(ttft, np.array([setup.uncached for setup in setups]), server)
    waiting = ttft / latency
    # Requests that start together also wait, but only for prefills, so for no more than prefill's share.
    queued = (waiting > np.maximum(throughput * prefill + RULES.wait_margin, RULES.least_waiting)) & (
        ttft > RULES.queued_ttft_ratio * prefill
    )
    queued |= (waiting > RULES.surely_waiting) & (throughput * ttft > RULES.surely_queued)
    in_flight = np.where(closed, np.minimum(throughput * latency, concurrency), np.nan)
    queued |= _clients_queue(ttft, waiting, in_flight, setting)
    stated_cap = runs.max_num_seqs.to_numpy()
    queued |= in_flight > RULES.cap_margin * stated_cap
    # A queue in front of a separate prefill pool is that pool's, and leaves the decode pool steady.
    has_pools = np.array([bool(setup.server.pools) for setup in setups])
    queued &= ~has_pools
    fastest = pd.Series(latency).groupby(setting).transform("min").to_numpy()
    # A run that drains at its end falls short of the offered rate by about latency / duration.
    shortfall = 1 - achieved / offered
    drain = np.nan_to_num(RULES.drain_latencies * latency / runs.duration_s.to_numpy())
    fell_behind = ~closed & (shortfall > np.clip(drain, RULES.least_shortfall, RULES.most_shortfall))
    overloaded = fell_behind | (~closed & (offered * latency > concurrency))
    long_waits = (waiting > RULES.overload_waiting) & (ttft > RULES.overload_ttft_ratio * prefill)
    overloaded |= ~closed & np.isnan(achieved) & ((latency > RULES.overload_slowdown * fastest) | long_waits)
    saturated = queued | overloaded
    service = np.where(saturated & (ttft < latency), latency - ttft + np.minimum(prefill, ttft), latency)
    # Without TTFT the wait is hidden in the latency: a stated cap, or else the calmer runs, tell it apart.
    blind = saturated & np.isnan(ttft)
    on_line = _service_on_line(throughput, latency, setting, steady=~saturated, wanted=blind)
    unqueued = np.where(closed, stated_cap / throughput, np.fmin(on_line, stated_cap / throughput))
    hidden_queue = blind & (queued | (unqueued < RULES.hidden_queue * latency))
    queued, service = queued | hidden_queue, np.where(hidden_queue, unqueued, service)
    full = (concurrency >= RULES.ceiling_concurrency) & (latency > RULES.ceiling_slowdown * fastest)
    ceiling = pd.Series(np.where(closed & full, throughput, np.nan))
    at_ceiling = ~closed & (
        offered >= RULES.at_ceiling * ceiling.groupby(setting).transform("max").to_numpy()
    )
    cut_off = (unfinished > RULES.most_unfinished * (unfinished + runs.requests.to_numpy())) & (
        unfinished > RULES.harmless_unfinished
    )

    # All sent at once and none replaced: it has no steady state, and its queue may be for prefills alone.
    sent = (runs.requests + runs.failed.fillna(0)).to_numpy()
    wave = closed & (concurrency > 1) & (sent <= concurrency) & (unfinished == 0)

    verdicts = [
        (np.isnan(latency), SET_ASIDE, "it gives no latency, TPOT or closed-loop throughput"),
        (
            runs.failed.to_numpy() > RULES.most_failed * (runs.failed + runs.requests).to_numpy(),
            SET_ASIDE,
            "over a tenth of its requests failed",
        ),
        (
            (unfinished > 0) & (service > runs.duration_s.to_numpy() / RULES.least_latencies),
            SET_ASIDE,
            "cut off: the run lasted less than three requests' time",
        ),
        (cut_off & ~closed & ~queued, SET_ASIDE, "cut off: over a tenth of its requests were unfinished"),
        (saturated & np.isnan(throughput), SET_ASIDE, "overloaded, and it gives no achieved_rps"),
        (wave & queued, SATURATED, "one wave, in which requests queued: it informs the capacity, roughly"),
        (wave, USED, "one wave, sent at once: only its mean latency is used"),
        (queued, SATURATED, "requests queued behind a full batch: it informs the capacity"),
        (overloaded, SATURATED, "the server did not keep up with the offered rate: it informs the capacity"),
        (at_ceiling, SET_ASIDE, "offered at the server's ceiling, so not a steady state"),
        (cut_off, USED, "cut off: only its throughput is used"),
    ]
    status, reason = (
        np.select([mask for mask, *_ in verdicts], [verdict[part] for verdict in verdicts], default)
        for part, default in ((1, USED), (2, ""))
    )
    saturated = status == SATURATED

    steady = (status == USED) & ~cut_off & ~wave
    prompt_cv, output_cv = length_cvs(runs, setups, steady)
    # Without a count of its requests, a run's shortfall is taken to be one latency of draining.
    seconds = (
        sending_seconds(runs).fillna(latency * runs.achieved_rps / (runs.rps - runs.achieved_rps)).to_numpy()
    )
    open_in_flight, more = (
        offered * each * share_of_rate(each, seconds, output_cv) for each in (latency, latency * (1 + _NUDGE))
    )
    gaps = variability(runs.arrivals.to_numpy(), runs.burstiness.to_numpy())
    open_batch, nudged = batch_seen(open_in_flight, gaps), batch_seen(more, gaps)
    closed_batch = np.clip(
        throughput * latency, np.maximum(RULES.least_closed_batch * concurrency, 1), concurrency
    )
    closed_batch = np.where(
        wave, np.maximum(closed_batch, RULES.least_wave_batch * concurrency), closed_batch
    )
    latency_sd = np.where(
        wave, np.hypot(latency_sd, RULES.wave_sd * (1 - in_flight / concurrency)), latency_sd
    )
    batch = np.where(
        saturated, np.maximum(throughput * service, 1), np.where(closed, closed_batch, open_batch)
    )
    decoding = ((runs.output_tokens - 1) * runs.tpot_s.fillna(runs.tpot_p50_s)).to_numpy()
    decoding = np.where(steady & (decoding > 0) & (latency_sd == RULES.from_tpot_sd), decoding, np.nan)
    latency_sd = np.where(decoding > 0, np.where(closed, RULES.decoding_sd, RULES.tpot_batch_sd), latency_sd)
    decoding = np.where(has_pools & steady & (ttft < latency), latency - ttft, decoding)
    latency_sd = np.where(
        (decoding > 0) & runs.tpot_s.isna(), np.hypot(latency_sd, RULES.from_median_sd), latency_sd
    )
    screened = pd.DataFrame(
        {
            "status": status,
            "reason": reason,
            "latency": np.where(saturated, service, latency),
            "latency_sd": np.hypot(latency_sd, RULES.saturated_sd * saturated),
            "batch": batch,
            "feedback": np.where(closed | saturated, 0.0, (nudged / open_batch - 1) / _NUDGE),
            "ttft": np.where(steady & (ttft > 0), ttft, np.nan),
            "ttft_sd": np.hypot(ttft_sd, np.where(closed & (batch > 1), RULES.closed_ttft_sd, RULES.ttft_sd)),
            "running": np.where(
                saturated & ~wave,
                batch,
                np.where(wave, np.maximum(in_flight, 1), np.where(closed, batch, open_in_flight))
                * (1 - np.nan_to_num(waiting)),
            ),
            "at_cap": saturated & queued & ~wave,
            "steady": steady,
            "decoding": decoding,
            "prompt_cv": prompt_cv,
        }
    )
    return screened.assign(
        token_budget=token_budgets(setups, screened.running.where(status != SET_ASIDE).to_numpy())
    )


def _first_available(choices: list[tuple[pd.Series, float | pd.Series]]) -> tuple[np.ndarray, np.ndarray]:
    masks = [value.to_numpy() > 0 for value, _ in choices]
    return (
        np.select(masks, [value.to_numpy() for value, _ in choices], np.nan),
        np.select(masks, [np.asarray(sd) for _, sd in choices], 0.0),
    )


def _mean_latency(runs: pd.DataFrame, workloads: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The mean from the most direct columns that a run has, and the standard deviation of its logarithm that
    this adds.
    """
    decoded = runs.output_tokens - 1
    z95, z99 = NormalDist().inv_cdf(0.95), NormalDist().inv_cdf(0.99)
    # Latency is taken to be log-normal across requests, with this sigma.
    guess = np.hypot(
        (runs.output_tokens_sd / runs.output_tokens).fillna(RULES.usual_length_cv), RULES.server_jitter_cv
    )
    by_p99 = np.log(runs.latency_p99_s / runs.latency_p50_s) / z99
    usual = by_p99.groupby(np.array(workloads)).transform("median")
    sigma = (np.log(runs.latency_p95_s / runs.latency_p50_s) / z95).fillna(
        by_p99.clip(upper=RULES.paused_spread * usual)
    )
    skew = sigma.fillna(guess).clip(0, 1) ** 2 / 2
    ttft = runs.ttft_s.fillna(runs.ttft_p50_s)
    tpot = runs.tpot_s.fillna(runs.tpot_p50_s)
    return _first_available(
        [
            (runs.latency_s, 0.0),
            (runs.ttft_s + decoded * runs.tpot_s, 0.0),
            (runs.latency_p50_s * np.exp(skew), RULES.from_median_sd + skew / 2),
            (ttft + decoded * tpot, RULES.from_median_parts_sd),
            (
                (runs.concurrency / runs.achieved_rps).where(runs.arrivals == "closed"),
                RULES.from_throughput_sd,
            ),
            (runs.latency_p95_s * np.exp(guess**2 / 2 - z95 * guess), RULES.from_p95_sd + guess / 2),
            (runs.latency_p99_s * np.exp(guess**2 / 2 - z99 * guess), RULES.from_p99_sd + guess),
            (runs.output_tokens * tpot * RULES.latency_over_decoding, RULES.from_tpot_sd),
            (
                runs.output_tokens * runs.tpot_p95_s.fillna(runs.tpot_p99_s) * RULES.mean_over_tail_tpot,
                RULES.from_tpot_tail_sd,
            ),
        ]
    )


def _mean_ttft(runs: pd.DataFrame, latency: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rest = runs.latency_s - (runs.output_tokens - 1) * runs.tpot_s
    return _first_available(
        [
            (runs.ttft_s, 0.0),
            (runs.ttft_p50_s, RULES.ttft_from_median_sd),
            (rest.where(rest > RULES.least_rest * latency), RULES.ttft_from_rest_sd),
        ]
    )


def _clients_queue(
    ttft: np.ndarray, waiting: np.ndarray, in_flight: np.ndarray, setting: pd.Series
) -> np.ndarray:
    """Closed loops just past the cap, whose wait alone could pass for prefills.

    Waiting for prefills grows no faster than the number of clients. At the cap TTFT jumps, and the running
    batch stops growing.
    """
    queued, per_client, running = np.zeros(len(ttft), dtype=bool), ttft / in_flight, in_flight * (1 - waiting)
    for rows in setting.groupby(setting).indices.values():
        rows = rows[np.isfinite(per_client[rows])]
        rows = rows[np.argsort(in_flight[rows])]
        jumped = per_client[rows] > RULES.ttft_jump * np.minimum.accumulate(per_client[rows])
        queued[rows] = jumped & (running[rows] > RULES.nearly_fullest * running[rows].max(initial=0))
    return queued & (waiting > RULES.least_waiting)


def _service_on_line(
    throughput: np.ndarray, latency: np.ndarray, setting: pd.Series, *, steady: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """The latency at which the straight law through a setting's steady runs gives each throughput, or NaN."""
    service, batch = np.full(len(latency), np.nan), throughput * latency
    for label in setting[wanted].unique():
        same = (setting == label).to_numpy()
        known = same & steady & np.isfinite(batch)
        if known.any():
            spans = np.ptp(batch[known]) > 1
            c2 = max(np.polyfit(batch[known], latency[known], 1)[0], 0.0) if spans else 0.0
            c1 = np.mean(latency[known] - c2 * batch[known])
            service[same] = c1 / np.maximum(1 - throughput[same] * c2, _TINY)
    return np.where(service > 0, service, np.nan)


def _unqueued_ttft(ttft: np.ndarray, prompt: np.ndarray, server: pd.Series) -> np.ndarray:
    """An upper bound on each run's TTFT without a queue, from the quickest runs of its server."""
    bound = np.full(len(ttft), np.nan)
    for rows in server.groupby(server).indices.values():
        rows = rows[np.argsort(prompt[rows], kind="stable")]
        longer_prompts = np.fmin.accumulate(ttft[rows][::-1])[::-1]
        shorter_prompts = np.fmin.accumulate(ttft[rows] / prompt[rows]) * prompt[rows]
        bound[rows] = np.fmin(longer_prompts, shorter_prompts)
    return bound

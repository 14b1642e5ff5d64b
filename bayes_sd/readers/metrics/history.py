"""Runs from engines' histories: steady windows, pooled by load within each start of a server."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from prometheus_client.samples import Sample

from bayes_sd.errors import InputError
from bayes_sd.readers.metrics.counters import CounterChange
from bayes_sd.readers.metrics.histograms import LENGTHS, TIMES, UNCACHED
from bayes_sd.readers.metrics.scrape import Metrics
from bayes_sd.readers.metrics.series import (
    BY_POSITION,
    CACHE_INFO,
    CREATED,
    GENERATED,
    SCRAPE_TIME,
    STEP_S,
    EngineHistory,
    TimeSeries,
    engines_in,
    with_ranks_joined,
)
from bayes_sd.readers.metrics.windows import PARTS, Scrape, why_not_a_run, window_run
from bayes_sd.readers.records import Contents, ToolRun

_NEEDED = tuple(
    f"{name}_{part}" for name in (TIMES["latency"], *LENGTHS.values()) for part in ("sum", "count")
)
METRICS = (
    *(
        f"{name}_{part}"
        for name in (*TIMES.values(), *LENGTHS.values(), UNCACHED)
        for part in ("sum", "count", "bucket")
    ),
    *("request_queue_time_seconds_sum", "request_queue_time_seconds_count"),
    *(GENERATED, "request_success_total", "num_requests_running", "num_requests_waiting"),
    *("prefix_cache_hits_total", "prefix_cache_queries_total", CREATED, CACHE_INFO),
    *("spec_decode_num_drafts_total", "spec_decode_num_draft_tokens_total", BY_POSITION),
)
# Windows within these ratios of requests in flight and of length are pooled. They are not pooled by rate:
# latency is linear in the requests in flight, but near capacity it curves steeply with the rate.
_SAME_IN_FLIGHT, _SAME_LENGTH = 1.25, 1.4
# A window is dropped if the sd of its parts' latencies is over this share of their mean, and over this many
# standard errors, which assumes that a request's latency has an sd as large as its mean.
_LATENCY_SPREAD, _STANDARD_ERRORS = 0.08, 2
# A step this much longer than the usual one has a gap in it, and one this much shorter repeats a scrape.
_UNEVEN_STEP = 1.5


@dataclass(frozen=True)
class _Window:
    first: int
    last: int
    values: dict[str, Any]


def read_history(series: list[TimeSeries], place: str, is_mixture: Callable[[str], bool]) -> Contents:
    names = {each.name for each in series}
    if not names - {"", SCRAPE_TIME}:
        raise InputError(
            f"{place}: it holds no vLLM metric by name; runs need the counters as they are, not a rate"
        )
    if missing := [name for name in _NEEDED if name not in names]:
        use = "; it serves `bayes-sd plan` as a traffic curve" if "request_success_total" in names else ""
        raise InputError(f"{place}: Prometheus's series lack vllm:{missing[0]}, which runs need{use}")
    contents, reasons = Contents(), Counter[str]()
    caches = [each for each in series if each.name == CACHE_INFO]
    # Where the counters of speculation were not asked for, their absence does not mean that it was off.
    tells_k = SCRAPE_TIME in names or BY_POSITION in names
    engines = with_ranks_joined(engines_in(each for each in series if each.name), is_mixture)
    prefill = [engine for engine in engines if engine.only_prefills]
    decode = [engine for engine in engines if not engine.only_prefills]
    for engine in decode or prefill:
        for points in _starts(engine):
            pools = defaultdict(list)
            for window in _steady_windows(engine, points, reasons):
                pools[_operating_point(window.values)].append(window)
            shared = _server_columns(engine, points, caches, tells_k=tells_k) if pools else {}
            for windows in (pools[key] for key in sorted(pools)):
                contents.runs.append(run := _pooled(engine, windows, shared, place))
                if prefill and decode:
                    _add_pools(run, *(_beside(engine, windows[0], pool) for pool in (prefill, decode)))
    used = sum(run.values["windows"] for run in contents.runs)
    if reasons:
        listed = "; ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
        contents.refused.append(
            f"{place}: {reasons.total():,} of {reasons.total() + used:,} windows: {listed}"
        )
    elif not contents.runs:
        raise InputError(
            f"{place}: no engine has {PARTS + 1} times in a row at which all its counters are known"
        )
    _flag_rollouts(contents.runs)
    return contents


def _starts(engine: EngineHistory) -> list[np.ndarray]:
    """The grid's points at which the engine was scraped, split wherever it restarted."""
    if not all((name, ()) in engine.rows for name in _NEEDED):
        return []
    points = np.flatnonzero(np.isfinite([engine.rows[name, ()] for name in _NEEDED]).all(axis=0))
    if len(points) <= PARTS:
        return []
    # A saved answer may have a finer step than the windows need.
    points = points[:: max(1, round(STEP_S / float(np.median(np.diff(engine.grid[points])))))]
    restarted = (np.diff([engine.rows[name, ()][points] for name in _NEEDED]) < 0).any(axis=0)
    restarted |= np.diff(_k(engine, points)) != 0
    if (CREATED, ()) in engine.rows:
        restarted |= np.abs(np.diff(engine.rows[CREATED, ()][points])) > 0
    return np.split(points, np.flatnonzero(restarted) + 1)


def _k(engine: EngineHistory, points: np.ndarray) -> np.ndarray:
    return sum((np.isfinite(row[points]) for row in engine.of(BY_POSITION).values()), np.zeros(len(points)))


def _steady_windows(engine: EngineHistory, points: np.ndarray, reasons: Counter[str]) -> Iterator[_Window]:
    times = engine.scrape_times
    usual = np.median(np.diff(engine.grid[points])) if len(points) > 1 else 0
    rows = [
        (name, dict(own), row) for (name, own), row in engine.rows.items() if not name.endswith("_bucket")
    ]
    for first in range(0, len(points) - PARTS, PARTS):
        window = points[first : first + PARTS + 1]
        steps = np.diff(times[window]) / usual
        has_holes = any(
            0 < np.isnan(row[window]).sum() <= PARTS
            for name, _, row in rows
            if name != "request_success_total"
        )
        if has_holes or steps.max() > _UNEVEN_STEP or steps.min() < 1 / _UNEVEN_STEP:
            reasons["with a gap"] += 1
            continue
        scrapes = [(float(times[point]), _metrics_at(rows, [point])) for point in window]
        if reason := why_not_a_run(scrapes):
            reasons[reason.kind] += 1
            continue
        values = window_run(scrapes)
        if not all(values[name] for name in ("input_tokens", "output_tokens", "requests")):
            reasons["without lengths"] += 1
        elif _latency_moved(scrapes, values["requests"]):
            reasons["not steady"] += 1
        else:
            yield _Window(window[0], window[-1], values)


def _metrics_at(rows: list[tuple[str, dict[str, str], np.ndarray]], points: list[int]) -> Metrics:
    """Added up over the points. A reason to finish has no count until it first occurs."""
    samples = defaultdict(list)
    for name, labels, row in rows:
        values = [row.item(point) for point in points]
        total = (
            sum(v for v in values if not math.isnan(v)) if name == "request_success_total" else sum(values)
        )
        if not math.isnan(total):
            samples[name].append(Sample(name, labels, total))
    return Metrics(dict(samples))


def _operating_point(values: dict[str, Any]) -> tuple[int, ...]:
    lengths = (round(math.log(values[name], _SAME_LENGTH)) for name in ("input_tokens", "output_tokens"))
    return (*lengths, round(math.log(values["rps"] * values["latency_s"], _SAME_IN_FLIGHT)))


def _latency_moved(scrapes: list[Scrape], requests: float) -> bool:
    means = [CounterChange(a, b).mean(TIMES["latency"]) for (_, a), (_, b) in pairwise(scrapes)]
    known = np.array([mean for mean in means if mean])
    by_chance = _STANDARD_ERRORS * math.sqrt(PARTS / requests)
    return bool(known.std() > max(_LATENCY_SPREAD, by_chance) * known.mean())


def _server_columns(
    engine: EngineHistory, points: np.ndarray, caches: list[TimeSeries], *, tells_k: bool
) -> dict[str, Any]:
    """The cache's settings are labels of a series of their own, for each of the pod's engines."""
    middle = engine.grid[points[len(points) // 2]]
    pod = {name: value for name, value in engine.labels.items() if name not in ("model_name", "engine")}
    own = [each for each in caches if pod.items() <= each.labels.items() and middle in each.times]
    cache = Metrics({CACHE_INFO: [Sample(CACHE_INFO, each.labels, 1) for each in own]} if own else {})
    return cache.cache_columns | {
        "model": engine.labels.get("model_name"),
        "k": int(_k(engine, points)[0]) if tells_k else None,
        "sweep": f"{engine.name}-{_when(engine.grid[points[0]])}",
    }


def _pooled(engine: EngineHistory, windows: list[_Window], shared: dict[str, Any], place: str) -> ToolRun:
    """Together, the windows' counters changed by the sum of their ends less the sum of their starts."""
    firsts, lasts = [window.first for window in windows], [window.last for window in windows]
    rows = [(name, dict(own), row) for (name, own), row in engine.rows.items()]
    duration = sum(window.values["duration_s"] for window in windows)
    values = window_run([(0, _metrics_at(rows, firsts)), (duration, _metrics_at(rows, lasts))])
    held, ranks = engine.ranks
    values["rps"] = values["achieved_rps"] = rate = values["rps"] * ranks / held
    run = ToolRun(f"{place} {shared['sweep']} at {rate:.3g} rps", shared | values)
    run.add({"data_parallel": ranks if ranks > 1 else None, "windows": len(windows)})
    run.add({"first_seen": _when(engine.grid[firsts[0]]), "last_seen": _when(engine.grid[lasts[-1]])})
    if held < ranks:
        run.flags.append(
            ("rps", f"its pod has {held} of a replica's {ranks} ranks; all are taken to be as busy")
        )
    elif engine.labels.get("engine", "0") != "0":
        cause = "its pod's engines count as independent servers. If they are a mixture's ranks, set the model"
        run.flags.append(("data_parallel", cause))
    return run


def _beside(engine: EngineHistory, window: _Window, pool: list[EngineHistory]) -> list[EngineHistory]:
    return [other for other in pool if other.fleet == engine.fleet and engine.grid[window.last] in other.grid]


def _add_pools(run: ToolRun, prefill: list[EngineHistory], decode: list[EngineHistory]) -> None:
    """A decode server sees neither the wait for the prefill nor the prompt's cache hits."""
    if not prefill:
        return
    for name, pool in (("prefill", prefill), ("decode", decode)):
        run.add({f"{name}_workers": max(round(sum(each.ranks[0] / each.ranks[1] for each in pool)), 1)})
    run.add({name: run.values[name] * run.values["decode_workers"] for name in ("rps", "achieved_rps")})
    run.add({"prefill_data_parallel": ranks if (ranks := prefill[0].ranks[1]) > 1 else None})
    run.drop("latency", "ttft", "prefix_hit_rate", "input_tokens_shape")
    cause = (
        "servers that answer with one token are taken as its prefill pool, so of the times only TPOT is kept"
    )
    run.flags.append(("prefill_workers", cause))


def _flag_rollouts(runs: list[ToolRun]) -> None:
    """The metrics show a new k or model, but not a new version, drafter or GPU."""
    fleets = defaultdict(list)
    for run in runs:
        fleets[run.values.get("model"), run.values.get("k")].append(run)
    for fleet in fleets.values():
        seen = pd.DataFrame([run.values for run in fleet])
        starts = seen.groupby("sweep").agg(first=("first_seen", "min"), last=("last_seen", "max"))
        oldest_ended = starts["last"][starts["first"] == starts["first"].min()].max()
        newest_began = starts["first"][starts["last"] == starts["last"].max()].min()
        cause = (
            f"the servers were replaced around {newest_began}. If the version, drafter or GPU changed, "
            "import each period alone, with ?end= and ?start=, and say so with --set"
        )
        # In a rolling update a new server overlaps the old ones, but none lasts from the start to the end.
        if oldest_ended < starts["last"].max() and newest_began > starts["first"].min():
            for run in (run for run in fleet if run.values["first_seen"] >= newest_began):
                run.flags.append(("sweep", cause))


def _when(seconds: float) -> str:
    return f"{pd.Timestamp(seconds, unit='s'):%Y-%m-%dT%H:%MZ}"

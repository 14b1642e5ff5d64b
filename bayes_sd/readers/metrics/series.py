"""The series in an answer of Prometheus's `query_range`, and the engines that they belong to."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from bayes_sd.errors import InputError

# A multiple of every usual scrape interval, and no longer than Prometheus looks back for a value.
STEP_S = 300
# The name under which the time of each scrape is kept, beside the metrics.
SCRAPE_TIME = "scrape_time"
CACHE_INFO = "cache_config_info"
# Every engine has this counter, even before its first request.
GENERATED = "generation_tokens_total"
CREATED = "generation_tokens_created"
BY_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"
OUTPUTS = ("request_generation_tokens_sum", "request_generation_tokens_count")
# Health checks may add a little to a prefill server's tokens for each request.
_ONE_TOKEN = 1.05
# Some collectors turn the colon into an underscore.
_NAME = re.compile(r"vllm[:_](\w+)")
_WITHIN_A_METRIC = ("le", "position", "finished_reason")
# These say which engine it is. The other labels say who scraped it, and two jobs may scrape one pod.
_IDENTITY = ("cluster", "namespace", "pod", "instance", "engine", "model_name")
# Two series of one engine that share over this much of their times are two scrapes of it, not two periods.
_SAME_PERIOD = 0.5
# Unix times from 1973 to 2286, which leaves out those given in milliseconds.
_TIMES = (1e8, 1e10)

type Labels = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class TimeSeries:
    # Without the prefix. Blank for the result of an expression, such as a rate.
    name: str
    labels: dict[str, str]
    times: np.ndarray
    values: np.ndarray


def is_answer(data: dict[str, Any]) -> bool:
    inner = data.get("data")
    return (isinstance(inner, dict) and "resultType" in inner) or (
        data.get("status") in ("success", "error")
        and data.keys() <= {"status", "errorType", "error", "warnings", "infos", "isPartial"}
    )


def is_partial(answer: Any) -> bool:
    """VictoriaMetrics says so outright. Thanos and Mimir warn, as Prometheus does of a remote store."""
    if not isinstance(answer, dict):
        return False
    warnings = said if isinstance(said := answer.get("warnings") or [], list) else [said]
    return answer.get("isPartial") is True or any(not str(each).startswith("PromQL ") for each in warnings)


def series_in(answer: Any, place: str) -> list[TimeSeries]:
    """vLLM's metrics and unnamed results. Other metrics are left out."""
    if not isinstance(answer, dict) or not is_answer(answer):
        raise InputError(f"{place}: not an answer of Prometheus's query_range")
    if answer.get("status") == "error":
        raise InputError(f"{place}: Prometheus answered with an error: {str(answer.get('error'))[:200]}")
    if is_partial(answer):
        said = f" ({str(answer['warnings'])[:200]})" if answer.get("warnings") else ""
        raise InputError(f"{place}: a partial answer{said}, in which load may be missing; ask again later")
    if not isinstance(answer.get("data"), dict):
        raise InputError(f"{place}: it has no data, or more than the limit of 64 MB; save a day in each file")
    if answer["data"].get("resultType") != "matrix":
        raise InputError(f"{place}: the values of one moment; a history comes from /api/v1/query_range")
    found = []
    try:
        for result in answer["data"]["result"]:
            labels = {str(name): str(value) for name, value in result["metric"].items()}
            full_name = labels.pop("__name__", "")
            points = np.array(result.get("values", ()), dtype=float).reshape(-1, 2)
            points = points[np.isfinite(points[:, 1])]
            if not ((points[:, 0] > _TIMES[0]) & (points[:, 0] < _TIMES[1])).all():
                raise ValueError("a time is not in Unix seconds")
            named = _NAME.fullmatch(full_name)
            # A recording rule's name has further colons, and it stands for an expression.
            if len(points) and (named or not full_name or "vllm" in full_name):
                found.append(TimeSeries(named[1] if named else "", labels, points[:, 0], points[:, 1]))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{place}: a damaged answer of Prometheus ({str(error)[:80]})") from error
    return found


@dataclass
class EngineHistory:
    """One engine's series on a common grid of times, with NaN where one has no value."""

    labels: dict[str, str]
    grid: np.ndarray
    # By the metric's name and its own labels, such as a bucket's bound.
    rows: dict[tuple[str, Labels], np.ndarray] = field(default_factory=dict)
    # The data-parallel ranks whose counts it holds, and all those of its replica.
    ranks: tuple[int, int] = (1, 1)

    @property
    def name(self) -> str:
        pod = self.labels.get("pod") or self.labels.get("instance") or "server"
        return pod if self.labels.get("engine", "0") == "0" else f"{pod}-e{self.labels['engine']}"

    @property
    def fleet(self) -> tuple[str, ...]:
        return tuple(self.labels.get(name, "") for name in ("cluster", "namespace", "model_name"))

    @property
    def only_prefills(self) -> bool:
        """A prefill server answers each request with one token."""
        tokens, requests = (np.fmax.reduce(self.rows.get((name, ()), []), initial=0) for name in OUTPUTS)
        return bool(0 < tokens <= _ONE_TOKEN * requests)

    @property
    def scrape_times(self) -> np.ndarray:
        """Prometheus repeats a value for five minutes after its scrape, so the grid's time may be late."""
        stated = self.rows.get((SCRAPE_TIME, ()), self.grid)
        return np.where(np.isnan(stated), self.grid, stated)

    def of(self, name: str) -> dict[Labels, np.ndarray]:
        return {own: values for (metric, own), values in self.rows.items() if metric == name}


def engines_in(series: Iterable[TimeSeries]) -> list[EngineHistory]:
    by_engine: dict[Labels, list[TimeSeries]] = defaultdict(list)
    for each in series:
        if each.name != CACHE_INFO:
            key = tuple(sorted(item for item in each.labels.items() if item[0] not in _WITHIN_A_METRIC))
            by_engine[key].append(each)
    engines = [_aligned(dict(key), members) for key, members in sorted(by_engine.items())]
    kept: list[EngineHistory] = []
    seen: dict[tuple[str, ...], list[EngineHistory]] = defaultdict(list)
    for engine in sorted(engines, key=lambda engine: -len(engine.grid)):
        same = seen[tuple(engine.labels.get(name, "") for name in _IDENTITY)]
        is_located = "pod" in engine.labels or "instance" in engine.labels
        if not (is_located and any(np.isin(engine.grid, other.grid).mean() > _SAME_PERIOD for other in same)):
            same.append(engine)
            kept.append(engine)
    return sorted(kept, key=lambda engine: (engine.grid[0], engine.name))


def with_ranks_joined(engines: list[EngineHistory], is_mixture: Callable[[str], bool]) -> list[EngineHistory]:
    """A mixture's engines in one pod are one server. Where a pod lacks rank 0, replicas span several pods."""
    pods: dict[Labels, list[EngineHistory]] = defaultdict(list)
    for engine in engines:
        own = engine.labels
        is_rank = own.get("engine", "").isdecimal() and is_mixture(own.get("model_name", ""))
        pods[tuple(item for item in own.items() if not (is_rank and item[0] == "engine"))].append(engine)
    widest: dict[tuple[str, ...], int] = defaultdict(int)
    for labels, ranks in pods.items():
        numbers = [int(rank.labels["engine"]) for rank in ranks if rank.labels != dict(labels)]
        if numbers and min(numbers) > 0:
            widest[ranks[0].fleet] = max(widest[ranks[0].fleet], max(numbers) + 1)
    joined = []
    for labels, ranks in pods.items():
        server = ranks[0] if len(ranks) == 1 else _summed(dict(labels), ranks)
        server.ranks = len(ranks), max(len(ranks), widest[server.fleet])
        joined.append(server)
    return joined


def _summed(labels: dict[str, str], ranks: list[EngineHistory]) -> EngineHistory:
    """On the times that all of them have. A reason to finish is counted only once it has occurred."""
    server = EngineHistory(labels, reduce(np.intersect1d, (rank.grid for rank in ranks)))
    for key in dict.fromkeys(key for rank in ranks for key in rank.rows):
        rows = [r.rows[key][np.searchsorted(r.grid, server.grid)] for r in ranks if key in r.rows]
        combine: Any = {SCRAPE_TIME: np.max, "request_success_total": np.nansum}.get(key[0], np.sum)
        server.rows[key] = combine(rows, axis=0)
    return server


def _aligned(labels: dict[str, str], members: list[TimeSeries]) -> EngineHistory:
    engine = EngineHistory(labels, np.unique(np.concatenate([each.times for each in members])))
    for each in members:
        own = tuple((name, each.labels[name]) for name in _WITHIN_A_METRIC if name in each.labels)
        row = engine.rows.setdefault((each.name, own), np.full(len(engine.grid), np.nan))
        row[np.searchsorted(engine.grid, each.times)] = each.values
    return engine

"""SLOs as people type them, and whether an outcome meets them."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from bayes_sd.cases.table import values_of
from bayes_sd.errors import InputError
from bayes_sd.prediction.outcome import TIME_METRICS

_SECONDS = {"ms": 1e-3, "msec": 1e-3, "s": 1.0, "sec": 1.0, "secs": 1.0, "seconds": 1.0, "min": 60.0}
_SPELLINGS = {"e2e": "latency", "e2el": "latency", "median": "p50", "mean": "", "avg": ""}
_FORM = re.compile(r"([\w .:-]+?)\s*(?:<=?|≤)\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)")


class SLO(NamedTuple):
    metric: str  # one of TIME_METRICS
    seconds: float
    unit: str = "s"  # as it was typed

    @property
    def percentile(self) -> int:
        """0 for a mean."""
        return int(self.metric.partition("_p")[2] or 0)

    @property
    def limit(self) -> str:
        return f"{self.seconds / _SECONDS[self.unit]:g}{self.unit}"

    def times(self, factor: float) -> "SLO":
        """With another limit, as if that had been typed."""
        typed = float(f"{factor * self.seconds / _SECONDS[self.unit]:g}")
        return self if factor == 1 else self._replace(seconds=typed * _SECONDS[self.unit])

    def __str__(self) -> str:
        return f"{self.metric}<{self.limit}"


SLOs = str | Iterable[str] | Mapping[str, float] | None


def parse_slos(given: SLOs) -> list[SLO]:
    """From "latency_p95<2s", several of those, or {"latency_p95": 2}. A metric keeps its tightest limit."""
    if isinstance(given, Mapping):
        given = [f"{metric}<{seconds}s" for metric, seconds in given.items()]
    limits: dict[str, SLO] = {}
    for text in [] if given is None else values_of(given):
        for part in re.split(r"[,;&]+(?=\s*[a-z])|\s+and\s+", str(text)[:1000].lower()):
            slo = _parse(part.strip())
            limits[slo.metric] = min(slo, limits.get(slo.metric, slo))
    return list(limits.values())


def _parse(text: str) -> SLO:
    if not (found := _FORM.fullmatch(text)):
        raise InputError(
            f"cannot read the SLO {text[:60]!r}; write it like 'latency_p95<2s' or 'ttft<300ms', in quotes"
        )
    name, number, unit = found.groups()
    if suffix := re.search(r"_(m?s)$", name):
        name, unit = name[: suffix.start()], unit or suffix[1]
    if unit not in _SECONDS:
        raise InputError(f"the SLO {text!r} needs the unit s or ms, as in '{name}<{number}s'")
    seconds = float(number) * _SECONDS[unit]
    if not 0 < seconds < math.inf:
        raise InputError(f"the SLO {text!r} needs a limit above 0")
    return SLO(time_metric(name), seconds, unit)


def time_metric(name: str) -> str:
    """The name in `TIME_METRICS` for one such as "p95 latency" or "mean_ttft"."""
    words = {_SPELLINGS.get(word, word) for word in re.split(r"[\W_]+", str(name).lower())} - {"", "s"}
    for metric in TIME_METRICS:
        if set(metric.split("_")) == words:
            return metric
    raise InputError(f"no metric is named {name!r}; choose from {', '.join(TIME_METRICS)}")

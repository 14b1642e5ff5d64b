"""A vLLM server's /metrics text."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from bayes_sd.errors import InputError
from bayes_sd.readers.metrics.series import BY_POSITION, CACHE_INFO, GENERATED
from bayes_sd.readers.records import DRAFTED_K, known
from bayes_sd.runs.cells import format_shares
from bayes_sd.runs.columns import canonical_value

_DECIMAL = re.compile(r"\d{1,9}(?:\.\d+)?")
_PREFIX = "vllm:"
# Below this share of steps with a draft, vLLM's acceptance length overstates tokens per step.
LOW_DRAFTED_SHARE = 0.8


@dataclass(frozen=True)
class Metrics:
    """The samples of one scrape, by exact name without the `vllm:` prefix."""

    samples: dict[str, list[Sample]]

    def total(self, name: str) -> float | None:
        """The sum over engines and other labels; None where the server does not report it."""
        return sum(sample.value for sample in self.samples[name]) if name in self.samples else None

    def by_label(self, name: str, label: str) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for sample in self.samples.get(name, ()):
            totals[sample.labels.get(label, "")] += sample.value
        return dict(totals)

    @property
    def models(self) -> list[str]:
        names = {sample.labels.get("model_name", "") for group in self.samples.values() for sample in group}
        return sorted(names - {""})

    @property
    def accepted_by_position(self) -> list[float]:
        """Drafts accepted through each position. Its length is the server's k; empty without speculation."""
        counts = self.by_label(BY_POSITION, "position")
        return [counts.get(str(position), 0.0) for position in range(len(counts))]

    @property
    def engines(self) -> int:
        """How many data-parallel engines the server has."""
        return max(1, *(len(self.by_label(name, "engine")) for name in (GENERATED, CACHE_INFO)))

    @property
    def _cache_labels(self) -> dict[str, str]:
        return self.samples[CACHE_INFO][0].labels if CACHE_INFO in self.samples else {}

    @property
    def kv_cache_tokens(self) -> float | None:
        """The size of one engine's KV cache."""
        counts = {name: float(text) for name, text in self._cache_labels.items() if text.isdecimal()}
        # Under each engine's label, vLLM states that engine's tokens but the blocks of all engines together.
        blocks = counts.get("num_gpu_blocks", 0) // self.engines
        return counts.get("kv_cache_size_tokens", blocks * counts.get("block_size", 0)) or None

    @property
    def cache_columns(self) -> dict[str, Any]:
        """The settings that the server reports with its cache."""
        labels = self._cache_labels
        share, caching = labels.get("gpu_memory_utilization", ""), labels.get("enable_prefix_caching")
        columns = {
            "kv_cache_tokens": self.kv_cache_tokens,
            "kv_cache_dtype": canonical_value("kv_cache_dtype", labels.get("cache_dtype", "")) or None,
            "gpu_memory_utilization": float(share) if _DECIMAL.fullmatch(share) else None,
            "prefix_caching": {"True": True, "False": False}.get(caching or ""),
        }
        # The stated size is this many requests of the longest length.
        fitting = labels.get("kv_cache_max_concurrency", "")
        if self.kv_cache_tokens and _DECIMAL.fullmatch(fitting) and float(fitting) >= 1:
            columns["max_model_len"] = math.ceil(round(self.kv_cache_tokens / float(fitting), 3))
        return known(columns)


def parse_metrics(text: str, source: str = "/metrics") -> Metrics:
    samples = defaultdict(list)
    try:
        for family in text_string_to_metric_families(text.replace("\r\n", "\n")):
            for sample in family.samples:
                if sample.name.startswith(_PREFIX) and math.isfinite(sample.value):
                    samples[sample.name.removeprefix(_PREFIX)].append(sample)
    except (ValueError, IndexError, OverflowError) as error:
        raise InputError(f"{source}: damaged or cut-off Prometheus text ({str(error)[:80]})") from error
    if not samples:
        raise InputError(f"{source}: holds no vLLM metrics (names that start with {_PREFIX})")
    return Metrics(dict(samples))


def acceptance_columns(
    drafts: float, accepted_by_position: list[float], drafted: float = 0
) -> dict[str, Any]:
    """From counts of drafts, of those accepted through each position, and of their tokens."""
    if drafts <= 0 or not accepted_by_position:
        return {}
    return {
        "drafts": drafts,
        "acceptance_length": 1 + sum(accepted_by_position) / drafts,
        "acceptance_by_position": format_shares(count / drafts for count in accepted_by_position),
    } | below_k(len(accepted_by_position), drafted / drafts or math.inf)


def below_k(k: int, drafted: float, share: float = 1) -> dict[str, float]:
    """The mean draft tokens in a step, if that rounds to less than k. `share` of the steps had a draft."""
    mean = min(drafted, k) * (share if share < LOW_DRAFTED_SHARE else 1)
    return {DRAFTED_K: mean} if 0 <= mean < k - 0.5 else {}


def prefix_hit_rate(total: Callable[[str], float | None]) -> float | None:
    """From a function that gives a counter by name. With prefix caching off, nothing is looked up."""
    asked, found = (total(f"prefix_cache_{name}_total") or 0 for name in ("queries", "hits"))
    return min(max(found / asked, 0), 1) if asked > 0 else None


def drafted_share(drafts: float, accepted: float, output_tokens: float, requests: float) -> float | None:
    """The share of decoding steps that had a draft."""
    # Every token after a request's first is either an accepted draft or the one that ends a step.
    steps = output_tokens - requests - accepted
    return min(drafts / steps, 1.0) if steps > 0 else None

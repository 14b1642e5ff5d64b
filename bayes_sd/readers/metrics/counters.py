"""What a server did between two scrapes of /metrics."""

from dataclasses import dataclass
from typing import Any

from bayes_sd.readers.metrics.scrape import (
    Metrics,
    acceptance_columns,
    below_k,
    drafted_share,
    prefix_hit_rate,
)
from bayes_sd.readers.metrics.series import CREATED, GENERATED

_DRAFTED = "spec_decode_num_draft_tokens_total"
_COMPLETED = "e2e_request_latency_seconds_count"


def by_engine(metrics: Metrics) -> dict[str, Metrics]:
    """Data-parallel engines each have a batch and a KV cache of their own."""
    return {
        engine: Metrics(
            {
                name: [sample for sample in samples if sample.labels.get("engine", engine) == engine]
                for name, samples in metrics.samples.items()
            }
        )
        for engine in sorted(metrics.by_label(GENERATED, "engine"))
    }


def start_time(metrics: Metrics) -> float | None:
    """When the counters were created. A server with several API processes does not say."""
    return min((sample.value for sample in metrics.samples.get(CREATED, ())), default=None)


@dataclass(frozen=True)
class CounterChange:
    before: Metrics
    after: Metrics

    def of(self, name: str) -> float:
        return (self.after.total(name) or 0) - (self.before.total(name) or 0)

    def mean(self, histogram: str) -> float | None:
        """From the sum and the count, which are exact."""
        count = self.of(f"{histogram}_count")
        return (self.of(f"{histogram}_sum") / count or None) if count > 0 else None

    def buckets(self, histogram: str) -> dict[str, float]:
        before, after = (m.by_label(f"{histogram}_bucket", "le") for m in (self.before, self.after))
        return {bound: count - before.get(bound, 0) for bound, count in after.items()}

    @property
    def prefix_hit_rate(self) -> float | None:
        return prefix_hit_rate(self.of)

    @property
    def completed(self) -> int:
        return round(self.of(_COMPLETED))

    @property
    def started(self) -> int:
        """Requests that got their first token."""
        return round(self.of("time_to_first_token_seconds_count"))

    @property
    def failed(self) -> int:
        before, after = (
            m.by_label("request_success_total", "finished_reason") for m in (self.before, self.after)
        )
        return round(sum(after.get(reason, 0) - before.get(reason, 0) for reason in ("abort", "error")))

    @property
    def restarted(self) -> bool:
        before, after = (m.by_label(GENERATED, "engine") for m in (self.before, self.after))
        return (
            start_time(self.before) != start_time(self.after)
            or before.keys() != after.keys()
            or any(after[engine] < before[engine] for engine in before)
            or self.completed < 0
            or len(self.before.accepted_by_position) != len(self.after.accepted_by_position)
        )

    @property
    def acceptance(self) -> dict[str, Any]:
        drafts = round(self.of("spec_decode_num_drafts_total"))
        pairs = zip(self.before.accepted_by_position, self.after.accepted_by_position, strict=True)
        accepted = [after - before for before, after in pairs]
        drafted = self.of(_DRAFTED)
        columns = acceptance_columns(drafts, accepted, drafted)
        share = drafted_share(drafts, sum(accepted), self.of(GENERATED), self.started)
        if accepted and share is not None:
            columns["drafted_share"] = share
            if self.after.total(_DRAFTED) is not None:
                columns |= below_k(len(accepted), drafted / max(drafts, 1), share)
        return columns

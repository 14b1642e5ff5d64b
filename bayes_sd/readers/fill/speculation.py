"""The k and the acceptance that a run really had, where its file states neither or only a maximum."""

import json
import math
from typing import Any

from bayes_sd.readers.metrics.scrape import LOW_DRAFTED_SHARE
from bayes_sd.readers.records import DRAFTED_K, SCHEDULE, ToolRun
from bayes_sd.runs.cells import format_shares, parse_shares
from bayes_sd.runs.columns import ACCEPTANCE_COLUMNS, canonical_value

# These draft only what they find in the text, so a short or missing draft is no sign of a schedule.
_LOOK_UPS = ("ngram", "ngram_gpu", "suffix")
# Chunks of about one token tell nothing of acceptance, since a proxy may have split them.
_LEAST_TOKENS_PER_CHUNK = 1.05
# A run kept to one k if its mean is this close, and this few drafts were accepted beyond it.
_ONE_K, _STRAYS = 0.1, 0.02


def is_off(values: dict[str, Any]) -> bool:
    """Whether the values say that there was no speculation."""
    if "k" in values:
        return str(values["k"]).strip() in ("0", "0.0")
    return canonical_value("method", str(values.get("method", ""))) == "none"


def infer_no_speculation(run: ToolRun) -> None:
    """vLLM records no drafts without speculation, but also when /metrics is out of reach."""
    if not run.single_tokens or "drafts" in run.values or is_off(run.values):
        return
    if "k" in run.values:
        run.flags.append(("k", "is above 0, but no drafts were recorded and tokens came one at a time"))
    else:
        run.values["k"] = 0
        run.flags.append(("k", "taken as 0, since no drafts were recorded and tokens came one at a time"))


def estimate_acceptance(run: ToolRun) -> None:
    """A chunk carries one round's tokens, so the client's count serves where the server's is missing."""
    unknown = not any(column in run.values for column in ACCEPTANCE_COLUMNS)
    if unknown and _LEAST_TOKENS_PER_CHUNK < (run.tokens_per_chunk or 0) <= run.number("k") + 1:
        run.add({"acceptance_length": run.tokens_per_chunk})
        run.flags.append(("acceptance_length", "estimated from the tokens in each streamed chunk"))


def follow_schedule(run: ToolRun) -> None:
    """A server states its largest k. Under a schedule by batch size, a run's own may be less."""
    most, drafted, share = map(run.number, ("k", DRAFTED_K, "drafted_share"))
    schedule, _ = (run.values.pop(name, None) for name in (SCHEDULE, DRAFTED_K))
    method = canonical_value("method", str(run.values.get("method", "")))
    shares = parse_shares(str(run.values.get("acceptance_by_position", ""))) or []
    k = round(drafted) if 0 <= drafted < most else most
    # Acceptance without a count of drafts is the whole server's, over all its loads.
    is_pooled = "drafts" not in run.values
    if is_pooled and schedule and not run.number("data_parallel") > 1:
        k = min(_scheduled_k(schedule, run.number("achieved_rps") * run.number("latency_s")), most)
        k = most if math.isnan(k) else k
    kept_to_it = (
        abs(drafted - k) < _ONE_K and sum(shares[int(k) :]) < _STRAYS and not share < LOW_DRAFTED_SHARE
    )
    if is_pooled and schedule and not kept_to_it and (k < most or drafted < most):
        run.drop(*ACCEPTANCE_COLUMNS)
    if k < most and (schedule or kept_to_it or (method and method not in _LOOK_UPS)):
        length = 1 + (run.number("acceptance_length") - 1) * (share if share < LOW_DRAFTED_SHARE else 1)
        run.drop("acceptance_by_position")
        if kept_to_it and len(shares) > k:
            run.add({"acceptance_by_position": format_shares(shares[: int(k)])})
        run.add({"k": k, "acceptance_length": None if math.isnan(length) else min(length, k + 1)})
        run.flags = [flag for flag in run.flags if flag[0] != "k"]
        run.flags.append(("k", f"{k:g} at this load: a schedule held it under the server's {most:g}"))
    elif share < LOW_DRAFTED_SHARE:
        cause = "overstates tokens per step, since many steps had no draft (see drafted_share)"
        run.flags.append(("acceptance_length", cause))
    elif k < most and not method:
        run.flags.append(("k", f"drafts had {drafted:.1f} tokens on average; set method, which tells why"))


def _scheduled_k(schedule: str, batch: float) -> float:
    """A schedule lists [first batch size, last batch size, k]. A gap keeps the k before it."""
    try:
        begun = [(first, float(k)) for first, _, k in json.loads(schedule) if first <= max(batch + 0.5, 1)]
        return max(begun)[1]
    except (ValueError, TypeError, OverflowError, RecursionError):
        return math.nan

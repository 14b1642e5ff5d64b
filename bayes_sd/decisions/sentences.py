"""Words that the answers share."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from bayes_sd.decisions.candidates import Demand
from bayes_sd.decisions.judging import Judge, Served
from bayes_sd.decisions.prices import Price
from bayes_sd.decisions.slo import SLO
from bayes_sd.display import number
from bayes_sd.servers.rows import pools_of

# From these chances on, a claim is made plainly, or with "probably". Below both it is said to be open.
SURE, LIKELY = 0.9, 0.75


def hedged(odds: float, sure: str, likely: str, unsure: str) -> str:
    return sure if odds >= SURE else likely if odds >= LIKELY else unsure


def pays(odds: float, unsure: str = "may or may not pay") -> str:
    verb = "pays" if odds >= 0.5 else "does not pay"
    return hedged(max(odds, 1 - odds), verb, f"probably {verb}", unsure)


def chance(share: float) -> str:
    """Rounded down, so that a miss never reads as the confidence asked for, nor anything as certain."""
    if share < 0.01 or share > 0.99:
        return "under 1%" if share < 0.01 else "over 99%"
    return f"{math.floor(100 * share + 1e-9)}%"


def share(value: float) -> str:
    return f"{value:.0%}" if value >= 0.01 else "under 1%"


def percent(share: float) -> str:
    """For one that the user chose, so with all its digits: a 99.5% band is no 100% band."""
    return f"{100 * share:g}%"


def currency(price: Price) -> str:
    """The sign that the prices were typed with, or else the dollar's."""
    return next((sign for sign in "€£" if sign in str(price)), "$")


def money(cost: float, price: Price) -> str:
    digits = f"{cost:,.0f}" if cost >= 100 else f"{cost:.2f}" if cost >= 0.1 else f"{cost:.2g}"
    return currency(price) + digits.removesuffix(".00")


def amount(cost: float, price: Price, unit: str) -> str:
    """Money, or without prices so many of the `unit`."""
    return f"{number(cost)} {unit}".rstrip() if price is None else money(cost, price)


def token_cost(cost: float, price: Price) -> str:
    return f"{amount(cost, price, 'GPU-hours')} per million output tokens"


def seconds(value: float) -> str:
    if math.isinf(value):
        return "overload"
    return f"{number(value)} s" if round(value, 3) >= 1 else f"{number(value * 1e3)} ms"


def speculation(row: pd.Series) -> str:
    drafter = f" ({row.drafter})" if row.get("drafter") else ""
    return f"{row.method}{drafter} with k = {row.k}" if row.k else "no speculation"


def replica_gpus(row: pd.Series) -> int:
    """In all its pools."""
    pools = pools_of(row)
    return pools.gpus(int(row.gpus)) if pools else int(row.gpus)


def replica(row: pd.Series) -> str:
    return f"{replica_gpus(row)} x {row.hardware}"


def servers(row: pd.Series) -> str:
    return f"{f'{row.replicas:,} replicas' if row.replicas > 1 else 'one replica'} of {replica(row)}"


def _layout(row: pd.Series, *, short: bool) -> list[str]:
    def initials(ranks: float, whole_experts: bool) -> list[str]:
        parts = [f"DP{ranks:g}"] * bool(ranks > 1) + ["EP"] * bool(whole_experts)
        return ["+".join(parts)] if parts else []

    def of_pool(name: str, workers: int, gpus: int, layout: list[str]) -> str:
        return " in ".join(
            [f"{workers} {name} worker{'s' * (workers > 1)} of {gpus} GPU{'s' * (gpus > 1)}", *layout]
        )

    ranks, whole_experts = row.get("data_parallel", 1), row.get("expert_parallel") == 1
    own = initials(ranks, whole_experts)
    if (pools := pools_of(row)) is None:
        named = [f"{ranks:g} data-parallel ranks"] if ranks > 1 else []
        named += ["expert parallelism"] if whole_experts else []
        return own if short else named
    if short:
        return [
            f"pools {pools.prefill_workers}x{pools.prefill_gpus}+{pools.decode_workers}x{row.gpus:g}",
            *own,
        ]
    prefill = initials(pools.prefill_data_parallel, pools.prefill_expert_parallel)
    return [
        of_pool("prefill", pools.prefill_workers, pools.prefill_gpus, prefill),
        of_pool("decode", pools.decode_workers, int(row.gpus), own),
    ]


def settings(row: pd.Series, by: tuple[str, ...] = (), *, short: bool = False) -> list[str]:
    """Those of its server that change speed, and the user's own columns. A table takes them `short`."""
    found = ["FP8 cache"] if row.get("kv_cache_dtype") == "fp8" else []
    if row.get("eager") == 1:
        found.append("eager mode")
    if row.get("pipeline_parallel", 1) > 1:
        found.append(f"{row.pipeline_parallel:g} pipeline stages")
    found += _layout(row, short=short)
    if row.get("max_num_batched_tokens", 0) > 0:
        found.append(f"{row.max_num_batched_tokens:,.0f} tokens a step")
    return found + [f"{name} {row[name]}" for name in by if row.get(name)]


def at_precision(row: pd.Series, by: tuple[str, ...]) -> str:
    named = settings(row, by)
    return f"at {row.precision}" + (f" ({', '.join(named)})" if named else "")


def replicas_to_start(least: int, most: int, row: pd.Series) -> list[str]:
    if most == 1:
        return []
    count = f"{most:,}" if least == most else f"{least:,} to {most:,}"
    return [f"Run {count} copies of this command behind a load balancer, each on its own {replica(row)}."]


def rate_at_most(value: float) -> str:
    """Rounded down, so that the rate as printed is safe too."""
    step = min(10.0 ** (math.floor(math.log10(value)) - 2), 1.0)
    return number(math.floor(value / step) * step)


def promise(slos: Sequence[SLO]) -> str:
    return "meeting " + " and ".join(map(str, slos)) if slos else "keeping up"


def load(demand: Demand) -> str:
    low, high, closed, *_ = demand
    level = f"{low:g} to {high:g}" if low < high else f"{high:g}"
    if demand.profile:
        return f"the trace's load ({level} requests/s at its busiest, surges aside)"
    return f"{level} in flight" if closed else f"{level} requests/s"


def nothing_when_idle(nearest: pd.Series, idle: Served, judge: Judge, confidence: float) -> str:
    """The decision when no number of replicas will do."""
    slos, odds = judge.slos, chance(judge.meets(idle).mean())
    medians = "".join(
        f", and its {slo.metric} is {seconds(np.median(idle.metric(slo.metric)))}" for slo in slos
    )
    return (
        f"Nothing meets this with {percent(confidence)} confidence, even on an idle server. "
        f"The nearest is {speculation(nearest)} on {replica(nearest)} "
        f"{at_precision(nearest, judge.posterior.by)}: when idle, its chance of {promise(slos)} is "
        f"{odds}{medians}."
    )


def reachable(slos: list[str] | None) -> list[str]:
    options = " ".join(f"--slo '{slo}'" for slo in slos or ())
    return [f"The tightest that can be promised is {options}."] if slos else []

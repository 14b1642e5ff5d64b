"""A plan in the user's words."""

import pandas as pd

from bayes_sd.decisions import sentences
from bayes_sd.decisions.question import Question
from bayes_sd.decisions.sentences import amount, money
from bayes_sd.display import number
from bayes_sd.errors import Detail


def in_words(
    question: Question,
    table: pd.DataFrame,
    hours: pd.DataFrame,
    saving: dict[str, float] | None,
    *,
    is_traced: bool,
) -> list[str]:
    """The decision, and then its details."""
    best, price, by = table.iloc[0], question.price, question.posterior.by
    counts = f"{best.min_replicas:,} to {best.max_replicas:,} replicas"
    if best.min_replicas == best.max_replicas:
        counts = "one replica" if best.max_replicas == 1 else f"{best.max_replicas:,} replicas"
    cost = f"{number(best.gpu_hours)} GPU-hours" + (
        "" if price is None else f", costing {money(best.cost, price)}"
    )
    at_risk = int((hours.violation_minutes_one_lost > hours.minutes / 2).sum())
    if saving is None:
        against = "Without speculation, no number of replicas meets this."
    elif saving["cost"] > 0:
        against = (
            f"Against no speculation it saves {amount(saving['cost'], price, 'GPU-hours')} of "
            f"{amount(saving['cost_without_speculation'], price, '')} ({saving['share']:.0%})."
        )
    else:
        against = (
            "No speculation would cost the same, but be slower."
            if best.k
            else "Speculation saves nothing here."
        )
    return [
        f"Use {sentences.speculation(best)} on {counts} of {sentences.replica(best)} "
        f"{sentences.at_precision(best, by)}: {cost} over "
        f"{number(hours.minutes.sum() / 60)} hours. Its chance of {sentences.promise(question.slos)} "
        f"throughout is {sentences.chance(best.p_slo)}.",
        *map(Detail, sentences.replicas_to_start(best.min_replicas, best.max_replicas, best)),
        f"One replica safely takes {sentences.rate_at_most(best.max_safe_rps)} requests/s"
        f"{' in the hardest hour' * is_traced}. "
        f"Expect {best.violation_minutes:,.1f} minutes in violation.",
        f"With one replica lost throughout, expect {best.violation_minutes_one_lost:,.1f} minutes"
        + (
            f"; {at_risk:,} of the hours would be mostly in violation. --spare 1 covers that."
            if at_risk
            else "."
        ),
        *([against] if any(setup.k for setup in question.candidates.setups) else []),
        *map(Detail, _runner_up(table, by)),
    ]


def _runner_up(table: pd.DataFrame, by: tuple[str, ...]) -> list[str]:
    if len(table) == 1:
        return []
    best, second = table.iloc[0], table.iloc[1]
    why = f"costs {sentences.share(second.cost / best.cost - 1)} more"
    if second.cost == best.cost:
        slower = sentences.share(second.typical_latency_s / best.typical_latency_s - 1)
        why = f"costs the same, and should be {slower} slower"
    return [
        "The cheapest plan wins, and at one cost the fastest. "
        f"The runner-up, {sentences.speculation(second)} on {sentences.replica(second)} "
        f"{sentences.at_precision(second, by)}, {why}."
    ]

"""The decision as a few large figures, and the tables of its rivals."""

import math
from typing import NamedTuple

import pandas as pd

from bayes_sd.decisions import sentences
from bayes_sd.decisions.question import Question
from bayes_sd.decisions.recommend import explanation
from bayes_sd.decisions.recommend.recommendation import Grounds, Recommendation
from bayes_sd.decisions.recommend.shortlist import closest
from bayes_sd.decisions.sentences import money
from bayes_sd.decisions.slo import parse_slos
from bayes_sd.prediction.bands import TOKEN_COST
from bayes_sd.reporting.asking import limit
from bayes_sd.reporting.wording import describe, metric_name, name_and_unit


class Tile(NamedTuple):
    label: str
    value: str
    note: str


def tightest(top: pd.Series, question: Question) -> str:
    """The metric whose SLO the first candidate is likeliest to miss."""
    metrics = {
        slo.metric: (top[f"p_{slo.metric}"], -top[f"{slo.metric}_s_upper"] / slo.seconds)
        for slo in question.slos
    }
    return min(metrics, key=metrics.__getitem__, default="latency")


def tiles(answer: Recommendation, grounds: Grounds, remedy: pd.Series | None) -> list[Tile]:
    """`remedy` is the choice that would meet the question on more replicas than it allowed."""
    question, top = grounds.question, answer.candidates.iloc[0]
    metric = tightest(top, question)
    median, band = _time(top, metric)
    limits = [
        f"the limit is {sentences.seconds(slo.seconds)}" for slo in question.slos if slo.metric == metric
    ]
    band = band and f"{sentences.percent(grounds.goal.prob)} band: {band}"
    time = Tile(name_and_unit(metric)[0], median, "; ".join(filter(None, [band, *limits])))
    promise = "Chance of the SLOs" if question.slos else "Chance of keeping up"
    odds = Tile(
        promise, sentences.chance(top.p_slo), f"{sentences.percent(question.confidence)} was asked for"
    )
    precision = sentences.at_precision(top, question.posterior.by)
    if top.meets_slo:
        found = [
            Tile("Fleet", f"{top.total_gpus:,} × {top.hardware}", f"{sentences.servers(top)} {precision}"),
            Tile(
                "Speculation",
                f"k = {top.k}" if top.k else "Off",
                describe(top, ["method", "drafter"]) if top.k else "",
            ),
        ]
        if top.ranked_by == TOKEN_COST:
            amount = sentences.amount(top[TOKEN_COST], question.price, "GPU-hours")
            rate = "" if question.has_load else f", at up to {sentences.rate_at_most(top.rps)} requests/s"
            found.append(Tile("Cost", amount, f"per million output tokens{rate}"))
        elif question.price is not None:
            found.append(Tile("Cost an hour", money(top.cost, question.price), _token_cost(top, question)))
        return [*found, odds, time]
    if remedy is not None:
        cure = Tile("What would do", f"{remedy.replicas:,.0f} replicas", remedy.setup)
    elif answer.reachable_slo:
        looser = [
            slo for slo in parse_slos(answer.reachable_slo) if slo not in question.slos
        ] or question.slos
        values = " and ".join(sentences.seconds(slo.seconds) for slo in looser)
        cure = Tile("What would do", values, f"a looser SLO: {' and '.join(map(limit, looser))}")
    else:
        cure = Tile("What would do", "Other servers", "more or faster GPUs, or runs that narrow the bands")
    cause = str(answer.limited_by)
    cause = metric_name(cause) if cause in [slo.metric for slo in question.slos] else cause
    nearest = (
        f"{sentences.replica(top)}, even when idle" if grounds.shows_idle_servers else sentences.servers(top)
    )
    return [
        Tile("Decision", "Nothing meets this", f"{cause} stops the nearest, {nearest}"),
        odds._replace(label=f"Best {promise[0].lower()}{promise[1:]}"),
        time,
        cure,
    ]


def alternatives(answer: Recommendation, grounds: Grounds) -> pd.DataFrame:
    """The closest candidates in words. A time is a pair: its median and its band."""
    table, question = answer.candidates, grounds.question
    rows = closest(table, question.confidence)
    words = explanation.in_words(rows, table, question, idle=grounds.shows_idle_servers)
    words.columns = [name[0].upper() + name[1:] for name in words]
    return _with_times(words, rows, ["latency", *(slo.metric for slo in question.slos)])


def fleets(answer: Recommendation, grounds: Grounds) -> tuple[str, pd.DataFrame]:
    """Each GPU's best candidate, in a sentence and as a table."""
    question, rows = grounds.question, answer.candidates.drop_duplicates("hardware")
    top, records, idle = rows.iloc[0], [row for _, row in rows.iterrows()], grounds.shows_idle_servers
    if len(rows) == 1:
        return (
            f"Only {top.hardware} was considered. To compare, list several: --hardware H100,H200.",
            pd.DataFrame(),
        )

    by = question.posterior.by

    def cost(row: pd.Series) -> str:
        gpus = f"{row.total_gpus:,} GPU{'s' if row.total_gpus > 1 else ''}"
        return gpus if question.price is None else f"{money(row.cost, question.price)} an hour"

    def verdict(row: pd.Series) -> str:
        return explanation.outcome(row, top, question.slos, question.confidence)

    words = pd.DataFrame(
        {
            "GPU": list(rows.hardware),
            "Best fleet": [
                (
                    f"{sentences.replica(row)}, idle" if idle else sentences.servers(row),
                    ", ".join(
                        [
                            describe(row, ["precision", "method", "k"]),
                            *sentences.settings(row, by, short=True),
                        ]
                    ),
                )
                for row in records
            ],
            "Cost": [(cost(row), _token_cost(row, question)) for row in records],
            "Chance": list(map(sentences.chance, rows.p_slo)),
            "Outcome": list(map(verdict, records)),
        }
    )
    table = _with_times(words.drop(columns=["Cost"] * idle), rows, [tightest(top, question)])
    if not top.meets_slo:
        return f"No GPU meets this. {top.hardware} comes nearest.", table
    if top.ranked_by == TOKEN_COST:
        return (
            f"For this question {top.hardware} has the cheapest tokens, at {_token_cost(top, question)}.",
            table,
        )
    if len(tied := rows.hardware[rows.meets_slo & (rows.cost == top.cost)]) > 1:
        return (
            f"{' and '.join(tied)} all meet this with {cost(top)}, and {top.hardware} should be the fastest.",
            table,
        )
    rivals = [f"{row.hardware} takes {cost(row)}" for row in records[1:] if row.meets_slo]
    others = f"At best, {' and '.join(rivals)}." if rivals else "No other GPU meets it."
    least = "needs the fewest GPUs" if question.price is None else "is the cheapest"
    return f"For this question {top.hardware} {least}, at {cost(top)}. {others}", table


def _token_cost(row: pd.Series, question: Question) -> str:
    if not row.meets_slo or not 0 < (cost := row[TOKEN_COST]) < math.inf:
        return ""
    return sentences.token_cost(cost, question.price)


def _time(row: pd.Series, metric: str) -> tuple[str, str]:
    """Its median and its band."""
    median, lower, upper = (
        sentences.seconds(row[f"{metric}_s_{part}"]) for part in ("median", "lower", "upper")
    )
    return (
        median,
        "" if lower == "overload" else f"{lower.removesuffix(' ' + upper.rpartition(' ')[2])} to {upper}",
    )


def _with_times(words: pd.DataFrame, rows: pd.DataFrame, metrics: list[str]) -> pd.DataFrame:
    for metric in dict.fromkeys(metrics):
        times = [_time(row, metric) for _, row in rows.iterrows()]
        if any(median != "overload" for median, _ in times):
            words.insert(
                words.columns.get_loc("Outcome"), name_and_unit(metric)[0], pd.Series(times, words.index)
            )
    return words

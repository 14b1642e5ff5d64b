"""A comparison's answer in sentences, each no surer than its probability."""

import math
import re

import numpy as np
import pandas as pd

from bayes_sd.decisions.basis import OF_THE_REFERENCE
from bayes_sd.decisions.compare.contest import Contest
from bayes_sd.decisions.compare.sides import Side
from bayes_sd.decisions.sentences import LIKELY, SURE, chance, hedged, percent
from bayes_sd.prediction.bands import TOKEN_COST, band

# A phase that gives back this share of the largest gain is named too.
_WORTH_NAMING = 0.2
_PHASES = {
    "prefill": "prefill",
    "draft": "drafting",
    "verify": "the target's decode passes",
    "queue": "queueing",
}


def headline(
    contest: Contest,
    sides: list[Side],
    *,
    table: pd.DataFrame,
    by_load: pd.DataFrame,
    crossovers: pd.DataFrame,
    phases: pd.DataFrame,
    threshold: float,
    prob: float,
    chosen_load: bool,
    confounded: bool,
) -> str:
    """`contest` is the time metric's. The sentences are about its first load."""
    load = "rps" if "rps" in table else "concurrency"
    times = table.iloc[: len(sides)]
    first, second = np.lexsort((times["median"], -times.p_best))[:2]
    at = f"At {_load(times[load].iloc[0], load)}"
    if chosen_load:
        at += " (a moderate load, since none was given)"
    if times.p_overload.min() > 0.5:
        verdict = _overloaded(times.p_overload.min())
        sentences = [f"{at}, every side {verdict}{_precisions(sides)}. Ask about a lower load."]
    else:
        sentences = [f"{at}, {_winner(contest, times, first, second, threshold, prob)}"]
        if times.p_best.iloc[first] >= SURE and times.metric.iloc[0].startswith("latency"):
            sentences += _phase(phases, sides[first].name, sides[second].name)
        sentences[0] = sentences[0].removesuffix(".") + _precisions(sides) + "."
    sentences += _changes(by_load, crossovers, load, prob)
    if load == "rps":  # In a closed loop, the faster side gets more through.
        sentences += [_best(table, "capacity", "has the highest capacity", len(sides))]
    sentences += [_best(table, TOKEN_COST, "is the cheapest per token", len(sides))]
    sentences += _basis(sides)
    if confounded:
        sentences.append("More than one thing differs between the sides or their runs: see the warnings.")
    # Of the names that may start a sentence, only this one is ours to capitalise.
    return " ".join(re.sub("^no speculation", "No speculation", text) for text in sentences if text)


def _basis(sides: list[Side]) -> list[str]:
    if all(side.posterior.runs.empty for side in sides):
        return [OF_THE_REFERENCE]
    names = {
        "Never measured in this fit": [
            side.name for side in sides if not side.measured and not side.lacks_only_its_speculation
        ],
        "Measured only with other speculation": [
            side.name for side in sides if side.lacks_only_its_speculation
        ],
    }
    return [f"{words}: {', '.join(some)}." for words, some in names.items() if some]


def _precisions(sides: list[Side]) -> str:
    precisions = [side.setup.deployment.precision for side in sides]
    if len(set(precisions)) == 1:
        return f", {'both' if len(sides) == 2 else 'all'} at {precisions[0]}"
    named = [
        f"{side.name} at {each}"
        for side, each in zip(sides, precisions, strict=True)
        if each not in side.name
    ]
    return f", with {' and '.join(named)}" if named else ""


def _hedge(probability: float) -> str:
    return "" if probability >= SURE else "probably "


def _overloaded(probability: float) -> str:
    return hedged(probability, "is overloaded", "is probably overloaded", "may be overloaded")


def _load(amount: float, load: str) -> str:
    return f"{amount:.4g} requests/s" if load == "rps" else f"concurrency {amount:.0f}"


def _winner(
    contest: Contest, times: pd.DataFrame, first: int, second: int, threshold: float, prob: float
) -> str:
    best, rival = times.iloc[first], times.iloc[second]
    timing, _, percentile = best.metric.partition("_")
    metric = f"{percentile or 'mean'} {timing if timing == 'latency' else timing.upper()}"
    ratio = band(contest.ratios(second)[0, first], prob)
    p_same = contest.p_within(threshold, second)[0, first]
    detail = f"its {metric} is {ratio['median']:.3g} times that of {rival.side}"
    if rival.p_overload > 0.5:
        detail = f"{rival.side} {_overloaded(rival.p_overload)} there (chance {chance(rival.p_overload)})."
    elif ratio["lower"] > 0 and ratio["upper"] < math.inf:
        detail += f" ({percent(prob)} interval {ratio['lower']:.3g} to {ratio['upper']:.3g})."
    else:
        detail += (
            f" in the median, and the chance of overload is {chance(best.p_overload)} against "
            f"{chance(rival.p_overload)}."
        )
    if p_same >= SURE:
        return (
            f"{best.side} and {rival.side} are practically the same in {metric}: the chance that they are "
            f"within {percent(threshold)} of each other is {chance(p_same)}."
        )
    fastest = "faster" if len(times) == 2 else "the fastest"
    if best.p_best >= LIKELY:
        return f"{best.side} is {_hedge(best.p_best)}{fastest} (chance {chance(best.p_best)}): {detail}"
    return f"it is unclear which is {fastest}. {best.side} has a chance of {chance(best.p_best)}: {detail}"


def _phase(phases: pd.DataFrame, winner: str, rival: str) -> list[str]:
    seconds = phases.pivot(index="phase", columns="side", values="median")
    gaps = (seconds[rival] - seconds[winner]).dropna()
    if not 0 < gaps.max() < math.inf:
        return []
    sentence = f"It gains most in {_PHASES[str(gaps.idxmax())]}, about {gaps.max():.2g} s a request"
    if gaps.min() < -_WORTH_NAMING * gaps.max():
        sentence += f", and gives back {-gaps.min():.2g} s in {_PHASES[str(gaps.idxmin())]}"
    return [sentence + "."]


def _changes(by_load: pd.DataFrame, crossovers: pd.DataFrame, load: str, prob: float) -> list[str]:
    top = _load(by_load[load].max(), load)
    if crossovers.empty:
        least = by_load.groupby("side", sort=False).p_best.min()
        if least.max() >= SURE:
            return [f"{least.idxmax()} is ahead at each load up to {top} (chance {chance(least.max())})."]
        return [f"The likeliest winner does not change up to {top}, though it is not sure at every load."]
    sentences = []
    for change in crossovers.to_dict("records"):
        near = float(f"{change['median']:.3g}")
        where = f" near {_load(near, load)}" if 0 < near < math.inf else " as the load grows"
        if "batch" in change["extrapolates"].split():
            where += ", outside the measured loads"
        if change["lower"] > 0 and change["upper"] < math.inf:
            verb = "overtakes"
            odds = f"{percent(prob)} interval {change['lower']:.3g} to {change['upper']:.3g}"
        else:
            verb, odds = "may overtake", f"chance that they cross: {chance(change['p_crossover'])}"
        sentences.append(f"{change['after']} {verb} {change['before']}{where} ({odds}).")
    return sentences


def _best(table: pd.DataFrame, metric: str, claim: str, sides: int) -> str:
    rows = table[table.metric == metric].iloc[:sides]
    if rows.empty:
        return ""
    best = rows.iloc[int(rows.p_best.to_numpy().argmax())]
    within = f" at {_load(best.concurrency, 'concurrency')}" if "concurrency" in rows else ""
    if best.p_best >= LIKELY:
        return f"{best.side} {_hedge(best.p_best)}{claim}{within} (chance {chance(best.p_best)})."
    return f"It is unclear which {claim}{within}: {best.side} with a chance of {chance(best.p_best)}."

"""A recommendation in the user's words: the choice, why the others lost, and what uncertainty costs."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from bayes_sd.catalogue.drafters import MAX_K
from bayes_sd.decisions import sentences
from bayes_sd.decisions.drafters import tied_with
from bayes_sd.decisions.judging import Judge
from bayes_sd.decisions.prices import Price
from bayes_sd.decisions.question import Question
from bayes_sd.decisions.ranking import Goal
from bayes_sd.decisions.recommend import shortlist
from bayes_sd.decisions.risk import MEAN_NAMES
from bayes_sd.decisions.sentences import (
    SURE,
    chance,
    hedged,
    money,
    percent,
    promise,
    seconds,
    servers,
    share,
    speculation,
)
from bayes_sd.decisions.sizing import MAX_REPLICAS
from bayes_sd.decisions.slo import SLO
from bayes_sd.display import number
from bayes_sd.errors import Detail
from bayes_sd.model.findings import CLIENT_LIMIT
from bayes_sd.model.setups import Setup
from bayes_sd.prediction.bands import TOKEN_COST

_RIVALS_NAMED = 4
# A saving below this share of the cost is not worth naming, and runs are then said to gain only speed.
_WORTH_PRICING = 0.01
_WORTH_NAMING = 0.1  # of the cost of a token


def _latency(row: pd.Series, metric: str, prob: float) -> str:
    median, lower, upper = (seconds(row[f"{metric}_s_{part}"]) for part in ("median", "lower", "upper"))
    return f"{median} ({percent(prob)} band: {lower} to {upper})"


def _dearer(row: pd.Series, top: pd.Series) -> float:
    """By what share, in the cost that ranks them. In a closed loop, one hourly cost leaves only speed."""
    is_level = "rps" not in row and row.cost == top.cost
    return 0.0 if is_level else float(row[row.ranked_by] / top[top.ranked_by] - 1)


def choice(row: pd.Series, by: tuple[str, ...]) -> str:
    each = sentences.replica_gpus(row)
    gpus = f" ({row.replicas * each:,} GPUs)" if min(row.replicas, each) > 1 else ""
    return f"{speculation(row)} on {servers(row)}{gpus} {sentences.at_precision(row, by)}"


def decision(top: pd.Series, judge: Judge, goal: Goal, price: Price, *, has_load: bool = True) -> str:
    load = sentences.load(judge.demand)
    opening, cost = f"At {load}", "" if price is None else f", for {money(top.cost, price)} an hour"
    if top.get("ranked_by") == TOKEN_COST:
        opening = f"For the cheapest tokens at {load}" if has_load else "For the cheapest tokens"
        cost = f", for {sentences.token_cost(top[TOKEN_COST], price)}"
        if not has_load:
            cost += f" at its highest safe rate, {sentences.rate_at_most(top.rps)} requests/s"
    return (
        f"{opening}, use {choice(top, judge.posterior.by)}{cost}: {_odds(top, judge)}, and mean latency is "
        f"{_latency(top, 'latency', goal.prob)}."
    )


def _odds(row: pd.Series, judge: Judge) -> str:
    return f"its chance of {promise(judge.slos)} is {chance(row.p_slo)}"


def nearest_miss(top: pd.Series, judge: Judge, goal: Goal, limited_by: str) -> str:
    if limited_by == CLIENT_LIMIT:
        limit = "a client or gateway held its runs back, and none of them shows such a rate on one replica"
    elif limited_by == "capacity":
        limit = f"it {hedged(top.p_overload, 'cannot', 'probably cannot', 'may not')} keep up with the load"
    else:
        limit = f"{limited_by} limits it, at {_latency(top, limited_by, goal.prob)}"
    nearest = f"{choice(top, judge.posterior.by)}: {_odds(top, judge)}"
    return f"{nothing_meets(judge, goal.confidence)}. The nearest is {nearest}; {limit}."


def more_replicas(judge: Judge, top: pd.Series, safe: float) -> list[str]:
    """For the nearest miss, whose replicas together take the `safe` rate."""
    if not safe:
        hint = "try more --replicas" if judge.demand.closed else "give --replicas auto"
        return [f"It falls short even when idle, but another setup does not: {hint}."]
    needed = math.ceil(judge.demand.high / safe * top.replicas)
    if judge.demand.closed or not top.replicas < needed <= MAX_REPLICAS:
        return []
    return [f"{needed:,} such replicas would do. For the cheapest number and setup, give --replicas auto."]


def wider_searches(table: pd.DataFrame, question: Question, chosen: Setup, ks: list[int]) -> list[str]:
    """Where the choice lies at the edge of what was tried. `ks` are those of its drafter."""
    top, found = table.iloc[0], []
    is_single = table.replicas.max() == 1 and question.has_load and not question.judge.demand.closed
    if is_single and table.cost.min() < top.cost:
        found.append("Only one replica was tried. Several smaller ones may cost less: --replicas auto.")
    most = (chosen.drafter and chosen.drafter.entry and chosen.drafter.entry.max_k) or MAX_K
    if ks and top.k == max(ks) < most and question.columns.get("k") is None:
        more = min(2 * top.k, most)
        found.append(Detail(f"k = {top.k} is the largest that was tried; --k 1..{more} tries more."))
    return found


def nothing_meets(judge: Judge, confidence: float) -> str:
    return f"Nothing meets this at {sentences.load(judge.demand)} with {percent(confidence)} confidence"


def cheaper_tokens(table: pd.DataFrame, question: Question) -> list[str]:
    """Where a closed loop was priced by the hour, and a batch job would be better off elsewhere."""
    top, best = table.iloc[0], table.loc[table[TOKEN_COST].where(table.meets_slo).idxmin()]
    saving = 1 - best[TOKEN_COST] / top[TOKEN_COST]
    if not question.judge.demand.closed or top.ranked_by == TOKEN_COST or saving < _WORTH_NAMING:
        return []
    return [
        f"For a batch job, {beside(best, top, question.posterior.by)} costs {share(saving)} less for each "
        "token. Leave out --concurrency to rank by that."
    ]


def rule(question: Question, goal: Goal, risk: str, *, by_token: bool) -> str:
    cheapest = "the cheapest" if question.price is not None else "the fewest GPUs"
    cheapest = "the cheapest tokens" if by_token else cheapest
    measure = "expected" if str(risk).strip().lower() in MEAN_NAMES else f"{risk} of"
    return (
        f"The rule: {cheapest} with a chance of at least {percent(goal.confidence)}, and at that cost the "
        f"lowest {measure} {goal.metric}."
    )


def beside(row: pd.Series, top: pd.Series, by: tuple[str, ...]) -> str:
    """Only what tells it from `top`."""
    same_drafter = row.k and (row.method, row.get("drafter")) == (top.method, top.get("drafter"))
    name = f"k = {row.k}" if same_drafter else speculation(row)
    stack = [str(row[part]) for part in ("precision", "engine") if row.get(part) != top.get(part)]
    if sentences.settings(row, by) != sentences.settings(top, by):
        stack += sentences.settings(row, by) or ["default settings"]
    if servers(row) != servers(top):
        name += f" on {servers(row)}"
    return f"{name} ({', '.join(stack)})" if stack else name


def outcome(row: pd.Series, top: pd.Series, slos: Sequence[SLO], confidence: float) -> str:
    """Why it lost, in a few words for a table."""
    if not row.meets_slo:
        limit, is_sure = shortlist.limiting(row, slos, confidence), 1 - row.p_slo >= SURE
        if limit == CLIENT_LIMIT:
            return "past a client's limit"
        if limit == "capacity":
            return "overloads" if row.p_overload >= SURE else "may overload"
        return f"misses {limit}" if is_sure else f"may miss {limit}"
    if row.name == top.name:
        return "chosen"
    if (more := _dearer(row, top)) > 0:
        return f"costs {share(more)} more"
    return "too close to call" if row.too_close_to_call else f"{share(row.risk_s / top.risk_s - 1)} slower"


def rivals(table: pd.DataFrame, question: Question) -> list[str]:
    """Of a choice that meets the SLOs."""
    top, by, found = table.iloc[0], question.posterior.by, []
    if (second := shortlist.runner_up(table)) is not None:
        if not second.meets_slo:
            why = f"has too small a chance, {chance(second.p_slo)}"
        elif (more := _dearer(second, top)) > 0:
            why = f"costs {share(more)} more"
        else:
            why = f"costs the same, and should be {share(second.risk_s / top.risk_s - 1)} slower"
        found.append(f"The runner-up, {beside(second, top, by)}, {why}.")
    if len(close := table[table.too_close_to_call]):
        close = close.sort_values("k", key=lambda k: k > 0, kind="stable")  # Off is the simplest to run.
        names = [beside(row, top, by) for _, row in close.head(_RIVALS_NAMED).iterrows()]
        if len(close) > _RIVALS_NAMED:
            names.append(f"{len(close) - _RIVALS_NAMED} more")
        tie = "as fast, at the same cost" if question.has_load else "as cheap"
        found.append(f"Too close to call: {', '.join(names)} may yet be {tie}.")
    if savings := [
        f"{beside(row, top, by)} saves {share(-_dearer(row, top))} with a chance of {chance(row.p_slo)}"
        for _, row in shortlist.cheaper(table, question.confidence).iterrows()
    ]:
        found.append(f"Cheaper, but less sure: {'; '.join(savings)}.")
    return found


def tie(chosen: Setup, question: Question) -> list[str]:
    """Where the chosen drafter and others of its method have no acceptance figures of their own."""
    setups = question.candidates.setups
    others = {
        one.name for index in tied_with(question.posterior, setups, chosen) if (one := setups[index].drafter)
    }
    if not (others and chosen.drafter):
        return []
    return [
        f"{chosen.drafter.name} ties with {' and '.join(sorted(others))}: none has acceptance figures of its "
        "own, so only a run can tell which is accepted more often."
    ]


def worth_of_runs(found: dict[str, Any], top: pd.Series, question: Question, *, brief: bool = False) -> str:
    """From `cost_of_uncertainty`. The `brief` form names no run."""
    if found["run"] is None:
        if top.meets_slo:
            return "A few more runs are unlikely to improve the choice."
        return "A few more runs are unlikely to change this."
    if not top.meets_slo:
        odds = chance(found["p_safe"])
        gain = f"The chance that more runs would let something be promised is {odds}."
    elif (saving := found["cost"]) >= _WORTH_PRICING * top.cost:
        unit = "GPUs" if question.price is None else "an hour"
        amount = sentences.amount(float(f"{saving:.2g}"), question.price, "")
        gain = (
            f"Measuring these servers should save about {amount} {unit} ({share(saving / top.cost)}), "
            "which now pays for a safety margin."
        )
    else:
        gain = f"More runs could find a choice about {share(found['regret'])} faster or safer."
    if brief:
        return f"{gain} `bayes-sd next` plans the runs."
    run = pd.Series(found["run"])
    load = f"{run.rps:g} requests/s" if "rps" in run else f"concurrency {run.concurrency}"
    settings = "".join(f", {each}" for each in sentences.settings(run, question.posterior.by))
    return (
        f"{gain} The most useful run is {speculation(run)} on {sentences.replica(run)}{settings} at "
        f"{load}, about {math.ceil(run.gpu_minutes)} GPU-minutes; `bayes-sd next` plans a set, with commands."
    )


def safe_rate(rate: float, judge: Judge, replicas: int) -> list[str]:
    traffic = " of Poisson traffic" if judge.demand.closed else ""
    together = f" on the {replicas:,} replicas together" if replicas > 1 else ""
    if judge.demand.profile and rate:
        return [
            f"It safely takes {sentences.rate_at_most(rate / judge.demand.high)} times this trace's traffic."
        ]
    return (
        [f"Its highest safe rate is {sentences.rate_at_most(rate)} requests/s{traffic}{together}."]
        if rate
        else []
    )


def paying_loads(found: dict[str, Any], replicas: int, prob: float) -> str:
    """Between which loads the speculation pays, on all replicas together and in the unit of the question."""
    unit, words = ("concurrency", "in flight") if "concurrency" in found else ("rps", "requests/s")
    start, stop = found[f"from_{unit}"], found[unit]

    def load(bounds: dict[str, float]) -> str:
        median, lower, upper = (bounds[part] for part in ("median", "lower", "upper"))
        if lower > 0 and upper < math.inf:
            spread = f"{percent(prob)} band: {number(lower)} to {number(upper)}"
        elif lower > 0 or upper < math.inf:
            ends = f"above {number(lower)}" if lower > 0 else f"below {number(upper)}"
            spread = f"{percent((1 + prob) / 2)} sure that it is {ends}"
        else:
            spread = "very unsure: any load is possible"
        together = f" on the {replicas:,} replicas together" if replicas > 1 else ""
        return f"{number(median)} {words}{together} ({spread})"

    if math.isinf(start["median"]):
        return f"The chance that it pays at no load is {chance(found['p_never_pays'])}."
    unmeasured = " No run had such a load." if found["extrapolates"] else ""
    if start["median"] > 0:
        until = f", and stop above {load(stop)}" if start["median"] < stop["median"] < math.inf else ""
        verb = hedged(1 - found["p_pays_when_idle"], "does not", "probably does not", "may not")
        return f"It {verb} pay at low load. It may start to above {load(start)}{until}.{unmeasured}"
    if math.isinf(stop["median"]):
        odds = chance(found["p_always_pays"])
        return f"The chance that it pays at every load that the servers sustain is {odds}."
    return f"It stops paying above {load(stop)}.{unmeasured}"


def break_even(found: dict[str, Any], replicas: int, prob: float) -> str:
    alpha, pays = found["alpha"], found["p_pays"]
    verb = sentences.pays(pays)
    if math.isinf(alpha["median"]):
        acceptance = f"even full acceptance {'is' if math.isinf(alpha['lower']) else 'may be'} too little"
    else:
        upper = "over 1" if math.isinf(alpha["upper"]) else f"{alpha['upper']:.2f}"
        acceptance = (
            f"it needs a per-token acceptance above {alpha['median']:.2f} ({alpha['lower']:.2f} to {upper})"
        )
    return (
        f"Against no speculation, {found['method']} with k = {found['k']} {verb} at this load (chance "
        f"of a lower mean latency: {chance(pays)}), where {acceptance}. {paying_loads(found, replicas, prob)}"
    )


def in_words(rows: pd.DataFrame, table: pd.DataFrame, question: Question, *, idle: bool) -> pd.DataFrame:
    """Some `rows` of the candidates' `table`, without times. A column that tells nothing is left out."""
    top, by, records = table.iloc[0], question.posterior.by, [row for _, row in rows.iterrows()]
    drafting = rows[rows.k > 0]
    varied = [name for name in ("method", "drafter") if name in rows and drafting[name].nunique() > 1]
    stack = [name for name in ("precision", "engine") if name in rows and rows[name].nunique() > 1]
    variants = [sentences.settings(row, by, short=True) for row in records]

    def setup(row: pd.Series, settings: list[str]) -> str:
        words = (
            [*(row[name] for name in varied if row[name]), f"k = {row.k}"] if row.k else ["no speculation"]
        )
        return ", ".join(
            [*words, *row[stack], *(each for each in settings if any(each not in v for v in variants))]
        )

    words = {"setup": list(map(setup, records, variants))}
    replicas = ["" if idle or rows.replicas.max() == 1 else f"{row.replicas:,} of " for row in records]
    places = [
        f"{count}{sentences.replica_gpus(row)} x {row.hardware}"
        for count, row in zip(replicas, records, strict=True)
    ]
    if len(set(places)) > 1:
        words["servers"] = places
    if top.ranked_by == TOKEN_COST:
        unit = "GPU-hours" if question.price is None else "cost"
        words[f"{unit}/M tokens"] = [sentences.amount(cost, question.price, "") for cost in rows[TOKEN_COST]]
    elif rows.cost.nunique() > 1 and not idle:
        words[question.cost_unit] = [sentences.amount(cost, question.price, "") for cost in rows.cost]
    if rows.p_slo.max() >= 0.01:
        words["chance"] = list(map(chance, rows.p_slo))
    words["outcome"] = [outcome(row, top, question.slos, question.confidence) for row in records]
    return pd.DataFrame(words, rows.index)

"""The cheapest way to serve a load within its SLOs, and how sure that is."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.decisions import sentences
from bayes_sd.decisions.answers import as_text
from bayes_sd.decisions.assumptions import assumptions
from bayes_sd.decisions.basis import Basis
from bayes_sd.decisions.drafters import advice_on_k, untried
from bayes_sd.decisions.emitting import Fleet, emit
from bayes_sd.decisions.obstacles import obstacle
from bayes_sd.decisions.paying_layouts import paying_layouts
from bayes_sd.decisions.question import Question, is_auto
from bayes_sd.decisions.ranges import whole_numbers
from bayes_sd.decisions.ranking import Goal, rank
from bayes_sd.decisions.reachable import reachable_slo
from bayes_sd.decisions.recommend import explanation, schedule, schedule_text, shortlist
from bayes_sd.decisions.recommend.break_even import break_even
from bayes_sd.decisions.recommend.cheapest_tokens import cheapest_tokens
from bayes_sd.decisions.risk import risk_measure
from bayes_sd.decisions.sizing import (
    MAX_REPLICAS,
    best_of_each_kind,
    furthest_off,
    nearest_when_idle,
    safe_rates,
)
from bayes_sd.decisions.slo import time_metric
from bayes_sd.deploy.autoscaling import Scaling
from bayes_sd.display import Displayed, View
from bayes_sd.errors import Detail, InputError
from bayes_sd.model.findings import CLIENT_LIMIT
from bayes_sd.model.setups import Setup
from bayes_sd.prediction.acceptance_origin import acceptance_origin
from bayes_sd.prediction.bands import TOKEN_COST, shown_columns, token_cost
from bayes_sd.prediction.caveats import batch_is_beyond, caveats, extrapolations, hits_at_risk

_BAND = ("median", "lower", "upper")
_ANY_RATE = 1.0  # stands in where there is no load


class Grounds(NamedTuple):
    """What an answer was worked out from, for the questions that follow it."""

    question: Question
    goal: Goal
    replicas: Any  # as they were asked for
    ranked: pd.DataFrame
    is_hopeless: bool  # no idle server meets the SLOs

    @property
    def shows_idle_servers(self) -> bool:
        """Then the candidates' counts of replicas mean only that each has almost no load."""
        return self.is_hopeless and is_auto(self.replicas)


@dataclass(frozen=True, eq=False, repr=False)
class Recommendation(Displayed):
    """Print it for the decision in words. docs/deciding.md describes every field."""

    decision: str
    candidates: pd.DataFrame  # the best or the nearest miss first
    warnings: list[str]
    details: list[str] = field(default_factory=list)
    command: str | None = None
    limited_by: str | None = None
    reachable_slo: list[str] | None = None
    max_safe_rps: float | None = None
    break_even: dict[str, Any] | None = None
    schedule: dict[str, Any] | None = None
    basis: str | None = None
    _fleet: Fleet | None = None
    _brief_command: str | None = None
    _grounds: Grounds | None = None  # None if no server starts

    @property
    def best(self) -> pd.Series | None:
        """None if nothing meets the SLO at the confidence asked."""
        return self.candidates.iloc[0] if self.candidates.meets_slo.any() else None

    @property
    def nearest_miss(self) -> pd.Series | None:
        return self.candidates.iloc[0] if len(self.candidates) and self.best is None else None

    @property
    def frontier(self) -> pd.DataFrame:
        """The fastest candidate at each cost that buys something, cheapest first."""
        return self.candidates[self.candidates.on_frontier].sort_values("cost")

    @cached_property
    def doubt(self) -> dict[str, Any] | None:
        """What uncertainty costs, and the most useful run. It is worked out when it is first asked for."""
        from bayes_sd.decisions.next.cost_of_uncertainty import cost_of_uncertainty

        if self._grounds is None or not self._grounds.question.has_load:
            return None
        question, goal, replicas, ranked, _ = self._grounds
        found = cost_of_uncertainty(question, ranked, goal, auto=is_auto(replicas))
        found["cost"] *= self.candidates.cost.iloc[0] / ranked.cost.iloc[0]  # a batch job's is of tokens
        if self.limited_by == CLIENT_LIMIT:
            return found | {"run": None, "text": "Only runs without the client's limit can show more."}
        return found | {"text": explanation.worth_of_runs(found, self.candidates.iloc[0], question)}

    def _view(self) -> View:
        table = None
        if grounds := self._grounds:
            rows = shortlist.closest(self.candidates, grounds.goal.confidence)
            table = explanation.in_words(
                rows, self.candidates, grounds.question, idle=grounds.shows_idle_servers
            )
        return View(self.decision, [self.basis, *self.details], [self.command], table)

    def __str__(self) -> str:
        return as_text(self.decision, self.basis, self.command, *self.details, (self.doubt or {}).get("text"))

    def emit(self, target: str, *, prometheus: str | None = None, namespace: str | None = None) -> str:
        """The choice for "vllm", "sglang" or "kubernetes", where KEDA asks the `prometheus` address."""
        return emit(self._fleet, target, self.decision, prometheus, namespace)

    def to_dict(self) -> dict[str, Any]:
        """As `--format json` prints it, but that infinity and NaN stay numbers."""
        table = self.candidates
        columns = {name: table[name].tolist() for name in table}
        for name in [name.removesuffix("_median") for name in table if name.endswith("_s_median")]:
            parts = [columns.pop(f"{name}_{part}") for part in _BAND]
            columns[name] = [dict(zip(_BAND, values, strict=True)) for values in zip(*parts, strict=True)]
        records = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        return {
            "decision": self.decision,
            "basis": self.basis,
            "best": None if self.best is None else records[0],
            "nearest_miss": None if self.nearest_miss is None else records[0],
            "limited_by": self.limited_by,
            "reachable_slo": self.reachable_slo,
            "command": self.command,
            "max_safe_rps": self.max_safe_rps,
            "break_even": self.break_even,
            "schedule": self.schedule,
            "doubt": self.doubt,
            "details": self.details,
            "candidates": records,
            "warnings": self.warnings,
        }


def recommend(
    question: Question, *, replicas: Any, risk: str, metric: str, schedule: bool, prob: float
) -> Recommendation:
    posterior, confidence = question.posterior, question.confidence
    goal = Goal(confidence, time_metric(metric), risk_measure(risk), prob)
    is_closed = "closed" in str(question.columns.get("arrivals")).lower()
    if not is_closed and all(question.columns.get(name) is None for name in ("rps", "concurrency")):
        if not is_auto(replicas) and whole_numbers(replicas, "replicas", 1, MAX_REPLICAS) != [1]:
            raise InputError("say what the load is, with --rps or --concurrency, or leave --replicas out")
        question, replicas = replace(question.with_columns(rps=_ANY_RATE), has_load=False), "auto"
    found = question.candidates
    if stopped := obstacle(question):
        nothing = pd.DataFrame({"cost": [], "p_slo": [], "meets_slo": [], "on_frontier": []}, dtype=bool)
        return Recommendation(stopped[0], nothing, caveats(posterior) + found.warnings, limited_by=stopped[1])
    judge, idle = question.judge, None
    if question.has_load or (ranked := cheapest_tokens(question, goal)) is None:
        ranked = rank(judge, found.setups, question.choices(replicas), goal, partial(_quoted, question))
        safe_rps = _safe_rps(question, ranked)
    else:
        safe_rps = float(ranked.rate.iloc[0])
        question, replicas = question.at_rate(safe_rps), 1
        judge = question.judge
    if ranked.meets_slo.iloc[0] and not judge.demand.closed:
        # The load that was asked about is known to be safe, wherever the search for the limit stopped.
        safe_rps = max(safe_rps or 0.0, judge.demand.high)
    if not safe_rps and not ranked.meets_slo.any() and _nothing_is_safe(question):
        nearest, idle = nearest_when_idle(judge, found.setups, confidence)
        first = ranked.index[ranked.setup == nearest][0]
        ranked = ranked.loc[[first, *ranked.index.drop(first)]]
    table = _described(question, ranked)
    top, setup = table.iloc[0], found.setups[ranked.setup.iloc[0]]
    messages = caveats(posterior, [top.extrapolates.split()], about=found.setups) + found.warnings
    messages += assumptions(question, setup)
    # Where speculation off wins, these are the speculations that it beat, the best first.
    drafting = _drafting_on_the_first_servers(found.setups, ranked)
    messages += hits_at_risk(posterior, drafting[0]) if drafting and not (setup.k and top.meets_slo) else []
    answer = Recommendation(
        decision="",
        candidates=table,
        warnings=messages,
        max_safe_rps=safe_rps,
        break_even=break_even(judge, drafting[0], int(top.replicas), prob) if drafting else None,
        basis=Basis(posterior).of(setup, top.extrapolates.split()),
        _grounds=Grounds(question, goal, replicas, ranked, is_hopeless=idle is not None),
    )
    if top.meets_slo:
        return _chosen(answer, setup, drafting, risk, with_schedule=schedule)
    nearest_row = ranked.loc[ranked.sure_strain.idxmin()]
    reachable = reachable_slo(
        [judge, judge.finer], found.setups[nearest_row.setup], judge.load([nearest_row.replicas]), confidence
    )
    answer = replace(answer, reachable_slo=reachable)
    if idle is not None:
        return replace(
            answer,
            decision=sentences.nothing_when_idle(top, idle, judge, confidence),
            details=["More replicas would not help.", *sentences.reachable(reachable)],
            limited_by=furthest_off(idle, question.slos),
        )
    limited_by = shortlist.limiting(top, question.slos, confidence)
    return replace(
        answer,
        decision=explanation.nearest_miss(top, judge, goal, limited_by),
        details=[
            *explanation.safe_rate(safe_rps, judge, top.replicas),
            *explanation.more_replicas(judge, top, safe_rps),
            *sentences.reachable(reachable),
            *map(Detail, acceptance_origin(posterior, setup)),
        ],
        limited_by=limited_by,
    )


def _quoted(question: Question, ranked: pd.DataFrame) -> list[int]:
    """The rows whose figures the printed answer gives."""
    cases = question.candidates.cases[["k", "hardware"]].iloc[ranked.setup].set_axis(ranked.index)
    table = ranked.join(cases).rename(columns={"risk": "risk_s"}).assign(ranked_by="cost")
    return [
        *shortlist.shortlist(table, question.confidence).index,
        *shortlist.safe_frontier(table).index,
        *table.index[best_of_each_kind(question.candidates.setups, ranked.setup.tolist())],
    ]


def _safe_rps(question: Question, ranked: pd.DataFrame) -> float:
    """Of the first candidate, on all its replicas."""
    judge, setup = question.judge, question.candidates.setups[ranked.setup.iloc[0]]
    return judge.settled_rate(setup, question.confidence) * int(ranked.replicas.iloc[0])


def _nothing_is_safe(question: Question) -> bool:
    rates, _ = safe_rates(
        question.judge, question.candidates.setups, question.confidence, lambda _, rate: float(rate == 0)
    )
    return not rates.any()


def _chosen(
    answer: Recommendation, setup: Setup, drafting: list[Setup], risk: str, *, with_schedule: bool
) -> Recommendation:
    """The rest of an answer whose first candidate meets the SLOs."""
    assert answer._grounds and answer.max_safe_rps is not None
    (question, goal, _, ranked, _), table = answer._grounds, answer.candidates
    judge, top, replicas = question.judge, table.iloc[0], int(table.replicas[0])
    messages = answer.warnings + question.launcher.warnings(setup)
    details = [
        *map(Detail, sentences.replicas_to_start(replicas, replicas, top)),
        *(explanation.safe_rate(answer.max_safe_rps, judge, replicas) if question.has_load else []),
        *explanation.cheaper_tokens(table, question),
        Detail(explanation.rule(question, goal, risk, by_token=top.ranked_by == TOKEN_COST)),
        *map(Detail, explanation.rivals(table, question)),
        *explanation.tie(setup, question),
        *advice_on_k(question.posterior, question.candidates.setups, ranked),
    ]
    ks = [other.k for other in drafting if other.drafter == drafting[0].drafter]
    details += explanation.wider_searches(table, question, setup, ks)
    least = ranked[ranked.meets_slo].groupby("setup").cost.min().to_dict()
    layouts = list(paying_layouts(question, least, ranked.setup.iloc[0]))
    if found := answer.break_even:
        text = explanation.break_even(found, replicas, goal.prob)
        # An answer about layouts is long, so it keeps this only if speculation is an open question.
        is_open = max(found["p_pays"], 1 - found["p_pays"]) < sentences.LIKELY
        details.append(Detail(text) if layouts and not is_open else text)
    details += layouts
    if drafting:
        details += map(Detail, acceptance_origin(question.posterior, drafting[0]))
        if all(question.columns.get(name) is None for name in ("method", "drafter")):
            details += map(Detail, untried(question.posterior, question.candidates.setups))
    scheduled = None
    if with_schedule and (scheduled := _schedule(question, drafting, ks, replicas, goal, messages)):
        details.append(schedule_text.in_words(scheduled, top, question))

    rate = answer.max_safe_rps / replicas
    launched, tiers = setup, []
    if scheduled and len(scheduled["tiers"]) > 1 and scheduled["p_slo"] >= goal.confidence:
        launched, tiers = drafting[0], [tuple(tier) for tier in scheduled["tiers"]]
        rate = schedule.safe_rate(judge, launched, tiers, goal.confidence)
    scaling = Scaling(math.ceil(replicas * judge.demand.low / judge.demand.high - 1e-9), replicas, rate)
    return replace(
        answer,
        decision=explanation.decision(top, judge, goal, question.price, has_load=question.has_load),
        warnings=messages,
        details=details,
        command=question.launcher.command(setup),
        _brief_command=question.launcher.command(setup, brief=True),
        schedule=scheduled,
        _fleet=question.launcher.fleet(launched, scaling, tiers),
    )


def _drafting_on_the_first_servers(setups: list[Setup], ranked: pd.DataFrame) -> list[Setup]:
    owners, replicas = ranked.setup.to_numpy(), ranked.replicas.to_numpy()
    alike = np.array([setup.k > 0 and setup.deployment == setups[owners[0]].deployment for setup in setups])
    return [setups[owner] for owner in owners[alike[owners] & (replicas == replicas[0])].tolist()]


def _described(question: Question, ranked: pd.DataFrame) -> pd.DataFrame:
    """Each row is the case of one replica, so that `predict` takes it as it is."""
    judge, found, ranked = question.judge, question.candidates, ranked.reset_index(drop=True)
    owners = ranked.setup.to_numpy()
    cases = shown_columns(found.cases).iloc[owners].reset_index(drop=True)
    is_at_limit = not question.has_load and "ranked_by" in ranked
    share = ranked.rate.to_numpy() if is_at_limit else judge.load(ranked.replicas.to_numpy()).amounts
    hourly, curve = question.replica_costs[owners], question.asked.curve
    # A trace's rate is that of its busiest step, and the fleet is paid for throughout.
    busy = np.average(curve.rps, weights=np.diff(curve.edges)) / judge.demand.high if curve else 1.0
    costs = {
        "cost": (hourly * ranked.replicas).round(9),
        "cost_unit": question.cost_unit,
        TOKEN_COST: token_cost(hourly, busy * ranked.rate * cases.output_tokens),
        "ranked_by": ranked.get("ranked_by", "cost"),
    }
    inner = ["setup", "replicas", "strain", "sure_strain", "batch", "rate", *costs]
    cases = cases.assign(**({"concurrency": share.astype(int)} if judge.demand.closed else {"rps": share}))
    arguments = [question.launcher.arguments(setup) for setup in found.setups]
    named: dict[tuple[int, bool], str] = {}
    beyond = []
    for owner, batch in zip(owners.tolist(), ranked.batch.tolist(), strict=True):
        setup = found.setups[owner]
        if (key := (owner, batch_is_beyond(judge.posterior, setup, batch))) not in named:
            named[key] = " ".join(extrapolations(judge.posterior, setup, batch))
        beyond.append(named[key])
    return pd.concat(
        [
            cases.assign(
                replicas=ranked.replicas, total_gpus=ranked.replicas * question.replica_gpus[owners]
            ),
            pd.DataFrame(costs),
            ranked.drop(columns=inner, errors="ignore").rename(columns={"risk": "risk_s"}),
        ],
        axis=1,
    ).assign(extrapolates=beyond, vllm_args=[arguments[owner] for owner in owners])


def _schedule(
    question: Question, drafting: list[Setup], ks: list[int], replicas: int, goal: Goal, messages: list[str]
) -> dict[str, Any] | None:
    """For the best of the `drafting` setups."""
    judge, launcher = question.judge, question.launcher
    if why := schedule_text.obstacle(next(iter(drafting), None), launcher):
        messages.append(f"There is no schedule, since {why}.")
        return None
    tiers = schedule.best_tiers(judge, setup := drafting[0], ks)
    if not any(k for _, _, k in tiers):
        messages.append("There is no schedule, since drafting pays at no batch size.")
        return None
    messages += schedule_text.warnings(setup, tiers, question)
    return schedule.judge_schedule(judge, setup, tiers, replicas, goal.prob) | {
        "vllm_args": launcher.arguments(setup, tiers),
        "command": launcher.command(setup, tiers),
    }

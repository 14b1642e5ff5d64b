"""Replicas by the hour for a traffic curve.

One draw covers the whole curve: a server that is slower than thought at noon is slower at night too. So a
draw comes down to the highest rate at which a replica meets the SLOs, which for a trace differs by the hour.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.decisions import sentences
from bayes_sd.decisions.answers import as_text, columns_of
from bayes_sd.decisions.assumptions import assumptions
from bayes_sd.decisions.basis import Basis
from bayes_sd.decisions.emitting import Fleet, emit
from bayes_sd.decisions.judging import Judge
from bayes_sd.decisions.obstacles import obstacle
from bayes_sd.decisions.paying_layouts import paying_layouts
from bayes_sd.decisions.plan.hours import Hours, cut_into_hours, hour_by_hour, hour_labels
from bayes_sd.decisions.plan.own_hours import OwnHours, p_throughout, safe_throughout
from bayes_sd.decisions.plan.plan_text import in_words
from bayes_sd.decisions.plan.timetable import with_timetable
from bayes_sd.decisions.question import Question
from bayes_sd.decisions.reachable import reachable_slo
from bayes_sd.decisions.risk import risk_measure
from bayes_sd.decisions.sizing import MAX_REPLICAS, furthest_off, nearest_when_idle, nearly_idle, safe_rates
from bayes_sd.deploy.autoscaling import Scaling
from bayes_sd.display import Displayed, View
from bayes_sd.errors import Detail, InputError
from bayes_sd.model.setups import Setup
from bayes_sd.prediction.acceptance_origin import acceptance_origin
from bayes_sd.prediction.bands import TOKEN_COST, shown_columns
from bayes_sd.prediction.caveats import caveats, extrapolations
from bayes_sd.readers.traffic.curve import TrafficSource, read_traffic


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Displayed):
    """Print it for the decision in words. docs/deciding.md describes every field."""

    decision: str
    warnings: list[str]
    best: pd.Series | None = None  # None if nothing meets the SLO
    hours: pd.DataFrame = field(default_factory=pd.DataFrame)
    candidates: pd.DataFrame = field(default_factory=pd.DataFrame)
    details: list[str] = field(default_factory=list)
    command: str | None = None
    saving: dict[str, float] | None = None
    basis: str | None = None
    limited_by: str | None = None
    reachable_slo: list[str] | None = None
    _fleet: Fleet | None = None
    _brief_command: str | None = None

    def _view(self) -> View:
        hours = columns_of(self.hours, "start", "peak_rps", "replicas", "cost", "p_slo")
        return View(self.decision, [self.basis, *self.details], [self.command], hours)

    def __str__(self) -> str:
        return as_text(self.decision, self.basis, self.command, *self.details)

    def emit(
        self,
        target: str,
        *,
        prometheus: str | None = None,
        namespace: str | None = None,
        timezone: str | None = None,
    ) -> str:
        """As a recommendation's. For "kubernetes" the hours become a schedule, on the clock of `timezone`."""
        fleet = self._fleet
        if fleet and target == "kubernetes":
            fleet = replace(fleet, scaling=with_timetable(fleet.scaling, self.hours, timezone))
        return emit(fleet, target, self.decision, prometheus, namespace)

    def to_dict(self) -> dict[str, Any]:
        """As `--format json` prints it, but that infinity and NaN stay numbers."""
        candidates = self.candidates.to_dict("records")
        return {
            "decision": self.decision,
            "basis": self.basis,
            "best": None if self.best is None else candidates[0],
            "limited_by": self.limited_by,
            "reachable_slo": self.reachable_slo,
            "command": self.command,
            "saving": self.saving,
            "details": self.details,
            "hours": self.hours.to_dict("records"),
            "candidates": candidates,
            "warnings": self.warnings,
        }


def plan(
    question: Question,
    traffic: TrafficSource,
    *,
    column: str | Iterable[str] | None,
    min_replicas: int,
    spare: int,
) -> Plan:
    posterior, columns, confidence = question.posterior, question.columns, question.confidence
    for name, count in (("min_replicas", min_replicas), ("spare", spare)):
        if not isinstance(count, int) or not 0 <= count <= MAX_REPLICAS:
            raise InputError(f"{name} must be a whole number from 0 to {MAX_REPLICAS:,}, not {count!r}")
    if stated := [name for name in ("rps", "concurrency") if columns.get(name) is not None]:
        raise InputError(f"a plan takes its load from the traffic curve, so leave {stated[0]} out")
    if "closed" in str(columns.get("arrivals")).lower():
        raise InputError("a traffic curve is an open loop, so arrivals must be poisson or constant")
    curve = read_traffic(traffic, column)
    hours = cut_into_hours(curve)
    is_traced = curve is question.asked.curve
    question = question.with_columns(rps=float(hours.peaks.max()))
    found = question.candidates
    messages, setups = curve.warnings + found.warnings, found.setups
    if stopped := obstacle(question):
        return Plan(stopped[0], caveats(posterior) + messages, limited_by=stopped[1])
    judge, each, lengths = question.judge, question.replica_costs, hours.total() / 60
    own = OwnHours(question, hours, curve.edges[-1]) if is_traced else None

    def replicas(rate: np.ndarray | float) -> np.ndarray:
        return np.maximum(np.ceil(hours.peaks / rate) + spare, min_replicas)

    def cost(index: int, rate: np.ndarray | float) -> float:
        possible = np.all(rate * MAX_REPLICAS >= hours.peaks)
        return round(float(replicas(rate) @ lengths * each[index]), 9) if possible else math.inf

    rates: Any
    if own:
        limits = {index: own.limits(index) for index in own.promising(cost)}
        rates = {index: safe_throughout(draws, hours.peaks, confidence) for index, draws in limits.items()}
    else:
        rates, limits = safe_rates(judge, setups, confidence, cost)
    cases, requests = shown_columns(found.cases).drop(columns="rps"), 60 * hours.total(hours.rps).sum()

    def candidate(index: int) -> dict[str, Any]:
        counts = replicas(rates[index])
        by_hour = hour_by_hour(hours, counts, limits[index])
        latency, beyond = _typical_latency_and_extrapolations(judge, own, setups[index], hours, counts)
        p_slo = p_throughout(limits[index], hours.peaks, counts) if own else by_hour["p_slo"].min()
        return {
            "max_safe_rps": np.min(rates[index]),
            "min_replicas": int(counts.min()),
            "max_replicas": int(counts.max()),
            "gpu_hours": float(counts @ lengths) * setups[index].server.replica_gpus,
            "cost": cost(index, rates[index]),
            "cost_unit": "GPU-hours" if question.price is None else "total",
            TOKEN_COST: 1e6 * cost(index, rates[index]) / (requests * setups[index].output_tokens),
            "p_slo": p_slo,
            "violation_minutes": by_hour["violation_minutes"].sum(),
            "violation_minutes_one_lost": by_hour["violation_minutes_one_lost"].sum(),
            "typical_latency_s": latency,
            "extrapolates": " ".join(beyond),
            "vllm_args": question.launcher.arguments(setups[index]),
        }

    rows = {index: candidate(index) for index in limits if cost(index, rates[index]) < math.inf}
    # The winner gets more draws, as in `recommend`, and may then lose its place.
    while rows and not own:
        first = min(rows, key=lambda index: (rows[index]["cost"], rows[index]["typical_latency_s"]))
        if rates[first] == (rate := judge.settled_rate(setups[first], confidence)):
            break
        rates[first], limits[first] = rate, judge.settled_limits(setups[first], confidence)
        del rows[first]
        if cost(first, rates[first]) < math.inf:
            rows[first] = candidate(first)
    if not rows:
        return _nothing_meets(question, own, next(iter(limits)), cases, messages)
    table = cases.join(pd.DataFrame.from_dict(rows, orient="index"), how="inner")
    table = table.sort_values(["cost", "typical_latency_s"])
    best, first = table.iloc[0], table.index[0]
    setup, by_hour = setups[first], pd.DataFrame(hour_by_hour(hours, replicas(rates[first]), limits[first]))
    by_hour.insert(0, "start", hour_labels(curve, hours.starts))
    by_hour.insert(5, "cost", by_hour.replicas * lengths * each[first])
    if own:
        by_hour = by_hour.join(own.lengths)

    messages = caveats(posterior, [best.extrapolates.split()], about=setups) + messages
    messages += question.launcher.warnings(setup)
    messages += [*assumptions(question, setup), *map(Detail, acceptance_origin(posterior, setup))]
    plain, saving = table.cost[table.k == 0], None
    if len(plain):
        saved = plain.min() - best.cost
        saving = {"cost_without_speculation": plain.min(), "cost": saved, "share": saved / plain.min()}
    decision, *details = in_words(question, table, by_hour, saving, is_traced=is_traced)
    details += paying_layouts(question, table.cost.to_dict(), first)
    scaling = Scaling(int(best.min_replicas), int(best.max_replicas), float(best.max_safe_rps))
    return Plan(
        decision,
        messages,
        best,
        hours=by_hour,
        candidates=table.reset_index(drop=True),
        details=details,
        command=question.launcher.command(setup),
        saving=saving,
        basis=Basis(posterior).of(setup, best.extrapolates.split()),
        _fleet=question.launcher.fleet(setup, scaling),
        _brief_command=question.launcher.command(setup, brief=True),
    )


def _nothing_meets(
    question: Question, own: OwnHours | None, tried: int, cases: pd.DataFrame, messages: list[str]
) -> Plan:
    judge, setups, confidence = question.judge, question.candidates.setups, question.confidence
    if own:
        hardest = own.hardest_hour(tried)
        judge = judge.asked(judge.demand._replace(high=hardest.peak_rps[0], profile=hardest), judge.slos)
    nearest, idle = nearest_when_idle(judge, setups, confidence)
    setup, count = setups[nearest], nearly_idle(judge.rougher, setups[nearest])
    if own:
        reachable = reachable_slo([own.judge], setup, own.idle_load(count), confidence)
    else:
        reachable = reachable_slo([judge, judge.finer], setup, judge.load([count]), confidence)
    beyond = extrapolations(judge.posterior, setup)
    return Plan(
        sentences.nothing_when_idle(cases.iloc[nearest], idle, judge, confidence),
        caveats(judge.posterior, [beyond]) + messages + assumptions(question, setup),
        details=sentences.reachable(reachable),
        basis=Basis(judge.posterior).of(setup, beyond),
        limited_by=furthest_off(idle, judge.slos),
        reachable_slo=reachable,
    )


def _typical_latency_and_extrapolations(
    judge: Judge, own: OwnHours | None, setup: Setup, hours: Hours, replicas: np.ndarray
) -> tuple[float, list[str]]:
    """The first is what the average request meets, and the second is at the highest load."""
    if own:
        believed = own.believed(setup, replicas)
        times = np.average(believed.metric("latency"), axis=0, weights=hours.total(hours.rps)[own.busy])
    else:
        loads = hours.rps / np.maximum(replicas[hours.hour], 1)
        typical = np.average(loads, weights=hours.rps * hours.minutes)
        # The judge divides the curve's peak by a number of replicas, which need not be whole.
        believed = judge.believed(setup, judge.demand.high / np.array([typical, loads.max()]))
        times = believed.metric("latency")[0]
    batch = np.median(believed.running, axis=1).max()
    return float(risk_measure("mean")(times)), extrapolations(judge.posterior, setup, batch)

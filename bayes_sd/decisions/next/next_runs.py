"""Which benchmarks would most improve what `recommend` answers, for their GPU-minutes."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.decisions.answers import as_plain_dict, columns_of
from bayes_sd.decisions.assumptions import of_the_question
from bayes_sd.decisions.candidates import Candidates
from bayes_sd.decisions.drafters import advice_on_k, must_measure
from bayes_sd.decisions.next.advice_text import advice
from bayes_sd.decisions.next.benchmarks import Run, Timing, runs_for
from bayes_sd.decisions.next.information_value import (
    WORTH_PROVING,
    Benchmark,
    Outlook,
    Step,
    at_best,
    helps,
    step_on,
    steps,
)
from bayes_sd.decisions.next.servers_to_start import servers_table, unlabelled
from bayes_sd.decisions.next.stakes import contenders, stakes_of, with_possible_needs
from bayes_sd.decisions.obstacles import obstacle
from bayes_sd.decisions.question import Question, is_auto
from bayes_sd.decisions.ranking import Goal, rank
from bayes_sd.decisions.risk import risk_measure
from bayes_sd.decisions.slo import time_metric
from bayes_sd.display import Displayed, View
from bayes_sd.errors import Detail, InputError
from bayes_sd.model.measured_range import SPEED_SETTINGS
from bayes_sd.prediction.acceptance_origin import acceptance_origin
from bayes_sd.prediction.bands import shown_columns
from bayes_sd.prediction.caveats import caveats

MAX_RUNS, LEAST_DRAWS = 20, 500
MOST_START_MINUTES, MOST_SECONDS = 600, 3600
_DEPLOYMENT = ("model", "hardware", "gpus", "precision", "engine")
_CASE = (*_DEPLOYMENT, "method", "drafter", "k", "input_tokens", "output_tokens")
_COLUMNS = ("arrivals", "concurrency", "rps", "server", "gpu_minutes", "expected_regret")


@dataclass(frozen=True, eq=False, repr=False)
class NextRuns(Displayed):
    """Print it for the advice in words. docs/comparing.md describes every field."""

    decision: str
    stop: bool
    expected_regret: float  # of today's choice
    expected_regret_after: float  # of the choice made once `runs` are in
    gpu_minutes: float
    runs: pd.DataFrame  # most useful first
    servers: pd.DataFrame  # a row for each server to start, with its two commands
    warnings: list[str]

    def _view(self) -> View:
        commands = self.servers[["serve_command", "measure_command"]].to_numpy().ravel()
        runs = columns_of(self.runs, "hardware", "gpus", "method", "k", *_COLUMNS)
        return View(self.decision, commands=list(commands), table=runs)

    def to_dict(self) -> dict[str, Any]:
        return as_plain_dict(self)


def next_runs(
    question: Question,
    *,
    replicas: Any,
    risk: str,
    metric: str,
    runs: int,
    tolerance: float,
    timing: Timing,
    prompts: str | Path | None,
) -> NextRuns:
    _check(runs, tolerance, timing, question.draws)
    goal = Goal(question.confidence, time_metric(metric), risk_measure(risk), prob=0.9)
    posterior, found = question.posterior, question.candidates
    if stopped := obstacle(question):
        raise InputError(f"there is nothing to benchmark. {stopped[0]}")
    judge, choices = question.judge, question.choices(replicas)
    if is_auto(replicas):
        choices = with_possible_needs(judge, found.setups, choices)
    ranked = rank(judge, found.setups, choices, goal)
    unmeasured = must_measure(posterior, found.setups, ranked)
    options = contenders(ranked, unmeasured)
    stakes = stakes_of(judge, found.setups, options, goal)

    pool = runs_for(judge, found.setups, options, goal, timing)
    benchmarks = [run.benchmark for run in pool]
    now, best = Outlook.now(stakes), at_best(stakes, benchmarks)
    plan = _worth_running(now, best, benchmarks, runs, tolerance, is_promised=options.meets_slo.iloc[0])
    if set(unmeasured) - {pool[step.benchmark].setup for step in plan}:
        plan = plan[: max(runs - len(unmeasured), 0)]
    for index in unmeasured[:runs]:
        if all(pool[step.benchmark].setup != index for step in plan):
            plan.append(step_on(index, plan[-1].outlook if plan else now, benchmarks, best))
    after = plan[-1].outlook if plan else now
    # Results that would make the choice worse can be ignored.
    regrets = np.minimum.accumulate([now.regret, *(step.outlook.regret for step in plan)])

    table = _runs_table(found, pool, plan, posterior.by).assign(expected_regret=regrets[1:])
    chosen = {pool[step.benchmark].setup: None for step in plan}
    messages = caveats(posterior, about=found.setups) + found.warnings + of_the_question(question)
    servers = servers_table(question, list(chosen), table, prompts, timing.duration, messages)
    if len(posterior.runs):
        messages += unlabelled(found.cases.loc[list(chosen)], servers)
    for index in chosen:
        messages += question.launcher.warnings(found.setups[index])
        messages += map(Detail, acceptance_origin(posterior, found.setups[index]))
    decision = advice(options.iloc[0], found, now, after, table, best, tolerance)
    return NextRuns(
        decision=" ".join([decision, *advice_on_k(posterior, found.setups, ranked)]),
        stop=not plan,
        expected_regret=now.regret,
        expected_regret_after=float(regrets[-1]),
        gpu_minutes=float(table.gpu_minutes.sum()),
        runs=table,
        servers=servers,
        warnings=list(dict.fromkeys(messages)),
    )


def _worth_running(
    now: Outlook,
    best: Outlook,
    benchmarks: list[Benchmark],
    most: int,
    tolerance: float,
    *,
    is_promised: bool,
) -> list[Step]:
    """As many as it takes to come near the `best` outlook, or none if they would not help."""
    # A choice can be right and still not be known to be safe. Runs that would settle that are worth having.
    if now.regret - best.regret < tolerance and (is_promised or best.p_safe < WORTH_PROVING):
        return []
    plan = []
    for step in islice(steps(now.stakes, benchmarks, best), most):
        plan.append(step)
        is_near = step.outlook.regret - best.regret < tolerance / 2
        if is_near and step.outlook.p_safe >= best.p_safe - WORTH_PROVING:
            break
    if is_promised:  # Runs past the lowest regret add nothing.
        plan = plan[: np.argmin([step.outlook.regret for step in plan]) + 1]
    return plan if helps(now, plan[-1].outlook, tolerance, is_promised=is_promised) else []


def _check(runs: int, tolerance: float, timing: Timing, draws: int) -> None:
    for name, value, least, most in (
        ("runs", runs, 1, MAX_RUNS),
        ("tolerance", tolerance, 0, 1),
        ("start_minutes", timing.start_minutes, 0, MOST_START_MINUTES),
        ("duration", timing.duration, 1, MOST_SECONDS),
    ):
        if not isinstance(value, int if name == "runs" else int | float) or not least <= value <= most:
            kind = "whole number" if name == "runs" else "number"
            raise InputError(f"{name} must be a {kind} from {least} to {most:,}, not {value!r}")
    if isinstance(draws, int) and draws < LEAST_DRAWS:
        raise InputError(f"next needs at least {LEAST_DRAWS} draws, not {draws}")


def _runs_table(found: Candidates, pool: list[Run], plan: list[Step], by: tuple[str, ...]) -> pd.DataFrame:
    variants = [name for name in (*SPEED_SETTINGS, *by) if name in shown_columns(found.cases)]
    rows: list[dict[str, Any]] = []
    servers: dict[int, int] = {}
    for step in plan:
        run = pool[step.benchmark]
        rows.append(
            found.cases.loc[run.setup, [*_CASE, *variants]].to_dict()
            | {"arrivals": "closed" if run.closed else "poisson"}
            | {"concurrency" if run.closed else "rps": run.amount}
            | {"server": servers.setdefault(run.setup, len(servers) + 1)}
            | {"gpu_minutes": step.cost}
        )
    return pd.DataFrame(rows, columns=[*_CASE, *variants, *_COLUMNS]).astype(
        {"gpus": int, "k": int, "server": int}
    )

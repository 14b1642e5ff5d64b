"""The benchmarks that could be run: what each would show in every draw, and its GPU-minutes."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.decisions.judging import Judge, Served
from bayes_sd.decisions.next.information_value import Benchmark
from bayes_sd.decisions.ranking import Goal
from bayes_sd.model.setups import Setup
from bayes_sd.model.thresholds import RULES
from bayes_sd.prediction.outcome import Load, Outcome, Predictor

# As `measure` runs them: at least this many latencies and requests, after its client has started.
_LATENCIES, _REQUESTS, _CLIENT_SECONDS = 3, 10, 20.0
_CONCURRENCIES = 2 ** np.arange(10)
# An overloaded run says little, so a rate is offered only where that is this unlikely.
_MOST_OVERLOAD = 0.02
_BATCH_NOISE, _LEAST_NOISE = 0.06, 0.01
# Closed loops go up to twice this quantile of the batch cap, so that one of them surely meets it.
_HIGH_CAP = 0.9
# Poisson runs are offered at these shares of the rate that the decision is about.
_RATE_SHARES = (0.5, 1)
# An overload counts as so many times the latency of a full batch.
_OVERLOAD_LATENCY = 10


class Timing(NamedTuple):
    start_minutes: float
    duration: float  # seconds


USUAL_TIMING = Timing(start_minutes=3.0, duration=60.0)


class Run(NamedTuple):
    setup: int
    closed: bool
    amount: float
    benchmark: Benchmark


def runs_for(
    judge: Judge, setups: list[Setup], options: pd.DataFrame, goal: Goal, timing: Timing
) -> list[Run]:
    """Those that bear on the `options` of a decision."""
    rates = {
        index: [] if judge.demand.closed else list(judge.load(own.replicas.to_numpy()[:2]).amounts)
        for index, own in options.groupby("setup")
    }
    metrics = {"ttft", "batch", goal.metric, *(slo.metric for slo in judge.slos)}
    return list(
        possible_runs(judge.predictor, {index: setups[index] for index in rates}, rates, metrics, timing)
    )


def possible_runs(
    predictor: Predictor,
    setups: dict[int, Setup],
    rates: dict[int, list[float]],
    metrics: Collection[str],
    timing: Timing,
) -> Iterator[Run]:
    """For each setup: closed loops up to past its batch cap, and Poisson runs at its `rates` and at half."""
    for index, setup in setups.items():
        curve = predictor.curve(setup, new_run=False)
        concurrencies = _CONCURRENCIES[2 * np.quantile(curve.cap, _HIGH_CAP) >= _CONCURRENCIES]
        offered = sorted({float(f"{rate * share:.2g}") for rate in rates[index] for share in _RATE_SHARES})
        for load in (Load(concurrencies, closed=True), Load(np.array(offered))):
            if not len(load.amounts):
                continue
            outcome = Outcome(predictor, curve, load)
            safe = outcome.overloaded.mean(axis=1) <= _MOST_OVERLOAD
            found = simulated(predictor, outcome, metrics, index, timing)
            for amount, benchmark, kept in zip(load.amounts, found, safe, strict=True):
                if kept:
                    yield Run(index, load.closed, float(amount), benchmark)


def finite(outcome: Served, metric: str) -> np.ndarray:
    """With overloads made finite, so that they can enter a regression."""
    return np.fmin(outcome.metric(metric), _OVERLOAD_LATENCY * outcome.service).clip(1e-9)


def simulated(
    predictor: Predictor, outcome: Outcome, metrics: Collection[str], server: int, timing: Timing
) -> Iterator[Benchmark]:
    """For each load: its log mean latency, the other `metrics` against that, the batch and the acceptance.

    The noise is drawn anew. That of a `new_run` belongs to the deployed server, which no benchmark foretells.
    """
    draws, setup, load = predictor.draws, outcome.curve.setup, outcome.load
    scale = {name: draws.noise_scale(name, setup.deployment) for name in ("run", "sweep", "ttft")}
    start = scale["sweep"] * draws.normal(f"benchmark start[{server}]")
    latency = finite(outcome, "latency")
    figures: dict[str, tuple[np.ndarray, np.ndarray | float]] = {"latency": (np.log(latency), scale["run"])}
    for metric in sorted(set(metrics) - {"latency", "batch"}):
        sd: np.ndarray | float = _LEAST_NOISE
        if "_p" in metric:
            sd = np.hypot(sd, np.sqrt(np.mean(predictor.posterior.spread[metric]["noise"])))
        if metric.startswith("ttft"):
            sd = np.hypot(np.hypot(sd, scale["ttft"]), RULES.closed_ttft_sd if load.closed else RULES.ttft_sd)
        figures[metric] = np.log(finite(outcome, metric) / latency), sd
    if "batch" in metrics and load.closed:
        figures["batch"] = np.log(outcome.running), _BATCH_NOISE
    if setup.stated_survival() is None:
        rounds = np.log(outcome.curve.rounds.clip(1e-9))
        between_runs = np.log(predictor.rounds(setup, new_run=True)[0].clip(1e-9)) - rounds
        figures["rounds"] = np.broadcast_to(rounds, latency.shape), between_runs.std() * 0.5**0.5
    for row, amount in enumerate(load.amounts):
        label = f"{server}, {load.closed}, {amount}"
        noise = np.array(
            [sd * draws.noise(f"benchmark {name}[{label}]") for name, (_, sd) in figures.items()]
        )
        noise[0] += start
        seconds = max(
            timing.duration, _LATENCIES * np.median(latency[row]), _REQUESTS / amount * (not load.closed)
        )
        yield Benchmark(
            server,
            np.array([signal[row] for signal, _ in figures.values()]),
            noise,
            start_cost=setup.server.replica_gpus * timing.start_minutes,
            run_cost=setup.server.replica_gpus * float(seconds + _CLIENT_SECONDS) / 60,
        )

"""Simulation-based calibration: draw a server from the prior, simulate its runs, fit, and rank the truth.

If the model is fitted correctly, every rank is uniform. The same is then done with the Jacobian dropped.
The runs are simulated by the prediction code, and screened and fitted as any others are.
"""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
from scipy import stats

from bayes_sd import storage
from bayes_sd.fitting.problem import pose
from bayes_sd.fitting.run import fit_posterior
from bayes_sd.fitting.starting_point import StartingPoint
from bayes_sd.law.first_token import USUAL_OPENING, burst_factor, crowding, first_token
from bayes_sd.law.latency import DRAFT_COSTS
from bayes_sd.model.priors import NOISE_TAILS, Priors, default_priors
from bayes_sd.model.thresholds import RULES
from bayes_sd.prediction.outcome import Load, Outcome, Predictor, capacity
from bayes_sd.runs import validate_cases, validate_runs
from benchmarks.accuracy.folds import SHORT, Table, percent

SERVER = {"model": "Llama-3.1-8B", "hardware": "H100", "max_num_seqs": 2048, "kv_cache_tokens": 1e8}
SERVER |= {"input_tokens": 2048, "output_tokens": 64, "input_tokens_sd": 0, "output_tokens_sd": 0}
SWEEPS = [{"k": 0, "method": "none"}, {"k": 3, "method": "eagle3", "alpha": 0.7}]
CONCURRENCIES = (1, 32)
# Poisson rates, as shares of the throughput that the second closed loop measured.
SHARES = np.linspace(0.25, 0.65, 30)
# Many noisy runs, since a dropped Jacobian shows in proportion to the noise and to the root of their count.
CHANGES = {
    "noise.run": {"median": 0.12, "spread": 0.2},
    "noise.variation": {"median": 0.1},
    "noise.sweep_c2": {"median": 1.0},
}
COSTS = ("c1_prefill", "c2_prompt", "c1_verify", "c2_decode", "c1_draft", "c2_draft")
RANKED_AMONG, SERVERS, JOBS = 99, 2400, 4
# By whether the fault is planted. 800 sound fits show a lean of about a tenth of a standard deviation.
FITS_IN_A_JOB = {False: 200, True: 25}


@cache
def prior():
    """A predictor that has seen no run, and whose draws are therefore the prior's."""
    entries = default_priors().entries
    changes = CHANGES | {name: {"median": 1e-12} for name in entries if name.startswith("extrapolation.")}
    priors = Priors(entries | {name: entries[name] | change for name, change in changes.items()})
    posterior = replace(storage.load("reference"), priors=priors, variables={})
    return Predictor(posterior, SERVERS), posterior.setups(
        validate_cases(pd.DataFrame([SERVER | one for one in SWEEPS]))
    )


@cache
def simulated():
    """Every server's runs. Those of an overloaded one have no latency."""
    (predictor, setups), rng, tables = prior(), np.random.default_rng(0), []
    for setup, sweep in zip(setups, SWEEPS, strict=True):
        run, ttft_scale, level, load_error = (
            predictor.draws.noise_scale(name, setup.deployment)
            for name in ("run", "ttft", "sweep", "sweep_c2")
        )
        level, load_error = np.array([level, load_error]) * rng.standard_normal((2, SERVERS))
        curve, throughput = predictor.curve(setup, new_run=False), np.nan
        terms = predictor.terms(setup, predictor.slowdowns(setup), curve.rounds)
        curve = replace(curve, latency=predictor.latency(setup, *terms, curve.rounds, np.exp(load_error)))
        for closed, size in [*((True, each) for each in CONCURRENCIES), *((False, each) for each in SHARES)]:
            amount = np.full(SERVERS, float(size)) if closed else size * throughput
            slowness = np.exp(level + run * rng.standard_t(NOISE_TAILS, SERVERS))
            noisy = replace(curve, latency=curve.latency * slowness, slowness=slowness)
            outcome = Outcome(predictor, noisy, Load(amount[None], closed))
            latency, gaps = outcome.service[0], float(not closed)
            batch, throughput = (amount, amount / latency) if closed else (amount * latency + 1, throughput)
            bursting = burst_factor(USUAL_OPENING, batch, curve.chunks, curve.in_step)
            ttft = first_token(
                np,
                latency=(curve if closed else curve.with_backlog(gaps)).at(batch)[0],
                c1_prefill=curve.c1_prefill,
                c2_prefill=curve.at(batch, curve.c2_prefill)[0],
                rounds=curve.rounds,
                chunks=curve.chunks,
                batch=batch,
                in_flight=batch - gaps,
                delays=curve.delays._replace(burst=curve.delays.burst * closed * bursting),
                crowd=crowding(gaps, (batch - gaps) / (curve.rounds + 1), 0.0),
            ).mean
            scale = np.hypot(ttft_scale, RULES.closed_ttft_sd if closed and size > 1 else RULES.ttft_sd)
            times = {
                "latency_s": np.where(outcome.overloaded[0], np.nan, latency),
                "ttft_s": ttft * np.exp(scale * rng.standard_t(NOISE_TAILS, SERVERS)),
            }
            load = (
                {"arrivals": "closed", "concurrency": amount}
                if closed
                else {"arrivals": "poisson", "rps": amount}
            )
            tables.append(pd.DataFrame(SERVER | sweep | load | times))
    return pd.concat(tables)


def quantities(predictor, setups):
    target, drafter = setups[1].deployment, setups[1].drafter
    found = {
        name: predictor.draws.log_slowdown(name, drafter if name in DRAFT_COSTS else target) for name in COSTS
    }
    found["noise between runs"] = predictor.draws.noise_scale("run", target)
    for setup in setups:
        found[f"capacity at k = {setup.k}"] = capacity(
            predictor.curve(setup, new_run=False), CONCURRENCIES[-1]
        )
    return found


def ranks(faulty, job, data):
    """Which servers are left out depends on their runs alone, so the ranks stay uniform."""
    (predictor, setups), found = prior(), []
    start, truth = StartingPoint("weak", predictor.posterior.priors, {}, {}), quantities(predictor, setups)
    for server in range(job, SERVERS, JOBS):
        runs = simulated().loc[server].reset_index(drop=True)
        if not (runs.ttft_s < runs.latency_s).all():
            continue
        problem = pose(validate_runs(runs), predictor.posterior.catalogue, start)
        # A finding, such as two speeds in a very noisy table, reweighs runs as the simulation does not.
        if problem.findings or not problem.screened.steady.all():
            continue
        problem.design.data["feedback"] *= not faulty
        drawn = quantities(Predictor(fit_posterior(problem, seed=server, **SHORT), RANKED_AMONG), setups)
        found.append({name: (drawn[name] < truth[name][server]).sum() for name in truth} | {"faulty": faulty})
        if len(found) == FITS_IN_A_JOB[faulty]:
            break
    return found


def report(found):
    faulty = found.pop("faulty")
    levels = (found + np.random.default_rng(0).random((len(found), 1))) / (RANKED_AMONG + 1)
    for name, column in levels.items():
        sound, dropped = (
            f"{stats.kstest(some, 'uniform').pvalue:.2g}" for some in (column[~faulty], column[faulty])
        )
        holds = percent(column[~faulty].between(0.05, 0.95).mean())
        yield {"Ranked": name, "The 90% interval holds": holds, "p": sound, "p with the fault": dropped}


TABLES = {
    "calibration": Table(
        [partial(ranks, faulty, job) for faulty in (False, True) for job in range(JOBS // (1 + faulty))],
        report,
    )
}

"""Simulation-based calibration: draw a server from the prior, simulate its runs, fit, and rank the truth.

If the model is fitted correctly, every rank is uniform. The same is then done with the Jacobian dropped.
The runs are simulated by the prediction code, and fitted by the likelihood's.

python benchmarks/calibration.py [--fits 200]
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from scipy import stats
from threadpoolctl import threadpool_limits

from bayes_sd import storage
from bayes_sd.draws import Draws
from bayes_sd.fitting.centre import find_centre, from_the_prior
from bayes_sd.fitting.chains import run_chains
from bayes_sd.fitting.curvature import Slopes
from bayes_sd.fitting.density import Density
from bayes_sd.fitting.effort import Round
from bayes_sd.fitting.problem import pymc_model
from bayes_sd.fitting.sampler import whitened
from bayes_sd.law.bends import SLOPE_KNOTS
from bayes_sd.law.first_token import crowding, first_token
from bayes_sd.model.design import build_design
from bayes_sd.model.draws_at_runs import at_draw, log_likelihood
from bayes_sd.model.hierarchy import NOISE_TAILS, Hierarchy
from bayes_sd.model.inheritance import Inheritance
from bayes_sd.model.parameters import GRIDS, SAMPLED
from bayes_sd.model.priors import Priors, default_priors
from bayes_sd.model.screening import screen
from bayes_sd.model.setups import setups_of
from bayes_sd.model.thresholds import RULES
from bayes_sd.posterior import Block
from bayes_sd.prediction.outcome import Load, Outcome, Predictor, capacity
from bayes_sd.runs import validate_cases, validate_runs

SERVER = {
    "model": "Llama-3.1-8B",
    "hardware": "H100",
    "input_tokens": 2048,
    "output_tokens": 64,
    "input_tokens_sd": 0,
    "output_tokens_sd": 0,
    "max_num_seqs": 2048,
    "kv_cache_tokens": 1e8,
}
SWEEPS = [{"k": 0, "method": "none"}, {"k": 3, "method": "eagle3", "alpha": 0.7}]
CONCURRENCIES = (1, 32)
# Poisson rates, as shares of the throughput that the second closed loop measured.
SHARES = np.linspace(0.25, 0.65, 30)
# Many noisy runs, since a dropped Jacobian shows in proportion to the noise and to the root of their count.
CHANGES = {
    "noise.run": {"median": 0.12, "spread": 0.2},
    "noise.setup": {"median": 0.1},
    "noise.sweep_c2": {"median": 1.0},
}
COSTS = ("c1_prefill", "c2_prompt", "c1_verify", "c2_decode", "c1_draft", "c2_draft", "noise_run")
RANKED_AMONG, SERVERS = 99, 1000


@cache
def prior():
    """A predictor that has seen no run, and whose draws are therefore the prior's."""
    entries = default_priors().entries
    changes = CHANGES | {name: {"median": 1e-12} for name in entries if name.startswith("extrapolation.")}
    priors = Priors(entries | {name: entries[name] | change for name, change in changes.items()})
    nothing = Block([], np.zeros((1, 1, 0)))
    posterior = replace(
        storage.load("reference"), priors=priors, blocks={"effects": nothing, "limits": nothing}
    )
    cases = validate_cases(pd.DataFrame([SERVER | sweep for sweep in SWEEPS]))
    setups, draws = setups_of(cases, posterior.catalogue, priors), Draws(posterior, SERVERS)
    # Stored as if fitted: prediction stops a falling trend that no run has shown, and the prior does not.
    changes = [
        draws.hierarchy.slope_change(walk, step, setups[0].deployment)
        for walk, knots in SLOPE_KNOTS.items()
        for step in range(knots - 1)
    ]
    bends = Block([one.name for one in changes], np.transpose([draws.quantity(one) for one in changes])[None])
    return Predictor(replace(posterior, blocks={"effects": bends, "limits": nothing}), SERVERS), setups


def simulate(server, rng):
    """One server's runs, and its sweeps' errors."""
    predictor, setups = prior()
    rows, errors = [], {}
    for setup, sweep in zip(setups, SWEEPS, strict=True):
        run, ttft_scale, level, c2 = (
            np.exp(predictor.draws.quantity(predictor.draws.hierarchy.noise(name, setup.deployment)))[server]
            for name in ("run", "ttft", "sweep", "sweep_c2")
        )
        level, c2 = run * np.array([level, c2]) * rng.standard_t(NOISE_TAILS, 2)
        errors |= {f"sweep[{setup.label}]": level, f"sweep_c2[{setup.label}]": c2}
        curve = predictor.curve(setup, new_run=False)
        parts = predictor.terms(setup, predictor.costs(setup), curve.rounds)
        curve = replace(curve, latency=predictor.latency(setup, parts, np.exp(c2)))
        throughput = np.nan
        for closed, amount in [
            *((True, each) for each in CONCURRENCIES),
            *((False, each) for each in SHARES),
        ]:
            amount = amount if closed else amount * throughput
            slowness = np.exp(level + run * rng.standard_t(NOISE_TAILS))
            noisy = replace(curve, latency=curve.latency * slowness, slowness=slowness)
            outcome = Outcome(predictor, noisy, Load(np.array([amount]), closed))
            latency = outcome.service[0, server]
            if outcome.overloaded[0, server]:
                return None, errors
            batch, throughput = (amount, amount / latency) if closed else (amount * latency + 1, throughput)
            in_flight = batch if closed else batch - 1
            ttft = first_token(
                np,
                latency=curve.with_backlog(0.0 if closed else 1.0).at(np.full(SERVERS, float(batch)))[0],
                c1_prefill=curve.c1_prefill,
                c2_prefill=curve.c2_prefill,
                rounds=curve.rounds,
                chunks=curve.chunks,
                batch=batch,
                in_flight=in_flight,
                delays=curve.delays._replace(burst=curve.delays.burst * closed),
                crowd=crowding(0.0 if closed else 1.0, in_flight / (curve.rounds + 1), 0.0),
            ).mean[server]
            doubt = RULES.closed_ttft_sd if closed and batch > 1 else RULES.ttft_sd
            ttft *= np.exp(np.hypot(ttft_scale, doubt) * rng.standard_t(NOISE_TAILS))
            load = (
                {"arrivals": "closed", "concurrency": amount}
                if closed
                else {"arrivals": "poisson", "rps": amount}
            )
            rows.append(SERVER | sweep | load | {"latency_s": latency, "ttft_s": ttft})
    runs = pd.DataFrame(rows)
    return (validate_runs(runs) if (runs.ttft_s < runs.latency_s).all() else None), errors


def ranks(server, faulty):
    """None where a run overloaded. Leaving those out depends on the data alone, so the ranks stay uniform."""
    predictor, setups = prior()
    rng, posterior = np.random.default_rng(server), predictor.posterior
    runs, errors = simulate(server, rng)
    if runs is None:
        return None
    seen = posterior.setups(runs)
    screened = screen(runs, seen)
    if not screened.steady.all():
        return None
    design = build_design(runs, seen, screened, Hierarchy(posterior.priors), Inheritance())
    model = pymc_model(
        replace(design, data=design.data | {"feedback": 0 * design.data["feedback"]}) if faulty else design
    )
    with threadpool_limits(1):
        density = Density(model, model.named_vars, as_built=True)
        slopes = Slopes(density)
        white = whitened(slopes, design, find_centre(slopes, from_the_prior).point)
        chains = run_chains([white] * 2, rng, Round(1, 80, 5), 0.8, draws=150, cores=1)
    points = chains.points.reshape(-1, slopes.size)[::3][:RANKED_AMONG]
    places = {
        cell: place
        for name in SAMPLED
        for cell, place in zip(GRIDS[name].names(design.coords), density.places[name].ravel(), strict=True)
    }
    true, values = (
        np.zeros(slopes.size),
        {one.name: predictor.draws.quantity(one)[server] for one in design.quantities},
    )
    true[list(places.values())] = [(values | errors)[cell] for cell in places]
    found = {}
    for cost in COSTS:
        place = next(place for cell, place in places.items() if cell.startswith(cost + "["))
        found[cost] = (points[:, place] < true[place]).sum()
    block = Block(list(places), points[None, :, list(places.values())])
    after = Predictor(replace(posterior, blocks=posterior.blocks | {"effects": block}), RANKED_AMONG)
    for setup in setups:
        drawn, truth = (
            capacity(each.curve(setup, new_run=False), CONCURRENCIES[-1]) for each in (after, predictor)
        )
        found[f"capacity, k = {setup.k}"] = (drawn < truth[server]).sum()
    *joint, truth = (
        log_likelihood(design, at_draw(design, {name: point[density.places[name]] for name in SAMPLED})).sum()
        for point in (*points, true)
    )
    return found | {"joint log-likelihood": (np.array(joint) < truth).sum()}


def study(pool, fits, faulty):
    found, tried = [], 0
    while len(found) < fits:
        servers = range(tried, tried + fits - len(found))
        found += filter(None, pool.map(ranks, servers, [faulty] * len(servers)))
        tried = servers.stop
    print(f"{'Jacobian dropped' if faulty else 'The model'}: {fits} fits, of {tried} servers drawn")
    jitter = np.random.default_rng(0).random((fits, 1))
    levels = (pd.DataFrame(found) + jitter) / (RANKED_AMONG + 1)
    return levels.apply(
        lambda column: (
            f"{column.between(0.05, 0.95).mean():.0%} | {stats.kstest(column, 'uniform').pvalue:.2g}"
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=200)
    fits = parser.parse_args().fits
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        sound, faulty = study(pool, fits, False), study(pool, fits // 2, True)
    print(
        "| Ranked | 90% interval holds | p, uniform | Jacobian dropped: holds | p, uniform |\n"
        + "|---" * 5
        + "|"
    )
    for name in sound.index:
        print(f"| {name} | {sound[name]} | {faulty[name]} |")

"""Fitting and prediction evaluate one law, from one table of cost terms."""

import math
from dataclasses import replace

import numpy as np
import pytest

from bayes_sd import storage
from bayes_sd.draws import Draws
from bayes_sd.law.latency import Costs
from bayes_sd.law.load import variability
from bayes_sd.model import draws_at_runs
from bayes_sd.model.cost_terms import COST_TERMS, PHASES
from bayes_sd.model.parameters import GRIDS, SAMPLED
from bayes_sd.model.priors import Priors, default_priors
from bayes_sd.model.reach import reach_of
from bayes_sd.posterior import Block
from bayes_sd.prediction.outcome import Load, Outcome, Predictor
from tests.fitting.tables import DENSE, EXPERTS, OFF, RUNS, problem_of, run

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")
DRAWS = 60


def test_prediction_equals_the_likelihoods_mean_on_the_fitted_runs():
    """At draws from the prior. Each run is offered the load that gives the batch at which it was fitted."""
    problem = problem_of([one | {"max_num_seqs": 2048, "kv_cache_tokens": 1e9} for one in RUNS], "weak")
    design, data, entries = problem.design, problem.design.data, default_priors().entries
    # Prediction adds doubt about the mechanisms and beyond the runs, which the likelihood does not have.
    doubts = [name for name in entries if name.startswith(("extrapolation.", "percentiles."))]
    screened = problem.screened.assign(prompt_cv=0.0, length_cv=0.0, length_tail=0.0)
    posterior = replace(
        storage.load("reference"),
        priors=Priors(entries | {name: {"median": 1e-12} for name in doubts}),
        blocks=dict.fromkeys(("effects", "limits"), Block([], np.zeros((1, 1, 0)))),
        reach=reach_of(problem.runs, problem.setups, screened) | {"fill": 1.0},
    )
    prior = Draws(posterior, DRAWS)
    cells = {quantity.name: prior.quantity(quantity) for quantity in design.quantities}
    stored = Block(list(cells), np.transpose(list(cells.values()))[None])
    effects = Block([], np.zeros((1, DRAWS, 0)))
    blocks = posterior.blocks | {"effects": effects, "quantities": stored}
    predictor = Predictor(replace(posterior, blocks=blocks), DRAWS)
    variables = {}
    for name in SAMPLED:
        values = np.transpose([cells.get(cell, np.zeros(DRAWS)) for cell in GRIDS[name].names(design.coords)])
        variables[name] = values.reshape(1, DRAWS, *(len(design.coords[dim]) for dim in GRIDS[name].dims))
    fitted = list(draws_at_runs.at_draws(design, variables))
    latency, ttft = (
        np.exp([getattr(one, name).location for one in fitted]).T for name in ("log_latency", "log_ttft")
    )

    gaps = variability(problem.runs.arrivals.to_numpy(), problem.runs.burstiness.to_numpy())
    steady = np.flatnonzero(problem.screened.steady)
    assert len(steady) == len(RUNS) - 1
    for row in steady:
        setup, closed = problem.setups[row], problem.runs.arrivals[row] == "closed"
        if setup.looks_up:  # a case has no count of its drafts, so its share of steps with one is drawn
            continue
        amounts = data["batch"][row] if closed else data["in_flight"][row] / latency[row]
        load = Load(np.ones((1, DRAWS)) * amounts, closed, gaps[row])
        found = Outcome(predictor, predictor.curve(setup, new_run=False), load)
        # Prediction levels a curve where it would fall with load.
        rises = (np.diff(found.curve.latency, axis=0) > 0).all(axis=0)
        # In a few extreme draws its floor under decoding binds.
        floored = found.metric("latency")[0] > 1.01 * found.service[0]
        assert rises.sum() >= 5 and floored[rises].mean() < 0.2
        rises &= ~floored
        # The margin is for its grid of batches.
        for metric, expected in (("latency", latency), ("ttft", ttft)):
            gap = np.abs(found.metric(metric)[0] / expected[row] - 1)[rises]
            assert np.quantile(gap, 0.9) < 0.01 and np.median(gap) < 3e-3, (row, metric)


def test_a_runs_noise_scales_its_whole_latency_as_in_the_likelihood():
    """A run that is slower by some factor, at a rate lower by that factor, has the same batch and backlog."""
    entries = default_priors().entries
    noise = {"noise.run": {"median": 0.2}, "noise.sweep_c2": {"median": 1e-12}}
    posterior = replace(
        storage.load("reference"),
        priors=Priors(entries | {name: entries[name] | change for name, change in noise.items()}),
        blocks=dict.fromkeys(("effects", "limits"), Block([], np.zeros((1, 1, 0)))),
    )
    prefill_heavy = DENSE | {"input_tokens": 4096, "output_tokens": 32, "kv_cache_tokens": 1e9}
    setup, predictor = problem_of([run(prefill_heavy, OFF, "closed", 1, 1.0)]).setups[0], Predictor(posterior)
    quiet, noisy = (predictor.curve(setup, new_run=new_run) for new_run in (False, True))
    slower, rate = noisy.latency[0] / quiet.latency[0], 0.5 * 8 / quiet.at(np.full_like(quiet.cap, 8.0))[0]
    usual = Outcome(predictor, quiet, Load(rate[None])).service[0]
    found = Outcome(predictor, noisy, Load(rate[None] / slower)).service[0]
    assert np.log(slower).std() > 0.1
    assert np.quantile(np.abs(found / (slower * usual) - 1), 0.9) < 1e-6


def test_the_table_the_law_and_the_priors_have_the_same_costs():
    assert COST_TERMS.keys() == set(Costs._fields)
    assert {term.phase for term in COST_TERMS.values()} == set(PHASES)
    methods = [{"method": name, "k": 2} for name in ("eagle3", "dflash", "ngram")]
    setups = problem_of(
        [run(server, one, "closed", 2, 1.0) for server in (DENSE, EXPERTS) for one in methods]
    ).setups
    parts = {
        f"cost.{name}.{part}": amount
        for name, term in COST_TERMS.items()
        for setup in setups
        for part, amount in term.work(getattr(setup, term.owner)).items()
    }
    assert parts.keys() == {name for name in default_priors().entries if name.startswith("cost.")}
    assert all(0 <= amount < math.inf for amount in parts.values())

"""Fitting and prediction evaluate one law, under one prior."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest

from bayes_sd import storage
from bayes_sd.fitting.extensions import coords_of
from bayes_sd.fitting.problem import pymc_model
from bayes_sd.law.load import variability
from bayes_sd.model import draws_at_runs
from bayes_sd.model.measured_range import measured_range_of
from bayes_sd.model.priors import Priors, default_priors
from bayes_sd.posterior import Variable
from bayes_sd.prediction.draws import Draws
from bayes_sd.prediction.outcome import Load, Outcome, Predictor
from tests.fitting.tables import DENSE, OFF, RUNS, problem_of, run

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")
DRAWS = 60


def without_draws(problem, **changes):
    """A fit of the problem that has learned nothing."""
    start, stats = problem.start, {"diverging": np.zeros((1, DRAWS))}
    fields = {
        "variables": {},
        "priors": start.priors,
        "inherited": start.inherited,
        "pooling": problem.pooling,
    }
    return replace(storage.load("reference"), sample_stats=stats, **fields | changes)


def drawn_by_pymc(model, names, count):
    values = pm.draw([model[name] for name in names], count, random_seed=0, mode="FAST_COMPILE")
    return dict(zip(names, values, strict=True))


@pytest.mark.parametrize("options", [{"prior": "reference"}, {"prior": "weak", "pooling": "none"}])
def test_what_is_drawn_for_an_unmeasured_server_has_the_models_prior(options):
    problem, count = problem_of(**options), 3000
    theirs = drawn_by_pymc(
        pymc_model(problem.design), ["log_slowdown", "log_noise", "acceptance_logit"], count
    )
    draws, setups = Draws(without_draws(problem), count), problem.setups
    owners = {one.label: one for setup in setups for one in (setup.deployment, setup.drafter) if one}
    targets = [owners[label] for label in problem.design.coords["deployment"]]
    ours = [draws.log_slowdown(term, owners[owner]) for owner, term in problem.design.cells]
    ours += [
        np.log(draws.noise_scale("run", one) / problem.start.priors.median("noise.run")) for one in targets
    ]
    ours += [draws.acceptance_logit(position, setups[5]) for position in range(4)]
    theirs = np.hstack(
        [theirs["log_slowdown"], theirs["log_noise"][..., 0], theirs["acceptance_logit"][:, 0, :4]]
    ).T
    (low, middle, high), (their_low, their_middle, their_high) = (
        np.quantile(each, [0.16, 0.5, 0.84], axis=1) for each in (ours, theirs)
    )
    assert high - low == pytest.approx(their_high - their_low, rel=0.12)
    assert (np.abs(middle - their_middle) < 0.07 * (high - low)).all()
    assert np.corrcoef(ours) == pytest.approx(np.corrcoef(theirs), abs=0.13)


def test_prediction_equals_the_likelihoods_mean_on_the_fitted_runs():
    """At draws from the prior. Each run is offered the load that gives the batch at which it was fitted."""
    problem = problem_of([one | {"max_num_seqs": 2048, "kv_cache_tokens": 1e9} for one in RUNS], "weak")
    design, data, entries = problem.design, problem.design.data, default_priors().entries
    model = pymc_model(design)
    variables = {
        name: one[None] for name, one in drawn_by_pymc(model, draws_at_runs.IN_LIKELIHOOD, DRAWS).items()
    }
    variables["start_error"] *= 0
    # Prediction adds doubt about the mechanisms and beyond the runs, which the likelihood does not have.
    doubts = [name for name in entries if name.startswith(("extrapolation.", "percentiles."))]
    screened = problem.screened.assign(prompt_cv=0.0, length_cv=0.0, length_tail=0.0)
    posterior = without_draws(
        problem,
        variables={
            name: Variable(coords_of(model, name, one.shape[2:]), one) for name, one in variables.items()
        },
        cells=design.cells,
        priors=Priors(entries | {name: {"median": 1e-12} for name in doubts}),
        measured_range=measured_range_of(problem.runs, problem.setups, screened) | {"fill": 1.0},
    )
    predictor, fitted = Predictor(posterior, DRAWS), list(draws_at_runs.at_draws(design, variables))
    latency, ttft = (
        np.exp([one.observed["log_latency"].location for one in fitted]).T,
        np.transpose([one.first.mean for one in fitted]),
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
        # The margin is for its grid of batches, and for the rounds by which it lets prompts meet in a step.
        for metric, expected in (("latency", latency), ("ttft", ttft)):
            gap = np.abs(found.metric(metric)[0] / expected[row] - 1)[rises]
            assert np.quantile(gap, 0.9) < 0.01 and np.median(gap) < 3e-3, (row, metric)


def test_a_runs_noise_scales_its_whole_latency_as_in_the_likelihood():
    """A run that is slower by some factor, at a rate lower by that factor, has the same batch and backlog."""
    entries = default_priors().entries
    noise = {"noise.run": {"median": 0.05, "spread": 0}, "noise.sweep_c2": {"median": 1e-12}}
    priors = Priors(entries | {name: entries[name] | change for name, change in noise.items()})
    posterior = without_draws(problem_of(RUNS[:1]), priors=priors)
    prefill_heavy = DENSE | {"input_tokens": 4096, "output_tokens": 32, "kv_cache_tokens": 1e9}
    setup, predictor = problem_of([run(prefill_heavy, OFF, "closed", 1, 1.0)]).setups[0], Predictor(posterior)
    quiet, noisy = (predictor.curve(setup, new_run=new_run) for new_run in (False, True))
    slower, rate = noisy.latency[0] / quiet.latency[0], 0.5 * 8 / quiet.at(np.full_like(quiet.cap, 8.0))[0]
    usual = Outcome(predictor, quiet, Load(rate[None])).service[0]
    found = Outcome(predictor, noisy, Load(rate[None] / slower)).service[0]
    assert np.log(slower).std() > 0.05
    assert np.quantile(np.abs(found / (slower * usual) - 1), 0.9) < 1e-6

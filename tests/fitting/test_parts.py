"""Fitting in parts, against the PyMC model and against a joint fit. All runs here are simulated."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_sd
from bayes_sd.fitting.effort import ROUNDS, Round
from bayes_sd.fitting.parts import schedule
from bayes_sd.fitting.parts.partition import partition
from bayes_sd.fitting.parts.pilot import Pilot
from bayes_sd.fitting.parts.rows import Rows
from bayes_sd.fitting.parts.sites import Sites
from bayes_sd.fitting.problem import pymc_model
from bayes_sd.fitting.run import fit_posterior
from bayes_sd.posterior import Verdict
from tests.fitting.tables import DENSE, EAGLE, OFF, RUNS, problem_of, run

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")

# Seconds of latency: alone, and for each request in flight.
SERVERS = {"H100": (1.0, 0.018), "H200": (0.8, 0.016), "A100-80GB": (1.7, 0.05), "L40S": (3.3, 0.07)}


def fleet(servers=SERVERS):
    rng = np.random.default_rng(1)
    return [
        run(DENSE | {"hardware": gpu}, OFF, "closed", batch, (c1 + batch * c2) * rng.lognormal(0, 0.015))
        for gpu, (c1, c2) in servers.items()
        for batch in (1, 2, 4, 8, 16, 32)
    ]


def test_slopes_are_those_of_nudging_one_coordinate_at_a_time():
    rows = Rows(problem_of(RUNS, "weak").design)
    point = rows.prior_centre() + np.random.default_rng(0).normal(0, 0.05, rows.size)
    here = np.array(rows.at(point))
    slow = np.stack([np.array(rows.at(point + 1e-6 * unit)) - here for unit in np.eye(rows.size)], -1) / 1e-6
    misses, log_scales, jacobian = rows.slopes(point)
    assert np.allclose(misses.toarray(), slow[0], atol=1e-4)
    assert np.allclose(log_scales.toarray(), slow[1], atol=1e-4)
    assert np.allclose(jacobian, slow[2].sum(axis=0), atol=1e-4)


@pytest.mark.slow
def test_the_rows_add_up_to_the_pymc_models_density():
    design = problem_of(RUNS, "weak").design
    model, rows, rng = pymc_model(design), Rows(design), np.random.default_rng(0)
    standard = rng.normal(0, 0.3, len(design.coords["population_axis"]))
    point = rows.prior_centre() + rng.normal(0, 0.05, rows.size)
    point[: rows.population] = design.data["population_mean"] + design.data["population_mix"] @ standard
    values = {name: point[places] for name, places in rows.places.items()}
    values |= {"population_z": standard, "group_effect": point[rows.population : rows.effects]}
    misses, log_scales, jacobian = rows.at(point)
    ours = stats.t.logpdf(misses, rows.tails, scale=np.exp(log_scales)).sum() + jacobian.sum()
    expected = model.compile_logp(mode="FAST_COMPILE")(values)
    assert ours + stats.norm.logpdf(standard).sum() == pytest.approx(expected, abs=0.01)


def test_a_cavity_is_what_the_other_runs_alone_give():
    whole = Pilot(problem_of(fleet()).design)
    rest = Pilot(problem_of(fleet(dict(list(SERVERS.items())[:-1]))).design)
    sites = Sites(whole, [[block] for block in whole.blocks])
    names, others = (pilot.rows.design.coords["effect"] for pilot in (whole, rest))
    mean, covariance = sites.cavity(len(SERVERS) - 1)
    shared = [
        (at, others.index(names[one])) for at, one in enumerate(sites.touched[-1]) if names[one] in others
    ]
    here, there = np.transpose(shared)
    spread = np.sqrt(rest.covariance.diagonal()[there])
    assert len(here) > 50 and np.abs((mean[here] - rest.mean[there]) / spread).max() < 0.2
    assert np.sqrt(covariance.diagonal()[here]) == pytest.approx(spread, rel=0.1)


def test_the_pilots_draws_fit_the_runs_on_average():
    """Runs at one length see only sums of costs. Draws around the mode would make those sums too large."""
    pilot = Pilot(problem_of(fleet(), "weak").design)
    draws = pilot.draws(pilot.mean, np.random.default_rng(1), 400)
    misses = np.mean([pilot.rows.at(draw).misses[-len(fleet()) :] for draw in draws], axis=0)
    assert abs(misses.mean()) < 0.01


def test_a_part_that_finds_other_effects_moves_the_rest():
    pilot = Pilot(problem_of(fleet()).design)
    sites = Sites(pilot, [pilot.blocks[:2], pilot.blocks[2:]])
    first, second = (pilot.mean[places] for places in sites.touched)
    cavity, _ = sites.cavity(0)
    assert sites.drift(1, second) == 0
    slower = pilot.covariance[pilot.rows.design.coords["effect"].index("source_overhead[].overhead")]
    found = first + 4 * slower[sites.touched[0]]
    sites.correct({0: found}, {0: pilot.covariance[np.ix_(sites.touched[0], sites.touched[0])] / 2})
    assert sites.mean[sites.touched[0]] == pytest.approx(found)
    assert sites.cavity(0)[0] == pytest.approx(cavity, abs=1e-4)  # its own finding is not its prior
    assert sites.drift(0, found) < 1e-6 < 0.002 < sites.drift(1, second)


@pytest.mark.parametrize("pulling", [4, 3])
def test_parts_that_all_know_more_than_the_pilot_saw_do_not_overshoot(pulling):
    """Each has one more normal observation of an effect, so the right mean has a closed form.

    That of a part which is not pulling lies at the present mean.
    """
    pilot = Pilot(problem_of(fleet()).design)
    sites = Sites(pilot, [[block] for block in pilot.blocks])
    place = pilot.rows.design.coords["effect"].index("source_overhead[].overhead")
    across, variance = pilot.covariance[place], pilot.covariance[place, place]
    miss = variance**0.5  # and the observation's variance is the pilot's
    found, covariances = {}, {}
    for part, places in enumerate(sites.touched):
        gain = across[places] / (2 * variance)
        found[part] = pilot.mean[places] + gain * miss
        covariances[part] = pilot.covariance[np.ix_(places, places)] - np.outer(gain, across[places])
    sites.correct({part: found[part] for part in range(pulling)}, covariances)
    # The parts' own means add up to half of `pulling`. Four observations and the pilot give a fifth.
    assert (sites.mean - pilot.mean)[place] / miss == pytest.approx(pulling / 5)


def test_only_a_large_table_is_split_unasked():
    assert len(partition(problem_of(fleet()).design)) == 1
    large = [
        row | {"gpus": gpus, "engine": f"vllm 0.{at}.0"}
        for row in fleet()
        for gpus in (1, 2)
        for at in (20, 21, 22)
    ]
    parts = partition(problem_of(large).design)
    assert len(parts) > 1 and np.concatenate(parts).tolist() == list(range(24))


def test_deployments_that_learn_one_acceptance_stay_together():
    drafting = [run(DENSE | {"hardware": gpu}, EAGLE, "closed", 4, 0.7) for gpu in ("H100", "L40S")]
    assert len(partition(problem_of(fleet() + drafting).design, 4)) == 3
    assert len(partition(problem_of(fleet() + [row | {"alpha": 0.7} for row in drafting]).design, 4)) == 4


def test_parts_that_disagree_fail_the_verdict():
    sound = Verdict(1.0, 900, 900, 0, 0.9, drift=0.2)
    assert sound.passed and "parts agree within 0.20" in str(sound)
    assert "parts disagree" in str(replace(sound, drift=0.8))
    assert "fewer deployments" in str(replace(sound, drift=0.8))
    assert "more --draws" in str(replace(sound, drift=0.8, rhat=1.02))


@pytest.mark.parametrize("parts", [0, 1.5, "many"])
def test_a_bad_count_of_parts_is_refused(parts):
    with pytest.raises(bayes_sd.InputError, match="parts must be a whole number"):
        bayes_sd.fit(pd.DataFrame(fleet()), parts=parts)


@pytest.mark.slow
def test_parts_on_an_executor_give_an_ordinary_fit(tmp_path):
    runs = pd.DataFrame(fleet())
    with ThreadPoolExecutor(1) as executor:
        posterior = fit_posterior(problem_of(runs), parts=2, executor=executor, draws=30, rounds=ROUNDS[:1])
    bayes_sd.Fit(posterior).save(tmp_path / "fit.nc")
    fit = bayes_sd.load(tmp_path / "fit.nc")
    assert fit.verdict == posterior.verdict and fit.verdict.drift > 0 and not fit.verdict.passed
    assert any(note.startswith("The part with Qwen3-8B") for note in posterior.notes)
    assert fit.predict(runs)["median"].tolist() == pytest.approx(runs.latency_s.tolist(), rel=0.06)
    assert fit.to_arviz()["posterior"]["log_cost"].sizes["deployment"] == len(SERVERS)


@pytest.mark.slow
def test_a_trial_and_longer_chains_give_the_same_draws_on_all_cores_as_on_an_executor(monkeypatch):
    """Chains so short always fail, and here the parts that fail count as few."""
    monkeypatch.setattr(schedule, "_MANY_SETS", 1)
    monkeypatch.setattr(schedule, "_FEW_SLOW", 1)
    problem, said = problem_of(fleet(dict(list(SERVERS.items())[:2]))), []
    settings = {"parts": 2, "draws": 20, "rounds": (Round(1, 30, 4),)}
    here = fit_posterior(problem, progress=said.append, **settings)
    with ThreadPoolExecutor(1) as executor:
        there = fit_posterior(problem, executor=executor, **settings)
    passes = [message for message in said if message.startswith("Sampling")]
    assert "briefly" in passes[0] and passes[2].startswith("Sampling 2 of 2 parts again")
    assert here.verdict == there.verdict
    assert here.blocks["quantities"].values.shape[:2] == (4, 20)
    assert np.array_equal(here.blocks["quantities"].values, there.blocks["quantities"].values)


@pytest.mark.long
def test_parts_on_dask_agree_with_a_joint_fit():
    from dask.distributed import Client

    runs = pd.DataFrame(fleet())
    joint = bayes_sd.fit(runs, parts=1, progress=False)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        split = bayes_sd.fit(runs, parts=2, executor=client.get_executor(), progress=False)
    assert joint.verdict.passed and split.verdict.passed
    # B200 has no runs, and 128 is beyond them.
    cases = DENSE | {"hardware": [*SERVERS, "B200"], "concurrency": [1, 16, 128], "k": 0}
    one, other = (np.log(fit.predict(**cases)[["lower", "median", "upper"]]) for fit in (joint, split))
    assert (one - other).abs().div(one.upper - one.lower, axis=0).max(axis=None) < 0.12

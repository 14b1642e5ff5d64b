"""A fit as ArviZ and PyMC read it."""

from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytest

import bayes_sd
from tests.known import Server, known_fit

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")
TESTS = Path(__file__).parent


@pytest.fixture(scope="module")
def fit():
    return bayes_sd.load(TESTS / "format_6" / "fit.nc")


@pytest.fixture(scope="module")
def tree(fit):
    return fit.to_arviz(log_likelihood=True)


def test_costs_are_in_seconds_with_the_model_size_and_hardware_as_coordinates():
    fit = known_fit(Server(), Server(model="Qwen/Qwen3-32B", hardware="H200", costs={"c1_verify": 0.02}))
    drawn = fit.to_arviz()["costs"]
    verify = drawn["c1_verify"].median(("chain", "draw"))
    assert verify.values == pytest.approx([0.008, 0.02])
    assert verify.model.values.tolist() == ["Qwen3-8B", "Qwen3-32B"]
    assert verify.params_b.values == pytest.approx([8.2, 32.8], abs=0.1) and verify.hardware[1] == "H200-SXM"
    assert drawn["c2_draft"].dims == ("chain", "draw", "drafter") and set(drawn.method.values) == {"eagle3"}
    # 512 prompt tokens and half of 256 are held.
    assert float(drawn["c2_verify"][0, 0, 0]) == pytest.approx(5e-5 + 640 * 3e-8, rel=1e-4)


def test_arviz_summarises_the_whole_posterior_in_one_table(tree):
    table = az.summary(tree, kind="stats", round_to="none")
    assert len(table) == sum(variable[0, 0].size for variable in tree.posterior.data_vars.values())
    named = table.loc[f"c1_verify[{tree.posterior.deployment.item()}]", "mean"]
    assert named == pytest.approx(float(tree["costs"]["c1_verify"].mean()))


def test_the_named_costs_are_the_summarys(fit, tree):
    drawn, summary = tree.posterior, fit.summary().set_index("quantity")["median"]
    for name in ("c1_prefill", "c2_prefill", "c1_verify", "c2_verify", "c1_draft", "c2_draft"):
        # With an even number of draws, any value between the middle two is a median.
        low, high = np.quantile(drawn[name], [0.49, 0.51])
        assert low <= summary[name] <= high


def test_the_predictive_draws_surround_the_observations(tree):
    low, high = tree.posterior_predictive["log_latency"].quantile([0.01, 0.99], ("chain", "draw")).values
    seen = tree.observed_data["log_latency"].values
    assert ((low < seen) & (seen < high)).mean() >= 0.85 and np.median(high - low) < 1


@pytest.mark.filterwarnings("ignore:The effect of Potentials")
def test_pymc_computes_the_same_likelihood_and_predictive_from_the_draws(fit, tree):
    quick = {"model": fit.model, "progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    theirs = pm.compute_log_likelihood(tree, extend_inferencedata=False, **quick)
    # The runs are closed loops, whose Jacobian is 1.
    both = theirs["log_latency"].values + theirs["log_ttft"].values
    assert both == pytest.approx(tree.log_likelihood["runs"].values, abs=0.01)
    drawn = pm.sample_posterior_predictive(tree, random_seed=0, **quick).posterior_predictive["log_latency"]
    medians = (
        one.median(("chain", "draw")).values for one in (drawn, tree.posterior_predictive["log_latency"])
    )
    assert next(medians) == pytest.approx(next(medians), abs=0.08)


def test_the_prior_is_wider_than_the_posterior(fit):
    tree = fit.to_arviz(prior=True)
    assert np.log(tree.prior["c1_verify"]).std() > 5 * np.log(tree.posterior["c1_verify"]).std()
    assert set(tree.prior_predictive.data_vars) == set(tree.observed_data.data_vars)


def test_saving_again_changes_no_answer_and_arviz_opens_the_file(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    again = bayes_sd.load(tmp_path / "fit.nc")
    assert again.simulate(k=[0, 4], rps=0.1).equals(fit.simulate(k=[0, 4], rps=0.1))
    assert again.runs.equals(fit.runs) and again.summary().equals(fit.summary())
    tree = az.from_netcdf(tmp_path / "fit.nc")
    assert tree.attrs["format_version"] == 6 and "c1_verify" in tree.posterior
    assert {"observed_data", "posterior_predictive", "sample_stats"} <= set(tree.children)

"""What the sampler is given: the PyMC model's own density, in exact changes of variable."""

import numpy as np
import pandas as pd
import pytensor
import pytest
from scipy import stats

import bayes_sd
from bayes_sd.fitting.density import Density
from bayes_sd.fitting.problem import pymc_model
from bayes_sd.model import draws_at_runs
from bayes_sd.model.likelihood import at_runs
from bayes_sd.model.priors import NOISE_TAILS
from tests.fitting.tables import RUNS, problem_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")]


def differences(function, point, step=1e-6):
    nudges = step * np.eye(len(point))
    return np.array([(function(point + nudge) - function(point - nudge)) / (2 * step) for nudge in nudges])


def near_the_start(density, seed=0, sd=0.05):
    return density.start + np.random.default_rng(seed).normal(0, sd, len(density.start))


def variables_at(density, point):
    return density.by_name(point, np.concatenate(density.for_a_chain()(point)[2:], axis=None))


@pytest.fixture(scope="module")
def model():
    return pymc_model(problem_of().design)


@pytest.mark.parametrize("runs", [RUNS, RUNS[3:4]], ids=["every branch", "no drafter and no TTFT"])
def test_the_density_is_the_pymc_models_for_any_table(runs):
    model = pymc_model(problem_of(runs).design)
    density, start = Density(model), model.initial_point()
    evaluate, point = density.for_a_chain(), near_the_start(density)
    parts = np.split(point, np.cumsum([one.size for one in start.values()])[:-1])
    theirs = {name: part.reshape(one.shape) for (name, one), part in zip(start.items(), parts, strict=True)}
    assert evaluate(point)[0] == pytest.approx(model.compile_logp(mode="FAST_COMPILE")(theirs), rel=1e-9)
    assert evaluate(point)[1] == pytest.approx(
        differences(lambda at: evaluate(at)[0], point), rel=1e-4, abs=1e-4
    )


def test_the_change_of_variables_has_the_constant_jacobian_that_it_claims(model):
    density = Density(model)

    def log_determinant(seed):
        def variables(point):
            return np.concatenate(list(variables_at(density, point).values()), axis=None)

        return np.linalg.slogdet(differences(variables, near_the_start(density, seed, 0.7)))[1]

    assert log_determinant(1) == pytest.approx(log_determinant(2), abs=1e-5)


@pytest.mark.parametrize(
    "name", ["log_slowdown", "acceptance_logit", "log_noise", "acceptance_effect", "hardware_effect"]
)
def test_each_transform_goes_there_and_back(model, name):
    variable, rng = model[name], np.random.default_rng(0)
    shape = [len(model.coords[dim]) for dim in model.named_vars_to_dims[name]]
    value, mean, transform = variable.type(), variable.type(), model.rvs_to_transforms[variable]
    back = transform.backward(transform.forward(value, mean, None), mean, None)
    given = rng.normal(0, 1, shape)
    assert pytensor.function([value, mean], back, mode="FAST_COMPILE", on_unused_input="ignore")(
        given, given[::-1]
    ) == pytest.approx(given)


def test_the_likelihoods_jacobian_is_the_slope_of_the_residual_in_log_latency(model):
    runs, draw = pd.DataFrame(RUNS), variables_at(Density(model), near_the_start(Density(model), sd=0.5))
    draw["start_error"][:, 1] = 3  # which acts on the other requests' prefills, and not on a request's own

    def residual_and_jacobian(factor):
        design = problem_of(runs.assign(latency_s=runs.latency_s * factor)).design
        found = at_runs(np, draw, design.arrays)
        return design.data["observed_log_latency"] - found.observed["log_latency"][0], np.exp(
            found.log_jacobian
        )

    (before, jacobian), (after, _) = residual_and_jacobian(1), residual_and_jacobian(np.exp(1e-5))
    steady = ~(runs.achieved_rps > 0).to_numpy()
    assert jacobian[steady] == pytest.approx((after - before)[steady] / 1e-5, abs=5e-4)
    assert jacobian.min() < 0.7


def test_a_runs_likelihood_is_student_t_in_its_log_latency_and_ttft(model):
    design, runs = problem_of().design, pd.DataFrame(RUNS)
    found = at_runs(np, variables_at(Density(model), near_the_start(Density(model))), design.arrays)
    expected = stats.t.logpdf(
        design.data["observed_log_latency"], NOISE_TAILS, *found.observed["log_latency"]
    )
    timed = runs.ttft_s.notna() & runs.achieved_rps.isna()
    expected[timed] += stats.t.logpdf(np.log(runs.ttft_s[timed]), NOISE_TAILS, *found.observed["log_ttft"])
    assert draws_at_runs.log_likelihood(design, found) == pytest.approx(expected + found.log_jacobian)


def test_one_deployment_has_a_small_model():
    model = bayes_sd.build_model(pd.DataFrame(RUNS[:5]))
    assert len(Density(model).start) <= 100 and len(model.data_vars) <= 40

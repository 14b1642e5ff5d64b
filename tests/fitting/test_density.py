"""The sampler's compiled density against the PyMC model and against finite differences."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

from bayes_sd.catalogue import load_catalogue
from bayes_sd.fitting.centre import settle
from bayes_sd.fitting.curvature import Curvature
from bayes_sd.fitting.density import Density
from bayes_sd.fitting.whitening import whiten
from bayes_sd.model import likelihood
from bayes_sd.model.design import build_design
from bayes_sd.model.graph import build_model
from bayes_sd.model.hierarchy import Hierarchy
from bayes_sd.model.inheritance import Inheritance
from bayes_sd.model.priors import default_priors
from bayes_sd.model.screening import SATURATED, screen
from bayes_sd.model.setups import setups_of
from bayes_sd.runs import validate_runs

pytestmark = pytest.mark.slow

DENSE = {"model": "Qwen/Qwen3-8B", "hardware": "H100", "input_tokens": 512, "output_tokens": 128}
EXPERTS = DENSE | {"model": "openai/gpt-oss-120b", "hardware": "H200", "gpus": 2}
OFF, EAGLE = {"method": "none", "k": 0}, {"method": "eagle3", "k": 3}


def run(server, drafting, arrivals, amount, latency, **columns):
    load = {"arrivals": arrivals, "concurrency" if arrivals == "closed" else "rps": amount}
    return server | drafting | load | {"latency_s": latency} | columns


# One run for each branch of the likelihood.
RUNS = [
    run(DENSE, OFF, "closed", 1, 1.05, ttft_s=0.03),
    run(DENSE, OFF, "closed", 24, 1.7, ttft_s=0.15),
    run(DENSE, OFF, "constant", 9, 1.4, ttft_s=0.04),
    run(DENSE, OFF, "poisson", 14, 1.9),
    run(DENSE, OFF, "poisson", 60, 30.0, ttft_s=26.0, achieved_rps=30),
    run(DENSE, EAGLE, "poisson", 6, 0.8, burstiness=0.4, acceptance_by_position="0.8 0.55 0.3", drafts=900),
    run(DENSE, EAGLE | {"k": 2}, "closed", 6, 0.75, acceptance_length=2.3),
    run(DENSE, EAGLE | {"k": 5}, "constant", 7, 0.9),
    run(DENSE, {"method": "ngram", "k": 2}, "closed", 3, 0.9, acceptance_length=2.4, drafts=700, requests=20),
    run(EXPERTS, OFF, "poisson", 5, 1.1, ttft_s=0.05),
    run(EXPERTS, EAGLE, "constant", 5, 0.9, alpha=0.6),
    run(DENSE | {"hardware": "some CPU"}, OFF, "closed", 2, 40.0),
]


def design_of(runs):
    priors = default_priors()
    setups = setups_of(runs, load_catalogue(), priors)
    screened = screen(runs, setups)
    assert (screened.status == SATURATED).sum() == 1
    # Two correlated effects, so that the inherited prior's matrix is not a diagonal.
    inherited = Inheritance(
        ["noise.run", "ttft.wait"], np.array([-3.5, 0.1]), np.array([[2, 1], [1, 2]]) / 20
    )
    return build_design(runs, setups, screened, Hierarchy(priors), inherited)


@pytest.fixture(scope="module")
def runs():
    return validate_runs(pd.DataFrame(RUNS))


@pytest.fixture(scope="module")
def design(runs):
    return design_of(runs)


@pytest.fixture(scope="module")
def density(design):
    return Density(design)


@pytest.fixture(scope="module")
def change(design, density):
    return whiten(design, density)


@pytest.fixture(scope="module")
def points(design):
    centre = Curvature(design).prior_centre()
    return centre + np.random.default_rng(0).normal(0, 0.05, (2, len(centre)))


def slopes(function, point, step=1e-6):
    return np.array(
        [
            (function(point + nudge) - function(point - nudge)) / (2 * step)
            for nudge in step * np.eye(len(point))
        ]
    )


def test_the_density_and_gradient_are_the_pymc_models(design, density, points):
    model, names = build_model(design), ("sweeps", "quantities", "members", "standard")
    both = model.compile_fn([model.logp(), model.dlogp([model[name] for name in names])], mode="FAST_COMPILE")
    for point in points:
        logp, gradient = both(dict(zip(names, design.split(point), strict=True)))
        assert density(point)[0] == pytest.approx(logp, rel=1e-9)
        assert density(point)[1] == pytest.approx(gradient, rel=1e-7, abs=1e-7)


def test_the_gradient_matches_finite_differences(density, points):
    for point in points:
        assert density(point)[1] == pytest.approx(
            slopes(lambda at: density(at)[0], point), rel=1e-4, abs=1e-4
        )


def test_the_likelihoods_jacobian_is_the_slope_of_the_residual_in_log_latency(runs, design, change):
    sweeps, quantities, *_ = design.split(change[0])

    def residual_and_jacobian(factor):
        arrays = design_of(runs.assign(latency_s=runs.latency_s * factor)).arrays
        found = likelihood.expected(likelihood.NUMPY, arrays, quantities, sweeps)
        return arrays["log_latency"] - found.observations["log_latency"].location, np.exp(found.log_jacobian)

    (before, jacobian), (after, _) = residual_and_jacobian(1), residual_and_jacobian(np.exp(1e-5))
    steady = ~(runs.achieved_rps > 0).to_numpy()
    assert jacobian[steady] == pytest.approx((after - before)[steady] / 1e-5, abs=2e-3)
    assert jacobian.min() < 0.7


def test_a_runs_likelihood_is_student_t_in_its_log_latency_and_ttft(design, change):
    sweeps, quantities, *_ = design.split(change[0])
    found = likelihood.expected(likelihood.NUMPY, design.arrays, quantities, sweeps)
    latency, ttft = (
        stats.t.logpdf(design.arrays[name], likelihood.NOISE_TAILS, *found.observations[name])
        for name in ("log_latency", "log_ttft")
    )
    each = likelihood.pointwise(likelihood.NUMPY, design.arrays, quantities, sweeps)["run"]
    assert each == pytest.approx(latency + found.log_jacobian + np.where(design.arrays["has_ttft"], ttft, 0))


def test_settling_keeps_the_scales_and_climbs_as_high_as_a_general_optimiser(design, density, change):
    curvature = Curvature(design)
    start = change.centre + np.random.default_rng(3).normal(0, 0.2, design.size)
    bounds = [(at, at) if held else (None, None) for at, held in zip(start, curvature.is_scale, strict=True)]
    best = optimize.minimize(lambda at: [-part for part in density(at)], start, jac=True, bounds=bounds)
    settled = settle(curvature, density, start)
    assert settled[curvature.is_scale] == pytest.approx(start[curvature.is_scale], abs=1e-6)
    assert density(start)[0] + 100 < -best.fun < density(settled)[0] + 1


def test_whitening_counts_its_own_jacobian(density, change):
    assert all(len(part) for part in change), "these runs should need every kind of change"
    white = np.random.default_rng(1).normal(0, 0.7, len(change[0]))
    sign, log_determinant = np.linalg.slogdet(slopes(lambda at: density.to_model(at, change), white))
    _, at_centre = np.linalg.slogdet(slopes(lambda at: density.to_model(at, change), 0 * white))
    added = density.whitened(change)(white)[0] - density(density.to_model(white, change))[0]
    # The constant part of the determinant does not matter to a sampler.
    assert sign != 0 and abs(added) > 0.01
    assert added == pytest.approx(log_determinant - at_centre, abs=1e-5)


def test_the_whitened_gradient_matches_finite_differences(density, change):
    white, whitened = np.random.default_rng(2).normal(0, 0.7, len(change[0])), density.whitened(change)
    assert whitened(white)[1] == pytest.approx(slopes(lambda at: whitened(at)[0], white), rel=1e-4, abs=1e-5)


def test_the_bows_keep_the_sampler_on_a_thin_ridge():
    """Simulated: runs so exact that they fix the prefill's two costs only as a sum."""
    rng = np.random.default_rng(0)
    batches = np.tile([3, 4, 6, 8], 100)
    times = {"latency_s": 1 + 0.05 * batches, "ttft_s": 0.04 + 0.001 * batches}
    times = {name: values * rng.lognormal(0, 0.001, len(batches)) for name, values in times.items()}
    runs = validate_runs(pd.DataFrame(DENSE | OFF | {"arrivals": "closed", "concurrency": batches} | times))
    priors = default_priors()
    setups = setups_of(runs, load_catalogue(), priors)
    design = build_design(runs, setups, screen(runs, setups), Hierarchy(priors), Inheritance())
    density = Density(design)
    bowed = whiten(design, density)
    straight = bowed._replace(bow_by=0 * bowed.bow_by)
    whites = rng.standard_normal((200, design.size))

    def fall(change):
        """Of the log density from the centre, past the fall of a standard normal."""
        whitened = density.whitened(change)
        return np.median(
            [whitened(0 * white)[0] - whitened(white)[0] - white @ white / 2 for white in whites]
        )

    assert fall(bowed) < fall(straight) / 3

"""The shipped fit, alone and as the default prior."""

import numpy as np
import pandas as pd
import pytest

import bayes_sd
from bayes_sd.files import DATA_DIR
from bayes_sd.storage import REFERENCE
from tests.fitting.tables import DENSE

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")


@pytest.fixture(scope="module")
def reference():
    return bayes_sd.load("reference")


def test_it_is_small_sound_and_holds_no_runs(reference):
    assert REFERENCE.stat().st_size < 10e6
    assert reference.verdict.passed and reference.runs.empty
    tree = reference.to_arviz()
    assert set(tree.children) == {"posterior", "costs", "sample_stats"}
    assert "log_slowdown" not in tree["posterior"]


def test_its_summary_has_the_costs_of_every_deployment(reference):
    costs = reference.summary()
    verify = costs[costs.quantity == "c1_verify"]
    assert len(verify) == len(reference.deployments) and "c2_draft" in set(costs.quantity)
    by_size = verify[verify.engine == "vllm 2025-08"].sort_values("params_b")["median"]
    assert len(by_size) == 5 and by_size.is_monotonic_increasing


def test_it_was_built_from_the_shipped_priors(reference):
    from bayes_sd.model.priors import default_priors

    assert reference.priors == default_priors(), "run `make reference`"


def test_with_no_runs_a_token_takes_at_least_a_read_of_the_weights(reference):
    found = reference.predict(model="Llama-3.1-8B", hardware=["L4", "A100-80GB", "H200"], metric="tpot")
    read = 16.06e9 / np.array([300e9, 2039e9, 4800e9])
    assert (found["median"] > read).all() and (found["median"] < 3 * read).all()
    assert (found.lower > 0.95 * read).all()  # the rest is the noise of a run


def test_the_tail_of_an_unmeasured_closed_loop_stays_near_its_mean(reference):
    case = {"model": "Llama-3.1-8B", "hardware": "H100", "concurrency": [8, 32, 128]}
    case |= {"input_tokens_sd": 0, "output_tokens_sd": 0}
    mean, tail = (reference.predict(metric=metric, **case).upper for metric in ("latency", "latency_p95"))
    assert ((tail > mean) & (tail < 2 * mean)).all()


def slow_runs(times):
    """CPU runs passed off as an H100's, and sped up until they are about `times` as slow as one."""
    runs = pd.read_csv(DATA_DIR / "cpu-runs" / "runs.csv").query("sweep == '1.7B-k0'").assign(hardware="H100")
    runs[[name for name in runs if name.endswith("_s")]] *= times / 90
    return runs.assign(achieved_rps=runs.achieved_rps * 90 / times)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.long
def test_absurdly_slow_runs_are_followed_or_else_pointed_out(seed):
    # The posterior has two modes here: a very slow server, or very noisy runs.
    runs = slow_runs(90)
    fit = bayes_sd.fit(runs, draws=100, seed=seed, progress=False)
    followed = (fit.predict(runs)["median"] / runs.latency_s.to_numpy()).median() > 0.5
    assert followed or fit.findings.text.str.contains("does not follow the runs of SmolLM2-1.7B").any()


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("count", "slower"), [(5, 4), (2, 3), (1, 2)])
def test_runs_overrule_it_when_they_disagree(reference, count, slower):
    cases = pd.DataFrame(DENSE | {"k": 0, "concurrency": [1, 16, 2, 4, 8]})[:count]
    # Simulated: a server that takes far longer than expected, give or take 3%.
    times = slower * reference.predict(cases)["median"].to_numpy() * [1.0, 1.03, 0.98, 1.02, 0.97][:count]
    fit = bayes_sd.fit(cases.assign(latency_s=times), progress=False)
    assert fit.verdict.passed and not fit.notes and fit.findings.empty
    assert fit.predict(cases)["median"].to_numpy() == pytest.approx(times, rel=0.05)


def test_no_draw_of_a_mixture_beats_the_hardware(reference):
    case = {
        "model": "Mixtral-8x7B",
        "hardware": "GB10",
        "gpus": 1,
        "precision": "fp8",
        "k": 0,
        "concurrency": 1,
    }
    assert reference.simulate(**case, metric="tpot").min() > 12.9e9 / 273e9


def test_no_draw_prefills_quicker_than_the_peak_rate(reference):
    case = {"model": "Qwen3-32B", "hardware": "H200", "k": 0, "concurrency": 1, "input_tokens": 30_000}
    assert reference.simulate(**case, metric="ttft").min() > 2 * 32e9 * 30_000 / 990e12


def test_a_short_output_is_quicker_and_one_token_takes_the_time_of_the_first(reference):
    case = {"model": "Qwen3-8B", "hardware": "L40S", "k": 0, "input_tokens": 1000, "concurrency": 32}
    assert reference.predict(**case, output_tokens=[1, 4, 16, 64])["median"].is_monotonic_increasing
    whole, first = (
        reference.simulate(**case, output_tokens=1, metric=name) for name in ("latency_p99", "ttft_p99")
    )
    assert np.array_equal(whole, first)


def test_its_summary_and_arviz_read_one_set_of_draws(reference):
    summary, costs = reference.summary(prob=0.9), reference.to_arviz()["costs"]
    for name in ("c1_verify", "c2_prefill"):
        quoted = summary[summary.quantity == name][["lower", "median", "upper"]].to_numpy()
        drawn = costs[name].to_numpy().reshape(-1, len(quoted))
        assert (drawn[..., None] <= quoted).mean(axis=0) == pytest.approx(
            np.tile([0.05, 0.5, 0.95], (len(quoted), 1)), abs=0.0025
        )


def test_it_names_the_engine_that_it_measured_a_deployment_with(reference):
    case = {"model": "Llama-3.3-70B", "precision": "fp8", "hardware": "H100", "gpus": 4, "k": 0, "rps": 1}
    with pytest.warns(bayes_sd.BayesSDWarning, match="If you run vllm 0.10.2, say so"):
        unknown = reference.predict(**case).iloc[0]
    known = reference.predict(**case, engine="vllm 0.10.2").iloc[0]
    assert unknown.lower < known.lower < known.upper < unknown.upper

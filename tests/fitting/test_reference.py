"""The shipped fit, alone and as the default prior."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayes_sd
from bayes_sd import storage
from bayes_sd.files import DATA_DIR
from bayes_sd.model.speeds import _usual_latency
from bayes_sd.model.thresholds import Rules
from bayes_sd.prediction.curves import Curves
from bayes_sd.runs import validate_cases
from bayes_sd.storage import REFERENCE
from tests.fitting.tables import DENSE, problem_of

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")


@pytest.fixture(scope="module")
def reference():
    return bayes_sd.load("reference")


def test_it_is_small_sound_and_holds_no_runs(reference):
    assert REFERENCE.stat().st_size < 10e6
    assert reference.verdict.passed and reference.runs.empty
    tree = reference.to_arviz()
    assert set(tree.children) == {"posterior", "costs", "sample_stats"}
    assert "quantities" not in tree["posterior"]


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
def test_runs_overrule_it_when_they_disagree(reference):
    runs = slow_runs(4.5)
    fit = bayes_sd.fit(runs, draws=100, progress=False)
    before, after = (one.predict(runs)["median"] / runs.latency_s.to_numpy() for one in (reference, fit))
    assert before.max() < 0.3 and not fit.notes and fit.findings.empty
    assert after.tolist() == pytest.approx([1] * len(runs), abs=0.25)


@pytest.mark.parametrize(
    ("times", "prior", "room"), [(1, "reference", 0), (3, "reference", 2), (3, "weak", 0)]
)
def test_a_slow_server_gets_room_that_the_reference_would_not_give(times, prior, room):
    problem = problem_of(slow_runs(times), prior)
    assert sum(name.startswith("allowance") for name in problem.start.priors.entries) == room
    assert not problem.findings


@pytest.mark.parametrize(("hardware", "room"), [("H100", True), ("MI300X", False)])
def test_room_is_made_sooner_where_the_reference_is_surest(hardware, room):
    case = DENSE | {"hardware": hardware, "k": 0, "concurrency": 1}
    (usual,) = _usual_latency(problem_of([case | {"latency_s": 1.0}]).design)
    priors = problem_of([case | {"latency_s": 1.45 * usual}]).start.priors
    assert any(name.startswith("allowance") for name in priors.entries) == room


def test_the_least_round_keeps_each_draws_rank_and_spares_earlier_fits():
    case = {"model": "Llama-3.1-8B", "hardware": "L4", "k": 0, "input_tokens": 512, "output_tokens": 128}
    posterior = storage.load("reference")
    (setup,) = posterior.setups(validate_cases(pd.DataFrame([case])))
    bounded, free = (
        Curves(replace(posterior, rules=rules)).costs(setup).c1_verify
        for rules in (posterior.rules, Rules.from_record({}))
    )
    read = 16.06e9 / 300e9
    assert free.min() < 0.7 * read and bounded.min() == pytest.approx(read, rel=0.01)
    assert np.array_equal(bounded.argsort(), free.argsort())
    assert np.median(bounded) == pytest.approx(np.median(free[free > read]), rel=0.01)


def test_it_names_the_engine_that_it_measured_a_deployment_with(reference):
    case = {"model": "Llama-3.3-70B", "precision": "fp8", "hardware": "H100", "gpus": 4, "k": 0, "rps": 1}
    with pytest.warns(bayes_sd.BayesSDWarning, match="If you run vllm 0.10.2, say so"):
        unknown = reference.predict(**case).iloc[0]
    known = reference.predict(**case, engine="vllm 0.10.2").iloc[0]
    assert unknown.lower < known.lower < known.upper < unknown.upper

"""Completing cases from a fit, and what an answer says when a case lies beyond the runs."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayes_sd import BayesSDWarning, Fit, InputError
from bayes_sd.law.bends import BENDS
from bayes_sd.model.priors import default_priors
from tests.known import COSTS, Server, Speculator, known_fit, known_posterior

pytestmark = pytest.mark.filterwarnings("ignore:Extrapolating")


@pytest.fixture(scope="module")
def fit():
    """Known costs where it was measured, and the usual doubt elsewhere."""
    known = known_posterior(Server(concurrencies=(1, 4, 16)), doubt=0.01, noise=0.01)
    steps = [(known.cells[0][0], name) for name in BENDS[:4]]
    slowdown = known.variables["log_slowdown"]
    values = np.concatenate([slowdown.values, np.zeros((*known.shape, len(steps)), np.float32)], axis=-1)
    variables = known.variables | {"log_slowdown": slowdown._replace(values=values)}
    return Fit(
        replace(known, priors=default_priors(), law="step", cells=known.cells + steps, variables=variables)
    )


@pytest.fixture(scope="module")
def fleet():
    both = Server(speculators=(Speculator(), Speculator("ngram")))
    return known_fit(both, Server(hardware="H200", speculators=(), columns={"max_num_seqs": 8}, batch_cap=8))


def answer(fit, **case):
    return fit.predict(**{"k": 2, "concurrency": 4} | case).iloc[0]


def width(row):
    return np.log(row.upper / row.lower)


def test_what_the_fit_has_one_value_for_is_filled_in(fit):
    with warnings.catch_warnings(action="error"):
        row = fit.predict(k=2, rps=3).iloc[0]
    filled = ["model", "hardware", "method", "input_tokens", "output_tokens", "arrivals", "extrapolates"]
    assert row[filled].tolist() == ["Qwen/Qwen3-8B", "H100", "eagle3", 512, 256, "poisson", ""]


def test_another_spelling_is_the_same_deployment(fit):
    assert answer(fit, model="qwen3-8b", hardware="NVIDIA H100 80GB HBM3")["median"] == answer(fit)["median"]


def test_a_cap_that_the_runs_state_is_carried_over(fleet):
    assert fleet.predict(hardware="H200", rps=1).max_num_seqs.item() == 8


def test_lists_multiply_a_table_of_cases_in_order(fit, tmp_path):
    pd.DataFrame({"rps": [4, 1], "note": ["peak", "night"]}).to_csv(tmp_path / "cases.csv", index=False)
    found = fit.predict(tmp_path / "cases.csv", k=[2, 0])
    assert found[["note", "method"]].to_numpy().tolist() == [
        [note, method] for note in ("peak", "night") for method in ("eagle3", "none")
    ]
    assert found["median"].tolist() == [
        fit.predict(rps=r, k=k)["median"].item() for r in (4, 1) for k in (2, 0)
    ]


def test_a_cases_own_results_are_never_used():
    fit = known_fit()
    run = fit.runs.iloc[[1]]
    assert fit.predict(run.assign(latency_s=99.0, achieved_rps=0.01))["median"].item() == pytest.approx(
        run.latency_s.item(), rel=0.01
    )


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"k": 2, "rps": 1}, "--hardware. The fit has H100, H200"),
        ({"hardware": "H100", "k": 2, "rps": 1}, "--method. The fit has eagle3, ngram"),
        ({"hardware": "H100", "method": "ngram", "rps": 1}, "--k. The fit has 1, 2, 4, 8"),
        ({"hardware": "H200"}, "say what the load is"),
        ({"hardware": "H200", "rps": -1}, "rps"),
        ({"hardware": "H200", "rps": []}, "empty list"),
        ({"hardware": "H200", "rate": 1}, "not a case column"),
        ({"hardware": "H200", "rps": 1, "metric": "p95"}, "latency_p95"),
        ({"hardware": "H200", "rps": 1, "prob": 90}, "between 0 and 1"),
        ({"hardware": "H200", "rps": 1, "model": "mystery"}, "size of 'mystery' is unknown"),
        ({"hardware": "H200", "rps": range(1, 1000), "k": range(1000)}, "past the limit"),
        ({"cases": [1, 2]}, "must be a DataFrame"),
    ],
)
def test_an_open_or_bad_case_is_refused_with_the_choices(fleet, case, words):
    with pytest.raises(InputError, match=words):
        fleet.predict(**case)


def test_a_fit_without_speculation_asks_for_the_method():
    with pytest.raises(InputError, match="--method eagle3"):
        known_fit(Server(speculators=())).predict(k=3, rps=1)


@pytest.mark.parametrize(
    ("column", "values", "reason"),
    [
        ("concurrency", (4, 64, 200), "batch"),
        ("k", (8, 16, 32), "k"),
        ("input_tokens", (512, 2048, 8192), "input_tokens"),
        ("output_tokens", (256, 1024, 4096), "output_tokens"),
        ("output_tokens", (256, 64, 16), "output_tokens"),
        ("hardware", ("H100", "H200", "some accelerator"), "hardware"),
    ],
)
def test_doubt_grows_with_distance_and_is_announced(fit, column, values, reason):
    with pytest.warns(BayesSDWarning) as caught:
        inside, near, far = (answer(fit, **{column: value}) for value in values)
    assert width(inside) < width(near) < width(far)
    assert not inside.extrapolates and reason in near.extrapolates.split()
    assert any("Extrapolating" in str(warning.message) for warning in caught)


def test_an_unmeasured_size_is_slower_and_less_sure(fit):
    measured, larger = answer(fit), answer(fit, model="ours", params_b=24)
    assert larger["median"] > measured["median"] and width(larger) > 3 * width(measured)
    assert "model" in larger.extrapolates


def test_unmeasured_acceptance_widens_the_band_until_it_is_given(fit):
    unknown, given = answer(fit, workload="code"), answer(fit, workload="code", alpha=0.7)
    assert unknown.extrapolates == "acceptance" and width(unknown) > 3 * width(given)
    assert given["median"] == pytest.approx(answer(fit)["median"], rel=0.01)


def test_acceptance_for_the_first_positions_is_continued_and_not_ignored(fit):
    short = answer(fit, k=4, acceptance_by_position="0.3 0.09")
    assert short["median"] == pytest.approx(answer(fit, k=4, alpha=0.3)["median"], rel=0.01)


def test_the_band_for_a_new_run_is_wider_than_the_doubt_about_the_costs(fit):
    assert width(answer(fit, new_run=False)) < width(answer(fit)) < width(answer(fit, prob=0.99))


@pytest.mark.parametrize(
    ("slip", "words"),
    [({"hardware": "TPU-v5"}, "TPU-v5 is not in the catalogue"), ({"method": "eagel3"}, "like eagle")],
)
def test_an_unknown_name_is_pointed_out(fit, slip, words):
    with pytest.warns(BayesSDWarning, match=words):
        answer(fit, **slip)


@pytest.mark.parametrize("case", [{"hardware": "T4"}, {"kv_cache_tokens": 500}])
def test_what_does_not_fit_in_memory_is_overloaded(fit, case):
    with pytest.warns(BayesSDWarning, match="does not fit"):
        row = answer(fit, **case)
    assert (row["median"], row.p_overload) == (np.inf, 1)


def test_a_loaded_and_idle_drafter_can_be_asked_about_where_runs_measured_it():
    idle = known_fit(Server(speculators=(Speculator(ks=(0,)),)))
    found = idle.predict(method="eagle3", k=0, concurrency=1, metric="speedup").iloc[0]
    overhead = sum(COSTS[name] for name in ("c1_round", "c1_draft", "c2_round")) / COSTS["c1_verify"]
    assert found.method == "eagle3" and found["median"] == pytest.approx(1 / (1 + overhead), rel=0.01)
    assert idle.predict(k=0, concurrency=1).method.item() == "none"

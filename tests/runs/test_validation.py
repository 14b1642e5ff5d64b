import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from bayes_sd.catalogue import load_catalogue
from bayes_sd.errors import BayesSDWarning, InputError
from bayes_sd.files import DATA_DIR
from bayes_sd.runs import CASE_COLUMNS, RESULT_COLUMNS, read_table, validate_cases, validate_runs

pytestmark = pytest.mark.filterwarnings("error")

CASE = {"model": "Qwen/Qwen3-8B", "hardware": "H100", "input_tokens": 512, "output_tokens": 128}
RUN = CASE | {"method": "eagle3", "k": 2, "arrivals": "poisson", "rps": 4, "latency_s": 1.5}


def run(**changes):
    return validate_runs(pd.DataFrame([RUN | changes])).iloc[0]


def case(**changes):
    return validate_cases(pd.DataFrame([CASE | changes])).iloc[0]


def test_a_drafter_at_k_0_is_idle_only_beside_a_baseline_of_its_deployment():
    idle = RUN | {"k": 0, "method": "mtp", "drafter": "head", "acceptance_length": 1}
    others = [idle | {"hardware": "L4"}, idle | {"model": "Qwen/Qwen3-32B"}]
    runs = validate_runs(pd.DataFrame([RUN | {"k": 0, "method": None}, idle | {"gpus": 1}, *others]))
    for table in (runs, validate_runs(runs)):
        assert table["method"].tolist() == ["none", "mtp", "none", "none"]
        assert table["drafter"].tolist() == ["", "head", "", ""]
        assert table["acceptance_length"].isna().all()


def test_every_known_column_is_present_and_the_input_is_untouched():
    frame = pd.DataFrame([RUN | {"My note": "x", "precision": "BFloat16", "method": "EAGLE-3"}], index=[7])
    before = frame.copy()
    runs = validate_runs(frame, source="mine")
    pd.testing.assert_frame_equal(frame, before)
    assert list(runs) == [*CASE_COLUMNS, *RESULT_COLUMNS, "sweep", "source", "My note"]
    assert isinstance(runs.index, pd.RangeIndex)
    assert runs["k"].dtype == np.float64
    columns = ["source", "gpus", "params_b", "precision", "method", "drafter"]
    assert runs.loc[0, columns].tolist() == ["mine row 7", 1, 8.2, "bf16", "eagle3", ""]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"latency_s": -1}, "latency_s: -1 is negative"),
        ({"latency_s": 0}, "latency_s: must be above 0"),
        ({"latency_s": "fast {x}"}, "latency_s: 'fast {x}' is not a number"),
        ({"latency_s": None}, "latency_s: the run has no result"),
        ({"latency_s": "1,500"}, "latency_s: '1,500' could have a decimal mark or a thousands"),
        ({"alpha": -0.1}, "alpha: -0.1 is negative"),
        ({"alpha": 80}, "alpha: 80 is outside 0–1. Divide a percentage"),
        ({"acceptance_length": 3.2}, r"acceptance_length: 3.2 is above k \+ 1"),
        ({"acceptance_length": 0.7}, "acceptance_length: 0.7 is below 1"),
        ({"acceptance_by_position": "80 60"}, "acceptance_by_position: .* divide percentages"),
        ({"acceptance_by_position": "0.6 0.8"}, "acceptance_by_position: .* not conditional rates"),
        ({"acceptance_by_position": "0.8"}, "acceptance_by_position: .* each of the k = 2"),
        ({"acceptance_by_position": "0.8 0.6", "acceptance_length": 1.4}, "acceptance_length: 1.4 is not 1"),
        ({"k": 2.5}, "k: 2.5 is not a whole number"),
        ({"k": 65}, "k: 65 is over the limit"),
        ({"k": None}, "k: the number of draft tokens is not given"),
        ({"method": "none"}, "k: 2 contradicts method none"),
        ({"method": ""}, "method: k is 2, but the method"),
        ({"arrivals": "bursty"}, "arrivals: 'bursty' is not closed, constant or poisson"),
        ({"arrivals": "closed"}, "concurrency: a closed loop needs"),
        ({"rps": None}, "rps: poisson arrivals need the offered rate"),
        ({"ttft_s": 35}, "ttft_s: 35 is above the whole latency.*ttft_ms"),
        ({"tpot_s": 11}, "tpot_s: 11 for each of 128 tokens.*tpot_ms"),
        ({"latency_p50_s": 2, "latency_p99_s": 1}, "latency_p99_s: 1 is below latency_p50_s"),
        ({"requests": 0}, "requests: .*no request succeeded"),
        ({"params_b": 8e9}, "params_b: .*billions"),
        ({"model": "house"}, "params_b: the size of 'house' is unknown"),
        ({"model": "house-8x7B"}, "params_b: the size of 'house-8x7B' is unknown"),
        ({"experts": 8}, "experts_per_token: a mixture of experts needs it"),
    ],
)
def test_an_error_names_the_row_the_column_and_the_cause(changes, message):
    with pytest.raises(InputError, match=f"^runs.csv row 1, column {message}"):
        validate_runs(pd.DataFrame([RUN, RUN | changes]), source="runs.csv")


def test_a_missing_column_is_named_with_its_likely_misspelling():
    with pytest.raises(InputError, match=r"no column hardware.*\n.*'GPU' is not used; did you mean hardware"):
        validate_runs(pd.DataFrame([RUN]).rename(columns={"hardware": "GPU"}))


@pytest.mark.parametrize(
    ("changes", "message", "expected"),
    [
        ({"model": "house-13B-1M"}, "took 13 from its name", {"params_b": 13, "active_params_b": 13}),
        ({"model": "house-26B-A4B"}, "took 26", {"active_params_b": 4}),
        ({"method": "draft_model", "drafter": "tiny-160m"}, "took 0.16", {"drafter_params_b": 0.16}),
        ({"hardware": "A100"}, "Similar: A100-40GB-SXM", {"hardware": "A100"}),
        ({"params_b": 70}, "the catalogue has 8.2", {"params_b": 70}),
        ({"arrivals": ""}, "taken as poisson", {"arrivals": "poisson"}),
        ({"latency_s": 1500}, "name the column latency_ms", {"latency_s": 1500}),
        ({"ttft": 0.1}, "did you mean ttft_s", {"ttft": 0.1}),
        ({"acceptance_rate": 0.7}, "tools define it differently", {}),
    ],
)
def test_a_guess_comes_with_a_warning(changes, message, expected):
    with pytest.warns(BayesSDWarning, match=message):
        assert run(**changes)[list(expected)].to_dict() == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model": "gpt-oss-120b"}, {"active_params_b": 5.1, "experts": 128, "experts_per_token": 4}),
        ({"params_b": 9}, {"params_b": 9, "active_params_b": 9}),
        ({"k": 0, "drafter": "head"}, {"method": "none", "drafter": ""}),
        ({"k": None, "method": None}, {"k": 0, "method": "none"}),
        ({"alpha": "80%"}, {"alpha": 0.8}),
        (
            {"acceptance_by_position": [0.75, 0.5]},
            {"acceptance_by_position": "0.75 0.5", "acceptance_length": 2.25},
        ),
        ({"acceptance_by_position": "0,75 0,5"}, {"acceptance_by_position": "0.75 0.5"}),
        ({"arrivals": None, "rps": "inf", "concurrency": 8}, {"arrivals": "closed"}),
        ({"method": "draft_model", "drafter": "Qwen/Qwen3-0.6B"}, {"drafter_params_b": 0.6}),
        ({"Mean TTFT (ms)": 35, "tpot_s": "11 ms"}, {"ttft_s": 0.035, "tpot_s": 0.011}),
    ],
)
def test_blanks_and_spellings(changes, expected):
    assert run(**changes)[list(expected)].to_dict() == expected


@pytest.mark.parametrize("drafter", ["Qwen3-8B-eagle", "Qwen/Qwen3-8B"])
def test_a_head_does_not_get_the_size_of_the_target_it_is_named_after(drafter):
    assert np.isnan(run(drafter=drafter)["drafter_params_b"])


def test_blank_speculation_in_an_imported_row_is_unknown_not_off():
    with pytest.raises(InputError, match="column k"):
        run(k=None, method=None, source="benchmarks.json benchmark 1")


def test_a_blank_that_splits_a_deployment_is_pointed_out():
    frame = pd.DataFrame([RUN | {"engine": "vllm 0.32.0"}, RUN | {"hardware": "L4"}, RUN | {"k": 0}])
    with pytest.warns(BayesSDWarning, match="^table row 2, column engine: blank"):
        validate_runs(frame)


def test_exact_duplicates_count_once():
    frame = pd.DataFrame(
        [RUN | {"source": "a", "repeat": 1}, RUN | {"source": "b", "repeat": 1}, RUN | {"repeat": 2}]
    )
    with pytest.warns(BayesSDWarning, match="row 1: an exact duplicate"):
        assert validate_runs(frame)["source"].tolist() == ["a", "table row 2"]


def test_cases_keep_order_and_repeats_and_need_no_load():
    frame = pd.DataFrame([CASE | {"rps": rps} for rps in (3, 1, 3)], index=[0, 0, 1])
    assert validate_cases(frame)["rps"].tolist() == [3, 1, 3]
    assert case()[["arrivals", "method", "k"]].tolist() == ["poisson", "none", 0]
    assert case(concurrency=8)["arrivals"] == "closed"
    assert case(method="eagle3", k=0, drafter="head")[["method", "drafter"]].tolist() == ["eagle3", "head"]


def test_validation_is_idempotent_on_the_embedded_runs():
    runs = validate_runs(read_table(DATA_DIR / "cpu-runs/runs.csv"))
    assert len(runs) == 50
    assert runs["source"][0].endswith("runs.csv row 2")
    pd.testing.assert_frame_equal(validate_runs(runs), runs, check_exact=True)


@pytest.mark.parametrize(
    ("name", "count"),
    {
        "qwen3-eagle": 2400,
        "inferencemax": 795,
        "llama-lengths": 160,
        "qwen35-mtp": 16,
        "poisson-percentiles": 84,
    }.items(),
)
def test_the_public_tables_lose_no_row_and_are_in_the_catalogue(shared, name, count):
    runs, catalogue = validate_runs(read_table(shared / f"data/tables/{name}.csv")), load_catalogue()
    assert len(runs) == count
    assert all(map(catalogue.gpu, runs["hardware"].unique()))
    for model, size in runs.groupby("model")["params_b"].first().items():
        assert catalogue.llm(model).params_b == pytest.approx(size, rel=0.01)


def test_importing_the_run_table_stays_light():
    code = (
        "import sys, bayes_sd.runs; print({'scipy', 'xarray', 'pymc', 'openpyxl', 'yaml'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

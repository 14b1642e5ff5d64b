"""Every command completes a case in one way, and no answer depends on the cases beside it."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import bayes_sd
from bayes_sd import Fit, InputError, storage
from bayes_sd.cli import main
from bayes_sd.decisions import sentences
from bayes_sd.model.measured_range import measured_range_of
from tests.known import Server, Speculator, known_fit, known_posterior

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")

LENGTHS = {"input_tokens": 512, "output_tokens": 256}
BAND = ["median", "lower", "upper"]


@pytest.fixture(scope="module")
def reference():
    return bayes_sd.load("reference")


@pytest.fixture(scope="module")
def measured():
    columns = {"engine": "vllm 0.32.0", "kv_cache_dtype": "fp8"}
    return known_fit(Server("Qwen/Qwen3-8B-FP8", columns=columns), doubt=0.08, noise=0.02)


def random_case(seed):
    rng = np.random.default_rng(seed)
    choices = {
        "model": ["Llama-3.1-8B", "Qwen3-8B", "gpt-oss-20b", "Qwen3.5-9B", "Gemma-3-12B"],
        "hardware": ["H100", "H200", "B200", "A100-80GB"],
        "gpus": [1, 2],
        "kv_cache_dtype": [None, "auto", "fp8"],
        "precision": [None, None, "fp8"],
        "rps": [0.5, 2.0],
        "input_tokens": [200, 2000],
    }
    return {name: values[rng.integers(len(values))] for name, values in choices.items()} | {
        "output_tokens": 256
    }


@pytest.mark.parametrize("seed", range(4))
def test_predict_recommend_compare_and_plan_agree_on_a_case(reference, measured, seed):
    fit = measured if seed % 2 else reference
    case = random_case(seed) | {"method": "eagle3", "alpha": 0.7}
    if seed == 0:
        case |= {"model": "Llama-3.1-8B", "hardware": "H100", "gpus": 1, "rps": 20.0} | LENGTHS
        case |= {"precision": None, "kv_cache_dtype": None}
    predicted = fit.predict(k=[0, 3], **case).set_index("k")[BAND]
    answer = fit.recommend(k=3, confidence=0.5, data_parallel=1, **case)
    recommended = answer.candidates.set_index("k").sort_index()[[f"latency_s_{part}" for part in BAND]]
    compared = fit.compare(k=[0, 3], **case).table.query("metric == 'latency'")[BAND]
    assert recommended.to_numpy() == pytest.approx(predicted.to_numpy())
    assert compared.to_numpy() == pytest.approx(predicted.to_numpy())

    traffic = pd.DataFrame({"hour": [0, 1], "rps": case.pop("rps")})
    planned = fit.plan(traffic, k=3, confidence=0.5, data_parallel=1, **case).candidates
    planned = planned.set_index("k").loc[answer.best.k]
    assert planned.max_safe_rps == pytest.approx(answer.max_safe_rps)
    assert (planned.vllm_args, planned.precision) == (answer.best.vllm_args, answer.best.precision)


def test_the_report_agrees_with_predict(reference, tmp_path):
    case = {"model": "Llama-3.3-70B", "hardware": "H200", "gpus": 2, "rps": 2, "k": 0} | LENGTHS
    answer, predicted = reference.report(tmp_path / "page.html", **case), reference.predict(**case).iloc[0]
    assert (
        answer.best.latency_s_median == pytest.approx(predicted["median"]) and answer.best.precision == "bf16"
    )
    assert f"mean latency is {sentences.seconds(predicted['median'])}" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("params_b", [1, 30]),
        ("params_b", [8.2, 8.5]),
        ("kv_bytes_per_token", [1e4, 1e6]),
        ("drafter_params_b", [0.1, 4]),
        ("kv_cache_dtype", ["auto", "fp8"]),
        ("model", ["nvidia/Llama-3.1-8B-Instruct-FP8", "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8"]),
        ("pipeline_parallel", [1, 2]),
        ("eager", [False, True]),
        ("gpu_memory_utilization", [0.15, 0.9]),
        ("max_num_batched_tokens", [64, 8192]),
        ("max_num_seqs", [4, 64]),
        ("engine", ["vllm 0.11.0", "vllm 0.35.0"]),
    ],
)
def test_cases_that_differ_get_their_own_answers_in_any_order(reference, measured, column, values):
    case = {
        "model": "Qwen3-8B",
        "hardware": "H200",
        "gpus": 2,
        "method": "eagle3",
        "k": 3,
        "concurrency": 200,
    }
    for fit in (reference, measured):
        forward, backward, alone = (
            fit.predict(**case | LENGTHS | {column: some})["median"].tolist()
            for some in (values, values[::-1], values[1:])
        )
        assert forward == backward[::-1] and forward[1:] == alone and forward[0] != forward[1]


def test_a_larger_model_or_drafter_is_slower(reference):
    case = {"hardware": "H200", "concurrency": 1} | LENGTHS
    small, large = reference.predict(model="ours", params_b=[1, 30], **case)["median"]
    assert large > 3 * small
    drafting = {"method": "draft_model", "k": 4, "alpha": 0.7, "drafter_params_b": [0.5, 8]}
    found = reference.compare(model="Qwen3-32B", **case, **drafting)
    assert found.table.ratio[1] > 1.2 and "the same" not in found.headline


def test_a_measured_drafter_keeps_its_costs_and_another_size_does_not_borrow_them():
    fit = known_fit(Server(columns={"drafter_params_b": 0.4}))
    same, blank, other = (fit.predict(k=4, rps=1, drafter_params_b=size).iloc[0] for size in (0.4, None, 4))
    assert same["median"] == blank["median"] and not same.extrapolates and "drafter" in other.extrapolates


def test_no_decision_depends_on_the_order_of_its_lists():
    fit = known_fit(Server(), Server(hardware="H200", columns={"input_tokens": 2000}), doubt=0.05)
    orders = (["H100", "H200"], ["H200", "H100"])
    first, second = (fit.recommend(hardware=gpus, rps=3, draws=200) for gpus in orders)
    assert (first.decision, first.command) == (second.decision, second.command)
    first, second = (
        fit.compare(hardware=gpus, k=0, rps=3).table.sort_values(["metric", "side"]) for gpus in orders
    )
    assert first["median"].tolist() == second["median"].tolist()


@pytest.mark.parametrize("slo", ["latency_p95<6s", "ttft_p99<3s", ["ttft_p95<2s", "tpot<25ms"]], ids=str)
def test_asking_again_at_the_safe_rate_meets_the_confidence(reference, measured, slo):
    for seed, fit in enumerate((reference, measured)):
        question = random_case(seed + 10) | LENGTHS | {"hardware": "H200", "k": 0, "slo": slo}
        question |= {"replicas": 1 + 2 * seed, "confidence": 0.8, "draws": 500}
        rate = fit.recommend(**question).max_safe_rps
        for again in (rate, float(sentences.rate_at_most(rate).replace(",", ""))):
            assert fit.recommend(**question | {"rps": again}).best.p_slo >= 0.8


def test_a_blank_precision_is_the_checkpoints_own_on_every_gpu(reference):
    case = {"model": "Llama-3.3-70B", "hardware": ["H100", "H200", "B200"], "gpus": 4, "k": 0, "rps": 1}
    answer, compared = reference.recommend(**case, draws=100), reference.compare(**case)
    for table in (answer.candidates, reference.predict(**case), compared.sides):
        assert set(table.precision) == {"bf16"} and len(table) == 3
    for text in (answer.decision, compared.headline):
        assert "bf16" in text.split(". ")[0]


def test_a_blank_precision_is_the_measured_one_and_never_differs_between_gpus(measured):
    assert set(measured.predict(model="Qwen3-8B", hardware=["H100", "L40S"], k=0, rps=1).precision) == {"fp8"}
    assert measured.predict(model="Qwen3-14B", k=0, rps=1).precision.item() == "bf16"
    mixed = known_fit(
        Server(columns={"precision": "fp8"}), Server(hardware="H200", columns={"precision": "bf16"})
    )
    assert mixed.predict(hardware="H100", k=0, rps=1).precision.item() == "fp8"
    for ask in (mixed.predict, mixed.compare, mixed.recommend):
        with pytest.raises(InputError, match="say which precision"):
            ask(hardware=["H100", "H200"], k=0, rps=1)
        ask(hardware=["H100", "H200"], k=0, rps=1, precision="fp8")


def test_measured_settings_are_searched_and_the_default_is_predicted():
    quick = Server(costs={"c1_verify": 0.004}, columns={"kv_cache_dtype": "fp8"})
    fit = known_fit(Server(), quick, Server(costs={"c1_verify": 0.02}, columns={"eager": True}))
    answer = fit.recommend(rps=1, k=0, draws=100)
    assert len(answer.candidates) == 3 and answer.command.endswith("--kv-cache-dtype fp8")
    assert fit.predict(rps=1, k=0)["median"].item() == pytest.approx(answer.candidates.latency_s_median[1])
    assert fit.predict(rps=1, k=0, kv_cache_dtype="fp8")["median"].item() == pytest.approx(
        answer.best.latency_s_median
    )
    assert fit.compare(eager=[False, True], k=0, rps=1).headline.count("eager=false is faster") == 1
    assert fit.predict(rps=1, k=0, kv_cache_dtype="fp8", eager=True).extrapolates.item() == "variant"


@pytest.fixture(scope="module")
def by_backend():
    """Two variants of one deployment. Each is built with its own engine, and then labelled as a variant."""
    servers = [
        Server(
            costs={"c1_verify": cost},
            speculators=(Speculator(ks=(2,)),),
            columns={"backend": name, "engine": name},
        )
        for cost, name in ((0.008, "flash"), (0.004, "Triton"))
    ]
    known = known_posterior(*servers, doubt=0.01)
    posterior = replace(known, by=("backend",), runs=known.runs.assign(engine=""))
    setups = posterior.setups(posterior.runs)
    labels = {
        old.deployment.label: new.deployment.label
        for old, new in zip(known.setups(known.runs), setups, strict=True)
    }

    def relabelled(name):
        return next((name.replace(old, new) for old, new in labels.items() if old in str(name)), name)

    variables = {
        name: each._replace(coords={dim: list(map(relabelled, names)) for dim, names in each.coords.items()})
        for name, each in known.variables.items()
    }
    cells = [(relabelled(owner), term) for owner, term in known.cells]
    reach = measured_range_of(posterior.runs, setups, known.screened)
    return replace(posterior, variables=variables, cells=cells, measured_range=reach)


def test_a_column_of_the_users_own_is_a_case_column_everywhere(by_backend, tmp_path):
    fit, case = Fit(by_backend), {"k": 0, "rps": 1}
    assert fit.deployments.backend.tolist() == ["flash", "Triton"]
    with pytest.raises(InputError, match=r"--where backend=VALUE\. The fit has flash, Triton"):
        fit.predict(**case)
    both = fit.predict(backend=["flash", "triton", "other"], **case)
    assert both["median"][0] / both["median"][1] == pytest.approx(2, rel=0.05)
    assert both.extrapolates.tolist() == ["", "", "variant"]
    assert fit.predict(pd.DataFrame({"backend": ["Triton"]}), **case)["median"].item() == both["median"][1]
    assert "backend=Triton is faster" in fit.compare(backend=["flash", "Triton"], **case).headline

    answer = fit.recommend(**case)
    assert (
        answer.best.latency_s_median == pytest.approx(both["median"][1])
        and "(backend Triton)" in answer.decision
    )
    assert "backend=Triton, which the command does not set" in " ".join(answer.warnings)
    assert fit.recommend(backend="flash", **case).best.latency_s_median == pytest.approx(both["median"][0])
    assert fit.plan(pd.DataFrame({"hour": [0, 1], "rps": 1}), k=0).best.backend == "Triton"
    runs = fit.next(backend=["Triton", "other"], tolerance=0, draws=500, **case)
    assert "--set backend=other" in " ".join(runs.servers.measure_command)
    plotted = fit.plot_table(backend=["flash", "Triton"])
    assert plotted.groupby("variant").measured.count().to_dict() == {
        "backend Triton": 10,
        "backend flash": 10,
    }
    assert fit.report(tmp_path / "page.html", rps=1, k=0).best.backend == "Triton"


def test_where_gives_such_a_column_on_the_command_line(by_backend, monkeypatch):
    monkeypatch.setattr(storage, "load", lambda path: by_backend)
    arguments = ["predict", "fit.nc", "--k=0", "--rps=1", "--format=json", "--where"]
    rows = json.loads(CliRunner().invoke(main, [*arguments, "backend=flash,Triton"]).stdout)
    assert [row["backend"] for row in rows] == ["flash", "Triton"]
    for slip, words in (("kernel=a", "not 'kernel'. It has backend"), ("backend", "write COLUMN=VALUE")):
        refused = CliRunner().invoke(main, [*arguments, slip])
        assert refused.exit_code == 2 and words in refused.stderr

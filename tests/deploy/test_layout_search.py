"""What `recommend` and `plan` try for a mixture, and with separate pools."""

import pandas as pd
import pytest
from click.testing import CliRunner

import bayes_sd
from bayes_sd import InputError
from bayes_sd.cli import main
from tests.deploy.vllm_rules import ENTRIES, check_that_it_starts, processes
from tests.known import Server, known_fit

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")

LARGE = {"model": "DeepSeek-V3.2", "hardware": "GB200", "input_tokens": 4000, "output_tokens": 1000}


@pytest.fixture(scope="module")
def reference():
    return bayes_sd.load("reference")


@pytest.mark.parametrize(
    "case",
    [
        LARGE,
        {"model": "gpt-oss-120b", "hardware": "H100", "input_tokens": 30_000, "output_tokens": 200},
        {"model": "Qwen3-30B-A3B", "hardware": "L40S", "input_tokens": 200, "output_tokens": 2000},
        {"model": "Llama-3.3-70B", "hardware": "H200", "input_tokens": 8000, "output_tokens": 500},
    ],
    ids=lambda case: case["model"],
)
def test_every_layout_that_the_search_offers_breaks_no_rule_and_fits(reference, case):
    answer = reference.recommend(**case, rps=20, k=2, disaggregate=True, draws=100, vllm_version="0.32")
    question, llm = answer._grounds.question, ENTRIES["llm"][case["model"]]
    setups = question.candidates.setups
    for setup in setups:
        command, gpu = question.launcher.command(setup), ENTRIES["gpu"][setup.deployment.hardware]
        check_that_it_starts(command, llm, gpu, setup.deployment.precision, setup.request_tokens)
        for each in processes(command):
            assert each.tensor_parallel_size <= 8
            assert each.tensor_parallel_size * each.data_parallel_size <= (72 if case is LARGE else 8)
    assert any(setup.server.pools for setup in setups)
    assert any(setup.server.data_parallel > 1 for setup in setups) == ("experts" in llm)
    table = answer.candidates[answer.candidates.prefill_workers > 0]
    workers = table.prefill_workers * table.prefill_gpus + table.decode_workers * table.gpus
    assert (table.total_gpus == workers).all() and (table.cost == workers).all()


def test_the_search_finds_what_trying_every_layout_does(reference):
    question = LARGE | {"rps": 100, "slo": "tpot<80ms", "replicas": "auto", "k": 0, "confidence": 0.8}
    every = {"gpus": [8, 16, 32, 64], "data_parallel": [2, 4, 8, 16, 32, 64], "expert_parallel": True}
    searched, plain = reference.recommend(**question), reference.recommend(**question, data_parallel=1)
    assert searched.best.cost <= 1.1 * reference.recommend(**question, **every).best.cost
    assert searched.best.data_parallel > 1 and searched.best.cost < plain.best.cost
    assert "Data parallelism saves" in repr(searched) and "Data parallelism" not in repr(plain)


def test_gpu_types_that_were_not_named_are_searched_less_for_the_same_answer(reference):
    question = {"model": "gpt-oss-120b", "gpus": 2, "k": 0, "rps": 30, "slo": "tpot<20ms", "replicas": "auto"}
    question |= {"disaggregate": True, "draws": 200}
    left_open = reference.recommend(**question)
    named = reference.recommend(**question, hardware=list(left_open.candidates.hardware.unique()))
    assert left_open.decision == named.decision and len(left_open.candidates) < len(named.candidates)


def test_a_measured_mixture_gets_other_layouts_only_where_they_could_save():
    fit = known_fit(Server("Qwen/Qwen3-30B-A3B", "H200", gpus=4, speculators=()))
    light, heavy = (fit.recommend(rps=rps, k=0, replicas="auto", draws=100).candidates for rps in (1, 1000))
    assert "data_parallel" not in light and heavy.data_parallel.max() > 1 and (heavy.gpus == 4).all()


def test_measured_pools_get_the_ratio_that_balances_them():
    pools = {"prefill_workers": 1, "decode_workers": 1, "prefill_gpus": 1}
    fit = known_fit(Server(speculators=(), columns=pools, batch_cap=64), input_tokens=8000)

    def capacity(**workers):
        return fit.predict(metric="capacity", k=0, **workers)["median"].item()

    prefill, decode = capacity(decode_workers=64), capacity(prefill_workers=64)
    rate = 5.5 * prefill
    best = fit.recommend(rps=rate, k=0, disaggregate=True, draws=100).best
    assert (best.prefill_workers, best.decode_workers) == (6, -(-rate // decode))
    assert fit.recommend(rps=rate, k=0, draws=100).best is None


def test_a_benchmark_of_pools_pays_for_every_worker(reference):
    question = {"model": "Qwen3-8B", "hardware": "H100", "gpus": 1, "rps": 60, "slo": "tpot<15ms", "k": 0}
    answer = reference.next(**question, prefill_workers=3, decode_workers=2, replicas="auto", runs=1)
    assert answer.servers.gpus.tolist() == [5] and "on 5 x H100" in answer.decision
    assert answer.gpu_minutes >= 5 * (3 + 1)  # to start the workers, and to run for a minute


def test_a_plan_counts_every_worker(reference):
    traffic = pd.DataFrame({"hour": [0, 1], "rps": [30, 90]})
    answer = reference.plan(traffic, **LARGE, slo="tpot<40ms", k=0, disaggregate=True, draws=200)
    best = answer.best
    each = best.prefill_workers * best.prefill_gpus + best.decode_workers * best.gpus
    assert best.gpu_hours == each * answer.hours.replicas.sum() and f"of {each:g} x GB200" in answer.decision
    assert "Disaggregation saves" in repr(answer)


def test_the_short_answer_has_one_node_of_each_pool_and_emit_has_all():
    question = (
        "recommend reference --model DeepSeek-V3.2 --hardware GB200 --rps 5 --k 0 --draws 100 --gpus 16"
    )
    question += " --data-parallel 16 --expert-parallel true --prefill-gpus 8"
    short, whole = (CliRunner().invoke(main, question + more).stdout for more in ("", " --emit vllm"))
    assert (short.count("vllm serve"), whole.count("vllm serve")) == (2, 6) and "--emit vllm" in short


def test_pools_are_either_named_or_searched(reference):
    with pytest.raises(InputError, match="either it or --prefill-gpus"):
        reference.recommend(**LARGE, rps=1, disaggregate=True, prefill_gpus=8)

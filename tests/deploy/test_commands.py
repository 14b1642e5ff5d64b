"""Emitted commands start, and start the server that was priced."""

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import bayes_sd
from bayes_sd import BayesSDWarning, Fit, InputError, storage
from bayes_sd.cases.table import complete_cases
from bayes_sd.catalogue import load_catalogue
from bayes_sd.cli import main
from bayes_sd.decisions.launching import Launcher
from bayes_sd.servers.versions import defaults_of, has_method
from tests.deploy.vllm_rules import ENTRIES, check_that_it_starts, parsed
from tests.known import Server, Speculator, known_fit, known_posterior

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")

QUESTION = {"rps": 0.1, "input_tokens": 512, "output_tokens": 256, "k": 2, "draws": 100, "confidence": 0.5}


@pytest.fixture(scope="module")
def posterior():
    return replace(storage.load("reference"), catalogue=load_catalogue())


@pytest.fixture(scope="module")
def reference(posterior):
    return Fit(posterior)


def test_for_every_model_on_every_gpu_a_command_breaks_no_rule_and_fits(posterior):
    rng, launcher, rows = np.random.default_rng(0), Launcher(posterior, (0, 32)), []
    for (name, llm), gpu in itertools.product(ENTRIES["llm"].items(), ENTRIES["gpu"]):
        # Around the fewest GPUs that hold 8-bit weights, where the rules bind.
        least = llm["params_b"] / ENTRIES["gpu"][gpu]["memory_gb"]
        gpus = 2 ** max(math.ceil(math.log2(least)) + int(rng.integers(3)), int(rng.integers(2)))
        row = {"model": name, "hardware": gpu, "gpus": gpus, "pipeline_parallel": max(gpus // 8, 1)}
        row |= {"input_tokens": rng.choice([400, 3000, 30_000]), "output_tokens": 100, "k": rng.integers(5)}
        rows.append(
            row | {"method": rng.choice(["mtp", "eagle3"]), "kv_cache_dtype": rng.choice(["auto", "fp8"])}
        )
    setups = posterior.setups(complete_cases(posterior, pd.DataFrame(rows)))
    offered = [setup for setup in setups if launcher.refusal(setup) is None]
    for setup in offered:
        target = setup.deployment
        llm, gpu = ENTRIES["llm"][target.model], ENTRIES["gpu"][target.hardware]
        check_that_it_starts(launcher.command(setup), llm, gpu, target.precision, setup.request_tokens)
    assert {setup.deployment.model for setup in offered} == ENTRIES["llm"].keys()
    never = ENTRIES["gpu"].keys() - {setup.deployment.hardware for setup in offered}
    assert never == {"V100-16GB", "V100-32GB"}


@pytest.mark.parametrize(
    ("model", "gpu", "arguments"),
    [
        ("Llama-3.1-8B", "L4", ""),
        ("Qwen2.5-7B", "H100-SXM", "--tensor-parallel-size 8"),
        ("Qwen3.5-27B", "H100-SXM", "--max-model-len 4096"),
        ("Llama-3.1-8B", "H100-SXM", """--speculative-config '{"method": "mtp"}'"""),
    ],
)
def test_the_rules_catch_commands_that_vllm_refuses(model, gpu, arguments):
    with pytest.raises(AssertionError):
        check_that_it_starts(
            f"vllm serve m {arguments}", ENTRIES["llm"][model], ENTRIES["gpu"][gpu], "bf16", 500
        )


@pytest.mark.parametrize(
    ("model", "precision"), [("DeepSeek-R1", "fp8"), ("Kimi-K2.5", "int4"), ("gpt-oss-120b", "fp4")]
)
def test_a_checkpoint_is_taken_at_the_precision_that_it_ships_in(reference, model, precision):
    answer = reference.recommend(model=model, hardware="H200", gpus=8, **QUESTION)
    given = parsed(answer.command)
    assert f" at {precision}:" in answer.decision
    assert (given.model, given.quantization) == (ENTRIES["llm"][model]["checkpoint"], None)


def test_the_context_is_limited_only_where_it_does_not_fit(reference):
    small, large = (
        reference.recommend(model="Llama-3.1-8B", hardware=gpu, gpus=1, **QUESTION) for gpu in ("L4", "H100")
    )
    assert 768 <= parsed(small.command).max_model_len < 30_000 and "limits requests to" in " ".join(
        small.warnings
    )
    assert parsed(large.command).max_model_len is None


def test_a_model_that_barely_fits_gets_more_of_the_memory(reference):
    given = parsed(
        reference.recommend(model="Llama-3.3-70B", hardware="H100", gpus=2, **QUESTION | {"k": 0}).command
    )
    # A public log of this server shows 26,432 tokens at the default share.
    assert given.gpu_memory_utilization == 0.95 and given.max_model_len < 26_432


@pytest.mark.parametrize(
    ("case", "cause", "words"),
    [
        (
            {"model": "Qwen2.5-7B", "gpus": 8},
            "parallelism",
            "28 attention heads of Qwen2.5-7B do not divide among 8",
        ),
        ({"model": "Phi-4", "gpus": 4}, "parallelism", "10 KV heads"),
        (
            {"model": "Llama-2-7B", "input_tokens": 100_000},
            "context",
            "longer than the context of Llama-2-7B, 4,096",
        ),
        ({"model": "Qwen3-30B-A3B", "input_tokens": 100_000}, "context", "40,960"),
        ({"model": "Qwen3-8B", "max_model_len": 512}, "context", "longer than max_model_len"),
        ({"model": "Qwen3-8B", "max_model_len": 100_000}, "context", "is above the context"),
        (
            {"model": "gpt-oss-20b", "hardware": "T4", "gpus": 4},
            "precision",
            "cannot run fp4 weights on the T4",
        ),
        ({"model": "Gemma-3-1B", "hardware": "T4"}, "precision", "in fp16"),
        ({"model": "Qwen3-8B", "max_num_seqs": 64, "max_num_batched_tokens": 32}, "settings", "is above"),
        ({"model": "Qwen3.5-27B", "max_num_seqs": 1024}, "memory", "a state for each of 1024 requests"),
    ],
)
def test_what_vllm_refuses_is_left_out_of_every_answer_with_the_reason(reference, case, cause, words):
    case = {"hardware": "H100", "gpus": 1, "input_tokens": 512, "output_tokens": 256, "rps": 0.01} | case
    answer = reference.recommend(**case)
    assert (answer.command, answer.limited_by) == (None, cause) and words in " ".join(answer.warnings)
    with pytest.warns(BayesSDWarning, match=words):
        assert reference.predict(**case).p_overload.item() == 1


@pytest.mark.parametrize(
    ("case", "words", "remedy"),
    [
        ({"hardware": "V100-32GB"}, "0.36 is not built for the V100", {"vllm_version": "0.19"}),
        ({"hardware": "T4", "kv_cache_dtype": "fp8"}, "cannot keep an FP8 cache", {"hardware": "A10"}),
        ({"model": "DeepSeek-V2-Lite", "kv_cache_dtype": "fp8"}, "an FP8 cache", {"hardware": "L40S"}),
        ({"model": "DeepSeek-V4-Flash", "gpus": 8}, "cannot run the sparse attention", {"hardware": "H100"}),
    ],
)
def test_a_gpu_that_vllm_has_no_kernels_for_is_not_offered(reference, case, words, remedy):
    case = QUESTION | {"model": "Qwen3-1.7B", "hardware": "A100-80GB", "gpus": 1} | case
    answer = reference.recommend(**case)
    assert answer.command is None and words in answer.decision
    assert reference.recommend(**case | remedy).command


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"hardware": "T4"}, "serves the weights as fp16"),
        ({"hardware": "DGX Spark"}, "several nodes"),
        ({"pipeline_parallel": 2}, "across pipeline stages"),
    ],
)
def test_what_else_a_command_needs_is_said(reference, case, words):
    usual = QUESTION | {"model": "Qwen3-4B", "hardware": "H100", "gpus": 2, "method": "eagle3", "alpha": 0.95}
    assert words in " ".join(reference.recommend(**usual | case).warnings)
    assert words not in " ".join(reference.recommend(**usual).warnings)


def test_a_release_with_a_longer_context_takes_the_longer_request(reference):
    case = QUESTION | {"input_tokens": 100_000, "rps": 0.001, "hardware": "H200"}
    assert reference.recommend(model="Qwen/Qwen3-30B-A3B-Instruct-2507", **case).best is not None


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"method": "mtp"}, "Llama-3.1-8B has no MTP head"),
        ({"method": "draft_model", "drafter": "Qwen3-0.6B"}, "another vocabulary"),
        ({"method": "medusa"}, "vLLM 0.36 cannot run medusa"),
        ({"method": "eagel3"}, "cannot run eagel3"),
        ({"method": "dflash", "engine": "vllm 0.19.0"}, "vLLM 0.19 cannot run dflash"),
        ({"method": "pard", "vllm_version": "0.34"}, "vLLM 0.34 cannot run pard"),
    ],
)
def test_a_drafter_that_vllm_refuses_is_left_out(reference, case, words):
    answer = reference.recommend(model="Llama-3.1-8B", hardware="H100", **case, **QUESTION)
    assert set(answer.candidates.k) == {0} and words in " ".join(answer.warnings)


def test_methods_and_defaults_follow_the_release():
    releases = [(0, minor) for minor in (11, 19, 25, 32, 33, 34, 35)]
    table = {
        ("suffix", "ngram_gpu"): "-++++++",
        ("dflash", "dspark"): "--+++++",
        ("pard", "p_eagle"): "-++++--",
        ("medusa", "mlp_speculator"): "++++---",
    }
    for methods, marks in table.items():
        for method in methods:
            assert [has_method(release, method) for release in releases] == [mark == "+" for mark in marks]
    assert [defaults_of(release, None)[0] for release in releases] == [0.9, 0.9, 0.92, 0.92, 0.92, 1, 1]
    limits = [
        defaults_of((0, 35), load_catalogue().gpu(gpu))[1:]
        for gpu in ("B200", "H100", "A100-80GB", "GB10", "L40S")
    ]
    assert limits == [(1024, 16384), (1024, 8192), *[(256, 2048)] * 3]
    assert defaults_of((0, 32), load_catalogue().gpu("GB10"))[1:] == (1024, 8192)
    assert [has_method((0, minor), "single_forward") for minor in (35, 36)] == [False, True]


@pytest.mark.parametrize(
    ("case", "model", "quantization"),
    [
        ({"precision": "fp8"}, "Qwen/Qwen3-8B", "fp8_per_tensor"),
        ({"precision": "fp8", "vllm_version": "0.19"}, "Qwen/Qwen3-8B", "fp8"),
        ({"model": "Qwen/Qwen3-8B-FP8"}, "Qwen/Qwen3-8B-FP8", None),
        ({"model": "nvidia/Qwen3-8B-NVFP4", "precision": "nvfp4"}, "nvidia/Qwen3-8B-NVFP4", None),
        ({"precision": "int4"}, "YOUR_INT4_CHECKPOINT", None),
        ({"model": "Qwen/Qwen3-8B-FP8", "precision": "bf16"}, "YOUR_BF16_CHECKPOINT", None),
        # That release must first hold the 16-bit weights.
        (
            {"model": "Qwen3-32B", "hardware": "L40S", "precision": "fp8", "vllm_version": "0.11"},
            "YOUR_FP8_CHECKPOINT",
            None,
        ),
    ],
)
def test_the_command_serves_the_precision_that_was_priced(reference, case, model, quantization):
    answer = reference.recommend(**{"model": "Qwen3-8B", "hardware": "H100", "gpus": 1} | case, **QUESTION)
    assert (parsed(answer.command).model, parsed(answer.command).quantization) == (model, quantization)
    assert model.startswith("YOUR") == any("_CHECKPOINT" in message for message in answer.warnings)


def test_a_measured_server_is_emitted_with_all_its_settings():
    settings = {"kv_cache_dtype": "fp8", "gpu_memory_utilization": 0.85, "max_model_len": 4096}
    settings |= {"max_num_batched_tokens": 4000, "max_num_seqs": 64}
    columns = settings | {"eager": True, "pipeline_parallel": 2}
    fit = known_fit(Server("Qwen/Qwen3-8B-FP8", gpus=4, batch_cap=64, columns=columns))
    answer = fit.recommend(model="qwen3-8b", rps=30, replicas=3, draws=100)
    given = parsed(answer.command)
    assert {name: getattr(given, name) for name in settings} == settings and given.enforce_eager
    assert (given.model, given.tensor_parallel_size, given.pipeline_parallel_size) == (
        "Qwen/Qwen3-8B-FP8",
        2,
        2,
    )
    assert (
        answer.best.extrapolates == ""
        and "at fp8 (FP8 cache, eager mode, 2 pipeline stages" in answer.decision
    )
    assert answer.details[0].startswith("Run 3 copies of this command")
    assert fit.recommend(rps=1, input_tokens=9000, draws=100).best is not None


@pytest.mark.parametrize(
    ("model", "release", "is_needed"),
    [
        ("Kimi-K2.5", "0.36", True),
        ("DeepSeek-R1", "0.36", False),
        ("MiniMax-M2.5", "0.36", False),
        ("MiniMax-M2.5", "0.19", True),
        ("Qwen3-8B", "0.19", False),
    ],
)
def test_remote_code_is_trusted_only_where_it_is_needed_and_never_silently(model, release, is_needed):
    server = Server(model, "H200", gpus=8, speculators=(), columns={"engine": f"vllm {release}.0"})
    answer = known_fit(server).recommend(rps=1, draws=100)
    assert parsed(answer.command).trust_remote_code == is_needed
    assert ("run Python code from" in " ".join(answer.warnings)) == is_needed


def test_a_drafter_that_ships_inside_its_target_is_loaded_from_there(reference):
    case = QUESTION | {"model": "DeepSeek-V4.1-Flash", "hardware": "B200", "gpus": 4, "alpha": 0.95}
    given = parsed(reference.recommend(**case).command)
    assert (given.speculative_config["method"], given.speculative_config["model"]) == ("dspark", given.model)


def test_the_look_up_window_is_the_one_that_was_measured():
    window = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
    posterior = known_posterior(Server(speculators=(Speculator("ngram", "", alpha=0.95, hit=0.9),)))
    runs = posterior.runs.assign(
        **{name: np.where(posterior.runs.k > 0, n, np.nan) for name, n in window.items()}
    )
    config = parsed(Fit(replace(posterior, runs=runs)).recommend(rps=1, draws=100).command).speculative_config
    assert window.items() <= config.items()


@pytest.mark.parametrize(
    ("case", "tokens"),
    [
        ({"max_num_seqs": 256}, 1024),
        ({"max_num_seqs": 128}, None),
        ({"max_num_seqs": 256, "eager": True}, None),
        ({"max_num_seqs": 256, "hardware": "B200"}, None),
        ({"input_tokens": 30_000}, None),
    ],
)
def test_cuda_graphs_are_widened_where_drafts_would_outgrow_them(posterior, case, tokens):
    usual = {"model": "Qwen3-8B", "hardware": "H200", "method": "eagle3", "k": 3, "input_tokens": 500}
    (setup,) = posterior.setups(complete_cases(posterior, pd.DataFrame([usual | case])))
    assert parsed(Launcher(posterior, None).command(setup)).max_cudagraph_capture_size == tokens


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("A100", "A100-40GB-SXM, A100-40GB-PCIe, A100-80GB-SXM or A100-80GB-PCIe"),
        ("H1OO", "H100-SXM"),
        ("Hl00", "H100-SXM"),
        ("MI300", "MI300X"),
        ("8xH200", "H200-SXM"),
        ("RTX-4900", "RTX-4090"),
    ],
)
def test_an_ambiguous_or_misspelt_gpu_gets_a_question(reference, typed, meant):
    for ask in (reference.predict, reference.recommend):
        with pytest.raises(InputError, match=f"which GPU is '{typed}': .*{meant}"):
            ask(model="Qwen3-8B", hardware=typed, rps=0.1)


def test_an_unknown_gpu_gets_no_decision_until_its_figures_are_given_or_it_is_measured(reference, tmp_path):
    case = QUESTION | {"model": "Qwen3-8B", "hardware": "House TPU"}
    with pytest.raises(InputError, match="nothing can be decided"):
        reference.compare(model="Qwen3-8B", hardware=["H100", "House TPU"], rps=0.1, k=0)
    with pytest.raises(InputError, match="--catalogue") as asked:
        reference.recommend(**case)
    (tmp_path / "mine.toml").write_text(str(asked.value).split("\n\n")[1].replace("...", "500"))
    assert bayes_sd.load("reference", catalogue=tmp_path / "mine.toml").recommend(**case).command
    for measured in ("House TPU", "A100"):
        assert (
            known_fit(Server(hardware=measured))
            .recommend(hardware=measured.lower(), rps=1, draws=100)
            .command
        )


def test_a_batch_limit_that_only_the_queues_show_is_emitted():
    posterior = known_posterior(Server(batch_cap=24, speculators=(Speculator(),)))
    queued = replace(posterior, screened=posterior.screened.assign(at_cap=posterior.runs.concurrency == 24))
    assert parsed(Fit(queued).recommend(rps=1, draws=100).command).max_num_seqs == 24


def test_a_hybrid_outside_the_catalogue_is_sized_from_its_config(tmp_path):
    config = {"hidden_size": 5120, "num_hidden_layers": 64, "num_attention_heads": 24, "head_dim": 256}
    config |= {"num_key_value_heads": 4, "intermediate_size": 17408, "vocab_size": 248320}
    config |= {"full_attention_interval": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 48}
    config |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "max_position_embeddings": 262144}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"})
    )
    options = ["--hardware=H100", "--gpus=1,5", "--rps=0.5", "--draws=100", "--k=3", "--format=json"]
    printed = CliRunner().invoke(
        main, ["recommend", "reference", "--model=org/ours", f"--model-config={tmp_path}", *options]
    )
    answer = json.loads(printed.stdout)
    check_that_it_starts(
        answer["command"], ENTRIES["llm"]["Qwen3.5-27B"], ENTRIES["gpu"]["H100-SXM"], "bf16", 1280
    )
    assert answer["command"].startswith("vllm serve org/ours") and "do not divide among 5" in printed.stderr
    fit = bayes_sd.load("reference", catalogue={"ours": tmp_path})
    assert fit.catalogue.llm("ours").state_bytes == pytest.approx(151e6, rel=0.01)


def test_a_server_that_may_just_fit_is_predicted_with_a_warning_but_not_offered(reference):
    case = {"model": "Qwen3-32B", "hardware": "H100", "gpus": 1, "k": 0, "concurrency": 1}
    case |= {"input_tokens": 32_000, "output_tokens": 100}
    with pytest.warns(BayesSDWarning, match="may not fit"):
        assert np.isfinite(reference.predict(**case)["median"].item())
    assert reference.recommend(**case).limited_by == "memory"
    assert reference.recommend(gpu_memory_utilization=0.98, **case).best is not None

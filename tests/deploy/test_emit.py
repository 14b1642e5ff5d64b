"""What `--emit` writes is the server that was priced, in a form that its reader takes."""

import re
import shlex
import subprocess
from dataclasses import replace

import pandas as pd
import pytest
from click.testing import CliRunner

import bayes_sd
from bayes_sd import BayesSDWarning, InputError
from bayes_sd.cli import main
from bayes_sd.readers.logs.server_arguments import sglang_arguments
from tests.deploy.manifests import HEAD, QUESTION, manifests
from tests.known import Server, Speculator, known_fit

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")


@pytest.fixture(scope="module")
def fit():
    return known_fit(Server(gpus=2, speculators=(HEAD,), columns={"engine": "vllm 0.32.1"}), doubt=0.03)


@pytest.fixture(scope="module")
def saved(fit, tmp_path_factory):
    path = tmp_path_factory.mktemp("emit") / "fit.nc"
    fit.save(path)
    return str(path)


def test_the_manifests_run_the_command_on_its_gpus_and_scale_before_the_safe_rate(fit):
    answer = fit.recommend(rps=(50, 100), replicas="auto", **QUESTION)
    deployment, container, scaler = manifests(answer.emit("kubernetes", prometheus="http://metrics:9090"))
    words = shlex.split(answer.emit("vllm"))
    assert answer.emit("vllm") == answer.command
    assert (container["command"] + container["args"])[: len(words)] == words
    assert container["image"] == "vllm/vllm-openai:v0.32.1"
    assert container["resources"] == {"limits": {"nvidia.com/gpu": 2}}
    assert {
        container[f"{name}Probe"]["httpGet"]["path"] for name in ("startup", "readiness", "liveness")
    } == {"/health"}
    assert (
        scaler["minReplicaCount"] < deployment["replicas"] == answer.best.replicas < scaler["maxReplicaCount"]
    )
    (trigger,) = scaler["triggers"]
    assert trigger["metadata"]["serverAddress"] == "http://metrics:9090"
    # Kubernetes adds a replica only once the rate is a tenth above the threshold.
    threshold = 1.1 * float(trigger["metadata"]["threshold"])
    assert fit.recommend(rps=threshold, **QUESTION).best is not None
    assert fit.recommend(rps=1.01 * threshold, **QUESTION).best is None


def test_a_schedule_is_emitted_with_its_own_safe_rate(fit):
    question = QUESTION | {"k": "1..8", "schedule": True}
    answer = fit.recommend(rps=2, **question)
    assert answer.emit("vllm") == answer.schedule["command"] != answer.command
    threshold = float(manifests(answer.emit("kubernetes"))[2]["triggers"][0]["metadata"]["threshold"])
    assert 1.1 * threshold > answer.max_safe_rps
    with pytest.raises(InputError, match="leave --schedule out"):
        answer.emit("sglang")


@pytest.mark.parametrize("name", ['-it\'s "a": $(HOME) $$ #x\n- y\\', "1e3", "y", "模型", "x" * 80])
def test_labels_stay_text_in_yaml(name):
    server = Server(model=name, hardware=f"{name}: {{", speculators=(), columns={"params_b": 8})
    answer = known_fit(server).recommend(rps=1, draws=100)
    text, model = answer.emit("kubernetes"), shlex.split(answer.command)[2]
    _, container, _ = manifests(text)
    # As the kubelet expands an argument.
    assert re.sub(r"\$\$|\$\(\w+\)", lambda found: "$" * (found[0] == "$$"), container["args"][0]) == model
    # Kubernetes would read a number and a truth value here, where PyYAML reads text.
    assert not re.search(r"(?m)[-:] (1e3|y)$", text)


def flags(command):
    return {
        word[2:]: True if following.startswith("--") else following
        for word, following in zip(shlex.split(command), [*shlex.split(command)[1:], "--"], strict=True)
        if word.startswith("--")
    }


@pytest.mark.parametrize("method", ["eagle", "eagle3", "mtp", "draft_model", "ngram", "dflash", "dspark"])
def test_sglangs_flags_read_back_as_the_setup(method):
    drafter = "" if method in ("mtp", "ngram") else "org/head"
    columns = {"engine": "sglang 1.0.1", "kv_cache_dtype": "fp8", "params_b": 8}
    speculator = Speculator(method, drafter, alpha=0.95, hit=0.9, ks=(3,))
    answer = known_fit(Server("org/ours", gpus=2, speculators=(speculator,), columns=columns)).recommend(
        rps=1, k=3, draws=100
    )
    given = flags(answer.emit("sglang"))
    read = sglang_arguments(given)
    assert (read["method"], read.get("drafter", ""), int(read["k"])) == (method, drafter, 3)
    assert (int(read["gpus"]), read["kv_cache_dtype"], given["model-path"]) == (2, "fp8_e4m3", "org/ours")
    # Without these, SGLang drafts a tree and runs at most 48 requests.
    assert (given["speculative-num-draft-tokens"], given["max-running-requests"]) == ("4", "256")
    assert method in ("dflash", "dspark") or "1" in (
        given.get("speculative-eagle-topk"),
        given.get("speculative-ngram-max-bfs-breadth"),
    )
    assert answer.emit("sglang").startswith("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 ") == bool(drafter)
    if method == "eagle3":
        _, container, scaler = manifests(answer.emit("kubernetes"))
        assert container["command"] == ["sglang", "serve"] and "--enable-metrics" in container["args"]
        assert {"name": "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", "value": "1"} in container["env"]
        assert "sglang:num_requests_total" in scaler["triggers"][0]["metadata"]["query"]


def test_a_fit_of_sglang_runs_gets_sglangs_command_in_every_answer():
    fit = known_fit(Server(columns={"engine": "sglang 1.0.1"}), doubt=0.3)
    answer = fit.recommend(rps=10, schedule=True, draws=100)
    assert answer.command == answer.emit("sglang") and answer.schedule is None
    with pytest.warns(BayesSDWarning, match="for sglang 1.0.1, not vLLM"):
        assert answer.emit("vllm").startswith("vllm serve")
    assert "sglang serve" in fit.plan(pd.DataFrame({"hour": [0, 1], "rps": 3}), draws=100).command
    # `measure` would take only a vLLM server, and label its times as SGLang's.
    servers = fit.next(rps=10, draws=500).servers
    assert len(servers) and servers.serve_command.str.contains("sglang serve").all()
    assert set(servers.measure_command) == {""}


def test_another_engines_figures_are_flagged_and_what_cannot_be_written_is_refused(fit):
    answer = fit.recommend(rps=1, **QUESTION)
    with pytest.warns(BayesSDWarning, match="for vllm 0.32.1, not SGLang"):
        answer.emit("sglang")
    medusa = known_fit(Server(speculators=(replace(HEAD, method="medusa"),))).recommend(rps=1, **QUESTION)
    wide = known_fit(Server(gpus=16, speculators=())).recommend(rps=1, draws=100)
    for each, target, words in (
        (medusa, "sglang", "no medusa"),
        (wide, "kubernetes", "one node"),
        (answer, "helm", "choose from"),
    ):
        with pytest.raises(InputError, match=words):
            each.emit(target)


def test_sglang_is_offered_only_drafters_that_it_loads():
    reference, case = bayes_sd.load("reference"), {"model": "Qwen3-32B", "hardware": "H200", "gpus": 1}
    case |= {
        "rps": 0.1,
        "k": 3,
        "alpha": 0.9,
        "draws": 100,
        "drafter": "RedHatAI/Qwen3-32B-speculator.eagle3",
    }
    with pytest.raises(InputError, match=r"speculators format.*--engine sglang"):
        reference.recommend(**case).emit("sglang")
    answer = reference.recommend(engine="sglang", **case)
    assert set(answer.candidates.k) == {0} and "speculators format" in " ".join(answer.warnings)
    # The catalogue's first EAGLE-3 for this model is in that format, and its second is not.
    options = "--model Llama-3.1-8B --hardware H100 --rps 0.1 --method eagle3 --k 3 --alpha 0.9 --draws 100"
    printed = CliRunner().invoke(main, ["recommend", "reference", *options.split(), "--emit", "sglang"])
    assert flags(printed.stdout)["speculative-draft-model-path"].startswith("lmsys/")


def test_a_pod_finishes_its_requests_before_it_stops(fit):
    deployment, container, _ = manifests(fit.recommend(rps=1, **QUESTION).emit("kubernetes"))
    unrouting = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    draining = int(flags(shlex.join(container["args"]))["shutdown-timeout"])
    assert draining >= 600
    assert unrouting + draining < deployment["template"]["spec"]["terminationGracePeriodSeconds"]


def test_a_release_that_cannot_drain_is_held_until_it_is_idle(fit):
    container = manifests(fit.recommend(rps=1, vllm_version="0.11", **QUESTION).emit("kubernetes"))[1]
    assert "--shutdown-timeout" not in container["args"]
    shell, option, script = container["lifecycle"]["preStop"]["exec"]["command"]
    # Each sleep leaves the server with fewer requests, and curl prints its gauge.
    stand_ins = """left=21; sleep() { left=$((left - 7)); }
        curl() { echo "vllm:num_requests_running{engine=\\"0\\"} $left.0"; }"""
    done = subprocess.run(
        [shell, option, f"{stand_ins}; {script}; echo $left"], capture_output=True, timeout=20
    )
    assert done.stdout == b"0\n"


def test_amd_gpus_get_their_own_resource_and_image():
    answer = known_fit(Server(hardware="MI300X", speculators=())).recommend(rps=1, draws=100)
    container = manifests(answer.emit("kubernetes"))[1]
    assert container["resources"] == {"limits": {"amd.com/gpu": 1}} and "-rocm:" in container["image"]


def test_the_commands_print_only_what_is_emitted(saved, tmp_path):
    (tmp_path / "day.csv").write_text("time,rps\n08:00,5\n09:00,90\n")
    for command in (["recommend", saved, "--rps=1"], ["plan", saved, str(tmp_path / "day.csv")]):
        line, text = (
            CliRunner().invoke(main, [*command, "--k=2", "--draws=100", "--emit", target]).stdout
            for target in ("vllm", "kubernetes")
        )
        assert line.startswith("vllm serve ") and line.count("\n") == 1
        assert manifests(text)[1]["command"] == ["vllm", "serve"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--emit vllm --slo latency<1ms", "nothing to emit. Nothing meets this"),
        ("--emit vllm --format json", "not both"),
        ("--timezone UTC", "goes with --emit kubernetes"),
        ("--emit kubernetes --timezone ../Mars", "such as Europe/Berlin"),
        ("--namespace prod", "goes with --emit kubernetes"),
        ('--emit kubernetes --namespace a"}', "lower-case letters, digits and dashes"),
        ("--emit kubernetes --prometheus metrics:9090", "must be an address"),
        ("--emit kubernetes --prometheus http://me:word@metrics", "no password"),
    ],
)
def test_nothing_is_printed_that_should_not_be_applied(saved, tmp_path, arguments, cause):
    (tmp_path / "day.csv").write_text("time,rps\n08:00,5\n09:00,90\n")
    result = CliRunner().invoke(
        main, ["plan", saved, str(tmp_path / "day.csv"), "--k=0", "--draws=100", *arguments.split()]
    )
    assert (result.exit_code, result.stdout) == (2, "") and cause in result.stderr

"""Data-parallel attention, expert parallelism and separate pools, from the question to the commands."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayes_sd import Fit, InputError, storage
from bayes_sd.cases.table import complete_cases
from bayes_sd.catalogue import load_catalogue
from bayes_sd.decisions.launching import Launcher
from bayes_sd.servers.layouts import legal_layouts
from tests.deploy.cases import setup_for, setups_for
from tests.deploy.manifests import pools
from tests.deploy.vllm_rules import ENTRIES, check_that_it_starts, parsed, processes
from tests.known import Server, Speculator, known_fit

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")

MIXTURE = {"model": "Qwen3-30B-A3B", "hardware": "H200", "gpus": 4}
RANKS = {"data_parallel": 4, "expert_parallel": True}
POOLS = {"prefill_workers": 3, "decode_workers": 2, "prefill_gpus": 2}
QUESTION = {"rps": 0.1, "draws": 100, "confidence": 0.5}


@pytest.fixture(scope="module")
def posterior():
    return replace(storage.load("reference"), catalogue=load_catalogue())


def columns_of(server, prefix=""):
    return {prefix + name: getattr(server, name) for name in ("gpus", "data_parallel", "expert_parallel")}


def test_every_layout_that_is_offered_breaks_no_rule_and_fits(posterior):
    rng, rows = np.random.default_rng(0), []
    mixtures = [name for name, llm in ENTRIES["llm"].items() if "experts" in llm]
    gpus = ("L40S", "H100", "H200", "B200", "GB200", "MI300X")
    cases = [{"model": model, "hardware": gpu} for model in mixtures for gpu in gpus]
    for case, setup in zip(cases, setups_for(*cases), strict=True):
        layouts = legal_layouts(setup.server)
        for _ in range(4 * bool(layouts)):
            decode, prefill = (layouts[index] for index in rng.integers(len(layouts), size=2))
            row = (
                case | columns_of(decode) | {"input_tokens": rng.choice([400, 30_000]), "output_tokens": 100}
            )
            row |= {"method": rng.choice(["mtp", "eagle3"]), "k": rng.integers(4)}
            rows.append(row | (columns_of(prefill, "prefill_") if rng.random() < 0.4 else {}))
    launcher, setups = (
        Launcher(posterior, (0, 32)),
        posterior.setups(complete_cases(posterior, pd.DataFrame(rows))),
    )
    offered = [setup for setup in setups if launcher.refusal(setup) is None]
    for setup in offered:
        target, command = setup.deployment, launcher.command(setup)
        llm, gpu = ENTRIES["llm"][target.model], ENTRIES["gpu"][target.hardware]
        check_that_it_starts(command, llm, gpu, target.precision, setup.request_tokens)
        last = processes(command)[-1]
        assert last.tensor_parallel_size * last.data_parallel_size == target.gpus
    kinds = {(s.server.data_parallel > 1, bool(s.server.pools), s.server.nodes > 1) for s in offered}
    assert len(kinds) == 8 and len(offered) > len(setups) / 2


def test_layouts_stay_in_the_nvlink_domain_and_hold_the_weights():
    def layouts(model, hardware):
        found = legal_layouts(setup_for(model, hardware=hardware).server)
        return [(each.tensor_parallel, each.data_parallel, each.expert_parallel) for each in found]

    assert layouts("Qwen2.5-7B", "H100") == [(1, 1, False), (2, 1, False), (4, 1, False)]
    assert layouts("DeepSeek-V3.2", "H100") == []
    assert layouts("DeepSeek-V3.2", "H200") == [(8, 1, False), *[(8 // n, n, True) for n in (1, 2, 4, 8)]]
    assert max(layouts("DeepSeek-V3.2", "GB200"), key=lambda each: each[1]) == (1, 64, True)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"model": "Qwen3-8B", "expert_parallel": True}, "has no experts, which"),
        ({"model": "Qwen3-8B", "data_parallel": 2}, "give --replicas"),
        (
            {"model": "Mixtral-8x7B", "gpus": 16, "data_parallel": 2, "expert_parallel": True},
            "too few experts",
        ),
        ({"gpus": 5, "data_parallel": 5}, "cannot be sliced 5 ways"),
        ({"model": "GLM-4.5-Air", "gpus": 8, "prefill_gpus": 3}, "KV heads|cannot be sent"),
        ({"model": "DeepSeek-R1", "gpus": 8, "prefill_gpus": 2}, "2 x H200-SXM for prefill"),
        ({"model": "Qwen2.5-7B", "prefill_gpus": 8}, "do not divide among 8"),
    ],
)
def test_a_layout_that_cannot_start_is_left_out_with_the_reason(posterior, case, words):
    answer = Fit(posterior).recommend(**MIXTURE | QUESTION | case, k=0)
    assert answer.command is None and pd.Series(answer.warnings).str.contains(words).any()


def test_a_measured_layout_is_emitted_with_one_k():
    drafter = Speculator(drafter="org/head")
    fit = known_fit(Server("Qwen/Qwen3-30B-A3B", "H200", gpus=4, speculators=(drafter,), columns=RANKS))
    answer = fit.recommend(schedule=True, **QUESTION)
    given = parsed(answer.emit("vllm"))
    assert (given.tensor_parallel_size, given.data_parallel_size, given.enable_expert_parallel) == (
        1,
        4,
        True,
    )
    assert answer.best.extrapolates == "" and "4 data-parallel ranks" in answer.decision
    assert answer.schedule is None and "under data parallelism" in " ".join(answer.warnings)
    assert "--tp-size 4 --attn-dp-size 4 --ep-size 4" in answer.emit("sglang")


@pytest.mark.parametrize(("method", "in_prefill"), [("eagle3", True), ("ngram", False)])
def test_each_pool_gets_its_command_and_its_deployment(method, in_prefill):
    drafter = Speculator(method, "org/head" * in_prefill, alpha=0.95, hit=0.9)
    server = Server("Qwen/Qwen3-30B-A3B", "H200", gpus=4, speculators=(drafter,), columns=RANKS | POOLS)
    answer = known_fit(server).recommend(**QUESTION)
    assert answer.best.total_gpus == answer.best.cost == 3 * 2 + 2 * 4 and "of 14 x H200" in answer.decision
    prefill, decode = processes(answer.command)
    assert (prefill.kv_transfer_config["kv_role"], prefill.tensor_parallel_size) == ("kv_producer", 2)
    assert (decode.kv_transfer_config["kv_role"], decode.data_parallel_size) == ("kv_consumer", 4)
    assert decode.speculative_config and prefill.speculative_config == (
        decode.speculative_config if in_prefill else {}
    )

    text = answer.emit("kubernetes")
    assert "no router" in text.splitlines()[0]
    for (deployment, container, scaler), workers, gpus in zip(pools(text), (3, 2), (2, 4), strict=True):
        assert (deployment["replicas"], container["resources"]["limits"]["nvidia.com/gpu"]) == (workers, gpus)
        assert "status.podIP" in str(container["env"]) and "YOUR_" not in str(container)
        threshold = float(scaler["triggers"][0]["metadata"]["threshold"])
        assert 1.1 * threshold * workers == pytest.approx(answer.max_safe_rps, rel=0.01)


def test_manifests_refuse_a_worker_that_spans_nodes(posterior):
    case = MIXTURE | QUESTION | {"hardware": "GB200", "prefill_gpus": 8, "k": 0}
    with pytest.raises(InputError, match="prefill worker of 8 x GB200 needs 2"):
        Fit(posterior).recommend(**case).emit("kubernetes")

"""The catalogue of drafters: what is tried, what the command names, and where acceptance starts."""

import json
import tomllib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayes_sd import BayesSDWarning, Fit, InputError, storage
from bayes_sd.cases.table import complete_cases, with_entries
from bayes_sd.catalogue import Catalogue, load_catalogue
from bayes_sd.files import MODELS_DIR
from bayes_sd.law.rounds import geometric
from bayes_sd.model.published import kind_of
from bayes_sd.model.thresholds import RULES
from bayes_sd.prediction.acceptance import survival_at
from bayes_sd.prediction.draws import Draws
from bayes_sd.prediction.lost_hits import lost_share
from bayes_sd.servers.versions import NEWEST, has_method
from benchmarks.drafters import (
    Predicted,
    entry_from,
    estimated_rules,
    families,
    family_sd,
    held_out_drafters,
    published_lengths,
)
from tests.known import Server, Speculator, known_fit, known_posterior

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")

EAGLE, DFLASH = "RedHatAI/Qwen3-8B-speculator.eagle3", "z-lab/Qwen3-8B-DFlash-b16"
DSPARK = "deepseek-ai/dspark_qwen3_8b_block7"
PLACE = {"model": "Qwen3-8B", "hardware": "H100", "gpus": 1}
QUESTION = PLACE | {"rps": 0.5, "draws": 100}
SHIPPED = tomllib.loads((MODELS_DIR / "drafters.toml").read_text())["drafter"]
MINE = '[drafter."us/head"]\nmethod = "eagle3"\ntargets = ["Qwen/Qwen3-8B"]\n'


@pytest.fixture(scope="module")
def reference():
    return replace(storage.load("reference"), catalogue=load_catalogue())


def tried(answer):
    table = answer.candidates[answer.candidates.k > 0]
    return set(zip(table.method, table.get("drafter", [""] * len(table)), strict=True))


def setup_of(posterior, **case):
    return posterior.setups(complete_cases(posterior, None, PLACE | case))[0]


def lengths(posterior, **case):
    return 1 + survival_at(Draws(posterior), setup_of(posterior, **case)).sum(axis=0)


def toml(tmp_path, text):
    (path := tmp_path / "mine.toml").write_text(text)
    return path


def test_every_shipped_drafter_has_its_sources_and_is_found_for_its_targets():
    catalogue = load_catalogue()
    for name, entry in SHIPPED.items():
        assert entry["source"] and has_method(NEWEST, entry["method"])
        assert ("params_b" in entry) == ("size_source" in entry)
        assert ("acceptance" in entry) == ("acceptance_source" in entry)
        for target in entry["targets"]:
            assert name in [found.name for found in catalogue.drafters_for(target)]
            assert catalogue.llm(target).mtp_layers if entry.get("native") else catalogue.llm(target)
    assert Catalogue.from_json(catalogue.to_json()).drafters_for("Qwen3-8B") == catalogue.drafters_for(
        "Qwen3-8B"
    )


def test_the_shipped_figures_are_those_that_the_published_ones_give(shared):
    table = published_lengths(shared / "data/tables")
    for name in (name for name, entry in SHIPPED.items() if "acceptance" in entry):
        found, entry = entry_from(table[table.drafter == name]), load_catalogue().drafter(name)
        for field in ("acceptance", "acceptance_k", "acceptance_decay"):
            assert getattr(found, field) == pytest.approx(getattr(entry, field), abs=0.011), name
    estimated = estimated_rules(table) | {"published_family_sd": family_sd(table)}
    assert estimated == pytest.approx({name: getattr(RULES, name) for name in estimated}, abs=0.011)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("Qwen/Qwen3-30B-A3B-GPTQ-Int4", ["AngelSlim"]),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507-FP8", ["2507", "2507"]),
        ("Qwen3-Coder-30B-A3B", ["Coder"]),
        ("Qwen/Qwen3-30B-A3B-Thinking-2507", []),
        ("Qwen/Qwen3-8B-Base", []),
        ("deepseek-ai/DeepSeek-R1-0528", ["MTP"]),
    ],
)
def test_a_drafter_is_for_one_release_at_any_precision(model, words):
    found = load_catalogue().drafters_for(model)
    assert all(word in entry.name for word, entry in zip(words, found, strict=True))


def test_a_drafter_is_found_as_a_folder_but_not_under_another_publisher():
    find = load_catalogue().drafter
    cached = "/hub/models--Inferact--Kimi-K3-DSpark/snapshots/abc"
    assert find("/models/Kimi-K3-DSpark/") == find(cached) == find("inferact/kimi-k3-dspark") is not None
    assert find("RadixArk/Kimi-K3-DSpark") is None and find("") is None


def test_without_a_method_the_real_drafters_are_tried_up_to_their_k(reference):
    answer = Fit(reference).recommend(**QUESTION)
    assert tried(answer) == {("eagle3", EAGLE), ("dflash", DFLASH), ("dspark", DSPARK)}
    assert answer.candidates.groupby("method").k.max().to_dict() == {
        "none": 0,
        "eagle3": 6,
        "dflash": 15,
        "dspark": 7,
    }
    assert not answer.candidates.vllm_args.str.contains("YOUR_").any()
    assert any("Published:" in sentence for sentence in answer.details)
    assert tried(Fit(reference).recommend(**QUESTION, vllm_version="0.19")) == {("eagle3", EAGLE)}
    asked = Fit(reference).recommend(**QUESTION, method="dspark", k=[7, 8])
    assert set(asked.candidates.k) == {0, 7} and "past k = 7" in " ".join(asked.warnings)


def test_a_method_gets_its_first_drafter_and_no_method_gets_them_all(reference):
    question = QUESTION | {"model": "Llama-3.1-8B", "k": 3}
    assert len(tried(Fit(reference).recommend(**question))) == 3
    assert tried(Fit(reference).recommend(**question, method="eagle3")) == {
        ("eagle3", "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3")
    }


def test_heads_inside_and_beside_the_model(reference):
    fit, question = Fit(reference), QUESTION | {"hardware": "H200", "method": "mtp", "k": 2}

    def config(model):
        table = fit.recommend(**question | {"model": model}).candidates
        return json.loads(table.vllm_args[table.k > 0].item().split("'")[-2])

    assert "model" not in config("Qwen3.5-9B")
    assert config("gemma-4-26B-A4B")["model"] == "google/gemma-4-26B-A4B-it-assistant"
    early = fit.recommend(**question | {"model": "gemma-4-26B-A4B"}, vllm_version="0.20")
    assert not tried(early) and "only from vLLM 0.21" in " ".join(early.warnings)


def test_a_method_gives_the_drafter_and_a_drafter_its_method_and_size(reference):
    assert setup_of(reference, method="eagle3", k=3).server.speculation.checkpoint == EAGLE
    assert setup_of(reference, method="eagle3", k=3, drafter_params_b=1).drafter.name == ""
    drafter = setup_of(reference, drafter="Qwen3-8B-DFlash-b16", k=3).drafter
    assert (drafter.method, drafter.speculation.checkpoint, drafter.params) == ("dflash", DFLASH, 1.05e9)
    assert setup_of(reference, drafter=DFLASH, k=3, drafter_params_b=2).drafter.params == 2e9
    assert tried(Fit(reference).recommend(**QUESTION, drafter=[EAGLE, DSPARK], k=2)) == {
        ("eagle3", EAGLE),
        ("dspark", DSPARK),
    }


def test_a_model_without_an_entry_says_so_and_gets_no_placeholder(reference):
    answer = Fit(reference).recommend(**QUESTION | {"model": "phi-4"})
    assert answer.command == "vllm serve microsoft/phi-4" and not tried(answer)
    assert "The catalogue has no drafter for phi-4" in " ".join(answer.warnings)
    assert tried(Fit(reference).recommend(**QUESTION | {"model": "phi-4"}, alpha=0.8)) == {("eagle3", "")}


@pytest.mark.parametrize(
    ("case", "warning"),
    [
        ({"model": "Qwen3-14B", "k": 3}, "was trained for Qwen/Qwen3-8B"),
        ({"method": "eagle3", "k": 3}, "for the method dflash, not eagle3"),
        ({"k": 20}, "made for k up to 15"),
    ],
)
def test_a_misused_drafter_is_warned_of(reference, case, warning):
    with pytest.warns(BayesSDWarning, match=warning):
        Fit(reference).predict(**PLACE | {"drafter": DFLASH, "rps": 0.5} | case)


def test_an_early_release_gets_room_in_the_token_budget_for_a_block(reference):
    def arguments(version):
        table = Fit(reference).recommend(**QUESTION, method="dflash", k=15, vllm_version=version).candidates
        return table.vllm_args[table.k > 0].item()

    assert f"--max-num-seqs 512 --max-num-batched-tokens {8192 + 512 * 14} " in arguments("0.25")
    assert "--max-num" not in arguments("0.28")


def test_acceptance_starts_from_the_published_figure_for_the_workloads_kind(reference):
    found = {
        kind: lengths(reference, drafter=DSPARK, k=7, workload=kind) for kind in ("chat", "code", "ours")
    }
    for kind in ("chat", "code"):
        published = 1 + geometric(SHIPPED[DSPARK]["acceptance"][kind], 7).sum()
        assert np.median(found[kind]) == pytest.approx(published, rel=0.03)
    assert np.median(found["chat"]) < np.median(found["ours"]) < np.median(found["code"])
    assert np.log(found["ours"]).std() > np.log(found["chat"]).std()
    assert np.corrcoef(found["chat"], lengths(reference, drafter=EAGLE, k=3, workload="chat"))[0, 1] > 0.5
    assert lengths(reference, drafter=DSPARK, k=1, alpha=0.3) == pytest.approx(1.3)


def test_a_head_without_figures_starts_from_its_familys_with_more_doubt(reference, tmp_path):
    def entry(name, target, alpha):
        figures = f"acceptance = {{ chat = {alpha} }}\nacceptance_k = 1\n"
        return f'[drafter."{name}"]\nmethod = "medusa"\ntargets = ["{target}"]\n{figures}'

    entries = entry("a/x", "Qwen3-4B", 0.9) + entry("b/y", "Qwen2.5-7B", 0.5) + entry("c/z", "Phi-4", 0.1)
    mine = with_entries(reference, toml(tmp_path, entries))
    case = {"method": "medusa", "k": 1, "workload": "chat"}
    heir, own = lengths(mine, **case) - 1, lengths(mine, **case, model="Qwen2.5-7B") - 1
    assert np.median(heir) == pytest.approx(0.75, abs=0.01)  # the mean of the logits
    assert np.median(own) == pytest.approx(0.5, abs=0.01)
    assert np.log(heir / (1 - heir)).std() > 1.1 * np.log(own / (1 - own)).std()
    for stranger in ({"model": "Llama-3.1-8B"}, {"workload": "random"}):
        assert (lengths(mine, **case | stranger) == lengths(reference, **case | stranger)).all()
    with pytest.warns(BayesSDWarning, match="not published.* family of models: .*Qwen3.8-27B MTP"):
        Fit(reference).predict(**PLACE | {"model": "Qwen3.5-9B"}, method="mtp", k=2, rps=0.5)


def test_a_family_foretells_a_drafter_that_was_left_out(shared):
    found, predicted = families(published_lengths(shared / "data/tables")), Predicted({})

    def scored(**options):
        draws, truth = map(np.array, zip(*held_out_drafters(found, predicted, **options), strict=True))
        lower, median, upper = np.quantile(draws, [0.05, 0.5, 0.95], axis=1)
        return np.median(np.abs(median / truth - 1)), ((lower < truth) & (truth < upper)).mean()

    error, coverage = scored(told=True)
    assert error < scored(told=True, uses_family=False)[0] and coverage > 0.85


def test_only_size_chooses_between_drafters_without_figures(reference, tmp_path):
    def fit_with(*sizes):
        text = "".join(MINE.replace("head", f"head{n}") + f"params_b = {b}\n" for n, b in enumerate(sizes))
        return Fit(with_entries(reference, toml(tmp_path, text)))

    asked = PLACE | {"drafter": ["us/head0", "us/head1"], "k": 3, "rps": 2}
    table = fit_with(0.4, 0.4).recommend(**asked, slo="latency_p95<9s", draws=100).candidates
    assert len(table[table.k > 0].drop_duplicates(["risk_s", "latency_p95_s_upper"])) == 1
    for sizes, smaller in (((0.4, 0.41), "us/head0"), ((0.41, 0.4), "us/head1")):
        assert fit_with(*sizes).recommend(**asked, draws=100).best.drafter == smaller
    # Which is truly faster is as open as before.
    assert fit_with(0.4, 0.41).compare(**asked).table.p_best.iloc[0] == pytest.approx(0.5, abs=0.1)
    assert set(fit_with(0.4, 0.41).next(**asked, tolerance=1, draws=500).runs.drafter) == set(
        asked["drafter"]
    )


HYBRID = {"model": "Qwen/Qwen3.8-27B-FP8", "method": "mtp", "k": 3, "input_tokens": 2000, "alpha": 0.8}


def test_prefix_hits_are_in_doubt_only_where_the_cache_shrinks_much(reference):
    def lost(**case):
        return lost_share(Draws(reference), setup_of(reference, **{"prefix_hit_rate": 0.8} | case))

    assert lost(method="eagle3", k=3).mean() < 0.005
    assert not lost(**HYBRID, prefix_hit_rate=0).any()
    assert 0.03 < lost(**HYBRID).mean() < lost(**HYBRID | {"k": 6}).mean()
    assert np.median(lost(**HYBRID)) == 0
    with pytest.warns(BayesSDWarning, match="losing most of the prefix hits"):
        Fit(reference).predict(**PLACE | HYBRID, prefix_hit_rate=0.8, concurrency=8)


def test_hits_that_runs_had_with_the_drafter_are_not_in_doubt():
    mtp = Speculator("mtp", ks=(1, 3))
    posterior = known_posterior(Server(HYBRID["model"], speculators=(mtp,), columns={"prefix_hit_rate": 0.8}))
    variables = {name: each for name, each in posterior.variables.items() if name != "kv_tokens"}
    posterior = replace(posterior, variables=variables)  # a known fit's cache is endless
    at_3, at_6 = (lost_share(Draws(posterior), setup_of(posterior, **HYBRID | {"k": k})) for k in (3, 6))
    assert not at_3.any() and at_6.any()


@pytest.mark.parametrize(("name", "least"), [("prefix-cache-shrinks", 3), ("hybrid-speedup", 4)])
def test_measured_speedups_of_a_hybrid_are_inside_their_bands(shared, reference, name, least):
    cases = pd.read_csv(shared / f"cases/answers/{name}.csv")
    bands = Fit(reference).predict(cases, metric="speedup")
    assert cases.measured_speedup.between(bands.lower, bands.upper).sum() >= least


def test_random_prompts_do_not_get_the_published_figure(reference):
    with pytest.warns(BayesSDWarning, match="no figure for random prompts"):
        Fit(reference).predict(**PLACE, drafter=DSPARK, k=3, workload="random-1024in-256out", rps=0.5)


def test_a_label_gives_its_kind_only_if_it_names_one():
    labels = ["ShareGPT_V3", "mt-bench", "gsm8k", "Coding agent", "chat and code", "decode", ""]
    assert list(map(kind_of, labels)) == ["chat", "chat", "math", "code", "", "", ""]


def test_acceptance_holds_up_to_the_drafters_training_context(reference):
    def kept(drafter, tokens):
        short, long = (lengths(reference, drafter=drafter, k=3, input_tokens=n) for n in (1000, tokens))
        return long.mean() / short.mean()

    assert kept(DSPARK, 4096) == 1 and kept(DSPARK, 8192) < 0.95 and kept(EAGLE, 4096) < 0.95


def test_measured_drafters_come_first_and_overrule_what_was_published():
    posterior = known_posterior(Server(speculators=(Speculator("eagle3", drafter=EAGLE, alpha=0.3),)))
    answer = Fit(posterior).recommend(rps=0.5, draws=100)
    assert tried(answer) == {("eagle3", EAGLE)} and DSPARK in " ".join(answer.details)
    assert "Published" not in repr(answer)
    assert lengths(posterior, k=1) == pytest.approx(1.3, abs=0.01)
    assert tried(Fit(posterior).recommend(rps=0.5, draws=100, drafter=DSPARK)) == {("dspark", DSPARK)}


def test_a_model_that_was_measured_without_speculation_gets_the_catalogues_drafters():
    fit = known_fit(Server(speculators=()))
    assert {method for method, _ in tried(fit.recommend(rps=0.5, draws=100))} == {
        "eagle3",
        "dflash",
        "dspark",
    }
    plan = fit.plan(pd.DataFrame({"hour": [0, 1], "rps": [0.5, 1]}), method="dspark", k=3, draws=100)
    assert DSPARK in plan.command and "Published:" in " ".join(plan.warnings)


def test_a_users_drafter_comes_before_the_shipped_ones(reference, tmp_path):
    mine = with_entries(reference, toml(tmp_path, MINE + "acceptance = { mixed = 0.9 }\nacceptance_k = 1"))
    assert setup_of(mine, method="eagle3", k=1).drafter.name == "us/head"
    assert np.median(lengths(mine, method="eagle3", k=1)) == pytest.approx(1.9, abs=0.01)


def test_a_measured_drafter_keeps_its_size(tmp_path):
    posterior = known_posterior(Server(speculators=(Speculator("eagle3", drafter="us/head"),)))
    with pytest.raises(InputError, match="measured eagle3 us/head at another size"):
        with_entries(posterior, toml(tmp_path, MINE + "params_b = 3"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[drafter."a/b"]\nmethod = "eagle3"', "needs targets"),
        ('[drafter."a/b"]\nmethod = "EAGLE3"\ntargets = ["x"]', "method must be a method in lower case"),
        ('[drafter."a/b"]\nmethod = "eagle3"\ntargets = "x"', "targets must be a list"),
        (MINE + "acceptance = { chat = 0.7 }", "needs acceptance_k"),
        (MINE + "acceptance = { chat = 2.6 }\nacceptance_k = 3", "between 0 and 1"),
        (MINE + "acceptance = { poems = 0.5 }\nacceptance_k = 3", "chat, code, math, qa or mixed"),
        (MINE + "acceptance = {}\nacceptance_k = 100000", "from 1 to 64"),
        (MINE + "vllm_from = 0.2", "a release in quotes"),
        (MINE + "native = true", "a native head"),
    ],
)
def test_a_bad_entry_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_catalogue(toml(tmp_path, text))

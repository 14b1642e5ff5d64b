import pandas as pd
import pytest

from bayes_sd.catalogue import load_catalogue
from bayes_sd.errors import InputError
from bayes_sd.readers.fill import blanks
from bayes_sd.readers.model_config import read_model_config

# Shapes of published models, by their names in the catalogue.
CONFIGS = {
    "Llama-3.1-8B": {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
    | {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256},
    "gpt-oss-20b": {"hidden_size": 2880, "num_hidden_layers": 24, "num_attention_heads": 64, "head_dim": 64}
    | {"num_key_value_heads": 8, "intermediate_size": 2880, "vocab_size": 201088, "num_local_experts": 32}
    | {"num_experts_per_tok": 4, "layer_types": ["sliding_attention", "full_attention"] * 12},
    "DeepSeek-V3": {"hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128}
    | {"intermediate_size": 18432, "moe_intermediate_size": 2048, "vocab_size": 129280}
    | {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "first_k_dense_replace": 3}
    | {
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
    "Qwen3.5-9B": {
        "text_config": {
            "hidden_size": 4096,
            "num_hidden_layers": 32,
            "num_attention_heads": 16,
            "head_dim": 256,
        }
        | {
            "num_key_value_heads": 4,
            "intermediate_size": 12288,
            "vocab_size": 248320,
            "attn_output_gate": True,
        }
        | {"full_attention_interval": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    },
}


def test_fit_says_which_options_are_missing_and_import_leaves_blanks(read, save, result):
    path = save("a.json", result)
    with pytest.raises(InputError, match=r"a\.json.*--set method=NAME\n.*--set hardware=H100$"):
        read(path, complete=True)
    runs = read(path)
    assert runs.loc[0, ["hardware", "method"]].tolist() == ["", ""]
    assert runs["gpus"].isna().all()


def test_a_pattern_takes_columns_from_the_path(read, save, samples, tmp_path):
    save("Qwen3-8B/L4_k12/a.json", (samples / "guidellm.json").read_text())
    run = read(tmp_path, pattern="{model}/{hardware}_*{k}/*.json").iloc[0]
    assert run[["model", "params_b", "hardware", "k"]].tolist() == ["Qwen3-8B", 8.2, "L4", 12]


def test_the_most_specific_setting_wins(read, save, result, tmp_path):
    for folder in ("a", "b", "c-T4"):
        save(f"runs/{folder}/r.json", result)
    manifest = save(
        "m.toml",
        'hardware = "A10"\ngpus = 2\n[[runs]]\nfiles = "b"\nhardware = "H200"\n[[runs]]\nfiles = "z/*"',
    )
    runs = read(tmp_path / "runs", set={"hardware": "L4"}, manifest=manifest, pattern="c-{hardware}/")
    assert runs["hardware"].tolist() == ["L4", "H200", "T4"]
    assert runs["gpus"].tolist() == [2, 2, 2]
    assert "'z/*' matches no file" in runs.attrs["warnings"]
    assert "does not match" in runs.attrs["warnings"]


def test_a_setting_fills_blanks_and_says_when_it_was_not_applied(read):
    table = pd.DataFrame({"model": "Qwen3-8B", "hardware": ["H200", None], "latency_s": [1, 2]})
    runs = read(table, set={"Hardware": "L4"})
    assert runs["hardware"].tolist() == ["H200", "L4"]
    assert "row 0, column hardware: kept the file's own value" in runs.attrs["warnings"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"set": {"gpu": "H100"}}, "did you mean hardware"),
        ({"set": {"gpus": "two"}}, "--set: gpus must be a plain number"),
        ({"pattern": "k{k"}, "unbalanced braces"),
        ({"pattern": "k{k}/*.json"}, "does not match"),
        ({"manifest": "absent.toml"}, "cannot read absent.toml"),
        ({"set": {"model_config": "absent.json"}}, "cannot read .*absent.json"),
    ],
)
def test_a_bad_setting(read, samples, options, cause):
    with pytest.raises(InputError, match=cause):
        read(samples / "bench_draft_c4.json", **options)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_gives_the_published_size(save, name):
    sizes, published = read_model_config(save("config.json", CONFIGS[name])), load_catalogue().llm(name)
    assert sizes["params_b"] == pytest.approx(published.params_b, rel=0.01)
    assert sizes["kv_bytes_per_token"] == published.kv_bytes_per_token
    assert sizes.get("experts") == published.experts
    assert sizes.get("active_params_b", sizes["params_b"]) == pytest.approx(
        published.active_params_b, rel=0.2
    )


def test_an_unknown_model_is_sized_from_its_folder_or_a_named_config(read, save, result):
    config = save("house/config.json", CONFIGS["Llama-3.1-8B"])
    local = read(save("a.json", result | {"model_id": str(config.parent)}))
    named = read(save("b.json", result | {"model_id": "prod"}), set={"model_config": config})
    assert local["params_b"][0] == named["params_b"][0] == pytest.approx(8.03, abs=0.005)


def test_a_long_table_is_completed_once_for_each_kind_of_row(read, monkeypatch):
    calls = []
    apply_settings = blanks.apply_settings
    monkeypatch.setattr(blanks, "apply_settings", lambda *a, **k: calls.append(apply_settings(*a, **k)))
    table = pd.DataFrame({"k": [0, 3, 3] * 100, "hardware": [None, None, "L4"] * 100, "model": "Qwen3-8B"})
    table = table.assign(input_tokens=9, output_tokens=9, concurrency=1, latency_s=range(1, 301))
    runs = read(table.set_axis([7] * 300), set={"hardware": "H100", "method": "eagle"})
    assert len(calls) == 3
    assert runs["hardware"].tolist() == ["H100", "H100", "L4"] * 100
    assert runs["method"].tolist() == ["none", "eagle", "eagle"] * 100
    assert runs["latency_s"].tolist() == list(range(1, 301))
    assert "(and 99 more), column hardware: kept the file's own value" in runs.attrs["warnings"]


@pytest.mark.parametrize("blank", [None, "", "n/a", float("nan")])
def test_a_blank_setting_changes_nothing(read, samples, blank):
    runs = read(samples / "bench_draft_c4.json", set=dict.fromkeys(("model", "k", "model_config"), blank))
    assert runs[["model", "k"]].to_numpy().tolist() == [["HuggingFaceTB/SmolLM2-360M-Instruct", 3]]
    assert "kept the file's own" not in runs.attrs["warnings"]

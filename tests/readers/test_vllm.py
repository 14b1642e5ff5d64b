import json

import pandas as pd
import pytest

from bayes_sd.errors import InputError
from bayes_sd.files import DATA_DIR


def test_the_raw_cpu_runs_give_their_run_table(read, save):
    manifest = save(
        "manifest.toml",
        'hardware = "EPYC-1core"\nprecision = "bf16"\nengine = "vllm 0.32.0"\nworkload = "python-functions"\n'
        'method = "draft_model"\ndrafter = "HuggingFaceTB/SmolLM2-135M-Instruct"\noutput_tokens_sd = 0\n',
    )
    runs = read(DATA_DIR / "cpu-runs/raw", manifest=manifest, pattern="{sweep}-c*.json", complete=True)
    expected = pd.read_csv(DATA_DIR / "cpu-runs/runs.csv").sort_values(["sweep", "concurrency"])
    runs = runs.sort_values(["sweep", "concurrency"])
    for column in expected:
        if column == "acceptance_by_position":
            ours, theirs = (" ".join(table[column].fillna("")).split() for table in (runs, expected))
            assert list(map(float, ours)) == pytest.approx(list(map(float, theirs)), abs=1e-4)
        elif expected[column].dtype == "str":
            assert runs[column].tolist() == expected[column].fillna("").tolist(), column
        else:
            assert runs[column].tolist() == pytest.approx(expected[column].tolist(), rel=1e-5, nan_ok=True), (
                column
            )


def test_tpot_is_per_token_and_acceptance_is_not_the_percentage(read, save, result):
    run = read(save("a.json", result)).iloc[0]
    assert result["mean_itl_ms"] > 2 * result["mean_tpot_ms"]
    assert run["tpot_s"] == result["mean_tpot_ms"] / 1000
    assert run["acceptance_length"] == pytest.approx(1 + 3 * result["spec_decode_acceptance_rate"] / 100)
    assert run[["k", "arrivals", "concurrency"]].tolist() == [3, "closed", 4]
    assert pd.isna(run["alpha"])


@pytest.mark.parametrize("also_without", [(), ("latencies",), ("latencies", "itls")])
def test_latency_is_recovered_when_it_was_not_saved(read, save, samples, also_without):
    whole = json.loads((samples / "bench_ngram_c4_detailed.json").read_text())
    kept = {key: value for key, value in whole.items() if "e2el" not in key and key not in also_without}
    run = read(save("a.json", kept)).iloc[0]
    assert run["latency_s"] == pytest.approx(whole["mean_e2el_ms"] / 1000, rel=1e-4)
    if "itls" not in also_without:
        assert run["latency_p99_s"] == pytest.approx(whole["p99_e2el_ms"] / 1000, rel=1e-4)


def test_steps_without_a_draft_are_counted(read, samples):
    runs = read(samples / "bench_ngram_c4_detailed.json")
    steps = sum(map(len, json.loads((samples / "bench_ngram_c4_detailed.json").read_text())["itls"]))
    assert runs["drafted_share"][0] == pytest.approx(runs["drafts"][0] / steps, rel=0.05)
    assert "overstates tokens per step" in runs.attrs["warnings"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"request_rate": 2.5}, {"arrivals": "poisson", "rps": 2.5, "concurrency": 4}),
        ({"request_rate": 2, "burstiness": float("inf")}, {"arrivals": "constant"}),
        ({"request_rate": 2, "burstiness": 0.5}, {"arrivals": "poisson", "burstiness": 0.5}),
        ({"max_concurrency": None, "num_prompts": 50}, {"arrivals": "closed", "concurrency": 50}),
        ({"gpu": "L4", "tp": "2", "method": "EAGLE"}, {"hardware": "L4", "gpus": 2, "method": "eagle"}),
    ],
)
def test_load_and_metadata(read, save, result, changes, expected):
    assert read(save("a.json", result | changes)).loc[0, list(expected)].to_dict() == expected


def test_no_drafts_means_no_speculation_only_if_tokens_came_singly(read, save, samples, result):
    assert read(samples / "bench_nosd_c4.json", set={"method": "eagle"}).loc[0, ["k", "method"]].tolist() == [
        0,
        "none",
    ]
    unreachable = {key: value for key, value in result.items() if not key.startswith("spec_")}
    with pytest.raises(InputError, match="--set k="):
        read(save("a.json", unreachable), set={"hardware": "L4"}, complete=True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"completed": 0, "failed": 8, "mean_e2el_ms": 0.0}, "all 8 requests failed"),
        ({"ramp_up_strategy": "linear"}, "ramped"),
        ({"mean_ttft_ms": "soon"}, "mean_ttft_ms should be a number"),
        ({"mean_ttft_ms": -5}, "ttft_s: -0.005 is negative"),
    ],
)
def test_an_unusable_run_is_refused(read, save, result, changes, cause):
    with pytest.raises(InputError, match=f"a.json.*{cause}"):
        read(save("a.json", result | changes))


def test_a_partly_failed_run_is_flagged(read, save, result):
    runs = read(save("a.json", result | {"completed": 6, "failed": 2}))
    assert runs.loc[0, ["requests", "failed"]].tolist() == [6, 2]
    assert "2 of 8 requests failed" in runs.attrs["warnings"]


def test_appended_runs_survive_a_failed_one_and_an_interrupted_write(read, save, result):
    lines = [json.dumps(result | {"max_concurrency": n}) for n in (1, 2, 3, 4)]
    lines[1] = json.dumps(result | {"completed": 0, "failed": 8})
    lines[2] = lines[2][:200]
    runs = read(save("a.json", "\n".join(lines)))
    assert runs["concurrency"].tolist() == [1, 4]
    assert ["run 2" in runs.attrs["skipped"][0], "line 3" in runs.attrs["skipped"][1]] == [True, True]


@pytest.mark.parametrize("source", ["exp", "exp/summary.csv", "exp/*/summary.json", "exp/**/run=*.json"])
def test_a_sweep_counts_each_run_once(read, save, result, tmp_path, source):
    overrides = {
        "nested": {"speculative_config": {"method": "draft_model", "num_speculative_tokens": 3}},
        "dotted": {"speculative-config.method": "eagle3", "tensor-parallel-size": 2},
    }
    everything = []
    for name, override in overrides.items():
        folder = f"exp/SERVE--{name}-BENCH--max_concurrency=4"
        runs = [
            result | override | {"run_number": n, "mean_e2el_ms": 4600 + len(everything) + n} for n in (0, 1)
        ]
        for run in runs:
            save(f"{folder}/run={run['run_number']}.json", run)
        save(f"{folder}/summary.json", runs)
        save(f"{folder}/warmup.json", result | {"mean_e2el_ms": 9000})
        save(f"{folder}/run=2.failure.json", {"error": "server died", "serve_overrides": override})
        everything += runs
    pd.DataFrame.from_records(everything).to_csv(tmp_path / "exp/summary.csv")

    runs = read(tmp_path / source, set={"hardware": "L4"}, complete=True).sort_values("latency_s")
    assert runs["latency_s"].tolist() == [4.6, 4.601, 4.602, 4.603]
    assert runs["method"].tolist() == ["draft_model", "draft_model", "eagle3", "eagle3"]
    assert runs["gpus"].tolist() == [1, 1, 2, 2]
    assert runs["sweep"].nunique() == (1 if source.endswith(".csv") else 2)


@pytest.mark.parametrize("heading", [str.upper, lambda name: name.replace("_", " ").title() + " "])
@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}])
def test_a_summary_saved_again_by_a_spreadsheet_gives_the_same_run(read, save, result, heading, style):
    expected = read(save("run.json", result)).drop(columns="source")
    text = pd.DataFrame([result]).rename(columns=heading).to_csv(**style)
    pd.testing.assert_frame_equal(read(save("summary.csv", text)).drop(columns="source"), expected)


def test_a_summary_with_no_rows_is_named(read, save, result):
    with pytest.raises(InputError, match=r"summary\.csv: there are no runs in it"):
        read(save("summary.csv", ",".join(result)))

"""SGLang, AIPerf and inference-perf, and every public sample."""

import json
import re

import pytest

from bayes_sd.errors import InputError

SGLANG = {
    "backend": "vllm",
    "request_rate": float("inf"),
    "max_concurrency": 8,
    "random_input_len": 1024,
    "duration": 20.0,
    "completed": 80,
    "total_input_tokens": 40_000,
    "total_output_tokens": 8_000,
    "request_throughput": 4.0,
    "mean_e2e_latency_ms": 1900.0,
    "mean_ttft_ms": 118.0,
    "mean_tpot_ms": 18.0,
    "mean_itl_ms": 47.0,
    "concurrency": 7.6,
    "accept_length": 2.6,
    "server_info": {
        "model_path": "Qwen/Qwen3-8B",
        "api_key": "not-for-output",
        "tp_size": 2,
        "speculative_algorithm": "EAGLE3",
        "speculative_num_steps": 3,
        "speculative_num_draft_tokens": 16,
    },
}
AIPERF = {
    "request_count": {"unit": "requests", "avg": 90},
    "request_latency": {"unit": "sec", "avg": 2.0, "p95": 3.0},
    "time_to_first_token": {"unit": "us", "avg": 20_000},
    "inter_token_latency": {"unit": "ms", "avg": 20},
    "inter_chunk_latency": {"unit": "ms", "avg": 50},
    "input_sequence_length": {"avg": 500},
    "output_sequence_length": {"avg": 100},
    "output_token_count": {"avg": 30},
    "spec_decode_acceptance_length": {"avg": 2.7},
    "spec_decode_token_weighted_acceptance_length": {"avg": 2.5},
    "spec_decode_draft_acceptance_rate": {"avg": 50},
    "warmup_metrics": {"request_latency": {"unit": "sec", "avg": 9}},
    "input_config": {
        "models": {"items": [{"name": "Qwen/Qwen3-8B"}]},
        "phases": [
            {"kind": "warmup", "type": "concurrency", "concurrency": 1},
            {"kind": "profiling", "type": "gamma", "rate": 4, "smoothness": 0.5},
        ],
    },
}
STAGE = {
    "load_summary": {"requested_rate": 100, "achieved_rate": 99, "concurrency": 4},
    "successes": {
        "count": 100,
        "latency": {
            "request_latency": {"mean": 2.0, "median": 1.9},
            "time_to_first_token": {"mean": 0.1},
            "time_per_output_token": {"mean": 0.0191},
            "normalized_time_per_output_token": {"mean": 0.02},
        },
        "throughput": {"requests_per_sec": 1.9},
        "prompt_tokens": {"mean": 200},
        "output_len": {"mean": 101},
    },
    "failures": {"count": 0},
}


def holds(runs, **expected):
    assert runs.loc[0, list(expected)].to_dict() == pytest.approx(expected)


def test_sglang(read, save):
    baseline = SGLANG | {"accept_length": None, "request_rate": 2}
    baseline["server_info"] = SGLANG["server_info"] | {"speculative_algorithm": None}
    runs = read(
        save("a.jsonl", "\n".join(map(json.dumps, [SGLANG, baseline, SGLANG | {"request_rate": "trace"}])))
    )
    holds(runs, latency_s=1.9, tpot_s=0.018, input_tokens=500, concurrency=8, gpus=2, acceptance_length=2.6)
    assert runs[["method", "k", "arrivals"]].to_numpy().tolist() == [
        ["eagle3", 3, "closed"],
        ["none", 0, "poisson"],
    ]
    assert "since the server started" in runs.attrs["warnings"]
    assert "run 3: a replayed trace" in runs.attrs["skipped"][0]
    assert "not-for-output" not in runs.to_csv() + runs.attrs["warnings"]


def test_aiperf(read, save):
    runs = read(save("a.json", AIPERF))
    holds(
        runs, latency_s=2, latency_p95_s=3, ttft_s=0.02, tpot_s=0.02, output_tokens=100, acceptance_length=2.5
    )
    holds(runs, model="Qwen/Qwen3-8B", arrivals="poisson", rps=4, burstiness=0.5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"request_latency": {"unit": "fortnights", "avg": 1}}, "unknown unit"),
        ({"request_count": None, "error_request_count": {"avg": 90}}, "all 90 requests failed"),
        ({"input_config": {"phases": [{"kind": "profiling"}] * 2}}, "pool 2 phases"),
    ],
)
def test_aiperf_refusals(read, save, changes, cause):
    with pytest.raises(InputError, match=cause):
        read(save("a.json", AIPERF | changes))


def test_an_inference_perf_folder(read, save, tmp_path):
    save("stage_0_lifecycle_metrics.json", STAGE)
    save("summary_lifecycle_metrics.json", STAGE | {"load_summary": {"count": 100}})
    save("config.yaml", "server:\n  model_name: Qwen/Qwen3-8B\n")
    runs = read(tmp_path)
    assert len(runs) == 1
    holds(runs, model="Qwen/Qwen3-8B", arrivals="closed", concurrency=4, achieved_rps=1.9, tpot_s=0.0191)


def test_inference_perf_tpot_per_event_is_replaced(read, save):
    runs = read(save("a.json", json.dumps(STAGE).replace("0.0191", "0.0095")))
    holds(runs, tpot_s=0.019)
    assert "not per token" in runs.attrs["warnings"]


def test_every_public_sample_gives_its_listed_values(read, shared):
    listed = re.findall(
        r"^\| `(\S+)` \| ([\d.]+)(?: \(d\))? \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|$",
        (shared / "samples/README.md").read_text(),
        re.MULTILINE,
    )
    folder = shared / "samples/public"
    assert {folder / name for name, *_ in listed} == set(folder.glob("*/*"))
    for name, *values in listed:
        run = read(folder / name).loc[0, ["latency_s", "achieved_rps", "input_tokens", "output_tokens"]]
        assert run.tolist() == pytest.approx(list(map(float, values)), rel=1e-5), name


@pytest.mark.parametrize(
    ("folder", "runs", "skipped"),
    [
        ("public/aiperf-2025.10", 1, 0),
        ("public/aiperf-2025.11", 1, 0),
        ("public/guidellm-0.3", 11, 0),
        ("public/guidellm-0.5", 1, 9),
        ("public/inference-perf-2025.11", 1, 0),
        ("recorded", 12, 2),
    ],
)
def test_a_sample_folder_counts_each_run_once(read, shared, folder, runs, skipped):
    table = read(shared / "samples" / folder)
    assert (len(table), len(table.attrs["skipped"])) == (runs, skipped)


@pytest.mark.parametrize(("shared", "concurrency"), [(False, 4), (True, 8)])
def test_sglang_load_is_divided_among_copies_of_the_model(read, save, shared, concurrency):
    info = SGLANG["server_info"] | {"dp_size": 2, "enable_dp_attention": shared}
    assert read(save("a.jsonl", SGLANG | {"server_info": info}))["concurrency"].tolist() == [concurrency]

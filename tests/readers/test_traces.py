"""Logs of requests. All of them are invented here."""

import json

import numpy as np
import pandas as pd
import pytest

from bayes_sd import InputError
from bayes_sd.readers.traffic import request_files as files
from bayes_sd.readers.traffic.trace import read_trace

pytestmark = pytest.mark.filterwarnings("error")

# Each has prompts of 100, 1,200 and 500 tokens and outputs of 10, 20 and 60, at 0, 2 and 5 seconds.
SAME_REQUESTS = {
    "ours": "time_s,input_tokens,output_tokens\n0,100,10\n2,1200,20\n5,500,60",
    "azure 2023": "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:00:00.9799600,100,10\n"
    "2023-11-16 18:00:02.9799600,1200,20\n2023-11-16 18:00:05.9799600,500,60",
    "azure 2024": "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-10 00:00:00+00:00,100,10\n"
    "2024-05-10 00:00:02.000000+00:00,1200,20\n2024-05-10 00:00:05.000000+00:00,500,60",
    "burstgpt": "Timestamp,Model,Request tokens,Response tokens,Total tokens\n"
    "5,A,100,10,110\n7,A,1200,20,1220\n10,A,500,60,560",
    "mooncake": '{"timestamp": 0, "input_length": 100, "output_length": 10, "hash_ids": [0]}\n'
    '{"timestamp": 2000, "input_length": 1200, "output_length": 20, "hash_ids": [1, 2, 3]}\n'
    '{"timestamp": 5000, "input_length": 500, "output_length": 60, "hash_ids": [4]}\n',
    "api answers": json.dumps(
        [
            {
                "created": 1_780_000_000 + second,
                "usage": {"prompt_tokens": prompt, "completion_tokens": output},
            }
            for second, prompt, output in ((0, 100, 10), (2, 1200, 20), (5, 500, 60))
        ],
        indent=1,
    ),
    "detailed": '{"request_rate": 0.5, "input_lens": [100, 1200, 500], "output_lens": [10, 20, 60], '
    '"start_times": [900, 902, 905]}',
    "german": "Log\n\nTime (ms);Prompt Tokens;Output Tokens\n0,0;100;10\n2.000,0;1.200;20\n5.000,0;500;60",
    "only thousands": "time_ms;input_tokens;output_tokens\n500;100;10\n2.500;1.200;20\n5.500;500;60",
    "newest first": "date,time,isl,osl\n2026-03-03,00:00:03,500,60\n2026-03-03,00:00:00,1200,20\n"
    "2026-03-02,23:59:58,100,10",
}


def check_is_the_same(trace):
    requests = trace.requests
    assert (requests.prompts.tolist(), requests.outputs.tolist()) == ([100, 1200, 500], [10, 20, 60])
    assert requests.times.seconds - requests.times.seconds[0] == pytest.approx([0, 2, 5])
    assert trace.peak_rps == 0.4 and not requests.notes


@pytest.mark.parametrize("form", SAME_REQUESTS)
def test_forms_of_one_log(save, form):
    check_is_the_same(read_trace(save("log", SAME_REQUESTS[form])))


@pytest.mark.parametrize("form", ["ours", "azure 2023", "azure 2024", "burstgpt", "mooncake", "detailed"])
def test_a_large_file_is_read_as_a_small_one(save, monkeypatch, form):
    monkeypatch.setattr(files, "MAX_ROWS", 0)
    monkeypatch.setattr(files, "_ROWS_AT_ONCE", 2)
    check_is_the_same(read_trace(save("log", SAME_REQUESTS[form])))


def test_a_dataframe_a_workbook_and_parquet(tmp_path):
    times = pd.Timestamp("2026-03-02") + pd.to_timedelta([0, 2, 5], unit="s")
    frame = pd.DataFrame({"input_tokens": [100, 1200, 500], "output_tokens": [10, 20, 60]}, times)
    frame.rename_axis("time").to_excel(tmp_path / "log.xlsx")
    frame.rename_axis("time").to_parquet(tmp_path / "log.parquet")
    for log in (frame, tmp_path / "log.xlsx", tmp_path / "log.parquet"):
        check_is_the_same(read_trace(log))


def log_of(seconds, prompts=100, outputs=10, **more):
    return pd.DataFrame({"time_s": seconds, "input_tokens": prompts, "output_tokens": outputs, **more})


def test_the_shape_of_prompts_is_that_of_their_uncached_part():
    log = log_of(range(100), 1000, [10] * 80 + [110] * 20, cached_tokens=[900] * 80 + [None] * 20)
    assert read_trace(log).lengths({}) == {
        **{"input_tokens": 1000, "input_tokens_sd": 0, "prefix_hit_rate": 0.72},
        **{"input_tokens_shape": "0.3571 3.571 3.571 3.571", "output_tokens": 30, "output_tokens_sd": 40},
        "output_tokens_shape": "0.3333 3.667 3.667 3.667",
    }
    assert read_trace(log).lengths({"prefix_hit_rate": 0})["input_tokens_shape"] == "1 1 1 1"
    assert "input_tokens_shape" not in read_trace(log).lengths({"prefix_hit_rate": [0, 0.5]})


@pytest.mark.parametrize("block", [16, 512])
def test_hash_ids_give_hits_up_to_the_first_miss(block):
    ids = [[1, 2, 3], [1, 2, 4, 5], [9, 2, 3], [1, 2, 3], []]
    prompts = [3 * block, 4 * block - 5, 3 * block - 1, 3 * block, 7]
    for cells in (ids, list(map(str, ids))):
        requests = read_trace(log_of(range(5), prompts, hash_ids=cells)).requests
        assert requests.cached.tolist() == [0, 2 * block, 0, 3 * block - 1, 0]
        assert "need a router" in requests.notes[0]


def test_a_cache_forgets_after_much_traffic_and_some_time():
    def last_hit(seconds, others):
        ids = [[0, 1], *([2 * n, 2 * n + 1] for n in range(1, others + 1)), [0, 1]]
        return read_trace(log_of(np.linspace(0, seconds, len(ids)), 1024, hash_ids=ids)).requests.cached[-1]

    assert [last_hit(3600, 10), last_hit(60, 600), last_hit(3600, 600)] == [1023, 1023, 0]


def test_hash_ids_that_fit_no_block_are_not_used():
    requests = read_trace(log_of(range(3), [100, 9000, 50], hash_ids=[[1] * 30, [1], [1] * 9])).requests
    assert requests.cached is None and "no size of block" in requests.notes[0]


def gamma_times(rps, shape, count, seed=0):
    return np.cumsum(np.random.default_rng(seed).gamma(shape, 1 / rps / shape, count))


@pytest.mark.parametrize("shape", [0.2, 0.5, 1])
def test_burstiness_is_recovered_through_a_drifting_rate_and_an_outage(shape):
    seconds = gamma_times(10, shape, 20_000) ** 1.3
    seconds[15_000:] += 3000
    assert read_trace(log_of(seconds)).burstiness == pytest.approx(shape, rel=0.15)


def test_poisson_arrivals_are_not_taken_for_bursts_or_surges():
    for seed in range(20):
        seconds = gamma_times(5, 1, 100 * (seed + 1), seed)
        for rounded in (seconds, np.floor(seconds), np.floor(seconds / 3) * 3):
            trace = read_trace(log_of(rounded))
            assert trace.burstiness == 1 and not trace.unsteadiness(trace.whole_profile({}))


def test_the_curve_follows_the_rate_and_keeps_every_request():
    quiet, busy = gamma_times(1, 1, 3600), gamma_times(4, 1, 14_400)
    trace = read_trace(log_of(np.append(quiet, quiet[-1] + busy)))
    edges, rps, *_ = trace.curve
    assert rps @ np.diff(edges) == pytest.approx(18_000) and np.median(np.diff(edges)) == 300
    assert rps[:11] == pytest.approx([1] * 11, rel=0.2) and trace.peak_rps == pytest.approx(4, rel=0.08)


def test_a_surge_and_a_heavier_stretch_are_pointed_out():
    seconds = np.append(np.arange(0, 3600, 0.5), np.linspace(1000, 1004, 200))
    trace = read_trace(log_of(seconds, np.where(seconds > 3300, 3000, 100)))
    surge, heavier = trace.unsteadiness(trace.whole_profile({}))
    assert "surges of up to 26 requests/s" in surge and "prompts are 9.0 times" in heavier


def test_several_logs_are_a_mix():
    chat, batch = log_of(np.arange(300), 100, cached_tokens=50), log_of(np.arange(0, 300, 3) + 7000, 500)
    trace = read_trace([chat, batch])
    assert trace.peak_rps == 1.33
    assert [trace.lengths({})[name] for name in ("input_tokens", "prefix_hit_rate")] == [200, 0.188]
    dated = [log.assign(time_s=log.time_s + 1_780_000_000) for log in (chat, batch)]
    assert np.ptp(read_trace(dated).requests.times.seconds) == 7297


def test_what_is_left_out_is_said(save, samples):
    trace = read_trace(save("log.csv", "timestamp,input_tokens,output_tokens\n0,10,5\n40,30,0\n90,,2"))
    failed, unit = trace.requests.notes
    assert "2 of 3 requests have no prompt or no output, first in row 3" in failed
    assert "minutes or seconds, or parts of one" in unit and trace.curve is None
    assert trace.lengths({})["input_tokens"] == 10
    # A closed loop's times were set by the server.
    closed = read_trace(samples / "bench_ngram_c4_detailed.json")
    assert closed.peak_rps is None and closed.lengths({})["output_tokens"] == 32


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("time,rps\n1,2", "needs a column input_tokens.*It has time, rps"),
        ("isl,osl\n", "no request"),
        ("isl,osl\n5,6\n5,many", "row 3, column osl: 'many' is not a whole number"),
        ("isl,osl\n-5,6", "row 2, column isl: '-5'"),
        ("isl,osl,cached_tokens\n5,6,7", "more than the whole prompt"),
        ("isl,osl,isl\n5,6,7", "isl"),
        ("time_s,isl,osl\n1,5,6\n,5,6", "row 3, column time_s.*time"),
        ("time,isl,osl\n2020-01-01,5,6\n2026-01-01,5,6", "past the limit of 370"),
        ('{"isl": 5, "osl": 6}\n{"isl": [5], "osl": {}}\n{"isl": 5, "os', "line 3: the JSON is cut off"),
        ('{"isl": 5, "osl": 6}\n{"isl": true, "osl": 6}', "record 2, column isl"),
        ('{"isl": 5, "osl": 6, "hash_ids": [[1]]}', "not a list of block ids"),
        ('{"isl": 5, "osl": 6}\n7', "record 2: not a JSON object"),
        ('{"total_input_tokens": 5}', "--save-detailed"),
        ('{"input_lens": [5], "output_lens": []}', "differ in length"),
        (b"\x1f\x8b\x08", "damaged or cut off"),
    ],
)
def test_bad_logs(save, content, cause):
    with pytest.raises(InputError, match=cause):
        read_trace(save("log", content))


@pytest.mark.parametrize(
    ("limit", "form", "cause"),
    [
        ("MAX_BYTES", "ours", "over the limit"),
        ("MAX_REQUESTS", "ours", "limit of 2 requests"),
        ("MAX_REQUESTS", "mooncake", "limit of 2 requests"),
        ("MAX_HASH_IDS", "mooncake", "limit of 2 hash ids"),
    ],
)
def test_the_limits_hold(save, monkeypatch, limit, form, cause):
    monkeypatch.setattr(files, "MAX_ROWS", 0)
    monkeypatch.setattr(files, limit, 2)
    with pytest.raises(InputError, match=cause):
        read_trace(save("log", SAME_REQUESTS[form]))

"""Slips planted in invented runs: each is named, and what it would have taught is not learned."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import bayes_sd
from bayes_sd.cli import main
from bayes_sd.model.findings import finding
from bayes_sd.prediction.finding_text import on_one_screen
from bayes_sd.result import Fit
from tests.fitting.tables import problem_of
from tests.known import Server, known_posterior

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")

SERVER = {"model": "Qwen/Qwen3-8B", "hardware": "H100", "input_tokens": 400, "output_tokens": 200}
C1, C2 = 1.5, 0.02


def run(batch, *, closed=True, slower=1.0, **columns):
    latency, ttft = slower * (C1 + C2 * batch), slower * (0.03 + 0.001 * batch)
    load = {"arrivals": "closed", "concurrency": batch}
    load = load if closed else {"arrivals": "constant", "rps": batch / latency}
    times = {"latency_s": latency, "ttft_s": ttft, "ttft_p50_s": 0.9 * ttft, "achieved_rps": batch / latency}
    return SERVER | {"k": 0, "requests": 100 * batch, "sweep": "a"} | load | times | columns


def sweep(batches=(1, 2, 4, 8, 16, 32), **columns):
    return [run(batch, **columns) for batch in batches]


def stalled(row, wait=0.6):
    latency = row["latency_s"] + wait
    rate = row["achieved_rps"] * (row["latency_s"] / latency if row["arrivals"] == "closed" else 1)
    return row | {"latency_s": latency, "ttft_s": row["ttft_s"] + wait, "achieved_rps": rate}


def found_in(runs):
    return [(one.cause, one.rows) for one in problem_of(runs, "weak").findings]


@pytest.mark.parametrize("closed", [True, False])
def test_sound_runs_are_not_flagged(closed):
    assert found_in(sweep(closed=closed) + sweep(closed=closed, slower=1.08, sweep="b")) == []


@pytest.mark.parametrize("closed", [True, False])
def test_a_stall_is_taken_out_and_shows_no_cap(closed):
    problem = problem_of([stalled(run(4, closed=closed)), *sweep((2, 8), closed=closed)], "weak")
    assert [(one.cause, one.rows) for one in problem.findings] == [("warm-up stall", [0])]
    assert not problem.screened.at_cap.any()
    assert problem.screened.latency[0] == pytest.approx(C1 + 4 * C2, rel=0.01)


def test_a_queue_behind_a_stated_cap_is_no_stall():
    assert found_in([run(1, max_num_seqs=6), stalled(run(8, max_num_seqs=6))]) == []


@pytest.mark.parametrize("timed", [True, False])
def test_a_client_s_limit_is_not_the_server_s(timed):
    limited = [run(12, closed=False, rps=rps) for rps in (10, 14, 20)]
    runs = pd.DataFrame(sweep((2, 6, 12), closed=False) + limited)
    problem = problem_of(runs if timed else runs.drop(columns="requests"), "weak")
    (one,) = problem.findings
    assert (one.cause, one.rows) == ("client limit", [3, 4, 5])
    assert one.figures["most_rps"] == pytest.approx(12 / (C1 + 12 * C2))
    assert (problem.screened.status == "used").all()


@pytest.mark.parametrize("requests", [3200, np.nan])
def test_a_closed_loop_whose_clients_never_all_got_through(requests):
    assert found_in([*sweep(), run(32, concurrency=128, requests=requests)]) == [("client limit", [6])]


def test_a_loop_that_may_have_been_short_is_not_blamed_on_the_client():
    assert found_in([*sweep(), run(64, concurrency=128, requests=np.nan)]) == []


def test_a_server_that_falls_behind_is_not_blamed_on_the_client():
    queued = run(32, closed=False, rps=25, latency_s=45.0, ttft_s=42.8, ttft_p50_s=42.0)
    assert found_in([*sweep(closed=False), queued]) == []


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"hardware": "L4"}, "too fast"),
        ({"model": "Qwen/Qwen3-32B"}, "too fast"),
        ({"slower": 1e-3}, "too fast"),
        ({"model": "meta-llama/Llama-3.3-70B-Instruct", "slower": 8}, "too large"),
        ({"model": "openai/gpt-oss-120b", "hardware": "L4", "gpus": 4, "slower": 0.5}, "unusually fast"),
        ({"slower": 10}, "too slow"),
        ({"slower": 1000}, "too slow"),
    ],
)
def test_a_wrong_label_or_unit(columns, cause):
    assert [name for name, _ in found_in(sweep(**columns))] == [cause]


def test_speculation_may_beat_the_read_of_the_weights():
    assert found_in(sweep(slower=0.35, method="eagle3", k=4, acceptance_length=3.6)) == []
    assert found_in(sweep((1, 2), slower=0.35)) == [("too fast", [0, 1])]


@pytest.mark.parametrize("second", ["a", "b"], ids=["unlabelled", "another start"])
def test_two_speeds(second):
    assert found_in(sweep(slower=1.6, sweep=second) + sweep()) == [("two speeds", list(range(6)))]


def test_many_findings_fit_on_a_screen():
    sources = [f"runs.csv row {number}" for number in range(2, 1002)]
    many = [finding("too slow", f"server {at}", range(at, 1000, 50), {"usual": 9}) for at in range(50)]
    messages = on_one_screen(many, sources)
    assert len(messages) == 3 and "47 more" in messages[-1] and max(map(len, messages)) < 400
    (named,) = on_one_screen([finding("too slow", "{x}", [0, 1, 2, 7], {"usual": 9})], sources)
    assert "runs.csv rows 2-4, 9" in named and "{x}" in named


def warned(question):
    with warnings.catch_warnings(record=True, action="always") as caught:
        question()
    return " ".join(str(warning.message) for warning in caught)


@pytest.fixture(scope="module")
def doubtful():
    posterior = known_posterior(Server(speculators=()), Server(hardware="H200", speculators=()), doubt=0.02)
    label = next(iter(posterior.measured_range["deployments"]))
    return Fit(replace(posterior, findings=[finding("too slow", label, [0, 1], {"usual": 9})]))


def test_every_answer_that_rests_on_the_runs_says_so(doubtful):
    traffic = pd.DataFrame({"hour": [0, 1], "rps": [2, 5]})
    for hardware, rests in (("H100", True), ("B200", True), ("H200", False)):
        for question in (doubtful.predict, doubtful.recommend, doubtful.next):
            said = warned(lambda: question(hardware=hardware, rps=3))  # noqa: B023
            assert ("9 times as slow" in said) == rests
        assert ("9 times as slow" in str(doubtful.plan(traffic, hardware=hardware).warnings)) == rests
    assert str(doubtful.compare(hardware=["H100", "H200"], rps=3).warnings).count("9 times as slow") == 1


def test_findings_are_saved_and_summarised(doubtful, tmp_path):
    doubtful.save(path := tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(bayes_sd.load(path).findings, doubtful.findings)
    assert "2 flagged" in CliRunner().invoke(main, ["summary", str(path)]).stdout
    (one,) = json.loads(CliRunner().invoke(main, ["summary", str(path), "--format=json"]).stdout)["findings"]
    assert (one["cause"], one["rows"]) == ("too slow", [0, 1])


@pytest.mark.slow
def test_a_fit_names_what_it_cannot_follow_and_keeps_a_wrong_label_to_itself():
    sound = sweep() + sweep((1, 3, 6, 12, 24), sweep="b") + sweep((2, 5, 10, 20), sweep="c")
    odd_run = run(7, sweep="b", latency_s=1.6 * (C1 + 7 * C2), achieved_rps=np.nan)
    odd_ttft = run(3, sweep="c", ttft_s=0.004, ttft_p50_s=0.004)
    odd_start = [run(9, sweep="d", slower=1.45)]
    runs = pd.DataFrame([odd_run, odd_ttft, *odd_start, *sweep((1, 4, 16), hardware="L4"), *sound])
    fit = bayes_sd.fit(runs, draws=100, progress=False)
    assert dict(zip(fit.findings.cause, fit.findings.rows, strict=True)) == {
        "odd run": [0],
        "odd TTFT": [1],
        "odd server start": [2],
        "too fast": [3, 4, 5],
    }
    # An L4 at this speed would make the L40S, with three times its bandwidth, quicker than an H100.
    assert fit.predict(hardware="L40S", concurrency=1)["median"][0] > 2 * C1

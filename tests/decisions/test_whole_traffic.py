"""A chance is for the traffic that was given: its surges, its heavy hours and its longest requests."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayes_sd.model.findings import CLIENT_LIMIT, finding
from bayes_sd.readers.traffic.trace import read_trace
from bayes_sd.result import Fit
from tests.known import Server, known_fit, known_posterior

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")

PLAIN = {"k": 0, "draws": 200}


@pytest.fixture(scope="module")
def fit():
    return known_fit(Server(speculators=()), doubt=0.03, noise=0.01)


def stretch(start, seconds, rps, prompt=2000, output=200, **columns):
    """Simulated Poisson arrivals."""
    rng = np.random.default_rng([start, seconds])
    times = np.sort(start + rng.uniform(0, seconds, round(rps * seconds)))
    return pd.DataFrame({"time_s": times, "input_tokens": prompt, "output_tokens": output, **columns})


def log_of(*stretches):
    return pd.concat(stretches).sort_values("time_s", ignore_index=True)


def lengths(*counts_and_prompts):
    counts, prompts = zip(*counts_and_prompts, strict=True)
    return pd.DataFrame({"input_tokens": np.repeat(prompts, counts), "output_tokens": 200})


@pytest.mark.parametrize("tick", [1e-3, 1, 60])
def test_steady_traffic_is_one_level_on_any_clock(tick):
    log = stretch(0, 3000, 20)
    assert read_trace(log.assign(time_s=log.time_s // tick * tick + 0.5)).whole_profile({}).is_steady


def test_requests_that_share_a_time_every_ten_minutes_are_batches(fit):
    log = pd.DataFrame({"time_s": np.repeat(np.arange(10) * 600 + 0.5, 200), "input_tokens": 2000})
    answer = fit.recommend(trace=log.assign(output_tokens=200), slo="ttft_p95<2s", replicas="auto", **PLAIN)
    # Their prefills take 8 s.
    assert 4 <= answer.best.replicas <= 7 and any("sent at once" in each for each in answer.warnings)


def test_requests_beside_a_heavy_stretch_keep_their_own_lengths():
    profile = read_trace(log_of(stretch(0, 900, 3, 500), stretch(900, 900, 3, 5000))).whole_profile({})
    prompts = np.array([mix["input_tokens"] for mix in profile.mixes])[profile.mix] * profile.longer[:, 0]
    assert profile.share[prompts < 700].sum() == pytest.approx(0.5, abs=0.03)


def test_the_levels_hold_every_request_of_every_period():
    trace = read_trace(log_of(stretch(0, 7200, 1), stretch(4000, 20, 45)))
    profile = trace.profile({}, np.array([[0, 3600], [3600, 7200]]), np.ones(2))
    assert np.bincount(profile.period, profile.share) == pytest.approx([1, 1])
    surging = profile.surge_rps > 20
    assert set(profile.period[surging]) == {1}
    assert profile.share[surging].sum() == pytest.approx(900 / 4500, abs=0.05)


def test_a_surge_counts_by_its_share_of_the_requests(fit):
    """It brings 2% of them, so it decides the p99 and not the p95."""
    log = log_of(stretch(0, 7200, 2), stretch(3000, 3, 100))
    p95, p99 = (
        fit.recommend(trace=log, slo=f"ttft_p{level}<1s", replicas="auto", **PLAIN).best for level in (95, 99)
    )
    # The prefills of half the surge, at 40 ms each, take about 6 s. The surge and the SLO allow 2.5 s.
    assert p95.replicas == 1 and 3 <= p99.replicas <= 6


def test_a_short_surge_needs_less_than_its_rate_would_for_ever(fit):
    log, asked = log_of(stretch(0, 1800, 0.5), stretch(900, 5, 100)), {"slo": "latency_p95<15s"} | PLAIN
    needed = fit.recommend(trace=log, replicas="auto", **asked).best.replicas
    lasting = fit.recommend(rps=100, input_tokens=2000, output_tokens=200, replicas="auto", **asked).best
    assert 1 < needed <= lasting.replicas / 2


def test_predict_and_recommend_agree_on_a_surge(fit):
    log = log_of(stretch(0, 1800, 0.5), stretch(900, 10, 50))
    predicted = fit.predict(trace=log, k=0, metric="ttft_p95")["median"].item()
    row = fit.recommend(trace=log, k=0, slo="ttft_p95<1s").nearest_miss
    assert predicted == pytest.approx(row.ttft_p95_s_median) and predicted > 5
    assert float(fit.simulate(trace=log, k=0, metric="ttft_p95").median()) == pytest.approx(predicted, 0.01)
    assert any("surges of up to" in each for each in fit.recommend(trace=log, rps=1, **PLAIN).warnings)


@pytest.mark.parametrize(
    ("light", "heavy"),
    [
        ({"prompt": 400}, {"prompt": 8000}),
        ({"cached_tokens": 7600}, {"cached_tokens": 0}),
        ({}, {"output": 900}),
    ],
    ids=["prompts", "hits", "outputs"],
)
def test_each_hour_gets_the_replicas_that_it_would_get_alone(fit, light, heavy):
    usual, asked = {"prompt": 8000} if "cached_tokens" in light else {}, {"slo": "latency<12s"} | PLAIN
    hours = [stretch(3600 * at, 3600, 10, **usual | each) for at, each in enumerate([light, heavy, light])]
    plan = fit.plan(trace=log_of(*hours), **asked)
    alone = [fit.recommend(trace=hour, replicas="auto", **asked).best.replicas for hour in hours[:2]]
    assert plan.hours.replicas.tolist() == [*alone, alone[0]] and alone[0] < alone[1]
    assert plan.hours.input_tokens.tolist() == [hour.input_tokens[0] for hour in hours]
    assert plan.best.p_slo >= 0.95


def test_an_hour_without_requests_gets_the_fewest_replicas(fit):
    plan = fit.plan(trace=log_of(stretch(0, 3500, 1), stretch(7300, 3000, 1)), min_replicas=0, **PLAIN)
    assert plan.hours.replicas.tolist() == [1, 0, 1]


def test_a_plan_names_the_slo_that_its_heaviest_hour_can_reach(fit):
    log = log_of(stretch(0, 3600, 1, 400), stretch(3600, 3600, 0.1, 20_000))
    plan = fit.plan(trace=log, slo="ttft<200ms", **PLAIN)
    assert plan.best is None and plan.limited_by == "ttft"
    assert fit.plan(trace=log, slo=plan.reachable_slo, **PLAIN).best is not None


def test_rejected_requests_use_up_a_percentile(fit):
    """The model's context is 40,960 tokens."""
    asked = {"trace": lengths((970, 1000), (30, 50_000)), "rps": 0.1} | PLAIN
    answer = fit.recommend(slo="latency_p95<60s", **asked)
    assert answer.best is not None and any("30 of the requests (3%)" in each for each in answer.warnings)
    for slo in ("latency_p99<60s", "latency<60s", None):
        answer = fit.recommend(slo=slo, **asked)
        assert answer.best is None and answer.limited_by == "context" and "30 of the" in answer.decision
    curve = pd.DataFrame({"hour": [0, 1], "rps": 0.1})
    assert fit.plan(curve, trace=asked["trace"], **PLAIN).limited_by == "context"
    with pytest.warns(UserWarning, match="30 of the requests"):
        fit.predict(trace=asked["trace"], rps=0.1, k=0)


def test_a_limit_on_length_rejects_only_if_the_user_set_it():
    fit = known_fit(Server(speculators=(), columns={"max_model_len": 2048}))
    asked = {"trace": lengths((900, 500), (100, 6000)), "rps": 0.1} | PLAIN
    assert "2048" not in fit.recommend(**asked).command
    assert re.search(
        "100 of the.*--max-model-len of 2,048", fit.recommend(max_model_len=2048, **asked).decision
    )


def test_nothing_is_promised_above_a_clients_limit():
    posterior = known_posterior(Server(speculators=()), doubt=0.03)
    (label,) = posterior.measured_range["deployments"]
    held = finding(CLIENT_LIMIT, label, [0], {"least_rps": 6, "most_rps": 6})
    fit = Fit(replace(posterior, findings=[held], runs=posterior.runs.assign(achieved_rps=6.0)))
    assert Fit(posterior).recommend(rps=15, **PLAIN).best is not None
    for load in ({"rps": 15}, {"concurrency": 64}):
        answer = fit.recommend(**load, **PLAIN)
        assert answer.best is None and answer.limited_by == "client limit" and answer.max_safe_rps <= 6
    assert fit.recommend(rps=15, replicas="auto", **PLAIN).best.replicas == 3
    assert fit.plan(pd.DataFrame({"hour": [0, 1], "rps": [5, 15]}), **PLAIN).hours.replicas.tolist() == [1, 3]


def test_hits_taken_from_the_runs_are_stated():
    fit = known_fit(Server(speculators=(), columns={"prefix_hit_rate": 0.8}))
    assert any(
        "serve 80%" in each and "--prefix-hit-rate" in each for each in fit.recommend(rps=1, k=0).warnings
    )
    assert not fit.recommend(rps=1, prefix_hit_rate=0.8, k=0).warnings

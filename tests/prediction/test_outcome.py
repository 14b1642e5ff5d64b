"""Predictions at known costs, against closed forms and the simulator, and their properties under doubt."""

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import brentq

from bayes_sd.prediction.outcome import TIME_METRICS
from tests import simulator
from tests.known import COSTS, Server, Speculator, known_fit
from tests.simulator import Engine, Requests, Traffic

pytestmark = pytest.mark.filterwarnings("ignore:Extrapolating")

RATES = np.linspace(0.05, 16, 16)
LOADS = {
    "closed": {"concurrency": [2, 5, 12, 23, 24, 26, 40, 100]},
    "constant": {"arrivals": "constant", "rps": RATES},
    "poisson": {"rps": RATES},
    "bursty": {"burstiness": 0.2, "rps": RATES},
}


@pytest.fixture(scope="module")
def exact():
    return known_fit(Server(batch_cap=2048))


@pytest.fixture(scope="module")
def doubtful():
    return known_fit(Server(batch_cap=24), doubt=0.15, noise=0.03, output_tokens_sd=100.0)


def median(fit, **case):
    return fit.predict(**case)["median"].to_numpy()


def line(fit, k):
    """C1 and C2, from a closed loop."""
    one, two = median(fit, k=k, concurrency=[1, 2])
    return 2 * one - two, two - one


def test_a_closed_loop_is_the_straight_law(exact):
    c1 = COSTS["c1_prefill"] + 255 * COSTS["c1_verify"]
    c2 = 512 * COSTS["c2_prompt"] + 255 * (COSTS["c2_decode"] + 640 * COSTS["c2_context"])
    # The prompt's attention adds a little to its cost.
    assert median(exact, k=0, concurrency=[1, 7, 100]) == pytest.approx(
        c1 + np.array([1, 7, 100]) * c2, 0.005
    )


@pytest.mark.parametrize("k", [0, 3])
@pytest.mark.parametrize(("arrivals", "own_share"), [("constant", 0), ("poisson", 1)])
def test_open_loops_follow_littles_law(exact, k, arrivals, own_share):
    c1, c2 = line(exact, k)
    rates = np.array([0.1, 0.5, 0.85]) / c2
    latency = median(exact, k=k, arrivals=arrivals, rps=rates)
    prefill = 512 * COSTS["c2_prompt"]
    found_waiting = own_share * rates * prefill**2 / (2 * (1 - rates * prefill))  # Pollaczek and Khinchine
    beyond_the_line = latency * (1 - rates * c2) - (c1 + own_share * c2)
    # The prompt's attention adds a little to its prefill.
    assert beyond_the_line == pytest.approx(found_waiting, rel=0.1, abs=1e-6)
    assert median(exact, k=k, arrivals=arrivals, rps=rates, metric="batch") == pytest.approx(rates * latency)


def test_speedup_crosses_one_at_the_break_even_rate(exact):
    (c1_off, c2_off), (c1_on, c2_on) = line(exact, 0), line(exact, 4)
    even = (c1_off - c1_on) / (c1_off * c2_on - c1_on * c2_off)
    before, at, after = median(
        exact, k=4, arrivals="constant", rps=even * np.array([0.9, 1, 1.1]), metric="speedup"
    )
    assert before > at == pytest.approx(1) and after < 1


def test_a_mixture_of_experts_solves_its_fixed_point():
    fit, rate, k = known_fit(Server(model="openai/gpt-oss-120b", hardware="H200", batch_cap=2048)), 4.0, 2
    dense = known_fit(Server(model="openai/gpt-oss-120b", hardware="H200", costs={"c1_expert": 0.0}))
    (c1, c2), per_round = line(dense, k), 1 + 0.7 + 0.49
    rounds = 255 / per_round + (0.7 + 2 * 0.49) / per_round**2

    def law(latency):
        batch = rate * latency + 1
        return c1 + batch * c2 + rounds * COSTS["c1_expert"] * (1 - (1 - 4 / 128) ** (batch * (k + 1)))

    expected = brentq(lambda latency: law(latency) - latency, 0.1, 100)
    assert expected > 1.3 * (c1 + c2) / (1 - rate * c2)
    assert median(fit, k=k, rps=rate).item() == pytest.approx(expected, rel=0.005)


def test_capacity_is_the_throughput_at_the_tightest_cap(exact):
    c1, c2 = line(exact, 0)
    for limit, batch in [({"max_num_seqs": 8}, 8), ({"concurrency": 20}, 20)]:
        assert median(exact, k=0, metric="capacity", **limit).item() == pytest.approx(
            batch / (c1 + batch * c2)
        )


def test_a_full_cache_is_a_cap_that_also_repeats_some_prefills(exact):
    by_cache, by_scheduler = (
        median(exact, k=0, metric="capacity", **limit).item()
        for limit in ({"kv_cache_tokens": 6400}, {"max_num_seqs": 10})
    )
    assert 0.95 * by_scheduler < by_cache < by_scheduler


def test_clients_beyond_the_cap_only_wait(exact):
    latency, tpot = (
        median(exact, k=0, max_num_seqs=8, concurrency=[8, 24], metric=metric)
        for metric in ("latency", "tpot")
    )
    assert latency[1] == pytest.approx(3 * latency[0]) and tpot[1] == pytest.approx(tpot[0])


@pytest.mark.parametrize("metric", ["latency", "latency_p50", "ttft_p95", "tpot"])
def test_past_capacity_a_draw_is_infinite_and_is_counted(doubtful, metric):
    capacity = doubtful.simulate(k=2, metric="capacity").to_numpy()[0]
    rate = float(np.quantile(capacity, 0.3))
    assert (np.isinf(doubtful.simulate(k=2, rps=rate, metric=metric)[0]) == (capacity <= rate)).all()
    band = doubtful.predict(k=2, rps=rate, metric=metric).iloc[0]
    assert band.p_overload == pytest.approx(0.3, abs=0.001)
    assert np.isfinite(band["median"]) and band.upper == np.inf


@pytest.mark.parametrize("load", LOADS)
def test_percentiles_are_ordered_in_every_draw(doubtful, load):
    found = {name: doubtful.simulate(k=4, metric=name, **LOADS[load]).to_numpy() for name in TIME_METRICS}
    assert all((values > 0).all() for values in found.values())
    for timing in ("latency", "ttft", "tpot"):
        assert (
            np.diff(np.minimum([found[f"{timing}_p{p}"] for p in (50, 90, 95, 99)], 1e99), axis=0) >= 0
        ).all()
    for suffix in ("", "_p50", "_p95", "_p99"):
        assert (found["ttft" + suffix] <= found["latency" + suffix]).all()
    # A new run's TTFT has noise of its own.
    latency, ttft, tpot = (
        doubtful.simulate(k=4, metric=name, new_run=False, **LOADS[load])
        for name in ("latency", "ttft", "tpot")
    )
    assert np.allclose(latency, ttft + 255 * tpot)


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("metric", ["latency", "latency_p95", "ttft", "batch"])
def test_more_load_is_never_better_in_any_draw(doubtful, load, metric):
    values = doubtful.simulate(k=4, metric=metric, **LOADS[load]).to_numpy()
    assert (values[1:] >= 0.995 * values[:-1]).all()


def test_steadier_arrivals_and_better_drafts_are_quicker(doubtful):
    by_arrivals = [
        median(doubtful, k=2, rps=10, **kind).item()
        for kind in ({"arrivals": "constant"}, {}, {"burstiness": 0.3})
    ]
    assert by_arrivals[0] < by_arrivals[1] < by_arrivals[2]
    assert (np.diff(median(doubtful, k=2, rps=4, alpha=[0.2, 0.5, 0.9])) < 0).all()


def test_random_acceptance_and_uneven_lengths_widen_the_tail(exact):
    def tail(**case):
        case |= {"k": 6, "concurrency": 1}
        return (median(exact, metric="latency_p95", **case) / median(exact, **case)).item()

    assert tail(alpha=1.0) < 1.03 < tail(alpha=0.7) < tail(alpha=0.7, output_tokens_sd=128)


@pytest.mark.parametrize("batch_cap", [12, 256])
@pytest.mark.parametrize("burstiness", [1.0, 0.25])
def test_the_mechanisms_alone_come_close_to_the_simulator(batch_cap, burstiness):
    engine, requests = Engine(batch_cap=batch_cap), Requests(1024, 150, output_cv=0.4, k=3)
    costs = {"c1_prefill": 0.02, "c2_prompt": 3e-5 / 1.05, "c2_decode": 6e-5, "c2_context": 4e-8}
    drafting = Speculator(costs={"c1_round": 6e-4, "c1_draft": 9e-4, "c2_round": 1.5e-5, "c2_draft": 4.5e-5})
    fit, rng = (
        known_fit(Server(costs=costs, speculators=(drafting,), batch_cap=batch_cap)),
        np.random.default_rng(0),
    )
    traffic = Traffic("poisson", 0.6 * simulator.capacity(engine, requests, rng), burstiness)
    run = simulator.simulate(engine, requests, traffic, 20_000, rng, steady=True)
    case = {
        "k": 3,
        "input_tokens": 1024,
        "output_tokens": 150,
        "output_tokens_sd": 60,
        "burstiness": burstiness,
    }
    case["rps"] = run["achieved_rps"]  # the rate in the part of the run that was kept
    # Bursts of long prompts are the hardest case: uncalibrated, TPOT's p95 is a quarter too low there.
    tolerances = {
        "latency": 0.12,
        "latency_p95": 0.2,
        "tpot": 0.15,
        "tpot_p95": 0.3,
        "ttft": 0.25,
        "ttft_p95": 0.3,
    }
    for metric, within in tolerances.items():
        assert median(fit, metric=metric, **case).item() == pytest.approx(run[f"{metric}_s"], rel=within), (
            metric
        )


def test_a_standard_deviation_alone_leaves_room_for_more_than_one_shape():
    case = {"k": 0, "concurrency": 1, "output_tokens": 200, "output_tokens_sd": 200}
    mean, p90 = (known_fit().predict(**case, metric=metric) for metric in ("latency", "latency_p90"))
    for lengths in (stats.expon(), stats.lognorm(np.log(2) ** 0.5, scale=0.5**0.5)):
        assert p90.lower.item() < lengths.ppf(0.9) * mean["median"].item() < p90.upper.item()

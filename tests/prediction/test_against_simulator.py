"""The scheduler's mechanisms at known costs, with no learned correction, against the separate simulator."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests import simulator
from tests.known import Server, Speculator, known_fit
from tests.simulator import Engine, Requests, Traffic

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")

# The simulator's, as the law names them.
COSTS = {"c1_prefill": 0.02, "c2_prompt": 3e-5 / 1.05, "c2_decode": 6e-5, "c2_context": 4e-8}
DRAFTING = Speculator(costs={"c1_round": 6e-4, "c1_draft": 9e-4, "c2_round": 1.5e-5, "c2_draft": 4.5e-5})
# The simulator's attention, as the law has it for Qwen3-8B.
ENGINE = Engine(prompt_token=3e-5 / 1.05, prompt_token_pair=1.1e-9)
UNEVEN = Requests(4000, 300, input_cv=0.5, output_cv=0.5, input_law="uniform", output_law="uniform")
TRAFFIC = {
    "uneven": (ENGINE, UNEVEN),
    "small budget": (replace(ENGINE, token_budget=1024), UNEVEN),
    "chat": (ENGINE, Requests(1000, 200, input_cv=1.0, output_cv=1.0, input_law="gamma", output_law="gamma")),
    "prefix hits": (ENGINE, replace(UNEVEN, prefix_share=0.8, input_tokens=10_000)),
    "drafting": (ENGINE, replace(UNEVEN, k=3)),
}
WITHIN = {
    "latency": 0.12,
    "latency_p95": 0.15,
    "ttft": 0.25,
    "ttft_p95": 0.3,
    "ttft_p99": 0.3,
    "tpot_p95": 0.25,
}


@cache
def fit_of(engine):
    budget = {"max_num_batched_tokens": engine.token_budget}
    return known_fit(Server(costs=COSTS, speculators=(DRAFTING,), concurrencies=(1, 4), columns=budget))


def predicted(engine, requests, metric, **load):
    columns = simulator.describe(engine, requests) | simulator.shapes(requests)
    case = {name: value for name, value in columns.items() if name != "engine"}
    return fit_of(engine).predict(metric=metric, **case, **load)["median"].item()


@pytest.mark.parametrize("used", [0.2, 0.6])
@pytest.mark.parametrize("name", TRAFFIC)
def test_random_arrivals(name, used):
    (engine, requests), rng = TRAFFIC[name], np.random.default_rng(0)
    rate = used * predicted(engine, requests, "capacity")
    run = simulator.simulate(engine, requests, Traffic("poisson", rate), 8000, rng, steady=True)
    rate = run["achieved_rps"]  # in the part of the run that was kept
    found = {metric: predicted(engine, requests, metric, rps=rate) / run[f"{metric}_s"] for metric in WITHIN}
    assert {metric: ratio for metric, ratio in found.items() if abs(ratio - 1) > WITHIN[metric]} == {}


@pytest.mark.parametrize(("prompt", "output"), [(2000, 32), (4000, 64), (16_000, 100)])
def test_short_answers_wait_for_the_prefills_that_they_found(prompt, output):
    requests, rng = replace(UNEVEN, input_tokens=prompt, output_tokens=output), np.random.default_rng(0)
    traffic = Traffic("poisson", 0.65 * predicted(ENGINE, requests, "capacity"))
    run = simulator.simulate(ENGINE, requests, traffic, 12_000, rng, steady=True)
    for metric, within in {"latency": 0.06, "latency_p95": 0.12, "ttft": 0.2}.items():
        found = predicted(ENGINE, requests, metric, rps=run["achieved_rps"])
        assert found == pytest.approx(run[f"{metric}_s"], rel=within), metric


def test_a_full_cache_turns_speculation_into_a_loss():
    """The drafter takes part of the cache, so fewer requests run at once."""
    engine = replace(ENGINE, cache_tokens=60_000, drafter_cache_tokens=30_000)
    ours, truth = [], []
    for k in (0, 3):
        requests = Requests(2000, 300, output_cv=0.3, k=k, acceptance=(0.3,))
        ours.append(predicted(engine, requests, "capacity", alpha=0.3))
        truth.append(simulator.capacity(engine, requests, np.random.default_rng(0)))
    assert ours == pytest.approx(truth, rel=0.08)
    assert ours[1] < 0.9 * ours[0] and truth[1] < 0.9 * truth[0]


def test_a_small_token_budget_limits_the_capacity_without_a_batch_cap():
    engine, requests = replace(ENGINE, token_budget=256), Requests(4000, 100)
    truth = simulator.capacity(engine, requests, np.random.default_rng(0), count=1000)
    small, usual = (predicted(each, requests, "capacity") for each in (engine, ENGINE))
    assert small == pytest.approx(truth, rel=0.08) and small < 0.6 * usual

import numpy as np
import pandas as pd
import pytest

from bayes_sd.catalogue import load_catalogue
from bayes_sd.model.batch_cap import batch_cap, posterior_limits, prior_limits
from bayes_sd.model.findings import SATURATED, SET_ASIDE, USED
from bayes_sd.model.priors import default_priors
from bayes_sd.model.setups import setups_of
from bayes_sd.runs import validate_runs
from bayes_sd.runs.columns import TIME_COLUMNS
from bayes_sd.screening.operating_points import screen
from tests import simulator
from tests.simulator import Engine, Requests, Traffic

RUN = {"model": "Qwen/Qwen3-8B", "hardware": "H100", "method": "none", "k": 0}
RUN |= {"input_tokens": 512, "output_tokens": 101}
REQUESTS = Requests(output_tokens=100, output_cv=0.3)
LATENCY_ONLY = [column for column in TIME_COLUMNS if column != "latency_s"]


def prepared(rows):
    runs = validate_runs(pd.DataFrame(rows))
    setups = setups_of(runs, load_catalogue(), default_priors())
    return setups, screen(runs, setups)


def screened(**columns):
    return prepared([RUN | columns])[1].iloc[0]


def sweep(arrivals, amounts, batch_cap=24, requests=REQUESTS, burstiness=1.0):
    engine, rng = Engine(batch_cap=batch_cap), np.random.default_rng(0)
    traffics = [Traffic(arrivals, amount, burstiness) for amount in amounts]
    return pd.DataFrame(
        simulator.simulate(engine, requests, each, int(40 + 25 * each.amount), rng) for each in traffics
    )


def cap_draws(setups, found):
    limits = posterior_limits(setups, found, default_priors(), np.random.default_rng(0), 2000)
    return batch_cap(setups[0], limits)


@pytest.mark.parametrize(
    ("load", "batch", "feedback"),
    [
        ({"arrivals": "closed", "concurrency": 8}, 8, 0),
        ({"arrivals": "closed", "concurrency": 8, "achieved_rps": 3.5}, 7, 0),
        ({"arrivals": "constant", "rps": 5}, 10, 1),
        ({"arrivals": "constant", "rps": 0.1}, 1, 0),
        ({"arrivals": "poisson", "rps": 5}, 11, 10 / 11),
    ],
)
def test_the_batch_follows_from_littles_law(load, batch, feedback):
    found = screened(latency_s=2.0, **load)
    assert (found.status, found.batch, found.feedback) == (USED, batch, pytest.approx(feedback, abs=1e-5))


@pytest.mark.parametrize(
    ("results", "reason"),
    [
        ({"ttft_s": 0.05}, "no latency"),
        ({"latency_s": 2, "requests": 80, "failed": 20}, "requests failed"),
        ({"latency_s": 2, "requests": 80, "unfinished": 20, "duration_s": 20}, "were unfinished"),
        ({"latency_s": 2, "requests": 20, "unfinished": 1, "duration_s": 5}, "less than three requests"),
        ({"latency_s": 20, "concurrency": 16}, "no achieved_rps"),
    ],
)
def test_a_run_is_set_aside_with_its_reason(results, reason):
    found = screened(arrivals="poisson", rps=5, **results)
    assert found.status == SET_ASIDE and reason in found.reason


def test_a_closed_loop_that_was_cut_off_gives_only_its_throughput():
    found = screened(arrivals="closed", concurrency=32, latency_s=4, ttft_s=0.3, requests=160, unfinished=32)
    assert found.status == USED and "cut off" in found.reason
    assert np.isnan(found.ttft) and not found.steady


@pytest.mark.parametrize(
    "columns",
    [("ttft_s", "tpot_s"), ("latency_p50_s", "latency_p95_s"), ("latency_p95_s",), ("achieved_rps",)],
)
def test_the_mean_latency_is_derived_from_other_results_within_its_doubt(columns):
    run = sweep("closed", [8]).iloc[0]
    load = {"arrivals": "closed", "concurrency": 8, "output_tokens": 100, "output_tokens_sd": 30}
    found = screened(**load, **run[list(columns)])
    assert found.latency == pytest.approx(run.latency_s, rel=0.03 + found.latency_sd)
    assert (found.latency_sd > 0) == (columns != ("ttft_s", "tpot_s"))


@pytest.mark.parametrize(
    ("arrivals", "amounts", "without"),
    [
        ("closed", [1, 8, 20, 36], []),
        ("closed", [1, 8, 20, 128], []),
        ("constant", [1, 5, 10, 25], []),
        ("poisson", [1, 5, 10, 25], []),
        ("constant", [1, 5, 10, 25], LATENCY_ONLY),
    ],
)
def test_a_queue_shows_the_cap_and_leaves_its_wait_out_of_the_law(arrivals, amounts, without):
    setups, found = prepared(sweep(arrivals, amounts).drop(columns=without, errors="ignore"))
    assert found.status.tolist() == [USED, USED, USED, SATURATED]
    assert found.latency.iloc[-1] == pytest.approx(sweep("closed", [24]).latency_s.item(), rel=0.1)
    assert np.median(cap_draws(setups, found)) == pytest.approx(24, rel=0.12)


def test_a_stated_cap_shows_a_queue_that_nothing_else_does():
    found = screened(arrivals="closed", concurrency=32, max_num_seqs=8, latency_s=4.0)
    assert (found.status, found.batch, found.latency) == (SATURATED, 8, 1)


@pytest.mark.parametrize("requests", [Requests(1024, 64), Requests(2048, 128, output_cv=0.5, k=3)])
@pytest.mark.parametrize(
    ("arrivals", "amounts", "burstiness"), [("closed", [1, 4, 16, 64], 1), ("poisson", [1, 3, 7], 0.2)]
)
def test_waiting_for_prefills_is_not_taken_for_a_cap(requests, arrivals, amounts, burstiness):
    assert (prepared(sweep(arrivals, amounts, 1024, requests, burstiness))[1].status == USED).all()


def test_a_batch_that_ran_freely_is_a_floor_for_the_cap():
    run = RUN | {
        "hardware": "A10G",
        "arrivals": "closed",
        "concurrency": 200,
        "latency_s": 9.0,
        "ttft_s": 0.2,
    }
    setups, found = prepared([run])
    before = batch_cap(
        setups[0], prior_limits(setups[0].deployment, default_priors(), np.random.default_rng(0), 2000)
    )
    assert np.median(before) < 100 and np.quantile(cap_draws(setups, found), 0.02) > 180


def test_a_drafter_and_longer_contexts_lower_the_cap():
    run = RUN | {"model": "Qwen/Qwen3-32B", "arrivals": "closed", "concurrency": 1, "latency_s": 3.0}
    drafting = {"method": "draft_model", "drafter": "Qwen/Qwen3-0.6B", "k": 3}
    setups, _ = prepared([run, run | drafting, run | {"input_tokens": 4096}, run | {"hardware": "L4"}])
    limits = prior_limits(setups[0].deployment, default_priors(), np.random.default_rng(0), 2000)
    plain, with_drafter, longer = (np.median(batch_cap(setup, limits)) for setup in setups[:3])
    assert longer < with_drafter < plain
    assert (
        prior_limits(setups[3].deployment, default_priors(), np.random.default_rng(0), 9).kv_tokens < 0
    ).all()


def test_runs_of_a_model_that_barely_fits_may_have_had_the_engines_own_share_of_memory():
    tight = RUN | {"model": "Qwen/Qwen3-32B", "hardware": "A100-80GB", "concurrency": 1, "latency_s": 4.0}
    unstated, raised, plain = (
        np.quantile(cap_draws(*prepared([tight | share])), [0.1, 0.9])
        for share in ({}, {"gpu_memory_utilization": 0.95}, {"gpu_memory_utilization": 0.9})
    )
    assert plain[0] < unstated[0] < 0.8 * raised[0] and plain[1] < unstated[1] < raised[1]


def test_a_pause_in_one_runs_p99_does_not_raise_its_mean():
    def means(*p99s):
        rows = [{"concurrency": at, "latency_p99_s": p99} for at, p99 in enumerate(p99s, start=1)]
        return prepared([RUN | {"latency_p50_s": 1.0} | row for row in rows])[1].latency.tolist()

    assert means(1.1, 1.1, 2.5) == pytest.approx([1] * 3, abs=0.01)
    log_normal = np.exp((np.log(2.5) / 2.326) ** 2 / 2)
    assert means(2.5, 2.5, 2.5) == pytest.approx([log_normal] * 3, rel=1e-3)

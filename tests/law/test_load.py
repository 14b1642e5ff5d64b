import numpy as np
import pytest

from bayes_sd.law import load
from bayes_sd.law.first_token import Delays, backlog, crowding, first_token


def test_evenly_spaced_requests_run_in_the_time_average_but_never_less_than_alone():
    assert load.batch_seen(np.array([0.2, 7.0]), 0.0).tolist() == [1.0, 7.0]


@pytest.mark.parametrize("in_flight", [0.1, 1.0, 20.0])
def test_the_batch_in_bursts_matches_counting_gamma_arrivals(in_flight):
    starts = np.cumsum(np.random.default_rng(0).gamma(0.25, 4, 200_000))
    # Requests that last `in_flight` mean gaps: the others running, averaged over a request's own life.
    moments = starts[:, None] + in_flight * np.linspace(0.05, 0.95, 10)
    running = np.searchsorted(starts, moments) - np.searchsorted(starts, moments - in_flight)
    assert load.batch_seen(in_flight, 4.0) == pytest.approx(running.mean(), rel=0.25)


@pytest.mark.parametrize("gaps", [0.0, 0.5, 1.0, 4.0])
def test_in_flight_at_inverts_batch_seen(gaps):
    batches = np.geomspace(1.2, 500, 20)
    assert load.batch_seen(load.in_flight_at(batches, gaps), gaps) == pytest.approx(batches, rel=1e-3)


def test_variability_by_kind_of_arrivals():
    arrivals = np.array(["closed", "constant", "poisson", "poisson"])
    assert load.variability(arrivals, np.array([np.nan, np.nan, np.nan, 0.25])).tolist() == [0, 0, 1, 4]


def test_prefills_collide_more_with_bursts_and_with_load():
    def queued(in_flight):
        costs = {"latency": 2.0, "c1_prefill": 0.02, "c2_prefill": 0.05, "rounds": 100, "chunks": 0.1}
        crowd = crowding(np.array([0.0, 1.0, 4.0]), in_flight / 101, 0.0)
        return first_token(
            np, **costs, batch=in_flight + 1, in_flight=in_flight, delays=Delays(1, 0, 1), crowd=crowd
        ).queue

    calm, busy = queued(4), queued(16)
    assert calm[0] == pytest.approx(0) == busy[0]
    assert 0 < calm[1] < calm[2] and (busy[1:] > calm[1:]).all()


@pytest.mark.parametrize("rate", [1.0, 4.0, 8.0])
def test_the_backlog_is_the_work_that_an_arrival_finds_in_a_queue_of_prefills(rate):
    rng, work, found = np.random.default_rng(0), 0.0, []
    for gap, prefill in zip(rng.exponential(1 / rate, 200_000), rng.gamma(4, 0.025, 200_000), strict=True):
        found.append(work := max(work - gap, 0.0))
        work += prefill
    latency = 3.0  # with the backlog
    ours = backlog(np, latency - np.mean(found), rate * latency, 0.1, 1e6, bunching=1 + 1 / 4)
    assert ours == pytest.approx(np.mean(found), rel=0.03)


@pytest.mark.parametrize("in_flight", [0.5, 3.0, 20.0])
def test_evenly_spaced_requests_sit_through_as_many_prefills_as_counting_gives(in_flight):
    # Arrivals are one apart, and each request stays for about `in_flight` of those gaps.
    stays = in_flight * np.random.default_rng(0).uniform(0.5, 1.5, 100_000)
    counted = (1 + np.floor(stays)).mean()
    ours = load.batch_seen(in_flight, 0.0) + load.further_prompts(in_flight, 0.0)
    assert ours == pytest.approx(counted, abs=0.06)
    assert load.further_prompts(in_flight, 1.0) == 0

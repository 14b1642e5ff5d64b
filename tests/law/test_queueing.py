import math

import numpy as np
import pytest

from bayes_sd.law.load import batch_seen
from bayes_sd.law.queueing import Queue, queue


def queue_for(c1, c2, cap, rate, gaps=1.0, work=1.0):
    """For a server that takes c1 + n·c2 with n requests running."""
    batch = min(rate * (c1 + c2) / (1 - rate * c2) + 1, cap)
    values = (rate, batch, c1 + batch * c2, cap, cap / (c1 + cap * c2), c2, work)
    *arrays, work = (np.array([float(value)]) for value in values)
    return Queue(*(field.item() for field in queue(*arrays, gaps, work)))


def summed_chain(c1, c2, cap, rate):
    present = np.arange(20_000)
    running = np.minimum(present, cap)
    weights = np.cumprod([1.0, *(rate * (c1 + running[1:] * c2) / running[1:])])
    weights /= weights.sum()
    return Queue(weights @ running / rate, weights @ (present - running) / rate, weights[cap:].sum())


@pytest.mark.parametrize("cap", [1, 4, 24, 200])
@pytest.mark.parametrize("used", [0.3, 0.7, 0.9, 0.98])
def test_the_queue_matches_a_directly_summed_chain(cap, used):
    rate = used * cap / (1.5 + cap * 0.03)
    found, exact = queue_for(1.5, 0.03, cap, rate), summed_chain(1.5, 0.03, cap, rate)
    assert found.wait == pytest.approx(exact.wait, rel=1e-6, abs=1e-4)
    assert found.p_wait == pytest.approx(exact.p_wait, rel=1e-6, abs=1e-3)
    assert found.service == pytest.approx(exact.service, rel=0.02)


@pytest.mark.parametrize(("servers", "offered"), [(1, 0.5), (3, 2.4), (20, 18.0)])
def test_without_a_shared_cost_it_is_erlangs_queue(servers, offered):
    full = offered**servers / math.factorial(servers) * servers / (servers - offered)
    erlang_c = full / (full + sum(offered**n / math.factorial(n) for n in range(servers)))
    found = queue_for(2.0, 0.0, servers, offered / 2.0)
    assert found.p_wait == pytest.approx(erlang_c, rel=2e-3)
    assert found.wait == pytest.approx(erlang_c * 2.0 / (servers - offered), rel=2e-3)


def test_one_slot_with_fixed_work_is_pollaczek_khinchine():
    assert queue_for(1.0, 0.0, 1, 0.8, work=0.0).wait == pytest.approx(0.8 / (2 * 0.2), rel=2e-3)


def test_burstier_traffic_waits_longer():
    waits = [queue_for(1.5, 0.03, 24, 9.5, gaps, work=0.2).wait for gaps in (0.0, 1.0, 4.0, 10.0)]
    assert (np.diff(waits) > 0).all()


def test_a_poisson_request_meets_the_time_average_and_itself():
    c1, c2, rate = 1.5, 0.03, 20.0
    latency = summed_chain(c1, c2, 19_999, rate).service
    assert c1 + c2 * batch_seen(rate * latency, 1.0) == pytest.approx(latency)

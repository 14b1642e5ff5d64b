"""What measured percentiles teach, on simulated runs whose tails are made by hand."""

import numpy as np
import pandas as pd
import pytest

from bayes_sd.law import tails
from bayes_sd.law.first_token import FirstToken
from bayes_sd.law.tails import Spread
from bayes_sd.model.priors import default_priors
from bayes_sd.model.spread import SOURCES, Lengths, State, parts_of
from bayes_sd.model.spread_calibration import calibrate
from bayes_sd.runs.columns import RESULT_COLUMNS

PAUSES = list(SOURCES["latency"]).index("pauses")
UNCORRECTED = (0.0,) * len(SOURCES["latency"])


def state_of(latency, elasticity=0.2, burst=0.0):
    latency, even = np.asarray(latency, dtype=float), Spread(0.0)
    first = FirstToken(0.001, 0.001, 0.0, 0.0, 0.0)
    batch = np.full(len(latency), 8.0)
    return State(latency, first, batch, batch, elasticity, 0.0, 1.0, 0.0, Lengths(even, even, 0.0), burst)


def excess(state, corrections=UNCORRECTED):
    """Seconds from the mean latency to its p99."""
    return tails.upper_excess(list(parts_of("latency", state).values()), 99, corrections)


def calibrated(state, above, inherited=None):
    runs = pd.DataFrame({"latency_s": state.latency, "latency_p99_s": state.latency + above})
    runs, labels = runs.reindex(columns=RESULT_COLUMNS), np.full(len(runs), "ours")
    return calibrate(runs, state, labels, default_priors(), inherited or {})["latency_p99"]


def learned_excess(state, above):
    return excess(state, calibrated(state, above)["deployments"]["ours"][0])


def test_a_tail_of_fixed_length_is_not_taken_to_grow_with_the_requests():
    state = state_of(np.geomspace(0.2, 8, 30))
    above = np.hypot(0.04 * state.latency, 0.15)
    assert learned_excess(state, above) == pytest.approx(above, rel=0.1)


def test_pauses_grow_toward_capacity_and_are_not_added_to_an_opening_burst():
    calm, busy, closed = (
        parts_of("latency", state_of([1.0], *load))["pauses"].mean for load in ([0.0], [0.8], [0.8, 0.1])
    )
    # Seven of the eight in the batch are others.
    assert busy == pytest.approx(calm / (1 - 0.8 * 7 / 8) ** 2) and calm > 0 and closed == 0


@pytest.mark.parametrize(("runs", "least", "most"), [(1, 1, 1.5), (6, 10, 20)])
def test_one_long_tail_is_an_outlier_and_several_are_the_servers(runs, least, most):
    state = state_of([5.0] * runs)
    assert least < (learned_excess(state, 20 * excess(state)) / excess(state)).mean() < most

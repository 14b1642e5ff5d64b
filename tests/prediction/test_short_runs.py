"""How a benchmark's length changes what it measures, against the separate simulator."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from bayes_sd.model.priors import default_priors
from bayes_sd.runs import validate_runs
from bayes_sd.runs.extent import sending_seconds
from bayes_sd.validation.scores import predictive_draws
from tests import simulator
from tests.fitting.tables import short_fit
from tests.known import Server, known_posterior
from tests.prediction.test_against_simulator import COSTS, ENGINE, TRAFFIC
from tests.simulator import Requests, Traffic

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")


@cache
def posterior():
    usual = default_priors().median("ttft.burst")
    return known_posterior(Server(costs=COSTS, concurrencies=(1, 4), burst=usual))


def simulated(requests, traffic, count, repeats=1, **options):
    rng = np.random.default_rng(0)
    rows = [simulator.simulate(ENGINE, requests, traffic, count, rng, **options) for _ in range(repeats)]
    return validate_runs(pd.DataFrame(rows))


def predicted(runs, metric):
    return np.median(predictive_draws(posterior(), runs.assign(engine=""), metric), axis=1).mean()


@pytest.mark.parametrize(("name", "rate"), [("uneven", 3.2), ("chat", 12.0)])  # 60% of the capacity
def test_a_short_run_is_as_much_milder_than_a_long_one_as_the_simulator_shows(name, rate):
    requests, traffic = TRAFFIC[name][1], Traffic("poisson", rate)
    short, long = simulated(requests, traffic, 120, repeats=25), simulated(requests, traffic, 20_000)
    # The climb from an idle server spreads TPOT a little, which the model leaves out.
    for metric, within in {"latency": 0.06, "ttft_p99": 0.09, "tpot_p95": 0.14}.items():
        truth = short[f"{metric}_s"].mean() / long[f"{metric}_s"].item()
        assert truth + within < 1, "the run is too long to show anything"
        assert predicted(short, metric) / predicted(long, metric) == pytest.approx(truth, abs=within), metric


@pytest.mark.slow
def test_short_runs_predict_steady_traffic():
    requests = TRAFFIC["uneven"][1]
    runs = [simulated(requests, Traffic("poisson", rate), 100, repeats=4) for rate in (1, 2, 3, 3.6)]
    fit, steady = short_fit(pd.concat(runs, ignore_index=True), "weak"), Traffic("poisson", 3.0)
    truth = simulated(requests, steady, 20_000, steady=True)
    for metric in ("latency", "tpot_p95"):
        found = fit.predict(**simulator.describe(ENGINE, requests), rps=3.0, metric=metric)["median"].item()
        assert found == pytest.approx(truth[f"{metric}_s"].item(), rel=0.06), metric


def test_only_a_run_that_drained_has_an_end_to_its_load():
    runs = pd.DataFrame(
        {
            "rps": 2.0,
            "achieved_rps": [1.8, 1.8, 1.8, 1.8, 2.0],
            "requests": [90, np.nan, np.nan, 90, 90],
            "failed": [10, np.nan, np.nan, 0, 0],
            "unfinished": [0, np.nan, np.nan, 5, np.nan],
            "duration_s": [50, 100, np.nan, 50, 45],
        }
    )
    assert sending_seconds(runs).tolist() == pytest.approx([50, 90, np.nan, np.inf, np.inf], nan_ok=True)


@pytest.mark.parametrize("cv", [0.0, 0.3])
@pytest.mark.parametrize(("clients", "count"), [(16, 800), (64, 1280), (128, 384)])
def test_a_closed_loops_first_token_follows_its_waves_and_its_lengths(cv, clients, count):
    run = simulated(Requests(1000, 200, output_cv=cv), Traffic("closed", clients), count)
    # Nothing is fitted, and one share for all of these would be up to four times off.
    assert 1 / 1.6 < predicted(run, "ttft") / run.ttft_s.item() < 1.6

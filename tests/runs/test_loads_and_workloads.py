import warnings

import numpy as np
import pandas as pd
import pytest

from bayes_sd import read_runs
from bayes_sd.catalogue import load_catalogue
from bayes_sd.errors import BayesSDWarning, InputError
from bayes_sd.model.priors import default_priors
from bayes_sd.model.setups import setups_of
from bayes_sd.runs import validate_runs
from bayes_sd.screening.operating_points import screen
from tests.simulator import Engine, Requests, Traffic, phase_costs, simulate

RUN = {"model": "Qwen3-8B", "hardware": "H100", "input_tokens": 300, "output_tokens": 101}
OPEN = {"arrivals": "poisson", "rps": 8, "concurrency": 4, "ttft_s": 0.1, "tpot_s": 0.019}


def table(*rows):
    return pd.DataFrame([RUN | row for row in rows])


def test_a_rate_that_the_cap_holds_back_is_a_closed_loop():
    runs = table(OPEN | {"achieved_rps": 1.95}, OPEN | {"rps": 1.5, "achieved_rps": 1.48})
    with pytest.warns(BayesSDWarning, match="row 0, column rps: the client's cap of 4"):
        read = validate_runs(runs)
    assert read.arrivals.tolist() == ["closed", "poisson"] and np.isnan(read.rps[0])
    with pytest.warns(BayesSDWarning, match="counts as a closed loop"):
        assert read_runs(runs, complete=False).rps.tolist() == [8, 1.5]


@pytest.mark.parametrize("evidence", [{"duration_s": 120}, {"achieved_rps": 2}])
def test_times_that_are_all_in_milliseconds_are_refused(evidence):
    with pytest.raises(InputError, match="look like milliseconds"):
        validate_runs(table({"concurrency": 4, "latency_s": 2000, "ttft_s": 100, "tpot_s": 19} | evidence))


@pytest.mark.parametrize("column", ["Draft accept rate", "spec_tokens"])
def test_a_filled_column_about_speculation_never_means_none(column):
    rows = [{"concurrency": 1, "latency_s": 1, column: cell} for cell in (None, 0, 0.6)]
    with warnings.catch_warnings(action="ignore"):
        assert read_runs(table(*rows), complete=False).k.fillna(-1).tolist() == [0, 0, -1]


@pytest.mark.parametrize(("requests", "count"), [(Requests(230, 200, 1.0), 200), (Requests(32000, 100), 100)])
def test_a_wave_teaches_the_costs_but_no_cap_and_no_ttft(requests, count):
    row = simulate(Engine(), requests, Traffic("closed", count), count, np.random.default_rng(0))
    runs = validate_runs(pd.DataFrame([row]))
    seen = screen(runs, setups_of(runs, load_catalogue(), default_priors())).iloc[0]
    costs, decoded = phase_costs(Engine(), requests), row["output_tokens"] - 1
    law = costs["c1_prefill"] + decoded * costs["c1_verify"]
    law += seen.batch * (costs["c2_prefill"] + decoded * costs["c2_verify"])
    assert seen.latency == pytest.approx(law, rel=0.1)
    assert not seen.at_cap and not seen.steady and np.isnan(seen.ttft)


def drafting(length, **cells):
    return {
        "concurrency": 1,
        "latency_s": length,
        "method": "mtp",
        "k": 4,
        "acceptance_length": length,
    } | cells


def test_workloads_whose_acceptance_disagrees_are_named_apart():
    long = {"input_tokens": 4000, "output_tokens": 500}
    baseline = {"concurrency": 1, "latency_s": 9} | long
    with pytest.warns(BayesSDWarning, match="named '300in-100out' after its lengths"):
        runs = read_runs(
            table(drafting(3.4), drafting(3.3, input_tokens=310), drafting(1.3, **long), baseline)
        )
    assert runs.workload.tolist() == ["300in-100out"] * 2 + ["4000in-500out"] * 2
    with warnings.catch_warnings(action="error"):
        assert read_runs(table(drafting(3.4), drafting(3.1, **long))).workload.tolist() == ["", ""]


@pytest.mark.parametrize("cells", [{}, {"workload": "chat", "input_tokens": 4000}])
def test_where_lengths_cannot_part_them_or_the_label_is_the_users_it_asks(cells):
    label = cells.get("workload", "")
    with pytest.warns(BayesSDWarning, match="give each kind its own workload"):
        runs = validate_runs(table(drafting(3.4, workload=label), drafting(1.3, **cells)))
    assert runs.workload.tolist() == [label] * 2

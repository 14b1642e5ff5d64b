import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import stats

import bayes_sd
from bayes_sd.catalogue import load_catalogue
from bayes_sd.cli import main
from bayes_sd.files import DATA_DIR
from bayes_sd.model.priors import default_priors
from bayes_sd.model.setups import setups_of
from bayes_sd.screening.operating_points import screen
from bayes_sd.validation.least_squares import least_squares_capacity, least_squares_latency
from bayes_sd.validation.scores import compared, scores
from bayes_sd.validation.splits import folds_of

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")


@pytest.fixture(scope="module")
def runs():
    return bayes_sd.read_runs(DATA_DIR / "cpu-runs" / "runs.csv")


def folds(runs, kind, most=5):
    setups = setups_of(runs, load_catalogue(), default_priors())
    return folds_of(runs, setups, screen(runs, setups), kind, most, seed=0)


@pytest.mark.parametrize(
    ("kind", "column", "count"), [("sweep", "sweep", 5), ("size", "model", 3), ("k", "k", 5)]
)
def test_whole_groups_are_held_out_and_each_run_once(runs, kind, column, count):
    found = folds(runs, kind)
    assert len(found) == count
    assert sorted(row for fold in found for row in fold.test.index) == list(runs.index)
    assert not any(set(fold.train[column]) & set(fold.test[column]) for fold in found)


def test_the_high_load_end_of_every_sweep_is_held_out(runs):
    (fold,) = folds(runs, "high-load")
    half = runs.groupby("sweep").achieved_rps.max() / 2
    assert (fold.test.achieved_rps > fold.test.sweep.map(half)).all()
    assert (fold.train.achieved_rps <= fold.train.sweep.map(half)).all()


def test_one_gpu_cannot_be_held_out(runs):
    with pytest.raises(bayes_sd.InputError, match=r"same one \(EPYC-1core"):
        folds(runs, "gpu")


def test_scores_match_a_log_normal_in_closed_form():
    rng, sigma = np.random.default_rng(0), 0.2
    draws = np.tile(np.exp(sigma * stats.norm.ppf((np.arange(1000) + 0.5) / 1000)), (4000, 1))
    found = scores(compared(draws, np.exp(rng.normal(0, sigma, 4000))))
    assert [found[f"coverage_{band}"] for band in (50, 80, 90, 95)] == pytest.approx(
        [0.5, 0.8, 0.9, 0.95], abs=0.02
    )
    assert found["crps"] == pytest.approx(sigma / np.sqrt(np.pi), rel=0.03)
    assert found["half_width"] == pytest.approx(np.sinh(1.645 * sigma), rel=0.01)
    overconfident = scores(compared(draws**0.3, np.exp(rng.normal(0, sigma, 4000))))
    assert overconfident["coverage_90"] < 0.45 and overconfident["crps"] > found["crps"]


def test_least_squares_recovers_an_exact_law():
    def costs(table):
        rounds = 128 * (1 - table.alpha) / (1 - table.alpha ** (table.k + 1))
        return 0.04 + rounds * (0.012 + table.k * 0.001), 0.03 + rounds * (2e-4 + table.k * 1e-4)

    grid = pd.MultiIndex.from_product([[1, 3, 6], [0.5, 0.8], [2.0, 5.0, 9.0]], names=["k", "alpha", "rps"])
    table = grid.to_frame(index=False).assign(
        model="Qwen3-8B",
        hardware="H100",
        method="eagle",
        arrivals="constant",
        input_tokens=512,
        output_tokens=128,
    )
    c1, c2 = costs(table)
    simulated, cases = table.assign(latency_s=c1 / (1 - table.rps * c2)), table.assign(k=4, alpha=0.7)
    c1, c2 = costs(cases)
    assert least_squares_latency(simulated, cases) == pytest.approx(c1 / (1 - cases.rps * c2), rel=0.01)
    assert least_squares_capacity(simulated, cases) == pytest.approx(1 / c2, rel=0.01)
    assert np.isinf(least_squares_latency(simulated, cases.assign(rps=50))).all()


def test_a_prior_that_saw_the_runs_is_not_used(runs):
    given, earlier = [], Path(__file__).parents[1] / "format_6" / "fit.nc"

    class WithoutFitting(ThreadPoolExecutor):
        def submit(self, run, fold):
            given.append(run.keywords["start"].name)
            table = compared(np.ones((len(fold.test), 4)), fold.test.observed.to_numpy())
            return super().submit(lambda: (table.assign(fold=fold.name), ""))

    found = bayes_sd.validate(runs, prior=earlier, executor=WithoutFitting(1), progress=False)
    assert set(given) == {"weak"} and "has seen runs" in found.warnings[0]


@pytest.mark.slow
@pytest.mark.long
def test_local_folds_and_a_dask_cluster_give_the_same_scores(runs, tmp_path):
    from dask.distributed import LocalCluster

    path, plot = tmp_path / "runs.csv", tmp_path / "calibration.png"
    runs[runs.model.str.contains("360M")].to_csv(path, index=False)
    arguments = ["validate", str(path), "--holdout", "high-load", "--draws", "40", "--format", "json"]
    local = subprocess.run(
        [sys.executable, "-m", "bayes_sd", *arguments, "--plot", plot], capture_output=True, text=True
    )
    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        remote = CliRunner().invoke(main, [*arguments, "--dask", cluster.scheduler_address])
    assert local.returncode == remote.exit_code == 0, local.stderr + remote.output
    (found,) = json.loads(local.stdout)["scores"]
    assert json.loads(remote.stdout)["scores"] == [pytest.approx(found)]
    assert found["runs"] >= 6 and found["error"] < 0.3 and found["coverage_95"] > 0.6
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_light_loads_on_unknown_hardware_give_bands_that_hold_at_heavy_ones(runs):
    """There a drafted token costs as much as a prompt's, though the drafter's own passes are quick."""
    predictions = bayes_sd.validate(runs, holdout="high-load", progress=False).predictions
    assert (
        len(predictions) == 33
        and predictions.observed.between(predictions.lower, predictions.upper).mean() > 0.75
    )

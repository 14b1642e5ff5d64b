"""How the chains are run and tried again, and the cache of compiled code."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest

from bayes_sd import InputError
from bayes_sd.fitting import compiling, sampler
from bayes_sd.fitting.run import fit_posterior
from tests import simulator
from tests.fitting.tables import RUNS, problem_of, short_fit
from tests.known import PASSED

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")
FEW, APART = replace(PASSED, ess_bulk=300), replace(PASSED, rhat=1.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verdicts", "lengths"),
    [
        ([PASSED], [20]),
        ([FEW, replace(PASSED, divergences=1), PASSED], [20, 40, 40]),
        ([FEW] * 4, [20, 40, 80, 160]),
        ([APART, PASSED], [20, 20]),
        ([APART, APART], [20, 20]),
    ],
    ids=["passes", "passes at last", "never passes", "a chain sticks", "cannot pass"],
)
def test_sampling_goes_on_until_the_checks_pass_or_cannot(monkeypatch, verdicts, lengths):
    given, seen = iter(verdicts), []

    def judge(draws, stats):
        seen.append(draws.shape[1])
        return next(given)

    monkeypatch.setattr(sampler, "judge", judge)
    efforts = [one._replace(tune=20) for one in sampler.EFFORTS]
    assert fit_posterior(problem_of(RUNS[:1], "weak"), draws=20, efforts=efforts).verdict == verdicts[-1]
    assert seen == lengths


@pytest.fixture(scope="module")
def two_speeds():
    """Simulated: a second server start is 1.6 times as slow."""
    rng, requests = np.random.default_rng(0), simulator.Requests(output_tokens=100)
    loads = [simulator.Traffic("closed", clients) for clients in (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)]
    quick = pd.DataFrame([simulator.simulate(simulator.Engine(), requests, load, 400, rng) for load in loads])
    slow = quick.assign(**{name: 1.6 * quick[name] for name in quick if name.endswith("_s")})
    runs = pd.concat([quick.assign(sweep="a"), slow.assign(sweep="b", achieved_rps=quick.achieved_rps / 1.6)])
    return runs.reset_index(drop=True)


@pytest.mark.slow
@pytest.mark.long
def test_two_speeds_under_one_label_are_named_and_the_bands_cover_both(two_speeds):
    fit = short_fit(two_speeds)
    (finding,) = fit.findings.text
    assert f"{fit.deployments.model[0]} bf16 on H100" in finding and "two speeds" in finding
    bands = fit.predict(two_speeds, prob=0.95)
    assert two_speeds.latency_s.between(bands.lower, bands.upper).all()


@pytest.mark.slow
@pytest.mark.long
def test_the_chains_give_the_same_draws_on_any_executor_whether_it_compiles_or_not(tmp_path, monkeypatch):
    from dask.distributed import Client

    monkeypatch.setenv("BAYES_SD_CACHE", str(tmp_path))

    def fit_on(executor):
        return (
            fit_posterior(problem_of(RUNS[:2]), draws=10, executor=executor).variables["log_slowdown"].values
        )

    local = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, Client(**local) as client:
        drawn = fit_on(pool)
        assert list(tmp_path.rglob("*.nbc")), "the worker compiled into another folder"
        assert np.array_equal(drawn, fit_on(client.get_executor()))
    with ThreadPoolExecutor(2) as threads:
        assert np.array_equal(drawn, fit_on(threads))
    assert not np.array_equal(drawn[0], drawn[1])


# The fit's own model takes a minute to compile, so a small function stands in for it.
COMPILE = """
from bayes_sd.fitting import compiling
compiling.import_pytensor()
import pytensor, pytensor.tensor as pt
x = pt.dscalar("x")
print(compiling.despite_damage(lambda: pytensor.function([x], pt.exp(x) + 1, mode="NUMBA")(0.0)))
"""


def compiled_with(cache):
    environment = os.environ | {"BAYES_SD_CACHE": str(cache), "PYTENSOR_FLAGS": ""}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert done.stdout == "2.0\n", done.stderr
    return done.stderr


def test_an_unwritable_cache_only_costs_a_warning(tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder inside a file
    assert "set BAYES_SD_CACHE" in compiled_with(tmp_path / "file" / "cache")


@pytest.mark.parametrize("damaged", ["*.nbi", pytest.param("*.nbc", marks=pytest.mark.long)])
def test_a_damaged_cache_is_compiled_again(tmp_path, damaged):
    cache = tmp_path / "my cache, too"
    assert "damaged" not in compiled_with(cache)
    for file in cache.rglob(damaged):
        file.write_bytes(file.read_bytes()[:40])
    assert "was damaged" in compiled_with(cache)
    assert "damaged" not in compiled_with(cache)


def test_a_damaged_cache_that_is_not_ours_is_named_and_left_alone(tmp_path):
    command, environment = (
        [sys.executable, "-c", COMPILE],
        os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"},
    )
    subprocess.run(command, env=environment, check=True, capture_output=True)
    for file in (files := sorted(tmp_path.rglob("*.nbi"))):
        file.write_bytes(b"damaged")
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert f"InputError: the compiled code in {tmp_path / 'numba'} is damaged" in done.stderr
    assert files and all(file.exists() for file in files)


def test_a_full_cache_folder_is_named():
    def compile_and_call():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(InputError, match=r"no room for compiled code in .*BAYES_SD_CACHE"):
        compiling.despite_damage(compile_and_call)

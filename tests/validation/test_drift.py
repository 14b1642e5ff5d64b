import json

import numpy as np
import pytest
from click.testing import CliRunner

from bayes_sd.cli import main
from tests.known import Server, known_fit

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")


@pytest.fixture(scope="module")
def fit():
    return known_fit(Server(), Server(hardware="H200"), doubt=0.01, noise=0.02)


def simulated_again(fit, seed):
    runs = fit.runs.drop(columns=["fit_status", "fit_reason", "source"])
    return runs.assign(
        latency_s=runs.latency_s * np.exp(0.02 * np.random.default_rng(seed).standard_t(4, len(runs)))
    )


def test_new_runs_of_the_same_server_raise_no_alarm(fit):
    assert not any(fit.validate(simulated_again(fit, seed)).drifted for seed in range(8))


@pytest.mark.parametrize("factor", [1.1, 0.9])
def test_only_the_server_that_changed_is_named(fit, factor):
    runs = simulated_again(fit, 0)
    runs.loc[runs.hardware == "H200", "latency_s"] *= factor
    found = fit.validate(runs)
    assert found.deployments.drifted.tolist() == [False, True]
    assert found.deployments.ratio[1] == pytest.approx(factor, rel=0.02)
    assert "H200" in str(found) and "H100" not in str(found)


def test_a_change_that_cancels_on_average_is_found(fit):
    runs = simulated_again(fit, 0)
    runs["latency_s"] *= (runs.concurrency / 16) ** 0.1
    assert fit.validate(runs).drifted


def test_a_rate_that_no_longer_holds_is_drift(fit):
    runs = (
        simulated_again(fit, 0)
        .head(1)
        .assign(arrivals="poisson", concurrency=np.nan, rps=5, achieved_rps=2, latency_s=60)
    )
    assert fit.validate(runs).drifted


def test_the_command_takes_the_fit_first(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    simulated_again(fit, 0).eval("latency_s = latency_s * 1.3").to_csv(tmp_path / "new.csv", index=False)
    outcome = CliRunner().invoke(
        main, ["validate", str(tmp_path / "fit.nc"), str(tmp_path / "new.csv"), "--format", "json"]
    )
    assert json.loads(outcome.stdout)["drifted"] is True


def test_drift_fails_the_command_only_if_that_is_asked_for(fit, tmp_path):
    saved, same, slower = (str(tmp_path / name) for name in ("fit.nc", "same.csv", "slower.csv"))
    fit.save(saved)
    simulated_again(fit, 0).to_csv(same, index=False)
    simulated_again(fit, 0).eval("latency_s = latency_s * 1.3").to_csv(slower, index=False)
    flag = "--fail-on-drift"
    asked = [(saved, slower), (saved, slower, flag), (saved, same, flag), (same, flag)]
    done = [CliRunner().invoke(main, ["validate", *each]) for each in asked]
    assert [each.exit_code for each in done] == [0, 4, 0, 2] and "has drifted" in done[1].stdout


def test_runs_that_cannot_be_judged_do_not_pass_for_no_drift(fit, tmp_path):
    saved, other = str(tmp_path / "fit.nc"), str(tmp_path / "other.csv")
    fit.save(saved)
    simulated_again(fit, 0).assign(hardware="GH200").to_csv(other, index=False)
    done = CliRunner().invoke(main, ["validate", saved, other, "--fail-on-drift"])
    assert done.exit_code == 2 and "never measured" in done.stderr


def on(*engines, **columns):
    """Each release is a tenth slower at decoding than the one before."""
    servers = [
        Server(columns={"engine": engine} | columns, costs={"c1_verify": 0.008 * 1.1**age}, speculators=())
        for age, engine in enumerate(engines)
    ]
    return known_fit(*servers, doubt=0.01, noise=0.02)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("vllm 0.32.0", "vllm 0.35.0"),
        ("vllm 0.32.0", "vllm 0.11.0"),
        ("", "vllm 0.35.0"),
        ("vllm 0.32.0", ""),
        ("vllm 0.32.0", "sglang 1.0.1"),
    ],
)
def test_a_new_release_is_held_against_the_old_one(old, new):
    fit = on(old)
    runs = simulated_again(fit, 0).assign(engine=new)
    assert not fit.validate(runs).drifted
    found = fit.validate(runs.eval("latency_s = latency_s * 1.3"))
    assert found.drifted and found.deployments.ratio[0] == pytest.approx(1.3, rel=0.03)
    assert found.deployments.compared_with[0].endswith(old) and old in str(found) and new in str(found)


def test_among_several_releases_the_last_before_it_is_taken():
    fit = on("vllm 0.9.0", "vllm 0.30.0", "vllm 0.35.0", "sglang 0.31.0")
    runs = simulated_again(fit, 0).query("engine == 'vllm 0.30.0'").assign(engine="vllm 0.32.0")
    found = fit.validate(runs)
    assert found.deployments.compared_with[0].endswith("vllm 0.30.0") and not found.drifted


def test_a_deployment_that_was_never_measured_is_not_declared_free_of_drift(fit):
    found = fit.validate(simulated_again(fit, 0).query("hardware == 'H100'").assign(hardware="A100"))
    assert str(found).startswith("Drift cannot be judged")

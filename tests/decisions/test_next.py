import json
import math
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import bayes_sd
from bayes_sd import InputError
from bayes_sd.cli import main, measure
from bayes_sd.cli.inputs import parse_settings
from bayes_sd.decisions.next.information_value import Benchmark, Outlook, Stakes, at_best, steps
from bayes_sd.decisions.risk import risk_measure
from bayes_sd.measuring.table import given_columns
from tests.known import Server, Speculator, known_fit

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")

DRAWS = 20_000
QUICK = {"draws": 500}


def normal(seed, sd=1.0, draws=DRAWS):
    return np.random.default_rng(seed).normal(0, sd, draws)


def race(*log_times):
    times = np.exp(log_times)
    ones = np.ones(len(times))
    return Stakes(ones, times, 0 * times, ones, times > 0, 0.95, risk_measure("mean"))


def benchmark(signal, sd, seed, server=0, start_cost=0.0, run_cost=1.0):
    return Benchmark(server, signal[None], normal(seed, sd, len(signal))[None], start_cost, run_cost)


def order(stakes, pool):
    return [step.benchmark for step in steps(stakes, pool, at_best(stakes, pool))]


def test_the_value_of_a_result_matches_the_closed_form():
    # Regret is E[gap⁺] = σ/√2π. A result whose noise equals σ takes σ/√2/√2π off it.
    gap = normal(0, 0.02)
    now = Outlook.now(race(gap, 0 * gap))
    assert now.regret == pytest.approx(0.02 / math.sqrt(2 * math.pi), rel=0.04)
    after = now.after(benchmark(gap, 0.02, 1).results)
    assert now.regret - after.regret == pytest.approx(0.02 / math.sqrt(4 * math.pi), rel=0.05)
    assert now.after(gap[None]).regret == pytest.approx(0, abs=1e-5)


def test_pure_noise_has_no_value_however_much_there_is():
    gap = normal(0, 0.1, 2000)
    now = Outlook.now(race(gap, 0 * gap))
    noise = np.random.default_rng(1).normal(size=(200, 2000))
    assert now.after(noise).regret > 0.9 * now.regret


def test_a_cheaper_option_is_taken_only_once_it_is_safe_at_the_confidence():
    # Half the cost, and it meets the SLO where z < 0. With y = z + noise it is 95% safe if y < -1.645·√2.
    z = normal(0)
    pressure = np.array([np.zeros(DRAWS), np.exp(z)])
    costs, met = np.array([2.0, 1.0]), pressure <= 1
    stakes = Stakes(costs, np.ones((2, DRAWS)), pressure, met.mean(axis=1), met, 0.95, risk_measure("mean"))
    now = Outlook.now(stakes)
    assert (now.choices == 0).all()
    assert now.regret == pytest.approx(0.25, abs=0.01)
    switched = now.after(benchmark(z, 1.0, 1).results).choices == 1
    assert switched.mean() == pytest.approx(0.05, abs=0.006)
    assert (z[switched] < 0).mean() > 0.95


def test_doubt_that_does_not_bear_on_the_choice_is_not_measured():
    shared, gap = normal(0, 1.0), normal(1, 0.05)
    pool = [benchmark(shared, 0.01, 2), benchmark(gap, 0.05, 3)]
    assert order(race(shared + gap, shared), pool)[0] == 1


def test_what_is_known_is_not_measured_twice():
    first, second = normal(0, 0.06), normal(1, 0.04)
    pool = [benchmark(first, 0.001, 2), benchmark(first, 0.001, 3), benchmark(second, 0.001, 4)]
    assert order(race(first, second), pool)[1] == 2


@pytest.mark.parametrize(("start_cost", "expected"), [(0.0, [0, 2, 1]), (10.0, [0, 1, 2])])
def test_a_server_start_counts_once(start_cost, expected):
    parts = [normal(0, 0.1), normal(1, 0.04), normal(2, 0.06)]
    pool = [benchmark(part, 0.001, 3 + row, row // 2, start_cost) for row, part in enumerate(parts)]
    assert order(race(sum(parts), 0 * parts[0]), pool) == expected


def test_a_result_that_is_not_a_number_is_never_taken_for_no_news():
    gap = normal(0)
    with pytest.raises(ValueError, match="NaN"):
        Outlook.now(race(gap, 0 * gap)).after(np.where(gap > 3, np.nan, gap)[None])


def test_it_says_stop_when_the_costs_are_known():
    answer = known_fit(doubt=0.002, noise=0.02).next(rps=10, **QUICK)
    assert answer.stop
    assert answer.runs.empty
    assert answer.decision.startswith("Stop: more runs won't change it.")


@pytest.mark.parametrize(("alpha", "picks_beyond"), [(0.95, True), (0.62, False)])
def test_it_never_says_stop_while_the_choice_or_a_close_rival_is_past_the_measured_k(alpha, picks_beyond):
    fit = known_fit(Server(speculators=(Speculator(alpha=alpha, ks=(1, 3)),)), doubt=0.002, noise=0.02)
    choice, answer = fit.recommend(rps=1, **QUICK), fit.next(rps=1, tolerance=1, **QUICK)
    assert (choice.best.k > 3) == picks_beyond
    k = choice.best.k if picks_beyond else 4
    assert not answer.stop and list(answer.runs.k) == [k]
    for text in (answer.decision, str(choice)):
        assert f"Measure eagle3 at k = {k}" in text and "unlikely to improve" not in text
    assert fit.next(rps=1, k=[1, 2, 3], tolerance=1, **QUICK).stop


def test_it_says_stop_when_no_result_could_meet_the_slo():
    answer = known_fit(doubt=0.02).next(rps=1, slo="latency<10ms", **QUICK)
    assert answer.stop
    assert "No candidate can be promised" in answer.decision


def test_it_goes_on_when_the_only_candidate_is_not_yet_known_to_be_safe():
    fit = known_fit(Server(speculators=()), doubt=0.2, noise=0.005)
    median = fit.predict(rps=2)["median"].item()
    answer = fit.next(rps=2, k=0, slo={"latency": 1.1 * median}, **QUICK)
    assert not answer.stop
    assert "Today no candidate can be promised" in answer.decision


def test_it_goes_on_while_a_run_would_save_replicas():
    # Bad results call for a few more replicas. Charged for twice as many, every run would look a loss.
    fit = known_fit(Server(speculators=()), doubt=0.05, noise=0.03)
    slo = {"latency": 1.6 * fit.predict(rps=2)["median"].item()}
    answer = fit.next(rps=200, k=0, slo=slo, replicas="auto", draws=1000)
    assert not answer.stop and answer.expected_regret_after < answer.expected_regret


def test_it_measures_the_gpu_that_is_in_doubt():
    fit = known_fit(Server(speculators=()), doubt=0.005, noise=0.01)
    answer = fit.next(rps=5, k=0, hardware=["H100", "H200"], runs=2, **QUICK)
    assert set(answer.runs.hardware) == {"H200"}
    assert answer.expected_regret_after < answer.expected_regret / 2
    assert list(answer.runs.gpu_minutes) == pytest.approx([3 + 4 / 3, 4 / 3][: len(answer.runs)])


def test_the_regret_is_that_of_what_recommend_chooses():
    fit = known_fit(doubt=0.4, noise=0.01)
    best, answer = fit.recommend(rps=8, **QUICK).best, fit.next(rps=8, **QUICK)
    assert answer.expected_regret == pytest.approx(best.expected_regret, abs=0.002)
    assert f"k = {best.k} " in answer.decision


def test_commands_keep_the_users_text_as_text_and_are_taken_by_measure():
    drafter = "org/it's $(touch x); a drafter"
    fit = known_fit(
        Server(speculators=(Speculator(drafter=drafter),), columns={"engine": "vllm 0.32.0"}), doubt=0.5
    )
    answer = fit.next(rps=10, prompts="my prompts.txt", **QUICK)
    server = next(each for each in answer.servers.itertuples() if "speculative" in each.serve_command)
    words = shlex.split(server.serve_command)
    assert json.loads(words[words.index("--speculative-config") + 1])["model"] == drafter
    options = measure.command.make_context("measure", shlex.split(server.measure_command)[2:]).params
    labels = given_columns(parse_settings(options["settings"]))
    assert (labels["drafter"], labels["engine"], options["prompts"]) == (
        drafter,
        "vllm 0.32.0",
        "my prompts.txt",
    )
    runs = answer.runs[answer.runs.server == server.server]
    assert options["concurrency"] == sorted(runs.concurrency.dropna())
    assert options["rps"] == sorted(runs.rps.dropna())
    assert any("name no workload" in message for message in answer.warnings)


def test_from_the_reference_with_no_runs():
    answer = bayes_sd.load("reference").next(
        model="Qwen/Qwen3-8B",
        hardware="H100",
        gpus=1,
        k=3,
        rps=40,
        slo="latency_p95<5s",
        replicas="auto",
        **QUICK,
    )
    assert 1 <= len(answer.runs) <= 4
    assert answer.expected_regret_after < answer.expected_regret


@pytest.mark.parametrize(
    "options",
    [
        {"runs": 0},
        {"runs": 1.5},
        {"runs": 99},
        {"tolerance": 5},
        {"duration": 0},
        {"start_minutes": math.nan},
        {"draws": 100},
    ],
)
def test_bad_input(options):
    with pytest.raises(InputError, match=next(iter(options))):
        bayes_sd.load("reference").next(rps=1, **options)


def test_the_command(tmp_path):
    known_fit(doubt=0.5).save(path := tmp_path / "fit.nc")
    arguments = ["next", str(path), "--rps", "10", "--draws", "500", "--runs", "2"]
    text = CliRunner().invoke(main, arguments)
    assert text.stdout.startswith("Run 2 benchmarks")
    found = json.loads(
        CliRunner().invoke(main, [*arguments, "--format", "json"]).stdout, parse_constant=pytest.fail
    )
    assert found["servers"][0]["measure_command"] in text.stdout
    assert found["gpu_minutes"] == pytest.approx(sum(run["gpu_minutes"] for run in found["runs"]))

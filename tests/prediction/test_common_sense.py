"""No time falls as the work grows: in the median, and in the chance of staying under any limit."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayes_sd
from bayes_sd.prediction.outcome import TIME_METRICS

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")

LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]
# Draws are shared between cases, so this is for the law's own kinks, not for Monte Carlo error.
SLACK = 0.99
# That stored fit's law has no backlog, and shares a prefill among all steps. And where one prefill lasts
# as long as many steps, long stalls pull TPOT's median below its mean.
SLACK_ON_A_CPU = {("output_tokens", "ttft_p99"): 0.97, ("input_tokens", "tpot_p50"): 0.95}
# A prefill costs less beside more decodes, and so the longest prompts' part of the tail shrinks a little.
SLACK_ON_A_GPU = {("output_tokens", "ttft_p95"): 0.98, ("prefix_hit_rate", "ttft_p95"): 0.97}
# Most of all in a mixture, whose decodes have read the experts already.
SLACK_OF_EXPERTS_TTFT = 0.92
SERVERS = {
    "dense": ("reference", {"model": "Llama-3.1-8B", "hardware": "H100", "k": 0}, 5.0),
    "drafting": (
        "reference",
        {"model": "Qwen3-32B", "hardware": "H200", "method": "eagle3", "k": 3, "input_tokens_sd": 500},
        1.0,
    ),
    "experts": ("reference", {"model": "gpt-oss-120b", "hardware": "B200", "k": 0}, 3.0),
    "fitted": (Path(__file__).parents[1] / "format_6" / "fit.nc", {"k": 4, "alpha": 0.6}, 0.05),
}
# Each column from the least work to the most.
MORE_WORK = {
    "rps": lambda case: case["rps"] * np.geomspace(0.001, 12, 14),
    "input_tokens": lambda case: case["input_tokens"] * np.geomspace(0.25, 6, 7),
    "output_tokens": lambda case: 4 ** np.arange(6) if "hardware" in case else 2 ** np.arange(4, 9),
    "prefix_hit_rate": lambda case: [0.95, 0.9, 0.7, 0.5, 0.2, 0.0],
    "alpha": lambda case: [0.95, 0.8, 0.6, 0.4, 0.2],
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.long] if name in ("experts", "fitted") else [])
        for name in SERVERS
    ],
)
def server(request):
    path, case, rps = SERVERS[request.param]
    lengths = (1024, 256) if path == "reference" else (128, 64)
    return bayes_sd.load(path), case | {"rps": rps, "input_tokens": lengths[0], "output_tokens": lengths[1]}


@pytest.mark.parametrize("column", MORE_WORK)
def test_more_work_is_never_quicker(server, column):
    fit, case = server
    if column == "alpha" and not case["k"]:
        case = case | {"method": "eagle3", "k": 2}
    more = {column: MORE_WORK[column](case)}
    if column == "input_tokens" and "input_tokens_sd" in case:  # or the longest prompts would get shorter
        more["input_tokens_sd"] = more[column] * case["input_tokens_sd"] / case[column]
    cases = pd.DataFrame(case | more)
    # A longer answer spreads the same stalls over more tokens.
    metrics = [name for name in TIME_METRICS if column != "output_tokens" or not name.startswith("tpot")]
    falls = {}
    for metric in metrics:
        draws = fit.simulate(cases, metric=metric).to_numpy()
        times = np.minimum(np.quantile(draws, LEVELS, axis=1, method="lower"), 1e9)
        slack = (SLACK_ON_A_GPU if "hardware" in case else SLACK_ON_A_CPU).get((column, metric), SLACK)
        if case.get("model") == "gpt-oss-120b" and metric in ("ttft_p90", "ttft_p95"):
            slack = SLACK_OF_EXPERTS_TTFT
        if (least := (times[:, 1:] / times[:, :-1]).min()) < slack:
            falls[metric] = round(least, 3)
    assert not falls


def test_an_idle_servers_p99_is_near_its_own_prefill(server):
    fit, case = server
    idle = case | {"rps": case["rps"] / 1000, "input_tokens_sd": 0}
    mean, p99 = (fit.predict(metric=name, **idle)["median"].item() for name in ("ttft", "ttft_p99"))
    assert mean < p99 < 2 * mean


def test_more_replicas_never_lower_the_chance_of_an_slo():
    found = bayes_sd.load("reference").recommend(
        model="Llama-3.1-8B",
        hardware="H100",
        gpus=1,
        k=0,
        rps=20,
        replicas=[1, 2, 3, 4, 8, 16, 64],
        slo=["ttft_p99<300ms", "tpot_p95<15ms"],
    )
    chances = found.candidates.sort_values("replicas").p_slo.to_numpy()
    assert (np.diff(chances) >= 0).all() and chances[-1] > chances[0]


def test_a_spread_that_is_not_given_widens_the_band_and_is_asked_for():
    fit = bayes_sd.load("reference")
    case = {"model": "Llama-3.1-8B", "hardware": "H100", "k": 0, "rps": 2, "metric": "latency_p95"}
    with pytest.warns(bayes_sd.BayesSDWarning, match="Give --input-tokens-sd and --output-tokens-sd"):
        unknown = fit.predict(**case).iloc[0]
    even, chat = (fit.predict(**case, input_tokens_sd=0, output_tokens_sd=sd).iloc[0] for sd in (0, 256))
    assert chat["median"] > 2.5 * even["median"]
    assert unknown.lower < 1.1 * even["median"] and unknown.upper > chat["median"]

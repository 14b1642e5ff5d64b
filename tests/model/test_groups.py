"""What the hierarchy takes deployments to have in common."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayes_sd
from bayes_sd import storage
from bayes_sd.prediction.draws import Draws
from bayes_sd.runs import validate_cases
from bayes_sd.servers.versions import lineage_of

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")


@pytest.mark.parametrize(
    ("engine", "family", "year"),
    [
        ("", "vllm", 2026.99),
        ("vllm 0.99.0", "vllm", 2026.99),
        ("vllm 0.12.0", "vllm", 2025.92),
        ("vllm 2025-10", "vllm", 2025.79),
        ("sglang nightly-dev-20260216-d3bae71e", "sglang", 2026.12),
        ("sglang 0.5.10.post1", "sglang", 2026.27),
        ("tensorrt-llm 1.0.0rc3", "trtllm", 2025.6),
        ("mlc 0.3", "mlc", 2026.99),
    ],
)
def test_an_engine_has_a_family_and_an_age(engine, family, year):
    assert lineage_of(engine) == (family, pytest.approx(year, abs=0.01))


def log_tpot(**changes):
    case = {"model": "Qwen3-32B", "hardware": "H200", "k": 0, "concurrency": 4, "engine": "vllm 0.33.0"}
    return np.log(
        bayes_sd.load("reference").simulate(case | changes, metric="tpot", new_run=False).to_numpy()[0]
    )


def test_deployments_are_alike_as_far_as_they_share_groups():
    one = log_tpot(model="Phi-4")
    changes = (
        {"gpus": 2},
        {"gpus": 2, "engine": "sglang 1.0.1"},
        {"gpus": 2, "engine": "mlc", "model": "QwQ-32B"},
    )
    alike = [np.corrcoef(one, log_tpot(**{"model": "Phi-4"} | other))[0, 1] for other in changes]
    assert alike == sorted(alike, reverse=True) and alike[-1] > 0


def test_a_band_is_narrow_where_the_hardwares_limit_is_most_of_the_time():
    assert log_tpot(model="Qwen3-30B-A3B").std() > 1.4 * log_tpot().std()


def test_models_of_about_one_size_are_more_alike():
    weak = replace(storage.load("reference"), variables={})
    cases = pd.DataFrame({"model": list("abc"), "params_b": [0.2, 0.3, 900], "hardware": "H100", "k": 0})
    setups = weak.setups(validate_cases(cases.assign(input_tokens=100, output_tokens=100)))
    draws = Draws(weak, 20_000)
    covariance = np.cov([draws.log_slowdown("c1_verify", setup.deployment) for setup in setups])
    # The slope is in the cost's own column, and in the one that moves all costs.
    variance = weak.priors.median("variation.size") ** 2 * (1 + weak.priors.median("looseness.all") ** 2)
    expected = variance * np.log10(0.2 / 20) * np.log10(0.3 / 900)
    assert covariance[0, 1] - covariance[0, 2] == pytest.approx(expected, rel=0.1)

import re

import numpy as np
import pytest

from bayes_sd import InputError
from bayes_sd.model.hierarchy import Effect
from bayes_sd.model.inheritance import Inheritance
from bayes_sd.model.priors import default_priors, read_priors
from tests.fitting.tables import DENSE, EXPERTS, OFF, RUNS, problem_of, run


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "priors.toml").write_text(text)
        return read_priors(tmp_path / "priors.toml")

    return read_text


def test_a_file_changes_only_what_it_names(read):
    before = default_priors().entries["cost.c1_verify.memory"].copy()
    priors, changed, extends = read("[cost.c1_verify]\nmemory = { median = 2.5 }")
    assert (changed, extends) == ({"cost.c1_verify.memory"}, "reference")
    assert priors.entries == default_priors().entries | {"cost.c1_verify.memory": before | {"median": 2.5}}
    assert default_priors().entries["cost.c1_verify.memory"] == before


def test_a_file_can_add_a_method(read):
    priors, *_ = read('[method]\nours = { kind = "parallel", size = 0.02 }')
    assert priors.method("ours")[:2] == ("parallel", 0.02)
    assert priors.method("theirs") == priors.method("eagle")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[noise]\nrn = { median = 0.1 }", "did you mean noise.run"),
        ("[noise]\nrun = 0.1", "as a table"),
        ("[noise]\nrun = { mean = 0.1 }", "no field 'mean'"),
        ("[noise]\nrun = { median = -1 }", "median must be a number"),
        ("[noise]\nrun = { median = nan }", "median must be a number"),
        ('[noise]\nrun = { spread = "wide" }', "spread must be a number"),
        ("[method]\nours = { size = 0.1 }", "kind must be one of"),
        ("[bend]\ndrift = { spread = 0.3 }", "it is a constant"),
        ("[extrapolation]\nk = { median = 0.2, spread = 0.3 }", "it is a constant"),
        ("[memory]\nother_settings = { median = 2 }", "it is a chance"),
        ("[method]\nngram = { size = 0.1 }", "a lookup has no model"),
        ('[method]\nEAGLE-3 = { kind = "parallel" }', "spell that method eagle3"),
        ('[method]\noff = { kind = "parallel" }', "no speculation"),
        ('extends = "strong"', "extends must be"),
        ("[noise", "priors.toml"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(read, text, words):
    with pytest.raises(InputError, match=words):
        read(text)


# The reference has seen these, so it has learned every effect that they depend on.
SEEN = [one | {"engine": "vllm 0.10.2"} for one in RUNS if one["hardware"] != "some CPU"] + [
    run(DENSE | {"engine": "vllm 0.10.2", "precision": "fp8"}, OFF, "closed", 2, 0.8),
    run(DENSE | {"engine": "sglang"}, OFF, "closed", 2, 1.1),
]
# Other runs bring in the rest of the hierarchy.
UNSEEN = [
    run(DENSE | {"hardware": "some CPU", "model": "ours-3B", "eager": True}, OFF, "closed", 2, 40.0),
    run(DENSE | {"hardware": "A100-80GB", "precision": "fp8"}, OFF, "closed", 2, 1.0),
    run(DENSE | {"hardware": "L4"}, {"method": "eagle3", "k": 2}, "closed", 2, 5.0),
    run(EXPERTS, {"method": "dflash", "k": 2}, "closed", 2, 1.0),
]
# These are read when a question is asked, from the fit's own table.
OF_ANSWERS = ("extrapolation.", "percentiles.", "memory.", "method.")


@pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")
@pytest.mark.parametrize(
    "name", [name for name in default_priors().entries if not name.startswith(OF_ANSWERS)]
)
@pytest.mark.long
def test_every_entry_changes_the_model_on_top_of_the_reference(name, tmp_path):
    runs = (
        SEEN + UNSEEN
        if re.search("unknown|variant|converted|c1_round.memory|other_gpu|unsplit", name)
        else SEEN
    )
    entry, designs = default_priors().entries[name], []
    field = "median" if "median" in entry else "mean"
    section, _, key = name.rpartition(".")
    for factor in (2, 3):
        (tmp_path / "mine.toml").write_text(f"[{section}]\n{key} = {{ {field} = {factor * entry[field]} }}")
        designs.append(problem_of(runs, tmp_path / "mine.toml").design.data)
    assert any(not np.array_equal(array, designs[1][part]) for part, array in designs[0].items())


COVARIANCE = np.array([[1.0, 0.6, -0.3], [0.6, 2.0, 0.5], [-0.3, 0.5, 0.8]])
INHERITED = Inheritance(["a", "b", "c"], np.array([1.0, 2.0, 3.0]), COVARIANCE)


def test_inherited_effects_keep_their_covariance_and_others_their_own_prior():
    mean, mix = INHERITED.joint_prior([Effect("c", 0, 1), Effect("new", 7, 3), Effect("a", 0, 1)])
    assert mean.tolist() == [3, 7, 1]
    assert mix @ mix.T == pytest.approx(np.array([[0.8, 0, -0.3], [0, 9, 0], [-0.3, 0, 1]]))


@pytest.mark.parametrize(
    ("changed", "forgotten"),
    [
        ("variation.model_sparse", "model[a].memory"),
        ("variation.model_overhead_sparse", "model_overhead[a].overhead"),
        ("variation.stack_sparse", "stack[a].c1_verify"),
        ("variation.stack_other_gpu", "stack[a].c1_verify"),
        ("variation.engine_other", "engine[a].memory"),
        ("variation.engine_sparse", "engine_sparse[a].memory"),
    ],
)
def test_a_changed_scale_forgets_its_members_and_nothing_else(changed, forgotten):
    names = ["model[a].memory", "model_overhead[a].overhead", "stack[a].c1_verify", "engine[a].memory"]
    names += ["engine_sparse[a].memory", "variation.model", "variation.engine"]
    draws = np.random.default_rng(0).standard_normal((20, len(names)))
    assert set(names) - set(Inheritance.from_draws(names, draws, without={changed}).names) == {forgotten}


def test_effects_that_new_runs_do_not_touch_follow_those_that_they_do():
    rng = np.random.default_rng(0)
    sampled = rng.normal(2, 2**0.5, (100_000, 1))
    names, carried = INHERITED.carried_over(["b"], sampled, rng)
    together = np.column_stack([carried[:, 0], sampled[:, 0], carried[:, 1]])
    assert names == ["a", "c"]
    assert together.mean(axis=0) == pytest.approx(INHERITED.mean, abs=0.02)
    assert np.cov(together, rowvar=False) == pytest.approx(COVARIANCE, abs=0.03)

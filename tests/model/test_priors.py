import numpy as np
import pytest

from bayes_sd import InputError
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
        ("[noise]\nrun = { median = -1 }", "Expected `float` >= .* at `..median`"),
        ("[noise]\nrun = { median = nan }", "at `..median`"),
        ('[noise]\nrun = { spread = "wide" }', "got `str` - at `..spread`"),
        ("[method]\nours = { size = 0.1 }", "kind must be one of"),
        ("[bend]\ntokens = { spread = 0.3 }", "no field 'spread'"),
        ("[extrapolation]\nk = { median = 0.2, spread = 0.3 }", "no field 'spread'"),
        ("[memory]\nother_settings = { median = 2 }", "it is a chance"),
        ("[odd_servers]\nshare = { median = 1 }", "it is a chance"),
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


EVERY_MECHANISM = [
    *RUNS,
    run(DENSE | {"hardware": "some CPU", "model": "ours-3B", "eager": True}, OFF, "closed", 2, 40.0),
    run(
        DENSE | {"hardware": "A100-80GB", "precision": "fp8", "gpus": 2},
        {"method": "eagle3", "k": 2},
        "closed",
        2,
        1.0,
    ),
    run(DENSE | {"hardware": "L40S", "gpus": 2, "model": "Qwen3.5-9B"}, OFF, "closed", 2, 2.0),
    run(EXPERTS, {"method": "dflash", "k": 2}, "closed", 2, 1.0),
    run(EXPERTS | {"prefill_workers": 1, "decode_workers": 1, "prefill_gpus": 2}, OFF, "closed", 2, 1.0),
    run(
        EXPERTS | {"model": "DeepSeek-V3.2", "gpus": 8, "data_parallel": 8, "expert_parallel": True},
        OFF,
        "closed",
        64,
        6,
    ),
]
# These are read when a question is asked, from the fit's own table.
OF_ANSWERS = ("extrapolation.", "percentiles.", "memory.", "method.")


@pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")
@pytest.mark.parametrize(
    "name", [name for name in default_priors().entries if not name.startswith(OF_ANSWERS)]
)
@pytest.mark.long
def test_every_entry_changes_the_model_on_top_of_the_reference(name, tmp_path):
    entry, designs = default_priors().entries[name], []
    field = "median" if "median" in entry else "mean"
    section, _, key = name.rpartition(".")
    for factor in (0.8, 1.2):
        (tmp_path / "mine.toml").write_text(f"[{section}]\n{key} = {{ {field} = {factor * entry[field]} }}")
        designs.append(problem_of(EVERY_MECHANISM, tmp_path / "mine.toml").design.arrays)
    assert any(not np.array_equal(array, designs[1][part]) for part, array in designs[0].items())


def test_a_changed_scale_forgets_what_was_learned_under_it_and_nothing_else(tmp_path):
    (tmp_path / "mine.toml").write_text("[variation]\nhardware = { median = 0.5 }")
    usual, changed = (
        problem_of(RUNS[:1], prior).design.structure for prior in ("reference", tmp_path / "mine.toml")
    )
    assert usual["hardware_mean"].any() and not changed["hardware_mean"].any()
    assert np.median(changed["hardware_sd"]) > 0.4 and np.array_equal(
        changed["model_mean"], usual["model_mean"]
    )


@pytest.mark.parametrize("prior", ["reference", "weak"])
def test_no_prior_depends_on_the_times_of_the_runs(prior):
    first, *others = (
        problem_of([run(DENSE, OFF, "closed", 1, latency)], prior).design.structure
        for latency in (0.01, 1.0, 1.24, 1.26, 30.0)
    )
    assert all(np.array_equal(array, other[name]) for other in others for name, array in first.items())

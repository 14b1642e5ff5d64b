"""Machine code that reads its arrays by their addresses, and is found again by a key."""

import subprocess
import sys

import numpy as np
import pytensor.tensor as pt
import pytest

from bayes_sd.fitting import density, jitted, rewrites
from bayes_sd.fitting.problem import pymc_model
from bayes_sd.model import likelihood
from tests.fitting.tables import problem_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")]


def long_loop(xp, matrix, scale, is_used):
    """Enough steps, with early values needed late, for the loop to be split."""
    values = [matrix * scale]
    for step in range(12):
        values.append(xp.sqrt(values[-1] ** 2 + step + 1) / (2 + values[step // 2] ** 2))
    return values[-1] * is_used + values[3], values[7]


def test_it_reads_arrays_of_any_shape_as_they_are_now_and_leaves_them_alone(monkeypatch, tmp_path):
    monkeypatch.setattr("pytensor.link.numba.cache.NUMBA_CACHE_PATH", tmp_path)
    inputs = [pt.dmatrix(), pt.dscalar(), pt.vector(dtype="bool"), pt.ivector()]
    first, second = long_loop(pt, *inputs[:3])
    key, rng = "a key", np.random.default_rng(0)
    assert jitted.load(key) is None
    jitted.jit(inputs, [first[inputs[3]], second], rewrites.numba_mode(is_checked=True), key)
    for rows, picked in ((5, [4, 0, 4]), (1, [0]), (3, [])):
        arrays = [np.zeros((rows, 2)), np.array(0.7), np.array([True, False]), np.array(picked, np.int32)]
        call = jitted.bind(jitted.load(key), arrays)
        arrays[0][:] = matrix = rng.normal(size=(rows, 2))
        first, second = long_loop(np, *arrays[:3])
        found = call()
        assert found[0] == pytest.approx(first[picked]) and found[1] == pytest.approx(second)
        assert (arrays[0] == matrix).all()


LATER = """
from bayes_sd.fitting.problem import pymc_model
from tests.fitting.tables import RUNS, problem_of
model = pymc_model(problem_of(RUNS[3:4]).design)
from bayes_sd.fitting import density
del density._with_gradient
density.Density(model)
"""


def test_a_later_process_rewrites_no_graph_for_another_table():
    density.Density(pymc_model(problem_of().design))
    done = subprocess.run([sys.executable, "-c", LATER], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("constant", ["_JACOBIAN_FLOOR", "TERM_OF_COST"])
def test_a_change_to_the_model_does_not_find_the_old_code(monkeypatch, constant):
    def key():
        return density._key(*density._graph(pymc_model(design), []))

    design = problem_of().design
    before = key()
    assert key() == before
    changed = np.array(getattr(likelihood, constant))
    changed.flat[changed.size // 2] += 0.001
    monkeypatch.setattr(likelihood, constant, changed)
    assert key() != before

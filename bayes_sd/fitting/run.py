"""The steps of a fit, from a `Problem` to a `Posterior`."""

import platform
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import threadpool_limits

from bayes_sd import __version__
from bayes_sd.errors import InputError, warn
from bayes_sd.fitting.criticism import criticise
from bayes_sd.fitting.effort import EFFORTS, Effort
from bayes_sd.fitting.problem import Problem, pymc_model
from bayes_sd.model.batch_cap import Limits, posterior_limits
from bayes_sd.model.measured_range import measured_range_of
from bayes_sd.model.run_states import learn_tails
from bayes_sd.posterior import Posterior, Variable

if TYPE_CHECKING:
    import pymc as pm

_FEWEST_DRAWS, _MOST_DRAWS = 10, 20_000
_LIBRARIES = ("numpy", "numba", "nutpie", "pymc", "pytensor", "arviz")


def check_settings(seed: int, draws: int) -> None:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"the seed must be a whole number from 0, not {seed!r}")
    if not isinstance(draws, int | np.integer) or not _FEWEST_DRAWS <= draws <= _MOST_DRAWS:
        raise InputError(
            f"draws must be a whole number from {_FEWEST_DRAWS} to {_MOST_DRAWS:,}, not {draws!r}"
        )


def fit_posterior(
    problem: Problem,
    *,
    model: "pm.Model | None" = None,
    seed: int = 0,
    draws: int = 1000,
    efforts: Sequence[Effort] = EFFORTS,
    executor: Executor | None = None,
    progress: Callable[[str], None] | None = None,
) -> Posterior:
    """`model` is the problem's, with the user's additions."""
    runs, design, start, rng = problem.runs, problem.design, problem.start, np.random.default_rng(seed)
    warn(*problem.notes)
    if progress:
        progress("Preparing the model. The first fit on a machine also compiles it, for about a minute")
    # The chains have the cores, and one thread keeps BLAS's sums in one order.
    with threadpool_limits(1):
        built = pymc_model(design)
        from bayes_sd.fitting.extensions import additions, coords_of
        from bayes_sd.fitting.sampler import sample

        added, model = (None, built) if model is None else (additions(model, built), model)
        values, stats, verdict = sample(
            design, model, added, rng, draws=draws, efforts=efforts, executor=executor, progress=progress
        )
        notes: list[str] = []
        limits = _limits(problem, rng, stats["diverging"].shape, notes)
        tails = learn_tails(
            runs, problem.setups, problem.screened, design, values, start.priors, start.spread
        )
    warn(*notes)
    screened = problem.screened.assign(length_cv=tails.length_cv, length_tail=tails.length_tail)
    kept = [problem.setups[row] for row in design.rows]
    variables = {
        name: Variable(coords_of(model, name, drawn.shape[2:]), drawn)
        for name, drawn in values.items()
        if drawn.size
    }
    return Posterior(
        variables=variables | limits,
        cells=list(design.cells),
        sample_stats=stats,
        verdict=verdict,
        runs=runs,
        screened=screened,
        spread=tails.calibration,
        measured_range=measured_range_of(runs.iloc[design.rows], kept, screened.iloc[design.rows]),
        priors=start.priors,
        prior_name=start.name,
        inherited=start.inherited,
        catalogue=problem.catalogue,
        seed=int(seed),
        notes=[*runs.attrs.get("skipped", []), *problem.notes, *notes],
        versions={"bayes_sd": __version__, "python": platform.python_version()}
        | {name: version(name) for name in _LIBRARIES},
        by=problem.by,
        findings=criticise(problem, values),
        law=problem.law,
        pooling=problem.pooling,
        added_terms=added or (),
    )


def _limits(
    problem: Problem, rng: np.random.Generator, shape: tuple[int, ...], notes: list[str]
) -> dict[str, Variable]:
    design, found = problem.design, []
    for place in range(len(design.coords["deployment"])):
        rows = design.rows[design.data["run_deployment"] == place]
        setups, screened = [problem.setups[row] for row in rows], problem.screened.iloc[rows]
        found.append(
            posterior_limits(setups, screened, problem.start.priors, rng, shape[0] * shape[1], notes)
        )
    coords, values = {"deployment": design.coords["deployment"]}, np.array(found, dtype=np.float32)
    return {
        name: Variable(coords, values[:, column].T.reshape(*shape, -1))
        for column, name in enumerate(Limits._fields)
    }

"""The functions that make, open and cross-validate a `Fit`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from bayes_sd import storage
from bayes_sd.cases.table import with_entries
from bayes_sd.catalogue import Catalogue
from bayes_sd.catalogue.lookup import Source
from bayes_sd.errors import warn
from bayes_sd.prediction.caveats import caveats
from bayes_sd.result import Fit, runs_and_catalogue

if TYPE_CHECKING:
    from concurrent.futures import Executor

    import pymc as pm

    from bayes_sd.fitting.problem import Problem
    from bayes_sd.validation.holdout import Validation

# The options with which `build_model` made each model, so that `fit` need not be told again.
_built_with: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def fit(
    runs: Any,
    *,
    prior: str | Path | Fit | None = None,
    seed: int = 0,
    draws: int = 1000,
    set: Mapping[str, Any] | None = None,
    catalogue: Catalogue | str | Path | None = None,
    progress: bool = True,
    by: str | Iterable[str] | None = None,
    law: str | None = None,
    pooling: str | None = None,
    model: pm.Model | None = None,
    executor: Executor | None = None,
) -> Fit:
    """Fit the latency model to runs: a DataFrame, a file, a folder, a glob, or a list of them.

    `prior` is "reference" (the default), "weak", a TOML file of priors, or an earlier fit. `draws` is for
    each of four chains; more are taken if the checks need them. `set` gives values that the files do not, and
    `catalogue` is a TOML file of further LLMs and GPUs. Runs that differ in a column of your own, named in
    `by`, are variants of one deployment. `law="paper"` and `pooling="none"` are plainer models, to compare
    with.

    `model` is one from `build_model`, with whatever you added to it. The options that it was built with hold,
    unless you give them again. The chains run in threads, or else on `executor`.
    """
    from bayes_sd.fitting.run import check_settings, fit_posterior

    check_settings(seed, draws)
    given: dict[str, Any] = {
        "prior": prior,
        "set": set,
        "catalogue": catalogue,
        "by": by,
        "law": law,
        "pooling": pooling,
    }
    built = next((options for one, options in _built_with.items() if one is model), {})
    problem = _problem(runs, **(built | {name: value for name, value in given.items() if value is not None}))
    posterior = fit_posterior(
        problem, model=model, seed=seed, draws=draws, executor=executor, progress=_say if progress else None
    )
    warn(*caveats(posterior))
    return Fit(posterior, model)


def build_model(
    runs: Any,
    *,
    prior: str | Path | Fit = "reference",
    set: Mapping[str, Any] | None = None,
    catalogue: Catalogue | str | Path | None = None,
    by: str | Iterable[str] | None = None,
    law: str = "step",
    pooling: str = "partial",
) -> pm.Model:
    """The PyMC model that `fit` samples for these runs. Sample it, or add to it and pass it to `fit`."""
    from bayes_sd.fitting.problem import pymc_model

    options: dict[str, Any] = {
        "prior": prior,
        "set": set,
        "catalogue": catalogue,
        "law": law,
        "pooling": pooling,
    }
    problem = _problem(runs, by=by, **options)
    model = pymc_model(problem.design)
    _built_with[model] = options | {"by": problem.by}
    return model


def _problem(
    runs: Any,
    prior: str | Path | Fit = "reference",
    set: Mapping[str, Any] | None = None,
    catalogue: Catalogue | str | Path | None = None,
    **options: Any,
) -> Problem:
    from bayes_sd.fitting.problem import pose
    from bayes_sd.storage.priors import starting_point

    table, catalogue = runs_and_catalogue(runs, set, catalogue)
    return pose(
        table, catalogue, starting_point(prior._posterior if isinstance(prior, Fit) else prior), **options
    )


def validate(
    runs: Any,
    *,
    holdout: str = "sweep",
    metric: str = "latency",
    folds: int = 5,
    prior: str | Path = "reference",
    seed: int = 0,
    draws: int = 1000,
    executor: Executor | None = None,
    set: Mapping[str, Any] | None = None,
    catalogue: Catalogue | str | Path | None = None,
    progress: bool = True,
    by: str | Iterable[str] | None = None,
) -> Validation:
    """Fit without some of the runs and predict those, in at most `folds` turns.

    `holdout` is "sweep", "size", "gpu", "k" or "high-load". The folds run in turn, or else on
    `executor`. The other arguments are those of `fit`.
    """
    from bayes_sd.validation.holdout import cross_validate

    table, catalogue = runs_and_catalogue(runs, set, catalogue)
    found = cross_validate(
        table,
        catalogue,
        holdout=holdout,
        metric=metric,
        folds=folds,
        prior=prior,
        seed=seed,
        draws=draws,
        by=by,
        executor=executor,
        progress=_say if progress else None,
    )
    warn(*found.warnings)
    return found


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def load(path: str | Path, *, catalogue: Source | Iterable[Source] | None = None) -> Fit:
    """Open a saved fit. The word "reference" opens the one that ships with the package.

    `catalogue` adds entries to ask about: TOML files, a model's config.json or folder, "hf:ORG/NAME",
    or `{name: config}`.
    """
    return Fit(with_entries(storage.load(path), catalogue))

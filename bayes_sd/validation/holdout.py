"""Cross-validation: fit on some runs, predict the others."""

import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from bayes_sd.catalogue import Catalogue
from bayes_sd.display import Displayed, View
from bayes_sd.errors import BayesSDWarning, InputError
from bayes_sd.fitting.problem import pose, with_variants
from bayes_sd.fitting.run import check_settings, fit_posterior
from bayes_sd.fitting.starting_point import StartingPoint
from bayes_sd.model.setups import setups_of
from bayes_sd.screening.operating_points import screen
from bayes_sd.storage.priors import starting_point
from bayes_sd.validation.least_squares import least_squares_latency
from bayes_sd.validation.scores import compared, observed_values, predictive_draws, scores
from bayes_sd.validation.splits import Fold, folds_of


@dataclass(frozen=True, repr=False)
class Validation(Displayed):
    """`predictions` has a row for each held-out run, and `scores` one for each fold and one for all."""

    predictions: pd.DataFrame
    scores: pd.DataFrame
    warnings: list[str]

    def _view(self) -> View:
        return View(str(self), table=self.scores)

    def __str__(self) -> str:
        found = self.scores.iloc[-1]
        baseline = (
            f" (least squares: {found.least_squares_error:.1%})" if found.least_squares_error >= 0 else ""
        )
        return (
            f"On {found.runs:,} held-out runs the median error is {found.error:.1%}{baseline}, and the "
            f"90% band holds {found.coverage_90:.0%} of them."
        )


def cross_validate(
    runs: pd.DataFrame,
    catalogue: Catalogue,
    *,
    holdout: str,
    metric: str,
    folds: int,
    prior: str | Path,
    seed: int,
    draws: int,
    by: str | Iterable[str] | None = None,
    executor: Executor | None = None,
    progress: Callable[[str], None] | None = None,
) -> Validation:
    if folds < 2:
        raise InputError(f"folds must be at least 2, not {folds}")
    check_settings(seed, draws)
    start, (runs, by) = starting_point(prior), with_variants(runs, by)
    setups = setups_of(runs, catalogue, start.priors, by)
    screened, notes = screen(runs, setups), []
    if seen := start.deployments & {setup.deployment.label for setup in setups}:
        notes.append(
            f"The prior ({start.name}) has seen runs of {min(seen)}, so the weak prior is used instead."
        )
        start = starting_point("weak")
    runs = runs.assign(observed=observed_values(runs, screened, metric))
    if unscored := int(runs.observed.isna().sum()):
        notes.append(
            f"{unscored:,} of {len(runs):,} runs are not scored: "
            f"they are saturated, cut off, or give no {metric}."
        )
    scored = [
        fold._replace(test=fold.test.dropna(subset="observed"))
        for fold in folds_of(runs, setups, screened, holdout, folds, seed)
        if fold.test.observed.notna().any()
    ]
    if not scored:
        raise InputError(f"no held-out run is a steady one that gives {metric}")
    run = partial(_run_fold, catalogue=catalogue, metric=metric, start=start, by=by, seed=seed, draws=draws)
    pending = [executor.submit(run, fold).result if executor else partial(run, fold) for fold in scored]
    results = []
    for result in pending:
        results.append(result())
        if progress:
            progress(f"Fitted {len(results)} of {len(pending)} folds")
    notes += [f"{fold.name}: {note}" for fold, (_, note) in zip(scored, results, strict=True) if note]
    predictions = pd.concat([table for table, _ in results], ignore_index=True)
    by_fold = [*(predictions.groupby("fold", sort=False) if len(scored) > 1 else ()), ("all", predictions)]
    return Validation(
        predictions, pd.DataFrame([{"fold": name} | scores(some) for name, some in by_fold]), notes
    )


def _run_fold(
    fold: Fold,
    catalogue: Catalogue,
    metric: str,
    start: StartingPoint,
    by: tuple[str, ...],
    seed: int,
    draws: int,
) -> tuple[pd.DataFrame, str]:
    train = fold.train.drop(columns="observed").reset_index(drop=True)
    with warnings.catch_warnings(action="ignore", category=BayesSDWarning):
        posterior = fit_posterior(pose(train, catalogue, start, by), seed=seed, draws=draws)
        table = compared(predictive_draws(posterior, fold.test, metric), fold.test.observed.to_numpy())
        # Least squares has no model of acceptance, so it is told each run's own.
        baseline = least_squares_latency(train, fold.test, catalogue) if metric == "latency" else np.nan
    table = table.assign(least_squares=baseline, fold=fold.name, source=fold.test.source.to_numpy())
    return table, "" if posterior.verdict.passed else str(posterior.verdict)

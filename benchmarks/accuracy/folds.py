"""What every table needs: the public runs, short fits, and references that lack a source."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from filelock import FileLock

import bayes_sd
from bayes_sd import storage
from bayes_sd.catalogue import load_catalogue
from bayes_sd.fitting.effort import Effort
from bayes_sd.fitting.problem import pose
from bayes_sd.fitting.run import fit_posterior
from bayes_sd.model.hierarchy import SOURCE
from bayes_sd.model.priors import default_priors
from bayes_sd.model.setups import setups_of
from bayes_sd.posterior import Verdict
from bayes_sd.runs import validate_runs
from bayes_sd.screening.operating_points import screen
from bayes_sd.storage.priors import starting_point
from bayes_sd.validation.scores import compared, predictive_draws, scores
from benchmarks.build_reference import SEED, public_runs, reference_of

OUT = Path(__file__).parents[1] / "out" / hashlib.sha256(storage.REFERENCE.read_bytes()).hexdigest()[:8]
# Enough for medians and 90% bands. It is too short for the verdict, which would refuse these fits as priors.
SHORT = {"draws": 100, "efforts": [Effort(1, 100, 0.8, 6, chains=2)]}
UNJUDGED = Verdict(1.0, np.inf, np.inf, 0, 1.0)
MOST_SCORED = 200  # runs of a fold, drawn at random


class Data(NamedTuple):
    upstream: str | None
    tables: str | None


class Table(NamedTuple):
    jobs: list[partial]  # each takes `data`, and returns rows
    report: Callable  # from all their rows to those of the page


@cache
def runs_of(name, data):
    """Empty for a set that cannot be fetched and was not given."""
    if name in ("capacity-tax", "poisson-percentiles", "qwen35-mtp", "acceptance-by-k"):
        path = Path(data.tables or "") / f"{name}.csv"
        return pd.read_csv(path) if path.is_file() else pd.DataFrame()
    return bayes_sd.load_dataset(name, data.upstream)


@cache
def source_runs(source, data):
    runs = public_runs(data.upstream)
    return described(runs[runs[SOURCE] == source].drop(columns=SOURCE))


def described(runs):
    runs = validate_runs(runs.reset_index(drop=True))
    setups = setups_of(runs, load_catalogue(), default_priors())
    screened, targets = screen(runs, setups), [setup.deployment for setup in setups]
    return runs.assign(
        steady=screened.steady,
        batch=screened.batch,
        deployment=[target.label + str(target.workers) for target in targets],
        llm=[target.model for target in targets],
        gpu=[target.hardware for target in targets],
    )


def without(source, data):
    """The path of a reference that was built without this source."""
    path = OUT / f"without-{source}.nc"
    with FileLock(path.with_suffix(".lock")):
        if not path.is_file():
            runs = public_runs(data.upstream)
            storage.save(replace(reference_of(runs[runs[SOURCE] != source], **SHORT), verdict=UNJUDGED), path)
    return path


def fitted(runs, prior):
    if runs.empty:
        return storage.load(prior)
    problem = pose(runs.reset_index(drop=True), load_catalogue(), starting_point(prior))
    return fit_posterior(problem, seed=SEED, **SHORT)


def scored(posterior, test, timing):
    """The steady runs' mean of a timing, or else their median."""
    test = test[test.steady & ((test[f"{timing}_s"] > 0) | (test[f"{timing}_p50_s"] > 0))]
    test, found = test.sample(min(len(test), MOST_SCORED), random_state=SEED), []
    for has_mean, some in test.groupby(test[f"{timing}_s"] > 0):
        metric = timing if has_mean else f"{timing}_p50"
        rows = compared(predictive_draws(posterior, some, metric), some[f"{metric}_s"].to_numpy())
        found.append(rows.assign(**{name: some[name].to_numpy() for name in ("set", "row") if name in some}))
    return pd.concat(found) if found else pd.DataFrame()


def three_of_each(runs):
    """The rows of each deployment's lowest load, a middle one and its highest steady one."""
    steady = runs[runs.steady].sort_values("batch")
    return sorted(
        row
        for _, own in steady.groupby("deployment")
        for row in own.index[np.unique(np.linspace(0, len(own) - 1, 3).round().astype(int))]
    )


def percent(share):
    return "" if np.isnan(share) else f"{share:.1%}" if share < 0.0995 else f"{share:.0%}"


def figures(found):
    """The cells that most tables have."""
    one = scores(found)
    shares = {"Error": "error", "Holds": "coverage_90", "Width": "half_width"}
    return {
        "Runs": one["runs"],
        **{name: percent(one[key]) for name, key in shares.items()},
        "CRPS": f"{one['crps']:.3f}",
    }

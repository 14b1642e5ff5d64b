"""Rebuild models/reference.nc from the public sets: `make reference`.

It is one fit of them all, from the weak prior. Only what deployments share is kept.
"""

import argparse
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

from bayes_sd import BayesSDWarning, load_dataset, storage
from bayes_sd.catalogue import load_catalogue
from bayes_sd.fitting.diagnostics import judge
from bayes_sd.fitting.effort import EFFORTS
from bayes_sd.fitting.problem import pose
from bayes_sd.fitting.run import fit_posterior
from bayes_sd.law.first_token import USUAL_OPENING
from bayes_sd.model.findings import SET_ASIDE
from bayes_sd.model.hierarchy import COLUMNS, SOURCE
from bayes_sd.model.measured_range import measured_range_of
from bayes_sd.model.setups import DEPLOYMENT_COLUMNS, DRAFTER_COLUMNS, setups_of
from bayes_sd.posterior import Posterior
from bayes_sd.runs import validate_cases, validate_runs
from bayes_sd.storage.priors import starting_point

SETS = (
    *("qwen3-eagle", "llama-lengths", "inferencemax", "inferencemax-more", "aiconfigurator"),
    *("inferencex-long", "cloudrift", "dgx-spark", "gpustack", "atom", "disaggregated"),
)
OF_INFERENCEMAX = ("inferencemax-more", "disaggregated")
DRAWS, KEPT_DRAWS = 2750, 250  # of each chain
# More runs of one deployment say little more about what deployments share.
MOST_RUNS = 60
# Your servers are a source that the reference has not seen.
OF_A_SOURCE = ("source", "noise")
SEED = 0


@cache
def public_runs(data) -> pd.DataFrame:
    """With their `set`, their `row` in it, and their source. A source includes its copies in other sets."""
    tables = []
    for name in SETS:
        runs = validate_runs(load_dataset(name, data)).assign(set=name, row=lambda runs: range(len(runs)))
        source = runs.origin.replace("inferencex", "inferencemax") if "origin" in runs else name
        tables.append(runs.assign(**{SOURCE: "inferencemax" if name in OF_INFERENCEMAX else source}))
    runs = pd.concat(tables, ignore_index=True)
    is_tree = pd.to_numeric(runs.tree_topk, errors="coerce") > 1  # the law is of chains
    is_faulty_build = (runs.set == "inferencex-long") & runs.model.str.contains("Qwen3.5")
    return runs[~is_tree & ~is_faulty_build].reset_index(drop=True)


def problem_of(runs):
    start, catalogue = starting_point("weak"), load_catalogue()
    setups = setups_of(runs, catalogue, start.priors, (SOURCE,))
    # Without its acceptance, a run cannot tell a cheap drafter from a good one.
    is_known = np.array([setup.stated_survival() is not None for setup in setups])
    labels = pd.Series([setup.deployment.label for setup in setups], runs.index)
    # Whole server starts are left out, since screening reads a run beside the others of its start.
    starts = pd.Series(
        [one.sweep_label(sweep) for one, sweep in zip(setups, runs.sweep, strict=True)], runs.index
    )
    order = starts.map(pd.Series(np.random.default_rng(SEED).random(starts.nunique()), starts.unique()))
    before = order[is_known].groupby(labels).rank(method="min").reindex(runs.index)
    return pose(runs[before <= MOST_RUNS].reset_index(drop=True), catalogue, start, SOURCE)


def reference_of(runs, **options) -> Posterior:
    return shared_part(fit_posterior(problem_of(runs), seed=SEED, **options))


def shared_part(fit: Posterior) -> Posterior:
    """Without the runs, their sources, or any deployment's own parameters."""
    kept = slice(None, None, max(fit.shape[1] // KEPT_DRAWS, 1))
    names = [f"{group}_effect" for group in COLUMNS if group not in OF_A_SOURCE]
    # Three digits are far finer than any of them is known, and halve the file.
    effects = {
        name: variable._replace(values=variable.values[:, kept].astype(np.float16).astype(np.float32))
        for name, variable in fit.variables.items()
        if name in names
    }
    # A few deployments' runs can be read in two ways. That is in their own parameters, which are not kept.
    every_draw = [fit.variables[name].values.reshape(*fit.shape, -1) for name in effects]
    is_kept = fit.screened.status != SET_ASIDE
    runs = fit.runs[is_kept]
    setups = setups_of(runs, fit.catalogue, fit.priors)
    # The sets' tools and prompts say nothing about a user's, and their batch caps are not kept.
    blank = {"fill": 1.0, "opening": USUAL_OPENING, "workloads": [], "filled": [], "accepted_to": {}}
    return replace(
        fit,
        variables=effects,
        verdict=judge(np.concatenate(every_draw, axis=-1), fit.sample_stats),
        cells=[],
        sample_stats={name: values[:, kept] for name, values in fit.sample_stats.items()},
        runs=pd.DataFrame(),
        screened=pd.DataFrame(),
        cases=typical_cases(runs, setups),
        spread={name: fitted | {"deployments": {}} for name, fitted in fit.spread.items()},
        measured_range=measured_range_of(runs, setups, fit.screened[is_kept]) | blank,
        by=(),
        findings=[],
        notes=[],
    )


def typical_cases(runs, setups) -> pd.DataFrame:
    """A case for each deployment and drafter, at the median lengths and with no load or result."""
    owners = [(setup.drafter or setup.deployment).label for setup in setups]
    described = runs[[*DEPLOYMENT_COLUMNS, *DRAFTER_COLUMNS, "k", "alpha"]].groupby(owners, sort=False).last()
    lengths = (
        runs[["input_tokens", "output_tokens"]].groupby(owners).quantile(0.5, interpolation="lower").round()
    )
    return validate_cases(described.join(lengths).reset_index(drop=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder of the sets' upstream files; without it they are fetched")
    warnings.simplefilter("ignore", BayesSDWarning)
    built = reference_of(
        public_runs(parser.parse_args().data), draws=DRAWS, efforts=EFFORTS[:1], progress=print
    )
    print(built.verdict)
    storage.save(built, storage.REFERENCE)
    raise SystemExit(0 if built.verdict.passed else 3)

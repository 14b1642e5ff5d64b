"""The prior of a fit: a table of priors, and what an earlier fit learned under it."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from bayes_sd.errors import InputError
from bayes_sd.model.design import levels_of
from bayes_sd.model.hierarchy import COLUMNS, DELAYS, Inherited
from bayes_sd.model.priors import Priors
from bayes_sd.posterior import Posterior


class StartingPoint(NamedTuple):
    name: str
    priors: Priors
    inherited: Inherited
    spread: dict[str, dict]
    deployments: frozenset[str] = frozenset()  # whose runs went into it


def from_fit(name: str, earlier: Posterior, priors: Priors, changed: Collection[str] = ()) -> StartingPoint:
    """Each effect is inherited by itself.

    That leaves a little more uncertainty than their joint posterior has.

    What was learned under the `changed` entries of `priors` is left out, so that those take effect.
    """
    if not earlier.verdict.passed:
        raise InputError(f"--prior: {name} failed its checks, so it is no prior; fit it again first")
    if earlier.law != "step" or earlier.pooling == "none":
        raise InputError(f"--prior: {name} was fitted with --law paper or --pooling none, and shares nothing")
    learned = dict(earlier.inherited)
    for group, columns in COLUMNS.items():
        if variable := earlier.variables.get(f"{group}_effect"):
            mean, sd = (
                variable.values.mean(axis=(0, 1), dtype=float),
                variable.values.std(axis=(0, 1), dtype=float),
            )
            levels, names = variable.coords[levels_of(group)], variable.coords[columns]
            for row, column in np.ndindex(mean.shape):
                learned[group, levels[row], names[column]] = (
                    round(float(mean[row, column]), 4),
                    round(float(sd[row, column]), 4),
                )
    kept = {
        key: value for key, value in learned.items() if not any(_is_under(key, entry) for entry in changed)
    }
    spread = {} if any(entry.startswith("percentiles.") for entry in changed) else earlier.spread
    return StartingPoint(name, priors, kept, spread, frozenset(earlier.measured_range["deployments"]))


def _is_under(effect: tuple[str, str, str], entry: str) -> bool:
    """Whether an entry of the priors sets this effect's scale, or the ideal time that it multiplies."""
    (group, _, column), (section, name, *_) = effect, entry.split(".")
    return {
        "variation": name == group,
        "looseness": name == column,
        "cost": group == "shared" and name == column,
        "physics": group == "shared",
        "ttft": group == "shared" and column in DELAYS and name == column,
        "bend": group == "shared" and name == "shared" and column.startswith("bend"),
        "noise": group == "noise" and name == column,
        "acceptance": group == "acceptance" and name.startswith(column),
    }.get(section, False)

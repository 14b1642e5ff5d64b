"""Runs as flat arrays. The graph is the same for every table, so it is compiled only once."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_sd.law.load import crowding, variability
from bayes_sd.model.columns import Columns
from bayes_sd.model.hierarchy import Hierarchy
from bayes_sd.model.inheritance import Inheritance
from bayes_sd.model.screening import SATURATED, SET_ASIDE
from bayes_sd.model.setups import Setup


@dataclass(frozen=True)
class Design:
    arrays: dict[str, np.ndarray]
    # The names of the parameters. A point of the model is these four in this order.
    sweeps: list[str]
    quantities: list[str]
    members: list[str]
    shared: list[str]
    units: np.ndarray  # for each sweep and quantity, a number for its deployment or acceptance group
    rows: np.ndarray  # the runs that have a latency in the likelihood

    @property
    def size(self) -> int:
        return len(self.sweeps) + len(self.quantities) + len(self.members) + len(self.shared)

    def split(self, points: np.ndarray) -> list[np.ndarray]:
        """Into sweeps, quantities, members and the standard normals behind the shared effects."""
        return np.split(
            points, np.cumsum([len(self.sweeps), len(self.quantities), len(self.members)]), axis=-1
        )


def build_design(
    runs: pd.DataFrame,
    setups: list[Setup],
    screened: pd.DataFrame,
    hierarchy: Hierarchy,
    inherited: Inheritance,
) -> Design:
    columns = Columns(hierarchy)
    rows = np.flatnonzero(screened.status != SET_ASIDE)
    kept = screened.iloc[rows]
    hit_rates = [
        _hit_rate(setup, drafts, requests)
        for setup, drafts, requests in zip(setups, runs.drafts, runs.requests, strict=True)
    ]
    columns.add_acceptance(setups, runs.drafts.to_numpy(), hit_rates)
    labels, closed = runs.sweep.tolist(), (runs.arrivals == "closed").tolist()
    for row, status, batch, ttft in zip(rows, kept.status, kept.batch, kept.ttft, strict=True):
        columns.add_run(setups[row], labels[row], batch, hit_rates[row], saturated=status == SATURATED)
        columns.add_ttft(setups[row].deployment, observed=ttft > 0, bursts=closed[row] and batch > 1)
    members, shared = columns.add_priors(inherited)

    arrays = columns.arrays()
    mean, mix = inherited.joint_prior(shared)
    # Inferred rounds are not known yet, and the arrivals in a step matter too little to wait for them.
    steps = arrays["stated_rounds"] + arrays["infers_rounds"] * arrays["decoded"] / 2 + 1
    gaps = variability(runs.arrivals.to_numpy(), runs.burstiness.to_numpy())[rows]
    arrays |= crowding(gaps, (kept.batch.to_numpy() - 1) / steps)._asdict()
    arrays |= {
        "shared_mean": mean,
        "shared_mix": mix.ravel(),
        "log_latency": np.log(kept.latency.to_numpy()),
        "log_ttft": np.log(kept.ttft.fillna(1.0).to_numpy()),
        "has_ttft": kept.ttft.notna().to_numpy(float),
        **{name: kept[name].to_numpy() for name in ("batch", "doubt", "ttft_doubt", "feedback")},
    }
    return Design(
        {name: np.array(array, order="C") for name, array in arrays.items()},
        list(columns.sweeps),
        [quantity.name for quantity in columns.quantities],
        [effect.name for effect in members],
        [effect.name for effect in shared],
        columns.units(),
        rows,
    )


def _hit_rate(setup: Setup, drafts: float, requests: float) -> float:
    """The share of steps that had a draft. vLLM's acceptance leaves the others out. NaN if unknown."""
    if not (setup.looks_up and setup.acceptance_is_measured):
        return 1.0
    survival = setup.stated_survival()
    if survival is None or math.isnan(drafts * requests):
        return math.nan
    steps = requests * setup.decoded - drafts * survival.sum()
    return max(drafts, 0.5) / max(steps, drafts, 1.0)

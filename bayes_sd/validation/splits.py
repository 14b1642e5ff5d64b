"""Ways to hold runs out. Each leaves out whole groups, because runs of one server start share an error."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.errors import InputError
from bayes_sd.model.setups import Setup

HOLDOUTS = ("sweep", "size", "gpu", "k", "high-load")


class Fold(NamedTuple):
    name: str
    train: pd.DataFrame
    test: pd.DataFrame


def folds_of(
    runs: pd.DataFrame, setups: list[Setup], screened: pd.DataFrame, holdout: str, most: int, seed: int
) -> list[Fold]:
    """With more groups than `most`, the groups are dealt at random into that many folds."""
    sweeps = [setup.sweep_label(sweep) for setup, sweep in zip(setups, runs.sweep, strict=True)]
    if holdout == "high-load":
        high = _above_half(runs, screened, np.array(sweeps))
        if high.all() or not high.any():
            raise InputError(
                "cannot hold out the high-load end: "
                "no sweep has runs both below and above half of its top throughput"
            )
        return [Fold("high load", runs[~high], runs[high])]
    groups = {
        "sweep": sweeps,
        "size": [setup.deployment.model for setup in setups],
        "gpu": [setup.deployment.hardware for setup in setups],
        "k": [f"k = {setup.k}" for setup in setups],
    }
    if holdout not in groups:
        raise InputError(f"cannot hold out {holdout!r}; choose from {', '.join(HOLDOUTS)}")
    codes, names = pd.factorize(np.array(groups[holdout]))
    if len(names) < 2:
        raise InputError(f"cannot hold out a {holdout}: all the runs have the same one ({names[0]})")
    if len(names) > most:
        codes = (np.random.default_rng(seed).permutation(len(names)) % most)[codes]
        names = [f"fold {number + 1}" for number in range(most)]
    return [Fold(str(name), runs[codes != code], runs[codes == code]) for code, name in enumerate(names)]


def _above_half(runs: pd.DataFrame, screened: pd.DataFrame, sweeps: np.ndarray) -> np.ndarray:
    throughput = runs.achieved_rps.fillna(runs.rps).fillna(runs.concurrency / screened.latency)
    return (runs.rps.fillna(throughput) > throughput.groupby(sweeps).transform("max") / 2).to_numpy()

"""The table of the frontier plot: the tokens/s that a GPU gives, at each speed for a user."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.cases.filling import LOAD_COLUMNS, Filler
from bayes_sd.cases.table import listed
from bayes_sd.errors import InputError, warn
from bayes_sd.posterior import Posterior
from bayes_sd.prediction import bands
from bayes_sd.prediction.caveats import caveats, start_warnings
from bayes_sd.reporting.plotted import MOST_LINES, PlottedServer, servers_of
from bayes_sd.reporting.tables import measured_values
from bayes_sd.reporting.wording import with_variants

_LOADS, _SPEEDS, _MOST_BATCH = 16, 24, 4096


def frontier_servers(posterior: Posterior, columns: Mapping[str, Any]) -> list[PlottedServer]:
    """Without `hardware`, one for each GPU that the model was measured on."""
    given = listed(columns)
    if loads := [name for name in LOAD_COLUMNS if name in given]:
        raise InputError(f"the frontier runs from one request to a full batch, so it takes no {loads[0]}")
    first = {name: values[0] for name, values in given.items() if name == "model" and values}
    if "hardware" not in given and (measured := Filler(posterior).measured_choices(first, "hardware")):
        given["hardware"] = measured[:MOST_LINES]
        if len(measured) > MOST_LINES:
            warn(f"The plot shows {MOST_LINES} of {len(measured)} GPU types. Choose with --hardware.")
    return servers_of(posterior, given)


def frontier_table(servers: Sequence[PlottedServer], prob: float) -> pd.DataFrame:
    """For each server, the rows without speculation and those with the k that gives most at each speed."""
    parts, extrapolated = [], []
    for server in servers:
        server = replace(server, ks=sorted({0, *server.ks}))
        for drafts in sorted({k > 0 for k in server.ks}):
            rows, beyond = _frontier(server, prob, drafts=drafts)
            parts += rows
            extrapolated += beyond
    if not parts:
        raise InputError(" ".join(start_warnings(servers[0].predictor.feasibility, servers[0].setups[0])))
    warn(*caveats(servers[0].posterior, extrapolated))
    table = pd.concat(parts, ignore_index=True).drop_duplicates(ignore_index=True)
    figures = ["tokens_per_user", "median", "lower", "upper", "measured"]
    table = table[[*table.columns.drop(figures), *figures]]
    texts = table.select_dtypes(exclude="number").fillna("")
    return with_variants(table.assign(**texts), servers[0].posterior.by)


def _frontier(
    server: PlottedServer, prob: float, *, drafts: bool
) -> tuple[list[pd.DataFrame], list[list[str]]]:
    """The band and the runs, or nothing if the server does not start; and where its loads extrapolate."""
    ks = server.ks[1:] if drafts else [0]
    predictor, setup = server.predictor, server.setups[1 if drafts else 0]
    cap = np.median(predictor.curve(setup, new_run=False).cap)
    top = np.clip(cap, 2, min(server.largest_batch(setup), _MOST_BATCH))
    loads = np.unique(np.geomspace(1, top, _LOADS).round())
    cases = server.cases(ks, arrivals="closed", concurrency=loads.tolist())
    draws, extrapolated = np.empty((2, len(cases), predictor.draws.count)), []
    for own, metric in zip(draws, ("tpot", "throughput"), strict=True):
        for part in bands.simulate(predictor, cases, metric):
            own[part.rows] = part.values
            extrapolated += part.extrapolated * (metric == "tpot")
    tpot, throughput = draws.reshape(2, len(ks), len(loads), -1)
    medians = np.median(tpot, axis=-1)
    if not len(medians := medians[np.isfinite(medians) & (medians > 0)]):
        return [], []
    # A hair under the top speed, which half of the draws do not reach.
    speeds = np.geomspace(1 / medians.max(), 0.99 / medians.min(), _SPEEDS)
    gpus = setup.server.replica_gpus
    found = bands.band(
        np.array([_at_speeds(*each, speeds) for each in zip(tpot, throughput, strict=True)]), prob
    )
    best = found["median"].argmax(axis=0)
    described = bands.shown_columns(cases.drop(columns=list(LOAD_COLUMNS))).iloc[best * len(loads)]
    table = described.assign(
        tokens_per_user=speeds,
        **{part: values[best, np.arange(_SPEEDS)] / gpus for part, values in found.items()},
        measured=np.nan,
    )
    if (runs := server.runs).empty:
        return [table], extrapolated
    rows = server.posterior.runs.index.get_indexer(runs.index)
    tpots = measured_values(server.posterior, "tpot")[rows]
    points = table.iloc[np.searchsorted(speeds, 1 / tpots).clip(max=_SPEEDS - 1)].assign(
        tokens_per_user=1 / tpots,
        **dict.fromkeys(found, np.nan),
        measured=measured_values(server.posterior, "throughput")[rows] / gpus,
    )
    # Only a closed loop at the k that is drawn there should lie in the band.
    is_alike = (runs.k.to_numpy() == points.k) & (runs.arrivals == "closed").to_numpy()
    return [table, points[is_alike].dropna(subset=["tokens_per_user", "measured"])], extrapolated


def _at_speeds(tpot: np.ndarray, throughput: np.ndarray, speeds: np.ndarray) -> np.ndarray:
    """Speeds × draws, from loads × draws: the most throughput at that speed or more, or else 0."""
    limits = 1 / speeds[:, None, None]
    with np.errstate(invalid="ignore", divide="ignore"):
        shares = np.nan_to_num((limits - tpot[:-1]) / np.maximum(np.diff(tpot, axis=0), 0)).clip(0, 1)
    between = throughput[:-1] + shares * np.diff(throughput, axis=0)
    return np.where(tpot[:-1] <= limits, between, 0.0).max(axis=1)

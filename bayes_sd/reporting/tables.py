"""The table behind each plot."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.cases.table import case_columns, values_of
from bayes_sd.decisions.recommend.break_even import paying_loads
from bayes_sd.errors import InputError, warn
from bayes_sd.posterior import Posterior
from bayes_sd.prediction import bands
from bayes_sd.prediction.caveats import caveats, extrapolations
from bayes_sd.prediction.costs import phases_of
from bayes_sd.reporting.plotted import PlottedServer, amount_column, runs_like, servers_of
from bayes_sd.reporting.wording import with_variants
from bayes_sd.runs.columns import ACCEPTANCE_COLUMNS

_ALPHAS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
# Runs whose loads are within this share are paired for a measured speedup.
_SAME_LOAD = 0.02
MAP_LOADS = 8  # columns of the best-k map, each wide enough for its label


def bands_table(servers: Sequence[PlottedServer], metric: str, prob: float) -> pd.DataFrame:
    if metric == "capacity":
        cases = _joined([server.cases(**server.load) for server in servers])
    else:
        cases = _joined([server.cases(**server.loads()) for server in servers])
    posterior = servers[0].posterior
    return with_measured(posterior, cases, bands.predict(posterior, cases, metric=metric, prob=prob), metric)


def with_measured(
    posterior: Posterior, cases: pd.DataFrame, predicted: pd.DataFrame, metric: str
) -> pd.DataFrame:
    """The predictions for `cases`, then a row for each run of the same setups and kind of load."""
    predicted = (
        with_variants(predicted, posterior.by).assign(measured=np.nan, fit_status="").reset_index(drop=True)
    )
    if posterior.runs.empty:
        return predicted
    runs, values = posterior.runs, measured_values(posterior, metric)
    setups = posterior.setups(cases)
    # The measured rows are described as their case is, so that they land in its panel and series.
    firsts = pd.DataFrame({"setup": map(id, setups), "arrivals": predicted.arrivals}).drop_duplicates().index
    pairs = [
        (first, row)
        for first, rows in zip(firsts, runs_like(posterior, [setups[first] for first in firsts]), strict=True)
        for row in rows
        if runs.arrivals.iloc[row] == predicted.arrivals[first] and np.isfinite(values[row])
    ]
    if not pairs:
        return predicted
    owners, rows = map(list, zip(*{row: (first, row) for first, row in pairs}.values(), strict=True))
    points = predicted.loc[
        owners, [name for name in predicted if name in (*case_columns(posterior), "variant")]
    ].assign(
        **{name: runs[name].to_numpy()[rows] for name in ("rps", "concurrency") if name in predicted},
        measured=values[rows],
        fit_status=posterior.screened.status.to_numpy()[rows],
        extrapolates="",
    )
    return pd.concat([predicted, points], ignore_index=True)


def measured_values(posterior: Posterior, metric: str) -> np.ndarray:
    """Each run's own value of a metric, or NaN."""
    runs = posterior.runs
    latency = runs.latency_s.fillna(runs.ttft_s + (runs.output_tokens - 1) * runs.tpot_s).to_numpy()
    if metric == "speedup":
        baselines = np.full(len(runs), np.nan)
        setups = posterior.setups(runs)
        amounts = np.where(runs.arrivals == "closed", runs.concurrency, runs.rps)
        arrivals = runs.arrivals.to_numpy()
        for row, off in enumerate(runs_like(posterior, [bands.without_speculation(each) for each in setups])):
            same_load = (arrivals[off] == arrivals[row]) & np.isclose(
                amounts[off], amounts[row], rtol=_SAME_LOAD
            )
            if same_load.any():
                baselines[row] = latency[off][same_load].mean()
        return baselines / latency
    if metric == "throughput":
        in_flight = runs.concurrency.where(runs.arrivals == "closed") * posterior.measured_range["fill"]
        rates = runs.achieved_rps.fillna(in_flight.clip(lower=1) / latency).fillna(runs.rps)
        return np.asarray(rates * runs.output_tokens)
    if metric == "tpot":
        return np.asarray(runs.tpot_s.fillna((latency - runs.ttft_s) / (runs.output_tokens - 1)))
    if metric == "batch":
        return posterior.screened.running.to_numpy()
    return latency if metric == "latency" else np.asarray(runs.get(f"{metric}_s", np.nan * latency))


def speedup_table(servers: Sequence[PlottedServer], prob: float) -> pd.DataFrame:
    _need_speculation(servers)
    parts = [
        server.cases([k for k in server.ks if k], **server.loads(up_to_baseline=True)) for server in servers
    ]
    cases, posterior = _joined(parts), servers[0].posterior
    predicted = bands.predict(posterior, cases, metric="speedup", prob=prob)
    break_evens = np.empty((len(cases), 3))
    for rows, setup, load in bands.grouped_loads(posterior, cases):
        _, stop = paying_loads(servers[0].predictor, setup, load)
        break_evens[rows] = list(bands.band(stop, prob).values())
    predicted[["break_even", "break_even_lower", "break_even_upper"]] = break_evens
    return with_measured(posterior, cases, predicted, "speedup")


def phases_table(servers: Sequence[PlottedServer], prob: float) -> pd.DataFrame:
    """A row for each phase of each case, and one for their total. Without loads: a low and a high one."""
    parts = []
    for server in servers:
        loads = server.loads(up_to_baseline=True)
        if (column := amount_column(loads)) not in server.load:
            ladder = loads[column]
            loads[column] = [ladder[0], ladder[-1 if column == "concurrency" else len(ladder) // 2]]
        parts.append(server.cases(**loads))
    cases, predictor = _joined(parts), servers[0].predictor
    found, extrapolated = [], []
    for rows, setup, load in bands.grouped_loads(predictor.posterior, cases):
        outcome = predictor.outcome(setup, load, new_run=False)
        for index, (row, batch) in enumerate(zip(rows, outcome.batch, strict=True)):
            times = phases_of(predictor, outcome, index) | {"total": outcome.metric("latency")[index]}
            found += [{"row": row, "phase": name, **bands.band(times[name], prob)} for name in times]
            extrapolated.append(extrapolations(predictor.posterior, setup, np.median(batch)))
    warn(*caveats(predictor.posterior, extrapolated))
    times_table = pd.DataFrame(found).sort_values("row", kind="stable").set_index("row")
    return (
        with_variants(bands.shown_columns(cases), predictor.posterior.by)
        .join(times_table.astype(dict.fromkeys(("median", "lower", "upper"), float)))
        .reset_index(drop=True)
    )


def alphas_around(given: Sequence[Any]) -> list[Any]:
    """The rows of the best-k map: those given, or the usual ones with the one that was."""
    return list(given) if len(given) > 1 else [*(alpha for alpha in _ALPHAS if alpha not in given), *given]


def best_k_grid(posterior: Posterior, columns: Mapping[str, Any]) -> tuple[list[PlottedServer], list[Any]]:
    """The servers, each with the k to choose from, and the acceptances."""
    alphas = alphas_around([] if columns.get("alpha") is None else values_of(columns["alpha"]))
    servers = servers_of(posterior, {**columns, **dict.fromkeys(ACCEPTANCE_COLUMNS), "alpha": alphas[-1]})
    if columns.get("k") is None:
        servers = [replace(server, ks=list(range(max(server.ks) + 1))) for server in servers]
    return servers, alphas


def best_k_table(servers: Sequence[PlottedServer], alphas: Sequence[Any]) -> pd.DataFrame:
    """For each load and acceptance, the k with the lowest median latency and its chance of being best."""
    _need_speculation(servers)
    posterior, parts, extrapolated = servers[0].posterior, [], []
    for server in servers:
        choices = sorted({0, *server.ks})
        cases = server.cases(choices, **server.loads(MAP_LOADS), alpha=alphas)
        draws = np.empty((len(cases), server.predictor.draws.count))
        for part in bands.simulate(server.predictor, cases, "latency", new_run=False):
            draws[part.rows] = part.values
            extrapolated += part.extrapolated
        # Options multiply in order, and `cases` puts k first.
        cells = cases.tail(len(cases) // len(choices)).reset_index(drop=True)
        latency = draws.reshape(len(choices), len(cells), -1)
        medians = bands.quantiles(latency, [0.5])[0]
        best = medians.argmin(axis=0)
        wins = (latency.argmin(axis=0) == best[:, None]) & np.isfinite(latency.min(axis=0))
        sustained = np.isfinite(medians.min(axis=0))
        parts.append(
            bands.shown_columns(cells.drop(columns="k")).assign(
                best_k=np.where(sustained, np.array(choices)[best], np.nan),
                p_best=np.where(sustained, wins.mean(axis=1), np.nan),
                latency_s=medians.min(axis=0),
            )
        )
    warn(*caveats(posterior, extrapolated))
    return with_variants(pd.concat(parts, ignore_index=True), posterior.by)


def _need_speculation(servers: Sequence[PlottedServer]) -> None:
    if not all(any(server.ks) for server in servers):
        raise InputError(
            "this plot is about speculation: give a k above 0, and a method such as --method eagle3"
        )


def _joined(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Servers that differ only in their drafter share the cases without speculation."""
    cases = pd.concat(parts, ignore_index=True)
    return cases.drop_duplicates(list(cases.columns.drop("source")), ignore_index=True)

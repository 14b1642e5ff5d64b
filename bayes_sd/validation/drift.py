"""Whether new runs are what an earlier fit expected."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_sd.display import Displayed, View
from bayes_sd.errors import InputError
from bayes_sd.model.findings import SATURATED
from bayes_sd.model.setups import Setup
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.caveats import caveats
from bayes_sd.prediction.finding_text import on_one_screen
from bayes_sd.screening.benchmark_faults import fault_findings
from bayes_sd.screening.operating_points import screen
from bayes_sd.servers.versions import engine_family, release_of
from bayes_sd.validation.scores import compared, observed_values, predictive_draws

# The level of each of the two tests, over all the deployments together.
ALARM = 0.02


@dataclass(frozen=True, repr=False)
class Drift(Displayed):
    """`deployments` has, for each: `ratio` (measured over expected), `p_value` and `drifted`.

    `compared_with` is the fit's deployment that it was held against: itself, the same before an upgrade, or
    blank if the fit has neither.
    """

    predictions: pd.DataFrame
    deployments: pd.DataFrame
    warnings: list[str]

    @property
    def drifted(self) -> bool:
        return bool(self.deployments.drifted.any())

    def _view(self) -> View:
        return View(str(self), table=self.deployments)

    def __str__(self) -> str:
        table = self.deployments
        if self.drifted:
            changes = "; ".join(_change(row) for _, row in table[table.drifted].iterrows())
            return f"The server has drifted: {changes}. Fit again on new runs."
        if (table.compared_with == "").all():
            return "Drift cannot be judged: the fit has no runs of these deployments, with any engine."
        return "No drift: the new runs are within what the fit expects."


def _change(row: pd.Series) -> str:
    is_upgrade = row.compared_with not in ("", row.deployment)
    expected = f"it was as {row.compared_with}" if is_upgrade else "expected"
    if row.p_level <= row.p_value:
        return f"{row.deployment} is {row.ratio:.2f} times as slow as {expected}"
    return f"{row.deployment} responds to load or k otherwise than {expected}"


def check_drift(posterior: Posterior, runs: pd.DataFrame, metric: str) -> Drift:
    """Ranks the new runs' mean residual, and their mean square, among those of an unchanged server."""
    setups = posterior.setups(runs)
    screened = screen(runs, setups)
    faults = on_one_screen(fault_findings(runs, setups, screened), runs.source.tolist())
    runs, earlier = _before_any_upgrade(posterior, runs, setups)
    observed = observed_values(runs, screened, metric)
    # A run that overloaded the server has no steady value, but it does say that the server was that slow.
    overloaded = (
        (screened.status == SATURATED) & runs.rps.notna() & (runs.achieved_rps < 0.8 * runs.rps)
    ).to_numpy()
    kept = np.flatnonzero(np.isfinite(observed) | overloaded)
    if not len(kept):
        raise InputError(". ".join([f"none of the new runs is a steady one that gives {metric}", *faults]))
    notes = caveats(posterior, about=earlier) + faults
    if len(kept) < len(runs):
        notes.append(
            f"{len(runs) - len(kept):,} of {len(runs):,} runs are not compared: "
            f"they are not steady, or give no {metric}."
        )
    # An overload is held against steady traffic, since a run of any length would end in a finite time.
    # The draws of one setup share their run noise, which only makes the alarm more cautious.
    draws = predictive_draws(
        posterior, runs.assign(achieved_rps=runs.achieved_rps.mask(overloaded)).iloc[kept], metric
    )
    observed = np.where(overloaded, np.inf, observed)[kept]
    values = np.column_stack([draws, observed])
    middle = np.minimum(np.median(draws, axis=1), 1e9)[:, None]
    residuals = np.log(np.clip(values / middle, 0.1, 10))
    residuals -= np.median(residuals[:, :-1], axis=1, keepdims=True)
    standard = residuals / np.maximum(residuals[:, :-1].std(axis=1, keepdims=True), 0.01)

    labels = pd.Series([setups[row].deployment.label for row in kept])
    rows = []
    for label, some in labels.groupby(labels).indices.items():
        level, scatter = standard[some].mean(axis=0), (standard[some] ** 2).mean(axis=0)
        p_level, p_scatter = (
            np.mean(np.abs(statistic) >= abs(statistic[-1])) for statistic in (level, scatter)
        )
        ratio = np.exp(np.median(residuals[some, -1]))
        known = earlier[kept[some[0]]].deployment.label
        known = known if known in posterior.measured_range["deployments"] else ""
        rows.append(
            {
                "deployment": label,
                "compared_with": known,
                "runs": len(some),
                "ratio": ratio,
                "p_level": p_level,
                "p_value": min(p_level, p_scatter),
            }
        )
        if not known:
            notes.append(f"The fit has no runs of {label}, so only a large difference can show.")
        elif known != label:
            notes.append(f"The fit has no runs of {label}, so it is compared with {known}.")
    table = pd.DataFrame(rows)
    # No p-value can be below one over the number of draws.
    table["drifted"] = table.p_value <= max(ALARM / len(table), 1 / values.shape[1])
    steady = np.isfinite(observed)
    predictions = compared(draws[steady], observed[steady]).assign(
        source=runs.source.to_numpy()[kept][steady]
    )
    return Drift(predictions, table, notes)


def _before_any_upgrade(
    posterior: Posterior, runs: pd.DataFrame, setups: list[Setup]
) -> tuple[pd.DataFrame, list[Setup]]:
    """The runs, under an engine with which the fit measured their deployment.

    Under its own, a new release would get the wide band of something that was never measured.
    """
    measured, engines = posterior.measured_range["deployments"], runs.engine.copy()
    labels = pd.Series([setup.deployment.label for setup in setups])
    known = {each["engine"] for each in measured.values()}
    for label, rows in labels.groupby(labels).indices.items():
        if label in measured:
            continue
        tried = sorted(known, key=lambda old: _nearness(old, setups[rows[0]].deployment.engine), reverse=True)
        alike = posterior.setups(runs.iloc[[rows[0]] * len(tried)].assign(engine=tried))
        if found := [each.deployment.engine for each in alike if each.deployment.label in measured]:
            engines.iloc[rows] = found[0]
    runs = runs.assign(engine=engines)
    return runs, posterior.setups(runs)


def _nearness(old: str, new: str) -> tuple[bool, bool, list[int], str]:
    """The same engine comes first: its last release before the new one, or else its next after."""
    is_before = release_of(old) <= release_of(new) or not release_of(new)
    release = [part if is_before else -part for part in release_of(old)]
    return engine_family(old) == engine_family(new), is_before, release, old

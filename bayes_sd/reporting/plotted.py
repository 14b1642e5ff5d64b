"""What a plot is about: the servers, draft lengths and loads, with defaults for all that is left out."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.cases.filling import LOAD_COLUMNS, Case
from bayes_sd.cases.similar_runs import SAME_LENGTH
from bayes_sd.cases.table import complete_cases, listed, stated
from bayes_sd.errors import InputError, warn
from bayes_sd.model.findings import USED
from bayes_sd.model.measured_range import bounds_of
from bayes_sd.model.setups import Setup
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.caveats import start_warnings
from bayes_sd.prediction.outcome import Predictor, capacity
from bayes_sd.reporting.wording import as_option

MOST_PANELS = 12
# More bands than this hide each other.
MOST_LINES = 5
_MOST_KS = 5
_USUAL_KS = (1, 2, 4, 6)
LOADS = 32
# Concurrencies go up to the measured ones, or to the batch cap within these bounds.
_LEAST_TOP, _MOST_TOP = 4, 256
# Far beyond the measured batches, a band says little and would take most of the axis.
_PAST_MEASURED, _LEAST_BATCH = 2, 16
# Rates run between these shares of capacity. So few that each gets a label are rounded further.
_IDLE, _FULL, _LABELLED_LOADS = 0.02, 0.95, 12


@dataclass(frozen=True, eq=False)
class PlottedServer:
    """One deployment, drafter and workload. `case` has neither k nor a load."""

    predictor: Predictor
    case: Case
    ks: list[int]
    load: Case  # the load columns that the user gave, each as a list

    @property
    def posterior(self) -> Posterior:
        return self.predictor.posterior

    def cases(self, ks: Sequence[int] | None = None, **columns: Any) -> pd.DataFrame:
        options = {"k": self.ks if ks is None else ks} | self.case | columns
        return complete_cases(self.posterior, None, options, guessed={})

    @cached_property
    def setups(self) -> list[Setup]:
        return self.posterior.setups(self.cases())

    @cached_property
    def runs(self) -> pd.DataFrame:
        """The steady runs of these setups, under any load."""
        if (runs := self.posterior.runs).empty:
            return runs
        rows = sorted({row for rows in runs_like(self.posterior, self.setups) for row in rows})
        return runs.iloc[rows][self.posterior.screened.status.to_numpy()[rows] == USED]

    def largest_batch(self, setup: Setup) -> float:
        """That a plot goes up to, if the server's cap allows."""
        return max(_PAST_MEASURED * bounds_of(self.posterior.measured_range, setup, "batch")[1], _LEAST_BATCH)

    def kind_of_load(self) -> Case:
        """The load columns but for the amount: as given, else as most runs were measured, else Poisson."""
        given = {name: values[0] for name, values in self.load.items()}
        if "arrivals" not in given and (given or self.runs.empty):
            given["arrivals"] = "closed" if given.keys() == {"concurrency"} else "poisson"
        elif not given:
            given["arrivals"] = self.runs.arrivals.mode()[0]
            alike = self.runs[self.runs.arrivals == given["arrivals"]]
            for name in ("concurrency", "burstiness"):
                if alike[name].notna().all() and alike[name].nunique() == 1:
                    given[name] = alike[name].iloc[0]
        given.pop(amount_column(given), None)
        return given

    def loads(self, count: int = LOADS, *, up_to_baseline: bool = False) -> Case:
        """Options for `cases`: the loads as given, or else `count` of them from idle to full."""
        kind = self.kind_of_load()
        column = amount_column(kind)
        if column in self.load:
            return kind | {column: self.load[column]}
        curves = [self.predictor.curve(setup, new_run=False) for setup in self.setups]
        if column == "concurrency":
            measured = self.runs.concurrency[self.runs.arrivals == "closed"] if len(self.runs) else [0]
            top = max(measured, default=0)
            top = top if top >= _LEAST_TOP else np.clip(np.median(curves[0].cap), _LEAST_TOP, _MOST_TOP)
            return kind | {column: np.unique(np.geomspace(1, top, count).round()).tolist()}
        largest = self.largest_batch(self.setups[0])
        most = [
            np.median(capacity(curve, min(kind.get("concurrency", largest), largest))) for curve in curves
        ]
        if not max(most) > 0:
            raise InputError(" ".join(start_warnings(self.predictor.feasibility, self.setups[0])))
        top = _FULL * ((most[0] or max(most)) if up_to_baseline else max(most))
        digits = 3 if count > _LABELLED_LOADS else 2
        return kind | {column: [float(f"{rate:.{digits}g}") for rate in np.linspace(_IDLE * top, top, count)]}


def amount_column(case: Mapping[str, Any]) -> str:
    return "concurrency" if case["arrivals"] == "closed" else "rps"


def servers_of(posterior: Posterior, columns: Mapping[str, Any]) -> list[PlottedServer]:
    """One for each combination of the listed values. An open choice takes the most measured value."""
    given = listed(columns)
    if methods := [method for method in given.get("method", []) if method != "none"]:
        given["method"] = methods  # Each is drawn beside no speculation anyway.
    # This also refuses unknown columns and impossible values, in the usual words.
    guessed: Case = {}
    first = {name: values[:1] for name, values in given.items()}
    drafting = [k for k in given.get("k", []) if k != 0]
    first |= {"k": drafting[:1]} if drafting else {}
    if posterior.runs.empty or methods:
        first.setdefault("k", [_USUAL_KS[-1] if methods else 0])
    probe = complete_cases(posterior, None, first, guessed=guessed).iloc[0]
    guessed.pop("k", None)
    if "method" in guessed and len(set(posterior.runs.method) - {"none"}) == 1:
        del guessed["method"]
    if guessed:
        warn(guess_notice(posterior, guessed))

    load = {name: given.pop(name) for name in LOAD_COLUMNS if name in given}
    for name in ("arrivals", "burstiness", *(["concurrency"] if "rps" in load else [])):
        if len(load.get(name, [])) > 1:
            raise InputError(f"a plot takes one value of {name}")
    if "arrivals" in load:
        load["arrivals"] = [probe.arrivals]
    shared = {name: value for name, value in guessed.items() if name not in ("engine", "drafter", "method")}
    described = complete_cases(posterior, None, shared | given | {"k": probe.k}, guessed={})
    described = described.drop(columns=[*LOAD_COLUMNS, "source"]).drop_duplicates()
    if len(described) > MOST_PANELS:
        raise InputError(f"{len(described)} panels are too many for one plot; the limit is {MOST_PANELS}")
    predictor = Predictor(posterior)
    cases = [stated(row, posterior.by) for row in described.drop(columns="k").to_dict("records")]
    return [PlottedServer(predictor, case, _ks(posterior, case, given.get("k")), load) for case in cases]


def guess_notice(posterior: Posterior, guessed: Case) -> str:
    texts = {name: f"{value:g}" if isinstance(value, float) else value for name, value in guessed.items()}
    words = [word for name, text in texts.items() for word in as_option(name, text, posterior.by)]
    return f"The fit has several choices, so this shows the most measured: {shlex.join(words)}"


def _ks(posterior: Posterior, case: Case, given: list[Any] | None) -> list[int]:
    """Those given, or else 0 and a spread of the measured ones."""
    if case["method"] == "none":
        return [0]
    if given:
        return sorted({int(k) for k in complete_cases(posterior, None, case | {"k": given}, guessed={}).k})
    ks, runs = np.array(_USUAL_KS), posterior.runs
    if len(runs):
        same = runs.method == case["method"]
        own = same & (runs.model == case["model"])
        ks = np.unique(runs.k[own if own.any() else same]) if same.any() else ks
    return [0, *np.unique(ks[np.linspace(0, len(ks) - 1, _MOST_KS).round().astype(int)]).astype(int).tolist()]


def runs_like(posterior: Posterior, setups: Sequence[Setup]) -> list[list[int]]:
    """For each setup, the rows of the runs that measured it."""
    by_server: dict[tuple[str, int], list[tuple[int, Setup]]] = {}
    for row, run in enumerate(posterior.setups(posterior.runs)):
        by_server.setdefault(((run.drafter or run.deployment).label, run.k), []).append((row, run))
    return [
        [
            row
            for row, run in by_server.get(((setup.drafter or setup.deployment).label, setup.k), [])
            if _same_requests(setup, run)
        ]
        for setup in setups
    ]


def _same_requests(case: Setup, run: Setup) -> bool:
    lengths = [case.input_tokens / run.input_tokens, case.output_tokens / run.output_tokens]
    return (
        all(1 / SAME_LENGTH < ratio < SAME_LENGTH for ratio in lengths)
        and case.workload in ("", run.workload)
        and (not case.k or bool(np.isclose(case.alpha, run.alpha, equal_nan=True)))
        and not (case.max_num_seqs < run.max_num_seqs or case.max_num_seqs > run.max_num_seqs)
    )

"""A question's columns, with those that a log of requests gives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from bayes_sd.cases.table import Cases, values_of
from bayes_sd.errors import Assumption, warn
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.bands import grouped_loads
from bayes_sd.prediction.long_requests import rejected_by
from bayes_sd.prediction.outcome import TIME_METRICS, Predictor
from bayes_sd.runs import read_table
from bayes_sd.runs.columns import known_column

if TYPE_CHECKING:
    import numpy as np

    from bayes_sd.readers.traffic.curve import Traffic
    from bayes_sd.readers.traffic.trace import Trace, TraceSource
    from bayes_sd.runs.load_profile import Profile


@dataclass(frozen=True, eq=False)
class Traced:
    columns: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    trace: Trace | None = None
    given: Mapping[str, Any] = field(default_factory=dict)  # the user's own columns
    curve: Traffic | None = None  # the trace's, if that is the load

    @cached_property
    def profile(self) -> Profile | None:
        """Of the whole trace, if that is the load and one rate does not describe it."""
        found = self.trace.whole_profile(self.given) if self.trace and self.curve else None
        return None if found is None or found.is_steady else found

    def replayed(
        self, posterior: Posterior, cases: pd.DataFrame, metric: str, *, new_run: bool
    ) -> Iterator[tuple[list[int], np.ndarray, np.ndarray]]:
        """Where the load is the `profile`: places among the cases, their draws and chances of overload."""
        if self.trace is None or metric not in TIME_METRICS:
            return
        from bayes_sd.prediction.replay import Replay

        predictor = Predictor(posterior)
        for rows, setup, load in grouped_loads(posterior, cases):
            served = predictor.feasibility.served_tokens(setup)
            if (rejected := rejected_by(setup, self.trace.request_tokens, served, are_counted=True)).share:
                warn(f"These times are as if every request were served, but {rejected}.")
            if self.profile:
                curves = [
                    predictor.curve(replace(setup, **mix), new_run=new_run) for mix in self.profile.mixes
                ]
                outcome = Replay(predictor, curves, self.profile, load)(load)
                yield rows, outcome.metric(metric), outcome.overloaded.mean(axis=1)

    def noted[A](self, answer: A) -> A:
        """Warns of the answer's caveats, and gives it back with the trace's before them."""
        own = answer.warnings  # type: ignore[attr-defined]
        warn(*(message for message in own if message not in self.notes))
        return replace(answer, warnings=list(dict.fromkeys([*self.notes, *own])))  # type: ignore[type-var]


def traced(
    source: TraceSource | Traced,
    columns: Mapping[str, Any],
    cases: Cases = None,
    *,
    load: Literal["peak", "harder", "whole", "curve"] | None = "peak",
) -> Traced:
    """A stated load stays. Otherwise it is the trace's "peak" rate, the "whole" trace, or its "curve".

    "harder" is the whole trace where it has surges or heavy stretches, and otherwise its peak rate.
    """
    if isinstance(source, Traced):
        return replace(source, columns=dict(columns))
    if source is None:
        return Traced(dict(columns))
    from bayes_sd.readers.traffic.trace import read_trace

    trace = read_trace(source)
    options = {**cases, **columns} if isinstance(cases, Mapping) else columns
    given = {name: value for name, value in options.items() if value is not None}
    taken = trace.lengths(given)
    stated = given.keys() | _filled_columns(cases)
    if "prefix_hit_rate" in stated - given.keys():
        taken.pop("prefix_hit_rate", None)
        taken.pop("input_tokens_shape", None)
    if load != "curve" and stated & {"rps", "concurrency"}:
        load = None
    if load and load != "curve" and trace.peak_rps:
        taken["rps"] = trace.peak_rps
    is_open = "rps" in stated or "concurrency" not in stated
    is_random = set(map(str.lower, map(str, values_of(given.get("arrivals", "poisson"))))) == {"poisson"}
    is_random &= "arrivals" not in stated - given.keys()
    if is_open and is_random and "burstiness" not in stated and (trace.burstiness or 1) < 1:
        taken["burstiness"] = trace.burstiness
    summary, *notes = trace.notes(taken, gives_load=load is not None)
    notes.insert(0, Assumption(summary))
    if trace.curve and load in ("peak", "harder", None):
        found = trace.unsteadiness(trace.whole_profile(given))
        if found and load != "harder":
            rate = "its peak rate" if load else "the load that you gave"
            notes.append(
                f"The trace has {' and '.join(found)}. This answer is for its overall lengths at {rate}. "
                "`predict`, `recommend` and `plan` follow the trace itself, if it is their only load."
            )
        load = "whole" if found and load == "harder" else None
    # Now, since they may explain an error to come.
    warn(*notes)
    return Traced({**columns, **taken}, notes, trace, given, trace.curve if load else None)


def _filled_columns(cases: Cases) -> set[str]:
    table = read_table(cases) if isinstance(cases, str | Path) else cases
    if not isinstance(table, pd.DataFrame):
        return set()
    return {
        known[0] for name, cells in table.items() if (known := known_column(name)) and cells.notna().any()
    }

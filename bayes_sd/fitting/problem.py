"""What a fit is asked to do: the runs, screened and laid out for the model, and the prior."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from bayes_sd.catalogue import Catalogue
from bayes_sd.errors import InputError
from bayes_sd.fitting.compiling import import_pytensor
from bayes_sd.fitting.starting_point import StartingPoint
from bayes_sd.model.design import Design, build_design
from bayes_sd.model.findings import SET_ASIDE, Finding
from bayes_sd.model.hierarchy import POOLINGS, Hierarchy
from bayes_sd.model.ideal import LAWS, Ideal
from bayes_sd.model.setups import Setup, setups_of
from bayes_sd.runs.cells import as_text
from bayes_sd.runs.columns import COLUMNS, known_column, snake_case
from bayes_sd.screening.benchmark_faults import fault_findings
from bayes_sd.screening.operating_points import screen
from bayes_sd.screening.speeds import against_physics

if TYPE_CHECKING:
    import pymc as pm

MAX_RUNS, MAX_DEPLOYMENTS = 100_000, 1000
# Keywords of the questions, and columns of their answers, which a case column would collide with.
_TAKEN = (
    *(
        "cases",
        "metric",
        "prob",
        "new_run",
        "price",
        "threshold",
        "path",
        "title",
        "kind",
        "slo",
        "confidence",
    ),
    *(
        "replicas",
        "risk",
        "schedule",
        "vllm_version",
        "draws",
        "runs",
        "tolerance",
        "start_minutes",
        "duration",
    ),
    *("prompts", "traffic", "column", "min_replicas", "spare", "median", "lower", "upper", "p_overload"),
    *("extrapolates", "quantity", "unit", "case", "sample", "self", "chain", "draw", "deployment"),
)


@dataclass(frozen=True)
class Problem:
    runs: pd.DataFrame
    catalogue: Catalogue
    by: tuple[str, ...]
    law: str
    pooling: str
    start: StartingPoint
    setups: list[Setup]
    screened: pd.DataFrame
    design: Design
    notes: list[str]
    findings: list[Finding]  # those that need no draws


def pose(
    runs: pd.DataFrame,
    catalogue: Catalogue,
    start: StartingPoint,
    by: str | Iterable[str] | None = None,
    law: str = "step",
    pooling: str = "partial",
) -> Problem:
    for option, value, known in (("law", law, LAWS), ("pooling", pooling, POOLINGS)):
        if value not in known:
            raise InputError(f"{option} must be {' or '.join(known)}, not {value!r}")
    if law == "paper":  # what an earlier fit learned multiplies other ideal times
        start = start._replace(
            inherited={key: one for key, one in start.inherited.items() if key[0] == "acceptance"}
        )
    runs, columns = with_variants(runs, by)
    setups = setups_of(runs, catalogue, start.priors, columns)
    screened = screen(runs, setups)
    notes = _check(runs, setups, screened, start)
    screened, findings = against_physics(runs, setups, screened)
    hierarchy = Hierarchy(start.priors, start.inherited, pooling)
    design = build_design(runs, setups, screened, hierarchy, Ideal(start.priors, law))
    findings += fault_findings(runs, setups, screened)
    return Problem(runs, catalogue, columns, law, pooling, start, setups, screened, design, notes, findings)


def pymc_model(design: Design) -> "pm.Model":
    import_pytensor()
    from bayes_sd.model.graph import model_of

    return model_of(design)


def with_variants(runs: pd.DataFrame, by: str | Iterable[str] | None) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """The runs with the columns that `by` means as text, and those columns."""
    own, runs, found = [name for name in runs if name not in COLUMNS], runs.copy(), []
    for typed in [by] if isinstance(by, str) else by or ():
        matches = [typed] if typed in own else [name for name in own if snake_case(name) == snake_case(typed)]
        if not matches and known_column(typed):
            raise InputError(
                f"--by {typed}: the model already has a meaning for it; --by is for your own columns"
            )
        if len(matches) != 1:
            listed = (
                f"Yours are {', '.join(map(str, own))}" if own else f"Add it, or give --set {typed}=VALUE"
            )
            raise InputError(f"--by {typed}: the runs have no one column of that name. {listed}")
        (column,) = matches
        if column in _TAKEN or not isinstance(column, str):
            raise InputError(
                f"--by {typed}: the questions use that name for something else; rename the column"
            )
        texts = pd.Series(as_text(runs[column], column), runs.index, dtype="str")
        # Spellings that differ only in letter case are one value.
        runs[column] = texts.groupby(texts.str.lower()).transform("first")
        found.append(column)
    return runs, tuple(dict.fromkeys(found))


def _check(
    runs: pd.DataFrame, setups: list[Setup], screened: pd.DataFrame, start: StartingPoint
) -> list[str]:
    """Refuses what cannot be fitted, and returns what the user should know about the rest."""
    labels = {setup.deployment.label for setup in setups}
    if len(runs) > MAX_RUNS or len(labels) > MAX_DEPLOYMENTS:
        raise InputError(
            f"{len(runs):,} runs of {len(labels):,} deployments: one fit takes at most {MAX_RUNS:,} runs and "
            f"{MAX_DEPLOYMENTS:,} deployments"
        )
    if (screened.status == SET_ASIDE).all():
        reasons = "; ".join(
            f"{count} because {reason}" for reason, count in screened.reason.value_counts().items()
        )
        raise InputError(f"no run is left to fit. Set aside: {reasons}")
    if repeated := sorted(labels & start.deployments):
        return [
            f"The prior ({start.name}) was itself fitted to runs of {repeated[0]}. If these are the "
            "same runs they count twice: use --prior weak."
        ]
    return []

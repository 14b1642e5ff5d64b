"""What a fit consists of. It is plain data: nothing here samples, predicts or changes."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.catalogue import Catalogue
from bayes_sd.model.findings import Finding
from bayes_sd.model.inheritance import Inheritance
from bayes_sd.model.priors import Priors
from bayes_sd.model.reach import Reach
from bayes_sd.model.screening import SET_ASIDE
from bayes_sd.model.setups import Setup, setups_of
from bayes_sd.model.thresholds import RULES, Rules

MOST_RHAT, LEAST_ESS, LEAST_BFMI = 1.01, 400, 0.3
MOST_DRIFT = 0.5  # so far off centre, a 90% interval holds 86%


class Block(NamedTuple):
    names: list[str]
    values: np.ndarray  # chain × draw × name


class Added(NamedTuple):
    """The draws of a variable that the user added to the model."""

    coords: dict[str, list]  # of each dimension after chain and draw
    values: np.ndarray


@dataclass(frozen=True)
class Verdict:
    """Whether the sampler explored the posterior well. Each figure is the worst over all parameters."""

    rhat: float
    ess_bulk: float
    ess_tail: float
    divergences: int
    bfmi: float
    # Of a fit in parts: how far, in standard deviations, what the other parts found would still move one.
    drift: float | None = None

    @property
    def problems(self) -> list[str]:
        ess = np.minimum(self.ess_bulk, self.ess_tail)
        checks = [
            (
                self.rhat <= MOST_RHAT,
                f"its independent chains disagree (R-hat {self.rhat:.3f}, above {MOST_RHAT})",
            ),
            (ess >= LEAST_ESS, f"it has too few independent draws ({ess:.0f}, under {LEAST_ESS})"),
            (self.divergences == 0, f"the sampler lost its way {self.divergences} times (divergences)"),
            (
                self.bfmi >= LEAST_BFMI,
                f"it explored the tails poorly (E-BFMI {self.bfmi:.2f}, under {LEAST_BFMI})",
            ),
            (
                self.drift is None or self.drift <= MOST_DRIFT,
                f"its parts disagree (by {self.drift or 0:.2f} standard deviations, above {MOST_DRIFT})",
            ),
        ]
        return [problem for passed, problem in checks if not passed]

    @property
    def passed(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        if self.problems:
            # Longer chains do not bring parts together.
            remedy = "fewer deployments" if replace(self, drift=None).passed else "more --draws"
            return (
                f"The fit failed its checks, so its probabilities may be wrong: {'; '.join(self.problems)}. "
                f"Look for runs that contradict each other, or fit again with {remedy}."
            )
        parts = "" if self.drift is None else f"; its parts agree within {self.drift:.2f} standard deviations"
        return (
            f"The fit passed its checks (R-hat {self.rhat:.3f}, bulk ESS {self.ess_bulk:.0f}, "
            f"tail ESS {self.ess_tail:.0f}, no divergences, E-BFMI {self.bfmi:.2f}{parts})."
        )


@dataclass(frozen=True, eq=False)
class Posterior:
    # "effects" (shared), "quantities" (each deployment's, on the log or logit scale), "sweeps" and "limits".
    blocks: dict[str, Block]
    sample_stats: dict[str, np.ndarray]
    verdict: Verdict
    runs: pd.DataFrame  # validated; empty in the reference fit
    screened: pd.DataFrame  # see `screening.screen`; a row for each run
    spread: dict[str, dict]  # see `spread_calibration.Calibration`
    reach: Reach
    priors: Priors
    prior_name: str
    inherited: Inheritance  # the part of an earlier fit that the runs touch
    catalogue: Catalogue
    seed: int
    notes: list[str]  # files that were skipped, and the like
    versions: dict[str, str]
    by: tuple[str, ...] = ()  # the user's own columns whose values make variants of a deployment
    rules: Rules = RULES
    findings: list[Finding] = field(default_factory=list)
    added: dict[str, Added] = field(default_factory=dict)
    added_terms: tuple[str, ...] = ()  # the names of the user's variables and potentials
    # In place of the runs, for a fit that ships without them: a case for each deployment and drafter.
    cases: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def measured(self) -> pd.DataFrame:
        """The runs that were used, or the cases that stand for them."""
        return self.runs[self.screened.status != SET_ASIDE] if len(self.runs) else self.cases

    def setups(self, rows: pd.DataFrame) -> list[Setup]:
        """What validated runs or cases describe, as this fit sees them."""
        fitted = self.runs if len(self.runs) else self.cases
        return setups_of(rows, self.catalogue, self.priors, self.by, fitted)

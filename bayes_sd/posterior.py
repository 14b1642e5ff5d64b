"""What a fit consists of. It is plain data: nothing here samples, predicts or changes."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.catalogue import Catalogue
from bayes_sd.model.findings import SET_ASIDE, Finding
from bayes_sd.model.hierarchy import SHAPES, Hierarchy, Inherited, Member
from bayes_sd.model.measured_range import MeasuredRange
from bayes_sd.model.priors import Priors
from bayes_sd.model.setups import Setup, setups_of
from bayes_sd.model.thresholds import RULES, Rules

MOST_RHAT, LEAST_ESS, LEAST_BFMI = 1.01, 400, 0.3


class Variable(NamedTuple):
    """Labelled draws.

    It is not xarray's, since importing that would add a quarter to the time of an answer.
    """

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
        ]
        return [problem for passed, problem in checks if not passed]

    @property
    def passed(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        if self.problems:
            return (
                f"The fit failed its checks, so its probabilities may be wrong: {'; '.join(self.problems)}. "
                "Look for runs that contradict each other, or fit again with more --draws."
            )
        return (
            f"The fit passed its checks (R-hat {self.rhat:.3f}, bulk ESS {self.ess_bulk:.0f}, "
            f"tail ESS {self.ess_tail:.0f}, no divergences, E-BFMI {self.bfmi:.2f})."
        )


@dataclass(frozen=True, eq=False)
class Posterior:
    variables: dict[str, Variable]  # the model's free ones, the batch limits, and any that the user added
    cells: list[tuple[str, str]]  # the owner and the term of each element of `log_slowdown`
    sample_stats: dict[str, np.ndarray]
    verdict: Verdict
    runs: pd.DataFrame  # validated; empty in the reference fit
    screened: pd.DataFrame  # see `screening.screen`; a row for each run
    spread: dict[str, dict]  # see `spread_calibration.Calibration`
    measured_range: MeasuredRange
    priors: Priors
    prior_name: str
    inherited: Inherited
    catalogue: Catalogue
    seed: int
    notes: list[str]  # files that were skipped, and the like
    versions: dict[str, str]
    by: tuple[str, ...] = ()  # the user's own columns whose values make variants of a deployment
    rules: Rules = RULES
    findings: list[Finding] = field(default_factory=list)
    law: str = "step"
    pooling: str = "partial"
    added_terms: tuple[str, ...] = ()  # the names of the user's variables and potentials
    # In place of the runs, for a fit that ships without them: a case for each deployment and drafter.
    cases: pd.DataFrame = field(default_factory=pd.DataFrame)
    # Of a fit that was stored in an earlier format: the draws that it had then.
    earlier_draws: dict[str, Variable] = field(default_factory=dict)

    @cached_property
    def hierarchy(self) -> Hierarchy:
        return Hierarchy(self.priors, self.inherited, self.pooling)

    @property
    def shape(self) -> tuple[int, ...]:
        """Chains, and draws in each."""
        return self.sample_stats["diverging"].shape

    def has_learned(self, member: Member) -> bool:
        """Whether runs have spoken of a level of acceptance: this fit's own, or those behind its prior."""
        own = self.labels("acceptance_effect", "acceptance_group")
        return member.label in own or (member.group, member.level, SHAPES[0]) in self.inherited

    def limit(self, name: str, deployment: str) -> np.ndarray | None:
        """The draws of `kv_tokens` or `max_num_seqs`, if the deployment was measured."""
        labels = self.labels(name, "deployment")
        return self.variables[name].values[..., labels.index(deployment)] if deployment in labels else None

    def labels(self, variable: str, dimension: str) -> list:
        """Empty if the fit lacks the variable."""
        return self.variables[variable].coords[dimension] if variable in self.variables else []

    @property
    def measured(self) -> pd.DataFrame:
        """The runs that were used, or the cases that stand for them."""
        return self.runs[self.screened.status != SET_ASIDE] if len(self.runs) else self.cases

    def setups(self, rows: pd.DataFrame) -> list[Setup]:
        """What validated runs or cases describe, as this fit sees them."""
        fitted = self.runs if len(self.runs) else self.cases
        return setups_of(rows, self.catalogue, self.priors, self.by, fitted)

"""Which groups a deployment belongs to, and the prior of each effect.

`graph` samples the effects that the runs touch. Prediction draws any other from the same priors, which is how
an unmeasured model or GPU gets its band.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from bayes_sd.law.bends import BENDS
from bayes_sd.law.first_token import Delays
from bayes_sd.law.latency import COSTS, DRAFT_COSTS, TARGET_COSTS
from bayes_sd.model.priors import Priors
from bayes_sd.model.setups import Deployment, Drafter, Setup
from bayes_sd.runs.columns import POOL_COLUMNS
from bayes_sd.servers.versions import lineage_of

POOLINGS = ("partial", "none")
# A `by` column that says whose servers and benchmarks the runs are. A blank is the user's own.
SOURCE, OWN_SOURCE = "measured_by", "yours"
EVERY = "all"

# All that a deployment has a slowdown for: the costs, the delays of its first token, how much slower it is
# when full, and its bends.
DELAYS = Delays._fields
TERMS = (*COSTS, *DELAYS, "saturation", *BENDS)
# What a group has an effect on, and the terms that each of those moves.
MOVES = {EVERY: COSTS, **{name: (name,) for name in TARGET_COSTS}, "drafting": DRAFT_COSTS, "waiting": DELAYS}
# Hardware outside the catalogue has these too. A token takes the same arithmetic to prefill, decode or
# verify, which says nothing about the time that a drafter takes to read its weights.
OF_UNKNOWN_HARDWARE = {
    "arithmetic": ("c2_prompt", "c2_decode", "c2_draft"),
    "drafter": tuple(name for name in DRAFT_COSTS if name != "c2_draft"),
}
GROUPS = ("hardware", "size", "model", "family", "engine", "source", "variant")
NOISES = ("run", "ttft")
# The coefficients of an acceptance curve. `hit` is for the share of steps in which a look-up finds a draft.
SHAPES = ("first", "early", "late", "hit")
# Each effect's variable in the model is `<group>_effect`, with a row for each level and these columns.
COLUMNS = dict.fromkeys(GROUPS, "cost") | {
    "shared": "term",
    "method": "draft_cost",
    "noise": "noise_of",
    "acceptance": "shape",
}
# The physics has the sizes of these layouts, so each is one level whatever its size.
_LAYOUTS = {"data_parallel": "data-parallel attention", "pipeline_parallel": "a pipeline"}
_LAYOUTS |= dict.fromkeys(POOL_COLUMNS, "separate pools")
_MIDDLE_SIZE = 2e10  # active parameters, about the middle of the public runs
_SHAPE_PRIORS = {"first": "first", "early": "early_decay", "late": "late_decay", "hit": "hit"}

# Mean and standard deviation by (group, level, column): what an earlier fit learned.
type Inherited = Mapping[tuple[str, str, str], tuple[float, float]]


class Member(NamedTuple):
    """A level of a group, such as one GPU."""

    group: str
    level: str
    is_novel: bool = False  # hardware outside the catalogue, or the curve that all drafters share
    owner: str = ""  # without pooling, the deployment whose own copy of the level this is

    @property
    def label(self) -> str:
        return f"{self.level} in {self.owner}" if self.owner else self.level


class Hierarchy:
    def __init__(self, priors: Priors, inherited: Inherited, pooling: str = "partial") -> None:
        self.priors, self._inherited, self._pools = priors, inherited, pooling != "none"

    def members(self, target: Deployment) -> list[Member]:
        """Those that move its slowdowns, and its source's noise."""
        family, source = lineage_of(target.engine)[0], dict(target.variant).get(SOURCE, OWN_SOURCE)
        settings = (_LAYOUTS.get(name, f"{name}={value}") for name, value in target.variant if name != SOURCE)
        found = [
            Member("shared", EVERY),
            Member("hardware", target.hardware, is_novel=target.memory_bytes is None),
            Member("size", "tenfold"),
            Member("model", target.model),
            Member("family", family),
            Member("engine", target.engine or family),
            Member("source", source),
            *(Member("variant", level) for level in dict.fromkeys(settings)),
            Member("noise", source),
        ]
        return [self._for(member, target) for member in found]

    def method(self, drafter: Drafter) -> Member:
        return self._for(Member("method", drafter.method), drafter.deployment)

    def acceptance_members(self, setup: Setup) -> list[Member]:
        """Acceptance does not hang on the server, so it is pooled in any case."""
        assert setup.drafter is not None
        return [
            Member("acceptance", "all drafters", is_novel=True),
            Member("acceptance", f"method {setup.drafter.method}"),
            Member("acceptance", f"drafter {setup.drafter_group}"),
            Member("acceptance", f"workload {setup.acceptance_group}"),
        ]

    def prior(self, member: Member, column: str) -> tuple[float, float]:
        """The mean and standard deviation of one effect."""
        group, priors = member.group, self.priors
        if learned := self._inherited.get((group, member.level, column)):
            return learned
        if group == "noise":
            return 0.0, priors.normal(f"noise.{column}")[1]
        if group == "acceptance":
            if member.is_novel:
                return priors.normal(f"acceptance.{_SHAPE_PRIORS[column]}")
            return 0.0, priors.median(f"acceptance.{column}_variation")
        if member.is_novel and column != "drafting":
            return 0.0, priors.median(f"variation.unknown_hardware{'_part' * (column != EVERY)}")
        if column in OF_UNKNOWN_HARDWARE:
            return 0.0, 0.0
        if column in DELAYS:
            return 0.0, priors.normal(f"ttft.{column}")[1]
        if group == "shared" and column not in COSTS:
            return 0.0, priors.median("bend.shared")
        return 0.0, priors.median(f"variation.{group}") * self._looseness(column)

    def speeds(self, target: Deployment) -> list[tuple[float, float, float]]:
        """The share, mean and standard deviation of a deployment's own speed, if it is usual and if odd."""
        share, usual = self.priors.median("odd_servers.share"), (0.0, self.priors.median("variation.speed"))
        # Outside the catalogue, the hardware's own effect already allows any speed.
        odd = usual if target.memory_bytes is None else self.priors.normal("odd_servers.speed")
        return [(1 - share, *usual), (share, *odd)]

    def own_sd(self, term: str, target: Deployment) -> float:
        """The scale of a log slowdown around what the deployment's groups give."""
        priors, llm = self.priors, target.server.llm
        if term in DELAYS:
            return priors.median(f"ttft.{term}_variation")
        if term == "saturation":
            return priors.median("bend.saturation")
        if term in BENDS:
            return priors.median("bend.unknown_hardware" if target.memory_bytes is None else "bend.tokens")
        if term in DRAFT_COSTS:
            return priors.median("variation.kernel" if term == "c1_context" else "variation.drafter")
        is_sparse = target.expert_share or llm.recurrent_layers
        sd = priors.median(f"variation.deployment{'_sparse' * bool(is_sparse)}") * self._looseness(term)
        is_guess = term == "c2_context" and target.kv_is_guess
        return math.hypot(sd, is_guess * priors.median("variation.unknown_kv_size"))

    def _looseness(self, column: str) -> float:
        return float(self.priors.entries.get(f"looseness.{column}", {}).get("median", 1.0))

    def _for(self, member: Member, target: Deployment) -> Member:
        return member if self._pools else member._replace(owner=target.label)


def weight_of(group: str, target: Deployment) -> float:
    """How many times a deployment has its effect in a group. That of size is a slope."""
    return math.log10(target.active_params / _MIDDLE_SIZE) if group == "size" else 1.0


def moves_of(targets: Iterable[Deployment]) -> dict[str, tuple[str, ...]]:
    return MOVES | OF_UNKNOWN_HARDWARE if any(one.memory_bytes is None for one in targets) else MOVES


def curve_basis(positions: np.ndarray) -> np.ndarray:
    """Shapes × positions. Position 0 stands for a step having a draft at all."""
    drafted, at = positions > 0, np.maximum(positions, 1)
    return np.array([drafted, -np.log(at), 1 - at, ~drafted], dtype=float)

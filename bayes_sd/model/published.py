"""From a drafter's published acceptance to a curve for one workload, and the uncertainty about that."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

import numpy as np

from bayes_sd.catalogue import DrafterEntry
from bayes_sd.catalogue.drafters import MIXED
from bayes_sd.law.rounds import geometric
from bayes_sd.model.thresholds import Rules

# The words of a `workload` label that give its kind, common benchmarks among them.
_KINDS = {
    "chat": r"chat(bot)?|conversations?|sharegpt|mt ?bench|alpaca|arena|ultrachat",
    "code": r"cod(e|ing)|human ?eval|mbpp|live ?code ?bench|instructcoder",
    "math": r"maths?|gsm|aime",
    "qa": r"qa|gpqa|financeqa",
}
_NO_TEXT = r"random|synthetic"
_LARGEST_LOGIT, _BISECTIONS = 40.0, 40


class Published(NamedTuple):
    """The logit of acceptance at a position, given those before it, is first − decay·ln(position)."""

    first: float
    decay: float
    pivot: float  # the ln(position) about which the curve can tilt and keep the published length
    shared_sd: float  # the part of the uncertainty that other drafters have too
    own_sd: float
    decay_sd: float
    alpha: float  # the constant per-token acceptance with that length
    kind: str  # of the workload; blank if it has none

    def logit(self, position: int) -> float:
        return self.first - self.decay * math.log(position)

    def decay_weight(self, position: int) -> float:
        return self.decay_sd * (self.pivot - math.log(position))


def kind_of(workload: str) -> str:
    """Blank unless the label names exactly one."""
    kinds = [kind for kind, words in _KINDS.items() if _mentions(workload, words)]
    return kinds[0] if len(kinds) == 1 else ""


def is_random(workload: str) -> bool:
    """Whether the label says that its prompts are no language."""
    return _mentions(workload, _NO_TEXT)


def published_curve(entry: DrafterEntry, workload: str, rules: Rules) -> Published | None:
    if not entry.acceptance or is_random(workload):  # nothing was published for such prompts
        return None
    kind = kind_of(workload)
    centre, sd = _centre_and_sd({name: logit(alpha) for name, alpha in entry.acceptance.items()}, kind, rules)
    alpha = 1 / (1 + math.exp(-centre))
    decay = rules.published_decay if entry.acceptance_decay is None else entry.acceptance_decay
    first, pivot = anchored(alpha, entry.acceptance_k, decay)
    shared, own = (sd * math.sqrt(share) for share in (rules.published_shared, 1 - rules.published_shared))
    return Published(first, decay, pivot, shared, own, rules.published_decay_sd, alpha, kind)


def family_curve(entries: Sequence[DrafterEntry], workload: str, rules: Rules) -> Published | None:
    """For a drafter without figures: the mean curve of its relatives, with more uncertainty."""
    curves = [curve for entry in entries if (curve := published_curve(entry, workload, rules))]
    if not curves:
        return None
    mean = Published._make([*np.mean([curve[:-1] for curve in curves], axis=0).tolist(), curves[0].kind])
    return mean._replace(own_sd=math.hypot(mean.own_sd, rules.published_family_sd))


def _centre_and_sd(logits: dict[str, float], kind: str, rules: Rules) -> tuple[float, float]:
    if kind in logits:
        return logits[kind], rules.published_sd

    def offset(name: str) -> float:
        return 0.0 if name == MIXED else float(getattr(rules, f"published_{name}"))

    # Code is easier than chat for nearly every drafter, so a figure for code alone would flatter.
    level = fmean(value - offset(name) for name, value in logits.items())
    if kind:
        return level + offset(kind), rules.published_sd
    squares, weight = len(logits) * float(np.var(list(logits.values()))), rules.published_kinds_weight
    between = (squares + weight * rules.published_kinds_sd**2) / (len(logits) - 1 + weight)
    # Half of this variance is the new prompts' own. The rest is the published ones', which averages out.
    within = rules.published_sd**2 * (1 + 1 / len(logits)) / 2
    return logits.get(MIXED, level), math.sqrt(between + within)


@lru_cache(maxsize=1024)
def anchored(alpha: float, k: int, decay: float) -> tuple[float, float]:
    """`first` and `pivot` of the curve that accepts as many of k drafts as a constant `alpha` does."""
    wanted, low, high = geometric(alpha, k).sum(), -_LARGEST_LOGIT, _LARGEST_LOGIT
    for _ in range(_BISECTIONS):
        first = (low + high) / 2
        low, high = (first, high) if np.cumprod(chances(first, decay, k)).sum() < wanted else (low, first)
    each = chances(first, decay, k)
    # What a change in each position's logit does to the length.
    gains = (1 - each) * np.cumsum(np.cumprod(each)[::-1])[::-1] + np.finfo(float).tiny
    return first, float(np.average(np.log(np.arange(1, k + 1)), weights=gains))


def chances(first: float, decay: float, k: int) -> np.ndarray:
    return 1 / (1 + np.exp(decay * np.log(np.arange(1, k + 1)) - first))


def logit(share: float) -> float:
    return math.log(share / (1 - share))


def _mentions(workload: str, words: str) -> bool:
    return re.search(rf"(?<![a-z])({words})(?![a-z])", re.sub(r"[-_]", " ", workload.lower())) is not None

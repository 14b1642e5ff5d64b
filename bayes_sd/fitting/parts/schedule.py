"""Which parts are sampled in each pass, and for how long."""

from collections.abc import Sequence
from typing import NamedTuple

from bayes_sd.fitting.effort import Round
from bayes_sd.posterior import MOST_DRIFT

MOST_PASSES = 5
# The pilot is a little off for each deployment, and all the same way: a mode ignores that more ways to fit
# the runs lie at some shares of a sum of costs than at others. With more sets of deployments than this, the
# first pass can be expected to move what they share, so it is a short one whose draws are not kept.
_MANY_SETS = 30
# Among many deployments, one may have two explanations between which chains seldom hop. Up to this share of
# the parts get far longer chains: rounds of these multiples of the usual last one, until they pass.
_FEW_SLOW, _LONGER = 1 / 8, (1, 2, 4)


class Effort(NamedTuple):
    draws: int
    rounds: Sequence[Round]


class Schedule:
    def __init__(self, sets: Sequence[int], usual: Effort) -> None:
        """`sets` counts each part's sets of deployments."""
        self._usual, self.slow, self.is_trial = usual, set[int](), sum(sets) > _MANY_SETS
        first = Effort(usual.draws // 2, usual.rounds[:1]) if self.is_trial else usual
        self.wanted = dict.fromkeys(range(len(sets)), first)

    def advance(self, drifts: Sequence[float], failed: set[int]) -> None:
        """`failed` has the parts that failed their own checks, and are small enough for longer chains."""
        moved = {part for part, drift in enumerate(drifts) if drift > MOST_DRIFT or self.is_trial}
        if not self.is_trial and len(self.slow | failed) <= _FEW_SLOW * len(drifts):
            moved |= failed - self.slow
            self.slow |= failed
        last, self.is_trial = self._usual.rounds[-1], False
        longer = self._usual._replace(rounds=[last._replace(thinning=by * last.thinning) for by in _LONGER])
        # The slow ones start first, so that the others share an executor's remaining workers.
        self.wanted = dict.fromkeys(sorted(moved & self.slow), longer)
        self.wanted |= dict.fromkeys(sorted(moved - self.slow), self._usual)

"""How long the sampler goes on: in rounds that each double the work, until the verdict passes.

At most twice `draws` of each chain are kept, and a round with a divergence is dropped. Past 5,000 parameters
in one part there are at most two rounds.
"""

from typing import NamedTuple

from bayes_sd.posterior import LEAST_ESS, Verdict


class Round(NamedTuple):
    thinning: int  # it takes this many draws for each that it keeps; earlier rounds are thinned to match
    tune: int
    depth: int  # a draw takes fewer than 2^depth gradients


ROUNDS = (Round(1, 120, 5), Round(1, 150, 5), Round(2, 200, 6), Round(4, 300, 6))
# After a divergence the next of these is taken, which shortens the steps.
TARGET_ACCEPT = (0.83, 0.9, 0.95, 0.99)
# One divergence in any part costs a round. Parts are large, and these steps need no more gradients there.
TARGET_ACCEPT_IN_PARTS = TARGET_ACCEPT[1:]
# Chains that disagree by more than this are not just short.
UNSOUND_RHAT = 1.05
# Below this after two rounds, the rest would not bring R-hat down far enough.
_HOPELESS_ESS = 100


def is_hopeless(verdict: Verdict, rounds_done: int, *, several_modes: bool) -> bool:
    """A fit that cannot pass should say so in about the usual time."""
    if rounds_done == 1:
        return several_modes and verdict.rhat > UNSOUND_RHAT
    return verdict.rhat > UNSOUND_RHAT or verdict.ess_bulk < (LEAST_ESS if several_modes else _HOPELESS_ESS)

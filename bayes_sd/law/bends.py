"""Leaving the physics: its cost of load takes a step at each doubling of a round's tokens.

The steps add up to a random walk in the logarithm, so the uncertainty grows with the distance from what was
measured.
"""

import numpy as np

_DOUBLINGS, _ANCHOR = 13, 5
# Each is named by the tokens at which its doubling ends.
BENDS = tuple(f"bend_{2 ** (step + 1)}" for step in range(_DOUBLINGS))
# Steps × knots: the steps that lead to each power of two from 32 tokens, where the walk is 0.
WALK = 1.0 * (np.arange(_DOUBLINGS)[:, None] < np.arange(_DOUBLINGS + 1)) - (
    np.arange(_DOUBLINGS)[:, None] < _ANCHOR
)


def knot_below(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The power of two at or below a number of tokens, and how far that number is toward the next."""
    place = np.clip(np.log2(tokens), 0, _DOUBLINGS)
    knot = np.minimum(place.astype(int), _DOUBLINGS - 1)
    return knot, place - knot


def steps_to(tokens: np.ndarray) -> np.ndarray:
    """Tokens × steps: how much of each step lies on the way there."""
    knot, fraction = knot_below(tokens)
    return (WALK[:, knot] * (1 - fraction) + WALK[:, knot + 1] * fraction).T

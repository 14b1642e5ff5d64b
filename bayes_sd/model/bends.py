"""Where a server may leave the straight law: at each doubling of the batch, and of the tokens in a round."""

from typing import Any

import numpy as np

# The marginal cost of load is constant from each knot, 2^j, to the next, and its logarithm takes a step at
# every knot. It is 0 on the anchor's stretch, which is where the costs are quoted.
_ANCHOR = {"batch": 3, "tokens": 5}
BEND_KNOTS = {"batch": 11, "tokens": 14}
RIPPLES = 11


def steps_to(walk: str, knot: int) -> list[tuple[int, float]]:
    """The steps, with their signs, that lead from a walk's anchor to a knot. Step j ends at knot j + 1."""
    anchor = _ANCHOR[walk]
    return [(step, 1.0 if knot > anchor else -1.0) for step in range(min(knot, anchor), max(knot, anchor))]


def knot_below(walk: str, size: Any) -> tuple[Any, Any]:
    """The knot below a batch or a token count, and by how much that is past it."""
    knot = np.clip(np.ceil(np.log2(size) - 1e-9) - 1, 0, BEND_KNOTS[walk] - 1).astype(int)
    return knot, size - 2**knot


def ripple_below(size: Any) -> tuple[Any, Any]:
    """The ripple at or below a batch or a token count, and how far that is toward the next."""
    position = np.clip(np.log2(size), 0, RIPPLES - 1 - 1e-9)
    return position.astype(int), position % 1

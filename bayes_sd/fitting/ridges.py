"""Shears that straighten the posterior's curved ridges. Each keeps volumes, so it has no Jacobian.

Runs see sums of costs, and on the log scale a fixed sum is a thin curved ridge. A sampler that steps
straight falls off it. `Change` says what the arrays mean.
"""

from collections.abc import Callable
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import linkage

from bayes_sd.fitting.information import Information, decomposed
from bayes_sd.law.latency import Costs
from bayes_sd.model.likelihood import CONSTANTS, NOTHING

_PAIRED_WITHIN = 0.25  # cosine distance between two costs' slopes over the runs
_NEGLIGIBLE = 1e-3
# Moves of less than this many standard deviations are not worth their time.
_SLIGHT_FOLLOWING, _SLIGHT_BOW = 0.2, 0.12
_MOST_AXES = 10


def pairs(information: Information) -> dict[str, np.ndarray]:
    """A forest over each deployment's costs. Two that the runs see as a sum keep that sum, exactly."""
    curvature = information.curvature
    data = curvature.data
    slopes = information.local.residual[: len(data["log_latency"]) + len(data["log_ttft"])].tocsc()
    children: list[tuple[int, int]] = []
    shares: list[float] = []
    slots = np.stack([data[f"at_{name}"] for name in Costs._fields], axis=1)
    for deployment in np.unique(slots[:, 0]):
        costs = np.setdiff1d(slots[slots[:, 0] == deployment], [NOTHING]) - len(CONSTANTS) + curvature.first
        block = slopes[:, costs]
        block = block[np.unique(block.indices)].toarray()
        felt = np.abs(block).sum(axis=0) > _NEGLIGIBLE
        if felt.sum() < 2:
            continue
        nodes, columns = list(curvature.place[costs[felt]]), list(block[:, felt].T)
        for first, second, distance, _ in linkage(columns, "average", "cosine"):
            if distance > _PAIRED_WITHIN:
                break
            total = columns[int(first)] + columns[int(second)]
            children.append((nodes[int(first)], nodes[int(second)]))
            shares.append(columns[int(first)] @ total / (total @ total))
            nodes.append(curvature.size + len(shares) - 1)
            columns.append(total)
    return {"children": np.array(children, dtype=int), "shares": np.clip(shares, 1e-6, 1 - 1e-6)}


def followers(information: Information, children: np.ndarray) -> dict[str, np.ndarray]:
    """The shared effects follow the costs that the pairs move, as their conditional means do."""
    curvature, residual = information.curvature, information.local.residual
    costs = curvature.order[children[children < curvature.size]]
    effects = np.flatnonzero((np.arange(curvature.size) >= curvature.second) & ~curvature.is_scale)
    own = residual[:, effects]
    gram = (own.T @ own).toarray()
    moves = -np.linalg.solve(gram, (own.T @ residual[:, costs]).toarray())
    rows, columns = np.nonzero(np.abs(moves) * np.sqrt(gram.diagonal())[:, None] > _SLIGHT_FOLLOWING)
    links = curvature.place[np.column_stack([effects[rows], costs[columns]])]
    return {"followers": links, "follow_by": moves[rows, columns]}


class _Loose(NamedTuple):
    """The combinations of one deployment's quantities that range far enough to bend the fitted runs."""

    quantities: np.ndarray
    axes: np.ndarray  # axis × quantity: from a move to how many standard deviations along the axis it is
    directions: np.ndarray  # axis × quantity: the likeliest move that is one along this axis alone


def bows(
    information: Information, moves: np.ndarray, moved: Callable[[np.ndarray], np.ndarray]
) -> dict[str, np.ndarray]:
    """What the pairs leave, to second order: the geodesic acceleration along each deployment's loose axes.

    `moves` are typical ones, and `moved` gives the point that a move leads to. A bow has no part along an
    axis, which is why it keeps volumes.
    """
    curvature, local = information.curvature, information.local
    here = curvature.misses(moved(np.zeros(curvature.size)))
    slopes, weights = local.residual[: len(here)], local.weights[: len(here)]
    felt = np.sqrt(slopes.power(2).sum(axis=0))
    bending = np.flatnonzero((felt > _NEGLIGIBLE) & ~curvature.is_scale)
    bending = bending[bending >= curvature.first]
    units = curvature.design.units[bending]
    deployments = np.unique(curvature.design.units[: curvature.first])  # those of the sweeps
    loose = [_loose(bending[units == unit], moves, felt) for unit in deployments]
    # Deployments share no run, so all of them can move at once.
    directions = np.zeros((max(len(one.axes) for one in loose), curvature.size))
    for one in loose:
        directions[: len(one.axes), one.quantities] = one.directions
    gram = (local.residual.T @ local.residual).tocsr()
    solver = decomposed(gram[bending][:, bending])

    def bow(direction: np.ndarray) -> np.ndarray:
        bent = (curvature.misses(moved(direction)) + curvature.misses(moved(-direction))) / 2 - here
        found = np.zeros(curvature.size)
        found[bending] = -solver.solve((slopes.T @ (weights * bent))[bending])
        return found

    squares = list(map(bow, directions))
    products = {
        (i, j): squares[i]
        if i == j
        else 4 * bow((directions[i] + directions[j]) / 2) - squares[i] - squares[j]
        for i, j in combinations_with_replacement(range(len(directions)), 2)
    }
    found: dict[str, list] = {"axes": [], "axis_by": [], "bows": [], "bow_by": []}
    first = 0
    for quantities, axes, own_directions in loose:
        rows, own_gram = curvature.place[quantities], gram[quantities][:, quantities]
        for (i, j), product in products.items():
            move = product[quantities] - own_directions.T @ (axes @ product[quantities])
            if j < len(axes) and move @ own_gram @ move > _SLIGHT_BOW**2:
                found["bows"] += [(row, first + i, first + j) for row in rows]
                found["bow_by"] += list(move)
        found["axes"] += [(first + i, row) for i in range(len(axes)) for row in rows]
        found["axis_by"] += list(axes.ravel())
        first += len(axes)
    return {name: np.array(values) for name, values in found.items()}


def _loose(quantities: np.ndarray, moves: np.ndarray, felt: np.ndarray) -> _Loose:
    # An exponential's second derivative is its first, so a move bends the runs by about Σ felt · move².
    covariance, weight = moves[quantities] @ moves[quantities].T / moves.shape[1], np.sqrt(felt[quantities])
    bend, vectors = np.linalg.eigh(covariance * np.outer(weight, weight))
    kept = np.flatnonzero(bend > _SLIGHT_BOW)[::-1][: min(_MOST_AXES, len(quantities) // 2)]
    axes = vectors[:, kept].T * weight / np.sqrt(bend[kept, None])
    return _Loose(quantities, axes, axes @ covariance)

"""Coordinates in which the posterior is nearly a standard normal, so that the sampler takes long steps.

The changes of variable are exact and their Jacobians are counted, so the posterior itself is untouched:

- a linear one, by the sparse Cholesky factor of the information near the posterior's centre;
- a width for each coordinate that follows the scale parameters. This takes the funnels out: it centres a
  parameter that the runs pin down, leaves one that they do not uncentred, and blends in between;
- the shears of `ridges`.
"""

import numpy as np
from scipy import sparse

from bayes_sd.fitting import ridges
from bayes_sd.fitting.centre import find_centre
from bayes_sd.fitting.curvature import Curvature
from bayes_sd.fitting.density import Density, packed
from bayes_sd.fitting.information import Information
from bayes_sd.fitting.kernels import Change
from bayes_sd.model.design import Design

# An entry of the factor that moves a coordinate by less than this is not worth its time.
_FAINT = 0.03


def whiten(design: Design, density: Density, centre: np.ndarray | None = None) -> Change:
    curvature = Curvature(design)
    if centre is None:
        centre = find_centre(curvature, density)
    information, order = Information(curvature, centre), curvature.order
    widths = information.widths()
    factor = information.factor(widths.free)
    moves, root = factor.moves(256), information.root_following_scales(factor)
    root.data *= np.abs(root.data) * moves.std(axis=1)[order][root.indices] > _FAINT
    root.eliminate_zeros()
    both = sparse.hstack([root, sparse.triu(widths.slopes[order][:, order], 1)], format="csr")
    both.sort_indices()
    parts = {
        "centre": centre,
        "order": order,
        "starts": both.indptr,
        "split": both.indptr[:-1] + np.diff(root.indptr),
        "columns": both.indices % len(centre),
        "entries": both.data,
    }
    parts |= ridges.pairs(information)
    parts |= ridges.followers(information, parts["children"])
    unbowed = packed(parts)
    parts |= ridges.bows(information, moves, lambda move: density.to_model(root @ move[order], unbowed))
    return packed(parts)

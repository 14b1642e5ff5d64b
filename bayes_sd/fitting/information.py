"""The information matrix at a point, factored in an order that keeps it sparse."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from bayes_sd.fitting.curvature import Curvature

_SCALE_NUDGE = 0.3
_FAINT_SLOPE = 0.015
_HELD = 1e12  # information that stops a parameter from moving


class Widths(NamedTuple):
    slopes: sparse.csr_array  # of each coordinate's log width in each scale
    free: np.ndarray  # for each scale, the share of its rows that is left to inform it


def decomposed(matrix: sparse.sparray) -> SuperLU:
    """LU without pivoting, which for a positive definite matrix is Cholesky's factorisation rescaled."""
    return splu(matrix.tocsc(), "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})


class Factor:
    def __init__(self, matrix: sparse.sparray, curvature: Curvature) -> None:
        self._lu, self._order, self._place = decomposed(matrix), curvature.order, curvature.place

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        return self._lu.solve(gradient[self._order])[self._place]

    def log_widths(self) -> np.ndarray:
        """Of each parameter, given those that are eliminated after it."""
        return -np.log(self._lu.U.diagonal())[self._place] / 2

    def root(self) -> sparse.csr_array:
        """The upper Cholesky factor, in the order of elimination."""
        upper = self._lu.U
        return (sparse.diags_array(upper.diagonal() ** -0.5) @ upper).tocsr()

    def moves(self, count: int) -> np.ndarray:
        """Parameter × draw, from the normal with this information. They are the same in every fit."""
        white = np.random.default_rng(0).standard_normal((len(self._order), count))
        return self._lu.solve(self.root().T @ white)[self._place]


class Information:
    def __init__(self, curvature: Curvature, point: np.ndarray) -> None:
        self.curvature, self.local = curvature, curvature.at(point)
        self._of_residuals = self._gram(self.local.residual)

    def factor(self, free: np.ndarray) -> Factor:
        scales = self._gram(self.local.log_scale * np.sqrt(free), self.local.scale_information)
        return Factor(self._of_residuals + scales, self.curvature)

    def factor_with_scales_held(self) -> Factor:
        return Factor(self._of_residuals + self._held(), self.curvature)

    def root_following_scales(self, factor: Factor) -> sparse.csr_array:
        """`factor.root()`, except that a parameter's mean moves with a scale that shrinks it.

        Only the observed information has that link: in the expected one it averages out.
        """
        local, order, is_scale = self.local, self.curvature.order, self.curvature.is_scale
        link = ((local.residual * ~is_scale).T @ (local.log_scale * local.pull[:, None])).tocsr()[order][
            :, order
        ]
        linked = Factor(self._of_residuals + link + link.T + self._held(), self.curvature).root()
        root = factor.root()
        return (root + (linked - root) * ~is_scale[order, None] * is_scale[order]).tocsr()

    def widths(self) -> Widths:
        """By factoring again with each kind of scale nudged."""
        curvature, local = self.curvature, self.local
        size, second, is_scale, units = (
            curvature.size,
            curvature.second,
            curvature.is_scale,
            curvature.design.units,
        )
        whole = self._of_residuals + self._gram(local.log_scale, local.scale_information)
        here = Factor(whole, curvature).log_widths()
        kinds = np.concatenate([curvature.kinds, -1 - np.arange(size - second)])
        slopes = sparse.csr_array((size, size))
        for kind in np.unique(kinds[is_scale]):
            nudge = _SCALE_NUDGE * (local.log_scale @ (kinds == kind))
            there = Factor(whole + self._gram(local.residual, np.expm1(-2 * nudge)), curvature).log_widths()
            slope = (there - here) / _SCALE_NUDGE
            scales = np.flatnonzero(is_scale & (kinds == kind))
            owner = np.full(size, scales[0] if kind < 0 else -1)
            if kind >= 0:  # each deployment's noise widens that deployment's parameters
                of_unit = np.full(units.max() + 1, -1)
                of_unit[units[scales]] = scales
                owner[:second] = of_unit[units]
            moved = np.flatnonzero((owner >= 0) & ~is_scale & (np.abs(slope) > _FAINT_SLOPE))
            slopes += sparse.csr_array((slope[moved], (moved, owner[moved])), (size, size))
        scaled_rows = local.log_scale.sum(axis=0)
        used_up = np.divide(slopes.sum(axis=0), scaled_rows, out=np.zeros(size), where=scaled_rows != 0)
        return Widths(slopes, np.clip(1 - used_up, 0.02, 1))

    def _held(self) -> sparse.dia_array:
        return sparse.diags_array(_HELD * self.curvature.is_scale[self.curvature.order])

    def _gram(self, rows: sparse.sparray, weights: np.ndarray | None = None) -> sparse.csc_array:
        """Σ weight · rowᵀ row, in the order of elimination."""
        kept = slice(None) if weights is None else np.flatnonzero(weights)
        root = rows.tocsr()[kept][:, self.curvature.order]
        return (root.T @ (root if weights is None else root * weights[kept, None])).tocsc()

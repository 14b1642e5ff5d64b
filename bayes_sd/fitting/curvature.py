"""The model linearised at a point: how every residual and every scale moves with the parameters."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayes_sd.law.latency import Costs
from bayes_sd.model import likelihood
from bayes_sd.model.design import Design
from bayes_sd.model.hierarchy import LIGHT_TAILS, NOISE_TAILS
from bayes_sd.model.likelihood import CONSTANTS, NUMPY

_NUDGE = 1e-6


class Linearised(NamedTuple):
    """One row for each term of the log density, the observations first. One column for each parameter."""

    residual: sparse.csr_array  # slopes, weighted so that its Gram matrix is the information
    log_scale: sparse.csr_array
    weights: np.ndarray  # those of `residual`
    scale_information: np.ndarray  # of each row, about its own log scale
    pull: np.ndarray  # of each row, the observed information between its weighted residual and its log scale


class Curvature:
    """The parameters are the sweeps up to `first`, the quantities up to `second`, and then the effects."""

    def __init__(self, design: Design) -> None:
        self.design, self.data = design, design.arrays
        self.first = len(design.sweeps)
        self.second = self.first + len(design.quantities)
        self.size = design.size
        # No observation depends on two quantities of one kind, so one nudge serves a whole kind.
        names = design.sweeps + design.quantities
        _, self.kinds = np.unique([name.partition("[")[0] for name in names], return_inverse=True)
        self._rows, self._columns = self._dependencies().nonzero()
        self._prior_residual, self._prior_log_scale = self._prior_slopes()
        self.is_scale = abs(self.at(self.prior_centre()).log_scale).sum(axis=0) > 0
        # Eliminating local before shared keeps a factor sparse. A scale comes after all that it widens.
        self.order = np.lexsort((self.is_scale, np.arange(self.size) >= self.second))
        self.place = np.argsort(self.order)

    def prior_centre(self) -> np.ndarray:
        members = np.zeros(len(self.design.members))
        prior = likelihood.quantity_prior(NUMPY, self.data, members, self.data["shared_mean"])
        return np.concatenate(
            [np.zeros(self.first), prior.location, members, np.zeros(len(self.design.shared))]
        )

    def at(self, point: np.ndarray) -> Linearised:
        here = self._observations(point)
        slopes = np.empty((2, self.kinds.max() + 1, here.shape[1]))
        for kind in range(slopes.shape[1]):
            nudged = point.copy()
            nudged[: self.second] += _NUDGE * (self.kinds == kind)
            slopes[:, kind] = (self._observations(nudged) - here) / _NUDGE
        residual, log_scale = (
            _matrix(self._rows, self._columns, part, (here.shape[1], self.size))
            for part in slopes[:, self.kinds[self._columns], self._rows]
        )
        _, quantities, members, standard = self.design.split(point)
        shared = likelihood.shared_effects(NUMPY, self.data, standard)
        prior = likelihood.quantity_prior(NUMPY, self.data, members, shared)
        misses = np.concatenate([here[0], quantities - prior.location, members, standard])
        member_scale = likelihood.member_scale(NUMPY, self.data, shared)
        scales = np.concatenate([np.exp(here[1]), prior.scale, member_scale, np.ones(len(standard))])
        normal = np.full(self.size - self.second, LIGHT_TAILS)
        tails = np.concatenate([np.full(here.shape[1], NOISE_TAILS), self.data["quantity_tails"], normal])
        # A Student-t's weight falls with the residual, and an outlier bends the density little.
        misses /= scales
        weights = (tails + 1) / np.sqrt((tails + 3) * (tails + misses**2))
        pull = -2 * tails * (tails + 1) * misses / (tails + misses**2) ** 2 / weights
        residual = sparse.diags_array(weights / scales) @ sparse.vstack([residual, self._prior_residual])
        log_scale = sparse.vstack([log_scale, self._prior_log_scale], format="csr")
        log_scale.eliminate_zeros()
        return Linearised(residual.tocsr(), log_scale, weights / scales, 2 * tails / (tails + 3), pull)

    def misses(self, point: np.ndarray) -> np.ndarray:
        """The observations' residuals."""
        return self._observations(point)[0]

    def _observations(self, point: np.ndarray) -> np.ndarray:
        """Residuals and log scales. The sweeps count as observed at zero, and come last."""
        sweeps, quantities, *_ = self.design.split(point)
        found = likelihood.expected(NUMPY, self.data, quantities, sweeps).observations
        misses = [observed.location - self.data[name] for name, observed in found.items()]
        scales = [observed.scale for observed in found.values()] + [
            likelihood.sweep_scale(NUMPY, self.data, quantities)
        ]
        return np.stack([np.concatenate([*misses, sweeps]), np.log(np.concatenate(scales))])

    def _dependencies(self) -> sparse.csr_array:
        """Observations × (sweeps, quantities): which could move which."""
        data, width = self.data, len(CONSTANTS) + self.second - self.first

        def picks(indices: np.ndarray, columns: int = width) -> sparse.csr_array:
            return _matrix(np.arange(len(indices)), indices, 1.0, (len(indices), columns))

        runs = len(data["batch"])
        cells = len(data["cell"])
        curves = _matrix(data["later_cell"], data["earlier_cell"], 1.0, (cells, cells)) @ picks(
            data["at_position"]
        )
        curves = curves + picks(data["at_hit"])
        steps = _matrix(data["step_knot"], data["at_step"], 1.0, (len(data["knot"]), width))
        steps = steps + _matrix(data["later_knot"], data["earlier_knot"], 1.0, steps.shape[:1] * 2) @ steps
        latency = curves[data["curve_cell"]]
        for name in (
            *Costs._fields,
            "noise_run",
            "wait",
            "burst",
            "saturation",
            "batch_ripple",
            "batch_next_ripple",
            "tokens_ripple",
            "tokens_next_ripple",
        ):
            latency = latency + picks(data[f"at_{name}"])
        for name in ("batch_knot", "tokens_knot"):
            latency = latency + steps[data[name]]
        acceptance = sparse.vstack([sparse.eye_array(width), curves], format="csr")
        on_quantities = sparse.vstack(
            [
                latency,
                sparse.diags_array(data["has_ttft"]) @ (latency + picks(data["at_noise_ttft"])),
                acceptance[data["acceptance_cell"]] + picks(data["at_acceptance_noise"]),
                picks(data["at_sweep_noise"]) + picks(data["at_sweep_ratio"]),
            ],
            format="csr",
        )[:, len(CONSTANTS) :]
        timed = np.flatnonzero(data["has_ttft"])
        count, own = on_quantities.shape[0], np.arange(self.first)
        rows = np.concatenate([np.arange(runs), np.arange(runs), runs + timed, count - self.first + own])
        on_sweeps = _matrix(
            rows,
            np.concatenate([data["sweep"], data["sweep_c2"], data["sweep_c2"][timed], own]),
            1.0,
            (count, self.first),
        )
        return sparse.hstack([on_sweeps, on_quantities], format="csr")

    def _prior_slopes(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """The rows of the quantities, members and standard normals. Being linear, they never change."""
        data, count, members = self.data, self.second - self.first, len(self.design.members)
        own = sparse.eye_array(self.size, format="csr")
        shared = (
            sparse.csr_array(data["shared_mix"].reshape(len(self.design.shared), -1))
            @ own[self.second + members :]
        )
        effects = sparse.vstack([own[self.second : self.second + members], shared])
        links = _matrix(
            data["link_quantity"], data["link_effect"], data["link_weight"], (count, effects.shape[0])
        )
        residual = sparse.vstack(
            [own[self.first : self.second] - links @ effects, own[self.second :]], format="csr"
        )
        log_scale = [
            shared[data["quantity_scale"]],
            shared[data["member_scale"]],
            sparse.csr_array(shared.shape),
        ]
        return residual, sparse.vstack(log_scale, format="csr")


def _matrix(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray | float, shape: tuple[int, int]
) -> sparse.csr_array:
    return sparse.csr_array((np.broadcast_to(values, rows.shape), (rows, columns)), shape)

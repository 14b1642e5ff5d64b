"""The coordinates in which NUTS samples the slowdowns. The change is exact, whatever its figures."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph import Apply, FunctionGraph
from pytensor.tensor import TensorVariable

from bayes_sd.model.design import Design
from bayes_sd.model.regression import figures_of

_TINY = 1e-300


class Figures(TypeCastingOp):
    """Marks a constant that differs between tables. `fit` makes it an argument of its compiled function."""

    __props__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def make_node(self, *inputs: Any) -> Apply:
        (array,) = inputs
        return Apply(self, [array], [pt.tensor(dtype=array.dtype, shape=(None,) * array.ndim)])

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False


def marked(arrays: dict[str, np.ndarray], prefix: str = "") -> dict[str, Any]:
    return {
        name: Figures(prefix + name)(pt.constant(np.array(array, order="C")))
        for name, array in arrays.items()
    }


class _EvenChange(Transform):
    """A change of variable that stretches every volume alike, so that its Jacobian is a constant."""

    ndim_supp = 0

    def __init__(self, name: str, figures: dict[str, np.ndarray]) -> None:
        self.figures = marked(figures, f"{name} ")

    def log_jac_det(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return pt.zeros_like(value)


class _Regressed(_EvenChange):
    """Turns the logarithms of some costs by a regression, until their posterior is about a standard normal.

    What the runs leave open follows the prior's mean, as in an uncentred model. And runs see some costs only
    as a sum, which in logarithms is a curved ridge. So each such pair is shifted together until its sum is
    where a flat ridge would have it. That shift hangs only on their ratio, so it keeps every volume.
    """

    name = "regressed"

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        flat = self._middle(inputs) + self._times("factor", value.ravel())
        curved = flat - self._curve(self._times("contrast", flat)) if "share" in self.figures else flat
        return (self.figures["centre"] + curved).reshape(value.shape)

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        flat = value.ravel() - self.figures["centre"]
        if "share" in self.figures:
            gap, both = (self._times(name, pt.exp(flat)) for name in ("contrast", "pair"))
            flat += self._curve(pt.log((both + gap + _TINY) / (both - gap + _TINY)))
        return self._times("inverse", flat - self._middle(inputs)).reshape(value.shape)

    def _middle(self, inputs: tuple[TensorVariable, ...]) -> TensorVariable:
        mean = inputs[-2]
        return self.figures["offset"] + self._times("pull", mean.ravel() - self.figures["centre"])

    def _curve(self, contrast: TensorVariable) -> TensorVariable:
        """For each cost: how far the log sums that it is in lie above their tangents."""
        share = self.figures["share"]
        return self._times("member", pt.log1p(share * pt.expm1(contrast)) - share * contrast)

    def _times(self, matrix: str, vector: TensorVariable) -> TensorVariable:
        """The matrices are sparse."""
        rows, columns, weights = (self.figures[matrix + part] for part in (" rows", " columns", ""))
        return pt.zeros_like(vector)[rows].inc(weights * vector[columns])


class _Shifted(_EvenChange):
    """The distance from the point at which the chains start."""

    name = "shifted"

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return value + self._shift(inputs)

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return value - self._shift(inputs)

    def _shift(self, inputs: tuple[TensorVariable, ...]) -> TensorVariable:
        return self.figures["shift"]


class _PartlyCentred(_Shifted):
    """The distance from a share of the prior's mean: all of it where the runs say nothing, and else less."""

    def _shift(self, inputs: tuple[TensorVariable, ...]) -> TensorVariable:
        return self.figures["shift"] * inputs[-2]


class _Nested(_EvenChange):
    """For effects that the runs see only in a sum with others, their parents: a `share` of that is sampled.

    `rows` and `columns` pick each effect's parents, which have none of their own.
    """

    name = "nested"

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return value - self._parents(value)

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return value + self._parents(value)

    def _parents(self, value: TensorVariable) -> TensorVariable:
        return self.figures["share"] * (self.figures["rows"] @ value @ self.figures["columns"])


_KINDS: dict[str, Any] = {
    "hardware_effect": _Nested,
    "deployment_speed": _Shifted,
    "log_slowdown": _Regressed,
    "acceptance_effect": _Nested,
    "acceptance_logit": _Regressed,
    "log_noise": _PartlyCentred,
}


def transforms_of(design: Design) -> dict[str, Transform]:
    """By the name of the variable."""
    return {name: _KINDS[name](name, figures) for name, figures in figures_of(design).items()}

"""A PyMC model's log density, compiled with its data as arguments.

`pm.sample` compiles anew in every process. This function is the same for every table, so Numba's cache keeps
it.
"""

import math
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import ancestors, graph_replace, rewrite_graph

from bayes_sd.fitting.compiling import despite_damage
from bayes_sd.model.transform import Figures

# These rewrites take most of the time to compile this graph, and leave its gradient no quicker.
_SLOW_REWRITES: tuple[str, ...] = (
    "stabilize",
    "local_greedy_distributor",
    "dot_diag_to_elemwise",
    "scalarize",
)
_SLOW_REWRITES += ("useless_symmetric_transpose", "selection_dot_to_indexing", "reassociate_matmul_chain")
# The design builds its shapes to match, and its scales are positive.
_NEEDLESS_CHECKS = ("local_remove_check_parameter", "local_remove_all_assert")

_as_built: dict[str, Any] = {}
_compiling = threading.Lock()


class Density:
    """Of a flat, unconstrained point. `added` names what a user added, and is None for the model as built."""

    def __init__(self, model: pm.Model, added: Collection[str] | None = None) -> None:
        theirs = model.initial_point() if added else {}
        starts = {
            rv.name: theirs[model.rvs_to_values[rv].name]
            if rv.name in (added or ())
            else np.zeros([len(model.coords[dim]) for dim in model.named_vars_to_dims[rv.name]])
            for rv in model.free_RVs
        }
        self.start = np.concatenate([one.ravel() for one in starts.values()])
        self._free = {name: one.shape for name, one in starts.items()}
        derived = [rv for rv in model.free_RVs if model.rvs_to_transforms[rv] is not None]
        derived += [one for one in model.deterministics if one.name in (added or ())]

        def load() -> None:
            kept = _as_built if added is None else {}
            self._function, names = kept.get("compiled") or _compile(model, derived, is_checked=bool(added))
            data = data_of(model)
            self._data = [data[name] for name in names]
            # Numba compiles on the first call.
            _, _, *values = self._function(*starts.values(), *self._data)
            self._derived = {one.name: np.shape(value) for one, value in zip(derived, values, strict=True)}
            kept["compiled"] = self._function, names

        # Fast maths gains nothing here, and makes code that was just compiled round unlike the cached copy.
        with _compiling, pytensor.config.change_flags(numba__fastmath=False):
            despite_damage(load)

    def for_a_chain(self) -> Callable[[np.ndarray], Sequence[np.ndarray]]:
        """From a point to the density, its gradient, and the variables that are derived from it."""
        buffer = self.start.copy()
        arguments = (*_split(buffer, self._free).values(), *self._data)

        def evaluate(point: np.ndarray) -> Sequence[np.ndarray]:
            buffer[:] = point
            return self._function(*arguments)

        return evaluate

    @property
    def derived_size(self) -> int:
        return sum(map(math.prod, self._derived.values()))

    def by_name(self, points: np.ndarray, derived: np.ndarray) -> dict[str, np.ndarray]:
        """Each is end to end along the last axis."""
        return _split(points, self._free) | _split(derived, self._derived)


def data_of(model: pm.Model) -> dict[str, np.ndarray]:
    """All that differs between the models of two tables."""
    figures = [
        one for each in model.rvs_to_transforms.values() for one in getattr(each, "figures", {}).values()
    ]
    terms = [*model.basic_RVs, *model.potentials, *model.deterministics, *model.data_vars, *figures]
    return {
        name: one.get_value() if isinstance(one, SharedVariable) else one.owner.inputs[0].data.copy()
        for one, name in _named_data(terms).items()
    }


def _named_data(outputs: list[Any]) -> dict[Any, str]:
    found: dict[Any, str] = {}
    for one in ancestors(outputs):
        if isinstance(one, SharedVariable) and isinstance(one.type, pt.TensorType):
            found[one] = one.name or one.auto_name
        elif one.owner and isinstance(one.owner.op, Figures):
            found[one] = one.owner.op.name
    return found


def _split(flat: np.ndarray, shapes: dict[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    return {
        name: part.reshape(flat.shape[:-1] + shape)
        for (name, shape), part in zip(shapes.items(), np.split(flat, ends[:-1], axis=-1), strict=True)
    }


def _compile(model: pm.Model, derived: list[Any], *, is_checked: bool) -> tuple[Any, list[str]]:
    """The function, and the names of the data that it takes after the free variables."""
    values, dropped = model.value_vars, () if is_checked else _NEEDLESS_CHECKS
    outputs = [model.logp(), *model.replace_rvs_by_values(derived)]
    names = _named_data(outputs)
    arguments = {name: one.type(name) for one, name in names.items()}
    outputs = graph_replace(outputs, {one: arguments[name] for one, name in names.items()})
    # Simplifying first gives a far smaller gradient.
    simplified: Any = rewrite_graph(outputs, include=("canonicalize", *dropped), exclude=_SLOW_REWRITES)
    slopes: Any = pt.grad(simplified[0], values, disconnected_inputs="ignore")
    outputs = [simplified[0], pt.concatenate([slope.ravel() for slope in slopes]), *simplified[1:]]
    needed = set(ancestors(outputs))
    used = sorted(name for name, one in arguments.items() if one in needed)
    function = pytensor.function(
        [*values, *(arguments[name] for name in used)],
        outputs,
        mode=pytensor.compile.get_mode("NUMBA").excluding(*_SLOW_REWRITES).including(*dropped),
        on_unused_input="ignore",
    )
    # Without Python's lock, so that nutpie's threads run their chains side by side.
    function.vm.jit_fn.targetoptions["nogil"] = True
    return function.vm.jit_fn, used

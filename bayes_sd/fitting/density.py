"""A PyMC model's log density, compiled with its data as arguments.

`pm.sample` compiles anew in every process. This function is the same for every table, so Numba's cache keeps
it.
"""

import math
import threading
from collections.abc import Callable, Collection, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile import Mode, SharedVariable
from pytensor.graph import ancestors, graph_replace
from pytensor.graph.traversal import toposort

from bayes_sd.fitting import jitted, rewrites
from bayes_sd.fitting.compiling import despite_damage
from bayes_sd.model.transform import Figures

# What turns a graph into code.
_OWN_SOURCE = [Path(str(name)).read_bytes() for name in (__file__, jitted.__file__, rewrites.__file__)]
_as_built: dict[Any, Any] = {}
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
        self._free, self._data = {name: one.shape for name, one in starts.items()}, data_of(model)
        derived = [rv for rv in model.free_RVs if model.rvs_to_transforms[rv] is not None]
        derived += [one for one in model.deterministics if one.name in (added or ())]

        def load() -> Any:
            if added is not None:  # a user's own Op may do anything, so PyTensor finds the key
                return jitted.jit(*_with_gradient(*_graph(model, derived), is_checked=bool(added)), None)
            types = tuple((name, one.dtype, one.ndim) for name, one in self._data.items())
            if types not in _as_built:
                graph = _graph(model, derived)
                key = _key(*graph)
                _as_built[types] = jitted.load(key) or jitted.jit(
                    *_with_gradient(*graph, is_checked=False), key
                )
            return _as_built[types]

        # Fast maths gains nothing here, and makes code that was just compiled round unlike the cached copy.
        with _compiling, pytensor.config.change_flags(numba__fastmath=False):
            self._jitted = despite_damage(load)
        _, _, *values = self.for_a_chain()(self.start)
        self._derived = {one.name: np.shape(value) for one, value in zip(derived, values, strict=True)}

    def for_a_chain(self) -> Callable[[np.ndarray], Sequence[np.ndarray]]:
        """From a point to the density, its gradient, and the variables that are derived from it."""
        buffer = self.start.copy()
        call = jitted.bind(self._jitted, [*_split(buffer, self._free).values(), *self._data.values()])

        def evaluate(point: np.ndarray) -> Sequence[np.ndarray]:
            buffer[:] = point
            return call()

        return evaluate

    @property
    def derived_size(self) -> int:
        return sum(map(math.prod, self._derived.values()))

    def by_name(self, points: np.ndarray, derived: np.ndarray) -> dict[str, np.ndarray]:
        """Each is end to end along the last axis."""
        return _split(points, self._free) | _split(derived, self._derived)


def data_of(model: pm.Model) -> dict[str, np.ndarray]:
    """All that differs between the models of two tables."""
    return {
        name: np.array(one.get_value() if one.owner is None else one.owner.inputs[0].data, order="C")
        for one, name in _named_data(model).items()
    }


def _named_data(model: pm.Model) -> dict[Any, str]:
    figures = [
        one for each in model.rvs_to_transforms.values() for one in getattr(each, "figures", {}).values()
    ]
    return _data_in([*model.basic_RVs, *model.potentials, *model.deterministics, *model.data_vars, *figures])


def _data_in(outputs: list[Any]) -> dict[Any, str]:
    """In the order of their names."""
    found: dict[Any, str] = {}
    for one in ancestors(outputs):
        if isinstance(one, SharedVariable) and isinstance(one.type, pt.TensorType):
            found[one] = one.name or one.auto_name
        elif one.owner and isinstance(one.owner.op, Figures):
            found[one] = one.owner.op.name
    return dict(sorted(found.items(), key=lambda pair: pair[1]))


def _split(flat: np.ndarray, shapes: dict[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    return {
        name: part.reshape(flat.shape[:-1] + shape)
        for (name, shape), part in zip(shapes.items(), np.split(flat, ends[:-1], axis=-1), strict=True)
    }


def _graph(model: pm.Model, derived: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The free values and the data, and from them the density and the `derived` variables."""
    outputs = [model.logp(), *model.replace_rvs_by_values(derived)]
    data = {name: one.type(name) for one, name in _named_data(model).items()}
    given = {one: data[name] for one, name in _data_in(outputs).items()}
    # A point is in doubles, even where a user's variable is not.
    values = [one.type.clone(dtype="float64")(one.name) for one in model.value_vars]
    given |= {one: value.astype(one.dtype) for one, value in zip(model.value_vars, values, strict=True)}
    return values, list(data.values()), graph_replace(outputs, given)


def _key(values: list[Any], data: list[Any], outputs: list[Any]) -> str:
    """Of the graph before it is rewritten, which takes a third of a small fit's time."""
    places = {one: str((place, one.type)) for place, one in enumerate([*values, *data])}
    steps: list[Any] = [pm.__version__, pytensor.__version__, _OWN_SOURCE, *places.values()]

    def described(one: Any) -> Any:
        return places.get(one) or (str(one.type), np.asarray(one.data).tolist())  # or else it is a constant

    for node in toposort(outputs):
        steps.append((str(node.op), *map(described, node.inputs)))
        places |= {one: str((len(steps), place)) for place, one in enumerate(node.outputs)}
    return sha256(repr([*steps, *map(places.get, outputs)]).encode()).hexdigest()


def _with_gradient(
    values: list[Any], data: list[Any], outputs: list[Any], *, is_checked: bool
) -> tuple[list[Any], list[Any], Mode]:
    """The inputs, outputs and mode that `jit` takes."""
    density, *derived = rewrites.simplified(outputs, is_checked=is_checked)
    slopes: Any = pt.grad(density, values, disconnected_inputs="ignore")
    outputs = [density, pt.concatenate([slope.ravel() for slope in slopes]), *derived]
    return [*values, *data], outputs, rewrites.numba_mode(is_checked=is_checked)

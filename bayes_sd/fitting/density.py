"""The model's log density and its gradient, compiled once for tables of any size and kept on disk."""

import hashlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import ModuleType

import numpy as np
import platformdirs

from bayes_sd.errors import InputError, warn
from bayes_sd.files import replacing
from bayes_sd.fitting import kernels
from bayes_sd.fitting.kernels import Change
from bayes_sd.fitting.tracing import Tracer
from bayes_sd.model import likelihood
from bayes_sd.model.design import Design

Gradient = Callable[[np.ndarray], tuple[float, np.ndarray]]

_PARAMETERS = ("sweeps", "quantities", "members", "standard")
# The arrays of a `Change` that hold indices, with how many in a row. The others are vectors of floats.
_INDICES = {
    "order": 1,
    "starts": 1,
    "split": 1,
    "columns": 1,
    "children": 2,
    "followers": 2,
    "axes": 2,
    "bows": 3,
}
# Arrays arrive as a table of addresses and lengths. nutpie's threads can then call the last two functions
# as C functions, without Python's lock. The kernels are pasted in because Numba's cache watches one file.
_TEMPLATE = """
{kernels}
import numba
from numba import carray, types

OPTIONS = dict(error_model="numpy", fastmath={{"arcp", "contract", "reassoc", "nsz"}})
DOUBLES = types.CPointer(types.double)
log = numba.njit(forceinline=True, **OPTIONS)(log)
to_model = numba.njit(cache=True, **OPTIONS)(to_model)
pull_back = numba.njit(**OPTIONS)(pull_back)

@numba.extending.intrinsic
def pointer(typing, address):
    def cast(context, builder, signature, given):
        return builder.inttoptr(given[0], numba.core.cgutils.voidptr_t)
    return types.voidptr(address), cast

@numba.extending.intrinsic(prefer_literal=True)
def on_stack(typing, count):
    def allocate(context, builder, signature, given):
        double = context.get_value_type(types.double)
        return numba.core.cgutils.alloca_once(builder, double, count.literal_value)
    return DOUBLES(count), allocate

@numba.njit(cache=True, **OPTIONS)
def density(point, table):
    gradient = np.zeros(len(point))
    {body}
    return total, gradient

@numba.njit(**OPTIONS)
def change_in(table):
    return {change}

@numba.cfunc(types.int64(types.uint64, DOUBLES, DOUBLES, DOUBLES, types.voidptr), cache=True, **OPTIONS)
def whitened(size, white, gradient, value, table):
    white, gradient, table = carray(white, size), carray(gradient, size), carray(table, ({rows}, 2), np.int64)
    change = change_in(table)
    point, log_jacobian, kept = to_model(white, change)
    total, slopes = density(point, table)
    value[0], check = total + log_jacobian, 0.0
    for index, slope in enumerate(pull_back(slopes, white, kept, change)):
        gradient[index] = slope
        check += slope
    return 0 if np.isfinite(value[0] + check) else 3

@numba.cfunc(types.int64(types.uint64, types.uint64, DOUBLES, DOUBLES, types.voidptr), cache=True, **OPTIONS)
def expand(size, _, white, point, table):
    change = change_in(carray(table, ({rows}, 2), np.int64))
    for index, value in enumerate(to_model(carray(white, size), change)[0]):
        point[index] = value
    return 0
"""


class Density:
    """Of a point as `Design.split` divides it."""

    def __init__(self, design: Design) -> None:
        types = {
            name: "uint32" if array.dtype.kind == "i" else "float64" for name, array in design.arrays.items()
        }
        self.functions = _compiled(tuple(types.items()))
        self._arrays = [np.ascontiguousarray(array, types[name]) for name, array in design.arrays.items()]
        ends = np.cumsum([0, *map(len, (design.sweeps, design.quantities, design.members, design.shared))])
        self._table = np.array([*pairwise(ends), *map(_place, self._arrays)], dtype=np.int64)

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        return self.functions.density(point, self._table)

    def table_with(self, change: Change) -> np.ndarray:
        """For `functions.whitened` and `functions.expand`. It is good only while this and `change` live."""
        assert all(
            part.dtype == _dtype(name) and part.flags.c_contiguous for name, part in change._asdict().items()
        )
        return np.vstack([self._table, *map(_place, change)])

    def whitened(self, change: Change) -> Gradient:
        """What the sampler calls, as a Python function."""

        def call(white: np.ndarray) -> tuple[float, np.ndarray]:
            arrays, table = (np.array(white), np.empty(len(white)), np.empty(1)), self.table_with(change)
            doubles = map(np.ctypeslib.as_ctypes, arrays)
            self.functions.whitened.ctypes(len(white), *doubles, table.ctypes.data)
            return float(arrays[2][0]), arrays[1]

        return call

    def to_model(self, white: np.ndarray, change: Change) -> np.ndarray:
        return self.functions.to_model(white, tuple(change))[0]


def packed(parts: dict[str, np.ndarray]) -> Change:
    """In the types and shapes that the compiled code reads. A part that is left out is empty."""
    arrays = []
    for name in Change._fields:
        array = np.ascontiguousarray(parts.get(name, ()), _dtype(name))
        arrays.append(array.reshape(-1, _INDICES[name]) if _INDICES.get(name, 1) > 1 else array)
    return Change(*arrays)


def _dtype(part: str) -> str:
    return "uint32" if part in _INDICES else "float64"


def _place(array: np.ndarray) -> tuple[int, int]:
    return array.ctypes.data, len(array)


def _source(arrays: tuple[tuple[str, str], ...]) -> str:
    def read(row: int, kind: str, width: int = 1) -> str:
        shape = f"(table[{row}, 1], {width if width > 1 else ''})"
        return f"carray(pointer(table[{row}, 0]), {shape}, np.{kind})"

    tracer, rows = Tracer(), len(_PARAMETERS) + len(arrays)
    data = {name: tracer.given(name) for name, _ in arrays}
    terms = likelihood.log_density(tracer, data, *(tracer.given(name, varies=True) for name in _PARAMETERS))
    lines = [f"{name} = {read(row, kind)}" for row, (name, kind) in enumerate(arrays, len(_PARAMETERS))]
    for row, name in enumerate(_PARAMETERS):
        part = f"[table[{row}, 0] : table[{row}, 1]]"
        lines += [f"{name} = point{part}", f"d_{name} = gradient{part}"]
    return _TEMPLATE.format(
        kernels=Path(kernels.__file__).read_text(encoding="utf-8"),
        body="\n    ".join(lines + tracer.source(terms)),
        change=", ".join(
            read(row, _dtype(name), _INDICES.get(name, 1)) for row, name in enumerate(Change._fields, rows)
        ),
        rows=rows + len(Change._fields),
    )


@cache
def _compiled(arrays: tuple[tuple[str, str], ...]) -> ModuleType:
    source = _source(arrays).encode()
    name = f"bayes_sd_density_{hashlib.sha256(source).hexdigest()[:16]}"
    folder = Path(os.environ.get("BAYES_SD_CACHE") or platformdirs.user_cache_dir("bayes_sd"))
    try:
        return _imported(folder / f"{name}.py", source)
    except (InputError, OSError, RuntimeError):  # Numba raises the last when it has nowhere to write
        message = (
            f"cannot keep compiled code in {folder}, so every fit compiles again; "
            "set BAYES_SD_CACHE to a writable folder"
        )
        warn(message)
        return _imported(Path(_scratch_folder().name) / f"{name}.py", source)


@cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="bayes_sd_")


def _imported(path: Path, source: bytes) -> ModuleType:
    if not path.is_file() or path.read_bytes() != source:
        with replacing(path) as scratch:
            scratch.write_bytes(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

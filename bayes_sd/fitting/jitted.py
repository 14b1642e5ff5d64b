"""A PyTensor graph as machine code, which threads share and a later process loads without the graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from numba.np.unsafe.ndarray import to_fixed_tuple
from nutpie.compile_pymc import address_as_void_pointer
from pytensor.compile import Mode
from pytensor.graph import Apply, Op, graph_replace
from pytensor.link.numba.cache import compile_numba_function_src


class _Unpack(Op):
    """The array whose address and shape are in one row of a table.

    Given a hundred arrays, Numba would unpack each under Python's lock, and could not inline the graph.
    """

    __props__ = ("type",)
    view_map = {0: [0]}  # noqa: RUF012  (so that no step overwrites it)

    def __init__(self, type: pt.TensorType) -> None:
        self.type = type

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, inputs, [self.type()])

    def perform(self, *_: Any) -> None:
        raise NotImplementedError("only Numba reads an address")


def load(key: str) -> Any:
    """What `jit` kept under this key, or None."""
    try:
        return _compiled(key)
    except numba.TypingError:  # for want of a graph to compile
        return None


def jit(inputs: Sequence[Any], outputs: Sequence[Any], mode: Mode, key: str | None) -> Any:
    """Without a `key`, the rewritten graph gives one."""
    from pytensor.link.numba.dispatch import basic  # slow to import, and `load` does without it

    @basic.register_funcify_default_op_cache_key(_Unpack)
    def unpack(op: _Unpack, **_: Any) -> Any:
        dtype, ndim = op.type.numpy_dtype, op.type.ndim

        def array(table: np.ndarray, row: int) -> np.ndarray:
            shape: Any = to_fixed_tuple(table[row, 1:], ndim)  # type: ignore[call-arg]
            return numba.carray(address_as_void_pointer(table[row, 0]), shape, dtype)

        return basic.numba_njit(array)

    table = pt.lmatrix("table")
    arrays = {
        one: _Unpack(one.type)(table, pytensor.scalar.constant(row, dtype="int64"))
        for row, one in enumerate(inputs)
    }
    function = pytensor.function([table], graph_replace(outputs, arrays, strict=False), mode=mode)
    graph: Any
    graph, own_key = basic.numba_funcify_and_cache_key(function.maker.fgraph)
    # Inlined, or LLVM would optimise it once alone and once more in its caller.
    return _compiled(key or own_key, graph=numba.njit(inline="always")(graph.py_func))


def bind(jitted: Any, inputs: Sequence[np.ndarray]) -> Callable[[], Sequence[np.ndarray]]:
    """Each call reads the `inputs` as they then are."""
    assert all(one.flags.c_contiguous for one in inputs)
    table = np.zeros((len(inputs), 1 + max(one.ndim for one in inputs)), np.int64)
    for row, one in zip(table, inputs, strict=True):
        row[: 1 + one.ndim] = one.ctypes.data, *one.shape
    call: Any = partial(jitted, table)
    call.keeps_alive = inputs
    return call


def _compiled(key: str | None, **graph: Any) -> Any:
    # From text, since PyTensor then has Numba keep it under the key.
    source = "def call(table): return graph(table)"
    call = compile_numba_function_src(source, "call", globals() | graph, cache_key=key)
    return numba.njit("(int64[:, ::1],)", cache=bool(key), nogil=True)(call)

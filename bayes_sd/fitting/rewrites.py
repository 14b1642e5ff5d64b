"""Which of PyTensor's rewrites the density gets, for a quick compile and a quick gradient."""

from itertools import batched
from typing import Any

from pytensor.compile import Mode, get_mode
from pytensor.graph import Apply, FunctionGraph, node_rewriter, rewrite_graph
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.scalar import Composite
from pytensor.tensor.elemwise import Elemwise

# These take most of the time to rewrite this graph, and leave its gradient no quicker.
_SLOW: tuple[str, ...] = ("stabilize", "local_greedy_distributor", "dot_diag_to_elemwise", "scalarize")
_SLOW += ("useless_symmetric_transpose", "selection_dot_to_indexing", "reassociate_matmul_chain")
# The design builds its shapes to match, and its scales are positive. A user's own terms may not be.
_DROP_CHECKS = ("local_remove_check_parameter", "local_remove_all_assert")
_AFTER_FUSION = 49.5  # a place in PyTensor's order of rewrites
_STEPS_IN_A_LOOP = 16


def simplified(outputs: list[Any], *, is_checked: bool) -> Any:
    """Before the gradient is taken, which is then far smaller."""
    return rewrite_graph(outputs, include=("canonicalize", *_DROP_CHECKS * (not is_checked)), exclude=_SLOW)


def numba_mode(*, is_checked: bool) -> Mode:
    mode = get_mode("NUMBA").excluding(*_SLOW).including(*_DROP_CHECKS * (not is_checked))
    return mode.register((dfs_rewriter(_split_long_loop), _AFTER_FUSION))


@node_rewriter([Elemwise])
def _split_long_loop(_: FunctionGraph, node: Apply) -> list[Any] | None:
    """PyTensor fuses the law into loops of hundreds of steps. Short ones in turn take half the time."""
    fused = node.op.scalar_op
    if not isinstance(fused, Composite) or len(steps := fused.fgraph.toposort()) < 2 * _STEPS_IN_A_LOOP:
        return None
    tensors = dict(zip(fused.fgraph.inputs, node.inputs, strict=True))
    for piece in batched(steps, _STEPS_IN_A_LOOP):
        inputs = {one: one.type() for step in piece for one in step.inputs if one in tensors}
        scalars = dict(inputs)
        for step in piece:
            outputs = step.op.make_node(*(scalars.get(one, one) for one in step.inputs)).outputs
            scalars.update(zip(step.outputs, outputs, strict=True))
        needed = [
            one
            for step in piece
            for one in step.outputs
            if any(client not in piece for client, _ in fused.fgraph.clients[one])
        ]
        loop = Elemwise(Composite(list(inputs.values()), [scalars[one] for one in needed]))
        tensors.update(zip(needed, loop.make_node(*map(tensors.get, inputs)).outputs, strict=True))
    return [tensors[one] for one in fused.fgraph.outputs]

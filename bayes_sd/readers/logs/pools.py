"""Separate prefill and decode servers, as the columns of the one replica that they make."""

from collections.abc import Sequence
from typing import Any

from bayes_sd.readers.records import IF_MIXTURE, ROLE, known

_OF_A_PREFILL_WORKER = ("gpus", "data_parallel", "expert_parallel")


def pool_columns(workers: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """From each worker's own columns. A pool that none of them is in stays blank, and is asked for."""
    prefill, decode = ([each for each in workers if each.get(ROLE) == role] for role in ("prefill", "decode"))
    columns = {name: workers[0].get(name) for name in ("model", "hardware", "engine")} | _shared(decode)
    own = _shared(prefill)
    for name in _OF_A_PREFILL_WORKER:
        columns[f"prefill_{name}"] = own.get(IF_MIXTURE + name, own.get(name))
    counts = {"prefill_workers": len(prefill) or None, "decode_workers": len(decode) or None}
    return known(columns | counts | {ROLE: None})


def _shared(workers: list[dict[str, Any]]) -> dict[str, Any]:
    """A pool's workers must be alike in their layout. If not, gpus becomes text that validation refuses."""
    sizes = {str(each.get(IF_MIXTURE + "gpus", each.get("gpus"))).removesuffix(".0") for each in workers}
    if len(sizes) > 1:
        unlike = f"{' and '.join(sorted(sizes))} in one pool"
        return workers[0] | {"gpus": unlike, IF_MIXTURE + "gpus": unlike}
    return workers[0] if workers else {}

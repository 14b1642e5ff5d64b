"""The model's variables that have a row for each deployment, drafter, workload or sweep.

Prediction finds one cell by its flat name, such as `c1_verify[Qwen3-8B bf16 on H100 x1]`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bayes_sd.law.first_token import Delays
from bayes_sd.model.cost_terms import DRAFT_COSTS, TARGET_COSTS
from bayes_sd.model.hierarchy import SWEEP_ERRORS


class Grid(NamedTuple):
    block: str  # of `Posterior.blocks`
    dims: tuple[str, ...]  # the owner's, and perhaps one of columns
    prefix: str  # followed by a column, it is the cell's kind

    def names(self, coords: Mapping[str, Sequence]) -> list[str]:
        """The flat name of each cell, row by row."""
        columns = coords[self.dims[1]] if len(self.dims) > 1 else [""]
        return [f"{self.prefix}{column}[{owner}]" for owner in coords[self.dims[0]] for column in columns]

    def cell_of(self, name: str) -> tuple[str | int, ...] | None:
        """The inverse of `names`, or None for a name that is not in this grid."""
        kind, _, owner = name.removesuffix("]").partition("[")
        if len(self.dims) == 1:
            return (owner,) if kind == self.prefix else None
        column = kind.removeprefix(self.prefix)
        if not kind.startswith(self.prefix) or column not in FIXED_COLUMNS.get(self.dims[1], [column]):
            return None
        return owner, int(column) if column.isdigit() else column


FIXED_COLUMNS = {
    "target_cost": TARGET_COSTS,
    "draft_cost": DRAFT_COSTS,
    "noise": ("run", "ttft"),
    "error": SWEEP_ERRORS,
    "delay": (*Delays._fields, "saturation"),
}
GRIDS = {
    "log_cost": Grid("quantities", ("deployment", "target_cost"), ""),
    "log_draft_cost": Grid("quantities", ("drafter", "draft_cost"), ""),
    "slope_change": Grid("quantities", ("deployment", "step"), "bend_"),
    "knot_offset": Grid("quantities", ("deployment", "knot"), "ripple_"),
    "log_delay": Grid("quantities", ("deployment", "delay"), ""),
    "log_variety": Grid("quantities", ("deployment",), "variety"),
    "acceptance_logit": Grid("quantities", ("workload", "position"), "acceptance_"),
    "hit_logit": Grid("quantities", ("workload",), "hit"),
    "log_acceptance_noise": Grid("quantities", ("workload",), "noise_acceptance"),
    "log_noise": Grid("quantities", ("deployment", "noise"), "noise_"),
    "log_sweep_ratio": Grid("quantities", ("deployment", "error"), "noise_"),
    "sweep_error": Grid("sweeps", ("server_start", "error"), ""),
    "kv_tokens": Grid("limits", ("deployment",), "kv_tokens"),
    "max_num_seqs": Grid("limits", ("deployment",), "max_num_seqs"),
}
SAMPLED = tuple(name for name, grid in GRIDS.items() if grid.block != "limits")
# The observed variables, with their dimensions.
OBSERVED = {"log_latency": "run", "log_ttft": "timed_run", "acceptance": "measured_acceptance"}
FLAT_DIMENSIONS = {"effects": "effect", "quantities": "quantity", "sweeps": "sweep", "limits": "limit"}

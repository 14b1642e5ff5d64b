"""What the runs covered, so that an answer can say when it goes beyond that."""

import math
from collections import defaultdict
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.law.first_token import USUAL_OPENING
from bayes_sd.model.setups import Setup
from bayes_sd.runs.columns import LAYOUT_COLUMNS, POOL_COLUMNS

# "deployments": their parts and variants by label. "ranges": [lowest, highest] of each of `DIRECTIONS`,
# for each deployment, drafter and setup, and for EVERYTHING.
# "accepted_to": the largest k at which each drafter's acceptance was learned.
# "fill" and "opening": see their functions.
# "workloads": see `_workloads`.
# "token_budget": by deployment, where its runs needed more than the default.
# "filled": the deployments that were seen at their cap.
MeasuredRange = dict[str, Any]

EVERYTHING = "*"
DIRECTIONS = ("batch", "k", "input_tokens", "output_tokens")
PARTS = ("model", "hardware", "precision", "gpus", "engine")
# The settings that make a variant of a deployment.
SPEED_SETTINGS = (
    *("kv_cache_dtype", "eager", "pipeline_parallel", "max_num_batched_tokens"),
    *(*LAYOUT_COLUMNS, *POOL_COLUMNS),
)


def measured_range_of(runs: pd.DataFrame, setups: list[Setup], screened: pd.DataFrame) -> MeasuredRange:
    """From the runs that were not set aside."""
    seen: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    for setup, batch in zip(setups, screened.batch, strict=True):
        for owner in dict.fromkeys(
            (EVERYTHING, setup.deployment.label, (setup.drafter or setup.deployment).label, setup.label)
        ):
            seen[owner].append((batch, setup.k, setup.input_tokens, setup.output_tokens))
    targets = {setup.deployment.label: setup.deployment for setup in setups}
    blanks = {column: "" for target in targets.values() for column, _ in target.variant}
    return {
        "deployments": {
            label: {part: getattr(target, part) for part in PARTS} | blanks | dict(target.variant)
            for label, target in targets.items()
        },
        "without_speculation": sorted({setup.deployment.label for setup in setups if setup.drafter is None}),
        "ranges": {
            owner: dict(zip(DIRECTIONS, np.percentile(values, [0, 100], axis=0).T.tolist(), strict=True))
            for owner, values in seen.items()
        },
        "accepted_to": {
            setup.drafter_group: setup.k
            for setup in sorted(setups, key=lambda setup: setup.k)
            if setup.teaches_acceptance
        },
        "fill": _fill(runs, screened),
        "opening": _opening(runs, screened),
        "workloads": _workloads(runs, setups, screened),
        "token_budget": {
            setup.deployment.label: budget
            for setup, budget in zip(setups, screened.token_budget, strict=True)
            if budget > setup.server.token_budget
        },
        "filled": sorted({setup.deployment.label for setup in compress(setups, screened.at_cap)}),
    }


def _workloads(runs: pd.DataFrame, setups: list[Setup], screened: pd.DataFrame) -> list[dict[str, Any]]:
    """For each group of runs with about the same requests: the range of lengths, and how uneven they were."""
    table = pd.DataFrame(
        {
            "input_cv": screened.prompt_cv.to_numpy(),
            "output_cv": screened.length_cv.to_numpy(),
            "tail": screened.length_tail.to_numpy(),
            "hits": [setup.hits for setup in setups],
        }
    )
    found = []
    for rows in table.groupby([setup.request_label for setup in setups]).indices.values():
        own = runs.iloc[rows]
        record = table.iloc[rows].median().to_dict() | {"workload": setups[rows[0]].workload}
        for side, shape in (("input", "prompt_shape"), ("output", "output_shape")):
            shapes = pd.DataFrame([getattr(setups[row], shape) for row in rows]).dropna()
            record[f"{side}_tokens"] = own[f"{side}_tokens"].agg(["min", "max"]).tolist()
            record[f"{side}_shape"] = shapes.median().tolist() if len(shapes) else None
            record[f"{side}_stated"] = bool(own[f"{side}_tokens_sd"].notna().mean() >= 0.5 or len(shapes))
        found.append(record)
    return found


def _fill(runs: pd.DataFrame, screened: pd.DataFrame) -> float:
    """A closed-loop benchmark drains at its end, so its mean batch is this share of its concurrency."""
    drained = (runs.arrivals == "closed") & (runs.concurrency > 1) & ~(runs.unfinished > 0) & screened.steady
    return float((screened.batch / runs.concurrency)[drained].median()) if drained.any() else 1.0


def _opening(runs: pd.DataFrame, screened: pd.DataFrame) -> float:
    """The share of a closed loop's requests that are in its first wave."""
    together = (runs.arrivals == "closed") & (screened.batch > 1) & screened.steady
    shares = (screened.batch / runs.requests)[together]
    return float(shares.fillna(USUAL_OPENING).median()) if len(shares) else USUAL_OPENING


def bounds_of(measured_range: MeasuredRange, setup: Setup, direction: str) -> list[float]:
    """On the setup's own drafter or deployment if that was measured, and otherwise on any."""
    owner = setup.drafter if direction == "k" and setup.drafter else setup.deployment
    bounds: list[float] = measured_range["ranges"].get(owner.label, measured_range["ranges"][EVERYTHING])[
        direction
    ]
    return bounds


def doublings_beyond(measured_range: MeasuredRange, setup: Setup, direction: str) -> float:
    """Signed: negative below the measured range, and 0 inside it."""
    shift = 1 if direction == "k" else 0
    value, (low, high) = getattr(setup, direction), bounds_of(measured_range, setup, direction)
    return math.log2((value + shift) / (min(max(value, low), high) + shift))

"""A table of runs as the model's coordinates and data. The graph itself is the same for every table."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from bayes_sd.law import bends
from bayes_sd.law import latency as law
from bayes_sd.law.first_token import Delays, crowding
from bayes_sd.law.load import in_flight_at, variability
from bayes_sd.model.acceptance import Acceptance
from bayes_sd.model.cost_terms import COST_TERMS, DRAFT_COSTS, TARGET_COSTS, work_of
from bayes_sd.model.hierarchy import SWEEP_ERRORS, Effect, Hierarchy, Quantity
from bayes_sd.model.inheritance import Inheritance
from bayes_sd.model.parameters import FIXED_COLUMNS, GRIDS
from bayes_sd.model.screening import SATURATED, SET_ASIDE
from bayes_sd.model.setups import Setup, typical_setups

# The groups whose effects on each cost have a variable of their own, such as `hardware_effect`.
GROUPS = ("hardware", "model", "engine", "variant", "method")


@dataclass(frozen=True)
class Design:
    coords: dict[str, list[Any]]
    data: dict[str, np.ndarray]
    dims: dict[str, tuple[str, ...]]  # of the data that have any
    quantities: list[Quantity]  # the cells of the pooled grids, grid by grid
    effects: list[Effect]  # the population's, then the groups'

    @property
    def rows(self) -> np.ndarray:
        """The runs that have a latency in the likelihood."""
        return np.array(self.coords["run"])

    def drafters_of(self, deployment: int) -> np.ndarray:
        """Their places among the drafters, from its place among the deployments."""
        found = np.unique(self.data["run_drafter"][self.data["run_deployment"] == deployment])
        return found[found < len(self.coords["drafter"])]


def build_design(
    runs: pd.DataFrame,
    setups: list[Setup],
    screened: pd.DataFrame,
    hierarchy: Hierarchy,
    inherited: Inheritance,
) -> Design:
    rows = np.flatnonzero(screened.status != SET_ASIDE)
    kept, acceptance = [setups[row] for row in rows], Acceptance(runs, setups)
    deployments = {setup.deployment.label: setup.deployment for setup in kept}
    drafters = {setup.drafter.label: setup.drafter for setup in kept if setup.drafter}
    labels = [setup.sweep_label(sweep) for setup, sweep in zip(kept, runs.sweep.iloc[rows], strict=True)]
    sweeps = {label: setup.deployment.label for label, setup in zip(labels, kept, strict=True)}

    deployment = _places([setup.deployment.label for setup in kept], deployments)
    by_run = {
        "run_deployment": deployment,
        "run_drafter": _places([setup.drafter and setup.drafter.label for setup in kept], [*drafters, None]),
        "run_sweep": _places(labels, sweeps),
        "routes_text": np.array(list(map(hierarchy.routes_text, kept)), dtype=float),
        **acceptance.rounds(rows),
    }
    by_run |= _requests(runs.iloc[rows], kept, screened.iloc[rows], by_run)
    steps, knots, placed, walk = _knots(deployment, by_run)
    ttft = screened.ttft.to_numpy()[rows]
    timed, measured = np.flatnonzero(ttft > 0), acceptance.measurements()

    coords: dict[str, list[Any]] = {name: list(columns) for name, columns in FIXED_COLUMNS.items()} | {
        "deployment": list(deployments),
        "drafter": list(drafters),
        "workload": list(acceptance.workloads),
        "server_start": list(sweeps),
        "cost": list(COST_TERMS),
        "step": [f"{name}_{2 ** (step + 1)}" for name, step in steps],
        "knot": [f"{name}_{2**knot}" for name, knot in knots],
        "position": list(range(1, acceptance.positions + 1)),
        "run": rows.tolist(),
        "timed_run": rows[timed].tolist(),
        "measured_acceptance": list(range(len(measured.pop("acceptance_row")))),
    }
    targets, workloads = deployments.values(), acceptance.workloads.values()
    delays: list[Any] = [*(partial(hierarchy.ttft, name) for name in Delays._fields), hierarchy.saturation]
    grids = {
        "log_cost": _cells(targets, [partial(hierarchy.cost, name) for name in TARGET_COSTS]),
        "log_draft_cost": _cells(drafters.values(), [partial(hierarchy.cost, name) for name in DRAFT_COSTS]),
        "slope_change": _cells(targets, [partial(hierarchy.slope_change, *step) for step in steps]),
        "knot_offset": _cells(targets, [partial(hierarchy.knot_offset, *knot) for knot in knots]),
        "log_delay": _cells(targets, delays),
        "log_variety": _cells(targets, [hierarchy.variety]),
        "acceptance_logit": _cells(
            workloads, [partial(hierarchy.acceptance, at) for at in coords["position"]]
        ),
        "hit_logit": _cells(workloads, [hierarchy.hit]),
        "log_acceptance_noise": _cells(workloads, [hierarchy.acceptance_noise]),
        "log_noise": _cells(targets, [partial(hierarchy.noise, name) for name in coords["noise"]]),
        "log_sweep_ratio": _cells(targets, [partial(hierarchy.noise, name) for name in SWEEP_ERRORS]),
    }
    quantities = [cell for cells in grids.values() for cell in cells]
    effects, population, links = _effects(quantities, inherited)
    coords["population"] = [effect.name for effect in effects[:population]]
    coords["group_member"] = [effect.name for effect in effects[population:]]
    coords["population_axis"] = list(range(links["population_mix"].shape[1]))
    coords["effect"] = [effect.name for effect in effects]

    data, dims = links | {"walk_signs": walk.signs, "walk_intercepts": walk.intercepts}, {}

    def add(arrays: dict[str, np.ndarray], *along: str) -> None:
        data.update(arrays)
        dims.update(dict.fromkeys(arrays, along))

    add(by_run | placed, "run")
    add({"timed": timed, "observed_log_ttft": np.log(ttft[timed])}, "timed_run")
    add({"observed_acceptance": measured.pop("acceptance_value"), **measured}, "measured_acceptance")
    add({"sweep_deployment": _places(sweeps.values(), deployments)}, "server_start")
    add({"positions": np.array(coords["position"], dtype=float)}, "position")
    typical = np.array([work_of(setup) for setup in typical_setups(kept).values()], dtype=float)
    add({f"typical_{name}": typical[:, at] for at, name in enumerate(law.Work._fields)}, "deployment")
    first = 0
    for name, cells in grids.items():
        shape = [len(coords[dim]) for dim in GRIDS[name].dims]
        add({f"{name}_cell": first + np.arange(len(cells)).reshape(shape)}, *GRIDS[name].dims)
        first += len(cells)
    for group in GROUPS:
        coords[group], places = group_cells(group, coords["effect"])
        add({f"{group}_cell": places}, group, "cost")
    return Design(coords, {name: _as_data(array) for name, array in data.items()}, dims, quantities, effects)


def group_cells(group: str, effects: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """A group's levels, and level × cost places among `effects`. Past their end where there is none."""
    places = {name: place for place, name in enumerate(effects)}
    named = (
        name.removeprefix(f"{group}[").rpartition("].") for name in effects if name.startswith(f"{group}[")
    )
    levels = list(dict.fromkeys(level for level, _, what in named if what in COST_TERMS))
    cells = [places.get(f"{group}[{level}].{cost}", len(effects)) for level in levels for cost in COST_TERMS]
    return levels, np.array(cells, dtype=int).reshape(len(levels), len(COST_TERMS))


def _as_data(array: np.ndarray) -> np.ndarray:
    """In the types that `pm.Data` holds."""
    return np.array(array, np.int32 if array.dtype.kind == "i" else float, order="C")


def _places(labels: Iterable[Any], among: Iterable[Any]) -> np.ndarray:
    place = {label: index for index, label in enumerate(among)}
    return np.array([place[label] for label in labels], dtype=int)


def _cells(owners: Iterable[Any], columns: Sequence[Callable[[Any], Quantity]]) -> list[Quantity]:
    return [describe(owner) for owner in owners for describe in columns]


def _requests(
    runs: pd.DataFrame, setups: list[Setup], screened: pd.DataFrame, rounds: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The work, the load and the measured latency of the kept runs."""
    work = law.Work(*np.array(list(map(work_of, setups)), dtype=float).T)
    batch, decoded = screened.batch.to_numpy(), np.array([setup.decoded for setup in setups])
    tokens, experts = batch * (work.k + 1), np.array([setup.deployment.expert_share for setup in setups])
    gaps, in_flight = variability(runs.arrivals.to_numpy(), runs.burstiness.to_numpy()), batch.copy()
    for value in np.unique(gaps):
        in_flight[gaps == value] = in_flight_at(batch[gaps == value], value)
    # The arrivals in a step matter too little to wait for inferred rounds.
    steps = rounds["stated_rounds"] + rounds["infers_rounds"] * [setup.rough_rounds for setup in setups] + 1
    return {
        **work._asdict(),
        **crowding(gaps, in_flight / steps, screened.prompt_cv.to_numpy())._asdict(),
        "chunks": np.array([setup.uncached for setup in setups]) / screened.token_budget.to_numpy(),
        "decoding_only": screened.decoding.notna().to_numpy(float),
        "decoded": decoded,
        "batch": batch,
        "tokens": tokens,
        "in_flight": in_flight,
        "expert_share": experts,
        # At a variety of 1, for users' own terms.
        "coverage": law.expert_coverage(experts, tokens),
        "coverage_growth": law.coverage_growth(np, experts, tokens),
        "starts_together": (runs.arrivals == "closed").to_numpy(float),
        "saturated": (screened.status == SATURATED).to_numpy(float),
        "feedback": screened.feedback.to_numpy(),
        "latency_sd": screened.doubt.to_numpy(),
        "ttft_sd": screened.ttft_doubt.to_numpy(),
        "observed_log_latency": np.log(screened.decoding.fillna(screened.latency).to_numpy()),
    }


def _knots(
    deployment: np.ndarray, sizes: dict[str, np.ndarray]
) -> tuple[list[tuple[str, int]], list[tuple[str, int]], dict[str, np.ndarray], bends.Walk]:
    """The steps and knots of both walks as far as the runs reach, and each run's places among them."""
    stretch = {name: bends.stretch_of(name, sizes[name]) for name in bends.WALKS}
    counts = {name: max(stretch[name].max(), bends.ANCHOR[name]) + 1 for name in bends.WALKS}
    lines = [(name, line) for name in bends.WALKS for line in range(counts[name])]
    around, placed = {}, {}
    for name in bends.WALKS:
        below, placed[f"{name}_fraction"] = bends.offset_below(sizes[name])
        around[name, "below"], around[name, "above"] = below, below + (placed[f"{name}_fraction"] > 0)
        placed[f"{name}_stretch"] = deployment * len(lines) + lines.index((name, 0)) + stretch[name]
    placed["lone_stretch"] = deployment * len(lines) + lines.index(("batch", 0))
    knots = sorted({(name, knot) for (name, _), some in around.items() for knot in some.tolist()})
    for (name, side), some in around.items():
        columns = _places(((name, knot) for knot in some.tolist()), knots)
        placed[f"{name}_knot_{side}"] = deployment * len(knots) + columns
    walks = [bends.walk_over(name, counts[name]) for name in bends.WALKS]
    steps = [(name, line - 1) for name, line in lines if line]
    return steps, knots, placed, bends.Walk(*(block_diag(*parts) for parts in zip(*walks, strict=True)))


def _effects(
    quantities: list[Quantity], inherited: Inheritance
) -> tuple[list[Effect], int, dict[str, np.ndarray]]:
    """The effects that the quantities depend on, how many are the population's, and the links to them."""
    links = [
        (cell, effect, weight)
        for cell, quantity in enumerate(quantities)
        for effect, weight in quantity.effects
        if weight
    ]
    linked = {effect.name: effect for _, effect, _ in links}
    # An inherited member of a group has a distribution of its own by now.
    scale_of = {name: one.scale for name, one in linked.items() if one.scale and name not in inherited}
    scales = {scale.name: scale for scale in (*scale_of.values(), *(one.log_scale for one in quantities))}
    population = [effect for name, effect in linked.items() if name not in scale_of] + list(scales.values())
    effects = population + [linked[name] for name in scale_of]
    names = [effect.name for effect in effects]
    mean, mix = inherited.joint_prior(population)
    return (
        effects,
        len(population),
        {
            "population_mean": mean,
            "population_mix": mix[:, mix.any(axis=0)],  # a prior with no spread needs no parameter
            "member_scale": _places((scale.name for scale in scale_of.values()), names),
            "cell_offset": np.array([quantity.offset for quantity in quantities]),
            "cell_scale": _places((quantity.log_scale.name for quantity in quantities), names),
            "link_cell": np.array([cell for cell, _, _ in links]),
            "link_effect": _places((effect.name for _, effect, _ in links), names),
            "link_weight": np.array([weight for _, _, weight in links]),
        },
    )

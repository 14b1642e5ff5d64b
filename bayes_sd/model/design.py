"""A table of runs as the model's coordinates and data. The graph itself is the same for every table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.law import bends
from bayes_sd.law.first_token import USUAL_OPENING, burst_factor, crowding
from bayes_sd.law.latency import COSTS, DRAFT_COSTS, TARGET_COSTS, TERM_OF_COST
from bayes_sd.law.load import in_flight_at, variability
from bayes_sd.law.pools import wait_behind
from bayes_sd.model.acceptance import Acceptance
from bayes_sd.model.findings import SATURATED, SET_ASIDE
from bayes_sd.model.hierarchy import (
    COLUMNS,
    DELAYS,
    GROUPS,
    NOISES,
    SHAPES,
    TERMS,
    Hierarchy,
    Member,
    curve_basis,
    moves_of,
    weight_of,
)
from bayes_sd.model.ideal import PAPER_COSTS, QUOTED_BATCH, Ideal, work_of
from bayes_sd.model.setups import Setup, typical_setups

START_ERRORS = ("sweep", "sweep_c2")
_LEAST_SD = 1e-3  # a spread of 0 fixes a value, as nearly as a sampler can
NUDGE = 1e-4  # of the log batch. The data named `_above` are that much higher, for the law's slope


class Cell(NamedTuple):
    """One element of `log_slowdown`. Only the costs that a deployment or drafter can pay have one."""

    owner: str
    term: str


@dataclass(frozen=True)
class Design:
    coords: dict[str, list[Any]]
    data: dict[str, np.ndarray]  # what the runs and their physics give
    structure: dict[str, np.ndarray]  # who belongs to which group, and the priors' means and scales
    cells: list[Cell]

    @property
    def rows(self) -> np.ndarray:
        """The runs that have a latency in the likelihood."""
        return np.array(self.coords["run"])

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return self.data | self.structure


def build_design(
    runs: pd.DataFrame, setups: list[Setup], screened: pd.DataFrame, hierarchy: Hierarchy, ideal: Ideal
) -> Design:
    rows, acceptance = np.flatnonzero(screened.status != SET_ASIDE), Acceptance(runs, setups)
    runs, screened, kept = runs.iloc[rows], screened.iloc[rows], [setups[row] for row in rows]
    owners = typical_setups(kept)
    targets = {label: setup.deployment for label, setup in owners.items() if not setup.drafter}
    drafters = {label: setup.drafter for label, setup in owners.items() if setup.drafter}
    starts = [setup.sweep_label(sweep) for setup, sweep in zip(kept, runs.sweep, strict=True)]
    deployment = _places([setup.deployment.label for setup in kept], targets)
    data = _at_runs(runs, kept, screened, acceptance.rounds(rows), ideal) | acceptance.measurements()

    tokens = data["batch"] * (runs.k.to_numpy() + 1)
    quoted = {label: ideal.quoted(setup) for label, setup in owners.items()}
    reached = pd.DataFrame(bends.steps_to(tokens) != 0, columns=bends.BENDS).groupby(deployment).any()
    cells = []
    for label, setup in owners.items():
        paid = [name for name, cost in zip(COSTS, quoted[label].excess, strict=True) if cost > 0]
        terms = [name for name in paid if (name in DRAFT_COSTS) == bool(setup.drafter)]
        terms = [name for name in terms if ideal.law == "step" or name in PAPER_COSTS]
        if not setup.drafter:
            steps = reached.columns[reached.iloc[list(targets).index(label)]] if ideal.law == "step" else ()
            terms += [*DELAYS, "saturation", *steps]
        cells += [Cell(label, term) for term in terms]
    places = {cell: place for place, cell in enumerate(cells)}

    def grid(labels: Iterable[str | None], terms: Sequence[str]) -> np.ndarray:
        """Places among the cells, and past their end where there is none."""
        found = [[places.get(Cell(label or "", term), len(cells)) for term in terms] for label in labels]
        return np.array(found, dtype=int).reshape(-1, len(terms))

    # A server is a deployment with one of its drafters, or with none.
    server = _places([(setup.drafter or setup.deployment).label for setup in kept], owners)
    server_cell = np.minimum(
        grid([one.deployment.label for one in owners.values()], COSTS), grid(owners, COSTS)
    )
    for name in ("excess", "excess_above"):
        data[name] = data[name] * (server_cell[server] < len(cells))
    knot, fraction = bends.knot_below(tokens)
    data |= {
        "run_deployment": deployment,
        "run_start": _places(starts, dict.fromkeys(starts)),
        "run_server": server,
        "knot": deployment * bends.WALK.shape[1] + knot,
        "knot_fraction": fraction,
    }

    used, moves = {cell.term for cell in cells}, moves_of(targets.values())
    coords: dict[str, list[Any]] = {
        "deployment": list(targets),
        "drafter": list(drafters),
        "workload": list(acceptance.workloads),
        "server_start": list(dict.fromkeys(starts)),
        "slowdown": [f"{term} of {owner}" for owner, term in cells],
        "term": [term for term in TERMS if term in used],
        "cost": [column for column, moved in moves.items() if not used.isdisjoint(moved)],
        "draft_cost": list(DRAFT_COSTS),
        "noise_of": list(NOISES),
        "shape": list(SHAPES),
        "error_of": list(START_ERRORS),
        "position": list(range(acceptance.positions + 1)),
        "run": rows.tolist(),
        "timed_run": rows[data["timed"]].tolist(),
        "measured_acceptance": list(range(len(data["observed_acceptance"]))),
    }
    members = [hierarchy.members(target) for target in targets.values()]
    structure = _memberships(
        coords,
        hierarchy,
        dict.fromkeys(COLUMNS, members)
        | {"method": [[hierarchy.method(one)] for one in drafters.values() if one]}
        | {"acceptance": [hierarchy.acceptance_members(one) for one in acceptance.workloads.values()]},
    )
    for group in GROUPS:
        structure[f"in_{group}"] *= [[weight_of(group, target)] for target in targets.values()]
    priors, own = hierarchy.priors, [owners[cell.owner].deployment for cell in cells]
    typical, cell_deployment = (
        [owners[label] for label in targets],
        _places([one.label for one in own], targets),
    )
    of_methods = np.arange(structure["method_sd"].size).reshape(-1, len(DRAFT_COSTS))
    cell_method = np.full(len(cells) + 1, of_methods.size)
    cell_method[grid(drafters, DRAFT_COSTS)] = structure["in_method"] @ of_methods
    structure |= {
        "moves": np.array([[term in moves[column] for term in coords["term"]] for column in coords["cost"]]),
        "is_cost": np.array([term in COSTS for term in coords["term"]]),
        "in_groups": np.hstack([structure[f"in_{group}"] for group in GROUPS]),
        "cell_deployment": cell_deployment,
        "cell_place": cell_deployment * len(coords["term"])
        + _places([one.term for one in cells], coords["term"]),
        "cell_method": cell_method[:-1],
        "own_sd": np.array([hierarchy.own_sd(cell.term, one) for cell, one in zip(cells, own, strict=True)]),
        "target_cell": grid(targets, TARGET_COSTS),
        "draft_cell": grid(drafters, DRAFT_COSTS),
        "server_cell": server_cell,
        "delay_cell": grid(targets, (*DELAYS, "saturation")),
        "bend_cell": grid(targets, bends.BENDS),
        "start_deployment": pd.Series(deployment).groupby(data["run_start"]).first().to_numpy(),
        "curve_basis": curve_basis(np.array(coords["position"])),
        "positions": np.array(coords["position"], dtype=float),
        "looks_up": np.array([setup.looks_up for setup in acceptance.workloads.values()], dtype=float),
        "speeds": np.array([hierarchy.speeds(target) for target in targets.values()]),
        "own_noise_sd": np.array(priors.median("noise.variation")),
        "position_sd": np.array(priors.median("acceptance.position_variation")),
        "acceptance_noise_mean": np.array(priors.normal("noise.acceptance")[0]),
        "acceptance_noise_sd": np.array(max(priors.normal("noise.acceptance")[1], _LEAST_SD)),
        "usual_noise": np.array([priors.median(f"noise.{name}") for name in NOISES]),
        "start_noise": np.array([priors.median(f"noise.{name}") for name in START_ERRORS]),
        "usual_delays": np.array([priors.median(f"ttft.{name}") for name in DELAYS]),
        "quoted": np.array(
            [
                np.array(quoted[owner])[:, COSTS.index(term)] if term in COSTS else (0, 0)
                for owner, term in cells
            ]
        ),
        "typical_work": work_of(typical, QUOTED_BATCH),
        "typical_rounds": np.array([setup.decoded for setup in typical]),
    }
    return Design(coords, _as_data(data), _as_data(structure), cells)


def levels_of(group: str) -> str:
    """The dimension of a group's levels."""
    return {
        "shared": "pool",
        "size": "size_step",
        "noise": "noise_source",
        "acceptance": "acceptance_group",
    }.get(group, group)


def _memberships(
    coords: dict[str, list[Any]], hierarchy: Hierarchy, rows: dict[str, list[list[Member]]]
) -> dict[str, np.ndarray]:
    """For each group: who is in which level, and its effects' means and scales.

    It adds the levels to `coords`.
    """
    found = {}
    for group, columns in COLUMNS.items():
        levels = list(dict.fromkeys(one for row in rows[group] for one in row if one.group == group))
        coords[levels_of(group)] = [member.label for member in levels]
        belongs = [[member in row for member in levels] for row in rows[group]]
        priors = [[hierarchy.prior(member, column) for column in coords[columns]] for member in levels]
        found[f"in_{group}"] = np.reshape(belongs, (len(rows[group]), len(levels))).astype(float)
        mean, sd = np.reshape(priors, (len(levels), len(coords[columns]), 2)).transpose(2, 0, 1)
        found |= {f"{group}_mean": mean, f"{group}_sd": np.maximum(sd, _LEAST_SD)}
    return found


def _as_data(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """In the types that `pm.Data` holds."""
    return {
        name: np.array(array, np.int32 if array.dtype.kind == "i" else float, order="C")
        for name, array in arrays.items()
    }


def _places(labels: Iterable[Any], among: Iterable[Any]) -> np.ndarray:
    place = {label: index for index, label in enumerate(among)}
    return np.array([place[label] for label in labels], dtype=int)


def _at_runs(
    runs: pd.DataFrame,
    setups: list[Setup],
    screened: pd.DataFrame,
    rounds: dict[str, np.ndarray],
    ideal: Ideal,
) -> dict[str, np.ndarray]:
    """The physics, the load and the measured times of the kept runs."""
    batch, budgets = screened.batch.to_numpy(), screened.token_budget.to_numpy()
    ranks = np.array([setup.deployment.prefill_ranks for setup in setups])
    gaps = variability(runs.arrivals.to_numpy(), runs.burstiness.to_numpy()) * (ranks == 0)
    # How prompts fall into steps matters too little to wait for inferred rounds.
    rough = np.where(rounds["infers_rounds"], [one.rough_rounds for one in setups], rounds["stated_rounds"])
    # Where a shared prefix was hidden, the prefill is as long as the TTFT allows, and teaches nothing.
    prefilled = [setup.with_hits(hits) for setup, hits in zip(setups, screened.hidden_hits, strict=True)]
    is_fixed = (screened.hidden_hits > 0).to_numpy()[:, None] & (np.array(COSTS) == "c2_prompt")

    def at_batch(batch: np.ndarray) -> dict[str, np.ndarray]:
        (limit, excess), in_flight = ideal.at(prefilled, batch, rough, budgets), np.zeros_like(batch)
        for value in np.unique(gaps):
            in_flight[gaps == value] = in_flight_at(batch[gaps == value], value)
        in_flight *= ranks == 0
        return {
            "limit": (limit + is_fixed * excess) @ TERM_OF_COST,
            "excess": ~is_fixed * excess,
            "prompts": ideal.prompts(setups, batch),
            "in_flight": in_flight,
            "further_prompts": ideal.further_prompts(in_flight, gaps)
            * (runs.arrivals != "closed").to_numpy(),
        }

    here, ttft = at_batch(batch), screened.ttft.to_numpy()
    timed = np.flatnonzero(ttft > 0)
    crowd = crowding(gaps, here["in_flight"] / (rough + 1), screened.prompt_cv.to_numpy())
    chunks = np.array([setup.uncached for setup in setups]) / budgets * (ranks == 0)
    opening = (batch / runs.requests).fillna(USUAL_OPENING).to_numpy()
    bursting = burst_factor(opening, batch, chunks, np.array([setup.stays_in_step for setup in setups]))
    if ranks.any():  # the wait for a separate pool, in prefills
        wait = wait_behind(screened.prefilling.to_numpy(), ideal.pool_service(setups), np.maximum(ranks, 1))
        crowd = crowd._replace(neighbours=crowd.neighbours + wait)
    return {
        **rounds,
        **here,
        **{f"{name}_above": array for name, array in at_batch(batch * np.exp(NUDGE)).items()},
        "crowding": np.stack(np.broadcast_arrays(*crowd), axis=-1),
        "chunks": chunks,
        "decoded": np.array([setup.decoded for setup in setups]),
        "batch": batch,
        "prefills_apart": ranks > 0,
        "burst_factor": (runs.arrivals == "closed").to_numpy() * (ranks == 0) * bursting,
        "saturated": (screened.status == SATURATED).to_numpy(float),
        "decoding_only": screened.decoding.notna().to_numpy(float),
        "feedback": screened.feedback.to_numpy(),
        "latency_sd": screened.latency_sd.to_numpy(),
        "observed_log_latency": np.log(screened.decoding.fillna(screened.latency).to_numpy()),
        "timed": timed,
        "ttft_sd": screened.ttft_sd.to_numpy()[timed],
        "observed_log_ttft": np.log(ttft[timed]),
    }

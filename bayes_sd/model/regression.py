"""The figures of each `transform`, from a ridge regression for each deployment and acceptance curve.

They look at the runs, which a prior may not. Poor ones would slow the sampler, and change no answer.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.law.latency import COSTS
from bayes_sd.model.design import Design
from bayes_sd.model.hierarchy import DELAYS, EVERY, GROUPS
from bayes_sd.model.likelihood import acceptance_at_runs, at_runs
from bayes_sd.model.priors import NOISE_TAILS

_ITERATIONS, _EARLY, _NUDGE, _LARGEST_STEP = 14, 7, 1e-5, 1.0
_PRIOR_RUNS = 4  # what the usual noise is worth against the residuals
_FITTED_RUNS = 4  # of a deployment go to its costs, and say nothing of its noise
_LEAST_ALIKE = 0.6  # the cosine between two costs' effects on the runs, for them to be a pair
_NEGLIGIBLE = 0.08  # of a standard deviation: a smaller weight is dropped
# The columns of a hardware effect that most runs pin down, and the others that move the same costs.
_PARENTS = {"c1_verify": (EVERY,), "drafter": (EVERY,), "c2_prompt": (EVERY, "arithmetic")}
_OWN_SD = 0.3  # about how far a deployment's log slowdown lies from its hardware's


class _Problem(NamedTuple):
    """Independent blocks of parameters, each with its own observations."""

    residuals: Callable[[np.ndarray], np.ndarray]
    row_block: np.ndarray
    row_kind: np.ndarray  # the observations of one block and kind share their noise
    usual_sd: np.ndarray  # of each observation: the noise that the prior expects,
    known_sd: np.ndarray  # and what it has beside that
    block: np.ndarray
    mean: np.ndarray
    own_sd: np.ndarray  # given the hierarchy's effects
    pooled_sd: np.ndarray  # of those effects, on each parameter apart
    level: np.ndarray  # and their weight in the one effect that moves the whole block


class _Solved(NamedTuple):
    centre: np.ndarray
    blocks: list[tuple[np.ndarray, np.ndarray, np.ndarray]]  # each one's places, precision and gradient there


def figures_of(design: Design) -> dict[str, dict[str, np.ndarray]]:
    """By the name of the variable."""
    acceptance = _acceptance_problem(design)
    solved = _solve(acceptance)
    slowdowns, speeds = _slowdown_coordinates(design, solved.centre)
    return {
        "hardware_effect": _hardware_nesting(design),
        "deployment_speed": {"shift": speeds},
        "log_slowdown": slowdowns,
        "acceptance_effect": _acceptance_nesting(design, solved),
        "acceptance_logit": _coordinates(acceptance, solved),
        "log_noise": {"shift": _noise_weights(design)},
    }


def _slowdown_coordinates(design: Design, logit: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """With each deployment's own speed at their centre."""
    data, coords = design.arrays, design.coords
    others = {
        "acceptance_logit": logit.reshape(-1, len(coords["position"])),
        "log_acceptance_noise": np.zeros(len(coords["workload"])),
        "log_noise": np.zeros((len(coords["deployment"]), 2)),
        "start_error": np.zeros((len(coords["server_start"]), 2)),
    }

    def residuals(log_slowdown: np.ndarray) -> np.ndarray:
        seen = at_runs(np, others | {"log_slowdown": log_slowdown}, data).observed
        return np.concatenate(
            [data[f"observed_{name}"] - seen[name][0] for name in ("log_latency", "log_ttft")]
        )

    def pooled(part: str, power: int, moves: np.ndarray) -> np.ndarray:
        effects = (
            sum(data[f"in_{group}"] ** power @ data[f"{group}_{part}"] ** power for group in GROUPS) @ moves
        )
        shared = data["in_shared"] @ data[f"shared_{part}"] ** power
        return np.reshape([effects + shared, effects], (2, -1))[:, data["cell_place"]]

    is_level = (np.array(coords["cost"]) == EVERY)[:, None]
    level = pooled("sd", 2, data["moves"] * is_level)[1]
    kind = np.repeat([0, 1], [len(data["batch"]), len(data["timed"])])
    mean = pooled("mean", 1, data["moves"])[0]
    problem = _Problem(
        residuals,
        row_block=np.concatenate([data["run_deployment"], data["run_deployment"][data["timed"]]]),
        row_kind=kind,
        usual_sd=data["usual_noise"][kind],
        known_sd=np.concatenate([data["latency_sd"], data["ttft_sd"]]),
        block=data["cell_deployment"],
        mean=mean,
        own_sd=data["own_sd"],
        pooled_sd=np.sqrt(pooled("sd", 2, data["moves"] * ~is_level)[0]),
        level=np.sqrt(level),
    )
    is_summed = np.array([cell.term in (*COSTS, *DELAYS) for cell in design.cells])
    found = _coordinates(problem, _solve(problem), is_summed)
    away = pd.Series(found["centre"] - mean)[level > 0]
    return found, away.groupby(data["cell_deployment"][level > 0]).median().to_numpy()


def _noise_weights(design: Design) -> np.ndarray:
    """Deployments × noises: how far each follows its source's, given how much its own runs say of it."""
    data = design.arrays
    deployment, count = data["run_deployment"], len(design.coords["deployment"])
    shown = [
        np.bincount(rows, (1 + (known / usual) ** 2) ** -2.0, count)
        for rows, known, usual in zip(
            (deployment, deployment[data["timed"]]),
            (data["latency_sd"], data["ttft_sd"]),
            data["usual_noise"],
            strict=True,
        )
    ]
    return 1 / (1 + data["own_noise_sd"] ** 2 * np.maximum(np.transpose(shown) - _FITTED_RUNS, 0))


def _hardware_nesting(design: Design) -> dict[str, np.ndarray]:
    """It matters outside the catalogue, where an effect's parts are far wider than a deployment's own."""
    sd, names = design.structure["hardware_sd"], design.coords["cost"]
    columns = [[parent in _PARENTS.get(name, ()) for name in names] for parent in names]
    return {
        "share": sd**2 / (sd**2 + _OWN_SD**2),
        "rows": np.eye(len(sd)),
        "columns": np.array(columns, float),
    }


def _acceptance_nesting(design: Design, solved: _Solved) -> dict[str, np.ndarray]:
    """A workload's parents are its drafter, its method and all drafters."""
    data = design.arrays
    belongs, basis = data["in_acceptance"], data["curve_basis"]
    own = belongs * (belongs.cumsum(axis=1) == belongs.sum(axis=1, keepdims=True))  # its last level
    shown = np.zeros((len(belongs), len(basis)))
    for row, (_, precision, _) in enumerate(solved.blocks):
        apart = np.eye(len(precision)) + data["position_sd"] ** 2 * precision
        shown[row] = np.diag(basis @ np.linalg.solve(apart, precision) @ basis.T)
    share = 1 - 1 / (1 + own.T @ shown * data["acceptance_sd"] ** 2)
    return {"share": share, "rows": own.T @ (belongs - own), "columns": np.eye(len(basis))}


def _acceptance_problem(design: Design) -> _Problem:
    data, shape = design.arrays, (len(design.coords["workload"]), len(design.coords["position"]))
    basis, mean, sd = (data[name] for name in ("curve_basis", "acceptance_mean", "acceptance_sd"))

    def residuals(logit: np.ndarray) -> np.ndarray:
        variables = {"acceptance_logit": logit.reshape(shape), "log_acceptance_noise": np.zeros(shape[0])}
        return data["observed_acceptance"] - acceptance_at_runs(np, variables, data)[1].location

    variances = data["in_acceptance"] @ sd**2
    return _Problem(
        residuals,
        row_block=data["acceptance_workload"],
        row_kind=np.zeros_like(data["acceptance_workload"]),
        usual_sd=data["acceptance_gain"] * np.exp(data["acceptance_noise_mean"]),
        known_sd=data["acceptance_counting_sd"],
        block=np.repeat(np.arange(shape[0]), shape[1]),
        mean=(data["in_acceptance"] @ mean @ basis).ravel(),
        own_sd=np.full(shape, data["position_sd"]).ravel(),
        pooled_sd=np.sqrt(variances[:, 1:] @ basis[1:] ** 2 + data["position_sd"] ** 2).ravel(),
        level=(np.sqrt(variances[:, :1]) * basis[0]).ravel(),
    )


def _solve(problem: _Problem) -> _Solved:
    """By reweighted Gauss–Newton steps."""
    blocks = list(pd.Series(problem.block).groupby(problem.block).indices.items())
    rows, place = (
        {block: problem.row_block == block for block, _ in blocks},
        np.zeros(len(problem.block), int),
    )
    for _, own in blocks:
        place[own] = np.arange(len(own))
    groups = pd.factorize(2 * problem.row_block + problem.row_kind)[0]
    centre = problem.mean.copy()
    found: list[tuple[np.ndarray, ...]] = []
    for iteration in range(_ITERATIONS if blocks else 0):
        errors = problem.residuals(centre)
        # Blocks share no observation, so one nudge serves them all.
        nudged = [problem.residuals(centre + _NUDGE * (place == at)) for at in range(place.max() + 1)]
        slopes = (errors - np.array(nudged)).T / _NUDGE
        size = np.abs(errors) / np.hypot(problem.usual_sd, problem.known_sd) / 0.7
        count = np.bincount(groups)[groups]
        noise = pd.Series(size).groupby(groups).transform("median").to_numpy()
        # At first a block follows its runs however far they are, or all of them would pass for outliers.
        is_early = iteration < _EARLY
        if is_early:
            errors_in_noise, noise = errors / np.maximum(noise, 1.0), 1.0
        else:
            errors_in_noise, noise = errors, np.sqrt((count * noise**2 + _PRIOR_RUNS) / (count + _PRIOR_RUNS))
        variance = (noise * problem.usual_sd) ** 2 + problem.known_sd**2
        weights = (NOISE_TAILS + 1) / (NOISE_TAILS * variance + np.maximum(errors_in_noise**2, variance))
        found = []
        for block, own in blocks:
            slope, weight = slopes[rows[block], : len(own)], weights[rows[block]]
            precision, gradient = slope.T * weight @ slope, slope.T * weight @ errors[rows[block]]
            found.append((own, precision, gradient, centre[own]))
            away, is_moved = centre[own] - problem.mean[own], problem.level[own] > 0
            # A heavy tail lets the whole block go as far as its runs want.
            level = np.hypot(problem.level[own], is_moved * (1.0 if is_early else np.median(away[is_moved])))
            apart = np.diag(problem.own_sd[own] ** 2 + problem.pooled_sd[own] ** 2)
            prior = np.linalg.inv(apart + np.outer(level, level))
            step = np.linalg.solve(precision + prior, gradient - prior @ away)
            centre[own] += step / max(np.abs(step).max() / _LARGEST_STEP, 1.0)
    for own, _, _, before in found:
        centre[own] = before
    return _Solved(centre, [(own, precision, gradient) for own, precision, gradient, _ in found])


def _coordinates(
    problem: _Problem, solved: _Solved, is_summed: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    centre, blocks = solved
    found = {"centre": centre, "offset": np.zeros_like(centre)}
    names = ["factor", "inverse", "pull"]
    if is_summed is not None:
        found["share"], names = np.zeros_like(centre), [*names, "contrast", "pair", "member"]
    entries = {name: [np.zeros((3, 0))] for name in names}
    for own, precision, gradient in blocks:
        prior = np.diag(problem.own_sd[own] ** -2.0)
        covariance = np.linalg.inv(precision + prior)
        found["offset"][own] = covariance @ gradient
        least = _NEGLIGIBLE / np.sqrt(np.diag(precision + prior))[:, None]
        factor, pull = np.linalg.cholesky(covariance), covariance @ prior
        moved = np.hypot(problem.pooled_sd[own], problem.level[own])
        factor, pull = factor * (np.abs(factor) > least), pull * (np.abs(pull * moved) > least)
        matrices = {"factor": factor, "inverse": np.linalg.inv(factor), "pull": pull}
        if is_summed is not None:
            found["share"][own], contrast = _pairs(precision, is_summed[own])
            matrices |= {"contrast": contrast, "pair": np.abs(contrast), "member": 1.0 * (contrast != 0).T}
        for name, matrix in matrices.items():
            row, column = np.nonzero(matrix)
            entries[name].append(np.array([own[row], own[column], matrix[row, column]]))
    for name, parts in entries.items():
        rows, columns, weights = np.hstack(parts)
        found |= {
            f"{name} rows": rows.astype(np.int32),
            f"{name} columns": columns.astype(np.int32),
            name: weights,
        }
    return found


def _pairs(precision: np.ndarray, is_summed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Joins the two costs, or sums of costs, that the runs can least tell apart, again and again.

    For each pair it gives the first one's share, and the weights of the contrast between the two.
    """
    size = len(precision)
    shares, contrasts = np.zeros(size), np.zeros((size, size))
    sums = np.eye(size)[is_summed & (np.diag(precision) > 0)]  # the weight of each cost in each sum
    for pair in range(len(sums) - 1):
        products = (sums > 0) @ precision @ (sums > 0).T
        alike = np.triu(products / np.sqrt(np.outer(np.diag(products), np.diag(products))), 1)
        if alike.max() < _LEAST_ALIKE:
            break
        both = list(np.unravel_index(alike.argmax(), alike.shape))
        weights = products[np.ix_(both, both)].sum(axis=1)
        shares[pair], contrasts[pair] = weights[0] / weights.sum(), [1, -1] @ sums[both]
        sums = np.vstack([np.delete(sums, both, axis=0), weights @ sums[both] / weights.sum()])
    return shares, contrasts

"""A fit as ArviZ reads it: the PyMC model's variables by name and dimension, beside the observations."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import xarray as xr

from bayes_sd.errors import InputError
from bayes_sd.law.latency import DRAFT_COSTS
from bayes_sd.model import draws_at_runs
from bayes_sd.model.design import Design, build_design, levels_of
from bayes_sd.model.hierarchy import COLUMNS
from bayes_sd.model.ideal import UNITS, Ideal
from bayes_sd.model.likelihood import OBSERVED
from bayes_sd.model.measured_range import PARTS
from bayes_sd.model.setups import typical_setups
from bayes_sd.posterior import Posterior, Variable
from bayes_sd.prediction.costs import quoted_costs
from bayes_sd.prediction.curves import Curves

_SAMPLE = ("chain", "draw")
# Of each chain. All of them would be most of a large fit's file.
_SAVED_PREDICTIVE_DRAWS = 100


def design_of(posterior: Posterior) -> Design:
    if posterior.runs.empty:
        raise InputError("the reference fit ships without its runs, so it has no model or likelihood")
    setups, ideal = posterior.setups(posterior.runs), Ideal(posterior.priors, posterior.law)
    return build_design(posterior.runs, setups, posterior.screened, posterior.hierarchy, ideal)


def to_save(posterior: Posterior) -> xr.DataTree:
    """Without runs it has no costs either, since those follow from the effects."""
    groups = _draws(posterior)
    if len(posterior.runs):
        every = max(posterior.shape[1] // _SAVED_PREDICTIVE_DRAWS, 1)
        groups["posterior"].update(_costs(posterior).reset_coords(drop=True))
        groups |= _at_runs(posterior, design_of(posterior), every, log_likelihood=False)
    for variable in groups["posterior"].data_vars.values():
        variable.encoding = {"zlib": True, "shuffle": True}
    return xr.DataTree.from_dict(groups)


def to_arviz(posterior: Posterior, *, log_likelihood: bool) -> xr.DataTree:
    groups = _draws(posterior) | {"costs": _costs(posterior)}
    # `arviz.summary` cannot put a variable that has the costs' coordinates in one table with any other.
    groups["posterior"].update(groups["costs"].reset_coords(drop=True))
    if len(posterior.runs) or log_likelihood:
        design = design_of(posterior)
        if empty := _empty(posterior, design):  # PyMC looks for every variable of its model
            groups["posterior"].update(_labelled(empty))
        groups |= _at_runs(posterior, design, 1, log_likelihood=log_likelihood)
        groups["constant_data"] = xr.Dataset(
            {
                name: ([f"{name}_dim_{axis}" for axis in range(one.ndim)], one)
                for name, one in design.data.items()
            }
        )
    return xr.DataTree.from_dict(groups)


def _draws(posterior: Posterior) -> dict[str, xr.Dataset]:
    stats = {name: Variable({}, values) for name, values in posterior.sample_stats.items()}
    groups = {
        "posterior": posterior.variables,
        "sample_stats": stats,
        "earlier_posterior": posterior.earlier_draws,
    }
    return {name: _labelled(variables) for name, variables in groups.items() if variables}


def _empty(posterior: Posterior, design: Design) -> dict[str, Variable]:
    """The model's variables that have no elements for these runs, and so are not stored."""
    dims = {f"{group}_effect": (levels_of(group), columns) for group, columns in COLUMNS.items()}
    every_one = dims | {"acceptance_logit": ("workload", "position"), "log_acceptance_noise": ("workload",)}
    return {
        name: Variable(coords, np.zeros((*posterior.shape, *map(len, coords.values()))))
        for name, some in every_one.items()
        if not all((coords := {dim: design.coords[dim] for dim in some}).values())
    }


def _labelled(variables: dict[str, Variable]) -> xr.Dataset:
    shape = next(iter(variables.values())).values.shape[:2]
    coords = {dim: labels for variable in variables.values() for dim, labels in variable.coords.items()}
    return xr.Dataset(
        {name: ((*_SAMPLE, *dims), values.copy()) for name, (dims, values) in variables.items()},
        dict(zip(_SAMPLE, map(np.arange, shape), strict=True)) | coords,
    )


def _costs(posterior: Posterior) -> xr.Dataset:
    """In seconds, with what describes each deployment and drafter as coordinates."""
    curves = Curves(posterior, math.prod(posterior.shape))
    found: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
    described: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for label, setup in typical_setups(posterior.setups(posterior.measured)).items():
        target, owner = setup.deployment, "drafter" if setup.drafter else "deployment"
        for name, seconds in quoted_costs(curves, setup).items():
            if (name in DRAFT_COSTS) == bool(setup.drafter):
                found[name, owner].append(seconds.astype(np.float32).reshape(posterior.shape))
        if drafter := setup.drafter:
            parts = {"method": drafter.method, "drafter_params_b": drafter.params / 1e9}
            parts |= {"target_model": target.model, "target_params_b": target.server.llm.params_b}
            parts |= {"target_hardware": target.hardware}
        else:
            parts = {part: getattr(target, part) for part in PARTS} | {"params_b": target.server.llm.params_b}
            parts |= {"input_tokens": setup.input_tokens, "output_tokens": setup.output_tokens}
        described[owner].append({owner: label} | parts)
    coords = {name: (dim, [row[name] for row in rows]) for dim, rows in described.items() for name in rows[0]}
    costs = {
        name: ((*_SAMPLE, owner), np.stack(draws, axis=-1), {"unit": UNITS[name]})
        for (name, owner), draws in found.items()
        if np.any(draws)
    }
    return xr.Dataset(costs, dict(zip(_SAMPLE, map(np.arange, posterior.shape), strict=True)) | coords)


def _at_runs(
    posterior: Posterior, design: Design, every: int, *, log_likelihood: bool
) -> dict[str, xr.Dataset]:
    sample = {"chain": np.arange(posterior.shape[0]), "draw": np.arange(posterior.shape[1])[::every]}
    shape = tuple(map(len, sample.values()))
    every_one = _empty(posterior, design) | posterior.variables
    variables = {name: one.values[:, ::every] for name, one in every_one.items()}
    variables["acceptance_logit"] = variables["acceptance_logit"][..., design.coords["position"]]
    observed = {name: dim for name, dim in OBSERVED.items() if design.coords[dim]}
    rng, found = np.random.default_rng(posterior.seed), defaultdict(list)
    for expected in draws_at_runs.at_draws(design, variables):
        for name, values in draws_at_runs.predictive_draw(expected, rng).items():
            found[name].append(values)
        if log_likelihood:
            found["runs"].append(draws_at_runs.log_likelihood(design, expected))

    def group(dims: dict[str, str]) -> xr.Dataset:
        stacked = {
            name: ((*_SAMPLE, dim), np.reshape(found[name], (*shape, -1))) for name, dim in dims.items()
        }
        return xr.Dataset(stacked, sample | {dim: design.coords[dim] for dim in dims.values()})

    data = {name: (dim, design.data[f"observed_{name}"]) for name, dim in observed.items()}
    groups = {
        "observed_data": xr.Dataset(data, {dim: design.coords[dim] for dim in observed.values()}),
        "posterior_predictive": group(observed),
    }
    return groups | ({"log_likelihood": group({"runs": "run"})} if log_likelihood else {})

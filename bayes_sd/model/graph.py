"""The PyMC model. docs/model.md says why it has this form."""

import warnings
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from bayes_sd.law.latency import COSTS, DRAFT_COSTS, TARGET_COSTS
from bayes_sd.model.design import Design, levels_of
from bayes_sd.model.hierarchy import COLUMNS, GROUPS
from bayes_sd.model.ideal import totals
from bayes_sd.model.likelihood import OBSERVED, at_runs, or_else
from bayes_sd.model.priors import COST_TAILS, NOISE_TAILS
from bayes_sd.model.transform import marked, transforms_of


def model_of(design: Design) -> pm.Model:
    transforms = transforms_of(design)
    with pm.Model(coords=design.coords, check_bounds=False) as model:
        data = {name: pm.Data(name, array) for name, array in design.data.items()} | marked(design.structure)

        def effect(group: str) -> pt.TensorVariable:
            """Levels × costs: around 0, or around what the reference learned."""
            mean, sd = data[f"{group}_mean"], data[f"{group}_sd"]
            dims, transform = (levels_of(group), COLUMNS[group]), transforms.get(f"{group}_effect")
            return pm.Normal(f"{group}_effect", mean, sd, dims=dims, default_transform=transform)

        # A deployment's own speed is near 0 as a rule, but a few are far slower.
        share, mean, sd = (data["speeds"][..., column].reshape((-1, 2)) for column in range(3))
        start = transforms["deployment_speed"]
        speed = pm.NormalMixture("deployment_speed", share, mean, sd, dims="deployment", transform=start)

        # Its log slowdowns: what all share, its groups such as its GPU, and that speed.
        groups = data["in_groups"] @ pt.concatenate([effect(group) for group in GROUPS]) @ data["moves"]
        pooled = data["in_shared"] @ effect("shared") + groups + speed[:, None] * data["is_cost"]
        by_method = or_else(pt, effect("method").ravel(), 0.0)
        expected = pooled.ravel()[data["cell_place"]] + by_method[data["cell_method"]]
        pm.StudentT(
            "log_slowdown",
            COST_TAILS,
            mu=expected,
            sigma=data["own_sd"],
            dims="slowdown",
            default_transform=transforms["log_slowdown"],
        )

        # The chance that each position of a draft is accepted, if those before it were.
        curve = data["in_acceptance"] @ effect("acceptance") @ data["curve_basis"]
        pm.Normal(
            "acceptance_logit",
            curve,
            data["position_sd"],
            dims=("workload", "position"),
            default_transform=transforms["acceptance_logit"],
        )

        # Noise between runs, and the errors that all runs of one server start share.
        pm.Normal(
            "log_noise",
            data["in_noise"] @ effect("noise"),
            data["own_noise_sd"],
            dims=("deployment", "noise_of"),
            default_transform=transforms["log_noise"],
        )
        mean, sd = data["acceptance_noise_mean"], data["acceptance_noise_sd"]
        pm.Normal("log_acceptance_noise", mean, sd, dims="workload")
        pm.Normal("start_error", dims=("server_start", "error_of"))

        # The law at each run: log_latency, log_ttft and acceptance.
        law = at_runs(pt, model.named_vars, data)
        for name, (mu, sigma) in law.observed.items():
            observed = data[f"observed_{name}"]
            pm.StudentT(name, NOISE_TAILS, mu=mu, sigma=sigma, observed=observed, dims=OBSERVED[name])
        # In an open loop the batch, B = rate · L, depends on the latency that is observed.
        pm.Potential("log_jacobian", law.log_jacobian, dims="run")
        _name_the_costs(model, data)
    return model


def _name_the_costs(model: pm.Model, data: dict[str, Any]) -> None:
    """In seconds, as `summary` quotes them."""
    limit, excess = data["quoted"][:, 0], data["quoted"][:, 1]
    seconds = or_else(pt, limit + excess * pt.exp(model["log_slowdown"]), 0.0)
    costs = {
        name: pm.Deterministic(name, seconds[data["target_cell"][:, column]], dims="deployment")
        for column, name in enumerate(TARGET_COSTS)
    }
    for column, name in enumerate(DRAFT_COSTS):
        # A product, since Numba refuses to slice a table that has no rows.
        pm.Deterministic(name, seconds[data["draft_cell"]] @ np.eye(len(DRAFT_COSTS))[column], dims="drafter")
    work = {name: data["typical_work"][:, column] for column, name in enumerate(COSTS)}
    for name, total in totals(costs, work, data["typical_rounds"]).items():
        pm.Deterministic(name, total, dims="deployment")


def prior_draws(model: pm.Model, seed: int) -> dict[str, xr.DataTree]:
    """The prior and prior predictive groups. They are for runs at the batches that were measured."""
    with warnings.catch_warnings():
        if len(model.potentials) == 1:  # the Jacobian belongs to the likelihood
            warnings.filterwarnings("ignore", "The effect of Potentials")
        drawn = pm.sample_prior_predictive(
            model=model, random_seed=seed, compile_kwargs={"mode": "FAST_COMPILE"}
        )
    return {
        group: xr.DataTree(
            xr.Dataset({name: one for name, one in drawn[group].data_vars.items() if one.size})
        )
        for group in ("prior", "prior_predictive")
    }

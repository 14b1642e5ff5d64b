"""The PyMC model. Its log density is what a fit samples; docs/model.md says why it has this form."""

import warnings

import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from bayes_sd.law.latency import Work
from bayes_sd.model import likelihood
from bayes_sd.model.cost_terms import COST_TERMS, at_lengths
from bayes_sd.model.design import GROUPS, Design
from bayes_sd.model.hierarchy import NOISE_TAILS, QUANTITY_TAILS
from bayes_sd.model.parameters import GRIDS, OBSERVED


def model_of(design: Design) -> pm.Model:
    with pm.Model(coords=design.coords, check_bounds=False) as model:
        data = {name: pm.Data(name, array, dims=design.dims.get(name)) for name, array in design.data.items()}

        # What all deployments share: each cost's slopes in physical work, and the logarithms of the scales
        # below. They are jointly normal, by the priors' table or as an earlier fit left them.
        standard = pm.Normal("population_z", dims="population_axis")
        population = data["population_mean"] + data["population_mix"] @ standard
        scales = pt.exp(population)

        # Each GPU, model, engine and method that the prior has not seen differs by its group's scale.
        members = pm.Normal("group_effect", sigma=scales[data["member_scale"]], dims="group_member")
        effects = pm.Deterministic("effects", pt.concatenate([population, members]), dims="effect")
        for group in GROUPS:
            on_log_cost = pt.concatenate([effects, [0.0]])[data[f"{group}_cell"]]
            pm.Deterministic(f"{group}_effect", on_log_cost, dims=(group, "cost"))

        # A deployment's own parameters lie around a regression on those effects, with the design matrix
        # that `hierarchy` describes. For a cost: log roofline + slopes + hardware + model + engine + …
        centres = data["cell_offset"][data["link_cell"]].inc(
            data["link_weight"] * effects[data["link_effect"]]
        )
        spreads = scales[data["cell_scale"]]

        def pooled(name: str) -> dict:
            cells = data[f"{name}_cell"]
            return {"mu": centres[cells], "sigma": spreads[cells], "dims": GRIDS[name].dims}

        # The chance that each position of a draft is accepted, and that a step has a draft at all.
        pm.StudentT("acceptance_logit", QUANTITY_TAILS, **pooled("acceptance_logit"))
        pm.StudentT("hit_logit", QUANTITY_TAILS, **pooled("hit_logit"))
        pm.StudentT("log_acceptance_noise", QUANTITY_TAILS, **pooled("log_acceptance_noise"))

        # The phase costs. Heavy tails let a deployment's runs overrule the rest.
        log_cost = pm.StudentT("log_cost", QUANTITY_TAILS, **pooled("log_cost"))
        log_draft_cost = pm.StudentT("log_draft_cost", QUANTITY_TAILS, **pooled("log_draft_cost"))
        costs = {
            name: pm.Deterministic(name, seconds, dims=COST_TERMS[name].owner)
            for name, seconds in likelihood.costs_in_seconds(pt, log_cost, log_draft_cost).items()
        }
        typical = Work(*(data[f"typical_{name}"] for name in Work._fields))
        for name, seconds in at_lengths(costs, typical).items():  # c2_prefill and c2_verify
            pm.Deterministic(name, seconds, dims="deployment")

        # Where a server leaves the straight law, and what delays its first tokens and its full batches.
        pm.Normal("slope_change", **pooled("slope_change"))
        pm.Normal("knot_offset", **pooled("knot_offset"))
        pm.StudentT("log_delay", QUANTITY_TAILS, **pooled("log_delay"))
        # How much more widely real text spreads over a mixture's experts than random prompts do.
        pm.Normal("log_variety", **pooled("log_variety"))

        # Noise between runs, and the errors that all runs of one server start share.
        pm.StudentT("log_noise", QUANTITY_TAILS, **pooled("log_noise"))
        pm.Normal("log_sweep_ratio", **pooled("log_sweep_ratio"))
        sweep_scale = likelihood.sweep_scale(pt, model.named_vars, data)
        pm.StudentT("sweep_error", NOISE_TAILS, sigma=sweep_scale, dims=GRIDS["sweep_error"].dims)

        # The law, L = C1 + B·C2, at each run: log_latency, log_ttft and acceptance.
        expected = likelihood.at_runs(pt, model.named_vars, data)
        for name, (mu, sigma) in likelihood.observations(expected, data).items():
            observed = data[f"observed_{name}"]
            pm.StudentT(name, NOISE_TAILS, mu=mu, sigma=sigma, observed=observed, dims=OBSERVED[name])
        # In an open loop the batch, B = rate · L, depends on the latency that is observed.
        pm.Potential("log_jacobian", expected.log_jacobian, dims="run")
    return model


def prior_draws(model: pm.Model, seed: int) -> dict[str, xr.DataTree]:
    """The prior and prior predictive groups. They are for runs at the batches that were measured."""
    with warnings.catch_warnings():
        if len(model.potentials) == 1:  # the Jacobian belongs to the likelihood
            warnings.filterwarnings("ignore", "The effect of Potentials")
        drawn = pm.sample_prior_predictive(
            model=model, random_seed=seed, compile_kwargs={"mode": "FAST_COMPILE"}
        )
    measured = {name: values for name, values in drawn["prior_predictive"].data_vars.items() if values.size}
    return {"prior": drawn["prior"], "prior_predictive": xr.DataTree(xr.Dataset(measured))}

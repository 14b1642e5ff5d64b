"""The law at each run: from the model's variables to the location and scale of every observation.

`xp` is `pytensor.tensor` in the PyMC model, and NumPy for one stored draw. `variables` are the model's by
name, and `data` is a `Design`'s.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from bayes_sd.law import bends
from bayes_sd.law import latency as law
from bayes_sd.law.first_token import Crowding, Delays, FirstToken, backlog, first_token
from bayes_sd.law.latency import Array
from bayes_sd.law.rounds import expected_rounds, moments_by_k, survival_of
from bayes_sd.model.cost_terms import DRAFT_COSTS, TARGET_COSTS

# Keeps the Jacobian positive where a draw's law would have a run past its capacity.
_JACOBIAN_FLOOR = 0.01
_MOST_TTFT = 0.97  # of the latency

Named = Mapping[str, Array]


class Observed(NamedTuple):
    """Of a Student-t."""

    location: Array
    scale: Array


class AtRuns(NamedTuple):
    log_latency: Observed
    log_ttft: Observed  # of every run, whether or not it measured one
    acceptance: Observed  # of each measured acceptance
    log_jacobian: Array
    rounds: Array
    inferred_moments: tuple[Array, Array]
    first: FirstToken
    elasticity: Array  # d log latency / d log batch, without the knots' offsets


def costs_in_seconds(xp: Any, log_cost: Array, log_draft_cost: Array) -> dict[str, Array]:
    """The costs are the last axis."""
    return {
        name: seconds[..., column]
        for names, seconds in ((TARGET_COSTS, xp.exp(log_cost)), (DRAFT_COSTS, xp.exp(log_draft_cost)))
        for column, name in enumerate(names)
    }


def at_runs(xp: Any, variables: Named, data: Named) -> AtRuns:
    deployment, batch = data["run_deployment"], data["batch"]
    costs = law.Costs(
        **{name: variables[name][deployment] for name in TARGET_COSTS},
        **{name: _or_else(xp, variables[name], 0.0)[data["run_drafter"]] for name in DRAFT_COSTS},
    )
    work = law.Work(*(data[name] for name in law.Work._fields))
    moments, acceptance = _acceptance(xp, variables, data)
    rounds = data["stated_rounds"] + data["infers_rounds"] * expected_rounds(data["decoded"], *moments)
    (by_batch, by_tokens), lone_bend = _bends(xp, variables, data)

    variety = xp.exp(variables["log_variety"][deployment] * data["routes_text"])
    coverage = law.expert_coverage(data["expert_share"], data["tokens"], variety)
    parts = law.terms(costs, work, rounds, coverage, by_tokens.offset)
    c2_error = xp.exp(variables["sweep_error"][:, 1])[data["run_sweep"]]
    load = batch * c2_error
    smooth = law.latency(parts, load, by_batch.bend, by_tokens.bend, c2_error * lone_bend)
    latency = smooth * by_batch.offset
    found = backlog(xp, latency, data["in_flight"], parts.c2_prefill, rounds, data["bunching"])
    latency = latency + found

    wait, burst, queue, saturation = (variables["log_delay"][:, column][deployment] for column in range(4))
    first = first_token(
        xp,
        latency=latency,
        c1_prefill=costs.c1_prefill,
        c2_prefill=parts.c2_prefill,
        rounds=rounds,
        chunks=data["chunks"],
        batch=batch,
        in_flight=data["in_flight"],
        delays=Delays(xp.exp(wait), xp.exp(burst) * data["starts_together"], xp.exp(queue)),
        crowd=Crowding(*(data[name] for name in Crowding._fields)),
    )

    # An open loop's batch contains the latency, so the change of variable from noise to latency counts.
    growth = law.coverage_growth(xp, data["expert_share"], data["tokens"], variety)
    c1_growth = rounds * (costs.c1_expert * growth + costs.c1_verify * by_tokens.rise)
    c2_growth = by_batch.slope * (parts.c2_prefill + by_tokens.bend * parts.c2_rounds)
    c2_growth += by_batch.bend * (by_tokens.slope - by_tokens.bend) * parts.c2_rounds
    elasticity = (c1_growth + load * c2_growth + found) / (smooth + found)
    slack = 1 - data["feedback"] * (elasticity + by_batch.rise / by_batch.offset)
    jacobian = (slack + xp.sqrt(slack**2 + 4 * _JACOBIAN_FLOOR**2)) / 2

    shift = data["saturated"] * saturation + variables["sweep_error"][:, 0][data["run_sweep"]]
    # A run that gives only TPOT is compared with the time that decoding takes.
    timed = latency - data["decoding_only"] * latency * first.mean / xp.maximum(
        latency, first.mean / _MOST_TTFT
    )
    run_noise, ttft_noise = (xp.exp(variables["log_noise"][:, column])[deployment] for column in range(2))
    return AtRuns(
        Observed(xp.log(timed) + shift, xp.sqrt(run_noise**2 + data["latency_sd"] ** 2)),
        Observed(xp.log(first.mean), xp.sqrt(ttft_noise**2 + data["ttft_sd"] ** 2)),
        acceptance,
        xp.log(jacobian),
        rounds,
        moments,
        first,
        elasticity,
    )


def observations(expected: AtRuns, data: Named) -> dict[str, Observed]:
    """By the name of the observed variable, for the runs that measured it."""
    return {
        "log_latency": expected.log_latency,
        "log_ttft": Observed(*(part[data["timed"]] for part in expected.log_ttft)),
        "acceptance": expected.acceptance,
    }


def sweep_scale(xp: Any, variables: Named, data: Named) -> Array:
    """A server start's errors are multiples of its deployment's noise between runs."""
    return xp.exp(variables["log_noise"][:, 0][:, None] + variables["log_sweep_ratio"])[
        data["sweep_deployment"]
    ]


def _or_else(xp: Any, values: Array, last: float) -> Array:
    """With one more element, for the runs that have none of these."""
    return xp.concatenate([values, [last]])


def _acceptance(xp: Any, variables: Named, data: Named) -> tuple[tuple[Array, Array], Observed]:
    """The moments of each run's tokens per round by the fitted curve, and the measured acceptances."""
    logit, hit_logit = variables["acceptance_logit"].T, variables["hit_logit"]
    survival = survival_of(xp, 1 / (1 + xp.exp(-logit)))
    length, pairs = moments_by_k(xp, survival, data["positions"][:, None])
    hit = 1 / (1 + xp.exp(-hit_logit))
    moments = (
        _or_else(xp, (1 + hit * (length - 1)).ravel(), 1.0)[data["run_curve"]],
        _or_else(xp, (hit * pairs).ravel(), 0.0)[data["run_curve"]],
    )
    measurable = xp.concatenate([logit.ravel(), xp.log(length).ravel(), hit_logit])
    noise = data["acceptance_gain"] * xp.exp(variables["log_acceptance_noise"])[data["acceptance_workload"]]
    scale = xp.sqrt(noise**2 + data["acceptance_sd"] ** 2)
    return moments, Observed(measurable[data["acceptance_cell"]], scale)


class _Bent(NamedTuple):
    bend: Array
    slope: Array  # the marginal cost of load
    offset: Array
    rise: Array  # of the offset, in the logarithm of the batch


def _bends(xp: Any, variables: Named, data: Named) -> tuple[list[_Bent], Array]:
    """Of both walks at each run, and the bend of a batch of one."""
    walk = bends.Walk(data["walk_signs"], data["walk_intercepts"])
    slopes, intercepts = (part.ravel() for part in bends.stretches(xp, variables["slope_change"], walk))
    offsets, found = xp.exp(variables["knot_offset"]).ravel(), []
    for name in bends.WALKS:
        stretch = data[f"{name}_stretch"]
        below, above = offsets[data[f"{name}_knot_below"]], offsets[data[f"{name}_knot_above"]]
        bend = bends.bend(slopes[stretch], intercepts[stretch], data[name])
        offset = bends.between(below, above, data[f"{name}_fraction"])
        found.append(_Bent(bend, slopes[stretch], offset, (above - below) / math.log(2)))
    return found, slopes[data["lone_stretch"]]

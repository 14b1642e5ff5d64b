"""The model's arithmetic, from parameters to the location and scale of every observation.

`ops` supplies the few functions in which NumPy, PyTensor and the sampler's tracer differ. `data` is a
`Design`'s arrays, all of them vectors.
"""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from bayes_sd.law import latency as law
from bayes_sd.law.latency import Array
from bayes_sd.law.load import Crowding, prefills_met
from bayes_sd.law.rounds import expected_rounds
from bayes_sd.model.hierarchy import NOISE_TAILS

# Index arrays point into these constants followed by the sampled quantities.
CONSTANTS = np.array([-40.0, 0.0, 20.0])
NOTHING, ZERO, CERTAIN = range(len(CONSTANTS))
# Keeps the Jacobian positive where a draw's law would have a run past its capacity.
_JACOBIAN_FLOOR = 0.01

NUMPY = SimpleNamespace(
    exp=np.exp,
    log=np.log,
    sqrt=np.sqrt,
    dot=lambda matrix, vector: matrix.reshape(len(vector), -1) @ vector,
    concatenate=np.concatenate,
    add_at=lambda base, places, values: base + np.bincount(places, values, len(base)),
)
Data = Mapping[str, Array]


class Observed(NamedTuple):
    """Student-t location and scale."""

    location: Array
    scale: Array


class Expected(NamedTuple):
    observations: dict[str, Observed]  # by the name of the observed array; every run has a place for a TTFT
    log_jacobian: Array
    rounds: Array
    inferred_moments: tuple[Array, Array]
    elasticity: Array  # d log latency / d log batch


def shared_effects(ops: Any, data: Data, standard: Array) -> Array:
    """The effects that have a prior of their own or an inherited one, from independent standard normals."""
    return data["shared_mean"] + ops.dot(data["shared_mix"], standard)


def member_scale(ops: Any, data: Data, shared: Array) -> Array:
    return ops.exp(shared)[data["member_scale"]]


def quantity_prior(ops: Any, data: Data, members: Array, shared: Array) -> Observed:
    weighted = data["link_weight"] * ops.concatenate([members, shared])[data["link_effect"]]
    location = ops.add_at(data["quantity_offset"], data["link_quantity"], weighted)
    return Observed(location, ops.exp(shared)[data["quantity_scale"]])


def sweep_scale(ops: Any, data: Data, quantities: Array) -> Array:
    logs = ops.concatenate([data["constants"], quantities])
    return ops.exp(logs[data["at_sweep_noise"]] + logs[data["at_sweep_ratio"]])


def expected(ops: Any, data: Data, quantities: Array, sweeps: Array) -> Expected:
    logs = ops.concatenate([data["constants"], quantities])
    values = ops.exp(logs)

    # Acceptance has a cell for each group and position. Sums run over a cell and those before it.
    def up_to(summands: Array) -> Array:
        return ops.add_at(data["cell"], data["later_cell"], summands[data["earlier_cell"]])

    odds, hit = values[data["at_position"]], values[data["at_hit"]]
    survival = ops.exp(up_to(ops.log(odds / (1 + odds))))
    accepted = up_to(survival)
    per_round = 1 + hit / (1 + hit) * accepted
    pairs = hit / (1 + hit) * up_to(data["position"] * survival)
    moments = per_round[data["curve_cell"]], pairs[data["curve_cell"]]
    rounds = data["stated_rounds"] + data["infers_rounds"] * expected_rounds(data["decoded"], *moments)
    seen = ops.concatenate([logs, ops.log(1 + accepted)])[data["acceptance_cell"]]
    acceptance_noise = data["acceptance_gain"] * values[data["at_acceptance_noise"]]
    acceptance = Observed(seen, ops.sqrt(acceptance_noise**2 + data["acceptance_doubt"] ** 2))

    steps = data["step_sign"] * logs[data["at_step"]]
    marginal = ops.exp(ops.add_at(data["knot"], data["step_knot"], steps))
    at_knot = ops.add_at(data["knot"], data["later_knot"], data["stretch"] * marginal[data["earlier_knot"]])
    bend, ripple = {}, {}
    bend_slope, ripple_slope = {}, {}  # in the logarithm of the batch
    for walk in ("batch", "tokens"):
        last = marginal[data[f"{walk}_knot"]]
        bend[walk] = (at_knot[data[f"{walk}_knot"]] + data[f"{walk}_excess"] * last) / data[walk]
        below = values[data[f"at_{walk}_ripple"]]
        rise = values[data[f"at_{walk}_next_ripple"]] - below
        ripple[walk] = below + data[f"{walk}_fraction"] * rise
        bend_slope[walk], ripple_slope[walk] = last - bend[walk], rise * (1 / math.log(2))

    costs = law.Costs(*(values[data[f"at_{name}"]] for name in law.Costs._fields))
    batch, shared = data["batch"], data["batch"] * ops.exp(sweeps)[data["sweep_c2"]]
    work = law.Work(data["prompt"], data["context"], rounds, data["k"], data["passes"], data["coverage"])
    parts = law.terms(costs._replace(c1_verify=costs.c1_verify * ripple["tokens"]), work)
    smooth = law.latency(parts, shared, bend["batch"], bend["tokens"])
    total = smooth * ripple["batch"]

    # An open loop's batch contains the latency, so the change of variable from noise to latency counts.
    c2 = parts.c2_prefill + bend["tokens"] * parts.c2_rounds
    c2_growth = (bend["batch"] + bend_slope["batch"]) * c2 + bend["batch"] * bend_slope[
        "tokens"
    ] * parts.c2_rounds
    c1_growth = rounds * (costs.c1_expert * data["coverage_slope"] + costs.c1_verify * ripple_slope["tokens"])
    elasticity = (c1_growth + shared * c2_growth) / smooth + ripple_slope["batch"] / ripple["batch"]
    slack = 1 - data["feedback"] * elasticity
    jacobian = (slack + ops.sqrt(slack**2 + 4 * _JACOBIAN_FLOOR**2)) / 2

    location = ops.log(total) + logs[data["at_saturation"]] + sweeps[data["sweep"]]
    scale = ops.sqrt(values[data["at_noise_run"]] ** 2 + data["doubt"] ** 2)
    wait, burst = values[data["at_wait"]], values[data["at_burst"]]
    ttft = law.first_token(total, costs.c1_prefill, parts.c2_prefill, rounds, batch, wait, burst)
    crowd = Crowding(*(data[name] for name in Crowding._fields))
    ttft += parts.c2_prefill * prefills_met(crowd, (batch - 1) * parts.c2_prefill / law.latency(parts, batch))
    ttft_scale = ops.sqrt(values[data["at_noise_ttft"]] ** 2 + data["ttft_doubt"] ** 2)
    observations = {
        "log_latency": Observed(location, scale),
        "log_ttft": Observed(ops.log(ttft), ttft_scale),
        "acceptance": acceptance,
    }
    return Expected(observations, ops.log(jacobian), rounds, moments, elasticity)


def pointwise(ops: Any, data: Data, quantities: Array, sweeps: Array) -> dict[str, Array]:
    """The log likelihood of each run, its latency's Jacobian included, and of each measured acceptance."""
    found = expected(ops, data, quantities, sweeps)
    each = {name: _noise(ops, data[name], observed) for name, observed in found.observations.items()}
    return {
        "run": each["log_latency"] + found.log_jacobian + data["has_ttft"] * each["log_ttft"],
        "acceptance": each["acceptance"],
    }


def log_density(
    ops: Any, data: Data, sweeps: Array, quantities: Array, members: Array, standard: Array
) -> list[Array]:
    """Vectors whose elements add up to the log density of `graph.build_model`."""
    shared = shared_effects(ops, data, standard)
    prior = quantity_prior(ops, data, members, shared)
    return [
        _normal(standard),
        _normal(members / member_scale(ops, data, shared)) - shared[data["member_scale"]],
        _student(ops, quantities, prior, data["quantity_tails"], data["quantity_constant"]),
        _noise(ops, sweeps, Observed(0.0, sweep_scale(ops, data, quantities))),
        *pointwise(ops, data, quantities, sweeps).values(),
    ]


def _normal(standard: Array) -> Array:
    return -0.5 * standard**2 - math.log(2 * math.pi) / 2


def student_constant(nu: float) -> float:
    return math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2) - math.log(nu * math.pi) / 2


def _student(ops: Any, value: Array, observed: Observed, nu: Array, constant: Array) -> Array:
    standard = (value - observed.location) / observed.scale
    return constant - ops.log(observed.scale) - (nu + 1) / 2 * ops.log(1 + standard**2 / nu)


def _noise(ops: Any, value: Array, observed: Observed) -> Array:
    """`_student` for `NOISE_TAILS`. A whole number of them needs only one logarithm, and no square root."""
    variance = observed.scale**2
    precision = 1 / (variance + (value - observed.location) ** 2 / NOISE_TAILS)
    return student_constant(NOISE_TAILS) + ops.log((variance * precision) ** NOISE_TAILS * precision) / 2

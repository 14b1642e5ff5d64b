"""The law at each run: from the model's variables to the location and scale of every observation.

`xp` is `pytensor.tensor` in the PyMC model, and NumPy for one stored draw. `variables` are the model's by
name, and `data` are a `Design`'s arrays.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from bayes_sd.law import bends
from bayes_sd.law.first_token import Crowding, Delays, FirstToken, backlog, first_token
from bayes_sd.law.latency import TERM_OF_COST, Array, Terms, latency
from bayes_sd.law.rounds import expected_rounds, moments_by_k, survival_of
from bayes_sd.model.design import NUDGE

# The observed variables, with their dimensions.
OBSERVED = {"log_latency": "run", "log_ttft": "timed_run", "acceptance": "measured_acceptance"}
# Keeps the Jacobian positive where a draw's law would have a run past its capacity.
_JACOBIAN_FLOOR = 0.01
_MOST_TTFT = 0.97  # of the latency

Named = Mapping[str, Array]


class Observed(NamedTuple):
    """Of a Student-t."""

    location: Array
    scale: Array


class AtRuns(NamedTuple):
    observed: dict[str, Observed]  # by the name of the variable, for the runs that measured it
    log_jacobian: Array
    rounds: Array
    inferred_moments: tuple[Array, Array]
    first: FirstToken
    burst: Array
    elasticity: Array  # d log latency / d log batch


def at_runs(xp: Any, variables: Named, data: Named) -> AtRuns:
    log_slowdown = or_else(xp, variables["log_slowdown"], 0.0)
    factors, deployment = xp.exp(log_slowdown), data["run_deployment"]
    slowdown = factors[data["server_cell"]][data["run_server"]]
    wait, burst, queue, saturation = (each[deployment] for each in _columns(factors[data["delay_cell"]], 4))
    moments, acceptance = acceptance_at_runs(xp, variables, data)
    rounds = data["stated_rounds"] + data["infers_rounds"] * expected_rounds(data["decoded"], *moments)
    walk = (log_slowdown[data["bend_cell"]] @ bends.WALK).ravel()
    step = walk[data["knot"] + 1] - walk[data["knot"]]
    log_bend = walk[data["knot"]] + data["knot_fraction"] * step

    # A server start's errors are multiples of its deployment's noise between runs.
    noise = xp.exp(variables["log_noise"]) * data["usual_noise"]
    errors = variables["start_error"] * data["start_noise"] * noise[:, 0][data["start_deployment"]][:, None]
    level, load_error = errors[:, 0][data["run_start"]], xp.exp(errors[:, 1])[data["run_start"]]

    crowd, delays = Crowding(*_columns(data["crowding"], 3)), data["usual_delays"]

    def at_batch(which: str, bend: Array) -> tuple[Array, Array, Array]:
        """The mean latency, and the fixed time and the prefill of one prompt."""
        limit, excess = (
            Terms(*_columns(terms, len(Terms._fields)))
            for terms in (data[f"limit{which}"], (data[f"excess{which}"] * slowdown) @ TERM_OF_COST)
        )
        prompts, in_flight, further = (
            data[name + which] for name in ("prompts", "in_flight", "further_prompts")
        )
        smooth = latency(limit, excess, prompts, rounds, bend, load_error)
        prefill = (limit.prefills + excess.prefills) / prompts
        found = backlog(xp, smooth, in_flight, prefill, rounds, crowd.bunching)
        return smooth + found + further * prefill, limit.c1_prefill + excess.c1_prefill, prefill

    mean, c1_prefill, prefill = at_batch("", xp.exp(log_bend))
    burst = delays[1] * burst * data["burst_factor"]
    # The wait for a separate pool follows from its prefills alone, as its capacity does.
    queue = data["prefills_apart"] + (1 - data["prefills_apart"]) * delays[2] * queue
    first = first_token(
        xp,
        latency=mean,
        c1_prefill=c1_prefill,
        c2_prefill=prefill,
        rounds=rounds,
        **{name: data[name] for name in ("chunks", "batch", "in_flight")},
        delays=Delays(delays[0] * wait, burst, queue),
        crowd=crowd,
    )

    # An open loop's batch contains the latency, so the change of variable from noise to latency counts.
    above, _, _ = at_batch("_above", xp.exp(log_bend + step * NUDGE / math.log(2)))
    elasticity = (above / mean - 1) / NUDGE
    slack = 1 - data["feedback"] * elasticity
    jacobian = (slack + xp.sqrt(slack**2 + 4 * _JACOBIAN_FLOOR**2)) / 2

    # A run that gives only TPOT is compared with the time that decoding takes.
    before = first.mean - data["prefills_apart"] * first.queue  # a prefill pool's queue is not in `mean`
    timed = mean * (1 - data["decoding_only"] * xp.minimum(before / mean, _MOST_TTFT))
    timed *= 1 + data["saturated"] * (saturation - 1)
    run_noise, ttft_noise = (noise[:, column][deployment] for column in range(2))
    observed = {
        "log_latency": Observed(xp.log(timed) + level, xp.sqrt(run_noise**2 + data["latency_sd"] ** 2)),
        "log_ttft": Observed(
            xp.log(first.mean[data["timed"]]), xp.sqrt(ttft_noise[data["timed"]] ** 2 + data["ttft_sd"] ** 2)
        ),
        "acceptance": acceptance,
    }
    return AtRuns(observed, xp.log(jacobian), rounds, moments, first, burst, elasticity)


def acceptance_at_runs(xp: Any, variables: Named, data: Named) -> tuple[tuple[Array, Array], Observed]:
    """The moments of each run's tokens per round by the fitted curve, and the measured acceptances."""
    logit, positions = variables["acceptance_logit"].T, data["positions"][:, None]
    # Position 0 is for a step having a draft at all, which only a look-up may not.
    chances, is_draft = 1 / (1 + xp.exp(-logit)), positions > 0
    hit = 1 + data["looks_up"] * ((chances - 1) * ~is_draft).sum(axis=0)
    survival = is_draft * survival_of(xp, 1 + is_draft * (chances - 1))
    length, pairs = moments_by_k(xp, survival, positions)
    moments = (
        or_else(xp, (1 + hit * (length - 1)).ravel(), 1.0)[data["run_curve"]],
        or_else(xp, (hit * pairs).ravel(), 0.0)[data["run_curve"]],
    )
    measurable = xp.concatenate([logit.ravel(), xp.log(length).ravel()])
    noise = data["acceptance_gain"] * xp.exp(variables["log_acceptance_noise"])[data["acceptance_workload"]]
    scale = xp.sqrt(noise**2 + data["acceptance_counting_sd"] ** 2)
    return moments, Observed(measurable[data["acceptance_cell"]], scale)


def or_else(xp: Any, values: Array, last: float) -> Array:
    """With one more element, for whatever has none of these."""
    return xp.concatenate([values, [last]])


def _columns(table: Array, count: int) -> list[Array]:
    return [table[:, column] for column in range(count)]

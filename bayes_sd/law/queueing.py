"""The queue in front of a batch cap."""

import math
from typing import NamedTuple

import numpy as np

# Evenly spaced requests still jostle, because their service times differ.
_LEAST_VARIABILITY = 0.1
# A cap this many standard deviations above the batch is never reached.
_OUT_OF_REACH = 4.5
# A double-exponential rule for integrals from 0 to infinity.
_STEPS, _STEP = np.linspace(-3, 5.5, 35, retstep=True)
_NODES = np.exp(_STEPS - np.exp(-_STEPS))
_WEIGHTS = _NODES * (1 + np.exp(-_STEPS)) * _STEP
_INTEGRALS_AT_ONCE = 400  # so that their nodes stay in the CPU's cache


class Queue(NamedTuple):
    service: np.ndarray  # mean seconds in the batch
    wait: np.ndarray  # mean seconds before it, over all requests
    p_wait: np.ndarray


def queue(
    rate: np.ndarray,
    batch: np.ndarray,
    service: np.ndarray,
    cap: np.ndarray,
    capacity: np.ndarray,
    slope: np.ndarray,
    gaps: float,
    work_variability: np.ndarray,
) -> Queue:
    """What a cap on the batch does to an operating point (`batch`, `service`) found without one.

    The number in flight is a birth–death chain whose latency is a line of this `slope` through
    (cap, cap / capacity): negative binomial up to the cap and geometric past it. That is exact for Poisson
    arrivals and exponential work. Other arrivals move in clumps of `gaps` requests (Hayward's
    approximation), and steadier work waits less (Allen and Cunneen's). All arrays have one shape.
    """
    wait, p_wait = np.zeros_like(service), np.zeros_like(service)
    clump = max(gaps, _LEAST_VARIABILITY)
    busy = rate * slope
    spread = np.sqrt(clump * batch / np.maximum(1 - busy, 1e-3))
    near = (rate < capacity) & (cap - batch < _OUT_OF_REACH * spread + 2 * clump)
    if not near.any():
        return Queue(service, wait, p_wait)
    arrivals, slots, full = rate[near] / clump, cap[near] / clump, (cap / capacity)[near]
    per_slot = np.clip(slope[near] * clump, 1e-4 * full / slots, 0.999 * full / slots)
    rho, used = arrivals * per_slot, arrivals * full / slots
    shape = full / per_slot - slots + 1
    at_cap, below = negative_binomial(slots, shape, rho)
    beyond = at_cap * used / (1 - used)
    total = np.maximum(below + beyond, 1e-300)
    running = (shape * below - at_cap * (shape + slots)) * rho / (1 - rho) + slots * beyond
    p_wait[near] = (at_cap + beyond) / total
    wait[near] = beyond / (1 - used) / total / arrivals * (gaps + work_variability[near]) / (2 * clump)
    service = service.copy()
    # The line is drawn for the cap, so it counts only as far as the cap does.
    weight = np.minimum(10 * p_wait[near], 1.0)
    service[near] += weight * np.minimum(running / total / arrivals - service[near], 0.0)
    return Queue(service, wait, p_wait)


def negative_binomial(count: np.ndarray, shape: np.ndarray, rho: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The chances of exactly `count` and of no more, for a `count` past the mode. It need not be whole.

    The second matches SciPy's `betainc` to five digits, and importing that would add a fifth to the time of
    `recommend`. The tail's beta integral is taken over v, with t = rho·exp(−v).
    """
    log_ways = _log_gamma(shape + count) - _log_gamma(shape) - _log_gamma(count + 1)
    exactly = np.exp(log_ways + shape * np.log1p(-rho) + count * np.log(rho))
    odds = rho / (1 - rho)
    # The integrand's own scale, from its slope and curvature at 0.
    scale = 1 / (count + 1 - (shape - 1) * odds + np.sqrt((shape - 1) * odds / (1 - rho)))
    integrals = np.empty_like(scale)
    for start in range(0, len(scale), _INTEGRALS_AT_ONCE):
        some = slice(start, start + _INTEGRALS_AT_ONCE)
        v = _NODES[:, None] * scale[some]
        logs = (shape[some] - 1) * np.log1p(-odds[some] * np.expm1(-v)) - (count[some] + 1) * v
        # Far below this, exp takes a slow path to the same 0.
        integrals[some] = _WEIGHTS @ np.exp(np.maximum(logs, -100))
    return exactly, 1 - exactly * (shape + count) * odds * scale * integrals


def _log_gamma(values: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.lgamma, values.tolist()), float, len(values))

"""How many requests a server runs at once: the least that `max_num_seqs`, its cache and its budget allow.

Runs speak of the cap only through the batch that they were seen to run, so its posterior is independent of
the costs'. It is drawn by importance sampling from the catalogue's memory figures.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.law.queueing import budget_batch
from bayes_sd.model.headroom import MOST_SHARE, engine_share
from bayes_sd.model.priors import Priors
from bayes_sd.model.setups import Deployment, Setup
from bayes_sd.model.thresholds import RULES
from bayes_sd.servers import footprint, memory

LARGEST_BATCH = 8192.0  # of a whole replica
_MOST_SEQUENCES = 2048.0
# A drafter's activations and CUDA graphs on an 80 GB GPU. Public logs show 0.4 to 2.6 GB.
_DRAFTER_RESERVE = 1e9
# What people set by hand.
_ANY_TOKENS, _ANY_SEQUENCES = (2e3, 5e7), (4, _MOST_SEQUENCES)
# The scales of two logarithms: of a cap that a queue shows, and of a logged cache size.
_SEEN_SD, _STATED_SD = 0.06, 0.02
_TAILS = 8
# Runs of one server share whatever makes the running batch a poor measure of the cap.
_INDEPENDENT_RUNS = 6
# Evenly spread runs that stand for the rest, and the fullest ones that put a floor under the cap.
_RUNS_WEIGHED, _FLOORS = 24, 2
_PARTICLES = 40_000
# As many as the sampler's verdict asks of any other parameter.
LEAST_EFFECTIVE_DRAWS = 400
# A sample that falls short is drawn again, from a larger pool, where the weight was.
_RETRIES, _POOL, _BINS, _FOCUSED_SHARE = 3, 1_500_000, 1000, 0.9


class Limits(NamedTuple):
    """Draws for one deployment."""

    # The cache's size at the default share of memory, with no drafter. Negative if the weights do not fit.
    kv_tokens: np.ndarray
    max_num_seqs: np.ndarray


def batch_cap(setup: Setup, limits: Limits, token_budget: float = 0.0) -> np.ndarray:
    """`token_budget` is what the deployment's runs needed, if that is more than the setup's own."""
    return np.minimum(
        cache_cap(setup, limits), scheduler_cap(setup, limits, setup.rough_rounds, token_budget)[0]
    )


def cache_cap(setup: Setup, limits: Limits, shared: memory.Amount = RULES.shared_prefix) -> np.ndarray:
    """`shared` is how much of a cached prefix the running requests hold together, as with a system prompt."""
    shape = footprint.cache_shape(setup.server)
    held = memory.held_bytes(shape, setup.mean_length, setup.k, setup.output_tokens)
    held_together = shared * shape.growing * (setup.input_tokens - setup.uncached)
    cap = cache_bytes(setup, limits.kv_tokens) / (held - held_together)
    return _of_all_ranks(setup, cap * np.ones_like(limits.kv_tokens))


def scheduler_cap(
    setup: Setup, limits: Limits, rounds: memory.Amount, token_budget: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """With whether the token budget sets it, and not `max_num_seqs`."""
    server = setup.server
    sequences = (
        np.full_like(limits.max_num_seqs, server.max_num_seqs) if server.max_num_seqs else limits.max_num_seqs
    )
    # Whoever raises max_num_seqs past its default must raise the token budget with it.
    is_bound = bool(server.max_num_batched_tokens) | (sequences <= server.defaults.max_num_seqs)
    sustained = budget_batch(
        max(server.token_budget, token_budget), setup.uncached * (not server.pools), rounds, setup.k
    )
    by_budget = is_bound & (sustained < sequences)
    return _of_all_ranks(setup, np.where(by_budget, sustained, sequences)), by_budget


def _of_all_ranks(setup: Setup, each: np.ndarray) -> np.ndarray:
    ranks = setup.server.data_parallel * (pools.decode_workers if (pools := setup.server.pools) else 1)
    return np.minimum(ranks * np.clip(each, 1, _MOST_SEQUENCES), LARGEST_BATCH)


def cache_bytes(setup: Setup, kv_tokens: memory.Amount) -> memory.Amount:
    """On each GPU: the size that the row states, or else what its settings and its drafter leave."""
    if setup.kv_cache_tokens > 0:
        return setup.kv_cache_tokens / footprint.logged_tokens(setup.server, 1.0)
    return _left_for_requests(setup, kv_tokens)


def _left_for_requests(setup: Setup, kv_tokens: memory.Amount) -> memory.Amount:
    server, plain = setup.server, setup.deployment.server
    cache = kv_tokens * footprint.cache_shape(plain).per_token
    cache = cache - (footprint.weight_bytes(server) - footprint.weight_bytes(plain))
    if server.gpu is None:
        return cache
    usual = setup.deployment.memory_share
    more = min(server.gpu_memory_utilization or usual, MOST_SHARE) - usual
    reserve = _DRAFTER_RESERVE if server.speculation and server.speculation.params else 0.0
    return cache + memory.cache_bytes(server.gpu.usable_bytes, more, 0.0, reserve)


def prior_limits(
    target: Deployment,
    priors: Priors,
    rng: np.random.Generator,
    size: int,
    unusual: float | None = None,
    *,
    share_is_known: bool = True,
) -> Limits:
    """`unusual` is the chance that each limit was set by hand, to anything."""
    unusual = priors.median("memory.other_settings") if unusual is None else unusual
    tokens: memory.Amount
    if target.memory_bytes is None:
        tokens = rng.lognormal(*priors.normal("memory.unknown_kv_tokens"), size)
    else:
        share = np.minimum(rng.normal(target.memory_share, priors.normal("memory.utilisation")[1], size), 1)
        # Our command raises the share for a model that barely fits. Whoever took the runs may not have.
        if not share_is_known and (raised_by := target.memory_share - engine_share(target.server, priors)):
            share = share - raised_by * (rng.random(size) < 0.5)
        reserve = 1e9 * rng.lognormal(*priors.normal("memory.reserve"), size)
        cache = memory.cache_bytes(target.memory_bytes, share, footprint.weight_bytes(target.server), reserve)
        tokens = cache / footprint.cache_shape(target.server).per_token
        if target.kv_is_guess:
            tokens = tokens * rng.lognormal(0, priors.median("variation.unknown_kv_size"), size)

    def or_anything(usual: memory.Amount, bounds: tuple[float, float]) -> np.ndarray:
        low, high = np.log(bounds)
        return np.where(rng.random(size) < unusual, np.exp(rng.uniform(low, high, size)), usual)

    return Limits(
        or_anything(tokens, _ANY_TOKENS), or_anything(target.server.defaults.max_num_seqs, _ANY_SEQUENCES)
    )


def posterior_limits(
    setups: list[Setup],
    screened: pd.DataFrame,
    priors: Priors,
    rng: np.random.Generator,
    size: int,
    notes: list[str] | None = None,
) -> Limits:
    """From the kept runs of one deployment. If too few draws carry the weight, `notes` gets a warning."""
    target, log_likelihood = setups[0].deployment, _likelihood(setups, screened)
    values, log_prior = _oversampled(setups, priors, rng, _PARTICLES)
    weights = _normalised(log_prior.sum(axis=0) + log_likelihood(Limits(*values)))
    for _ in range(_RETRIES):
        if _effective_size(values, weights) >= LEAST_EFFECTIVE_DRAWS:
            break
        values, log_prior = _focused(*_oversampled(setups, priors, rng, _POOL), values, weights, rng)
        weights = _normalised(log_prior.sum(axis=0) + log_likelihood(Limits(*values)))
    if notes is not None and (effective := _effective_size(values, weights)) < LEAST_EFFECTIVE_DRAWS:
        notes.append(
            f"The batch limit of {target.label} rests on only {effective:.0f} independent draws, so its band "
            "may be too narrow. Check its max_num_seqs and kv_cache_tokens, and the runs that queued."
        )
    return Limits(*values[:, rng.choice(_PARTICLES, size, p=weights)])


def _effective_size(values: np.ndarray, weights: np.ndarray) -> float:
    """A cache size that was picked twice counts once."""
    merged = np.bincount(np.unique(values[0], return_inverse=True)[1], weights)
    return float(1 / np.sum(merged**2))


def _normalised(log_weight: np.ndarray) -> np.ndarray:
    weights: np.ndarray = np.exp(log_weight - log_weight.max())
    return weights / weights.sum()


def _oversampled(
    setups: list[Setup], priors: Priors, rng: np.random.Generator, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each limit's values and log weights. Hand-set ones are rare, but may be the whole posterior."""
    unusual = priors.median("memory.other_settings")
    is_stated = any(setup.server.gpu_memory_utilization for setup in setups)
    usual, anything = (
        prior_limits(setups[0].deployment, priors, rng, size, chance, share_is_known=is_stated)
        for chance in (0.0, 1.0)
    )
    by_hand = rng.random((len(usual), size)) < 0.5
    with np.errstate(divide="ignore"):
        return np.where(by_hand, anything, usual), np.log(np.where(by_hand, unusual, 1 - unusual))


def _focused(
    pool: np.ndarray, log_prior: np.ndarray, values: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Particles from the pool, mostly near the weighted `values`. The limits are independent in the prior."""
    chosen, corrected = [], []
    for offered, log_weight, found in zip(pool, log_prior, values, strict=True):
        edges = np.geomspace(1, max(offered.max(), found.max()), _BINS)
        bins = np.searchsorted(edges, offered)
        # Neighbouring bins share the weight, since few particles place it only roughly.
        mass = np.convolve(np.bincount(np.searchsorted(edges, found), weights, _BINS + 1), np.ones(3), "same")
        near = mass[bins] / np.bincount(bins)[bins]
        chance = _FOCUSED_SHARE * near + (1 - _FOCUSED_SHARE) * mass.sum() / len(offered)
        picks = rng.choice(len(offered), _PARTICLES, p=chance / chance.sum())
        chosen.append(offered[picks])
        corrected.append(log_weight[picks] - np.log(chance[picks]))
    return np.array(chosen), np.array(corrected)


def _likelihood(setups: list[Setup], screened: pd.DataFrame) -> Callable[[Limits], np.ndarray]:
    """A queue shows the cap; any other run, that it is no lower."""
    from scipy.special import log_ndtr

    def near(ratio: memory.Amount, sd: float) -> np.ndarray:
        distance = np.log(np.maximum(ratio, np.finfo(float).eps)) / sd
        return -(_TAILS + 1) / 2 * np.log1p(distance**2 / _TAILS)

    def few(rows: np.ndarray) -> list[tuple[int, float]]:
        chosen = rows[:: max(len(rows) // _RUNS_WEIGHED, 1)]
        return [(row, min(_INDEPENDENT_RUNS / len(chosen), 1.0)) for row in chosen]

    running, at_cap = screened.running.to_numpy(), screened.at_cap.to_numpy()
    budgets = screened.token_budget.to_numpy()
    free, held = np.flatnonzero(~at_cap), running * np.array([setup.context for setup in setups])
    fullest = {row for measure in (running, held) for row in free[np.argsort(measure[free])[-_FLOORS:]]}
    stated = few(np.flatnonzero([setup.kv_cache_tokens > 0 for setup in setups]))

    def log_likelihood(limits: Limits) -> np.ndarray:
        total = np.zeros(len(limits.kv_tokens))
        for row, weight in few(np.flatnonzero(at_cap)):
            total += weight * near(batch_cap(setups[row], limits, budgets[row]) / running[row], _SEEN_SD)
        for row, weight in stated:
            expected = _left_for_requests(setups[row], limits.kv_tokens)
            total += weight * near(expected / cache_bytes(setups[row], 0.0), _STATED_SD)
        for row in fullest:
            total += log_ndtr(
                np.log(batch_cap(setups[row], limits, budgets[row]) / running[row]) / (_SEEN_SD / 2)
            )
        return total

    return log_likelihood

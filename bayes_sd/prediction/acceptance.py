"""A setup's acceptance and its rounds, draw by draw."""

import math

import numpy as np

from bayes_sd.law.latency import Array
from bayes_sd.law.rounds import moments, rounds_for, rounds_variance, survival_of
from bayes_sd.model.setups import Setup
from bayes_sd.prediction.acceptance_origin import published_for
from bayes_sd.prediction.draws import Draws

_TINY = 1e-9
_LEAST_CHANCE = 1e-4  # keeps the logit of a stated 0 or 1 finite


def survival_at(draws: Draws, setup: Setup, *, new_run: bool = False) -> np.ndarray:
    """The share of all steps that accept each position: k values if they are stated, else k × draws."""
    survival = setup.stated_survival()
    if survival is not None and not (setup.looks_up and setup.acceptance_is_measured):
        return survival
    published, setup = published_for(draws.posterior, setup) if survival is None else None, draws.tied(setup)
    between_runs = draws.acceptance_noise(setup) * draws.noise(f"acceptance of {setup.server_label}")
    shift = between_runs * new_run - _fall(draws, setup)
    if survival is None:
        logits = [draws.acceptance_logit(at + 1, setup, published) for at in range(setup.k)]
        chances = _continued(setup, np.array(logits) + shift)
        if known := len(setup.acceptance_by_position.split()) or _largest_measured_k(draws, setup):
            # A drafter may have been trained for no more positions than were measured.
            chance = draws.posterior.priors.median("extrapolation.collapse")
            chances[known:, draws.uniform(f"collapse of {setup.drafter_group}") < chance] = _TINY
        survival = survival_of(np, chances)
    hit = _logistic(draws.acceptance_logit(0, setup) + shift) if setup.looks_up else 1.0
    return survival.reshape(setup.k, -1) * hit


def rounds_at(draws: Draws, setup: Setup, *, new_run: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """A request's expected rounds, and their squared coefficient of variation between requests."""
    survival = survival_at(draws, setup, new_run=new_run)
    rounds = rounds_for(setup.decoded, survival, fixed_length=setup.fixed_length) * np.ones(draws.count)
    return rounds, rounds_variance(setup.decoded, *moments(survival)) / np.maximum(rounds, 1) ** 2


def _largest_measured_k(draws: Draws, setup: Setup) -> int:
    """0 where nothing can collapse: a look-up or a whole language model drafts alike at any position."""
    assert setup.drafter is not None
    if setup.looks_up or setup.drafter.traits.whole_model:
        return 0
    return int(draws.posterior.measured_range["accepted_to"].get(setup.drafter_group, 0))


def _fall(draws: Draws, setup: Setup) -> Array:
    """Of the logit, for prompts beyond those that the drafter was measured on. Shorter ones may gain."""
    assert setup.drafter is not None
    posterior, rules, drafter = draws.posterior, draws.posterior.rules, setup.drafter
    low, high = posterior.measured_range["ranges"].get(drafter.label, {}).get("input_tokens", (0, 0))
    luck, fall = draws.normal(f"prompts beyond those of {setup.acceptance_group}"), 0.0
    if high and not low <= setup.input_tokens <= high:
        distance = math.log2(setup.input_tokens / np.clip(setup.input_tokens, low, high))
        fall = distance * posterior.priors.median("extrapolation.acceptance") * np.maximum(luck, 0.0)
    trained = (drafter.entry and drafter.entry.context) or rules.trained_prompt
    if (distance := math.log2(setup.input_tokens / max(high, trained))) > 0:
        like_target = drafter.traits.whole_model or setup.looks_up or drafter.method.endswith("mtp")
        scale = posterior.priors.median("extrapolation.untrained") * (
            rules.long_context_drafter if like_target else 1
        )
        fall = fall + distance * scale * np.maximum(luck + rules.untrained_lean, 0.0)
    return fall


def _continued(setup: Setup, logits: np.ndarray) -> np.ndarray:
    """Acceptance at each position. The fitted curve goes on from the last that the setup states."""
    survival = np.array(setup.acceptance_by_position.split(), dtype=float)
    if not len(survival):
        return _logistic(logits)
    stated = np.clip(survival / np.maximum([1.0, *survival[:-1]], _TINY), _LEAST_CHANCE, 1 - _LEAST_CHANCE)
    chances = _logistic(logits - logits[len(stated) - 1] + np.log(stated[-1] / (1 - stated[-1])))
    chances[: len(stated)] = stated[:, None]
    return chances


def _logistic(logit: np.ndarray) -> np.ndarray:
    return np.maximum((1 + np.tanh(logit / 2)) / 2, _TINY)

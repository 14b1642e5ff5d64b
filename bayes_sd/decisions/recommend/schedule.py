"""A k for each batch size, in few tiers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from bayes_sd.decisions.judging import Judge, Served
from bayes_sd.decisions.risk import regret
from bayes_sd.deploy.vllm_command import Tier
from bayes_sd.model.setups import Setup
from bayes_sd.prediction.bands import band
from bayes_sd.prediction.curves import BATCHES, Curve
from bayes_sd.prediction.outcome import Load, Outcome, capacity

_MOST_TIERS = 4
# Summed over the batch sizes tried, two for each doubling: a tier must save about 2% over two doublings.
_PRICE_OF_A_TIER = 0.08
# The batch swings from step to step, so a narrower tier than one doubling would hardly be in force.
_LEAST_SIZES = 2
_HALVINGS = 10  # in the search for the safe rate


def best_tiers(judge: Judge, setup: Setup, ks: Sequence[int]) -> list[Tier]:
    """The least expected regret over all batch sizes. k = 0 is tried too, with the drafter still loaded."""
    ks = sorted({0, *ks})
    curves = [judge.believed_curve(replace(setup, k=k)) for k in ks]
    largest = max(round(np.median(curves[0].cap)), 1)
    sizes = np.unique(np.minimum(BATCHES.round(), largest))
    times = np.array([curve.at(np.repeat(sizes[:, None], judge.draws, axis=1))[0] for curve in curves])
    totals = np.pad(regret(times, times.min(axis=0)).mean(axis=-1).cumsum(axis=1), ((0, 0), (1, 0)))

    def loss(edges: tuple[int, ...]) -> float:
        return sum(
            _PRICE_OF_A_TIER + (totals[:, end] - totals[:, start]).min() for start, end in pairwise(edges)
        )

    # The best division of the first `end` sizes, allowing one more tier in each round.
    best: dict[int, tuple[int, ...]] = {end: (0, end) for end in range(1, len(sizes) + 1)}
    for _ in range(_MOST_TIERS - 1):
        best = {
            end: min(
                [edges, *((*best[cut], end) for cut in range(_LEAST_SIZES, end - _LEAST_SIZES + 1))], key=loss
            )
            for end, edges in best.items()
        }
    tiers: list[Tier] = []
    for start, end in pairwise(best[len(sizes)]):
        last = largest if end == len(sizes) else int(math.sqrt(sizes[end - 1] * sizes[end]))
        k = ks[int((totals[:, end] - totals[:, start]).argmin())]
        tiers.append((tiers[-1][1] + 1 if tiers else 1, last, k))
    return tiers


def scheduled_outcome(judge: Judge, setup: Setup, tiers: Sequence[Tier], load: Load) -> Served:
    return judge.server(setup, lambda each: _scheduled_curve(judge, each, tiers, load))(load)


def _scheduled_curve(judge: Judge, setup: Setup, tiers: Sequence[Tier], load: Load) -> Curve:
    """A new run under the schedule, with the run-to-run noise of `setup`, so that the two line up."""
    predictor = judge.predictor
    noisy = predictor.curve(setup)
    noise = noisy.latency / predictor.curve(setup, new_run=False).latency
    curves = [predictor.curve(replace(setup, k=k), new_run=False) for _, _, k in tiers]

    def picked(field: str, batches: np.ndarray) -> np.ndarray:
        tier = np.searchsorted([last for _, last, _ in tiers[:-1]], batches.round())
        return np.choose(tier, [getattr(curve, field) for curve in curves])

    # Memory is set aside for the largest k, whichever tier is in force.
    cap = np.min([each.cap for each in curves], axis=0)
    curve: Curve = replace(noisy, latency=picked("latency", BATCHES[:, None]) * noise, cap=cap)
    batch = Outcome(predictor, curve, load).batch[0]
    return replace(curve, rounds=picked("rounds", batch), rounds_cv2=picked("rounds_cv2", batch))


def safe_rate(judge: Judge, setup: Setup, tiers: Sequence[Tier], confidence: float) -> float:
    """The highest requests/s at which one replica under the schedule meets every SLO."""
    curves = [judge.predictor.curve(replace(setup, k=k)) for _, _, k in tiers]
    low, width = 0.0, max(float(np.median(capacity(curve))) for curve in curves)
    for _ in range(_HALVINGS):
        width /= 2
        outcome = scheduled_outcome(judge, setup, tiers, judge.open_load(np.array([low + width])))
        if judge.meets(outcome).mean() >= confidence:
            low += width
    return low


def judge_schedule(
    judge: Judge, setup: Setup, tiers: Sequence[Tier], replicas: int, prob: float
) -> dict[str, Any]:
    outcome = scheduled_outcome(judge, setup, tiers, judge.load([replicas]))
    return {
        "tiers": [list(tier) for tier in tiers],
        "p_slo": float(judge.meets(outcome).mean()),
        "latency_s": {part: float(value) for part, value in band(outcome.metric("latency")[0], prob).items()},
    }

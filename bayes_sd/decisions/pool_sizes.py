"""How many workers each pool gets. Here a replica takes what the lesser of its pools does, draw by draw."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from bayes_sd.decisions.judging import safe_rate

MOST_WORKERS = 64
_COUNTS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, MOST_WORKERS])
_PAIRS = np.array(list(product(_COUNTS, repeat=2)))
# A replica is balanced if its rate for each GPU is at least such a share of the best.
_NEARLY = (0.85, 0.97)
# Workers share their queue and their SLOs, which this leaves out, so pools are sized for loads on both sides.
_LOAD_SHARES = (0.85, 1.0, 1.2)


class Worker(NamedTuple):
    layout: dict[str, float]
    gpus: float
    k: int
    limits: np.ndarray  # the draws of the rate at which one meets its SLOs


def pool_sizes(
    prefills: Sequence[Worker], decodes: Sequence[Worker], rps: float, confidence: float
) -> list[tuple[Worker, Worker, int, int]]:
    """For each k: the smallest replica, the balanced ones, and the smallest that take the load alone."""
    found: list[tuple[Worker, Worker, int, int]] = []
    for k in sorted({worker.k for worker in prefills} & {worker.k for worker in decodes}):
        kinds = [(one, other) for one, other in product(prefills, decodes) if one.k == other.k == k]
        gpus = np.concatenate([_PAIRS @ (one.gpus, other.gpus) for one, other in kinds])
        rates = np.concatenate(
            [
                safe_rate(np.minimum(_PAIRS[:, :1] * one.limits, _PAIRS[:, 1:] * other.limits), confidence)
                for one, other in kinds
            ]
        )
        order = np.lexsort((-rates, gpus))
        wanted = [rates >= 0, *(rates / gpus >= share * (rates / gpus).max() for share in _NEARLY)]
        for suits in (*wanted, *(rates >= share * rps for share in _LOAD_SHARES)):
            for place in order[suits[order]][:1]:
                kind, pair = divmod(int(place), len(_PAIRS))
                found.append((*kinds[kind], int(_PAIRS[pair, 0]), int(_PAIRS[pair, 1])))
    return found

"""What each cost should take before any run is seen: the hardware's limit, and the usual excess over it.

A deployment's slowdown multiplies the excess alone, so no draw beats the hardware.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bayes_sd.law.latency import COSTS, PHASES, TARGET_COSTS, Array, Costs, expert_coverage
from bayes_sd.law.load import further_prompts
from bayes_sd.law.step import Serving, Step
from bayes_sd.model.priors import Priors
from bayes_sd.model.serving import serving_of
from bayes_sd.model.setups import Deployment, Drafter, Setup, plain_setup

LAWS = ("step", "paper")
# The paper's law has no cost for a loaded drafter, nor for its context.
PAPER_COSTS = (*TARGET_COSTS, "c1_draft", "c2_draft")
# Costs change with the load, so `summary` quotes them at one batch and one draft length.
QUOTED_BATCH, _QUOTED_K = 32.0, 3
_USUAL_LENGTHS = (1024.0, 256.0)
_IS_C2 = np.array([name.startswith("c2") for name in COSTS])
_MOST_AT_THE_LIMIT = 0.95  # of a cost: some excess must be left for a slow server to multiply

UNITS = {
    "c1_prefill": "s per request",
    "c2_prefill": "s per request and request in flight",
    "c2_prompt": "s per prompt token and request in flight",
    "c1_verify": "s per round",
    "c1_expert": "s per round, with every expert touched",
    "c2_verify": "s per round and request in flight",
    "c2_decode": "s per round and request in flight, at no context",
    "c2_context": "s per round, request in flight and token of context",
    "c1_round": "s per round, whatever k is",
    "c1_draft": "s per drafted token",
    "c2_round": "s per round and request in flight, whatever k is",
    "c2_draft": "s per drafted token and request in flight",
    "c1_context": "s per round and token of context",
    "c2_draft_context": "s per drafted token, request in flight and token of context",
    "C1": "s per request, in all",
    "C2": "s per request and request in flight, in all",
}


class Seconds(NamedTuple):
    """The last axis follows `COSTS`."""

    limit: np.ndarray
    excess: np.ndarray


class Ideal:
    def __init__(self, priors: Priors, law: str = "step") -> None:
        self.law, self._constants = law, priors.constants()
        self._straight = cache(self._unit_costs)

    def at(self, setups: Sequence[Setup], batch: Array, rounds: Array, token_budgets: Array = 0.0) -> Seconds:
        """A row for each setup at its batch, or for one setup at each batch."""
        if self.law == "step":
            return self._by_physics(setups, batch, rounds, token_budgets)
        costs = np.array([self._straight(setup.deployment, setup.drafter) for setup in setups])
        seconds = costs * self._units(setups, batch)
        return Seconds(np.zeros_like(seconds), seconds)

    def prompts(self, setups: Sequence[Setup], batch: Array) -> np.ndarray:
        """How many prefills a request sits through. A pipeline's stages each have a part of the batch."""
        stages = [setup.server.pipeline_parallel if self.law == "step" else 1 for setup in setups]
        return np.maximum(batch / np.array(stages) * [not setup.server.pools for setup in setups], 1.0)

    def further_prompts(self, in_flight: Array, gaps: Array) -> Array:
        """The paper's law has none."""
        return further_prompts(in_flight, gaps) * (self.law == "step")

    def pool_service(self, setups: Sequence[Setup]) -> np.ndarray:
        """For how long a prompt holds one rank of a busy prefill pool, in prefills of an idle one."""
        step = self._step(setups, [0.0] * len(setups), prefilling=True)
        return (step.prefill_only() / step.costs(1.0, 0.0).c2_prompt)[0]

    def quoted(self, setup: Setup) -> Seconds:
        """In the `UNITS`, at the setup's lengths."""
        if self.law == "paper":
            return Seconds(np.zeros(len(COSTS)), self._straight(setup.deployment, setup.drafter))
        return self._quoted_by_physics(setup)

    def _by_physics(self, setups: Sequence[Setup], batch: Array, rounds: Array, budgets: Array) -> Seconds:
        budgets = np.broadcast_to(budgets, len(setups)).tolist()
        workers = np.array([one.server.pools.decode_workers if one.server.pools else 0 for one in setups])
        seconds = self._seconds(self._step(setups, budgets), batch / np.maximum(workers, 1), rounds)
        if workers.any():  # a prompt has a prefill worker to itself
            apart = self._seconds(self._step(setups, budgets, prefilling=True), np.ones_like(batch), 0.0)
            seconds = np.where((workers > 0)[:, None] & np.isin(COSTS, PHASES["prefill"]), apart, seconds)
        usual, perfect = seconds
        is_known = np.array([[setup.deployment.memory_bytes is not None] for setup in setups])
        limit = np.clip(perfect * is_known, 0, _MOST_AT_THE_LIMIT * usual)
        return Seconds(limit, usual - limit)

    def _step(self, setups: Sequence[Setup], budgets: Sequence[float], *, prefilling: bool = False) -> Step:
        rows = [serving_of(*each, prefilling=prefilling) for each in zip(setups, budgets, strict=True)]
        return Step(self._constants, Serving(*np.array(rows, dtype=float).T))

    @staticmethod
    def _seconds(step: Step, batch: Array, rounds: Array) -> np.ndarray:
        """The constants have two rows: the usual values, and those of a perfect engine."""
        return np.stack(np.broadcast_arrays(*step.costs(batch, rounds)), axis=-1).clip(0)

    def _quoted_by_physics(self, setup: Setup) -> Seconds:
        lengths = setup.input_tokens, setup.output_tokens
        both = [
            plain_setup(setup.deployment, *lengths),
            plain_setup(setup.deployment, *lengths, setup.drafter),
        ]
        both[1] = replace(both[1], k=_QUOTED_K * bool(setup.drafter))
        rounds = np.array([each.rough_rounds for each in both])
        work = self._units(both, QUOTED_BATCH)
        is_drafters = np.arange(len(COSTS)) >= len(TARGET_COSTS)
        return Seconds(
            *(
                np.choose(is_drafters, seconds / np.where(work > 0, work, math.inf))
                for seconds in self._by_physics(both, QUOTED_BATCH, rounds, 0.0)
            )
        )

    def _units(self, setups: Sequence[Setup], batch: Array) -> np.ndarray:
        """`work_of` for all the requests in flight."""
        units = work_of(setups, batch) * np.where(_IS_C2, np.reshape(batch, (-1, 1)), 1.0)
        units[:, COSTS.index("c2_prompt")] *= self.prompts(setups, batch) / batch
        return units

    def _unit_costs(self, target: Deployment, drafter: Drafter | None) -> np.ndarray:
        return np.add(*self._quoted_by_physics(plain_setup(target, *_USUAL_LENGTHS, drafter)))


def work_of(setups: Sequence[Setup], batch: Array) -> np.ndarray:
    """Setups × costs: the units that a prefill or a round takes, for each request in flight."""
    prompt, context, k, passes, share = np.array(
        [(one.prompt_work, one.context, one.k, one.passes, one.deployment.expert_share) for one in setups]
    ).T
    drafting = passes > 0
    work = Costs(
        c1_prefill=1.0,
        c2_prompt=prompt,
        c1_verify=1.0,
        c1_expert=expert_coverage(share, batch * (k + 1)),
        c2_decode=1.0,
        c2_context=context,
        c1_round=drafting,
        c1_draft=passes,
        c2_round=drafting,
        c2_draft=k,
        c1_context=(k > 0) * context,
        c2_draft_context=passes * context,
    )
    return np.stack(np.broadcast_arrays(*work), axis=-1)


def totals(costs: Mapping[str, Array], work: Mapping[str, Any], rounds: Array) -> dict[str, Array]:
    """The paper's own terms, with which L = C1 + B·C2 at the quoted batch."""
    paid = {name: cost * work[name] for name, cost in costs.items()}
    in_all = {name: seconds * (1 if name in COSTS[:2] else rounds) for name, seconds in paid.items()}
    return {
        "c2_prefill": paid["c2_prompt"],
        "c2_verify": paid["c2_decode"] + paid["c2_context"],
        "C1": sum(seconds for name, seconds in in_all.items() if name.startswith("c1")),
        "C2": sum(seconds for name, seconds in in_all.items() if name.startswith("c2")),
    }

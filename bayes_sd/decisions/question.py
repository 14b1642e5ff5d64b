"""What `recommend`, `plan` and `next` are all asked, and the candidates that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.decisions.batch_jobs import token_costs
from bayes_sd.decisions.candidates import Candidates, find_candidates
from bayes_sd.decisions.judging import Judge, Predictors, predictors_for
from bayes_sd.decisions.launching import Launcher
from bayes_sd.decisions.layouts import LayoutSearch
from bayes_sd.decisions.prices import Price, hourly_prices
from bayes_sd.decisions.ranges import whole_numbers
from bayes_sd.decisions.sizing import MAX_REPLICAS, replicas_to_try
from bayes_sd.decisions.slo import SLO, SLOs, parse_slos
from bayes_sd.errors import InputError
from bayes_sd.model.setups import Setup
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.bands import TOKEN_COST
from bayes_sd.prediction.caveats import spread_warnings
from bayes_sd.prediction.traced import Traced
from bayes_sd.servers.versions import Version, parse_version

MAX_CANDIDATES = 50_000


@dataclass(frozen=True, eq=False)
class Question:
    posterior: Posterior
    asked: Traced
    slos: list[SLO]
    confidence: float
    price: Price
    version: Version | None  # of vLLM, if the user stated it
    draws: int
    disaggregate: bool = False
    has_load: bool = True  # False where the rate in `asked` only stands in for one

    def __getstate__(self) -> dict[str, Any]:
        """An answer keeps its question, and is copied without what that has cached."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def columns(self) -> Mapping[str, Any]:
        return self.asked.columns

    def with_columns(self, **columns: Any) -> "Question":
        """At a steady load: of a trace it keeps only the lengths."""
        return replace(self, asked=replace(self.asked, columns={**self.columns, **columns}, curve=None))

    def at_rate(self, rps: float) -> "Question":
        """With the same candidates, and a steady load."""
        other, found = self.with_columns(rps=rps), self.candidates
        demand = found.demand._replace(low=rps, high=rps)
        vars(other).update(
            candidates=replace(found, cases=found.cases.assign(rps=rps), demand=demand),
            judge=self.judge.asked(demand, self.slos),
        )
        return other

    @cached_property
    def predictors(self) -> Predictors:
        return predictors_for(self.posterior)

    @cached_property
    def launcher(self) -> Launcher:
        return Launcher(self.posterior, self.version)

    @cached_property
    def candidates(self) -> Candidates:
        named = [name for name, value in self.columns.items() if value is not None]
        search = LayoutSearch(
            self.posterior,
            self.predictors,
            self.slos,
            self.confidence,
            named,
            self.version,
            self.disaggregate,
            self.has_load,
            self.costs_of,
        )
        found = find_candidates(self.posterior, self.asked, self.launcher, search)
        uneven = spread_warnings(self.posterior, found.setups[:1], [slo.metric for slo in self.slos])
        return replace(found, warnings=found.warnings + uneven)

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.predictors, self.candidates.demand, self.slos, self.draws)

    @property
    def cost_unit(self) -> str:
        return "GPUs" if self.price is None else "per hour"

    @cached_property
    def replica_gpus(self) -> np.ndarray:
        """For each setup, in all its pools."""
        return np.array([setup.server.replica_gpus for setup in self.candidates.setups], dtype=int)

    @cached_property
    def replica_costs(self) -> np.ndarray:
        return self.costs_of(self.candidates.setups)

    def costs_of(self, setups: Sequence[Setup]) -> np.ndarray:
        """Of one replica of each: the price of an hour, or without prices its GPUs."""
        if self.price is None:
            return np.array([setup.server.replica_gpus for setup in setups], dtype=float)
        return hourly_prices(self.price, [setup.deployment for setup in setups], self.posterior.catalogue)

    def choices(self, replicas: Any) -> pd.DataFrame:
        """A row of `setup`, `replicas` and `cost` for each count to try of each setup.

        That cost is an hour's. In a batch job it is the tokens', and a column `ranked_by` says so.
        """
        judge, setups, costs = self.judge, self.candidates.setups, self.replica_costs
        if not is_auto(replicas):
            counts = [whole_numbers(replicas, "replicas", 1, MAX_REPLICAS)] * len(setups)
        elif judge.demand.closed:
            raise InputError("--replicas auto needs a request rate, --rps; a closed loop always keeps up")
        else:
            counts = replicas_to_try(judge, setups, costs, self.confidence)
        if (total := sum(map(len, counts))) > MAX_CANDIDATES:
            raise InputError(
                f"{total:,} candidates are past the limit of {MAX_CANDIDATES:,}; try --replicas auto"
            )
        owners, each = np.repeat(np.arange(len(counts)), list(map(len, counts))), np.concatenate(counts)
        # Rounded, so that 3 x 0.1 and 1 x 0.3 are one cost.
        found = pd.DataFrame({"setup": owners, "replicas": each, "cost": (costs[owners] * each).round(9)})
        if (of_tokens := token_costs(judge, setups, found, self.confidence)) is None:
            return found
        return found.assign(cost=of_tokens, ranked_by=TOKEN_COST)


def ask(
    posterior: Posterior,
    asked: Traced,
    slo: SLOs,
    confidence: float,
    price: Price,
    vllm_version: str | None,
    draws: int,
    disaggregate: bool = False,
) -> Question:
    """From the options as the user gave them."""
    if not isinstance(confidence, int | float) or not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, such as 0.95, not {confidence!r}")
    return Question(
        posterior,
        asked,
        parse_slos(slo),
        confidence,
        price,
        parse_version(vllm_version),
        draws,
        bool(disaggregate),
    )


def is_auto(replicas: Any) -> bool:
    return isinstance(replicas, str) and replicas.strip().lower() == "auto"

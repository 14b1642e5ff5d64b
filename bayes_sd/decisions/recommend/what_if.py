"""What a recommendation would be at other loads, and with other limits for its SLOs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.decisions import sentences
from bayes_sd.decisions.basis import Basis
from bayes_sd.decisions.candidates import Demand
from bayes_sd.decisions.judging import Judge
from bayes_sd.decisions.question import is_auto
from bayes_sd.decisions.ranges import whole_numbers
from bayes_sd.decisions.recommend import explanation
from bayes_sd.decisions.recommend.grid import Choice, Grid
from bayes_sd.decisions.recommend.recommendation import Grounds
from bayes_sd.decisions.sizing import MAX_REPLICAS
from bayes_sd.decisions.slo import SLO
from bayes_sd.prediction.bands import TOKEN_COST, shown_columns, token_cost
from bayes_sd.prediction.caveats import extrapolations

# Multiples of what was asked. Many SLOs get fewer each, since every combination is worked out.
_LOADS = (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4)
_LIMITS, _MOST_COMBINATIONS = ((0.5, 0.75, 1, 1.5, 2), (0.5, 1, 2), (1, 2), (1,)), 64
_PAST_REACHABLE = (1, 1.5, 2, 4)
# A choice's chance is also given at these counts of replicas, which are within a factor of its own.
_COUNTS, _AROUND = np.unique(np.geomspace(1, MAX_REPLICAS, 28).round().astype(int)), 3

type _Cell = tuple[int, int]  # a load and a combination of limits


@dataclass(frozen=True)
class WhatIf:
    """`table` has a row for each load and limit of each SLO. The last SLO changes fastest."""

    loads: list[Demand]
    limits: list[list[SLO]]
    asked: list[int]  # the place of the question's own load, and of each of its limits
    table: pd.DataFrame


def what_if(grounds: Grounds, reachable: Sequence[SLO] = ()) -> WhatIf:
    """Where nothing meets an SLO, its limits go on from the `reachable` one."""
    question, goal, replicas, ranked, _ = grounds
    judge, demand = question.judge, question.judge.demand
    if not question.has_load:  # Then these are fleets, for round loads about the choice's safe rate.
        step = 10.0 ** (math.floor(math.log10(demand.high)) - 1)
        demand, replicas = _scaled(demand, demand.high // step * step / demand.high), "auto"
    loads = list(dict.fromkeys(_scaled(demand, factor) for factor in _LOADS))
    factors = next(some for some in _LIMITS if len(some) ** len(judge.slos) <= _MOST_COMBINATIONS)
    limits = [[slo.times(factor) for factor in factors] for slo in judge.slos]
    for place, (slo, looser) in enumerate(zip(judge.slos, reachable, strict=False)):
        if looser.seconds > slo.seconds:
            limits[place] = [slo, *map(looser.times, _PAST_REACHABLE[: max(len(factors) - 1, 1)])]
    judges = [judge.asked(load, judge.slos) for load in loads]
    grid = Grid(judges, [[slo.seconds for slo in some] for some in limits], question.candidates.setups, goal)

    order = list(dict.fromkeys([*ranked.setup.tolist(), *range(len(question.candidates.setups))]))
    any_count = np.arange(1, MAX_REPLICAS + 1)
    counts = (
        any_count if is_auto(replicas) else np.array(whole_numbers(replicas, "replicas", 1, MAX_REPLICAS))
    )
    chosen = grid.choices(order, question.replica_costs, counts)
    if demand.closed and (len(counts) > 1 or len(set(question.replica_costs)) > 1):
        chosen |= grid.for_batch_jobs(chosen, order, question.replica_costs, counts)
    asked = [loads.index(demand), *(some.index(slo) for some, slo in zip(limits, judge.slos, strict=True))]
    own, top = (asked[0], grid.combinations.index(tuple(asked[1:]))), ranked.iloc[0]
    # Among very many setups the two searches may keep different ones, and the page has but one answer.
    if not top.meets_slo:
        chosen.pop(own, None)
    elif question.has_load:
        cost = round(float(question.replica_costs[top.setup] * top.replicas), 9)
        chosen[own] = Choice(int(top.setup), int(top.replicas), cost, "ranked_by" in top)
    is_unmet = np.ones((len(loads), len(grid.combinations)), bool)
    for cell in chosen:
        is_unmet[cell] = False
    with_more = {}
    if is_unmet.any() and not is_auto(replicas) and counts[-1] < MAX_REPLICAS:
        with_more = grid.choices(order, question.replica_costs, any_count[counts[-1] :], is_unmet)

    rows = _Rows(grounds, grid, judges, chosen | with_more)
    records = [
        rows.of((load, combination), slos, meets_slo=(load, combination) in chosen)
        for load in range(len(loads))
        for combination, slos in enumerate(product(*limits))
    ]
    return WhatIf(loads, limits, asked, pd.DataFrame(records))


def _scaled(demand: Demand, factor: float) -> Demand:
    """To the digits that are shown, so that `recommend` can be asked the same."""
    if factor == 1:
        return demand
    low, high = (end * factor for end in (demand.low, demand.high))
    if demand.closed:
        return demand._replace(low=math.ceil(low), high=math.ceil(high))
    return demand._replace(low=float(f"{low:g}"), high=float(f"{high:g}"))


class _Rows:
    def __init__(
        self, grounds: Grounds, grid: Grid, judges: list[Judge], chosen: dict[_Cell, Choice]
    ) -> None:
        self._question, self._goal = grounds.question, grounds.goal
        self._grid, self._judges, self._chosen = grid, judges, chosen
        self._cases = shown_columns(self._question.candidates.cases)
        self._basis = Basis(self._question.posterior)
        self._described, launcher = cache(self._describe), self._question.launcher
        self._command, self._warnings = cache(launcher.command), cache(launcher.warnings)
        # All at once for each setup, which is much quicker than cell by cell.
        amounts = defaultdict(set)
        for (load, _), choice in chosen.items():
            amounts[choice.setup].update(judges[load].load(_counts_around(choice.replicas)).amounts.tolist())
        for setup, some in amounts.items():
            grid.points(setup, list(some))

    def of(self, cell: _Cell, slos: Sequence[SLO], *, meets_slo: bool) -> dict[str, Any]:
        """A choice that does not meet the question has more replicas than were asked for."""
        (load, combination), choice = cell, self._chosen.get(cell)
        judge = self._judges[load].asked(self._judges[load].demand, slos)
        row: dict[str, Any] = {"concurrency" if judge.demand.closed else "rps": judge.demand.high}
        row |= {f"{slo.metric}_limit_s": slo.seconds for slo in slos} | {"meets_slo": meets_slo}
        nothing = explanation.nothing_meets(judge, self._goal.confidence)
        if choice is None:
            return row | {"decision": f"{nothing}, however many replicas there are."}
        counts = _counts_around(choice.replicas)
        points = self._grid.points(choice.setup, judge.load(counts).amounts)
        chances = [float(point.chances[combination]) for point in points]
        p_slo, (case, rest) = chances[counts.index(choice.replicas)], self._described(choice, load)
        decision = explanation.decision(
            pd.Series(case | {"p_slo": p_slo}), judge, self._goal, self._question.price
        )
        if not meets_slo:
            decision = f"{nothing} on as few replicas as were asked for, but more would do. {decision}"
        found = {"decision": decision, "replicas": choice.replicas, "cost": choice.cost, "p_slo": p_slo}
        return row | found | rest | {"counts": counts, "chances": chances}

    def _describe(self, choice: Choice, load: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its candidate but for the chance, and what else is said of it."""
        question, setup = self._question, self._question.candidates.setups[choice.setup]
        amounts = self._judges[load].load([choice.replicas]).amounts
        (point,) = self._grid.points(choice.setup, amounts)
        case = self._cases.iloc[choice.setup].to_dict() | {
            "replicas": choice.replicas,
            "cost": choice.cost,
            **{f"latency_s_{part}": value for part, value in point.latency.items()},
        }
        if choice.by_token:
            rate = max(amounts[0] * question.posterior.measured_range["fill"], 1.0) / point.latency["median"]
            of_tokens = token_cost(choice.cost / choice.replicas, rate * setup.output_tokens)
            case |= {"ranked_by": TOKEN_COST, TOKEN_COST: of_tokens}
        row = pd.Series(case)
        notes = [
            self._basis.of(setup, extrapolations(question.posterior, setup, point.batch)),
            *sentences.replicas_to_start(choice.replicas, choice.replicas, row),
            *self._warnings(setup),
        ]
        return case, {
            "setup": explanation.choice(row, question.posterior.by),
            "command": self._command(setup),
            "notes": " ".join(notes),
        }


def _counts_around(replicas: int) -> list[int]:
    near = _COUNTS[(replicas / _AROUND <= _COUNTS) & (replicas * _AROUND >= _COUNTS)]
    return sorted({*near.tolist(), max(replicas - 1, 1), replicas})

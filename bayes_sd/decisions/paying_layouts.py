"""Whether data parallelism and separate pools pay: at the load that was asked about, and on full servers."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bayes_sd.decisions import sentences
from bayes_sd.decisions.judging import safe_rate
from bayes_sd.decisions.question import Question
from bayes_sd.decisions.sizing import ROUGH_MARGIN
from bayes_sd.errors import Detail
from bayes_sd.servers.spec import ServerSpec

# For each: whether a server has it, and whether a server takes part in its comparison.
_FEATURES: dict[str, tuple[Callable[[ServerSpec], bool], Callable[[ServerSpec], bool]]] = {
    "Data parallelism": (lambda server: server.data_parallel > 1, lambda server: not server.pools),
    "Disaggregation": (lambda server: bool(server.pools), lambda server: True),
}


class _Side(NamedTuple):
    cost: float  # of its cheapest choice that meets the SLOs, or infinite
    limits: np.ndarray  # the draws of the rate that its most efficient setup takes for a unit of cost


def paying_layouts(question: Question, costs: Mapping[int, float], first: int) -> Iterator[str]:
    """`costs` has the least at which each setup meets the SLOs. Only the GPU type of `first` is weighed."""
    setups, judge = question.candidates.setups, question.judge
    steady = judge.asked(judge.demand._replace(profile=None), judge.slos) if judge.demand.profile else judge

    # The cheapest speculation stands for all, so that few setups are tried.
    drafting = sorted(
        (index for index in costs if setups[index].k), key=lambda index: (costs[index], index != first)
    )
    tried = [None, *(setups[index].server.speculation for index in drafting[:1])]

    def side(indices: list[int]) -> _Side:
        def roughly(index: int) -> float:
            limits = steady.rougher.rate_limits(setups[index]) / question.replica_costs[index]
            return float(safe_rate(limits, question.confidence - ROUGH_MARGIN))

        alike = [index for index in indices if setups[index].server.speculation in tried]
        best = max(alike or indices, key=roughly)
        cost = min(costs.get(index, np.inf) for index in indices)
        return _Side(cost, steady.rate_limits(setups[best]) / question.replica_costs[best])

    for name, (has, counts) in _FEATURES.items():
        sides: dict[bool, list[int]] = {True: [], False: []}
        for index, setup in enumerate(setups):
            if setup.deployment.stack == setups[first].deployment.stack and counts(setup.server):
                sides[has(setup.server)].append(index)
        if all(sides.values()):
            on, off = side(sides[True]), side(sides[False])
            if counts(setups[first].server):
                yield _at_this_load(name, on, off)
            else:
                yield Detail(_at_this_load(f"Without pools, {name.lower()}", on, off))
            yield Detail(_on_full_servers(name.lower(), on, off))


def _at_this_load(name: str, on: _Side, off: _Side) -> str:
    if np.isinf(on.cost) or np.isinf(off.cost):
        here = "does not meet this" if np.isinf(on.cost) else "is needed here"
    elif on.cost < off.cost:
        here = f"saves about {sentences.share(1 - on.cost / off.cost)} here"
    else:
        more = on.cost / off.cost - 1
        here = f"costs {f'{sentences.share(more)} more' if more else 'the same'} here"
    return f"{name} {here}."


def _on_full_servers(name: str, on: _Side, off: _Side) -> str:
    odds = float((on.limits > off.limits).mean())
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = np.median(np.nan_to_num(on.limits / off.limits, nan=1.0, posinf=np.inf))
    verb = sentences.pays(odds, "may gain or lose")
    gain = f"{ratio:.2g} times the tokens for each GPU; " if 0 < ratio < np.inf else ""
    return f"On full servers, {name} {verb} ({gain}chance of a gain: {sentences.chance(odds)})."

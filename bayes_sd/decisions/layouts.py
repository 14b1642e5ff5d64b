"""The layouts and pools that are worth a place among the candidates.

There are too many to try with every drafter and k. So each is first tried on a few draws, without speculation
and with one k, and only the best of each size are kept.
The search ends early on a GPU type that others outclass.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.catalogue.entries import GPUS_IN_A_NODE
from bayes_sd.decisions.candidates import Demand, Starting
from bayes_sd.decisions.judging import LEAST_DRAWS, Judge, Predictors, safe_rate
from bayes_sd.decisions.pool_sizes import MOST_WORKERS, Worker, pool_sizes
from bayes_sd.decisions.sizing import ROUGH_MARGIN
from bayes_sd.decisions.slo import SLO
from bayes_sd.errors import InputError
from bayes_sd.model.setups import Deployment, Setup
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.long_requests import Rejected
from bayes_sd.runs.columns import LAYOUT_COLUMNS, POOL_COLUMNS
from bayes_sd.servers.layouts import legal_layouts
from bayes_sd.servers.spec import ServerSpec
from bayes_sd.servers.versions import Version

_OF_A_WORKER = ("gpus", *LAYOUT_COLUMNS)
# Any of these describes one layout, so no other is tried.
_FIX_THE_LAYOUT = (*LAYOUT_COLUMNS, "pipeline_parallel", "kv_cache_tokens")
_TRIAL_K = 3
# A worker grows only until it takes so many times the load, as far as the report's controls go.
_AMPLE = 4
# A layout is outclassed by one that takes so many times its load, and is neither dearer nor slower.
_OUTCLASSED = 1.5
# Pools are sized on so many draws, from the workers that do most for each GPU, and the smallest.
_SIZING_DRAWS, _BEST_WORKERS = 500, 2

type _Case = dict[str, Any]
type _Layout = dict[str, float]  # the columns that it sets


class _Trial(NamedTuple):
    layout: _Layout
    setup: Setup
    rate: float  # about the safe one


class _Stack:
    """The cases of deployments that differ only in their GPU count and layout."""

    def __init__(self, cases: dict[Deployment, list[_Case]]) -> None:
        self.targets = sorted(cases, key=lambda target: target.gpus)
        self.by_target = cases

    def cases(self, layout: _Layout, *, trial: bool = False) -> list[_Case]:
        """Each drafter and k, or only those of a trial. The other settings are the nearest deployment's."""
        cases = self.by_target[min(self.targets, key=lambda target: abs(target.gpus - layout["gpus"]))]
        return [case | layout for case in (_for_a_trial(cases) if trial else cases)]

    def own_layouts(self) -> list[_Layout]:
        columns = (*_OF_A_WORKER, *POOL_COLUMNS)
        return [{name: self.by_target[target][0][name] for name in columns} for target in self.targets]


@dataclass(frozen=True)
class LayoutSearch:
    posterior: Posterior
    predictors: Predictors
    slos: Sequence[SLO]
    confidence: float
    named: Collection[str]  # the case columns that the user gave
    version: Version | None
    disaggregate: bool
    has_load: bool
    costs_of: Callable[[Sequence[Setup]], np.ndarray]

    def __call__(self, cases: pd.DataFrame, demand: Demand, starting: Starting) -> pd.DataFrame:
        """The `cases` again, in each further layout that may win."""
        if self.disaggregate and (given := [name for name in POOL_COLUMNS if name in self.named]):
            raise InputError(
                f"--disaggregate chooses the pools, so leave out either it or --{given[0].replace('_', '-')}"
            )
        by_stack: dict[tuple[Any, ...], dict[Deployment, list[_Case]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for case, setup in zip(cases.to_dict("records"), self.posterior.setups(cases), strict=True):
            target = setup.deployment
            rest = tuple(each for each in target.variant if each[0] not in LAYOUT_COLUMNS)
            by_stack[target.stack, target.engine, rest][target].append(case)
        trials = _Trials(self, demand._replace(profile=None, rejected=Rejected()), starting)
        stacks = list(map(_Stack, by_stack.values()))
        found = [case for stack, layout in trials.promising(stacks) for case in stack.cases(layout)]
        return pd.DataFrame(found, columns=cases.columns)


class _Trials:
    def __init__(self, search: LayoutSearch, demand: Demand, starting: Starting) -> None:
        self._search, self._demand, self._starting = search, demand, starting
        self._rps = demand.high if search.has_load and not demand.closed else math.inf
        self._rough = Judge(search.predictors, demand, search.slos, LEAST_DRAWS)

    def promising(self, stacks: list[_Stack]) -> Iterator[tuple[_Stack, _Layout]]:
        best = {stack: self._best_of_each_size(stack) for stack in stacks}
        # A user who names the GPU types wants to know the best that each can do.
        outclassed = [] if "hardware" in self._search.named else self._outclassed(best)
        for stack, trials in best.items():
            if stack in outclassed:
                trials = sorted(trials, key=lambda trial: -trial.rate / trial.layout["gpus"])[:1]
            yield from ((stack, trial.layout) for trial in trials)
            if self._search.disaggregate and stack not in outclassed:
                yield from ((stack, layout) for layout in self._pools(stack))

    def _outclassed(self, best: dict[_Stack, list[_Trial]]) -> list[_Stack]:
        """The stacks in which every layout is outclassed, so that none can win at any load."""
        if self._search.disaggregate:
            best = {
                stack: trials or self._tried(self._rough, stack, stack.own_layouts())
                for stack, trials in best.items()
            }
        trials = list(chain(*best.values()))
        costs = self._search.costs_of([trial.setup for trial in trials])
        rates, times = np.array([trial.rate for trial in trials]), np.array(list(map(self._idle, trials)))
        is_beaten = (
            (rates > _OUTCLASSED * rates[:, None]) & (costs <= costs[:, None]) & (times <= times[:, None])
        ).any(axis=1)
        by_stack = np.split(is_beaten, np.cumsum([len(own) for own in best.values()])[:-1])
        return [stack for stack, own in zip(best, by_stack, strict=True) if len(own) and own.all()]

    def _idle(self, trial: _Trial) -> float:
        """The latency of a lone request."""
        outcome = self._rough.promised_at(trial.setup, self._rough.open_load(np.array([1e-6])))
        return float(np.median(outcome.metric("latency")))

    def _other_layouts(self, stack: _Stack) -> list[_Layout] | None:
        """None if the model has no experts to spread, or the user or the runs fix its layout."""
        named, largest = self._search.named, stack.targets[-1]
        is_fixed = largest.server.pipeline_parallel > 1 or any(name in named for name in _FIX_THE_LAYOUT)
        if is_fixed or largest.server.pools or not largest.expert_share:
            return None
        counts = {target.gpus for target in stack.targets}
        if "gpus" not in named and largest.gpus >= GPUS_IN_A_NODE:
            counts |= {int(each["gpus"]) for each in self._legal(largest) if each["gpus"] > largest.gpus}
        return self._legal(largest, sorted(counts))

    def _least_measured_for_the_load(self, stack: _Stack) -> float:
        """The GPUs of the smallest measured replica that meets the SLOs with no queue of clients."""
        search = self._search
        if search.posterior.runs.empty or not search.has_load:
            return math.inf
        measured = [
            each for each in stack.targets if each.label in search.posterior.measured_range["deployments"]
        ]
        for target in measured:
            for setup in filter(None, self._starting(pd.DataFrame(_for_a_trial(stack.by_target[target])))):
                outcome = self._rough.promised(setup, [1])
                is_full = (
                    self._demand.closed
                    and np.median(self._rough.predictor.curve(setup).cap) < self._demand.high
                )
                if self._rough.meets(outcome).mean() >= search.confidence and not is_full:
                    return target.gpus
        return math.inf

    def _legal(self, target: Deployment, counts: Sequence[int] = ()) -> list[_Layout]:
        def columns(server: ServerSpec) -> _Layout:
            names = _OF_A_WORKER if target.expert_share else ["gpus"]
            return {name: float(getattr(server, name)) for name in names}

        return list(map(columns, legal_layouts(target.server, self._search.version, counts)))

    def _tried(self, judge: Judge, stack: _Stack, layouts: list[_Layout]) -> list[_Trial]:
        """Those that start."""
        rows = [(layout, case) for layout in layouts for case in stack.cases(layout, trial=True)]
        setups = self._starting(pd.DataFrame([case for _, case in rows])) if rows else []
        started = [(layout, setup) for (layout, _), setup in zip(rows, setups, strict=True) if setup]
        level = self._search.confidence - ROUGH_MARGIN
        limits = judge.rate_limits_of([setup for _, setup in started])
        return [_Trial(*each, safe_rate(own, level)) for each, own in zip(started, limits, strict=True)]

    def _best_of_each_size(self, stack: _Stack) -> list[_Trial]:
        """What takes most, with data parallelism and without it. Sizes stop where one is ample."""
        found: list[_Trial] = []
        if not (layouts := self._other_layouts(stack)):
            return found
        # A measured server that does the job alone is not traded for a guess at a faster or larger one.
        enough = self._least_measured_for_the_load(stack)
        for gpus, alike in groupby(layouts, lambda layout: layout["gpus"]):
            is_ample = any(trial.rate > _AMPLE * self._rps for trial in found)
            if gpus >= enough or (is_ample and any(trial.layout["data_parallel"] > 1 for trial in found)):
                break
            if trials := sorted(self._tried(self._rough, stack, list(alike)), key=lambda trial: trial.rate):
                found += {trial.layout["data_parallel"] > 1: trial for trial in trials}.values()
                # Speed decides among those that take the load alone, and where none meets the SLOs at all.
                level = 0.0 if self._demand.closed else min(self._rps, trials[-1].rate)
                found.append(min((trial for trial in trials if trial.rate >= level), key=self._idle))
        return found

    def _pools(self, stack: _Stack) -> list[_Layout]:
        """Each kind of worker is tried alone: on its own SLOs, and beside more than enough of the other."""
        prefills = decodes = stack.own_layouts()
        if not (largest := stack.targets[-1]).server.pools:  # Measured pools keep their workers.
            others = self._other_layouts(stack)
            prefills = list(map(_paired, self._legal(largest)))
            decodes = list(map(_paired, decodes if others is None else others))
        kinds = []
        for layouts, counts, is_prefill in (
            (prefills, (1, MOST_WORKERS), True),
            (decodes, (MOST_WORKERS, 1), False),
        ):
            slos = [slo for slo in self._search.slos if slo.metric.startswith("ttft") == is_prefill]
            rough = self._rough.asked(self._demand, slos)
            sizing = Judge(self._search.predictors, self._demand, slos, _SIZING_DRAWS)
            size = "prefill_gpus" if is_prefill else "gpus"
            trials = self._tried(rough, stack, [layout | _workers(*counts) for layout in layouts])
            trials.sort(key=lambda trial: -trial.rate / trial.layout[size])
            best = list({trial.setup.deployment: trial.layout for trial in trials}.values())[:_BEST_WORKERS]
            best += [trial.layout for trial in sorted(trials, key=lambda trial: trial.layout[size])[:1]]
            trials = [trial for trial in trials if trial.layout in best]
            limits = sizing.rate_limits_of([trial.setup for trial in trials])
            kinds.append(
                [
                    Worker(trial.layout, trial.layout[size], trial.setup.k, own)
                    for trial, own in zip(trials, limits, strict=True)
                ]
            )
        return [
            decode.layout
            | {f"prefill_{name}": prefill.layout[f"prefill_{name}"] for name in _OF_A_WORKER}
            | _workers(*counts)
            for prefill, decode, *counts in pool_sizes(kinds[0], kinds[1], self._rps, self._search.confidence)
        ]


def _for_a_trial(cases: list[_Case]) -> list[_Case]:
    rows = {int(np.argmin([abs(case["k"] - k) for case in cases])) for k in (0, _TRIAL_K)}
    return [cases[row] for row in sorted(rows)]


def _paired(layout: _Layout) -> _Layout:
    """With prefill workers like itself."""
    return layout | {f"prefill_{name}": layout.get(name, math.nan) for name in _OF_A_WORKER}


def _workers(prefill: float, decode: float) -> _Layout:
    return {"prefill_workers": float(prefill), "decode_workers": float(decode)}

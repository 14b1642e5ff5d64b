"""Collects the parameters that runs touch, and the places at which each run finds them."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any

import numpy as np

from bayes_sd.law.latency import DRAFT_COSTS, TARGET_COSTS, Costs, expert_coverage
from bayes_sd.law.rounds import rounds_for
from bayes_sd.model.bends import knot_below, ripple_below, steps_to
from bayes_sd.model.hierarchy import SWEEP_ERRORS, Effect, Hierarchy, Quantity
from bayes_sd.model.inheritance import Inheritance
from bayes_sd.model.likelihood import CERTAIN, CONSTANTS, NOTHING, ZERO, student_constant
from bayes_sd.model.setups import Deployment, Drafter, Setup

# A table may leave any of these empty, and the compiled density still expects them.
_INDICES = (
    *(f"at_{name}" for name in Costs._fields),
    *("at_noise_run", "at_noise_ttft", "at_wait", "at_burst", "at_saturation"),
    *("at_sweep_noise", "at_sweep_ratio", *SWEEP_ERRORS),
    *("at_step", "step_knot", "batch_knot", "tokens_knot", "later_knot", "earlier_knot"),
    *("at_batch_ripple", "at_batch_next_ripple", "at_tokens_ripple", "at_tokens_next_ripple"),
    *("at_hit", "at_acceptance_noise", "acceptance_cell", "curve_cell"),
    *("link_effect", "link_quantity", "quantity_scale", "member_scale"),
)
_VALUES = (
    *("prompt", "context", "k", "passes", "decoded", "stated_rounds", "infers_rounds"),
    *("coverage", "coverage_slope", "tokens", "stretch", "step_sign"),
    *("batch_excess", "tokens_excess", "batch_fraction", "tokens_fraction"),
    *("acceptance", "acceptance_gain", "acceptance_doubt"),
    *("link_weight", "quantity_offset", "quantity_tails", "quantity_constant"),
)


class Columns:
    """An array named `at_…` holds places among `CONSTANTS` followed by the quantities."""

    def __init__(self, hierarchy: Hierarchy) -> None:
        self.hierarchy = hierarchy
        self._lists: dict[str, list[Any]] = defaultdict(list)
        self.quantities: list[Quantity] = []
        self.sweeps: dict[str, int] = {}
        self._knots: dict[tuple[str, int, str], int] = {}
        self._positions = np.full((1, 1), NOTHING)
        self._groups: dict[str, int] = {}
        self._slots: dict[Hashable, int] = {}

    def _add(self, **values: Any) -> None:
        for name, value in values.items():
            self._lists[name].append(value)

    def _slot(self, owner: str, describe: Callable[..., Quantity | None], *arguments: Any) -> int:
        """Where a quantity is, adding it on first use. The last argument is what `owner` names."""
        key = (owner, describe.__name__, *arguments[:-1])
        if key not in self._slots:
            quantity = describe(*arguments)
            self._slots[key] = NOTHING if quantity is None else len(CONSTANTS) + len(self.quantities)
            if quantity is not None:
                self.quantities.append(quantity)
                subject = arguments[-1]
                self._add(unit=subject.deployment.label if isinstance(subject, Drafter) else owner)
        return self._slots[key]

    def _knot(self, walk: str, knot: int, target: Deployment) -> int:
        key = (walk, knot, target.label)
        if key not in self._knots:
            self._knots[key] = len(self._knots)
            for step, sign in steps_to(walk, knot):
                slot = self._slot(target.label, self.hierarchy.bend_step, walk, step, target)
                self._add(at_step=slot, step_sign=sign, step_knot=self._knots[key])
            # The first request or token costs what the second does.
            for earlier, stretch in [(0, 1), *((below, 2**below) for below in range(knot))]:
                self._add(
                    earlier_knot=self._knot(walk, earlier, target),
                    later_knot=self._knots[key],
                    stretch=stretch,
                )
        return self._knots[key]

    def add_acceptance(self, setups: list[Setup], drafts: np.ndarray, hit_rates: list[float]) -> None:
        learning = [
            (setup, count, hit)
            for setup, count, hit in zip(setups, drafts, hit_rates, strict=True)
            if setup.k > 0 and (setup.acceptance_is_measured or math.isnan(setup.alpha))
        ]
        # Group 0 accepts nothing. Rows whose rounds are known point at it.
        self._add(at_hit=CERTAIN)
        for setup, *_ in learning:
            if setup.acceptance_group not in self._groups:
                self._groups[setup.acceptance_group] = len(self._groups) + 1
                self._add(
                    at_hit=self._slot(setup.acceptance_group, self.hierarchy.hit, setup)
                    if setup.looks_up
                    else CERTAIN
                )
        width = max((setup.k for setup, *_ in learning), default=1)
        self._positions = np.full((len(self._groups) + 1, width), NOTHING)
        for setup, count, hit in learning:
            name, group = setup.acceptance_group, self._groups[setup.acceptance_group]
            for position in range(setup.k):
                self._positions[group, position] = self._slot(
                    name, self.hierarchy.acceptance, position + 1, setup
                )
            if setup.acceptance_is_measured:
                self._observe_acceptance(setup, group, count, hit)

    def _observe_acceptance(self, setup: Setup, group: int, drafts: float, hit: float) -> None:
        noise = self._slot(setup.acceptance_group, self.hierarchy.acceptance_noise, setup)

        def observe(cell: int, value: float, gain: float, doubt: float) -> None:
            self._add(acceptance_cell=cell, acceptance=value, acceptance_gain=gain, acceptance_doubt=doubt)
            self._add(at_acceptance_noise=noise)

        def observe_share(cell: int, share: float, trials: float) -> None:
            yes, no = share * trials + 0.5, (1 - share) * trials + 0.5
            observe(cell, math.log(yes / no), 1.0, math.sqrt(1 / yes + 1 / no))

        # A run that does not count its drafts is taken to be a short one.
        count = 1000.0 if math.isnan(drafts) else max(drafts, 1.0)
        if setup.acceptance_by_position:
            survival = [1.0, *map(float, setup.acceptance_by_position.split())][: setup.k + 1]
            for position, (reached, passed) in enumerate(pairwise(survival)):
                if reached * count >= 1:
                    observe_share(
                        self._positions[group, position], min(passed / reached, 1.0), reached * count
                    )
        else:
            # A shift of every position's logit moves the log of the length by about this gain.
            length = setup.acceptance_length
            cell = ~(group * self._positions.shape[1] + setup.k - 1)
            observe(cell, math.log(length), 0.35 * (1 - 1 / length), 0.5 / math.sqrt(count))
        if setup.looks_up and not math.isnan(hit):
            observe_share(self._lists["at_hit"][group], hit, count / hit)

    def add_run(self, setup: Setup, sweep: str, batch: float, hit: float, *, saturated: bool) -> None:
        hierarchy, target, drafter = self.hierarchy, setup.deployment, setup.drafter
        add = self._lists
        for name in TARGET_COSTS:
            add[f"at_{name}"].append(self._slot(target.label, hierarchy.cost, name, target))
        for name in DRAFT_COSTS:
            add[f"at_{name}"].append(
                self._slot(drafter.label, hierarchy.cost, name, drafter) if drafter else NOTHING
            )
        noise = self._slot(target.label, hierarchy.noise, "run", target)
        for error in SWEEP_ERRORS:
            if (name := f"{error}[{setup.sweep_label(sweep)}]") not in self.sweeps:
                self.sweeps[name] = len(self.sweeps)
                ratio = self._slot(target.label, hierarchy.noise, error, target)
                self._add(sweep_unit=target.label, at_sweep_noise=noise, at_sweep_ratio=ratio)
            add[error].append(self.sweeps[name])
        saturation = self._slot(target.label, hierarchy.saturation, target) if saturated else ZERO
        self._add(at_noise_run=noise, at_saturation=saturation)

        tokens = batch * (setup.k + 1)
        for walk, size in (("batch", batch), ("tokens", tokens)):
            knot, excess = knot_below(walk, size)
            add[f"{walk}_knot"].append(self._knot(walk, knot, target))
            add[f"{walk}_excess"].append(excess)
            knot, fraction = ripple_below(size)
            for name, at in (("ripple", knot), ("next_ripple", knot + (fraction > 0))):
                add[f"at_{walk}_{name}"].append(self._slot(target.label, hierarchy.ripple, walk, at, target))
            add[f"{walk}_fraction"].append(fraction)
        self._add(tokens=tokens)
        coverage = expert_coverage(target.expert_share, tokens)
        self._add(
            coverage=coverage, coverage_slope=-(1 - coverage) * tokens * math.log1p(-target.expert_share)
        )
        self._add(
            prompt=setup.prompt_work,
            context=setup.context,
            k=setup.k,
            passes=setup.passes,
            decoded=setup.decoded,
        )

        survival = setup.stated_survival()
        if survival is None or math.isnan(hit):
            cell = self._groups[setup.acceptance_group] * self._positions.shape[1] + setup.k - 1
            self._add(stated_rounds=0.0, infers_rounds=1.0, curve_cell=cell)
        else:
            rounds = rounds_for(setup.decoded, hit * survival, fixed_length=setup.fixed_length)
            self._add(stated_rounds=rounds, infers_rounds=0.0, curve_cell=0)

    def add_ttft(self, target: Deployment, *, observed: bool, bursts: bool) -> None:
        hierarchy = self.hierarchy
        self._add(
            at_noise_ttft=self._slot(target.label, hierarchy.noise, "ttft", target) if observed else ZERO,
            at_wait=self._slot(target.label, hierarchy.ttft, "wait", target) if observed else NOTHING,
            at_burst=self._slot(target.label, hierarchy.ttft, "burst", target)
            if observed and bursts
            else NOTHING,
        )

    def add_priors(self, inherited: Inheritance) -> tuple[list[Effect], list[Effect]]:
        """Returns the members of groups, and the other effects with the scales last."""
        links = [
            (index, effect, weight)
            for index, quantity in enumerate(self.quantities)
            for effect, weight in quantity.effects
            if weight
        ]
        effects = {effect.name: effect for _, effect, _ in links}
        # An inherited member has a distribution of its own by now.
        scale_of = {
            name: effect.scale for name, effect in effects.items() if effect.scale and name not in inherited
        }
        scales = {
            scale.name: scale for scale in (*scale_of.values(), *(q.log_scale for q in self.quantities))
        }
        shared = [effect for name, effect in effects.items() if name not in scale_of] + list(scales.values())
        in_shared = {effect.name: place for place, effect in enumerate(shared)}
        places = {name: place for place, name in enumerate([*scale_of, *in_shared])}
        for index, effect, weight in links:
            self._add(link_quantity=index, link_effect=places[effect.name], link_weight=weight)
        for quantity in self.quantities:
            self._add(quantity_offset=quantity.offset, quantity_scale=in_shared[quantity.log_scale.name])
            self._add(quantity_tails=quantity.tails, quantity_constant=student_constant(quantity.tails))
        self._lists["member_scale"] = [in_shared[scale.name] for scale in scale_of.values()]
        return [effects[name] for name in scale_of], shared

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: np.array(self._lists[name], dtype=np.int64) for name in _INDICES}
        arrays |= {name: np.array(self._lists[name], dtype=float) for name in _VALUES}
        # Acceptance lengths are looked up behind all the quantities, whose number is known only now.
        cells = arrays["acceptance_cell"]
        groups, width = self._positions.shape
        later, earlier = (
            np.add.outer(width * np.arange(groups), some).ravel() for some in np.tril_indices(width)
        )
        return arrays | {
            "acceptance_cell": np.where(cells < 0, len(CONSTANTS) + len(self.quantities) + ~cells, cells),
            "constants": CONSTANTS,
            "at_position": self._positions.ravel(),
            "at_hit": np.repeat(arrays["at_hit"], width),
            "position": np.tile(np.arange(1.0, width + 1), groups),
            "cell": np.zeros(groups * width),
            "later_cell": later,
            "earlier_cell": earlier,
            "knot": np.zeros(len(self._knots)),
        }

    def units(self) -> np.ndarray:
        return np.unique(self._lists["sweep_unit"] + self._lists["unit"], return_inverse=True)[1]

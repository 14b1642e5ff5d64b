"""How each deployment's quantities follow from what all deployments share.

These are descriptions. Fitting turns those that the runs touch into a PyMC graph, and prediction draws
any other from the same description, which is how an unmeasured model or GPU gets its band.
A group or a part of a cost counts only if the priors have it, so a saved fit keeps the form that it had.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from bayes_sd.model.cost_terms import COST_TERMS, TARGET_COSTS
from bayes_sd.model.groups import AS_ANY_OTHER, is_tuned, memberships, software_of
from bayes_sd.model.priors import Priors
from bayes_sd.model.published import Published, is_random
from bayes_sd.model.setups import Deployment, Drafter, Setup

# Student-t degrees of freedom. Heavy tails let one odd deployment, sweep or run be what it is.
QUANTITY_TAILS = 6.0
NOISE_TAILS = 4
# A server start has an error of its own on the whole latency, and another on C2.
SWEEP_ERRORS = ("sweep", "sweep_c2")
# The logarithm of a cost that a deployment does not have, and minus the logit of a certainty.
NEGLIGIBLE = -30.0

# Of the GPU at which the falloff from peak rates is 1: about an H100.
_TYPICAL_BANDWIDTH, _TYPICAL_PEAK = 3e12, 1e15
_OWN_IF_TUNED = "variation.deployment_tuned"
# What bounds each part of a cost's work. The rest is overhead.
_RESOURCES = {"compute": "compute", "link": "link"} | dict.fromkeys(
    ("memory", "wide", "states", "routed", "experts"), "memory"
)


class Effect(NamedTuple):
    """A shared parameter: Normal(mean, sd), or for the member of a group Normal(0, exp(scale))."""

    name: str
    mean: float
    sd: float
    scale: "Effect | None" = None


class Quantity(NamedTuple):
    """A parameter of one deployment or workload: around offset + Σ weight·effect."""

    kind: str
    owner: str
    offset: float
    effects: list[tuple[Effect, float]]
    log_scale: Effect
    tails: float | None = QUANTITY_TAILS  # None is normal

    @property
    def name(self) -> str:
        return f"{self.kind}[{self.owner}]"


class Hierarchy:
    def __init__(self, priors: Priors) -> None:
        self.priors = priors

    def cost(self, name: str, owner: Deployment | Drafter) -> Quantity:
        """The logarithm of a cost."""
        target, term = owner.deployment if isinstance(owner, Drafter) else owner, COST_TERMS[name]
        work = term.work(owner)
        if not work:
            return _constant(name, owner.label, NEGLIGIBLE)
        looseness = self.priors.median("variation.loose_costs") if term.hangs_on_software else 1.0
        effects = [(effect, weight * looseness) for effect, weight in self._members(target, name)]
        effects.append(
            (Effect(f"falloff.gpus.{name}", *self.priors.normal("falloff.gpus")), math.log(target.gpus))
        )
        if target.converts_weights and term.well_measured:
            effects.append(
                (Effect(f"falloff.converted.{name}", *self.priors.normal("falloff.converted")), 1.0)
            )
        common = [self.member("method", owner.method, name)] if isinstance(owner, Drafter) else []
        common += self._allowance("speed", target) + self._allowance("proportions", target, name)
        if target.memory_bytes is None:
            common.append(self.member("unknown_hardware", target.hardware, "speed"))
            common.append(self.member("unknown_hardware_part", target.hardware, name))
        if name == "c2_context" and target.kv_is_guess:
            common.append(self.member("unknown_kv_size", target.model, name))
        # log(Σ terms), to first order around the terms' prior medians. Being linear keeps it quick to sample.
        medians = {
            part: amount * self.priors.median(f"cost.{name}.{part}")
            for part, amount in work.items()
            if amount and f"cost.{name}.{part}" in self.priors.entries
        }
        total = sum(medians.values())
        offset, effects = math.log(total), effects + [(effect, 1.0) for effect in common]
        for part, median in medians.items():
            share, slope = median / total, self._prior(f"cost.{name}.{part}")
            offset -= share * slope.mean
            resource = _RESOURCES.get(part, "overhead")
            moves = [(slope, 1.0), *self._members(target, resource), *self._falloffs(resource, target)]
            effects += [(effect, share * weight) for effect, weight in moves]
        return Quantity(name, owner.label, offset, effects, self._own_scale(name, target, medians))

    def _own_scale(self, name: str, target: Deployment, paid: Collection[str]) -> Effect:
        term = COST_TERMS[name]
        if term.variation and term.known_by not in paid:
            return self._prior(f"variation.{term.variation}")
        if not term.well_measured:
            return self._prior("variation.deployment_minor")
        apart = name in TARGET_COSTS and is_tuned(target) and _OWN_IF_TUNED in self.priors.entries
        return self._prior(_OWN_IF_TUNED if apart else "variation.deployment")

    def _falloffs(self, resource: str, target: Deployment) -> list[tuple[Effect, float]]:
        """Quicker GPUs, and narrower formats, reach less of their peak."""
        if target.server.gpu is None or resource == "link":
            return []
        if resource != "compute":
            return [(self._prior(f"falloff.{resource}"), math.log(target.bandwidth / _TYPICAL_BANDWIDTH))]
        if "falloff.narrow" not in self.priors.entries:
            return [(self._prior("falloff.compute"), math.log(target.peak / _TYPICAL_PEAK))]
        wide = 1e12 * target.server.gpu.tflops["bf16"]
        return [
            (self._prior("falloff.compute"), math.log(wide / _TYPICAL_PEAK)),
            (self._prior("falloff.narrow"), math.log(target.peak / wide)),
        ]

    def _members(self, target: Deployment, what: str) -> list[tuple[Effect, float]]:
        """Its groups' effects on one cost, or on all the work that one resource bounds."""
        entries, found = self.priors.entries, []
        looseness, tuned = (
            entries.get(f"{part}.{what}", {}).get("median", 1.0) for part in ("looseness", "tuned")
        )
        for group, level, weight, kind in memberships(target, what):
            if f"variation.{group}" in entries:
                apart = what == "overhead" and f"variation.{group}_overhead" in entries
                effect = self.member(f"{group}_overhead" if apart else group, level, what, kind)
                weight *= 1.0 if group.startswith("unknown") else looseness
                found.append(
                    (effect, weight * (tuned if is_tuned(target) and group not in AS_ANY_OTHER else 1.0))
                )
        return found

    def slope_change(self, walk: str, step: int, target: Deployment) -> Quantity:
        """In the log marginal cost of load. With heavy tails, neighbours would take turns as the outlier."""
        drift = Effect(f"bend.{walk}[all]", 0.0, self.priors.median("bend.drift"))
        shared = Effect(f"bend.{walk}[{2 ** (step + 1)}]", 0.0, self.priors.median("bend.shared"))
        return _linear(
            f"bend_{walk}_{2 ** (step + 1)}",
            target.label,
            [shared, drift],
            self._prior(f"bend.{walk}"),
            None,
        )

    def knot_offset(self, walk: str, knot: int, target: Deployment) -> Quantity:
        """The logarithm of a factor on the latency at a batch of 2^knot, or on c1_verify at that many tokens.

        Kernels and tiles change at such sizes. Without it their jumps would be extrapolated as a trend.
        """
        return _linear(f"ripple_{walk}_{2**knot}", target.label, [], self._prior("bend.ripple"), None)

    def saturation(self, target: Deployment) -> Quantity:
        """The logarithm of how much slower a full server is than the law says."""
        return _linear("saturation", target.label, [], self._prior("bend.saturation"))

    def variety(self, target: Deployment) -> Quantity:
        """The logarithm of `expert_coverage`'s for real text. A benchmark's random prompts have 1."""
        if not self._has_variety(target):
            return _constant("variety", target.label, 0.0)._replace(tails=None)  # as the rest of its grid
        effects, variation = [self._prior("text.variety")], self._prior("text.variation")
        return _linear("variety", target.label, effects, variation, None)

    def routes_text(self, setup: Setup) -> bool:
        """Whether `variety` applies. A workload with no label is taken for a benchmark's."""
        return self._has_variety(setup.deployment) and bool(setup.workload) and not is_random(setup.workload)

    def _has_variety(self, target: Deployment) -> bool:
        return bool(target.expert_share) and "text.variety" in self.priors.entries

    def noise(self, name: str, target: Deployment) -> Quantity:
        """The logarithm of the scale of `run` or `ttft` noise, or of a `SWEEP_ERRORS` one over the run's."""
        effects = [self._prior(f"noise.{name}"), *self._allowance(f"noise_{name}", target)]
        tails = None if name in SWEEP_ERRORS else QUANTITY_TAILS
        if name not in SWEEP_ERRORS:
            setup = self.priors.median("noise.setup")
            effects += [Effect(f"{one}.noise_{name}", 0.0, setup) for one in self._software(target)]
            if target.memory_bytes is None:
                effects.append(Effect(f"unknown_hardware[{target.hardware}].noise_{name}", 0.0, setup))
        return _linear(f"noise_{name}", target.label, effects, self._prior("noise.variation"), tails)

    def ttft(self, name: str, target: Deployment) -> Quantity:
        """The logarithm of one of `first_token.Delays`."""
        variation = self._prior(f"ttft.{name}_variation")
        groups = [Effect(f"{one}.{name}", 0.0, 1.0, variation) for one in self._software(target)]
        return _linear(name, target.label, [self._prior(f"ttft.{name}"), *groups], variation)

    def _software(self, target: Deployment) -> list[str]:
        """What decides how requests are scheduled and timed."""
        knows_sources = "variation.source" in self.priors.entries
        return software_of(target) if knows_sources else [f"engine[{target.engine}]"]

    def acceptance(self, position: int, setup: Setup, published: Published | None = None) -> Quantity:
        """The logit of the chance that draft `position` (from 1) is accepted, if those before it were.

        `published` takes the place of what is known about drafters in general.
        """
        assert setup.drafter is not None
        group, method = setup.acceptance_group, setup.drafter.method
        pair = f"{setup.deployment.model}, {setup.drafter.title}"

        variation = self._prior("acceptance.position_variation")
        if published:
            doubts = [
                # Requests that are hard for one drafter are hard for all, which cancels between candidates.
                (Effect(f"published[{setup.workload}].ease", 0.0, 1.0), published.shared_sd),
                (Effect(f"published[{group}].level", 0.0, 1.0), published.own_sd),
                (Effect(f"published[{group}].decay", 0.0, 1.0), published.decay_weight(position)),
            ]
            return Quantity(f"acceptance_{position}", group, published.logit(position), doubts, variation)

        def member(level: str, part: str) -> Effect:
            return Effect(f"{level}.acceptance_{part}", 0.0, 1.0, self._prior(f"acceptance.{part}_variation"))

        first = [
            member(level, "first")
            for level in (f"method[{method}]", f"drafter[{pair}]", f"workload[{group}]")
        ]
        effects = [(effect, 1.0) for effect in (self._prior("acceptance.first"), *first)]
        for part, weight in (("early", -math.log(position)), ("late", 1.0 - position)):
            effects += [
                (self._prior(f"acceptance.{part}_decay"), weight),
                (member(f"workload[{group}]", part), weight),
            ]
        return Quantity(f"acceptance_{position}", group, 0.0, effects, variation)

    def hit(self, setup: Setup) -> Quantity:
        """The logit of the share of steps in which a drafter proposes anything."""
        if not setup.looks_up:
            return _constant("hit", setup.acceptance_group, -NEGLIGIBLE)
        variation = self._prior("acceptance.first_variation")
        return _linear("hit", setup.acceptance_group, [self._prior("acceptance.hit")], variation)

    def acceptance_noise(self, setup: Setup) -> Quantity:
        effects = [self._prior("noise.acceptance")]
        return _linear("noise_acceptance", setup.acceptance_group, effects, self._prior("noise.variation"))

    def _allowance(self, what: str, target: Deployment, cost: str = "") -> list[Effect]:
        """Room that `speeds` made for a deployment, or for a GPU and then each deployment on it."""
        for owner in (target.label, target.hardware):
            if (name := allowance_name(what, owner)) in self.priors.entries:
                levels, room = dict.fromkeys((owner, target.label)), self.priors.normal(name)
                return [Effect(allowance_name(cost or what, level), *room) for level in levels]
        return []

    def _prior(self, name: str) -> Effect:
        return Effect(name, *self.priors.normal(name))

    def member(self, group: str, level: str, what: str, kind: str = "") -> Effect:
        scale = f"variation.{group}_{kind}"
        scale = scale if scale in self.priors.entries else f"variation.{group}"
        return Effect(f"{group}[{level}].{what}", 0.0, 1.0, self._prior(scale))


def allowance_name(what: str, owner: str) -> str:
    return f"allowance[{owner}].{what}"


def _linear(
    kind: str, owner: str, effects: list[Effect], log_scale: Effect, tails: float | None = QUANTITY_TAILS
) -> Quantity:
    return Quantity(kind, owner, 0.0, [(effect, 1.0) for effect in effects], log_scale, tails)


def _constant(kind: str, owner: str, value: float) -> Quantity:
    """It fills a cell of a parameter's grid. So far out, its own spread changes nothing."""
    return Quantity(kind, owner, value, [], Effect("unit_scale", 0.0, 0.0))

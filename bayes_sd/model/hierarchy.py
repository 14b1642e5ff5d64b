"""How each deployment's quantities follow from what all deployments share.

These are descriptions. Fitting turns those that the runs touch into a PyMC graph, and prediction draws
any other from the same description, which is how an unmeasured model or GPU gets its band.
"""

import math
from typing import NamedTuple

from bayes_sd.model.priors import Priors
from bayes_sd.model.setups import Deployment, Drafter, Setup

# Student-t degrees of freedom. Heavy tails let one odd deployment, sweep or run be what it is.
QUANTITY_TAILS = 6.0
NOISE_TAILS = 4
# As good as normal. With heavy tails, neighbouring bends would take turns at being the outlier.
LIGHT_TAILS = 1000.0
# A server start has an error of its own on the whole latency, and another on C2.
SWEEP_ERRORS = ("sweep", "sweep_c2")

_WELL_MEASURED = ("c1_verify", "c1_expert", "c2_prompt", "c1_draft")
_LOOSE = ("c1_prefill", "c2_decode", "c2_context")
_TYPICAL_BANDWIDTH, _TYPICAL_PEAK = 3e12, 1e15


class Effect(NamedTuple):
    """A shared parameter: Normal(mean, sd), or for the member of a group Normal(0, exp(scale))."""

    name: str
    mean: float
    sd: float
    scale: "Effect | None" = None


class Quantity(NamedTuple):
    """A parameter of one deployment or workload: Student-t around offset + Σ weight·effect."""

    kind: str
    owner: str
    offset: float
    effects: list[tuple[Effect, float]]
    log_scale: Effect
    tails: float = QUANTITY_TAILS

    @property
    def name(self) -> str:
        return f"{self.kind}[{self.owner}]"


class Hierarchy:
    def __init__(self, priors: Priors) -> None:
        self.priors = priors

    def cost(self, name: str, owner: Deployment | Drafter) -> Quantity | None:
        """The logarithm of a cost, or None where the deployment does not have it."""
        target = owner.deployment if isinstance(owner, Drafter) else owner
        work = _draft_work(name, owner) if isinstance(owner, Drafter) else _target_work(name, owner)
        if not work:
            return None
        groups = [*_groups(target), ("stack", target.stack)]
        looseness = self.priors.median("variation.loose_costs") if name in _LOOSE else 1.0
        effects = [(self._member(group, level, name), looseness) for group, level in groups]
        effects.append(
            (Effect(f"falloff.gpus.{name}", *self.priors.normal("falloff.gpus")), math.log(target.gpus))
        )
        if target.converts_weights and name in _WELL_MEASURED:
            effects.append(
                (Effect(f"falloff.converted.{name}", *self.priors.normal("falloff.converted")), 1.0)
            )
        common = [self._member("method", owner.method, name)] if isinstance(owner, Drafter) else []
        if target.memory_bytes is None:
            common.append(self._member("unknown_hardware", target.hardware, "speed"))
            common.append(self._member("unknown_hardware_part", target.hardware, name))
        if name == "c2_context" and target.kv_is_guess:
            common.append(self._member("unknown_kv_size", target.model, name))
        # log(Σ terms), to first order around the terms' prior medians. Being linear keeps it quick to sample.
        medians = {
            part: amount * self.priors.median(f"cost.{name}.{part}")
            for part, amount in work.items()
            if amount
        }
        total = sum(medians.values())
        offset, effects = math.log(total), effects + [(effect, 1.0) for effect in common]
        for part, median in medians.items():
            share, slope = median / total, self._prior(f"cost.{name}.{part}")
            offset -= share * slope.mean
            effects += [
                (effect, share * weight)
                for effect, weight in [(slope, 1.0), *self._resource_effects(part, target)]
            ]
        variation = "deployment" if name in _WELL_MEASURED else "deployment_minor"
        return Quantity(name, owner.label, offset, effects, self._prior(f"variation.{variation}"))

    def _resource_effects(self, part: str, target: Deployment) -> list[tuple[Effect, float]]:
        """What makes all memory-bound work slower, or all compute, or all overhead."""
        resource = part if part in ("memory", "compute") else "overhead"
        groups = _groups(target)
        if target.memory_bytes is None:
            groups.append(("unknown_hardware_part", target.hardware))
        if resource == "overhead":
            groups = [("engine_overhead" if group == "engine" else group, level) for group, level in groups]
        effects = [(self._member(group, level, resource), 1.0) for group, level in groups]
        if target.memory_bytes is not None:
            speed = (
                target.peak / _TYPICAL_PEAK
                if resource == "compute"
                else target.bandwidth / _TYPICAL_BANDWIDTH
            )
            effects.append((self._prior(f"falloff.{resource}"), math.log(speed)))
        return effects

    def bend_step(self, walk: str, step: int, target: Deployment) -> Quantity:
        drift = Effect(f"bend.{walk}[all]", 0.0, self.priors.median("bend.drift"))
        shared = Effect(f"bend.{walk}[{2 ** (step + 1)}]", 0.0, self.priors.median("bend.shared"))
        return _linear(
            f"bend_{walk}_{2 ** (step + 1)}",
            target.label,
            [shared, drift],
            self._prior(f"bend.{walk}"),
            LIGHT_TAILS,
        )

    def ripple(self, walk: str, knot: int, target: Deployment) -> Quantity:
        """The logarithm of a factor on the latency at a batch of 2^knot, or on c1_verify at that many tokens.

        Kernels and tiles change at such sizes. Without it their jumps would be extrapolated as a trend.
        """
        return _linear(f"ripple_{walk}_{2**knot}", target.label, [], self._prior("bend.ripple"), LIGHT_TAILS)

    def saturation(self, target: Deployment) -> Quantity:
        """The logarithm of how much slower a full server is than the law says."""
        return _linear("saturation", target.label, [], self._prior("bend.saturation"))

    def noise(self, name: str, target: Deployment) -> Quantity:
        """The logarithm of the scale of `run` or `ttft` noise, or of a `SWEEP_ERRORS` one over the run's."""
        effects = [self._prior(f"noise.{name}")]
        tails = LIGHT_TAILS if name in SWEEP_ERRORS else QUANTITY_TAILS
        if name not in SWEEP_ERRORS:
            setup = self.priors.median("noise.setup")
            effects.append(Effect(f"engine[{target.engine}].noise_{name}", 0.0, setup))
            if target.memory_bytes is None:
                effects.append(Effect(f"unknown_hardware[{target.hardware}].noise_{name}", 0.0, setup))
        return _linear(f"noise_{name}", target.label, effects, self._prior("noise.variation"), tails)

    def ttft(self, name: str, target: Deployment) -> Quantity:
        """The logarithm of `wait` or `burst` in `first_token`."""
        variation = self._prior(f"ttft.{name}_variation")
        by_engine = Effect(f"engine[{target.engine}].{name}", 0.0, 1.0, variation)
        return _linear(name, target.label, [self._prior(f"ttft.{name}"), by_engine], variation)

    def acceptance(self, position: int, setup: Setup) -> Quantity:
        """The logit of the chance that draft `position` (from 1) is accepted, if those before it were."""
        assert setup.drafter is not None
        group, method = setup.acceptance_group, setup.drafter.method
        pair = f"{setup.deployment.model}, {setup.drafter.title}"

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
        variation = self._prior("acceptance.position_variation")
        return Quantity(f"acceptance_{position}", group, 0.0, effects, variation)

    def hit(self, setup: Setup) -> Quantity:
        """The logit of the share of steps in which a look-up drafter proposes anything."""
        variation = self._prior("acceptance.first_variation")
        return _linear("hit", setup.acceptance_group, [self._prior("acceptance.hit")], variation)

    def acceptance_noise(self, setup: Setup) -> Quantity:
        effects = [self._prior("noise.acceptance")]
        return _linear("noise_acceptance", setup.acceptance_group, effects, self._prior("noise.variation"))

    def _prior(self, name: str) -> Effect:
        return Effect(name, *self.priors.normal(name))

    def _member(self, group: str, level: str, what: str) -> Effect:
        return Effect(f"{group}[{level}].{what}", 0.0, 1.0, self._prior(f"variation.{group}"))


def _linear(
    kind: str, owner: str, effects: list[Effect], log_scale: Effect, tails: float = QUANTITY_TAILS
) -> Quantity:
    return Quantity(kind, owner, 0.0, [(effect, 1.0) for effect in effects], log_scale, tails)


def _groups(target: Deployment) -> list[tuple[str, str]]:
    groups = [("engine", target.engine), ("model", target.model)]
    if target.memory_bytes is not None:
        groups += [("vendor", target.vendor.upper()), ("hardware", target.hardware)]
    return groups


def _target_work(cost: str, target: Deployment) -> dict[str, float]:
    """What each term's prior multiplies: seconds at the peak rate, or a count."""
    bandwidth = target.bandwidth * target.gpus
    token = {"overhead": 1.0, "compute": 2 * target.active_params / (target.peak * target.gpus)}
    network = {"network": target.layers * 2 * (1 - 1 / target.gpus)}
    match cost:
        case "c1_prefill":
            return {"overhead": 1.0, "memory": target.weight_bytes / bandwidth}
        case "c1_verify":
            read = target.weight_bytes - target.expert_bytes
            return {"overhead": target.layers, "memory": read / bandwidth, **network}
        case "c1_expert":
            return (
                {"overhead": target.layers, "memory": target.expert_bytes / bandwidth}
                if target.expert_share
                else {}
            )
        case "c2_context":
            return {"overhead": 1.0, "memory": target.kv_bytes / bandwidth}
    return token | network | ({"layers": target.layers} if cost == "c2_decode" else {})


def _draft_work(cost: str, drafter: Drafter) -> dict[str, float]:
    target, kind = drafter.deployment, drafter.traits.kind
    read = drafter.weight_bytes / (target.bandwidth * target.gpus)
    match cost:
        case "c1_round":
            return {"overhead": 2.0, "memory": read} if kind == "parallel" else {"overhead": 1.0}
        case "c1_draft":
            # Without a pass for each token, little more than the longer verify is left.
            return (
                {"overhead": 1.0, "layers": drafter.layers, "memory": read}
                if kind == "sequential"
                else {"overhead": 0.05}
            )
        case "c2_round":
            return {"overhead": 1.0}
    work = _target_work("c2_prompt", target)
    # A look-up finds a draft in only some of the steps.
    tokens = 0.5 if kind == "lookup" else 1 + drafter.params / target.active_params
    return work | {"compute": work["compute"] * tokens}

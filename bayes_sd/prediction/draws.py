"""Draws of any parameter: the stored ones, or else new ones from the hierarchy.

A new draw is seeded by its labels. So an unmeasured GPU is the same GPU in every case and every call, and
uncertainty that two candidates share cancels when they are compared draw by draw.
"""

import math
import zlib
from dataclasses import replace
from functools import cache
from statistics import NormalDist

import numpy as np

from bayes_sd.law.bends import BENDS
from bayes_sd.law.latency import COSTS, DRAFT_COSTS
from bayes_sd.model.batch_cap import Limits, prior_limits
from bayes_sd.model.hierarchy import EVERY, GROUPS, NOISES, SHAPES, Member, curve_basis, moves_of, weight_of
from bayes_sd.model.ideal import PAPER_COSTS
from bayes_sd.model.priors import COST_TAILS, NOISE_TAILS
from bayes_sd.model.published import Published
from bayes_sd.model.setups import Deployment, Drafter, Setup
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.acceptance_origin import has_own_figures

DEFAULT_COUNT = 2000
_ANGLES = 4001  # at which a Student-t's distribution is tabulated


class Draws:
    """What a method returns is kept for the next call, so it must not be changed in place."""

    def __init__(self, posterior: Posterior, count: int = DEFAULT_COUNT, *, ties: bool = True) -> None:
        self._ties = ties
        self.posterior, self.count, self._hierarchy = posterior, count, posterior.hierarchy
        chains, length = posterior.shape
        self._chosen = np.divmod(np.arange(count) * (chains * length) // count, length)
        self._cells = {tuple(cell): place for place, cell in enumerate(posterior.cells)}
        self._places, self._members = cache(self._find_places), cache(self._hierarchy.members)
        self._effect, self._pooled = cache(self._find_effect), cache(self._find_pooled)
        self.log_slowdown, self.normal = cache(self._log_slowdown), cache(self._shuffled)
        self._tied, self.limits = cache(self._find_tied), cache(self._limits)

    def stored(self, variable: str, *labels: object) -> np.ndarray | None:
        """One element of a variable, by its label along each dimension."""
        places = [each.get(label) for each, label in zip(self._places(variable), labels, strict=False)]
        if not places or None in places:
            return None
        return self.posterior.variables[variable].values[(*self._chosen, *places)].astype(float)

    def tied(self, setup: Setup) -> Setup:
        """The setup whose labels seed its draws. Drafters of one method that have no figures share theirs.

        So Monte Carlo error cannot choose between them, and only a known difference, such as size, does.
        That suits a choice. The chance that one is faster than the other needs `ties=False`.
        """
        drafter = setup.drafter and self._tied(setup.drafter)
        return setup if drafter == setup.drafter else replace(setup, drafter=drafter)

    def _find_tied(self, drafter: Drafter) -> Drafter:
        is_apart = not self._ties or has_own_figures(self.posterior, drafter)
        return drafter if is_apart else replace(drafter, name="without figures", resized="")

    def _log_slowdown(self, term: str, owner: Deployment | Drafter) -> np.ndarray:
        """Of one of the hierarchy's `TERMS`."""
        if (place := self._cells.get((owner.label, term))) is not None:
            return self.posterior.variables["log_slowdown"].values[(*self._chosen, place)].astype(float)
        if self.posterior.law == "paper" and term in (*BENDS, *COSTS) and term not in PAPER_COSTS:
            return np.full(self.count, 0.0 if term in BENDS else -math.inf)
        target = owner.deployment if isinstance(owner, Drafter) else owner
        (shared,) = (member for member in self._members(target) if member.group == "shared")
        label = self._tied(owner).label if isinstance(owner, Drafter) else owner.label
        own = self._hierarchy.own_sd(term, target) * self._shuffled(f"{term} of {label}", COST_TAILS)
        found = own + self._effect(shared, term)
        for column, moved in moves_of([target]).items():
            if term in moved:
                found += self._pooled(target, column)
        if isinstance(owner, Drafter) and term in DRAFT_COSTS:
            found += self._effect(self._hierarchy.method(owner), term)
        return found

    def noise_scale(self, name: str, target: Deployment) -> np.ndarray:
        """Of `run` or `ttft` noise, or of a server start's `sweep` or `sweep_c2` error."""
        priors = self.posterior.priors
        if name not in NOISES:
            return priors.median(f"noise.{name}") * self.noise_scale("run", target)
        if (found := self.stored("log_noise", target.label, name)) is None:
            (source,) = (member for member in self._members(target) if member.group == "noise")
            own = priors.median("noise.variation") * self.normal(f"{name} noise of {target.label}")
            found = self._effect(source, name) + own
        return priors.median(f"noise.{name}") * np.exp(found)

    def acceptance_logit(self, position: int, setup: Setup, published: Published | None = None) -> np.ndarray:
        """Of draft `position` being accepted if those before it were. At 0, of a step having a draft.

        `published` takes the place of what is known about drafters in general.
        """
        group = setup.acceptance_group
        if (found := self.stored("acceptance_logit", group, position)) is not None:
            return found
        own = self.posterior.priors.median("acceptance.position_variation") * self.normal(
            f"{position} of {group}"
        )
        if published and position:
            # Requests that are hard for one drafter are hard for all, which cancels between candidates.
            level = published.shared_sd * self.normal(f"ease of {setup.workload}")
            level += published.own_sd * self.normal(f"level of {group}")
            tilt = published.decay_weight(position) * self.normal(f"decay of {group}")
            return published.logit(position) + level + tilt + own
        weights = zip(SHAPES, curve_basis(np.array(position)), strict=True)
        members = self._hierarchy.acceptance_members(setup)
        return own + sum(
            weight * self._effect(one, shape) for shape, weight in weights if weight for one in members
        )

    def acceptance_noise(self, setup: Setup) -> np.ndarray:
        if (found := self.stored("log_acceptance_noise", setup.acceptance_group)) is None:
            mean, sd = self.posterior.priors.normal("noise.acceptance")
            found = mean + sd * self.normal(f"noise of {setup.acceptance_group}")
        return np.exp(found)

    def _limits(self, target: Deployment) -> Limits:
        stored = [self.stored(field, target.label) for field in Limits._fields]
        if stored[0] is not None and stored[1] is not None:
            return Limits(stored[0], stored[1])
        return prior_limits(
            target, self.posterior.priors, self._generator(f"limits of {target.label}"), self.count
        )

    def uniform(self, name: str) -> np.ndarray:
        """From 0 to 1."""
        return (self._generator(name).permutation(self.count) + 0.5) / self.count

    def noise(self, name: str) -> np.ndarray:
        """Standard Student-t, as between runs."""
        return self._shuffled(name, NOISE_TAILS)

    def _find_places(self, variable: str) -> list[dict[object, int]]:
        coords = self.posterior.variables[variable].coords if variable in self.posterior.variables else {}
        return [{label: place for place, label in enumerate(labels)} for labels in coords.values()]

    def _find_effect(self, member: Member, column: str) -> np.ndarray:
        if (found := self.stored(f"{member.group}_effect", member.label, column)) is not None:
            return found
        mean, sd = self._hierarchy.prior(member, column)
        return mean + sd * self._shuffled(f"{column} of {member.group} {member.label}")

    def _find_pooled(self, target: Deployment, column: str) -> np.ndarray:
        """What its groups add in one column of their effects. Its speed goes with those on all costs."""
        found = sum(
            weight_of(member.group, target) * self._effect(member, column)
            for member in self._members(target)
            if member.group in GROUPS
        )
        if column != EVERY:
            return np.asarray(found)
        if (speed := self.stored("deployment_speed", target.label)) is None:
            (_, _, usual_sd), (share, mean, sd) = self._hierarchy.speeds(target)
            odd = round(share * self.count)
            speeds = [usual_sd * _even_sample(self.count - odd, None), mean + sd * _even_sample(odd, None)]
            speed = self._generator(f"speed of {target.label}").permutation(np.concatenate(speeds))
        return found + speed

    def _shuffled(self, name: str, tails: float | None = None) -> np.ndarray:
        """Standard normal, or Student-t."""
        return self._generator(name).permutation(_even_sample(self.count, tails))

    def _generator(self, name: str) -> np.random.Generator:
        return np.random.Generator(np.random.PCG64([self.posterior.seed, zlib.crc32(name.encode())]))


@cache
def _even_sample(count: int, tails: float | None) -> np.ndarray:
    """Evenly spaced quantiles of a normal or a Student-t: shuffled, they carry less Monte Carlo error.

    SciPy has them, but takes a third of an answer's time to import.
    """
    levels = (np.arange(count) + 0.5) / count
    if tails is None:
        return np.array([NormalDist().inv_cdf(level) for level in levels])
    # With t = √ν·tan θ, the density of θ is proportional to cos θ to the power ν − 1.
    angles = np.linspace(-np.pi / 2, np.pi / 2, _ANGLES)
    density = np.abs(np.cos(angles)) ** (tails - 1)
    mass = np.cumsum(density) - density / 2
    return np.sqrt(tails) * np.tan(np.interp(levels, mass / density.sum(), angles))

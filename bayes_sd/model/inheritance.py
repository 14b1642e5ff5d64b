"""An earlier fit's shared effects as the prior of a new one."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from bayes_sd.model.hierarchy import Effect

# How much deployments differ was learned in somebody else's fleet, so it is held more loosely.
_LOOSENED = "variation."
_LOOSENING = 0.2
_JITTER = 1e-6  # keeps the covariance of few draws positive definite
# From the name of an effect to the entry of the priors that sets its spread. Any other has the entry's name.
_PRIORS = {
    r"(falloff\.(?:gpus|converted))\..*": r"\1",
    r"bend\.\w+\[all\]": "bend.drift",
    r"bend\.\w+\[\d+\]": "bend.shared",
    r".*\]\.noise_\w+": "noise.setup",
    r".*\]\.(wait|burst|queue)": r"ttft.\1_variation",
    r".*\]\.acceptance_(\w+)": r"acceptance.\1_variation",
    r"(\w+)\[.*": r"variation.\1",
}
# A member's name does not say its kind, so the scale of one kind stands over the whole group.
_KINDS = {
    "variation.model": ("sparse",),
    "variation.model_overhead": ("sparse",),
    "variation.stack": ("sparse", "other_gpu"),
    "variation.hardware": ("other_gpu",),
    "variation.engine": ("other",),
}


def _priors_of(effect: str) -> set[str]:
    found = (
        match.expand(entry)
        for name, entry in _PRIORS.items()
        if (match := re.fullmatch(name, effect, re.DOTALL))
    )
    if (prior := next(found, None)) is None:
        return {effect}
    return {prior, *(f"{prior}_{kind}" for kind in _KINDS.get(prior, ()))}


class Inheritance:
    """A multivariate normal over named effects. An effect that it does not name keeps its own prior."""

    def __init__(
        self, names: Sequence[str] = (), mean: np.ndarray | None = None, covariance: np.ndarray | None = None
    ) -> None:
        self.names = list(names)
        self.mean = np.zeros(0) if mean is None else mean
        self.covariance = np.zeros((0, 0)) if covariance is None else covariance
        self._columns = {name: column for column, name in enumerate(self.names)}

    @classmethod
    def from_draws(
        cls, names: Sequence[str], draws: np.ndarray, *, without: Collection[str] = ()
    ) -> "Inheritance":
        """What was learned under the priors named in `without` is left out, so that those take effect."""
        unchanged = np.array([_priors_of(name).isdisjoint(without) for name in names])
        kept = (np.ptp(draws, axis=0) > 0) & unchanged
        names, draws = (
            [name for name, keep in zip(names, kept, strict=True) if keep],
            draws[:, kept].astype(float),
        )
        slack = [_LOOSENING**2 if name.startswith(_LOOSENED) else _JITTER for name in names]
        return cls(names, draws.mean(axis=0), np.cov(draws, rowvar=False) + np.diag(slack))

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def only(self, names: list[str]) -> "Inheritance":
        _, there = self._overlap(names)
        return Inheritance(
            [self.names[column] for column in there], self.mean[there], self.covariance[np.ix_(there, there)]
        )

    def joint_prior(self, effects: list[Effect]) -> tuple[np.ndarray, np.ndarray]:
        """The mean, and an upper triangle that turns independent standard normals into deviations from it."""
        mean, mix = (
            np.array([effect.mean for effect in effects]),
            np.diag([float(effect.sd) for effect in effects]),
        )
        here, there = self._overlap([effect.name for effect in effects])
        mean[here] = self.mean[there]
        mix[np.ix_(here, here)] = np.linalg.cholesky(self.covariance[np.ix_(there, there)][::-1, ::-1])[
            ::-1, ::-1
        ]
        return mean, mix

    def carried_over(
        self, names: list[str], sampled: np.ndarray, rng: np.random.Generator
    ) -> tuple[list[str], np.ndarray]:
        """The effects that the runs do not touch, given the `sampled` ones, whose last axis is `names`."""
        here, there = self._overlap(names)
        rest = sorted(set(range(len(self.names))) - set(there))
        across = self.covariance[np.ix_(there, rest)]
        gain = np.linalg.solve(self.covariance[np.ix_(there, there)], across)
        left = np.linalg.cholesky(self.covariance[np.ix_(rest, rest)] - across.T @ gain)
        noise = rng.standard_normal((*sampled.shape[:-1], len(rest))) @ left.T
        return [self.names[column] for column in rest], self.mean[rest] + (
            sampled[..., here] - self.mean[there]
        ) @ gain + noise

    def _overlap(self, names: list[str]) -> tuple[list[int], list[int]]:
        here = [index for index, name in enumerate(names) if name in self]
        return here, [self._columns[names[index]] for index in here]

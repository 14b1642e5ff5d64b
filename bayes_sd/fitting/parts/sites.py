"""What each part of a table says about the shared effects, as in expectation propagation.

The pilot gives each part's information, and its draws correct only the mean: a covariance estimated from
them would be mostly noise, in hundreds of dimensions and summed over dozens of parts. Along the one
direction in which the mean moves it is sound, and there it sets the length of the step.
"""

from collections.abc import Sequence

import numpy as np

from bayes_sd.fitting.parts.pilot import Block, Pilot, inverse

_LONGEST_STEP = 1.5  # of any effect in one pass, in standard deviations


class Sites:
    """The scales of the hierarchy stay at the pilot's, which takes the funnels out of every part."""

    def __init__(self, pilot: Pilot, parts: Sequence[Sequence[Block]]) -> None:
        self._pilot, self._parts, self.mean = pilot, parts, pilot.mean.copy()
        moving = np.setdiff1d(pilot.free, pilot.rows.scales)
        self.touched = [
            np.intersect1d(np.concatenate([one.shared for one in part]), moving) for part in parts
        ]
        self._corrections = [np.zeros(len(places)) for places in self.touched]

    def cavity(self, part: int) -> tuple[np.ndarray, np.ndarray]:
        """The mean and covariance of the effects that a part touches, given all the other runs."""
        places, moved = self.touched[part], self.mean - self._pilot.point[: len(self.mean)]
        precision, pull = self._precision(part), self._corrections[part].copy()
        for block in self._parts[part]:
            kept = np.isin(block.shared, places)
            at = np.searchsorted(places, block.shared[kept])
            precision[np.ix_(at, at)] -= block.information[np.ix_(kept, kept)]
            pull[at] += (block.pull - block.information @ moved[block.shared])[kept]
        covariance = inverse(precision)
        return self.mean[places] - covariance @ pull, covariance

    def correct(self, found: dict[int, np.ndarray], covariances: dict[int, np.ndarray]) -> None:
        """By the means that some parts found for their effects, each from its present cavity.

        `covariances` has every part's latest: one that was not sampled again still resists the move.
        """
        pull, corrections = np.zeros_like(self.mean), {}
        for part, mean in found.items():
            corrections[part] = self._precision(part) @ (mean - self.mean[self.touched[part]])
            pull[self.touched[part]] += corrections[part]
        move = self._pilot.covariance @ pull
        length = self._step_length(move, corrections, covariances)
        for part, correction in corrections.items():
            self._corrections[part] += length * correction
        self.mean = self.mean + length * move

    def _step_length(
        self, move: np.ndarray, corrections: dict[int, np.ndarray], covariances: dict[int, np.ndarray]
    ) -> float:
        """A cost that is negligible at the pilot's centre has more information than the pilot saw.

        Every part may then pull the same way, and at full length their sum overshoots further in each pass.
        """
        slope = information = 0.0
        for part, covariance in covariances.items():
            own = move[self.touched[part]]
            along = self._precision(part) @ own
            narrower = own @ along / (along @ covariance @ along)
            pull = own @ corrections[part] if part in corrections else 0.0
            slope += narrower * pull
            information += pull + (narrower - 1) * (own @ along)
        free = self._pilot.free
        longest = np.abs(move[free] / np.sqrt(self._pilot.covariance.diagonal()[free])).max()
        return float(1 / max(1.0, information / slope, longest / _LONGEST_STEP))

    def drift(self, part: int, found: np.ndarray) -> float:
        """How far a part's own parameters would follow the effects from `found`, in standard deviations."""
        moved, worst = np.zeros_like(self.mean), 0.0
        moved[self.touched[part]] = self.mean[self.touched[part]] - found
        for block in self._parts[part]:
            shared = block.follows @ self._pilot.covariance[np.ix_(block.shared, block.shared)]
            spread = np.sqrt(block.covariance.diagonal() + (shared * block.follows).sum(axis=1))
            worst = max(worst, np.abs(block.follows @ moved[block.shared] / spread).max())
        return float(worst)

    def _precision(self, part: int) -> np.ndarray:
        return inverse(self._pilot.covariance[np.ix_(self.touched[part], self.touched[part])])

"""A point in the bulk of the posterior, around which to whiten it."""

import numpy as np

from bayes_sd.fitting.curvature import Curvature
from bayes_sd.fitting.density import Density
from bayes_sd.fitting.information import Factor, Information

_MOST_LINEARISATIONS, _MOST_SCALE_STEPS = 60, 12
_STEP_LENGTHS = 2.0 ** -np.arange(-1, 7)
_WIDTHS_HOLD_WITHIN = 0.3  # of a log scale


def find_centre(curvature: Curvature, density: Density) -> np.ndarray:
    """Fisher scoring. The scales stay put until the rest has settled, and then follow Laplace's marginal.

    The joint mode would not do: it shrinks every scale toward zero.
    """
    point = curvature.prior_centre()
    damping, last, scale_steps, since_widths = 1.0, np.zeros(len(point)), 0, np.inf
    for _ in range(_MOST_LINEARISATIONS):
        information = Information(curvature, point)
        held = information.factor_with_scales_held()
        point, gain = _climb(density, point, held)
        if not _is_settled(gain, point):
            continue
        if since_widths > _WIDTHS_HOLD_WITHIN:
            widths, since_widths = information.widths(), 0.0
        gradient = density(point)[1] + widths.slopes.sum(axis=0)
        step = information.factor(widths.free).solve(gradient)
        # Halving on a change of direction stops a scale from hopping over its mode for ever.
        damping *= 0.5 if gradient @ last < 0 else 1.0
        last = damping * _capped(step)
        point, _ = _climb(density, point + last, held)
        scale_steps, since_widths = scale_steps + 1, since_widths + np.abs(last[curvature.is_scale]).max()
        if damping * step @ gradient < 2 + 0.002 * len(point) or scale_steps == _MOST_SCALE_STEPS:
            break
    return point


def settle(curvature: Curvature, density: Density, point: np.ndarray) -> np.ndarray:
    """The mode given the point's scales. An average of draws lies off the posterior's curved ridges."""
    for _ in range(_MOST_LINEARISATIONS):
        point, gain = _climb(density, point, Information(curvature, point).factor_with_scales_held())
        if _is_settled(gain, point):
            break
    return point


def _is_settled(gain: float, point: np.ndarray) -> bool:
    return gain <= 3 + 0.01 * len(point)


def _climb(density: Density, point: np.ndarray, factor: Factor) -> tuple[np.ndarray, float]:
    """Uphill by conjugate gradients, and the gain. A gradient costs a hundredth of a new `factor`."""
    start, gradient = value, _ = density(point)
    direction = step = factor.solve(gradient)
    for _ in range(12):
        tries = point + np.outer(_STEP_LENGTHS, _capped(direction))
        gains = np.nan_to_num([density(there)[0] - value for there in tries], nan=-np.inf)
        if gains.max() > 0:
            point = tries[gains.argmax()]
        if gains.max() < 0.03 + 1e-4 * len(point):
            break
        before, (value, gradient) = step @ gradient, density(point)
        earlier, step = step, factor.solve(gradient)
        direction = step + max((step - earlier) @ gradient / before, 0.0) * direction
    return point, value - start


def _capped(step: np.ndarray) -> np.ndarray:
    return step / max(np.abs(step).max(), 1.0)

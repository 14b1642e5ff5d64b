"""From a PyMC model to draws and their verdict, sampling for longer until that passes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pymc as pm

from bayes_sd.errors import InputError
from bayes_sd.fitting.centre import STARTS, Centre, find_centre
from bayes_sd.fitting.chains import Chains, run_chains
from bayes_sd.fitting.curvature import Slopes
from bayes_sd.fitting.density import Density
from bayes_sd.fitting.diagnostics import judge
from bayes_sd.fitting.effort import TARGET_ACCEPT, UNSOUND_RHAT, Round, is_hopeless
from bayes_sd.fitting.whitening import Whitened
from bayes_sd.fitting.workers import run_all
from bayes_sd.model.design import Design
from bayes_sd.model.parameters import FIXED_COLUMNS
from bayes_sd.posterior import MOST_RHAT, Verdict

CHAINS = 4
# A mode with under e^-6 of the best one's mass would only strand a chain.
_NEGLIGIBLE_MODE = 6.0
# Standard deviations. Centres nearer than this are one mode, found twice.
_SAME_MODE = 5.0
# Chains of so many draws that are this far apart are not just short.
_ENOUGH_TO_MEET, _STRANDED_RHAT = 100, 1.5
# Past so many parameters a thinned round would take hours, and it keeps all its draws in memory.
VERY_LARGE = 5000


class Sample(NamedTuple):
    values: dict[str, np.ndarray]  # of each value variable, as chain × draw × its shape
    stats: dict[str, np.ndarray]
    verdict: Verdict
    notes: list[str]


def sample(
    model: pm.Model,
    built: pm.Model,
    design: Design,
    rng: np.random.Generator,
    *,
    draws: int,
    cores: int | None,
    rounds: Sequence[Round],
    target_accepts: Sequence[float] = TARGET_ACCEPT,
    progress: Callable[[str], None] | None = None,
) -> Sample:
    """`model` is the one that was `built` for the design, or that with the user's changes."""
    say = progress or (lambda message: None)
    density = Density(model, built.named_vars, as_built=model is built)
    if len(density.start) > VERY_LARGE:
        say(
            f"These runs need {len(density.start):,} parameters: "
            "expect ten minutes or more, and the checks may fail"
        )
        rounds = [one for one in rounds if one.thinning == 1]
    slopes = Slopes(density)
    if not np.isfinite(density(slopes.prior_centre)[0]):
        raise InputError(
            "the model's density is not finite at the prior's centre; check what was added to it"
        )
    whiten = partial(whitened, slopes, design)
    modes = _modes(run_all([partial(find_centre, slopes, start) for start in STARTS], cores), whiten)

    say(f"Sampling {len(density.start):,} parameters")
    kept: Chains | None = None
    several = len(modes) > 1
    care = iter(target_accepts)
    target_accept = next(care)
    for number, settings in enumerate(rounds, start=1):
        # Each mode gets a chain, so that R-hat sees them all.
        densities = [modes[chain % len(modes)] for chain in range(CHAINS)]
        new = run_chains(
            densities, rng, settings, target_accept, draws=draws, cores=cores, progress_bar=bool(progress)
        )
        kept = kept.followed_by(new) if kept else new
        points, stats, verdict = kept.points, kept.stats, judge(kept.points, kept.stats)
        if verdict.passed or number == len(rounds) or is_hopeless(verdict, number, several_modes=several):
            break
        say(f"Sampling more, because {'; '.join(verdict.problems)}")
        if not several:
            modes = [whiten(np.median(points, axis=(0, 1)).astype(float))]
        # Draws that are only too few are added to. Those that may be wrong are not.
        if verdict.divergences:
            target_accept = next(care, target_accept)
        if verdict.divergences or verdict.rhat > UNSOUND_RHAT:
            kept = None
    values = {name: points[..., places] for name, places in density.places.items()}
    # Chains can also settle in modes that the search missed.
    stranded = verdict.rhat > _STRANDED_RHAT and draws >= _ENOUGH_TO_MEET
    apart = stranded or (several and verdict.rhat > MOST_RHAT)
    return Sample(values, stats, verdict, [_several_modes(points, density, design)] if apart else [])


def _several_modes(points: np.ndarray, density: Density, design: Design) -> str:
    apart = np.ptp(np.median(points, axis=1), axis=0)
    own = [apart[density.places[name]] for name in ("log_cost", "log_noise") if name in density.places]
    label = design.coords["deployment"][int(np.hstack(own).max(axis=1).argmax())] if own else "this table"
    return (
        f"The runs of {label} can be explained in more than one way, such as a slow server or very noisy "
        "runs, and the fit cannot weigh those. Check their hardware, model and units, and whether one label "
        "covers two servers."
    )


def whitened(slopes: Slopes, design: Design, centre: np.ndarray) -> Whitened:
    def places(name: str, rows: int | np.ndarray) -> np.ndarray:
        """A variable that the user fixed has none."""
        found = slopes.density.places.get(name)
        return np.zeros(0, dtype=int) if found is None else found[rows].ravel()

    summands, others = [], []
    for row in range(len(design.coords["deployment"])):
        drafting = places("log_draft_cost", design.drafters_of(row))
        # Waiting for a step and for a burst's prefills are summands of the TTFT.
        delays, saturation = np.split(places("log_delay", row), [FIXED_COLUMNS["delay"].index("saturation")])
        summands.append(np.concatenate([places("log_cost", row), drafting, delays]))
        others.append(np.concatenate([places("slope_change", row), places("knot_offset", row), saturation]))
    return Whitened(slopes, centre, summands, others)


def _modes(centres: list[Centre], whiten: Callable[[np.ndarray], Whitened]) -> list[Whitened]:
    """The distinct ones that matter, the weightiest first."""
    modes: list[Whitened] = []
    centres = sorted(centres, key=lambda centre: -np.nan_to_num(centre.log_mass, nan=-np.inf))
    for point, log_mass in centres:
        matters = not modes or log_mass > centres[0].log_mass - _NEGLIGIBLE_MODE
        if matters and all(mode.distance(point) > _SAME_MODE for mode in modes):
            modes.append(whiten(point))
    return modes

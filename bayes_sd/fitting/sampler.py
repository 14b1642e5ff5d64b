"""NUTS by nutpie in whitened coordinates, going on for longer until the verdict passes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import nutpie
from nutpie.compile_pymc import CompiledPyMCModel

from bayes_sd.fitting.centre import settle
from bayes_sd.fitting.curvature import Curvature
from bayes_sd.fitting.density import Density
from bayes_sd.fitting.diagnostics import judge
from bayes_sd.fitting.kernels import Change
from bayes_sd.fitting.whitening import whiten
from bayes_sd.model.design import Design
from bayes_sd.posterior import Verdict

CHAINS = 4
_UNSOUND_RHAT = 1.05
_STATS = ("diverging", "energy", "logp", "n_steps", "step_size")


class Attempt(NamedTuple):
    thinning: int  # it takes this many draws for each that it keeps
    tune: int
    target_accept: float
    depth: int = 8  # a draw takes fewer than 2^depth gradients


_ATTEMPTS = (Attempt(1, 120, 0.83), Attempt(1, 150, 0.88), Attempt(3, 300, 0.95), Attempt(10, 500, 0.99))
# Past so many parameters, the longer attempts would take hours and gigabytes: an attempt keeps all its
# draws in memory before thinning.
_LARGE, _VERY_LARGE = 1000, 4000
_VERY_LARGE_DEPTH = 5
# With thousands of sweeps, `find_centre` can end many standard deviations from their scales. Draws do not.
_PILOT, _PILOT_DRAWS = Attempt(1, 30, 0.7, _VERY_LARGE_DEPTH), 15


class Sample(NamedTuple):
    points: np.ndarray  # chain × draw × parameter, as `Design.split` divides them
    stats: dict[str, np.ndarray]
    verdict: Verdict


def sample(
    design: Design,
    rng: np.random.Generator,
    *,
    draws: int,
    cores: int | None,
    progress: Callable[[str], None] | None,
) -> Sample:
    say = progress or (lambda message: None)
    say("Preparing the sampler (the first fit on a machine also compiles it)")
    density, centre = Density(design), None
    kept: list[tuple[np.ndarray, dict[str, np.ndarray]]] = []
    attempts, very_large = _affordable(design.size), design.size > _VERY_LARGE
    if very_large:
        say(
            f"These runs need {design.size:,} parameters: expect ten minutes or more, and the checks may fail"
        )
        pilot, _ = run_chains(density, whiten(design, density), rng, _PILOT, draws=_PILOT_DRAWS, cores=cores)
        centre = _centre_of(pilot, design, density)
    for attempt in attempts:
        change = whiten(design, density, centre)
        if attempt.thinning > 1:
            kept.clear()
        kept.append(
            run_chains(
                density, change, rng, attempt, draws=draws, cores=cores, progress_bar=progress is not None
            )
        )
        points = np.concatenate([some for some, _ in kept], axis=1)
        stats = {name: np.concatenate([some[name] for _, some in kept], axis=1) for name in kept[0][1]}
        verdict = judge(points, stats)
        # A very large fit cannot afford the thinned attempts that might bring such chains together.
        if verdict.passed or attempt is attempts[-1] or (very_large and verdict.rhat > _UNSOUND_RHAT):
            break
        say(f"Sampling more, because {verdict.problems[0]}")
        centre = _centre_of(points, design, density)
        # Draws that are only too few are added to. Those that may be wrong are not.
        if verdict.divergences or verdict.rhat > _UNSOUND_RHAT:
            kept.clear()
    return Sample(points, stats, verdict)


def _affordable(size: int) -> list[Attempt]:
    if size > _VERY_LARGE:  # a careful attempt takes shorter steps, which is no use without any thinning
        return [attempt._replace(depth=_VERY_LARGE_DEPTH) for attempt in _ATTEMPTS if attempt.thinning == 1]
    if size > _LARGE:
        return [attempt._replace(thinning=min(attempt.thinning, 3)) for attempt in _ATTEMPTS]
    return list(_ATTEMPTS)


def _centre_of(points: np.ndarray, design: Design, density: Density) -> np.ndarray:
    median = np.median(points, axis=(0, 1)).astype(float)
    return settle(Curvature(design), density, median) if design.size > _VERY_LARGE else median


def run_chains(
    density: Density,
    change: Change,
    rng: np.random.Generator,
    attempt: Attempt,
    *,
    draws: int,
    cores: int | None = None,
    progress_bar: bool = False,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    size, thinning = len(change.centre), attempt.thinning
    # nutpie's holder of two C functions. It needs nothing of PyMC.
    model = CompiledPyMCModel(
        compiled_logp_func=density.functions.whitened,
        compiled_expand_func=density.functions.expand,
        user_data=density.table_with(change),
        shared_data={"kept alive": (density, change)},
        initial_point_func=lambda seed: np.random.default_rng(seed).uniform(-1, 1, size),
        _n_dim=size,
        n_expanded=size,
        _shapes={"point": (size,)},
        shape_info=(["point"], [slice(size)], [(size,)]),
        **{name: {} for name in ("dims", "_coords", "shared_var_keys")},
        logp_func=None,
        expand_func=None,
    )
    trace = nutpie.sample(
        model,
        draws=draws * thinning,
        tune=attempt.tune,
        chains=CHAINS,
        cores=cores,
        seed=int(rng.integers(2**32)),
        target_accept=attempt.target_accept,
        maxdepth=attempt.depth,
        save_warmup=False,
        progress_bar=progress_bar,
        blocking=False,
    )
    try:
        found = trace.wait()
    except KeyboardInterrupt:  # nutpie's blocking call would return the draws so far as if they were all
        trace.cancel()
        raise
    stats = {name: found.sample_stats[name].to_numpy()[:, ::thinning] for name in _STATS}
    # These two are of consecutive draws, kept or not.
    energy = found.sample_stats["energy"].to_numpy()
    stats["energy_change"] = np.diff(energy, prepend=energy[:, :1])[:, ::thinning]
    stats["diverging"] = found.sample_stats["diverging"].to_numpy().reshape(-1, draws, thinning).any(axis=-1)
    return found.posterior["point"].to_numpy()[:, ::thinning].astype(np.float32), stats

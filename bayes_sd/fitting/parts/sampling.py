"""NUTS on each part of a table, with all the other runs as its prior, and the parts as one sample."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from bayes_sd.fitting.density import Density
from bayes_sd.fitting.effort import TARGET_ACCEPT_IN_PARTS, Round
from bayes_sd.fitting.parts.pilot import Pilot
from bayes_sd.fitting.parts.rows import Rows, linked_deployments
from bayes_sd.fitting.parts.schedule import MOST_PASSES, Effort, Schedule
from bayes_sd.fitting.parts.sites import Sites
from bayes_sd.fitting.problem import Problem, pymc_model
from bayes_sd.fitting.sampler import CHAINS, VERY_LARGE, Sample, sample
from bayes_sd.fitting.workers import run_all
from bayes_sd.model.design import Design, build_design
from bayes_sd.model.hierarchy import Hierarchy
from bayes_sd.model.inheritance import Inheritance
from bayes_sd.model.parameters import GRIDS, SAMPLED
from bayes_sd.model.priors import Priors
from bayes_sd.posterior import Verdict


class _Drawn(NamedTuple):
    sample: Sample  # of the grids, thinned to the draws that were asked for
    effects: np.ndarray  # the mean of the population's
    covariance: np.ndarray


def sample_in_parts(
    problem: Problem,
    pilot: Pilot,
    parts: Sequence[np.ndarray],
    rng: np.random.Generator,
    *,
    draws: int,
    cores: int | None,
    rounds: Sequence[Round],
    executor: Executor | None = None,
    progress: Callable[[str], None] | None = None,
) -> Sample:
    """The grids and `effects` of the whole design. A deployment in none of `parts` has the pilot's draws."""
    say, design = progress or (lambda message: None), problem.design
    sites = Sites(pilot, [[pilot.blocks[one] for one in part] for part in parts])
    names, priors = np.array(design.coords["effect"]), _with_fixed_scales(problem.start.priors, pilot)
    sets = dict(zip(design.coords["deployment"], linked_deployments(design)[0], strict=True))
    of_run = np.array([sets.get(setup.deployment.label, -1) for setup in problem.setups])

    designs: dict[int, Design] = {}
    drawn: dict[int, _Drawn] = {}
    found: dict[int, np.ndarray] = {}
    covariances: dict[int, np.ndarray] = {}
    schedule = Schedule([len(part) for part in parts], Effort(draws, rounds))
    for number in range(MOST_PASSES):
        if not (wanted := schedule.wanted):
            break
        how = " again, until they agree and pass their checks" if number else " briefly" * schedule.is_trial
        say(f"Sampling {len(wanted)} of {len(parts)} parts{how}")
        for part in wanted:
            rows = np.flatnonzero(np.isin(of_run, parts[part]))
            cavity = Inheritance(names[sites.touched[part]].tolist(), *sites.cavity(part))
            runs, screened = (table.iloc[rows] for table in (problem.runs, problem.screened))
            setups = [problem.setups[row] for row in rows]
            designs[part] = build_design(runs, setups, screened, Hierarchy(priors), cavity)
        tasks = {
            part: partial(_sample, designs[part], int(rng.integers(2**32)), *wanted[part]) for part in wanted
        }
        drawn |= _run(tasks, schedule.slow, designs[0], executor, cores)
        for part in wanted:
            touched, own = sites.touched[part], designs[part].coords["population"]
            columns = pd.Index(own).get_indexer(names[touched])
            found[part], covariances[part] = _with_the_rest(pilot, sites.mean, touched, columns, drawn[part])
        sites.correct({part: found[part] for part in wanted}, covariances)
        drifts = [sites.drift(part, found[part]) for part in range(len(parts))]
        failed = [part for part, one in drawn.items() if not one.sample.verdict.passed]
        schedule.advance(drifts, {part for part in failed if Rows(designs[part]).size <= VERY_LARGE})
    values = pilot_draws(pilot, sites.mean, rng, draws)
    for part, one in drawn.items():
        _overwrite(values, design, one.sample.values, designs[part])
    return _as_one(values, [one.sample for one in drawn.values()], list(designs.values()), max(drifts))


def pilot_draws(
    pilot: Pilot, mean: np.ndarray, rng: np.random.Generator, draws: int
) -> dict[str, np.ndarray]:
    points = pilot.draws(mean, rng, CHAINS * draws).reshape(CHAINS, draws, -1)
    places = pilot.rows.places | {"effects": np.arange(pilot.rows.effects)}
    return {name: points[..., cells] for name, cells in places.items()}


def _with_fixed_scales(priors: Priors, pilot: Pilot) -> Priors:
    names, fixed = pilot.rows.design.coords["effect"], {}
    for place in np.intersect1d(pilot.rows.scales, pilot.free):
        fixed[names[place]] = {"median": math.exp(pilot.mean[place]), "spread": 0}
    return Priors(priors.entries | fixed)


def _with_the_rest(
    pilot: Pilot, mean: np.ndarray, places: np.ndarray, columns: np.ndarray, drawn: _Drawn
) -> tuple[np.ndarray, np.ndarray]:
    """The moments of the effects at `places`, which the part has in `columns`.

    The whole table reaches some knots that a part does not. Those are at -1, and follow the others.
    """
    known, whole = columns >= 0, pilot.covariance[np.ix_(places, places)]
    columns, before = columns[known], whole[np.ix_(known, known)]
    follows = np.linalg.solve(before, whole[known]).T
    return (
        mean[places] + follows @ (drawn.effects[columns] - mean[places][known]),
        whole + follows @ (drawn.covariance[np.ix_(columns, columns)] - before) @ follows.T,
    )


def _run(
    tasks: Mapping[int, Callable[..., _Drawn]],
    slow: set[int],
    any_design: Design,
    executor: Executor | None,
    cores: int | None,
) -> dict[int, _Drawn]:
    if executor is not None:
        futures = {part: executor.submit(task) for part, task in tasks.items()}
        return {part: future.result() for part, future in futures.items()}
    model = pymc_model(any_design)
    Density(model, model.named_vars, as_built=True)  # compiled once, for all the forked processes
    # A slow part on one core would leave the others idle, so its chains share them all.
    in_turn = {part: task(cores) for part, task in tasks.items() if part in slow}
    together = [part for part in tasks if part not in slow]
    return in_turn | dict(zip(together, run_all([tasks[part] for part in together], cores), strict=True))


def _sample(design: Design, seed: int, draws: int, rounds: Sequence[Round], cores: int | None = 1) -> _Drawn:
    model = pymc_model(design)
    with threadpool_limits(1):
        found = sample(
            model,
            model,
            design,
            np.random.default_rng(seed),
            draws=draws,
            cores=cores,
            rounds=rounds,
            target_accepts=TARGET_ACCEPT_IN_PARTS,
        )
    standard, mix = found.values["population_z"], design.data["population_mix"]
    kept = np.arange(draws) * standard.shape[1] // draws
    return _Drawn(
        found._replace(
            values={name: found.values[name][:, kept] for name in SAMPLED},
            stats={name: values[:, kept] for name, values in found.stats.items()},
        ),
        design.data["population_mean"] + mix @ standard.mean(axis=(0, 1), dtype=float),
        mix @ np.cov(np.concatenate(standard), rowvar=False) @ mix.T,
    )


def _overwrite(
    whole: dict[str, np.ndarray], design: Design, part: dict[str, np.ndarray], own: Design
) -> None:
    """Cells that a part has no run for keep the pilot's draws."""
    for name in SAMPLED:
        if part[name].size:
            places = [list(map(design.coords[dim].index, own.coords[dim])) for dim in GRIDS[name].dims]
            cells: tuple[Any, ...] = (slice(None), slice(None), *np.ix_(*places))
            whole[name][cells] = part[name]


def _as_one(
    values: dict[str, np.ndarray], samples: list[Sample], designs: list[Design], drift: float
) -> Sample:
    """Each figure of the verdict is the worst part's, and so are the sampler's statistics."""
    verdicts = [one.verdict for one in samples]
    verdict = Verdict(
        rhat=max(one.rhat for one in verdicts),
        ess_bulk=min(one.ess_bulk for one in verdicts),
        ess_tail=min(one.ess_tail for one in verdicts),
        divergences=sum(one.divergences for one in verdicts),
        bfmi=min(one.bfmi for one in verdicts),
        drift=drift,
    )
    notes = [note for one in samples for note in one.notes]
    notes += [
        f"The part with {'; '.join(design.coords['deployment'])} failed its checks: "
        f"{'; '.join(one.problems)}."
        for one, design in zip(verdicts, designs, strict=True)
        if not one.passed
    ]
    worst = min(samples, key=lambda one: (one.verdict.passed, one.verdict.ess_bulk))
    return Sample(values, worst.stats, verdict, notes)

"""NUTS by nutpie, as in `pm.sample`, until the verdict passes or cannot."""

import ctypes
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import nutpie
from nutpie.compiled_pyfunc import from_pyfunc
from rich.console import Console
from rich.progress import Progress

from bayes_sd.fitting.diagnostics import judge
from bayes_sd.fitting.effort import EFFORTS, Effort
from bayes_sd.fitting.problem import pymc_model
from bayes_sd.model.design import Design
from bayes_sd.posterior import LEAST_ESS, Verdict

if TYPE_CHECKING:
    import pymc as pm

_STATS = ("energy", "logp", "n_steps", "step_size", "diverging")
_JITTER = 0.5
# Chains that disagree by more than this are not just short.
_HOPELESS_RHAT = 1.1
_USUAL_DRAWS = 1000


type _Draws = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]  # the values and the statistics


class Sample(NamedTuple):
    values: dict[str, np.ndarray]  # chain × draw × the variable's own shape
    stats: dict[str, np.ndarray]
    verdict: Verdict


def sample(
    design: Design,
    model: "pm.Model",
    added: Collection[str] | None,
    rng: np.random.Generator,
    *,
    draws: int,
    efforts: Sequence[Effort] = EFFORTS,
    executor: Executor | None = None,
    progress: Callable[[str], None] | None = None,
) -> Sample:
    """`added` is as `Density` takes it."""
    so_far: list[_Draws] = []
    was_apart = False
    for effort in efforts:
        count, seeds = draws * effort.length, rng.integers(2**32, size=effort.chains).tolist()
        if progress:
            progress(f"Sampling {effort.chains} chains of {count:,}{' more' * bool(so_far)} draws")
        # The standard library's process pool cannot send a model, so a worker builds it where it can.
        run = partial(_chains, design if executor and added is None else model, added, count, effort)
        if executor is None:
            so_far.append(run(effort.chains, seeds[0], shows_progress=bool(progress)))
        else:
            so_far.append(
                _joined([future.result() for future in [executor.submit(run, 1, one) for one in seeds]], 0)
            )
        found = _judged(model, *_joined(so_far, 1), max(draws, _USUAL_DRAWS))
        is_hopeless = effort.chains * draws * sum(one.length for one in efforts) < LEAST_ESS
        is_apart = found.verdict.rhat > _HOPELESS_RHAT
        if found.verdict.passed or is_hopeless or (is_apart and was_apart):
            break
        # Such draws may be biased. One chain may have stuck in a far tail, but twice suggests two modes.
        if found.verdict.divergences or is_apart:
            so_far, was_apart = [], was_apart or is_apart
    return found


def _judged(
    model: "pm.Model", values: dict[str, np.ndarray], stats: dict[str, np.ndarray], most: int
) -> Sample:
    """A long run is thinned, to keep the file small. A divergence counts whether or not its draw is kept."""
    chains, count = stats["diverging"].shape
    every = max(count // most, 1)
    kept = slice(0, count - count % every, every)
    values = {name: some[:, kept] for name, some in values.items()}
    free = [values[rv.name].reshape(chains, count // every, -1) for rv in model.free_RVs]
    diverging = stats["diverging"][:, : kept.stop].reshape(chains, -1, every).any(axis=-1)
    kept_stats = {name: some[:, kept] for name, some in stats.items()} | {"diverging": diverging}
    return Sample(values, kept_stats, judge(np.concatenate(free, axis=-1), stats))


def _joined(parts: list[_Draws], axis: int) -> _Draws:
    """As further chains, or end to end."""
    values, stats = (
        {name: np.concatenate([each[name] for each in some], axis) for name in some[0]}
        for some in zip(*parts, strict=True)
    )
    return values, stats


def _chains(
    model: "pm.Model | Design",
    added: Collection[str] | None,
    draws: int,
    effort: Effort,
    chains: int,
    seed: int,
    *,
    shows_progress: bool = False,
) -> _Draws:
    built = pymc_model(model) if isinstance(model, Design) else model
    # Imported only now, so that a new worker first points PyTensor at our compiled code.
    from bayes_sd.fitting.density import Density

    density = Density(built, added)
    size = len(density.start)

    def make_logp() -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        # Python otherwise builds and discards its state for this thread of nutpie's at every gradient.
        ctypes.pythonapi.PyGILState_Ensure()
        evaluate = density.for_a_chain()

        def logp(point: np.ndarray) -> tuple[float, np.ndarray]:
            found = evaluate(point)
            return float(found[0]), found[1]

        return logp

    def make_record(*_: int) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        evaluate = density.for_a_chain()
        return lambda point: {"values": np.concatenate([point, *evaluate(point)[2:]], None, dtype=np.float32)}

    compiled = from_pyfunc(
        size,
        make_logp,
        make_record,
        [np.dtype("float32")],
        [(size + density.derived_size,)],
        ["values"],
        make_initial_point_fn=lambda seed: (
            density.start + np.random.default_rng(seed).uniform(-_JITTER, _JITTER, size)
        ),
    )
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, disable=not (shows_progress and console.is_terminal)
    ) as bar:
        line = bar.add_task("Sampling", total=chains * (effort.tune + draws))

        def advance(each: list[Any]) -> None:
            bar.update(line, completed=sum(chain.finished_draws for chain in each))

        running = nutpie.sample(
            compiled,
            draws=draws,
            tune=effort.tune,
            chains=chains,
            seed=seed,
            target_accept=effort.target_accept,
            maxdepth=effort.depth,
            save_warmup=False,
            progress_bar=False,
            progress_callback=advance,
            blocking=False,
        )
        try:
            trace = running.wait()
        except BaseException:  # nutpie's blocking call would return the draws so far as if they were all
            running.cancel()
            raise
    stats = {name: trace.sample_stats[name].to_numpy() for name in _STATS}
    return density.by_name(*np.split(trace.posterior["values"].to_numpy(), [size], axis=-1)), stats

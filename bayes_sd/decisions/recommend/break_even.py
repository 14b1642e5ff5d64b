"""The loads between which, and the acceptance above which, speculation lowers the mean latency."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bayes_sd.decisions.judging import Judge
from bayes_sd.law.load import in_flight_at
from bayes_sd.model.setups import Setup
from bayes_sd.prediction.bands import band, without_speculation
from bayes_sd.prediction.caveats import batch_is_beyond
from bayes_sd.prediction.curves import BATCHES, Curve
from bayes_sd.prediction.outcome import Load, Outcome, Predictor, capacity

_ALPHAS = np.linspace(0, 1, 11)


def break_even(judge: Judge, setup: Setup, replicas: int, prob: float) -> dict[str, Any]:
    """Its loads are on all replicas together, and it is for the hard end of any range."""
    assert setup.drafter is not None
    predictor, load = judge.predictor, judge.load([replicas])

    def bounds(draws: np.ndarray) -> dict[str, float]:
        return {part: float(value) for part, value in band(draws, prob).items()}

    found: dict[str, Any] = {"method": setup.drafter.method, "drafter": setup.drafter.name, "k": setup.k}
    kinds = {"rps": judge.open_load(load.amounts)} | ({"concurrency": load} if load.closed else {})
    for unit, kind in kinds.items():
        start, stop = paying_loads(predictor, setup, kind)
        found |= {f"from_{unit}": bounds(start * replicas), unit: bounds(stop * replicas)}
    named = [each for each in (bounds(start)["median"], bounds(stop)["median"]) if 0 < each < math.inf]
    return found | {
        "extrapolates": any(_is_beyond(predictor, setup, kind, each) for each in named[:1]),
        "p_always_pays": float(((start == 0) & np.isinf(stop)).mean()),
        "p_never_pays": float(np.isinf(start).mean()),
        "p_pays_when_idle": float((start == 0).mean()),
        "p_pays": float((_gain(predictor, setup, _without(predictor, setup, load)) > 0).mean()),
        "alpha": bounds(_least_alpha(predictor, setup, load)),
    }


def _is_beyond(predictor: Predictor, setup: Setup, kind: Load, amount: float) -> bool:
    running = _without(predictor, setup, kind._replace(amounts=np.array([amount]))).running
    return batch_is_beyond(predictor.posterior, setup, float(np.median(running)))


def paying_loads(predictor: Predictor, setup: Setup, kind: Load) -> tuple[np.ndarray, np.ndarray]:
    """For each draw, the loads of that kind on one replica at which it starts and stops paying.

    They are 0 and infinity if it pays from idle to capacity, and infinity and 0 if it never does. A mixture
    of experts may start late, since drafts touch more experts than a small batch does.
    """
    on, off = (predictor.curve(side, new_run=False) for side in (setup, without_speculation(setup)))
    if not kind.closed:
        return _paying_rates(on, off, kind)
    ladder = BATCHES / predictor.posterior.measured_range["fill"]
    slow, quick = (
        Outcome(predictor, side, kind._replace(amounts=ladder)).metric("latency") for side in (off, on)
    )
    with np.errstate(invalid="ignore"):
        gain = np.nan_to_num(slow - quick, posinf=1e9, neginf=-1e9)
    return _crossings(gain, np.broadcast_to(ladder[:, None], gain.shape))


def _paying_rates(on: Curve, off: Curve, kind: Load) -> tuple[np.ndarray, np.ndarray]:
    """At equal rates and latencies the batches are equal too, so these are where the two curves cross."""
    most_on, most_off = capacity(on, kind.client_cap), capacity(off, kind.client_cap)
    on, off = on.with_backlog(kind.gaps), off.with_backlog(kind.gaps)
    batches = np.minimum(BATCHES[:, None], np.minimum(np.minimum(on.cap, off.cap), kind.client_cap))

    def rate_at(batch: np.ndarray) -> np.ndarray:
        known = np.clip(batch, 1, BATCHES[-1])
        return np.where(batch == known, in_flight_at(known, kind.gaps) / off.at(known)[0], batch)

    start, stop = map(rate_at, _crossings(off.at(batches)[0] - on.at(batches)[0], batches))
    # Whichever side fills up first loses from there on.
    stop = np.where(most_on < most_off, np.minimum(stop, most_on), np.where(stop < most_off, stop, math.inf))
    return np.where(start < stop, start, math.inf), np.where(start < stop, stop, 0.0)


def _crossings(gain: np.ndarray, loads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where `gain` (loads × draws) first turns positive, and where it last turns negative."""
    pays, draws, top = gain > 0, np.arange(gain.shape[1]), len(gain) - 1

    def between(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
        along = gain[inside, draws] / np.maximum(gain[inside, draws] - gain[outside, draws], 1e-12)
        return loads[inside, draws] + along * (loads[outside, draws] - loads[inside, draws])

    first, last = pays.argmax(axis=0), top - pays[::-1].argmax(axis=0)
    start = np.where(pays[0], 0.0, between(first, np.maximum(first - 1, 0)))
    stop = np.where(pays[-1], math.inf, between(last, np.minimum(last + 1, top)))
    return np.where(pays.any(axis=0), start, math.inf), np.where(pays.any(axis=0), stop, 0.0)


def _without(predictor: Predictor, setup: Setup, load: Load) -> Outcome:
    return predictor.outcome(without_speculation(setup), load, new_run=False)


def _gain(predictor: Predictor, setup: Setup, off: Outcome) -> np.ndarray:
    """For each draw: positive where `setup` is the faster at the one load of `off`."""
    on, load = predictor.curve(setup, new_run=False), off.load
    if load.closed:
        with np.errstate(invalid="ignore", divide="ignore"):
            ratio = off.metric("latency")[0] / Outcome(predictor, on, load).metric("latency")[0]
            return np.log(np.nan_to_num(ratio, nan=1.0).clip(1e-12, 1e12))
    gain = np.log(off.curve.at(off.batch[0])[0] / on.at(off.batch[0])[0])
    # It must keep up too. Where the server cannot without speculation, it need only get more through.
    needed = np.minimum(load.amounts[0], off.capacity)
    spare = np.log(np.maximum(capacity(on, load.client_cap), 1e-12) / np.maximum(needed, 1e-12))
    return np.where(off.overloaded[0], spare, np.minimum(gain, spare))


def _least_alpha(predictor: Predictor, setup: Setup, load: Load) -> np.ndarray:
    """Per-token acceptance, for each draw: infinite if even 1 is too little."""
    off = _without(predictor, setup, load)
    stated = replace(setup, acceptance_length=math.nan, acceptance_by_position="")
    gains = np.array([_gain(predictor, replace(stated, alpha=alpha), off) for alpha in _ALPHAS])
    return _crossings(gains, np.broadcast_to(_ALPHAS[:, None], gains.shape))[0]

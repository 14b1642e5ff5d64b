"""How uneven a case's requests are: as it states, as its workload's runs were, or as real traffic may be."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bayes_sd.cases.similar_runs import is_measured, measured_like
from bayes_sd.law.latency import COSTS, Array
from bayes_sd.law.tails import LEVELS, Spread
from bayes_sd.model.ideal import Ideal
from bayes_sd.model.setups import Setup
from bayes_sd.model.spread import Lengths
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.draws import Draws
from bayes_sd.prediction.lost_hits import lost_share

# A stated spread this near the measured one has its kind of tail too.
_SAME_CV = 0.25
_SAME_HITS = 0.001  # a case's rate is rounded to this
_SIDES = {"input": "prompts", "output": "outputs"}


class Requests(NamedTuple):
    lengths: Lengths
    queued_cv: Array  # of the prompts, as the mean wait for their prefills has it
    costed: Setup  # with the spreads that the fitted costs do not hold already


def unknown_spreads(posterior: Posterior, setup: Setup) -> list[str]:
    """The sides, "input" or "output", whose spread neither the case nor runs at its lengths give."""
    return [
        side
        for side, cv in _stated(setup).items()
        if math.isnan(cv)
        and not (is_measured(record := _like(posterior, setup, side)) and _known(record, side))
    ]


def misses_are_unknown(posterior: Posterior, setup: Setup) -> bool:
    """Whether it has more prefix hits than the runs had, and does not say how they fall on the prompts."""
    return (
        setup.hits > _like(posterior, setup, "input").get("hits", 0.0) + _SAME_HITS
        and not setup.input_tokens_shape
    )


def requests_of(posterior: Posterior, draws: Draws, ideal: Ideal, setup: Setup) -> Requests:
    records, stated = {side: _like(posterior, setup, side) for side in _SIDES}, _stated(setup)
    shapes = {"input": setup.prompt_shape, "output": setup.output_shape}
    prompts, outputs = (
        _spread(posterior, draws, side, stated[side], shapes[side], records[side]) for side in _SIDES
    )
    record = records["input"]
    is_fitted = math.isnan(stated["input"]) and is_measured(record)
    queued_cv = record["input_cv"] if is_fitted else prompts.cv
    guessed = 1.0 * (is_fitted and _known(record, "input") and not record["input_stated"])
    if misses_are_unknown(posterior, setup):
        # Every prompt may be partly cached, or some wholly and the rest not at all. One that misses costs at
        # most what it did in the runs.
        both = [setup, replace(setup, prefix_hit_rate=record.get("hits", 0.0))]
        seconds = np.add(*ideal.at(both, np.ones(2), 1.0))
        left = np.divide(*seconds[:, COSTS.index("c2_prompt")])
        left += lost_share(draws, setup) * (1 - left)
        missed = np.minimum(left, 1.0) ** -draws.uniform("prefix misses")
        # A percentile meets the prompts that miss only if they are common enough.
        shape = [
            prompts.ratio(level)
            * np.where((level.z > 0) & (missed * (1 - level.share) < 1), missed, 1 / missed)
            for level in LEVELS.values()
        ]
        cv, queued_cv = (np.sqrt((1 + each**2) * missed - 1) for each in (prompts.cv, queued_cv))
        # Only the prompts' own part of that spread is a guess.
        guessed = guessed * (prompts.cv / np.maximum(cv, 1e-9)) ** 2
        prompts = Spread(cv, shape=np.array(shape))
    costed = {f"{side}_tokens_sd": _uncosted_sd(setup, side, records[side]) for side in _SIDES}
    return Requests(Lengths(prompts, outputs, guessed), queued_cv, replace(setup, **costed))  # type: ignore[arg-type]


def _like(posterior: Posterior, setup: Setup, side: str) -> dict[str, Any]:
    lengths = {"input": setup.input_tokens, "output": setup.output_tokens}
    return measured_like(posterior, setup.workload, side, lengths)


def _stated(setup: Setup) -> dict[str, float]:
    return {"input": setup.prompt_cv, "output": setup.output_cv}


def _known(record: dict[str, Any], side: str) -> bool:
    """The prompts' spread is guessed from the outputs', so it is known as far as theirs is."""
    return bool(record) and (record[f"{side}_stated"] or not math.isnan(record["output_cv"]))


def _spread(
    posterior: Posterior, draws: Draws, side: str, cv: float, shape: np.ndarray, record: dict[str, Any]
) -> Spread:
    if not np.isnan(shape).all():
        return Spread(cv, shape=shape)
    known, rules = _known(record, side), posterior.rules
    if known and (
        (math.isnan(cv) and is_measured(record)) or math.isclose(cv, record[f"{side}_cv"], rel_tol=_SAME_CV)
    ):
        own = record[f"{side}_cv"]
        scale = 1.0 if math.isnan(cv) or not own else cv / own
        stated = record[f"{side}_shape"] and np.maximum(
            1 + (np.array(record[f"{side}_shape"]) - 1) * scale, 0
        )
        return Spread(own * scale, record["tail"], stated)
    if cv == 0:
        return Spread(cv)
    tail = draws.uniform(f"{_SIDES[side]} tail")
    if not math.isnan(cv):
        luck = np.exp(rules.shape_sd * draws.normal(f"{_SIDES[side]} shape"))
        ratios = np.array([Spread(cv, tail).ratio(level) for level in LEVELS.values()])
        return Spread(cv, shape=np.maximum(1 + (ratios - 1) * luck, 0))
    place = draws.uniform(f"{_SIDES[side]} spread")
    most = rules.most_output_cv if side == "output" else rules.most_real_cv
    real = np.maximum(place - rules.even_share, 0) / (1 - rules.even_share) * most
    if not known:
        return Spread(real, tail)
    # The measured workload at another length, or else real traffic.
    same, own = place < rules.same_workload_share, record[f"{side}_cv"]
    return Spread(
        np.where(same, own, np.maximum(real, own)),
        np.where(same, record["tail"], np.maximum(tail, record["tail"])),
    )


def _uncosted_sd(setup: Setup, side: str, record: dict[str, Any]) -> float:
    """Uneven lengths raise the mean costs. Those fitted to runs that gave no spread hold it already."""
    sd, tokens = getattr(setup, f"{side}_tokens_sd"), getattr(setup, f"{side}_tokens")
    if not _known(record, side):
        return float(sd)
    measured = record[f"{side}_cv"] * tokens
    if record[f"{side}_stated"]:
        return float(measured if math.isnan(sd) else sd)
    return math.sqrt(sd**2 - measured**2) if sd > measured + 1 else math.nan

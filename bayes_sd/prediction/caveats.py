"""What an answer has to say about itself: where it extrapolates, failed checks, and doubtful runs."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from bayes_sd.errors import Assumption, Detail
from bayes_sd.model.findings import OF_A_DEPLOYMENT, Finding
from bayes_sd.model.measured_range import PARTS, bounds_of, doublings_beyond
from bayes_sd.model.setups import Deployment, Setup
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.acceptance_origin import has_own_figures
from bayes_sd.prediction.draws import Draws
from bayes_sd.prediction.feasibility import Feasibility
from bayes_sd.prediction.finding_text import on_one_screen
from bayes_sd.prediction.lengths import misses_are_unknown, unknown_spreads
from bayes_sd.prediction.lost_hits import lost_share
from bayes_sd.servers.refusals import refusal_of_version

# Nearer than this to a measured value is no news.
_DOUBLINGS = 0.25
# Prefix hits that may be lost move the end of a band from this share of them, on average over a few draws.
_LOST_HITS, _FEW_DRAWS = 0.025, 200
_SPREADS = {"input": ("prompts", "--input-tokens-sd"), "output": ("outputs", "--output-tokens-sd")}
_FELT_BY = {"ttft": ("input",), "tpot": ("input",), "latency": ("input", "output")}
_EXPLANATIONS = {
    "model": "the model was never measured",
    "hardware": "the hardware was never measured",
    "precision": "the precision was never measured",
    "gpus": "that number of GPUs was never measured",
    "engine": "the engine or its version was never measured",
    "version": "the deployment was measured, but not with this engine or version",
    "variant": "the deployment was measured, but not with these settings",
    "size": "the model was never measured at this size",
    "deployment": "the model was never measured on this hardware, with this precision, engine and GPU count",
    "drafter": "the drafter was never measured on this deployment",
    "baseline": "the deployment was never measured without speculation",
    "acceptance": "acceptance was never measured for this drafter and workload (give --alpha if you know it)",
    "batch": "the batch is outside the measured range",
    "k": "k is outside the measured range",
    "input_tokens": "the prompt length is outside the measured range",
    "output_tokens": "the output length is outside the measured range",
}


def extrapolations(posterior: Posterior, setup: Setup, batch: float = math.nan) -> list[str]:
    """In what a case lies beyond the runs. `batch` is its median running batch, if it has a load."""
    measured_range, target = posterior.measured_range, setup.deployment
    found = []
    if target.label not in measured_range["deployments"]:
        measured = measured_range["deployments"].values()
        found = [
            part for part in PARTS if getattr(target, part) not in ("", *(other[part] for other in measured))
        ] or _unmeasured_combination(target, list(measured))
    elif setup.drafter is None and target.label not in measured_range["without_speculation"]:
        found.append("baseline")
    if setup.drafter and setup.drafter.label not in measured_range["ranges"]:
        found.append("drafter")
    if setup.stated_survival() is None and setup.acceptance_group not in posterior.labels(
        "acceptance_logit", "workload"
    ):
        found.append("acceptance")
    if batch_is_beyond(posterior, setup, batch):
        found.append("batch")
    if setup.drafter and doublings_beyond(measured_range, setup, "k"):
        found.append("k")
    return found + [
        length
        for length in ("input_tokens", "output_tokens")
        if abs(doublings_beyond(measured_range, setup, length)) > _DOUBLINGS
    ]


def has_own_acceptance(posterior: Posterior, setup: Setup) -> bool:
    """Whether the question, the runs or a publication gives figures for this very drafter."""
    assert setup.drafter is not None
    return setup.stated_survival() is not None or has_own_figures(posterior, setup.drafter)


def _unmeasured_combination(target: Deployment, measured: list[dict[str, Any]]) -> list[str]:
    """Each part was measured somewhere. This says how near the runs came to the whole."""
    if not (engines := _engines_of(target, measured)):
        return ["deployment"]
    if target.engine not in engines:
        return ["version"]
    return ["size" if target.resized else "variant"]


def _engines_of(target: Deployment, measured: Iterable[dict[str, Any]]) -> set[str]:
    """Those with which the rest of the deployment was measured."""
    return {
        one["engine"] for one in measured if all(one[part] == getattr(target, part) for part in PARTS[:-1])
    }


def batch_is_beyond(posterior: Posterior, setup: Setup, batch: float) -> bool:
    low, high = bounds_of(posterior.measured_range, setup, "batch")
    return batch > high * 2**_DOUBLINGS or max(batch, 1) < low / 2


def caveats(
    posterior: Posterior,
    extrapolated: Iterable[Iterable[str]] = (),
    *,
    noun: str = "case",
    about: Iterable[Setup] | None = None,
) -> list[str]:
    """Sentences for the user, from the `extrapolations` of each case.

    `about` are the setups that the answer weighed. Without it, it rests on all of the runs.
    """
    messages = [] if posterior.verdict.passed else [str(posterior.verdict)]
    about = None if about is None else list(about)
    if posterior.findings and len(posterior.runs):
        messages += on_one_screen(_findings_behind(posterior, about), posterior.runs.source.tolist())
    cases = list(extrapolated)
    for name, count in Counter(name for case in cases for name in case).items():
        which = f" for {count:,} of {len(cases):,} {noun}s" if len(cases) > 1 else ""
        text = f"Extrapolating{which}: {_EXPLANATIONS[name]}. The band is wider for it."
        if name == "version":
            measured, targets = (
                posterior.measured_range["deployments"].values(),
                {one.deployment for one in about or ()},
            )
            if engines := sorted({one for target in targets for one in _engines_of(target, measured) if one}):
                text += f" If you run {' or '.join(engines)}, say so with --engine."
        # The others are in an answer's basis. These two have an option that lifts them.
        is_assumed = name == "acceptance" or (name == "version" and len(posterior.runs))
        messages.append(Assumption(text) if is_assumed else Detail(text))
    return messages


def _findings_behind(posterior: Posterior, about: Iterable[Setup] | None) -> list[Finding]:
    """An answer for a deployment that was never measured is inferred from all those that were."""
    if about is None:
        return posterior.findings
    labels, measured = (
        {setup.deployment.label for setup in about},
        posterior.measured_range["deployments"].keys(),
    )
    is_inferred = not labels <= measured
    return [
        one
        for one in posterior.findings
        if one.deployment in labels or (is_inferred and one.cause in OF_A_DEPLOYMENT)
    ]


def spread_warnings(posterior: Posterior, setups: Iterable[Setup], metrics: Iterable[str]) -> list[str]:
    """What to give, where a percentile hangs on a spread of lengths that nothing states."""
    felt = {side for metric in metrics if "_p" in metric for side in _FELT_BY[metric.partition("_p")[0]]}
    setups = list(setups) if felt else []
    found: list[str] = []
    if any(misses_are_unknown(posterior, setup) for setup in setups):
        # The spread of whole prompts would not settle this.
        felt -= {"input"}
        found.append(
            Assumption(
                "Percentiles assume that some prompts may miss the prefix cache wholly. If every prompt has "
                "the same share cached, give --input-tokens-shape '1 1 1 1' (the uncached part's p50, p90, "
                "p95 and p99 over its mean), or a --trace with cached_tokens."
            )
        )
    if not (
        unknown := sorted({side for setup in setups for side in unknown_spreads(posterior, setup)} & felt)
    ):
        return found
    lengths, options = (" and ".join(_SPREADS[side][part] for side in unknown) for part in (0, 1))
    return [
        *found,
        Assumption(
            f"How much {lengths} vary in length is not known, so percentiles allow for anything from even "
            f"lengths to chat's. Give {options}, or a log of requests with --trace, to narrow them."
        ),
    ]


def drafter_warnings(posterior: Posterior, setup: Setup) -> list[str]:
    return _misuse(posterior, setup) + hits_at_risk(posterior, setup)


def hits_at_risk(posterior: Posterior, setup: Setup) -> list[str]:
    if not (setup.drafter and setup.hits):
        return []
    if lost_share(Draws(posterior, _FEW_DRAWS), setup).mean() < _LOST_HITS:
        return []
    return [
        Assumption(
            f"With {setup.drafter.title} the cache holds far fewer requests, so prefixes that fitted may be "
            "evicted. The figures allow for losing most of the prefix hits. To settle it, measure that "
            "drafter and k with your own prompts."
        )
    ]


def _misuse(posterior: Posterior, setup: Setup) -> list[str]:
    """Where a drafter that no run had is used otherwise than its entry says."""
    drafter = setup.drafter
    if drafter is None or (len(posterior.runs) and drafter.label in posterior.measured_range["ranges"]):
        return []
    entry = drafter.entry or posterior.catalogue.drafter(drafter.name)
    if entry is None or drafter.traits.whole_model:
        return []
    if drafter.entry is None:
        return [f"The catalogue has {entry.name} for the method {entry.method}, not {drafter.method}."]
    found = []
    if not entry.native and entry not in posterior.catalogue.drafters_for(setup.checkpoint):
        found.append(
            f"{entry.name} was trained for {' and '.join(entry.targets)}. With {setup.checkpoint} it may be "
            "accepted far less often, or not load."
        )
    if entry.max_k and setup.k > entry.max_k:
        found.append(
            f"{entry.title} was made for k up to {entry.max_k}; more may gain nothing, or not start."
        )
    return found


def start_warnings(feasibility: Feasibility, setup: Setup) -> list[str]:
    """That the server would not start or take the requests, or might not."""
    found = feasibility.refusal(setup) or feasibility.risk(setup)
    if not found and setup.server.version and not feasibility.served_tokens(setup):
        found = refusal_of_version(setup.server, setup.server.version)
    if found is None:
        return []
    return [
        found.reason + ("; give more --gpus" if found.cause == "memory" else "; such a server cannot be run")
    ]

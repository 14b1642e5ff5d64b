"""What there is to choose from: deployments × drafters × k, and the demand that they have to serve."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.cases.filling import STATED_ACCEPTANCE
from bayes_sd.cases.similar_runs import spelling
from bayes_sd.cases.table import case_columns, complete_cases, values_of
from bayes_sd.decisions.drafters import drafters_to_try
from bayes_sd.decisions.launching import Launcher
from bayes_sd.decisions.ranges import bounds, whole_numbers
from bayes_sd.errors import Detail, InputError
from bayes_sd.law.load import variability
from bayes_sd.model.measured_range import SPEED_SETTINGS
from bayes_sd.model.setups import Setup
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.feasibility import Feasibility
from bayes_sd.prediction.long_requests import Rejected, lengths_by_spread, rejected_by
from bayes_sd.prediction.traced import Traced
from bayes_sd.runs.columns import REQUEST_COLUMNS, canonical_value
from bayes_sd.runs.load_profile import Profile
from bayes_sd.runs.precision import precision_in_name
from bayes_sd.servers.refusals import Refusal

MAX_SETUPS, MAX_GPUS = 2_000, 1024
_SEARCHED = ("hardware", "gpus", "precision", "engine", *SPEED_SETTINGS, "method", "drafter", "k")
_USUAL_GPUS = (1, 2, 4, 8)
type _Measured = list[dict[str, Any]]  # deployments, as a fit's `measured_range` has them


class Demand(NamedTuple):
    """The load on all replicas together, in requests/s or, if `closed`, in flight."""

    low: float
    high: float
    closed: bool
    gaps: float
    client_cap: float
    alpha: tuple[float, float] | None  # if acceptance is a range
    profile: Profile | None = None  # of a trace that is not steady, whose peak rate the load then is
    rejected: Rejected = Rejected()


@dataclass(frozen=True)
class Candidates:
    """A row of `cases` for each of `setups`, at the highest load and the lowest acceptance."""

    cases: pd.DataFrame
    setups: list[Setup]
    demand: Demand
    warnings: list[str]
    # Why each deployment that was left out whole is not among them.
    refusals: list[Refusal]
    refused: list[Setup]


# Gives the setup of each case, or None where it would not start.
type Starting = Callable[[pd.DataFrame], list[Setup | None]]


def find_candidates(
    posterior: Posterior,
    asked: Traced,
    launcher: Launcher,
    more_layouts: Callable[[pd.DataFrame, Demand, Starting], pd.DataFrame],
) -> Candidates:
    """Every way to serve one model that vLLM would start, with room for the longest requests."""
    columns = asked.columns
    known, searched = case_columns(posterior), (*_SEARCHED, *posterior.by)
    if unknown := [name for name in columns if name not in known]:
        raise InputError(f"{unknown[0]} is neither an option nor a case column ({', '.join(known)})")
    given = {name: value for name, value in columns.items() if value is not None}
    examples = {"rps": "8..12", "concurrency": "8..16", "alpha": "0.6..0.8"}
    ranges = {name: bounds(given[name], name, text) for name, text in examples.items() if name in given}
    if not ranges.keys() & {"rps", "concurrency"}:
        raise InputError("say what the load is: --rps for a request rate, or --concurrency for a closed loop")
    for name, (low, high) in ranges.items():
        if name != "alpha" and low <= 0:
            raise InputError(f"{name} must be above 0, not {low:g}")
        if name == "alpha" and not 0 <= low <= high <= 1:
            raise InputError("alpha must be from 0 to 1. Divide a percentage by 100")
        given[name] = low if name == "alpha" else high
    lists = {name: values_of(given.pop(name)) for name in searched if name in given}
    fixed = {name: _single(name, value) for name, value in given.items()}

    messages: list[str] = []
    cases = _cases(posterior, fixed, lists, messages)
    first = cases.iloc[0]
    closed = first.arrivals == "closed"
    if (amount := "concurrency" if closed else "rps") not in ranges:
        raise InputError(f"{first.arrivals} arrivals need --{amount}")
    alpha = ranges.get("alpha")
    lengths = asked.trace.request_tokens if asked.trace else lengths_by_spread(first, fixed)
    if "max_model_len" not in fixed:  # the runs' own limit is taken over only if it holds these requests
        cases = cases.assign(max_model_len=cases.max_model_len.where(cases.max_model_len >= lengths.max()))
    setups = posterior.setups(cases)
    served = max(map(Feasibility(posterior).served_tokens, setups))
    rejected = rejected_by(setups[0], lengths, served, are_counted=asked.trace is not None)
    longest = np.max(lengths, where=lengths <= rejected.limit, initial=setups[0].request_tokens)
    demand = Demand(
        *ranges[amount],
        closed=closed,
        gaps=float(variability(np.array(first.arrivals), np.array(first.burstiness))),
        client_cap=first.concurrency if not closed and first.concurrency > 0 else math.inf,
        alpha=alpha if alpha and alpha[0] < alpha[1] else None,
        profile=asked.profile,
        rejected=rejected,
    )

    def with_room(setups: list[Setup]) -> list[Setup]:
        return (
            [replace(each, longest_request=float(longest)) for each in setups] if len(lengths) > 1 else setups
        )

    def starting(cases: pd.DataFrame) -> list[Setup | None]:
        return [None if _refusal(launcher, each) else each for each in with_room(posterior.setups(cases))]

    if len(more := more_layouts(cases, demand, starting)):
        cases = pd.concat([cases, more.astype(cases.dtypes)])
        setups = posterior.setups(cases)
        is_new = (
            ~pd.Series([(each.deployment, each.drafter, each.k) for each in setups]).duplicated().to_numpy()
        )
        cases, setups = cases[is_new], list(itertools.compress(setups, is_new))
    setups = with_room(setups)
    refusals = [_refusal(launcher, setup) for setup in setups]
    kept = [row for row, refusal in enumerate(refusals) if refusal is None]
    whole = {each.deployment: why for each, why in zip(setups, refusals, strict=True) if why and not each.k}
    others = [why for each, why in zip(setups, refusals, strict=True) if why and each.deployment not in whole]
    messages = list(map(Detail, messages + _left_out([*whole.values(), *others])))
    if len({(setups[row].deployment.precision, setups[row].server.fp8_cache) for row in kept}) > 1:
        messages.append("The candidates differ in precision. What that does to quality is not weighed here.")
    cases = cases.iloc[kept].reset_index(drop=True)
    refused = [setup for setup in setups if setup.deployment in whole]
    return Candidates(cases, [setups[row] for row in kept], demand, messages, list(whole.values()), refused)


def _refusal(launcher: Launcher, setup: Setup) -> Refusal | None:
    if (found := launcher.refusal(setup)) or setup.longest_request <= setup.request_tokens:
        return found
    return launcher.refusal(replace(setup, input_tokens=setup.longest_request - setup.output_tokens))


def _left_out(refusals: list[Refusal]) -> list[str]:
    """A sentence for each reason, with all the servers that it holds for."""
    places: dict[tuple[str, str], dict[str, None]] = {}
    for _, reason, place in refusals:
        before, _, after = reason.rpartition(place) if place else (reason, "", "")
        places.setdefault((before, after), {})[place] = None
    return [f"Left out: {before}{', '.join(named)}{after}." for (before, after), named in places.items()]


def _single(name: str, value: Any) -> Any:
    values = values_of(value)
    if name == "acceptance_by_position" and not any(isinstance(item, str) for item in values):
        return " ".join(map(str, values))
    if len(values) != 1:
        raise InputError(f"give one value for {name}; the choice is over {', '.join(_SEARCHED)} and replicas")
    return values[0]


def _cases(
    posterior: Posterior, fixed: dict[str, Any], lists: dict[str, list[Any]], messages: list[str]
) -> pd.DataFrame:
    if empty := [name for name, values in lists.items() if not values]:
        raise InputError(f"{empty[0]} is an empty list")
    measured = list(posterior.measured_range["deployments"].values())
    if len(models := _values(measured, "model")) > 1 and "model" not in fixed:
        raise InputError(f"say which model you mean, with --model. The fit has {', '.join(models)}")
    model = str(fixed.get("model", models[0]))
    deployments = _deployments(posterior, measured, model, lists)
    drafters = drafters_to_try(posterior, fixed | {"model": model}, lists, messages)
    if (count := len(deployments) * (1 + sum(len(ks) for _, ks in drafters))) > MAX_SETUPS:
        raise InputError(
            f"{count:,} combinations of deployment, drafter and k are past the limit of {MAX_SETUPS:,}"
        )

    # Each drafter is completed once, at a k that no run has, so that every k gets the same acceptance.
    unmeasured_k = int(posterior.measured_range["ranges"]["*"]["k"][1]) + 1
    speculation = [
        (drafter | {"k": ks[-1] if fixed.keys() & STATED_ACCEPTANCE else unmeasured_k}, ks)
        for drafter, ks in drafters
    ] + [({"method": "none", "k": 0}, [0])]
    rows = pd.DataFrame(
        [target | choice for target in deployments for choice, _ in speculation], dtype=object
    )
    rows.index += 1
    # All candidates serve the same requests, whatever each deployment was measured with. They are taken
    # from a deployment and a drafter that come first by name, and not by the order of the user's lists.
    names = [(row["k"] == 0, str(row)) for row in rows.to_dict("records")]
    leading = names.index(min(names))
    requests = complete_cases(posterior, rows.iloc[[leading]], fixed).iloc[0][list(REQUEST_COLUMNS)]
    cases = complete_cases(posterior, rows, fixed | requests.dropna().to_dict()).assign(**requests)
    ks = [ks for _, ks in speculation] * len(deployments)
    cases = cases.iloc[np.repeat(np.arange(len(cases)), list(map(len, ks)))]
    return cases.assign(k=np.concatenate(ks).astype(float)).drop_duplicates(list(case_columns(posterior)))


def _model_key(posterior: Posterior, model: str) -> str:
    return spelling(posterior.catalogue, "model", model)


def _values(deployments: _Measured, column: str) -> list[Any]:
    return sorted({each[column] for each in deployments})


def _having(deployments: _Measured, column: str, values: Iterable[Any]) -> _Measured:
    wanted = {str(value).lower() for value in values}
    return [each for each in deployments if str(each[column]).lower() in wanted]


def _narrowed(deployments: _Measured, column: str, values: Iterable[Any]) -> _Measured:
    return _having(deployments, column, values) or deployments


def _deployments(
    posterior: Posterior, measured: _Measured, model: str, lists: dict[str, list[Any]]
) -> list[dict[str, Any]]:
    """What is named, and otherwise what was measured. The precision is never guessed among several."""
    counts = whole_numbers(lists["gpus"], "gpus", 1, MAX_GPUS) if "gpus" in lists else []
    own = _having(measured, "model", [_model_key(posterior, model)])
    # Other people's runs say nothing of the user's GPU count, engine or settings.
    has_runs = not posterior.runs.empty
    found = []
    for precision in lists.get("precision", [None]):
        named = canonical_value("precision", str(precision or precision_in_name(model)))
        alike = _narrowed(_narrowed(own or measured, "precision", [named]), "engine", lists.get("engine", []))
        for hardware in lists.get("hardware") or _values(_narrowed(alike, "gpus", counts), "hardware"):
            name = spelling(posterior.catalogue, "hardware", str(hardware))
            here = _having(alike, "hardware", [name]) if own and has_runs else []
            usual = _values(here, "gpus")
            if not usual and has_runs and len(_values(measured, "gpus")) == 1:
                usual = _values(measured, "gpus")
            for gpus in counts or usual or (_USUAL_GPUS if posterior.catalogue.gpu(name) else [1]):
                for engine in (
                    lists.get("engine") or _values(_narrowed(here, "gpus", [gpus]), "engine") or [None]
                ):
                    place = {"hardware": hardware, "gpus": gpus, "precision": precision, "engine": engine}
                    seen = _narrowed(_having(here, "gpus", [gpus]), "engine", [engine])
                    found += [place | variant for variant in _variants(posterior, seen, lists, gpus)]
                if len(found) > MAX_SETUPS:
                    raise InputError(f"the deployments to try are past the limit of {MAX_SETUPS:,}")
    if not found:
        raise InputError(
            "pipeline_parallel and data_parallel must divide gpus, the product of all parallel sizes"
        )
    return found


def _variants(
    posterior: Posterior, seen: _Measured, lists: dict[str, list[Any]], gpus: int
) -> list[dict[str, Any]]:
    """Every combination of the settings that are named, with each measured combination of the others."""
    columns = (*SPEED_SETTINGS, *posterior.by)
    named = {name: lists[name] for name in columns if name in lists}
    if "pipeline_parallel" in named:
        stages = whole_numbers(named["pipeline_parallel"], "pipeline_parallel", 1, MAX_GPUS)
        named["pipeline_parallel"] = [count for count in stages if gpus % count == 0]
    if "data_parallel" in named:
        ranks = whole_numbers(named["data_parallel"], "data_parallel", 1, MAX_GPUS)
        named["data_parallel"] = [count for count in ranks if gpus % count == 0]
    if math.prod(map(len, named.values())) > MAX_SETUPS:
        raise InputError(f"the settings to try are past the limit of {MAX_SETUPS:,}")
    others = [name for name in columns if name not in named]
    measured = dict.fromkeys(tuple(each.get(name) or None for name in others) for each in seen or [{}])
    return [
        dict(zip((*others, *named), (*variant, *values), strict=True))
        for variant in measured
        for values in itertools.product(*named.values())
    ]

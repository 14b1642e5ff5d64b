"""The report's question, in words and as the command that asks it again."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from bayes_sd.cases.table import values_of
from bayes_sd.decisions import sentences
from bayes_sd.decisions.question import Question
from bayes_sd.decisions.sentences import currency, money
from bayes_sd.decisions.slo import SLO, parse_slos
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.bands import TOKEN_COST
from bayes_sd.reporting.wording import as_option, describe, metric_name, short_name

_RANGES = ("rps", "concurrency", "alpha")
_FLAGS = ("schedule", "disaggregate")
_REQUESTS = ("workload", "input_tokens", "output_tokens", "arrivals")


def in_words(question: Question, top: pd.Series) -> str:
    least = "most cheaply" if question.price is not None else "on the fewest GPUs"
    if top.ranked_by == TOKEN_COST or not question.has_load:
        least = "with the cheapest tokens"
    load = f" at {sentences.load(question.judge.demand)}" if question.has_load else ""
    promise = f"with {' and '.join(map(limit, question.slos))}" if question.slos else "and keeps up"
    return (
        f"Which setup serves {short_name(top.model)} {least}{load} ({describe(top, _REQUESTS)}), {promise}, "
        f"at {sentences.percent(question.confidence)} confidence?"
    )


def limit(slo: SLO) -> str:
    return f"{metric_name(slo.metric)} under {sentences.seconds(slo.seconds)}"


def command(posterior: Posterior, options: Mapping[str, Any], *, has_trace: bool) -> str:
    """Files get stand-in names, since their paths would mean nothing to the reader."""
    words = ["bayes-sd", "recommend", "reference" if posterior.runs.empty else "fit.nc"]
    for name, value in options.items():
        if name in _FLAGS:
            words += [f"--{name}"] * bool(value)
        for text in _typed(name, value):
            words += as_option(name, text, posterior.by)
    return shlex.join(words + ["--trace", "TRACE"] * has_trace)


def _typed(name: str, value: Any) -> Iterator[str]:
    """What follows the option, each time that it is given."""
    texts = [f"{each:.12g}" if isinstance(each, float) else str(each) for each in values_of(value)]
    if name == "slo":
        yield from map(str, parse_slos(value))
    elif isinstance(value, Mapping):
        yield ",".join(f"{key}={each}" for key, each in value.items())
    elif name not in _FLAGS:
        yield (".." if name in _RANGES else " " if name == "acceptance_by_position" else ",").join(texts)


def prices(question: Question) -> str:
    if question.price is None:
        return "No prices were given, so GPUs are counted."
    each = dict(
        zip(question.candidates.cases.hardware, question.replica_costs / question.replica_gpus, strict=True)
    )
    sign = currency(question.price)
    listed = ", ".join(f"{name} {money(price, sign)}" for name, price in each.items())
    is_assumed = sign not in str(question.price)
    return f"A GPU-hour costs: {listed}." + " Prices without a sign are taken to be US dollars." * is_assumed

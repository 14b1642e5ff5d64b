"""A schedule of k by batch size in words, or why there is none."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from bayes_sd.decisions.emitting import own_engine
from bayes_sd.decisions.launching import Launcher
from bayes_sd.decisions.question import Question
from bayes_sd.decisions.sentences import chance, promise, seconds
from bayes_sd.deploy.vllm_command import Tier
from bayes_sd.model.setups import Setup
from bayes_sd.prediction.caveats import extrapolations
from bayes_sd.servers.versions import SCHEDULES_FROM, SCHEDULES_SLOW_UNTIL


def obstacle(setup: Setup | None, launcher: Launcher) -> str:
    """Blank if the best candidate with a drafter, `setup`, can be started with one."""
    if setup is None:
        return "no candidate on these servers has a drafter"
    if own_engine(setup.server) != "vllm":
        return "only vLLM takes one"
    if (version := launcher.version(setup)) < SCHEDULES_FROM:
        return (
            f"vLLM {version[0]}.{version[1]} takes none: they came in 0.24. "
            "If you run a newer one, give --vllm-version"
        )
    return "vLLM drops it under data parallelism, and runs one k" if setup.server.data_parallel > 1 else ""


def warnings(setup: Setup, tiers: Sequence[Tier], question: Question) -> list[str]:
    found = []
    if len(tiers) > 1 and question.launcher.version(setup) <= SCHEDULES_SLOW_UNTIL:
        found.append(
            "In vLLM 0.24 to 0.33, a schedule makes the older model runner drop to piecewise CUDA graphs. "
            "That slows every tier and is not in these figures: measure it before you rely on it."
        )
    if "batch" in extrapolations(question.posterior, setup, tiers[-1][1]):
        found.append("The schedule reaches past the largest measured batch, where its tiers are less sure.")
    return found


def in_words(found: dict[str, Any], top: pd.Series, question: Question) -> str:
    if len(found["tiers"]) == 1:
        return (
            f"A schedule is not worth it: k = {found['tiers'][0][2]} is about the best at every batch size."
        )
    tiers = ", ".join(f"k = {k} for {first} to {last}" for first, last, k in found["tiers"])
    return (
        f"By batch size: {tiers}."
        + ("" if all(k for _, _, k in found["tiers"]) else " A k = 0 tier still pays for the drafter.")
        + f" At this load the schedule's mean latency is {seconds(found['latency_s']['median'])}, against "
        f"{seconds(top.latency_s_median)} above, "
        f"and its chance of {promise(question.slos)} is {chance(found['p_slo'])}"
        + (", which is too little." if found["p_slo"] < question.confidence else ".")
    )

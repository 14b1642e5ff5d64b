"""The commands that make the benchmarks which `next` chose."""

import math
import shlex
from pathlib import Path

import numpy as np
import pandas as pd

from bayes_sd.decisions.question import Question
from bayes_sd.model.setups import Setup

PROMPTS_PLACEHOLDER = "YOUR_PROMPTS.txt"
_URL, _OUTPUT = "http://127.0.0.1:8000", "next-runs.csv"
_USUAL_DURATION = 60  # that of `measure`


def servers_table(
    question: Question,
    chosen: list[int],
    runs: pd.DataFrame,
    prompts: str | Path | None,
    duration: float,
    messages: list[str],
) -> pd.DataFrame:
    found = question.candidates
    # `measure` reads vLLM's own metrics, and would put another engine's label on vLLM's times.
    own = [index for index in chosen if found.setups[index].server.family == "vllm"]
    if len(own) < len(chosen):
        messages.append(
            "`bayes-sd measure` works only with vLLM. On another engine, run these loads with its own "
            "benchmark tool, and give that tool's files to `fit`."
        )
    if prompts is None and any(found.setups[index].stated_survival() is None for index in own):
        prompts = PROMPTS_PLACEHOLDER
        messages.append(
            f"Acceptance depends on the text: replace {prompts} in the commands with a file of your own "
            "prompts, or name it with --prompts."
        )
    rows = []
    for number, index in enumerate(chosen, start=1):
        case, setup = found.cases.loc[index], found.setups[index]
        measure = _measure_command(case, setup, runs[runs.server == number], prompts, duration)
        serve = question.launcher.command(setup)
        rows.append(
            (number, case.hardware, setup.server.replica_gpus, serve, measure if index in own else "")
        )
    return pd.DataFrame(rows, columns=["server", "hardware", "gpus", "serve_command", "measure_command"])


def _measure_command(
    case: pd.Series, setup: Setup, runs: pd.DataFrame, prompts: str | Path | None, duration: float
) -> str:
    """It labels the runs as the fit does, so that they count for this deployment."""
    labels = {"hardware": case.hardware, "gpus": setup.deployment.gpus}
    labels |= {"precision": case.precision, "engine": case.engine}
    labels |= dict(setup.deployment.variant + setup.deployment.workers)
    if setup.drafter:
        labels |= {"method": case.method, "drafter": case.drafter}
    if prompts:
        labels["workload"] = case.workload
    words = ["bayes-sd", "measure", _URL, "-o", _OUTPUT]
    for name, value in labels.items():
        if value != "":
            words += ["--set", f"{name}={value}"]
    words += ["--prompts", str(prompts)] if prompts else ["--input-tokens", str(math.ceil(case.input_tokens))]
    words += ["--output-tokens", str(math.ceil(case.output_tokens))]
    for name in ("concurrency", "rps"):
        if amounts := sorted(runs[name].dropna()):
            words += [
                f"--{name}",
                ",".join(np.format_float_positional(amount, trim="-") for amount in amounts),
            ]
    if duration != _USUAL_DURATION:
        words += ["--duration", f"{duration:g}"]
    return shlex.join(words)


def unlabelled(cases: pd.DataFrame, servers: pd.DataFrame) -> list[str]:
    """`measure` fills these columns in, and a blank in the earlier runs would keep the two apart."""
    columns = (
        ["engine", "workload"] if servers.measure_command.str.contains(" --prompts ").any() else ["engine"]
    )
    return [
        f"Your runs name no {name}, and the new ones will. For them to count together, fit them all with "
        f"--set {name}=NAME."
        for name in columns
        if (cases[name] == "").any()
    ]

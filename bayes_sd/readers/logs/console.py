"""The result that `vllm bench serve`, `benchmark_serving.py` and SGLang's benchmark print."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from bayes_sd.readers.logs.shell_lines import ANY_FLAGS, Command
from bayes_sd.readers.records import Record, ToolRun, known
from bayes_sd.readers.tools import random_lengths, sglang, vllm
from bayes_sd.runs.columns import snake_case

HEADING = "Serving Benchmark Result"
# A printed label -> its key in the tool's JSON, whose reader then does the rest.
_KEYS = {
    "Successful requests": "completed",
    "Failed requests": "failed",
    "Benchmark duration (s)": "duration",
    "Total input tokens": "total_input_tokens",
    "Total generated tokens": "total_output_tokens",
    "Maximum request concurrency": "max_concurrency",
    "Max request concurrency": "max_concurrency",
    "Request rate configured (RPS)": "request_rate",
    "Traffic request rate": "request_rate",
    "Burstiness factor": "burstiness",
    "Traffic ramp-up strategy": "ramp_up_strategy",
    "Peak concurrent requests": "max_concurrent_requests",
    "Acceptance length": "spec_decode_acceptance_length",
    "Drafts": "spec_decode_num_drafts",
    "Draft tokens": "spec_decode_draft_tokens",
    "Accepted tokens": "spec_decode_accepted_tokens",
    "Accept length": "accept_length",
    "Backend": "backend",
}
# Those that a benchmark prints as it starts.
LOAD_LABELS = ("Traffic request rate", "Burstiness factor", "Maximum request concurrency", "Traffic ramp-up")
_FIELD = re.compile(
    rf"(?<!\w)(?:({'|'.join(map(re.escape, _KEYS))})|Position (\d\d?)"
    r"|(Mean|Median|P\d\d) (TTFT|TPOT|ITL|E2EL|E2E Latency|Latency) ?\((m?s)\)):\s+(not set|\S+)"
    r"(?: \([\w ]+\))?[\s|]*$"
)
# The arguments that may set the load.
_LOAD = {"request_rate", "max_concurrency", ANY_FLAGS}
DATA_SET_ARGUMENTS = ("dataset_name", "dataset_path", "hf_name", "hf_subset", "spec_bench_category")
_POSITIONS = "spec_decode_per_position_acceptance_rates"
# Figures are printed with two decimals.
_ROUNDING = 0.0051
# With every request sent at once, at least this share of them is in flight on average.
_WAVE_IN_FLIGHT = 0.2
# GPUStack's runner stops at this many requests in flight, as the GuideLLM inside it does.
_RUNNER_CAP = 512
# A run cannot complete requests faster than they were offered, rounding apart.
_ABOVE_OFFERED = 1.05
# TTFT and TPOT that add up to a latency further off than this were not timed by the token.
_TIMES_DISAGREE = 1.25
# A random data set's mean prompt is within this ratio of the length asked for.
_SAME_PROMPTS = 1.25
# An older result does not count its failures. It must have completed this share of a command's prompts.
_LEAST_COMPLETED = 0.5


def read_field(line: str, fields: dict[str, Any]) -> bool:
    """Add what a line gives, behind any prefix. Returns whether it gave anything."""
    found = _FIELD.search(line)
    if found is None:
        return False
    label, position, statistic, metric, unit, value = found.groups()
    value = None if value in ("None", "not set", "N/A") else value
    if label:
        fields[_KEYS[label]] = value
    elif position:
        fields.setdefault(_POSITIONS, {})[int(position)] = value
    else:
        fields[f"{statistic}_{metric}_{unit}".lower().replace(" ", "_")] = value
    return True


@dataclass
class Client:
    """What the text around a result says of the benchmark that made it."""

    # The arguments and the load that it printed as it started.
    printed: dict[str, Any] = field(default_factory=dict)
    # Commands that may be its own, the likeliest first, and those of earlier results.
    commands: list[Command] = field(default_factory=list)
    earlier_commands: list[Command] = field(default_factory=list)
    rate_in_heading: float | None = None


def read_result(fields: dict[str, Any], client: Client, place: str, *, is_closed: bool) -> ToolRun:
    block = Record(fields, place)
    for label in ("Successful requests", "Benchmark duration (s)", "Total input tokens"):
        if block.get(_KEYS[label]) is None:
            raise block.error(f"the result has no line {label!r}; it may be cut off or shortened")
    data = fields | {_POSITIONS: _shares(block)}
    if (duration := block.required("duration")) > 0:
        # The printed throughput has two decimals, too few for a slow run.
        data["request_throughput"] = block.required("completed") / duration
    command = next((c for c in client.commands if _could_have_made(c, block)), None)
    own = command.arguments if command else {}
    page = next((c.arguments for c in client.earlier_commands if _could_have_made(c, block)), {})
    arguments = own | client.printed
    if block.get("mean_latency_s") is not None:
        run = _read_gpustack(data, client.rate_in_heading, place)
    else:
        data |= _load(block, arguments, has_command=command is not None and not command.hidden & _LOAD)
        data |= known({name: arguments.get(name) for name in ("num_prompts", "ramp_up_strategy")})
        if "mean_e2e_latency_ms" in data and command and not command.hidden & {"dataset_name", ANY_FLAGS}:
            # SGLang's benchmark sends ShareGPT unless told otherwise, whatever random lengths it is given.
            arguments = {"dataset_name": "sharegpt"} | arguments
        if command is None or not command.hidden & {"dataset_name", *random_lengths.ARGUMENTS}:
            data |= known({name: arguments.get(name) for name in ("dataset_name", *random_lengths.ARGUMENTS)})
        is_guess = data.get("request_rate") is None and _looks_like_a_wave(Record(data, place), client)
        record = Record(data | ({"request_rate": "inf"} if is_guess else {}), place)
        run = sglang.read_result(record) if "mean_e2e_latency_ms" in data else vllm.read_result(record)
        if is_guess:
            run.flags.append(("concurrency", "the load is not printed; taken from a command further up"))
    # A command written once for a whole page need not name the model of every server in it.
    for source, target in ((page | own, run.defaults), (client.printed, run.values)):
        target |= known({"model": Record(source, place).text("model")})
    run.defaults |= known(
        {"workload": data_set(arguments) or (data_set(page) if "random_input_len" in page else None)}
    )
    if not is_closed:
        run.flags.append(("source", "the result lacks its closing line, so it may be cut off"))
    run.is_printed = True
    return run


def data_set(arguments: dict[str, Any]) -> str | None:
    """The workload that a benchmark's arguments name. A kind such as hf or custom stands for many."""
    given = Record(arguments, "")
    name = given.text("dataset_name") or ("random" if "random_input_len" in arguments else None)
    path = given.text("dataset_path", "hf_name")
    if name is None or name.startswith("random"):
        return name
    is_the_named_one = path is None or (
        snake_case(name) in snake_case(path[-100:]) and name not in ("hf", "custom")
    )
    parts = [name if is_the_named_one else path, given.text("hf_subset"), given.text("spec_bench_category")]
    return ":".join(filter(None, parts))


def _shares(block: Record) -> list[float]:
    printed = block.get(_POSITIONS) or {}
    percents = Record({f"Position {position}": value for position, value in printed.items()}, block.place)
    shares = [percents.required(f"Position {position}") / 100 for position in range(len(printed))]
    length = block.number("spec_decode_acceptance_length")
    if shares and length and abs(1 + sum(shares) - length) > _ROUNDING * (1 + len(shares) / 100):
        raise block.error("acceptance by position does not add up to its length; the result may be cut off")
    return shares


def _could_have_made(command: Command, block: Record) -> bool:
    """A page may give several commands, and then their results."""
    stated = {name: value for name, value in command.arguments.items() if str(value).isdecimal()}
    asked, completed = Record(stated, block.place), block.required("completed")
    sent, failed = asked.number("num_prompts"), block.number("failed")
    if sent is not None and not (
        completed + (failed or 0) == sent or (failed is None and _LEAST_COMPLETED * sent < completed < sent)
    ):
        return False
    prompt = asked.number("random_input_len") if command.arguments.get("dataset_name") != "sharegpt" else None
    if (
        prompt
        and completed
        and "random_range_ratio" not in command.arguments
        and block.get("backend") is None
    ):
        return 1 / _SAME_PROMPTS < block.required("total_input_tokens") / completed / prompt < _SAME_PROMPTS
    return True


def _load(block: Record, arguments: dict[str, Any], *, has_command: bool) -> dict[str, Any]:
    """The result's own lines count first."""
    asked = Record(arguments, block.place)
    rate, exact = block.get("request_rate"), asked.get("request_rate")
    # From 0.10, vLLM prints a rate and a cap in the result exactly when they were set.
    is_explicit = (
        "max_concurrent_requests" in block.data or "max_concurrency" in block.data or rate is not None
    )
    if is_explicit and exact is None and "backend" not in block.data:
        return {"request_rate": rate or "inf", "burstiness": asked.get("burstiness")}
    if rate is None:
        rate = exact if exact is not None or not has_command else "inf"
    elif (
        rate != "trace"
        and exact is not None
        and abs(asked.required("request_rate") - block.required("request_rate")) < _ROUNDING
    ):
        rate = exact
    cap = block.get("max_concurrency") if is_explicit else asked.get("max_concurrency")
    return {"request_rate": rate, "max_concurrency": cap, "burstiness": asked.get("burstiness")}


def _looks_like_a_wave(record: Record, client: Client) -> bool:
    """Whether an older result that prints no load was made, like those above it, with none set."""
    commands = [*client.commands, *client.earlier_commands]
    if (
        record.get("max_concurrency")
        or not commands
        or any(_LOAD & {*c.arguments, *c.hidden} for c in commands)
    ):
        return False
    decoded = record.required("total_output_tokens") / max(record.required("completed"), 1) - 1
    latency_ms = (record.number("mean_ttft_ms") or 0) + decoded * (record.number("mean_tpot_ms") or 0)
    return latency_ms / 1000 > _WAVE_IN_FLIGHT * record.required("duration")


def _read_gpustack(data: dict[str, Any], rate: float | None, place: str) -> ToolRun:
    """GPUStack prints GuideLLM's figures in this layout. Its concurrency is the peak seen, and no cap."""
    block = Record(data, place)
    peak, latency = block.number("max_concurrency") or math.inf, block.required("mean_latency_s")
    achieved = block.number("request_throughput") or 0
    data = data | {
        f"{statistic}_e2el_ms": 1000 * seconds
        for statistic in ("mean", "median", "p90", "p95", "p99")
        if (seconds := block.number(f"{statistic}_latency_s"))
    }
    load: dict[str, Any] = {"max_concurrency": None, "mean_itl_ms": None}
    if peak >= min(_RUNNER_CAP, block.required("completed")):
        load |= {"request_rate": "inf", "max_concurrency": peak}
    elif rate and achieved <= _ABOVE_OFFERED * rate:
        load |= {"request_rate": rate, "burstiness": "inf"}
    run = vllm.read_result(Record(data | load, place))
    if "rps" in run.values:
        run.flags.append(("rps", "taken from the heading above the result"))
    added_up = run.values.get("ttft_s", 0) + run.values.get("tpot_s", 0) * (run.values["output_tokens"] - 1)
    # Behind a reasoning parser the runner sees its first token late, or never.
    if not latency / _TIMES_DISAGREE < added_up < latency * _TIMES_DISAGREE:
        run.drop("ttft", "tpot")
        run.flags.append(("tpot_s", "TTFT and TPOT do not add up to the latency, so only that is kept"))
    return run

"""Logs and notes: each printed result, with the server and the benchmark that made it."""

import math
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bayes_sd.catalogue import model_basename
from bayes_sd.errors import InputError
from bayes_sd.files import check_size, text_pieces
from bayes_sd.readers.logs import console
from bayes_sd.readers.logs.pools import pool_columns
from bayes_sd.readers.logs.scan import Launch, Printed, Scan
from bayes_sd.readers.logs.server_log import (
    ACCEPTANCE_LINE,
    CACHE_LINE,
    ENGINE_LINE,
    SGLANG_START,
    VLLM_START,
    names_in,
)
from bayes_sd.readers.records import (
    COPIES,
    DRAFTED_K,
    ROLE,
    SUMMARY,
    Contents,
    ServerReport,
    ToolRun,
    known,
    read_each,
)
from bayes_sd.readers.tools import llama_benchy
from bayes_sd.runs.columns import ACCEPTANCE_COLUMNS, REJECTION

MAX_LOG_BYTES = 1024 * 2**20
MAX_RESULTS = 20_000
_SERVER_SIGNS = (VLLM_START, SGLANG_START, ACCEPTANCE_LINE, CACHE_LINE, ENGINE_LINE)
# On a line of its own, which it cannot be inside a JSON string.
_RESULT_SIGN = re.compile(
    rf"{console.HEADING} *=+[^\"\n]*$|{re.escape(llama_benchy.HEADING)} *\|", re.MULTILINE
)
# For a result with no command of its own, this many of the page's earlier commands are tried.
_EARLIER_COMMANDS = 20


def has_results(text: str) -> bool:
    return _RESULT_SIGN.search(text.replace("\N{NO-BREAK SPACE}", " ")) is not None


def is_log(text: str) -> bool:
    return any(sign in text for sign in _SERVER_SIGNS)


def read_transcript(text: str, path: Path) -> Contents:
    text = text.replace("\0", "")
    return read_scan(Scan().read([text if "\n" in text else text.replace("\r", "\n")]), path)


def read_large_log(path: Path) -> Contents | None:
    """One that is too large to hold, or has the NUL bytes that a crash leaves. None if it is no log."""
    check_size(path, MAX_LOG_BYTES, "a log", "; split it")
    if not any(console.HEADING in piece or is_log(piece) for piece in _pieces(path)):
        return None
    return read_scan(Scan().read(_pieces(path)), path)


def _pieces(path: Path) -> Iterator[str]:
    return (piece.replace("\0", "") for piece in text_pieces(path))


def read_scan(scan: Scan, path: Path) -> Contents:
    """Each of the scan's results is also given its server and its runs."""
    if len(scan.results) > MAX_RESULTS:
        raise InputError(f"{path}: more than the limit of {MAX_RESULTS:,} printed results")
    logged = [launch for launch in scan.launches if launch.logged]
    if not scan.results and any(launch.logged and launch.logged.acceptance.mixes_k for launch in logged):
        raise InputError(
            f"{path}: its SpecDecoding lines are of different k; keep one server start in a file"
        )
    reports = [report for launch in logged if (report := _report(launch, {}, path)).values]
    if not scan.results and not reports:
        raise InputError(f"{path}: a vLLM log, but with no whole line about acceptance or the KV cache")
    contents = Contents(servers=reports, rank=SUMMARY)
    _pair_with_commands(scan)
    pools = _pools(scan, path)
    for result in scan.results:
        place = f"{path} line {result.line}"
        if result.table:
            read = llama_benchy.read_printed(result.table, place)
        else:
            read = read_each([result], partial(_read_block, place=place))
        for run in read.runs:
            _add_surroundings(run, result, pools, path)
        result.runs = read.runs
        contents.runs += read.runs
        contents.refused += read.refused
    _share_workloads(contents.runs)
    return contents


def _share_workloads(runs: list[ToolRun]) -> None:
    """Results with the very same count of requests and of prompt tokens were sent the same prompts."""
    named: dict[tuple[float, ...], str] = {}
    for run in runs:
        if run.fingerprint and (workload := run.defaults.get("workload") or named.get(run.fingerprint[:2])):
            run.defaults["workload"] = named[run.fingerprint[:2]] = workload


def _read_block(result: Printed, place: str) -> ToolRun:
    return console.read_result(result.fields, result.client, place, is_closed=result.is_closed)


def _pair_with_commands(scan: Scan) -> None:
    """Commands stand above their results, but some harnesses append them below each result instead."""
    lines = [result.line for result in scan.results]
    if not lines:
        return
    commanded = [launch for launch in scan.launches if launch.command and not launch.logged]
    servers_below = bool(commanded) and scan.launches[0].line > lines[0] and commanded[-1].line > lines[-1]
    marks = [line for line, _ in scan.benchmarks]
    benchmarks_below = bool(marks) and marks[0] > lines[0] and marks[-1] > lines[-1]
    commands, starts = [command for _, command in scan.benchmarks], [launch.line for launch in commanded]
    for result, before, after in zip(scan.results, [0, *lines[:-1]], [*lines[1:], math.inf], strict=True):
        first, here, last = (bisect(marks, line) for line in (before, result.line, after))
        if benchmarks_below:
            result.client.commands = commands[here:last]
        else:
            result.client.commands = commands[first:here][::-1]
            result.client.earlier_commands = commands[max(first - _EARLIER_COMMANDS, 0) : first][::-1]
        if servers_below:
            result.launch = commanded[bisect(starts, result.line)]


def _pools(scan: Scan, path: Path) -> dict[int, dict[str, Any]]:
    """By a server's line, its replica: the prefill and decode servers started with no result between."""
    results = [result.line for result in scan.results]
    started: dict[int, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
    for launch in scan.launches:
        if ROLE in (values := _report(launch, {}, path).values):
            started[bisect(results, launch.line)] += [(launch.line, values | {COPIES: None})] * launch.copies
    replicas: dict[int, dict[str, Any]] = {}
    for workers in started.values():
        lines, columns = zip(*workers, strict=True)
        replicas |= dict.fromkeys(lines, pool_columns(columns))
    return replicas


def _report(launch: Launch, labels: dict[str, str], path: Path) -> ServerReport:
    values, served_as = {}, []
    if command := launch.command:
        version = launch.version or labels.get(command.engine, "")
        values = command.server_columns() | {"engine": f"{command.engine} {version}".strip()}
        served_as = names_in(command.arguments.get("served_model_name"))
        if launch.copies > 1:
            values[COPIES] = launch.copies
    if launch.logged:
        logged = launch.logged.report(path)
        values, served_as = values | logged.values, logged.served_as or served_as
    return ServerReport(path, values, served_as)


def _add_surroundings(run: ToolRun, result: Printed, pools: dict[int, dict[str, Any]], path: Path) -> None:
    launch, stated = result.launch, result.labels.get("model")
    run.defaults = known({"model": stated, "hardware": result.labels.get("hardware") or None}) | run.defaults
    run.add({REJECTION: result.labels.get(REJECTION)})
    if launch is None:
        return
    if launch.is_flags_only and launch.command and stated:
        other = launch.command.model
        command = replace(launch.command, arguments=launch.command.arguments | {"model": stated})
        launch = replace(launch, command=command)
        if other and model_basename(other).lower() != model_basename(stated).lower():
            run.flags.append(
                ("model", f"the server's flags name none: took {stated!r}, but it may be {other!r}")
            )
    report = _report(launch, result.labels, path)
    if ROLE in report.values:
        report = replace(report, values=pools.get(launch.line) or pool_columns([report.values]))
    if model := report.values.get("model"):
        run.defaults.pop("model", None)
        if stated and _plain(stated) not in _plain(model):
            run.flags.append(("model", f"the command serves {model!r}, but the page is about {stated!r}"))
    if launch.command and not launch.logged and not launch.command.is_whole:
        cause = "the server's command has variables or a settings file, so check gpus and the other settings"
        run.flags.append(("gpus", cause))
    if result.acceptance and (recent := result.acceptance.columns):
        replaced = (*ACCEPTANCE_COLUMNS, DRAFTED_K)
        kept = {name: value for name, value in report.values.items() if name not in replaced}
        report = replace(report, values=kept | recent)
    run.server = replace(report, values=known(report.values | {"prefix_hit_rate": result.prefix_hit_rate}))
    run.defaults["sweep"] = f"{path.absolute().parent.name}/{path.name}:{launch.line}"


def _plain(model: str) -> str:
    return re.sub(r"[\W_]", "", model_basename(model).lower())

"""llama-benchy's results, as JSON, CSV or the table that it prints. Each test is a wave sent at once."""

import re
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from bayes_sd.readers.records import SUMMARY, Contents, Record, ToolRun, read_each
from bayes_sd.runs.columns import snake_case
from bayes_sd.runs.header import Row

HEADING = "e2e_ttft (ms)"
_TEST = re.compile(r"(ctx_)?(pp|tg)(\d*)(?: @ d(\d+))?(?: \(c(\d+)\))?")


def is_report(data: dict[str, Any]) -> bool:
    return "latency_mode" in data and isinstance(data.get("benchmarks"), list)


def read_report(report: Record, path: Path) -> Contents:
    shared = {"model": report.text("model"), "is_cached": report.get("prefix_caching_enabled") is True}
    tests = (
        Record(shared | test if isinstance(test, dict) else {}, f"{path} benchmark {number}")
        for number, test in enumerate(report.get("benchmarks"), start=1)
    )
    return read_each(tests, _read)


def is_csv(header: list[str]) -> bool:
    return {"test_name", "e2e_ttft_mean"} <= set(map(snake_case, header))


def read_csv(rows: list[Row], path: Path) -> Contents:
    header = list(map(snake_case, rows[0][1]))
    return _read_rows((dict(zip(header, cells, strict=False)) for _, cells in rows[1:]), str(path))


def read_printed(lines: list[str], place: str) -> Contents:
    header, *body = ([cell.strip() for cell in line.partition("|")[2].split("|")] for line in lines)
    names = [
        {"test": "test_name", "e2e_ttft_ms": "e2e_ttft"}.get(name, name) for name in map(snake_case, header)
    ]
    rows = []
    for cells in body:
        # A row that lacks its last bar was cut off, and one of dashes only underlines the header.
        if len(cells) != len(names) or cells[0].startswith((":-", "--")):
            continue
        row = dict(zip(names, cells, strict=True))
        for name in ("t_s", "t_s_req", "e2e_ttft"):
            row[f"{name}_mean"], _, row[f"{name}_std"] = (
                part.strip() for part in row.get(name, "").partition("±")
            )
        rows.append(row)
    contents = _read_rows(rows, place)
    if not contents.runs and not contents.refused:
        contents.refused.append(f"{place}: llama-benchy's table has no whole row")
    return contents


def _read_rows(rows: Iterable[dict[str, str]], place: str) -> Contents:
    """A test is two rows: pp for its prompt, then tg for its answer."""
    tests: list[dict[str, Any]] = []
    unknown = []
    for row in rows:
        name = " ".join(row.get("test_name", "").lower().split())
        found = _TEST.fullmatch(name)
        if found is None:
            unknown += [f"{place}: {name[:40]!r} is not the name of a test"] if name != "test_name" else []
            continue
        context, phase, length, depth, concurrency = found.groups()
        test = {
            "context_size": depth or 0,
            "concurrency": concurrency or 1,
            "is_context_prefill_phase": bool(context),
        }
        if (
            phase == "pp"
            or not tests
            or "response_size" in tests[-1]
            or not test.items() <= tests[-1].items()
        ):
            tests.append(test | {"model": row.get("model"), "name": name})
        if phase == "pp":
            tests[-1] |= {"prompt_size": length, "e2e_ttft": {"mean": row.get("e2e_ttft_mean")}}
        else:
            speed = "t_s_req" if row.get("t_s_req_mean") or concurrency not in (None, "1") else "t_s"
            summary = {"mean": row.get(f"{speed}_mean"), "std": row.get(f"{speed}_std")}
            tests[-1] |= {"response_size": length, "tg_req_throughput": summary}
    is_cached = any(test["is_context_prefill_phase"] for test in tests)
    contents = read_each(
        (Record(t | {"is_cached": is_cached}, f"{place} test {t['name']}") for t in tests), _read
    )
    contents.refused += unknown
    contents.rank = SUMMARY
    for run in contents.runs:
        run.is_printed = True
    return contents


def _read(test: Record) -> ToolRun:
    depth = test.number("context_size") or 0
    if test.get("is_context_prefill_phase") is True or (depth and test.get("is_cached")):
        raise test.error("a test of the prefix cache, whose prompts are not read in full")
    if test.get("prompt_size") is None or test.get("response_size") is None:
        raise test.error("it lacks its prompt or its answer, whose requests may have failed")
    concurrency, speed = test.required("concurrency"), test.number("tg_req_throughput.mean")
    ttft = test.number("e2e_ttft.mean", per_unit=1000)
    tpot = _mean_time_per_token(test.part("tg_req_throughput"))
    lengths = {
        "input_tokens": depth + test.required("prompt_size"),
        "output_tokens": test.required("response_size"),
    }
    run = ToolRun(
        test.place,
        {
            "model": test.text("model"),
            **lengths,
            "arrivals": "closed",
            "concurrency": concurrency,
            # Those of one wave: a run with no more requests than its concurrency is fitted as a wave.
            "requests": concurrency,
            "ttft_s": ttft,
            "tpot_s": tpot,
            "latency_s": ttft + tpot * (lengths["output_tokens"] - 1) if ttft and tpot else None,
        },
        defaults={"workload": "llama-benchy"},
    )
    if ttft and speed:
        run.fingerprint = (*lengths.values(), concurrency, round(1000 * ttft, 2), round(speed, 2))
    return run


def _mean_time_per_token(speed: Record) -> float | None:
    """The tool averages tokens per second, and the mean of their inverse is above the inverse of that."""
    if (speeds := speed.numbers("values")) and min(speeds) > 0:
        return fmean(1 / each for each in speeds)
    mean = speed.number("mean")
    if not mean or mean < 0:
        return None
    spread = (speed.number("std") or 0) / mean
    return (1 + spread * spread) / mean

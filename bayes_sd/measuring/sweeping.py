"""`measure`: warm up, find the ceiling, then measure a few loads below it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_sd.errors import InputError, warn
from bayes_sd.measuring.bench import Bench, check_bench_args, find_vllm
from bayes_sd.measuring.limits import check_limit
from bayes_sd.measuring.loads import (
    BenchLoad,
    Done,
    LoadResult,
    climb,
    requests_for,
    spread_below,
    too_many_failed,
)
from bayes_sd.measuring.progress import Reporter
from bayes_sd.measuring.server import API_KEY_VARIABLE, RATE_LIMITED, LiveServer, Unreachable
from bayes_sd.measuring.table import (
    SETUP_ID,
    Row,
    RunTable,
    as_frame,
    at_its_own_k,
    given_columns,
    setup_id,
    shared_columns,
)
from bayes_sd.measuring.workload import Workload, choose_workload
from bayes_sd.readers.metrics.counters import CounterChange
from bayes_sd.readers.metrics.scrape import LOW_DRAFTED_SHARE
from bayes_sd.readers.metrics.series import GENERATED
from bayes_sd.readers.records import Record
from bayes_sd.readers.tools.vllm import read_result

# Two at a time, so that the batched code paths are compiled too.
_WARM_UP = BenchLoad(concurrency=2)
_WARM_UP_REQUESTS = 6
# The drain at the end of a short run alone can take the achieved rate down to three quarters.
_KEPT_UP_SHARE = 0.6
_OTHER_TRAFFIC_SHARE = 0.1
_PREFIX_CACHE_SHARE = 0.25


def measure(
    url: str,
    output: str | Path = "runs.csv",
    *,
    set: Mapping[str, Any] | None = None,
    prompts: str | Path | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    range_ratio: float = 0,
    prefix_hit_rate: float = 0,
    duration: float = 60,
    loads: int = 4,
    max_concurrency: int = 512,
    concurrency: Sequence[int] = (),
    rps: Sequence[float] = (),
    resume: bool = True,
    vllm: str | Path = "vllm",
    bench_args: Sequence[str] = (),
    api_key: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Benchmark the vLLM server at `url` with `vllm bench serve`, and return the runs.

    Concurrency is raised until throughput flattens or `max_concurrency` is reached; then `loads` Poisson
    rates are spread below that ceiling. With `concurrency` or `rps`, just those loads are measured. A run
    lasts about `duration` seconds and is added to the table `output` as it ends. Runs that the table
    already holds for this set-up are not repeated, unless `resume` is false.

    `prompts` is a .txt or .jsonl file; without it, prompts are random tokens. Of those, `prefix_hit_rate` is
    the share that is one common prefix, and `range_ratio` draws the rest, and the outputs, evenly from
    1 ± that ratio times their length. `set` gives what the server does not tell, such as
    {"hardware": "H100"}. `api_key` defaults to the variable VLLM_API_KEY.
    """
    settings: dict[str, Sequence[float]] = {
        "duration": [duration],
        "loads": [loads],
        "max_concurrency": [max_concurrency],
        "concurrency": concurrency,
        "rps": rps,
        "range_ratio": [range_ratio],
        "prefix_hit_rate": [prefix_hit_rate],
        "input_tokens": [] if input_tokens is None else [input_tokens],
        "output_tokens": [] if output_tokens is None else [output_tokens],
    }
    for name, values in settings.items():
        for value in values:
            check_limit(name, value)
    check_bench_args(bench_args)
    workload = choose_workload(
        prompts,
        input_tokens,
        output_tokens,
        bench_args,
        range_ratio=range_ratio,
        prefix_share=prefix_hit_rate,
    )
    given = given_columns(set)
    chosen = [
        *(BenchLoad(concurrency=int(n)) for n in concurrency),
        *(BenchLoad(rps=float(rate)) for rate in rps),
    ]
    reporter = Reporter(progress)

    with closing(LiveServer(url, api_key)) as server:
        description = server.describe(server.metrics(patient=True), given, sends_load=True)
        bench = Bench(find_vllm(vllm), server, description, workload)
        if prefix_hit_rate and description.columns.get("prefix_caching") is False:
            raise InputError("--prefix-hit-rate needs a server with --enable-prefix-caching")
        columns = {"workload": workload.label} | shared_columns(description, given)
        columns[SETUP_ID] = setup_id(server.url, columns, workload.fingerprint, float(duration))
        table = RunTable(output)
        reporter.introduce(description, columns)
        if columns["k"] and workload.label == "random":
            warn("acceptance on random prompts says little about real text: give your own with --prompts")

        sweep = _Sweep(bench, table, columns, float(duration), reporter)
        if resume:
            sweep.resume()
        try:
            for load in chosen or _automatic_loads(sweep.done, int(max_concurrency), int(loads), reporter):
                if load not in sweep.done:
                    sweep.measure(load)
        except InputError as error:
            raise InputError(f"{error}{sweep.how_to_go_on()}") from error
        except (KeyboardInterrupt, SystemExit):
            with suppress(OSError):  # After a hang-up there is no terminal to say it to.
                reporter.say(sweep.how_to_go_on())
            raise
    reporter.say(f"{len(sweep.rows)} runs of this set-up are in {table.path}")
    return as_frame(sweep.rows)


def _automatic_loads(done: Done, max_concurrency: int, count: int, reporter: Reporter) -> Iterator[BenchLoad]:
    """The caller adds each load to `done` before it asks for the next."""
    while isinstance(step := climb(done, max_concurrency), BenchLoad):
        yield step
    if step.failed_at:
        warn(
            f"requests failed at concurrency {step.failed_at}, which ends the search at {step.rps:.3g} "
            "requests/s. If that was a rate limit or a fault, the server's own ceiling is higher"
        )
    elif step.reached:
        reporter.say(f"the ceiling is about {step.rps:.3g} requests/s")
    else:
        warn(
            f"throughput was still rising at concurrency {max_concurrency}, so the ceiling is above "
            f"{step.rps:.3g} requests/s. Raise --max-concurrency to find it"
        )
    yield from spread_below(step, count)


@dataclass
class _Sweep:
    bench: Bench
    table: RunTable
    columns: Row
    duration_s: float
    reporter: Reporter
    rows: list[Row] = field(default_factory=list)
    done: dict[BenchLoad, LoadResult] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    warm_up_latency_s: float | None = None

    def resume(self) -> None:
        for row in self.table.rows_of(self.columns):
            self._count(row)
        if self.rows:
            self.reporter.say(
                f"resuming: {self.table.path} has {len(self.rows)} runs of this set-up. If the server has "
                "changed in a way it does not tell, say how with --set; --no-resume measures again"
            )

    def how_to_go_on(self) -> str:
        if not self.rows:
            return ""
        return f"\nRuns saved in {self.table.path}: {len(self.rows)}. The same command measures the rest"

    def measure(self, load: BenchLoad) -> None:
        if self.warm_up_latency_s is None:
            self.reporter.say("warming up")
            warm_up, *_ = self._run(_WARM_UP, _WARM_UP_REQUESTS, "warm-up")
            self.warm_up_latency_s = warm_up.get("latency_p50_s") or warm_up["latency_s"]
        requests = requests_for(load, self.duration_s, self.done, self.warm_up_latency_s)
        measured, cautions, others = self._run(load, requests, str(load))
        for caution in cautions:
            if caution not in self.cautions:
                self.cautions.append(caution)
                warn(caution)
        if others:
            raise InputError(
                f"{load} is not saved: the server also completed {others} requests of other clients, so its "
                "load was higher than the run would state. On a busy server, use --watch"
            )
        row = at_its_own_k(measured | self.columns)
        self.table.add(row)
        self._count(row)
        self.reporter.result(str(load), row)

    def _count(self, row: Row) -> None:
        needed = ("concurrency" if row.get("arrivals") == "closed" else "rps", "achieved_rps", "latency_s")
        if not all(isinstance(row.get(name), int | float) and 0 < row[name] < math.inf for name in needed):
            raise InputError(f"{self.table.path}: a run of this set-up lacks one of {', '.join(needed)}")
        load = BenchLoad(int(row["concurrency"])) if "concurrency" in needed else BenchLoad(rps=row["rps"])
        self.done[load] = LoadResult(
            row["achieved_rps"],
            row["latency_s"],
            failed=too_many_failed(row.get("failed") or 0, row.get("requests") or 0),
        )
        self.rows.append(row)

    def _run(self, load: BenchLoad, requests_each: int, what: str) -> tuple[Row, list[str], int]:
        """One engine's share of a run, what the user should know of it, and any other clients' requests."""
        server, engines = self.bench.server, self.bench.description.engines
        requests = requests_each * engines
        try:
            before = server.metrics(patient=True)
            if CounterChange(self.bench.description.first_scrape, before).restarted:
                raise Unreachable("the server has restarted")
            with self.reporter.bar(what, requests, "requests") as show:
                result = self.bench.run(
                    load, requests, lambda now: show(CounterChange(before, now).completed)
                )
            change = CounterChange(before, server.metrics(patient=True))
            if change.restarted:
                raise Unreachable("the server has restarted")
        except Unreachable as error:
            raise InputError(f"{what} was cut short and is not saved: {error}") from error

        record = Record(result, what)
        if not record.number("completed"):
            errors = record.get("errors")
            first = str(errors[0]).strip().rpartition("\n")[2] if isinstance(errors, list) and errors else ""
            cause = server.without_key(first)[:200] or "no cause given"
            advice = "Check the server's log, and that prompt plus output fit its --max-model-len"
            advice = _advice_on_errors(record) or advice
            raise InputError(f"{what}: all {requests} requests failed ({cause}). {advice}")
        run = read_result(record, change.prefix_hit_rate)
        row = run.values | {"achieved_rps": run.values["achieved_rps"] / engines}
        row |= {"concurrency": load.concurrency} if load.concurrency else {"rps": load.rps}
        # The client reads acceptance without the API key, and before vLLM 0.14 not at all.
        row = change.acceptance | row
        cautions = [
            f"{what}: {cause}. {_advice_on_errors(record)}".rstrip(". ")
            for column, cause in run.flags
            if column == "failed"
        ]
        if load.rps and row["achieved_rps"] < _KEPT_UP_SHARE * load.rps:
            cautions.append(
                f"{what}: the server completed only {row['achieved_rps']:.3g} a second, so this run shows "
                "an overload and not a steady latency"
            )
        at_full_k = 0 < at_its_own_k(row | self.columns)["k"] == self.columns["k"]
        # A health check is a request but hardly a load, so other clients must add tokens too.
        tokens = change.of(GENERATED) / max(record.required("total_output_tokens"), 1)
        is_shared = min(change.completed / requests, tokens) > 1 + _OTHER_TRAFFIC_SHARE
        cautions += _disturbances(change, at_full_k, self.bench.workload)
        return row, cautions, change.completed - requests if is_shared else 0


def _advice_on_errors(result: Record) -> str:
    """The client records a refusal by the reason phrase of its HTTP status."""
    errors = str(result.get("errors"))
    if "Too Many Requests" in errors:
        return f"The cause was a 429: {RATE_LIMITED}"
    if "Unauthorized" in errors or "Forbidden" in errors:
        return f"They were not authorised: put the server's key in {API_KEY_VARIABLE}"
    return ""


def _disturbances(change: CounterChange, at_full_k: bool, workload: Workload) -> list[str]:
    """Warnings that hold for a whole sweep. They do not name the run, so that each is shown once."""
    found = []
    unasked = (change.prefix_hit_rate or 0) - workload.prefix_share
    if unasked > _PREFIX_CACHE_SHARE:
        found.append(
            "much of the prompts came from the prefix cache, which shortens TTFT; prefix_hit_rate holds the "
            "share. If production does not repeat prompts so, give more of them, or predict with its own rate"
        )
    elif unasked < -_PREFIX_CACHE_SHARE:
        found.append(
            "the prefix cache served far less than --prefix-hit-rate, as it holds only whole blocks; "
            "prefix_hit_rate holds the share that it served"
        )
    if at_full_k and change.acceptance.get("drafted_share", 1) < LOW_DRAFTED_SHARE:
        found.append(
            "many steps had no draft (n-gram misses; for another drafter, set method), so acceptance_length "
            "overstates tokens per step; drafted_share holds the share that had one"
        )
    return found

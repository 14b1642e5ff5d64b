"""`watch`: runs from a server's own traffic, read off /metrics."""

import itertools
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_sd.errors import InputError, warn
from bayes_sd.measuring.limits import check_limit
from bayes_sd.measuring.progress import Reporter
from bayes_sd.measuring.server import LiveServer
from bayes_sd.measuring.table import (
    SETUP_ID,
    Contradiction,
    Row,
    RunTable,
    as_frame,
    at_its_own_k,
    given_columns,
    setup_id,
    shared_columns,
)
from bayes_sd.readers.metrics.counters import CounterChange, by_engine
from bayes_sd.readers.metrics.windows import PARTS, Scrape, why_not_a_run, window_run


def watch(
    url: str,
    output: str | Path = "runs.csv",
    *,
    set: Mapping[str, Any] | None = None,
    duration: float = 60,
    windows: int | None = None,
    api_key: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Turn windows of a vLLM server's own traffic into runs, without sending it any load.

    Each window of `duration` seconds gives one run for each replica, added at once to the table `output`.
    A window that was idle, unsteady or cut by a restart is skipped, and the reasons are listed in the
    result's `attrs["skipped"]`. Watching ends after `windows` windows, or at Ctrl-C.
    """
    check_limit("duration", duration)
    if windows is not None:
        check_limit("windows", windows)
    given = given_columns(set)
    with closing(LiveServer(url, api_key)) as server:
        watcher = _Watcher(server, given, duration, Reporter(progress))
        table = RunTable(output)
        watcher.reporter.say(f"watching in windows of {duration:g} s; Ctrl-C stops")
        rows = []
        with suppress(KeyboardInterrupt):
            for number in itertools.count(1) if windows is None else range(1, int(windows) + 1):
                for what, row in watcher.next_runs(f"window {number}"):
                    table.add(row)
                    rows.append(row)
                    watcher.reporter.result(what, row)
    watcher.reporter.say(f"runs added to {table.path}: {len(rows)}; skipped: {len(watcher.skipped)}")
    if watcher.skipped and not progress:
        warn(f"windows skipped: {len(watcher.skipped)}. The first was {watcher.skipped[0]}")
    runs = as_frame(rows)
    runs.attrs["skipped"] = watcher.skipped
    return runs


class _Watcher:
    def __init__(self, server: LiveServer, given: Row, duration_s: float, reporter: Reporter) -> None:
        self.server, self.given, self.duration_s, self.reporter = server, given, duration_s, reporter
        self.skipped: list[str] = []
        # Where the next window starts. None after an outage.
        self.last: Scrape | None = self._scrape(patient=True)
        self._describe(self.last)

    def _describe(self, scrape: Scrape) -> None:
        """Read the server's settings, at first and after each restart: k may have changed."""
        self.description = self.server.describe(scrape[1], self.given)
        self.columns = shared_columns(self.description, self.given)
        self.columns[SETUP_ID] = setup_id(self.server.url, self.columns, "watch")
        self.reporter.introduce(self.description, self.columns)
        self.latest = scrape[1]

    def next_runs(self, what: str) -> list[tuple[str, Row]]:
        scrapes = self._next_window(what)
        if isinstance(scrapes, str):
            self._skip(what, scrapes)
            return []
        is_one = self.description.engines == 1
        split = [(moment, {"": metrics} if is_one else by_engine(metrics)) for moment, metrics in scrapes]
        shared = self.columns | {"window_end": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
        runs = []
        for engine in split[0][1]:
            own = [(moment, engines[engine]) for moment, engines in split]
            name, columns = what, shared
            if not is_one:
                sweep = shared["sweep"] and f"{shared['sweep']}-e{engine}"
                name, columns = f"{what}, engine {engine}", shared | {"sweep": sweep}
            if reason := why_not_a_run(own):
                self._skip(name, reason.text)
            else:
                runs.append((name, at_its_own_k(window_run(own) | columns)))
        return runs

    def _next_window(self, what: str) -> list[Scrape] | str:
        """The scrapes of one whole window, or why it was cut short."""
        scrapes = [self.last] if self.last else []
        start = self.last[0] if self.last else time.monotonic()
        with self.reporter.bar(what, PARTS, "quarters") as show:
            while len(scrapes) <= PARTS:
                due = scrapes[-1][0] + self.duration_s / PARTS if scrapes else start
                time.sleep(max(0, due - time.monotonic()))
                try:
                    self.last = self._scrape()
                    if restarted := CounterChange(self.latest, self.last[1]).restarted:
                        self._describe(self.last)
                except Contradiction:
                    raise
                except InputError as error:
                    # A server on its way up or down may answer anything. The wait keeps retries apart.
                    self.last = None
                    time.sleep(max(0, start + self.duration_s - time.monotonic()))
                    return str(error)
                if restarted and scrapes:
                    return "the server restarted"
                self.latest = self.last[1]
                scrapes.append(self.last)
                show(len(scrapes) - 1)
        return scrapes

    def _scrape(self, *, patient: bool = False) -> Scrape:
        metrics = self.server.metrics(patient=patient)
        return time.monotonic(), metrics

    def _skip(self, what: str, reason: str) -> None:
        self.skipped.append(f"{what}: {reason}")
        self.reporter.say(f"{what} skipped: {reason}")

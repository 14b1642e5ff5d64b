"""Progress on stderr: a line for each event, and in a terminal a bar for the run under way."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from bayes_sd.measuring.server import Description


class Reporter:
    def __init__(self, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False)

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def introduce(self, server: Description, columns: Mapping[str, Any]) -> None:
        parts = [columns.get("model"), columns.get("engine")]
        parts.append(f"speculation with k = {columns['k']:g}" if columns["k"] else "no speculation")
        if columns.get("kv_cache_tokens"):
            parts.append(f"KV cache of {columns['kv_cache_tokens']:,.0f} tokens")
        if server.engines > 1:
            parts.append(f"{server.engines} engines (loads and runs are those of one)")
        self.say(", ".join(str(part) for part in parts if part))

    def result(self, what: str, run: Mapping[str, Any]) -> None:
        line = f"{what}: {run['achieved_rps']:.3g} requests/s, latency {run['latency_s']:.3g} s"
        if run.get("acceptance_length"):
            line += f", acceptance length {run['acceptance_length']:.2f}"
        self.say(line)

    @contextmanager
    def bar(self, what: str, total: int, unit: str) -> Iterator[Callable[[float], None]]:
        """Yields the function that sets how much is done."""
        text = (TextColumn(what, markup=False), BarColumn(), MofNCompleteColumn(), unit, TimeElapsedColumn())
        with Progress(
            *text, console=self._console, transient=True, disable=not self._console.is_terminal
        ) as bar:
            task = bar.add_task(what, total=total)
            yield lambda done: bar.update(task, completed=min(done, total))

"""What every reader takes and gives: a tool's record in, a run out."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bayes_sd.errors import InputError
from bayes_sd.files import encodable
from bayes_sd.readers.metrics.series import TimeSeries
from bayes_sd.runs.columns import TIME_COLUMNS
from bayes_sd.runs.lengths import shape_column

RAMPED = "the load was ramped up during the run, so it is not one steady load"
PERCENTILES = (50, 90, 95, 99)
# Values that a reader passes to `fill` beside the columns. They do not reach the run table.
DRAFTED_K = "drafted_k"  # The mean draft tokens in a step, where that is below the server's k.
SCHEDULE = "k_by_batch_size"  # vLLM's k by batch size, as JSON.
COPIES = "server_copies"  # Equal, independent servers that shared the load.
ROLE = "pool_role"  # "prefill" or "decode".
IF_MIXTURE = "if_mixture_"  # Before a column's name: its value if the model has experts.
# A file's rank. Of two files with the same run the lower counts, since it has more of what is known.
RUN_TABLE, FULL_RESULT, SUMMARY, LAST_RESORT = range(4)
_PER_SECOND = {"ns": 1e9, "us": 1e6, "ms": 1e3, "s": 1, "sec": 1, "seconds": 1}
# Answers below this share of the length asked for have tokens missing. Those were reasoning tokens if TTFT
# is between these multiples of the time that it takes to generate them.
_SHORT_ANSWERS, _REASONING_TTFT = 0.8, (0.5, 2)
_REASONING_MODEL = re.compile(r"gpt-oss|deepseek-r1|qwq|thinking|reason", re.IGNORECASE)
# With uneven lengths, a mean TPOT differs from (latency - TTFT) / tokens, but by less than this ratio.
_TPOT_DISAGREES = 1.25
# A ramp-up that takes at most this share of a run hardly changes its means.
_BRIEF_RAMP = 0.1
# A column and a cause to warn about. Runs with the same pair share one warning.
Flag = tuple[str, str]


@dataclass
class ToolRun:
    place: str
    values: dict[str, Any]
    flags: list[Flag] = field(default_factory=list)
    # Values that give way to the user's settings.
    defaults: dict[str, Any] = field(default_factory=dict)
    # Whether the client got one token in each streamed chunk, as it does without speculation.
    single_tokens: bool = False
    # As the client counted them. It stands in for the acceptance length where nothing else gives that.
    tokens_per_chunk: float | None = None
    # Its server, if the same file describes one.
    server: "ServerReport | None" = None
    # Figures that are the same in every copy of the run, even one that was rounded for print.
    fingerprint: tuple[float, ...] | None = None
    is_printed: bool = False
    filled_by_settings: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        values, self.values = self.values, {}
        self.add(values)

    def add(self, values: Mapping[str, Any]) -> None:
        """Set the values that are not blank."""
        self.values |= {
            name: encodable(value) if isinstance(value, str) else value
            for name, value in values.items()
            if value is not None and not (isinstance(value, str) and not value)
        }

    def drop(self, *starts: str) -> None:
        """Blank the columns whose names start so."""
        self.values = {name: value for name, value in self.values.items() if not name.startswith(starts)}

    def number(self, column: str) -> float:
        """NaN for a blank, and for text, which validation reports later."""
        try:
            return float(self.values[column])
        except (KeyError, TypeError, ValueError, OverflowError):
            return math.nan


@dataclass(frozen=True)
class ServerReport:
    """Columns that a log or a /metrics dump states about a server, for the runs made against it."""

    path: Path
    values: dict[str, Any]
    served_as: list[str] = field(default_factory=list)


@dataclass
class Contents:
    """What one file gave."""

    runs: list[ToolRun] = field(default_factory=list)
    # Why some of its runs cannot be used.
    refused: list[str] = field(default_factory=list)
    servers: list[ServerReport] = field(default_factory=list)
    rank: int = FULL_RESULT
    # Files of one family in one folder cover the same benchmark, though their figures may differ.
    family: str | None = None
    # A saved answer of Prometheus, which is read together with the others in its folder.
    series: list[TimeSeries] = field(default_factory=list)


class NoRuns(InputError):
    """A sound file that is not meant to be fitted, such as a warm-up."""


class Unrelated(NoRuns):
    """A tool's file that is read with its results, and needs no mention in a folder."""


@dataclass(frozen=True)
class Record:
    """Typed access to parsed JSON by dotted path. Of several paths, the first with a value counts."""

    data: Any
    place: str

    def get(self, *paths: str) -> Any:
        return self._find(paths)[1]

    def _find(self, paths: Iterable[str]) -> tuple[str, Any]:
        for path in paths:
            value = self.data
            if isinstance(value, dict) and path in value:
                value = value[path]
            else:
                for key in path.split("."):
                    value = value.get(key) if isinstance(value, dict) else None
            if value is not None and value != "":
                return path, value
        return "", None

    def part(self, *paths: str) -> "Record":
        return Record(self.get(*paths), self.place)

    def parts(self, path: str) -> list["Record"]:
        """The items of a list, and none of anything else."""
        items = self.get(path)
        return [Record(item, self.place) for item in items] if isinstance(items, list) else []

    def text(self, *paths: str) -> str | None:
        value = self.get(*paths)
        return value if isinstance(value, str) else None

    def number(self, *paths: str, per_unit: float = 1) -> float | None:
        path, value = self._find(paths)
        number = math.nan if value is None else self._float(value, path)
        return None if math.isnan(number) else number / per_unit

    def required(self, *paths: str) -> float:
        number = self.number(*paths)
        if number is None:
            raise self.error(f"{paths[0]} is missing")
        return number

    def numbers(self, path: str) -> list[float]:
        values = self.get(path)
        if values is not None and not isinstance(values, list):
            raise self.error(f"{path} should be a list of numbers, not {_short(values)}")
        return [self._float(value, path) for value in values or ()]

    def _float(self, value: Any, path: str) -> float:
        try:
            if not isinstance(value, bool):
                return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.error(f"{path} should be a number, not {_short(value)}")

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.place}: {cause}")


def known(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that are None."""
    return {name: value for name, value in values.items() if value is not None}


def _short(value: Any) -> str:
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:40]


def read_each[R](records: Iterable[R], read: Callable[[R], ToolRun]) -> Contents:
    """One unusable run does not lose the others of its file."""
    contents = Contents()
    for record in records:
        try:
            run = read(record)
            if not run.values.keys() & set(TIME_COLUMNS):
                raise InputError(f"{run.place}: it holds no latency, TTFT or TPOT")
            contents.runs.append(run)
        except InputError as error:
            contents.refused.append(str(error))
    return contents


def run_places(path: Path, count: int) -> list[str]:
    """How messages name each of a file's runs."""
    return [f"{path} run {number}" for number in range(1, count + 1)] if count > 1 else [str(path)]


def time_columns(
    metric: str, summary: Record, keys: Mapping[str, str], per_unit: float = 1
) -> dict[str, Any]:
    """The columns of one time. `keys` says where the summary keeps "mean", "std", "p50" and so on."""
    times = {statistic: summary.number(key, per_unit=per_unit) for statistic, key in keys.items()}
    # Tools write 0 for a time they could not measure, such as TPOT with one output token.
    columns = {f"{metric}_s": times["mean"] or None}
    columns |= {f"{metric}_p{p}_s": times[f"p{p}"] or None for p in PERCENTILES}
    if metric == "latency" and times["mean"]:
        columns["latency_sd_s"] = times.get("std")
    return columns


def per_second(summary: Record) -> float:
    """How many of the unit that a time's summary names make a second."""
    unit = (summary.text("unit", "units") or "").lower().removesuffix("/token")
    if summary.data is not None and unit not in _PER_SECOND:
        raise summary.error(f"a time has the unknown unit {unit!r}")
    return _PER_SECOND.get(unit, 1)


def length_columns(column: str, summary: Record, keys: Mapping[str, str]) -> dict[str, Any]:
    """The mean, sd and shape of one length, with `keys` as for a time."""
    lengths = {statistic: summary.number(key) for statistic, key in keys.items()}
    shape = shape_column(column, lengths["mean"], [lengths[f"p{p}"] for p in PERCENTILES])
    return {column: lengths["mean"], f"{column}_sd": lengths.get("std")} | shape


def tpot_from_latency(values: Mapping[str, Any]) -> float | None:
    latency, ttft, length = (values.get(name) for name in ("latency_s", "ttft_s", "output_tokens"))
    if latency and ttft and length and latency > ttft and length > 1:
        return (latency - ttft) / (length - 1)
    return None


def correct_tpot(run: ToolRun) -> None:
    """Some versions of some tools average over chunks, or over all requests together."""
    per_token, stated = tpot_from_latency(run.values), run.values.get("tpot_s")
    if per_token and stated and not 1 / _TPOT_DISAGREES < per_token / stated < _TPOT_DISAGREES:
        run.drop("tpot")
        run.values["tpot_s"] = per_token
        cause = "the file's figure is not per token, so it was derived from latency and TTFT"
        run.flags.append(("tpot_s", cause))


def drop_hidden_reasoning(run: ToolRun, asked: float | None) -> None:
    """A tool that reads only the answer's text counts no reasoning token, and times the one after them."""
    counted, ttft, tpot = map(run.number, ("output_tokens", "ttft_s", "tpot_s"))
    if not asked or not counted < _SHORT_ANSWERS * asked:
        return
    least, most = (multiple * (asked - counted) * tpot for multiple in _REASONING_TTFT)
    if ttft > least and (ttft < most or _REASONING_MODEL.search(str(run.values.get("model")))):
        run.drop("output_tokens", "ttft")
        cause = (
            f"the tool leaves out reasoning tokens: it counted {counted:.0f} of the {asked:g} asked for, and "
            "its TTFT includes the rest. Neither is used; set output_tokens to the server's own mean"
        )
        run.flags.append(("output_tokens", cause))


def load_columns(rate: float | None, cap: float | None, arrivals: str = "poisson") -> dict[str, Any]:
    if rate is None or rate == math.inf:
        return {"arrivals": "closed" if cap else None, "concurrency": cap}
    return {"arrivals": arrivals, "rps": rate, "concurrency": cap}


def burst_or_load(run: ToolRun, rate: float | None, cap: float | None, sent: float) -> dict[str, Any]:
    """At an infinite rate the cap is the load, unless there are too few requests to reach it."""
    if rate == math.inf and (not cap or cap > sent):
        cap = sent
    if rate == math.inf and cap == sent > 1:
        cause = "all requests were sent at once: one draining wave, which tells less than a steady load"
        run.flags.append(("concurrency", cause))
    return load_columns(rate, cap)


def check_no_ramp(record: Record, ramp_s: float | None, duration_s: float | None) -> None:
    if ramp_s and ramp_s > _BRIEF_RAMP * (duration_s or 0):
        raise record.error(RAMPED)


def new_run(record: Record, completed: float, failed: float | None) -> ToolRun:
    """With its request counts. It is refused if no request succeeded, and flagged if some failed."""
    if completed <= 0:
        raise record.error(f"all {failed:g} requests failed" if failed else "no request was completed")
    run = ToolRun(record.place, {"requests": completed, "failed": failed})
    if failed and failed > 0:
        cause = f"{failed:g} of {completed + failed:g} requests failed; the times cover only the others"
        run.flags.append(("failed", cause))
    return run

"""Guessing from the names of its fields how JSON in nobody's format maps to our columns."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from bayes_sd.errors import InputError
from bayes_sd.runs.columns import NUMBER_COLUMNS, TIME_COLUMNS, column_of, known_column, snake_case

_DEEPEST, _MOST_FIELDS = 6, 2000
_NUMBER = re.compile(r"\d{1,30}(?:\.\d*)?(?:e[+-]?\d+)?|inf")
_MEAN = r"mean|avg|average"
# Our name for a time or a column -> what people call it. The first that a field's name holds counts.
_TIMES = {
    "ttft": r"ttft|first_token",
    "tpot": r"tpot|(?:per|inter)_(?:output_)?token|itl",
    "latency": r"latency|e2el?|end_to_end|response_time",
}
_LENGTH = r"(?:tokens?|len|length|seq_len|sequence_length)"
_OTHERS = {
    "model": r"llm|model_path|checkpoint",
    "hardware": r"gpu(?:_name|_type|_model)?|accelerator|device",
    "gpus": r"tp|tp_size|tensor_parallel(?:_size)?|gpu_count",
    "k": r"(?:num_)?(?:spec|draft)_tokens",
    "input_tokens": rf"isl|(?:input|prompt|in)_{_LENGTH}|tokens_in",
    "output_tokens": rf"osl|(?:output|completion|generated|out)_{_LENGTH}|tokens_out",
    "concurrency": r"(?:num_|concurrent_)?(?:users|clients)|concurrent_requests|conc|parallel",
    "rps": r"rate|(?:target|offered|arrival)_(?:rate|[rq]ps)",
    "achieved_rps": r"(?:achieved|actual)_(?:rate|qps)|(?:requests?|req)_per_(?:s|sec|second)",
    "requests": r"completed|(?:successful|num|completed)_requests",
}
# Without a unit, a time above these is more likely in milliseconds.
_SLOWEST_S = {"ttft": 10, "tpot": 1, "latency": 200}
_UNITS = {"s": "s", "sec": "s", "secs": "s", "seconds": "s", "ms": "ms", "msec": "ms", "milliseconds": "ms"}
# A name with one of these is of another statistic, or in a unit that a mapping cannot give.
_NOT_OURS = re.compile(r"min|max|std\w*|sd|var|sum|count|total|p?\d+|us|ns|normalized|slo|target")


class Field(NamedTuple):
    path: str
    remark: str


class Proposal(NamedTuple):
    records: str | None
    fields: dict[str, Field]


class UnknownFormat(InputError):
    """Sound JSON or YAML that no reader knows."""

    def __init__(self, message: str, proposal: Proposal | None = None) -> None:
        super().__init__(message)
        self.proposal = proposal


def propose_mapping(document: Any) -> Proposal | None:
    """None if no field looks like a time. The runs are the first list of objects that have one."""
    document = document[0] if isinstance(document, list) and document else document
    leaves = _flat(document)
    for path, value in leaves.items():
        own = _fields(_flat(value[0])) if isinstance(value, list) and value else {}
        if _has_times(own):
            # Times outside the list summarise all the runs, so they belong to none.
            shared = {name: field for name, field in _fields(leaves).items() if not _has_times([name])}
            return Proposal(path, shared | own)
    return Proposal(None, fields) if _has_times(fields := _fields(leaves)) else None


def _flat(document: Any) -> dict[str, Any]:
    return dict(islice(_leaves(document), _MOST_FIELDS))


def _leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and depth < _DEEPEST:
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else str(key), depth + 1)
    elif path:
        yield path, value


def _has_times(headings: Iterable[str]) -> bool:
    return any(column_of(heading) in TIME_COLUMNS for heading in headings)


def _fields(leaves: dict[str, Any]) -> dict[str, Field]:
    found: dict[str, tuple[str, Field]] = {}
    # Inter-token latency may be the time of a whole step, so any other name for TPOT is preferred.
    for path, value in sorted(leaves.items(), key=lambda leaf: "itl" in _words(leaf[0]).split("_")):
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            continue
        is_number, parent = _NUMBER.fullmatch(str(value)) is not None, "".join(path.rpartition(".")[:2])
        unit = str(leaves.get(f"{parent}unit") or leaves.get(f"{parent}units") or "")
        heading, remark = (is_number and _time(path, float(value), unit)) or (_column(path), "")
        if (known := known_column(heading)) and is_number == (known[0] in NUMBER_COLUMNS):
            found.setdefault(known[0], (heading, Field(path, f"{ascii(value)[:40]} in the first{remark}")))
    return dict(found.values())


def _time(path: str, value: float, unit: str) -> tuple[str, str] | None:
    name = re.sub(r"(?:percentiles?|quantiles?)_(?=\d)", "p", _words(path))
    metric = next(
        (ours for ours, theirs in _TIMES.items() if re.search(f"(?:^|_)(?:{theirs})(?:_|$)", name)), None
    )
    words = name.replace("median", "p50").split("_")
    level = next((word for word in words if word in ("p50", "p90", "p95", "p99")), "")
    if metric is None or any(_NOT_OURS.fullmatch(word) for word in words if word != level):
        return None
    stated = next((_UNITS[word] for word in (unit.lower(), *words) if word in _UNITS), None)
    if unit and not stated:
        return None
    guessed = "ms" if value > _SLOWEST_S[metric] else "s"
    remark = "" if stated else "; the unit is a guess: end the name in _s or _ms"
    remark += "; under speculation it may be for a step, and not a token" if "itl" in words else ""
    return "_".join(filter(None, (metric, level, stated or guessed))), remark


def _words(name: str) -> str:
    return snake_case(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


def _column(path: str) -> str:
    """By the longest end of the path that names one, as in setup.gpu.name or lengths.isl.mean."""
    parts = list(map(_words, path.split(".")))[-_DEEPEST:]
    for start in range(len(parts)):
        name = re.sub(rf"^(?:{_MEAN})_|_(?:{_MEAN}|value)$", "", "_".join(parts[start:]))
        if (known := known_column(name)) and known[0] not in ("source", *TIME_COLUMNS):
            return name if known[1] != 1 else known[0]
        if ours := next((ours for ours, theirs in _OTHERS.items() if re.fullmatch(theirs, name)), None):
            return ours
    return ""

"""What a vLLM log or a /metrics dump says about the server: its arguments, KV cache and acceptance."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bayes_sd.errors import InputError
from bayes_sd.readers.metrics import acceptance_columns, parse_metrics
from bayes_sd.readers.records import ENGINES, Contents, ServerReport
from bayes_sd.readers.server_arguments import server_arguments

_ARGUMENTS = "non-default args:"
_ACCEPTANCE = "SpecDecoding metrics:"
_KV_CACHE = re.compile(r"KV cache size: (\d[\d,]{0,15}) tokens")
_VERSION = re.compile(r"LLM engine \(v(\d[\w.]*)|vLLM API server version (\d[\w.]*)")
_SHARES = re.compile(r"Per-position acceptance rate: ((?:\d\.\d+(?:, )?)+)")


def is_metrics(text: str) -> bool:
    return re.search(r"\nvllm:\w+[{ ]", f"\n{text}") is not None


def is_log(text: str) -> bool:
    return _ARGUMENTS in text or _ACCEPTANCE in text or _KV_CACHE.search(text) is not None


def read_metrics(text: str, path: Path) -> Contents:
    metrics = parse_metrics(text, str(path))
    if len(metrics.models) > 1:
        raise InputError(
            f"{path}: mixes the metrics of {' and '.join(metrics.models[:3])}; save one server's"
        )
    accepted = metrics.accepted_by_position
    if metrics.total("spec_decode_num_accepted_tokens_total") not in (None, sum(accepted)) and (
        metrics.total("request_success_total") is None
    ):
        raise InputError(f"{path}: the counts by position do not add up; the file may be cut off")
    values: dict[str, Any] = {
        "model": next(iter(metrics.models), None),
        "kv_cache_tokens": metrics.kv_cache_tokens,
        ENGINES: metrics.engines if metrics.engines > 1 else None,
    }
    if accepted:
        values |= {"k": len(accepted)} | acceptance_columns(
            metrics.total("spec_decode_num_drafts_total") or 0, accepted
        )
    elif metrics.total("request_success_total") is not None and "vllm:spec_decode" not in text:
        values["k"] = 0  # The counters exist only when speculation is configured.
    return Contents(servers=[ServerReport(path, _known(values))])


def read_log(text: str, path: Path) -> Contents:
    """One report for each server start in the log."""
    before, *starts = text.replace("\N{NO-BREAK SPACE}", " ").split(_ARGUMENTS)
    reports = [_read_start(part, path, has_arguments=True) for part in starts]
    if not starts or _ACCEPTANCE in before:
        reports.insert(0, _read_start(before, path, has_arguments=False))
    elif version := _VERSION.search(before):
        reports[0].values.setdefault("engine", f"vllm {version[1] or version[2]}")
    if not any(report.values for report in reports):
        raise InputError(f"{path}: a vLLM log, but with no whole line about acceptance or the KV cache")
    return Contents(servers=[report for report in reports if report.values])


def _read_start(text: str, path: Path, *, has_arguments: bool) -> ServerReport:
    arguments = _arguments(text.partition("\n")[0]) if has_arguments else None
    values: dict[str, Any] = {}
    served: Any = None
    if arguments is not None:
        model = arguments.get("model") or arguments.get("model_tag")
        values = {"model": model if isinstance(model, str) else None} | server_arguments(arguments)
        served = arguments.get("served_model_name")
        if not any(str(name).startswith("spec") for name in arguments) and _ACCEPTANCE not in text:
            values["k"] = 0
    if version := _VERSION.search(text):
        values["engine"] = f"vllm {version[1] or version[2]}"
    if sizes := _KV_CACHE.findall(text):
        values["kv_cache_tokens"] = float(sizes[-1].replace(",", ""))
    intervals = [
        interval for part in text.split(_ACCEPTANCE)[1:] if (interval := _interval(part.partition("\n")[0]))
    ]
    if len({len(interval.shares) for interval in intervals}) > 1:
        raise InputError(
            f"{path}: its SpecDecoding lines are of different k; keep one server start in a file"
        )
    if intervals:
        k = len(intervals[0].shares)
        # Counts are pooled: a mean of the rates would weigh an idle interval like a busy one.
        accepted = [sum(each.shares[position] * each.drafts for each in intervals) for position in range(k)]
        values |= {"k": k} | acceptance_columns(sum(each.drafts for each in intervals), accepted)
    names = [name for name in (served if isinstance(served, list) else [served]) if isinstance(name, str)]
    return ServerReport(path, _known(values), names)


def _arguments(line: str) -> dict[Any, Any] | None:
    """The dict that vLLM prints. Values that are not plain data, such as config objects, are left out."""
    try:
        tree = ast.parse(
            re.sub(r"<[^<>]*>", "None", line[: line.rfind("}") + 1]).strip()[:50_000], mode="eval"
        ).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    if not isinstance(tree, ast.Dict):
        return None
    arguments = {}
    for key, value in zip(tree.keys, tree.values, strict=True):
        if isinstance(key, ast.Constant):
            try:
                arguments[key.value] = ast.literal_eval(value)
            except (ValueError, TypeError, RecursionError):
                arguments[key.value] = ""
    return arguments


@dataclass(frozen=True)
class _Interval:
    drafts: int
    shares: list[float]


def _interval(line: str) -> _Interval | None:
    """One SpecDecoding line. Its fields are found by label, since their order changed between versions."""
    accepted, drafted = (
        re.search(rf"{label}: (\d{{1,15}}) tokens", line) for label in ("Accepted", "Drafted")
    )
    listed = _SHARES.search(line)
    # A line that stops inside the list would give too small a k.
    if not (accepted and drafted and listed and "Draft acceptance rate" in line):
        return None
    shares = [float(share) for share in re.findall(r"\d\.\d+", listed[1])]
    # The line omits the number of drafts. It is drafted / k, unless some drafts were shorter than k.
    drafts = round(int(drafted[1]) / len(shares))
    per_draft = sum(shares)
    if per_draft > 0 and abs(per_draft * drafts - int(accepted[1])) > 0.0005 * len(shares) * drafts:
        drafts = round(int(accepted[1]) / per_draft)
    return _Interval(drafts, shares)


def _known(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}

"""What the lines of a server's log say about one start: its arguments, KV cache and acceptance."""

import ast
import operator
import re
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from bayes_sd.readers.logs.server_arguments import (
    UNLESS_STATED,
    engine_name,
    server_arguments,
    sglang_arguments,
    unquantised_precision,
)
from bayes_sd.readers.metrics.scrape import acceptance_columns
from bayes_sd.readers.records import ServerReport, known
from bayes_sd.runs.columns import ENGINES

VLLM_START, SGLANG_START = "non-default args:", "server_args=ServerArgs("
ACCEPTANCE_LINE, CACHE_LINE, ENGINE_LINE = "SpecDecoding metrics:", "KV cache size: ", "LLM engine (v"
# vLLM logs it over its last thousand requests, which is the nearest that a log has to one run's.
_HIT_RATE = re.compile(r"Prefix cache hit rate: (\d\d?\.\d|100\.0)%")
API_VERSION = re.compile(r"vLLM API server version (\d[\w.+]*)")
# A whole date before the message, or else the month of vLLM's own stamp, which has no year.
_DATE = re.compile(r"(20\d\d)[-/]([01]\d)[-/][0-3]\d|(?:INFO|DEBUG) ([01]\d)-[0-3]\d ")
# Every line that `LoggedStart.add` has a use for holds one of these.
LOG_PHRASES = (
    *(VLLM_START, SGLANG_START, ACCEPTANCE_LINE, CACHE_LINE, ENGINE_LINE, "vLLM API server version"),
    *("Using max model len", "Maximum concurrency for", "prefill is enabled with", "max_total_num_tokens="),
    "Prefix cache hit rate: ",
)
# Longer than any real line of arguments, and short enough to parse at once.
_LONGEST_ARGUMENTS = 50_000
_COUNT = r"(\d[\d,]{0,15})"
_COUNTS = (
    ("kv_cache_tokens", re.compile(rf"{CACHE_LINE}{_COUNT} tokens|max_total_num_tokens={_COUNT}, ")),
    # The logged size of a hybrid or windowed model's cache holds only at this length.
    ("max_model_len", re.compile(rf"Using max model len {_COUNT}|concurrency for {_COUNT} tokens per")),
    ("max_num_batched_tokens", re.compile(rf"enabled with max_num_batched_tokens={_COUNT}\.")),
)
_KEYWORD = re.compile(r"(?<![\w.])(\w+)=('[^']*'|[^,()\s]+)(?=[,)])")
_SPECULATIVE = re.compile(r"speculative_config=SpeculativeConfig(\([^()]*\))")
_ACCEPTED, _DRAFTED = (re.compile(rf"{label}: (\d{{1,15}}) tokens") for label in ("Accepted", "Drafted"))
_SHARES = re.compile(r"Per-position acceptance rate: (\d\.\d+(?:, \d\.\d+)*)")
# Rates by position are logged with three decimals.
_SHARE_ROUNDING = 0.0005


class AcceptanceCounts:
    """Counts are pooled: a mean of the lines' rates would weigh an idle interval like a busy one."""

    def __init__(self) -> None:
        self.drafts = self.drafted = 0
        self.accepted: list[float] = []
        self.mixes_k = False

    def add(self, drafts: int, drafted: int, accepted: list[float]) -> None:
        if self.accepted and len(accepted) != len(self.accepted):
            self.mixes_k = True
            return
        self.drafts, self.drafted = self.drafts + drafts, self.drafted + drafted
        self.accepted = list(map(operator.add, self.accepted, accepted)) if self.accepted else accepted

    @property
    def columns(self) -> dict[str, Any]:
        if not self.accepted or self.mixes_k:
            return {}
        return {"k": len(self.accepted)} | acceptance_columns(self.drafts, self.accepted, self.drafted)


class LoggedStart:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.served_as: list[str] = []
        # vLLM's version, and the line that tells it.
        self.version: tuple[str, str] | None = None
        self.acceptance = AcceptanceCounts()
        # Since the last benchmark result in the same log.
        self.recent = AcceptanceCounts()

    def add(self, line: str) -> None:
        if ACCEPTANCE_LINE in line:
            if self.values.get("k") == 0:
                del self.values["k"]
            if interval := _interval(line):
                self.acceptance.add(*interval)
                self.recent.add(*interval)
        elif VLLM_START in line:
            self._add_arguments(_printed_dict(line.partition(VLLM_START)[2]))
        elif SGLANG_START in line:
            arguments = keywords(line.partition(SGLANG_START)[2])
            self.values |= {"model": arguments.get("model_path"), "engine": "sglang"}
            self.values |= sglang_arguments(arguments)
            self.served_as = names_in(arguments.get("served_model_name"))
        elif ENGINE_LINE in line:
            if version := re.match(r"\d[\w.+]*", text := line.partition(ENGINE_LINE)[2]):
                self.version = version[0], line
            self._add_engine(text)
        elif hits := _HIT_RATE.search(line):
            self.values["prefix_hit_rate"] = float(hits[1]) / 100 or None
        else:
            for column, pattern in _COUNTS:
                if count := pattern.search(line):
                    self.values[column] = float((count[1] or count[2]).replace(",", ""))

    def report(self, path: Path) -> ServerReport:
        values = self.values | self.acceptance.columns
        if self.version:
            version, line = self.version
            values["engine"] = engine_name("vllm", version, _month(line, path))
        return ServerReport(path, known(values), self.served_as)

    def _add_arguments(self, arguments: dict[Any, Any] | None) -> None:
        if arguments is None:
            return
        model = names_in(arguments.get("model") or arguments.get("model_tag"))
        self.values |= {"model": next(iter(model), None)} | UNLESS_STATED | server_arguments(arguments)
        self.served_as = names_in(arguments.get("served_model_name"))
        if not any(str(name).startswith("spec") for name in arguments):
            self.values["k"] = 0

    def _add_engine(self, text: str) -> None:
        """This line has the settings as vLLM resolved them, from its defaults and the checkpoint."""
        resolved = keywords(_SPECULATIVE.sub("", text))
        if speculative := _SPECULATIVE.search(text):
            config = keywords(speculative[1])
            resolved["speculative_config"] = config | {
                "num_speculative_tokens": config.get("num_spec_tokens")
            }
        elif resolved.get("speculative_config") is not None or "SpeculativeConfig" in text:
            resolved.pop("speculative_config", None)
        values = server_arguments(resolved)
        values.pop(ENGINES, None)  # Only the arguments say who balances the engines.
        if resolved.get("quantization", "") is None:
            values["precision"] = unquantised_precision(str(resolved.get("dtype") or ""))
        self.values = known(self.values)
        self.values |= known({"model": next(iter(names_in(resolved.get("model"))), None)} | values)
        self.served_as = self.served_as or names_in(resolved.get("served_model_name"))


def _month(line: str, path: Path) -> str:
    """As 2026-03. Without a year on the line, it is the last such month before the file was written."""
    date = _DATE.search(line[:200])
    if date is None or date[1]:
        return f"{date[1]}-{date[2]}" if date else ""
    saved = datetime.fromtimestamp(path.stat().st_mtime if path.exists() else time.time())
    return f"{saved.year - (int(date[3]) > saved.month)}-{date[3]}"


def names_in(value: Any) -> list[str]:
    return [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]


def keywords(text: str) -> dict[str, Any]:
    """The plain `name=value` pairs of a printed object. Of a repeated name, the first counts."""
    words = {"None": None, "True": True, "False": False}
    pairs = _KEYWORD.findall(text[:_LONGEST_ARGUMENTS])
    return {name: words.get(value, value.strip("'")) for name, value in reversed(pairs)}


def _printed_dict(line: str) -> dict[Any, Any] | None:
    """The dict that vLLM prints. Values that are not plain data, such as config objects, are left out."""
    text = re.sub(r"<[^<>]*>", "None", line[: line.rfind("}") + 1]).strip()
    try:
        tree = ast.parse(text[:_LONGEST_ARGUMENTS], mode="eval").body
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
                arguments[key.value] = ast.unparse(value) if key.value == "kv_transfer_config" else ""
    return arguments


def _interval(line: str) -> tuple[int, int, list[float]] | None:
    """A line's drafts, their tokens, and those accepted by position. The order of its fields has changed."""
    accepted, drafted, listed = _ACCEPTED.search(line), _DRAFTED.search(line), _SHARES.search(line)
    # A line that stops inside the list would give too small a k.
    if not (accepted and drafted and listed and "Draft acceptance rate" in line):
        return None
    shares = list(map(float, listed[1].split(", ")))
    # The line omits the number of drafts. It is drafted / k, unless some drafts were shorter than k.
    drafts, per_draft = round(int(drafted[1]) / len(shares)), sum(shares)
    if per_draft > 0 and abs(per_draft * drafts - int(accepted[1])) > _SHARE_ROUNDING * len(shares) * drafts:
        drafts = round(int(accepted[1]) / per_draft)
    return drafts, int(drafted[1]), [share * drafts for share in shares]

"""Parsing JSON, JSON Lines and YAML within limits of size and depth."""

import json
import re
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

import msgspec

from bayes_sd.errors import InputError
from bayes_sd.files import check_size, opened
from bayes_sd.runs.reading import MAX_ROWS

MAX_JSON_BYTES = 1024 * 2**20
MAX_DEPTH = 100
# GuideLLM's requests lie this deep: in a benchmark, which is in a list, in the report, in the file.
_BENCHMARK_DEPTH = 4
_MAX_FIELD_BYTES = 32 * 2**20
# Per-request records, which are nearly all of a large file and of no use to a run table.
_BULK = ("requests", "generated_texts", "errors", "itls", "ttfts", "inter_chunk_latency")
_JSON_START = re.compile(r"\s*(\{|\[\s*[\[\]{])")
_YAML_REPORT = re.compile(r"\n(?:benchmarks:|scenario:\r?\n)")
_SPACE = re.compile(r"\s*")
_YAML_WORDS = {"null": None, "~": None, "": None, ".inf": "inf", ".nan": None}
# The end of a key. A quote with a backslash before it is inside a string, and so ends none.
_AFTER_KEY = re.compile(rb'[^\\]": ?$')


def parse_json(text: str, path: Path) -> list[Any]:
    """Every top-level value: tools append one for each run, with or without a line between.

    After the first sound value, a damaged one is listed as an `InputError`, so that the rest are not lost.
    """
    decoder, values, position = json.JSONDecoder(), [], 0
    try:
        while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            value, position = decoder.raw_decode(text, position)
            values.append(value)
            if len(values) > MAX_ROWS:
                raise InputError(f"{path}: more than the limit of {MAX_ROWS:,} records")
    except InputError:
        raise
    except json.JSONDecodeError as error:
        cut = error.msg.startswith("Unterminated") or not re.search(r"[,}\]]", text[error.pos :])
        cause = "the JSON is cut off" if cut else f"not valid JSON ({error.msg})"
        damage = InputError(f"{path} line {error.lineno}: {cause}")
        if not values:
            raise damage from error
        later_lines = text[position:].split("\n")[1:MAX_ROWS]
        values += [damage, *_whole_lines(later_lines, path, text.count("\n", 0, position) + 2)]
    except RecursionError as error:
        raise InputError(f"{path}: the JSON is nested too deeply to be a benchmark result") from error
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({str(error)[:60]})") from error
    return values


def is_json(text: str) -> bool:
    return _JSON_START.match(text) is not None


def is_yaml(text: str, path: Path) -> bool:
    return not {".yaml", ".yml"}.isdisjoint(path.suffixes) or _YAML_REPORT.search(f"\n{text}") is not None


def whole(documents: list[Any]) -> list[Any]:
    """The documents of `parse_json`, for a reader that refuses a file with any damaged part."""
    if damage := [document for document in documents if isinstance(document, InputError)]:
        raise damage[0]
    return documents


def _whole_lines(lines: list[str], path: Path, first: int) -> list[Any]:
    values = []
    for number, line in enumerate(lines, start=first):
        if line.startswith("{"):
            try:
                values.append(json.loads(line))
            except (ValueError, RecursionError):
                values.append(InputError(f"{path} line {number}: not valid JSON"))
    return values


def parse_large_json(path: Path) -> list[Any]:
    """As `parse_json`, but the per-request bulk is skipped over and never built."""
    data = bytearray(check_size(path, MAX_JSON_BYTES, "a JSON file", "; keep fewer per-request records"))
    with opened(path) as file:
        # In pieces, since an unpacking reader would otherwise hold a second copy of the whole.
        for start in range(0, len(data), _MAX_FIELD_BYTES):
            piece = file.read(min(_MAX_FIELD_BYTES, len(data) - start))
            data[start : start + len(piece)] = piece
    # Python writes these bare, which strict JSON does not allow. They are replaced in place, to save a copy.
    for word, replacement in ((b"NaN", b'"" '), (b"Infinity", b'"inf"   ')):
        for match in re.finditer(word + rb"(?=\s*[,}])", data):
            if _AFTER_KEY.search(data, max(match.start() - 5, 0), match.start()):
                data[match.start() : match.end()] = replacement

    def slim(fields: dict[str, msgspec.Raw]) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for key, raw in fields.items():
            if key == "benchmarks":
                kept[key] = list(map(slim, msgspec.json.decode(raw, type=list[dict[str, msgspec.Raw]])))
            elif key == "metrics":
                kept[key] = slim(msgspec.json.decode(raw, type=dict[str, msgspec.Raw]))
            elif key not in _BULK and len(raw) < _MAX_FIELD_BYTES:
                kept[key] = msgspec.json.decode(raw)
        return kept

    try:
        view = memoryview(data)[len(BOM_UTF8) if data.startswith(BOM_UTF8) else 0 :]
        return [slim(fields) for fields in msgspec.json.Decoder(dict[str, msgspec.Raw]).decode_lines(view)]
    except RecursionError as error:
        raise InputError(f"{path}: the JSON is nested too deeply to be a benchmark result") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = (
            "the JSON is cut off" if "truncated" in str(error) else f"not a valid result in JSON ({error})"
        )
        raise InputError(f"{path}: {cause}") from error


def parse_yaml(text: str, path: Path) -> Any:
    """Plain data from YAML. Scalars other than null stay text, and the per-request bulk is skipped.

    It is built from events because PyYAML's own loader builds every request's record,
    and overflows the C stack on deep nesting.
    """
    import yaml

    root: list[Any] = []
    # Each open list or mapping, with the key that awaits its value.
    stack: list[tuple[Any, list[Any]]] = [(root, [])]
    anchors: dict[str | None, Any] = {}
    skipping = 0
    try:
        for event in yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            parent, key = stack[-1]
            opens = isinstance(event, yaml.CollectionStartEvent)
            closes = isinstance(event, yaml.CollectionEndEvent)
            if len(stack) + skipping > MAX_DEPTH:
                raise InputError(f"{path}: the YAML is nested too deeply to be a benchmark result")
            if skipping or (
                opens and key == ["requests"] and len(stack) == _BENCHMARK_DEPTH and "benchmarks" in root[0]
            ):
                skipping += opens - closes
                key.clear()
                continue
            value: Any
            if closes:
                stack.pop()
                continue
            if opens:
                value = {} if isinstance(event, yaml.MappingStartEvent) else []
                stack.append((value, []))
            elif isinstance(event, yaml.ScalarEvent):
                value = _YAML_WORDS.get(event.value, event.value) if not event.style else event.value
            elif isinstance(event, yaml.AliasEvent):
                value = anchors.get(event.anchor)
            else:
                continue
            anchors[getattr(event, "anchor", None)] = value
            if isinstance(parent, list):
                parent.append(value)
            elif key:
                parent[key.pop()] = value
            else:
                key.append(value if isinstance(value, str) else "")
    except yaml.YAMLError as error:
        raise InputError(f"{path}: damaged or cut-off YAML: {' '.join(str(error).split())[:160]}") from error
    return root[0] if root else None

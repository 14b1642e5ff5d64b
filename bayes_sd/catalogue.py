"""What is known about common LLMs and GPUs, found under the names that people use for them."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from bayes_sd.errors import InputError
from bayes_sd.files import MODELS_DIR, read_toml


@dataclass(frozen=True)
class LLM:
    name: str
    params_b: float
    active_params_b: float
    experts: int | None
    experts_per_token: int | None
    layers: int | None
    # At 16 bits, over the layers whose cache grows with the context.
    kv_bytes_per_token: float | None


@dataclass(frozen=True)
class GPU:
    name: str
    vendor: str
    memory_gb: float
    bandwidth_gb_s: float
    # Dense peak by "bf16", "fp8" and "fp4", where the GPU supports them.
    tflops: dict[str, float]


_Entries = dict[str, dict[str, Any]]
_NOTES = ("aliases", "source")
_FIELDS = {
    "llm": ("params_b", "active_params_b", "experts", "experts_per_token", "layers", "kv_bytes_per_token"),
    "gpu": ("memory_gb", "bandwidth_gb_s", "tflops", "vendor"),
}
_REQUIRED = {"llm": ("params_b",), "gpu": ("memory_gb", "bandwidth_gb_s", "tflops")}

# Words that mark a fine-tune or a quantisation: the architecture stays the same.
_LLM_VARIANT = re.compile(
    r"(?<![a-z0-9.])(meta|instruct|it|chat|base|hf|thinking|2507|v0\.[123]|quantized(\.w\da\d+)?|w\da\d+"
    r"|(nv|mx)?fp\d+|bf16|int[48]|[48]bit|awq|gptq|bnb|gguf|dynamic|static|block|kv)(?![a-z0-9])"
)
_GPU_FILLER = re.compile(r"\b(nvidia|amd|tesla|geforce|instinct|tensor core|gpu|oam|hbm\d?e?)\b")


def model_basename(name: str) -> str:
    """The model's own name, from a hub id, a folder or a path into the Hugging Face cache."""
    cached = re.search(r"models--[^/\\]+?--([^/\\]+)", name)
    return cached[1] if cached else re.split(r"[/\\]", name.strip().rstrip("/\\"))[-1]


def _llm_key(name: str) -> tuple[str, ...]:
    plain = _LLM_VARIANT.sub(" ", model_basename(name).lower())
    return tuple(re.findall(r"[^\W\d_]+|\d+(?:\.\d+)?", plain))


def _gpu_key(name: str) -> tuple[str, ...]:
    text = _GPU_FILLER.sub(" ", re.sub(r"[\W_]+", " ", name.lower()))
    text = re.sub(r"\b(\d{2,3}) ?g(?:i?b)?\b", r"\1gb", text)
    text = re.sub(r"sxm ?\d?\b", " sxm", text)
    text = re.sub(r"pci ?e\b", " pcie", text)
    text = re.sub(r"\b(rtx|mi) (?=\d)", r"\1", text)
    return tuple(sorted(text.split()))


_KEY = {"llm": _llm_key, "gpu": _gpu_key}


class Catalogue:
    """LLMs and GPUs by name. A name that could mean two different things finds nothing."""

    def __init__(self, llms: _Entries, gpus: _Entries) -> None:
        self._entries = {"llm": llms, "gpu": gpus}
        self._names = {
            kind: {
                _KEY[kind](spelling): name
                for name, entry in entries.items()
                for spelling in (name, *entry.get("aliases", ()))
            }
            for kind, entries in self._entries.items()
        }

    def llm(self, name: str) -> LLM | None:
        found = self._find("llm", name)
        if found is None:
            return None
        entry = self._entries["llm"][found]
        fields: dict[str, Any] = (
            dict.fromkeys(_FIELDS["llm"]) | {"active_params_b": entry["params_b"]} | entry
        )
        return LLM(found, *(fields[name] for name in _FIELDS["llm"]))

    def gpu(self, name: str) -> GPU | None:
        found = self._find("gpu", name)
        if found is None:
            return None
        entry = self._entries["gpu"][found]
        return GPU(
            found, entry.get("vendor", ""), entry["memory_gb"], entry["bandwidth_gb_s"], dict(entry["tflops"])
        )

    def similar_gpus(self, name: str) -> list[str]:
        """Entries for the same chip as `name`, to suggest when it finds nothing."""
        words = _gpu_key(re.sub(r"(?i)^\d+ ?x|x ?\d$", "", name))
        chips = {word for word in words if re.fullmatch(r"[a-z]+\d+[a-z]?", word)}
        return [entry for entry in self._entries["gpu"] if chips & set(_gpu_key(entry))]

    def to_json(self) -> str:
        return json.dumps(self._entries)

    @classmethod
    def from_json(cls, text: str) -> "Catalogue":
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the saved catalogue is damaged: {error}") from error
        return cls({}, {})._extended(document, "the saved catalogue")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Catalogue) and self._entries == other._entries

    def __repr__(self) -> str:
        return f"<Catalogue of {len(self._entries['llm'])} LLMs and {len(self._entries['gpu'])} GPUs>"

    def _find(self, kind: str, name: str) -> str | None:
        key = _KEY[kind](name)
        if kind == "llm" or key in self._names[kind]:
            return self._names[kind].get(key)
        # A stated memory size may be left out of the entry's name, but it must agree with the entry.
        sizes = [word for word in key if re.fullmatch(r"\d+gb", word)]
        found = self._names[kind].get(tuple(word for word in key if word not in sizes))
        if found is None:
            return None
        memory = self._entries[kind][found]["memory_gb"]
        return found if all(math.isclose(int(size[:-2]), memory, rel_tol=0.07) for size in sizes) else None

    def _extended(self, document: Any, source: str) -> "Catalogue":
        if not isinstance(document, dict) or not document.keys() <= _FIELDS.keys():
            raise InputError(f'{source}: a catalogue holds only [llm."NAME"] and [gpu."NAME"] tables')
        merged = {kind: dict(entries) for kind, entries in self._entries.items()}
        for kind, entries in document.items():
            if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
                raise InputError(f'{source}: write each entry as a table, [{kind}."NAME"]')
            spellings: dict[tuple[str, ...], str] = {}
            for name, entry in entries.items():
                place = f'{source}, [{kind}."{name}"]'
                _check_fields(kind, entry, place)
                for spelling in (name, *entry.get("aliases", ())):
                    if not _KEY[kind](spelling):
                        raise InputError(f"{place}: {spelling!r} is too general to name one entry")
                    if (other := spellings.setdefault(_KEY[kind](spelling), name)) != name:
                        raise InputError(f"{place}: {spelling!r} also names {other!r}; keep one of them")
                known = self._find(kind, name) or name
                merged[kind][known] = _overridden(merged[kind].get(known, {}), entry)
                _check_whole(kind, merged[kind][known], place)
        return Catalogue(merged["llm"], merged["gpu"])


def _overridden(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    entry = {**old, **new}
    if "aliases" in entry:
        entry["aliases"] = [*old.get("aliases", ()), *new.get("aliases", ())]
    if "tflops" in entry:
        entry["tflops"] = old.get("tflops", {}) | new.get("tflops", {})
    return entry


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _check_fields(kind: str, entry: Mapping[str, Any], place: str) -> None:
    for field, value in entry.items():
        if field not in _FIELDS[kind] + _NOTES:
            hint = "; put quotes round a name that has a dot" if isinstance(value, dict) else ""
            raise InputError(
                f"{place}: unknown field {field!r}{hint}. The fields are {', '.join(_FIELDS[kind] + _NOTES)}"
            )
        if field in ("vendor", "source"):
            valid, wanted = isinstance(value, str), "text in quotes"
        elif field == "aliases":
            valid = isinstance(value, list) and all(isinstance(alias, str) for alias in value)
            wanted = "a list of names"
        elif field == "tflops":
            valid = isinstance(value, dict) and value.keys() <= {"bf16", "fp8", "fp4"}
            valid = valid and all(map(_is_positive, value.values()))
            wanted = "like { bf16 = 989, fp8 = 1979 }, with positive numbers for bf16, fp8 or fp4"
        elif field in ("experts", "experts_per_token", "layers"):
            valid, wanted = type(value) is int and value > 0, "a positive whole number"
        else:
            valid, wanted = _is_positive(value), "a positive number"
        if not valid:
            raise InputError(f"{place}: {field} must be {wanted}, not {value!r}")


def _check_whole(kind: str, entry: Mapping[str, Any], place: str) -> None:
    required: tuple[str, ...] = _REQUIRED[kind]
    if "experts" in entry or "experts_per_token" in entry:
        required += ("experts", "experts_per_token", "active_params_b")
    if missing := [field for field in required if field not in entry]:
        raise InputError(f"{place}: needs {' and '.join(missing)}")
    if kind == "gpu" and "bf16" not in entry["tflops"]:
        raise InputError(f"{place}: tflops needs bf16, the dense 16-bit peak")
    if entry.get("params_b", 0) > 1e5:
        raise InputError(f"{place}: params_b is in billions, so {entry['params_b']:g} is too large")
    for part, whole in (("active_params_b", "params_b"), ("experts_per_token", "experts")):
        if entry.get(part, 0) > entry.get(whole, math.inf):
            raise InputError(f"{place}: {part} is above {whole}")


@cache
def _shipped() -> Catalogue:
    return Catalogue({}, {})._extended(
        read_toml(MODELS_DIR / "llms.toml") | read_toml(MODELS_DIR / "gpus.toml"), "the shipped catalogue"
    )


def load_catalogue(*extra_toml_paths: str | Path) -> Catalogue:
    """The shipped catalogue. Each extra file adds entries, or overrides fields of those it names."""
    catalogue = _shipped()
    for path in extra_toml_paths:
        catalogue = catalogue._extended(read_toml(path), str(path))
    return catalogue

"""Priors as data: read from TOML, checked, and printed."""

import difflib
import math
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from bayes_sd.errors import InputError
from bayes_sd.files import MODELS_DIR, read_toml
from bayes_sd.runs.columns import canonical_value

_KINDS = ("sequential", "parallel", "lookup")
_LIMITS = {"median": (1e-15, 1e12), "spread": (0, 10), "mean": (-100, 100), "sd": (0, 100), "size": (0, 1)}
# Constants of the model, which have a median and nothing to learn.
_FIXED = (
    *("extrapolation.", "percentiles.", "looseness.", "tuned.", "unknown_hardware.", "memory.other_settings"),
    *("variation.loose_costs", "noise.setup", "bend.shared", "bend.drift"),
)
_OF_FORM = re.compile(
    r"(looseness|tuned|text)\.|extrapolation\.experts|falloff\.narrow"
    r"|variation\.(family|era|source|model_|\w*(tuned|other|sparse))"
    r"|cost\.\w+\.(states|routed|link|experts|step|routing|wide|unsplit)"
)


class Method(NamedTuple):
    kind: str
    size: float = 0.0
    whole_model: bool = False


@dataclass(frozen=True)
class Priors:
    """Entries by dotted name, such as `cost.c1_verify.memory`."""

    entries: dict[str, dict[str, Any]]

    def normal(self, name: str) -> tuple[float, float]:
        """Mean and standard deviation, of the logarithm for a positive quantity."""
        entry = self.entries[name]
        return (
            (entry["mean"], entry["sd"]) if "mean" in entry else (math.log(entry["median"]), entry["spread"])
        )

    def median(self, name: str) -> float:
        return float(self.entries[name]["median"])

    def method(self, name: str) -> Method:
        entry = self.entries.get(f"method.{name}", self.entries["method.eagle"])
        return Method(**{field: entry[field] for field in Method._fields if field in entry})

    def __str__(self) -> str:
        return "\n".join(
            f"{name:36} " + ", ".join(f"{field} {value}" for field, value in entry.items())
            for name, entry in self.entries.items()
        )


@cache
def default_priors() -> Priors:
    return Priors(_flatten(read_toml(MODELS_DIR / "priors.toml")))


def saved_priors(entries: dict[str, dict[str, Any]]) -> Priors:
    """With those that its release lacked, unless they would change the form of its hierarchy."""
    lacking = {name: entry for name, entry in default_priors().entries.items() if not _OF_FORM.match(name)}
    return Priors(lacking | entries)


def read_priors(path: str | Path) -> tuple[Priors, set[str], str]:
    """The defaults with a user's changes, the names changed, and the prior that the file `extends`."""
    document = read_toml(path)
    extends = document.pop("extends", "reference")
    if extends not in ("reference", "weak"):
        raise InputError(f'{path}: extends must be "reference" or "weak", not {extends!r}')
    entries = dict(default_priors().entries)
    changes = _flatten(document)
    for name, change in changes.items():
        if name not in entries and not name.startswith("method."):
            close = difflib.get_close_matches(name, entries, n=1)
            raise InputError(
                f"{path}: no prior is named {name}" + (f"; did you mean {close[0]}?" if close else "")
            )
        if not isinstance(change, dict):
            raise InputError(f"{path}: write {name} as a table, such as {{ median = 1.0, spread = 0.5 }}")
        known = entries.get(name, {})
        allowed = Method._fields if name.startswith("method.") else tuple(known)
        if unknown := change.keys() - {*allowed, "unit", "why"}:
            raise InputError(f"{path}: {name} has no field {min(unknown)!r}; it takes {', '.join(allowed)}")
        entries[name] = known | change
        _check(entries[name], f"{path}: {name}", is_method=name.startswith("method."))
        if why := _without_effect(name, change, entries[name]):
            raise InputError(f"{path}: {name}: {why}")
    return Priors(entries), set(changes), extends


def _without_effect(name: str, change: dict[str, Any], entry: dict[str, Any]) -> str:
    """Why a change would be ignored, or nothing."""
    if name.startswith(_FIXED) and change.get("spread"):
        return "it is a constant, so its spread must be 0; change its median"
    if name == "memory.other_settings" and entry["median"] >= 1:
        return "it is a chance, so its median must be below 1"
    section, _, method = name.partition(".")
    if section != "method":
        return ""
    spelled = canonical_value("method", method)
    if spelled == "none":
        return "that means no speculation, which has no drafter to describe"
    if spelled != method:
        return f"runs spell that method {spelled}; write it so"
    if entry["kind"] == "lookup" and (change.get("size") or change.get("whole_model")):
        return "a lookup has no model, so it takes no size or whole_model"
    return ""


def _flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_section = not prefix or prefix == "cost."
        flat |= (
            _flatten(value, f"{prefix}{key}.")
            if is_section and isinstance(value, dict)
            else {prefix + key: value}
        )
    return flat


def _check(entry: dict[str, Any], place: str, *, is_method: bool) -> None:
    if is_method and entry.get("kind") not in _KINDS:
        raise InputError(f"{place}: kind must be one of {', '.join(_KINDS)}")
    for field, value in entry.items():
        if field in _LIMITS:
            low, high = _LIMITS[field]
            if type(value) not in (int, float) or not low <= value <= high:
                raise InputError(f"{place}: {field} must be a number from {low:g} to {high:g}, not {value!r}")
        elif not isinstance(value, bool if field == "whole_model" else str):
            raise InputError(f"{place}: {field} cannot be {value!r}")

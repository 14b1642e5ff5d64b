"""Priors as data: read from TOML, checked, and printed."""

import difflib
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from bayes_sd.display import Displayed, View
from bayes_sd.errors import InputError
from bayes_sd.files import MODELS_DIR, read_toml
from bayes_sd.runs.columns import canonical_value

# Degrees of freedom of the Student-t's. A surprise is sooner one run's fluke than one cost's.
NOISE_TAILS, COST_TAILS = 4, 12
_CHANCES = ("memory.other_settings", "extrapolation.collapse", "odd_servers.share")


class Method(NamedTuple):
    kind: str
    size: float = 0.0
    whole_model: bool = False


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    """What a user's file may say of a prior."""

    median: Annotated[float, msgspec.Meta(ge=1e-15, le=1e12)] = 1.0
    spread: Annotated[float, msgspec.Meta(ge=0, le=10)] = 0.0
    mean: Annotated[float, msgspec.Meta(ge=-100, le=100)] = 0.0
    sd: Annotated[float, msgspec.Meta(ge=0, le=100)] = 0.0
    perfect: Annotated[float, msgspec.Meta(ge=0, le=100)] = 0.0
    kind: Literal["sequential", "parallel", "lookup"] = "sequential"
    size: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    whole_model: bool = False
    unit: str = ""
    why: str = ""


@dataclass(frozen=True, repr=False)
class Priors(Displayed):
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

    def constants(self) -> SimpleNamespace:
        """Those of `law.step`, by section. Each has two rows: its usual value, and a perfect engine's."""
        sections: dict[str, dict[str, np.ndarray]] = {}
        for name, entry in self.entries.items():
            if name.startswith(("cost.", "physics.")):
                section, constant = name.split(".")[-2:]
                values = np.array([[entry["median"]], [entry.get("perfect", 0.0)]])
                sections.setdefault(section, {})[constant] = values
        return SimpleNamespace(**{name: SimpleNamespace(**values) for name, values in sections.items()})

    def _view(self) -> View:
        table = pd.DataFrame([{"name": name} | entry for name, entry in self.entries.items()])
        return View(
            f"Priors with {len(table)} entries. Print them for each value and its reason.", table=table
        )

    def __str__(self) -> str:
        return "\n".join(
            f"{name:36} " + ", ".join(f"{field} {value}" for field, value in entry.items())
            for name, entry in self.entries.items()
        )


@cache
def default_priors() -> Priors:
    return Priors(_flatten(read_toml(MODELS_DIR / "priors.toml")))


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
            raise InputError(f"{path}: write {name} as a table, such as {{ median = 1.0 }}")
        known = entries.get(name, {})
        allowed = Method._fields if name.startswith("method.") else tuple(known)
        # A spread of 0 says no more than that a constant is one.
        stated = {field for field, value in change.items() if (field, value) != ("spread", 0)}
        if unknown := stated - {*allowed, "unit", "why"}:
            raise InputError(f"{path}: {name} has no field {min(unknown)!r}; it takes {', '.join(allowed)}")
        entries[name] = known | change
        try:
            msgspec.convert(entries[name], _Entry)
        except msgspec.ValidationError as error:
            raise InputError(f"{path}: {name}: {error}") from None
        if why := _fault_of(name, change, entries[name]):
            raise InputError(f"{path}: {name}: {why}")
    return Priors(entries), set(changes), extends


def _fault_of(name: str, change: dict[str, Any], entry: dict[str, Any]) -> str:
    """Why a change makes no sense or would be ignored, or nothing."""
    if name in _CHANCES and entry["median"] >= 1:
        return "it is a chance, so its median must be below 1"
    section, _, method = name.partition(".")
    if section != "method":
        return ""
    spelled = canonical_value("method", method)
    if spelled == "none":
        return "that means no speculation, which has no drafter to describe"
    if spelled != method:
        return f"runs spell that method {spelled}; write it so"
    if "kind" not in entry:
        return "kind must be one of sequential, parallel, lookup"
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

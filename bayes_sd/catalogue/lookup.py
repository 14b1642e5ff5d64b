"""The catalogue: the shipped entries, and those that a user adds."""

import copy
import difflib
import json
import math
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from bayes_sd.catalogue.config_files import is_config, read_config
from bayes_sd.catalogue.drafters import DrafterEntry
from bayes_sd.catalogue.entries import FIELDS, GPU, LLM, Entry, check_fields, check_whole, overridden
from bayes_sd.catalogue.spellings import KEYS, drafter_key, family_key, gpu_key, llm_key
from bayes_sd.errors import InputError
from bayes_sd.files import MODELS_DIR, read_toml

type Source = str | Path | Mapping[str, str | Path]

# A memory size in a GPU's name may be in GB or GiB, or what the driver leaves.
SAME_MEMORY = 0.07
# A name is suggested if this share of its characters agree.
_NEAR_NAME = 0.75
# The figures that a fit's costs rest on.
_SIZES = ("params_b", "active_params_b", "experts", "experts_per_token", "layers", "kv_bytes_per_token")
_KEPT_BESIDE_A_CONFIG = ("aliases", *_SIZES)


class Catalogue:
    """LLMs, GPUs and drafters by name. A name that could mean two different things finds nothing."""

    def __init__(
        self, llms: dict[str, Entry], gpus: dict[str, Entry], drafters: dict[str, Entry] | None = None
    ) -> None:
        self._entries = {"llm": llms, "gpu": gpus, "drafter": drafters or {}}
        self._names = {
            kind: {
                KEYS[kind](spelling): name
                for name, entry in entries.items()
                for spelling in (name, *entry.get("aliases", ()))
            }
            for kind, entries in self._entries.items()
        }

    def llm(self, name: str) -> LLM | None:
        found = self._find("llm", name)
        if found is None:
            return None
        figures = self._figures("llm", found)
        return LLM(found, **({"active_params_b": figures["params_b"]} | figures))

    def gpu(self, name: str) -> GPU | None:
        found = self._find("gpu", name)
        if found is None:
            return None
        figures: Entry = {"vendor": ""} | self._figures("gpu", found)
        figures["tflops"] = dict(figures["tflops"])
        return GPU(found, **figures)

    def drafter(self, name: str) -> DrafterEntry | None:
        """By its Hugging Face id, or by the name of a folder that only one entry has."""
        key, names = drafter_key(name), self._names["drafter"]
        found = (
            {names[key]} if key in names else {entry for known, entry in names.items() if known[-1:] == key}
        )
        return self._drafter(found.pop()) if len(found) == 1 else None

    def drafters_for(self, checkpoint: str) -> list[DrafterEntry]:
        """What drafts for this release of a model: its own head first, and then a user's entries."""
        llm, head = self.llm(checkpoint), self.own_head(checkpoint)
        # An alias of the user's stands for the entry's checkpoint; a shipped one can be another release.
        names = [checkpoint]
        if llm and self._find("llm", checkpoint) and not _shipped().llm(checkpoint):
            names.append(llm.checkpoint or llm.name)
        entries = map(self._drafter, self._entries["drafter"])
        found = [one for one in entries if not one.native and any(map(one.was_trained_for, names))]
        return [head, *found] if head else found

    def own_head(self, model: str) -> DrafterEntry | None:
        """The MTP head in a model's checkpoint. It needs an entry only to have figures."""
        llm = self.llm(model)
        for name, entry in self._entries["drafter"].items():
            if entry.get("native") and any(self.is_same_llm(model, target) for target in entry["targets"]):
                return self._drafter(name)
        if llm and llm.mtp_layers:
            return DrafterEntry(f"{llm.name} MTP", "mtp", [llm.name], native=True)
        return None

    def published_in_family(self, model: str, method: str) -> list[DrafterEntry]:
        """The drafters of a method that have acceptance figures, for any model of this one's family."""
        family = family_key(self._find("llm", model) or model)
        return [
            self._drafter(name)
            for name, entry in self._entries["drafter"].items()
            if entry["method"] == method
            and entry.get("acceptance")
            and family in map(family_key, entry["targets"])
        ]

    def is_same_llm(self, one: str, other: str) -> bool:
        return llm_key(self._find("llm", one) or one) == llm_key(self._find("llm", other) or other)

    def _drafter(self, name: str) -> DrafterEntry:
        return DrafterEntry(name, **copy.deepcopy(self._figures("drafter", name)))

    def similar_gpus(self, name: str) -> list[str]:
        """The entries that `name` may mean, to suggest when it finds nothing."""
        # A count may stand beside the name, and a zero or a one may have been typed as a letter.
        name = re.sub(r"(?i)^\d+ ?x|x ?\d$", "", name)
        name = re.sub(r"(?i)(?<=\d)o+|o+(?=\d)", lambda found: "0" * len(found[0]), name)
        words = gpu_key(re.sub(r"(?i)(?<=\b[a-z])[il](?=0)", "1", name))
        chips = [word for word in words if re.fullmatch(r"[a-z]+\d+[a-z]?", word)]
        names = self._names["gpu"]
        for is_alike in (str.__eq__, str.startswith):
            found = [entry for key, entry in names.items() if any(is_alike(a, b) for a in key for b in chips)]
            if found:
                return list(dict.fromkeys(found))
        spelled = {"".join(sorted(key, key=str.isalpha)): entry for key, entry in names.items()}
        near = difflib.get_close_matches("".join(sorted(words, key=str.isalpha)), spelled, cutoff=_NEAR_NAME)
        return list(dict.fromkeys(spelled[each] for each in near))

    def extended(self, *sources: Source) -> "Catalogue":
        """With the entries of each source: a TOML file, a model's config.json or folder, or "hf:ORG/NAME".

        A model is named after its folder or its id. `{name: config}` gives it another name.
        """
        catalogue = self
        for source in sources:
            if isinstance(source, Mapping):
                for name, config in source.items():
                    catalogue = catalogue._with_model(name, config)
            elif is_config(source):
                catalogue = catalogue._with_model("", source)
            else:
                catalogue = catalogue._merged(read_toml(source), str(source))
        return catalogue

    def _with_model(self, name: str, source: str | Path) -> "Catalogue":
        own_name, entry = read_config(source)
        name = name or own_name
        llms = dict(self._entries["llm"])
        if known := self._find("llm", name):
            # Counting again must not turn a measured model into another one.
            kept = {key: value for key, value in llms.pop(known).items() if key in _KEPT_BESIDE_A_CONFIG}
            name, entry = known, entry | kept
        rest = Catalogue(llms, self._entries["gpu"], self._entries["drafter"])
        return rest._merged({"llm": {name: entry}}, str(source))

    def to_json(self) -> str:
        return json.dumps({kind: entries for kind, entries in self._entries.items() if entries})

    @classmethod
    def from_json(cls, text: str) -> "Catalogue":
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the saved catalogue is damaged: {error}") from error
        return cls({}, {})._merged(document, "the saved catalogue")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Catalogue) and self._entries == other._entries

    def __repr__(self) -> str:
        llms, gpus, drafters = map(len, self._entries.values())
        return f"<Catalogue of {llms} LLMs, {gpus} GPUs and {drafters} drafters>"

    def _figures(self, kind: str, name: str) -> Entry:
        return {key: value for key, value in self._entries[kind][name].items() if key in FIELDS[kind]}

    def _find(self, kind: str, name: str) -> str | None:
        key = KEYS[kind](name)
        if kind != "gpu" or key in self._names[kind]:
            return self._names[kind].get(key)
        # A stated memory size may be left out of the entry's name, but it must agree with the entry.
        sizes = [word for word in key if re.fullmatch(r"\d+gb", word)]
        found = self._names[kind].get(tuple(word for word in key if word not in sizes))
        if found is None:
            return None
        memory = self._entries[kind][found]["memory_gb"]
        agrees = all(math.isclose(int(size[:-2]), memory, rel_tol=SAME_MEMORY) for size in sizes)
        return found if agrees else None

    def _merged(self, document: Any, source: str) -> "Catalogue":
        if not isinstance(document, dict) or not document.keys() <= FIELDS.keys():
            tables = '[llm."NAME"], [gpu."NAME"] and [drafter."NAME"]'
            raise InputError(f"{source}: a catalogue holds only {tables} tables")
        merged = {kind: dict(entries) for kind, entries in self._entries.items()}
        for kind, entries in document.items():
            if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
                raise InputError(f'{source}: write each entry as a table, [{kind}."NAME"]')
            spellings: dict[tuple[str, ...], str] = {}
            for name, entry in entries.items():
                place = f'{source}, [{kind}."{name}"]'
                check_fields(kind, entry, place)
                for spelling in (name, *entry.get("aliases", ())):
                    if not (key := KEYS[kind](spelling)):
                        raise InputError(f"{place}: {spelling!r} is too general to name one entry")
                    if (other := spellings.setdefault(key, name)) != name:
                        raise InputError(f"{place}: {spelling!r} also names {other!r}; keep one of them")
                known = self._find(kind, name) or name
                merged[kind][known] = overridden(merged[kind].get(known, {}), entry)
                check_whole(kind, merged[kind][known], place)
        # The first drafter of a method is the one that a case gets, so those that were added come first.
        drafters = dict(
            sorted(merged["drafter"].items(), key=lambda item: item[0] in self._entries["drafter"])
        )
        return Catalogue(merged["llm"], merged["gpu"], drafters)


@cache
def _shipped() -> Catalogue:
    document = {kind: read_toml(MODELS_DIR / f"{kind}s.toml")[kind] for kind in FIELDS}
    return Catalogue({}, {})._merged(document, "the shipped catalogue")


def load_catalogue(*extra_toml_paths: Source) -> Catalogue:
    """The shipped catalogue. Each extra file adds entries, or overrides fields of those it names.

    In place of a TOML file, a model's config.json or folder, or "hf:ORG/NAME", adds that model.
    """
    return _shipped().extended(*extra_toml_paths)

"""Which drafters to try, and at which k: those asked for, those measured, or else the catalogue's."""

from typing import Any, NamedTuple

import pandas as pd

from bayes_sd.cases.filling import STATED_ACCEPTANCE
from bayes_sd.cases.similar_runs import spelling
from bayes_sd.catalogue import DrafterEntry
from bayes_sd.catalogue.drafters import MAX_K
from bayes_sd.decisions.ranges import whole_numbers
from bayes_sd.errors import InputError
from bayes_sd.model.catalogued import entry_for
from bayes_sd.model.findings import SET_ASIDE
from bayes_sd.model.setups import Setup
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.caveats import has_own_acceptance
from bayes_sd.runs.columns import canonical_value
from bayes_sd.servers.refusals import sglang_loads
from bayes_sd.servers.spec import checkpoint_for
from bayes_sd.servers.versions import engine_family

_USUAL_METHOD, _USUAL_K = "eagle3", 6
# Past the usual k, one more draft changes little, so a long block is tried in steps.
_LONG_STEP = 4


class _Measured(NamedTuple):
    model: str
    method: str
    drafter: str
    k: int  # the largest


def drafters_to_try(
    posterior: Posterior, fixed: dict[str, Any], lists: dict[str, list[Any]], messages: list[str]
) -> list[tuple[dict[str, Any], list[int]]]:
    """Each method and drafter, with its values of k."""
    ks = [k for k in whole_numbers(lists["k"], "k", 0, MAX_K) if k] if "k" in lists else None
    methods = [canonical_value("method", str(method)) for method in lists.get("method", [])]
    if ks == [] or set(methods) == {"none"}:
        return []
    if "acceptance_length" in fixed and len(ks or []) != 1:
        raise InputError("an acceptance length holds for one k: give that --k, or --alpha to compare several")
    if "acceptance_by_position" in fixed and not ks:
        ks = list(range(1, len(str(fixed["acceptance_by_position"]).split()) + 1))

    search = _Search(posterior, fixed, lists, messages)
    asked = bool(ks or "drafter" in lists or fixed.keys() & STATED_ACCEPTANCE)
    found = []
    for method, drafter in search.pairs(methods or search.methods(asked), every=not methods):
        if allowed := search.ks(method, drafter, ks):
            found.append(({"method": method, "drafter": drafter}, allowed))
    return found


def untried(posterior: Posterior, setups: list[Setup]) -> list[str]:
    """A sentence about the catalogue's drafters that were passed over for the measured ones."""
    tried = {setup.drafter.entry for setup in setups if setup.drafter}
    model = spelling(posterior.catalogue, "model", setups[0].deployment.model)
    others = [entry for entry in posterior.catalogue.drafters_for(setups[0].checkpoint) if entry not in tried]
    if not others or all(each.model != model for each in _measured(posterior)):
        return []
    titles = ", ".join(entry.title for entry in others)
    return [f"Only drafters that you measured were tried. With --method or --drafter, try {titles}."]


def must_measure(posterior: Posterior, setups: list[Setup], ranked: pd.DataFrame) -> list[int]:
    """The setups to measure whatever the expected regret says, since its draws only guess at them."""
    first = ranked.setup.iloc[0]
    safe = set(ranked.setup[ranked.meets_slo])
    tied = [index for index in tied_with(posterior, setups, setups[first]) if index in safe]
    return [first, *tied] if tied else _past_measured_k(posterior, setups, ranked)


def tied_with(posterior: Posterior, setups: list[Setup], chosen: Setup) -> list[int]:
    """Those that differ from it only in the drafter, where neither has acceptance figures of its own."""
    if chosen.drafter is None or has_own_acceptance(posterior, chosen):
        return []
    return [
        index
        for index, each in enumerate(setups)
        if each.drafter
        and each.drafter.name != chosen.drafter.name
        and (each.deployment, each.drafter.method, each.k)
        == (chosen.deployment, chosen.drafter.method, chosen.k)
        and not has_own_acceptance(posterior, each)
    ]


def _past_measured_k(posterior: Posterior, setups: list[Setup], ranked: pd.DataFrame) -> list[int]:
    """The setup of the choice, or else of its best close rival, if that drafts more than any run did."""
    if posterior.runs.empty or not ranked.meets_slo.iloc[0]:
        return []
    near = [ranked.setup.iloc[0], *ranked.setup[ranked.too_close_to_call]]
    return [index for index in near if 0 < _largest_k(posterior, setups[index]) < setups[index].k][:1]


def advice_on_k(posterior: Posterior, setups: list[Setup], ranked: pd.DataFrame) -> list[str]:
    return [
        f"Measure {setup.drafter.method} at k = {setup.k} before you settle on a k: your runs stop at k = "
        f"{_largest_k(posterior, setup)}, and later drafts may gain less than they suggest, or nothing."
        for index in _past_measured_k(posterior, setups, ranked)
        if (setup := setups[index]).drafter
    ]


def _largest_k(posterior: Posterior, setup: Setup) -> int:
    """That runs had with its drafter, on this deployment or for its acceptance. It is 0 if none had it."""
    if setup.drafter is None:
        return 0
    timed = posterior.measured_range["ranges"].get(setup.drafter.label, {}).get("k", [0])[-1]
    return int(max(timed, posterior.measured_range["accepted_to"].get(setup.drafter_group, 0)))


class _Search:
    def __init__(
        self, posterior: Posterior, fixed: dict[str, Any], lists: dict[str, list[Any]], messages: list[str]
    ) -> None:
        self._posterior, self._named, self._messages = posterior, lists.get("drafter", []), messages
        self._catalogue, self._model = posterior.catalogue, str(fixed["model"])
        self._key, self._seen = spelling(self._catalogue, "model", self._model), _measured(posterior)
        self._own = [each for each in self._seen if each.model == self._key]
        # A size without a name describes some other drafter than the catalogue's.
        self._is_sized = "drafter_params_b" in fixed
        checkpoint = checkpoint_for(self._model, self._catalogue.llm(self._model))
        self._listed = [] if self._is_sized else self._catalogue.drafters_for(checkpoint)
        engines = lists.get("engine") or [fixed.get("engine", "")]
        if all(engine_family(str(engine)) == "sglang" for engine in engines):
            self._listed = [entry for entry in self._listed if sglang_loads(entry.name)]

    def methods(self, asked: bool) -> list[str]:
        """Where none was given. `asked` says that other options call for speculation."""
        own = [each.method for each in self._own if each.drafter in (self._named or [each.drafter])]
        if not own and self._named and all(entries := list(map(self._entry, self._named))):
            return [entry.method for entry in entries if entry]
        if self._own:
            return own or [each.method for each in self._own]
        if self._listed and not self._named:
            titles = ", ".join(entry.title for entry in self._listed)
            self._messages.append(f"No method was given, so the catalogue's drafters are tried: {titles}.")
            return [entry.method for entry in self._listed]
        lacks_one = not self._named and not self._is_sized
        if lacks_one:
            self._messages.append(f"The catalogue has no drafter for {self._model}.")
        if not self._posterior.runs.empty:
            return self._of_other_models(asked)
        if lacks_one and not asked:
            self._messages[-1] += (
                " So speculation is not tried. Give --method and --drafter if you have one, or --method "
                "ngram, which needs none."
            )
            return []
        llm = self._catalogue.llm(self._model)
        method = "mtp" if llm and llm.mtp_layers and not self._named else _USUAL_METHOD
        self._messages.append(f"No method was given, so {method} is tried; name others with --method.")
        return [method]

    def _of_other_models(self, asked: bool) -> list[str]:
        """Another model's drafter is a guess, which a measured model gets only on request."""
        measured = {
            target["model"].lower() for target in self._posterior.measured_range["deployments"].values()
        }
        if self._seen and (asked or self._key not in measured):
            return [each.method for each in self._seen]
        if asked:
            raise InputError(
                "the fit has no run with speculation, so say which method you mean, such as --method eagle3"
            )
        self._messages.append(
            "This model was never run with speculation. To try it, give --method and --alpha."
        )
        return []

    def pairs(self, methods: list[str], *, every: bool) -> list[tuple[str, Any]]:
        """Without `every`, a method gets only its first catalogued drafter, as it does in `predict`."""
        found: list[tuple[str, Any]] = []
        for method in dict.fromkeys(method for method in methods if method != "none"):
            known = [each.drafter for each in self._own if each.method == method]
            listed = [entry.checkpoint for entry in self._listed if entry.method == method]
            listed = listed if every else listed[:1]
            looks_up = self._posterior.priors.method(method).kind == "lookup"
            named = [] if looks_up else self._named
            if len(set(methods)) > 1:
                named = [name for name in named if name in known or not self._is_of_another(name, method)]
            found += [(method, drafter) for drafter in dict.fromkeys(named or known or listed or [""])]
        return found

    def _is_of_another(self, name: Any, method: str) -> bool:
        entry = self._entry(name)
        return any(each.drafter == name for each in self._own) or (
            entry is not None and entry.method != method
        )

    def _entry(self, name: Any) -> DrafterEntry | None:
        return self._catalogue.drafter(str(name))

    def ks(self, method: str, drafter: Any, asked: list[int] | None) -> list[int]:
        """Up to what the drafter was trained for, unless runs had more."""
        most = max([_USUAL_K, *(each.k for each in self._seen if each.method == method)])
        entry = entry_for(self._catalogue, self._model, method, str(drafter))
        if entry is None or entry.max_k is None:
            return asked or list(range(1, most + 1))
        measured = [each.k for each in self._own if (each.method, each.drafter) == (method, drafter)]
        limit = max([entry.max_k, *measured])
        if not asked:
            return sorted({*range(1, min(most, limit) + 1), *range(limit, most, -_LONG_STEP)})
        if max(asked) > limit:
            self._messages.append(f"Left out: {entry.title} past k = {limit}, the most that it was made for.")
        return [k for k in asked if k <= limit]


def _measured(posterior: Posterior) -> list[_Measured]:
    if posterior.runs.empty:
        return []
    runs = posterior.runs[(posterior.screened.status != SET_ASIDE) & (posterior.runs.k > 0)]
    largest = runs.groupby(["model", "method", "drafter"]).k.max().reset_index()
    return [
        _Measured(spelling(posterior.catalogue, "model", model), method, drafter, int(k))
        for model, method, drafter, k in largest.itertuples(index=False)
    ]

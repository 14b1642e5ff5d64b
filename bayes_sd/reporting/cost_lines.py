"""The table of the costs plot: the measured phase costs, and what the fit expects at any other size."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.cases.filling import Case
from bayes_sd.cases.similar_runs import spelling
from bayes_sd.cases.table import complete_cases, listed, stated
from bayes_sd.errors import InputError, warn
from bayes_sd.model.ideal import UNITS
from bayes_sd.model.setups import Setup, plain_setup, typical_setups
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.bands import band
from bayes_sd.prediction.caveats import caveats
from bayes_sd.prediction.costs import quoted_costs
from bayes_sd.prediction.curves import Curves
from bayes_sd.reporting.plotted import MOST_LINES
from bayes_sd.reporting.wording import describe, with_variants

COSTS = tuple(f"{order}_{phase}" for order in ("c1", "c2") for phase in ("prefill", "verify", "draft"))
MEASURED, UNMEASURED, LINE = "measured", "unmeasured", "line"
_FILTERS = ("model", "hardware", "precision", "gpus", "engine", "method")
_LENGTHS, _SIZES = ("input_tokens", "output_tokens"), ("params_b", "drafter_params_b")
# What a line holds fixed: all of these, or where that makes too many lines the first three.
_STACK = ["hardware", "gpus", "precision", "engine", "variant"]
_SETTINGS = ("kv_cache_dtype", "eager", "max_num_batched_tokens")
_NAMED = ("model", "precision", "hardware", "gpus", "engine", "variant", "params_b")
# A line has so many sizes, and goes this factor past the outermost points.
_STEPS, _BEYOND = 12, 1.6
_NEW = "unmeasured"


def costs_table(posterior: Posterior, columns: Mapping[str, Any], prob: float) -> pd.DataFrame:
    """The six phase costs, all at the same lengths. `role` says what a row is, and `line` names its line.

    A measured name narrows the table. Any other model, and any size, is added to it.
    """
    given = listed(columns)
    if other := [name for name in given if name not in (*_FILTERS, *_SIZES, *_LENGTHS)]:
        raise InputError(
            f"the costs plot takes no {other[0]}; it takes {', '.join((*_FILTERS, *_SIZES, *_LENGTHS))}"
        )
    if several := [name for name in _LENGTHS if len(given.get(name, [0])) != 1]:
        raise InputError(f"the costs plot takes one value of {several[0]}")
    runs = _owners(posterior, posterior.measured)
    spelled = set(_spellings(posterior, "model", runs.model))
    models = given.pop("model", [])
    new = [
        name
        for name in models
        if "params_b" in given or _spellings(posterior, "model", [name])[0] not in spelled
    ]
    runs = _narrowed(posterior, runs, given | {"model": [name for name in models if name not in new]})
    lengths = {name: given.get(name, [runs[name].quantile(0.5, "lower")])[0] for name in _LENGTHS}
    sizes = {name: given[name] for name in _SIZES if name in given}
    asked = sizes | {"model": new or [_NEW]} if new or "params_b" in sizes else sizes

    runs = runs.assign(line=_line_names(runs))
    parts = [runs.assign(role=MEASURED)]
    for name, own in runs[runs.line != ""].groupby("line", sort=False):
        added = _unmeasured(posterior, own, asked, lengths)
        line = _line(posterior, own, pd.concat([own, *added]), lengths)
        parts += [
            *(each.assign(role=UNMEASURED, line=name) for each in added),
            line.assign(role=LINE, line=name),
        ]
    warn(*caveats(posterior))
    return pd.DataFrame(_costs(posterior, pd.concat(parts), lengths, prob))


def _owners(posterior: Posterior, cases: pd.DataFrame) -> pd.DataFrame:
    """A row for each deployment and each drafter of the cases, with its `setup` and its `size_b`."""
    setups = posterior.setups(cases)
    firsts: dict[str, int] = {}
    for row, setup in enumerate(setups):
        firsts.setdefault(setup.deployment.label, row)
        firsts.setdefault((setup.drafter or setup.deployment).label, row)
    typical = typical_setups(setups)
    rows = cases.iloc[[firsts[label] for label in typical]].reset_index(drop=True)
    own = list(typical.values())
    drafts = np.array([setup.drafter is not None for setup in own])
    # A GPU has one name, whatever the runs call it.
    names = rows.hardware.groupby([setup.deployment.hardware for setup in own]).transform("first")
    return with_variants(rows, posterior.by).assign(
        variant=lambda table: table.get("variant", ""),
        hardware=names,
        gpus=rows.gpus.astype(int),
        method=rows.method.where(drafts, ""),
        drafter=rows.drafter.where(drafts, ""),
        setup=own,
        size_b=[
            (each.drafter.params if each.drafter else each.deployment.active_params) / 1e9 for each in own
        ],
        **{name: [getattr(setup, name) for setup in own] for name in _LENGTHS},
    )


def _spellings(posterior: Posterior, column: str, values: Iterable[Any]) -> list[str]:
    texts = (f"{value:g}" if isinstance(value, float) else str(value) for value in values)
    return [spelling(posterior.catalogue, column, text) for text in texts]


def _narrowed(posterior: Posterior, runs: pd.DataFrame, given: Mapping[str, Sequence[Any]]) -> pd.DataFrame:
    for name in _FILTERS:
        if not (wanted := given.get(name)):
            continue
        matches = np.isin(_spellings(posterior, name, runs[name]), _spellings(posterior, name, wanted))
        if not matches.any():
            measured = ", ".join(str(value) for value in runs[name].unique() if value != "")
            raise InputError(f"no measured deployment has that {name}. The fit has {measured or 'none'}")
        runs = runs[matches | (runs[name] == "") & (name == "method")]
    return runs


def _line_names(runs: pd.DataFrame) -> pd.Series:
    """Blank where there are too many: each GPU's line with the most sizes comes before any GPU's second."""
    stack = _STACK if len(runs.drop_duplicates(_STACK)) <= MOST_LINES else _STACK[:3]
    named = ["hardware", *(name for name in stack if runs[name].nunique() > 1)]
    names = pd.Series([describe(row, named) for row in runs[stack].to_dict("records")], runs.index)
    targets = runs[runs.method == ""]
    lines = targets.assign(dense=targets.size_b.where(targets.params_b < 1.01 * targets.size_b)).groupby(
        names
    )
    lines = lines.agg({"hardware": "first", "dense": "nunique", "size_b": "nunique"})
    lines = lines.sort_values(["dense", "size_b"], ascending=False)
    kept = lines.groupby("hardware").cumcount().sort_values(kind="stable").index[:MOST_LINES]
    if len(kept) < len(lines):
        warn(
            f"The plot has room for {len(kept)} of {len(lines)} combinations of GPU and precision, so it "
            "shows those with the most model sizes. Choose others with --hardware, --gpus and --precision."
        )
    return names.where(names.isin(kept), "")


def _usual(posterior: Posterior, own: pd.DataFrame) -> tuple[Case, Case]:
    """The server that most of a line's rows share, and the commonest method of its sized drafters."""
    alike = own[own.engine == own.engine.mode()[0]]
    row = stated(alike[alike.variant == alike.variant.mode()[0]].iloc[0], posterior.by)
    server = {name: row[name] for name in (*_STACK, *_SETTINGS, *posterior.by) if name in row}
    methods = own.method[(own.method != "") & (own.size_b > 0)].mode()
    # The costs are quoted at a k and an acceptance of their own, so these only complete the case.
    return server, {"method": methods[0], "k": 1, "alpha": 0.5} if len(methods) else {"k": 0}


def _unmeasured(posterior: Posterior, own: pd.DataFrame, asked: Case, lengths: Case) -> list[pd.DataFrame]:
    if not asked:
        return []
    server, drafting = _usual(posterior, own)
    if "drafter_params_b" in asked and not drafting["k"]:
        raise InputError(f"no drafter was measured on {own.line.iloc[0]}, so leave out drafter_params_b")
    target = (
        asked
        if "model" in asked
        else asked | {"model": own.model[own.method == drafting["method"]].mode()[0]}
    )
    new = {"drafter": _NEW} if "drafter_params_b" in asked else {}
    found = _owners(
        posterior, complete_cases(posterior, None, server | drafting | new | lengths | target, guessed={})
    )
    return [found if "model" in asked else found[found.method != ""]]


def _line(posterior: Posterior, own: pd.DataFrame, points: pd.DataFrame, lengths: Case) -> pd.DataFrame:
    """A dense model that was never measured, at sizes around those of the `points`, and a drafter for it."""

    def around(sizes: pd.Series) -> np.ndarray:
        return np.geomspace(sizes.min() / _BEYOND, sizes.max() * _BEYOND, _STEPS)

    server, drafting = _usual(posterior, own)
    cases = [pd.DataFrame({"params_b": around(points.size_b[points.method == ""]), "k": 0})]
    if drafting["k"]:
        drafters = points[points.method == drafting["method"]]
        sizes, logs = around(drafters.size_b), np.log(drafters.size_b)
        # Verifying a draft is the target's work, so the target grows with the drafter as the points' do.
        targets = np.log([setup.deployment.active_params / 1e9 for setup in drafters.setup])
        slope = np.clip(np.polyfit(logs, targets, 1)[0], 0, 2) if np.ptp(logs) > 0.1 else 0.0
        params = np.exp(targets.mean() + slope * (np.log(sizes) - logs.mean()))
        cases.append(
            pd.DataFrame({"params_b": params, "drafter_params_b": sizes, "drafter": _NEW, **drafting})
        )
    parts = [
        _owners(posterior, complete_cases(posterior, each, server | lengths | {"model": _NEW}, guessed={}))
        for each in cases
    ]
    found = pd.concat([parts[0], *(each[each.method != ""] for each in parts[1:])])
    return found.assign(setup=list(map(_of_any_size, found.setup)))


def _of_any_size(setup: Setup) -> Setup:
    """Draws are seeded by labels, so with one label for all sizes the line is smooth."""
    target = replace(setup.deployment, resized="any size")
    drafter = setup.drafter and replace(setup.drafter, deployment=target, resized="")
    return replace(setup, deployment=target, drafter=drafter)


def _costs(posterior: Posterior, owners: pd.DataFrame, lengths: Case, prob: float) -> Iterator[Case]:
    curves = Curves(posterior, math.prod(posterior.shape))
    named = (*_NAMED, *posterior.by, "method", "drafter", "role", "line", "size_b")
    for row, setup in zip(owners[list(named)].to_dict("records"), owners.setup, strict=True):
        costs = quoted_costs(curves, plain_setup(setup.deployment, **lengths, drafter=setup.drafter))
        for name in COSTS:
            if name.endswith("draft") == bool(setup.drafter) and costs[name].any():
                found = {part: float(value) for part, value in band(costs[name], prob).items()}
                yield row | lengths | {"quantity": name, **found, "unit": UNITS[name]}

"""The what-if section: its sliders, and what the page's script shows for each of their settings."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.decisions import sentences
from bayes_sd.decisions.recommend.recommendation import Grounds, Recommendation
from bayes_sd.decisions.recommend.what_if import what_if
from bayes_sd.decisions.slo import parse_slos
from bayes_sd.reporting import plotly_charts
from bayes_sd.reporting.wording import load_label, name_and_unit

_TEXTS = ("setup", "command", "notes")


class Slider(NamedTuple):
    name: str
    label: str
    steps: list[str]
    start: int


@dataclass(frozen=True)
class Controls:
    sliders: list[Slider]  # the load's first
    data: dict[str, Any]  # for report.js
    table: pd.DataFrame
    has_load: bool  # whether the question had one
    starts_elsewhere: bool  # since nothing meets the question, on any number of replicas
    remedy: pd.Series | None  # the choice that meets it on more replicas than it allowed

    @property
    def has_more_replicas(self) -> bool:
        return any("cost" in cell and not cell["meets"] for cell in self.data["cells"])


def controls_for(answer: Recommendation, grounds: Grounds) -> Controls:
    found, question = what_if(grounds, parse_slos(answer.reachable_slo)), grounds.question
    column = "concurrency" if found.loads[0].closed else "rps"
    shape = (len(found.loads), *map(len, found.limits))
    has_choice = found.table.reindex(columns=["cost"]).cost.notna().to_numpy().reshape(shape)
    # The nearest setting that has a choice, at the question's own load if there is one.
    start = min(
        np.argwhere(has_choice).tolist(),
        key=lambda places: (abs(places[0] - found.asked[0]), np.abs(np.subtract(places, found.asked)).sum()),
        default=found.asked,
    )
    asked = int(np.ravel_multi_index(found.asked, shape))
    own = found.table.iloc[asked]
    sliders = [Slider("load", "Load", list(map(sentences.load, found.loads)), start[0])]
    for steps, place in zip(found.limits, start[1:], strict=True):
        label = f"{name_and_unit(steps[0].metric)[0]} under"
        sliders.append(Slider(steps[0].metric, label, [slo.limit for slo in steps], place))
    # Many settings share a command and its notes, so each text is in the page once.
    texts: dict[str, int] = {}
    cells = []
    for row in found.table.to_dict("records"):
        cell = {"decision": row["decision"], "meets": row["meets_slo"]}
        if isinstance(row.get("setup"), str):
            cell |= {name: texts.setdefault(row[name], len(texts)) for name in _TEXTS}
            cell |= {"replicas": int(row["replicas"]), "cost": row["cost"], "counts": row["counts"]}
            cell["chances"] = [round(100 * chance, 2) for chance in row["chances"]]
        cells.append(cell)
    # A close call got more draws, and the page has but one answer.
    if question.has_load and (best := answer.best) is not None:
        cells[asked]["decision"] = answer.decision
        cells[asked]["chances"][own.counts.index(best.replicas)] = round(100 * best.p_slo, 2)
    data = {
        "cells": cells,
        "texts": list(texts),
        "loads": [load.high for load in found.loads],
        "confidence": 100 * question.confidence,
        "layout": plotly_charts.shared_layout(),
        "loadLabel": load_label(column, "all replicas"),
        "costLabel": "GPUs"
        if question.price is None
        else f"Cost an hour ({sentences.currency(question.price)})",
        "chanceLabel": "Meets the SLOs (%)" if question.slos else "Keeps up (%)",
    }
    table = found.table.drop(columns=["counts", "chances", "notes"], errors="ignore")
    remedy = own if start == found.asked and has_choice.any() and not own.meets_slo else None
    return Controls(sliders, data, table, question.has_load, start != found.asked, remedy)

"""What a prompt and a notebook show of a fit and its answers."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from bs4 import BeautifulSoup

import bayes_sd
from bayes_sd.display import MOST_ROWS, View
from bayes_sd.errors import Detail
from bayes_sd.validation.holdout import Validation

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")

SAVED = Path(__file__).parent / "format_6"
MARKUP = "<img src=x onerror=alert(1)> & co"
CASE = {"model": "Qwen3-8B", "hardware": "H100", "gpus": 1, "input_tokens": 500, "output_tokens": 100}
QUESTION = CASE | {"k": 0, "draws": 500}
TRAFFIC = pd.DataFrame({"time": ["08:00", "09:00"], "rps": [5, 40]})


def page(shown):
    return BeautifulSoup(shown._repr_html_(), "html.parser")


@pytest.fixture(scope="module")
def reference():
    return bayes_sd.load("reference")


@pytest.mark.parametrize(
    "ask",
    [
        lambda fit: fit.recommend(**QUESTION, rps=20, slo="latency<3s", replicas="auto"),
        lambda fit: fit.recommend(**QUESTION, rps=20, slo="latency<1ms"),
        lambda fit: fit.recommend(**QUESTION | {"model": "Llama-3.3-70B"}, rps=1),
        lambda fit: fit.plan(TRAFFIC, **QUESTION, slo="latency<3s"),
        lambda fit: fit.plan(TRAFFIC, **QUESTION, slo="latency<1ms"),
        lambda fit: fit.next(**QUESTION, rps=80, slo="latency<2s", replicas="auto"),
        lambda fit: fit.next(**QUESTION, rps=0.1, slo="latency<100s"),
    ],
    ids=["choice", "nothing meets", "nothing starts", "plan", "no plan", "runs", "stop"],
)
def test_a_decision_leads_both_forms(reference, ask):
    answer = ask(reference)
    assert repr(answer).startswith(answer.decision) and len(repr(answer).split()) < 300
    assert page(answer).strong.text == answer.decision
    if command := getattr(answer, "command", None):
        assert command in repr(answer) and page(answer).pre.text == command


def test_a_comparison_shows_each_side(reference):
    answer = reference.compare(**CASE | {"hardware": ["H100", "H200"]}, rps=1)
    assert repr(answer) == str(answer) == answer.headline
    assert {"H100", "H200"} <= {cell.text for cell in page(answer).select("td")}


def test_a_fit_and_its_priors_are_short_until_unfolded(reference):
    fit = bayes_sd.load(SAVED / "fit.nc")
    assert f"{len(fit.runs)} runs" in repr(fit) and str(fit.verdict) in page(fit).text
    assert "0 runs" not in repr(reference)
    assert len(page(reference).select("details tbody tr")) == len(reference.deployments)
    assert len(repr(fit.priors).splitlines()) == 1
    assert len(page(fit.priors).select("details tbody tr")) == len(str(fit.priors).splitlines())


def test_checks_show_their_verdict_and_table():
    drift = bayes_sd.load(SAVED / "fit.nc").validate(SAVED / "runs.csv")
    scores = {"fold": MARKUP, "runs": 8, "error": 0.02, "least_squares_error": 0.1, "coverage_90": 0.875}
    validation = Validation(pd.DataFrame(), pd.DataFrame([scores]), [])
    drift = replace(drift, deployments=drift.deployments.assign(deployment=MARKUP))
    for check in (drift, validation):
        assert repr(check) == str(check) == page(check).strong.text
        assert page(check).td.text == MARKUP


@pytest.mark.parametrize("rows", [1, MOST_ROWS + 1])
def test_users_text_stays_text(rows):
    view = View(MARKUP, [MARKUP, Detail(MARKUP)], [MARKUP], pd.DataFrame({MARKUP: [MARKUP] * rows}))
    shown = BeautifulSoup(view.html(), "html.parser")
    assert not shown.select("img") and shown.text.count(MARKUP) == 5 + rows
    assert view.text().count(MARKUP) == 3

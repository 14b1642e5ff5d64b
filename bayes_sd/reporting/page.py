"""One HTML file that opens offline: the decision, the figures behind it, the fit's health and the limits."""

import base64
import datetime
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from plotly.offline import get_plotlyjs

from bayes_sd import __version__
from bayes_sd.cases.filling import LOAD_COLUMNS
from bayes_sd.cases.table import case_columns, complete_cases, values_of
from bayes_sd.catalogue.drafters import MAX_K
from bayes_sd.decisions import sentences
from bayes_sd.decisions.candidates import MAX_GPUS
from bayes_sd.decisions.ranges import bounds, whole_numbers
from bayes_sd.decisions.recommend import explanation
from bayes_sd.decisions.recommend.recommendation import Recommendation
from bayes_sd.errors import Assumption, Detail
from bayes_sd.files import check_writable, replacing
from bayes_sd.posterior import LEAST_BFMI, LEAST_ESS, MOST_RHAT, Posterior
from bayes_sd.prediction.traced import Traced
from bayes_sd.reporting import asking, headline, plotly_charts
from bayes_sd.reporting.controls import controls_for
from bayes_sd.reporting.evidence import Evidence, without_folders
from bayes_sd.reporting.figures import Figures, recorded
from bayes_sd.reporting.plotted import guess_notice
from bayes_sd.reporting.wording import short_name
from bayes_sd.runs import to_csv_text

# `recommend` searches the other columns by itself.
_UNSEARCHED = ("model", "precision", "workload", "input_tokens", "output_tokens", "alpha")
# So that the file stays small, it lists only so many unusual runs, and holds only so many candidates.
_ROWS_SHOWN, _ROWS_SAVED = 200, 2_000


def write_report(
    posterior: Posterior,
    recommend: Callable[..., Recommendation],
    path: str | Path,
    title: str | None,
    asked: Traced,
) -> Recommendation:
    """`asked` has the options for `recommend`. Its answer also warns of the defaults that were taken."""
    check_writable(path)
    given = {name: value for name, value in asked.columns.items() if value is not None}
    columns = {name: value for name, value in given.items() if name in case_columns(posterior)}
    with recorded() as messages:
        defaults = _defaults(posterior, columns, messages)
        answer = recommend(**given | defaults)
    messages = list(dict.fromkeys([*answer.warnings, *messages]))
    evidence = Evidence(posterior)
    warnings = evidence.retold(message for message in messages if message != str(posterior.verdict))
    typed = {**(asked.given if asked.trace else given), **defaults}
    subject = short_name(answer.candidates.model[0]) if answer._grounds else "plan"
    page = _template().render(
        _about_the_choice(answer, evidence, messages),
        title=title or f"Serving {subject}",
        answer=answer,
        asking=asking.command(posterior, typed, has_trace=asked.trace is not None),
        warnings=[each for each in warnings if not isinstance(each, Assumption | Detail)],
        assumptions=[each for each in warnings if isinstance(each, Assumption)],
        details=[each for each in (*answer.details, *warnings) if isinstance(each, Detail)],
        posterior=posterior,
        checks=_checks(posterior),
        evidence=evidence,
        rows_shown=_ROWS_SHOWN,
        rows_saved=_ROWS_SAVED,
        date=datetime.date.today().isoformat(),
        version=__version__,
        plotly=get_plotlyjs(),
    )
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")
    return replace(answer, warnings=messages)


def _defaults(posterior: Posterior, columns: Mapping[str, Any], messages: list[str]) -> dict[str, Any]:
    """What `recommend` would ask for: the most measured value of each open choice."""
    first = {
        name: value if name == "acceptance_by_position" else values_of(value)[:1]
        for name, value in columns.items()
        if name not in (*LOAD_COLUMNS, "k", "gpus", "alpha", "pipeline_parallel")
    }
    if "gpus" in columns:
        first["gpus"] = whole_numbers(columns["gpus"], "gpus", 1, MAX_GPUS)[0]
    if "alpha" in columns:
        first["alpha"] = bounds(columns["alpha"], "alpha", "0.6..0.8")[0]
    if "k" in columns:
        first["k"] = whole_numbers(columns["k"], "k", 0, MAX_K)[-1]
    if posterior.runs.empty or not posterior.runs.k.any():
        first["k"] = 0
    guessed: dict[str, Any] = {}
    complete_cases(posterior, None, first, guessed=guessed)
    defaults = {name: value for name, value in guessed.items() if name in _UNSEARCHED}
    if defaults:
        messages.append(guess_notice(posterior, defaults))
    return defaults


def _about_the_choice(answer: Recommendation, evidence: Evidence, messages: list[str]) -> dict[str, Any]:
    """The parts of the page that need a server that starts."""
    points = [each for each in answer.details if not isinstance(each, Detail)]
    if (grounds := answer._grounds) is None:
        return {"choice": None, "points": points}
    question, prob, top = grounds.question, grounds.goal.prob, answer.candidates.iloc[0]
    break_even = ""
    if answer.break_even and not grounds.shows_idle_servers:
        break_even = explanation.break_even(answer.break_even, int(top.replicas), prob)
    if answer.doubt:
        points.append(answer.doubt["text"])
    tightest = headline.tightest(top, question)
    with recorded():  # What these warn of is said already, or is about no part of the answer.
        figures = Figures(answer, grounds, [*messages, *answer.details])
        controls = controls_for(answer, grounds)
        others = [metric for metric in dict.fromkeys([*figures.limits, "latency"]) if metric != tightest]
        drawn = {
            "decision": [figures.against_load(tightest)],
            "hardware": [figures.frontier()],
            "speculation": figures.speculation(),
            "times": [*map(figures.against_load, others), figures.phases()],
            "runs": figures.measured(),
        }
        coverage = evidence.coverage(question.judge.predictor, prob)
    choice = {
        "question": asking.in_words(question, top),
        "prices": asking.prices(question),
        "tiles": headline.tiles(answer, grounds, controls.remedy),
        "alternatives": headline.alternatives(answer, grounds),
        "fleets": headline.fleets(answer, grounds),
        "break_even": break_even,
        "scheduled": answer.emit("vllm") if answer.command and answer.schedule else answer.command,
        "idle": grounds.shows_idle_servers,
        "prob": sentences.percent(prob),
        "controls": controls,
        "figures": {
            place: [figure._replace(notes=evidence.retold(figure.notes)) for figure in some]
            for place, some in drawn.items()
        },
        "coverage": coverage,
    }
    return {"choice": choice, "points": [each for each in points if each != break_even]}


def _checks(posterior: Posterior) -> pd.DataFrame:
    verdict = posterior.verdict
    rows = [
        ("Independent chains agree (R-hat)", f"{verdict.rhat:.3f}", f"at most {MOST_RHAT}"),
        ("Independent draws (bulk ESS)", f"{verdict.ess_bulk:,.0f}", f"at least {LEAST_ESS}"),
        ("Independent draws in the tails (tail ESS)", f"{verdict.ess_tail:,.0f}", f"at least {LEAST_ESS}"),
        ("Times the sampler lost its way (divergences)", f"{verdict.divergences:,}", "none"),
        ("How well it explores the tails (E-BFMI)", f"{verdict.bfmi:.2f}", f"at least {LEAST_BFMI}"),
    ]
    return pd.DataFrame(rows, columns=["Check", "Found", "Needed"])


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bayes_sd.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = plotly_charts.figure
    environment.filters["without_folders"] = without_folders
    environment.filters["base64_csv"] = lambda table: base64.b64encode(to_csv_text(table).encode()).decode()
    return environment.get_template("report.html")

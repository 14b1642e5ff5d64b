from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from bayes_sd.cli.answering import emit_options, print_answer
from bayes_sd.cli.brief import print_points, verbose_option
from bayes_sd.cli.case_options import metric_option, prob_option
from bayes_sd.cli.decision_options import decision_options
from bayes_sd.cli.output import (
    as_text,
    format_option,
    print_decision,
    print_prose,
    print_shared,
    print_table,
    terminal_width,
    width_of,
)

if TYPE_CHECKING:
    import pandas as pd

    from bayes_sd.decisions.recommend.recommendation import Grounds, Recommendation

_SIZES = ("params_b", "experts", "experts_per_token", "kv_bytes_per_token", "drafts")
_REQUESTS, _FAIR_CHANCE = ("input_tokens", "output_tokens", "workload"), 0.25
_OF_A_DRAFTER = ("method", "drafter", "alpha", "acceptance_length", "acceptance_by_position", "workload")


@click.command("recommend")
@click.argument("fit")
@click.option(
    "--replicas",
    default="1",
    show_default=True,
    metavar="LIST",
    help="Counts to try, such as 2 or 1..8, or `auto` for as many as it takes.",
)
@click.option(
    "--risk",
    default="mean",
    show_default=True,
    help="What ranks candidates of one cost: mean, a quantile such as q90, or a CVaR such as cvar90.",
)
@metric_option("The time that --risk is taken of.")
@click.option("--schedule", is_flag=True, help="Also give a k for each batch size.")
@prob_option
@format_option
@verbose_option
@emit_options
@decision_options()
def command(**options: Any) -> None:
    """Choose the cheapest setup that meets your SLOs, and the fastest at that cost.

    FIT is a saved fit, or `reference`. GPU types, GPUs per replica and drafters that you do not name are
    searched among the measured ones. A mixture of experts is tried in other layouts too. With no load, it
    finds the cheapest tokens that meet your SLOs.
    """
    print_answer("recommend", options, "candidates", _print)


def _print(answer: Recommendation, *, verbose: bool) -> None:
    from bayes_sd.decisions.recommend.explanation import worth_of_runs
    from bayes_sd.decisions.recommend.shortlist import closest, costs, safe_frontier, shortlist

    print_decision(answer if verbose else replace(answer, command=answer._brief_command))
    if (grounds := answer._grounds) is None:
        return
    table, question, idle = answer.candidates, grounds.question, grounds.shows_idle_servers
    # Runs can save GPUs only if something cheaper has a fair chance.
    is_open = answer.best is None or ((costs(table) < costs(table)[0]) & (table.p_slo > _FAIR_CHANCE)).any()
    points = list(answer.details)
    if (verbose or is_open) and (found := answer.doubt):
        is_whole = verbose or found["run"] is None
        points.append(
            found["text"] if is_whole else worth_of_runs(found, table.iloc[0], question, brief=True)
        )
    print_points(points, verbose=verbose)
    if answer.schedule and (scheduled := answer.emit("vllm")) != answer.command:
        click.echo(f"\nWith the schedule:\n\n    {scheduled}")
    rows = (shortlist if verbose else closest)(table, question.confidence)
    count = f"{len(rows)} of {len(table):,} candidates" if len(rows) < len(table) else "Candidates"
    click.echo()
    print_prose(f"{count}{', nearly idle' if idle else ''}, best first, with median times")
    shared = _shared_columns(table)
    if not verbose:  # Only what was taken from the runs.
        taken = [
            name for name in _REQUESTS if question.columns.get(name) is None and len(question.posterior.runs)
        ]
        shared = {name: shared[name] for name in taken if name in shared}
    if shared:
        print_shared(shared)
    _print_candidates(rows, grounds, table)
    if verbose and len(frontier := safe_frontier(table)) > 1:
        click.echo("\nThe fastest at each cost\n")
        _print_candidates(frontier, grounds, table)


def _shared_columns(table: pd.DataFrame) -> dict[str, Any]:
    """What all candidates have in common. The one drafter and its acceptance count as that."""
    cases, drafting = table.loc[:, :"replicas"].iloc[:, :-1], table[table.k > 0]
    shared = {}
    for name in cases:
        values = (drafting if name in _OF_A_DRAFTER and len(drafting) else table)[name]
        if not name.endswith(_SIZES) and values.nunique(dropna=False) == 1:
            shared[name] = values.iloc[0]
    if table.replicas.max() > 1:
        shared = {name: value for name, value in shared.items() if name not in ("rps", "concurrency")}
    return shared


def _print_candidates(rows: pd.DataFrame, grounds: Grounds, table: pd.DataFrame) -> None:
    """On a narrow terminal the times give way, the last first."""
    from bayes_sd.decisions.recommend.explanation import in_words
    from bayes_sd.decisions.sentences import seconds

    shown = in_words(rows, table, grounds.question, idle=grounds.shows_idle_servers)
    metrics = [name.removesuffix("_s_median") for name in table if name.endswith("_s_median")]
    for metric in metrics:
        times = rows[f"{metric}_s_median"].map(seconds)
        wider = shown.drop(columns="outcome").assign(**{metric: times}, outcome=shown.outcome)
        if (times != "overload").any() and width_of(as_text(wider)) <= (terminal_width() or math.inf):
            shown = wider
    print_table(shown, "table")

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from bayes_sd.cli.answering import emit_options, print_answer
from bayes_sd.cli.brief import print_points, verbose_option
from bayes_sd.cli.decision_options import decision_options
from bayes_sd.cli.output import format_option, print_decision, print_table

if TYPE_CHECKING:
    from bayes_sd.decisions.plan.fleet_plan import Plan

_MOST_ROWS = 12


@click.command("plan")
@click.argument("fit")
@click.argument("traffic", required=False)
@click.option(
    "--column",
    multiple=True,
    metavar="NAME",
    help="The column with the rate, if there are several. Repeat it, or give `all`, to add them up. "
    "Add its unit if it does not say one, as in all=rps or Sum=count.",
)
@click.option("--min-replicas", type=int, default=1, show_default=True, help="The fewest to run in any hour.")
@click.option(
    "--spare", type=int, default=0, show_default=True, help="Replicas to add to what each hour needs."
)
@format_option
@verbose_option
@emit_options
@click.option(
    "--timezone", metavar="ZONE", help="For --emit kubernetes: the schedule's, such as Europe/Berlin."
)
@decision_options(without=("rps", "concurrency"))
def command(**options: Any) -> None:
    """Plan the replicas for each hour of a traffic curve, with the cheapest setup that meets your SLOs.

    FIT is a saved fit, or `reference`. TRAFFIC is a table of time and requests/s, such as a Grafana export.
    Without it, the curve is that of --trace.
    """
    print_answer("plan", options, "hours", _print)


def _print(answer: Plan, *, verbose: bool) -> None:
    from bayes_sd.decisions.sentences import chance

    print_decision(answer if verbose else replace(answer, command=answer._brief_command))
    print_points(answer.details, verbose=verbose)
    if answer.best is None:
        return
    click.echo()
    hours = answer.hours
    if not verbose:  # A row for each change in the replicas.
        totals = {"start": "first", "peak_rps": "max", "replicas": "max", "cost": "sum", "p_slo": "min"}
        hours = hours.groupby(hours.replicas.diff().ne(0).cumsum()).agg(totals)
    shown = hours[["start", "peak_rps", "replicas", "cost"]].assign(chance=hours.p_slo.map(chance))
    if verbose:
        shown["minutes_missed"] = hours.violation_minutes.round(1)
    if verbose and hours.p_slo_one_lost.max() >= 0.01:
        shown["one_lost"] = hours.p_slo_one_lost.map(chance)
    if hours.start.dtype.kind == "M":
        shown["start"] = hours.start.dt.strftime("%Y-%m-%d %H:%M")
        shown = shown.rename(columns={"start": f"start ({hours.start.dt.tz})"} if hours.start.dt.tz else {})
    print_table(shown if verbose else shown.head(_MOST_ROWS), "table")
    if not verbose and len(shown) > _MOST_ROWS:
        click.echo(f"… and {len(shown) - _MOST_ROWS:,} more changes")

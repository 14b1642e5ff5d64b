from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import click

from bayes_sd.cli.answering import print_answer
from bayes_sd.cli.brief import verbose_option
from bayes_sd.cli.case_options import metric_option
from bayes_sd.cli.decision_options import decision_options
from bayes_sd.cli.output import format_option, print_cases, print_prose

if TYPE_CHECKING:
    from bayes_sd.decisions.next.next_runs import NextRuns


@click.command("next")
@click.argument("fit")
@click.option("--runs", type=int, default=4, show_default=True, help="The most benchmarks to suggest.")
@click.option(
    "--tolerance",
    type=float,
    default=0.01,
    show_default=True,
    help="Say stop if even many more runs would take less than this off the expected regret.",
)
@click.option("--start-minutes", type=float, default=3.0, show_default=True, help="To start a server.")
@click.option("--duration", type=float, default=60.0, show_default=True, help="Seconds of each run.")
@click.option("--prompts", metavar="FILE", help="Your prompts, to put in the commands.")
@click.option("--replicas", default="1", show_default=True, metavar="LIST", help="As in recommend.")
@click.option("--risk", default="mean", show_default=True, help="As in recommend.")
@metric_option("As in recommend.")
@format_option
@verbose_option
@decision_options()
def command(**options: Any) -> None:
    """Say which benchmarks to run next, or to stop.

    Ask as you would ask `recommend`. The runs are those that most improve that decision for their
    GPU-minutes, server starts included. FIT is a saved fit, or `reference` if you have no runs yet.
    """
    print_answer("next", options, "runs", _print)


def _print(answer: NextRuns, **_: bool) -> None:
    print_prose(answer.decision)
    if answer.stop:
        return
    runs = answer.runs.dropna(axis="columns", how="all").loc[:, lambda table: (table != "").any()]
    shown = runs.drop(columns="expected_regret").assign(
        gpu_minutes=runs.gpu_minutes.round(1), regret_after=runs.expected_regret.map("{:.1%}".format)
    )
    print_cases(shown, "table", "\nMost useful first", always=("k", "concurrency", "rps"))
    for server in answer.servers.itertuples():
        click.echo(
            f"\nServer {server.server}, on {server.gpus} x {server.hardware}. Measure once it is ready:\n"
        )
        click.echo(textwrap.indent(f"{server.serve_command}\n{server.measure_command}".rstrip(), "    "))
    results = "next-runs.csv" if answer.servers.measure_command.any() else "the results"
    click.echo(f"\nThen fit again, with {results} beside any runs that you have.")

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from bayes_sd.cli.inputs import input_options, load_runs, take_inputs
from bayes_sd.cli.output import format_option
from bayes_sd.cli.summary import print_summary
from bayes_sd.errors import InputError

FAILED_CHECKS = 3

prior_option = click.option(
    "--prior",
    default="reference",
    show_default=True,
    metavar="reference|weak|FILE",
    help="FILE is a TOML file of priors, or a saved fit.",
)
by_option = click.option(
    "--by",
    multiple=True,
    metavar="COLUMN",
    help="A column of your own, such as attention_backend. Its values make variants of a deployment.",
)
seed_option = click.option(
    "--seed",
    type=click.IntRange(min=0),
    default=0,
    show_default=True,
    help="The same seed gives the same result.",
)


@click.command("fit")
@click.argument("runs", nargs=-1, required=True)
@click.option(
    "-o", "--output", default="fit.nc", show_default=True, metavar="FILE", help="Where to save the fit."
)
@input_options
@prior_option
@by_option
@seed_option
@click.option(
    "--draws",
    type=int,
    default=1000,
    show_default=True,
    help="For each of four chains. More are taken if needed.",
)
@click.option(
    "--law",
    type=click.Choice(["step", "paper"]),
    default="step",
    show_default=True,
    help="The physics of a step, or the paper's straight law to compare with.",
)
@click.option(
    "--pooling",
    type=click.Choice(["partial", "none"]),
    default="partial",
    show_default=True,
    help="With none, deployments share nothing.",
)
@format_option
def command(runs: tuple[str, ...], output: str, output_format: str, **options: Any) -> None:
    """Fit the latency model to RUNS: run tables, benchmark results, or folders of them."""
    from bayes_sd.api import fit
    from bayes_sd.files import check_writable
    from bayes_sd.storage import check_replaceable

    if Path(output).resolve() in {Path(path).resolve() for path in runs}:
        raise InputError(f"-o {output} would overwrite the runs; name another file")
    check_writable(output)
    check_replaceable(output)
    table, catalogue = load_runs(runs, **take_inputs(options))
    fitted = fit(table, catalogue=catalogue, **options)
    fitted.save(output)
    print_summary(fitted, output_format, costs=output_format != "table")
    click.echo(f"Saved {output}", err=True)
    if not fitted.verdict.passed:
        raise SystemExit(FAILED_CHECKS)

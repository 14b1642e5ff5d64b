from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from bayes_sd.cli import recommend
from bayes_sd.cli.case_options import open_fits
from bayes_sd.cli.output import print_decision
from bayes_sd.errors import InputError

_ABOUT_PRINTING = ("output_format", "verbose", "emit", "prometheus", "namespace")
_QUESTION = [parameter for parameter in recommend.command.params if parameter.name not in _ABOUT_PRINTING]


@click.command("report", params=_QUESTION)
@click.option("-o", "--output", default="report.html", show_default=True, metavar="FILE")
@click.option("--title", help="The page's heading.")
def command(fit: str, output: str, title: str | None, **options: Any) -> None:
    """Write a decision and its evidence as one HTML file that opens offline.

    It takes the options of `recommend`, and needs none: it then uses the most measured model and workload,
    and says so. With no load, it finds the cheapest tokens.
    """
    if Path(output).resolve() == Path(fit).resolve():
        raise InputError(f"-o {output} would overwrite the fit; name another file")
    (fitted,) = open_fits([fit], options)
    # The page repeats the question's command, which needs none of the defaults.
    source = click.get_current_context().get_parameter_source
    typed = {name: value for name, value in options.items() if source(name) != ParameterSource.DEFAULT}
    print_decision(fitted.report(output, title=title, **typed))
    click.echo(f"Saved {output}", err=True)

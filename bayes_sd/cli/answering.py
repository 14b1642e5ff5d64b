"""What `recommend`, `plan` and `next` do alike: ask a fit, and print its answer in the form wanted."""

from collections.abc import Callable
from typing import Any

import click

from bayes_sd.cli.brief import briefly
from bayes_sd.cli.case_options import open_fits, together
from bayes_sd.cli.output import print_json, print_table
from bayes_sd.errors import InputError

_OF_MANIFESTS = ("prometheus", "namespace", "timezone")

emit_options = together(
    click.option(
        "--emit",
        type=click.Choice(["vllm", "sglang", "kubernetes"], case_sensitive=False),
        help="Print only the engine's command, or manifests to apply.",
    ),
    click.option("--prometheus", metavar="URL", help="For --emit kubernetes: where KEDA finds Prometheus."),
    click.option(
        "--namespace", metavar="NAME", help="For --emit kubernetes: the fleet's.  [default: default]"
    ),
)


def print_answer(verb: str, options: dict[str, Any], table: str, print_text: Callable[..., None]) -> None:
    """`options` are all of the command's. `table` names the answer's field that is printed as CSV."""
    output_format, verbose, target = (
        options.pop(name, None) for name in ("output_format", "verbose", "emit")
    )
    settings = {name: options.pop(name) for name in _OF_MANIFESTS if name in options}
    if target and output_format != "table":
        raise InputError(f"give --emit or --format {output_format}, not both")
    for name, value in settings.items():
        if value is not None and target != "kubernetes":
            raise InputError(f"--{name} goes with --emit kubernetes")
    (fitted,) = open_fits([options.pop("fit")], options)
    # Without runs, nothing speaks for another engine's figures or drafters.
    if target == "sglang" and fitted.runs.empty and not options["engine"]:
        options["engine"] = "sglang"
    with briefly(output_format, verbose=verbose or bool(target)):
        answer = getattr(fitted, verb)(**options)
        if target:
            text = answer.emit(target, **settings)
            click.echo(answer.decision, err=True)  # so that the rest can be piped
            click.echo(text)
        elif output_format == "json":
            print_json(answer.to_dict())
        elif output_format == "csv":
            click.echo(answer.decision, err=True)
            if len(getattr(answer, table).columns):
                print_table(getattr(answer, table), "csv")
        else:
            print_text(answer, verbose=verbose)

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from bayes_sd.cli.case_options import metric_option
from bayes_sd.cli.fit import by_option, prior_option, seed_option
from bayes_sd.cli.inputs import input_options, load_runs, parse_settings, take_inputs
from bayes_sd.cli.output import format_option, print_json, print_table
from bayes_sd.errors import InputError

if TYPE_CHECKING:
    from concurrent.futures import Executor

_DRIFTED = 4


@click.command("validate")
@click.argument("runs", nargs=-1, required=True)
@click.option(
    "--holdout",
    type=click.Choice(["sweep", "size", "gpu", "k", "high-load"], case_sensitive=False),
    default="sweep",
    show_default=True,
    help="What each fold leaves out.",
)
@click.option("--fit", metavar="FILE", help="Do not fit: say whether RUNS have drifted from this saved fit.")
@click.option(
    "--fail-on-drift", is_flag=True, help=f"Exit with {_DRIFTED} on drift, and 2 if it cannot be judged."
)
@metric_option("latency, ttft or tpot, or a percentile: latency_p95.")
@click.option("--folds", type=int, default=5, show_default=True, help="At most this many fits.")
@click.option("--plot", metavar="FILE", help="Write the calibration plot.")
@click.option(
    "--dask", metavar="ADDRESS", help="Run the folds on this Dask scheduler, not in local processes."
)
@input_options
@prior_option
@by_option
@seed_option
@click.option("--draws", type=int, default=1000, show_default=True, help="As in fit.")
@format_option
def command(
    runs: tuple[str, ...],
    fit: str | None,
    fail_on_drift: bool,
    plot: str | None,
    dask: str | None,
    output_format: str,
    **options: Any,
) -> None:
    """Check predictions against runs that the fit never saw.

    Holds out parts of RUNS in turn. Given a saved fit first (validate fit.nc new.csv), it checks for drift.
    """
    import bayes_sd
    from bayes_sd.files import check_writable
    from bayes_sd.readers import read_runs

    if fit is None and (runs[0] == "reference" or runs[0].endswith(".nc")):
        fit, runs = runs[0], runs[1:]
    if not runs:
        raise InputError("give the new runs to check too: bayes-sd validate fit.nc new.csv")
    if fail_on_drift and not fit:
        raise InputError(
            "--fail-on-drift needs a saved fit: bayes-sd validate fit.nc new.csv --fail-on-drift"
        )
    if plot:
        check_writable(plot)
    inputs = take_inputs(options)
    if fit:
        fitted = bayes_sd.load(fit)
        if inputs["catalogue"]:
            raise InputError("a saved fit has its own catalogue, so --catalogue cannot be used with one")
        inputs |= {"set": parse_settings(inputs["set"]), "catalogue": fitted.catalogue}
        found = fitted.validate(read_runs(runs, **inputs), metric=options["metric"])
        table = found.deployments
        fields = {"drifted": found.drifted, "deployments": table.to_dict("records")}
    else:
        given, catalogue = load_runs(runs, **inputs)
        with _executor(dask) as executor:
            found = bayes_sd.validate(given, executor=executor, catalogue=catalogue, **options)
        table, fields = found.scores, {"scores": found.scores.to_dict("records")}
    if output_format == "json":
        predictions = found.predictions.to_dict("records")
        print_json({"verdict": str(found), **fields, "predictions": predictions, "warnings": found.warnings})
    elif output_format == "csv":
        print_table(table, output_format)
    else:
        click.echo(f"{found}\n")
        print_table(table.round(3), output_format)
    if plot and len(found.predictions):
        bayes_sd.plot_calibration(found.predictions, plot)
    if fail_on_drift and fields["drifted"]:
        raise SystemExit(_DRIFTED)
    if fail_on_drift and len(unknown := table.deployment[table.compared_with == ""]):
        raise InputError(
            f"--fail-on-drift cannot pass runs of {unknown.iloc[0]}, which the fit never measured. "
            "Label them as the fit's runs are, with --set, or leave them out"
        )


@contextmanager
def _executor(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        from dask.distributed import Client

        client = Client(address)
    except ImportError as error:
        raise InputError("--dask needs Dask: install this package with its extra, as '.[dask]'") from error
    except (OSError, ValueError) as error:
        raise InputError(f"--dask {address}: cannot reach the scheduler ({error})") from error
    with client:
        yield client.get_executor(pure=False)

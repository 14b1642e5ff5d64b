from typing import Any

import click

from bayes_sd.cli.case_options import case_options, metric_option, open_fits, prob_option
from bayes_sd.cli.output import format_option, print_cases


@click.command("plot")
@click.argument("fit")
@click.argument("kind", default="bands")
@click.option("-o", "--output", metavar="FILE", help="A .png, .svg or .pdf.  [default: KIND.png]")
@click.option("--table", is_flag=True, help="Print the plot's numbers. It is then drawn only with -o.")
@metric_option("Of the bands, as in `predict`.")
@prob_option
@format_option
@case_options(without=["trace"])
def command(fit: str, kind: str, output: str | None, table: bool, output_format: str, **options: Any) -> None:
    """Draw a fit. KIND is bands (the default), speedup, phases, costs, best-k or frontier.

    A column that you leave out takes its most measured value, and the loads run from idle to full.
    """
    from bayes_sd.reporting.plots import chart_of

    table = table or output_format != "table"
    (fitted,) = open_fits([fit], options)
    numbers = fitted.plot_table(kind, **options)
    if output is not None or not table:
        from bayes_sd.reporting.matplotlib_charts import draw

        output = f"{kind}.png" if output is None else output
        draw(chart_of(numbers, kind, options["metric"], options["prob"]), output)
        click.echo(f"Saved {output}", err=True)
    if table:
        print_cases(numbers, output_format, kind, always=("latency_s",))

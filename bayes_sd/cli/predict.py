from typing import Any

import click

from bayes_sd.cli.case_options import case_options, metric_option, open_fits, price_option, prob_option
from bayes_sd.cli.output import format_option, print_cases

_UNITS = {
    "speedup": "mean latency without speculation over that with it",
    "batch": "requests running",
    "capacity": "requests/s",
    "throughput": "output tokens/s of one replica",
    "cost_per_million_tokens": "of output",
}


@click.command("predict")
@click.argument("fit")
@click.option("--cases", metavar="FILE", help="A table of cases: run table rows without results.")
@metric_option(
    "latency, ttft or tpot, each also with _p50, _p90, _p95 or _p99; speedup; batch; capacity; throughput; "
    "cost_per_million_tokens. Without a load, the last two are at capacity."
)
@price_option("For cost_per_million_tokens.")
@prob_option
@click.option(
    "--plot", metavar="FILE", help="Also draw the bands over the measured runs: .png, .svg or .pdf."
)
@format_option
@case_options()
def command(fit: str, metric: str, prob: float, plot: str | None, output_format: str, **options: Any) -> None:
    """Print the band for a new run of each case. FIT is a saved fit, or `reference`.

    A column that you leave out is taken from the fit, if that has only one value for it.
    """
    (fitted,) = open_fits([fit], options)
    bands = fitted.predict(metric=metric, prob=prob, **options)
    if plot is not None:
        from bayes_sd.reporting import matplotlib_charts, plots

        matplotlib_charts.draw(plots.predicted_chart(fitted._posterior, bands, metric, prob), plot)
        click.echo(f"Saved {plot}", err=True)
    heading = f"{metric} ({_UNITS.get(metric, 'seconds')}), with a {100 * prob:g}% band"
    print_cases(bands, output_format, heading, always=("median", "lower", "upper", "p_overload"))

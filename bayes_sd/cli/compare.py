from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import click

from bayes_sd.cli.brief import briefly, verbose_option
from bayes_sd.cli.case_options import case_options, metric_option, open_fits, price_option, prob_option
from bayes_sd.cli.output import format_option, print_cases, print_json, print_prose, print_table

if TYPE_CHECKING:
    import pandas as pd

    from bayes_sd.decisions.compare.comparison import Comparison

_TITLES = {
    "capacity": "capacity (requests/s)",
    "cost_per_million_tokens": "cost per million output tokens, at capacity",
}


@click.command("compare")
@click.argument("fits", metavar="FIT...", nargs=-1, required=True)
@click.option("--cases", metavar="FILE", help="A table with a row for each side, in place of lists.")
@metric_option("latency, ttft or tpot, each also with _p50, _p90, _p95 or _p99.")
@price_option("For the cost of tokens.")
@click.option(
    "--threshold",
    type=float,
    default=0.05,
    show_default=True,
    help="A difference under this share does not matter.",
)
@prob_option
@format_option
@verbose_option
@case_options()
def command(fits: tuple[str, ...], output_format: str, verbose: bool, **options: Any) -> None:
    """Compare hardware, engines, precisions or drafters.

    With one FIT, list the sides in an option, such as --hardware H100,H200. With several, each is a side.
    Ratios are to the first side. A column that you leave out takes the value that the sides' runs share.
    """
    first, *others = open_fits(fits, options)
    with briefly(output_format, verbose=verbose):
        found = first.compare(*others, **options)
        if output_format == "json":
            print_json(found.to_dict())
        elif output_format == "csv":
            print_table(found.table, "csv")
        else:
            _print_text(found, verbose=verbose)


def _interval(median: float, lower: float, upper: float) -> str:
    from bayes_sd.display import number

    if math.isinf(median):
        return "overload"
    return f"{number(median)} ({number(lower)} {'or more' if math.isinf(upper) else f'to {number(upper)}'})"


def _print_text(found: Comparison, *, verbose: bool) -> None:
    import pandas as pd

    from bayes_sd.decisions.sentences import chance, percent

    def interval(rows: pd.DataFrame, *names: str) -> list[str]:
        return [_interval(*row) for row in rows[list(names)].to_numpy()]

    print_prose(found.headline)
    sides = found.sides.dropna(axis="columns", how="all")
    if verbose:
        click.echo()
        print_cases(sides, "table", "sides", always=("side", "measured"))
    first, band = found.sides.side.iloc[0], f"median ({percent(found.prob)} interval)"
    for metric, rows in found.table.groupby("metric", sort=False):
        shown = pd.DataFrame(
            {
                found.load: rows[found.load],
                "side": rows.side,
                band: interval(rows, "median", "lower", "upper"),
                f"ratio to {first}": interval(rows, "ratio", "ratio_lower", "ratio_upper"),
                "best": rows.p_best.map(chance),
                f"within {percent(found.threshold)}": rows.p_within_threshold.map(chance)
                if rows.p_within_threshold[rows.side != first].max() >= 0.01
                else None,
                "overloaded": rows.p_overload.map(chance) if rows.p_overload.max() >= 0.01 else None,
            }
        ).dropna(axis="columns", how="all")
        shown.loc[rows.side == first, shown.columns.str.startswith(("ratio to ", "within "))] = "-"
        click.echo("\n" + _TITLES.get(str(metric), f"{metric} (seconds)"))
        print_table(shown, "table")
    if verbose:
        _print_phases(found)
    if "cost_per_hour" not in sides:
        click.echo("\nFor the cost per token, give --price per GPU-hour.")


def _print_phases(found: Comparison) -> None:
    click.echo(f"\nseconds of mean latency by phase, at {found.load} {found.table[found.load].iloc[0]:g}")
    phases = found.phases.pivot_table("median", "side", "phase", sort=False)
    print_table(
        phases.loc[:, (phases >= 5e-4).any()].round(3).reset_index().rename_axis(columns=None), "table"
    )

"""Options that the commands which decide something share."""

from __future__ import annotations

from collections.abc import Collection

import click

from bayes_sd.cli.case_options import Decorator, case_options, price_option, together

_RANGES = {
    "rps": "Requests per second over all replicas, or a range such as 8..12.",
    "concurrency": "Requests in flight over all replicas in a closed loop, or a range.",
    "alpha": "Per-token acceptance, or a range such as 0.6..0.8. Without it, the fitted acceptance is used.",
    "k": "Draft tokens to try, such as 2,4 or 1..8. Speculation off is always tried.",
}


def decision_options(*, without: Collection[str] = ()) -> Decorator:
    """`slo`, `confidence`, `price`, `disaggregate`, `vllm_version`, `draws` and the case columns."""
    return together(
        click.option(
            "--slo",
            multiple=True,
            metavar="'METRIC<TIME'",
            help="Such as 'latency_p95<2s' or 'ttft_p99<500ms'. Repeat it for several, to be met together.",
        ),
        click.option(
            "--confidence",
            type=click.FloatRange(0, 1, min_open=True, max_open=True),
            default=0.95,
            show_default=True,
            help="The chance with which the SLOs must hold.",
        ),
        price_option("In dollars, unless you write € or £. Without it, GPUs are counted."),
        click.option("--disaggregate", is_flag=True, help="Also try separate prefill and decode pools."),
        click.option(
            "--vllm-version",
            metavar="VERSION",
            help="The one to write arguments for. [default: the measured one]",
        ),
        click.option(
            "--draws", type=int, default=2000, show_default=True, help="More give steadier chances."
        ),
        *(
            click.option(f"--{name}", metavar="RANGE", multiple=True, callback=_joined, help=text)
            for name, text in _RANGES.items()
            if name not in without
        ),
        case_options(without=[*_RANGES, *without]),
    )


def _joined(context: click.Context, option: click.Parameter, typed: tuple[str, ...]) -> str | None:
    return ",".join(typed) if typed else None

"""Every case column as an option. A comma-separated list makes several cases."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import click

_HELP = {
    "model": "The target LLM.",
    "hardware": "The GPU type.",
    "gpus": "GPUs per replica.",
    "precision": "Such as bf16 or fp8.",
    "engine": "Such as 'vllm 0.32.0'.",
    "method": "none, eagle3, draft_model, mtp, ngram, …",
    "drafter": "The draft model.",
    "k": "Draft tokens per round; 0 for no speculation.",
    "alpha": "Per-token acceptance, 0 to 1. Without it, the fitted acceptance is used.",
    "acceptance_length": "Tokens per round, in place of --alpha.",
    "workload": "The label under which acceptance was measured.",
    "input_tokens": "Mean prompt length.",
    "output_tokens": "Mean output length.",
    "output_tokens_sd": "Its standard deviation; it matters for percentiles.",
    "arrivals": "poisson (the default), constant or closed.",
    "rps": "Offered requests per second.",
    "concurrency": "Requests in flight in a closed loop; with --rps, the client's cap.",
    "burstiness": "As in vllm bench serve: 1 is Poisson, less is burstier.",
    "max_num_seqs": "The server's cap on the batch.",
    "kv_cache_tokens": "The KV cache's size, as the server reports it.",
    "params_b": "Billions of parameters, for a model outside the catalogue.",
    "active_params_b": "Those that one token uses.",
    "experts": "Routed experts per layer.",
    "experts_per_token": "Those that one token uses.",
    "kv_bytes_per_token": "KV cache per token of context.",
    "drafter_params_b": "The drafter's billions of parameters.",
    "acceptance_by_position": "Shares of drafts accepted through each position: '0.8 0.6 0.4'.",
    "drafts": "The number of drafts behind a measured acceptance.",
}

prob_option = click.option(
    "--prob",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.9,
    show_default=True,
    help="The probability that a band holds.",
)


def metric_option(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """It also takes the name of a run table's column, such as latency_p95_s."""
    return click.option(
        "--metric",
        default="latency",
        show_default=True,
        callback=lambda _context, _option, typed: typed.lower().removesuffix("_s"),
        help=help,
    )


def case_options[F: Callable[..., Any]](*, without: Collection[str] = ()) -> Callable[[F], F]:
    """Each arrives as a keyword named after its column: None, or a list of numbers or texts."""

    def decorate(command: F) -> F:
        for column in reversed([column for column in _HELP if column not in without]):
            flag = "--" + column.replace("_", "-")
            command = click.option(
                flag, column, metavar="LIST", multiple=True, callback=_split, help=_HELP[column]
            )(command)
        return command

    return decorate


def _split(context: click.Context, option: click.Parameter, typed: tuple[str, ...]) -> list[Any] | None:
    if not typed:
        return None
    from bayes_sd.runs.columns import TEXT_COLUMNS

    if option.name == "acceptance_by_position":
        return list(typed)
    items = [item.strip() for text in typed for item in text.split(",")]
    if option.name in TEXT_COLUMNS:
        return items
    if any(len(item) > 1 and item.startswith("0") and item.isdigit() for item in items):
        raise click.BadParameter(
            "a comma separates values here; write numbers without one, such as 1024 or 0.05"
        )
    return [click.FLOAT(item, option, context) for item in items]

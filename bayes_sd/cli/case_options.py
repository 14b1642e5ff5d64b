"""Every case column as an option. A comma-separated list makes several cases."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from bayes_sd.result import Fit

_HELP = {
    "model": "The target LLM.",
    "hardware": "The GPU type.",
    "gpus": "GPUs per replica.",
    "precision": "Such as bf16 or fp8. Without it, the measured one, or else the checkpoint's own.",
    "engine": "Such as 'vllm 0.32.0'.",
    "method": "none, eagle3, draft_model, mtp, ngram, …",
    "drafter": "The draft model. Without it, the measured one, or else the catalogue's.",
    "k": "Draft tokens per round; 0 for no speculation.",
    "alpha": "Per-token acceptance, 0 to 1. Without it, the fitted acceptance is used.",
    "acceptance_length": "Tokens per round, in place of --alpha.",
    "workload": "The label under which acceptance was measured, or published: chat, code, math or qa.",
    "input_tokens": "Mean prompt length.",
    "output_tokens": "Mean output length.",
    "output_tokens_sd": "Its standard deviation; it matters for percentiles.",
    "input_tokens_sd": "The same for prompts; it matters for TTFT.",
    "prefix_hit_rate": "The share of prompt tokens that the prefix cache serves, 0 to 1.",
    "arrivals": "poisson (the default), constant or closed.",
    "rps": "Offered requests per second.",
    "concurrency": "Requests in flight in a closed loop; with --rps, the client's cap.",
    "burstiness": "As in vllm bench serve: 1 is Poisson, less is burstier.",
    "max_num_seqs": "The server's cap on the batch.",
    "kv_cache_tokens": "The KV cache's size, as the server reports it.",
    "kv_cache_dtype": "auto, which follows the checkpoint, or fp8.",
    "gpu_memory_utilization": "The share of each GPU's memory that the server takes.",
    "max_model_len": "The longest request that the server takes, in tokens.",
    "max_num_batched_tokens": "The server's budget of tokens for a step.",
    "eager": "true for --enforce-eager, or false.",
    "pipeline_parallel": "Pipeline stages. --gpus is this times the tensor-parallel size.",
    "data_parallel": "A mixture's attention ranks. --gpus is tensor × data × pipeline size.",
    "expert_parallel": "true for --enable-expert-parallel, or false.",
    "prefill_workers": "The prefill pool of a disaggregated replica.",
    "decode_workers": "Its decode pool. --gpus and the other options then describe one decode worker.",
    "prefill_gpus": "The GPUs of one prefill worker.",
    "prefill_data_parallel": "Its attention ranks.",
    "prefill_expert_parallel": "true if it has expert parallelism, or false.",
    "prompt_lookup_min": "The shortest n-gram that a look-up drafter matches.",
    "prompt_lookup_max": "The longest.",
    "params_b": "Billions of parameters, for a model outside the catalogue.",
    "active_params_b": "Those that one token uses.",
    "experts": "Routed experts per layer.",
    "experts_per_token": "Those that one token uses.",
    "kv_bytes_per_token": "KV cache per token of context.",
    "drafter_params_b": "The drafter's billions of parameters.",
    "acceptance_by_position": "Shares of drafts accepted through each position: '0.8 0.6 0.4'.",
    "input_tokens_shape": "Uncached prompts' p50, p90, p95 and p99 over their mean: '0.7 2.3 3 4.6'.",
    "output_tokens_shape": "The same for outputs.",
    "drafts": "The number of drafts behind a measured acceptance.",
}


type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*options: Decorator) -> Decorator:
    """As if they stood above a command in this order."""
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


def _columns(context: click.Context, option: click.Parameter, typed: tuple[str, ...]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for text in typed:
        column, equals, values = text.partition("=")
        if not equals or not column.strip():
            raise click.BadParameter(f"write COLUMN=VALUE, such as backend=flashinfer, not {text!r}")
        found.setdefault(column.strip(), []).extend(value.strip() for value in values.split(","))
    return found


_ABOUT_THE_FIT = [
    click.option(
        "--where",
        multiple=True,
        metavar="COLUMN=LIST",
        callback=_columns,
        help="Values of a column of your own, which the fit was made --by.",
    ),
    click.option(
        "--model-config",
        metavar="SOURCE",
        help="For a model outside the catalogue: its config.json, its folder, or hf:ORG/NAME to fetch that.",
    ),
    click.option(
        "--catalogue",
        multiple=True,
        metavar="SOURCE",
        help="Further LLMs, GPUs and drafters: a TOML file, or a model as for --model-config.",
    ),
]

_TRACE = click.option(
    "--trace",
    multiple=True,
    metavar="FILE",
    callback=lambda _context, _option, typed: typed or None,
    help="A log of requests, for their lengths, prefix hits and rate. Repeat it for a mix on one fleet.",
)

prob_option = click.option(
    "--prob",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.9,
    show_default=True,
    help="The probability that a band holds.",
)


def price_option(help: str) -> Decorator:
    return click.option(
        "--price",
        multiple=True,
        metavar="GPU=PRICE",
        callback=lambda _context, _option, typed: typed or None,
        help=f"Per GPU-hour, such as H100=2.5,H200=3.2. {help}",
    )


def metric_option(help: str) -> Decorator:
    """It also takes the name of a run table's column, such as latency_p95_s."""
    return click.option(
        "--metric",
        default="latency",
        show_default=True,
        callback=lambda _context, _option, typed: typed.lower().removesuffix("_s"),
        help=help,
    )


def case_options(*, without: Collection[str] = ()) -> Decorator:
    """Each arrives as a keyword named after its column: None, or a list of numbers or texts.

    With them come `trace`, and `where`, `catalogue` and `model_config`, which `open_fits` takes.
    """
    columns = [
        click.option(f"--{name.replace('_', '-')}", metavar="LIST", multiple=True, callback=_split, help=text)
        for name, text in _HELP.items()
        if name not in without
    ]
    return together(*([] if "trace" in without else [_TRACE]), *columns, *_ABOUT_THE_FIT)


def open_fits(paths: Sequence[str], options: dict[str, Any]) -> list[Fit]:
    """The fits, with the models and GPUs that the options add. In `options`, `where` becomes columns."""
    from bayes_sd.api import load
    from bayes_sd.catalogue.config_files import checkpoint_behind
    from bayes_sd.errors import InputError

    sources, config, where = (options.pop(name) for name in ("catalogue", "model_config", "where"))
    if config is not None:
        if len(options["model"] or []) > 1:
            raise InputError("--model-config describes one --model; give several configs with --catalogue")
        options["model"] = options["model"] or [checkpoint_behind(config)]
        sources = (*sources, {options["model"][0]: config})
    fits = [load(path, catalogue=sources) for path in paths]
    own = {column for fit in fits for column in fit._posterior.by}
    for column, values in where.items():
        if column not in own or column in options:
            listed = f"It has {', '.join(sorted(own))}" if own else "It was made without --by"
            raise InputError(f"--where takes a column that the fit was made --by, not {column!r}. {listed}")
        options[column] = values
    return fits


def _split(context: click.Context, option: click.Parameter, typed: tuple[str, ...]) -> list[Any] | None:
    if not typed:
        return None
    from bayes_sd.runs.columns import SWITCH_COLUMNS, TEXT_COLUMNS

    if option.name == "acceptance_by_position":
        return list(typed)
    items = [item.strip() for text in typed for item in text.split(",")]
    if option.name in (*TEXT_COLUMNS, *SWITCH_COLUMNS):
        return items
    if any(len(item) > 1 and item.startswith("0") and item.isdigit() for item in items):
        raise click.BadParameter(
            "a comma separates values here; write numbers without one, such as 1024 or 0.05"
        )
    return [click.FLOAT(item, option, context) for item in items]

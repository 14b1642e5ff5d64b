"""Results of `vllm bench serve`, alone or as records of `vllm bench sweep serve`."""

import ast
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from bayes_sd.readers.logs.server_arguments import server_arguments
from bayes_sd.readers.metrics.scrape import below_k, drafted_share
from bayes_sd.readers.records import (
    LAST_RESORT,
    PERCENTILES,
    RAMPED,
    Contents,
    NoRuns,
    Record,
    ToolRun,
    burst_or_load,
    new_run,
    read_each,
    time_columns,
)
from bayes_sd.readers.tools.random_lengths import random_spread
from bayes_sd.runs.cells import format_shares
from bayes_sd.runs.columns import CASE_COLUMNS, LARGEST_NUMBER, snake_case
from bayes_sd.runs.header import Row
from bayes_sd.runs.lengths import spread_of

# ITL is per chunk and TPOT per token. Without speculation their ratio is below this, even for uneven lengths.
_SINGLE_TOKEN_RATIO = 1.15
# The columns that --metadata may set. The load is always the tool's own record.
_FROM_METADATA = {*CASE_COLUMNS, "sweep"} - {"arrivals", "rps", "concurrency", "burstiness"}
_METRICS = {"latency": "e2el", "ttft": "ttft", "tpot": "tpot"}
# The keys of vLLM's other files -> why such a file gives no run.
_OTHER_FILES = {
    frozenset({"serve_overrides", "error"}): "the sweep recorded a failure here",
    frozenset({"elapsed_time", "requests_per_second", "total_num_tokens"}): (
        "a result of `vllm bench throughput`, which runs offline and holds no latency; use `vllm bench serve`"
    ),
    frozenset({"avg_latency", "latencies", "percentiles"}): (
        "a result of `vllm bench latency`, which runs offline and holds no lengths; use `vllm bench serve`"
    ),
    frozenset({"benchmark", "model", "metric"}): (
        "a copy of a result for PyTorch's dashboard, without its totals"
    ),
}


def is_result(data: dict[str, Any]) -> bool:
    return "completed" in data and ("mean_ttft_ms" in data or "total_input_tokens" in data)


def is_no_serving_result(data: dict[str, Any]) -> bool:
    return any(keys <= data.keys() for keys in _OTHER_FILES)


def refuse(records: list[Record], path: Path) -> NoReturn:
    cause = next(cause for keys, cause in _OTHER_FILES.items() if keys <= records[0].data.keys())
    error = records[0].get("error")
    raise NoRuns(f"{path}: {cause}" + (f": {str(error)[:100]}" if error else ""))


def check_is_no_warm_up(path: Path) -> None:
    if path.name == "warmup.json":
        raise NoRuns(f"{path}: a sweep's warm-up, not a measurement")


def read_result(record: Record, prefix_hit_rate: float | None = None) -> ToolRun:
    """The file does not hold `prefix_hit_rate`; the server's counters do."""
    if record.get("ramp_up_strategy"):
        raise record.error(RAMPED)
    completed, sent = record.required("completed"), record.number("num_prompts")
    failed = record.number("failed")
    if failed is None and sent is not None:
        failed = max(sent - completed, 0)
    run = new_run(record, completed, failed)
    run.add(_stated(record))
    values = lengths_and_rate(record, completed, prefix_hit_rate) | _load(record, run, sent or completed)
    # InferenceX's version of the tool saves seconds, under keys without a unit.
    unit = "_ms" if record.get("mean_ttft", "median_ttft", "median_e2el") is None else ""
    for metric, name in _METRICS.items():
        values |= flat_times(record, metric, name, unit)
    _add_latency(record, values, completed, failed)
    values |= _acceptance(record, completed)
    run.add(values)
    run.fingerprint = fingerprint(record)
    itl, tpot = record.number("mean_itl_ms"), record.number("mean_tpot_ms")
    if itl and tpot:
        run.single_tokens = itl / tpot < _SINGLE_TOKEN_RATIO
    return run


def is_summary_csv(header: list[str]) -> bool:
    return {"completed", "total_input_tokens", "mean_ttft_ms"} <= set(map(snake_case, header))


def read_summary_csv(rows: list[Row], path: Path) -> Contents:
    """A sweep's summary.csv: a row for each run, with lists and dicts as Python prints them."""
    header = list(map(snake_case, rows[0][1]))

    def read(row: Record) -> ToolRun:
        if len(row.data) != len(header):
            raise row.error(f"{len(row.data)} cells under {len(header)} headings; the file may be cut off")
        data = {name: _unprinted(cell) for name, cell in zip(header, row.data, strict=True) if cell}
        return read_result(Record(data, row.place))

    contents = read_each((Record(cells, f"{path} row {number}") for number, cells in rows[1:]), read)
    contents.rank = LAST_RESORT
    return contents


def _unprinted(cell: str) -> Any:
    if cell.startswith(("[", "{")):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell)
    return cell


def name_sweep(contents: Contents, path: Path) -> None:
    """A sweep starts the server once for each SERVE-- combination."""
    folder = path.absolute().parent
    if folder.name.startswith("SERVE-"):
        for run in contents.runs:
            run.defaults["sweep"] = f"{folder.parent.name}/{folder.name.partition('-BENCH-')[0]}"


def flat_times(record: Record, metric: str, name: str, unit: str = "_ms") -> dict[str, float | None]:
    """Times under keys such as mean_ttft_ms, which SGLang shares."""
    keys = {statistic: f"{statistic}_{name}{unit}" for statistic in ("mean", "std", "p90", "p95", "p99")}
    median = f"median_{name}{unit}" if record.get(f"median_{name}{unit}") is not None else f"p50_{name}{unit}"
    return time_columns(metric, record, keys | {"p50": median}, 1000 if unit else 1)


def fingerprint(record: Record) -> tuple[float, ...] | None:
    names = ("completed", "total_input_tokens", "total_output_tokens", "duration", "mean_ttft_ms")
    figures = [round(figure, 2) for name in names if (figure := record.number(name)) is not None]
    return tuple(figures) if len(figures) == len(names) else None


def lengths_and_rate(
    record: Record, completed: float, prefix_hit_rate: float | None = None
) -> dict[str, Any]:
    values: dict[str, Any] = {
        "prefix_hit_rate": prefix_hit_rate,
        "input_tokens": record.required("total_input_tokens") / completed,
        "output_tokens": record.required("total_output_tokens") / completed,
        "achieved_rps": record.number("request_throughput"),
        "duration_s": record.number("duration"),
        "unfinished": 0,  # The tool waits for every request.
    }
    values |= random_spread(record, values, completed)
    prompts, outputs = (np.array(record.numbers(name)) for name in ("input_lens", "output_lens"))
    succeeded = (outputs > 0) & (outputs < LARGEST_NUMBER)
    if succeeded.sum() == completed:
        values |= spread_of("output_tokens", outputs[succeeded])
        if len(prompts) == len(outputs) and ((prompts >= 0) & (prompts < LARGEST_NUMBER)).all():
            values |= _prompt_spread(prompts[succeeded], prefix_hit_rate or 0)
    return values


def _prompt_spread(prompts: np.ndarray, prefix_hit_rate: float) -> dict[str, Any]:
    """Hits are taken as one shared prefix if every prompt is long enough, or else as in proportion."""
    shared = prefix_hit_rate * prompts.mean()
    return spread_of("input_tokens", prompts, shared if shared < prompts.min() else 0)


def _load(record: Record, run: ToolRun, sent: float) -> dict[str, Any]:
    values = burst_or_load(run, record.number("request_rate"), record.number("max_concurrency"), sent)
    burstiness = record.number("burstiness")
    if "rps" in values and burstiness == math.inf:
        values["arrivals"] = "constant"
    elif "rps" in values and burstiness != 1:
        values["burstiness"] = burstiness
    return values


def _add_latency(record: Record, values: dict[str, Any], completed: float, failed: float | None) -> None:
    """End-to-end latency is saved only on request: fill what is missing from the best other source."""
    latencies = _request_latencies(record, failed)
    if len(latencies) == completed and all(0 < latency < LARGEST_NUMBER for latency in latencies):
        exact = {"latency_s": np.mean(latencies), "latency_sd_s": np.std(latencies)}
        exact |= {f"latency_p{p}_s": np.percentile(latencies, p) for p in PERCENTILES}
        values |= {name: float(value) for name, value in exact.items() if values.get(name) is None}
    elif not values["latency_s"] and values["ttft_s"] and (values["tpot_s"] or values["output_tokens"] == 1):
        values["latency_s"] = values["ttft_s"] + (values["tpot_s"] or 0) * (values["output_tokens"] - 1)


def _request_latencies(record: Record, failed: float | None) -> list[float]:
    """Of successful requests, as far as the file tells them from failed ones."""
    latencies, ttfts, gaps = record.numbers("latencies"), record.numbers("ttfts"), record.get("itls")
    if not latencies and isinstance(gaps, list) and len(gaps) == len(ttfts):
        latencies = [
            ttft + sum(Record({"itls": gap}, record.place).numbers("itls"))
            for ttft, gap in zip(ttfts, gaps, strict=True)
        ]
    lengths = record.numbers("output_lens")
    if failed and len(lengths) == len(latencies):
        return [latency for latency, length in zip(latencies, lengths, strict=True) if length > 0]
    return latencies


def _acceptance(record: Record, completed: float) -> dict[str, Any]:
    drafts = record.number("spec_decode_num_drafts")
    if not drafts:
        return {}
    shares = record.numbers("spec_decode_per_position_acceptance_rates")
    values: dict[str, Any] = {
        "k": len(shares) or None,
        "drafts": drafts,
        "acceptance_length": record.number("spec_decode_acceptance_length"),
        "acceptance_by_position": format_shares(shares) or None,
    }
    accepted, output = record.number("spec_decode_accepted_tokens"), record.number("total_output_tokens")
    share = None if accepted is None or output is None else drafted_share(drafts, accepted, output, completed)
    drafted = (record.number("spec_decode_draft_tokens") or 0) / drafts or len(shares)
    itl, tpot = record.number("mean_itl_ms"), record.number("mean_tpot_ms")
    length = values["acceptance_length"]
    # Behind a load balancer the counters are one server's, and only seem to show steps without a draft.
    # Where there really were such steps, the client too saw fewer tokens in a chunk.
    is_real = share and itl and tpot and length and itl / tpot <= 1.01 + (length - 1) * (1 + share) / 2
    values["drafted_share"] = share
    return values | below_k(len(shares), drafted, share if share and is_real else 1)


def _stated(record: Record) -> dict[str, Any]:
    """What --metadata, or a sweep's overrides, say in vLLM's words or in ours."""
    values = {"model": record.text("model_id")} | server_arguments(record.data)
    for key, value in record.data.items():
        column = "hardware" if key == "gpu" and not str(value).isdecimal() else snake_case(key)
        if column in _FROM_METADATA and isinstance(value, str | int | float):
            values[column] = value
    return values

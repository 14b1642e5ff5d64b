"""The columns of a run table, and the ways people spell them and their values."""

import difflib
import re
import unicodedata

SERVER_COLUMNS = (
    *("kv_cache_dtype", "gpu_memory_utilization", "max_model_len", "max_num_batched_tokens"),
    *("eager", "pipeline_parallel"),
)
SIZE_COLUMNS = ("params_b", "active_params_b", "experts", "experts_per_token", "kv_bytes_per_token")
LAYOUT_COLUMNS = ("data_parallel", "expert_parallel")
# A replica with separate prefill and decode servers has these. Its other columns describe a decode worker.
POOL_COLUMNS = (
    *("prefill_workers", "decode_workers"),
    *("prefill_gpus", "prefill_data_parallel", "prefill_expert_parallel"),
)
# A count of data-parallel ranks -> the GPUs that they share.
RANKS_COLUMNS = {"data_parallel": "gpus", "prefill_data_parallel": "prefill_gpus"}
LOOKUP_COLUMNS = ("prompt_lookup_min", "prompt_lookup_max")
# Between 0 and 1, so people may write them as percentages.
SHARE_COLUMNS = ("alpha", "gpu_memory_utilization", "prefix_hit_rate")
# True is 1 and false is 0.
SWITCH_COLUMNS = ("eager", "expert_parallel", "prefill_expert_parallel")
TRUE_WORDS, FALSE_WORDS = ("true", "yes", "y", "t", "on"), ("false", "no", "n", "f", "off")
# Not among our columns, but read where a table has them.
ENGINES = "data_parallel_size"  # The independent engines of a server, of which the row describes one.
REJECTION = "rejection_sample_method"  # vLLM forces acceptance when this is "synthetic".
# Each is the median, p90, p95 and p99 of a length, as multiples of its mean. A trace gives them.
SHAPE_COLUMNS = ("input_tokens_shape", "output_tokens_shape")
REQUEST_COLUMNS = (
    *("input_tokens", "output_tokens", "output_tokens_sd", "input_tokens_sd", "prefix_hit_rate"),
    *SHAPE_COLUMNS,
)
CASE_COLUMNS = (
    *("model", *SIZE_COLUMNS),
    *("precision", "hardware", "gpus", "engine", "max_num_seqs", "kv_cache_tokens"),
    *(*SERVER_COLUMNS, *LAYOUT_COLUMNS, *POOL_COLUMNS),
    *("method", "drafter", "drafter_params_b", "k", *LOOKUP_COLUMNS),
    *("alpha", "acceptance_length", "acceptance_by_position", "drafts"),
    *("workload", *REQUEST_COLUMNS),
    *("arrivals", "rps", "concurrency", "burstiness"),
)
TIME_COLUMNS = tuple(
    f"{metric}{statistic}_s"
    for metric in ("latency", "ttft", "tpot")
    for statistic in ("", "_p50", "_p90", "_p95", "_p99")
)
RESULT_COLUMNS = (
    *TIME_COLUMNS,
    *("latency_sd_s", "achieved_rps", "requests", "unfinished", "failed", "duration_s"),
)
COLUMNS = (*CASE_COLUMNS, *RESULT_COLUMNS, "sweep", "source")
TEXT_COLUMNS = (
    *("model", "precision", "hardware", "engine", "method", "drafter", "acceptance_by_position"),
    *("kv_cache_dtype", "workload", "arrivals", "sweep", "source", *SHAPE_COLUMNS),
)
NUMBER_COLUMNS = tuple(column for column in COLUMNS if column not in TEXT_COLUMNS)
WHOLE_COLUMNS = (
    *("experts", "experts_per_token", "gpus", "max_num_seqs", "kv_cache_tokens", "k", "drafts"),
    *("concurrency", "requests", "unfinished", "failed"),
    *("max_model_len", "max_num_batched_tokens", "pipeline_parallel"),
    *(*RANKS_COLUMNS, "prefill_workers", "decode_workers", "prefill_gpus", *LOOKUP_COLUMNS),
)
ACCEPTANCE_COLUMNS = ("alpha", "acceptance_length", "acceptance_by_position", "drafts")

# No figure of a run is larger, and beyond it a float no longer tells whole numbers apart.
LARGEST_NUMBER = 1e15

ARRIVALS = ("closed", "constant", "poisson")
_VALUE_SPELLINGS = {
    "arrivals": {"closed_loop": "closed", "concurrent": "closed", "evenly_spaced": "constant"},
    "method": {
        **dict.fromkeys(("off", "no", "false", "baseline", "disabled"), "none"),
        **dict.fromkeys(("draft", "draftmodel"), "draft_model"),
        **{"eagle_3": "eagle3", "n_gram": "ngram", "prompt_lookup": "ngram"},
    },
    "precision": {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float8": "fp8"},
    "kv_cache_dtype": dict.fromkeys(("bf16", "bfloat16", "fp16", "float16", "half", "default"), "auto"),
}
_SYNONYMS = {
    "α": "alpha",
    "num_speculative_tokens": "k",
    "request_rate": "rps",
    "request_rate_req_s": "rps",
    "qps": "rps",
    "max_concurrency": "concurrency",
    "request_throughput": "achieved_rps",
    "request_throughput_req_s": "achieved_rps",
    "num_gpus": "gpus",
    "model_id": "model",
    "model_name": "model",
    "prompt_tokens": "input_tokens",
    "mean_k": "k",
    **dict.fromkeys(
        ("mean_acceptance_length", "avg_acceptance_length", "accept_length"), "acceptance_length"
    ),
    "enforce_eager": "eager",
    "enable_expert_parallel": "expert_parallel",
    "pipeline_parallel_size": "pipeline_parallel",
}
# Names that look like a column's but are too loose to be taken for it.
_LOOKALIKES = {"gpu": "hardware", "rate": "rps", "tp": "gpus", "arrival": "arrivals"}
_TIME_NAME = re.compile(
    r"(?:(mean|avg|median|p\d\d|std)_)?(latency|e2el|e2e_latency|ttft|tpot|duration)"
    r"(?:_(mean|avg|median|p\d\d|std|sd))?(?:_in)?_(s|secs?|seconds|ms|msec|milliseconds)"
)
# A build from source calls itself 0.1.dev123 or the like, whichever release it follows.
SOURCE_BUILD = re.compile(r"(?<![\w.])v?0\.[01](?:\.0)?\.dev\d*\S*")
# A typo of a letter or two in a long name scores above this.
_TYPO_LIKENESS = 0.85
_STATISTICS = {"": "", "mean": "", "avg": "", "median": "_p50", "std": "_sd"}


def snake_case(name: object) -> str:
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", str(name)[:200]).lower()).strip("_")


def known_column(name: object) -> tuple[str, float] | None:
    """The column that a heading means, and how many of its units make one of ours."""
    plain = snake_case(name)
    plain = _SYNONYMS.get(plain, plain)
    if plain in COLUMNS:
        return plain, 1
    if time := _TIME_NAME.fullmatch(plain):
        statistic = time[1] or time[3] or ""
        metric = "latency" if time[2].startswith("e2e") else time[2]
        column = f"{metric}{_STATISTICS.get(statistic, '_' + statistic)}_s"
        if column in COLUMNS:
            return column, 1000 if time[4].startswith("m") else 1
    return next(((column, 1) for column in COLUMNS if column.replace("_", "") == plain), None)


def column_of(heading: object) -> str:
    """The column that a heading means, or else the heading in snake case."""
    known = known_column(heading)
    return known[0] if known else snake_case(heading)


def intended_column(name: object) -> str | None:
    """The column that an unknown heading was probably meant to be."""
    plain = snake_case(name)
    if with_unit := known_column(plain + "_s"):
        return with_unit[0]
    if re.search(r"\d", plain):  # Another percentile is no typo.
        return None
    close = difflib.get_close_matches(plain, COLUMNS, n=1, cutoff=_TYPO_LIKENESS)
    return _LOOKALIKES.get(plain, close[0] if close else None)


def canonical_value(column: str, text: str) -> str:
    if column == "engine":
        return SOURCE_BUILD.sub("", text).strip()
    if column not in _VALUE_SPELLINGS:
        return text
    plain = snake_case(text)
    if column == "kv_cache_dtype":
        plain = plain.removeprefix("torch_")
        if plain.startswith(("fp8", "float8")):  # fp8_e4m3, fp8_ds_mla and the rest: a byte a value
            return "fp8"
    return _VALUE_SPELLINGS[column].get(plain, plain)

"""What makes a row of the run table valid, and what its blank cells mean."""

from itertools import combinations, pairwise

import numpy as np
import pandas as pd

from bayes_sd.catalogue.values import MAX_K
from bayes_sd.runs.cells import as_text, format_shares, parse_shares
from bayes_sd.runs.columns import (
    ACCEPTANCE_COLUMNS,
    ARRIVALS,
    LARGEST_NUMBER,
    LOOKUP_COLUMNS,
    NUMBER_COLUMNS,
    RANKS_COLUMNS,
    REJECTION,
    SHAPE_COLUMNS,
    SWITCH_COLUMNS,
    TIME_COLUMNS,
    WHOLE_COLUMNS,
)
from bayes_sd.runs.lengths import is_shape
from bayes_sd.runs.precision import precision_in_name
from bayes_sd.runs.review import Review

_MAY_BE_ZERO = (
    *("k", "alpha", "drafts", "output_tokens_sd", "input_tokens_sd", "prefix_hit_rate"),
    *("latency_sd_s", "unfinished", "failed", *SWITCH_COLUMNS),
)
_COUNTS_OF_PARTS = (*RANKS_COLUMNS, "prefill_workers", "decode_workers", "prefill_gpus", *LOOKUP_COLUMNS)
_TOLD_IN_DEVELOPMENT_MODE = (
    *("eager", "precision", "gpus", "pipeline_parallel", "expert_parallel"),
    *("max_num_seqs", "max_num_batched_tokens"),
)
# Rates are logged with three decimals, and people round further.
_ROUNDING = 0.006
# An acceptance length may be given with one decimal, and two close percentiles may round past each other.
_LENGTH_ROUNDING, _PERCENTILE_ROUNDING = 0.05, 0.99
# A hundred trillion parameters: beyond it, the count itself was typed.
_MOST_BILLIONS = 1e5
# Means over different requests can differ by these ratios, whereas a wrong unit gives a thousand.
_TTFT_OVER_LATENCY, _TPOT_OVER_LATENCY, _LATENCY_OVER_DURATION, _IN_FLIGHT_OVER_CAP = 1.5, 20, 3, 100
# Slower than both of these, a latency is more likely to be in milliseconds.
_SLOWEST_TOKEN_S, _SLOW_LATENCY_S = 3, 100
# A cap binds if requests in flight average this share of it, the run's start and drain included,
# and fewer than the second share of the offered requests get through.
_CAP_IS_FULL, _HELD_BACK = (0.75, 1.1), 0.9


def check_ranges(review: Review) -> None:
    # A benchmark's "inf" rate sends requests as fast as the cap allows, and an infinite cap is none.
    review.fill("arrivals", "closed", review["rps"] == np.inf)
    review.clear("rps", (review["rps"] == np.inf) & (review["arrivals"] == "closed"))
    review.clear("concurrency", review["concurrency"] == np.inf)
    review.fill("arrivals", "constant", review["burstiness"] == np.inf)
    review.clear("burstiness", review["burstiness"] == np.inf)
    # Spreadsheets fill these with 0 where they do not apply.
    for column in ("experts", "experts_per_token", "drafter_params_b", *_COUNTS_OF_PARTS):
        review.clear(column, review[column] == 0)
    review.clear("acceptance_length", (review["acceptance_length"] == 0) & (review["k"] == 0))

    for column in NUMBER_COLUMNS:
        values, shown = review[column], f"{{{column}:g}}"
        review.refuse(values < 0, column, f"{shown} is negative")
        review.refuse(values > LARGEST_NUMBER, column, f"{shown} is too large")
        if column not in _MAY_BE_ZERO:
            hint = "no request succeeded" if column == "requests" else "leave it blank if it is not known"
            review.refuse(values == 0, column, f"must be above 0; {hint}")
        if column in WHOLE_COLUMNS:
            review.refuse(values > np.floor(values), column, f"{shown} is not a whole number")
    review.refuse(review["k"] > MAX_K, "k", f"{{k:g}} is over the limit of {MAX_K} draft tokens")
    review.refuse(review["output_tokens"] < 1, "output_tokens", "{output_tokens:g} is less than one token")
    for column in ("params_b", "active_params_b", "drafter_params_b"):
        review.refuse(
            review[column] > _MOST_BILLIONS, column, f"{{{column}:g}} is too large: the unit is billions"
        )


def check_requests(review: Review) -> None:
    cause = "{prefix_hit_rate:g} is outside 0–1. Divide a percentage by 100"
    review.refuse(review["prefix_hit_rate"] > 1, "prefix_hit_rate", cause)
    for column in SHAPE_COLUMNS:
        for text in set(review[column]) - {""}:
            ratios, rows = parse_shares(text) or [], review[column] == text
            if is_shape(ratios):
                review[column][rows] = format_shares(ratios)
            else:
                cause = (
                    "is not the median, p90, p95 and p99 as multiples of the mean, such as '0.7 2.3 3 4.6'"
                )
                review.refuse(rows, column, f"{{{column}!r}} {cause}")


def check_deployment(review: Review) -> None:
    review.require(~review.has("model"), "model", "the model is not given", "model=NAME")
    review.require(~review.has("hardware"), "hardware", "the hardware is not given", "hardware=H100")
    for column in ("input_tokens", "output_tokens"):
        review.require(~review.has(column), column, "the mean length is not given", f"{column}=N")
    for part, whole in (("active_params_b", "params_b"), ("experts_per_token", "experts")):
        review.refuse(review[part] > review[whole], part, f"{{{part}:g}} is above {whole}, {{{whole}:g}}")


def fill_precision(review: Review) -> None:
    """From the model's name, unless other runs of that name give another, which leaves it in doubt."""
    codes, names = pd.factorize(review["model"])
    named = np.array([precision_in_name(name) for name in names], dtype=object)[codes]
    contradicted = codes[review.has("precision") & (review["precision"] != named)]
    review.fill("precision", named, ~np.isin(codes, contradicted))


def fill_untold_settings(review: Review, frame: pd.DataFrame) -> None:
    """A server tells `measure` its settings only in development mode, so a blank there is not a default.

    Servers that were measured to compare their speculation are taken to be alike in their other settings.
    """
    if "setup_id" not in frame:
        return
    measured = as_text(frame["setup_id"], "") != ""
    server = [review[column] for column in ("model", "hardware", "engine")]
    speculation = [review[column] for column in ("method", "drafter", "k")]
    is_told = pd.Series(measured & review.has("eager"))
    untold = measured & ~is_told.groupby(server + speculation, dropna=False).transform("any").to_numpy()
    filled = np.zeros(len(measured), dtype=bool)
    for column in _TOLD_IN_DEVELOPMENT_MODE if is_told.any() and untold.any() else ():
        told = pd.Series(review[column]).where(is_told & review.has(column)).groupby(server)
        rows = untold & ~review.has(column) & (told.transform("nunique") == 1).to_numpy()
        review.fill(column, told.transform("first").to_numpy(), rows)
        filled |= rows
    cause = "the server did not tell its settings, so they are taken from the other servers of {model!r}"
    review.caution(filled, "eager", cause)


def check_split_deployments(review: Review) -> None:
    """A blank that sets a baseline apart from its speculative runs spoils the comparison between them."""
    stated = {column: review.has(column) for column in ("precision", "engine")}
    stated |= {column: review[column] > 1 for column in ("gpus", "pipeline_parallel")}
    stated |= {"kv_cache_dtype": review["kv_cache_dtype"] == "fp8", "eager": review["eager"] == 1}
    for column, differs in stated.items():
        if differs.any() and not review.has(column).all():
            elsewhere = pd.Series(differs).groupby([review["model"], review["hardware"]]).transform("any")
            cause = "blank, but given for other runs of {model!r}, so they count as different deployments"
            review.caution(elsewhere.to_numpy() & ~review.has(column), column, cause)


def check_speculation(review: Review, *, cases: bool, blank_is_unknown: np.ndarray) -> None:
    shares = _read_shares(review)
    k = review["k"]
    review.fill("k", 0, review["method"] == "none")
    if not cases:
        review.fill("k", shares["count"], review.has("acceptance_by_position"))
    signs = np.any([review.has(column) for column in ("method", "k", "drafter", *ACCEPTANCE_COLUMNS)], axis=0)
    # A typed row that says nothing of speculation had none, but an imported one may just not record it.
    review.fill("k", 0, ~signs & (cases | ~blank_is_unknown))
    off = k == 0
    review.fill("method", "none", off)
    if cases:
        for column in ACCEPTANCE_COLUMNS:
            review.clear(column, off)
    else:
        # People label a sweep's baseline with the sweep's method. Only beside a true baseline does
        # k = 0 with a method mean a drafter that is loaded and idle.
        review["method"][off & ~_beside_a_baseline(review, off & (review["method"] == "none"))] = "none"
    cause = "the number of draft tokens is not given"
    review.require(~review.has("k"), "k", cause, "k=N --set method=NAME", "k=0 (no speculation)")
    cause = "k is {k:g}, but the method (eagle3, draft_model, ngram, mtp, …) is not given"
    review.require((k > 0) & ~review.has("method"), "method", cause, "method=NAME")
    review.refuse(
        (k > 0) & (review["method"] == "none"), "k", "{k:g} contradicts method none, which has k = 0"
    )

    alpha, length = review["alpha"], review["acceptance_length"]
    cause = "{alpha:g} is outside 0–1. Divide a percentage by 100; tokens per round go in acceptance_length"
    review.refuse(alpha > 1, "alpha", cause)
    cause = "{acceptance_length:g} is below 1; it is tokens per round, from 1 to k + 1, not a rate"
    review.refuse(length < 1, "acceptance_length", cause)
    cause = "{acceptance_length:g} is above k + 1, with k = {k:g}; it is tokens per round, not a percentage"
    review.refuse(length > k + 1 + 1e-9, "acceptance_length", cause)
    if not cases:
        listed = shares["count"] > 0
        cause = "{acceptance_by_position!r} must have one share for each of the k = {k:g} positions"
        review.refuse(
            listed & (shares["count"] != k) & (shares["sum"] + k > 0), "acceptance_by_position", cause
        )
        cause = "{acceptance_length:g} is not 1 + the sum of the shares {acceptance_by_position!r}"
        review.refuse(
            listed & (abs(length - 1 - shares["sum"]) > _LENGTH_ROUNDING + _ROUNDING * k),
            "acceptance_length",
            cause,
        )
        review.fill("acceptance_length", 1 + shares["sum"], listed)
    for column in ACCEPTANCE_COLUMNS:
        review.clear(column, off)
    for column in ("drafter", "drafter_params_b", *LOOKUP_COLUMNS):
        review.clear(column, off & (review["method"] == "none"))
    cause = "{prompt_lookup_min:g} is above prompt_lookup_max, {prompt_lookup_max:g}"
    review.refuse(review["prompt_lookup_min"] > review["prompt_lookup_max"], "prompt_lookup_min", cause)


def read_forced_acceptance(review: Review, frame: pd.DataFrame) -> None:
    """Synthetic acceptance says nothing of the drafter, so it becomes the alpha that gives its length."""
    if REJECTION not in frame:
        return
    is_forced = np.array([text.lower() == "synthetic" for text in as_text(frame[REJECTION], "")])
    if "synthetic_acceptance_length" in frame:
        asked = pd.to_numeric(frame["synthetic_acceptance_length"], errors="coerce").to_numpy(float)
        review.fill("acceptance_length", asked, is_forced & (asked >= 1) & ~review.has("alpha"))
    rows = is_forced & review.has("acceptance_length") & (review["k"] > 0) & ~review.refused
    if rows.any():
        from scipy.optimize.elementwise import find_root

        def excess(alpha: np.ndarray, k: np.ndarray, length: np.ndarray) -> np.ndarray:
            return sum(alpha**position * (position <= k) for position in range(MAX_K + 1)) - length

        k = review["k"][rows]
        length = np.minimum(review["acceptance_length"][rows], k + 1)
        review["alpha"][rows] = find_root(excess, (0.0, 1.0), args=(k, length)).x.round(6)
    for column in ("acceptance_length", "acceptance_by_position", "drafts"):
        review.clear(column, is_forced)


def _beside_a_baseline(review: Review, baseline: np.ndarray) -> np.ndarray:
    """The rows of the deployments that have one of the `baseline` rows."""
    named = pd.Series(review["model"]).map({name: precision_in_name(name) for name in set(review["model"])})
    precision = np.where(review.has("precision"), review["precision"], named)
    keys = [review["model"], review["hardware"], review["engine"], precision, np.fmax(review["gpus"], 1)]
    return pd.Series(baseline).groupby(keys, dropna=False).transform("any").to_numpy()


def _read_shares(review: Review) -> dict[str, np.ndarray]:
    """Put acceptance_by_position in one spelling, and return each row's count and sum of shares."""
    column = "acceptance_by_position"
    codes, texts = pd.factorize(review[column])
    count, total = np.zeros(len(texts)), np.zeros(len(texts))
    spelled = np.array(texts, dtype=object)
    causes = np.full(len(texts), "", dtype=object)
    for index, text in enumerate(texts):
        shares = parse_shares(text)
        if shares is None:
            causes[index] = "is not a list of shares such as '0.8 0.6 0.4'"
        elif not all(0 <= share <= 1 for share in shares):
            causes[index] = "has a share outside 0–1; divide percentages by 100"
        elif any(later > earlier + _ROUNDING for earlier, later in pairwise(shares)):
            causes[index] = (
                "rises; give the share of all drafts accepted through each position, not conditional rates"
            )
        else:
            spelled[index] = format_shares(shares)
            count[index], total[index] = len(shares), sum(map(float, spelled[index].split()))
    review[column][:] = spelled[codes]
    for cause in sorted(set(causes) - {""}):
        review.refuse(causes[codes] == cause, column, f"{{{column}!r}} {cause}")
    return {"count": count[codes], "sum": total[codes]}


def check_load(review: Review, *, cases: bool) -> None:
    rate, cap = review.has("rps"), review.has("concurrency")
    review.fill("arrivals", "closed", cap & ~rate)
    if not cases:
        cause = "not given, so taken as poisson; write constant if the requests were evenly spaced"
        review.caution(rate & ~review.has("arrivals"), "arrivals", cause)
    review.fill("arrivals", "poisson", rate | cases)
    arrivals = review["arrivals"]
    known = np.any([arrivals == name for name in ARRIVALS], axis=0)
    review.refuse(
        review.has("arrivals") & ~known, "arrivals", "{arrivals!r} is not closed, constant or poisson"
    )
    closed = arrivals == "closed"
    cause = "a closed loop needs the number of requests in flight"
    review.require(closed & ~cap & (rate | (not cases)), "concurrency", cause, "concurrency=N")
    cause = "ignored, since a closed loop has no offered rate; a measured rate belongs in achieved_rps"
    review.caution(closed & rate & cap, "rps", cause)
    review.clear("rps", closed & cap)
    if not cases:
        review.require(known & ~closed & ~rate, "rps", "{arrivals} arrivals need the offered rate", "rps=N")
        cause = "the load is not given: an offered rate, or the concurrency of a closed loop"
        review.require(~review.has("arrivals"), "rps", cause, "rps=N --set arrivals=poisson", "concurrency=N")


def read_capped_rates(review: Review, *, convert: bool) -> None:
    """Where the client's cap holds requests back, each waits for another to end: that is a closed loop."""
    cap, offered, achieved = review["concurrency"], review["rps"], review["achieved_rps"]
    latency = _mean_latency(review)
    with np.errstate(all="ignore"):
        filled = achieved * latency / cap
        binds = (filled >= _CAP_IS_FULL[0]) & (filled <= _CAP_IS_FULL[1]) & (achieved < _HELD_BACK * offered)
    binds &= ~review.refused & (review["arrivals"] != "closed")
    cause = "the client's cap of {concurrency:g} held the rate back, so the run counts as a closed loop"
    review.caution(binds, "rps", cause)
    if convert:
        review["arrivals"][binds] = "closed"
        review.clear("rps", binds)
        review.clear("burstiness", binds)


def _mean_latency(review: Review) -> np.ndarray:
    with np.errstate(all="ignore"):
        added_up = review["ttft_s"] + review["tpot_s"] * (review["output_tokens"] - 1)
    return np.where(review.has("latency_s"), review["latency_s"], added_up)


def check_results(review: Review) -> None:
    measured = np.any([review.has(column) for column in (*TIME_COLUMNS, "achieved_rps")], axis=0)
    cause = "the run has no result; give latency_s, ttft_s, tpot_s, a percentile of one, or achieved_rps"
    review.require(~measured, "latency_s", cause)
    for metric in ("latency", "ttft", "tpot"):
        for low, high in combinations(("p50", "p90", "p95", "p99"), 2):
            below, above = f"{metric}_{low}_s", f"{metric}_{high}_s"
            cause = f"{{{above}:g}} is below {below}, {{{below}:g}}; check the columns and their units"
            review.refuse(review[above] < review[below] * _PERCENTILE_ROUNDING, above, cause)
    latency, later_tokens = review["latency_s"], review["output_tokens"] - 1
    cause = "{ttft_s:g} is above the whole latency, {latency_s:g}; for milliseconds, name the column ttft_ms"
    review.refuse(review["ttft_s"] > latency * _TTFT_OVER_LATENCY, "ttft_s", cause)
    cause = (
        "{tpot_s:g} for each of {output_tokens:g} tokens is far above the whole latency, {latency_s:g}; "
        "for milliseconds, name the column tpot_ms"
    )
    review.refuse(review["tpot_s"] * later_tokens > latency * _TPOT_OVER_LATENCY, "tpot_s", cause)
    too_long = _mean_latency(review) > _LATENCY_OVER_DURATION * review["duration_s"]
    cause = (
        "a request takes longer than the whole run, {duration_s:g} s, so the times look like milliseconds; "
        "name the columns latency_ms, ttft_ms and so on"
    )
    review.refuse(too_long, "latency_s", cause)
    crowded = review["achieved_rps"] * _mean_latency(review) > _IN_FLIGHT_OVER_CAP * review["concurrency"]
    cause = (
        "{concurrency:g} in flight could not complete {achieved_rps:g} requests/s, so the times look like "
        "milliseconds; name the columns latency_ms, ttft_ms and so on"
    )
    review.refuse(crowded, "latency_s", cause)
    cause = "{latency_s:g} seconds for {output_tokens:g} tokens; for milliseconds, name the column latency_ms"
    slow = (latency > _SLOWEST_TOKEN_S * review["output_tokens"]) & (latency > _SLOW_LATENCY_S)
    review.caution(slow & ~(latency <= review["duration_s"]), "latency_s", cause)

"""Fits of some of a source's own runs, and the rest.

Each starts from the weak prior unless it says otherwise.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from bayes_sd import read_runs
from bayes_sd.catalogue import load_catalogue
from bayes_sd.files import DATA_DIR
from bayes_sd.model.priors import default_priors
from bayes_sd.model.setups import setups_of
from bayes_sd.prediction.acceptance import survival_at
from bayes_sd.prediction.draws import Draws
from bayes_sd.runs import validate_cases
from bayes_sd.screening.operating_points import screen
from bayes_sd.validation.least_squares import least_squares_capacity, least_squares_latency
from bayes_sd.validation.scores import compared, predictive_draws, scores
from bayes_sd.validation.splits import folds_of
from benchmarks.accuracy.folds import (
    Table,
    described,
    figures,
    fitted,
    percent,
    runs_of,
    source_runs,
    without,
)

SEEN_K, SEEN_ALPHA = (1, 4, 10), (0.6, 0.9)
WORDS = {"latency": "latency", "ttft": "TTFT", "tpot": "TPOT", "capacity": "capacity"}
BASELINES = {"latency": least_squares_latency, "capacity": least_squares_capacity}


def swept(source, data):
    """A sweep's saturated run gives its capacity. Neither that nor its top rate is scored for time."""
    runs = source_runs(source, data)
    saturated = (runs.arrivals == "closed") & (runs.concurrency > 1)
    return runs.assign(
        saturated=saturated,
        ceiling=runs.achieved_rps.where(saturated).groupby(runs.sweep).transform("max"),
        tested=~saturated & (runs.rps != runs.groupby("sweep").rps.transform("max")),
    )


def fold(train, tests, prior="weak"):
    """`tests` has a name, metrics and runs for each of its rows."""
    posterior, train, found = fitted(train, prior), train.reset_index(drop=True), [pd.DataFrame()]
    for name, metrics, test in tests:
        for metric in metrics if len(test) else ():
            observed = test["achieved_rps" if metric == "capacity" else f"{metric}_s"].to_numpy()
            rows = compared(predictive_draws(posterior, test, metric), observed)
            if metric in BASELINES and len(train):
                rows["least_squares"] = BASELINES[metric](train, test)
            timing, _, percentile = metric.partition("_")
            found.append(rows.assign(result=name, metric=f"{percentile} {WORDS[timing]}".strip()))
    return pd.concat(found)


def unseen_settings(data):
    runs, name = swept("qwen3-eagle", data), "`qwen3-eagle` at other k and α"
    seen_k, seen_alpha = runs.k.isin(SEEN_K), runs.alpha.isin(SEEN_ALPHA)
    rest, times = (
        runs[~seen_k & ~seen_alpha],
        ("latency", "latency_p95", "latency_p99", "ttft_p95", "tpot_p95"),
    )
    tests = [(name, times, rest[rest.tested]), (name, ["capacity"], rest[rest.saturated])]
    return fold(runs[seen_k & seen_alpha], tests)


def high_load(prior, data):
    runs = swept("qwen3-eagle", data)
    high = runs.saturated | (runs.rps > runs.ceiling / 2)
    name = "Its loads above half of capacity" if prior == "weak" else "The same, from a reference without it"
    tests = [(name, ["latency"], runs[high & runs.tested]), (name, ["capacity"], runs[runs.saturated])]
    return fold(runs[~high], tests, prior if prior == "weak" else without("qwen3-eagle", data))


def lengths(number, data):
    """Each of four folds has every prompt length and every output length once."""
    runs = swept("llama-lengths", data)
    prompt, output = (
        np.round(np.log(runs[name] / 64) / np.log(4)) for name in ("input_tokens", "output_tokens")
    )
    own = runs[(prompt - output) % 4 == number]
    tests = [("`llama-lengths` at other lengths", ["latency"], own[own.tested & own.steady])]
    return fold(runs.drop(own.index), tests)


def own_cpu(data):
    runs = described(read_runs(DATA_DIR / "cpu-runs" / "runs.csv"))
    setups = setups_of(runs, load_catalogue(), default_priors())
    ((_, low, high),) = folds_of(runs, setups, screen(runs, setups), "high-load", most=1, seed=0)
    return fold(low, [("Our CPU runs, above half of the throughput", ["latency"], high)], "reference")


def acceptance(data):
    """The table has no timings, and acceptance shares no parameter with them.

    A fit needs one run all the same.
    """
    if (table := runs_of("acceptance-by-k", data)).empty:
        return table
    server = {"model": "stand-in", "params_b": 8, "hardware": "H100", "concurrency": 1}
    server |= {"input_tokens": 100, "output_tokens": 100}
    table = table.assign(
        workload=table["mode"], method=table.drafter.str.extract("(mtp|eagle3|dspark)")[0], **server
    )
    timed = pd.DataFrame([server | {"k": 0, "latency_s": 1.0}])
    posterior = fitted(validate_cases(pd.concat([table[table.k <= 3], timed], ignore_index=True)), "weak")
    test, draws = validate_cases(table[table.k > 3]), Draws(posterior)
    setups = [replace(setup, acceptance_length=np.nan) for setup in posterior.setups(test)]
    found = np.array([1 + survival_at(draws, setup, new_run=True).sum(axis=0) for setup in setups])
    rows = compared(found, test.acceptance_length.to_numpy())
    return rows.assign(result="`acceptance-by-k` at k = 4 to 8", metric="acceptance length")


def open_loop(data):
    """Each checkpoint's own fit, on long prompts at three rates."""
    found = []
    for _, own in source_runs("dgx-spark", data).groupby(["model", "engine"]):
        long = own[(own.workload == "random") & (own.input_tokens > 3000)]
        seen, chat = long.rps.isin([0.1, 0.3, 0.7]), own[(own.workload == "sharegpt") & own.steady]
        # Where the client's cap held the rate back, a run is a closed loop with an opening burst.
        rest, tails = long[~seen & long.steady], ("latency_p95", "tpot_p95", "ttft_p95", "ttft_p99")
        tests = [
            ("`dgx-spark` at other rates", tails, rest[rest.arrivals != "closed"]),
            ("With the runs that a client held back", ["ttft_p95"], rest),
            ("Its chat, given the outputs' spread", ["latency_p95"], chat.assign(output_tokens_sd=210.0)),
            ("Its chat, not given that", ["latency_p95"], chat),
        ]
        found.append(fold(long[seen], tests, without("dgx-spark", data)))
    return pd.concat(found)


def every_other_rate(name, data):
    if (runs := runs_of(name, data)).empty:
        return runs
    runs, is_unseen = described(runs), name == "poisson-percentiles"
    prior = "reference" if is_unseen else without("gpustack", data)
    metrics = ("latency_p50", "latency_p99") if is_unseen else ("latency_p99", "ttft")
    found = [fold(runs[:0], [(f"`{name}`, with no runs", metrics[:is_unseen], runs[runs.steady])], prior)]
    for _, own in runs.groupby(runs.rps.rank(method="dense") % 2):
        found.append(
            fold(runs.drop(own.index), [(f"`{name}` at every other rate", metrics, own[own.steady])], prior)
        )
    return pd.concat(found)


def report(found):
    for name, own in found.groupby("result", sort=False):
        for place, (metric, some) in enumerate(own.groupby("metric", sort=False)):
            baseline = {"Least squares": percent(scores(some)["least_squares_error"])}
            yield {"Held out": "" if place else name, "Metric": metric} | figures(some) | baseline


TABLES = {
    "sweeps": Table(
        [
            partial(unseen_settings),
            *(partial(high_load, prior) for prior in ("weak", "others")),
            *(partial(lengths, number) for number in range(4)),
            partial(own_cpu),
            partial(acceptance),
        ],
        report,
    ),
    "arrivals": Table(
        [
            partial(open_loop),
            *(partial(every_other_rate, name) for name in ("poisson-percentiles", "qwen35-mtp")),
        ],
        report,
    ),
}

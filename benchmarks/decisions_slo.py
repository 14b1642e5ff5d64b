"""Do `recommend`'s promises hold, and how much does its k cost, on sweeps that the fit never saw?

    python benchmarks/decisions_slo.py --data FOLDER

The fit sees `qwen3-eagle` at k ∈ {1, 4, 10} × α ∈ {0.6, 0.9}. The other sweeps are the truth, without each
one's saturated run and top rate. Every sweep ran at its own rates, so its latency at a question's rate is
interpolated between two of them. A k whose sweep does not reach the rate counts as overloaded there.
Beside that score, such promises are also judged by interpolating toward the sweep's top rate.
"""

import argparse
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

import bayes_sd
from bayes_sd.runs import CASE_COLUMNS
from bayes_sd.validation.least_squares import least_squares_latency

SEEN_K, SEEN_ALPHA = (1, 4, 10), (0.6, 0.9)
CONFIDENCE = 0.9
SLACKS = (-0.03, 0.02, 0.05, 0.1, 0.25, 0.5)
COMMON, HIGHER = "Rates that every k reached", "Higher rates"
LOAD = {"arrivals": "constant", "concurrency": 128}  # As the sweeps were run.
METHODS = ("bayes_sd", "least squares")


class Question(NamedTuple):
    model: str
    alpha: float
    rps: float
    loads: str
    mean: pd.Series  # the truth, by k
    p95: pd.Series


def questions(truth: pd.DataFrame, common: int, higher: int) -> Iterator[Question]:
    for (model, alpha), runs in truth.groupby(["model", "alpha"]):
        ends = runs.groupby("k").rps.agg(["min", "max"])
        rates = [(rate, COMMON) for rate in np.linspace(ends["min"].max(), ends["max"].min(), common)]
        rates += [
            (rate, HIGHER) for rate in np.linspace(ends["max"].min(), ends["max"].max(), higher + 1)[1:]
        ]
        for rate, loads in rates:
            yield Question(
                model,
                alpha,
                rate,
                loads,
                *(at_rate(runs, rate, name) for name in ("latency_s", "latency_p95_s")),
            )


def at_rate(runs: pd.DataFrame, rate: float, column: str) -> pd.Series:
    """By k. The law makes 1 / latency a straight line in the rate."""
    sweeps = runs.sort_values("rps").groupby("k")
    return 1 / pd.Series({k: np.interp(rate, rows.rps, 1 / rows[column], right=0) for k, rows in sweeps})


def point_estimates(train: pd.DataFrame, asked: list[Question]) -> list[pd.DataFrame]:
    """Mean and p95 by k. The p95 is the mean times its ratio in the training runs, interpolated over k."""
    own = {model: runs.iloc[0] for model, runs in train.groupby("model")}
    columns = [name for name in train if name in CASE_COLUMNS]
    cases = pd.DataFrame(
        own[each.model][columns].to_dict()
        | LOAD
        | {"k": k, "alpha": each.alpha, "rps": each.rps, "question": number}
        for number, each in enumerate(asked)
        for k in each.mean.index
    )
    cases["mean"] = least_squares_latency(train, cases.drop(columns="question"))
    steady = below_saturation(train)
    ratios = (steady.latency_p95_s / steady.latency_s).groupby([steady.model, steady.k]).median()
    cases["p95"] = cases["mean"] * [
        np.interp(k, ratios[model].index, ratios[model])
        for model, k in zip(cases.model, cases.k, strict=True)
    ]
    return [rows.set_index("k") for _, rows in cases.groupby("question")]


def below_saturation(runs: pd.DataFrame) -> pd.DataFrame:
    return runs[(runs.arrivals != "closed") & (runs.rps < runs.groupby("sweep").rps.transform("max"))]


def recommended(fit: bayes_sd.Fit, question: Question, slo: float | None) -> pd.DataFrame:
    """The table has no run without speculation, so that candidate cannot be scored and is passed over."""
    candidates = fit.recommend(
        model=question.model,
        alpha=question.alpha,
        rps=question.rps,
        k=list(question.mean.index),
        slo={"latency_p95": slo} if slo else None,
        confidence=CONFIDENCE,
        **LOAD,
    ).candidates
    return candidates[candidates.k > 0]


def promises(fit: bayes_sd.Fit, train: pd.DataFrame, unseen: pd.DataFrame) -> pd.DataFrame:
    asked, rows = list(questions(below_saturation(unseen), common=4, higher=2)), []
    whole = unseen[unseen.arrivals != "closed"].groupby(["model", "alpha"])
    for question, estimate in zip(asked, point_estimates(train, asked), strict=True):
        to_top = at_rate(whole.get_group((question.model, question.alpha)), question.rps, "latency_p95_s")
        for slack in SLACKS:
            slo = question.p95.min() * (1 + slack)
            ours = recommended(fit, question, slo).query("meets_slo").k
            theirs = estimate[estimate.p95 <= slo].sort_values("mean").index
            for method, ks in zip(METHODS, (list(ours), list(theirs)), strict=True):
                held = bool(ks) and question.p95[ks[0]] <= slo
                unmeasured = bool(ks) and np.isinf(question.p95[ks[0]])
                at_top = unmeasured and to_top[ks[0]] <= slo
                rows.append((method, question.loads, slack, bool(ks), held, unmeasured, at_top))
    return pd.DataFrame(
        rows, columns=["method", "loads", "slack", "promised", "held", "unmeasured", "held_toward_top"]
    )


def regrets(fit: bayes_sd.Fit, train: pd.DataFrame, truth: pd.DataFrame) -> pd.DataFrame:
    asked, rows = list(questions(truth, common=7, higher=3)), []
    for question, estimate in zip(asked, point_estimates(train, asked), strict=True):
        ks = (recommended(fit, question, None).k.iloc[0], estimate["mean"].idxmin())
        for method, k in zip(METHODS, ks, strict=True):
            rows.append((method, question.loads, question.mean[k] / question.mean.min() - 1))
    return pd.DataFrame(rows, columns=["method", "loads", "extra"])


def print_promises(found: pd.DataFrame) -> None:
    print(
        "| SLOs | Count | "
        + " | ".join(f"{name}: promised | held" for name in METHODS)
        + " |\n"
        + "|---" * 6
        + "|"
    )
    groups = [("All", found), *found.groupby("loads", sort=False)]
    groups += [(f"{slack:+.0%} of the best p95", rows) for slack, rows in found.groupby("slack")]
    for label, rows in groups:
        cells = [label, str(len(rows) // len(METHODS))]
        for _, own in rows.groupby("method", sort=False):
            count = own.promised.sum()
            cells += [str(count), f"{own.held.sum() / count:.1%}" if count else "-"]
        print("| " + " | ".join(cells) + " |")
    ours = found[found.method == METHODS[0]]
    refused = ours[(ours.slack == SLACKS[-1]) & ~ours.promised].loads.value_counts().to_dict()
    print(f"\nHeld: {ours.held.sum() / ours.promised.sum():.1%}.", end=" ")
    print(f"Refused with 50% slack: {refused or 0}.")
    broken = ours[ours.promised & ~ours.held]
    print(f"Broken: {len(broken)}, of which {broken.unmeasured.sum()} lay beyond their pick's sweep.")
    print(f"Toward its top rate, {broken.held_toward_top.sum()} of those hold.\n")


def print_regrets(found: pd.DataFrame) -> None:
    print(
        "| Loads | Method | Questions | Mean extra latency | Worst | Picks beyond their sweep |\n"
        + "|---" * 6
        + "|"
    )
    for loads, some in [("All", found), *found.groupby("loads", sort=False)]:
        for method, rows in some.groupby("method", sort=False):
            extra = rows.extra[np.isfinite(rows.extra)]
            figures = f"{len(rows)} | {extra.mean():.2%} | {extra.max():.1%} | {len(rows) - len(extra)}"
            print(f"| {loads} | {method} | {figures} |")
    print("\nA pick beyond its sweep has no measured latency to average.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", metavar="FOLDER", help="where the public tables are")
    parser.add_argument(
        "--fit", metavar="FILE", help="a saved fit of the training sweeps, from the weak prior"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore", bayes_sd.BayesSDWarning)
    runs = bayes_sd.load_dataset("qwen3-eagle", options.data)
    seen_k, seen_alpha = runs.k.isin(SEEN_K), runs.alpha.isin(SEEN_ALPHA)
    train = runs[seen_k & seen_alpha]
    fit = bayes_sd.load(options.fit) if options.fit else bayes_sd.fit(train, prior="weak", progress=False)
    print(f"{fit.verdict}\n")
    with np.errstate(divide="ignore"):
        print_promises(promises(fit, train, runs[~(seen_k & seen_alpha)]))
        print_regrets(regrets(fit, train, below_saturation(runs[~seen_k & ~seen_alpha])))


if __name__ == "__main__":
    main()

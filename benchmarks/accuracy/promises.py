"""Do `recommend`'s promises hold on sweeps of `qwen3-eagle` that the fit never saw?

Every sweep ran at its own rates, so its latency at a question's rate is interpolated between two of them. A k
whose sweep does not reach the rate counts as overloaded there.
"""

from functools import cache, partial

import numpy as np
import pandas as pd

from bayes_sd import Fit
from benchmarks.accuracy.folds import Table, fitted, percent, source_runs
from benchmarks.accuracy.sweeps import SEEN_ALPHA, SEEN_K

SLACKS = (-0.03, 0.02, 0.05, 0.1, 0.25, 0.5)  # of an SLO, over the best p95 that was measured
LOAD = {"arrivals": "constant", "concurrency": 128}  # as the sweeps were run
MODELS = 5


@cache
def fit_and_truth(data):
    runs = source_runs("qwen3-eagle", data)
    seen = runs.k.isin(SEEN_K) & runs.alpha.isin(SEEN_ALPHA)
    is_steady = (runs.arrivals != "closed") & (runs.rps < runs.groupby("sweep").rps.transform("max"))
    return Fit(fitted(runs[seen], "weak")), runs[is_steady & ~seen]


def p95_at(runs, rate):
    """By k. The law makes 1 / latency about a straight line in the rate."""
    sweeps = runs.sort_values("rps").groupby("k")
    return 1 / pd.Series(
        {k: np.interp(rate, some.rps, 1 / some.latency_p95_s, right=0) for k, some in sweeps}
    )


def p95_on_the_line(sweep, rate):
    """Past the sweep's end, on the line through its last two rates."""
    last = sweep.nlargest(2, "rps")
    with np.errstate(divide="ignore"):
        return 1 / np.maximum(np.polyval(np.polyfit(last.rps, 1 / last.latency_p95_s, 1), rate), 0)


def promises(number, data):
    fit, truth = fit_and_truth(data)
    model = sorted(truth.model.unique())[number]
    for alpha, runs in truth[truth.model == model].groupby("alpha"):
        ends = runs.groupby("k").rps.agg(["min", "max"])
        rates = {
            "That every k reached": np.linspace(ends["min"].max(), ends["max"].min(), 4),
            "Nearer capacity": np.linspace(ends["max"].min(), ends["max"].max(), 3)[1:],
        }
        for loads, rate in ((loads, rate) for loads, some in rates.items() for rate in some):
            p95 = p95_at(runs, rate)
            for slo in p95.min() * (1 + np.array(SLACKS)):
                asked = {"model": model, "alpha": alpha, "rps": rate, "k": list(p95.index), **LOAD}
                found = fit.recommend(**asked, slo={"latency_p95": slo}, confidence=0.9, draws=500).candidates
                # The set has no run without speculation, so that candidate cannot be scored.
                ks = found.k[(found.k > 0) & found.meets_slo]
                row = {"loads": loads, "promised": len(ks) > 0}
                if row["promised"] and np.isfinite(measured := p95[ks.iloc[0]]):
                    row |= {"held": measured <= slo, "over": measured > slo}
                elif row["promised"]:
                    sweep = runs[runs.k == ks.iloc[0]]
                    row |= {
                        "past": rate / sweep.rps.max() - 1,
                        "on_line": p95_on_the_line(sweep, rate) <= slo,
                    }
                yield {"held": False, "over": False, "past": np.nan, "on_line": False} | row


def report(found):
    for name, some in [("All", found), *found.groupby("loads", sort=False)]:
        held = percent(some.held.sum() / some.promised.sum())
        yield {
            "Rates": name,
            "SLOs": len(some),
            "Promised": some.promised.sum(),
            "Held": held,
            "Measured over the SLO": some.over.sum(),
            "Past the sweep's last steady rate": some.past.count(),
            "By at most": percent(some.past.max()),
            "Within the SLO on the sweep's line": some.on_line.sum(),
        }


TABLES = {"promises": Table([partial(promises, number) for number in range(MODELS)], report)}

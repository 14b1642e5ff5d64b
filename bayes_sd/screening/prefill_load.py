"""What the prefill queue needs to know of each run before any fit: its lengths' spread and token budget."""

import numpy as np
import pandas as pd

from bayes_sd.law.queueing import budget_batch
from bayes_sd.law.tails import Z
from bayes_sd.model.setups import Setup
from bayes_sd.model.thresholds import RULES


def length_cvs(runs: pd.DataFrame, setups: list[Setup], steady: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the prompts and of the outputs. Where they are not stated, the latencies show the outputs'.

    That stands in for the prompts' too: tools draw both alike, and real traffic is uneven in both.
    """
    sigma = (np.log(runs.latency_p95_s / runs.latency_p50_s) / Z[95]).fillna(
        np.log(runs.latency_p99_s / runs.latency_p50_s) / Z[99]
    )
    of_latency = (runs.latency_sd_s / runs.latency_s).fillna(sigma).where(steady)
    calm = of_latency.groupby(np.array([setup.request_label for setup in setups])).transform(
        "quantile", RULES.calm_quantile
    )
    shown = calm.where(calm > RULES.uneven_latency_cv, 0.0).clip(upper=RULES.most_real_cv)
    outputs = (runs.output_tokens_sd / runs.output_tokens).fillna(shown).to_numpy()
    stated = np.array([setup.prompt_cv for setup in setups])
    return np.where(np.isnan(stated), outputs, stated), outputs


def token_budgets(setups: list[Setup], running: np.ndarray) -> np.ndarray:
    """The stated or default one, unless the deployment was seen to run more than that allows."""
    usual = np.array([setup.server.token_budget for setup in setups], dtype=float)
    per_token = [
        np.inf
        if one.server.pools
        else one.server.data_parallel * budget_batch(1.0, one.uncached, one.rough_rounds, one.k)
        for one in setups
    ]
    needed = pd.Series(np.where(running > 1, running / per_token, 0.0))
    needed = needed.groupby([setup.deployment.label for setup in setups]).transform("max").to_numpy()
    return np.where(
        needed > RULES.budget_margin * usual, RULES.raised_budget * needed, np.maximum(usual, needed)
    )

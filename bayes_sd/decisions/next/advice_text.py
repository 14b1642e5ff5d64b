"""The advice of `next` in words."""

import pandas as pd

from bayes_sd.decisions.candidates import Candidates
from bayes_sd.decisions.next.information_value import WORTH_PROVING, Outlook, helps
from bayes_sd.decisions.sentences import chance, percent


def advice(
    top: pd.Series,
    found: Candidates,
    now: Outlook,
    after: Outlook,
    runs: pd.DataFrame,
    best: Outlook,
    tolerance: float,
) -> str:
    """`top` is today's choice. The outlooks are for today, after the `runs`, and after very many."""
    setup = found.setups[top.setup]
    speculation = f"{setup.drafter.method} at k = {setup.k}" if setup.drafter else "no speculation"
    choice = f"{speculation} on {setup.server.replica_gpus} x {found.cases.hardware[top.setup]}"
    precision = setup.deployment.precision
    if top.replicas > 1:
        choice += f", {top.replicas} replicas"
    if runs.empty and not top.meets_slo and best.p_safe >= WORTH_PROVING:
        return (
            f"Stop: a few runs won't change it. No candidate can be promised at {precision}. With very many, "
            f"the chance that one could is {chance(best.p_safe)}."
        )
    if runs.empty and not top.meets_slo:
        return (
            f"Stop: more runs won't change it. No candidate can be promised at {precision}, and results "
            "are unlikely to alter that. `bayes-sd recommend` names the cause, and what would do."
        )
    if runs.empty and now.regret - best.regret >= tolerance:
        return (
            f"Stop: a few runs won't improve it. Today's choice ({choice}, at {precision}) has an expected "
            f"regret of {now.regret:.1%}, and it would take very many to bring that to {best.regret:.1%}."
        )
    if runs.empty:
        return (
            f"Stop: more runs won't change it. Today's choice ({choice}, at {precision}) has an expected "
            f"regret of {now.regret:.1%}, and even many runs should take less than {percent(tolerance)} off."
        )
    count, servers = len(runs), runs.server.nunique()
    opening = (
        f"Run {count} benchmark{'s' * (count > 1)} on {servers} server{'s' * (servers > 1)} at "
        f"{' and '.join(runs.precision.unique())}, about "
        f"{runs.gpu_minutes.sum():.0f} GPU-minutes."
    )
    effect = (
        f" They should cut the expected regret from {now.regret:.1%} to {runs.expected_regret.iloc[-1]:.1%}."
    )
    effect *= helps(now, after, tolerance, is_promised=True)
    if top.meets_slo:
        changed = float((after.choices != 0).mean())
        return (
            f"{opening} Today's choice is {choice}, and the chance that the results change it is "
            f"{chance(changed)}.{effect}"
        )
    return (
        f"{opening} Today no candidate can be promised; the chance that one can afterwards is "
        f"{chance(after.p_safe)}.{effect}"
    )

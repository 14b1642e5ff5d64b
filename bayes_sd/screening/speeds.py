"""Runs that contradict their hardware or each other, found before sampling, and how they are weighed."""

import math
from collections import defaultdict
from itertools import combinations

import numpy as np
import pandas as pd

from bayes_sd.law.latency import COSTS, TERM_OF_COST, Terms, latency
from bayes_sd.model.findings import (
    HIDDEN_HITS,
    ODDLY_FAST,
    SET_ASIDE,
    TOO_FAST,
    TOO_LARGE,
    TOO_SLOW,
    TWO_SPEEDS,
    Finding,
    finding,
)
from bayes_sd.model.ideal import Ideal
from bayes_sd.model.priors import default_priors
from bayes_sd.model.setups import Setup
from bayes_sd.servers import footprint

# Of the time at the hardware's peak rates. A step skips the embeddings, and sizes are rounded.
_LEAST_POSSIBLE = 0.85
_MOST_WEIGHTS = 1.1  # times the memory: the catalogue's weights are good to 7%
# Times the physics' latency. Eager mode and poor kernels reach 4 in public runs.
_SLOW = 5.0
# The quickest public deployment takes half. A mixture's floor is too low to show a wrong GPU, but this does.
_FAST = 1 / 3
# Between server starts at one batch, or repeats within one. Public repeats agree within about 10%.
_TWO_SPEEDS = 1.3
_ALIKE = 1.1  # the ratio within which batches, lengths and tokens per round are the same
_LEAST_REPEATS, _LEAST_REPEATED_SHARE = 3, 0.25  # of a setting's runs: fewer are outliers, which tails absorb
_MOST_COMPARED = 200  # runs of one setting, since every pair is looked at
_UNKNOWN_SD = 10.0  # of a log latency that says nothing
_MOST_HITS = 0.999
_REASONS = {
    TOO_FAST: "faster than its hardware allows: its times are not used",
    HIDDEN_HITS: "its prompts shared a prefix: it teaches no prefill cost",
}


def against_physics(
    runs: pd.DataFrame, setups: list[Setup], screened: pd.DataFrame
) -> tuple[pd.DataFrame, list[Finding]]:
    """`screened` with `impossible` and `hidden_hits`, and with the uncertainty that the findings add."""
    rows, screened = np.flatnonzero(screened.status != SET_ASIDE), _without_prefill_pools(setups, screened)
    table = screened.assign(
        row=np.arange(len(runs)), sweep=runs.sweep.to_numpy(), tpot=runs.tpot_s.to_numpy()
    )
    table = table.assign(first=runs.ttft_s.fillna(runs.ttft_p50_s).to_numpy()).iloc[rows]
    table = table.assign(**_by_physics([setups[row] for row in rows], table))
    found, hits = [], np.zeros(len(runs))
    for label, some in table.groupby(np.array([setups[row].deployment.label for row in rows])):
        own = [setups[row] for row in some.row]
        if not (wrong := _too_fast(label, some, own)):
            wrong = _hidden_hits(label, some)
            hits[some.row] = some.hits * np.isin(some.row, [row for one in wrong for row in one.rows])
        found += wrong or _against_hardware(label, some, own)
        found += _two_speeds(label, some, own)
    return _weighed(screened.assign(hidden_hits=hits), found), found


def _without_prefill_pools(setups: list[Setup], screened: pd.DataFrame) -> pd.DataFrame:
    """`prefilling` counts the prompts in a separate pool.

    Those that queue there are taken out of the batch.
    """
    waiting = np.zeros(len(setups))
    if len(
        rows := np.flatnonzero((screened.ttft > 0) & np.array([bool(one.server.pools) for one in setups]))
    ):
        some, runs = [setups[row] for row in rows], screened.iloc[rows]
        alone = np.add(*Ideal(default_priors()).at(some, np.ones(len(rows)), 1.0))
        rate, ttft = (runs.batch / runs.latency).to_numpy(), runs.ttft.to_numpy()
        waiting[rows] = rate * np.maximum(ttft - alone[:, COSTS.index("c1_prefill")], 0.0)
        queued = np.maximum(ttft - alone[:, :2].sum(axis=1), 0.0)
        screened = screened.copy()
        screened.loc[runs.index, "batch"] = screened.loc[runs.index, "running"] = (
            runs.batch - rate * queued
        ).clip(1)
        screened.loc[runs.index, "latency"] -= queued
    return screened.assign(prefilling=waiting)


def _weighed(screened: pd.DataFrame, findings: list[Finding]) -> pd.DataFrame:
    sd, cause = np.zeros(len(screened)), np.full(len(screened), "", dtype=object)
    for one in findings:
        if one.cause == TWO_SPEEDS:
            # With less, either speed could be the outlier, and each reading would be a mode.
            sd[one.rows + one.others] = math.log(one.figures["ratio"]) / 2
        elif one.cause in _REASONS:
            cause[one.rows] = one.cause
    impossible, is_plain = cause == TOO_FAST, cause == ""
    return screened.assign(
        impossible=impossible,
        reason=screened.reason.where(is_plain, [_REASONS.get(each, "") for each in cause]),
        latency_sd=np.where(impossible, _UNKNOWN_SD, np.hypot(screened.latency_sd, sd)),
        ttft=screened.ttft.where(is_plain),
        ttft_sd=np.hypot(screened.ttft_sd, sd),
        steady=screened.steady & is_plain,
        feedback=screened.feedback.mask(impossible, 0.0),
        running=screened.running.mask(impossible, 1.0),
        at_cap=screened.at_cap & ~impossible,
    )


def _by_physics(setups: list[Setup], runs: pd.DataFrame) -> dict[str, np.ndarray]:
    """With the shipped constants, so that a finding does not depend on `--prior`."""
    ideal, rounds = Ideal(default_priors()), np.array([setup.rough_rounds for setup in setups])
    batch, budgets = runs.batch.to_numpy(), runs.token_budget.to_numpy()
    limit, excess = (Terms(*(part @ TERM_OF_COST).T) for part in ideal.at(setups, batch, rounds, budgets))
    alone = ideal.at(setups, np.ones_like(batch), rounds, budgets)
    prefill, usual_prefill = alone.limit[:, COSTS.index("c2_prompt")], np.add(*alone)[:, :2]
    # The hits with which a usual server would have had this TTFT.
    missed = (runs["first"].to_numpy() - usual_prefill[:, 0]) / usual_prefill[:, 1]
    uncached = np.clip(missed, 1 - _MOST_HITS, 1) * [1 - setup.hits for setup in setups]
    return {
        "usual": latency(limit, excess, ideal.prompts(setups, batch), rounds),
        "least_ttft": alone.limit[:, COSTS.index("c1_prefill")] + prefill,
        "hits": np.minimum(1 - uncached, _MOST_HITS),
    }


def _too_fast(label: str, runs: pd.DataFrame, setups: list[Setup]) -> list[Finding]:
    target = setups[0].deployment
    if target.memory_bytes is None:
        return []
    dense, server = target.weight_bytes - target.expert_bytes, target.server
    read = dense + target.expert_share * target.expert_bytes / server.data_parallel
    floor = read / (target.bandwidth * server.tensor_parallel)
    # Every draft may have been accepted, where a run does not say.
    decoded = np.array([setup.decoded or np.nan for setup in setups])
    steps = np.fmin(runs.tpot, runs.latency / decoded) * list(map(_most_tokens_per_round, setups))
    if not (impossible := steps < _LEAST_POSSIBLE * floor).any():
        return []
    # Load lifts a wrongly labelled run over the floor, so if most light ones are under it, all are wrong.
    is_mislabelled = impossible[runs.batch <= runs.batch[impossible].max()].mean() > 0.5
    figures = {"step_ms": 1e3 * steps.min(), "least_step_ms": 1e3 * floor, "gigabytes": read / 1e9}
    return [finding(TOO_FAST, label, runs.row[impossible | is_mislabelled], figures)]


def _hidden_hits(label: str, runs: pd.DataFrame) -> list[Finding]:
    is_quick = runs["first"] < _LEAST_POSSIBLE * runs.least_ttft
    # One such run is more likely a fault of its figures, which the noise's tail absorbs.
    if is_quick.sum() < min(len(runs), _LEAST_REPEATS) or runs.hits[is_quick].max() <= 0:
        return []
    # The same benchmark's other runs shared a prefix too, if their first token was far quicker than usual.
    worst = runs.loc[(runs["first"] / runs.least_ttft).idxmin()]
    figures = {"ttft_s": worst["first"], "least_ttft_s": worst.least_ttft}
    return [finding(HIDDEN_HITS, label, runs.row[(is_quick | (runs.hits > 0.5)) & (runs.hits > 0)], figures)]


def _against_hardware(label: str, runs: pd.DataFrame, setups: list[Setup]) -> list[Finding]:
    target, ratios = setups[0].deployment, runs.latency / runs.usual
    if target.memory_bytes is None:
        return []
    if (weights := footprint.weight_bytes(target.server)) > _MOST_WEIGHTS * target.memory_bytes:
        figures = {"gigabytes": weights / 1e9, "memory_gigabytes": target.memory_bytes / 1e9}
        return [finding(TOO_LARGE, label, runs.row, figures)]
    # Under load a server is slow for many honest reasons, so its quicker runs decide.
    if ratios.quantile(0.25) > _SLOW:
        return [finding(TOO_SLOW, label, runs.row, {"usual": ratios.median()})]
    # A drafter may be that good, where its runs do not say.
    known = ratios[[setup.stated_survival() is not None for setup in setups]]
    if known.quantile(0.75) < _FAST:
        return [finding(ODDLY_FAST, label, runs.row, {"usual": known.median()})]
    return []


def _most_tokens_per_round(setup: Setup) -> float:
    survival = setup.stated_survival()
    return setup.k + 1 if survival is None else 1 + float(survival.sum())


def _two_speeds(label: str, runs: pd.DataFrame, setups: list[Setup]) -> list[Finding]:
    """The widest gap among runs of one setting. The usual law takes out small differences of length."""
    runs = runs.assign(speed=np.log(runs.latency / runs.usual), size=np.log(runs.batch))
    settings = defaultdict(list)
    for place in np.flatnonzero(runs.steady):
        settings[setups[place].label].append(place)
    found = []
    for places in settings.values():
        alike = runs.iloc[places[:: len(places) // _MOST_COMPARED + 1]].sort_values("size")
        starts = [some for _, some in alike.groupby("sweep")]
        found += _between_starts(label, starts) or [one for some in starts for one in _within(label, some)]
    return sorted(found, key=lambda one: one.figures["ratio"])[-1:]


def _between_starts(label: str, starts: list[pd.DataFrame]) -> list[Finding]:
    curves = [(some["size"].to_numpy(), some.speed.to_numpy()) for some in starts]
    found = []
    for first, second in combinations([at for at, some in enumerate(starts) if len(some) > 1], 2):
        one, other = curves[first], curves[second]
        gaps = np.concatenate([_above(*one, *other), -_above(*other, *one)])
        gap = np.median(gaps) if len(gaps) > 1 else 0.0
        if abs(gap) > math.log(_TWO_SPEEDS):
            slow, quick = (starts[at] for at in ((first, second) if gap > 0 else (second, first)))
            figures, names = {"ratio": math.exp(abs(gap))}, (slow.sweep.iloc[0], quick.sweep.iloc[0])
            found.append(finding(TWO_SPEEDS, label, slow.row, figures, others=quick.row, starts=names))
    return found


def _above(sizes: np.ndarray, speeds: np.ndarray, known: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """How far each run lies above the other start's curve, where that reaches."""
    reached = (sizes > known[0] - math.log(_ALIKE)) & (sizes < known[-1] + math.log(_ALIKE))
    return np.asarray(speeds - np.interp(sizes, known, theirs))[reached]


def _within(label: str, runs: pd.DataFrame) -> list[Finding]:
    """Runs that are much slower than others of the same start at the same batch."""
    size, speed, rows = (runs[name].to_numpy() for name in ("size", "speed", "row"))
    gaps = speed[:, None] - speed
    apart = (np.abs(size[:, None] - size) < math.log(_ALIKE)) & (gaps > math.log(_TWO_SPEEDS))
    slow, quick = rows[apart.any(axis=1)], rows[apart.any(axis=0)]
    if min(len(slow), len(quick)) < max(_LEAST_REPEATS, _LEAST_REPEATED_SHARE * len(runs)):
        return []
    ratio = math.exp(np.median(gaps[apart]))
    return [finding(TWO_SPEEDS, label, slow, {"ratio": ratio}, others=quick)]

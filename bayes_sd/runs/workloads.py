"""Telling apart workloads that share a label, or have none, and whose acceptance disagrees."""

import numpy as np
import pandas as pd

from bayes_sd.runs.review import Review

# Runs of one workload differ in acceptance length by less than this ratio.
_SAME_ACCEPTANCE = 1.25
# Over fewer drafts than this, two runs can differ so much by chance.
_LEAST_DRAFTS = 300
# Mean lengths within this ratio of the next count as the same requests.
_SAME_LENGTHS = 1.25


def tell_workloads_apart(review: Review, may_rename: np.ndarray | bool) -> None:
    """Name them by their lengths. Where that does not separate them, or the label is the user's, ask.

    A fit pools acceptance within a workload, so their average would stand for prompts that nobody sent.
    """
    measured = review.has("acceptance_length") & ~review.has("alpha") & ~(review["drafts"] < _LEAST_DRAFTS)
    measured &= ~review.refused & review.has("input_tokens") & review.has("output_tokens")
    if not (disagreeing := _disagreeing(review, measured)).any():
        return
    renamed = np.zeros(len(measured), dtype=bool)
    free = (may_rename | ~review.has("workload")) & review.has("input_tokens") & review.has("output_tokens")
    for model, label in set(
        zip(review["model"][disagreeing & free], review["workload"][disagreeing & free], strict=True)
    ):
        # The baselines too, so that each stays beside the runs that it is compared with.
        rows = np.flatnonzero(
            free & ~renamed & ~review.refused & (review["model"] == model) & (review["workload"] == label)
        )
        shapes = [
            shape
            for alike in _alike(rows, review["input_tokens"])
            for shape in _alike(alike, review["output_tokens"])
        ]
        for shape in shapes if len(shapes) > 1 else ():
            prompt, output = (
                float(f"{np.median(review[c][shape]):.2g}") for c in ("input_tokens", "output_tokens")
            )
            review["workload"][shape] = f"{label}-{prompt:.0f}in-{output:.0f}out".lstrip("-")
            renamed[shape] = True
    cause = "named {workload!r} after its lengths, since acceptance differs between the requests of {model!r}"
    review.caution(renamed & disagreeing, "workload", cause)
    cause = (
        "acceptance length {acceptance_length:.2f} is far from that of other runs with its drafter, k and "
        "workload, and a fit would pool them. If their prompts differ, give each kind its own workload"
    )
    review.caution(_disagreeing(review, measured), "workload", cause)


def _disagreeing(review: Review, measured: np.ndarray) -> np.ndarray:
    keys = [review[column] for column in ("model", "method", "drafter", "k", "workload")]
    lengths = pd.Series(np.where(measured, review["acceptance_length"], np.nan)).groupby(keys, dropna=False)
    spread = (lengths.transform("max") / lengths.transform("min")).to_numpy()
    return np.asarray(measured & (spread > _SAME_ACCEPTANCE))


def _alike(rows: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    rows = rows[np.argsort(lengths[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(lengths[rows][1:] > _SAME_LENGTHS * lengths[rows][:-1]) + 1)

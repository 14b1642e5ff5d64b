"""What became of each run, and how runs contradict each other, their hardware or the fit."""

from collections.abc import Iterable
from typing import NamedTuple

USED, SATURATED, SET_ASIDE = "used", "saturated", "set aside"

# Seen in a run's own figures; see `screening.benchmark_faults`.
STALL, CLIENT_LIMIT = "warm-up stall", "client limit"
# Seen before sampling; see `screening.speeds`.
TOO_FAST, TOO_LARGE, TOO_SLOW, TWO_SPEEDS = "too fast", "too large", "too slow", "two speeds"
ODDLY_FAST, HIDDEN_HITS = "unusually fast", "hidden prefix hits"
# Seen against the fit; see `fitting.criticism`.
UNFOLLOWED, ODD_START, ODD_RUN, ODD_TTFT = "not followed", "odd server start", "odd run", "odd TTFT"
# These put a whole deployment in doubt, and so whatever is inferred from it about others.
OF_A_DEPLOYMENT = (TOO_FAST, ODDLY_FAST, TOO_LARGE, TOO_SLOW, TWO_SPEEDS, UNFOLLOWED)


class Finding(NamedTuple):
    cause: str
    deployment: str  # its label
    rows: list[int]  # positions among the runs
    figures: dict[str, float]
    others: list[int]  # the runs that these were held against, if any
    starts: list[str]  # the `sweep` of `rows` and of `others`, if it is about server starts


def finding(
    cause: str,
    deployment: str,
    rows: Iterable[int],
    figures: dict[str, float],
    *,
    others: Iterable[int] = (),
    starts: Iterable[str] = (),
) -> Finding:
    """In plain types, so that it can be saved as JSON."""
    numbers = {name: float(value) for name, value in figures.items()}
    return Finding(
        cause, str(deployment), sorted(map(int, rows)), numbers, sorted(map(int, others)), list(starts)
    )

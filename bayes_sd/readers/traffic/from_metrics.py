"""A fleet's requests per second over time, from its engines' counters."""

from collections.abc import Mapping

import numpy as np

from bayes_sd.errors import InputError
from bayes_sd.readers.metrics.series import OUTPUTS, SCRAPE_TIME, EngineHistory, TimeSeries, engines_in
from bayes_sd.readers.traffic.rates import Unit, increases, only_rises

# Either counts every request that ended. The first that is there is used.
COUNTERS = ("request_success_total", "e2e_request_latency_seconds_count")
# Arrivals are the requests that ended plus the growth of these, which matters while a queue grows.
IN_FLIGHT = ("num_requests_running", "num_requests_waiting")
METRICS = (*COUNTERS, *IN_FLIGHT, *OUTPUTS)
# A step this much longer than the usual one has a gap in it.
_GAP = 1.5
# A new series that starts with more than this many steps' requests is an old server, newly scraped.
_NEW_SERVER_STEPS = 2


def fleet_traffic(
    series: list[TimeSeries], asked: Mapping[str, Unit | None], place: str
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The Unix times between which each rate holds, the rates, and warnings."""
    names = {each.name for each in series}
    counter = next((name for name in (*COUNTERS, "") if name in names), None)
    if counter is None:
        raise InputError(f"{place}: a traffic curve needs vllm:{COUNTERS[0]}, or a rate of requests")
    series = _of_models(
        [each for each in series if each.name in (counter, SCRAPE_TIME, *IN_FLIGHT, *OUTPUTS)],
        list(asked),
        place,
    )
    grid = np.unique(np.concatenate([each.times for each in series]))
    if len(grid) < 2:
        raise InputError(f"{place}: a traffic curve needs two different times")
    steps = np.diff(grid)
    if counter:
        # A request passes through a prefill server and a decode server, and is counted by both.
        engines = engines_in(series)
        decoding = {engine.fleet for engine in engines if not engine.only_prefills}
        engines = [e for e in engines if not (e.only_prefills and e.fleet in decoding)]
        requests, covered = np.sum([_requests(engine, counter, grid) for engine in engines], axis=0)
        rps = requests / steps
    else:
        rps, covered = _stated_rates(series, grid, place), np.ones(len(steps))
        per = next(iter(units := set(asked.values())), None)
        if len(units) != 1 or not isinstance(per, float):
            raise InputError(
                f"{place}: its values are the result of an expression, which does not say their unit. "
                "If they are requests a second, add --column all=rps"
            )
        rps /= per
    messages = []
    if not rps.any():
        raise InputError(f"{place}: every rate is 0, so there is nothing to plan for")
    unknown = covered == 0
    if (gaps := unknown | (steps > _GAP * np.median(steps))).any():
        rps = np.where(unknown, np.interp(grid[:-1], grid[:-1][~unknown], rps[~unknown]), rps)
        messages.append(
            f"{place}: no server was scraped for {steps[gaps].sum() / 60:,.0f} minutes. The rate there is "
            "an average or taken from either side, so a peak may be missing."
        )
    return grid, rps, messages


def _of_models(series: list[TimeSeries], asked: list[str], place: str) -> list[TimeSeries]:
    served = sorted({each.labels.get("model_name", "") for each in series})
    if asked == ["all"] or (not asked and len(served) == 1):
        return series
    if not asked or not set(asked) <= set(served):
        raise InputError(
            f"{place}: say which model's traffic is meant, with --column, or add them up with --column all. "
            f"It has {', '.join(map(repr, served[:20]))}"
        )
    return [each for each in series if each.labels.get("model_name", "") in asked]


def _requests(engine: EngineHistory, counter: str, grid: np.ndarray) -> np.ndarray:
    """The engine's requests in each step of the grid, and whether it was there to count them."""
    rows = np.array(list(engine.of(counter).values())).reshape(-1, len(engine.grid))
    times, points = np.unique(engine.scrape_times, return_index=True)
    known = np.isfinite(rows[:, points]).any(axis=0)
    times, points = times[known], points[known]
    if len(points) < 2:
        return np.zeros((2, len(grid) - 1))
    counts = np.nansum(rows[:, points], axis=0)
    backlog = sum(
        np.nan_to_num(np.diff(row[points])) for name in IN_FLIGHT for row in engine.of(name).values()
    )
    added = np.maximum(increases(counts) + backlog, 0)
    # Each scrape is a little older than its point of the grid. That lag is removed, so the ends line up.
    times = times + np.median(engine.grid[points] - times)
    requests = np.diff(np.interp(grid, times, np.cumsum([0, *added])))
    first, last = np.searchsorted(grid, engine.grid[points[[0, -1]]])
    if first > 0 and counts[0] <= _NEW_SERVER_STEPS * added[0]:
        requests[first - 1] += counts[0]
    steps = np.arange(len(requests))
    return np.array([requests, (steps >= first) & (steps < last)])


def _stated_rates(series: list[TimeSeries], grid: np.ndarray, place: str) -> np.ndarray:
    """A rate at a time is that of the stretch before it."""
    by_series: dict[str, np.ndarray] = {}
    for each in series:
        row = by_series.setdefault(str(sorted(each.labels.items())), np.zeros(len(grid)))
        row[np.searchsorted(grid, each.times)] = each.values
    rates: np.ndarray = np.sum(list(by_series.values()), axis=0)
    if (rates < 0).any() or only_rises(rates):
        raise InputError(
            f"{place}: its values do not look like a rate. Save vllm:{COUNTERS[0]} as it is, or "
            f"sum(rate(vllm:{COUNTERS[0]}[5m]))"
        )
    return rates[1:]

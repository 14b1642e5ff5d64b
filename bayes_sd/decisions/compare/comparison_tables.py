"""The tables of a `Comparison`."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_sd.decisions.compare.contest import Contest, Race, crossovers
from bayes_sd.prediction.bands import TOKEN_COST, band, token_cost
from bayes_sd.prediction.caveats import extrapolations
from bayes_sd.prediction.costs import phases_of
from bayes_sd.prediction.outcome import Outcome

_CROSSOVER_COLUMNS = ["before", "after", "median", "lower", "upper", "p_crossover", "extrapolates"]


@dataclass(frozen=True)
class Tables:
    race: Race
    load: str
    threshold: float
    prob: float

    def times(self, outcomes: list[Outcome], amounts: np.ndarray, metric: str) -> pd.DataFrame:
        batches = np.array([np.median(outcome.running, axis=1) for outcome in outcomes]).T
        return self._rows(metric, self.race.contest(outcomes, metric), amounts, batches)

    def throughputs(self, concurrency: float, hourly: np.ndarray) -> list[pd.DataFrame]:
        """Capacity within a closed loop's concurrency (NaN in an open one), and the cost of running at it."""
        race = self.race
        within = min(math.inf if math.isnan(concurrency) else concurrency, race.kind.client_cap)
        rates, amounts = race.capacities(within), np.array([concurrency])
        batches = np.array([[min(np.median(curve.cap), within) for curve in race.curves]])
        found = [self._rows("capacity", Contest(rates[None], rates, higher_is_better=True), amounts, batches)]
        if not np.isnan(hourly).any():
            tokens = rates * np.array([[side.setup.output_tokens] for side in race.sides])
            costs = token_cost(hourly[None, :, None], tokens)
            found.append(self._rows(TOKEN_COST, Contest(costs, rates), amounts, batches))
        return found

    def _rows(self, metric: str, contest: Contest, amounts: np.ndarray, batches: np.ndarray) -> pd.DataFrame:
        sides, ratios = self.race.sides, band(contest.ratios(), self.prob)
        figures = {
            **band(contest.values, self.prob),
            "ratio": ratios["median"],
            "ratio_lower": ratios["lower"],
            "ratio_upper": ratios["upper"],
            "p_best": contest.p_best(),
            "p_within_threshold": contest.p_within(self.threshold),
            "p_overload": np.isinf(contest.values).mean(axis=-1),
        }
        return pd.DataFrame(
            {
                "metric": metric,
                self.load: np.repeat(amounts, len(sides)),
                "side": [side.name for side in sides] * len(amounts),
                **{name: values.ravel() for name, values in figures.items()},
                "extrapolates": [
                    " ".join(extrapolations(side.posterior, side.setup, batch))
                    for at_load in batches
                    for side, batch in zip(sides, at_load, strict=True)
                ],
            }
        )

    def crossovers(self, outcomes: list[Outcome], ladder: np.ndarray, metric: str) -> pd.DataFrame:
        sides, rows = self.race.sides, []
        for change in crossovers(self.race.contest(outcomes, metric), ladder, closed=self.race.kind.closed):
            bounds = {name: float(value) for name, value in band(change.loads, self.prob).items()}
            rung = np.abs(ladder - min(bounds["median"], ladder[-1])).argmin()
            beyond = [
                name
                for index in (change.before, change.after)
                for name in extrapolations(
                    sides[index].posterior,
                    sides[index].setup,
                    float(np.median(outcomes[index].running[rung])),
                )
            ]
            rows.append(
                {"before": sides[change.before].name, "after": sides[change.after].name, **bounds}
                | {"p_crossover": ((change.loads > 0) & np.isfinite(change.loads)).mean()}
                | {"extrapolates": " ".join(dict.fromkeys(beyond))}
            )
        return pd.DataFrame(rows, columns=_CROSSOVER_COLUMNS)

    def phases(self, amount: float) -> pd.DataFrame:
        """Noise between runs belongs to no phase, so this holds only the uncertainty about the costs."""
        race = Race(self.race.sides, self.race.kind, new_run=False)
        outcomes = zip(race.sides, race.outcomes(np.array([amount])), strict=True)
        each = [phases_of(side.predictor, outcome) for side, outcome in outcomes]
        capacities, parts = race.capacities(), []
        for phase in each[0]:
            seconds = race.aligned([times[phase] for times in each])
            with np.errstate(invalid="ignore"):
                # Of two endless queues, the one behind the slower server grows faster.
                endless = np.nan_to_num((capacities[0] - capacities) * np.inf, posinf=np.inf, neginf=-np.inf)
                difference = np.where(np.isinf(seconds) & np.isinf(seconds[0]), endless, seconds - seconds[0])
            names = ("difference", "difference_lower", "difference_upper")
            figures = band(seconds, self.prob) | dict(
                zip(names, band(difference, self.prob).values(), strict=True)
            )
            parts.append(
                pd.DataFrame({"phase": phase, "side": [side.name for side in race.sides], **figures})
            )
        return pd.concat(parts, ignore_index=True)

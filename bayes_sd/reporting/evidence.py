"""What became of a fit's runs, told to a reader who has none of its files."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.model.findings import CLIENT_LIMIT, OF_A_DEPLOYMENT, SET_ASIDE, USED
from bayes_sd.posterior import Posterior
from bayes_sd.prediction import bands
from bayes_sd.prediction.finding_text import in_words, on_one_screen
from bayes_sd.prediction.outcome import Predictor
from bayes_sd.reporting.tables import measured_values
from bayes_sd.reporting.wording import describe

# With more runs than this, only an even spread of them is checked against its bands.
_MOST_RUNS = 200
_FLAGGED = "flagged"
_FATES = {
    USED: "used",
    _FLAGGED: "flagged",
    "saturated": "saturated, and so used for capacity",
    SET_ASIDE: SET_ASIDE,
}
_FOLDERS = re.compile(r"(?<![^\s'\"(])(?:[A-Za-z]:\\|~?/)[^\s:]*[/\\]")


class Coverage(NamedTuple):
    inside: int
    counted: int
    steady: int  # the runs that could have been counted


class Evidence:
    """Each run has one fate, so the counts, the list and the coverage cannot disagree."""

    def __init__(self, posterior: Posterior) -> None:
        self._posterior, runs = posterior, posterior.runs
        self._findings = posterior.findings if len(runs) else []
        self.fates = np.array(posterior.screened.status if len(runs) else [], object)
        self._reasons = np.array(posterior.screened.reason if len(runs) else [], object)
        for finding in self._findings:
            for row in finding.rows:
                self.fates[row] = _FLAGGED if self.fates[row] == USED else self.fates[row]
                self._reasons[row] = self._reasons[row] or finding.cause

    @cached_property
    def _names(self) -> list[str]:
        """Only the runs that are ever named get one."""
        runs = self._posterior.runs
        places = [name for name in ("model", "hardware", "gpus") if runs[name].nunique() > 1]
        rows = sorted(
            {*np.flatnonzero(self._reasons != ""), *(row for one in self._findings for row in one.others)}
        )
        names = [""] * len(runs)
        for row, run in zip(rows, runs.iloc[rows].to_dict("records"), strict=True):
            load = describe(run, ["concurrency" if run["arrivals"] == "closed" else "rps"])
            place = f" ({describe(run, places)})" if places else ""
            names[row] = f"{describe(run, ['k'])} at {load}{place}"
        return names

    @property
    def summary(self) -> str:
        counts = pd.Series(self.fates).value_counts()
        if list(counts.index) == [USED]:
            return f"All {len(self.fates):,} runs were used, and none was flagged."
        parts = [
            f"{count:,} {'was' if count == 1 else 'were'} {_FATES.get(fate, fate)}"
            for fate, count in counts.items()
        ]
        return (
            f"Of {len(self.fates):,} runs, {' and '.join(filter(None, [', '.join(parts[:-1]), parts[-1]]))}."
        )

    @property
    def unusual(self) -> pd.DataFrame:
        rows = np.flatnonzero(self._reasons != "")
        reasons = map(without_folders, self._reasons[rows])
        return pd.DataFrame(
            {"Run": [self._names[row] for row in rows], "Fate": self.fates[rows], "Why": list(reasons)}
        )

    @property
    def remarks(self) -> list[str]:
        """The findings and the notes."""
        found = on_one_screen(self._findings, self._in_sentences) if self._findings else []
        return list(map(without_folders, [*found, *self._posterior.notes]))

    @cached_property
    def _in_sentences(self) -> list[str]:
        return [f"the run with {name}" for name in self._names]

    def retold(self, messages: Iterable[str]) -> list[str]:
        """Warnings without paths, and without the findings that only say what became of a run."""
        sources, kept = self._posterior.runs.source.tolist() if self._findings else [], []
        told = {in_words(finding, sources): finding for finding in self._findings}
        for message in messages:
            finding = next((told[text] for text in told if message.startswith(text)), None)
            if finding is None:
                kept.append(type(message)(without_folders(message)))
            elif finding.cause in (*OF_A_DEPLOYMENT, CLIENT_LIMIT):
                kept.append(without_folders(in_words(finding, self._in_sentences)))
        return kept

    def coverage(self, predictor: Predictor, prob: float) -> Coverage | None:
        """Each run that was simply used counts once: by its mean latency, or else by the mean that it has."""
        if not (self.fates == USED).any():
            return None
        posterior, metrics = self._posterior, ("latency", "tpot", "ttft")
        values = np.array([measured_values(posterior, metric) for metric in metrics], dtype=float)
        steady = np.flatnonzero((self.fates == USED) & np.isfinite(values).any(axis=0))
        if not len(steady):
            return None
        rows = steady[np.linspace(0, len(steady) - 1, min(len(steady), _MOST_RUNS)).round().astype(int)]
        first, inside = np.isfinite(values[:, rows]).argmax(axis=0), 0
        for place in np.unique(first):
            own = rows[first == place]
            for part in bands.simulate(predictor, posterior.runs.iloc[own], metrics[place]):
                found, measured = bands.band(part.values, prob), values[place, own[part.rows]]
                inside += int(((found["lower"] <= measured) & (measured <= found["upper"])).sum())
        return Coverage(inside, len(rows), len(steady))


def without_folders(text: str) -> str:
    return _FOLDERS.sub("", text)

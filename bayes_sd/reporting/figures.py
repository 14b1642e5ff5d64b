"""The report's figures, about the deployment that the decision chose."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_sd.cases.filling import LOAD_COLUMNS
from bayes_sd.cases.table import stated, without_load
from bayes_sd.decisions.recommend.recommendation import Grounds, Recommendation
from bayes_sd.errors import BayesSDWarning
from bayes_sd.law.rounds import alpha_for_length
from bayes_sd.model.measured_range import PARTS, SPEED_SETTINGS
from bayes_sd.prediction.acceptance import survival_at
from bayes_sd.prediction.outcome import Predictor
from bayes_sd.reporting import charts, tables
from bayes_sd.reporting.axes import log_axis
from bayes_sd.reporting.chart import Cells, Chart, Lines
from bayes_sd.reporting.frontier import frontier_table
from bayes_sd.reporting.plotted import LOADS, MOST_LINES, PlottedServer, amount_column, servers_of
from bayes_sd.reporting.wording import load_label
from bayes_sd.runs.columns import ACCEPTANCE_COLUMNS

# The map and the frontier have the most cases by far, and no figure of the answer is read from them.
_FEW_DRAWS = 500
_COUNTED = re.compile(r"(?<=^Extrapolating) for ([\d,]+) of ([\d,]+) \w+")
# An axis goes this far past a load of interest, unless that would squeeze the usual loads by more than this.
_MARGIN, _MOST_STRETCH = 1.2, 16


class Figure(NamedTuple):
    chart: Chart
    table: pd.DataFrame
    notes: list[str]


@contextmanager
def recorded() -> Iterator[list[str]]:
    """A list that gets the warnings meant for the user when the block ends. Others are passed on."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BayesSDWarning)
        yield messages
    for each in caught:
        if each.category is BayesSDWarning:
            messages.append(str(each.message))
        else:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)


class Figures:
    """Loads are drawn for all replicas together, as the question and the answer have them.

    `known` are warnings that the page gives anyway, and need not repeat under a figure.
    """

    def __init__(self, answer: Recommendation, grounds: Grounds, known: Collection[str]) -> None:
        self.posterior = posterior = grounds.question.posterior
        self.candidates = candidates = answer.candidates
        # On the answer's own draws, so that the two agree.
        self.predictor = grounds.question.judge.predictor
        self._quick = Predictor(posterior, _FEW_DRAWS)
        self.prob, self.known = grounds.goal.prob, set(known)
        self.top = top = stated(candidates.iloc[0], posterior.by)
        self.parts = [name for name in (*PARTS, *SPEED_SETTINGS, *posterior.by) if name in candidates]
        self.column, self.load = amount_column(top), {name: top[name] for name in LOAD_COLUMNS if name in top}
        self.server = self._server(candidates.index[0])
        self.limits = {slo.metric: slo.seconds for slo in grounds.question.slos}
        self.load_name = "your load" if grounds.question.has_load else "the highest safe rate"
        self.is_idle = grounds.shows_idle_servers
        self.replicas = 1 if self.is_idle else int(candidates.replicas.iloc[0])
        self.amount = float(self.load[self.column])
        self.break_even = (
            answer.break_even[self.column]["median"] / self.replicas
            if answer.break_even and answer.command
            else 0.0
        )

    def _drafting(self, row: int) -> pd.DataFrame:
        """The candidates with speculation on the servers of one, those on as many replicas first."""
        table = self.candidates
        places = table.groupby(self.parts, dropna=False).ngroup()
        here = table[(places == places[row]) & (table.k > 0)]
        return here.sort_values("replicas", key=lambda counts: counts != table.replicas[row], kind="stable")

    def _server(self, row: int) -> PlottedServer:
        """A candidate beside no speculation. Where that wins, beside the best drafter that it beat."""
        own, drafting = self.candidates.loc[row], self._drafting(row)
        case = without_load(stated(own if own.k or drafting.empty else drafting.iloc[0], self.posterior.by))
        kind = {name: [value] for name, value in self.load.items() if name != self.column}
        return PlottedServer(self.predictor, case, sorted({0, int(case.pop("k"))}), kind)

    @cached_property
    def _tried(self) -> list[int]:
        return sorted({0, *self._drafting(self.candidates.index[0]).k.tolist()})

    @cached_property
    def _several_k(self) -> PlottedServer:
        """Few enough to tell apart: 0, the best, and the least, middle and most that were tried."""
        ks = {*self._tried[:2], self._tried[-1], *self.server.ks}
        ks |= set() if len(ks) > 3 else {self._tried[len(self._tried) // 2]}
        return replace(self.server, ks=sorted(ks))

    def _under_loads(
        self, server: PlottedServer, count: int = LOADS, *, for_speedup: bool = False
    ) -> PlottedServer:
        """With a plot's usual loads, stretched to take in the reader's own, and a speedup's break-even."""
        usual = server.loads(count, up_to_baseline=for_speedup)[self.column]
        of_interest = (self.amount, self.break_even if for_speedup else 0.0)
        reached = [_MARGIN * load for load in of_interest if load <= _MOST_STRETCH * usual[-1]]
        top = max([usual[-1], *reached])
        if self.column == "concurrency":
            loads = np.unique(np.geomspace(1, top, count).round())
        else:
            loads = np.array(usual) * top / usual[-1]
        return replace(server, load=server.load | {self.column: loads.tolist()})

    def _figure(self, make: Callable[[], pd.DataFrame], draw: Callable[[pd.DataFrame], Chart]) -> Figure:
        with recorded() as notes:
            table = make()
            chart = draw(table)
        return Figure(chart, table, self._news(notes))

    def _news(self, notes: Iterable[str]) -> list[str]:
        """Those that the page has not given yet. The reader never asked about a figure's cases."""
        uncounted = (
            _COUNTED.sub(lambda found: "" if found[1] == found[2] else " in part", note) for note in notes
        )
        news = {note.replace(" in part", ""): note for note in uncounted}
        news = {plain: note for plain, note in news.items() if plain not in self.known}
        self.known |= news.keys()
        return list(news.values())

    def _on_all_replicas(self, table: pd.DataFrame) -> pd.DataFrame:
        loads = [name for name in table if name == self.column or name.startswith("break_even")]
        return table.assign(**(table[loads] * self.replicas), replicas=self.replicas)

    @property
    def _load_label(self) -> str:
        return load_label(self.column, f"{self.replicas:,} replicas" if self.replicas > 1 else "one replica")

    def _bands(self, metric: str, make: Callable[[], pd.DataFrame]) -> Figure:
        """With a line at the reader's load, and one at the metric's SLO."""
        figure = self._figure(
            lambda: self._on_all_replicas(make()), lambda table: charts.bands_chart(table, metric, self.prob)
        )
        (panel,), caption = figure.chart.panels, figure.chart.caption
        assert isinstance(panel, Lines)
        panel = replace(panel, x=replace(panel.x, label=self._load_label))
        if self.replicas > 1 and figure.table.measured.notna().any():
            caption += " A run is drawn as if every replica had its load."
        if limit := self.limits.get(metric):
            panel = replace(panel, y=log_axis(panel.y.label, [panel.y.low, panel.y.high, limit]), level=limit)
            caption += " The dashed line is the SLO."
        if not self.is_idle and panel.x.low <= (amount := self.amount * self.replicas) < panel.x.high:
            panel = replace(panel, marked_x=amount)
            caption += f" The dotted line is {self.load_name}."
        return figure._replace(chart=replace(figure.chart, panels=[panel], caption=caption))

    def against_load(self, metric: str) -> Figure:
        server = self._under_loads(self.server)
        return self._bands(metric, lambda: tables.bands_table([server], metric, self.prob))

    def speculation(self) -> list[Figure]:
        if not any(self.server.ks):
            return []
        server = self._under_loads(self._several_k, for_speedup=True)
        return [self._bands("speedup", lambda: tables.speedup_table([server], self.prob)), self._map()]

    def _map(self) -> Figure:
        server, k = self._under_loads(self._several_k, tables.MAP_LOADS), self.server.ks[-1]
        loads = np.array(server.load[self.column])
        if self.column == "rps":
            loads = np.array([float(f"{total:.2g}") for total in loads * self.replicas]) / self.replicas
        if not self.is_idle:
            loads[np.abs(loads - self.amount).argmin()] = self.amount
        if (alpha := server.case.get("alpha")) is None:
            survival = survival_at(self.predictor.draws, self.server.setups[-1])
            alpha = round(alpha_for_length(1 + float(np.median(survival.sum(axis=0))), k), 2)
        grid = PlottedServer(
            self._quick,
            {name: value for name, value in server.case.items() if name not in ACCEPTANCE_COLUMNS}
            | {"alpha": alpha},
            self._tried,
            server.load | {self.column: loads.tolist()},
        )
        figure = self._figure(
            lambda: self._on_all_replicas(tables.best_k_table([grid], tables.alphas_around([alpha]))),
            charts.best_k_chart,
        )
        (panel,) = figure.chart.panels
        assert isinstance(panel, Cells)
        panel, caption = replace(panel, x_label=self._load_label), figure.chart.caption
        if not self.is_idle:
            row = (np.unique(figure.table.alpha) < alpha).sum()
            column = (np.unique(loads) < self.amount).sum()
            panel = replace(panel, marked=[(int(row), int(column))])
            whose = "your" if "alpha" in server.case else "about the answer's"
            caption += f" The outline is {self.load_name} and {whose} acceptance, {alpha:g}."
        caption += " The map leaves the SLOs aside, so its k may not be the chosen one."
        return figure._replace(chart=replace(figure.chart, panels=[panel], caption=caption))

    def phases(self) -> Figure:
        server = replace(self._several_k, load={name: [value] for name, value in self.load.items()})
        return self._figure(
            lambda: self._on_all_replicas(tables.phases_table([server], self.prob)),
            lambda table: charts.phases_chart(table, self.prob),
        )

    def frontier(self) -> Figure:
        """Of one replica of each GPU's best fleet."""
        rows = self.candidates.drop_duplicates("hardware").index[:MOST_LINES]
        servers = [replace(self._server(row), predictor=self._quick) for row in rows]
        return self._figure(
            lambda: frontier_table(servers, self.prob),
            lambda table: charts.frontier_chart(table, self.prob),
        )

    def measured(self) -> list[Figure]:
        """The runs of the chosen deployment, which may have had other lengths, acceptance or arrivals."""
        if self.posterior.runs.empty:
            return []
        case = self.server.case
        place = {name: case[name] for name in (*self.parts, "method", "drafter") if name in case}
        (server,) = servers_of(self.posterior, place)
        if server.runs.empty:
            return []
        figure = self._figure(
            lambda: tables.bands_table([server], "latency", self.prob),
            lambda table: charts.bands_chart(table, "latency", self.prob),
        )
        return [figure._replace(chart=replace(figure.chart, title="The fit over the measured runs"))]

"""A fit, and every question that it answers. Each method imports what it needs when it is called."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from bayes_sd import storage
from bayes_sd.cases.table import Cases, complete_cases
from bayes_sd.catalogue import Catalogue, load_catalogue
from bayes_sd.display import Displayed, View
from bayes_sd.errors import InputError, warn
from bayes_sd.model.findings import USED
from bayes_sd.posterior import Posterior, Verdict
from bayes_sd.prediction import bands
from bayes_sd.prediction.caveats import caveats
from bayes_sd.prediction.draws import DEFAULT_COUNT
from bayes_sd.prediction.finding_text import in_words
from bayes_sd.prediction.traced import traced
from bayes_sd.runs import validate_runs

if TYPE_CHECKING:
    import numpy as np
    import pymc as pm
    import xarray as xr
    from matplotlib.figure import Figure

    from bayes_sd.decisions.compare.comparison import Comparison
    from bayes_sd.decisions.next.next_runs import NextRuns
    from bayes_sd.decisions.plan.fleet_plan import Plan
    from bayes_sd.decisions.prices import Price
    from bayes_sd.decisions.recommend.recommendation import Recommendation
    from bayes_sd.decisions.slo import SLOs
    from bayes_sd.model.priors import Priors
    from bayes_sd.readers.traffic.curve import TrafficSource
    from bayes_sd.readers.traffic.trace import TraceSource
    from bayes_sd.validation.drift import Drift


class Fit(Displayed):
    """A fitted model. No question changes it. Get one from `fit` or `load`."""

    def __init__(self, posterior: Posterior, model: pm.Model | None = None) -> None:
        self._posterior, self._extended = posterior, model

    def _view(self) -> View:
        runs, deployments = self.runs, self.deployments
        measured = f"{len(deployments):,} deployment{'s' * (len(deployments) != 1)}"
        if runs.empty:
            return View(f"A fit of {measured}, without their runs.", [str(self.verdict)], table=deployments)
        counts = ", ".join(f"{count:,} {status}" for status, count in runs.fit_status.value_counts().items())
        causes = ", ".join(self.findings.cause.unique())
        return View(
            f"A fit of {len(runs):,} run{'s' * (len(runs) != 1)} of {measured}: {counts}.",
            [str(self.verdict), causes and f"Some runs need a look, and `findings` names them: {causes}."],
            table=deployments,
        )

    def save(self, path: str | Path) -> None:
        """Write one NetCDF file. An existing file is replaced only by a complete one."""
        storage.save(self._posterior, path)

    @property
    def verdict(self) -> Verdict:
        """Whether the sampler can be trusted: `.passed`, the figures, and plain words when printed."""
        return self._posterior.verdict

    @property
    def priors(self) -> Priors:
        """The priors' table. Print it to read it."""
        return self._posterior.priors

    @property
    def catalogue(self) -> Catalogue:
        """The LLMs and GPUs that the fit knows."""
        return self._posterior.catalogue

    @property
    def runs(self) -> pd.DataFrame:
        """Every run that was given, with its `fit_status` (used, saturated or set aside) and `fit_reason`."""
        screened = self._posterior.screened
        return self._posterior.runs.assign(
            fit_status=screened.get("status"), fit_reason=screened.get("reason")
        )

    @property
    def deployments(self) -> pd.DataFrame:
        """Those that were measured: model, hardware, precision, gpus and engine."""
        return pd.DataFrame(self._posterior.measured_range["deployments"].values())

    @property
    def notes(self) -> list[str]:
        """Files that were skipped, and other things to know about the fit's input."""
        return list(self._posterior.notes)

    @property
    def findings(self) -> pd.DataFrame:
        """Where the runs contradict their hardware, each other or the fit. `rows` are places in `runs`."""
        sources = list(self._posterior.runs.get("source", ()))
        found = [
            (one.cause, one.deployment, one.rows, [sources[row] for row in one.rows], in_words(one, sources))
            for one in (self._posterior.findings if sources else ())
        ]
        return pd.DataFrame(found, columns=["cause", "deployment", "rows", "sources", "text"])

    @property
    def set_aside(self) -> pd.DataFrame:
        """The runs that were not used as they are: see their `fit_status` and `fit_reason`."""
        runs = self.runs
        return runs[(runs.fit_status != USED) | (runs.fit_reason != "")]

    def summary(self, *, prob: float = 0.9) -> pd.DataFrame:
        """The phase costs, batch cap and acceptance of each measured deployment, with intervals."""
        from bayes_sd.prediction.costs import cost_table

        warn(*caveats(self._posterior))
        return cost_table(self._posterior, prob)

    def predict(
        self,
        cases: Cases = None,
        *,
        metric: str = "latency",
        prob: float = 0.9,
        new_run: bool = True,
        price: Price = None,
        trace: TraceSource = None,
        **columns: Any,
    ) -> pd.DataFrame:
        """The cases in order, with `median`, `lower`, `upper`, `p_overload` and `extrapolates`.

        `cases` is a DataFrame or a file. Any case column can be a keyword, and a list makes several cases.
        The band is for a new run; with `new_run=False` it holds only the uncertainty about the costs.
        `trace` is a log of requests, or several, that gives the lengths, prefix hits and load.
        `price` is per GPU-hour, for the metric "cost_per_million_tokens".
        """
        asked = traced(trace, columns, cases, load="harder")
        completed = complete_cases(self._posterior, cases, asked.columns)
        hourly = self._hourly(completed, price)
        table = bands.predict(
            self._posterior, completed, metric=metric, prob=prob, new_run=new_run, hourly=hourly
        )
        for rows, draws, p_overload in asked.replayed(self._posterior, completed, metric, new_run=new_run):
            for name, values in (bands.band(draws, prob) | {"p_overload": p_overload}).items():
                table.iloc[rows, table.columns.get_loc(name)] = values
        return table

    def simulate(
        self,
        cases: Cases = None,
        *,
        metric: str = "latency",
        new_run: bool = True,
        price: Price = None,
        trace: TraceSource = None,
        **columns: Any,
    ) -> xr.DataArray:
        """The draws behind `predict`, as case × sample. Samples line up between calls."""
        asked = traced(trace, columns, cases, load="harder")
        completed = complete_cases(self._posterior, cases, asked.columns)
        hourly = self._hourly(completed, price)
        found = bands.labelled_draws(
            self._posterior, completed, metric=metric, new_run=new_run, hourly=hourly
        )
        for rows, draws, _ in asked.replayed(self._posterior, completed, metric, new_run=new_run):
            found[rows] = draws
        return found

    def _hourly(self, cases: pd.DataFrame, price: Price) -> np.ndarray | None:
        from bayes_sd.decisions.prices import hourly_prices

        if price is None:
            return None
        deployments = [setup.deployment for setup in self._posterior.setups(cases)]
        return hourly_prices(price, deployments, self.catalogue)

    def compare(
        self,
        *others: Fit,
        cases: Cases = None,
        metric: str = "latency",
        price: Price = None,
        threshold: float = 0.05,
        prob: float = 0.9,
        new_run: bool = True,
        trace: TraceSource = None,
        **columns: Any,
    ) -> Comparison:
        """Two or more sides, draw by draw: `hardware=["H100", "H200"]`, rows of `cases`, or `others` fits.

        `price` is per GPU-hour, by hardware. A difference under `threshold` counts as none in practice.
        """
        from bayes_sd.decisions.compare.comparison import compare

        if not all(isinstance(other, Fit) for other in others):
            raise InputError("compare takes other fits, or keywords such as hardware=['H100', 'H200']")
        asked = traced(trace, columns, cases)
        found = compare(
            [fit._posterior for fit in (self, *others)],
            cases,
            asked.columns,
            metric=metric,
            price=price,
            threshold=threshold,
            prob=prob,
            new_run=new_run,
        )
        return asked.noted(found)

    def report(
        self,
        path: str | Path = "report.html",
        *,
        title: str | None = None,
        trace: TraceSource = None,
        **options: Any,
    ) -> Recommendation:
        """Write one offline HTML page about `recommend(**options)`, and return that answer.

        Where the fit has several models or workloads and you name none, it takes the most measured.
        """
        from bayes_sd.reporting.page import write_report

        asked = traced(trace, options, load="whole")

        def recommend(**question: Any) -> Recommendation:
            return self.recommend(trace=asked, **question)

        return asked.noted(write_report(self._posterior, recommend, path, title, asked))

    def plot(
        self,
        kind: str = "bands",
        path: str | Path | None = None,
        *,
        metric: str = "latency",
        prob: float = 0.9,
        **columns: Any,
    ) -> Figure:
        """A Matplotlib figure of `plot_table`, also saved if there is a `path`."""
        from bayes_sd.reporting import matplotlib_charts, plots

        table = self.plot_table(kind, metric=metric, prob=prob, **columns)
        return matplotlib_charts.draw(plots.chart_of(table, kind, metric, prob), path)

    def plot_table(
        self, kind: str = "bands", *, metric: str = "latency", prob: float = 0.9, **columns: Any
    ) -> pd.DataFrame:
        """The numbers in a plot: "bands" (of `metric`), "speedup", "phases", "costs", "best-k", "frontier".

        A case column that is left out takes its most measured value, and the loads run from idle to full.
        """
        from bayes_sd.reporting import plots

        return plots.table_of(self._posterior, kind, metric, prob, columns)

    def recommend(
        self,
        *,
        slo: SLOs = None,
        confidence: float = 0.95,
        replicas: int | str | Iterable[int] = 1,
        price: Price = None,
        risk: str = "mean",
        metric: str = "latency",
        schedule: bool = False,
        disaggregate: bool = False,
        vllm_version: str | None = None,
        prob: float = 0.9,
        draws: int = DEFAULT_COUNT,
        trace: TraceSource = None,
        **columns: Any,
    ) -> Recommendation:
        """The cheapest candidate that meets every SLO at `confidence`, and the fastest at that cost.

        Give the load as `rps` or `concurrency`, and any other case column. The load and `alpha` may be
        (low, high) ranges. Lists of hardware, gpus, method, drafter, k or `replicas` are searched, and so are
        a mixture's layouts and, with `disaggregate`, separate pools. With no load, it finds the cheapest
        tokens.
        """
        from bayes_sd.decisions.question import ask
        from bayes_sd.decisions.recommend.recommendation import recommend

        asked = traced(trace, columns, load="whole")
        question = ask(self._posterior, asked, slo, confidence, price, vllm_version, draws, disaggregate)
        answer = recommend(
            question, replicas=replicas, risk=risk, metric=metric, schedule=schedule, prob=prob
        )
        return asked.noted(answer)

    def next(
        self,
        *,
        slo: SLOs = None,
        confidence: float = 0.95,
        replicas: int | str | Iterable[int] = 1,
        price: Price = None,
        risk: str = "mean",
        metric: str = "latency",
        runs: int = 4,
        tolerance: float = 0.01,
        start_minutes: float = 3.0,
        duration: float = 60.0,
        prompts: str | Path | None = None,
        disaggregate: bool = False,
        vllm_version: str | None = None,
        draws: int = DEFAULT_COUNT,
        trace: TraceSource = None,
        **columns: Any,
    ) -> NextRuns:
        """Up to `runs` benchmarks that most improve what `recommend` answers to the same question.

        It says to stop if even many more runs would take less than `tolerance` off the expected regret.
        """
        from bayes_sd.decisions.next.benchmarks import Timing
        from bayes_sd.decisions.next.next_runs import next_runs
        from bayes_sd.decisions.question import ask

        asked = traced(trace, columns, load="whole")
        answer = next_runs(
            ask(self._posterior, asked, slo, confidence, price, vllm_version, draws, disaggregate),
            replicas=replicas,
            risk=risk,
            metric=metric,
            runs=runs,
            tolerance=tolerance,
            timing=Timing(start_minutes, duration),
            prompts=prompts,
        )
        return asked.noted(answer)

    def plan(
        self,
        traffic: TrafficSource | None = None,
        *,
        slo: SLOs = None,
        confidence: float = 0.95,
        price: Price = None,
        column: str | Iterable[str] | None = None,
        min_replicas: int = 1,
        spare: int = 0,
        disaggregate: bool = False,
        vllm_version: str | None = None,
        draws: int = DEFAULT_COUNT,
        trace: TraceSource = None,
        **columns: Any,
    ) -> Plan:
        """The cheapest setup, and its replicas by hour, that meets every SLO throughout at `confidence`.

        `traffic` is a file or DataFrame of time and requests/s, or a Series indexed by time. Without it,
        the curve is that of `trace`. Case columns are as in `recommend`.
        """
        from bayes_sd.decisions.plan.fleet_plan import plan
        from bayes_sd.decisions.question import ask

        asked = traced(trace, columns, load="curve" if traffic is None else None)
        if (curve := asked.curve if traffic is None else traffic) is None:
            raise InputError("a plan needs a traffic curve, or a --trace with the time of each request")
        question = ask(self._posterior, asked, slo, confidence, price, vllm_version, draws, disaggregate)
        answer = plan(question, curve, column=column, min_replicas=min_replicas, spare=spare)
        return asked.noted(answer)

    def validate(self, runs: Any, *, metric: str = "latency", set: Mapping[str, Any] | None = None) -> Drift:
        """Whether new runs are what this fit expects, or the server has drifted."""
        from bayes_sd.validation.drift import check_drift

        found = check_drift(
            self._posterior, runs_and_catalogue(runs, set, self._posterior.catalogue)[0], metric
        )
        warn(*found.warnings)
        return found

    def to_arviz(self, *, log_likelihood: bool = False, prior: bool = False) -> xr.DataTree:
        """The draws, the observations and their posterior predictive draws, for ArviZ.

        `log_likelihood` adds each kept run's, as `arviz.loo` needs. `prior` adds the prior and its
        predictive draws, and imports PyMC.
        """
        from bayes_sd.storage.inference_data import to_arviz

        tree = to_arviz(self._posterior, log_likelihood=log_likelihood)
        if prior:
            model = self.model
            from bayes_sd.model.graph import prior_draws

            tree.update(prior_draws(model, self._posterior.seed))
        return tree

    @cached_property
    def model(self) -> pm.Model:
        """The PyMC model that the draws are from. To extend one, start from `bayes_sd.build_model`."""
        from bayes_sd.fitting.problem import pymc_model
        from bayes_sd.storage.inference_data import design_of

        if self._extended is not None:
            return self._extended
        if added := self._posterior.added_terms:
            warn(f"A saved fit holds no code, so this model lacks what was added to it: {', '.join(added)}")
        return pymc_model(design_of(self._posterior))


def runs_and_catalogue(
    runs: Any, set: Mapping[str, Any] | None, catalogue: Catalogue | str | Path | None
) -> tuple[pd.DataFrame, Catalogue]:
    from bayes_sd.readers import read_runs
    from bayes_sd.readers.model_config import with_served_models

    if not isinstance(catalogue, Catalogue):
        catalogue = load_catalogue(*([catalogue] if catalogue else []))
    if set or not isinstance(runs, pd.DataFrame):
        table = read_runs(runs, set=set, catalogue=catalogue)
        return table, with_served_models(catalogue, table.model, (set or {}).get("model_config") or None)
    table = validate_runs(runs, catalogue=catalogue)
    table.attrs["skipped"] = runs.attrs.get("skipped", [])
    return table, catalogue

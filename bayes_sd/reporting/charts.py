"""Each table of `tables` as a `Chart`."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from bayes_sd.decisions.sentences import percent
from bayes_sd.display import number
from bayes_sd.errors import warn
from bayes_sd.model.findings import USED
from bayes_sd.reporting.axes import finite, linear_axis, log_axis
from bayes_sd.reporting.chart import (
    INK,
    PALETTE,
    Axis,
    Bars,
    Cells,
    Chart,
    Lines,
    Series,
    Style,
    colour_of_k,
    name_of_k,
)
from bayes_sd.reporting.cost_lines import COSTS, LINE, MEASURED, UNMEASURED
from bayes_sd.reporting.plotted import MOST_PANELS, amount_column
from bayes_sd.reporting.wording import DESCRIBING, describe, load_label, name_and_unit

_BAND = ["median", "lower", "upper"]
_DRAFTING = ("method", "drafter", "drafter_params_b", "alpha")
# These differ between the runs of one series, so they must not split it.
_MEASURED = ("acceptance_length", "acceptance_by_position")
_PHASE_COLOURS = {"prefill": "#56b4e9", "draft": "#e69f00", "verify": "#009e73", "queue": "#c4c8cd"}
_MOST_ROWS = 40
# An axis follows a band, and a median, only while the chance of overload is below these.
_CALM, _STEADY = 0.01, 0.25
# Nor does it follow a band past this multiple of its median.
_MOST_UPPER = 3


def bands_chart(table: pd.DataFrame, metric: str, prob: float) -> Chart:
    """Against load if that varies, and otherwise an interval for each case."""
    name, unit = name_and_unit(metric)
    table = _with_load(table)
    predicted = table[table.measured.isna()]
    if predicted.load.nunique() < 2:
        if len(predicted) > _MOST_ROWS:
            _warn_of_cut(_MOST_ROWS, len(predicted), "cases")
        shown = predicted.head(_MOST_ROWS)
        varied = _varied(shown, DESCRIBING)
        panel = _intervals_panel(shown, [describe(row, varied) for row in shown.to_dict("records")], metric)
        return Chart(
            name, _common(shown, varied), [panel], f"Medians and {percent(prob)} bands for a new run."
        )
    subtitle, groups = _panels(table, within=("k", "rps", "concurrency", *_MEASURED))
    y = _shared_axis([rows for _, rows in groups], metric, f"{name} ({unit})")
    panels = [_load_panel(title, rows, metric, y) for title, rows in groups]
    caption = f"Lines are medians, and shading is the {percent(prob)} band for a new run."
    if (table.fit_status == USED).any():
        caption += " Points are measured runs."
    if (~table.fit_status.isin(["", USED])).any():
        caption += " Open points were saturated or set aside."
    if np.isinf(predicted.upper).any():
        caption += " A band that leaves the top may be past capacity."
    if any(series.style == "span" for panel in panels for series in panel.series):
        caption += " Diamonds mark the load at which each k breaks even, with its interval."
    return Chart(f"{name} against load", subtitle, panels, caption)


def _load_axis(column: str, loads: pd.Series) -> Axis:
    label = load_label(column)
    return log_axis(label, loads, base=2) if column == "concurrency" else linear_axis(label, loads.max())


def _worth_showing(bands: pd.DataFrame) -> list[float]:
    """Near capacity a band has no upper end, and an axis that followed it would flatten all the rest."""
    calm = bands[(bands.p_overload < _CALM) | (bands.load == bands.load.min())]
    medians = bands["median"].where(bands.p_overload < _STEADY)
    return [*medians, *calm["median"], *calm.lower, *np.minimum(calm.upper, _MOST_UPPER * calm["median"])]


def _in_view(rows: pd.DataFrame) -> tuple[Axis, pd.DataFrame, pd.DataFrame]:
    """A panel's load axis, its predictions, and the runs that lie on that axis."""
    predicted, points = rows[rows.measured.isna()], rows[rows.measured.notna()]
    x = _load_axis(amount_column(rows.iloc[0]), predicted.load)
    return x, predicted, points[points.load.between(x.low, x.high)]


def _shared_axis(panels: Iterable[pd.DataFrame], metric: str, label: str) -> Axis:
    """On scales of their own, a slow GPU and a quick one would look alike."""
    shown, lightest = [], []
    for _, predicted, points in map(_in_view, panels):
        shown += [*_worth_showing(predicted), *points.measured[points.fit_status == USED]]
        lightest += list(predicted.upper[predicted.load == predicted.load.min()])
    if metric == "speedup":
        return linear_axis(label, max(1.3, min(finite(shown).max(), 2 * finite(lightest).max())))
    return log_axis(label, shown)


def _load_panel(title: str, rows: pd.DataFrame, metric: str, y: Axis) -> Lines:
    x, predicted, points = _in_view(rows)
    series = []
    for index, (k, own) in enumerate(predicted.sort_values("load").groupby("k")):
        named = (name_of_k(k), colour_of_k(k))
        style: Style = "band" if own.load.nunique() > 1 else "intervals"
        series.append(Series(style, *named, own.load.to_numpy(), *own[_BAND].to_numpy().T))
        for used, some in points[points.k == k].groupby(points.fit_status == USED):
            marks: Style = "points" if used else "open points"
            series.append(Series(marks, *named, some.load.to_numpy(), some.measured.to_numpy()))
        if "break_even" in own and 0 < own.break_even.iloc[0] <= x.high:
            at, *ends = own[["break_even", "break_even_lower", "break_even_upper"]].to_numpy()[:1].T
            series.append(Series("span", *named, at, np.array([y.high * 0.028 * (index + 1)]), *ends))
    return Lines(title, x, y, series, level=1.0 if metric == "speedup" else None)


def _intervals_panel(table: pd.DataFrame, names: Sequence[str], metric: str) -> Bars:
    top = finite([*table["median"], *np.minimum(table.upper, _MOST_UPPER * table["median"])]).max()
    axis = linear_axis("{} ({})".format(*name_and_unit(metric)), top)
    return Bars("", axis, _noting_overload(names, table), *table[_BAND].to_numpy().T)


def frontier_chart(table: pd.DataFrame, prob: float) -> Chart:
    on = table[table.k > 0]
    places = _varied(table, [name for name in DESCRIBING if name not in (*_DRAFTING, *_MEASURED, "k")])
    # Drafters tell lines apart only where one place has several.
    groups = list(_groups(table, [*places, *_DRAFTING]))
    named = places + _varied(on, _DRAFTING) * (len(groups) > len(table.drop_duplicates(places or ["model"])))
    series = []
    for rows, colour in zip(groups, PALETTE, strict=False):
        label = describe(rows.iloc[-1], named)
        for drafts, own in reversed(list(rows.groupby(rows.k > 0))):
            key = (
                (label, colour) if label else ("with speculation", colour) if drafts else (name_of_k(0), INK)
            )
            line, runs = own[own.measured.isna()], own[own.measured.notna()]
            speeds, is_dashed = line.tokens_per_user.to_numpy(), not drafts and len(on) > 0
            median, lower, upper = line[_BAND].to_numpy().T
            series.append(Series("band", *key, speeds, median, lower, upper, is_dashed))
            if len(runs):
                series.append(Series("points", *key, *runs[["tokens_per_user", "measured"]].to_numpy().T))
    top = finite([*np.minimum(table.upper, 1.5 * table["median"]), *table.measured]).max()
    x = linear_axis("Tokens/s for each user (1 / mean TPOT)", table.tokens_per_user.max())
    caption = (
        "Each line runs from a full batch on the left to one request on the right. "
        f"Up and right is better. Shading is the {percent(prob)} band for a new run."
    )
    if len(on):
        ks = (
            f"k = {on.k.min()}"
            if on.k.nunique() == 1
            else f"the best k at each speed, {on.k.min()} to {on.k.max()}"
        )
        caption += f" Dashed lines are without speculation, and solid ones have {ks}."
    if table.measured.notna().any():
        caption += " Points are measured runs."
    subtitle = _common(on if len(on) else table, [*places, *_varied(on, (*_DRAFTING, *_MEASURED)), "k"])
    panel = Lines("", x, linear_axis("Output tokens/s for each GPU", top), series)
    return Chart("Throughput against speed", subtitle, [panel], caption)


def phases_chart(table: pd.DataFrame, prob: float) -> Chart:
    subtitle, groups = _panels(table, within=("k",))
    panels = []
    for title, rows in groups:
        totals = rows[rows.phase == "total"]
        parts = [
            (phase, colour, rows["median"][rows.phase == phase].to_numpy())
            for phase, colour in _PHASE_COLOURS.items()
            if (table["median"][table.phase == phase] > 0.005 * finite(table["median"]).min()).any()
        ]
        serving = sum(np.where(np.isfinite(widths), widths, 0) for *_, widths in parts)
        top = finite([*np.ravel(serving), *np.minimum(totals.upper, 2.5 * totals["median"])]).max()
        median, lower, upper = totals[_BAND].to_numpy().T
        names = _noting_overload([name_of_k(k) for k in totals.k], totals)
        panels.append(Bars(title, linear_axis("Seconds", top), names, median, lower, upper, parts))
    caption = (
        f"Bars are each phase's median. The mark is the mean latency, with its {percent(prob)} interval."
    )
    if table.k.any():
        caption += " Draft includes the load of verifying the drafted tokens."
    return Chart("Where a request's time goes", subtitle, panels, caption)


def costs_chart(table: pd.DataFrame, prob: float) -> Chart:
    table = table[table.line != ""]
    colours = dict(zip(table.line.unique(), PALETTE, strict=False))
    styles: dict[str, Style] = {LINE: "band", MEASURED: "intervals", UNMEASURED: "open intervals"}
    panels = []
    for quantity in COSTS:
        rows = table[table.quantity == quantity]
        whose = "Drafter's" if "draft" in quantity else "Target's active"
        if rows.empty:
            continue
        if not rows.size_b.any():  # A look-up drafter has no size.
            rows, whose = rows.assign(size_b=rows.params_b), "Target's"
        rows = rows[rows.size_b > 0]
        series = [
            Series(style, line, colours[line], own.size_b.to_numpy(), *1000 * own[_BAND].to_numpy().T)
            for role, style in styles.items()
            for line, own in rows[rows.role == role].groupby("line", sort=False)
        ]
        x = log_axis(f"{whose} parameters (billions)", rows.size_b, margin=1.02)
        y = log_axis("ms", 1000 * rows[_BAND].to_numpy().ravel())
        panels.append(Lines(f"{quantity}, {rows.unit.iloc[0].removeprefix('s ')}", x, y, series))
    caption = (
        f"c1 is paid at any load, and c2 for each request in flight. Squares are measured deployments, with "
        f"{percent(prob)} intervals. A line and its band are what the fit expects of a dense model that "
        "it has not measured."
    )
    if (table.params_b > 1.01 * table.size_b)[table.method == ""].any():
        caption += " A mixture stands at its active parameters, and may lie above the line."
    if (table.role == UNMEASURED).any():
        caption += " Open diamonds are the unmeasured sizes that you asked for."
    if (table.size_b == 0).any() and table.size_b[table.method != ""].any():
        caption += " A look-up drafter has no size, so only the table has it."
    measured = table[table.role == MEASURED]
    subtitle = _common(measured, _varied(measured, DESCRIBING))
    return Chart("Phase costs against model size", subtitle, panels, caption)


def best_k_chart(table: pd.DataFrame) -> Chart:
    table = _with_load(table).assign(k=1)
    subtitle, groups = _panels(table, within=("k", "alpha", "rps", "concurrency"))
    ks = sorted(int(k) for k in table.best_k.dropna().unique())
    classes = [(name_of_k(k), colour_of_k(k), str(k or "off")) for k in ks]
    if table.best_k.isna().any():
        classes.append(("past capacity", "#c4c8cd", ""))
    panels = []
    for title, rows in groups:
        grid = rows.drop_duplicates(["alpha", "load"]).pivot(index="alpha", columns="load", values="best_k")
        columns, alphas = ([number(value) for value in values] for values in (grid.columns, grid.index))
        label = load_label(amount_column(rows.iloc[0]))
        chosen = np.searchsorted(ks, grid.to_numpy())  # NaN sorts last
        panels.append(Cells(title, label, "Acceptance per token (α)", columns, alphas, chosen, classes))
    caption = (
        "Each cell has the k with the lowest median of the mean latency. Neighbours may be nearly as good."
    )
    if table.best_k.isna().any():
        caption += " Blank cells are past capacity."
    return Chart("Best k by load and acceptance", subtitle, panels, caption)


def _with_load(table: pd.DataFrame) -> pd.DataFrame:
    amounts = table.reindex(columns=["rps", "concurrency"])
    return table.assign(load=amounts.concurrency.where(table.arrivals == "closed", amounts.rps))


def _panels(table: pd.DataFrame, within: Sequence[str]) -> tuple[str, list[tuple[str, pd.DataFrame]]]:
    """What all rows share, and a titled group for each combination of the other columns."""
    columns = [name for name in DESCRIBING if name not in within]
    groups = list(_groups(table, columns))
    varied = [*_varied(table, [name for name in columns if name not in _DRAFTING])]
    varied += _varied(table[table.k > 0], [name for name in columns if name in _DRAFTING])
    if len(groups) > MOST_PANELS:
        _warn_of_cut(MOST_PANELS, len(groups), "panels")
    titled = [(describe(rows.iloc[rows.k.argmax()], varied), rows) for rows in groups[:MOST_PANELS]]
    return describe(table.iloc[table.k.argmax()], set(columns) - set(varied)), titled


def _groups(table: pd.DataFrame, columns: Sequence[str]) -> Iterator[pd.DataFrame]:
    """The rows without speculation stand beside every drafter of their deployment."""
    records = table.to_dict("records")
    places = [describe(row, set(columns) - set(_DRAFTING)) for row in records]
    for _, rows in table.groupby(np.array(places), sort=False):
        on, off = rows[rows.k > 0], rows[rows.k == 0]
        drafters = [describe(row, set(columns) & set(_DRAFTING)) for row in on.to_dict("records")]
        yield from [pd.concat([off, own]) for _, own in on.groupby(np.array(drafters), sort=False)] or [off]


def _varied(table: pd.DataFrame, columns: Iterable[str]) -> list[str]:
    """As far as the words for them show. A blank is no difference: it belongs to a row without a drafter."""
    return [
        name
        for name in columns
        if name in table
        and len({describe({name: value}, [name]) for value in table[name].unique()} - {""}) > 1
    ]


def _common(table: pd.DataFrame, varied: Sequence[str]) -> str:
    stated = table.replace("", np.nan).bfill().iloc[0]
    return describe(stated, set(DESCRIBING) - set(varied))


def _noting_overload(names: Sequence[str], rows: pd.DataFrame) -> list[str]:
    return [
        f"{name} (past capacity)" if math.isinf(median) else name
        for name, median in zip(names, rows["median"], strict=True)
    ]


def _warn_of_cut(most: int, count: int, noun: str) -> None:
    warn(f"The plot shows only the first {most} of {count:,} {noun}.")

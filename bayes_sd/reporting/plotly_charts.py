"""A panel of a `Chart` as the JSON that Plotly draws in a browser."""

import html
import math
import textwrap
from typing import Any

import numpy as np

from bayes_sd.reporting.chart import INK, Axis, Bars, Cells, Lines, Panel, Series

Json = dict[str, Any]

_MARKERS = {
    "intervals": {"symbol": "square", "size": 6},
    "open intervals": {"symbol": "diamond-open", "size": 8},
    "span": {"symbol": "diamond", "size": 8},
    "points": {"size": 9, "line": {"color": "white", "width": 1}},
    "open points": {"symbol": "circle-open", "size": 8},
}
_HOVER_PREFIXES = {"points": "measured ", "open points": "measured, not steady ", "span": "break-even at "}


def figure(panel: Panel) -> Json:
    """Without the panel's title, which the page wraps better than Plotly does."""
    if isinstance(panel, Lines):
        data, layout = _lines(panel)
    else:
        data, layout = _bars(panel) if isinstance(panel, Bars) else _cells(panel)
    return {"data": data, "layout": shared_layout() | layout}


def shared_layout() -> Json:
    return {
        "height": 380,
        "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
        "hoverlabel": {"namelength": -1},
        "hovermode": "closest",
    }


def _plain(text: str) -> str:
    """Plotly renders tags and links in its labels."""
    return "<br>".join(html.escape(line, quote=False) for line in textwrap.wrap(text, 26, max_lines=3))


def _numbers(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in values]


def _said(value: float) -> str:
    return f"{float(f'{value:.3g}'):g}" if math.isfinite(value) else "∞"


def _intervals(median: np.ndarray, lower: np.ndarray | None, upper: np.ndarray | None) -> list[str]:
    if lower is None or upper is None:
        return [_said(value) for value in median]
    return ["{} ({} to {})".format(*map(_said, row)) for row in zip(median, lower, upper, strict=True)]


def _axis(axis: Axis) -> Json:
    limits = [axis.low, axis.high]
    return {
        "title": {"text": html.escape(axis.label, quote=False), "standoff": 8},
        "type": "log" if axis.log else "linear",
        "range": np.log10(limits).tolist() if axis.log else limits,
        "automargin": True,
        "zeroline": False,
        "gridcolor": "#e6e8eb",
    } | ({"tickvals": list(axis.ticks), "ticktext": list(map(_said, axis.ticks))} if axis.ticks else {})


def _categories(names: list[str], title: str = "") -> Json:
    """By position, since two names may be the same once shortened."""
    return {
        "title": {"text": html.escape(title, quote=False), "standoff": 8},
        "tickvals": list(range(len(names))),
        "ticktext": [_plain(name) for name in names],
        "automargin": True,
        "showgrid": False,
        "zeroline": False,
    }


def _whiskers(axis: Axis, median: np.ndarray, lower: np.ndarray | None, upper: np.ndarray | None) -> Json:
    centre = axis.clip(median)
    return {
        "array": _numbers(axis.clip(upper) - centre),
        "arrayminus": _numbers(centre - axis.clip(lower)),
        "thickness": 1.5,
        "width": 0,
    }


def _lines(panel: Lines) -> tuple[list[Json], Json]:
    data: list[Json] = []
    listed: set[str] = set()
    for series in panel.series:
        *behind, trace = _traces(series, panel)
        named = {"type": "scatter", "name": _plain(series.label), "legendgroup": series.label}
        data += [named | each | {"showlegend": False} for each in behind]
        data.append(named | trace | {"showlegend": series.label not in listed})
        listed.add(series.label)
    guides = [
        {"type": "line", "line": {"color": INK, "width": 1, "dash": dash}}
        | {f"{across}ref": "paper", f"{across}0": 0, f"{across}1": 1, f"{own}0": at, f"{own}1": at}
        for own, across, at, dash in (("y", "x", panel.level, "dash"), ("x", "y", panel.marked_x, "dot"))
        if at is not None
    ]
    layout = {
        "xaxis": _axis(panel.x),
        "yaxis": _axis(panel.y),
        "shapes": guides,
        "showlegend": len(listed) > 1,
    }
    return data, layout | ({} if any(series.style == "band" for series in panel.series) else {"height": 270})


def _traces(series: Series, panel: Lines) -> list[Json]:
    along_x = series.style == "span"
    values = series.x if along_x else series.y
    trace: Json = {
        "x": _numbers(panel.x.clip(series.x)),
        "y": _numbers(panel.y.clip(series.y)),
        "hovertext": _intervals(values, series.lower, series.upper),
        "hovertemplate": _HOVER_PREFIXES.get(series.style, "")
        + "%{hovertext}"
        + ("" if along_x else " at %{x:.3~g}"),
    }
    if series.style == "band":
        outline = np.concatenate([panel.y.clip(series.lower), panel.y.clip(series.upper)[::-1]])
        area = {
            "x": trace["x"] + trace["x"][::-1],
            "y": _numbers(outline),
            "mode": "none",
            "hoverinfo": "skip",
        }
        return [
            area | {"fill": "toself", "fillcolor": series.colour, "opacity": panel.band_opacity},
            trace
            | {
                "mode": "lines",
                "line": {"color": series.colour, "dash": "dash" if series.dashed else "solid"},
            },
        ]
    if series.lower is not None:
        whiskers = _whiskers(panel.x if along_x else panel.y, values, series.lower, series.upper)
        trace["error_x" if along_x else "error_y"] = whiskers | {"color": series.colour}
    return [trace | {"mode": "markers", "marker": _MARKERS[series.style] | {"color": series.colour}}]


def _bars(panel: Bars) -> tuple[list[Json], Json]:
    places = list(range(len(panel.rows)))
    data: list[Json] = [
        {
            "type": "bar",
            "orientation": "h",
            "name": _plain(label),
            "x": _numbers(panel.x.clip(widths)),
            "y": places,
            "marker": {"color": colour},
            "hovertext": _intervals(widths, None, None),
            "hovertemplate": "%{hovertext}",
        }
        for label, colour, widths in panel.parts
    ]
    total = {
        "type": "scatter",
        "mode": "markers",
        "showlegend": False,
        "x": _numbers(panel.x.clip(panel.median)),
        "y": places,
        "marker": _MARKERS["intervals"] | {"color": INK},
        "error_x": _whiskers(panel.x, panel.median, panel.lower, panel.upper) | {"color": INK},
        "hovertext": _intervals(panel.median, panel.lower, panel.upper),
        "hovertemplate": "%{hovertext}<extra></extra>",
    }
    layout = {
        "barmode": "stack",
        "showlegend": bool(panel.parts),
        "height": 110 + 38 * len(places),
        "xaxis": _axis(panel.x),
        "yaxis": _categories(list(panel.rows)) | {"range": [len(places) - 0.4, -0.6]},
    }
    return [*data, total], layout


def _cells(panel: Cells) -> tuple[list[Json], Json]:
    count = len(panel.classes)
    labels, colours, texts = (np.array(part) for part in zip(*panel.classes, strict=True))
    heatmap = {
        "type": "heatmap",
        "z": panel.chosen.tolist(),
        "zmin": -0.5,
        "zmax": count - 0.5,
        "colorscale": [[(index + end) / count, colours[index]] for index in range(count) for end in (0, 1)],
        "showscale": False,
        "xgap": 1,
        "ygap": 1,
        "text": texts[panel.chosen].tolist(),
        "texttemplate": "%{text}",
        "textfont": {"color": "white"},
        "hovertext": labels[panel.chosen].tolist(),
        "hovertemplate": "%{hovertext}<extra></extra>",
    }
    outlines = [
        {"type": "rect", "line": {"color": "black", "width": 3}}
        | {"x0": column - 0.5, "x1": column + 0.5, "y0": row - 0.5, "y1": row + 0.5}
        for row, column in panel.marked
    ]
    return [heatmap], {
        "shapes": outlines,
        "xaxis": _categories(list(panel.columns), panel.x_label),
        "yaxis": _categories(list(panel.rows), panel.y_label),
    }

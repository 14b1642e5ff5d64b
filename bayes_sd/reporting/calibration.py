"""The calibration plot of held-out runs."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bayes_sd.reporting.axes import log_axis
from bayes_sd.reporting.chart import INK, PALETTE, Axis, Chart, Lines, Series
from bayes_sd.reporting.matplotlib_charts import draw


def plot_calibration(predictions: pd.DataFrame, path: str | Path | None = None) -> Figure:
    """From the `predictions` of `validate`: how often each band held, and predicted against measured."""
    stated = np.linspace(0, 100, 51)
    held = 100 * (np.abs(predictions.below.to_numpy() - 0.5) <= stated[:, None] / 200).mean(axis=1)
    margin = 2 * np.sqrt(stated * (100 - stated) / len(predictions))
    coverage = Lines(
        "How often the bands held",
        Axis("Stated probability (%)", 0, 100),
        Axis("Share of held-out runs inside (%)", 0, 100),
        [
            Series(
                "band", "ideal, give or take chance", INK, stated, stated, stated - margin, stated + margin
            ),
            Series("points", "held-out runs", PALETTE[0], stated, held),
        ],
    )
    observed = predictions.observed.to_numpy()
    ends = np.array([observed.min() / 1.5, observed.max() * 1.5])
    accuracy = Lines(
        "Predicted against measured",
        log_axis("Measured (s)", ends, margin=1),
        log_axis("Predicted median (s)", ends, margin=1),
        [
            Series("band", "ideal, give or take chance", INK, ends, ends, ends, ends),
            Series("points", "held-out runs", PALETTE[0], observed, predictions["median"].to_numpy()),
        ],
    )
    caption = (
        "On the left, points under the line mean bands that are too narrow. Runs of one sweep miss together."
    )
    return draw(
        Chart("Calibration", f"{len(predictions):,} held-out runs", [coverage, accuracy], caption), path
    )

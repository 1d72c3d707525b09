"""Draws the losses and the other metrics of a comparison."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from framework.reports.comparison import Comparison
from framework.reports.drawing import color_of, figure, legend_shape, render, shortened
from framework.reports.run import SeedGroup
from framework.reports.thinning import envelope, thinned

_FEWEST_FOR_A_LINE = 4


def loss_chart(comparison: Comparison, file_format: str) -> bytes:
    """Draws the training losses beside the other metrics. Seeds make one line, in a band of their spread."""
    labels = [shortened(label) for label in comparison.group_labels]
    columns, legend_height = legend_shape(labels)
    metrics = comparison.metrics.charts
    across = 2 if len(metrics) == 4 else min(3, len(metrics))
    down = math.ceil(len(metrics) / across)
    with figure(10, 0.6 + 2.8 * down + legend_height) as drawn:
        for place, metric in enumerate(metrics, start=1):
            axes = drawn.add_subplot(down, across, place)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            for index, (group, label) in enumerate(zip(comparison.groups, labels, strict=True)):
                _draw(axes, group, metric, index, len(labels), label)
            axes.set(title=shortened(metric) + (", mean ± deviation" if comparison.has_seeds else ""), xlabel="step")
            axes.grid(alpha=0.25)
        drawn.legend(*drawn.axes[0].get_legend_handles_labels(), loc="outside lower left", ncols=columns)
        return render(drawn, file_format)


def _draw(axes: Axes, group: SeedGroup, metric: str, index: int, count: int, label: str) -> None:
    steps, values = group.series(metric)
    means = values.mean(axis=0).filled(np.nan)
    spreads = values.std(axis=0, ddof=1).filled(0)
    style: dict[str, Any] = {"label": label, "color": color_of(index), "linewidth": 1.4, "markersize": 3}
    if len(steps) < _FEWEST_FOR_A_LINE:  # A line would claim to know what lies between them.
        beside = steps + (index - (count - 1) / 2) / count * 0.15 * steps.max(initial=0)
        axes.errorbar(beside, means, spreads if spreads.any() else None, fmt="o", capsize=3, **style)
        if len(steps):
            axes.set_xticks(steps)
            axes.update_datalim([(0, 0)], updatey=False)  # Points side by side must not look like other steps.
        return
    is_sparse = metric.startswith(("val/", "test/")) and len(steps) < 100
    dashes = ("-", "--", "-.", ":")[index % 4]  # Runs often coincide. Dashes let one show through the other.
    axes.plot(*thinned(steps, means), linestyle=dashes, marker="o" if is_sparse else "", **style)
    if spreads.any():
        axes.fill_between(*envelope(steps, means - spreads, means + spreads), color=color_of(index), alpha=0.15, lw=0)

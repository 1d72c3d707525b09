"""Draws the loss and clipping charts of a report."""

import math
import textwrap

import matplotlib
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from framework.reports.comparison import Comparison, Run
from framework.reports.drawing import figure, render
from framework.runs.metrics import was_clipped, was_dropped
from framework.system.terminal import printable


def loss_chart(comparison: Comparison, file_format: str) -> bytes:
    """Draws all runs' training losses overlaid, beside their validation losses."""
    labels = [_shortened(label) for label in comparison.labels]
    columns = max(1, min(4, 130 // (max(map(len, labels)) + 8)))
    with figure(10, 3.4 + 0.19 * math.ceil(len(labels) / columns)) as drawn:
        metrics = ["train/loss", *(["val/loss"] if any(run.series("val/loss")[0] for run in comparison.runs) else [])]
        for axes, metric in zip(drawn.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
            for index, (run, label) in enumerate(zip(comparison.runs, labels, strict=True)):
                axes.plot(
                    *run.series(metric),
                    label=label,
                    color=matplotlib.colormaps["tab10"](index % 10),
                    # Runs often coincide. Dashes let one show through the other.
                    linestyle=("-", "--", "-.", ":")[index % 4],
                    linewidth=1.4,
                    marker="o" if metric == "val/loss" else "",
                    markersize=3,
                )
            axes.set(title=metric, xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.25)
        drawn.legend(*drawn.axes[0].get_legend_handles_labels(), loc="outside lower left", ncols=columns)
        return render(drawn, file_format)


def clipping_chart(run: Run, label: str, file_format: str) -> bytes:
    """Draws one run's gradient norm, with the band between its moving mean and its threshold."""
    steps = [row for row in run.metrics if "train/tokens" in row]

    def column(name: str) -> list[float]:
        return [math.nan if row.get(f"clip/{name}") is None else row[f"clip/{name}"] for row in steps]

    x, norm = [row["step"] for row in steps], column("max_grad_norm")
    mean, threshold = column("moving_avg_max_grad_norm"), column("max_norm")
    with figure(5, 2.9) as drawn:
        axes = drawn.subplots()
        axes.plot(x, norm, color="#333333", linewidth=1, label="norm")
        if any(map(math.isfinite, mean)):
            axes.fill_between(x, mean, threshold, color="#4c8fd6", alpha=0.15, linewidth=0)
            axes.plot(x, mean, color="#4c8fd6", linewidth=1.2, label="mean")
        if any(map(math.isfinite, threshold)):
            axes.plot(x, threshold, color="#4c8fd6", linewidth=1, linestyle="--", label="threshold")

        top = max(filter(math.isfinite, norm), default=1.0)  # where a norm that is not finite is marked
        marks = {
            ("clipped", "o", "#e8890c"): [was_clipped(row) for row in steps],
            ("dropped", "X", "#c62828"): list(map(was_dropped, steps)),
        }
        for (name, marker, colour), flags in marks.items():
            points = [(s, n if math.isfinite(n) else top) for s, n, flag in zip(x, norm, flags, strict=True) if flag]
            if points:
                axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=4.5, label=name)

        positive = [value for value in norm + threshold if value > 0]
        if positive and max(positive) > 8 * min(positive):
            axes.set_yscale("log")
            if max(positive) < 1000 * min(positive):
                axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.set(title=textwrap.fill(_shortened(label), 60), xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
        drawn.legend(loc="outside lower left", ncols=5, columnspacing=1.2, handlelength=1.6)
        return render(drawn, file_format)


def _shortened(label: str) -> str:
    return printable(label if len(label) <= 110 else f"{label[:54]}…{label[-54:]}")

"""Draws gradient norms, clipping thresholds, and the steps that were clipped."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from framework.reports.comparison import Comparison
from framework.reports.drawing import color_of, figure, legend_shape, render, shortened
from framework.reports.replay import Replay
from framework.reports.run import Run
from framework.reports.thinning import envelope, stretch_starts, thinned
from framework.runs.metrics import global_divisor, is_at_cap, was_capped, was_caught, was_dropped
from framework.runs.tensor_log import TensorLog, TensorStep

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_BLUE = "#4c8fd6"
_GREY = "#777777"


def thresholds_chart(comparison: Comparison, file_format: str) -> bytes:
    """Draws the gradient norm and the threshold of each setting, as medians over the seeds."""
    labels = [shortened(label) for label in comparison.group_labels]
    kinds = {"gradient norm": (0.7, "-"), "threshold": (1.8, "--"), "norm after single tensors are clipped": (1.8, "-")}
    columns, legend_height = legend_shape([*labels, *kinds])
    with figure(10, 3.9 + legend_height) as drawn:
        axes = drawn.subplots()
        used = set()
        for index, group in enumerate(comparison.groups):
            names = ["clip/max_grad_norm", "clip/max_norm"]
            if any(run.summary["clipped_tensors"] for run in group.runs.values()):
                names.append("clip/max_grad_norm_after_clip")
            for name, (kind, (width, dashes)) in zip(names, kinds.items(), strict=False):
                steps, values = group.series(name)
                if not len(steps):
                    continue
                used.add(kind)
                median = np.ma.median(values, axis=0).filled(np.nan)
                is_mostly_cap = dashes == "--" and np.mean(median == group.first.cap) > 0.5
                staggered = 3 * index, (3, 3 * len(labels) - 2)  # dashes with which equal caps are all visible
                style = staggered if is_mostly_cap else dashes
                axes.plot(*thinned(steps, median), color=color_of(index), linewidth=width, linestyle=style)
                if name == names[0] and len(values) > 1:
                    low, high = np.nanquantile(values.filled(np.nan), [0.25, 0.75], axis=0)
                    axes.fill_between(*envelope(steps, low, high), color=color_of(index), alpha=0.1, linewidth=0)
        seeds = ": medians over the seeds, and the norm's quartiles" if comparison.has_seeds else ""
        axes.set(title=f"Gradient norm and thresholds{seeds}", xlabel="step")
        _scale(axes)
        handles = [Line2D([], [], color=color_of(index), lw=3, label=label) for index, label in enumerate(labels)]
        for kind, (width, dashes) in kinds.items():
            if kind in used:
                handles.append(Line2D([], [], color=_GREY, lw=width, ls=dashes, label=kind))
        drawn.legend(handles=handles, loc="outside lower left", ncols=columns)
        return render(drawn, file_format)


def clipping_chart(run: Run, label: str, file_format: str) -> bytes:
    """Draws one run's gradient norm and, under a per-tensor policy, which layers it clipped when."""
    tensor_steps = TensorLog(run.folder).read()
    with figure(5, 5.0 if tensor_steps else 3.1) as drawn:
        _draw_clipping(drawn, run.metrics, tensor_steps, run.cap, label)
        return render(drawn, file_format)


def replay_chart(replays: Mapping[str, Replay], caption: str, file_format: str) -> bytes:
    """Draws what each policy would have clipped."""
    columns = min(len(replays), 3 if len(replays) > 4 else 2)
    rows = math.ceil(len(replays) / columns)
    height = 4.8 if any(each.tensor_steps for each in replays.values()) else 2.9
    with figure(5 * columns, height * rows + 0.4) as drawn:
        panels = drawn.subfigures(rows, columns, squeeze=False).flat
        for panel, (label, each) in zip(panels, replays.items(), strict=False):
            _draw_clipping(panel, each.metrics, each.tensor_steps, each.cap, label)
        drawn.supxlabel(textwrap.fill(caption, 80 * columns), size=9, color="#666666")
        return render(drawn, file_format)


def _draw_clipping(
    panel: Figure | SubFigure,
    metrics: Sequence[Mapping[str, Any]],
    tensor_steps: Mapping[int, TensorStep],
    cap: float | None,
    label: str,
) -> None:
    axes, *below = panel.subplots(2 if tensor_steps else 1, sharex=True, squeeze=False).flat
    steps = [row for row in metrics if "train/tokens" in row]
    _draw_norms(axes, steps, cap)
    axes.set_title(textwrap.fill(shortened(label), 60))
    if below:
        _draw_layers(below[0], tensor_steps, {row["step"]: global_divisor(row) for row in steps})
    (below or [axes])[0].set_xlabel("step")
    panel.legend(
        *axes.get_legend_handles_labels(), loc="outside lower left", ncols=3, columnspacing=1.2, handlelength=1.6
    )


def _draw_layers(axes: Axes, tensor_steps: Mapping[int, TensorStep], global_divisors: Mapping[int, float]) -> None:
    """Draws a map of layers and steps, colored by the most that any of a layer's gradients was divided by."""
    names = dict.fromkeys(name for row in tensor_steps.values() for name in row.norms)
    layer_of = {name: _layer_of(name) for name in names}
    layers = {layer: index for index, layer in enumerate(dict.fromkeys(layer_of.values()))}
    first = min(tensor_steps)
    last = max(tensor_steps)
    divisors = np.ones((len(layers), last - first + 1))
    for step, row in tensor_steps.items():
        for name, clip_coef in row.clip_coefs.items():
            place = layers[layer_of[name]], step - first
            divisors[place] = max(divisors[place], clip_coef)
        divisors[:, step - first] *= global_divisors.get(step, 1)
    divisors = np.maximum.reduceat(np.nan_to_num(divisors, nan=1, posinf=1), stretch_starts(last - first + 1), axis=1)
    extent = first - 0.5, last + 0.5, len(layers) - 0.5, -0.5
    colors = LogNorm(1, max(2, divisors.max()))
    image = axes.imshow(divisors, "Oranges", colors, aspect="auto", interpolation="nearest", extent=extent)
    shown = [layer for layer in layers if not layer.isdigit() or int(layer) % math.ceil(len(layers) / 8) == 0]
    labels = [f"layer {layer}" if layer.isdigit() else layer for layer in shown]
    axes.set_yticks([layers[layer] for layer in shown], labels, size=7)
    bar = axes.figure.colorbar(image, ax=axes, label="divided by", format="{x:g}", pad=0.02)
    bar.ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if divisors.max() < 100 else (1,)))
    bar.ax.yaxis.set_minor_formatter(NullFormatter())


def _layer_of(tensor: str) -> str:
    """The number of a tensor's layer, or else the name of its outermost module, such as `embed_tokens` or `mtp`."""
    match = _LAYER.match(tensor)
    return match[1] if match else tensor.removeprefix("model.").split(".")[0]


def _draw_norms(axes: Axes, steps: Sequence[Mapping[str, Any]], cap: float | None) -> None:
    """Draws the gradient norm and each step's threshold, which is either the cap or a moving threshold."""

    def column(name: str) -> np.ndarray:
        return np.array([row.get(f"clip/{name}") for row in steps], float)

    x = np.array([row["step"] for row in steps])
    norm = column("max_grad_norm")
    threshold = column("max_norm")
    axes.plot(*thinned(x, norm), color="#333333", linewidth=1, label="norm")
    at_cap = np.array([is_at_cap(row, cap) for row in steps], bool)
    moving = np.where(at_cap, np.nan, threshold)
    mean = np.where(np.isfinite(moving), column("moving_avg_max_grad_norm"), np.nan)
    after = column("max_grad_norm_after_clip") if np.nansum(column("clipped_tensors")) else np.full(len(x), np.nan)
    lines = {
        "cap": (np.where(at_cap, threshold, np.nan), _GREY, ":"),
        "moving threshold": (moving, _BLUE, "--"),
        "its mean": (mean, _BLUE, "-"),
        "after tensors are clipped": (after, "#2e8b57", "-"),
    }
    for label, (values, color, dashes) in lines.items():
        if np.isfinite(values).any():
            axes.plot(*thinned(x, values), color=color, linewidth=1.2, linestyle=dashes, label=label)
    if len(x):
        axes.fill_between(*envelope(x, mean, np.maximum(mean, moving)), color=_BLUE, alpha=0.15, linewidth=0)

    marked = np.where(np.isfinite(norm), norm, max(filter(math.isfinite, norm), default=1.0))
    marks = {
        ("capped", "o", _GREY): [was_capped(row, cap) for row in steps],
        ("caught", "o", "#e8890c"): [was_caught(row, cap) for row in steps],
        ("dropped", "X", "#c62828"): list(map(was_dropped, steps)),
    }
    for (name, marker, color), flags in marks.items():
        if any(flags):
            size = 4.5 if len(x) < 100 else 2
            axes.plot(*thinned(x[flags], marked[flags]), marker, color=color, markersize=size, label=name)
    _scale(axes)


def _scale(axes: Axes) -> None:
    """Makes the axis logarithmic if what has been drawn spans a wide range."""
    positive = [value for line in axes.lines for value in np.asarray(line.get_ydata()) if value > 0]
    if positive and max(positive) > 8 * min(positive):
        axes.set_yscale("log")
        if max(positive) < 1000 * min(positive):
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.25)

"""Shows where a step's time went: as a chart, and as a trace for Perfetto."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.colors import to_rgb
from matplotlib.patches import Patch

from framework.layout.placement import Placement
from framework.reports.drawing import figure, render
from framework.schedules import Kind
from framework.schedules.spans import NORM, UPDATE, WAIT, Span

_STYLES = {
    Kind.FORWARD: ("forward", "#2f6fb7"),
    Kind.BACKWARD: ("backward", "#c9600a"),
    Kind.INPUT_GRADIENT: ("input gradient", "#b58900"),
    Kind.WEIGHT_GRADIENT: ("weight gradient", "#2e8b57"),
    WAIT: ("waiting for a tensor", "#ececec"),
    NORM: ("norm and update", "#777777"),
    UPDATE: ("norm and update", "#777777"),
}
_WIDTH_INCHES = 11
_NARROW_INCHES = 0.03


def draw_timeline(spans: Sequence[Span], placement: Placement, title: str, file_format: str) -> bytes:
    """Draws spans with one row per rank. A number is a microbatch, and a rank's later stages are paler."""
    topology = placement.topology
    ranks = sorted({span.rank for span in spans})
    origin = min(span.start for span in spans)
    duration = max(span.end for span in spans) - origin
    unit, scale = ("seconds", 1.0) if duration >= 1 else ("milliseconds", 1e3)
    with figure(_WIDTH_INCHES, 1.15 + 0.36 * len(ranks)) as drawn:
        axes = drawn.subplots()
        for row, rank in enumerate(ranks):
            stages = topology.stages_of(placement.grid.position(rank).pp_rank)
            bars = []
            colours = []
            for span in (span for span in spans if span.rank == rank):
                start = (span.start - origin) * scale
                width = (span.end - span.start) * scale
                action = span.action
                paleness = 0.55 * stages.index(action.stage) / max(1, len(stages) - 1) if action else 0.0
                bars.append((start, width))
                colours.append(tuple(part + (1 - part) * paleness for part in to_rgb(_style(span)[1])))
                label = str(action.microbatch) if action else ""
                if label and width / scale / duration * _WIDTH_INCHES > 0.075 * len(label):
                    ink = "black" if paleness > 0.25 else "white"
                    axes.text(start + width / 2, row, label, ha="center", va="center", size=7, color=ink)
            # A narrow bar would vanish under its white edges, or when it is snapped to the pixels.
            edges = [0.5 if width / scale / duration * _WIDTH_INCHES > _NARROW_INCHES else 0 for _, width in bars]
            style: dict[str, Any] = {"linewidths": edges, "snap": all(edges)}
            axes.broken_barh(bars, (row - 0.42, 0.84), facecolors=colours, edgecolor="white", **style)
        axes.set_yticks(range(len(ranks)), map(placement.grid.label, ranks))
        axes.set(title=title, xlabel=unit, xlim=(0, duration * scale), ylim=(len(ranks) - 0.5, -0.5))
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)

        seen = set(map(_style, spans))
        styles = [style for style in dict.fromkeys(_STYLES.values()) if style in seen]
        handles = [Patch(color=colour, label=name) for name, colour in styles]
        if topology.stages > topology.ranks:
            handles.append(Patch(color="none", label="paler: a rank's later stage"))
        drawn.legend(handles=handles, loc="outside lower left", ncols=len(handles), handlelength=1)
        return render(drawn, file_format)


def render_trace(steps: Mapping[int, Sequence[Span]], placement: Placement) -> bytes:
    """Returns spans in Chrome's Trace Event format, with a process for each rank."""
    origin = min(span.start for spans in steps.values() for span in spans)
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": placement.grid.label(rank)}}
        for rank in placement.grid.ranks
    ]
    for step, spans in steps.items():
        for span in spans:
            start, end = (round((time - origin) * 1e6) for time in (span.start, span.end))
            details = {"stage": span.action.stage, "microbatch": span.action.microbatch} if span.action else {}
            place = {"pid": span.rank + 1, "tid": span.rank + 1, "ts": start, "dur": end - start}
            events.append(
                {"ph": "X", "name": span.name, "cat": _style(span)[0], **place, "args": {"step": step, **details}}
            )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode()


def _style(span: Span) -> tuple[str, str]:
    """Returns a span's legend label and color."""
    return _STYLES[span.action.kind if span.action else span.name]

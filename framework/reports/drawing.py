"""The matplotlib style that all charts share."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from framework.reports.outputs import SIGNATURE
from framework.system.terminal import printable

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A $ in a run's name is a dollar sign.
    "text.usetex": False,
    "svg.fonttype": "none",  # The browser has fonts for more scripts than matplotlib has.
    "font.size": 9,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.formatter.use_mathtext": False,
    "legend.frameon": False,
}


@contextmanager
def figure(width: float, height: float) -> Iterator[Figure]:
    """Yields a figure in that style, of a size in inches. Draw and `render` it inside the block."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure(figsize=(width, height), layout="constrained", facecolor="white")


def color_of(index: int) -> Any:
    return matplotlib.colormaps["tab10"](index % 10)


def legend_shape(labels: Sequence[str]) -> tuple[int, float]:
    """The columns and the height of a legend under a figure of full width."""
    columns = max(1, min(4, 130 // (max(map(len, labels)) + 8)))
    return columns, 0.19 * math.ceil(len(labels) / columns)


def shortened(label: str) -> str:
    return printable(label if len(label) <= 110 else f"{label[:54]}…{label[-54:]}")


def render(drawn: Figure, file_format: str) -> bytes:
    buffer = io.BytesIO()
    drawn.savefig(buffer, format=file_format, dpi=130, metadata={"Creator": SIGNATURE})
    return buffer.getvalue()

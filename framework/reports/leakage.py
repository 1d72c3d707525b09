"""Draws the chart of `horseshoe audit`."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.ticker import PercentFormatter

from framework.reports.drawing import figure, render
from framework.reports.outputs import write_output

_PANELS = {"Text, at the first cut": ("probe", "lookup"), "Answers, at the last cut": ("gradient", "prediction")}


def draw_leakage(
    shares: Mapping[tuple[int, int], Mapping[str, float]],
    control: Mapping[str, float],
    names: Mapping[str, str],
    file: Path,
) -> None:
    """Draws the fraction of tokens that each attack recovers. `shares` is keyed by the edge's first and last layers."""
    cuts = [f"{first} + {last}" for first, last in shares]
    with figure(9, 3.6) as drawn:
        for axes, (title, attacks) in zip(drawn.subplots(1, 2, sharey=True), _PANELS.items(), strict=True):
            for attack in attacks:
                recovered = [found[attack] for found in shares.values()]
                axes.plot(cuts, recovered, "o-", label=names[attack].partition(", ")[2])
            axes.axhline(control[attacks[0]], color="grey", linestyle=":", label="the most frequent token")
            axes.set(title=title, xlabel="the edge's first + last layers", ylim=(-0.03, 1.03))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.legend(loc="best")
        drawn.supylabel("tokens recovered, at least", size="medium")
        write_output(file, render(drawn, file.suffix.removeprefix(".")))

"""Tables for the terminal."""

import re
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from framework.layout.grid import RankBlock
from framework.layout.placement import Placement
from framework.system.terminal import printable

_NUMBER = re.compile(r"-|[-+]?\d[\d,.e+-]*( ?[A-Za-z%]{1,3})?")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Builds a table in which columns of numbers are right-aligned."""
    rows = list(rows)
    built = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        is_numeric = all(_NUMBER.fullmatch(row[index]) for row in rows)
        built.add_column(Text(printable(name)), justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        built.add_row(*(Text(printable(cell)) for cell in row))
    return built


def placement_table(placement: Placement, more: Mapping[str, Sequence[str]]) -> Table:
    """Builds the table of what each pipeline rank holds. `more` has further columns."""
    grid = placement.grid
    if len(grid.ranks) > len(grid.blocks):
        more = {"split": [_split(block) for block in grid.blocks], **more}
    rows = []
    for pp_rank, block in enumerate(grid.blocks):
        ranks = f"{block.first}-{block.ranks[-1]}" if len(block.ranks) > 1 else str(block.first)
        if grid.has_link:
            ranks += f" ({grid.site(block.first)})"
        stages = " | ".join(map(str, placement.stages_of(pp_rank).values()))
        further = [column[pp_rank] for column in more.values()]
        rows.append([ranks, stages, amount(placement.parameters(pp_rank)), *further])
    return table(["rank", "holds", "parameters", *more], rows)


def _split(block: RankBlock) -> str:
    sizes = {"dp": block.dp, "ep": block.ep, "cp": block.cp, "tp": block.tp}
    parts = [f"{kind} {size}" for kind, size in sizes.items() if size > 1]
    if block.shards > 1:
        parts.append(f"{block.shards} shards")
    return ", ".join(parts) or "none"


def number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def amount(value: float, unit: str = "") -> str:
    """Formats a quantity with a prefix, such as 135 M or 1.25 GB."""
    for factor, prefix in (1e12, "T"), (1e9, "G" if unit else "B"), (1e6, "M"), (1e3, "k"):
        if value >= 0.9995 * factor:
            return f"{value / factor:.3g} {prefix}{unit}"
    return f"{value:.0f} {unit}".strip()


def duration(seconds: float) -> str:
    """Formats a time in the largest unit of which it has two, such as 90 s or 2.5 h."""
    for factor, unit in (86400, "days"), (3600, "h"), (60, "min"):
        if seconds >= 2 * factor:
            return f"{seconds / factor:,.1f} {unit}"
    return f"{seconds:.3g} s"

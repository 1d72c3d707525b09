"""Warns of the columns that a layout leaves unused, where they look as if they bear on what is learned."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from framework.data.formats.detection import Layout
from framework.data.formats.values import as_number
from framework.data.sources.columns import normalized, role_of

_BEARING_ROLES = "system", "input", "history", "tools", "input_ids", "chosen"
_BEARING_NAMES = {"reasoning", "reasoning_content", "thinking", "tool_calls"}
_BEARING_NAMES |= {"position_ids", "seq_lengths"}  # of packed samples
_TURN_WEIGHTS = "weights", "loss_weights"


def remarks_on(unused: Sequence[str], fields: Mapping[str, Any], layout: Layout) -> Iterator[str]:
    for name in unused:
        role = role_of(name)
        if role == "mask" or normalized(name) in _TURN_WEIGHTS:
            yield f"The column {name!r} is not applied. To leave a turn out, give its message loss: false."
        elif (role in _BEARING_ROLES or normalized(name) in _BEARING_NAMES) and as_number(fields[name]) is None:
            yield f"The column {name!r} is not used: the layout is {layout}."
    if list(layout.columns) == ["input_ids"] and unused:
        yield "All tokens are learned, since no column is named 'labels' or 'loss_mask'."

"""Turns a preference record into a pair of samples: a chosen and a rejected one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from framework.data.formats.values import as_list
from framework.data.rendering.renderer import Rendered
from framework.data.samples import Sample, SampleGroup
from framework.data.sources.records import Dropped


def both_sides(values: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns a record's values, by role, as they are and with its answers swapped."""
    if values.get("rejected") in (None, "", [], {}):
        raise Dropped("no rejected answer")
    if "messages" in values and as_list(values["messages"], "messages") == values["chosen"]:  # a copy for SFT
        values = {role: value for role, value in values.items() if role != "messages"}
    return [values, {**values, "chosen": values["rejected"], "rejected": values["chosen"]}]


def side_by_side(chosen: Rendered, rejected: Rendered) -> Rendered:
    """Joins the two renderings into one with two passages."""
    if len(chosen.passages) > 1 or len(rejected.passages) > 1:
        raise Dropped("an answer of several turns, of which the template rewrites the earlier ones")
    chosen.passages += rejected.passages
    chosen.notes |= rejected.notes
    chosen.stop_tokens |= rejected.stop_tokens
    chosen.replacements = [*chosen.replacements, *rejected.replacements]
    return chosen


def to_pair(sides: Sequence[Sample], are_documents: bool, notes: set[str]) -> SampleGroup:
    """Joins the two samples that are left after truncation. The common start of two plain texts is their prompt."""
    if len(sides) < 2:
        raise Dropped("an answer that is too long, or that starts too late")
    chosen, rejected = sides
    if np.array_equal(chosen.tokens, rejected.tokens):
        raise Dropped("two answers that are the same as far as they are read")
    shorter = min(len(side.tokens) for side in sides)
    shared = int(np.append(chosen.tokens[:shorter] != rejected.tokens[:shorter], True).argmax())
    if are_documents:
        for side in sides:
            side.mask[: min(shared, shorter - 1)] = False
    elif shared < max(side.mask.argmax() for side in sides):
        notes.add("two answers that follow different prompts")
    return SampleGroup.of(sides)

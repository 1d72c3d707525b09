"""Reads a record that is tokenized already: `input_ids`, with `labels` or a mask."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from framework.data.formats.values import as_list
from framework.data.samples import IGNORED, Sample
from framework.data.sources.records import MAX_RECORD_CHARACTERS, BadRecord, UnsupportedContent


def to_sample(values: Mapping[str, Any], vocab_size: int) -> Sample:
    """Builds a sample without padding. A token is supervised if the labels and every mask say so."""
    if values.get("media"):
        raise UnsupportedContent
    tokens = _integers(values["input_ids"], "input_ids")
    outside = tokens[(tokens < 0) | (tokens >= vocab_size)]
    if len(outside):
        raise BadRecord(
            f"has the token id {outside[0]}, and this model's tokenizer has {vocab_size:,} tokens. Tokenize the "
            "data with that tokenizer"
        )
    mask = np.ones(len(tokens), bool)
    for given in values.get("mask", ()):
        mask &= _flags(given, "loss mask", len(tokens))
    kept = np.ones(len(tokens), bool)
    if values.get("attention_mask") is not None:
        kept = _flags(values["attention_mask"], "attention_mask", len(tokens))
    if "label" in values:
        mask &= _labeled(tokens, np.where(kept, _integers(values["label"], "labels", len(tokens)), IGNORED))
    mask = mask[kept]
    mask[:1] = False
    return Sample(tokens[kept].astype(np.int32), mask)


def _labeled(tokens: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns which tokens have a label. Each label is its own token, as in `transformers`, or each is the next."""
    for aligned in labels, np.append(IGNORED, labels[:-1]):
        if ((aligned == tokens) | (aligned == IGNORED)).all() and (aligned is labels or (aligned != IGNORED).any()):
            return aligned != IGNORED
    position = np.flatnonzero((labels != tokens) & (labels != IGNORED))[0]
    raise BadRecord(
        f"has the label {labels[position]} for the token {tokens[position]} at position {position}. A label must "
        f"be its token's id, or {IGNORED}"
    )


def _flags(value: Any, what: str, length: int) -> np.ndarray:
    numbers = _integers(value, what, length)
    if not np.isin(numbers, (0, 1)).all():
        raise BadRecord(f"has {numbers[(numbers < 0) | (numbers > 1)][0]} in its {what}, which takes only 0 and 1")
    return numbers.astype(bool)


def _integers(value: Any, what: str, length: int | None = None) -> np.ndarray:
    items = as_list(value, what)
    if len(items) > MAX_RECORD_CHARACTERS:
        raise BadRecord(f"is over the limit of {MAX_RECORD_CHARACTERS:,} tokens for one record. Split it")
    if length is not None and len(items) != length:
        raise BadRecord(f"has {length:,} input_ids, but {len(items):,} values in its {what}")
    for item in items:
        if not isinstance(item, int | float) or not abs(item) < 2**31 or item != int(item):
            raise BadRecord(f"has {item!r:.40} in its {what}, which must be a flat list of whole numbers")
    return np.array(items, np.int64)

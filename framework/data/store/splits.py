"""Derives a run's splits from the tokenized entries: applies `max_samples`, `val_fraction`, weights and names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from framework.config.settings import DataSettings
from framework.data.sources.entries import Entry
from framework.data.store.mixtures import members_by_entry
from framework.data.store.tokenized_samples import TokenizedSamples
from framework.errors import UserError

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


def split_name(split: str) -> str:
    """Names a split for people: `val` is "validation", and `val/math` is "validation (math)"."""
    kind, _, name = split.partition("/")
    return f"{SPLIT_NAMES[kind]} ({name})" if name else SPLIT_NAMES[kind]


def derive_splits(
    tokenized: Mapping[str, TokenizedSamples], entries: Mapping[str, Sequence[Entry]], settings: DataSettings
) -> dict[str, TokenizedSamples]:
    """Returns the splits by name. `entries` has the entry of each file, so an entry may occur several times."""
    splits = {}
    for split, samples in tokenized.items():
        weights = {entry.number: entry.weight or 1.0 for entry in entries[split]}
        if settings.max_samples:
            samples = _limited(samples, weights, settings.max_samples)
        splits[split] = samples
        if split == "train" and settings.val_fraction:
            splits["train"], splits["val"] = _hold_out(samples, settings.val_fraction)
        is_weighted = len(weights) > 1 and any(entry.weight for entry in entries[split])
        if is_weighted:
            splits[split] = replace(splits[split], weights=tuple(weights.values()))
        left = set(np.unique(splits[split].entries).tolist())
        for entry in entries[split]:
            if (is_weighted or entry.name) and entry.number not in left:
                raise UserError(
                    f"No sample is left of {entry.setting}. Check the file, data.max_length, data.max_samples and "
                    "data.val_fraction."
                )
        for name in dict.fromkeys(entry.name for entry in entries[split] if entry.name and split != "train"):
            numbers = [entry.number for entry in entries[split] if entry.name == name]
            splits[f"{split}/{name}"] = samples.select(np.isin(samples.entries, numbers))
    return splits


def _limited(samples: TokenizedSamples, weights: Mapping[int, float], count: int) -> TokenizedSamples:
    """Keeps the first samples of each entry, `count` in all, in proportion to the weights and at least one of each."""
    turns = np.empty(len(samples))
    for number, members in enumerate(members_by_entry(samples.entries, max(weights) + 1)):
        turns[members] = np.arange(len(members)) / weights.get(number, 1.0)
    return samples.select(np.sort(np.argsort(turns, kind="stable")[:count]))


def _hold_out(samples: TokenizedSamples, fraction: float) -> tuple[TokenizedSamples, TokenizedSamples]:
    """Splits off validation samples. The choice ignores the run's seed, so that runs of different seeds compare."""
    groups = np.unique(samples.index["group"])
    count = max(1, round(fraction * len(groups)))
    if count >= len(groups):
        raise UserError(f"data.val_fraction={fraction} leaves none of the {len(samples)} samples to train on.")
    held = np.isin(samples.index["group"], groups[np.random.default_rng(0).permutation(len(groups))[:count]])
    return samples.select(~held), samples.select(held)

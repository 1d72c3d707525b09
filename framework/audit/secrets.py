"""Measures how many planted secrets a cloud reads whole, with pseudonyms and without."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from framework.audit.attacks import TextProbe
from framework.audit.link_simulator import LinkSimulator
from framework.audit.planting import Planted, Planter, Secret, closing_tokens
from framework.config.settings import Settings
from framework.data.dataset import Dataset
from framework.data.samples import Sample
from framework.data.store.batches import Batches
from framework.data.store.packing import pack
from framework.data.store.prefix_tree import PrefixTree
from framework.model.hf.tokenizer import Tokenizer

_SAMPLES_AT_ONCE = 24
_SURVEYED = 64


@dataclass(frozen=True)
class PlantedData:
    """A run's samples, with a secret in each: one side of the comparison."""

    attacked: list[Planted]
    train: list[Sample]
    """The samples of the first steps, in their order."""
    val: list[Sample]

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        settings: Settings,
        tokenizer: Tokenizer,
        secrets: Sequence[Secret],
        held_out: Sequence[Secret],
        steps: int,
        val_samples: int,
    ) -> "PlantedData":
        """Plants `secrets` in training samples, and the `held_out` secrets in validation samples."""
        train = dataset.splits["train"]
        size = settings.trainer.batch_size
        if dataset.pseudonymizer:
            dataset.pseudonymizer.prepare(secret.sentence for secret in (*secrets, *held_out))
        treat = dataset.pseudonymizer.replace if dataset.pseudonymizer else str
        planter = Planter(tokenizer, treat, closing_tokens(itertools.islice(train, _SURVEYED)))
        batches = Batches(train, size, settings.seed, settings.data.shuffle, (), len(tokenizer))
        in_order = (sample for step in itertools.count(1) for sample in batches[step])
        planted = planter.plant(itertools.islice(in_order, max(len(secrets), steps * size)), secrets)
        val = planter.plant(itertools.islice(dataset.splits.get("val", ()), val_samples), held_out)
        return cls(planted[: len(secrets)], [each.sample for each in planted[: steps * size]], [e.sample for e in val])


def read_secrets(
    simulator: LinkSimulator, probe: TextProbe, layers: int, planted: Sequence[Planted], tokenizer: Tokenizer
) -> list[str]:
    """Returns what the probe reads at each secret's place, behind an edge with `layers` first layers."""
    texts = []
    for start in range(0, len(planted), _SAMPLES_AT_ONCE):
        some = planted[start : start + _SAMPLES_AT_ONCE]
        # What follows a token has no effect on its hidden state.
        packs = [
            pack(PrefixTree([Sample(each.sample.tokens[: each.place.stop], each.sample.mask[: each.place.stop])]), 1)
            for each in some
        ]
        hidden = [states[each.place] for states, each in zip(simulator.first_cut(packs, layers), some, strict=True)]
        guesses = probe.guess(torch.cat(hidden)).split(list(map(len, hidden)))
        texts += [tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False) for tokens in guesses]
    return texts


def count_whole(planted: Sequence[Planted], texts: Sequence[str]) -> dict[str, dict[str, int]]:
    """For each kind: how many secrets were planted, how many are read exactly, and how many stand-ins are."""
    counts: dict[str, Counter[str]] = {each.secret.kind: Counter() for each in planted}
    for (_, _, secret, sent), text in zip(planted, texts, strict=True):
        is_stand_in = sent != secret.text and sent in text
        counts[secret.kind].update(planted=1, secrets=int(secret.text in text), stand_ins=int(is_stand_in))
    return {kind: dict(each) for kind, each in counts.items()}

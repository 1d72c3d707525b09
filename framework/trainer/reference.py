"""The starting model's log-probabilities of a run's samples, which stand in for a reference model."""

import contextlib
import hashlib
import itertools
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from framework.config.settings import QLora
from framework.data.dataset import Dataset
from framework.data.samples import Sample, SampleGroup
from framework.data.store.batches import Batches
from framework.errors import UserError
from framework.model.spec.architecture import TRAINING_ONLY
from framework.objectives.base import REFERENCE_LOG_PROBS
from framework.protocol.job import Interruption, InterruptionCheck
from framework.system import backlog
from framework.system.terminal import console, print_warning, short_path
from framework.trainer.job import Job
from framework.trainer.step import TrainingStep

_FILE = "reference.safetensors"
_SAMPLES_AT_ONCE = 4096
_SAVE_EVERY_S = 60.0
_HASHED_IF_SET = (
    *("gated_attention", "linear_attention", "value_layernorm", "global_attention", "has_layer_scalars"),
    *("moe_normalizes_branches", "final_logit_softcapping", "transformers", "config_hash"),
)
"""Stored log-probabilities are found by the model's hash, which a field that it does not use must not change."""


class Reference:
    """Computes them before training, keeps them in the run folder, and adds them to samples as a field.

    A sample is known by a hash of its tokens, its mask and the model. So whatever a resumed run has in common with
    its past is never computed again. If the objective needs no reference model, this does nothing.
    """

    def __init__(self, step: TrainingStep) -> None:
        job = step.job
        self._step = step
        self._is_needed = job.objective.needs_reference
        self._model = _model_id(job)
        self._known: dict[int, float] = {}
        self.seconds = 0.0
        """What `complete` has spent on computing."""
        for folder in job.resume.origin, job.folder:
            if folder and self._is_needed:
                self._known |= _read(folder.path / _FILE)

    def added_to(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        if not self._is_needed:
            return samples
        return [SampleGroup.of([self._with_field(member) for member in group.sequences]) for group in samples]

    def complete(
        self, dataset: Dataset, batches: Batches, steps: range, interruption: InterruptionCheck
    ) -> Interruption | None:
        """Computes what these training steps and the held-out splits lack. An interruption keeps what is done."""
        if not self._is_needed:
            return None

        def needed() -> Iterator[Sample]:
            for split in "val", "test":
                yield from dataset.splits.get(split, ())
            for step in steps:
                yield from batches[step]

        interrupted = None
        if total := sum(1 for _ in self._unknown(needed())):
            started = time.perf_counter()
            interrupted = self._compute(self._unknown(needed()), total, interruption)
            self.seconds = time.perf_counter() - started
        self._save()
        return interrupted

    def _with_field(self, sample: Sample) -> Sample:
        if (log_prob := self._known.get(self._key(sample))) is None:
            raise UserError(
                "The reference model has scored only the samples that the run trains on or holds out. To evaluate on "
                "all the training data, also give it as a named set in data.val_path."
            )
        return replace(sample, fields={**sample.fields, REFERENCE_LOG_PROBS: log_prob})

    def _unknown(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        seen = set(self._known)
        for sequence in (sequence for sample in samples for sequence in sample.sequences):
            if (key := self._key(sequence)) not in seen:
                seen.add(key)
                yield sequence

    def _compute(self, samples: Iterator[Sample], total: int, interruption: InterruptionCheck) -> Interruption | None:
        console().print(f"Reference  scoring {total:,} answers with the starting model")
        done = 0
        saved_at = time.monotonic()
        while some := list(itertools.islice(samples, _SAMPLES_AT_ONCE)):
            for numbers in self._step.planner.rounds(np.array([len(sample.tokens) for sample in some])):
                if interrupted := interruption():
                    return interrupted
                batch = [some[number] for number in numbers]
                for sample, log_probs in zip(batch, self._step.log_probs(batch, reference=True), strict=True):
                    # Summed from left to right, as in the objective, so that an unchanged model has a reward of 0.
                    self._known[self._key(sample)] = float(log_probs.cumsum()[-1])
                done += len(batch)
                if time.monotonic() - saved_at > _SAVE_EVERY_S:
                    console().print(f"Reference  {done:,} of {total:,}")
                    self._save()
                    saved_at = time.monotonic()
        return None

    def _key(self, sample: Sample) -> int:
        content = self._model + sample.tokens.astype("<i4").tobytes() + sample.mask.tobytes()
        return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)

    def _save(self) -> None:
        keys = np.array(list(self._known), np.int64)
        log_probs = np.array(list(self._known.values()), np.float64)
        tensors = {"samples": keys, "log_probs": log_probs, "sha256": _checksum(keys, log_probs)}
        backlog.write(self._step.job.folder.path / _FILE, safetensors.numpy.save(tensors))


def _model_id(job: Job) -> bytes:
    """A hash of all that decides what the starting model computes."""
    source = job.ranks.source
    shape = {key: value for key, value in source.architecture.to_dict().items() if key not in TRAINING_ONLY}
    shape = {key: value for key, value in shape.items() if value or key not in _HASHED_IF_SET}
    described = job.starting_weights, shape, source.adaptation.added_ids, isinstance(job.settings.peft, QLora)
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).digest()


def _read(file: Path) -> dict[int, float]:
    if (content := backlog.read(file)) is None:
        return {}
    with contextlib.suppress(SafetensorError, KeyError):
        stored = safetensors.numpy.load(content)
        if np.array_equal(stored["sha256"], _checksum(stored["samples"], stored["log_probs"])):
            return dict(zip(stored["samples"].tolist(), stored["log_probs"].tolist(), strict=True))
    print_warning(f"{short_path(file)} is damaged, and is computed again.")
    return {}


def _checksum(keys: np.ndarray, log_probs: np.ndarray) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(keys.tobytes() + log_probs.tobytes()).digest(), np.uint8)

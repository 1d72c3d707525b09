"""The starting model's log-probabilities of a run's samples, which stand in for a reference model."""

import contextlib
import hashlib
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from framework.config.settings import QLora
from framework.data.samples import Sample
from framework.data.store.batches import Batches, Packed
from framework.errors import UserError
from framework.model.spec.architecture import TRAINING_ONLY
from framework.protocol.job import Interruption, InterruptionCheck
from framework.system import backlog
from framework.system.terminal import console, print_warning, short_path
from framework.trainer.engine import Engine
from framework.trainer.job import Job
from framework.trainer.step_planner import StepPlanner

_FILE = "reference.safetensors"
_SAMPLES_AT_ONCE, _SAVE_EVERY_S = 4096, 60.0


class Reference:
    """Works them out in one pass through the pipeline, keeps them in the run folder, and looks them up for a batch.

    A sample is known by a hash of its tokens, its mask and the model. So whatever a resumed run has in common with
    its past is never computed again. If the objective needs no reference, this does nothing.
    """

    def __init__(self, job: Job, engine: Engine, planner: StepPlanner) -> None:
        self._job, self._engine, self._planner = job, engine, planner
        self._is_needed, self._model = job.objective.needs_reference, _model_id(job)
        self._known: dict[int, float] = {}
        self.seconds = 0.0
        """What `complete` has spent on computing."""
        for folder in filter(None, (job.resume.origin, job.folder)) if self._is_needed else ():
            self._known |= _read(folder.path / _FILE)

    def of(self, packed: Packed) -> np.ndarray | None:
        """One for each sample of the pack. A dummy's is 0."""
        if not self._is_needed:
            return None
        samples = itertools.chain(*packed.samples)
        try:
            return np.array([self._known[self._key(sample)] if sample.mask.any() else 0.0 for sample in samples])
        except KeyError:
            raise UserError(
                "The reference is known only for the samples that the run trains on or holds out. To evaluate on all "
                "the training data, also give it as a named set in data.val_path."
            ) from None

    def complete(
        self,
        batches: Batches,
        steps: range,
        starting_weights: Callable[[], contextlib.AbstractContextManager[None]],
        interruption: InterruptionCheck,
    ) -> Interruption | None:
        """Computes what these training steps and the held-out splits lack. An interruption keeps what is done."""
        if not self._is_needed:
            return None
        splits = self._job.dataset.splits

        def needed() -> Iterator[Sample]:
            held_out = (splits[name] for name in ("val", "test") if name in splits)
            return itertools.chain(*held_out, itertools.chain.from_iterable(batches[step] for step in steps))

        interrupted = None
        if total := sum(1 for _ in self._unknown(needed())):
            with starting_weights():
                started = time.perf_counter()
                interrupted = self._compute(self._unknown(needed()), total, interruption)
                self.seconds = time.perf_counter() - started
        self._save()
        return interrupted

    def _unknown(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        seen = set(self._known)
        for sequence in (sequence for sample in samples for sequence in sample.sequences):
            if (key := self._key(sequence)) not in seen:
                seen.add(key)
                yield sequence

    def _compute(self, samples: Iterator[Sample], total: int, interruption: InterruptionCheck) -> Interruption | None:
        console().print(f"Reference  scoring {total:,} answers with the starting model")
        done, saved_at = 0, time.monotonic()
        while some := list(itertools.islice(samples, _SAMPLES_AT_ONCE)):
            for packed, count in self._planner.evaluation_rounds(some, np.array([len(each.tokens) for each in some])):
                if interrupted := interruption():
                    return interrupted
                for microbatch, log_probs in self._engine.log_probs(packed):
                    self._known |= zip(map(self._key, packed.samples[microbatch]), log_probs, strict=True)
                done += count
                if time.monotonic() - saved_at > _SAVE_EVERY_S:
                    console().print(f"Reference  {done:,} of {total:,}")
                    self._save()
                    saved_at = time.monotonic()
        return None

    def _key(self, sample: Sample) -> int:
        content = self._model + sample.tokens.astype("<i4").tobytes() + sample.mask.tobytes()
        return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)

    def _save(self) -> None:
        keys, log_probs = np.array(list(self._known), np.int64), np.array(list(self._known.values()), np.float64)
        tensors = {"samples": keys, "log_probs": log_probs, "sha256": _checksum(keys, log_probs)}
        backlog.write(self._job.folder.path / _FILE, safetensors.numpy.save(tensors))


def _model_id(job: Job) -> bytes:
    """A hash of all that decides what the starting model computes."""
    source = job.ranks.source
    shape = {key: value for key, value in asdict(source.architecture).items() if key not in TRAINING_ONLY}
    described = job.starting_weights, shape, source.adaptation.added_ids, isinstance(job.settings.peft, QLora)
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).digest()


def _read(file: Path) -> dict[int, float]:
    if (content := backlog.read(file)) is None:
        return {}
    with contextlib.suppress(SafetensorError, KeyError):
        stored = safetensors.numpy.load(content)
        if np.array_equal(stored["sha256"], _checksum(stored["samples"], stored["log_probs"])):
            return dict(zip(stored["samples"].tolist(), stored["log_probs"].tolist(), strict=True))
    print_warning(f"{short_path(file)} is damaged, and is worked out again.")
    return {}


def _checksum(keys: np.ndarray, log_probs: np.ndarray) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(keys.tobytes() + log_probs.tobytes()).digest(), np.uint8)

"""Generates answers through the pipeline, a token a round for all the samples under way."""

import bisect
import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from framework.config.settings import Sampling
from framework.data.samples import Answer
from framework.errors import UserError
from framework.model.nn.kv_cache import SharedPrefix
from framework.model.spec.blocks import all_blocks
from framework.model.spec.sharing import Sharing, sharing_of
from framework.protocol.commands import CacheSize
from framework.trainer.engine import Engine
from framework.trainer.job import Job

_FIRST_ALLOWANCE = 512
"""The tokens of an answer that a cache has room for, until one gets longer. `max_tokens` may be far more."""
_MOST_SPARE = 4
"""A slot of a cache is at most about so many times as long as its sample needs."""


@dataclass
class _Sample:
    answer: Answer
    room: int
    """The most tokens of its answer."""

    @property
    def length(self) -> int:
        return len(self.answer.prompt) + len(self.answer.tokens)


class _Queue:
    """The samples that wait for a slot. What one has answered so far is part of its prompt."""

    def __init__(self, samples: Mapping[int, _Sample], sharing: Sharing | None) -> None:
        self.prompts = {
            number: np.array([*sample.answer.prompt, *sample.answer.tokens]) for number, sample in samples.items()
        }
        self.waiting = deque(samples)
        self._sharing = sharing
        self._sorted = sorted(samples, key=lambda number: self.prompts[number].tobytes())
        self._places = {number: place for place, number in enumerate(self._sorted)}

    def longest_prefix(self, others: Iterable[int]) -> SharedPrefix | None:
        """The most that the next prompt shares with one of these, which is one of its neighbors in sorted order."""
        if self._sharing is None:
            return None
        number = self.waiting[0]
        places = sorted(map(self._places.__getitem__, others))
        after = bisect.bisect(places, self._places[number])
        neighbors = [self._sorted[place] for place in places[max(0, after - 1) : after + 1]]
        shared = ((self._sharing.shared_tokens(self.prompts[each], self.prompts[number]), each) for each in neighbors)
        tokens, source = max(shared, default=(0, 0))
        return SharedPrefix(number, source, tokens) if tokens else None


class Generator:
    """Batches continuously: a sample leaves its replica's batch at its end, and a waiting prompt takes the place."""

    def __init__(self, job: Job, engine: Engine, step: int, microbatch_tokens: int) -> None:
        self._engine = engine
        self._step = step
        self._microbatch_tokens = microbatch_tokens
        self._model = job.ranks.source.architecture
        self._replicas = job.ranks.placement.grid.replicas
        index = job.ranks.source.param_index
        self._length_limits = {limit for block in all_blocks(self._model) for limit in block.length_limits}
        self._sharing = sharing_of(index, training=False) if job.settings.trainer.share_prefixes else None
        self._stop_tokens = job.stop_tokens

    def answers(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        batch_size: int,
        sampling: Sampling,
        seed: Sequence[int],
        skip: Collection[int],
    ) -> Iterator[tuple[int, Answer]]:
        """Yields each prompt's number with its answer, as they end. Give the engine no other command meanwhile.

        A draw depends on the seed, the prompt's number and the position, and so on neither the layout nor the batch.
        """
        if empty := [number for number, prompt in enumerate(prompts) if not len(prompt)]:
            raise UserError(f"Prompt {empty[0] + 1} has no tokens.")
        context = self._model.max_sequence_length
        rooms = {n: min(max_tokens, context - len(prompt)) for n, prompt in enumerate(prompts) if n not in skip}
        samples = {number: _Sample(Answer(list(prompts[number])), room) for number, room in rooms.items()}
        yield from ((number, sample.answer) for number, sample in samples.items() if sample.room < 1)
        unfinished = {number: sample for number, sample in samples.items() if sample.room > 0}
        allowance = _FIRST_ALLOWANCE
        while unfinished:
            allowance = max(allowance, _MOST_SPARE * max(len(sample.answer.tokens) for sample in unfinished.values()))
            needs = {number: len(each.answer.prompt) + min(each.room, allowance) for number, each in unfinished.items()}
            longest = _MOST_SPARE * min(needs.values())  # Longer ones wait for a cache of their own.
            group = {number: unfinished[number] for number, tokens in needs.items() if tokens <= longest}
            slots = min(batch_size, math.ceil(len(group) / self._replicas))
            cache = CacheSize(slots, capacity=max(needs[number] for number in group))
            for number in self._in_one_cache(group, cache, sampling, seed):
                yield number, unfinished.pop(number).answer

    def _in_one_cache(
        self, samples: dict[int, _Sample], cache: CacheSize, sampling: Sampling, seed: Sequence[int]
    ) -> Iterator[int]:
        """Extends the answers, and yields the number of each that ends. It stops early if one needs a new cache."""
        queue = _Queue(samples, self._sharing)
        inputs: list[dict[int, list[int]]] = [{} for _ in range(self._replicas)]
        new_cache: CacheSize | None = cache
        needs_new_cache = False
        while (queue.waiting or any(inputs)) and not needs_new_cache:
            prefixes = self._admit(queue, inputs, cache.slots)
            positions = {number: len(samples[number].answer.tokens) for batch in inputs for number in batch}
            uniforms = {number: np.random.default_rng([*seed, number, at]).random() for number, at in positions.items()}
            chosen = self._engine.next_tokens(self._step, inputs, prefixes, new_cache, sampling, uniforms)
            new_cache = None
            for batch in inputs:
                for number in list(batch):
                    sample = samples[number]
                    answer = sample.answer
                    _, token, log_prob, entropy = chosen[number]
                    answer.tokens.append(token)
                    answer.log_probs.append(log_prob)
                    answer.entropies.append(entropy)
                    answer.has_stopped = token in self._stop_tokens
                    if answer.has_stopped or len(answer.tokens) == sample.room:
                        del batch[number]
                        yield number
                    else:
                        batch[number] = [token]
                        needs_new_cache |= sample.length >= cache.capacity or self._outdates_cache(sample.length)

    def _outdates_cache(self, length: int) -> bool:
        """Whether a sample that has just reached this length must be computed anew."""
        return not self._model.decodes or length - 1 in self._length_limits

    def _admit(self, queue: _Queue, inputs: Sequence[dict[int, list[int]]], slots: int) -> list[list[SharedPrefix]]:
        """Moves waiting prompts to the replica with the fewest samples, while it has room. An idle one takes any.

        Returns, for each replica, what those prompts share with its other samples. That is left out of `inputs`.
        """
        prefixes: list[list[SharedPrefix]] = [[] for _ in inputs]
        while queue.waiting:
            replica = min(range(self._replicas), key=lambda replica: len(inputs[replica]))
            batch = inputs[replica]
            if len(batch) == slots:
                break
            prefix = queue.longest_prefix(batch)
            new_tokens = queue.prompts[queue.waiting[0]][prefix.tokens if prefix else 0 :].tolist()
            if batch and sum(map(len, batch.values())) + len(new_tokens) > self._microbatch_tokens:
                break
            batch[queue.waiting.popleft()] = new_tokens
            if prefix:
                prefixes[replica].append(prefix)
        return prefixes

"""Generates answers through the pipeline, a token a round for all the samples under way."""

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from framework.config.settings import Sampling
from framework.errors import UserError
from framework.protocol.commands import CacheSize
from framework.trainer.engine import Engine
from framework.trainer.job import Job

_FIRST_ALLOWANCE = 512
"""The tokens of an answer that a cache has room for, until one gets longer. `max_tokens` may be far more."""
_MOST_SPARE = 4
"""A slot of a cache is at most about so many times as long as its sample needs."""


@dataclass
class _Sample:
    prompt: Sequence[int]
    room: int
    """The most tokens of its answer."""
    answer: list[int] = field(default_factory=list)


class Generator:
    """Batches continuously: a sample leaves its replica's batch at its end, and a waiting prompt takes the place."""

    def __init__(self, job: Job, engine: Engine, step: int, microbatch_tokens: int) -> None:
        self._engine = engine
        self._step = step
        self._microbatch_tokens = microbatch_tokens
        self._model = job.ranks.source.architecture
        self._replicas = job.ranks.placement.grid.replicas
        index = job.ranks.source.param_index
        layers = index.alike(range(self._model.num_layers))
        self._blocks = [block for layer in layers for block in index.costs(layer).blocks]
        self._stop_tokens = job.stop_tokens

    def answers(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        batch_size: int,
        sampling: Sampling,
        seed: int,
        skip: Collection[int],
    ) -> Iterator[tuple[int, list[int]]]:
        """Yields each prompt's number with its answer, as they end. Give the engine no other command meanwhile.

        A draw depends on the seed, the prompt's number and the position, and so on neither the layout nor the batch.
        """
        if empty := [number for number, prompt in enumerate(prompts) if not len(prompt)]:
            raise UserError(f"Prompt {empty[0] + 1} has no tokens.")
        context = self._model.max_sequence_length
        rooms = {n: min(max_tokens, context - len(prompt)) for n, prompt in enumerate(prompts) if n not in skip}
        yield from ((number, []) for number, room in rooms.items() if room < 1)
        unfinished = {number: _Sample(prompts[number], room) for number, room in rooms.items() if room > 0}
        allowance = _FIRST_ALLOWANCE
        while unfinished:
            allowance = max(allowance, _MOST_SPARE * max(len(sample.answer) for sample in unfinished.values()))
            needs = {number: len(each.prompt) + min(each.room, allowance) for number, each in unfinished.items()}
            longest = _MOST_SPARE * min(needs.values())  # Longer ones wait for a cache of their own.
            group = {number: unfinished[number] for number, tokens in needs.items() if tokens <= longest}
            slots = min(batch_size, math.ceil(len(group) / self._replicas))
            cache = CacheSize(slots, capacity=max(needs[number] for number in group))
            for number in self._in_one_cache(group, cache, sampling, seed):
                yield number, unfinished.pop(number).answer

    def _in_one_cache(
        self, samples: dict[int, _Sample], cache: CacheSize, sampling: Sampling, seed: int
    ) -> Iterator[int]:
        """Extends the answers, and yields the number of each that ends. It stops early if one needs a new cache."""
        waiting = deque((number, [*sample.prompt, *sample.answer]) for number, sample in samples.items())
        inputs: list[dict[int, list[int]]] = [{} for _ in range(self._replicas)]
        new_cache: CacheSize | None = cache
        needs_new_cache = False
        while (waiting or any(inputs)) and not needs_new_cache:
            while waiting and (replica := self._with_room(inputs, len(waiting[0][1]), cache.slots)) is not None:
                inputs[replica].update([waiting.popleft()])
            positions = {number: len(samples[number].answer) for batch in inputs for number in batch}
            uniforms = {number: np.random.default_rng([seed, number, at]).random() for number, at in positions.items()}
            chosen = self._engine.next_tokens(self._step, inputs, new_cache, sampling, uniforms)
            new_cache = None
            for batch in inputs:
                for number in list(batch):
                    sample = samples[number]
                    sample.answer.append(chosen[number])
                    if chosen[number] in self._stop_tokens or len(sample.answer) == sample.room:
                        del batch[number]
                        yield number
                    else:
                        batch[number] = [chosen[number]]
                        length = len(sample.prompt) + len(sample.answer)
                        needs_new_cache |= length >= cache.capacity or self._outdates_cache(length)

    def _outdates_cache(self, length: int) -> bool:
        """Whether a sample that has just reached this length must be computed anew.

        A user's layer may need earlier positions of which the cache has nothing.
        """
        return self._model.has_users_layers or any(block.restarts_decoding_at(length) for block in self._blocks)

    def _with_room(self, inputs: Sequence[dict[int, list[int]]], tokens: int, batch_size: int) -> int | None:
        """The replica with the fewest samples, if it can take a prompt in this round. An idle one takes any."""
        replica = min(range(self._replicas), key=lambda replica: len(inputs[replica]))
        own = inputs[replica]
        fits = len(own) < batch_size and sum(map(len, own.values())) + tokens <= self._microbatch_tokens
        return replica if fits or not own else None

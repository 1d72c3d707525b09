"""Generates answers through the pipeline, a token a round for all the samples under way."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from framework.errors import UserError
from framework.protocol.commands import CacheSize
from framework.settings import Sampling
from framework.trainer.engine import Engine
from framework.trainer.job import Job

_MOST_UNEVEN = 4
"""A slot of the cache is at most so many times as long as its sample may become."""


class Generator:
    """Batches continuously: a sample leaves its replica's batch at its end, and a waiting prompt takes the place."""

    def __init__(self, job: Job, engine: Engine, step: int, microbatch_tokens: int) -> None:
        self._engine, self._step, self._microbatch_tokens = engine, step, microbatch_tokens
        self._model, self._replicas = job.ranks.source.architecture, job.ranks.placement.grid.replicas
        self._stop_tokens = job.stop_tokens

    def answers(
        self, prompts: Sequence[Sequence[int]], max_tokens: int, batch_size: int, sampling: Sampling, seed: int
    ) -> Iterator[tuple[int, list[int]]]:
        """Yields each prompt's number with its answer, as they end. Give the engine no other command meanwhile.

        A draw depends on the seed, the prompt's number and the position, and so on neither the layout nor the batch.
        """
        if empty := [number for number, prompt in enumerate(prompts) if not len(prompt)]:
            raise UserError(f"Prompt {empty[0] + 1} has no tokens to go on from.")
        rooms = [min(max_tokens, self._model.max_sequence_length - len(prompt)) for prompt in prompts]
        yield from ((number, []) for number, room in enumerate(rooms) if room < 1)
        tokens = {number: len(prompts[number]) + room for number, room in enumerate(rooms) if room > 0}
        for group in _similar_in_length(tokens):
            slots = min(batch_size, math.ceil(len(group) / self._replicas))
            cache = CacheSize(slots, capacity=max(tokens[number] for number in group))
            yield from self._answers(prompts, {number: rooms[number] for number in group}, cache, sampling, seed)

    def _answers(
        self, prompts: Sequence[Sequence[int]], rooms: dict[int, int], cache: CacheSize, sampling: Sampling, seed: int
    ) -> Iterator[tuple[int, list[int]]]:
        """Answers the prompts in `rooms`, each with at most so many tokens, in one cache."""
        answers: dict[int, list[int]] = {number: [] for number in rooms}
        # To the ranks a sample is a ticket: its number, plus the count of prompts if it has been started again.
        waiting = deque((number, list(prompts[number])) for number in rooms)
        inputs: list[dict[int, list[int]]] = [{} for _ in range(self._replicas)]
        new_cache: CacheSize | None = cache
        while waiting or any(inputs):
            while waiting and (replica := self._with_room(inputs, len(waiting[0][1]), cache.slots)) is not None:
                inputs[replica].update([waiting.popleft()])
            numbers = {ticket: ticket % len(prompts) for batch in inputs for ticket in batch}
            uniforms = {t: np.random.default_rng([seed, n, len(answers[n])]).random() for t, n in numbers.items()}
            chosen = self._engine.next_tokens(self._step, inputs, new_cache, sampling, uniforms)
            new_cache = None
            for batch in inputs:
                for ticket in list(batch):
                    del batch[ticket]
                    number = numbers[ticket]
                    answer = answers[number]
                    answer.append(chosen[ticket])
                    if answer[-1] in self._stop_tokens or len(answer) == rooms[number]:
                        yield number, answer
                    elif self._outdates_cache(len(prompts[number]) + len(answer)):
                        waiting.appendleft((ticket + len(prompts), [*prompts[number], *answer]))
                    else:
                        batch[ticket] = answer[-1:]

    def _outdates_cache(self, length: int) -> bool:
        """Whether a sample has just outgrown LongRoPE's original context, at which all its keys get other angles."""
        rope = self._model.rope_scaling
        return rope is not None and rope.rope_type == "longrope" and length == rope.original_max_position_embeddings + 1

    def _with_room(self, inputs: Sequence[dict[int, list[int]]], tokens: int, batch_size: int) -> int | None:
        """The replica with the fewest samples, if it can take a prompt in this round. An idle one takes any."""
        replica = min(range(self._replicas), key=lambda replica: len(inputs[replica]))
        own = inputs[replica]
        fits = len(own) < batch_size and sum(map(len, own.values())) + tokens <= self._microbatch_tokens
        return replica if fits or not own else None


def _similar_in_length(tokens: dict[int, int]) -> list[list[int]]:
    """Groups the samples that share a cache, shortest first. Otherwise a long one would lengthen every slot."""
    groups: list[list[int]] = []
    for number in sorted(tokens, key=tokens.__getitem__):
        if not groups or tokens[number] > _MOST_UNEVEN * tokens[groups[-1][0]]:
            groups.append([])
        groups[-1].append(number)
    return [sorted(group) for group in groups]

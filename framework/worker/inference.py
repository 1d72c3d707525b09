"""Answers the commands that make forward passes only."""

import contextlib
from dataclasses import dataclass, field

import torch

from framework.config.settings import Sampling
from framework.distributed.site import Site
from framework.errors import HorseshoeError, LinkError
from framework.model.nn.kv_cache import KVCache
from framework.objectives import Objective
from framework.pipeline.readout import Readout
from framework.pipeline.round import Round
from framework.pipeline.timer import SpanTimer
from framework.protocol import commands
from framework.protocol.messages import Reply
from framework.system.devices import synchronize
from framework.worker.reference_weights import ReferenceWeights
from framework.worker.rounds import RoundRunner


@dataclass
class Inference:
    """Evaluates, scores samples and generates, on one rank."""

    site: Site
    rounds: RoundRunner
    replicas: int
    objective: Objective | None
    """Only a rank with the head has one."""
    reference: ReferenceWeights
    kv_caches: dict[int, KVCache] = field(default_factory=dict)
    """By replica, during generation."""

    def on_evaluate(self, command: commands.Evaluate) -> Reply:
        objective = self.objective and self.objective.for_evaluation()
        return command.reply(
            commands.EvaluationSums(
                {name: float(total) for name, total in each.sums.items()},
                float(each.top_tokens),
                float(each.log_likelihood),
            )
            for each in self._run(Round(command.step, command.forests, command.tensors, objective))
        )

    def on_get_log_probs(self, command: commands.GetLogProbs) -> Reply:
        round = Round(command.step, command.forests, command.tensors, sampling=Sampling(command.temperature))
        with self.reference.in_use() if command.reference else contextlib.nullcontext():
            readouts = self._run(round)
        return command.reply(
            (number, values.tolist()) for each in readouts for number, values in each.log_probs.items()
        )

    def on_generate(self, command: commands.Generate) -> Reply:
        forests = command.forests
        if list(map(len, command.samples)) != [len(forest.lengths) for forest in forests]:
            raise LinkError("A round of generation has other samples than lengths.")
        if any(forest.has_branches for forest in forests):
            raise LinkError("A round of generation has a forest with branches.")
        if {len(forests), len(command.prefixes)} != {self.replicas} or not (command.new_cache or self.kv_caches):
            raise LinkError("A round of generation does not fit the replicas, or continues one that never was.")
        if size := command.new_cache:
            self.kv_caches = {replica: KVCache(*size, self.site.device) for replica in self.rounds.replicas}
        for replica, cache in self.kv_caches.items():
            try:
                cache.begin_pass(command.samples[replica], forests[replica].lengths, command.prefixes[replica])
            except ValueError as error:
                raise LinkError(f"The samples of a round of generation do not fit: {error}.") from None
        try:
            readouts = self._run(Round(command.step, command.forests, command.tensors, sampling=command.sampling))
        except torch.OutOfMemoryError:
            raise HorseshoeError(
                f"{self.site.device} is out of memory, with a cache for {cache.slots} answers of {cache.capacity:,} "
                "tokens. Lower the batch size of the generation."
            ) from None
        return command.reply(
            commands.NextToken(sample, int(token), log_prob, entropy)
            for each in readouts
            for sample, (token, log_prob, entropy) in zip(each.samples, each.chosen.tolist(), strict=True)
        )

    def _run(self, round: Round) -> list[Readout]:
        stages = self.rounds.run(round, None, SpanTimer(self.site.rank, self.site.device), self.kv_caches)
        synchronize(self.site.device)
        return self.rounds.readouts(stages)

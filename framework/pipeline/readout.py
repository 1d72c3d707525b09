"""What the last stage makes of its hidden states: the objective and its gradient, log-probabilities, or next tokens."""

import functools
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from framework.model.nn.head import Head
from framework.model.nn.microbatch import Microbatch
from framework.model.nn.vocab_embedding import VocabEmbedding
from framework.model.spec.architecture import Architecture
from framework.objectives import Objective
from framework.objectives.base import LOSS, summed_terms
from framework.pipeline.round import UNIFORMS, Round
from framework.pipeline.targets import OwnPredictions, Samples
from framework.system.devices import autocast, to_device, to_host


class Readout:
    """Applies the head to each microbatch of a round, and keeps the results.

    Under context parallelism a sample spans ranks. They exchange their tokens' scores, each applies the objective to
    all of them, and the first keeps the results.
    """

    def __init__(self, table: VocabEmbedding, model: Architecture, has_backward: bool, device: torch.device) -> None:
        self._table = table
        self._model = model
        self._has_backward = has_backward
        self._device = device
        zero = functools.partial(torch.zeros, (), dtype=torch.float64, device=device)
        self.sums: defaultdict[str, Tensor] = defaultdict(zero)
        """The objective's loss and metrics, summed over the samples so far."""
        self.mtp_loss = zero()
        self.top_tokens = zero()
        """In an evaluation, how many targets are the most likely token. Rejected answers do not count."""
        self.log_likelihood = zero()
        """The summed log-probability of the same targets."""
        self.log_probs: dict[int, Tensor] = {}
        """In a round without an objective, those of each microbatch's supervised tokens."""
        self.samples: list[int] = []
        self.chosen = torch.empty(0)
        """In generation, what `Head.choose` gives for these `samples`. It is on the host once the device is idle."""

    def __call__(self, hidden: Tensor, round: Round, microbatch: Microbatch) -> tuple[Tensor, Tensor | None]:
        """Returns the row of `hidden` for each prediction, and in training the gradient for those rows."""
        depths = self._model.mtp_num_layers if round.training else 0
        by_depth = [OwnPredictions(microbatch, round.data["targets"], n, self._device) for n in range(1 + depths)]
        indices = np.concatenate([each.rows + depth * microbatch.own_tokens for depth, each in enumerate(by_depth)])
        hidden = hidden.index_select(0, to_device(indices, self._device))
        rows = hidden.detach().split([len(each.rows) for each in by_depth])
        with Head(self._table, self._has_backward) as head:
            if microbatch.kv_cache:
                self._choose(head, rows[0], by_depth[0], round)
                return hidden, None
            gradients = [self._apply_objective(head, rows[0], by_depth[0], round, microbatch)]
            gradients += [self._predict_ahead(head, rows[n], by_depth[n], microbatch, n) for n in range(1, 1 + depths)]
        return hidden, torch.cat([each for each in gradients if each is not None]) if self._has_backward else None

    def _apply_objective(
        self, head: Head, rows: Tensor, predictions: OwnPredictions, round: Round, microbatch: Microbatch
    ) -> Tensor | None:
        objective = round.objective
        from_logits = objective.from_logits if objective and objective.wants_logits else None
        temperature = objective.temperature if objective else round.sampling.temperature or 1.0
        seed = *microbatch.seed, microbatch.cp.rank, 0
        targets = to_device(predictions.targets, self._device)
        score = functools.partial(
            head.score, rows, targets, from_logits=from_logits, seed=seed, temperature=temperature
        )
        if objective is None:
            log_probs = predictions.to_tokens(score().scores)[0]
            if microbatch.cp.rank == 0:
                self.log_probs[round.first] = log_probs
            return None

        samples = Samples(round, predictions, self._device)
        if self._has_backward:
            scores = samples.zeros() if objective.is_linear else samples.gather(score().scores)
            output = score(
                samples.own(_gradient(objective, samples, scores, microbatch.loss_weights.objective)).float()
            )
            scores = samples.gather(output.scores) if objective.is_linear else scores
        else:
            output = score(with_top=True)
            scores = samples.gather(output.scores)

        if output.is_top is not None:
            is_chosen = samples.ids % (2 if objective.takes_pairs else 1) == 0
            counts = samples.own(is_chosen.double())
            self.top_tokens += (output.is_top * counts).sum()
            self.log_likelihood += torch.where(counts > 0, output.scores[0] * counts, 0).sum()
        if samples.count and microbatch.cp.rank == 0:
            with autocast(self._device, None):
                for name, total in summed_terms(objective, samples.tokens(scores)).items():
                    self.sums[name] += total.detach()
        return output.hidden_gradient

    def _predict_ahead(
        self, head: Head, rows: Tensor, predictions: OwnPredictions, microbatch: Microbatch, depth: int
    ) -> Tensor | None:
        """The cross-entropy of one depth of multi-token prediction."""
        weight = microbatch.loss_weights.supervised * self._model.mtp_loss_scaling_factor / self._model.mtp_num_layers
        counts = predictions.from_tokens(rows.new_ones(predictions.tokens, dtype=torch.float64))
        gradient = (-weight * counts).float().expand(2, -1) if self._has_backward else None
        seed = *microbatch.seed, microbatch.cp.rank, depth
        output = head.score(rows, to_device(predictions.targets, self._device), gradient, seed=seed)
        self.mtp_loss -= (output.scores[0] * counts).sum()
        return output.hidden_gradient

    def _choose(self, head: Head, rows: Tensor, predictions: OwnPredictions, round: Round) -> None:
        """Each sample has one prediction, at its end, whose target is the sample's number."""
        uniforms = to_device(round.data[UNIFORMS][predictions.own], self._device)
        self.samples = predictions.targets.tolist()
        self.chosen = to_host(head.choose(rows, round.sampling, uniforms))


def _gradient(objective: Objective, samples: Samples, scores: Tensor, weight: float) -> Tensor:
    """The gradient of `weight` times the summed loss, by the scores."""
    if not samples.count:
        return scores
    with torch.enable_grad(), autocast(scores.device, None):
        leaves = scores.detach().requires_grad_()
        loss = summed_terms(objective, samples.tokens(leaves))[LOSS]
        return weight * torch.autograd.grad(loss, leaves)[0]

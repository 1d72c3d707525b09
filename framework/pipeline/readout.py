"""What the last stage makes of its hidden states: the objective and its gradient, log-probabilities, or next tokens."""

import functools
from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from framework.data.samples import IGNORED
from framework.data.store.packing import count_targets
from framework.model.nn.head import Head
from framework.model.nn.microbatch import Microbatch
from framework.model.nn.vocab_embedding import VocabEmbedding
from framework.model.spec.architecture import Architecture
from framework.objectives import Objective, SupervisedTokens
from framework.objectives.base import LOSS, summed_terms
from framework.pipeline.round import GROUP_IDS, SAMPLE_FIELD, TOKEN_FIELD, UNIFORMS, Round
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
        """In generation, the next token of each of these `samples`. It is on the host once the device is idle."""

    def __call__(self, hidden: Tensor, round: Round, microbatch: Microbatch) -> tuple[Tensor, Tensor | None]:
        """Returns the rows of `hidden` that have a target, and in training the gradient for those rows."""
        depths = self._model.mtp_num_layers if round.training else 0
        targets = round.data["targets"]
        ahead = torch.stack([microbatch.shift_left(targets, n, IGNORED)[microbatch.own] for n in range(1 + depths)])
        supervised = ahead != IGNORED
        hidden = hidden.index_select(0, to_device(supervised.flatten().nonzero().flatten(), self._device))
        rows = hidden.detach().split(supervised.sum(dim=1).tolist())
        wanted = [each[mask] for each, mask in zip(ahead, supervised, strict=True)]
        with Head(self._table, self._has_backward) as head:
            if microbatch.kv_cache:
                self._choose(head, rows[0], wanted[0].tolist(), round, microbatch)
                return hidden, None
            gradients = [self._apply_objective(head, rows[0], wanted[0], round, microbatch)]
            gradients += [self._predict_ahead(head, rows[n], wanted[n], microbatch, n) for n in range(1, 1 + depths)]
        return hidden, torch.cat([each for each in gradients if each is not None]) if self._has_backward else None

    def _apply_objective(
        self, head: Head, rows: Tensor, targets: Tensor, round: Round, microbatch: Microbatch
    ) -> Tensor | None:
        objective = round.objective
        samples = _Samples(round, microbatch, self._device)
        from_logits = objective.from_logits if objective and objective.wants_logits else None
        seed = *microbatch.seed, microbatch.cp.rank, 0
        score = functools.partial(
            head.score, rows, to_device(targets, self._device), from_logits=from_logits, seed=seed
        )
        if objective and self._has_backward:
            scores = samples.zeros() if objective.is_linear else samples.gather(score().scores)
            output = score(samples.own(_gradient(objective, samples, scores, microbatch.loss_weights.objective)))
            scores = samples.gather(output.scores) if objective.is_linear else scores
        else:
            output = score(with_top=objective is not None)
            scores = samples.gather(output.scores)

        if objective and output.is_top is not None:
            is_chosen = samples.own(samples.ids) % (2 if objective.takes_pairs else 1) == 0
            self.top_tokens += (output.is_top & is_chosen).sum()
            self.log_likelihood += torch.where(is_chosen, samples.own(scores[0]), 0).sum()
        if samples.count and microbatch.cp.rank == 0:
            tokens = samples.tokens(scores)
            if objective is None:
                self.log_probs[round.first] = tokens.log_probs
            else:
                with autocast(self._device, None):
                    for name, total in summed_terms(objective, tokens).items():
                        self.sums[name] += total.detach()
        return output.hidden_gradient

    def _predict_ahead(
        self, head: Head, rows: Tensor, targets: Tensor, microbatch: Microbatch, depth: int
    ) -> Tensor | None:
        """The cross-entropy of one depth of multi-token prediction."""
        weight = microbatch.loss_weights.supervised * self._model.mtp_loss_scaling_factor / self._model.mtp_num_layers
        gradient = rows.new_full((2, len(rows)), -weight, dtype=torch.float32) if self._has_backward else None
        seed = *microbatch.seed, microbatch.cp.rank, depth
        output = head.score(rows, to_device(targets, self._device), gradient, seed=seed)
        self.mtp_loss -= output.scores[0].sum(dtype=torch.float64)
        return output.hidden_gradient

    def _choose(self, head: Head, rows: Tensor, numbers: list[int], round: Round, microbatch: Microbatch) -> None:
        """The target at a sample's end is its number."""
        before = int((round.data["targets"][: microbatch.own.start] != IGNORED).sum())
        uniforms = to_device(round.data[UNIFORMS][before : before + len(rows)], self._device)
        self.samples = numbers
        self.chosen = to_host(head.choose(rows, round.sampling, uniforms))


class _Samples:
    """Groups a microbatch's supervised tokens by sample, across the context-parallel ranks. A dummy is no sample."""

    def __init__(self, round: Round, microbatch: Microbatch, device: torch.device) -> None:
        self._cp = microbatch.cp
        targets = round.data["targets"].numpy()
        is_supervised = targets != IGNORED
        counts = count_targets(microbatch.lengths, targets)
        is_sample = counts > 0
        self.count = int(is_sample.sum())
        groups = round.data.get(GROUP_IDS, torch.arange(len(counts))).numpy()[is_sample]
        group_ids = np.cumsum(np.diff(groups, prepend=groups[:1]) != 0)
        ids = np.repeat(np.arange(self.count), counts[is_sample])
        self.ids, self._counts, self._group_ids = (to_device(x, device) for x in (ids, counts[is_sample], group_ids))

        def selected(prefix: str, rows: np.ndarray) -> dict[str, Tensor]:
            return {name: to_device(values.numpy()[rows], device) for name, values in round.fields(prefix).items()}

        self._sample_fields = selected(SAMPLE_FIELD, is_sample)
        self._token_fields = selected(TOKEN_FIELD, is_supervised)
        self._before = int(is_supervised[: microbatch.own.start].sum())
        self._after = int(is_supervised[microbatch.own.stop :].sum())

    def zeros(self) -> Tensor:
        return self.ids.new_zeros(2, len(self.ids), dtype=torch.float64)

    def gather(self, own_scores: Tensor) -> Tensor:
        return self._cp.sum(F.pad(own_scores.double(), (self._before, self._after)))

    def own(self, of_tokens: Tensor) -> Tensor:
        return of_tokens[..., self._before : len(self.ids) - self._after]

    def tokens(self, scores: Tensor) -> SupervisedTokens:
        fields = self._sample_fields, self._token_fields
        return SupervisedTokens(scores[0], self.ids, self._counts, scores[1], self._group_ids, *fields)


def _gradient(objective: Objective, samples: _Samples, scores: Tensor, weight: float) -> Tensor:
    """The gradient of `weight` times the summed loss, by the scores."""
    if not samples.count:
        return scores.float()
    with torch.enable_grad(), autocast(scores.device, None):
        leaves = scores.detach().requires_grad_()
        loss = summed_terms(objective, samples.tokens(leaves))[LOSS]
        return (weight * torch.autograd.grad(loss, leaves)[0]).float()

"""Tries an objective on random numbers before launch, and checks that it is what it declares."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from framework.errors import UserError
from framework.objectives.base import LOSS, REFERENCE_LOG_PROBS, Objective, SupervisedTokens, summed_terms
from framework.objectives.grpo import ADVANTAGE, OLD_LOG_PROBS, REF_LOG_PROBS

_COUNTS = [3, 1, 4, 2, 5, 2]
_NAME = re.compile(r"[\w.-]{1,100}")
_TAKEN_NAMES = {"lr", "tokens", "supervised_tokens", "microbatch_tokens", "replicas", "token_accuracy"}


class TrialSample(NamedTuple):
    """What an objective sees of a sample, apart from what the model gives."""

    tokens: int
    """The number of those that are supervised."""
    group: int
    fields: Mapping[str, Any]
    """A field with a number for each token has them for the supervised ones."""


def trial_samples(objective: Objective, field_names: Sequence[str]) -> list[TrialSample]:
    """Samples to try an objective on before there are real ones."""
    values = torch.rand(len(_COUNTS), generator=torch.Generator().manual_seed(0)).tolist()
    samples = []
    for number, (count, value) in enumerate(zip(_COUNTS, values, strict=True)):
        fields: dict[str, Any] = dict.fromkeys(field_names, value) | {REFERENCE_LOG_PROBS: -3 * value}
        if objective.rollouts:
            fields |= {ADVANTAGE: value - 0.5} | dict.fromkeys((OLD_LOG_PROBS, REF_LOG_PROBS), np.full(count, -value))
        samples.append(TrialSample(count, number // 2 if objective.takes_pairs else number, fields))
    return samples


def try_objective(objective: Objective, samples: Sequence[TrialSample], evaluates: bool = True) -> None:
    """Raises `UserError` for an objective that would fail, or would learn something else under another layout."""
    with _blaming(objective, samples[0].fields):
        _try(objective, samples, is_trained=True)
        if evaluates:
            _try(objective.for_evaluation(), samples, is_trained=False)


def _try(objective: Objective, samples: Sequence[TrialSample], is_trained: bool) -> None:
    random = torch.Generator().manual_seed(0)
    if objective.wants_logits:
        logits = torch.randn(5, 64, generator=random, requires_grad=True)
        if objective.from_logits(logits, torch.arange(5)).shape != (5,):
            raise ValueError("from_logits must return one number for each row of the logits")
    if not objective.denominator([sample.tokens for sample in samples]) > 0:
        raise ValueError("its denominator must be positive")

    whole = _tokens(samples, slice(None))
    sums = summed_terms(objective, whole)
    if LOSS not in sums:
        raise ValueError(f"the mapping that it returns must have {LOSS!r}")
    if refused := [name for name in sums if name in _TAKEN_NAMES or not _NAME.fullmatch(name)]:
        raise ValueError(f"it cannot name a metric {refused[0]!r}")
    cut = sum(sample.group < 2 for sample in samples[:-1] if sample.group < samples[-1].group)
    parts = [
        summed_terms(objective, _tokens(samples, part)) for part in (slice(cut), slice(cut, None)) if samples[part]
    ]
    if unequal := [name for name in sums if not _close(sums[name], torch.stack([part[name] for part in parts]).sum())]:
        raise ValueError(
            f"its {unequal[0]} is no sum over samples, so it would depend on how they are packed. Return terms and "
            "not their mean, and set takes_pairs if a term needs two samples"
        )
    if is_trained and not sums[LOSS].requires_grad:
        raise ValueError("its loss has no gradient")
    zeros = torch.zeros(2, len(whole.values), dtype=torch.float64, requires_grad=True)
    at_zero = replace(whole, log_probs=zeros[0], values=zeros[1])
    if objective.is_linear and not _close(_gradient(objective, whole), _gradient(objective, at_zero)):
        raise ValueError("it sets is_linear, but the gradient of its loss depends on the log-probabilities or values")


def _tokens(samples: Sequence[TrialSample], part: slice) -> SupervisedTokens:
    """Some of the trial's samples. Each has the same random numbers every time."""
    counts = [sample.tokens for sample in samples]
    drawn = torch.rand(2, sum(counts), generator=torch.Generator().manual_seed(0)).double().split(counts, dim=1)
    log_probs, values = 3 * torch.cat(drawn[part], dim=1).requires_grad_()
    own = samples[part]
    sample_fields: dict[str, Tensor] = {}
    token_fields: dict[str, Tensor] = {}
    for name, example in own[0].fields.items():
        fields = token_fields if np.ndim(example) else sample_fields
        fields[name] = torch.from_numpy(np.hstack([sample.fields[name] for sample in own]).astype(np.float64))
    own_counts = torch.tensor(counts[part])
    group_ids = torch.tensor([sample.group - own[0].group for sample in own])
    sample_ids = torch.repeat_interleave(own_counts)
    return SupervisedTokens(-log_probs, sample_ids, own_counts, values, group_ids, sample_fields, token_fields)


def _gradient(objective: Objective, tokens: SupervisedTokens) -> Tensor:
    loss = summed_terms(objective, tokens)[LOSS]
    return torch.cat(torch.autograd.grad(loss, [tokens.log_probs, tokens.values], materialize_grads=True))


def _close(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=1e-5, atol=1e-6, equal_nan=True)


@contextlib.contextmanager
def _blaming(objective: Objective, fields: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It is the user's code.
        reason = str(error)
        if isinstance(error, KeyError):
            names = [name for name in fields if name != REFERENCE_LOG_PROBS]
            reason = (
                f"it lacks the key {error}. The samples have the fields {names}; in a file, name them in data.fields"
            )
        raise UserError(f"The objective {type(objective).__name__} cannot be used: {reason}.") from None

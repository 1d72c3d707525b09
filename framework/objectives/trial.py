"""Tries an objective on random numbers before launch, and checks that it is what it declares."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from framework.errors import UserError
from framework.objectives.base import LOSS, REFERENCE_LOG_PROBS, Objective, SupervisedTokens, summed_terms

_COUNTS = [3, 1, 4, 2, 5, 2]
_NAME = re.compile(r"[\w.-]{1,100}")
_TAKEN_NAMES = {"lr", "tokens", "supervised_tokens", "microbatch_tokens", "replicas", "token_accuracy"}


def try_objective(objective: Objective) -> None:
    """Raises `UserError` for an objective that would fail, or would learn something else under another layout."""
    with _blaming(objective):
        _try(objective, is_trained=True)
        _try(objective.for_evaluation(), is_trained=False)


def _try(objective: Objective, is_trained: bool) -> None:
    random = torch.Generator().manual_seed(0)
    if objective.wants_logits:
        logits = torch.randn(5, 64, generator=random, requires_grad=True)
        if objective.from_logits(logits, torch.arange(5)).shape != (5,):
            raise ValueError("from_logits must return one number for each row of the logits")
    if not objective.denominator(_COUNTS) > 0:
        raise ValueError("its denominator must be positive")

    whole, first, second = (_tokens(samples, objective) for samples in (slice(None), slice(2), slice(2, None)))
    sums = summed_terms(objective, whole)
    if LOSS not in sums:
        raise ValueError(f"the mapping that it returns must have {LOSS!r}")
    if refused := [name for name in sums if name in _TAKEN_NAMES or not _NAME.fullmatch(name)]:
        raise ValueError(f"it cannot name a metric {refused[0]!r}")
    parts = [summed_terms(objective, first), summed_terms(objective, second)]
    if unequal := [name for name in sums if not _close(sums[name], parts[0][name] + parts[1][name])]:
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


def _tokens(samples: slice, objective: Objective) -> SupervisedTokens:
    """Some of the trial's samples. Each has the same random numbers every time."""
    random = torch.Generator().manual_seed(0)
    drawn = torch.rand(2, sum(_COUNTS), generator=random).double().split(_COUNTS, dim=1)
    log_probs, values = 3 * torch.cat(drawn[samples], dim=1).requires_grad_()
    reference = -3 * torch.rand(len(_COUNTS), generator=random).double()[samples]
    counts = torch.tensor(_COUNTS[samples])
    group_ids = torch.arange(len(counts)) // (2 if objective.takes_pairs else 1)
    sample_ids = torch.repeat_interleave(counts)
    return SupervisedTokens(-log_probs, sample_ids, counts, values, group_ids, {REFERENCE_LOG_PROBS: reference})


def _gradient(objective: Objective, tokens: SupervisedTokens) -> Tensor:
    loss = summed_terms(objective, tokens)[LOSS]
    return torch.cat(torch.autograd.grad(loss, [tokens.log_probs, tokens.values], materialize_grads=True))


def _close(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=1e-5, atol=1e-6, equal_nan=True)


@contextlib.contextmanager
def _blaming(objective: Objective) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It is the user's code.
        raise UserError(f"The objective {type(objective).__name__} cannot be used: {error}.") from None

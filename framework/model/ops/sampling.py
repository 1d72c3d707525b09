"""Draws tokens from logits."""

import torch
from torch import Tensor

from framework.config.settings import Sampling


def sample(logits: Tensor, sampling: Sampling, uniforms: Tensor) -> Tensor:
    """Returns for each row the token at the quantile `uniforms` of its distribution.

    As in `transformers`, that distribution takes the temperature first, then `top_k`, and then `top_p`.
    """
    logits = logits.float().nan_to_num()
    if sampling.top_k is None and sampling.top_p == 1:  # Sorting the vocabulary would take most of the time.
        return _at_quantile(_probabilities(logits, sampling.temperature), uniforms).squeeze(1)
    ranked, tokens = logits.sort(dim=1, descending=True, stable=True)
    probabilities = _probabilities(ranked[:, : sampling.top_k], sampling.temperature)
    likelier = probabilities.cumsum(dim=1, dtype=torch.float64) - probabilities
    return tokens.gather(1, _at_quantile(probabilities * (likelier < sampling.top_p), uniforms)).squeeze(1)


def _probabilities(logits: Tensor, temperature: float) -> Tensor:
    return ((logits - logits.amax(dim=1, keepdim=True)) / max(temperature, 1e-30)).softmax(dim=1)


def _at_quantile(weights: Tensor, uniforms: Tensor) -> Tensor:
    cumulative = weights.cumsum(dim=1, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True).clamp_max(
        weights.shape[1] - 1
    )

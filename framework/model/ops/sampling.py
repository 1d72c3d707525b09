"""Draws tokens from logits."""

import torch
from torch import Tensor

from framework.config.settings import Sampling


def sample(logits: Tensor, sampling: Sampling, uniforms: Tensor) -> Tensor:
    """Returns for each row the token at the quantile `uniforms` of its distribution.

    As in `transformers`, that distribution takes the temperature first, then `top_k`, and then `top_p`.
    """
    ranked, tokens = logits.float().nan_to_num().sort(dim=1, descending=True, stable=True)
    probabilities = (ranked[:, : sampling.top_k].double() / sampling.temperature).softmax(dim=1)
    likelier = probabilities.cumsum(dim=1) - probabilities
    cumulative = (probabilities * (likelier < sampling.top_p)).cumsum(dim=1)
    ranks = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:])
    return tokens.gather(1, ranks.clamp_max(cumulative.shape[1] - 1)).squeeze(1)

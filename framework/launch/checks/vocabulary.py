"""Checks that the model can learn the tokens of the data."""

import json
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from framework.data.dataset import Dataset
from framework.data.store.tokenized_samples import TokenizedSamples
from framework.errors import UserError
from framework.model.hf.source import ModelSource, WeightFiles
from framework.model.hf.tokenizer import Tokenizer
from framework.model.hf.weights import InitialWeights
from framework.model.spec.architecture import HEAD
from framework.model.spec.peft import adapters_of
from framework.system.terminal import print_warning

_SURVEYED_SAMPLES = 2000
_ROWS_AT_ONCE = 8192
_UNTRAINED_DISTANCE = 0.05
"""A row counts as untrained if another is nearer to it than this fraction of the typical distance between rows.

For `<|im_end|>` that fraction is 0.016 in SmolLM2-135M, and 0.15 in its instruction-tuned sibling.
"""


def check_vocabulary(dataset: Dataset, tokenizer: Tokenizer, source: ModelSource, files: WeightFiles | None) -> None:
    index = source.param_index
    size = source.architecture.vocab_size
    token = max(each.largest_token() for each in dataset.splits.values()) if len(tokenizer) > size else 0
    if token >= size:
        name = json.dumps(tokenizer.convert_ids_to_tokens(token))
        raise UserError(
            f"The data has the token {name}, for which the model has no row. Add 'model.new_tokens=[{name}]'"
        )
    if files is None or index[index.head].learns or (HEAD in index and adapters_of(index, HEAD)):
        return
    added = set(tokenizer.get_added_vocab().values()) - set(index.token_ids)
    if not (supervised := _supervised(dataset.splits["train"], added)):
        return
    if untrained := untrained_rows(InitialWeights(source, files, seed=0)(index.head), supervised):
        names = [json.dumps(name) for name in tokenizer.convert_ids_to_tokens(untrained)]
        print_warning(
            f"The model cannot learn to write {', '.join(names)}: the base model was never trained on that token, and "
            f"its head is frozen. To train the token's row, add 'model.new_tokens=[{','.join(names)}]'"
        )


def untrained_rows(head: Tensor, tokens: Sequence[int]) -> list[int]:
    """Returns the tokens whose row is nearly equal to another. Tokens that never occurred all drift together."""
    rows = head[list(tokens)].float()
    distances = torch.cat([torch.cdist(rows, block.float()) for block in head.split(_ROWS_AT_ONCE)], dim=1)
    to_nearest = distances.topk(2, dim=1, largest=False).values[:, 1]  # The first is the row itself.
    is_near = to_nearest < _UNTRAINED_DISTANCE * distances.median(dim=1).values
    return [token for token, is_untrained in zip(tokens, is_near.tolist(), strict=True) if is_untrained]


def _supervised(samples: TokenizedSamples, tokens: Collection[int]) -> list[int]:
    surveyed = (samples[number] for number in range(0, len(samples), 1 + len(samples) // _SURVEYED_SAMPLES))
    supervised = np.concatenate([each.tokens[each.mask] for each in surveyed])
    return np.intersect1d(supervised, list(tokens)).astype(int).tolist()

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

_SURVEYED_SAMPLES, _ROWS_AT_ONCE = 2000, 8192
_UNTRAINED_DISTANCE = 0.05
"""A row counts as untrained if another is nearer to it than this fraction of the typical distance between rows.

For `<|im_end|>` that fraction is 0.016 in SmolLM2-135M, and 0.15 in its instruction-tuned sibling.
"""


def check_vocabulary(dataset: Dataset, tokenizer: Tokenizer, source: ModelSource, files: WeightFiles | None) -> None:
    index, size = source.param_index, source.architecture.vocab_size
    if len(tokenizer) > size and (token := max(each.largest_token() for each in dataset.splits.values())) >= size:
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
            f"The model is to write {', '.join(names)}, but its frozen head cannot tell that from other tokens that it "
            f"was never trained on. To train the row, add 'model.new_tokens=[{','.join(names)}]'"
        )


def untrained_rows(head: Tensor, tokens: Sequence[int]) -> list[int]:
    """Those of the tokens whose row has a near twin. Tokens that never occurred all drift to the same place."""
    rows = head[list(tokens)].float()
    distances = torch.cat([torch.cdist(rows, block.float()) for block in head.split(_ROWS_AT_ONCE)], dim=1)
    to_nearest = distances.topk(2, dim=1, largest=False).values[:, 1]  # The first is the row itself.
    has_twin = to_nearest < _UNTRAINED_DISTANCE * distances.median(dim=1).values
    return [token for token, is_untrained in zip(tokens, has_twin.tolist(), strict=True) if is_untrained]


def _supervised(samples: TokenizedSamples, tokens: Collection[int]) -> list[int]:
    surveyed = (samples[number] for number in range(0, len(samples), 1 + len(samples) // _SURVEYED_SAMPLES))
    return (
        np.intersect1d(np.concatenate([each.tokens[each.mask] for each in surveyed]), list(tokens)).astype(int).tolist()
    )

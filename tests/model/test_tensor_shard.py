import itertools

import pytest
import torch

from framework.model.spec.parameter import COLUMNS, ROWS, ParameterSpec
from framework.model.spec.tensor_shard import TensorShard


@pytest.mark.parametrize(("tp", "shards"), [(1, 1), (1, 5), (2, 1), (3, 2), (2, 7)])
@pytest.mark.parametrize(
    ("spec", "split"),
    [
        (
            ParameterSpec((18, 5), ROWS, projections=dict.fromkeys("qkv", 6), groups=6),
            lambda whole, tp: whole.chunk(tp),
        ),
        (ParameterSpec((5, 12), COLUMNS), lambda whole, tp: whole.chunk(tp, dim=1)),
        (
            ParameterSpec((24, 5), ROWS, projections={"gate": 12, "up": 12}),
            lambda whole, tp: [block.flatten(0, 1) for block in whole.unflatten(0, (2, -1)).chunk(tp, dim=1)],
        ),
        (ParameterSpec((5,)), lambda whole, tp: [whole] * tp),
        (ParameterSpec((13, 5), ROWS), lambda whole, tp: whole.tensor_split([13 * n // tp for n in range(1, tp)])),
    ],
)
def test_shards_match_megatron_and_fsdp_and_reassemble_to_the_full_tensor(spec, split, tp, shards):
    shape = spec.shape
    whole = torch.randn(shape)
    values = {}
    for tp_rank, index in itertools.product(range(tp), range(shards)):
        shard = TensorShard.of(spec, tp_rank, tp).zero_shard(index, shards)
        chunks = split(whole, tp)[tp_rank].chunk(shards)
        shard.fill(values.setdefault(shard, torch.empty(shard.shape)), {TensorShard.full(shape): whole})
        assert torch.equal(values[shard], chunks[index] if index < len(chunks) else chunks[0][:0])
    joined = torch.zeros(shape)
    TensorShard.full(shape).fill(joined, values)
    assert torch.equal(joined, whole)

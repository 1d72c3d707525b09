import itertools

import pytest
import torch

from framework.model.architecture import EMBEDDING
from framework.model.pieces import Piece

LAYER = "decoder.layers.0."


@pytest.mark.parametrize(("tp", "shards"), [(1, 1), (1, 5), (2, 1), (3, 2), (2, 7)])
@pytest.mark.parametrize(
    ("name", "shape", "split"),
    [
        (LAYER + "self_attention.linear_qkv.weight", (12, 5), lambda whole, tp: whole.chunk(tp)),
        (LAYER + "mlp.linear_fc2.weight", (5, 12), lambda whole, tp: whole.chunk(tp, dim=1)),
        (
            LAYER + "mlp.linear_fc1.weight",
            (24, 5),
            lambda whole, tp: [part.flatten(0, 1) for part in whole.unflatten(0, (2, -1)).chunk(tp, dim=1)],
        ),
        (LAYER + "input_layernorm.weight", (5,), lambda whole, tp: [whole] * tp),
        (EMBEDDING, (13, 5), lambda whole, tp: whole.tensor_split([13 * n // tp for n in range(1, tp)])),
    ],
)
def test_pieces_are_those_of_megatron_and_fsdp_and_make_up_the_whole(name, shape, split, tp, shards):
    whole, values = torch.randn(shape), {}
    for tp_rank, shard in itertools.product(range(tp), range(shards)):
        piece, chunks = Piece.of(name, shape, tp_rank, tp).shard(shard, shards), split(whole, tp)[tp_rank].chunk(shards)
        piece.fill(values.setdefault(piece, torch.empty(piece.shape)), {Piece.whole(shape): whole})
        assert torch.equal(values[piece], chunks[shard] if shard < len(chunks) else chunks[0][:0])
    Piece.whole(shape).fill(joined := torch.zeros(shape), values)
    assert torch.equal(joined, whole)

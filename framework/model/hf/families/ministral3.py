"""Ministral 3, which has a layer of its own."""

import functools
from typing import Any

import numpy as np
from torch import Tensor

from framework.model.hf.family import ModelFamily
from framework.model.nn.core_attention import PackedAttention, PackedSeqParams
from framework.model.nn.microbatch import positions
from framework.model.ops.padding import pad_rows
from framework.system.devices import to_device


class Ministral3(ModelFamily):
    """A Mistral whose queries grow with their position, beyond the context that it was first trained with."""

    defaults = {
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 11,
    }

    def architecture(self) -> dict[str, Any]:
        rope = super().rope_parameters()
        arguments = {"beta": rope["llama_4_scaling_beta"], "context": rope["original_max_position_embeddings"]}
        own_layer = {"layer_spec": f"{__name__}.layer_spec", "layer_spec_arguments": arguments}
        return super().architecture() | self.windows(self.config.get("sliding_window")) | own_layer

    def rope_parameters(self) -> dict[str, Any]:
        rope = super().rope_parameters()
        return {key: rope[key] for key in rope.keys() - {"llama_4_scaling_beta", "max_position_embeddings"}}


class ScaledQueryAttention(PackedAttention):
    """Multiplies each query by 1 + beta * log(1 + the whole contexts that lie before it)."""

    def __init__(self, beta: float, context: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._beta = beta
        self._context = context

    def attend(self, packing: PackedSeqParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        contexts = positions(packing.microbatch.spans()) // self._context
        growth = to_device(self._beta * np.log1p(contexts, dtype=np.float32), query.device)
        return super().attend(packing, query * (1 + pad_rows(growth, len(query)))[:, None, None], key, value)


def layer_spec(spec: Any, index: int, beta: float, context: int) -> Any:
    attention = spec.submodules.self_attention.submodules
    attention.core_attention = functools.partial(ScaledQueryAttention, beta, context)
    return spec

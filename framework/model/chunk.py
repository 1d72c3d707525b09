"""A megatron-core `GPTModel` over any range of layers. This is the only module that imports Megatron."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from framework.model.architecture import Architecture, StageLayers
from framework.model.attention import PackedAttention, Packing, rotary_frequencies
from framework.model.gradients import GradientQueue, Linear, Lookup, Work

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # It laments the absence of TransformerEngine and Apex, which we do not use.
    from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
    from megatron.core.models.gpt import GPTModel
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import ModuleSpec, TransformerConfig
    from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.mlp import MLP, MLPSubmodules
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
    from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules


class Chunk(GPTModel):
    """One stage's part of the model, with uninitialised weights.

    Megatron is told that there is no pipeline, since its own layouts are too regular for ours. `alone` is
    a process group of this rank only, for the axes that are not in use: to Megatron, `None` means the world.
    """

    def __init__(self, architecture: Architecture, part: StageLayers, alone: ProcessGroup) -> None:
        super().__init__(
            config=_transformer_config(architecture),
            transformer_layer_spec=TransformerBlockSubmodules(
                layer_specs=[_layer_spec(architecture, part.layers.start) for _ in part.layers], layer_norm=_RMSNorm
            ),
            vocab_size=architecture.vocab_size,
            max_sequence_length=architecture.max_sequence_length,
            pre_process=part.has_embedding,
            post_process=part.has_head,
            position_embedding_type="none",  # PackedAttention rotates; Megatron's RoPE needs CUDA.
            pg_collection=ProcessGroupCollection(tp=alone, pp=alone, cp=alone, embd=None),
        )
        self.part, self._padding_idx = part, architecture.padding_idx
        self.register_buffer("frequencies", rotary_frequencies(architecture), persistent=False)
        self.queue = GradientQueue()
        for module in self.modules():
            if isinstance(module, _QueuedLinear):
                module.queue = self.queue
        self.submit_embedding_gradient: Callable[[Work], None] = self.queue.submit

    def global_name(self, name: str) -> str:
        """Megatron counts a chunk's layers from 0; a global name counts from the start of the model."""
        words = name.split(".")
        if words[:2] == ["decoder", "layers"]:
            words[2] = str(self.part.layers[int(words[2])])
        return ".".join(words)

    def forward(self, inputs: Tensor, lengths: Sequence[int]) -> Tensor:
        """From packed token ids or hidden states to hidden states, which are tokens x width.

        A chunk with the head stops after the final norm: `head_loss` goes on from there.
        """
        if self.pre_process:
            table = self.embedding.word_embeddings.weight
            inputs = Lookup.apply(inputs, table, self._padding_idx, self.submit_embedding_gradient)
        self.set_input_tensor(hidden := inputs[:, None])
        outputs = super().forward(
            input_ids=None,
            position_ids=None,
            attention_mask=None,
            decoder_input=hidden,
            packed_seq_params=Packing.of(lengths, self.frequencies),
        )
        self.set_input_tensor(None)
        return outputs.squeeze(1)

    def _postprocess(self, hidden_states: Tensor, **_: Any) -> Tensor:
        return hidden_states


class _QueuedLinear:
    queue: GradientQueue

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **_: Any) -> Tensor:
        assert bias is None
        return Linear.apply(input, weight, self.queue)


class _ColumnLinear(_QueuedLinear, ColumnParallelLinear):
    pass


class _RowLinear(_QueuedLinear, RowParallelLinear):
    pass


class _RMSNorm(nn.RMSNorm):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)


class _Layer(TransformerLayer):
    """Knows its number in the whole model."""

    def __init__(self, *, offset: int, layer_number: int, **arguments: Any) -> None:
        super().__init__(layer_number=offset + layer_number, **arguments)


def _layer_spec(architecture: Architecture, offset: int) -> ModuleSpec:
    attention = SelfAttentionSubmodules(
        linear_qkv=_ColumnLinear, core_attention=PackedAttention, linear_proj=_RowLinear
    )
    mlp = MLPSubmodules(linear_fc1=_ColumnLinear, linear_fc2=_RowLinear)
    return ModuleSpec(
        _Layer,
        params={"offset": offset},
        submodules=TransformerLayerSubmodules(
            input_layernorm=_RMSNorm,
            self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
            self_attn_bda=get_bias_dropout_add,
            pre_mlp_layernorm=_RMSNorm,
            mlp=ModuleSpec(MLP, {"ffn_hidden_size": architecture.ffn_hidden_size}, mlp),
            mlp_bda=get_bias_dropout_add,
        ),
    )


def _transformer_config(architecture: Architecture) -> TransformerConfig:
    return TransformerConfig(
        num_layers=architecture.num_layers,
        hidden_size=architecture.hidden_size,
        ffn_hidden_size=architecture.ffn_hidden_size,
        num_attention_heads=architecture.num_attention_heads,
        num_query_groups=architecture.num_query_groups,
        kv_channels=architecture.kv_channels,
        layernorm_epsilon=architecture.layernorm_epsilon,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=torch.float32,
        use_cpu_initialization=True,
        perform_initialization=False,
        cuda_graph_scope=[],  # Its own default earns a deprecation warning.
    )

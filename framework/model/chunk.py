"""A megatron-core `GPTModel` over any range of layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import mappings
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor
from torch.distributed import ProcessGroup

from framework.model.architecture import Architecture, StageLayers
from framework.model.attention import Packing, Past
from framework.model.gradients import GradientQueue
from framework.model.layers import QueuedLinear, RMSNorm, layer_spec
from framework.model.redirects import redirect
from framework.model.rotary import Rotary
from framework.model.vocabulary import Table


@dataclass(frozen=True)
class ChunkOptions:
    device: torch.device
    tp: ProcessGroup
    alone: ProcessGroup
    """Of this rank only, for the axes that are not in use: to Megatron, `None` means the world."""
    dtype: torch.dtype = torch.float32
    """Of the weights and of the hidden states between layers."""
    sequence_parallel: bool = False
    recompute: bool = False


class Chunk(GPTModel):
    """One stage's part of the model, with uninitialised weights.

    Megatron is told that there is no pipeline, since its own layouts are too regular for ours.
    """

    def __init__(
        self, architecture: Architecture, part: StageLayers, options: ChunkOptions, queue: GradientQueue
    ) -> None:
        redirect(options.device)
        layers = [layer_spec(architecture, part.layers.start, options.recompute) for _ in part.layers]
        super().__init__(
            config=_transformer_config(architecture, options),
            transformer_layer_spec=TransformerBlockSubmodules(layer_specs=layers, layer_norm=RMSNorm),
            vocab_size=options.tp.size(),  # Its tables must split evenly, and ours take their place.
            max_sequence_length=architecture.max_sequence_length,
            pre_process=part.has_embedding,
            post_process=part.has_head,
            position_embedding_type="none",  # PackedAttention rotates; Megatron's RoPE needs CUDA.
            pg_collection=ProcessGroupCollection(tp=options.tp, pp=options.alone, cp=options.alone, embd=None),
        )
        self.part, self._options = part, options
        with options.device:
            self._rotary = Rotary.of(architecture)
        if part.has_embedding:
            self.embedding.word_embeddings = Table(architecture, options.tp, options.dtype, queue.submit)
        if part.has_head:
            self.output_layer = Table(architecture, options.tp, options.dtype, queue.submit)
        for module in self.modules():
            if isinstance(module, QueuedLinear):
                module.queue = queue

    def global_name(self, name: str) -> str:
        """Megatron counts a chunk's layers from 0; a global name counts from the start of the model."""
        words = name.split(".")
        if words[:2] == ["decoder", "layers"]:
            words[2] = str(self.part.layers[int(words[2])])
        return ".".join(words)

    def forward(
        self, inputs: Tensor, lengths: Sequence[int], seed: tuple[int, ...] = (), past: Past | None = None
    ) -> Tensor:
        """From packed token ids or hidden states to hidden states, which are tokens x width.

        Both are whole on every tensor-parallel rank, so the next stage is free to have another `tp`. A chunk
        with the head stops after the final norm, and `output_layer` goes on from there.
        """
        group, tokens = self._options.tp, len(inputs)
        if self.pre_process:
            inputs = mappings.reduce_from_tensor_model_parallel_region(self.embedding.word_embeddings(inputs), group)
        if self.config.sequence_parallel:
            if spare := -tokens % group.size():  # One more sample, of zeros, evens out the shares.
                inputs, lengths = F.pad(inputs, (0, 0, 0, spare)), [*lengths, spare]
            inputs = mappings.scatter_to_sequence_parallel_region(inputs, group)
        self.set_input_tensor(hidden := inputs[:, None])
        outputs = super().forward(
            input_ids=None,
            position_ids=None,
            attention_mask=None,
            decoder_input=hidden,
            packed_seq_params=Packing.of(lengths, self._rotary, seed, past),
        )
        self.set_input_tensor(None)
        if self.config.sequence_parallel:
            outputs = mappings.gather_from_sequence_parallel_region(outputs, False, group)[:tokens]
        return outputs.squeeze(1)

    def _postprocess(self, hidden_states: Tensor, **_: Any) -> Tensor:
        return hidden_states


def _transformer_config(architecture: Architecture, options: ChunkOptions) -> TransformerConfig:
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
        add_qkv_bias=architecture.add_qkv_bias,
        qk_layernorm=architecture.qk_layernorm,
        hidden_dropout=architecture.hidden_dropout,
        attention_dropout=architecture.attention_dropout,
        tensor_model_parallel_size=options.tp.size(),
        sequence_parallel=options.sequence_parallel,
        params_dtype=options.dtype,
        use_cpu_initialization=True,
        perform_initialization=False,
        cuda_graph_scope=[],  # Its own default earns a deprecation warning.
    )

"""A megatron-core `GPTModel` over any range of layers."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import mappings
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from framework.model.nn.attention import PackedSeqParams
from framework.model.nn.context_parallel import ContextParallel
from framework.model.nn.layers import layer_spec
from framework.model.nn.microbatch import Microbatch, positions
from framework.model.nn.multi_token_prediction import MultiTokenPrediction
from framework.model.nn.norms import NORMS
from framework.model.nn.redirects import redirect
from framework.model.nn.rotary import RotaryEmbedding, rope_of
from framework.model.nn.transformer_config import transformer_config
from framework.model.nn.vocab_embedding import VocabEmbedding
from framework.model.ops.attention import SampleBounds
from framework.model.ops.gradients import Deferred, Work
from framework.model.ops.kernels import Runtime, RuntimeModule
from framework.model.ops.padding import pad_rows
from framework.model.ops.randomness import dropout
from framework.model.spec.architecture import Architecture, StageLayers, layer_of
from framework.model.spec.parameter_index import EXPERTS, expert_of
from framework.system.devices import to_device


@dataclass(frozen=True)
class ChunkOptions:
    """The device, process groups, precision and kernels that a rank builds its model chunks with."""

    device: torch.device
    tp: ProcessGroup
    alone: ProcessGroup
    """A group of this rank only, for the unused parallel dimensions: to Megatron, `None` means the world."""
    dtype: torch.dtype = torch.float32
    """The dtype of the weights and of the hidden states between layers."""
    sequence_parallel: bool = False
    recompute: bool = False
    runtime: Runtime = field(default_factory=Runtime)
    logit_rows: int = 512
    """The number of positions for which the output head holds logits at a time."""
    cp: ContextParallel = field(default_factory=ContextParallel)
    ep: ProcessGroup | None = None


class Chunk(GPTModel):
    """A model chunk: the layers of one pipeline stage, with uninitialized weights.

    Megatron is told that there is no pipeline and no context parallelism, since its layouts are too regular for ours.
    """

    def __init__(self, architecture: Architecture, part: StageLayers, options: ChunkOptions) -> None:
        redirect(options.device)
        layers, alone = [layer_spec(architecture, index) for index in part.layers], options.alone
        super().__init__(
            config=transformer_config(architecture, options.tp.size(), options.sequence_parallel, options.dtype),
            transformer_layer_spec=TransformerBlockSubmodules(layers, NORMS[architecture.normalization]),
            vocab_size=options.tp.size(),  # Its embeddings must shard evenly, and ours replace them.
            max_sequence_length=architecture.max_sequence_length,
            pre_process=part.has_embedding,
            post_process=part.has_head,
            position_embedding_type="none",  # Megatron's RoPE needs CUDA, and does not restart at each sample.
            pg_collection=ProcessGroupCollection(tp=options.tp, pp=alone, cp=alone, ep=options.ep or alone, embd=None),
        )
        self.stage_layers, self._architecture, self._options = part, architecture, options
        sizes = map(architecture.of_layer, [*part.layers, *[architecture.num_layers] * part.has_head])
        by_rope = {rope_of(layer): layer for layer in sizes if layer.rotary_size}
        self._rotary = {rope: RotaryEmbedding(layer, options.device) for rope, layer in by_rope.items()}
        self.deferred_lookups: Deferred | None = None
        """If it is a list, the embedding lookups' gradients are deferred into it until the end of the step."""
        self._add_embedding_and_head()
        for module in self.modules():
            if isinstance(module, RuntimeModule):
                module.runtime = options.runtime

    def _add_embedding_and_head(self) -> None:
        model, options, part = self._architecture, self._options, self.stage_layers
        depths = range(model.num_layers, model.num_layers + model.mtp_num_layers * part.has_head)
        if part.has_embedding or (depths and not model.share_embeddings_and_output_weights):
            self.embedding = nn.ModuleDict({"word_embeddings": self._new_embedding()})
        if part.has_embedding and model.position_embedding_type == "learned_absolute":
            shape = model.max_sequence_length, model.hidden_size
            self.embedding["position_embeddings"] = nn.Embedding(*shape, dtype=options.dtype)
        if part.has_head:
            self.output_layer: Any = self._new_embedding(is_only_head=not depths)
        specs = [layer_spec(model, index) for index in depths]
        self.mtp = MultiTokenPrediction(self.config, specs, self.pg_collection) if specs else None

    def _new_embedding(self, is_only_head: bool = False) -> VocabEmbedding:
        options = self._options
        return VocabEmbedding(self._architecture, options.tp, options.dtype, options.logit_rows, is_only_head)

    def global_name(self, name: str) -> str:
        """Converts a parameter's name in this chunk, whose layers and experts count from 0, to the model's."""
        if (layer := layer_of(name)) is not None:
            name = name.replace(f"layers.{layer}.", f"layers.{self.stage_layers.layers[layer]}.", 1)
        if (expert := expert_of(name)) is not None:
            ep = self.pg_collection.ep
            first = ep.rank() * self.config.num_moe_experts // ep.size()
            name = name.replace(f"{EXPERTS}.{expert}.", f"{EXPERTS}.{first + expert}.")
        return name

    def forward(self, inputs: Tensor, microbatch: Microbatch) -> Tensor:
        """Maps the token ids or hidden states of the microbatch's own tokens to hidden states, tokens x hidden size.

        Both are replicated on every tensor-parallel rank, so the next stage may have another `tp`. A chunk with
        the head stops after the final norm, and the caller applies `output_layer`. In training, the states of
        each depth of multi-token prediction follow, as further rows.
        """
        spans, rows, lengths = microbatch.spans(), self._padded(len(inputs)), microbatch.lengths
        if rows > len(inputs) and microbatch.cp.size == 1:  # Context parallelism leaves the padding out.
            lengths = [*lengths, rows - len(inputs)]
        angles = {rope: rotary.angles(spans, microbatch.own, rows) for rope, rotary in self._rotary.items()}
        packing = PackedSeqParams(microbatch, SampleBounds(lengths, inputs.device), angles)
        hidden = self._scatter(self._embed(inputs) if self.pre_process else inputs)
        if self.pre_process:
            hidden = self._finish_embedding(hidden, spans, microbatch)
        self.set_input_tensor(hidden)
        hidden = super().forward(None, None, None, decoder_input=hidden, packed_seq_params=packing)
        self.set_input_tensor(None)
        if self.mtp is None or not self.training:
            return self._gather(hidden, microbatch)

        assert microbatch.token_ids is not None
        following = (microbatch.shift_left(microbatch.token_ids, depth + 1, 0) for depth in range(len(self.mtp.layers)))
        embedded = [self._scatter(self._embed(to_device(ids[microbatch.own], hidden.device))) for ids in following]
        deeper = self.mtp(hidden, embedded, packing)
        return torch.cat([self._gather(states, microbatch) for states in (hidden, *deeper)])

    def _finish_embedding(self, hidden: Tensor, spans: list[range], microbatch: Microbatch) -> Tensor:
        """Adds learned positions and dropout to this rank's rows."""
        share = self._options.tp.rank() * self.config.sequence_parallel
        if "position_embeddings" in self.embedding:
            position_ids = to_device(positions(spans)[microbatch.own], hidden.device)
            own = pad_rows(position_ids, self._padded(microbatch.own_tokens)).split(len(hidden))[share]
            hidden = hidden + self.embedding["position_embeddings"](own[:, None])
        rate = self._architecture.embedding_dropout * self.training
        return dropout(hidden, rate, *microbatch.seed, "embedding", share, microbatch.cp.rank)

    def _embed(self, tokens: Tensor) -> Tensor:
        table = self.embedding["word_embeddings"] if hasattr(self, "embedding") else self.output_layer

        def submit(work: Work) -> None:
            if self.deferred_lookups is None:
                self._options.runtime.queue.submit(work)
            else:
                self.deferred_lookups.append(work)

        rows = mappings.reduce_from_tensor_model_parallel_region(table(tokens, submit=submit), self._options.tp)
        return _times(rows, self._architecture.embedding_multiplier)

    def _padded(self, tokens: int) -> int:
        """The rows that the layers take for so many tokens: at least one, and equally many for sequence parallelism."""
        multiple = self._options.tp.size() if self.config.sequence_parallel else 1
        return multiple * max(1, math.ceil(tokens / multiple))

    def _scatter(self, hidden: Tensor) -> Tensor:
        """Returns the layers' input, tokens x 1 x hidden size: under sequence parallelism, this rank's tokens."""
        hidden = pad_rows(hidden, self._padded(len(hidden)))
        if self.config.sequence_parallel:
            hidden = mappings.scatter_to_sequence_parallel_region(hidden, self._options.tp)
        return hidden[:, None]

    def _gather(self, hidden: Tensor, microbatch: Microbatch) -> Tensor:
        if self.config.sequence_parallel:
            hidden = mappings.gather_from_sequence_parallel_region(hidden, False, self._options.tp)
        hidden = (hidden if len(hidden) == microbatch.own_tokens else hidden[: microbatch.own_tokens]).squeeze(1)
        # The head is linear, so its inputs are scaled in place of its far more numerous logits.
        return _times(hidden, 1 / self._architecture.logits_scaling) if self.post_process else hidden

    def _postprocess(self, hidden_states: Tensor, **_: Any) -> Tensor:
        return hidden_states


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor

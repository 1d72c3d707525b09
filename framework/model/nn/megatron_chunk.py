"""A chunk of layers that are made of our own blocks."""

import math

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import mappings
from megatron.core.transformer import build_module
from torch import Tensor, nn

from framework.model.nn.chunk import Chunk, ChunkOptions, times
from framework.model.nn.core_attention import PackedSeqParams
from framework.model.nn.layers import layer_spec
from framework.model.nn.microbatch import Microbatch, positions
from framework.model.nn.multi_token_prediction import MultiTokenPrediction
from framework.model.nn.norms import NORMS
from framework.model.nn.redirects import redirect
from framework.model.nn.rotary import RotaryEmbedding, rope_of
from framework.model.nn.transformer_config import transformer_config
from framework.model.ops.attention import SampleBounds
from framework.model.ops.padding import pad_rows
from framework.model.ops.randomness import dropout
from framework.model.spec.architecture import Architecture, StageLayers
from framework.model.spec.blocks.experts import EXPERTS, expert_of
from framework.model.spec.forest import Forest
from framework.system.devices import to_device


class MegatronChunk(Chunk):
    """Parameters are named as in Megatron's `GPTModel`.

    That class is not used: its pipeline layouts are too regular for ours, its embedding must shard evenly, and its
    RoPE needs CUDA and does not restart at each sample.
    """

    def __init__(self, architecture: Architecture, part: StageLayers, options: ChunkOptions) -> None:
        super().__init__(architecture, part, options)
        redirect(options.device)
        self._ep = options.ep or options.alone

        config = transformer_config(architecture, options.tp.size(), options.sequence_parallel, options.dtype)
        groups = ProcessGroupCollection(tp=options.tp, pp=options.alone, cp=options.alone, ep=self._ep)
        mtp_layers = architecture.mtp_num_layers if part.has_head else 0
        depths = range(architecture.num_layers, architecture.num_layers + mtp_layers)

        if part.has_embedding or (depths and not architecture.share_embeddings_and_output_weights):
            self.embedding["word_embeddings"] = self._new_embedding()
        if part.has_embedding and architecture.position_embedding_type == "learned_absolute":
            shape = architecture.max_sequence_length, architecture.hidden_size
            self.embedding["position_embeddings"] = nn.Embedding(*shape, dtype=options.dtype)
        specs = [layer_spec(architecture, index) for index in part.layers]
        layers = nn.ModuleList(build_module(spec, config=config, pg_collection=groups) for spec in specs)
        self.decoder = nn.ModuleDict({"layers": layers})
        if part.has_head:
            norm = NORMS[architecture.normalization]
            self.decoder["final_layernorm"] = norm(config, architecture.hidden_size, architecture.layernorm_epsilon)
            self.output_layer = self._new_embedding(is_only_head=not depths)
        mtp_specs = [layer_spec(architecture, index) for index in depths]
        self.mtp = MultiTokenPrediction(config, mtp_specs, groups) if depths else None

        by_rope = {rope_of(layer): layer for layer in map(architecture.of_layer, [*part.layers, *depths])}
        self._rotary = {
            rope: RotaryEmbedding(layer, options.device) for rope, layer in by_rope.items() if layer.rotary_size
        }

    def _global_name(self, name: str) -> str:
        """Its experts count from 0 too."""
        name = super()._global_name(name)
        if (expert := expert_of(name)) is not None:
            first = self._ep.rank() * (self._architecture.num_moe_experts or 0) // self._ep.size()
            name = name.replace(f"{EXPERTS}.{expert}.", f"{EXPERTS}.{first + expert}.")
        return name

    def forward(self, inputs: Tensor, microbatch: Microbatch) -> Tensor:
        spans = microbatch.spans()
        rows = self._padded(len(inputs))
        forest = microbatch.forest
        if rows > len(inputs) and microbatch.cp.size == 1:  # Context parallelism leaves the padding out.
            forest = Forest([*forest.lengths, rows - len(inputs)], [*forest.shared, 0])
        angles = {rope: rotary.angles(spans, microbatch.own, rows) for rope, rotary in self._rotary.items()}
        packing = PackedSeqParams(microbatch, SampleBounds(forest, inputs.device), angles)
        if self.stage_layers.has_embedding:
            hidden = self._finish_embedding(self._scatter(self._embed(inputs)), spans, microbatch)
        else:
            hidden = self._scatter(inputs)
        for layer in self.decoder.layers:
            hidden = layer(hidden, packing)
        if self.stage_layers.has_head:
            hidden = self.decoder.final_layernorm(hidden)
        if self.mtp is None or not self.training:
            return self._gather(hidden, microbatch)

        assert microbatch.token_ids is not None
        following = (microbatch.shift_left(microbatch.token_ids, depth + 1, 0) for depth in range(len(self.mtp.layers)))
        embedded = [self._scatter(self._embed(to_device(microbatch.own_rows(ids), hidden.device))) for ids in following]
        deeper = self.mtp(hidden, embedded, packing)
        return torch.cat([self._gather(states, microbatch) for states in (hidden, *deeper)])

    def _finish_embedding(self, hidden: Tensor, spans: list[range], microbatch: Microbatch) -> Tensor:
        """Adds learned positions and dropout to this rank's rows."""
        share = self._options.tp.rank() if self._options.sequence_parallel else 0
        if "position_embeddings" in self.embedding:
            position_ids = to_device(positions(spans)[microbatch.own], hidden.device)
            own = pad_rows(position_ids, self._padded(microbatch.own_tokens)).split(len(hidden))[share]
            hidden = hidden + self.embedding["position_embeddings"](own[:, None])
        rate = self._architecture.embedding_dropout if self.training else 0.0
        return dropout(hidden, rate, *microbatch.seed, "embedding", share, microbatch.cp.rank)

    def _embed(self, tokens: Tensor) -> Tensor:
        rows = mappings.reduce_from_tensor_model_parallel_region(self._look_up(tokens), self._options.tp)
        return times(rows, self._architecture.embedding_multiplier)

    def _padded(self, tokens: int) -> int:
        """The rows that the layers take for so many tokens: at least one, and equally many for sequence parallelism."""
        multiple = self._options.tp.size() if self._options.sequence_parallel else 1
        return multiple * max(1, math.ceil(tokens / multiple))

    def _scatter(self, hidden: Tensor) -> Tensor:
        """Returns the layers' input, tokens x 1 x hidden size: under sequence parallelism, this rank's tokens."""
        hidden = pad_rows(hidden, self._padded(len(hidden)))
        if self._options.sequence_parallel:
            hidden = mappings.scatter_to_sequence_parallel_region(hidden, self._options.tp)
        return hidden[:, None]

    def _gather(self, hidden: Tensor, microbatch: Microbatch) -> Tensor:
        if self._options.sequence_parallel:
            hidden = mappings.gather_from_sequence_parallel_region(hidden, False, self._options.tp)
        hidden = (hidden if len(hidden) == microbatch.own_tokens else hidden[: microbatch.own_tokens]).squeeze(1)
        return self._for_head(hidden) if self.stage_layers.has_head else hidden

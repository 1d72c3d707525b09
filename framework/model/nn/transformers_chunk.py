"""A chunk of the decoder layers of `transformers`, between our embedding and our head."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from framework.model.nn.blocks.transformers_layer import PACKED, Pass, TransformersLayer, adopt, register_attention
from framework.model.nn.chunk import Chunk, ChunkOptions
from framework.model.nn.core_attention import PackedSeqParams
from framework.model.nn.microbatch import Microbatch, positions
from framework.model.nn.skeleton import Inputs, Skeleton, owner_of
from framework.model.ops.attention import SampleBounds
from framework.model.ops.randomness import seed_default
from framework.model.spec.architecture import Architecture, StageLayers
from framework.model.spec.forest import Forest
from framework.system.devices import to_device


class _Sequence(NamedTuple):
    microbatch: Microbatch
    inputs: Inputs
    attention: str


class TransformersChunk(Chunk):
    """A layer that is not packed takes each sample by itself, so whatever it does, it cannot mix two of them."""

    def __init__(self, architecture: Architecture, part: StageLayers, options: ChunkOptions) -> None:
        super().__init__(architecture, part, options)
        assert architecture.transformers is not None
        self.facts = facts = architecture.transformers
        self.skeleton = Skeleton(facts, part.layers, options.dtype, options.device)
        self.mtp = None
        register_attention()

        self._outside: dict[str, str] = {}
        """The names in `transformers` of its other parameters outside the layers, by their global names."""
        if part.has_embedding:
            self.embedding["word_embeddings"] = self._new_embedding()
        layers = nn.ModuleList(TransformersLayer(self.skeleton, facts, index) for index in part.layers)
        self.decoder = nn.ModuleDict({"layers": layers})
        if part.has_head:
            self.output_layer = self._new_embedding(is_only_head=True)
        ends = ("embedding", facts.before, part.has_embedding), ("decoder", facts.after, part.has_head)
        for prefix, specs, is_held in ends:
            for name, spec in specs.items() if is_held else ():
                adopt(self.skeleton.model, name, spec)
                self._outside[f"{prefix}.{name}"] = name

    def owners(self) -> Iterator[tuple[str, nn.Module, str]]:
        yield from super().owners()
        for name, theirs in self._outside.items():
            yield name, *owner_of(self.skeleton.model, theirs)

    def train(self, mode: bool = True) -> "TransformersChunk":
        if self.skeleton.model.training != mode:
            self.skeleton.model.train(mode)
        return super().train(mode)

    def forward(self, inputs: Tensor, microbatch: Microbatch) -> Tensor:
        part = self.stage_layers
        layers = self.decoder.layers
        ends = self.facts.ends_are_packed
        if part.has_embedding:
            tokens = inputs
            embedded = self._look_up(tokens)
        else:
            tokens = torch.zeros(len(inputs), dtype=torch.int64, device=inputs.device)
            embedded = inputs.new_zeros(()).expand(len(inputs), self._architecture.hidden_size)
        whole = Inputs(tokens, embedded, to_device(positions(microbatch.spans()), inputs.device))

        kinds = {layer.is_packed for layer in layers} | ({ends} if part.has_embedding or part.has_head else set())
        sequences = {is_packed: self._sequences(whole, microbatch, is_packed) for is_packed in kinds}
        passes = {is_packed: list(map(self._pass, each)) for is_packed, each in sequences.items()}
        hidden = inputs
        if part.has_embedding:
            hidden = torch.cat([each.calls[0].hidden_states[0].flatten(1) for each in passes[ends]])
            hidden = hidden.to(self._options.dtype)
        for layer in layers:
            hidden = layer(hidden, passes)
        if not part.has_head:
            return hidden
        by_sequence = hidden.split([each.microbatch.tokens for each in sequences[ends]])
        return self._for_head(torch.cat(list(map(self._head_input, sequences[ends], by_sequence))).to(hidden.dtype))

    def _sequences(self, whole: Inputs, microbatch: Microbatch, is_packed: bool) -> list[_Sequence]:
        """The whole microbatch as one sequence, or each of its samples."""
        if is_packed:
            return [_Sequence(microbatch, whole, PACKED)]
        if microbatch.forest.has_branches:
            raise ValueError("Samples share a prefix, but this stage takes one sample at a time.")
        lengths = microbatch.forest.lengths
        samples = zip(*(each.split(lengths) for each in whole[:3]), self._caches(microbatch), strict=True)
        return [
            _Sequence(
                replace(microbatch, forest=Forest.of_separate([len(inputs[0])]), seed=(*microbatch.seed, number)),
                Inputs(*inputs),
                self.facts.attention,
            )
            for number, inputs in enumerate(samples)
        ]

    def _pass(self, sequence: _Sequence) -> Pass:
        microbatch, inputs, attention = sequence
        self._seed_dropout(microbatch, "embedding")
        count = max((layer.index + 1 for layer in self.decoder.layers), default=1)
        packing = PackedSeqParams(microbatch, SampleBounds(microbatch.forest, inputs.tokens.device), {})
        return Pass(packing, self.skeleton.layer_calls(inputs, attention, count))

    def _head_input(self, sequence: _Sequence, hidden: Tensor) -> Tensor:
        self._seed_dropout(sequence.microbatch, "head")
        last_output = hidden.reshape(1, len(hidden), *self.facts.stream_shape)
        return self.skeleton.head_input(sequence.inputs._replace(cache=None), sequence.attention, last_output)[0]

    def _seed_dropout(self, microbatch: Microbatch, place: str) -> None:
        if self.facts.is_random:
            seed_default(self._options.device, *microbatch.seed, place)

    def _caches(self, microbatch: Microbatch) -> list[Any]:
        """In generation, each sample's cache of `transformers`."""
        kv_cache = microbatch.kv_cache
        if kv_cache is None or not self.facts.decodes:
            return [None] * len(microbatch.forest.lengths)
        by_slot: dict[int, Any] = kv_cache.state_of(self, lambda slots: {})
        for slot, new in zip(kv_cache.bounds.slots, kv_cache.bounds.positions, strict=True):
            if new.start == 0:
                by_slot[slot] = self._new_cache()
        return [by_slot[slot] for slot in kv_cache.bounds.slots]

    def _new_cache(self) -> Any:
        """A model sizes its masks by the cache's first layer of each kind. So other stages' layers stand for ours."""
        from transformers import DynamicCache

        cache = DynamicCache(config=self.skeleton.model.config)
        own = [layer.index for layer in self.decoder.layers if not layer.is_packed and layer.index < len(cache.layers)]
        by_kind = {type(cache.layers[index]): cache.layers[index] for index in own}
        for index, layer in enumerate(cache.layers):
            if index not in own:
                cache.layers[index] = by_kind.get(type(layer), layer)
        return cache

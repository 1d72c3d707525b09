"""All the model chunks that one rank holds, as one module."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, VocabParallelEmbedding
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from framework.errors import UserError
from framework.model.nn.adapters import Adapters
from framework.model.nn.chunk import Chunk, ChunkOptions
from framework.model.nn.linears import QueuedLinear
from framework.model.nn.megatron_chunk import MegatronChunk
from framework.model.nn.microbatch import Microbatch
from framework.model.nn.stage_layer import StageLayer
from framework.model.nn.transformers_chunk import TransformersChunk
from framework.model.nn.vocab_embedding import VocabEmbedding
from framework.model.ops.kernels import RuntimeModule
from framework.model.ops.nf4 import NF4Columns
from framework.model.spec.architecture import EMBEDDING, StageLayers, of_word_embedding
from framework.model.spec.blocks.experts import EXPERTS
from framework.model.spec.parameter import COLUMNS, ROWS
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.peft import adapters_of
from framework.model.spec.tensor_shard import TensorShard
from framework.model.spec.validation import KEY


class RankModel(nn.Module):
    """One rank's model chunks. They are built on the meta device, so that they can be sharded before allocation."""

    def __init__(self, param_index: ParameterIndex, stages: Mapping[int, StageLayers], options: ChunkOptions) -> None:
        """`stages` maps the number of each of this rank's stages to its layers."""
        super().__init__()
        self.param_index = param_index
        self.runtime = options.runtime
        self.sequence_parallel = options.sequence_parallel
        self.cp = options.cp
        self._tied = param_index.architecture.share_embeddings_and_output_weights
        kind = TransformersChunk if param_index.architecture.transformers else MegatronChunk
        with torch.device("meta"):
            self.chunks: dict[int, Chunk] = {
                stage: kind(param_index.architecture, part, options) for stage, part in stages.items()
            }
        for stage, chunk in self.chunks.items():
            self.add_module(f"stage{stage}", chunk)
        self._share_embedding(self.chunks[min(stages)], self.chunks[max(stages)])

        for module in self.modules():
            if isinstance(module, RuntimeModule):
                module.runtime = options.runtime
        layers = [module for module in self.modules() if isinstance(module, StageLayer)]
        for layer in layers:
            layer.recomputes = options.recompute
            layer.forward_only = layer.index < param_index.forward_only_layers
            if self.cp.size > 1 and not layer.can_split_tokens:
                raise UserError(
                    f"{KEY}.layer_spec gives layer {layer.index} an attention of its own, which would see "
                    "only one rank's tokens. Keep its core_attention, or set parallelism.cp and .edge_cp to 1."
                )
        self._apply_peft(layers, options.tp)

    def _apply_peft(self, layers: list[StageLayer], tp: ProcessGroup) -> None:
        """Freezes, quantizes and adds adapters, as the parameter index says."""
        layer_around = {module: layer for layer in layers for module in layer.modules()}
        for name, module, attribute in list(self.owners()):
            spec = self.param_index[name]
            module.get_parameter(attribute).requires_grad_(spec.learns is not None)
            if isinstance(module, VocabEmbedding):
                module.add_adapters(name, self.param_index)
                continue
            has_adapters = bool(adapters_of(self.param_index, name))
            if not has_adapters and not spec.quantized:
                continue
            if not isinstance(module, QueuedLinear):
                raise UserError(f"{KEY}.layer_spec puts {name} in a module of its own, which peft cannot adapt.")
            if has_adapters:
                module.adapters = Adapters(module, name, self.param_index, tp)
                layer_around[module].microbatch_users.append(module.adapters)
            if spec.quantized:
                shard = TensorShard.of(spec, tp.rank(), tp.size())
                module.nf4 = NF4Columns(*shard.axes[COLUMNS][0])
                packed = torch.empty(shard.shape[ROWS], module.nf4.row_bytes, dtype=torch.uint8, device="meta")
                module.weight = nn.Parameter(packed, requires_grad=False)

    def _share_embedding(self, first: Chunk, last: Chunk) -> None:
        if not (first.stage_layers.has_embedding and last.stage_layers.has_head and (self._tied or last.mtp)):
            return
        if self._tied:
            last.output_layer = first.embedding["word_embeddings"]
        else:
            last.embedding["word_embeddings"] = first.embedding["word_embeddings"]
        # The head's gradients are summed first and each stage's lookups after them, so that it makes no
        # difference, not even in rounding, how a schedule interleaves the two stages.
        first.deferred_lookups = []
        last.deferred_lookups = []

    def forward(self, stage: int, inputs: Tensor, microbatch: Microbatch) -> Tensor:
        return self.chunks[stage](inputs, microbatch)

    def owners(self) -> Iterator[tuple[str, nn.Module, str]]:
        """Yields each parameter's global name, module and attribute. A tied head has the embedding's name."""
        seen: set[tuple[nn.Module, str]] = set()
        for chunk in self.chunks.values():
            for name, module, attribute in chunk.owners():
                if (module, attribute) not in seen:
                    seen.add((module, attribute))
                    is_tied = self._tied and name.startswith("output_layer.")
                    yield EMBEDDING.removesuffix("weight") + attribute if is_tied else name, module, attribute

    def load(self, initial: Callable[[str], Tensor], device: torch.device) -> None:
        """Gives every parameter its whole value in fp32. It is for one process, which has no data parallelism."""
        for name, module, attribute in list(self.owners()):
            setattr(module, attribute, nn.Parameter(initial(name).to(device, torch.float32)))

    def classes_of(self, name: str, module: nn.Module) -> list[type]:
        """The torch and Megatron classes that the module of the parameter `name` stands in for."""
        if isinstance(module, VocabEmbedding):
            embedding: list[type] = [nn.Embedding, VocabParallelEmbedding]
            head: list[type] = [nn.Linear, ColumnParallelLinear]
            if not of_word_embedding(name):
                return head
            return embedding + head if self._tied else embedding
        return [type(module), nn.Linear] if isinstance(module, QueuedLinear) else [type(module)]

    def skip_frozen_gradients(self) -> None:
        """Turns off the gradients of modules that `optimizer.groups` freezes. Call it once the weights are allocated.

        One kernel computes the gradients of a module's parameters, for all experts. So it is skipped only as a whole.
        """
        kernels = defaultdict(list)
        for name, module, attribute in self.owners():
            if self.param_index[name].learns:
                path = re.sub(rf"{EXPERTS}\.\d+", EXPERTS, name.rpartition(".")[0])
                kernels[path].append((self.param_index[name].frozen, module.get_parameter(attribute)))
        for parameters in kernels.values():
            if all(is_frozen for is_frozen, _ in parameters):
                for _, parameter in parameters:
                    parameter.requires_grad_(False)

    def finish_gradients(self) -> None:
        """Adds the deferred gradients of embedding lookups. Call it after the step's last action."""
        for chunk in self.chunks.values():
            self.runtime.queue.finish(chunk.deferred_lookups or [])

"""The index of a model's parameters by global name."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from framework.model.spec.architecture import EMBEDDING, HEAD, Architecture, StageLayers, layer_of
from framework.model.spec.blocks import blocks_of
from framework.model.spec.blocks.experts import expert_of
from framework.model.spec.layer_costs import LayerCosts
from framework.model.spec.parameter import ParameterSpec
from framework.model.spec.tensor_names import renamed, tensor_names


class LogicalTensor(NamedTuple):
    """A tensor as Hugging Face has it, such as a `q_proj`, and the global name of the parameter that holds it."""

    name: str
    parameter: str


@dataclass(frozen=True)
class ParameterIndex(Mapping[str, ParameterSpec]):
    """Maps each parameter's global name to its `ParameterSpec`, in model order. A tied head is left out."""

    architecture: Architecture
    specs: Mapping[str, ParameterSpec]
    module_names: Mapping[str, str] = field(default_factory=dict)
    """The model family's names in `transformers`, where they are not Llama's."""
    token_ids: tuple[int, ...] = ()
    """The tokens whose rows of a frozen embedding or head train as a parameter of their own."""
    lora_dropout: float = 0.0

    def __getitem__(self, name: str) -> ParameterSpec:
        return self.specs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.specs)

    def __len__(self) -> int:
        return len(self.specs)

    def tensor_names(self, name: str) -> list[str]:
        """A parameter's names in `transformers`: one for each projection, or one if the family fuses them too."""
        if general := self.architecture.transformers:
            return [renamed(general.tensor_name(name), self.module_names)]
        return tensor_names(name, self.get(name, self[EMBEDDING]).projections, self.module_names)

    @cached_property
    def logical_tensors(self) -> list[LogicalTensor]:
        """The tensors that have a gradient, in model order. Ranks refer to them by their index in this list."""
        parameters = [name for name, spec in self.items() if spec.has_gradient]
        return [LogicalTensor(name, parameter) for parameter in parameters for name in self.tensor_names(parameter)]

    @cached_property
    def trained(self) -> list[str]:
        """The names of the trainable parameters, which are those that a checkpoint holds."""
        return [name for name, spec in self.items() if spec.learns]

    @cached_property
    def has_adapters(self) -> bool:
        """Whether it has adapters, so that of the base model only `peft.modules_to_save` train."""
        return len(self.trained) < len(self)

    @property
    def head(self) -> str:
        """The name of the output head's weight, which is the embedding's if they are tied."""
        return HEAD if HEAD in self else EMBEDDING

    @cached_property
    def forward_only_layers(self) -> int:
        """The number of leading layers that need no backward pass."""
        return max(0, min(self._first_trained, self.architecture.num_layers))

    def has_backward(self, stage: StageLayers) -> bool:
        end = stage.layers.stop + 1 if stage.has_head else stage.layers.stop
        return end > self._first_trained

    @cached_property
    def _first_trained(self) -> int:
        """The first layer with a gradient. The embedding counts as -1, and the head as one layer beyond the last."""
        head = self.architecture.num_layers

        def depth(name: str) -> int:
            if name.startswith("embedding."):
                return -1
            layer = layer_of(name)
            return head if layer is None else layer

        learning = (name for name, spec in self.items() if spec.learns in ("backprop", "balancing") and not spec.frozen)
        return min(map(depth, learning), default=head + 1)

    def alike(self, layers: Iterable[int]) -> Counter[int]:
        """Groups these layers by their parameters. Returns one layer of each kind, with the number of that kind."""
        firsts: dict[int, int] = {}
        return Counter(firsts.setdefault(self._kinds[layer], layer) for layer in layers)

    @cached_property
    def by_layer(self) -> dict[int | None, dict[str, ParameterSpec]]:
        """Each layer's parameters, and under `None` all others. Of the routed experts, the first stands for all."""
        layers: dict[int | None, dict] = {layer: {} for layer in [*range(self.architecture.num_layers), None]}
        for name, spec in self.items():
            if not expert_of(name):
                layers[layer_of(name)][name] = spec
        return layers

    def costs(self, layer: int | None) -> LayerCosts:
        """What the layer with this index costs. `None` stands for all the layers of multi-token prediction."""
        return self._costs[None if layer is None else self._kinds[layer]]

    def layer_flops(self, layer: int | None, sample_tokens: float) -> tuple[float, float, float]:
        return self.costs(layer).flops(sample_tokens)

    @property
    def head_flops(self) -> float:
        """The FLOPs of the output head's forward and backward passes, per supervised token."""
        return 2 * self[EMBEDDING].size * self.head_matmuls * (1 + self.architecture.mtp_num_layers)

    @property
    def head_matmuls(self) -> int:
        return 3 if self[self.head].has_gradient else 2

    @cached_property
    def _costs(self) -> dict[int | None, LayerCosts]:
        """The costs of the first layer of each kind, and under `None` those of multi-token prediction."""
        model = self.architecture
        costs: dict[int | None, LayerCosts] = {}
        for layer in set(self._kinds):
            blocks = {f"decoder.layers.{layer}.{block.slot.name}": block for block in blocks_of(model, layer)}
            costs[layer] = LayerCosts.of(blocks, self.by_layer[layer], layer >= self.forward_only_layers)
        mtp_blocks = {
            f"mtp.layers.{depth}.transformer_layer.{block.slot.name}": block
            for depth in range(model.mtp_num_layers)
            for block in blocks_of(model, model.num_layers + depth)
        }
        mtp_specs = {name: spec for name, spec in self.by_layer[None].items() if name.startswith("mtp.")}
        costs[None] = LayerCosts.of(mtp_blocks, mtp_specs, has_backward=True)
        return costs

    @cached_property
    def _kinds(self) -> list[int]:
        """For each layer, the first one that has the same sizes and parameters, and makes the same passes."""
        described = [
            (
                layer < self.forward_only_layers,
                self.architecture.of_layer(layer),
                [(name.removeprefix(f"decoder.layers.{layer}."), spec) for name, spec in specs.items()],
            )
            for layer, specs in self.by_layer.items()
            if layer is not None
        ]
        return list(map(described.index, described))

"""Every weight of a model by its global name, and the arithmetic that follows from them. It needs no torch."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from framework.model.spec.architecture import EMBEDDING, FINAL_NORM, HEAD, Architecture, StageLayers, layer_of

ROWS, COLUMNS = 0, 1
EXPERTS, ROUTER = "mlp.experts.local_experts", "mlp.router"
_ROUTING_TENSORS = 4

_PROJECTIONS = {
    "linear_proj": "o_proj",
    "linear_fc1": "up_proj",
    "linear_fc2": "down_proj",
    "linear_q_proj": "q_proj",
    "linear_q_down_proj": "q_a_proj",
    "linear_q_up_proj": "q_b_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "linear_kv_up_proj": "kv_b_proj",
}


@dataclass(frozen=True)
class ParameterSpec:
    shape: tuple[int, ...]
    split: int | None = None
    """The axis along which tensor-parallel ranks share it out. Without one, each has a duplicate."""
    partial: bool = False
    """Whether a duplicate serves its own rank's heads or channels only, so that their gradients add up."""
    parts: Mapping[str, int] = field(default_factory=dict)
    """The rows of each projection that it holds, by the name that Hugging Face models give it."""
    groups: int = 1
    """Its rows are so many groups, each of which has its share of each part in turn."""
    learns: Literal["backprop", "locally"] | None = "backprop"
    lr_ratio: float = 1.0

    @classmethod
    def named(
        cls, name: str, shape: tuple[int, ...], split: int | None, layer: Architecture, partial: bool = False
    ) -> "ParameterSpec":
        """With the parts that a module of this name has in such a layer."""
        module, rows = name.split(".")[-2], shape[0]
        if module == "linear_qkv":
            keys = layer.num_query_groups * layer.kv_channels
            parts = {"q_proj": rows - 2 * keys, "k_proj": keys, "v_proj": keys}
            return cls(shape, split, partial, parts, layer.num_query_groups)
        if module == "linear_fc1" and layer.gated_linear_unit:
            return cls(shape, split, partial, {"gate_proj": rows // 2, "up_proj": rows // 2})
        return cls(shape, split, partial, {_PROJECTIONS[module]: rows} if module in _PROJECTIONS else {})

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class ParameterIndex(Mapping[str, ParameterSpec]):
    """In model order. A tied head is not in it."""

    architecture: Architecture
    weights: Mapping[str, ParameterSpec]
    adapter_scale: float = 0.0
    """What the product of an adapter's two matrices is multiplied by."""

    def __getitem__(self, name: str) -> ParameterSpec:
        return self.weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.weights)

    def __len__(self) -> int:
        return len(self.weights)

    @cached_property
    def trained(self) -> list[str]:
        """What a checkpoint holds."""
        return [name for name, weight in self.items() if weight.learns]

    @property
    def is_frozen(self) -> bool:
        """Whether only adapters train."""
        return self[EMBEDDING].learns is None

    @property
    def head(self) -> str:
        """The name of the head's weight."""
        return HEAD if HEAD in self else EMBEDDING

    @cached_property
    def forward_only_layers(self) -> int:
        """So many first layers have nothing to learn from a backward pass."""
        layers = (layer_of(name) or 0 for name, weight in self.items() if weight.learns == "backprop")
        return min(layers, default=self.architecture.num_layers)

    def has_backward(self, part: StageLayers) -> bool:
        return not self.is_frozen or part.layers.stop > self.forward_only_layers

    def layer_flops(self, layer: int | None, sample_tokens: float) -> tuple[float, float, float]:
        """For each token of a sample of this length: the forward pass, the input gradient and the weight gradient.

        `None` stands for the layers of multi-token prediction.
        """
        products = attention = weight_gradient = 0.0
        for name, weight, use in self._used[layer]:
            products += (flops := 2 * use * weight.size * (len(weight.shape) > 1))
            attention += 2 * weight.shape[-1] * sample_tokens * name.endswith("linear_proj.weight")
            weight_gradient += flops * (weight.learns == "backprop")
        has_backward = layer is None or layer >= self.forward_only_layers
        return products + attention, (products + 2 * attention) * has_backward, weight_gradient

    @property
    def head_flops(self) -> float:
        """Of the head's forward pass and its gradients, for each supervised token."""
        return 2 * self[EMBEDDING].size * (3 - self.is_frozen) * (1 + self.architecture.mtp_num_layers)

    def inner_activations(self, layer: int | None, tp: int) -> float:
        """The numbers that a layer's attention and MLP keep on one rank for the backward pass, for each token."""
        model, sharded, whole = self.architecture, 0.0, 0.0
        for name, weight, use in self._used[layer]:
            if len(weight.shape) != 2:
                continue
            outputs, inputs = weight.shape
            if name.endswith("linear_qkv.weight"):  # A norm of the queries and keys keeps them a second time.
                sharded += outputs + (outputs - weight.parts["v_proj"]) * model.qk_layernorm
            elif name.endswith("linear_fc2.weight"):
                # SwiGLU's result is made again. An expert keeps it with and without its gate, and its own input.
                routed, remade = EXPERTS in name, model.has_swiglu and EXPERTS not in name
                sharded += use * inputs * (not remade) * (1 + routed + (not model.has_swiglu))
                whole += use * outputs * routed
            elif ROUTER in name:  # It keeps its input in fp32, and several numbers an expert.
                whole += 2 * (inputs + _ROUTING_TENSORS * outputs)
            elif weight.split is not None and name.endswith(".weight"):
                sharded += use * weight.shape[weight.split] * (1 + model.multi_latent_attention * ("_up_" in name))
            else:
                whole += min(weight.shape)
        return sharded / tp + whole

    def largest_product(self, layer: int, tp: int) -> float:
        """The most inputs and outputs that one of the layer's products has on one rank, for each token."""
        return max(
            (self.architecture.moe_router_topk if EXPERTS in name else 1) * _sides(weight, tp)
            for name, weight, _ in self._used[layer]
        )

    def deferred_activations(self, layer: int | None, tp: int) -> float:
        """The numbers that its weight gradients wait with, for each token: each matrix's input and output gradient."""
        return sum(
            use * _sides(weight, tp)
            for name, weight, use in self._used[layer]
            if weight.learns == "backprop" and name.endswith(".weight") and len(weight.shape) == 2
        )

    @cached_property
    def _used(self) -> dict[int | None, list[tuple[str, ParameterSpec, float]]]:
        """Each layer's weights, with the share of the tokens that go through them."""
        model = self.architecture
        used: dict[int | None, list[tuple[str, ParameterSpec, float]]] = {
            n: [] for n in [*range(model.num_layers), None]
        }
        for name, weight in self.items():
            if name.startswith(("decoder.layers.", "mtp.")):
                use = model.moe_router_topk / (model.num_moe_experts or 1) if EXPERTS in name else 1.0
                used[layer_of(name)].append((name, weight, use))
        return used


def _sides(weight: ParameterSpec, tp: int) -> float:
    return sum(size / (tp if axis == weight.split else 1) for axis, size in enumerate(weight.shape))


def list_parameters(model: Architecture) -> ParameterIndex:
    """Of an architecture that some Hugging Face family has. Any other is built and looked at: see `survey`."""
    table, norm = ParameterSpec((model.vocab_size, model.hidden_size), ROWS), ParameterSpec((model.hidden_size,))
    weights = {EMBEDDING: table}
    for number in range(model.num_layers):
        weights |= {f"decoder.layers.{number}.{name}": weight for name, weight in _layer(model.of_layer(number))}
    head = {} if model.share_embeddings_and_output_weights else {HEAD: table}
    return ParameterIndex(model, weights | {FINAL_NORM: norm} | head)


def _layer(layer: Architecture) -> Iterator[tuple[str, ParameterSpec]]:
    hidden, head = layer.hidden_size, layer.kv_channels

    def linear(module: str, shape: tuple[int, int], split: int, bias: bool) -> Iterator[tuple[str, ParameterSpec]]:
        yield f"{module}.weight", ParameterSpec.named(f"{module}.weight", shape, split, layer)
        if bias:
            yield (
                f"{module}.bias",
                ParameterSpec.named(f"{module}.bias", shape[:1], ROWS if split == ROWS else None, layer),
            )

    def mlp(module: str, width: int) -> Iterator[tuple[str, ParameterSpec]]:
        yield from linear(f"{module}.linear_fc1", (2 * width, hidden), ROWS, layer.add_mlp_bias)
        yield from linear(f"{module}.linear_fc2", (hidden, width), COLUMNS, layer.add_mlp_bias)

    queries, keys = layer.num_attention_heads * head, layer.num_query_groups * head
    yield "input_layernorm.weight", ParameterSpec((hidden,))
    qkv_bias = layer.add_qkv_bias or layer.add_bias_linear
    yield from linear("self_attention.linear_qkv", (queries + 2 * keys, hidden), ROWS, qkv_bias)
    yield from linear("self_attention.linear_proj", (hidden, queries), COLUMNS, layer.add_bias_linear)
    for norm in ("q_layernorm", "k_layernorm") * layer.qk_layernorm:
        yield f"self_attention.{norm}.weight", ParameterSpec((head,), partial=True)
    yield "pre_mlp_layernorm.weight", ParameterSpec((hidden,))
    if layer.num_moe_experts and layer.moe_ffn_hidden_size:
        yield "mlp.router.weight", ParameterSpec((layer.num_moe_experts, hidden), partial=True)
        for expert in range(layer.num_moe_experts):
            yield from mlp(f"{EXPERTS}.{expert}", layer.moe_ffn_hidden_size)
    else:
        yield from mlp("mlp", layer.ffn_hidden_size)

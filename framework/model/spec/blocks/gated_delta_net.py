"""Gated DeltaNet (Yang et al. 2024): linear attention with a state of fixed size, as in Qwen3.5."""

from dataclasses import replace

from framework.model.spec.architecture import Architecture, LinearAttention
from framework.model.spec.blocks.base import ATTENTION_SLOT, BlockSpec, KernelInputs, Parameters
from framework.model.spec.parameter import COLUMNS, ROWS, ParameterSpec

CHUNK_TOKENS = 64
"""The tokens that the delta rule takes at once."""
OUTPUT_NORM = "out_layernorm"


class GatedDeltaNetSpec(BlockSpec):
    """Two linear layers give each key head its query, key, values, output gates, write strengths and decays.

    The first three pass a short causal convolution. All parameters have their rows by key head, for `tp`.
    """

    slot = ATTENTION_SLOT
    hf_names = {"linear_out": "out_proj"}

    @staticmethod
    def is_in(layer: Architecture) -> bool:
        return layer.linear_attention is not None

    @property
    def sizes(self) -> LinearAttention:
        assert self.layer.linear_attention is not None
        return self.layer.linear_attention

    @property
    def widths(self) -> dict[str, int]:
        """The channels of each projection, in the order in which the two linear layers have them."""
        sizes = self.sizes
        keys = sizes.num_key_heads * sizes.key_head_dim
        values = sizes.num_value_heads * sizes.value_head_dim
        return {"q": keys, "k": keys, "v": values, "z": values, "b": sizes.num_value_heads, "a": sizes.num_value_heads}

    @property
    def conv_width(self) -> int:
        return sum(self.widths[name] for name in "qkv")

    @property
    def first_width(self) -> int:
        """The outputs of the first linear layer. The second has the rest."""
        return self.conv_width + (self.widths["z"] if self.sizes.fuses_output_gate else 0)

    def parameters(self) -> Parameters:
        sizes = self.sizes
        hidden = self.layer.hidden_size
        for name in "A_log", "dt_bias":
            yield name, ParameterSpec((sizes.num_value_heads,), ROWS)
        yield from self._linear("linear_in", (self.first_width, hidden), ROWS)
        yield from self._linear("linear_gates", (sum(self.widths.values()) - self.first_width, hidden), ROWS)
        convolution = ParameterSpec((self.conv_width, 1, sizes.conv_kernel_dim), ROWS)
        yield "conv1d.weight", self.with_projections("conv1d", convolution)
        yield f"{OUTPUT_NORM}.weight", ParameterSpec((sizes.value_head_dim,), partial=True)
        yield from self._linear("linear_out", (hidden, self.widths["v"]), COLUMNS)

    def with_projections(self, module: str, spec: ParameterSpec) -> ParameterSpec:
        if not self.is_in(self.layer):
            return spec
        if module == "conv1d":
            projections = {f"conv1d:{name}": self.widths[name] for name in "qkv"}
        elif module not in ("linear_in", "linear_gates"):
            return super().with_projections(module, spec)
        elif self.sizes.fuses_output_gate:  # These are stored by key head already.
            return replace(spec, projections={"in_proj_qkvz" if module == "linear_in" else "in_proj_ba": spec.shape[0]})
        elif module == "linear_in":
            projections = {f"in_proj_qkv:{name}": self.widths[name] for name in "qkv"}
        else:
            projections = {f"in_proj_{name}": self.widths[name] for name in "zba"}
        return replace(spec, projections=projections, groups=self.sizes.num_key_heads)

    def saved_activations(self, tp: int) -> float:
        """The outputs of the two linear layers, and the input of the last. All between is recomputed."""
        return (sum(self.widths.values()) + self.widths["v"]) / tp

    def temporary_activations(self, tp: int) -> float:
        """Those of the reference kernel, with their gradients."""
        key = self.sizes.key_head_dim
        value = self.sizes.value_head_dim
        of_head = 8 * CHUNK_TOKENS + 12 * key + 12 * value + 2 * key * value / CHUNK_TOKENS
        return (self.sizes.num_value_heads * of_head + 4 * self.conv_width) / tp

    def mixing_flops(self, sample_tokens: float) -> float:
        """A token reads its head's state twice, and adds to it once."""
        return 3 * 2 * self.widths["v"] * self.sizes.key_head_dim

    @property
    def needs_whole_samples(self) -> bool:
        return True

    def kernel_inputs(self, tp: int) -> KernelInputs:
        values = self.sizes.num_value_heads // tp, self.sizes.value_head_dim
        return KernelInputs(norms=[(values, self.layer.layernorm_epsilon)])

    def tp_sizes(self) -> list[tuple[str, int]]:
        return [("key heads of linear attention", self.sizes.num_key_heads)]

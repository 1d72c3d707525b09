"""What is known of a model that runs through the layers of `transformers`, as plain data.

Nothing here is written by hand for a `model_type`. `model/hf/general/` finds it out by running the model.
"""

import re
from dataclasses import dataclass
from typing import Literal

from framework.model.spec.parameter import ParameterSpec

NativeAttention = Literal["sdpa", "eager"]


def is_router(path: str) -> bool:
    """Whether a module of a layer chooses its experts, by the names that `transformers` has for that."""
    return path.rpartition(".")[2] in ("router", "gate")


@dataclass(frozen=True)
class TransformersLayer:
    """One decoder layer."""

    parameters: dict[str, ParameterSpec]
    """By their names within the layer. Those with `projections` are in our linear layers."""
    outputs: int
    """The length of the tuple that it returns, or 0 if it returns the hidden states alone."""
    is_packed: bool = False
    """Whether it takes a whole microbatch, with our attention. Otherwise it takes one sample at a time."""
    saved_activations: float = 0.0
    attention_width: int = 0
    """The channels of all its query heads and of their outputs."""
    window: int | None = None


@dataclass(frozen=True)
class TransformersModel:
    """The parts of a causal language model of `transformers`, and the ways in which they have been proven to run."""

    config: str
    """Its config.json."""
    embedding_path: str
    layers_path: str
    head_path: str
    before: dict[str, ParameterSpec]
    """The other parameters that are used before the first layer, by their names in `transformers`."""
    layers: tuple[TransformersLayer, ...]
    after: dict[str, ParameterSpec]
    """Those that are used only after the last."""
    stream_shape: tuple[int, ...]
    """The shape of a token's hidden states between two layers."""
    has_head_bias: bool = False
    is_random: bool = False
    """Whether it has dropout, or other noise in training."""
    experts_per_token: int = 0
    length_limits: tuple[int, ...] = ()
    attention: NativeAttention = "eager"
    """The implementation in the layers that take one sample at a time."""
    ends_are_packed: bool = False
    """Whether what comes before the first layer and after the last takes a whole microbatch. If not, no layer does."""
    decodes: bool = False
    """Whether generation may keep a cache. Otherwise it computes the whole sample again for each token."""
    obstacle_to_splitting: str | None = None
    """Why all its layers must be in one stage, if they must."""

    def tensor_name(self, parameter: str) -> str:
        """Converts a parameter's global name to its name in `transformers`."""
        prefixes = {
            "embedding.word_embeddings.": f"{self.embedding_path}.",
            "embedding.": "",
            "decoder.layers.": f"{self.layers_path}.",
            "decoder.": "",
            "output_layer.": f"{self.head_path}.",
        }
        ours = next(prefix for prefix in prefixes if parameter.startswith(prefix))
        rest = re.sub(r"^(\d+)\.module\.", r"\1.", parameter.removeprefix(ours))
        return prefixes[ours] + re.sub(r"(lora_[AB])_\w+$", r"\1.weight", rest)

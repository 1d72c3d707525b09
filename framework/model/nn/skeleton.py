"""A model of `transformers` without its weights, whose own `forward` tells a stage how to call its layers.

Each model makes its own positions and masks, and has its own steps before the first layer and after the last. So a
stage runs that code, with layers that only note their arguments, and then calls its real layers with those.
"""

import inspect
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from framework.model.nn.extensions import hiding_extensions
from framework.model.spec.transformers_model import TransformersModel
from framework.system.terminal import quietly

_CACHE_ARGUMENTS = "cache", "past_key_values", "cache_params"


class LayerCall(NamedTuple):
    """The arguments with which the model calls a layer."""

    hidden_states: Tensor
    args: tuple
    kwargs: dict[str, Any]


class Inputs(NamedTuple):
    """One sequence for the model. A stage without the embedding has zeros for `tokens` and `embedded`."""

    tokens: Tensor
    embedded: Tensor
    positions: Tensor
    cache: Any = None


class _Reached(Exception):
    """Ends a forward pass early. It is no error."""


def read_config(text: str) -> Any:
    """Reads a config.json as `from_pretrained` does."""
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder, quietly():
        Path(folder, "config.json").write_text(text, encoding="utf-8")
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def build_model(config: str, device: str, dtype: torch.dtype = torch.float32) -> Any:
    """Builds the model with eager attention, which is each model's own definition, and with plain PyTorch kernels."""
    from transformers import AutoModelForCausalLM

    with hiding_extensions(), quietly(), torch.device(device):
        return AutoModelForCausalLM.from_config(
            read_config(config), dtype=dtype, attn_implementation="eager", trust_remote_code=False
        )


def owner_of(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute


class Skeleton:
    """Runs the model's `forward` without its layers and its head."""

    def __init__(self, facts: TransformersModel, own: Iterable[int], dtype: torch.dtype, device: torch.device) -> None:
        """The layers in `own` get their constant buffers. Outside the layers, all weights are zeros without memory."""
        self.model = build_model(facts.config, "meta", dtype)
        self.layers = self.model.get_submodule(facts.layers_path)
        self.head = self.model.get_submodule(facts.head_path)
        self._facts = facts
        self._embedding = self.model.get_submodule(facts.embedding_path)
        self._calls: list[LayerCall] = []
        self._layer_count: int | None = None
        self._last_output: Tensor | None = None
        arguments = inspect.signature(self.model.forward).parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), "cache")

        outside = [module for _, module in self.model.named_modules(memo={self.layers})]
        self._compute_buffers([*outside, *(module for index in own for module in self.layers[index].modules())], device)
        for module in outside:
            tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for attribute, value in (each for each in tensors if each[1].is_meta):
                zeros = torch.zeros((), dtype=value.dtype, device=device).expand(value.shape)
                setattr(module, attribute, nn.Parameter(zeros, requires_grad=False))

        for layer in self.layers:
            layer.forward = self._note_call
        self.head.forward = self._stop
        del self._embedding.weight
        self._embedding.padding_idx = None
        self._embedding.register_forward_pre_hook(self._number_rows)

    def layer_calls(self, inputs: Inputs, attention: str, count: int) -> list[LayerCall]:
        """Returns the calls of the first `count` layers."""
        self._layer_count = count
        with suppress(_Reached):
            self.logits(inputs, attention)
        calls = self._calls
        self._calls = []
        self._layer_count = None
        return calls

    def head_input(self, inputs: Inputs, attention: str, last_output: Tensor) -> Tensor:
        """Returns what the model hands to its head, if its last layer returns `last_output`."""
        self._last_output = last_output
        try:
            self.logits(inputs, attention)
        except _Reached as reached:
            return reached.args[0]
        finally:
            self._calls = []
            self._last_output = None
        raise RuntimeError("it does not call its head")

    def logits(self, inputs: Inputs, attention: str) -> Tensor:
        """Runs the model's `forward`. It gets as far as the logits only if the head has been given a `forward`."""
        self._calls = []
        self.use_attention(attention)
        self._embedding.weight = inputs.embedded
        cache = {} if inputs.cache is None else {self._cache_argument: inputs.cache}
        try:
            with quietly():
                return self.model(
                    input_ids=inputs.tokens[None], position_ids=inputs.positions[None], use_cache=bool(cache), **cache
                ).logits
        finally:
            self._embedding.weight = inputs.embedded.detach()[:0].clone()

    def call_layer(self, index: int, hidden_states: Tensor, call: LayerCall, attention: str) -> Tensor:
        """Runs the real layer."""
        self.use_attention(attention)
        layer = self.layers[index]
        with quietly():
            output = type(layer).forward(layer, hidden_states, *call.args, **call.kwargs)
        return output if isinstance(output, Tensor) else output[0]

    def use_attention(self, attention: str) -> None:
        if self.model.config._attn_implementation != attention:
            self.model.config._attn_implementation = attention

    def _note_call(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        outputs = self._facts.layers[len(self._calls)].outputs
        self._calls.append(LayerCall(hidden_states, args, kwargs))
        if len(self._calls) == self._layer_count:
            raise _Reached
        if len(self._calls) == len(self.layers) and self._last_output is not None:
            hidden_states = self._last_output
        return (hidden_states, *[None] * (outputs - 1)) if outputs else hidden_states

    @staticmethod
    def _stop(hidden_states: Tensor) -> Tensor:
        raise _Reached(hidden_states)

    @staticmethod
    def _number_rows(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        """The embedding's table is the rows that we have looked up, so that it can still scale them in its own way."""
        return torch.arange(args[0].numel(), device=args[0].device).view(args[0].shape)

    @torch.no_grad()
    def _compute_buffers(self, modules: list[nn.Module], device: torch.device) -> None:
        """Computes the buffers that no file holds, such as RoPE's frequencies, as `from_pretrained` does."""
        buffers = [
            (module, name)
            for module in modules
            for name in module._non_persistent_buffers_set
            if getattr(module, name, None) is not None
        ]
        with torch.device("cpu"):
            for module, name in buffers:
                setattr(module, name, torch.zeros_like(getattr(module, name), device="cpu"))
            for module in dict.fromkeys([*(module for module, _ in buffers), self.model.base_model]):
                self.model._init_weights(module)
        for module, name in buffers:
            setattr(module, name, getattr(module, name).to(device))

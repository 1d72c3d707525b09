"""A decoder layer of `transformers`, with our linear layers and, where a trial has allowed it, our attention."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from framework.model.nn.core_attention import PackedSeqParams, attend
from framework.model.nn.linears import PlainLinear
from framework.model.nn.skeleton import LayerCall, Skeleton, owner_of
from framework.model.nn.stage_layer import StageLayer
from framework.model.ops.attention import AttentionOptions
from framework.model.ops.kernels import RuntimeModule
from framework.model.ops.randomness import seed_default
from framework.model.spec.parameter import ParameterSpec
from framework.model.spec.transformers_model import TransformersModel, is_router
from framework.system.devices import autocast

PACKED = "horseshoe"
"""The name of our attention in the registries of `transformers`."""
_WITHOUT_EFFECT = {"position_ids", "use_cache", "sliding_window", "output_attentions", "output_router_logits"}
"""Arguments of an attention function that say nothing new. The mask has the window."""

Attend = Callable[..., Tensor]
_attend: ContextVar[Attend] = ContextVar("attend")


class CausalMask(NamedTuple):
    """Stands in for a mask. A model that treats it as a tensor fails its trial, and keeps its own attention."""

    window: int | None


class Pass(NamedTuple):
    """One sequence, which is a whole microbatch or one of its samples, and how the model calls each layer for it."""

    packing: PackedSeqParams
    calls: Sequence[LayerCall]


class TransformersLayer(StageLayer, RuntimeModule):
    """Takes hidden states with a row for each token, and the microbatch's passes by whether they are packed."""

    def __init__(self, skeleton: Skeleton, facts: TransformersModel, index: int) -> None:
        super().__init__(index)
        self.module = skeleton.layers[index]
        self.is_packed = facts.layers[index].is_packed
        self._skeleton = skeleton
        self.facts = facts
        for name, spec in facts.layers[index].parameters.items():
            adopt(self.module, name, spec)
            if spec.projections and name.endswith(".weight"):
                path = name.removesuffix(".weight")
                self.module.set_submodule(path, PlainLinear(self.module.get_submodule(path)))
        for path, module in self.module.named_modules():
            if is_router(path):
                module.forward = functools.partial(_without_autocast, module, module.forward)

    def _forward(self, hidden: Tensor, passes: Mapping[bool, Sequence[Pass]]) -> Tensor:
        own = passes[self.is_packed]
        outputs = []
        by_pass = hidden.split([each.packing.microbatch.tokens for each in own])
        for (packing, calls), rows in zip(own, by_pass, strict=True):
            for user in self.microbatch_users:
                user.microbatch = packing.microbatch
            if self.facts.is_random:
                seed_default(hidden.device, *packing.microbatch.seed, "layer", self.index)
            # Some layers add to their input in place.
            inputs = rows.reshape(1, len(rows), *self.facts.stream_shape).clone()
            attention = PACKED if self.is_packed else self.facts.attention
            with attending(functools.partial(self._attend, packing, [])):
                output = self._skeleton.call_layer(self.index, inputs, calls[self.index], attention)
            outputs.append(output.reshape(rows.shape).to(hidden.dtype))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend(
        self,
        packing: PackedSeqParams,
        earlier: list[None],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        dropout: float = 0.0,
        scaling: float | None = None,
        s_aux: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        """Takes 1 x heads x tokens x head size. `earlier` counts the layer's calls, since each has its own cache."""
        unknown = [name for name, given in others.items() if given is not None and name not in _WITHOUT_EFFECT]
        if unknown or not isinstance(attention_mask, CausalMask):
            raise NotImplementedError(f"our attention cannot apply {unknown or 'this mask'}")
        earlier.append(None)
        query, key, value = (each[0].transpose(0, 1).contiguous() for each in (query, key, value))
        options = AttentionOptions(scaling, dropout, attention_mask.window, s_aux)
        return attend(self.runtime, packing, (self, len(earlier)), query, key, value, options)[None]


def _without_autocast(router: nn.Module, forward: Callable, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    """In 16 bits, a tenth of the tokens would get other experts. So a router computes as its weights are stored."""
    matrix = next((weight for weight in router.parameters() if weight.ndim > 1), hidden)
    with autocast(hidden.device, None):
        return forward(hidden.to(matrix.dtype), *args, **kwargs)


def adopt(root: nn.Module, name: str, spec: ParameterSpec) -> None:
    """Makes a parameter or a buffer of `transformers` a parameter on the meta device, with the shape in its `spec`."""
    module, attribute = owner_of(root, name)
    dtype = torch.float32 if spec.is_always_fp32 else getattr(module, attribute).dtype
    setattr(module, attribute, nn.Parameter(torch.empty(spec.shape, dtype=dtype, device="meta")))


@contextmanager
def attending(function: Attend) -> Iterator[None]:
    """Has `function` answer the calls of the attention that is named `PACKED`."""
    token = _attend.set(function)
    try:
        yield
    finally:
        _attend.reset(token)


def is_in_layer() -> bool:
    return _attend.get(None) is not None


@functools.cache
def register_attention() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    def attention(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return _attend.get()(*args, **kwargs), None

    def mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> CausalMask | None:
        """`use_vmap` says that the model has added a rule of its own."""
        return None if use_vmap else CausalMask(local_size)

    AttentionInterface.register(PACKED, attention)
    AttentionMaskInterface.register(PACKED, mask)

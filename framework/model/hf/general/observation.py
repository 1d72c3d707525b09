"""Runs a whole small model as `transformers` does, and notes how it is built and what each of its layers gives."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from framework.system.terminal import quietly


class NotAdmitted(Exception):
    """Says what a model does that the general path cannot."""


class Watch(TorchFunctionMode):
    """Shows each call of a torch function to `see`."""

    def __init__(self, see: Callable[[Any, list[Any]], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._see(func, tree_leaves((args, kwargs)))
        return func(*args, **(kwargs or {}))


@dataclass
class WholePass:
    """One sample's forward and backward passes. Each tensor has a row for each token, and keeps its gradient."""

    tokens: Tensor
    inputs: list[Tensor] = field(default_factory=list)
    """By layer."""
    outputs: list[Tensor] = field(default_factory=list)
    logits: Tensor = field(init=False)


class Observation:
    """What the passes of these samples show. Afterwards the model's parameters have their summed gradients."""

    def __init__(self, model: Any, samples: Sequence[Tensor]) -> None:
        self.model = model.train().requires_grad_()  # `from_pretrained` freezes nothing either.
        paths = {module: path for path, module in model.named_modules()}
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        if not isinstance(embedding, nn.Embedding) or type(head) is not nn.Linear:
            raise NotAdmitted("it does not have one embedding and one linear head")
        if embedding.weight.shape != head.weight.shape:
            raise NotAdmitted("its head does not have the shape of its embedding")
        self._layers = _largest_list(model)
        self.embedding_path = paths[embedding]
        self.layers_path = paths[self._layers]
        self.head_path = paths[head]
        self.outputs: dict[int, int] = {}
        """By layer, the length of the tuple that it returns."""

        self.gives_layers_the_text = False
        """Whether a layer is given the token ids, or more than its hidden states from an embedding."""

        self._names = {tensor: name for name, tensor in model.state_dict(keep_vars=True).items()}
        self._linears: dict[Tensor, nn.Module] = {
            weight: m for m in paths if type(m) is nn.Linear for weight in m.parameters()
        }
        self._before: set[str] = set()
        self._read: set[str] = set()
        self._running: nn.Module | None = None
        state = {name: tensor.clone() for name, tensor in model.named_buffers() if tensor in self._names}
        self.passes = [self._run(tokens) for tokens in samples]
        if changed := [name for name, value in state.items() if not torch.equal(model.get_buffer(name), value)]:
            raise NotAdmitted(f"its forward pass changes {changed[0]}")
        self._trained = {self._kind(name) for name, weight in model.named_parameters() if weight.grad is not None}

    def is_before(self, name: str) -> bool:
        """Whether a tensor outside the layers is used before the first of them."""
        return name in self._before

    def is_read(self, name: str) -> bool:
        """Whether the model reads this parameter of a linear layer itself, and so would bypass an adapter."""
        return self._kind(name) in self._read

    def trains(self, name: str) -> bool:
        """Whether a gradient reaches this parameter. If none does, an optimizer does not even decay it."""
        return self._kind(name) in self._trained

    def _kind(self, name: str) -> str:
        """A name without the number of an expert, since the small copy has fewer, and may not have used each."""
        return re.sub(r"(experts?[._])\d+", r"\1", name)

    def _run(self, tokens: Tensor) -> WholePass:
        whole = WholePass(tokens)
        with ExitStack() as hooks, quietly(), Watch(functools.partial(self._see, whole)):
            for handle in self._hooks(whole):
                hooks.enter_context(handle)
            whole.logits = self.model(input_ids=tokens[None], use_cache=False).logits[0]
        if len(whole.outputs) != len(self._layers):
            raise NotAdmitted("it does not call each of its layers once")
        whole.logits.retain_grad()
        nn.functional.cross_entropy(whole.logits, tokens.roll(-1), reduction="sum").backward()
        return whole

    def _hooks(self, whole: WholePass) -> Iterator[Any]:
        def keep(hidden: Any, kept: list[Tensor]) -> Tensor:
            """The layer and the model get copies, which they may change in place."""
            if not isinstance(hidden, Tensor) or hidden.shape[:2] != (1, len(whole.tokens)):
                raise NotAdmitted("what passes between its layers is not one tensor of batch x tokens x any shape")
            kept.append(hidden[0].flatten(1).clone())
            kept[-1].retain_grad()
            return kept[-1].view(hidden.shape).clone()

        def before(index: int, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
            if index != len(whole.outputs):
                raise NotAdmitted("it does not call each of its layers once")
            hidden = args[0] if args else kwargs.get("hidden_states")
            others = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x is not hidden]
            if index == 0:
                self.gives_layers_the_text = any(x.requires_grad or torch.equal(x, whole.tokens[None]) for x in others)
            hidden = keep(hidden, whole.inputs)
            return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})

        def after(index: int, _: nn.Module, args: tuple, output: Any) -> Any:
            is_tuple = isinstance(output, tuple | list)
            self.outputs[index] = len(output) if is_tuple else 0
            return (keep(output[0], whole.outputs), *output[1:]) if is_tuple else keep(output, whole.outputs)

        for index, layer in enumerate(self._layers):
            yield layer.register_forward_pre_hook(functools.partial(before, index), with_kwargs=True)
            yield layer.register_forward_hook(functools.partial(after, index))
        for linear in set(self._linears.values()):
            yield linear.register_forward_pre_hook(lambda module, _: setattr(self, "_running", module))
            yield linear.register_forward_hook(lambda *_: setattr(self, "_running", None))

    def _see(self, whole: WholePass, function: Any, arguments: list[Any]) -> None:
        for tensor in (each for each in arguments if isinstance(each, Tensor) and each in self._names):
            if tensor in self._linears and self._linears[tensor] is not self._running:
                self._read.add(self._kind(self._names[tensor]))
            is_attribute = getattr(function, "__name__", "") == "__get__"
            if not whole.inputs and not is_attribute:
                self._before.add(self._names[tensor])


def _largest_list(model: nn.Module) -> nn.ModuleList:
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise NotAdmitted("it has no list of layers")
    return max(lists, key=lambda each: len(list(each.modules())))

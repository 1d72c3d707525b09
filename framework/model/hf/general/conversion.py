"""Converts between a model's tensors and those of its files, one at a time, by the rules that `transformers` has."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from framework.errors import UserError
from framework.model.hf.repository import TensorFile
from framework.model.nn.skeleton import build_model


class Recipe(NamedTuple):
    """How some tensors of the files become one of the model, or several."""

    sources: list[tuple[str, str | None]]
    """Each one's key, and the pattern of the converter that it matches."""
    first_name: str
    converter: Any = None


class Conversion:
    """The recipes of a model for the keys of its files."""

    def __init__(self, config: str, keys: Iterable[str]) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._model = _meta_model(config)
        self.shapes = {name: list(tensor.shape) for name, tensor in self._model.state_dict().items()}
        rules = get_model_conversion_mapping(self._model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        prefix = self._model.base_model_prefix
        sources = defaultdict(list)
        for key in sorted(keys, key=loading.dot_natural_key):
            own = _outside_multimodal(key)
            name, pattern = loading.rename_source_key(own, renamings, converters, prefix, self.shapes)
            if name not in self.shapes:
                name, pattern = loading.rename_source_key(own, [], [], prefix, self.shapes)
            if name in self.shapes:
                sources[name].append((key, pattern))

        self.recipes: dict[str, Recipe] = {}
        """By the name in the model."""
        for name, own_sources in sources.items():
            converter = by_pattern.get(own_sources[0][1])
            targets = converter.target_patterns if converter else [name]
            for target in targets:
                self.recipes[name.replace(targets[0], target)] = Recipe(own_sources, name, converter)

    def keys_of(self, name: str) -> list[str]:
        """The keys that the model's tensor `name` is made from. If the files lack it, that is its own name."""
        return [key for key, _ in self.recipes[name].sources] if name in self.recipes else [name]

    def check_shapes(self, names: Iterable[str], files: Mapping[str, TensorFile]) -> None:
        for name in names:
            first = files[self.keys_of(name)[0]]
            try:
                found = list(self.convert(name, lambda key: torch.empty(files[key].shape, device="meta")).shape)
            except (RuntimeError, ValueError, KeyError) as error:
                raise UserError(f"{first.key} in {first.path} and its like do not make up {name}: {error}") from None
            if found != self.shapes[name]:
                raise UserError(
                    f"{name}, from {first.path}, has the shape {found}, but config.json calls for {self.shapes[name]}."
                )

    def convert(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """Returns the model's tensor `name`. `read` returns one of the files by its key."""
        sources, first_name, converter = self.recipes[name]
        if converter is None:
            return read(sources[0][0])
        converter = copy.deepcopy(converter)
        for key, pattern in sources:
            converter.add_tensor(first_name, key, pattern, functools.partial(read, key))
        converted = converter.convert(first_name, model=self._model, config=self._model.config)[name]
        return converted[0] if isinstance(converted, list) else converted


def as_published(config: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Converts whole layers of the model's tensors to what `save_pretrained` writes."""
    from transformers.core_model_loading import revert_weight_conversion

    model = _meta_model(config)
    scalars = {name for name, tensor in model.state_dict().items() if not tensor.ndim}
    return revert_weight_conversion(model, {name: x.squeeze() if name in scalars else x for name, x in tensors.items()})


@functools.lru_cache(maxsize=4)
def _meta_model(config: str) -> Any:
    return build_model(config, "meta")


def _outside_multimodal(key: str) -> str:
    """The key that a tensor of a multimodal model's language model has when that stands alone."""
    return re.sub(r"^model\.language_model\.", "model.", key.removeprefix("language_model."))

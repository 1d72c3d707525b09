"""Initial weights, read from Hugging Face's safetensors files or drawn at random."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.config.settings import Lora, QLora
from framework.errors import UserError
from framework.model.hf.adapter_tensors import from_peft, merge
from framework.model.hf.conversion import from_stored, read_tensor
from framework.model.hf.general.conversion import Conversion
from framework.model.hf.repository import TensorFile
from framework.model.hf.source import ModelSource
from framework.model.hf.stored_adapter import StoredAdapter
from framework.model.ops.nf4 import rounded_to_nf4
from framework.model.ops.randomness import generator
from framework.model.spec.architecture import EMBEDDING, HEAD, Architecture
from framework.model.spec.blocks.gated_delta_net import OUTPUT_NORM
from framework.model.spec.parameter import ParameterSpec
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.peft import TOKEN_ROWS, adapters_of, with_adapters

Initializer = Callable[[str], Tensor]
"""Returns the full, unsharded initial value of the parameter with this global name."""

_LOCAL_B_STD = 1e-4


@dataclass(frozen=True)
class InitialWeights:
    """An `Initializer` that reads tensors on demand. New adapters, and without `files` all weights, are random."""

    source: ModelSource
    files: Mapping[str, TensorFile] | None
    seed: int

    def __call__(self, name: str) -> Tensor:
        index = self.source.param_index
        stored = self.source.adapter
        if index[name].lora_matrix:
            return self._stored_matrix(name, index) if stored else _draw_adapter(index[name], self._random(name))
        if name.endswith(TOKEN_ROWS):
            return self(name.replace(TOKEN_ROWS, "weight"))[list(index.token_ids)]
        value = self._table(name) if name in (EMBEDDING, HEAD) else self._base(name)
        return self._merged(name, value, stored) if stored and not index.has_adapters else value

    def _merged(self, name: str, value: Tensor, stored: StoredAdapter) -> Tensor:
        """Adds the stored adapter to the weight that it was trained on."""
        module = self._adapted.tensor_names(name)[0].removesuffix(".weight")
        if pair := stored.of_routers.get(module):
            a, b = (read_tensor(pair[letter]).float() for letter in "AB")
            return torch.addmm(value.float(), b, a, alpha=stored.alpha(f"{module}.weight", len(a)) / len(a))
        value = rounded_to_nf4(value) if self._adapted[name].quantized else value
        return merge(value, name, self._adapted, lambda matrix: self._stored_matrix(matrix, self._adapted))

    def _base(self, name: str) -> Tensor:
        """The base model's value, unless a stored adapter has replaced it."""
        source = self.source
        own = name if name in source.base_index else EMBEDDING  # The head was tied in the base model.
        spec = source.base_index[own]
        replaced = source.adapter.whole if source.adapter else {}
        if self.files is None:
            return _draw(own, spec.shape, source.architecture, self._random(own))
        head = source.base_index.tensor_names(HEAD)[0]
        if name == HEAD and head in replaced:
            return read_tensor(replaced[head])
        if name != own:  # An adapter that saves the embedding alone leaves the head as it was.
            replaced = {}
        if general := source.architecture.transformers:
            files = self.files
            if stored_whole := replaced.get(source.base_index.tensor_names(own)[0]):
                return read_tensor(stored_whole)
            converted = self._conversion.convert(general.tensor_name(own), lambda key: read_tensor(files[key]))
            return converted.reshape(spec.shape)
        stored = source.stored_as(own, self.files)
        tensors = [read_tensor(replaced.get(each.name) or self.files[each.name], each.expert) for each in stored]
        return from_stored(tensors, spec, stored[0])

    def _table(self, name: str) -> Tensor:
        """The embedding or the head, with the rows of new tokens and those that a stored adapter has trained."""
        source = self.source
        table = self._base(name)[: source.architecture.vocab_size]
        if not source.adaptation.token_ids and len(table) == source.architecture.vocab_size:
            return table
        added = list(source.adaptation.added_ids)
        mean = table[: min([len(table), *added])].mean(dim=0, dtype=torch.float32)
        table = torch.cat([table.float(), mean.expand(source.architecture.vocab_size - len(table), -1)])
        table[added] = mean
        tensor_name = source.param_index.tensor_names(name)[0]
        if source.adapter and tensor_name in source.adapter.token_rows:
            ids, rows = source.adapter.token_rows[tensor_name]
            table[ids] = read_tensor(rows).float()
        return table

    def _stored_matrix(self, name: str, index: ParameterIndex) -> Tensor:
        assert self.source.adapter and self.source.family
        (adapter,) = (each for each in adapters_of(index, name.rpartition(".")[0] + ".weight") if name in each)
        tensor = self.source.adapter.matrices[adapter.module]["A" if name == adapter.a else "B"]
        value = read_tensor(tensor)
        if adapter.module == "lm_head" and name == adapter.b and self.source.adaptation.added_ids:
            value = F.pad(value, (0, 0, 0, index[name].shape[0] - len(value)))  # It adds nothing to new tokens.
        value = from_peft(value, name, index, self.source.family)
        if value.shape != index[name].shape:
            raise UserError(f"{tensor.key} in {tensor.path} has the shape {tensor.shape}, which its base does not fit.")
        return value

    @cached_property
    def _conversion(self) -> Conversion:
        assert self.source.architecture.transformers and self.files
        return Conversion(self.source.architecture.transformers.config, self.files)

    @cached_property
    def _adapted(self) -> ParameterIndex:
        """The model's parameters with those of the stored adapter, which a run without adapters merges."""
        assert self.source.adapter
        method = QLora("qlora", 1, 1, [], 1) if self.source.adapter.nf4 else Lora("lora", 1, 1, [], 1)
        peft = self.source.adapter.as_settings(method, self.source.base_index)
        return with_adapters(self.source.param_index, replace(peft, modules_to_save=[]))

    def _random(self, name: str) -> torch.Generator:
        return generator(torch.device("cpu"), self.seed, name)


def _draw(name: str, shape: tuple[int, ...], model: Architecture, random: torch.Generator) -> Tensor:
    if len(shape) < 2:
        is_centered = model.layernorm_zero_centered_gamma and name.endswith("norm.weight") and OUTPUT_NORM not in name
        zero = name.endswith("bias") or is_centered
        return torch.zeros(shape) if zero else torch.ones(shape)
    method = model.init_method
    std = model.init_method_std
    if name.startswith("embedding."):
        method = model.embedding_init_method or method
        std = model.embedding_init_method_std or std
    elif name.endswith(("linear_proj.weight", "linear_out.weight", "linear_fc2.weight")):
        method = model.output_layer_init_method or method
    if method == "xavier_uniform":
        return torch.nn.init.xavier_uniform_(torch.empty(shape), generator=random)
    depth = math.sqrt(2 * model.num_layers) if method == "scaled_normal" else 1
    return torch.randn(shape, generator=random) * (std / depth)


def _draw_adapter(spec: ParameterSpec, random: torch.Generator) -> Tensor:
    """Initializes a LoRA matrix as `peft` does, except that Oja's rule needs a B that is not zero."""
    if spec.lora_matrix == "A":
        return torch.empty(spec.shape).uniform_(-1, 1, generator=random) / math.sqrt(spec.shape[1])
    if spec.learns == "locally":
        return torch.randn(spec.shape, generator=random) * _LOCAL_B_STD
    return torch.zeros(spec.shape)


def check_weights(source: ModelSource, files: Mapping[str, TensorFile]) -> None:
    """Checks the files' tensor shapes against the config, and that a stored copy of a tied head is the embedding."""
    index = source.base_index
    if general := index.architecture.transformers:
        Conversion(general.config, files).check_shapes(map(general.tensor_name, index), files)
    for name, spec in () if general else index.items():
        stored = source.stored_as(name, files)
        row_counts = spec.projections.values() if len(stored) > 1 else spec.shape[:1]
        for tensor, rows in zip(stored, row_counts, strict=True):
            expected = [rows, *spec.shape[1:]]
            if tensor.transposed:
                expected.reverse()
            if tensor.expert is not None:
                expected.insert(0, index.architecture.num_moe_experts or 1)
            found = files[tensor.name]
            if found.shape != expected:
                raise UserError(
                    f"{found.key} in {found.path} has the shape {found.shape}, but config.json calls for {expected}."
                )
    embedding, head = (files.get(index.tensor_names(name)[0]) for name in (EMBEDDING, HEAD))
    if HEAD not in index and embedding and head and not torch.equal(read_tensor(embedding), read_tensor(head)):
        raise UserError(
            f"The config of {source.name} says tie_word_embeddings, but its {head.key} differs from the embedding. "
            "To keep both, set model.config_overrides={tie_word_embeddings:false}"
        )

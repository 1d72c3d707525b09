"""Runs the parts of a small model as a pipeline's stages do, and compares each with the whole model's passes."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from framework.model.hf.general.observation import NotAdmitted, Observation, Watch
from framework.model.nn.blocks.transformers_layer import is_in_layer
from framework.model.nn.chunk import ChunkOptions
from framework.model.nn.kv_cache import KVCache
from framework.model.nn.microbatch import Microbatch
from framework.model.nn.rank_model import RankModel
from framework.model.spec.architecture import Architecture, StageLayers
from framework.model.spec.forest import Forest
from framework.model.spec.parameter_list import list_parameters

LENGTHS = [13, 8]
SHARED = 3
"""The samples begin with so many equal tokens."""
_TOLERANCE = 2e-4
_DECODED = 2
_CPU = torch.device("cpu")


class Stage:
    """One stage of the small model, and what the whole model had at its two ends. A mismatch raises `NotAdmitted`."""

    def __init__(self, architecture: Architecture, part: StageLayers, seen: Observation) -> None:
        self._seen = seen
        self._index = list_parameters(architecture)
        self._model = RankModel(self._index, {0: part}, ChunkOptions.of_one_process(_CPU))
        self._tensors = seen.model.state_dict(keep_vars=True)
        self._model.load(lambda name: self._theirs(name).detach().reshape(self._index[name].shape), _CPU)
        self._weights = {name: module.get_parameter(attribute) for name, module, attribute in self._model.owners()}
        self.chunk: Any = self._model.chunks[0]
        self._layers = list(self.chunk.decoder.layers)

    def with_only(self, index: int) -> "Stage":
        """Makes a stage without the embedding and the head, which was built with all layers, hold just one."""
        self.chunk.decoder["layers"] = nn.ModuleList([self._layers[index]])
        self.chunk.stage_layers = StageLayers(range(index, index + 1), False, False)
        return self

    def configure(self, is_packed: bool, **facts: Any) -> None:
        self.chunk.facts = replace(self.chunk.facts, ends_are_packed=is_packed, **facts)
        for layer in self.chunk.decoder.layers:
            layer.facts = self.chunk.facts
            layer.is_packed = is_packed

    def check_training(self) -> None:
        """Runs the samples as one microbatch, forward and backward. If the stage is packed, they share their prefix."""
        is_packed = self.chunk.facts.ends_are_packed
        forest = Forest(LENGTHS, [0, SHARED if is_packed else 0])
        microbatch = Microbatch(forest)
        rows = torch.from_numpy(microbatch.token_rows)
        inputs, outputs = self._ends()
        given = microbatch.own_rows(torch.cat(inputs).detach())
        given.requires_grad_(given.is_floating_point())
        for weight in self._weights.values():
            weight.grad = None
        self.chunk.train()
        with Watch(self._refuse_what_long_samples_would_show if is_packed else lambda *_: None):
            found = self._run(given, microbatch)
        _compare("hidden states", found[rows], torch.cat(outputs))
        found[rows].backward(_gradients(outputs))
        if given.grad is not None:
            _compare("gradients", given.grad, torch.zeros_like(given).index_add_(0, rows, _gradients(inputs)))
        self._compare_weight_gradients()

    @torch.no_grad()
    def check_evaluation(self) -> None:
        inputs, outputs = self._ends()
        self.chunk.eval()
        found = self._run(torch.cat(inputs), Microbatch(Forest.of_separate(LENGTHS)))
        _compare("hidden states in evaluation", found, torch.cat(outputs))

    @torch.no_grad()
    def check_decoding(self) -> None:
        """Gives the stage all but the samples' last tokens, and then those one at a time."""
        inputs, outputs = self._ends()
        cache = KVCache(len(LENGTHS), max(LENGTHS), _CPU)
        self.chunk.eval()
        cuts = [[0, *range(length - _DECODED, length + 1)] for length in LENGTHS]
        for step in zip(*map(itertools.pairwise, cuts), strict=True):
            lengths = [stop - start for start, stop in step]
            cache.begin_pass(range(len(lengths)), lengths)
            given, expected = (
                torch.cat([each[start:stop] for each, (start, stop) in zip(tensors, step, strict=True)])
                for tensors in (inputs, outputs)
            )
            _compare(
                "hidden states", self._run(given, Microbatch(Forest.of_separate(lengths), kv_cache=cache)), expected
            )

    def _run(self, inputs: Tensor, microbatch: Microbatch) -> Tensor:
        outputs = self.chunk(inputs, microbatch)
        return self.chunk.output_layer.logits(outputs) if self.chunk.stage_layers.has_head else outputs

    def _ends(self) -> tuple[list[Tensor], list[Tensor]]:
        """Each sample's input to this stage, and its output. The input is what the layer before has returned."""
        part = self.chunk.stage_layers

        def at(cut: int, whole: Any) -> Tensor:
            return whole.outputs[cut - 1] if cut else whole.inputs[0]

        passes = self._seen.passes
        inputs = [whole.tokens if part.has_embedding else at(part.layers.start, whole) for whole in passes]
        return inputs, [whole.logits if part.has_head else at(part.layers.stop, whole) for whole in passes]

    def _compare_weight_gradients(self) -> None:
        """A tied table has only a part of its gradient in each of its stages, so it is left out."""
        part = self.chunk.stage_layers
        is_tied = self._index.architecture.share_embeddings_and_output_weights
        names = [name for name in self._weights if part.holds(name) and self._index[name].has_gradient]
        names = [name for name in names if not (is_tied and name == self._index.head)]
        if names:
            ours = torch.cat([_gradient(self._weights[name]).flatten() for name in names])
            _compare("weight gradients", ours, torch.cat([_gradient(self._theirs(name)).flatten() for name in names]))

    def _theirs(self, name: str) -> Tensor:
        return self._tensors[self._index.tensor_names(name)[0]]

    def _refuse_what_long_samples_would_show(self, function: Callable, arguments: list[Any]) -> None:
        """Short samples cannot prove a packed layer that counts positions itself, as for a temperature."""
        if function is torch.arange and sum(LENGTHS) - SHARED in arguments and is_in_layer():
            raise NotAdmitted("a layer counts the positions itself")


def passes(check: Callable[[], None]) -> bool:
    try:
        check()
    except Exception:  # A model's code may raise anything when it is run in a way that it does not allow.
        return False
    return True


def _gradient(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


def _gradients(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([_gradient(tensor) for tensor in tensors])


def _compare(what: str, found: Tensor, expected: Tensor) -> None:
    if found.shape != expected.shape or not (found - expected).norm() <= _TOLERANCE * expected.norm():
        raise NotAdmitted(f"its {what} differ from those of the whole model")

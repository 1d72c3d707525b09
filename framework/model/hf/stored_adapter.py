"""Reads an adapter that the `peft` library has saved, to merge it into its base model or to continue training it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from framework.config.components import checked
from framework.config.settings import CountOrZero, Lora, Peft, Positive
from framework.errors import UserError
from framework.model.hf.family import ModelFamily
from framework.model.hf.repository import ADAPTER_CONFIG, Repository, TensorFile
from framework.model.spec.adaptation import Adaptation
from framework.model.spec.architecture import EMBEDDING, HEAD
from framework.model.spec.blocks.experts import expert_of
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.peft import is_routed_experts, module_of, possible_adapters
from framework.model.spec.tensor_names import ends_with
from framework.system.terminal import print_warning

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
BASE_CHANGES = "base_model.json"
"""Our own file beside an adapter, with what `peft` has no key for: the `config_overrides` of its base, and `nf4`."""
TOKEN_ROWS_KEY = "token_adapter.trainable_tokens_delta"

_COPY = re.compile(r"\.(modules_to_save|original_module)\b")
_VARIANT_FLAGS = "use_dora", "lora_bias", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication"
_VARIANT_CONFIGS = "velora_config", "monteclora_config", "arrow_config", "kasa_config"
"""These keys and the flags above change what an adapter computes."""
_PLAIN_INITS = True, False, "gaussian", "eva", "orthogonal", "nora"
"""The others, such as PiSSA, also change the base model's weights."""


def base_changes(adapter: Repository) -> dict[str, Any]:
    adapter.fetch([BASE_CHANGES])
    return adapter.read_json(BASE_CHANGES) if adapter.has(BASE_CHANGES) else {}


@dataclass
class StoredAdapter:
    """The tensors of an adapter's folder, sorted by what they change in the base model."""

    repository: Repository
    config: dict[str, Any]
    nf4: bool = False
    """Whether it was trained on a base in NF4."""
    matrices: dict[str, dict[str, TensorFile]] = field(default_factory=dict)
    """A and B, by their module's name."""
    whole: dict[str, TensorFile] = field(default_factory=dict)
    """The tensors that replace the base model's, by name."""
    token_rows: dict[str, tuple[list[int], TensorFile]] = field(default_factory=dict)
    """The ids and rows of trained tokens, by the name of the embedding's or the head's tensor."""
    of_routers: dict[str, dict[str, TensorFile]] = field(default_factory=dict)
    """The A and B of routers, which can be merged and not trained."""

    @classmethod
    def read(cls, repository: Repository, family: ModelFamily, base: ParameterIndex) -> "StoredAdapter":
        config = repository.read_json(ADAPTER_CONFIG)
        adapter = cls(repository, config, nf4=bool(base_changes(repository).get("nf4")))
        allowed: dict[str, tuple] = {"peft_type": ("LORA",), "init_lora_weights": _PLAIN_INITS}
        allowed |= dict.fromkeys(_VARIANT_FLAGS + _VARIANT_CONFIGS, (None, False))
        for key, values in allowed.items():
            if key in config and config[key] not in values:
                raise adapter._refusal(f"{key}={config[key]}")
        with_head = replace(base, specs={**base, HEAD: base[EMBEDDING]})
        shapes = _adapted_shapes(with_head)
        tensors = {tensor for name in with_head for tensor in with_head.tensor_names(name)}
        routers = {
            module_of(base, name) for name in base if name.endswith(".router.weight") and not base[name].projections
        }
        for tensor in _needed(repository, family):
            unwrapped = re.sub(r"\.(token_adapter\.)?base_layer\b", "", tensor.key.removeprefix(PREFIX))
            name = family.name_in_model(unwrapped)
            match = re.fullmatch(r"(.*)\.lora_([AB])\.weight", name)
            if match and match[1] in routers:
                adapter.of_routers.setdefault(match[1], {})[match[2]] = tensor
            elif match:
                adapter._add_matrix(match[1], match[2], tensor, shapes)
            elif (table := name.replace(TOKEN_ROWS_KEY, "weight")) not in tensors:
                raise adapter._refusal(f"the tensor {tensor.key}")
            elif table != name:
                adapter.token_rows[table] = adapter._token_ids(table, tensor), tensor
            else:
                adapter.whole[name] = tensor
        for module, pair in (adapter.matrices | adapter.of_routers).items():
            if len(pair) < 2:
                raise UserError(f"The adapter in model.path={repository.path} lacks one of the matrices of {module}.")
            a = pair["A"]
            b = pair["B"]
            if a.shape[0] != b.shape[1]:
                raise UserError(f"A and B of {module} in {a.path} have the ranks {a.shape[0]} and {b.shape[1]}.")
        return adapter

    @property
    def tensors(self) -> list[TensorFile]:
        matrices = [tensor for pair in (self.matrices | self.of_routers).values() for tensor in pair.values()]
        return [*matrices, *self.whole.values(), *(tensor for _, tensor in self.token_rows.values())]

    def as_settings(self, peft: Lora, base: ParameterIndex) -> Lora:
        """Returns the settings `peft`, with this adapter's modules, ranks and alphas in place of their own."""
        experts = base.architecture.num_moe_experts or 1
        ranks = {
            module: pair["A"].shape[0] // (experts if is_routed_experts(module) else 1)
            for module, pair in self.matrices.items()
        }
        alphas = {module: self.alpha(module, rank) for module, rank in ranks.items()}
        rank = next(iter(ranks.values()), peft.rank)
        alpha = next(iter(alphas.values()), peft.alpha)
        saved = filter(self._saves, (name.rpartition(".")[0] for name in self.whole))
        return replace(
            peft,
            rank=rank,
            alpha=alpha,
            target_modules=list(ranks),
            rank_pattern={module: each for module, each in ranks.items() if each != rank} or None,
            alpha_pattern={module: each for module, each in alphas.items() if each != alpha} or None,
            modules_to_save=list(dict.fromkeys([*saved, *peft.modules_to_save])),
        )

    def adaptation(self, peft: Peft, base: ParameterIndex) -> Adaptation:
        """What a run with these settings trains, if it starts from this adapter."""
        if isinstance(peft, Lora) and self.config.get("bias", "none") != "none":
            raise self._refusal(f"bias={self.config['bias']}", "With peft=none it is merged")
        if isinstance(peft, Lora) and self.of_routers:
            raise self._refusal("adapters on routers", "With peft=none it is merged")
        tables = [base.tensor_names(name)[0] for name in (EMBEDDING, HEAD)]
        saves_one = any(self._saves(table.removesuffix(".weight")) for table in tables if table in self.whole)
        return Adaptation(
            self.as_settings(peft, base) if isinstance(peft, Lora) else peft,
            token_ids=tuple(sorted({token for ids, _ in self.token_rows.values() for token in ids})),
            vocab_size=max((self.whole[table].shape[0] for table in tables if table in self.whole), default=0),
            unties="lm_head" in self.matrices or (saves_one and not self.config.get("ensure_weight_tying")),
        )

    def alpha(self, module: str, rank: int) -> float:
        """The alpha that gives a module's adapter its scale, when divided by the rank."""
        patterns = self.config.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = checked(Positive, next(own, self.config.get("lora_alpha", 8)), f"{ADAPTER_CONFIG}.lora_alpha")
        return alpha * rank**0.5 if self.config.get("use_rslora") else alpha

    def _add_matrix(self, module: str, letter: str, tensor: TensorFile, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Records an A or a B. The two adapters of a layer's experts share a name, so their shapes tell them apart."""
        axis = 1 if letter == "A" else 0
        candidates = [each for each in (module, f"{module}.gate_up_proj", f"{module}.down_proj") if each in shapes]
        if not candidates or len(tensor.shape) != 2:
            raise self._refusal(f"the tensor {tensor.key}")
        fitting = [each for each in candidates if shapes[each][axis] == tensor.shape[axis] or each == "lm_head"]
        if not fitting:
            raise UserError(f"{tensor.key} in {tensor.path} has the shape {tensor.shape}, which its base does not fit.")
        # If both fit, the inner one is that of gate and up.
        self.matrices.setdefault(fitting[0 if "base_layer" in tensor.key else -1], {})[letter] = tensor

    def _saves(self, module: str) -> bool:
        return any(ends_with(module, each) for each in self.config.get("modules_to_save") or ())

    def _token_ids(self, table: str, rows: TensorFile) -> list[int]:
        ids = self.config.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((each for name, each in ids.items() if ends_with(table, f"{name}.weight")), None)
        ids = checked(list[CountOrZero], ids, f"{ADAPTER_CONFIG}.trainable_token_indices")
        if len(ids) != rows.shape[0]:
            raise UserError(f"{rows.key} in {rows.path} has {rows.shape[0]} rows, for {len(ids)} tokens.")
        return ids

    def _refusal(self, what: str, advice: str = "Merge it with the peft library first") -> UserError:
        path = self.repository.path
        return UserError(f"The adapter in model.path={path} has {what}, which Horseshoe does not implement. {advice}.")


def _needed(repository: Repository, family: ModelFamily) -> list[TensorFile]:
    """Lists an adapter's tensors, without those of a vision tower or `peft`'s two extra copies of a resized table."""
    tensors = repository.tensors(ADAPTER_WEIGHTS)
    keys = {tensor.key for tensor in tensors}
    if foreign := sorted(filter(family.ignores, keys)):
        print_warning(f"{len(foreign)} tensors of {repository.path} are ignored, such as {foreign[0]}.")
    copies = {key for key in keys if _COPY.search(key) and _COPY.sub("", key) in keys}
    return [tensor for tensor in tensors if tensor.key not in {*foreign, *copies}]


def _adapted_shapes(param_index: ParameterIndex) -> dict[str, tuple[int, ...]]:
    """The outputs and inputs of each module that can take an adapter."""
    return {
        adapter.module: (spec.projections[adapter.projection] if adapter.projection else spec.shape[0], spec.shape[1])
        for name, spec in param_index.items()
        if not expert_of(name)
        for adapter in possible_adapters(param_index, name)
    }

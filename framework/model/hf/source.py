"""Finds the model that the settings name: in a folder, on the Hugging Face Hub, or as an architecture."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from framework.config.settings import ModelSettings, NoPeft, Peft
from framework.errors import UserError
from framework.model.hf.families import family_of
from framework.model.hf.family import Config, ModelFamily, StoredTensor
from framework.model.hf.multimodal import text_config, with_text_config
from framework.model.hf.quantized_files import check_has_values, with_scales
from framework.model.hf.random_config import config_of
from framework.model.hf.repository import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Repository, TensorFile
from framework.model.hf.stored_adapter import StoredAdapter, base_changes
from framework.model.hf.tokenizer import add_tokens, byte_tokenizer, read_tokenizer, stop_tokens
from framework.model.nn.extensions import hiding_extensions
from framework.model.spec.adaptation import Adaptation
from framework.model.spec.architecture import EMBEDDING, HEAD, Architecture
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.parameter_list import can_list, list_parameters
from framework.model.spec.validation import KEY, adjust_architecture, contradictions, read_architecture
from framework.system.terminal import print_warning

WeightFiles = dict[str, TensorFile]
"""The tensors of a model's files, by their names in the `transformers` model."""


class BaseModel(NamedTuple):
    """How an adapter's base model is loaded."""

    path: str | None
    revision: str | None
    config_overrides: Mapping[str, Any] | None


@dataclass(frozen=True)
class ModelSource:
    """A model's parameter index and Hugging Face config, and where its weights and tokenizer come from."""

    base_index: ParameterIndex
    """The parameters of the base model, without adapters and new tokens."""
    family: ModelFamily | None
    """`None` for a random model that no Hugging Face family can describe."""
    config: Config
    """The base model's Hugging Face config, on which the export's config.json is based."""
    repository: Repository | None = None
    """The base model's files. `None` stands for random weights."""
    config_overrides: Mapping[str, Any] | None = None
    """The overrides that were applied to `config`, from the settings and from a stored adapter."""
    adapter: StoredAdapter | None = None
    """The adapter that `model.path` names, if it does."""
    adaptation: Adaptation = field(default_factory=Adaptation)
    new_tokens: Sequence[str] = ()
    frozen: Collection[str] = ()
    """The parameters that `optimizer.groups` freezes."""

    @cached_property
    def param_index(self) -> ParameterIndex:
        index = self.adaptation.apply(self.base_index)
        return replace(index, specs={**index, **{name: replace(index[name], frozen=True) for name in self.frozen}})

    @property
    def architecture(self) -> Architecture:
        return self.param_index.architecture

    @property
    def path(self) -> str | None:
        """The base model's Hugging Face id, or the absolute path of its folder."""
        if (base := self.repository) is None:
            return None
        return base.path if base.revision else str(base.folder.absolute())

    @property
    def base(self) -> BaseModel:
        return BaseModel(self.path, self.repository.revision if self.repository else None, self.config_overrides)

    @property
    def name(self) -> str:
        if self.repository is None:
            return "a random model"
        return self.repository.path + (f", with the adapter {self.adapter.repository.path}" if self.adapter else "")

    @property
    def revision(self) -> str | None:
        """The commit of what `model.path` names, if that is on the Hub."""
        named = self.adapter.repository if self.adapter else self.repository
        return named.revision if named else None

    @property
    def repositories(self) -> list[Repository]:
        """Where to look for the tokenizer: an adapter may have its own."""
        return [each for each in (self.adapter and self.adapter.repository, self.repository) if each]

    @property
    def stop_tokens(self) -> list[int]:
        """The tokens at which `transformers` stops generating. The tokenizer's files must have been fetched."""
        if self.repository is None:
            return [byte_tokenizer().eos_token_id]
        own = next((each for each in self.repositories if each.has(GENERATION_CONFIG)), None)
        stops = stop_tokens(own.read_json(GENERATION_CONFIG)) if own else []
        return stops or stop_tokens(text_config(self.config) or self.config)

    def stored_as(self, name: str, files: Mapping[str, TensorFile]) -> list[StoredTensor]:
        """Lists a base parameter's tensors in these files, which may hold experts separately or fused."""
        assert self.family is not None
        fused = self.family.stored_as(self.base_index, name, fused_experts=True)
        return fused if fused[0].name in files else self.family.stored_as(self.base_index, name)

    def weight_files(self) -> WeightFiles | None:
        """Finds each tensor's file, downloading if necessary. A random model has `None`."""
        if self.repository is None or self.family is None:
            return None
        tensors = self.repository.tensors(self.config.get("transformers_weights"))
        quantization = (text_config(self.config) or self.config).get("quantization_config")
        files = {self.family.name_in_model(key): tensor for key, tensor in with_scales(tensors, quantization).items()}
        (embedding,), (head,) = map(self.base_index.tensor_names, (EMBEDDING, HEAD))
        if HEAD not in self.base_index and head in files:  # A file may hold either of two tied tensors, or both.
            files.setdefault(embedding, files[head])
        needed = dict.fromkeys(self._needed(files))
        if missing := [name for name in needed if name not in files]:
            raise UserError(f"model.path={self.repository.path} lacks {len(missing)} tensors, such as {missing[0]}.")
        for name in needed:
            check_has_values(files[name])
        if unused := sorted(name for name in files.keys() - needed.keys() - {head} if not self.family.ignores(name)):
            print_warning(
                f"{self.repository.path} holds {len(unused)} tensors that its config.json does not use, such as "
                f"{files[unused[0]].key}. They are ignored, as in `transformers`."
            )
        return files | {tensor.key: tensor for tensor in (self.adapter.tensors if self.adapter else ())}

    def _needed(self, files: WeightFiles) -> list[str]:
        general = self.base_index.architecture.transformers
        if general is None:
            return [tensor.name for name in self.base_index for tensor in self.stored_as(name, files)]
        from framework.model.hf.general.conversion import Conversion

        conversion = Conversion(general.config, files)
        return [key for name in self.base_index for key in conversion.keys_of(general.tensor_name(name))]


def find_model(settings: ModelSettings, peft: Peft = NoPeft()) -> ModelSource:  # noqa: B008
    """Resolves the model settings to a `ModelSource`. It reads configs and any adapter, and no model's weights."""
    named = None if settings.path is None else Repository.locate(settings.path, settings.revision)
    if named is None:
        source = _from_architecture(settings)
    elif named.has(ADAPTER_CONFIG):
        source = _from_adapter(named, settings)
    else:
        source = _from_repository(named, settings)
    for warning in source.family.warnings if source.family else ():
        print_warning(f"The config of {source.name} {warning}.")
    adaptation = source.adapter.adaptation(peft, source.base_index) if source.adapter else Adaptation(peft)
    source = replace(source, adaptation=adaptation)
    if settings.new_tokens:
        source = _with_new_tokens(source, settings.new_tokens)
    _ = source.param_index  # It checks the adapters' settings.
    return source


def fingerprint(files: Mapping[str, TensorFile]) -> str:
    """A quick hash that identifies a model's weight files, from 256 samples of each file's bytes."""
    digest = hashlib.sha256()
    for path in sorted({tensor.path for tensor in files.values()}, key=lambda path: path.name):
        with path.open("rb") as file:
            for sample in range(256):
                file.seek(path.stat().st_size * sample // 256)
                digest.update(file.read(1024))
    return digest.hexdigest()[:12]


def _from_repository(repository: Repository, settings: ModelSettings) -> ModelSource:
    config = repository.read_json(CONFIG)
    if settings.config_overrides:
        config = _overridden(config, settings.config_overrides, settings.family)
    try:
        family = family_of(config, settings.family)
        architecture = family.read_architecture()
    except UserError as error:
        raise UserError(f"model.path={repository.path} cannot be run: {error}") from None
    architecture, overridden = adjust_architecture(architecture, settings.architecture or {})
    if overridden:
        more = f" and {len(overridden) - 3} more" if len(overridden) > 3 else ""
        print_warning(f"The config of {repository.path} overrides {KEY}: {', '.join(overridden[:3])}{more}.")
    if contradiction := next(contradictions(architecture), None):
        raise UserError(f"model.path={repository.path} cannot be run: {contradiction}.")
    return ModelSource(_index_of(architecture, family), family, config, repository, settings.config_overrides or None)


def _from_adapter(adapter: Repository, settings: ModelSettings) -> ModelSource:
    """Loads the base model that an adapter names. Weights in the adapter's own folder may have it merged in already."""
    overrides = (base_changes(adapter).get("config_overrides") or {}) | (settings.config_overrides or {})
    try:
        config = adapter.read_json(ADAPTER_CONFIG)
        path = config.get("base_model_name_or_path")
        if not path or not isinstance(path, str):
            raise UserError("It names none.")
        base = Repository.locate(path, None if Path(path).is_dir() else config.get("revision"))
        source = _from_repository(base, replace(settings, config_overrides=overrides))
    except UserError as error:  # The error speaks of model.path, which the user must not set to the base model.
        hint = f" The folder also holds a whole model. If the adapter is merged into that, move {ADAPTER_CONFIG} away."
        raise UserError(
            f"model.path={adapter.path} is an adapter, and its base cannot be loaded. Set base_model_name_or_path in "
            f"its {ADAPTER_CONFIG} to the base model, with weights that are not quantized."
            f"{hint if adapter.has(CONFIG) else ''} The cause: {str(error).replace('model.path=', '')}"
        ) from None
    assert source.family is not None
    return replace(source, adapter=StoredAdapter.read(adapter, source.family, source.base_index))


def _from_architecture(settings: ModelSettings) -> ModelSource:
    if settings.architecture is None:
        raise UserError("model.path is null. Name a Hugging Face id or folder, or choose model=tiny.")
    if settings.family:
        raise UserError(f"model.family={settings.family} reads a model's config.json, but model.path is null.")
    architecture = read_architecture(settings.architecture)
    config = config_of(architecture)
    if settings.config_overrides:
        if config is None:
            raise UserError(f"model.config_overrides needs a model with a Hugging Face config. Set {KEY} instead.")
        before = family_of(config).read_architecture()
        config = _overridden(config, settings.config_overrides, None)
        after = family_of(config).read_architecture()
        architecture = replace(architecture, **{k: v for k, v in vars(after).items() if v != getattr(before, k)})
    family = family_of(config) if config else None
    return ModelSource(_index_of(architecture, family), family, config or {}, None, settings.config_overrides or None)


def _index_of(architecture: Architecture, family: ModelFamily | None) -> ParameterIndex:
    if family and can_list(architecture):
        return replace(list_parameters(architecture), module_names=family.module_names)
    with hiding_extensions():
        from framework.model.nn.meta_inspection import inspect_on_meta

    return replace(inspect_on_meta(architecture), module_names=family.module_names if family else {})


def _overridden(config: Config, overrides: Mapping[str, Any], own_family: str | None) -> Config:
    """Replaces keys of the language model's config. A new key that changes nothing is refused as a typo."""
    given = text_config(config) or config
    text = dict(given)
    if "rope_scaling" in overrides and "rope_theta" in (text.get("rope_parameters") or {}):  # as transformers 5 has it
        text |= {k: v for k, v in text.pop("rope_parameters").items() if k in ("rope_theta", "partial_rotary_factor")}
    text |= overrides

    def architecture_with(text: Config) -> Architecture:
        return family_of(with_text_config(config, text), own_family).read_architecture()

    try:
        after = architecture_with(text)
        if contradiction := next(contradictions(after), None):
            raise UserError(f"{contradiction}.")
        family = family_of(with_text_config(config, text), own_family)
        for key in overrides.keys() - given.keys():
            if not family.reads(key) or architecture_with({k: v for k, v in text.items() if k != key}) == after:
                raise UserError(f"the config has no {key}, and it would change nothing.")
    except UserError as error:
        raise UserError(f"model.config_overrides cannot be applied: {error}") from None
    return with_text_config(config, text)


def _with_new_tokens(source: ModelSource, tokens: Sequence[str]) -> ModelSource:
    tokenizer = read_tokenizer(source.repositories)
    known = len(tokenizer)
    add_tokens(tokenizer, tokens)
    ids = tokenizer.convert_tokens_to_ids(list(tokens))
    adaptation = replace(
        source.adaptation,
        token_ids=tuple(sorted({*source.adaptation.token_ids, *ids})),
        added_ids=tuple(sorted({token for token in ids if token >= known})),
    )
    return replace(source, adaptation=adaptation, new_tokens=tuple(tokens))

"""Tells what a command sets itself from the defaults that Hydra fills in around it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.conf import HydraConf
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

_PACKAGE = Path(__file__).parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""A wheel has the configs inside the package, and a checkout has them beside it."""
LISTS = "callbacks", "worker_callbacks"
"""The groups of which several options are chosen at once."""

Key = tuple[str, ...]
"""A setting's name, split at the dots that separate its sections."""


def _if_scale_invariant(optimizer: object, then: float, otherwise: float) -> float:
    """For a default in `CONF` that suits only the optimizers that make up for a gradient's scale."""
    return then if "Adam" in str(optimizer) or "Muon" in str(optimizer) else otherwise


OmegaConf.register_new_resolver("if_scale_invariant", _if_scale_invariant, replace=True)


@dataclass
class Given:
    """What a command sets."""

    keys: list[Key] = field(default_factory=list)
    """By an override, an experiment or a config file of the user's. The command may also have deleted one."""
    groups: set[str] = field(default_factory=set)
    """The groups in which it chooses."""
    options: dict[str, str] = field(default_factory=dict)
    """The shipped option of each section, such as `fixed` for `optimizer.clip`. It may be the base of a user's."""
    chosen: set[str] = field(default_factory=set)
    """The sections whose option is not just the default."""


@dataclass(frozen=True)
class Command:
    """What Hydra has composed a config from."""

    config_name: str
    overrides: list[str]
    sources: list[tuple[str, str]]
    """The provider and the path of each place that Hydra searches."""

    @classmethod
    def of(cls, details: HydraConf) -> "Command":
        sources = [(each.provider, f"{each.schema}://{each.path}") for each in details.runtime.config_sources]
        return cls(str(details.job.config_name), as_typed(details.overrides.task), sources)

    def given(self) -> Given:
        loader = self._loader()
        listed = loader.compute_defaults_list(self.config_name, self.overrides, RunMode.RUN)
        given = Given(groups=set(listed.overrides.override_choices))
        for override in OverridesParser.create().parse_overrides(self.overrides):
            key = tuple(override.key_or_group.replace("/", ".").split("."))
            if override.is_delete():
                given.keys.append(key)
            elif override in listed.config_overrides:  # Hydra merges a mapping into what is there.
                given.keys += list(differences(override.value(), {}, key)) or [key]
        for each in listed.defaults:  # An option comes after those that it starts from.
            package = tuple(filter(None, str(each.package).split(".")))
            group, _, name = str(each.config_path).rpartition("/")
            if package[:1] == ("hydra",) or (file := loader.repository.load_config(str(each.config_path))) is None:
                continue
            content: Any = OmegaConf.to_container(file.config)
            content = {key: value for key, value in content.items() if key not in ("hydra", "defaults")}
            if group == "exp" or Path(file.path.partition("://")[2]).resolve() != CONF.resolve():
                given.keys += differences(content, {}, package)
            elif group:
                section = ".".join([*package, *(content if group in LISTS else ())])
                given.options[section] = name
                if group in given.groups or each.parent != self.config_name:
                    given.chosen.add(section)
                else:
                    given.chosen.discard(section)
        return given

    def changed_since(self, config: Mapping[str, Any]) -> list[Key]:
        """The keys that a script has changed in the config that this command was composed to."""
        composed = self._loader().load_configuration(self.config_name, self.overrides, RunMode.RUN, from_shell=False)
        return [key for key in differences(config, OmegaConf.to_container(composed)) if key[0] != "hydra"]

    def _loader(self) -> ConfigLoaderImpl:
        search_path = ConfigSearchPathImpl()
        for provider, path in self.sources:
            search_path.append(provider, path)
        return ConfigLoaderImpl(search_path)


def as_typed(overrides: Any) -> list[str]:
    """Reads Hydra's list of overrides. Iterating over it would put the environment's values into them."""
    unresolved: Any = OmegaConf.to_container(overrides)
    return unresolved


def differences(one: Any, other: Any, section: Key = ()) -> Iterator[Key]:
    """Yields the innermost keys that differ between two configs, or that only one has."""
    if not (isinstance(one, Mapping) and isinstance(other, Mapping)):
        if one != other:
            yield section
        return
    for name in {**one, **other}:
        if name in one and name in other:
            yield from differences(one[name], other[name], (*section, name))
        else:
            only = one[name] if name in one else other[name]
            yield from list(differences(only, {}, (*section, name))) or [(*section, name)]


def shipped_options(group: str) -> dict[str, dict[str, Any]]:
    """The settings of each shipped option of a group, with those of the options that it starts from."""

    def load(name: str) -> dict[str, Any]:
        own: Any = OmegaConf.to_container(OmegaConf.load(CONF / group / f"{name}.yaml"))
        bases = [load(base) for base in own.pop("defaults", []) if base != "_self_"]
        merged: Any = OmegaConf.to_container(OmegaConf.merge(*bases, own))
        return merged

    return {file.stem: load(file.stem) for file in sorted((CONF / group).glob("*.yaml"))}


def allowing_new_keys(arguments: Sequence[str]) -> list[str]:
    """Lets a command name keys that Hydra does not know yet: a filter's columns, and those of a run that it resumes.

    The schema still refuses a wrong one.
    """
    resumes = any(each.startswith("trainer.resume=") and each != "trainer.resume=null" for each in arguments)
    is_new = _sets_nested_key if resumes else lambda argument: argument.startswith("data.filter.")
    allowed = []
    for each in arguments:
        if resumes and each.startswith("~") and "=" not in each and _sets_nested_key(f"{each[1:]}="):
            allowed.append(f"++{each[1:]}=0")  # Hydra deletes only what it has.
        allowed.append(f"++{each}" if is_new(each) else each)
    return allowed


def _sets_nested_key(argument: str) -> bool:
    section, *rest = argument.partition("=")[0].split(".")
    return "=" in argument and bool(rest) and section.isidentifier() and section != "hydra"

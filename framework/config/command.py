"""Finds out which settings a command sets itself, and which ones Hydra fills in with defaults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.sources_registry import SourcesRegistry
from hydra.conf import HydraConf
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from framework.config.trees import Key, leaf_keys

_PACKAGE = Path(__file__).parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""A wheel has the configs inside the package, and a checkout has them beside it."""
LIST_GROUPS = "callbacks", "worker_callbacks"
"""The groups of which several options are chosen at once."""


@dataclass(frozen=True)
class Command:
    """What a command sets."""

    composed: dict[str, Any]
    """Its config, before a script could change that."""
    keys: list[Key]
    """The keys that an override, an experiment or a config file of the user's sets or deletes."""
    groups: set[str]
    """The groups in which it chooses an option, such as `optimizer/clip`."""
    options: dict[str, str]
    """The shipped option of each section, such as `fixed` for `optimizer.clip`. A user's option may start from it."""


def remember_command(config: DictConfig, details: HydraConf) -> None:
    """Keeps the `Command` in the config's cache, which its copies share. Call it while Hydra is initialized."""
    loader = GlobalHydra.instance().config_loader()
    overrides = as_typed(details.overrides.task)
    listed = loader.compute_defaults_list(
        details.job.config_name, as_typed(details.overrides.hydra) + overrides, RunMode.RUN
    )
    composed = as_typed(config)
    keys: list[Key] = []
    for override in OverridesParser.create().parse_overrides(overrides):
        key = tuple(override.key_or_group.replace("/", ".").split("."))
        if override.is_delete():
            keys.append(key)
        elif override in listed.config_overrides:  # Hydra merges a mapping into what is there.
            keys += leaf_keys(override.value(), key)

    sources = [  # The loader's own lack those of `hydra.searchpath`.
        SourcesRegistry.instance().resolve(each.schema)(each.provider, f"{each.schema}://{each.path}")
        for each in details.runtime.config_sources
    ]
    options = {}
    for entry in listed.defaults:  # An option comes after those that it starts from.
        path = str(entry.config_path)
        group, _, name = path.rpartition("/")
        section = tuple(entry.package.split(".")) if entry.package else ()
        if section[:1] == ("hydra",):
            continue
        source = next(each for each in sources if each.is_config(path))
        if group == "exp" or Path(source.path).resolve() != CONF.resolve():
            content = as_typed(source.load_config(path).config)
            for own in content.keys() - {"hydra", "defaults"}:
                keys += leaf_keys(content[own], (*section, own))
        elif group and group not in LIST_GROUPS:
            options[".".join(section)] = name
    command = Command(composed, keys, set(listed.overrides.override_choices), options)
    OmegaConf.get_cache(config)["horseshoe"]["command"] = command


def command_of(config: DictConfig) -> Command | None:
    """Returns `None` for a config that Hydra has not composed, which sets all its keys itself."""
    return OmegaConf.get_cache(config)["horseshoe"].get("command")


def as_typed(node: Any) -> Any:
    """Converts a config node to plain containers. Iterating over it would put the environment's values into it."""
    return OmegaConf.to_container(node)


def shipped_options(group: str) -> dict[str, dict[str, Any]]:
    """The settings of each shipped option of a group, with those of the options that it starts from."""

    def load(name: str) -> dict[str, Any]:
        own = as_typed(OmegaConf.load(CONF / group / f"{name}.yaml"))
        bases = [load(base) for base in own.pop("defaults", []) if base != "_self_"]
        return as_typed(OmegaConf.merge(*bases, own))

    return {file.stem: load(file.stem) for file in sorted((CONF / group).glob("*.yaml"))}

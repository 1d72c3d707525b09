"""A resumed run has its stored settings, except for those that the command sets."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from framework.checkpoints.metadata import checkpoints_at, newest_first
from framework.config.command import CONF, LISTS, Command, Given, Key, differences, shipped_options
from framework.config.composition import command_of
from framework.config.references import OF_ONE_START, as_config, resolved
from framework.errors import UserError
from framework.runs.folder import DamagedFile, RunFolder
from framework.runs.paths import anchored

_REPLACES = {
    ("trainer", "steps"): ("trainer", "epochs"),
    ("trainer", "epochs"): ("trainer", "steps"),
    ("optimizer", "lr_schedule", "warmup_fraction"): ("optimizer", "lr_schedule", "warmup_steps"),
}
"""A key that the command sets, and the stored one that would contradict it."""
_WHOLE = ("data", "path"), ("data", "val_path"), ("data", "test_path")
"""A mapping that is given for one of these replaces the stored one."""
_IMPORT_PATHS = {
    "model.family",
    "model.architecture.layer_spec",
    "precision.lower_precision_safe_modules",
    "callbacks.function",
}
"""The keys other than `_target_` that make Horseshoe import something. A callback's may be under any name."""
_MISSING = object()


class StoredRun(NamedTuple):
    """The settings of a run that is resumed."""

    config: dict[str, Any]
    options: dict[str, str] | None = None
    """As in `Given`. A run of an earlier release has only its `overrides` to tell them by."""
    overrides: Sequence[str] = ()


def find_stored_run(resume: Any, folder: RunFolder) -> StoredRun | None:
    """The run that `trainer.resume` goes on from, if any. What is wrong with it is reported later.

    A start that has only evaluated does not count, and nor does a cloud's folder, which serves many runs.
    """
    if resume is None:
        return None
    for place in [folder.path] if resume == "auto" else [folder.path, Path(str(resume)).expanduser()]:
        run, starts = RunFolder(place), RunFolder(place).starts()
        with contextlib.suppress(DamagedFile):
            if run.has_run and (starts or run.furthest_step() > 0):  # A sweep also records a job that did not start.
                for config in run.configs():
                    if "data" in config and not config["trainer"]["skip_train"]:
                        return _as_seen_from_here(config, starts[-1] if starts else {}, run.identity().overrides)
        if run.has_run or place != folder.path:
            with contextlib.suppress(UserError):
                for metadata in newest_first(checkpoints_at(place), warns=False):
                    return _as_seen_from_here(metadata.content["config"], metadata.content, ())
    return None


def _as_seen_from_here(config: dict[str, Any], start: Mapping[str, Any], overrides: Sequence[str]) -> StoredRun:
    is_elsewhere = start.get("working_folder") != str(Path.cwd())
    config = anchored(config, start.get("working_folder")) if is_elsewhere else config
    return StoredRun(config, start.get("options"), overrides)


def over_stored(config: DictConfig, stored: StoredRun | None) -> tuple[DictConfig, dict[str, str]]:
    """Applies what a command sets to stored settings, and also returns the options that the run then has.

    A section that the stored settings lack is the command's.
    """
    given = command.given() if (command := command_of(config)) else Given()
    if command is None or stored is None:
        return copy.deepcopy(config), given.options
    composed: Any = OmegaConf.to_container(config)
    merged: Any = composed | OmegaConf.to_container(as_config(stored.config))
    for group in given.groups.intersection(LISTS):  # The list says which there are, and each keeps its settings.
        merged[group] = {name: merged[group].get(name, own) for name, own in composed.get(group, {}).items()}
    options = _options_of(stored, command)
    keys = [key[:2] if key[:2] in _WHOLE else key for key in (*given.keys, *command.changed_since(composed))]
    for section in sorted(given.chosen):
        keys += _set_by_option(section, given.options[section], options.get(section), merged)
    keys += [_REPLACES[key] for key in keys if key in _REPLACES] + [tuple(key.split(".")) for key in OF_ONE_START]
    classes = [key for key in keys if key[1:] and key[-1] == _class_key(key) and _at(merged, key) != _at(composed, key)]
    for key in [key[:-1] for key in classes] + keys:  # Another class takes none of the stored one's arguments.
        _put(merged, key, _at(composed, key))
    result = DictConfig(merged)
    _check_runs_no_code(resolved(result), config)
    return result, options | {section: given.options[section] for section in given.chosen}


def _options_of(stored: StoredRun, command: Command) -> dict[str, str]:
    if stored.options is not None:
        return stored.options
    try:
        return replace(command, overrides=list(stored.overrides)).given().options
    except HydraException:  # They name a config of the user's that is not at hand.
        return {}


def _set_by_option(name: str, chosen: str, own: str | None, stored: Mapping[str, Any]) -> Iterable[Key]:
    """A shipped option sets what tells it from the run's `own` option. Its other values are only defaults."""
    section = tuple(name.split("."))
    group, inner = (section[:1], section[1:]) if section[0] in LISTS else (section, ())
    options = {key: _at(option, inner) for key, option in shipped_options("/".join(group)).items()}
    class_key = (_class_key(section),)
    chosen_class, own_option = _at(options[chosen], class_key), options.get(str(own))
    if chosen_class != _at(stored, section + class_key):
        return [section + class_key]
    if own_option is not None and _at(own_option, class_key) == chosen_class:
        return differences(options[chosen], own_option, section)
    return [section] if chosen_class is _MISSING else []


def _class_key(section: Key) -> str:
    return "method" if section[0] == "peft" else "_target_"


def _at(config: Any, key: Key) -> Any:
    for name in key:
        if isinstance(config, list):
            config = {str(index): item for index, item in enumerate(config)}
        config = config.get(name, _MISSING) if isinstance(config, dict) else _MISSING
    return config


def _put(config: Any, key: Key, value: Any) -> None:
    """Sets a key, or deletes it if the value is missing."""
    name, *rest = key
    if isinstance(config, list) and _at(config, key[:1]) is _MISSING:
        raise UserError(f"A list in the stored run has no item {name}. Set the whole list.")
    place = int(name) if isinstance(config, list) else name
    if rest:
        if not isinstance(_at(config, key[:1]), dict | list) and value is not _MISSING:
            config[place] = {}
        if isinstance(inner := _at(config, key[:1]), dict | list):
            _put(inner, tuple(rest), value)
    elif value is not _MISSING:
        config[place] = value
    elif _at(config, key) is not _MISSING:
        del config[place]


def _check_runs_no_code(settings: Mapping[str, Any], command: DictConfig) -> None:
    """Opening a stored run executes nothing. What it would import must be shipped, or be named by the command."""
    shipped: set[str] = set()
    for group in {str(file.parent.relative_to(CONF)) for file in CONF.glob("*/**/*.yaml")} - {"exp", "hydra/help"}:
        for option in shipped_options(group).values():
            shipped.update(str(value) for _, value in _imports(option, tuple(group.split("/"))))
    unnamed = [
        f"{key}={value}".replace("'", "").replace(" ", "")
        for key, value in _imports(settings)
        if str(value) not in shipped and OmegaConf.select(command, key, throw_on_resolution_failure=False) != value
    ]
    if unnamed:
        raise UserError(
            "The stored run names code that is not Horseshoe's, and that runs only if the command names it too. If "
            f"you trust it, repeat the options that chose it, or add: {' '.join(unnamed)}"
        )


def _imports(value: Any, key: Key = ()) -> Iterator[tuple[str, Any]]:
    general = (key[0], *key[2:]) if key[:1] == ("callbacks",) else key
    if value and (key[-1:] == ("_target_",) or ".".join(general) in _IMPORT_PATHS):
        yield ".".join(key), value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _imports(item, (*key, str(name)))

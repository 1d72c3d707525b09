"""Gives a resumed run its stored settings, except for those that the command sets."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import DictConfig, OmegaConf

from framework.checkpoints.metadata import checkpoints_at, newest_first
from framework.config.command import CONF, LIST_GROUPS, as_typed, command_of, shipped_options
from framework.config.references import OF_ONE_START, as_config, resolved
from framework.config.trees import MISSING, Key, differences, put, value_at
from framework.errors import UserError
from framework.model.hf.families import TRANSFORMERS
from framework.runs.folder import DamagedFile, RunFolder
from framework.runs.migration import options_chosen_by
from framework.runs.paths import anchored

_CONTRADICTS = {
    ("trainer", "steps"): ("trainer", "epochs"),
    ("trainer", "epochs"): ("trainer", "steps"),
    ("optimizer", "lr_schedule", "warmup_fraction"): ("optimizer", "lr_schedule", "warmup_steps"),
}
"""A key that the command sets, and the stored one that would contradict it."""
_DATA_PATHS = ("data", "path"), ("data", "val_path"), ("data", "test_path")
"""A mapping that is given for one of these replaces the stored one."""
_IMPORT_PATHS = {
    "model.family",
    "model.architecture.layer_spec",
    "precision.lower_precision_safe_modules",
    "callbacks.function",
    "objective.reward_funcs",
}
"""The keys other than `_target_` that make Horseshoe import something. A callback's may be under any name."""


class StoredRun(NamedTuple):
    """The settings of a run that is resumed."""

    config: dict[str, Any]
    options: dict[str, str] | None = None
    """As in `Command`. `None` stands for the default options."""


def find_stored_run(resume: Any, folder: RunFolder) -> StoredRun | None:
    """Returns the run that `trainer.resume` continues, if any. What is wrong with that run is reported later.

    A start that has only evaluated does not count, and nor does a cloud's folder, which serves many runs.
    """
    if resume is None:
        return None
    for place in [folder.path] if resume == "auto" else [folder.path, Path(str(resume)).expanduser()]:
        run = RunFolder(place)
        if starts := run.starts():  # A sweep also records a job that did not start.
            with contextlib.suppress(DamagedFile):
                for config in run.configs():
                    if "data" in config and not config["trainer"]["skip_train"]:
                        return _as_seen_from_here(config, starts[-1])
        if run.has_run or place != folder.path:
            with contextlib.suppress(UserError):
                for metadata in newest_first(checkpoints_at(place), warns=False):
                    return _as_seen_from_here(metadata.content["config"], metadata.content)
    return None


def _as_seen_from_here(config: dict[str, Any], start: Mapping[str, Any]) -> StoredRun:
    if start.get("working_folder") != str(Path.cwd()):
        config = anchored(config, start.get("working_folder"))
    return StoredRun(config, start.get("options"))


def over_stored(config: DictConfig, stored: StoredRun | None) -> tuple[DictConfig, dict[str, str]]:
    """Applies what a command sets to stored settings, and also returns the options that the run then has.

    A section that the stored settings lack is the command's.
    """
    command = command_of(config)
    if command is None or stored is None:
        return copy.deepcopy(config), command.options if command else {}
    given = as_typed(config)
    merged = given | as_typed(as_config(stored.config))
    for group in command.groups.intersection(LIST_GROUPS):  # The list says which there are. Each keeps its settings.
        merged[group] = {name: merged[group].get(name, own) for name, own in given.get(group, {}).items()}

    keys = [_whole_value(key, given, merged) for key in (*command.keys, *differences(given, command.composed))]
    own_options = options_chosen_by([]) if stored.options is None else stored.options
    chosen = {name: option for name, option in command.options.items() if name.replace(".", "/") in command.groups}
    for name, option in sorted(chosen.items()):
        keys += _set_by_option(tuple(name.split(".")), option, own_options.get(name), merged)
    keys += [_CONTRADICTS[key] for key in keys if key in _CONTRADICTS]
    keys += [tuple(key.split(".")) for key in OF_ONE_START]
    for key in keys:
        if key[1:] and key[-1] == _class_key(key) and value_at(merged, key) != value_at(given, key):
            put(merged, key[:-1], value_at(given, key[:-1]))  # Another class takes none of the stored arguments.
        put(merged, key, value_at(given, key))
    result = DictConfig(merged)
    _check_runs_no_code(resolved(result), config)
    return result, own_options | chosen


def _whole_value(key: Key, given: dict[str, Any], stored: dict[str, Any]) -> Key:
    """Shortens a key that points into a data path or into a list, since those are only replaced whole."""
    if key[:2] in _DATA_PATHS:
        return key[:2]
    for outer in (key[:length] for length in range(1, len(key))):
        if isinstance(value_at(stored, outer), list):
            if value_at(given, outer) != value_at(stored, outer):
                raise UserError(f"{'.'.join(key)} is part of a stored list. Set all of {'.'.join(outer)}.")
            return outer
    return key


def _set_by_option(section: Key, chosen: str, own: str | None, stored: dict[str, Any]) -> Iterable[Key]:
    """A shipped option sets the keys in which it differs from the run's `own`. Its other values are only defaults."""
    options = shipped_options("/".join(section))
    class_key = _class_key(section)
    chosen_class = options[chosen].get(class_key, MISSING)
    if chosen_class != value_at(stored, (*section, class_key)):
        return [(*section, class_key)]
    if own in options and options[own].get(class_key, MISSING) == chosen_class:
        return differences(options[chosen], options[own], section)
    return [section] if chosen_class is MISSING else []


def _class_key(section: Key) -> str:
    return "method" if section[0] == "peft" else "_target_"


def _check_runs_no_code(settings: Mapping[str, Any], command: DictConfig) -> None:
    """Opening a stored run executes nothing. What it would import must be shipped, or be named by the command."""
    shipped = {
        str(value)
        for file in CONF.glob("*/**/*.yaml")
        for _, value in _imports(yaml.safe_load(file.read_text()), file.parent.relative_to(CONF).parts)
    }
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
    if value and value != TRANSFORMERS and (key[-1:] == ("_target_",) or ".".join(general) in _IMPORT_PATHS):
        yield ".".join(key), value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _imports(item, (*key, str(name)))

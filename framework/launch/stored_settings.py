"""A resumed run has its stored settings, except for those that the command sets."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from framework.checkpoints.metadata import checkpoints_at, newest_first
from framework.errors import UserError
from framework.launch.command import CONF, LISTS, Given, Key, differences, shipped_options
from framework.launch.config import command_of
from framework.runs.folder import DamagedFile, RunFolder
from framework.runs.references import OF_ONE_START, as_config, resolved
from framework.settings import flatten

_REPLACES = {
    ("trainer", "steps"): ("trainer", "epochs"),
    ("trainer", "epochs"): ("trainer", "steps"),
    ("optimizer", "lr_schedule", "warmup_fraction"): ("optimizer", "lr_schedule", "warmup_steps"),
}
"""A key that the command sets, and the stored one that would contradict it."""
_IMPORT_PATHS = {
    "model.family",
    "model.architecture.layer_spec",
    "precision.lower_precision_safe_modules",
    "callbacks.function",
}
"""The keys other than `_target_` that make Horseshoe import something. A callback's may be under any name."""
_MISSING = object()


def find_stored_config(resume: Any, folder: RunFolder) -> dict[str, Any] | None:
    """The settings of the run that `trainer.resume` goes on from, if any. What is wrong with it is reported later.

    A start that has only evaluated does not count, and nor does a cloud's folder, which serves many runs.
    """
    if resume is None:
        return None
    places = [folder.path] if resume == "auto" else [folder.path, Path(str(resume)).expanduser()]
    for place in places:
        run = RunFolder(place)
        with contextlib.suppress(DamagedFile):
            has_trained = run.has_run and (run.furthest_step() > 0 or run.checkpoints())
            if has_trained and "data" in (config := run.config()) and not config["trainer"]["skip_train"]:
                return config
        if run.has_run or place != folder.path:
            with contextlib.suppress(UserError):
                for metadata in newest_first(checkpoints_at(place), warns=False):
                    return metadata.content["config"]
    return None


def over_stored(config: DictConfig, stored: Mapping[str, Any]) -> DictConfig:
    """Applies what a command sets to stored settings. A section that those lack is the command's."""
    if (command := command_of(config)) is None:
        return config
    composed: Any = OmegaConf.to_container(config)
    merged: Any = composed | OmegaConf.to_container(as_config(stored))
    given = command.given(composed)
    for group in given.groups.intersection(LISTS):  # The list says which there are, and each keeps its settings.
        merged[group] = {name: merged[group].get(name, own) for name, own in composed.get(group, {}).items()}
    keys = [*given.keys, *_set_by_options(given, merged), *(tuple(key.split(".")) for key in OF_ONE_START)]
    keys += [_REPLACES[key] for key in keys if key in _REPLACES]
    classes = [key for key in keys if key[1:] and key[-1] == _class_key(key) and _at(merged, key) != _at(composed, key)]
    for key in [key[:-1] for key in classes] + keys:  # Another class takes none of the stored one's arguments.
        _put(merged, key, _at(composed, key))
    result = DictConfig(merged)
    _check_runs_no_code(resolved(result), config)
    return result


def _set_by_options(given: Given, stored: Mapping[str, Any]) -> Iterator[Key]:
    """A shipped option sets what tells it from the option that the run has. Its other values are only defaults.

    The run has the option that is nearest to its settings. If several are, an experiment's choice counts as that.
    """
    last_chosen = {}
    for group, _, name in (option.rpartition("/") for option in given.options):  # Each comes after its bases.
        inner = tuple(shipped_options(group)[name]) if group in LISTS else ()
        last_chosen[group, inner] = name
    for (group, inner), name in last_chosen.items():
        section = (*group.split("/"), *inner)
        options = {key: _at(option, inner) for key, option in shipped_options(group).items()}
        chosen, own = options[name], _at(stored, section)
        class_key = (_class_key(section),)
        if _at(chosen, class_key) != _at(own, class_key):
            yield section + class_key
            continue
        alike = {key: option for key, option in options.items() if _at(option, class_key) == _at(chosen, class_key)}
        distances = {key: _distance(option, own) for key, option in alike.items()}
        nearest = [key for key, distance in distances.items() if distance == min(distances.values())]
        if name not in nearest or group in given.typed_groups:
            for key in nearest:
                yield from differences(chosen, options[key], section)


def _distance(option: Mapping[str, Any], section: Mapping[str, Any]) -> int:
    return len(list(differences(flatten(option), flatten(section))))


def _class_key(section: Key) -> str:
    return "method" if section[0] == "peft" else "_target_"


def _at(config: Any, key: Key) -> Any:
    for name in key:
        config = config.get(name, _MISSING) if isinstance(config, dict) else _MISSING
    return config


def _put(config: dict[str, Any], key: Key, value: Any) -> None:
    """Sets a key, or deletes it if the value is missing."""
    *parents, name = key
    if value is _MISSING:
        if isinstance(section := _at(config, tuple(parents)), dict):
            section.pop(name, None)
        return
    for parent in parents:
        if not isinstance(config.get(parent), dict):
            config[parent] = {}
        config = config[parent]
    config[name] = value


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

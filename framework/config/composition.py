"""Composes the Hydra config and converts it to typed settings, so that no other code depends on Hydra."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import fields
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from framework.config.command import CONF, remember_command
from framework.config.components import checked, unknown_key
from framework.config.references import resolved
from framework.config.settings import OptimizerSettings, ParallelismSettings, PrecisionSettings, Settings, flatten
from framework.errors import UserError

_CONFIG_DIR: ContextVar[str | Path | None] = ContextVar("config_dir", default=None)


def _if_scale_invariant(optimizer: object, then: float, otherwise: float) -> float:
    """Chooses a default in `conf/` by whether the optimizer makes up for a gradient's scale."""
    return then if "Adam" in str(optimizer) or "Muon" in str(optimizer) else otherwise


OmegaConf.register_new_resolver("if_scale_invariant", _if_scale_invariant, replace=True)


class _GroupOptions(FileConfigSource):
    """A config folder without its top-level files, so that a user's config.yaml does not replace the root config."""

    @staticmethod
    def scheme() -> str:
        return "options"

    def is_config(self, config_path: str) -> bool:
        return "/" in config_path and super().is_config(config_path)


class _UserOptionsFirst(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if (config_dir := _CONFIG_DIR.get()) is not None:
            search_path.prepend("config-dir", f"options://{Path(config_dir).resolve()}", anchor="main")
            search_path.append("config-dir", f"file://{Path(config_dir).resolve()}")


@contextlib.contextmanager
def preferring_options_in(config_dir: str | Path | None) -> Iterator[None]:
    """Makes the options in `config_dir` win over shipped ones of the same name. Hydra alone searches it last."""
    if config_dir is not None and not Path(config_dir).is_dir():
        raise UserError(f"--config-dir={config_dir} is not a folder.")
    for plugin in _GroupOptions, _UserOptionsFirst:
        Plugins.instance().register(plugin)
    token = _CONFIG_DIR.set(config_dir)
    try:
        yield
    finally:
        _CONFIG_DIR.reset(token)


def compose(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> DictConfig:
    """Composes the config that `horseshoe train` would make of these overrides and this `--config-dir`."""
    try:
        with preferring_options_in(config_dir), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            config = hydra.compose("config", allowing_new_keys(overrides), return_hydra_config=True)
            with open_dict(config):
                details = config.pop("hydra")
            remember_command(config, details)
    except (HydraException, OmegaConfBaseException) as error:
        raise explain(error) from None
    return config


def allowing_new_keys(arguments: Sequence[str]) -> list[str]:
    """Lets a command name keys that Hydra does not know yet: a filter's columns, and those of a run that it resumes.

    The schema still refuses a wrong one.
    """
    resumes = any(each.startswith("trainer.resume=") and each != "trainer.resume=null" for each in arguments)
    allowed = []
    for argument in arguments:
        key, has_value, _ = argument.partition("=")
        section, has_dot, _ = key.removeprefix("~").partition(".")
        may_be_stored = resumes and has_dot and section.isidentifier() and section != "hydra"
        if key.startswith("~"):
            if may_be_stored and not has_value:
                allowed.append(f"++{key[1:]}=0")  # Hydra deletes only what it has.
        elif has_value and (may_be_stored or key.startswith("data.filter.")):
            argument = f"++{argument}"
        allowed.append(argument)
    return allowed


def explain(error: BaseException) -> UserError:
    """Converts a Hydra error to a `UserError`, without Hydra's search path and its advice to add a key with `+`."""
    cause = error.__cause__
    if isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.full_key:
        key = cause.full_key
        parent = getattr(cause, "parent_node", None)
        hint = " To add a template argument, put + before it." if key.startswith("data.template_args") else ""
        return UserError(unknown_key(key, map(str, parent) if isinstance(parent, DictConfig) else ()) + hint)
    if isinstance(error, OverrideParseException):
        return UserError(
            f"The override {error.override} does not parse: {str(error).splitlines()[0]}. A value with commas, "
            "brackets or spaces needs quotes that reach Hydra, as in KEY=\"'a, b'\"."
        )
    if isinstance(error, MissingConfigException):
        options = f" Its group has: {', '.join(error.options)}." if error.options else ""
        return UserError(f"There is no config {error.missing_cfg_file}.{options} Add your own with --config-dir.")
    return UserError(f"{error}\n{cause}" if isinstance(cause, OmegaConfBaseException) else str(error).strip())


def resolve(config: DictConfig) -> dict[str, Any]:
    """Converts the config to plain containers, with its interpolations resolved and any pseudonyms turned on."""
    values = resolved(config)
    if values.get("link", {}).get("cloud_may_read") == "pseudonyms":
        pseudonyms = values.get("data", {}).get("pseudonyms")
        if isinstance(pseudonyms, dict) and not any(map(pseudonyms.get, ("kinds", "names", "patterns"))):
            pseudonyms["kinds"] = "all"
    return values


def read_settings(config: dict[str, Any]) -> Settings:
    """Validates a resolved config and returns it as `Settings`. Components are validated where they are built."""
    sections = {
        "parallelism": _nest_component(config.get("parallelism"), ParallelismSettings, "schedule"),
        "optimizer": _nest_component(config.get("optimizer"), OptimizerSettings, "algorithm"),
    }
    data = config.get("data")
    if isinstance(data, dict) and not isinstance(data.get("pseudonyms", {}), dict):
        raise UserError(
            f"data.pseudonyms={data['pseudonyms']} is a section, with keys such as kinds, names and patterns. "
            "Start with data.pseudonyms.kinds=all."
        )
    settings = checked(Settings, config | sections, "")
    trainer = settings.trainer
    if trainer.steps and trainer.epochs:
        raise UserError(
            f"trainer.steps={trainer.steps} and trainer.epochs={trainer.epochs:g} both set the length of the "
            "run. Set one of them to null."
        )
    _check_precision(settings.precision)
    return settings


def _check_precision(precision: PrecisionSettings) -> None:
    if precision.param_dtype not in ("float32", precision.dtype):
        raise UserError(
            f"precision.param_dtype={precision.param_dtype} must be float32, or the dtype of autocast, which is "
            f"{precision.dtype}. Choose precision={'bf16' if precision.param_dtype == 'bfloat16' else 'fp16'} for it."
        )
    if precision.fp8 and precision.dtype != "bfloat16":
        raise UserError(
            f"precision.fp8=true needs bfloat16, and not precision.dtype={precision.dtype}. Choose precision=fp8."
        )
    scale = precision.loss_scale
    if scale.initial < scale.minimum:
        raise UserError(f"precision.loss_scale.initial={scale.initial:g} is under its minimum of {scale.minimum:g}.")


def choices(config: dict[str, Any]) -> dict[str, str]:
    """Returns, for each config group, the shipped option with the component's `_target_`, or else its class name."""
    flat = flatten(config)
    named = {}
    for group in "objective", "parallelism", "optimizer", "optimizer/clip", "optimizer/lr_schedule", "link/codec":
        prefix = f"{group.replace('/', '.')}."
        own = {key.removeprefix(prefix): value for key, value in flat.items() if key.startswith(prefix)}
        target = str(own.get("_target_"))
        named[group] = target.rpartition(".")[2]
        for file in (CONF / group).glob("*.yaml"):
            option: Any = OmegaConf.load(file)
            # Two codecs share a class, so all their keys count.
            if (option == own) if group == "link/codec" else (option.get("_target_") == target):
                named[group] = file.stem
    return named


def _nest_component(section: Any, shape: type, name: str) -> Any:
    """Moves a component's keys under `name`, in a section that mixes them with the fixed keys of `shape`."""
    if not isinstance(section, dict):
        return section
    fixed = {field.name for field in fields(shape)} - {name}
    rest = {key: value for key, value in section.items() if key not in fixed}
    return {**{key: value for key, value in section.items() if key in fixed}, name: rest}

"""Keeps what `${oc.env:NAME}` gives out of everything that a run stores. The reference is stored in its place."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from framework.config.settings import flatten
from framework.errors import UserError

_REFERENCE = re.compile(r"\$\{\s*oc\.env\s*:")
OF_ONE_START = "trainer.resume", "link.cloud_may_read"
"""Each command gives these for itself. They are no part of what a run is."""


def resolved(config: DictConfig) -> dict[str, Any]:
    """Converts a config to plain containers, with all its interpolations resolved."""
    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return values


def with_references(config: DictConfig, values: dict[str, Any]) -> dict[str, Any]:
    """Returns the `values` of a config as they are stored: with a reference wherever the environment gave one."""
    unresolved = OmegaConf.to_container(config)
    masked = map_texts(unresolved, lambda text: _literal(text) if _is_reference(text) else text)
    return _put_references(values, resolved(DictConfig(masked)))


def as_config(stored: Mapping[str, Any]) -> DictConfig:
    """Makes a config of stored settings. Only the references in it resolve, and any other text stays text."""
    return DictConfig(map_texts(dict(stored), lambda text: text if _is_reference(text) else _literal(text)))


def from_environment(stored: Mapping[str, Any], *sections: str) -> dict[str, Any]:
    """Returns these sections of stored settings, with the values that their references have now."""
    return resolved(OmegaConf.masked_copy(as_config(stored), list(sections)))


def digests(stored: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, str]:
    """Short hashes by which a resumed run sees that a reference has another value.

    A callback's are left out. They do not change what is learned, and they are where passwords go.
    """
    flat = flatten(stored)
    return {
        key: _digest(value)
        for key, value in flatten(values).items()
        if value != flat.get(key) and not key.startswith(("callbacks.", "worker_callbacks."))
    }


def comparable(
    old: Mapping[str, Any], old_digests: Mapping[str, str], new: Mapping[str, Any], new_digests: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Flattens two stored configs, so that a key is equal in both just if its setting is the same."""
    before, after = (flatten(each) | dict.fromkeys(OF_ONE_START) for each in (old, new))
    for key in old_digests.keys() | new_digests.keys():
        if old_digests.get(key, _digest(before.get(key))) == new_digests.get(key, _digest(after.get(key))):
            before[key] = after[key] = after.get(key)
        elif before.get(key) == after.get(key):
            after[key] = f"another value of {before.get(key)}"
    return before, after


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and _REFERENCE.search(value) is not None


def _literal(text: str) -> str:
    """Escapes a text for OmegaConf, to which backslashes before `${` are escapes themselves."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _put_references(value: Any, masked: Any) -> Any:
    if isinstance(value, dict) and isinstance(masked, dict):
        return {key: _put_references(item, masked.get(key)) for key, item in value.items()}
    if isinstance(value, list) and isinstance(masked, list):
        return list(map(_put_references, value, masked))
    return masked if _is_reference(masked) else value


def _digest(value: Any) -> str:
    return hashlib.sha256(str(value).encode(errors="replace")).hexdigest()[:8]

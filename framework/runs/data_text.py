"""Withholds the text of a run's data from what gets shared: report.html, W&B and exports."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from framework.runs.folder import Identity

MARK = "This holds text from the dataset. Share it only with those who may see the data."
_TEXT_KEY = re.compile(
    r"data\.((.+\.)?(?<!columns\.)system|template_args\..+|pseudonyms(\.(names|patterns|key_file).*)?)", re.DOTALL
)
"""System prompts, also of an entry, and what the template is given. In place of a file, names may have been typed."""


def config_without_text(config: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each such text by a short hash, so that runs that differ in it can still be told apart."""
    return {key: _without_text(key, value) for key, value in config.items()}


def name_without_text(identity: Identity) -> str:
    """A sweep names its jobs by their overrides, which may be such texts or hold some."""
    name = identity.name
    for override in sorted(identity.overrides, key=len, reverse=True):
        key, _, value = override.lstrip("+").partition("=")
        if _TEXT_KEY.fullmatch(key) or (key.partition(".")[0] == "data" and "{" in value):
            name = name.replace(f"{key}={value}", f"{key}={withheld(value)}")
    return name


def _without_text(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_text(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_text(key, item) for item in value]
    return withheld(value) if isinstance(value, str) and _TEXT_KEY.fullmatch(key) else value


def withheld(text: str) -> str:
    return f"withheld-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:6]}"

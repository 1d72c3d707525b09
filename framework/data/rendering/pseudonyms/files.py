"""Reads the files that `data.pseudonyms` names. The settings hold only their paths, so their content stays here."""

import contextlib
import json
import os
import re
import secrets
import tempfile
from pathlib import Path

import platformdirs

from framework.config.settings import PseudonymSettings
from framework.data.rendering.pseudonyms.detector import DETECTED_KINDS, Detector
from framework.data.rendering.pseudonyms.formats import FORMATS
from framework.data.rendering.pseudonyms.names import words_of
from framework.data.rendering.pseudonyms.patterns import Pattern
from framework.data.rendering.pseudonyms.pseudonymizer import Pseudonymizer
from framework.data.rendering.pseudonyms.vault import Vault
from framework.errors import UserError
from framework.system import disk
from framework.system.terminal import print_warning

RULE_KINDS = [form.kind for form in FORMATS]
"""The kinds that need no model."""
_SHORTEST_KEY = 32


def load_pseudonymizer(settings: PseudonymSettings, create_key: bool = True) -> Pseudonymizer | None:
    """Returns `None` if the settings replace nothing."""
    if not (settings.kinds or settings.names or settings.patterns):
        if settings.key_file:
            raise UserError(
                f"data.pseudonyms.key_file={settings.key_file} alone replaces nothing. Add data.pseudonyms.kinds=all."
            )
        return None
    patterns = _read_patterns(settings.patterns) if settings.patterns else []
    names = _read_names(settings.names) if settings.names else []
    kinds = _kinds(settings)
    key = _read_key(key_file(settings), create_key)
    detector = None
    if not set(kinds) <= set(RULE_KINDS):
        detector = Detector(kinds, settings.models, settings.labels, settings.device, Vault(vault_file(settings)))
    return Pseudonymizer(key, kinds, patterns, names, detector)


def key_file(settings: PseudonymSettings) -> Path:
    return Path(settings.key_file or platformdirs.user_config_path("horseshoe") / "pseudonyms.key").expanduser()


def vault_file(settings: PseudonymSettings) -> Path:
    return Path(f"{key_file(settings)}.vault")


def _kinds(settings: PseudonymSettings) -> list[str]:
    possible = [*RULE_KINDS, *DETECTED_KINDS] if settings.models else RULE_KINDS
    if settings.kinds == "all":
        return possible
    if impossible := [kind for kind in settings.kinds if kind not in possible]:
        raise UserError(f"data.pseudonyms.kinds has {impossible[0]}, which needs a model in data.pseudonyms.models.")
    return [kind for kind in possible if kind in settings.kinds]


def _read_key(file: Path, create: bool) -> bytes:
    try:
        if create and not file.exists():
            _create_key(file)
        secret = file.read_bytes().strip()
    except OSError as error:
        raise UserError(
            f"The pseudonyms' key {file} cannot be used: {error.strerror}. Name its place in data.pseudonyms.key_file."
        ) from None
    if len(secret) < _SHORTEST_KEY:
        raise UserError(
            f"The pseudonyms' key {file} has {len(secret)} bytes, and needs {_SHORTEST_KEY} or more. Set "
            "data.pseudonyms.key_file to a file that does not exist yet, and a key is made there."
        )
    return secret


def _create_key(file: Path) -> None:
    """Writes a key that only its owner can read. Of several jobs that start together, all use the first one's."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft, contextlib.suppress(FileExistsError):
        print(secrets.token_hex(_SHORTEST_KEY), file=draft, flush=True)
        disk.sync(Path(draft.name))
        os.link(draft.name, file)
        print_warning(f"The pseudonyms have a new key, {file}. Keep it: resuming and generating need it.", "Note")


def _read_names(file: str) -> list[str]:
    names = []
    for number, line in _lines("names", file).items():
        if words_of(line):
            names.append(line)
        elif any(map(str.isalnum, line)):
            raise UserError(
                f"data.pseudonyms.names={file}, line {number}, has no word of two letters or more. Remove the line, "
                "or describe such identifiers in data.pseudonyms.patterns."
            )
    if not names:
        raise UserError(f"data.pseudonyms.names={file} holds no names. Write one on each line.")
    return names


def _read_patterns(file: str) -> list[Pattern]:
    patterns = []
    for number, line in _lines("patterns", file).items():
        try:
            patterns.append(Pattern(f"pattern {number}", re.compile(line)))
        except (re.error, OverflowError) as error:
            raise UserError(
                f"data.pseudonyms.patterns={file}, line {number}, is not a regular expression of Python's: {error}."
            ) from None
    if not patterns:
        raise UserError(f"data.pseudonyms.patterns={file} holds no patterns. Write one on each line.")
    return patterns


def _lines(key: str, file: str) -> dict[int, str]:
    """A file's lines by their numbers, stripped and without the blank ones."""
    setting = f"data.pseudonyms.{key}={file}"
    try:
        content = Path(file).expanduser().read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UserError(f"{setting} must name a text file with the {key}, one a line: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"{setting} is not UTF-8 text. Save it as that, with the {key} one a line.") from None
    return {number: line.strip() for number, line in enumerate(text.splitlines(), start=1) if line.strip()}

"""The settings of a run's `TextFormat`, as its checkpoints and its exports record them.

An export gets shared, so it has a hash in place of each private text, such as the system prompt. The texts stay in
the user's config folder, where `generate` finds them again.
"""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs

from framework.config.references import map_texts
from framework.model.hf.repository import TEXT_RECORD
from framework.runs.data_text import config_without_text, withheld
from framework.runs.paths import anchored
from framework.runs.schemas import TEMPLATE_DATE
from framework.system import disk

FILE = TEXT_RECORD
KEYS = "template_args", "template_date", "system", "parse_special_tokens", "pseudonyms"
"""Those of `data`. The template itself is among the tokenizer's files."""


def text_record(terms: Mapping[str, Any]) -> dict[str, Any]:
    """Takes the settings and the pseudonyms' fingerprints from a checkpoint's metadata, or from `Job.terms`."""
    config = anchored(terms["config"], terms.get("working_folder"))
    data = {key: config["data"][key] for key in KEYS}
    data["template_date"] = terms.get("revisions", {}).get(TEMPLATE_DATE, data["template_date"])
    return {"data": data, "pseudonyms": terms.get("pseudonyms")}


def for_export(terms: Mapping[str, Any], data_text: bool) -> dict[str, bytes]:
    """The record as a file of an export. It has the private texts only with `data_text`."""
    record = text_record(terms)
    if not data_text:
        texts = _texts(record)
        record = config_without_text(record)
        for text in (text for text in texts if withheld(text) in _texts(record)):
            with contextlib.suppress(OSError):  # `generate` will then ask for it.
                disk.write(_kept_texts() / withheld(text), json.dumps(text).encode(), private=True)
    return {FILE: json.dumps(record, indent=2).encode() + b"\n"}


def with_texts(record: Mapping[str, Any], run_config: Mapping[str, Any]) -> dict[str, Any]:
    """Puts back each private text that is kept on this machine, or is in the config of the export's run."""
    known = _texts(run_config)
    for file in _kept_texts().glob("withheld-*"):
        with contextlib.suppress(OSError, ValueError):
            known.append(json.loads(file.read_bytes()))
    by_hash = {withheld(text): text for text in known}
    return map_texts(dict(record), lambda text: by_hash.get(text, text))


def _texts(value: Any) -> list[str]:
    if isinstance(value, Mapping | list):
        return [text for item in (value.values() if isinstance(value, Mapping) else value) for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def _kept_texts() -> Path:
    return platformdirs.user_config_path("horseshoe") / "withheld"

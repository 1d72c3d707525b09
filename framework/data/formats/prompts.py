"""Reads a file of prompts or conversations, for a model to answer."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from framework.config.settings import Columns, DataSettings
from framework.data.formats.conversations import Conversation, with_conversations
from framework.data.formats.detection import CONFIGURABLE_CONTEXT, CONTEXT, configured_columns
from framework.data.formats.examples import to_prompt
from framework.data.sources.columns import listed, role_of
from framework.data.sources.readers import file_type, read_file
from framework.data.sources.records import BadRecord, Dropped, Record, Unrenderable
from framework.errors import UserError


def read_prompts(path: Path, settings: DataSettings, system: str | None) -> Iterator[tuple[Record, Conversation]]:
    """Yields each record with its prompt. Columns are named as in training data, and plain text has a prompt a line."""
    for record in _records(path, settings):
        try:
            yield record, to_prompt(_values(record.fields, settings.columns), system)
        except BadRecord as error:
            raise UserError(f"{record.where} {error}") from None
        except (Dropped, Unrenderable) as reason:
            raise UserError(f"{record.where} cannot be answered: it has {reason}.") from None


def _records(path: Path, settings: DataSettings) -> Iterator[Record]:
    line_number = 0
    for record in map(with_conversations, read_file(path, settings.encoding, settings.columns)):
        if file_type(path) == "text" and record.fields.keys() == {"text"}:
            for line in record.fields["text"].split("\n"):
                line_number += 1
                if line.strip():
                    yield Record(f"{path}, line {line_number}", {"prompt": line.strip()})
        elif not record.dropped:
            yield record


def _values(fields: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    """The record's values by role. A `text` is the prompt only if nothing else is."""
    filled = [name for name in fields if fields[name]]
    values = {role: fields[name] for name in reversed(filled) if (role := role_of(name))}
    configured = configured_columns(fields, columns, ("prompt", "messages", *CONFIGURABLE_CONTEXT))
    named = {role: fields[name] for role, name in configured.items()}
    if columns.prompt or columns.messages:
        return {role: values[role] for role in CONTEXT if role in values} | named
    if not values.keys() & {"messages", "prompt", "input", "text"}:
        raise BadRecord(f"has no prompt, or an empty one. data.columns.prompt can name any of: {listed(fields)}")
    return ({} if values.keys() & {"prompt", "input"} else {"prompt": values.get("text")}) | values | named

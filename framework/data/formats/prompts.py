"""Reads a file of prompts or conversations, for a model to answer."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from framework.config.settings import Columns, DataSettings
from framework.data.formats.conversations import Conversation, with_conversations
from framework.data.formats.detection import CONFIGURABLE_CONTEXT, CONTEXT, DataFormat, configured_columns
from framework.data.formats.examples import to_prompt
from framework.data.formats.messages import are_messages
from framework.data.formats.values import as_list, as_text
from framework.data.sources.columns import columns_by_role, listed, role_of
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


def detect_prompts(fields: Mapping[str, Any], configured: Columns) -> DataFormat:
    """The data format of records that need only a prompt. The one column that may be an answer is read as that."""
    found = columns_by_role(fields)
    columns = configured_columns(fields, configured, ("prompt", "messages", "response", *CONFIGURABLE_CONTEXT))
    if not columns.keys() & {"prompt", "messages"}:
        role = next((role for role in ("messages", "prompt", "input", "text") if role in found), None)
        if role is None or len(found[role]) > 1:
            raise BadRecord(f"has no one column of prompts. data.columns.prompt can name any of: {listed(fields)}")
        columns["messages" if role == "messages" else "prompt"] = found[role][0]
    if len(found.get("response", ())) == 1 and found["response"][0] not in columns.values():
        columns.setdefault("response", found["response"][0])
    return DataFormat("prompts", columns, tuple(role for role in ("input", *CONTEXT) if role not in columns))


def expected_answer(values: Mapping[str, Any]) -> str | None:
    """The text of a record's response, or of the assistant turn with which its messages end."""
    answer = values.get("response")
    if answer is not None and not are_messages(answer):
        return as_text(answer) or None
    conversation = Conversation()
    conversation.extend(answer or as_list(values.get("messages"), "messages"))
    last = conversation.messages[-1:]
    return last[0]["content"] if last and last[0]["role"] == "assistant" else None

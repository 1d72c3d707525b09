"""Detects a file's data format, such as messages or prompt and response, from its first record."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from framework.config.settings import Columns
from framework.data.formats.comparisons import refuse_comparisons
from framework.data.formats.examples import transcript
from framework.data.formats.messages import are_messages, speaker_of
from framework.data.formats.values import are_texts, as_flag, as_number
from framework.data.sources.columns import (
    columns_by_role,
    is_comparative,
    is_rejected_answer,
    listed,
    may_be_bad,
    normalized,
    role_of,
)
from framework.data.sources.records import BadRecord

CONTEXT = "system", "history", "tools", "media"
CONFIGURABLE_CONTEXT = "system", "input", "history", "tools"
"""The roles beside the prompt and the answer that `data.columns` can name."""
_PROMPTS = "messages", "prompt", "input"
_BESIDE_MESSAGES = "system", "tools", "media"
_FORMATS = (
    # The name, the roles that it needs, and those that it uses if a record has them.
    ("messages", ("messages",), _BESIDE_MESSAGES),
    ("Self-Instruct", ("prompt", "instances"), ("system", "media")),
    ("prompt and response", ("prompt", "response"), ("input", *CONTEXT)),
    ("prompt and response", ("input", "response"), CONTEXT),
    ("text", ("text",), ()),
    ("token ids", ("input_ids",), ("label", "mask", "attention_mask", "media")),
)
_BESIDE_TEXT = {"text", "media", "input_ids", "attention_mask", "chosen", "rejected"}


class NeedsColumns(BadRecord):
    """A record that can be read once `data.columns` names its columns. `suggested` has a column for each role."""

    def __init__(self, message: str, **suggested: str) -> None:
        super().__init__(message)
        self.suggested = suggested


@dataclass(frozen=True)
class DataFormat:
    """A mapping from a file's columns to their roles, such as prompt, response or messages."""

    name: str
    columns: Mapping[str, str]
    """The column of each role that every record must have."""
    optional: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(self.columns.values())})"

    @cached_property
    def _roles(self) -> dict[str, str]:
        return {normalized(column): role for role, column in self.columns.items()}

    def role(self, column: str) -> str | None:
        """Returns the role of a column, or `None` if this format does not use it."""
        return self._roles.get(normalized(column)) or (role_of(column) if role_of(column) in self.optional else None)

    def pick(self, fields: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Returns a record's values by role, and the names of the unused columns."""
        values: dict[str, Any] = {}
        unused = []
        for column, value in fields.items():
            if (role := self.role(column)) is None:
                unused.append(column)
            elif role == "mask":
                values.setdefault(role, []).append(value)
            elif values.get(role) in (None, ""):
                values[role] = value
            elif value not in (None, "", values[role]) and role != "rejected":
                raise _needs_columns(f"has two columns that could be the {role}; one is {column!r}.", fields)
        if missing := [column for role, column in self.columns.items() if role not in values]:
            raise BadRecord(f"lacks {missing[0]!r}, which the first record has. It has: {listed(fields)}")
        return values, unused


Detector = Callable[[Mapping[str, Any], Columns], DataFormat]


def detect_format(fields: Mapping[str, Any], configured: Columns) -> DataFormat:
    """Returns the data format that `data.columns` sets, or else the one that a record's column names imply."""
    found = columns_by_role(fields)
    if "input_ids" not in found:
        found.pop("mask", None)
    if configured.prompt or configured.response or configured.messages or configured.rejected:
        base = _configured_format(fields, found, configured)
    else:
        base = _format_by_names(fields, found)
    context = configured_columns(fields, configured, CONFIGURABLE_CONTEXT)
    optional = tuple(role for role in base.optional if role not in context)
    return replace(base, columns={**base.columns, **context}, optional=optional)


def configured_columns(fields: Mapping[str, Any], configured: Columns, roles: tuple[str, ...]) -> dict[str, str]:
    """Returns the record's column for each of the `roles` that `data.columns` names, in any letter case."""
    columns = {}
    for role in roles:
        if wanted := getattr(configured, role):
            if not (matches := [name for name in fields if normalized(name) == normalized(wanted)]):
                raise BadRecord(f"has no column for data.columns.{role}={wanted}. Its columns are: {listed(fields)}")
            columns[role] = matches[0]
    return columns


def _format_by_names(fields: Mapping[str, Any], found: dict[str, list[str]]) -> DataFormat:
    if _is_preference(fields, found):
        return _preference_format(fields, found)
    answers = found.get("response") or found.get("messages", [])
    if any(map(is_rejected_answer, fields)) and len(answers) == 1:
        others = {role: names for role, names in found.items() if names != answers}
        return _preference_format(fields, others | {"chosen": answers})
    if "response" not in found:
        refuse_comparisons(fields, has_known_format="messages" in found or "text" in found)
    elif len(found["response"]) == 1 and "messages" in found and _ends_with_user(fields[found["messages"][0]]):
        found["prompt"] = found.pop("messages")[:1]
    for name, needed, optional in _FORMATS:
        # `text` beside a label or half a pair is more likely a task than a document.
        if not all(role in found for role in needed) or (name == "text" and found.keys() - _BESIDE_TEXT):
            continue
        for role in needed:
            if len(found[role]) > 1:
                raise _needs_columns(f"has several columns that could be the {role}: {listed(found[role])}.", fields)
        # A later record of token ids that lacked its mask would be learned in full.
        masks = [role for role in ("label", "mask") if role in found and role in optional]
        return DataFormat(name, {role: found[role][0] for role in (*needed, *masks)}, optional)
    chats = [name for name in fields if are_messages(fields[name])]
    if len(chats) == 1 and found.keys() <= {*_BESIDE_MESSAGES, "label"}:
        return DataFormat("messages", {"messages": chats[0]}, _BESIDE_MESSAGES)
    if "speaker" in found and "text" in found:
        raise BadRecord('is a single message. Put the messages of each conversation in one record: {"messages": [...]}')
    raise _needs_columns(f"is in no data format that Horseshoe knows. Its columns are: {listed(fields)}.", fields)


def _is_preference(fields: Mapping[str, Any], found: Mapping[str, list[str]]) -> bool:
    """Whether a record has a chosen answer, as opposed to a column such as `accepted` that is true or false."""
    if "chosen" not in found:
        return False
    column = found["chosen"][0]
    value = fields[column]
    if not isinstance(value, list | dict) and as_number(value) is not None:
        is_flag = str(value).casefold() in ("true", "false") or ("messages" in found and as_flag(value) is not None)
        if is_flag or found.keys() & {"response", "text"}:
            return False
    answers = found.get("response") or found.get("text")
    if answers and not is_comparative(column):
        return any(fields[answers[0]] == fields[name] != "" for name in found.get("rejected", ()))
    if "rejected" not in found or not is_comparative(column):
        refuse_comparisons(fields, has_known_format=True)
    return "rejected" in found or ("response" not in found and "chosen" in normalized(column))


def _ends_with_user(messages: Any) -> bool:
    return are_messages(messages) and speaker_of(messages[-1]) == "user"


def _preference_format(fields: Mapping[str, Any], found: Mapping[str, list[str]]) -> DataFormat:
    """The format of preference data. With no prompt column, the chosen one must be a conversation or the only text."""
    chosen = found["chosen"][0]
    prompts = [role for role in _PROMPTS if role in found]
    answer = transcript(fields[chosen])
    if not prompts and not (isinstance(answer, list) and len(answer) > 1):
        others = [name for name in fields if role_of(name) not in ("chosen", "rejected") and normalized(name) != "id"]
        if any(isinstance(fields[name], str | list) for name in others):
            raise _needs_columns("is preference data, with no column that is known as a prompt.", fields)
        if not is_comparative(chosen):
            problem = f"has no prompt. If {chosen!r} is a correction of {found['rejected'][0]!r}, add:"
            raise NeedsColumns(problem, prompt=found["rejected"][0], response=chosen)
    prompt = {role: found[role][0] for role in prompts[:1]}
    return DataFormat("preference", prompt | {"chosen": chosen}, ("rejected", *_PROMPTS, *CONTEXT))


def _configured_format(fields: Mapping[str, Any], found: Mapping[str, list[str]], configured: Columns) -> DataFormat:
    if configured.messages and (configured.prompt or configured.response):
        raise BadRecord("cannot have data.columns.messages beside data.columns.prompt or .response. Set only one")
    if not (configured.response or configured.messages):
        given = "prompt" if configured.prompt else "rejected"
        raise BadRecord(f"needs data.columns.response beside data.columns.{given}. Its columns are: {listed(fields)}")
    key = "messages" if configured.messages else "response"
    named = configured_columns(fields, configured, (key, "prompt", "rejected"))
    learned = named[key]
    if role_of(learned) == "rejected":
        if better := found.get("chosen") or found.get("response"):
            raise BadRecord(
                f"is preference data, and data.columns.{key}={learned} would learn the rejected answers. The better "
                f"ones are in {better[0]!r}"
            )
        if "reject" in normalized(learned) and as_number(fields[learned]) is None:
            raise BadRecord(f"has rejected answers in data.columns.{key}={learned}. To learn them, rename that column")
    refuse_comparisons(fields, has_known_format=True, learned=learned)
    prompt = {"prompt": named["prompt"]} if configured.prompt else {}
    if configured.rejected:
        answers = {"chosen": learned, "rejected": named["rejected"]}
        return DataFormat("preference", prompt | answers, ("tools", "media") if prompt else (*_PROMPTS, *CONTEXT))
    if (role_of(learned) == "chosen" and "rejected" in found) or any(map(is_rejected_answer, fields)):
        context = ("tools", "media") if prompt else _BESIDE_MESSAGES
        return DataFormat("preference", prompt | {"chosen": learned}, ("rejected", *context))
    if prompt:
        return DataFormat("prompt and response", prompt | {"response": learned}, ("media",))
    if configured.messages or _holds_turns(fields[learned]):
        return DataFormat("messages", {"messages": learned}, _BESIDE_MESSAGES)
    return DataFormat("text", {"text": learned}, ())


def _holds_turns(value: Any) -> bool:
    """Whether a value is a list of messages, or of questions with their answers."""
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, dict):
        roles = set(map(role_of, first))
        return "speaker" in roles or ("response" in roles and not roles.isdisjoint(("prompt", "input")))
    return isinstance(first, list) and len(first) == 2 and all(isinstance(text, str) for text in first)


def _needs_columns(problem: str, fields: Mapping[str, Any]) -> BadRecord:
    """Returns an error that suggests the likeliest columns, and never one of rejected answers."""
    names = [name for name in fields if normalized(name) not in ("id", "index") and not may_be_bad(name)]
    if not names:
        return BadRecord(f"{problem} None of them holds something to learn")
    if isinstance(fields.get("train"), list):
        return BadRecord(f"{problem} If these are splits, save each as a file of its own")
    answers = [name for role in ("chosen", "response", "label") for name in names if role_of(name) == role]
    if sum(isinstance(fields[name], str) for name in names) > 1:  # True or false then judges one of the texts.
        answers = [name for name in answers if not isinstance(fields[name], bool)]
    is_alone = len(names) == 1 and are_texts(fields[names[0]]) and len(fields[names[0]]) % 2 == 0
    if turns := [name for name in names if (is_alone or _holds_turns(fields[name])) and not answers]:
        return NeedsColumns(f"{problem} If {turns[0]!r} holds the conversation, add:", messages=turns[0])
    names.sort(key=lambda name: not isinstance(fields[name], str))
    questions = [name for name in names if role_of(name) in ("prompt", "text", "input")]
    prompt = next(iter([*questions, *(name for name in names if name not in answers[:1]), *names]))
    names.sort(key=lambda name: role_of(name) in ("input", *CONTEXT))
    if not (others := [name for name in [*answers, *names] if name != prompt]):
        return NeedsColumns(f"{problem} If it is plain text to learn in full, add:", response=prompt)
    rest = [name for name in names if name not in (prompt, others[0])]
    context = {role: name for role in CONFIGURABLE_CONTEXT for name in rest if role_of(name) == role}
    condition = f"If {prompt!r:.40} holds the prompt and {others[0]!r:.40} the answer, add:"
    return NeedsColumns(f"{problem} {condition}", prompt=prompt, response=others[0], **context)

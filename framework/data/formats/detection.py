"""Detects a file's layout, such as messages or prompt and response, from its first record."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from framework.config.settings import Columns
from framework.data.formats.comparisons import refuse_comparisons
from framework.data.formats.examples import transcript
from framework.data.formats.messages import are_messages, speaker_of
from framework.data.formats.values import are_texts, as_flag, as_number
from framework.data.sources.columns import (
    NeedsColumns,
    is_comparative,
    is_rejected_answer,
    listed,
    may_be_bad,
    normalized,
    role_of,
)
from framework.data.sources.records import BadRecord

_CONTEXT = "system", "history", "tools", "media"
_NAMEABLE = "system", "input", "history", "tools"
"""The context that `data.columns` can name."""
_PROMPTS = "messages", "prompt", "input"
_LAYOUTS = (
    # The name, the roles that it needs, and those that it uses if a record has them.
    ("messages", ("messages",), ("system", "tools", "media")),
    ("Self-Instruct", ("prompt", "instances"), ("system", "media")),
    ("prompt and response", ("prompt", "response"), ("input", *_CONTEXT)),
    ("prompt and response", ("input", "response"), _CONTEXT),
    ("text", ("text",), ()),
    ("token ids", ("input_ids",), ("label", "mask", "attention_mask", "media")),
)
_BESIDE_TEXT = {"text", "media", "input_ids", "attention_mask", "chosen", "rejected"}
_BESIDE_CHAT = {"system", "tools", "media", "label"}


@dataclass(frozen=True)
class Layout:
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
        """What it reads a column as, if it does."""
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


def detect_layout(fields: Mapping[str, Any], chosen: Columns) -> Layout:
    """Returns the layout that a record's column names imply, or the one that `data.columns` sets."""
    found: dict[str, list[str]] = {}
    for name in fields:
        # A beside B is an option, not an answer.
        if (role := role_of(name)) and (normalized(name) != "a" or "b" not in map(normalized, fields)):
            found.setdefault(role, []).append(name)
    if "input_ids" not in found:
        found.pop("mask", None)
    if chosen.prompt or chosen.response or chosen.messages or chosen.rejected:
        return _with_context(_configured_layout(fields, found, chosen), fields, chosen)
    if _is_preference(fields, found):
        return _with_context(_preference_layout(fields, found), fields, chosen)
    if any(map(is_rejected_answer, fields)) and len(own := found.get("response") or found.get("messages", [])) == 1:
        others = {role: names for role, names in found.items() if names != own}
        return _with_context(_preference_layout(fields, others | {"chosen": own}), fields, chosen)
    if "response" not in found:
        refuse_comparisons(fields, has_layout="messages" in found or "text" in found)
    elif len(found["response"]) == 1 and "messages" in found and _awaits_answer(fields[found["messages"][0]]):
        found["prompt"] = found.pop("messages")[:1]
    for name, needed, optional in _LAYOUTS:
        # `text` beside a label or half a pair is more likely a task than a document.
        if not all(role in found for role in needed) or (name == "text" and found.keys() - _BESIDE_TEXT):
            continue
        for role in needed:
            if len(found[role]) > 1:
                raise _needs_columns(f"has several columns that could be the {role}: {listed(found[role])}.", fields)
        # A later record of token ids that lacked its mask would be learned in full.
        masks = [role for role in ("label", "mask") if role in found and role in optional]
        return _with_context(
            Layout(name, {role: found[role][0] for role in (*needed, *masks)}, optional), fields, chosen
        )
    if len(chats := [name for name in fields if are_messages(fields[name])]) == 1 and found.keys() <= _BESIDE_CHAT:
        return _with_context(Layout("messages", {"messages": chats[0]}, _LAYOUTS[0][2]), fields, chosen)
    if "speaker" in found and "text" in found:
        raise BadRecord('is a single message. Put the messages of each conversation in one record: {"messages": [...]}')
    raise _needs_columns(f"is in no layout that Horseshoe knows. Its columns are: {listed(fields)}.", fields)


def is_pair(fields: Mapping[str, Any]) -> bool:
    return any(map(is_rejected_answer, fields)) or any(role_of(name) == "chosen" and fields[name] for name in fields)


def _is_preference(fields: Mapping[str, Any], found: Mapping[str, list[str]]) -> bool:
    """Whether a record has a chosen answer, as opposed to a column such as `accepted` that is true or false."""
    if "chosen" not in found:
        return False
    value = fields[column := found["chosen"][0]]
    if not isinstance(value, list | dict) and as_number(value) is not None:
        is_flag = str(value).casefold() in ("true", "false") or ("messages" in found and as_flag(value) is not None)
        if is_flag or found.keys() & {"response", "text"}:
            return False
    if not is_comparative(column) and (own := found.get("response") or found.get("text")):
        return any(fields[own[0]] == fields[name] != "" for name in found.get("rejected", ()))
    if "rejected" not in found or not is_comparative(column):
        refuse_comparisons(fields, has_layout=True)
    return "rejected" in found or ("response" not in found and "chosen" in normalized(column))


def _awaits_answer(messages: Any) -> bool:
    return are_messages(messages) and speaker_of(messages[-1]) == "user"


def _preference_layout(fields: Mapping[str, Any], found: Mapping[str, list[str]]) -> Layout:
    """Without a prompt column, the chosen one must hold the whole conversation, or be all the text that there is."""
    columns = {role: found[role][0] for role in [*[role for role in _PROMPTS if role in found][:1], "chosen"]}
    answer = transcript(fields[columns["chosen"]])
    if len(columns) == 1 and not (isinstance(answer, list) and len(answer) > 1):
        others = [name for name in fields if role_of(name) not in ("chosen", "rejected") and normalized(name) != "id"]
        if any(isinstance(fields[name], str | list) for name in others):
            raise _needs_columns("is preference data, with no column that is known as a prompt.", fields)
        if not is_comparative(better := columns["chosen"]):
            problem = f"has no prompt. If {better!r} is a correction of {found['rejected'][0]!r}, add:"
            raise NeedsColumns(problem, prompt=found["rejected"][0], response=better)
    return Layout("preference", columns, ("rejected", *_PROMPTS, *_CONTEXT))


def _configured_layout(fields: Mapping[str, Any], found: Mapping[str, list[str]], chosen: Columns) -> Layout:
    if chosen.messages and (chosen.prompt or chosen.response):
        raise BadRecord("cannot have data.columns.messages beside data.columns.prompt or .response. Set only one")
    if (chosen.prompt or chosen.rejected) and not (chosen.response or chosen.messages):
        given = "prompt" if chosen.prompt else "rejected"
        raise BadRecord(f"needs data.columns.response beside data.columns.{given}. Its columns are: {listed(fields)}")
    key = "messages" if chosen.messages else "response"
    learned = find_column(fields, key, getattr(chosen, key))
    if role_of(learned) == "rejected" and (others := found.get("chosen") or found.get("response")):
        raise BadRecord(
            f"is preference data, and data.columns.{key}={learned} would learn the rejected answers. The better "
            f"ones are in {others[0]!r}"
        )
    if role_of(learned) == "rejected" and "reject" in normalized(learned) and as_number(fields[learned]) is None:
        raise BadRecord(f"would have its rejected answers learned. If data.columns.{key}={learned} is right, rename it")
    refuse_comparisons(fields, has_layout=True, learned=learned)
    prompt = {"prompt": find_column(fields, "prompt", chosen.prompt)} if chosen.prompt else {}
    if chosen.rejected:
        answers = {"chosen": learned, "rejected": find_column(fields, "rejected", chosen.rejected)}
        return Layout("preference", prompt | answers, ("tools", "media") if prompt else (*_PROMPTS, *_CONTEXT))
    if (role_of(learned) == "chosen" and "rejected" in found) or any(map(is_rejected_answer, fields)):
        return Layout(
            "preference",
            prompt | {"chosen": learned},
            ("rejected", "media", *(("tools",) if prompt else ("system", "tools"))),
        )
    if chosen.messages or (not prompt and _holds_turns(fields[learned])):
        return Layout("messages", {"messages": learned}, _LAYOUTS[0][2])
    if not prompt:
        return Layout("text", {"text": learned}, ())
    return Layout("prompt and response", prompt | {"response": learned}, ("media",))


def _with_context(layout: Layout, fields: Mapping[str, Any], chosen: Columns) -> Layout:
    named = {role: find_column(fields, role, column) for role in _NAMEABLE if (column := getattr(chosen, role))}
    return Layout(
        layout.name, {**layout.columns, **named}, tuple(role for role in layout.optional if role not in named)
    )


def find_column(fields: Mapping[str, Any], role: str, wanted: str) -> str:
    """Returns the column that `data.columns.ROLE` names, in any letter case."""
    if match := [name for name in fields if normalized(name) == normalized(wanted)]:
        return match[0]
    raise BadRecord(f"has no column for data.columns.{role}={wanted}. Its columns are: {listed(fields)}")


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
    names.sort(key=lambda name: role_of(name) in ("input", *_CONTEXT))
    if not (others := [name for name in [*answers, *names] if name != prompt]):
        return NeedsColumns(f"{problem} If it is plain text to learn in full, add:", response=prompt)
    context = {role: name for name in names if (role := role_of(name)) in _NAMEABLE and name not in (prompt, others[0])}
    condition = f"If {prompt!r:.40} holds the prompt and {others[0]!r:.40} the answer, add:"
    return NeedsColumns(f"{problem} {condition}", prompt=prompt, response=others[0], **context)

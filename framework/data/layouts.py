"""Detects a file's layout (messages, prompt and response, Self-Instruct or plain text) from its column names."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from framework.data.records import BadRecord
from framework.settings import Columns

_SYNONYMS = {
    "messages": "messages conversations conversation dialog dialogue chat turns",
    "instances": "instances",
    "prompt": "instruction prompt question query problem q user human request",
    "input": "input inputs context",
    "response": "output outputs response completion answer a solution assistant gpt reply target targets",
    "system": "system system_prompt system_message",
    "history": "history",
    "tools": "tools functions",
    "text": "text content document",
    "media": "image images video videos audio audios",
    "label": "label labels",
    "speaker": "role from",
}
_ROLES = {name: role for role, names in _SYNONYMS.items() for name in names.split()}
_LAYOUTS = (
    # The name, the roles that it needs, and those that it uses if a record has them.
    ("messages", ("messages",), ("system", "tools", "media")),
    ("Self-Instruct", ("prompt", "instances"), ("system", "media")),
    ("prompt and response", ("prompt", "response"), ("input", "system", "history", "tools", "media")),
    ("prompt and response", ("input", "response"), ("system", "history", "tools", "media")),
    ("text", ("text",), ()),
)


@dataclass(frozen=True)
class Layout:
    """A mapping from a file's columns to their roles, such as prompt, response or messages."""

    name: str
    columns: Mapping[str, str]
    """The column of each role that every record must have."""
    optional: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(self.columns.values())})"

    def pick(self, fields: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Returns a record's values by role, and the names of the unused columns."""
        wanted = {_normalized(column): role for role, column in self.columns.items()}
        values: dict[str, Any] = {}
        unused = []
        for column, value in fields.items():
            name = _normalized(column)
            role = wanted.get(name) or (_ROLES[name] if _ROLES.get(name) in self.optional else None)
            if role is None:
                unused.append(column)
            elif values.get(role) in (None, ""):
                values[role] = value
            elif value not in (None, ""):
                raise BadRecord(f"has two columns that could be the {role}; one is {column!r}. {_advice(fields)}")
        if missing := [column for role, column in self.columns.items() if role not in values]:
            raise BadRecord(f"lacks {missing[0]!r}, which the first record has. It has: {_listed(fields)}")
        return values, unused


def is_known_column(column: str) -> bool:
    return _normalized(column) in _ROLES


def detect_layout(names: Iterable[str], chosen: Columns) -> Layout:
    """Returns the layout that the column names imply, or the one that `data.columns` sets."""
    names = list(names)
    if chosen.prompt or chosen.response:
        return _configured_layout(names, chosen)
    found: dict[str, list[str]] = {}
    for name in filter(is_known_column, names):
        if _normalized(name) != "a" or "b" not in map(_normalized, names):  # A beside B is an option, not an answer.
            found.setdefault(_ROLES[_normalized(name)], []).append(name)
    for layout, needed, optional in _LAYOUTS:
        # `text` beside a label or half a pair is more likely a task than a document.
        if not all(role in found for role in needed) or (layout == "text" and found.keys() - {"text", "media"}):
            continue
        for role in needed:
            if len(found[role]) > 1:
                raise BadRecord(
                    f"has several columns that could be the {role}: {_listed(found[role])}. {_advice(names)}"
                )
        return _with_system(Layout(layout, {role: found[role][0] for role in needed}, optional), names, chosen)
    if "speaker" in found and "text" in found:
        raise BadRecord('is a single message. Put the messages of each conversation in one record: {"messages": [...]}')
    raise BadRecord(f"is in no layout that Horseshoe knows. Its columns are: {_listed(names)}. {_advice(names)}")


def _configured_layout(names: list[str], chosen: Columns) -> Layout:
    if chosen.response is None:
        raise BadRecord(f"needs data.columns.response beside data.columns.prompt. Its columns are: {_listed(names)}")
    response = _column(names, "response", chosen.response)
    if chosen.prompt is None:
        return Layout("text", {"text": response}, ())
    columns = {"prompt": _column(names, "prompt", chosen.prompt), "response": response}
    return _with_system(Layout("prompt and response", columns, ("media",)), names, chosen)


def _with_system(layout: Layout, names: list[str], chosen: Columns) -> Layout:
    if chosen.system is None:
        return layout
    optional = tuple(role for role in layout.optional if role != "system")
    return Layout(layout.name, {**layout.columns, "system": _column(names, "system", chosen.system)}, optional)


def _column(names: list[str], role: str, wanted: str) -> str:
    if match := [name for name in names if _normalized(name) == _normalized(wanted)]:
        return match[0]
    raise BadRecord(f"has no column for data.columns.{role}={wanted}. Its columns are: {_listed(names)}")


def _advice(names: Iterable[str]) -> str:
    """Suggests `data.columns` overrides for an error message, filled in with the likeliest columns."""
    names = [name for name in names if _normalized(name) not in ("id", "index")]
    prompt = next((n for n in names if _ROLES.get(_normalized(n)) in ("prompt", "text")), names[0] if names else "NAME")
    others = [name for name in names if name != prompt]
    if not others:
        return f"If it is plain text to learn in full, add: data.columns.response={_quoted(prompt)}"
    response = next((n for n in others if _ROLES.get(_normalized(n)) in ("response", "label")), others[0])
    line = f"data.columns.prompt={_quoted(prompt)} data.columns.response={_quoted(response)}"
    return f"Name the two to use, for example: {line}"


def _quoted(name: str) -> str:
    """Quotes a column name for the shell and for Hydra. A name that quotes cannot make harmless becomes NAME."""
    if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        return name
    return f"\"'{name}'\"" if re.fullmatch(r"[\w .,:()/?-]{1,60}", name) else "NAME"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:30]) or "none"


@functools.lru_cache(maxsize=1024)
def _normalized(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().casefold())

"""Sorts the typed parts of a message's content into text, reasoning, tool calls and tool results."""

from collections.abc import Mapping, Sequence
from typing import Any

from framework.data.formats.values import as_list, as_text
from framework.data.sources.records import UnsupportedContent

REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
CONTENT_KEYS = "content", "value", "text", "parts"
MEDIA_KEYS = "image", "images", "audio", "video", "videos"
_SIDE_KEYS = {"type", "thought", "thoughtSignature"}
"""The keys of a content part that are not its content."""
_PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("reasoning", "thinking", "think"), "reasoning"),
    **dict.fromkeys(("tool_use", "tool_call", "function_call", "functionCall", "toolUse"), "call"),
    **dict.fromkeys(("tool_result", "tool_response", "function_response", "functionResponse", "toolResult"), "result"),
    **dict.fromkeys(("image_url", "input_image", "audio_url", "input_audio", "video_url", *MEDIA_KEYS), "media"),
    **dict.fromkeys(("inlineData", "inline_data", "fileData", "file_data"), "media"),
}


def are_parts(value: Any, strictly: bool = False) -> bool:
    """Whether a value is a list of content parts. With `strictly`, each must have a known `type`."""
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        return False
    if strictly:
        return bool(value) and all(str(part.get("type")) in _PART_KINDS for part in value)
    return all("type" in part or (len(part.keys() - _SIDE_KEYS) == 1 and kind_of_part(part)) for part in value)


def kind_of_part(part: Mapping[str, Any]) -> str | None:
    return "reasoning" if part.get("thought") is True else _PART_KINDS.get(_part_type(part))


class Parts:
    """A message's typed content parts, sorted by kind."""

    def __init__(self, parts: Sequence[dict[str, Any]] = ()) -> None:
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[Any] = []
        self.results: list[dict[str, Any]] = []
        self.other_keys: list[str] = []
        """The unknown keys of text parts."""
        for part in parts:
            name = _part_type(part)
            keys = (*CONTENT_KEYS, *REASONING_KEYS, name)
            value = next(filter(None, map(part.get, keys)), None)
            match kind_of_part(part):
                case "text":
                    self.texts.append(as_text(value))
                    given = (key for key in part if part[key] not in (None, []))
                    self.other_keys += [key for key in given if key not in (*keys, *_SIDE_KEYS)]
                case "reasoning":
                    self.thoughts.append(_joined(value))
                case "call":
                    self.calls += as_list(value or part, "tool calls")
                case "result":
                    self.results.append(_result(part, value))
                case "media":
                    raise UnsupportedContent
                case _:
                    raise UnsupportedContent(f"a content part of the type {name!r:.40}")


def _part_type(part: Mapping[str, Any]) -> str:
    """Returns a part's `type`. Gemini's and Bedrock's parts have none, but one key that names it."""
    return str(part.get("type") or next((key for key in part if key not in _SIDE_KEYS), None))


def _joined(value: Any) -> str:
    """Returns the text of a value that may itself be a list of parts."""
    return "".join(Parts(value).texts) if are_parts(value, strictly=True) else as_text(value)


def _result(part: Mapping[str, Any], value: Any) -> dict[str, Any]:
    if isinstance(value, dict) and {"name", "response"} <= value.keys():  # Gemini's
        part = value
        value = value["response"]
    elif "toolResult" in part and isinstance(value, dict):  # Bedrock's
        blocks = as_list(value.get("content"), "a tool result")
        texts = (block.get("text", block.get("json")) if isinstance(block, dict) else block for block in blocks)
        part = {"tool_use_id": value.get("toolUseId")}
        value = "".join(map(as_text, texts))
    identity = {"name": part.get("name"), "tool_call_id": part.get("tool_use_id", part.get("tool_call_id"))}
    return {"role": "tool", "content": _joined(value), **{key: given for key, given in identity.items() if given}}

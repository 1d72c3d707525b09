"""Reads the escapes in JSON text, such as a tool's result, so that no identifier hides behind one."""

import json
import re

_HEX = "[0-9a-fA-F]"
_UNICODE = rf"\\+u[dD][89abAB]{_HEX}{{2}}\\+u[dD][c-fC-F]{_HEX}{{2}}|\\+u{_HEX}{{4}}"
_CHARACTER = re.compile(rf"{_UNICODE}|\\+[nrt]|.", re.DOTALL)
_CHARACTER_IN_PATH = re.compile(rf"{_UNICODE}|.", re.DOTALL)
_SIGN_OF_PATH = re.compile(rf"\\(?!u{_HEX}{{4}})[^\Wnrt]")
"""A backslash that starts no escape. Beside it, as in C:\\Users\\tom, the others start none either."""
_SURROGATE = re.compile("[\ud800-\udfff]")


def spellings(text: str) -> list[str]:
    """Splits a text into its characters, of which an escape is one."""
    if "\\" not in text:
        return list(text)
    characters = []
    for run in re.split(r'([\s"])', text):
        characters += (_CHARACTER_IN_PATH if _SIGN_OF_PATH.search(run) else _CHARACTER).findall(run)
    return characters


def decoded(text: str) -> str:
    """Returns a text with one character for each of its `spellings`. Half a surrogate pair becomes U+FFFD."""
    if "\\" in text:
        text = "".join(each if len(each) == 1 else _unescaped(each) for each in spellings(text))
    return _SURROGATE.sub("\ufffd", text)


def _unescaped(escape: str) -> str:
    """It has more backslashes if JSON holds JSON as text."""
    return json.loads('"' + re.sub(r"\\+", r"\\", escape) + '"')

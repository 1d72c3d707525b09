"""Rewrites lists and dictionaries, as Python and NumPy print them, to JSON. Nothing in them is run."""

import json
import re

_TOKEN = re.compile(
    r"""(?P<string>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")
    |(?P<wrapper>(?:array|np\.\w+)\(|,\s*dtype=[\w'<]+\)|\s+)
    |(?P<word>[\w.+-]+)
    |(?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"""\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8}|[\\'"nrt])""")
_WORDS = {"True": "true", "False": "false", "None": "null", "nan": "null"}


def repr_to_json(text: str) -> str:
    """Whatever is not such a literal gives text that is not JSON."""
    pieces: list[str] = []
    closers: list[str] = []
    after_value = False
    for token in _TOKEN.finditer(text):
        piece = token[0]
        if token["string"]:
            piece = json.dumps(_ESCAPE.sub(_unescaped, piece[1:-1]), ensure_ascii=False)
        elif piece.endswith("("):
            closers.append("]" if piece == "(" else "")
            piece = "[" if piece == "(" else ""
        elif piece.endswith(")") and closers:
            piece = closers.pop()
        elif token["wrapper"]:
            piece = ""
        if piece:
            if after_value and piece not in (",", ":", "]", "}"):  # NumPy leaves the commas out.
                pieces.append(",")
            pieces.append(_WORDS.get(piece, piece))
            after_value = piece not in (",", ":", "[", "{")
    return "".join(pieces)


def _unescaped(escape: re.Match[str]) -> str:
    return escape[0].encode().decode("unicode_escape")

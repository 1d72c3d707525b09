"""Terminal output in which users' text is never read as markup or as control codes."""

import re
from pathlib import Path

from rich.console import Console

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def console(*, stderr: bool = False) -> Console:
    """Returns a rich console that reads no markup and wraps no line, so that paths and commands can be copied."""
    created = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not created.is_terminal:
        created.width = 200
    return created


def printable(text: object) -> str:
    """Escapes the control characters in `text`, so that they cannot steer the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def print_error(message: object) -> None:
    console(stderr=True).print(printable(f"Error: {message}"), style="red")


def print_warning(message: object, heading: str = "Warning") -> None:
    console(stderr=True).print(printable(f"{heading}: {message}"), style="yellow")

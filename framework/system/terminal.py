"""Terminal output that cannot fail, and in which users' text is never read as markup or as control codes."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class LossyOutput:
    """Wraps stdout or stderr. It escapes what the locale cannot encode, and drops what nobody is left to read."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        except OSError:
            self._discard_buffer()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._discard_buffer()

    def _discard_buffer(self) -> None:
        """Flushes into /dev/null, or Python would fail at its exit. Later output is tried: a disk may have room."""
        descriptor = self._stream.fileno()
        own = os.dup(descriptor)
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, descriptor)
        self._stream.flush()
        os.dup2(own, descriptor)
        os.close(own)
        os.close(null)


def console(*, stderr: bool = False) -> Console:
    """Returns a rich console that reads no markup and wraps no line, so that paths and commands can be copied."""
    file: Any = LossyOutput(sys.stderr if stderr else sys.stdout)
    created = Console(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)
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


print_warning_once = functools.cache(print_warning)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides the advice of `transformers`, which is about its own trainer and kernels."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)

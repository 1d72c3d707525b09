"""Gives the ranks what the user's script or notebook has defined, without running any of it again."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import cloudpickle

from framework.config.references import map_texts
from framework.errors import UserError

_MAIN = "__main__"


class Definitions:
    """The objects of `__main__` that a config names. Unpickling it in a rank puts them into that rank's `__main__`."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        texts: list[str] = []
        map_texts(dict(config), lambda text: texts.append(text) or text)  # type: ignore[func-returns-value]
        names = {text.split(".")[1] for text in texts if text.startswith(f"{_MAIN}.")}
        self._objects = {name: value for name, value in vars(sys.modules[_MAIN]).items() if name in names}
        self._pickled = pickled(self._objects, ", ".join(sorted(self._objects)))

    def __reduce__(self) -> tuple:
        return _install, (self._pickled,)

    @contextmanager
    def as_main(self) -> Iterator[None]:
        """`multiprocessing` runs the file of `__main__` in each process that it starts. This stand-in has none."""
        main = sys.modules[_MAIN]
        sys.modules[_MAIN] = ModuleType(_MAIN)
        vars(sys.modules[_MAIN]).update(self._objects)
        try:
            yield
        finally:
            sys.modules[_MAIN] = main


def pickled(value: Any, name: str) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:  # Each object has its own way to refuse.
        raise UserError(
            f"{name} cannot be sent to the ranks with the global variables that it uses: {error}. Put it in a module."
        ) from None


def _install(objects: bytes) -> None:
    vars(sys.modules[_MAIN]).update(cloudpickle.loads(objects))

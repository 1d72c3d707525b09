"""A text in which one rule after another replaces identifiers."""

import re

_CLAIMED = "\0"
_ESCAPED_SPACE = re.compile(r"\\[nrt]")
"""An escape in JSON text, such as a tool's result. Its letter is not part of the word that follows."""


def without_escapes(text: str) -> str:
    """Returns a text of the same length."""
    return _ESCAPED_SPACE.sub("  ", text)


class Draft:
    """All positions are those of the original `text`. What has been edited is claimed, and hidden from later rules."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._edited = list(text)
        self._unclaimed = list(_ESCAPED_SPACE.sub(_CLAIMED * 2, text))

    def edited(self, start: int = 0, end: int | None = None) -> str:
        return "".join(self._edited[start:end])

    def unclaimed(self, start: int = 0, end: int | None = None) -> str:
        """The original text, with a null in place of each claimed character."""
        return "".join(self._unclaimed[start:end])

    def edit(self, start: int, end: int, new: str) -> None:
        self._edited[start:end] = [new] + [""] * (end - start - 1)
        self._unclaimed[start:end] = _CLAIMED * (end - start)

    def edit_unclaimed(self, start: int, new: str) -> None:
        """Overwrites character by character, and skips what is claimed: a pattern may reach around that."""
        for position, character in enumerate(new, start):
            if self._unclaimed[position] != _CLAIMED:
                self._edited[position] = character
                self._unclaimed[position] = _CLAIMED

    def widened(self, start: int, end: int) -> tuple[int, int]:
        """Returns the smallest range around this one that cuts through nothing that is claimed."""
        while start > 0 and self.unclaimed(start - 1, start + 1) == _CLAIMED * 2:
            start -= 1
        while self.unclaimed(end - 1, end + 1) == _CLAIMED * 2:
            end += 1
        return start, end

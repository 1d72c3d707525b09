"""A text in which one rule after another replaces identifiers."""

from framework.data.rendering.pseudonyms.escapes import decoded, spellings

_CLAIMED = "\0"


class Draft:
    """What has been edited is claimed, and hidden from later rules. What has not keeps its spelling."""

    def __init__(self, text: str) -> None:
        self.text = decoded(text)
        """The original without escapes. All positions are in this."""
        self._spellings = spellings(text)
        self._edited = self._spellings.copy()
        self._unclaimed = list(self.text)
        for position, spelling in enumerate(self._spellings if len(self.text) < len(text) else ()):
            if len(spelling) > 1 and self.text[position] in "\n\r\t":  # A pattern reaches across these.
                self._unclaimed[position] = _CLAIMED

    def original(self, start: int, end: int) -> str:
        """With its letters decoded. Line breaks and the like are as they were written, and as a stand-in has them."""
        pairs = zip(self.text[start:end], self._spellings[start:end], strict=True)
        return "".join(character if character.isalnum() else spelling for character, spelling in pairs)

    def edited(self, start: int = 0, end: int | None = None) -> str:
        return "".join(self._edited[start:end])

    def unclaimed(self, start: int = 0, end: int | None = None) -> str:
        """The `text`, with a null in place of each claimed character."""
        return "".join(self._unclaimed[start:end])

    def edit(self, start: int, end: int, new: str) -> None:
        self._edited[start:end] = [new] + [""] * (end - start - 1)
        self._unclaimed[start:end] = _CLAIMED * (end - start)

    def edit_unclaimed(self, start: int, new: str) -> None:
        """Overwrites character by character, and skips what is claimed: a pattern may reach around that."""
        for position, character in enumerate(new, start):
            if self._unclaimed[position] not in (_CLAIMED, character):
                self._edited[position] = character
            self._unclaimed[position] = _CLAIMED

    def widened(self, start: int, end: int) -> tuple[int, int]:
        """Returns the smallest range around this one that cuts through nothing that is claimed."""
        while start > 0 and self.unclaimed(start - 1, start + 1) == _CLAIMED * 2:
            start -= 1
        while self.unclaimed(end - 1, end + 1) == _CLAIMED * 2:
            end += 1
        return start, end

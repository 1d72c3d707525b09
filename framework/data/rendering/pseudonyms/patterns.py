"""The identifiers that the user describes by regular expressions."""

import itertools
import re
from dataclasses import dataclass

from framework.data.rendering.pseudonyms.cipher import alphabet_of, cycle
from framework.data.sources.records import BadRecord

_LONGEST = 256
_CONTEXT = 100
_TRIES = 1000


@dataclass(frozen=True)
class Pattern:
    """A regular expression. A stand-in matches it too, so it differs only where the expression allows a choice."""

    kind: str
    regex: re.Pattern[str]

    def substitute(self, key: bytes, match: re.Match[str], backwards: bool) -> str | None:
        """Returns the stand-in of a match or, `backwards`, what it stands for."""
        text = match[0]
        if not any(map(str.isalnum, text)):
            return None
        start, end = match.span()
        before = match.string[max(0, start - _CONTEXT) : start]
        after = match.string[end : end + _CONTEXT]

        def fits(candidate: str) -> bool:
            found = self.regex.match(before + candidate + after, len(before))
            return found is not None and found[0] == candidate

        def choices(candidate: str) -> list[str]:
            return [
                "".join(other for other in alphabet_of(each) if fits(candidate[:n] + other + candidate[n + 1 :]))
                for n, each in enumerate(candidate)
            ]

        if len(text) > _LONGEST:
            problem = f"is longer than {_LONGEST} characters. Narrow the pattern"
        else:
            problem = "has no stand-in that the pattern would match too. List fixed words in data.pseudonyms.names"
            alphabets = choices(text)
            if max(map(len, alphabets)) > 1:
                for candidate in itertools.islice(cycle(key, text, alphabets, backwards), _TRIES):
                    if fits(candidate) and choices(candidate) == alphabets:  # or it could not be restored
                        return candidate
        if backwards:
            return None
        raise BadRecord(f"has a match of {self.regex.pattern} in data.pseudonyms.patterns that {problem}")

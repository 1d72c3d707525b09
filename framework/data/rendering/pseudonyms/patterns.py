"""The identifiers that the user describes by regular expressions."""

import itertools
import re
from dataclasses import dataclass

from framework.data.rendering.pseudonyms.cipher import alphabet_of, cycle
from framework.data.sources.records import BadRecord

_LONGEST, _CONTEXT, _TRIES = 256, 100, 1000


@dataclass(frozen=True)
class Pattern:
    """A regular expression. A stand-in matches it too, so it differs only where the expression allows a choice."""

    kind: str
    regex: re.Pattern[str]

    def substitute(self, key: bytes, match: re.Match[str], backwards: bool) -> str | None:
        """Returns the stand-in of a match or, `backwards`, what it stands for."""
        if not any(map(str.isalnum, text := match[0])):
            return None
        start, end = match.span()
        before, after = match.string[max(0, start - _CONTEXT) : start], match.string[end : end + _CONTEXT]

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
            if max(map(len, alphabets := choices(text))) > 1:
                for candidate in itertools.islice(cycle(key, text, alphabets, backwards), _TRIES):
                    if fits(candidate) and choices(candidate) == alphabets:  # or the way back would be another
                        return candidate
        if backwards:
            return None
        raise BadRecord(f"has a match of {self.regex.pattern} in data.pseudonyms.patterns that {problem}")

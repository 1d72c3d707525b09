"""Compares an answer with the data's, for a score or a reward."""

import re

SCORE = "score"


class Comparison:
    """An answer is right if it is the data's, or if the `pattern` takes the same from both."""

    def __init__(self, pattern: str | None) -> None:
        try:
            self.pattern = re.compile(pattern) if pattern else None
        except re.error as error:
            raise ValueError(f"pattern={pattern} is no regular expression: {error}.") from None

    def scores(self, expected: str, answer: str) -> dict[str, float]:
        """The `score` of an answer and, for each named group of the pattern, a `NAME_score`."""
        if self.pattern is None or not self.pattern.search(expected):
            return {SCORE: float(answer == expected)}
        wanted = _last_groups(self.pattern, expected)
        given = _last_groups(self.pattern, answer)
        is_same = {group: given.get(group) == text for group, text in wanted.items()}
        named = {f"{name}_score": float(is_same[group]) for name, group in self.pattern.groupindex.items()}
        return {SCORE: float(all(is_same.values())), **named}


def _last_groups(pattern: re.Pattern[str], text: str) -> dict[int, str]:
    """The stripped groups of the last match, by number. Without groups, the whole match is group 0."""
    if not (matches := list(pattern.finditer(text))):
        return {}
    return {group: (matches[-1][group] or "").strip() for group in range(1, pattern.groups + 1) or [0]}

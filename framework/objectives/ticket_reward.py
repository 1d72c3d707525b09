"""The reward function of `+exp=ldt_grpo`, for the bundled tickets."""

import re
from typing import Any


def issue_overlap(completions: list[str], response: list[str], **_: Any) -> list[float]:
    """The F1 score of each answer's words against those of the `issue` in the record's response."""
    issues = [_words(each.rpartition("issue:")[2]) for each in response]
    answers = map(_words, completions)
    return [2 * len({*issue} & {*answer}) / len(issue + answer) for issue, answer in zip(issues, answers, strict=True)]


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())

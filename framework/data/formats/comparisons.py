"""Refuses data that ranks several answers in a format of its own, since each dataset encodes the ranks differently."""

import re
from collections.abc import Mapping
from typing import Any

from framework.data.formats.values import are_texts
from framework.data.sources.columns import ANSWER, listed, normalized, role_of
from framework.data.sources.records import BadRecord

_CANDIDATE = re.compile(rf"(?:\w+_)?(?:{ANSWER}s?|ref)_?(?:[ab]|\d)")
_CANDIDATES = re.compile(rf"(?:\w+_)?(?:{ANSWER}|candidate|generation)s")
_PREFERENCE = re.compile(rf"winner|preference$|(?:preferred|better|safer)(?:$|_(?:{ANSWER}|model|option|id|index))")
_VERDICT = re.compile(f"{_PREFERENCE.pattern}|chosen|choice|best|label|score|rating|rank|vote|reward")
_REWRITE = "Put the best answer in a column 'chosen', and a worse one in 'rejected'"
TWO_ANSWERS = (
    f"has two texts in each response, as preference data has. {_REWRITE}. If the list itself is the answer, write it "
    "as a string."
)


def is_two_answers(values: Mapping[str, Any]) -> bool:
    response = values.get("response")
    return are_texts(response) and len(response) == 2 and not isinstance(values.get("prompt"), list)


def refuse_comparisons(fields: Mapping[str, Any], has_known_format: bool, learned: str | None = None) -> None:
    """Raises `BadRecord` for several answers with a verdict on them, whose meaning differs from dataset to dataset.

    `learned` is the column that the settings name, which is fine if it is not one of those answers.
    """
    names = {name: normalized(name) for name in fields}
    verdicts = [name for name in fields if _VERDICT.search(names[name])]
    answers = [name for name in fields if _CANDIDATE.fullmatch(names[name])]
    if len(answers) < 2 or not verdicts:
        lists = [name for name in fields if _CANDIDATES.fullmatch(names[name]) and role_of(name) != "messages"]
        answers = [name for name in lists if _is_ranked(fields[name]) or (verdicts and isinstance(fields[name], list))]
    is_judged = not has_known_format and any(_PREFERENCE.search(name) for name in names.values())
    if (answers or is_judged) and learned in (None, *answers):
        raise BadRecord(f"is preference data that compares answers. Its columns are: {listed(fields)}. {_REWRITE}")


def refuse_ranked(response: Any) -> None:
    if _is_ranked(response):
        raise BadRecord(f"is preference data: its response holds several answers with their verdicts. {_REWRITE}")


def _is_ranked(value: Any) -> bool:
    """Whether a value holds several answers, each with its verdict."""
    if isinstance(value, dict):
        return {"chosen", "rejected"} <= set(map(role_of, value))
    if not isinstance(value, list) or len(value) < 2 or not isinstance(value[0], dict):
        return False
    roles = set(map(role_of, value[0]))
    return "response" in roles and "speaker" not in roles and any(_VERDICT.search(normalized(key)) for key in value[0])

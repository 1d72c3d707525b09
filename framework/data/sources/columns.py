"""The column names that Horseshoe knows, and the role of each, such as prompt or response."""

import functools
import re
from collections.abc import Collection, Iterable

from hydra.core.override_parser.types import Quote, QuotedString

from framework.config.settings import Columns

_SYNONYMS = {
    "messages": "messages conversations conversation dialog dialogue chat turns",
    "instances": "instances",
    "prompt": "instruction prompt question query problem q user human request",
    "input": "input inputs context",
    "response": "output outputs response completion answer a solution assistant gpt reply target targets",
    "system": "system system_prompt system_message system_instruction systeminstruction",
    "history": "history",
    "tools": "tools functions",
    "text": "text content document",
    "media": "image images video videos audio audios",
    "label": "label labels label_ids",
    "speaker": "role from",
    "chosen": "response_j",
    "rejected": "response_k",
    "input_ids": "input_ids token_ids",
    "mask": "mask loss_mask loss_masks assistant_mask assistant_masks assistant_tokens_mask completion_mask "
    "response_mask label_mask labels_mask action_mask target_mask",
    "attention_mask": "attention_mask",
}
_ROLES = {name: role for role, names in _SYNONYMS.items() for name in names.split()}
ANSWER = "(?:response|answer|output|completion|reply|solution|summary|text|message|conversation)"
"""The pattern of a word for an answer."""
_PREFERRED = "chosen|preferred|more_preferred|accepted|winner|winning|better|y_w"
_GOOD = f"good|best|positive|pos|win|correct|(?:right|safe|corrected|revised)(?=_{ANSWER})"
_BAD = "rejected|reject|(?:non_|less_|dis|un)preferred|loser|losing|lose|y_l|bad|worse|worst|negative|neg|incorrect"
_BAD += f"|wrong|(?:unsafe|hallucinated)(?=_{ANSWER})"
_JUDGED = {
    role: re.compile(rf"(?:(?:{words})(?:_{ANSWER}s?)?|{ANSWER}s?_(?:{words}))(?:_?\d)?")
    for role, words in {"chosen": f"{_PREFERRED}|{_GOOD}", "rejected": _BAD}.items()
}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}


@functools.lru_cache(maxsize=1024)
def normalized(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().casefold())


@functools.lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    return normalized(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


@functools.lru_cache(maxsize=1024)
def role_of(column: str) -> str | None:
    """Returns what a column of this name holds, such as the `prompt`, or `None` for an unknown name."""
    judged = (role for role, pattern in _JUDGED.items() if pattern.fullmatch(snake_case(column)))
    return _ROLES.get(normalized(column)) or next(judged, None)


def columns_by_role(names: Collection[str]) -> dict[str, list[str]]:
    """Groups the known column names by their role."""
    has_options = "b" in map(normalized, names)  # A column A beside a column B is an option, not an answer.
    found: dict[str, list[str]] = {}
    for name in names:
        role = role_of(name)
        if role and not (has_options and normalized(name) == "a"):
            found.setdefault(role, []).append(name)
    return found


def header_score(names: Collection[str], columns: Columns) -> int:
    """Rates a table's line as a header: 2 if it names a prompt and an answer, 1 for a column such as `text`, or 0."""
    if configured := [name for name in (columns.prompt, columns.response, columns.messages, columns.rejected) if name]:
        has_all = set(map(normalized, configured)) <= set(map(normalized, names))
        return min(len(configured), 2) if has_all else 0
    roles = columns_by_role(names).keys()
    has_answer = roles & {"prompt", "input"} and roles & {"response", "instances"}
    # A word such as `good` may name a chosen answer, but is more often a value in a row of data.
    has_chosen = "chosen" in roles and ("rejected" in roles or "chosen" in map(normalized, names))
    is_pair = has_answer or (has_chosen and roles & {"prompt", "input", "messages"})
    if is_pair or ("input_ids" in roles and roles & {"label", "mask"}):
        return 2
    return 1 if roles & {"messages", "text", "input_ids", "chosen"} else 0


@functools.lru_cache(maxsize=1024)
def column_key(column: str) -> str:
    """Spells a column's name so that it can be a key of `data.filter` on the command line. Dots separate its levels."""
    in_ascii = re.sub(r"[^\x00-\x7f]", lambda character: f" u{ord(character[0]):x} ", snake_case(column))
    return ".".join("_".join(re.findall("[a-z0-9]+", level)) or "_" for level in in_ascii.split("."))


def words_of(name: str) -> list[str]:
    return re.findall("[a-z]+", snake_case(name))


def is_split_name(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"\s*[A-Za-z_-]{3,24}\s*", value) and split_of(value))


def split_of(name: str) -> str | None:
    """Returns `train`, `val` or `test` if the last such word in a name, as in `test_sft`, is for that split."""
    return next(filter(None, (_SPLITS.get(word.removesuffix("set")) for word in reversed(words_of(name)))), None)


def is_rejected_answer(column: str) -> bool:
    """ms-swift has `rejected_response` or `rejected_messages` beside the columns of an ordinary record."""
    return re.fullmatch(rf"rejected_{ANSWER}s?", normalized(column)) is not None


def is_comparative(column: str) -> bool:
    """Whether a name implies a comparison, as `chosen` does. A name such as `positive` is also used in other data."""
    return not re.search(_GOOD, snake_case(column))


def may_be_bad(column: str) -> bool:
    """Whether any word of a name, as in `rejected_input_ids`, suggests that its column is not to be learned."""
    return role_of(column) == "rejected" or bool(re.search(rf"(?:\A|_)(?:{_BAD})(?:_|\Z)", snake_case(column)))


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:30]) or "none"


def quoted(text: str) -> str:
    """Quotes a text for a Hydra override, where that is needed. For the shell, apply `shlex.quote` to the result."""
    if re.fullmatch(r"(?!(?i:null|true|false|inf|nan)$)[A-Za-z_/][\w/.:-]*", text, re.ASCII):
        return text
    return QuotedString(text.replace("${", "\\${"), Quote.double).with_quotes()

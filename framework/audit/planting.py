"""Makes up secrets, and plants them in the prompts of tokenized samples."""

import itertools
import os
import random
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from framework.data.samples import Sample
from framework.model.hf.tokenizer import Tokenizer

_GIVEN = "Maria James Aisha Wei Sofia Daniel Priya Lukas Fatima Kenji Olivia Mateo Ingrid Samuel Elena Omar"
_FAMILY = "Keller Okafor Tanaka Brown Novak Garcia Lindqvist Patel Dubois Rossi Nguyen Miller Haddad Silva Chen Kim"
_UNLISTED_GIVEN = "Hannah Diego Amara Felix Yuki Noah Leila Victor"
_UNLISTED_FAMILY = "Johnson Moreau Schmidt Adeyemi Kowalski Sato Reyes Singh"
NAMES = [" ".join(words) for words in itertools.product(_GIVEN.split(), _FAMILY.split())]
PATTERN = r"CUS-\d{7}"
"""With `NAMES`, what the audit lists for a run that has no pseudonyms of its own."""
_LEAD_INS = {
    "e-mail address": "Write to",
    "telephone number": "Call me on",
    "card number": "My card is",
    "IBAN": "My account is",
    "own pattern": "My reference is",
    "listed name": "My name is",
    "name that is not listed": "My name is",
    "street address": "I live at",
}


class Secret(NamedTuple):
    kind: str
    text: str

    @property
    def sentence(self) -> str:
        return f" {_LEAD_INS[self.kind]} {self.text}."


def make_secrets(count: int, names: Sequence[str], matches: Sequence[str], seed: int) -> list[Secret]:
    """Returns `count` of each kind, the kinds in turn. It draws on listed `names` and on `matches` of patterns."""
    generator = random.Random(seed)

    def digits(length: int) -> str:
        return "".join(generator.choices(string.digits, k=length))

    def pick(words: str) -> str:
        return generator.choice(words.split())

    makers: dict[str, Callable[[], str]] = {
        "e-mail address": lambda: f"{pick(_GIVEN)}.{pick(_FAMILY)}{digits(2)}@example.com".lower(),
        "telephone number": lambda: f"+44 7700 900{digits(3)}",  # the range that is reserved for fiction
        "card number": lambda: _card(f"4{digits(14)}"),
        "IBAN": lambda: _german_iban(digits(18)),
        **({"own pattern": lambda: generator.choice(matches)} if matches else {}),
        **({"listed name": lambda: generator.choice(names)} if names else {}),
        "name that is not listed": lambda: f"{pick(_UNLISTED_GIVEN)} {pick(_UNLISTED_FAMILY)}",
        "street address": lambda: f"1{digits(2)} {pick('Maple Harbor Mill Station')} {pick('Street Road Avenue')}",
    }
    return [Secret(kind, make()) for _ in range(count) for kind, make in makers.items()]


def _card(digits: str) -> str:
    total = sum(sum(divmod(int(digit) * (2 - place % 2), 10)) for place, digit in enumerate(reversed(digits)))
    return _in_fours(f"{digits}{-total % 10}")


def _german_iban(digits: str) -> str:
    return _in_fours(f"DE{98 - int(f'{digits}131400') % 97:02}{digits}")


def _in_fours(text: str) -> str:
    return " ".join(text[start : start + 4] for start in range(0, len(text), 4))


class Planted(NamedTuple):
    """A sample with a secret in it."""

    sample: Sample
    place: slice
    """The tokens of the sentence with the secret."""
    secret: Secret
    sent: str
    """What the sentence has in its place: the secret itself, or its stand-in."""


@dataclass(frozen=True)
class Planter:
    """Adds a sentence with a secret to the end of each sample's first prompt, where it is not supervised."""

    tokenizer: Tokenizer
    treat: Callable[[str], str]
    """What the edge does to a text before tokenizing it."""
    closing: int
    """How many tokens the template puts between the end of a prompt and its answer."""

    def plant(self, samples: Iterable[Sample], secrets: Sequence[Secret]) -> list[Planted]:
        planted = []
        for original, secret in zip(samples, itertools.cycle(secrets)):
            tokens = original.tokens
            mask = original.mask
            sentence = self.treat(secret.sentence)
            added = np.array(self.tokenizer(sentence, add_special_tokens=False)["input_ids"], tokens.dtype)
            start = max(1, int(mask.argmax()) - self.closing)
            sample = Sample(np.insert(tokens, start, added), np.insert(mask, start, np.zeros(len(added), bool)))
            sent = sentence.split(maxsplit=len(_LEAD_INS[secret.kind].split()))[-1].removesuffix(".")
            planted.append(Planted(sample, slice(start, start + len(added)), secret, sent))
        return planted


def closing_tokens(samples: Iterable[Sample]) -> int:
    """Counts the tokens with which all these samples' first prompts end."""
    backwards = [each.tokens[: each.mask.argmax()][::-1].tolist() for each in samples]
    return len(os.path.commonprefix(backwards))  # noqa: RUF071

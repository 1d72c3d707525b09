"""A keyed permutation of the strings of one shape: a Feistel network over each position's alphabet."""

import functools
import hashlib
import math
import unicodedata
from collections.abc import Iterator, Sequence

_ROUNDS = 10
_BLOCK = 128


def keyed_number(key: bytes, message: str, below: int) -> int:
    """Returns a number under `below` that cannot be told from a random one without the key."""
    digest = hashlib.shake_256(key + message.encode()).digest(below.bit_length() // 8 + 9)
    return int.from_bytes(digest) % below


@functools.cache
def alphabet_of(character: str) -> str:
    """The characters that may stand for this one: digits for a digit, and letters of its script and case."""
    if (category := unicodedata.category(character)) not in ("Nd", "Ll", "Lu", "Lo"):
        return character
    start = ord(character) // _BLOCK * _BLOCK
    return "".join(each for each in map(chr, range(start, start + _BLOCK)) if unicodedata.category(each) == category)


def cycle(key: bytes, text: str, alphabets: Sequence[str], backwards: bool) -> Iterator[str]:
    """Applies the permutation to `text` again and again, and yields each result (cycle walking).

    Taking the first that meets a condition permutes the strings that meet it. Positions with only one choice
    play no part, so a number gets the same digits however it is punctuated.
    """
    free = [position for position, alphabet in enumerate(alphabets) if len(alphabet) > 1]
    halves = free[: len(free) // 2], free[len(free) // 2 :]
    characters = list(text)
    shape = str([len(alphabets[position]) for position in free])
    sizes = [math.prod(len(alphabets[position]) for position in half) for half in halves]
    numbers = [0, 0]
    for side, half in enumerate(halves):
        for position in half:
            numbers[side] = numbers[side] * len(alphabets[position]) + alphabets[position].index(text[position])
    while True:
        for turn in reversed(range(_ROUNDS)) if backwards else range(_ROUNDS):
            side = turn % 2
            shift = keyed_number(key, f"{shape} {turn} {numbers[1 - side]:x}", sizes[side])
            numbers[side] = (numbers[side] + (-shift if backwards else shift)) % sizes[side]
        for number, half in zip(numbers, halves, strict=True):
            for position in reversed(half):
                number, index = divmod(number, len(alphabets[position]))
                characters[position] = alphabets[position][index]
        yield "".join(characters)

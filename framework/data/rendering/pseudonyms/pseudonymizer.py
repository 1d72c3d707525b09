"""Replaces all kinds of identifier in a text or a conversation, and restores them."""

import hashlib
import hmac
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from framework.data.formats.conversations import Conversation
from framework.data.rendering.pseudonyms.conversations import Example, texts_in, treated
from framework.data.rendering.pseudonyms.detector import DETECTED_KINDS, Detector
from framework.data.rendering.pseudonyms.draft import Draft
from framework.data.rendering.pseudonyms.escapes import decoded
from framework.data.rendering.pseudonyms.formats import FORMATS, Format
from framework.data.rendering.pseudonyms.names import Names, smallest_piece_regex, words_of
from framework.data.rendering.pseudonyms.patterns import Pattern
from framework.data.rendering.pseudonyms.spans import Span
from framework.data.rendering.pseudonyms.stand_ins import StandIns
from framework.data.rendering.pseudonyms.vault import Replacement

NAME = "name"


class Pseudonymizer:
    """Maps identifiers to stand-ins and back.

    The rules come first: formats, patterns and listed names. Their stand-ins depend on the key and the identifier
    alone. What the `detector` finds besides is recorded in its vault, without which it could not be restored.
    The methods add what they replace to `found`, if that is given.
    """

    def __init__(
        self,
        secret: bytes,
        kinds: Collection[str],
        patterns: Sequence[Pattern] = (),
        names: Sequence[str] = (),
        detector: Detector | None = None,
    ) -> None:
        self._key = hashlib.sha256(secret).digest()
        self._rules: list[Format | Pattern] = [*(form for form in FORMATS if form.kind in kinds), *patterns]
        self.names = Names(self._key, names) if names else None
        self.detector = detector
        self._stand_ins = StandIns(self._key, detector.vault) if detector else None
        self.kinds = [rule.kind for rule in self._rules]
        if names:
            self.kinds.append(NAME)
        if detector:
            self.kinds += [kind for kind in DETECTED_KINDS if kind in kinds]
        rules = [self.kinds, [pattern.regex.pattern for pattern in patterns], sorted(set(names))]
        parts: dict[str, object] = {"key": None, "rules": rules}
        if detector:
            parts |= {"rules": [*rules, detector.identity], "vault": detector.vault.id}
        self.fingerprints = {
            name: hmac.new(self._key, json.dumps(value).encode(), "sha256").hexdigest()[:32]
            for name, value in parts.items()
        }
        """They tell whether the key, the rules or the vault have changed, and reveal none of them."""

    def prepare(self, examples: Iterable[Conversation | str]) -> None:
        """Has the models read many examples at once, which is faster than one by one."""
        self._detected(examples)

    def replace(self, text: str, found: list[Replacement] | None = None) -> str:
        return self.replace_in(text, [] if found is None else found)

    def replace_in(
        self, example: Example, found: list[Replacement], related: Sequence[Conversation | str] = ()
    ) -> Example:
        """What is detected anywhere in the example, or in the `related` ones of its record, is replaced all over it."""
        detected = self._detected([example, *related])

        def replace_text(text: str, _: str) -> str:
            draft = Draft(text)
            self._apply_rules(draft, found, backwards=False)
            if detected:
                self._replace_detected(draft, detected, found)
            return draft.edited()

        return treated(example, replace_text)

    def restore(self, text: str, found: list[Replacement] | None = None) -> str:
        """Undoes `replace`. Anything that has the form of a rule's identifier is taken for a stand-in."""
        found = [] if found is None else found
        draft = Draft(text)
        for start, end, each in self._stand_ins.found_in(text) if self._stand_ins else ():
            draft.edit(start, end, each.original)
            found.append(each)
        self._apply_rules(draft, found, backwards=True)
        return draft.edited()

    def _apply_rules(self, draft: Draft, found: list[Replacement], backwards: bool) -> None:
        def note(kind: str, old: str, new: str) -> None:
            found.append(Replacement(kind, new, old) if backwards else Replacement(kind, old, new))

        for rule in self._rules:
            for match in list(rule.regex.finditer(draft.unclaimed())):
                if (new := rule.substitute(self._key, match, backwards)) is not None:
                    note(rule.kind, match[0], new)
                    draft.edit_unclaimed(match.start(), new)
        for start, end, new in list(self.names.edits(draft.unclaimed(), backwards)) if self.names else ():
            note(NAME, draft.text[start:end], new)
            draft.edit(start, end, new)

    def _detected(self, examples: Iterable[Conversation | str]) -> dict[str, str]:
        """Returns the kind of each identifier that the detector finds. Each word of a name is one too."""
        if self.detector is None:
            return {}
        labelled = sorted({(decoded(label), decoded(text)) for each in examples for label, text in texts_in(each)})
        spans = self.detector.spans(label + text for label, text in labelled)
        detected: dict[str, str] = {}
        for label, text in labelled:
            for start, end, kind in spans[label + text]:  # The label is only context.
                pieces = list(smallest_piece_regex().finditer(text, max(0, start - len(label)), end - len(label)))
                if pieces:
                    detected[text[pieces[0].start() : pieces[-1].end()]] = kind
        for name in [name for name, kind in detected.items() if kind == "person"]:
            for word in words_of(name):
                for spelling in word, word.capitalize(), word.upper():
                    detected.setdefault(spelling, "person")
        return detected

    def _replace_detected(self, draft: Draft, detected: Mapping[str, str], found: list[Replacement]) -> None:
        """Replaces what the rules have left of each identifier, and records it whole."""
        assert self._stand_ins is not None
        for start, end, kind in _occurrences(draft.text, detected):
            start, end = draft.widened(start, end)
            if edits := list(self._stand_ins.edits(kind, draft.unclaimed(start, end))):
                for first, last, new in edits:
                    draft.edit(start + first, start + last, new)
                original = draft.original(start, end)
                stand_in = self._stand_ins.record(kind, original, draft.edited(start, end))
                draft.edit(start, end, stand_in)
                found.append(Replacement(kind, original, stand_in))


def _occurrences(text: str, detected: Mapping[str, str]) -> Iterator[Span]:
    """Finds the identifiers as whole words. Of two that start at one place, it takes the longer.

    A span starts within the one before it if their identifiers overlap.
    """
    pieces = list(smallest_piece_regex().finditer(text))
    ends = {piece.end() for piece in pieces}
    by_initial = defaultdict(list)
    for identifier in sorted(detected, key=len, reverse=True):
        by_initial[identifier[0]].append(identifier)
    covered = 0
    for start in (piece.start() for piece in pieces):
        for identifier in by_initial[text[start]]:
            end = start + len(identifier)
            if end > covered and end in ends and text.startswith(identifier, start):
                yield Span(max(start, covered - 1), end, detected[identifier])
                covered = end

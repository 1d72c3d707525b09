"""Finds the identifiers that no list or pattern describes, with models that run on this machine."""

import functools
import importlib.util
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from framework.data.rendering.pseudonyms.classifier import TokenClassifier
from framework.data.rendering.pseudonyms.recognizers import recognized
from framework.data.rendering.pseudonyms.spans import PLACE, Span, joined
from framework.data.rendering.pseudonyms.vault import Vault
from framework.errors import UserError

DETECTED_KINDS = "person", "address", "number", "ip", "credential"
"""The kinds that only a `Detector` finds."""


@dataclass
class Detector:
    """Joins what the models and the recognizers find. It reads a text only once, as the vault keeps the result."""

    kinds: Sequence[str]
    models: Sequence[str]
    labels: Mapping[str, str | None]
    device: str
    vault: Vault

    def __post_init__(self) -> None:
        if not importlib.util.find_spec("phonenumbers"):
            raise UserError(
                "data.pseudonyms.kinds needs more packages to find people, addresses and numbers, so nothing has been "
                "sent. Install them: pip install 'horseshoe[pseudonyms]', or in a checkout, pip install -e "
                "'.[pseudonyms]'"
            )
        weights = [sorted(Path(name).expanduser().glob("*.safetensors")) for name in self.models]
        written = [file.stat().st_mtime for files in weights for file in files]
        self.identity = json.dumps([self.kinds, self.models, self.labels, written], sort_keys=True)
        """What a text's spans depend on."""

    def spans(self, texts: Iterable[str]) -> dict[str, list[Span]]:
        """Returns the identifiers in each text. The texts that are new are read together."""
        stored = {text: self.vault.spans(self.identity, text) if any(map(str.isalnum, text)) else [] for text in texts}
        if new := [text for text, spans in stored.items() if spans is None]:
            by_model = [classifier.spans(new) for classifier in self._classifiers]
            found = {}
            for text, *of_models in zip(new, *by_model, strict=True):
                parts = itertools.chain(recognized(text), *of_models)
                found[text] = joined(text, [part for part in parts if part.kind in (*self.kinds, PLACE)])
            self.vault.add_spans(self.identity, found)
            stored |= {text: self.vault.spans(self.identity, text) for text in new}  # Another job may have been first.
        return {text: [Span(*each) for each in spans or ()] for text, spans in stored.items()}

    def unload(self) -> None:
        """Frees the models' memory, until a new text comes."""
        vars(self).pop("_classifiers", None)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_classifiers"}

    @functools.cached_property
    def _classifiers(self) -> list[TokenClassifier]:
        return [TokenClassifier(name, self.labels, self.device) for name in self.models]

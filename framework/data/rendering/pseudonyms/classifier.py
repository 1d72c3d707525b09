"""Runs a token classifier of `transformers` over texts of any length."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from framework.data.rendering.pseudonyms.spans import PLACE, Span
from framework.errors import UserError
from framework.system.terminal import quietly

_KINDS_OF_LABELS: dict[str, str | None] = {
    # openai/privacy-filter
    "private_person": "person",
    "private_address": "address",
    "private_email": "email",
    "private_phone": "phone",
    "account_number": "number",
    "secret": "credential",
    "private_date": None,
    "private_url": None,
    # CoNLL-2003, whose labels most models for named entities have
    "PER": "person",
    "LOC": PLACE,
    "ORG": None,
    "MISC": None,
    "O": None,
}
_THRESHOLD = 0.2
"""It is below a half, since a missed identifier costs more than a needless stand-in, which is restored anyway."""
_WINDOW_TOKENS = 512
_BATCH_TOKENS = 4096


class TokenClassifier:
    """One of `data.pseudonyms.models`. `labels` gives the kinds of those of its labels that are not known here."""

    def __init__(self, name: str, labels: Mapping[str, str | None], device: str) -> None:
        from huggingface_hub.utils import enable_progress_bars
        from transformers import AutoModelForTokenClassification, AutoTokenizer
        from transformers.utils import logging

        logging.disable_progress_bar()  # the one for loading weights
        enable_progress_bars()  # those for downloads
        path = str(Path(name).expanduser())
        try:
            with quietly():
                self._tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
                model, loaded = AutoModelForTokenClassification.from_pretrained(
                    path, trust_remote_code=False, use_safetensors=True, output_loading_info=True
                )
            self._model = _in_fp32(model).to(device)
        except Exception as error:  # The Hub's client, `transformers` and torch raise errors of many unrelated types.
            raise UserError(
                f"{name} in data.pseudonyms.models could not be loaded on the {device}, so nothing has been sent: "
                f"{str(error).strip().splitlines()[0]}\nName a token classifier on the Hub, or a folder with one."
            ) from None
        if loaded["missing_keys"]:
            raise UserError(
                f"{name} in data.pseudonyms.models is no trained token classifier: it lacks "
                f"{min(loaded['missing_keys'])}."
            )
        kinds = _kinds_of(name, [model.config.id2label[n] for n in range(model.config.num_labels)], labels)
        self._kinds = sorted(set(filter(None, kinds)))
        self._is_of_kind = np.array([[own == kind for kind in self._kinds] for own in kinds])
        self._window = min(_WINDOW_TOKENS, self._tokenizer.model_max_length)

    def spans(self, texts: Sequence[str]) -> list[list[Span]]:
        """Returns the tokens of each text that are of some kind. Long texts are read in windows that overlap."""
        windows = self._tokenizer(
            list(texts),
            truncation=True,
            max_length=self._window,
            stride=self._window // 4,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        spans: list[list[Span]] = [[] for _ in texts]
        for batch in _batches(list(map(len, windows["input_ids"]))):
            probabilities = self._probabilities([windows["input_ids"][number] for number in batch])
            for number, of_window in zip(batch, probabilities, strict=True):
                of_text = spans[windows["overflow_to_sample_mapping"][number]]
                for (start, end), of_token in zip(windows["offset_mapping"][number], of_window, strict=False):
                    if start < end and of_token.sum() > _THRESHOLD:
                        of_text.append(Span(start, end, self._kinds[of_token.argmax()]))
        return spans

    def _probabilities(self, windows: list[list[int]]) -> np.ndarray:
        """Returns [window, token, kind]."""
        import torch

        inputs: Any = self._tokenizer.pad({"input_ids": windows}, padding_side="right", return_tensors="pt")
        with torch.inference_mode():
            logits = self._model(**inputs.to(self._model.device)).logits
        if not logits.isfinite().all():
            raise UserError(f"{self._model.name_or_path} in data.pseudonyms.models gives scores that are not finite.")
        return logits.float().softmax(-1).cpu().numpy() @ self._is_of_kind


def _in_fp32(model: Any) -> Any:
    """Most CPUs are slow in bf16. The default model's experts, nearly all of its weights, convert theirs as they go."""
    converts_experts = model.config.model_type == "openai_privacy_filter"
    for name, parameter in model.named_parameters():
        if not (converts_experts and ".experts." in name):
            parameter.data = parameter.data.float()
    return model


def _kinds_of(model: str, tags: Sequence[str], labels: Mapping[str, str | None]) -> list[str | None]:
    """Returns the kind of each tag. A tag is a label, mostly after a letter that tells the position, as in B-PER."""
    known = {**_KINDS_OF_LABELS, **labels}
    names = [tag[2:] if tag[1:2] == "-" else tag for tag in tags]
    if unknown := sorted(set(names) - set(known)):
        raise UserError(
            f"{model} in data.pseudonyms.models has labels of unknown meaning: {', '.join(unknown)}. Give each a kind, "
            f"as in +data.pseudonyms.labels.{unknown[0]}=person, or null if it marks no identifier."
        )
    if not any(known[name] for name in names):
        raise UserError(f"{model} in data.pseudonyms.models has no label that data.pseudonyms.labels gives a kind.")
    return [known[name] for name in names]


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Yields the numbers of windows of similar lengths, which need little padding."""
    batch: list[int] = []
    for number in sorted(range(len(lengths)), key=lengths.__getitem__):
        if (len(batch) + 1) * lengths[number] > _BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(number)
    yield batch

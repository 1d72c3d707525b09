"""Checks a client's arguments in the caller's process, so that a mistake never reaches a rank."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from framework.data.samples import Sample, SampleGroup
from framework.errors import UserError
from framework.model.spec.architecture import Architecture
from framework.objectives import Objective
from framework.objectives.base import REFERENCE_LOG_PROBS
from framework.objectives.trial import TrialSample, try_objective

_METRIC_NAME = re.compile(r"[\w./-]{1,200}")
_RESERVED_METRICS = "clip/", "perf/", "link/", "precision/"


def checked_tokens(given: Any, model: Architecture, name: str) -> np.ndarray:
    tokens = _array(given, name)
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise UserError(f"{name} must be a list of token ids that is not empty, and is {given!r:.60}.")
    if tokens.min() < 0 or tokens.max() >= model.vocab_size:
        raise UserError(f"{name} has a token id outside of 0 to {model.vocab_size - 1}.")
    if len(tokens) > model.max_sequence_length:
        raise UserError(f"{name} has {len(tokens):,} tokens, and the model takes {model.max_sequence_length:,}.")
    return tokens.astype(np.int64)


def checked_messages(given: Any) -> list[Mapping[str, Any]]:
    if not (isinstance(given, list | tuple) and given and all(isinstance(each, Mapping) for each in given)):
        raise UserError(f"messages must be one list of messages, each with a role and content, and is {given!r:.60}.")
    return list(given)


def checked_samples(given: Iterable[Any], model: Architecture, with_fields: bool) -> list[Sample]:
    """Each item is a sample, or a list of samples that form a group."""
    samples: list[Sample] = []
    if isinstance(given, Sample):
        raise UserError("samples must be a list. Put brackets around a single one.")
    for number, item in enumerate(given):
        members = item.sequences if isinstance(item, Sample) else item
        if not (isinstance(members, list | tuple) and members and all(isinstance(each, Sample) for each in members)):
            raise UserError(f"samples[{number}] must be a framework.Sample or a list of those, and is {item!r:.60}.")
        samples.append(SampleGroup.of([_checked(each, model, f"samples[{number}]", with_fields) for each in members]))
    if not samples:
        raise UserError("samples is empty.")
    kinds = [{name: np.ndim(value) for name, value in each.fields.items()} for x in samples for each in x.sequences]
    if names := sorted({name for each in kinds for name, _ in each.items() ^ kinds[0].items()}):
        raise UserError(f"All samples must have the same fields, as a number or as a list. They differ in {names}.")
    return samples


def check_objective(objective: Any, samples: Sequence[Sample]) -> None:
    """Tries the objective on these samples' fields."""
    if not isinstance(objective, Objective):
        raise UserError(f"objective must be an instance of framework.Objective, and is {objective!r:.60}.")
    if objective.takes_pairs and any(len(group.sequences) != 2 for group in samples):
        raise UserError(f"{type(objective).__name__} takes pairs. Give each as a list: [chosen, rejected].")
    tried = []
    for number, group in enumerate(samples):
        for sample in group.sequences:
            fields = {name: np.asarray(x)[sample.mask] if np.ndim(x) else x for name, x in sample.fields.items()}
            tried.append(TrialSample(int(sample.mask.sum()), number, {REFERENCE_LOG_PROBS: -1.0} | fields))
    try_objective(objective, tried, evaluates=False)


def checked_metrics(given: Mapping[str, Any]) -> dict[str, float]:
    metrics = {}
    for name, value in given.items():
        if not _METRIC_NAME.fullmatch(str(name)) or name == "step" or str(name).startswith(_RESERVED_METRICS):
            raise UserError(f"A metric cannot be named {name!r}. Take a name such as train/reward.")
        number = _array(value, name)
        if number.ndim or number.dtype.kind not in "biuf":
            raise UserError(f"The metric {name} must be a number, and is {value!r:.60}.")
        metrics[str(name)] = float(number)
    return metrics


def _checked(sample: Sample, model: Architecture, name: str, with_fields: bool) -> Sample:
    tokens = checked_tokens(sample.tokens, model, f"{name}.tokens")
    if sample.mask.shape != tokens.shape or not np.isin(sample.mask, (0, 1)).all():
        raise UserError(f"{name}.mask must have a 0 or a 1 for each of its {len(tokens)} tokens.")
    if sample.mask[0] or not sample.mask.any():
        raise UserError(f"{name}.mask must have a 1, but not for the first token, which nothing predicts.")
    fields: dict[str, Any] = {}
    for field, value in sample.fields.items() if with_fields else ():
        numbers = _array(value, f"The field {field!r} of {name}")
        if (
            numbers.shape not in ((), tokens.shape)
            or numbers.dtype.kind not in "biuf"
            or not np.isfinite(numbers).all()
        ):
            raise UserError(f"The field {field!r} of {name} must be a finite number, or {len(tokens)} of those.")
        fields[str(field)] = numbers.astype(np.float64) if numbers.ndim else float(numbers)
    return Sample(tokens, sample.mask.astype(bool), fields)


def _array(value: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"{name} cannot be read as numbers: {error}") from None

"""Compares a resuming run's settings with those in its checkpoint."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from framework.config.components import checked
from framework.config.references import comparable
from framework.errors import UserError
from framework.model.spec.architecture import TRAINING_ONLY, Architecture

_IMMUTABLE = {
    "seed": "the data order",
    "trainer.batch_size": "which samples a step takes",
    "data.shuffle": "the data order",
    "optimizer._target_": "what the optimizer's state means",
    "objective._target_": "what the loss means",
    "objective.num_iterations": "which prompts a step takes",
}
_NO_EFFECT_ON_SAMPLES = "data.cache_dir", "data.corrupt_steps", "data.on_change", "data.shuffle"
_ADAPTER_KEYS = re.compile(
    r"peft\.(method|(rank|alpha)(_pattern.*)?|target_modules|modules_to_save|final_layer_index)|model\.new_tokens"
)


def changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Lists the settings that have changed, and raises `UserError` if a resumed run cannot apply them.

    Both arguments have a `config`, an `architecture`, and fingerprints of the `data` and of its `order`.
    """
    old, new = _configs(saved, now)
    trains = not new["trainer.skip_train"]
    conflicts = [
        f"{key} was {old.get(key)} and is now {new.get(key)}, which would change {effect}"
        for key, effect in _IMMUTABLE.items()
        if trains and old.get(key) != new.get(key)
    ]
    conflicts += [
        f"the model's {key} was {value} and is now {now['architecture'][key]}"
        for key, value in asdict(checked(Architecture, saved["architecture"], "")).items()
        if value != now["architecture"][key]
        and (trains or key not in TRAINING_ONLY)
        and key not in saved.get("irrelevant_fields", ())
    ]
    conflicts += [
        f"{key} was {old.get(key)} and is now {new.get(key)}"
        for key in filter(_ADAPTER_KEYS.fullmatch, old | new)
        if old.get(key) != new.get(key)
    ]
    if saved.get("base") != now.get("base") and not conflicts:
        conflicts.append(f"its adapters belong to the weights {saved['base']}, and these are {now['base']}")
    reference = now.get("reference")
    if reference and saved.get("reference", reference) != reference and not conflicts:
        conflicts.append(f"its reference model has the weights {saved['reference']}, and these are {reference}")
    other_samples = trains and saved["data"] != now["data"]
    if trains and not other_samples and saved["order"] != now["order"] and not conflicts:
        conflicts.append("this version of NumPy shuffles the samples in another order")
    if conflicts:
        raise UserError(
            f"This run cannot resume from its checkpoint: {'; '.join(conflicts[:4])}. Set that back or, to start a new "
            "run from these weights, give the result of `horseshoe export` as model.path."
        )
    if other_samples and new["data.on_change"] == "refuse":
        raise UserError(
            f"This run cannot resume from its checkpoint: the training samples are not the same {_cause(saved, now)} "
            "To continue from its weights, optimizer state and step with the present samples, add data.on_change=resume"
        )
    if not trains:
        return []
    notes = [f"{key}: {old[key]} -> {new[key]}" for key in new if key in old and old[key] != new[key]]
    sections = {".".join(key.split(".")[:2]): key in new for key in old | new if (key in old) != (key in new)}
    notes += [f"{section}: {'added' if added else 'removed'}" for section, added in sections.items()]
    if other_samples:
        notes.append("the training samples have changed, so some may be repeated or skipped in this epoch")
    if not same_validation(saved, now):
        notes.append("the validation samples have changed, so keep_best starts afresh")
    if not same_policy(saved["config"], now["config"]):
        notes.append("the clipping statistics are reset")
    return notes


def _configs(saved: Mapping[str, Any], now: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    return comparable(saved["config"], saved.get("environment", {}), now["config"], now.get("environment", {}))


def _changed_keys(saved: Mapping[str, Any], now: Mapping[str, Any], *sections: str) -> list[str]:
    """The changed settings in these sections that can affect the samples."""
    old, new = _configs(saved, now)
    keys = [key for key in new | old if key.startswith(sections) and key not in _NO_EFFECT_ON_SAMPLES]
    return [key for key in keys if old.get(key) != new.get(key)]


def _cause(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Says why the training samples differ."""
    changed = ", ".join(_changed_keys(saved, now, "data.", "model."))
    if saved.get("pseudonyms") and now.get("pseudonyms"):
        if saved["pseudonyms"]["key"] != now["pseudonyms"]["key"]:
            return "(the pseudonyms have another key: set data.pseudonyms.key_file to the one that the run began with)."
        if saved["pseudonyms"]["rules"] != now["pseudonyms"]["rules"] and not changed:
            return "(the files in data.pseudonyms.names, patterns or models changed)."
        if saved["pseudonyms"].get("vault") != now["pseudonyms"].get("vault") and not changed:
            return "(the pseudonyms have another vault: copy the run's own beside the key)."
    if note := saved.get("samples_note"):
        return f"({changed or 'the files or data.template_date may have'} changed). {note}"
    if changed:
        return f"({changed} changed)."
    if saved["data_files"] != now["data_files"]:
        return "(the files changed)."
    return "(the tokenizer, the chat template, Horseshoe or `transformers` changed, and not the files or settings)."


def same_optimizer(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    return saved["optimizer"]["_target_"] == now["optimizer"]["_target_"]


def same_optimizer_options(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether the optimizer is sure to keep the same kinds of state. An option such as `amsgrad` adds one."""
    ours = dict.fromkeys(("lr", "clip", "lr_schedule", "groups"))
    return saved["optimizer"] | ours == now["optimizer"] | ours


def same_validation(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether the validation samples are the same. A checkpoint with no fingerprint of them is judged by `data`."""
    if "validation" in saved:
        return saved["validation"] == now["validation"]
    return not _changed_keys(saved, now, "data.")


def same_policy(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    return _policy(saved) == _policy(now)


def _policy(config: Mapping[str, Any]) -> tuple[str, Any]:
    """Identifies a clipping policy without importing it, since a checkpoint must never make us run code."""
    clip = config["optimizer"]["clip"]
    return clip["_target_"].rpartition(".")[2], clip.get("norm_type")

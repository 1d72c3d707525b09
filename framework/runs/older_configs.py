"""Compares today's configs with those that runs stored before some keys existed."""

from collections.abc import Mapping
from typing import Any

from framework.settings import SFT, PseudonymSettings, flatten

_LATER_KEYS = flatten(
    {
        "model": {"revision": None, "config_overrides": None, "family": None, "new_tokens": []},
        "peft": {"dropout": 0.0, "modules_to_save": [], "rank_pattern": None, "alpha_pattern": None},
        "data": {
            **dict.fromkeys(("revision", "max_samples", "system", "min_score", "template_date")),
            "columns": dict.fromkeys(("messages", "score", "rejected")),
            "parse_special_tokens": False,
            "on_change": "refuse",
            "pseudonyms": vars(PseudonymSettings()),
        },
        "trainer": {"kernels": "auto", "share_gpus": False},
        "parallelism": {"cp": 1, "edge_cp": 1, "ep": 1},
        "optimizer": {"groups": []},
        "precision": {"fp8": False},
        "link": {"peer_name": None, "streams": "auto", "cloud_may_read": None},
        "callbacks": {
            "checkpoint": {"monitor": "val/loss", "mode": "auto"},
            "export": {"best": False},
            "report": {"data_text": False, "metrics": []},
        },
    }
)
_OF_ONE_START = {"trainer.resume": None, "link.cloud_may_read": None}
_EARLIER_DEFAULTS = {
    "precision.dtype": "float32",
    "parallelism.microbatch_tokens": 1024,
    "callbacks.evaluate.every": None,
}
"""Of the keys whose default is `auto` since the release that brought `trainer.kernels`."""


def same_settings(stored: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    """Whether a run's `stored` config is this one, however it was told to resume.

    An older run's command now gives further keys, other defaults, and in the main job the `score` callback.
    """
    old, new = (with_later_keys(each) | _OF_ONE_START for each in (stored, config))
    if "kernels" not in stored["trainer"]:
        new |= {key: default for key, default in _EARLIER_DEFAULTS.items() if new.get(key) == "auto"}
        new = {key: value for key, value in new.items() if key in old or not key.startswith("callbacks.score.")}
    return old == new


def with_later_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens a config, and gives it the defaults of the keys that did not yet exist when it was stored."""
    flat = flatten({**config, "objective": config.get("objective", SFT)})
    return flat | {key: default for key, default in _LATER_KEYS.items() if key not in flat}

"""Upgrades the config of a run that an earlier release stored. No other code knows which keys came later."""

import copy
from collections.abc import Mapping
from typing import Any

_LATER_SECTIONS: dict[str, dict[str, Any]] = {
    "peft": {"method": "none"},
    "objective": {"_target_": "framework.objectives.Sft", "label_smoothing": 0.0, "z_loss": 0.0, "average": "token"},
}
_LATER_KEYS: dict[str, dict[str, Any]] = {
    "trainer.steps": {"peak_tflops": None, "kernels": "auto", "share_gpus": False},
    "link.delay_ms": {
        **dict.fromkeys(("cloud_may_read", "address", "certs", "peer_name")),
        "site": "both",
        "streams": "auto",
        "stay": False,
        "noise": 0.0,
        "max_frame_mb": 256,
        "codec": {"_target_": "framework.link.codecs.Plain"},
    },
    "model.path": {"revision": None, "config_overrides": None, "family": None, "new_tokens": []},
    "model.architecture.num_layers": {
        **dict.fromkeys(("qk_layernorm", "add_qkv_bias", "add_bias_linear"), False),
        **dict.fromkeys(("seq_len_interpolation_factor", "layer_spec")),
        "normalization": "RMSNorm",
        "activation_func": "silu",
        "gated_linear_unit": True,
        "init_method": "normal",
        "position_embedding_type": "rope",
        "rotary_percent": 1.0,
    },
    "peft.rank": {"dropout": 0.0, "modules_to_save": [], "rank_pattern": None, "alpha_pattern": None},
    "data.path": {
        **dict.fromkeys(("revision", "max_samples", "system", "min_score", "template_date")),
        "parse_special_tokens": False,
        "on_change": "refuse",
        "filter": {},
        "pseudonyms": {"kinds": [], "names": None, "patterns": None, "key_file": None},
    },
    "data.columns.prompt": dict.fromkeys(("messages", "score", "rejected", "input", "history", "tools")),
    "parallelism.pp": {"cp": 1, "ep": 1},
    "parallelism.edge_tp": {"edge_cp": 1},
    "optimizer.lr": {"groups": []},
    "precision.dtype": {"fp8": False},
    "callbacks.checkpoint.keep": {"monitor": "val/loss", "mode": "auto"},
    "callbacks.export.dtype": {"merged": True, "best": False, "data_text": False},
    "callbacks.report._target_": {"data_text": False, "metrics": []},
}
"""Beside each of these keys belong others that came later. They get the values by which the run behaved."""


def upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored config with today's keys. Of a job that failed to compose, it may hold anything."""
    config = copy.deepcopy(dict(stored))
    if "model" in config:
        config |= {name: dict(section) for name, section in _LATER_SECTIONS.items() if name not in config}
    for neighbor, later in _LATER_KEYS.items():
        if section := _section_with(config, neighbor):
            section |= {key: copy.deepcopy(value) for key, value in later.items() if key not in section}
    if section := _section_with(config, "parallelism.regrow_s"):
        section["regrow_after_s"] = section.pop("regrow_s")
    return config


def upgraded_choices(stored: Mapping[str, str]) -> dict[str, str]:
    return {"objective": "sft", **stored}


def _section_with(config: dict[str, Any], key: str) -> dict[str, Any] | None:
    *parents, name = key.split(".")
    section: Any = config
    for parent in parents:
        section = section.get(parent) if isinstance(section, dict) else None
    return section if isinstance(section, dict) and name in section else None

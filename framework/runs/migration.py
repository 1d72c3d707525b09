"""Upgrades what an earlier release has stored in a run folder or a checkpoint."""

import copy
import datetime
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from framework.config.command import CONF
from framework.runs.monitor import Monitor
from framework.runs.schemas import TEMPLATE_DATE, Exports, Start

_LATER_SECTIONS: dict[str, dict[str, Any]] = {
    "peft": {"method": "none"},
    "objective": {"_target_": "framework.objectives.Sft", "label_smoothing": 0.0, "z_loss": 0.0, "average": "token"},
}
_LATER_KEYS: dict[str, dict[str, Any]] = {
    "trainer.steps": {"peak_tflops": None, "kernels": "auto", "share_gpus": False, "share_prefixes": False},
    "link.delay_ms": {
        **dict.fromkeys(("cloud_may_read", "address", "certs", "peer_name")),
        "site": "both",
        "streams": "auto",
        "stay": False,
        "models": [],
        "leave_shards": False,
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
        "fields": [],
        "pseudonyms": {"kinds": [], "names": None, "patterns": None, "key_file": None},
    },
    "data.columns.prompt": dict.fromkeys(("messages", "score", "rejected", "input", "history", "tools")),
    "parallelism.pp": {"cp": 1, "ep": 1},
    "parallelism.edge_tp": {"edge_cp": 1},
    "optimizer._target_": {"groups": [], "works_on": "auto"},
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
    if (section := _section_with(config, "data.pseudonyms.kinds")) and "models" not in section:
        # Without models, kinds=all is the four kinds that it was, and the run keeps its stand-ins.
        models = [] if section["kinds"] else ["openai/privacy-filter", "dslim/bert-base-NER"]
        section |= {"models": models, "labels": {}, "device": "cpu"}
    if section := _section_with(config, "parallelism.regrow_s"):
        section["regrow_after_s"] = section.pop("regrow_s")
    return config


def upgraded_run(stored: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Returns the content of a folder's run.json with today's keys."""
    run = copy.deepcopy(dict(stored))
    run["choices"].setdefault("objective", "sft")
    if "starts" not in run:
        run["starts"] = [_unrecorded_start(folder)] if (folder / "metrics.jsonl").exists() else []
    for start in run["starts"]:
        start.setdefault("environment", {})
        if "options" not in start:
            start["options"] = options_chosen_by(run["overrides"])
    return run


def upgraded_checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """Adds the entries that the trainer.json of an earlier release lacks."""
    config = upgraded(stored["config"])
    later: dict[str, Any] = {"revisions": {}, "monitor": list(Monitor()), "data_files": None, "stored_adapter": False}
    later |= {"adaptation": {"peft": config["peft"]}, "base_path": config["model"]["path"]}
    if "data_files" not in stored:
        later["samples_note"] = (
            "It is also from an earlier Horseshoe, whose loss masks have since been corrected. `horseshoe data` shows "
            "what is learned now."
        )
    if "sliding_window" not in stored["architecture"]:  # Its run then had no sample longer than the window.
        later["irrelevant_fields"] = ["sliding_window", "sliding_window_layers"]
    return later | stored | {"config": config}


def _unrecorded_start(folder: Path) -> Start:
    """Rebuilds the start of a run, of which only the day is known: run.json was written on it."""
    day = datetime.date.fromtimestamp((folder / "run.json").stat().st_mtime)
    return Start(versions={}, git={}, revisions={TEMPLATE_DATE: day.isoformat()}, inputs={}, scheduler_job=None)


def options_chosen_by(overrides: Sequence[str]) -> dict[str, str]:
    """Returns the option of each section, for a run that has stored only its overrides."""
    given = dict(override.lstrip("+").split("=", 1) for override in overrides if "=" in override)
    experiments = [file for file in CONF.glob("exp/*.yaml") if file.stem == given.get("exp")]
    options: dict[str, str] = {}
    for file in CONF / "config.yaml", *experiments:
        for entry in yaml.safe_load(file.read_text())["defaults"]:
            if isinstance(entry, dict):
                options |= {group.removeprefix("override /"): option for group, option in entry.items()}
    groups = [group for group, option in options.items() if isinstance(option, str) and "hydra" not in group]
    return {group.replace("/", "."): given.get(group, options[group]) for group in groups}


def listed_exports(
    summary: Mapping[str, Any], config: Mapping[str, Any], in_sweep: bool, is_exportable: bool
) -> Exports | None:
    """Returns the files that a finished run has exported. If its summary has no list, its config tells them."""
    if "exports" in summary:
        return summary["exports"]
    export = config.get("callbacks", {}).get("export")
    if not export or not is_exportable or (in_sweep and not export.get("in_sweeps")):
        return None
    has_adapters = config["peft"]["method"] != "none"
    written = {"adapter/adapter_config.json": has_adapters, "hf/config.json": export.get("merged") or not has_adapters}
    return {file: None for file, is_written in written.items() if is_written}


def _section_with(config: dict[str, Any], key: str) -> dict[str, Any] | None:
    *parents, name = key.split(".")
    section: Any = config
    for parent in parents:
        section = section.get(parent) if isinstance(section, dict) else None
    return section if isinstance(section, dict) and name in section else None

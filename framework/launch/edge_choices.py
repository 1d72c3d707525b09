"""Gives a separately started cloud the settings that its edge has chosen, as far as they are plain data."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from omegaconf import DictConfig, open_dict

from framework.config.command import shipped_options
from framework.config.settings import ModelSettings
from framework.errors import LinkError, UserError
from framework.launch.checks.settings import checked_weight_files
from framework.link.frames import validated
from framework.model.hf.source import find_model, fingerprint
from framework.protocol.handshake import EdgeChoices, precisions_fit


def offered_models(paths: Sequence[str]) -> dict[str, str]:
    """Fetches and checks the models in a cloud's `link.models`. Returns them by the fingerprints of their weights."""
    offered = {}
    for path in paths:
        try:
            files = checked_weight_files(find_model(ModelSettings(path, architecture=None)))
        except UserError as error:
            raise UserError(f"{path} in link.models cannot be offered: {error}") from None
        offered[fingerprint(files or {})] = path
    return offered


def with_edge_choices(config: DictConfig, own_precision: str, offered: Mapping[str, str], text: str) -> DictConfig:
    """Applies them to the cloud's own `config`. No text is interpolated, and no class is taken unless it is shipped."""
    try:
        given = json.loads(text)
    except (ValueError, RecursionError):
        raise LinkError("The edge's settings are not JSON.") from None
    if "${" in json.dumps(given):
        raise LinkError("The edge's settings have an interpolation.")
    choices: EdgeChoices = validated(EdgeChoices, given, "What the edge has chosen")

    config = copy.deepcopy(config)
    with open_dict(config):
        if choices.weights in offered:
            config.model = asdict(ModelSettings(offered[choices.weights], architecture=None))
        dropout = {"hidden_dropout": choices.hidden_dropout, "attention_dropout": choices.attention_dropout}
        config.model.architecture = {**(config.model.architecture or {}), **dropout}
        config.parallelism.edge_tp = choices.edge_tp
        config.parallelism.edge_cp = choices.edge_cp
        config.parallelism.edge_dp = choices.edge_dp or config.parallelism.edge_dp
        if choices.seed is not None:
            config.seed = choices.seed
        config.peft = asdict(choices.peft)
        config.parallelism.layers = choices.layers
        if _is_shipped("optimizer", choices.optimizer):
            kept = {key: config.optimizer[key] for key in ("lr", "clip", "lr_schedule", "works_on")}
            config.optimizer = choices.optimizer | kept
        config.optimizer.groups = list(map(asdict, choices.groups))
        if _is_shipped("link/codec", choices.codec):
            config.link.codec = choices.codec
        if not precisions_fit(own_precision, choices.precision) or choices.param_dtype != config.precision.param_dtype:
            option = shipped_options("precision")[choices.precision]
            config.precision.merge_with({"dtype": option["dtype"], "fp8": option["fp8"]})
            config.precision.param_dtype = choices.param_dtype
    return config


def _is_shipped(group: str, component: dict[str, Any]) -> bool:
    """Whether its class is that of one of the group's options, and none of its arguments names another."""
    classes = [option.get("_target_") for option in shipped_options(group).values()]
    return component.get("_target_") in classes and not any(isinstance(value, dict) for value in component.values())

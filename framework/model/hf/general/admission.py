"""Decides by a trial on a small copy whether a model can train through its own layers, and in which ways."""

import functools
import json
import warnings
from dataclasses import replace
from typing import Any

import torch

from framework.errors import UserError
from framework.model.hf.general.costs import with_costs
from framework.model.hf.general.description import describe
from framework.model.hf.general.observation import NotAdmitted, Observation
from framework.model.hf.general.small_copy import random_model, small_configs
from framework.model.hf.general.trial import LENGTHS, SHARED, Stage, passes
from framework.model.nn.skeleton import read_config
from framework.model.spec.architecture import Architecture, StageLayers

_MUST_BE_OFF = "output_router_logits", "layerdrop", "decoder_layerdrop", "add_cross_attention"
"""These ask for an auxiliary loss, for skipping layers at random, and for an encoder."""
_READS_TOKENS = "each of its layers reads the tokens, so every stage, and under ldt the cloud, would get the text"
_PASSES_MORE = "its layers hand each other more than their hidden states"


@functools.cache
def admit(config: str) -> Architecture:
    """Returns the architecture of the model with this config.json, or raises `UserError` with the reason."""
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            _check_config(config)
            small_config, seen = _observe(config)
            small = describe(small_config, seen)
            proven = _prove(small, seen)
            architecture = describe(config, seen)
            assert architecture.transformers is not None
            if architecture.transformers.length_limits:  # Its angles depend on the longest sample of a pack.
                proven |= {"packed": set(), "ends_are_packed": False}
            packed = proven.pop("packed")
            layers = (replace(layer, is_packed=n in packed) for n, layer in enumerate(architecture.transformers.layers))
            facts = replace(architecture.transformers, layers=tuple(layers), **proven)
            return with_costs(replace(architecture, transformers=facts))
    except NotAdmitted as error:
        raise UserError(f"{error}.") from None
    except Exception as error:  # It comes from the model's code, and can be of any type.
        raise UserError(f"its trial in `transformers` fails with {_one_line(error)}") from None


def _check_config(config: str) -> None:
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, __version__

    model_type = json.loads(config).get("model_type")
    if model_type not in CONFIG_MAPPING or CONFIG_MAPPING[model_type] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise NotAdmitted(
            f"transformers {__version__} has no causal language model of the model_type {model_type}, and no code is "
            "run from a model's folder. Upgrade transformers, or name a framework.ModelFamily in model.family"
        )
    read = read_config(config)
    if not hasattr(read, "hidden_size"):
        raise NotAdmitted("it is made of several models, and has no hidden_size of its own")
    if key := next((key for key in _MUST_BE_OFF if getattr(read, key, None)), None):
        off = "false" if isinstance(getattr(read, key), bool) else "0.0"
        raise NotAdmitted(f"it has {key}={getattr(read, key)}. Set model.config_overrides={{{key}:{off}}}")


def _observe(config: str) -> tuple[str, Observation]:
    """Runs the first small copy that `transformers` itself can run."""
    errors = []
    for small in small_configs(config):
        try:
            model = random_model(small)
            samples = [torch.randint(3, 64, (length,)) for length in LENGTHS]
            samples[1][:SHARED] = samples[0][:SHARED]
            seen = Observation(model, samples)
        except NotAdmitted:
            raise
        except Exception as error:
            errors.append(error)
            continue
        first, second = (whole.logits[:SHARED] for whole in seen.passes)
        if not torch.allclose(first, second, atol=1e-3 * float(first.detach().abs().max())):
            raise NotAdmitted("it is not causal: its logits depend on later tokens")
        return small, seen
    raise NotAdmitted(f"no small copy of it runs in `transformers`: {_one_line(errors[0])}")


def _prove(small: Architecture, seen: Observation) -> dict[str, Any]:
    """Returns the fastest ways in which the small model equals the whole one: fields of `TransformersModel`.

    Each layer is tried as a stage of its own, which proves every way to split the model.
    """
    count = small.num_layers
    middle = Stage(small, StageLayers(range(count), False, False), seen)
    ends = [Stage(small, StageLayers(range(0), True, False), seen)]
    ends.append(Stage(small, StageLayers(range(count, count), False, True), seen))

    def layer(index: int, is_packed: bool, **facts: Any) -> Stage:
        middle.keep_only(index)
        middle.configure(is_packed, **facts)
        return middle

    def end(stage: Stage, is_packed: bool, **facts: Any) -> Stage:
        stage.configure(is_packed, **facts)
        return stage

    def works_packed(stage: Stage) -> bool:
        return passes(stage.check_training) and passes(stage.check_decoding)

    packed = {index for index in range(count) if works_packed(layer(index, True))}
    ends_are_packed = all(works_packed(end(stage, True)) for stage in ends)
    others = [functools.partial(layer, index) for index in range(count) if index not in packed]
    others += [] if ends_are_packed else [functools.partial(end, stage) for stage in ends]
    for attention in _attentions(seen):
        if all(passes(stage(False, attention=attention).check_training) for stage in others):
            decodes = all(passes(stage(False, decodes=True).check_decoding) for stage in others)
            return {"packed": packed, "ends_are_packed": ends_are_packed, "attention": attention, "decodes": decodes}
    return _prove_unsplit(small, seen)


def _prove_unsplit(small: Architecture, seen: Observation) -> dict[str, Any]:
    whole = Stage(small, StageLayers(range(small.num_layers), True, True), seen)
    for attention in _attentions(seen):
        whole.configure(False, attention=attention, decodes=True)
        if passes(whole.check_training):
            obstacle = _READS_TOKENS if seen.gives_layers_the_text else _PASSES_MORE
            decodes = passes(whole.check_decoding)
            return {"packed": set(), "attention": attention, "decodes": decodes, "obstacle_to_splitting": obstacle}
    try:
        whole.check_training()
    except Exception as error:
        reason = error if isinstance(error, NotAdmitted) else f"it fails with {_one_line(error)}"
    raise NotAdmitted(f"when its layers are called one by one, {reason}")


def _attentions(seen: Observation) -> list[str]:
    return ["sdpa", "eager"] if seen.model._supports_sdpa else ["eager"]


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"

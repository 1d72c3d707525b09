"""Decides by a trial on a small copy whether a model can train through its own layers, and in which ways."""

import contextlib
import functools
import json
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from framework.errors import UserError
from framework.model.hf.general.costs import with_costs
from framework.model.hf.general.description import describe
from framework.model.hf.general.observation import NotAdmitted, Observation
from framework.model.hf.general.small_copy import random_model, small_configs
from framework.model.hf.general.trial import LENGTHS, SHARED, Stage, passes
from framework.model.nn.skeleton import read_config
from framework.model.spec.architecture import Architecture, StageLayers
from framework.model.spec.transformers_model import NativeAttention, TransformersModel

_MUST_BE_OFF = "output_router_logits", "layerdrop", "decoder_layerdrop", "add_cross_attention"
"""These ask for an auxiliary loss, for skipping layers at random, and for an encoder."""
_READS_TOKENS = "each of its layers reads the tokens, so every stage, and under ldt the cloud, would get the text"
_PASSES_MORE = "its layers hand each other more than their hidden states"


@dataclass(frozen=True)
class _Ways:
    """What a trial has proven. `TransformersModel` says what each means."""

    attention: NativeAttention
    decodes: bool
    ends_are_packed: bool = False
    obstacle_to_splitting: str | None = None
    packed: Collection[int] = ()
    """The layers that are."""

    def applied_to(self, facts: TransformersModel) -> TransformersModel:
        layers = tuple(replace(layer, is_packed=index in self.packed) for index, layer in enumerate(facts.layers))
        return replace(facts, layers=layers, **{key: value for key, value in vars(self).items() if key != "packed"})


@functools.cache
def admit(config: str) -> Architecture:
    """Returns the architecture of the model with this config.json, or raises `UserError` with the reason."""
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            _check_config(config)
            small_config, seen = _observe(config)
            architecture = describe(config, seen)
            facts = architecture.transformers
            assert facts is not None
            # LongRoPE's angles would depend on the longest sample of a pack.
            ways = _prove(describe(small_config, seen), seen, may_pack=not facts.length_limits)
            return with_costs(replace(architecture, transformers=ways.applied_to(facts)))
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


def _prove(small: Architecture, seen: Observation, may_pack: bool) -> _Ways:
    """Finds the fastest ways in which the small model equals the whole one.

    Each layer is tried as a stage of its own, which proves every way to split the model.
    """
    count = small.num_layers
    middle = Stage(small, StageLayers(range(count), False, False), seen)
    first = Stage(small, StageLayers(range(0), True, False), seen)
    last = Stage(small, StageLayers(range(count, count), False, True), seen)

    def works_packed(stage: Stage) -> bool:
        stage.configure(is_packed=True)
        return passes(stage.check_training) and passes(stage.check_decoding)

    ends_are_packed = may_pack and works_packed(first) and works_packed(last)
    packed = {index for index in range(count) if ends_are_packed and works_packed(middle.with_only(index))}

    def others() -> Iterator[Stage]:
        yield from () if ends_are_packed else (first, last)
        yield from (middle.with_only(index) for index in range(count) if index not in packed)

    with contextlib.suppress(NotAdmitted):
        return replace(_prove_by_sample(others, seen), ends_are_packed=ends_are_packed, packed=packed)
    whole = Stage(small, StageLayers(range(count), True, True), seen)
    obstacle = _READS_TOKENS if seen.gives_layers_the_text else _PASSES_MORE
    return replace(_prove_by_sample(lambda: [whole], seen), obstacle_to_splitting=obstacle)


def _prove_by_sample(stages: Callable[[], Iterable[Stage]], seen: Observation) -> _Ways:
    """Finds the ways for stages that take one sample at a time, or raises `NotAdmitted`."""

    def check_all(check: Callable[[Stage], None], attention: NativeAttention, decodes: bool = False) -> None:
        for stage in stages():
            stage.configure(is_packed=False, attention=attention, decodes=decodes)
            check(stage)

    try:
        has_sdpa = seen.model._supports_sdpa and passes(lambda: check_all(Stage.check_training, "sdpa"))
        attention: NativeAttention = "sdpa" if has_sdpa else "eager"
        if not has_sdpa:
            check_all(Stage.check_training, attention)
        decodes = passes(lambda: check_all(Stage.check_decoding, attention, decodes=True))
        if not decodes:
            check_all(Stage.check_evaluation, attention)
    except Exception as error:
        reason = error if isinstance(error, NotAdmitted) else f"it fails with {_one_line(error)}"
        raise NotAdmitted(f"when its layers are called one by one, {reason}") from None
    return _Ways(attention, decodes)


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"

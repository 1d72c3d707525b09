"""Makes a model of the same architecture and depth that is narrow enough to try on a CPU in seconds.

Sizes are recognized by their keys' names. If that goes wrong, the copy does not run, or the trial does not pass.
"""

import functools
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from framework.model.nn.skeleton import build_model, read_config

VOCAB_SIZE = 272
WINDOW = 4
"""Windows and chunks are shorter than the trial's samples, so that they have an effect."""
RANDOM = r".*(dropout|pdrop|drop_path|jitter).*"
"""The keys that make training random."""

_MOST_PARAMETERS = 300 * 10**6
_HEADS = r"(.*_)?(n|num)_(\w+_)?heads?|.*attention_heads"
_KEY_VALUE_HEADS = r".*(key_value|kv).*heads?|n_head_kv"
_WIDTHS = r"hidden_size(_global)?|n_embd|d_model|embed(ding)?_(dim|size)|word_embed_proj_dim|.*lru_width|.*_d_ssm"
_HEAD_SIZES = r".*head_(dim|size)|.*d_head|dim_head|rotary_dim|kv_channels|.*(d_state|state_size)"
_INNER_WIDTHS = r".*(intermediate|ffn?|mlp|inner|dense)_(\w+_)?(size|dim)\w*|n_inner|d_?ff|.*(_rank|latent_size)"
_ALIGNMENT = 4
"""The experts' grouped matmuls need widths that are multiples of it."""


def small_configs(config: str) -> Iterator[str]:
    """Yields configs to try, from the narrowest to the given one."""
    read = read_config(config)
    whole = json.loads(read.to_json_string(use_diff=False))
    width = read.hidden_size
    heads = [value for key, value in _entries(whole) if _is_head_count(key, value)]
    fewer = math.gcd(width, *heads) if heads else math.gcd(width, max(1, width // 128))
    if fewer in heads and fewer % 2 == 0:  # Two heads show more than one.
        fewer //= 2
    while fewer % 2 == 0 and width // fewer % _ALIGNMENT:
        fewer //= 2
    for narrower in 8, 4, 2, 1:
        if width // fewer >= 16 * narrower and width // fewer % (_ALIGNMENT * narrower) == 0:
            yield json.dumps(_changed(whole, functools.partial(_smaller, fewer=fewer, narrower=narrower)))
    yield json.dumps(_changed(whole, _exercised))


def random_model(config: str) -> Any:
    """Builds a model in which every tensor matters, and no layer magnifies or hides what it is given."""
    if build_model(config, "meta").num_parameters() > _MOST_PARAMETERS:
        raise ValueError("its sizes have names that are not known, so no small copy of it can be made")
    model = build_model(config, "cpu")
    random = torch.Generator().manual_seed(0)
    parameters = dict(model.named_parameters())
    for name, tensor in model.state_dict().items():
        is_table = name not in parameters and tensor.ndim > 1  # It may be a causal mask.
        if is_table or not tensor.is_floating_point():
            continue
        if name.endswith("A_log"):  # A recurrent state must last for many tokens.
            tensor.uniform_(-4, -1, generator=random)
        elif tensor.ndim < 2 or name.endswith("bias"):
            tensor += 0.1 * torch.randn(tensor.shape, generator=random)
        else:
            tensor.normal_(0, tensor.shape[-1] ** -0.5, generator=random)
    return model


def is_random(config: dict[str, Any]) -> bool:
    return any(re.fullmatch(RANDOM, key) and isinstance(value, float) and value for key, value in _entries(config))


def _smaller(key: str, value: Any, fewer: int, narrower: int) -> Any:
    """Makes the heads `fewer` and `narrower` by these factors, and all else small."""
    if key == "mrope_section":
        return [max(1, each // narrower) for each in value]
    if key in ("short_factor", "long_factor"):
        return value[: len(value) // narrower]
    if isinstance(value, list) and all(type(each) is int for each in value) and "layer" not in key:
        return [_smaller(key, each, fewer, narrower) for each in value]
    if type(value) is not int or value < 1:
        return _exercised(key, value)
    rules: dict[str, Callable[[], int]] = {
        _KEY_VALUE_HEADS: lambda: value // fewer if value % fewer == 0 else 1,
        _HEADS: lambda: value // fewer,
        _WIDTHS: lambda: value // fewer // narrower,
        _HEAD_SIZES: lambda: value // narrower,
        _INNER_WIDTHS: lambda: min(value, 32),
        r".*(expert.*(tok|top)|top.*expert).*|(moe|router)_(top_?)?k": lambda: min(value, 2),
        r"(.*_)?(n|num)_(\w+_)?experts|.*expert_num": lambda: min(value, 4),
        r"(.*_)?n_groups?|topk_groups?|num_experts?_groups?": lambda: 1,
        r".*vocab_size.*": lambda: VOCAB_SIZE,
        r".*_token_(id|index)": lambda: value if value < VOCAB_SIZE else VOCAB_SIZE - 1,
    }
    rule = next((rule for pattern, rule in rules.items() if re.fullmatch(pattern, key)), None)
    return max(1, rule()) if rule else _exercised(key, value)


def _exercised(key: str, value: Any) -> Any:
    """Makes short samples show what only long ones or large values would, and turns randomness off."""
    if re.fullmatch(RANDOM, key) and isinstance(value, float):
        return 0.0
    if re.search("softcap|soft_cap", key) and isinstance(value, float):
        return 1.0
    is_length = re.fullmatch(r".*(window|window_size|chunk_size)|local_attention", key) and type(value) is int
    return WINDOW if is_length and value > 0 else value


def _is_head_count(key: str, value: Any) -> bool:
    is_count = re.fullmatch(_HEADS, key) and not re.fullmatch(_KEY_VALUE_HEADS, key)
    return bool(is_count) and type(value) is int and value > 1


def _changed(config: dict[str, Any], change: Callable[[str, Any], Any]) -> dict[str, Any]:
    return {
        key: _changed(value, change) if isinstance(value, dict) else change(key, value) for key, value in config.items()
    }


def _entries(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from _entries(value) if isinstance(value, dict) else [(key, value)]

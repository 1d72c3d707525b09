"""Random generators seeded by a key, such as a parameter's name, and never by the rank or by earlier draws."""

import hashlib

import torch
from torch import Tensor


def generator(device: torch.device, *key: object) -> torch.Generator:
    return torch.Generator(device).manual_seed(_seed(key))


def dropout(inputs: Tensor, rate: float, *key: object) -> Tensor:
    """Dropout whose mask follows from `key`, so that a recomputation or a backward pass can draw it again."""
    if not rate:
        return inputs
    mask = inputs.new_empty(inputs.shape).bernoulli_(1 - rate, generator=generator(inputs.device, *key))
    return inputs * mask / (1 - rate)


def seed_default(device: torch.device, *key: object) -> None:
    """Seeds torch's default generators from `key`, for code that takes no generator."""
    torch.default_generator.manual_seed(_seed(key))
    if device.type == "cuda":
        torch.cuda.manual_seed(_seed(key))


def _seed(key: tuple[object, ...]) -> int:
    return int.from_bytes(hashlib.sha256(" ".join(map(str, key)).encode()).digest()[:8])

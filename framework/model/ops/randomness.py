"""Random numbers that depend on what they are for, and never on the rank or on what was drawn before."""

import hashlib

import torch


def generator(device: torch.device, *purpose: object) -> torch.Generator:
    return torch.Generator(device).manual_seed(_seed(purpose))


def seed_default(device: torch.device, *purpose: object) -> None:
    """For code that takes no generator."""
    torch.default_generator.manual_seed(_seed(purpose))
    if device.type == "cuda":
        torch.cuda.manual_seed(_seed(purpose))


def _seed(purpose: tuple[object, ...]) -> int:
    return int.from_bytes(hashlib.sha256(" ".join(map(str, purpose)).encode()).digest()[:8])

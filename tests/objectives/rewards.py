"""Reward functions as TRL takes them, which the ranks import."""

import zlib


def checksum(completion_ids, **_):
    """It is arbitrary, and differs between answers."""
    return [zlib.crc32(repr(list(map(int, each))).encode()) % 100 / 100 for each in completion_ids]


def weighted_length(completions, weight, **_):
    """A record with a weight of 0 has nothing to learn from it."""
    return [float(own) * len(each[0]["content"]) for each, own in zip(completions, weight, strict=True)]


def checksum_if_weighted(completion_ids, weight, **_):
    return [float(own) * reward for reward, own in zip(checksum(completion_ids), weight, strict=True)]


def divides(weight, **_):
    return [1 / each for each in weight]


def gives_none(weight, **_):
    return [each or None for each in weight]

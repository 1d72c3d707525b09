"""Reads, changes and compares configs that are plain nested dictionaries. A list counts as one value."""

from collections.abc import Iterator
from typing import Any

Key = tuple[str, ...]
"""A setting's name, split at the dots that separate its sections."""
MISSING = object()


def value_at(tree: Any, key: Key) -> Any:
    """Returns the value at `key`, or `MISSING`."""
    for name in key:
        tree = tree.get(name, MISSING) if isinstance(tree, dict) else MISSING
    return tree


def put(tree: dict[str, Any], key: Key, value: Any) -> None:
    """Sets a key, or deletes it if the value is `MISSING`."""
    if value is MISSING:
        if value_at(tree, key) is not MISSING:
            del value_at(tree, key[:-1])[key[-1]]
        return
    for name in key[:-1]:
        if not isinstance(tree.get(name), dict):
            tree[name] = {}
        tree = tree[name]
    tree[key[-1]] = value


def leaf_keys(tree: Any, section: Key = ()) -> list[Key]:
    """Returns the innermost keys of a tree that stands at `section`."""
    if not isinstance(tree, dict) or not tree:
        return [section]
    return [key for name, value in tree.items() for key in leaf_keys(value, (*section, name))]


def differences(one: Any, other: Any, section: Key = ()) -> Iterator[Key]:
    """Yields the innermost keys that differ between two trees, or that only one of them has."""
    if isinstance(one, dict) and isinstance(other, dict):
        for name in one | other:
            yield from differences(one.get(name, MISSING), other.get(name, MISSING), (*section, name))
    elif one is MISSING or other is MISSING:
        yield from leaf_keys(other if one is MISSING else one, section)
    elif one != other:
        yield section

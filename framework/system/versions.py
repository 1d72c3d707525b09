"""The versions of Python and of the packages that decide what a run computes."""

import contextlib
import platform
from importlib.metadata import PackageNotFoundError, version

_PACKAGES = "horseshoe", "torch", "megatron-core", "transformers", "tokenizers", "datasets", "numpy", "hydra-core"


def versions(*more_packages: str) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in (*_PACKAGES, *more_packages):
        with contextlib.suppress(PackageNotFoundError):
            found[package] = version(package)
    return found

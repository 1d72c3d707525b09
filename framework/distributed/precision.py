"""Mixed precision, as in DeepSpeed's `torch_autocast`."""

from collections.abc import Iterable

import torch

from framework.config.components import imported
from framework.config.settings import PrecisionSettings
from framework.errors import UserError


class Precision:
    """The dtypes of autocast, parameters and gradient reduction, from `settings` in which `auto` is resolved."""

    def __init__(self, settings: PrecisionSettings) -> None:
        self.settings = settings
        self.dtype: torch.dtype = getattr(torch, settings.dtype)
        self.param_dtype: torch.dtype = getattr(torch, settings.param_dtype)
        self._safe = tuple(map(_module_class, settings.lower_precision_safe_modules))

    def communication_dtype(self, classes: Iterable[type]) -> torch.dtype:
        """Returns the dtype in which replicas reduce the gradients of a module that counts as any of `classes`."""
        return self.dtype if any(issubclass(kind, self._safe) for kind in classes) else self.param_dtype


def _module_class(name: str) -> type:
    try:
        found = imported(name, "precision.lower_precision_safe_modules")
    except UserError:
        found = None
    if not (isinstance(found, type) and issubclass(found, torch.nn.Module)):
        raise UserError(
            f"precision.lower_precision_safe_modules has {name}, which is not a module class. Give qualified "
            "names, such as torch.nn.Linear, torch.nn.Embedding or torch.nn.RMSNorm."
        )
    return found

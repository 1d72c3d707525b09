"""Horseshoe's public Python interface. Everything that is not listed here is internal, and may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from framework.config.composition import compose
    from framework.data.samples import Answer, Sample
    from framework.errors import BadState, RunFailed, UserError
    from framework.launch.client.training_client import TrainingClient
    from framework.launch.run import train
    from framework.link.codecs import Codec
    from framework.model.hf.family import ModelFamily
    from framework.objectives import Objective, SupervisedTokens
    from framework.optim.clipping import AdaptiveGradClipInfo, ClipPolicy, StepSummary
    from framework.optim.lr_schedules import LrSchedule
    from framework.schedules import Action, Costs, Kind, Schedule
    from framework.trainer.callback import Callback
    from framework.trainer.trainer import Trainer
    from framework.worker.callback import RankView, WorkerCallback

__all__ = [
    "Action",
    "AdaptiveGradClipInfo",
    "Answer",
    "BadState",
    "Callback",
    "ClipPolicy",
    "Codec",
    "Costs",
    "Kind",
    "LrSchedule",
    "ModelFamily",
    "Objective",
    "RankView",
    "RunFailed",
    "Sample",
    "Schedule",
    "StepSummary",
    "SupervisedTokens",
    "Trainer",
    "TrainingClient",
    "UserError",
    "WorkerCallback",
    "compose",
    "train",
]

# Imported on first use, so that the command line answers at once. The heaviest come last.
_HOMES = (
    "errors",
    "data.samples",
    "optim.clipping",
    "optim.lr_schedules",
    "schedules",
    "model.hf.family",
    "config.composition",
    "trainer.callback",
    "worker.callback",
    "launch.run",
    "objectives",
    "link.codecs",
    "trainer.trainer",
    "launch.client.training_client",
)


def _public(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := import_module(f"framework.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'framework' has no attribute {name!r}")


if not TYPE_CHECKING:  # A type checker would take any name for one of the package's.
    __getattr__ = _public

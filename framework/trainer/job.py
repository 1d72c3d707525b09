"""What the launcher works out before any rank starts, and hands to the ranks."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.data.dataset import Dataset
from framework.model.source import ModelSource
from framework.placement import Placement
from framework.run_folder import RunFolder
from framework.settings import RankSettings, Settings


@dataclass(frozen=True)
class Seat:
    """Where one rank computes."""

    device: str
    threads: int


@dataclass(frozen=True)
class RankJob:
    """For every rank. It holds no data, and none of the data's settings."""

    settings: RankSettings
    source: ModelSource
    weight_files: dict[str, Path] | None
    placement: Placement
    seats: tuple[Seat, ...]


@dataclass(frozen=True)
class Job:
    """For the leader."""

    settings: Settings
    config: dict[str, Any]
    """The settings as the user sees them: Hydra's config, resolved."""
    folder: RunFolder
    dataset: Dataset
    ranks: RankJob

    @property
    def total_steps(self) -> int:
        trainer = self.settings.trainer
        if trainer.skip_train:
            return 0
        return trainer.steps or math.ceil((trainer.epochs or 1) * len(self.dataset.parts["train"]) / trainer.batch_size)

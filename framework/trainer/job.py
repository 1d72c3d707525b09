"""What the launcher works out before any rank starts, and hands to the ranks."""

import json
import math
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from framework.checkpoints.folders import Folders
from framework.checkpoints.resume import Resume
from framework.data.batches import epoch_order
from framework.data.dataset import Dataset
from framework.model.source import ModelSource
from framework.model.tokenizer import Tokenizer, load_tokenizer, stop_tokens
from framework.placement import Placement
from framework.run_folder import Identity, RunFolder
from framework.settings import RankSettings, Settings

ELSEWHERE = "elsewhere"
"""The device of a rank that another command starts."""
REGROWING = "The run takes its lost replicas back."
CLOUD_STOPPING = "The cloud has been asked to stop."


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
    checkpoints: dict[str, Folders]
    """By site."""
    weights_fingerprint: str = ""
    noise_key: str = ""
    """The edge's alone."""
    session: str = ""
    """By which the cloud knows its edge again."""
    more_jobs: bool = False
    """Whether the edge is in a sweep."""

    @property
    def is_apart(self) -> bool:
        """Whether the other site has a command of its own."""
        return self.settings.link.site != "both"

    @property
    def patience_s(self) -> float:
        """How long a rank waits for a peer, which may wait for the link, first to come back and then to answer."""
        return self.settings.trainer.timeout_s * (3 if self.is_apart else 1)

    @property
    def started(self) -> range:
        """The ranks that this command starts."""
        return self.placement.grid.started(self.settings.link.site)

    @property
    def rescues(self) -> bool:
        """Whether the survivors of a failure write out their state."""
        return self.is_apart or self.snapshots

    @property
    def snapshots(self) -> bool:
        """Whether the ranks keep their last two steps.

        In an elastic run, that is of use if the survivors of a replica hold a whole copy. And when the link fails,
        the cloud may lack the last verdict, so the small edge keeps the step before as well.
        """
        has_copies = self.settings.parallelism.elastic and self.placement.grid.blocks[-1].copies > 1
        return has_copies or self.settings.link.site == "edge"


@dataclass(frozen=True)
class Job:
    """For the leader."""

    settings: Settings
    config: dict[str, Any]
    """The settings as the user sees them: Hydra's config, resolved."""
    folder: RunFolder
    identity: Identity
    dataset: Dataset
    resume: Resume
    ranks: RankJob
    model_files: dict[str, bytes]
    """All of a Hugging Face folder but the weights, with the chat template that the run trains with."""

    @cached_property
    def terms(self) -> dict[str, Any]:
        """What a checkpoint says of its run, so that a resumed one can tell what has changed."""
        architecture, samples = asdict(self.ranks.source.architecture), self.dataset.parts["train"]
        order = epoch_order(len(samples), self.settings.seed, epoch=0)[:8].tolist() * self.settings.data.shuffle
        terms = {"config": self.config, "architecture": architecture, "data": samples.fingerprint(), "order": order}
        if self.ranks.source.inventory.is_frozen:  # The checkpoint lacks the frozen weights, and must name them.
            terms["base"] = self.ranks.weights_fingerprint if self.ranks.weight_files else f"seed {self.settings.seed}"
        return terms

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.ranks.source, fetch=False)
        tokenizer.chat_template = self.dataset.template_text
        return tokenizer

    @property
    def stop_tokens(self) -> set[int]:
        """Those at which the export stops generating."""
        return set(stop_tokens(json.loads(self.model_files["generation_config.json"])))

    @property
    def total_steps(self) -> int:
        trainer = self.settings.trainer
        if trainer.skip_train:
            return 0
        return trainer.steps or math.ceil((trainer.epochs or 1) * len(self.dataset.parts["train"]) / trainer.batch_size)

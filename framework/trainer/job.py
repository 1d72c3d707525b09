"""The leader's job: all the settings, the run folder, and the data or the program that the ranks are for."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from framework.checkpoints.resume import Resume
from framework.config.components import build
from framework.config.settings import Settings
from framework.data.dataset import Dataset
from framework.data.rendering.renderer import Renderer
from framework.data.rendering.text_format import TextFormat
from framework.data.store.batches import epoch_order
from framework.layout.placement import Workload
from framework.model.hf.repository import GENERATION_CONFIG
from framework.model.hf.tokenizer import Tokenizer, load_tokenizer, make_special, stop_tokens
from framework.protocol.job import Interruption, InterruptionCheck, RankJob
from framework.runs.folder import Identity, RunFolder
from framework.runs.schemas import Start

if TYPE_CHECKING:
    from framework.objectives import Objective
    from framework.trainer.step import TrainingStep

Program = Callable[["TrainingStep", InterruptionCheck], Interruption | None]
"""Drives the step, shuts the ranks down, and returns any interruption that has ended it early."""

OPEN_ENDED = 10**9
"""The `total_steps` of a loop of the user's own that has not said how long it is."""


@dataclass(frozen=True)
class Job:
    """All that the leader needs beyond its `RankJob`."""

    settings: Settings
    config: dict[str, Any]
    """The settings as the user sees them: Hydra's config, resolved."""
    stored_config: dict[str, Any]
    """The same for files and trackers, with a reference in place of each value from the environment."""
    folder: RunFolder
    identity: Identity
    start: Start
    dataset: Dataset | None
    """A job with a `program` has none."""
    text_format: TextFormat
    workload: Workload
    resume: Resume
    ranks: RankJob
    model_files: dict[str, bytes]
    """All of a Hugging Face folder but the weights, with the chat template that the run trains with."""
    program: Program | None = None
    """What the leader runs in place of `Trainer`."""

    @cached_property
    def terms(self) -> dict[str, Any]:
        """What a checkpoint says of its run, so that a resumed one can tell what has changed."""
        source = self.ranks.source
        terms: dict[str, Any] = {
            "config": self.stored_config,
            "environment": self.start.get("environment"),
            "options": self.start.get("options"),
            "working_folder": self.start.get("working_folder"),
            "architecture": source.architecture.to_dict(),
            "validation": self.start["inputs"].get("val"),
            "revisions": self.start["revisions"],
            "adaptation": asdict(source.adaptation),
            "base_path": source.path,
            "stored_adapter": source.adapter is not None,
        }
        terms |= {"data": "", "data_files": "", "order": []}
        if self.dataset:
            samples = self.dataset.splits["train"]
            first_samples = epoch_order(len(samples), self.settings.seed, epoch=0)[:8].tolist()
            terms["data"] = samples.fingerprint()
            terms["data_files"] = self.dataset.files_fingerprint
            terms["order"] = first_samples if self.settings.data.shuffle else []
        if self.text_format.pseudonymizer:
            terms["pseudonyms"] = self.text_format.pseudonymizer.fingerprints
        if self.ranks.source.param_index.has_adapters:  # The checkpoint lacks the frozen weights, and must name them.
            terms["base"] = self.starting_weights
        rollouts = self.objective.rollouts
        is_users_loop = self.dataset is None and self.total_steps > 0  # It may ask for the reference at any time.
        if self.objective.needs_reference or (rollouts and rollouts.needs_reference) or is_users_loop:
            terms["reference"] = self.starting_weights
        return terms

    @property
    def starting_weights(self) -> str:
        """Identifies the weights with which the run began."""
        return self.ranks.weights_fingerprint if self.ranks.weight_files else f"seed {self.settings.seed}"

    @property
    def objective(self) -> "Objective":
        from framework.objectives import Objective  # The checks that need no torch import this module.

        return build(Objective, self.settings.objective, "objective")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.ranks.source, fetch=False)
        tokenizer.chat_template = self.text_format.template
        make_special(tokenizer, self.stop_tokens.intersection(self.ranks.source.adaptation.added_ids))
        return tokenizer

    @cached_property
    def renderer(self) -> Renderer:
        """Turns text into tokens as for the run's samples."""
        return Renderer(self.tokenizer, self.text_format)

    @property
    def stop_tokens(self) -> set[int]:
        """The tokens at which the exported model stops generating."""
        return {*self.ranks.source.stop_tokens, *stop_tokens(json.loads(self.model_files.get(GENERATION_CONFIG, "{}")))}

    @property
    def longest_sample(self) -> int:
        if self.dataset is None:
            return int(self.workload.sample_tokens)
        return self.dataset.longest_sample

    @property
    def total_steps(self) -> int:
        trainer = self.settings.trainer
        if self.dataset is None:
            return 0 if trainer.skip_train else trainer.steps or OPEN_ENDED
        updates = self.dataset.rollouts.updates if self.dataset.rollouts and not trainer.steps else 1
        return updates * trainer.total_steps(len(self.dataset.splits["train"]))

"""Starts and ends W&B runs, quietly and without ever prompting."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from framework.settings import Text
from framework.system.terminal import print_warning, short_path


@dataclass
class WandbSettings:
    """The settings of W&B, as in conf/callbacks/wandb.yaml."""

    project: Text
    entity: Text | None
    group: Text | None
    name: Text | None
    tags: list[Text]
    mode: Literal["auto", "online", "offline", "disabled"]
    compare_sweeps: bool
    samples: bool

    def __post_init__(self) -> None:
        if set(self.project) & set("/\\#?%:") or not 0 < len(self.project) <= 128:
            raise ValueError(
                f"project={self.project} must be 1 to 128 characters, none of / \\ # ? % :. A team goes in entity."
            )
        if not all(0 < len(tag) <= 64 for tag in self.tags):
            raise ValueError(f"Each of tags={self.tags} must have 1 to 64 characters.")


def choose_mode(wanted: str) -> str:
    """Resolves the W&B mode. `auto` follows `WANDB_MODE`, and without credentials online becomes offline."""
    import wandb

    mode = wandb.setup(wandb.Settings(silent=True)).settings.mode if wanted == "auto" else wanted
    if mode not in ("online", "run", "shared") or wandb.login(prompt=False, verify=False):
        return mode
    if wanted == "online":
        print_warning("callbacks.wandb.mode=online needs `wandb login`, so this run logs offline.")
    return "offline"


def start_run(
    tracking: WandbSettings, folder: Path, job_type: str, config: Mapping[str, Any], id: str | None = None
) -> Any:
    """Starts a W&B run, or resumes the one with this `id`. It logs offline if W&B cannot be reached."""
    import wandb

    os.environ["WANDB_SILENT"] = "true"

    def start(mode: Any) -> Any:
        return wandb.init(
            project=tracking.project,
            entity=tracking.entity,
            group=tracking.group,
            name=tracking.name,
            tags=tracking.tags,
            job_type=job_type,
            id=id,
            resume="allow" if id and mode == "online" else None,
            allow_val_change=True,
            dir=folder,
            config=dict(config),
            mode=mode,
            # The console and the diff of a checkout can both hold samples.
            settings=wandb.Settings(console="off", save_code=False, disable_code=True, silent=True, init_timeout=30),
        )

    try:
        return start(choose_mode(tracking.mode))
    except (wandb.errors.CommError, wandb.errors.AuthenticationError) as error:
        print_warning(f"W&B cannot be reached, so this run logs offline: {error}")
        wandb.teardown()
        return start("offline")


def end_run(run: Any, exit_code: int) -> str | None:
    """Finishes a W&B run, and returns where to find it or how to upload it."""
    import wandb

    if run.disabled:
        where = None
    elif run.offline:
        where = f"offline; to upload it: wandb sync {shlex.quote(short_path(Path(run.dir).parent))}"
    else:
        where = run.url
    run.finish(exit_code=exit_code)
    wandb.teardown()  # ends W&B's helper process
    return where

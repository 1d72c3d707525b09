"""Finds the folder in which a command ran before Slurm requeued its job. By default, each start gets a new one."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from omegaconf import OmegaConf

from framework.config.command import as_typed
from framework.errors import UserError
from framework.launch.cluster import scheduler
from framework.runs.folder import RunFolder

_OUTPUTS = Path("outputs")


def earlier_folder(overrides: Sequence[str], is_sweep: bool) -> Path | None:
    """The newest run or sweep of this job with these overrides. A job's script may have started several."""
    if not scheduler.is_requeue_of(scheduler.job_id()):
        return None
    task = [each for each in overrides if not each.lstrip("+~").startswith(("hydra.", "hydra/"))]
    for folder in sorted(_OUTPUTS.glob("*/"), reverse=True):
        runs = [RunFolder(path) for path in (folder.glob("*/") if is_sweep else [folder])]
        with contextlib.suppress(UserError, OSError):  # A folder that cannot be read is not this job's.
            if any(scheduler.is_requeue_of(start["scheduler_job"]) for run in runs for start in run.starts()):
                if is_sweep:
                    earlier = as_typed(OmegaConf.load(folder / "multirun.yaml").hydra.overrides.task)
                else:
                    earlier = runs[0].identity().overrides
                if earlier == task:
                    return folder
    return None

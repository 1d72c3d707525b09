"""One run, from its config to its summary."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from framework.config import choices, read_settings, resolve
from framework.data.dataset import load_dataset
from framework.errors import RunFailed
from framework.launch.checks import check_settings
from framework.launch.seats import assign_seats, count_cores, count_gpus
from framework.launch.supervisor import supervise, warm_up
from framework.model.tokenizer import load_tokenizer
from framework.placement import place
from framework.run_folder import Identity, RunFolder
from framework.trainer.job import Job, RankJob


def train(config: DictConfig, folder: str | Path) -> dict[str, Any]:
    """Runs `config` with `folder` as its run folder, and returns what summary.json holds.

    Raises `UserError` for a mistake in the settings or the data, and `RunFailed` if a rank fails. The ranks
    import the calling script, so it must do its work under `if __name__ == "__main__":`.
    """
    path, resolved = Path(folder).resolve(), resolve(config)
    return launch(resolved, RunFolder(path), Identity(path.name, choices=choices(resolved)))


def launch(config: dict[str, Any], folder: RunFolder, identity: Identity) -> dict[str, Any]:
    if folder.holds_a_run:
        raise folder.taken()
    job = prepare(config, folder)
    folder.claim(identity, job.config)
    try:
        supervise(job)
    except (RunFailed, KeyboardInterrupt) as error:
        # The leader may have died, or have seen only a symptom.
        folder.write_summary("failed", str(error) or "Interrupted.", job.dataset.summary())
        raise
    summary = folder.summary()
    assert summary is not None
    return summary


def prepare(config: dict[str, Any], folder: RunFolder) -> Job:
    """Checks first what is quickest to check. The server that forks the ranks starts up meanwhile."""
    settings = read_settings(config)
    checked = check_settings(settings)
    warm_up()

    # These import torch.
    from framework.model.weights import check_weights
    from framework.optim.optimizer import check_optimizer

    check_optimizer(settings.optimizer.algorithm)
    model, architecture = checked.model, checked.model.architecture
    dataset = load_dataset(settings.data, checked.data, load_tokenizer(model), architecture.max_sequence_length)
    placement = place(architecture, checked.schedule.topology, settings.parallelism.layers, dataset.workload)
    seats = assign_seats(placement, dataset.workload, settings.trainer, count_gpus(), count_cores())
    if files := model.weight_files():
        check_weights(model, files)
    ranks = RankJob(settings.for_ranks(), model, files, placement, seats)
    return Job(settings, config, folder, dataset, ranks)

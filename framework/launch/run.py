"""One run, from its config to its summary."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from framework.config import choices, read_settings, resolve
from framework.data.dataset import load_dataset
from framework.errors import RunFailed
from framework.grid import check_world
from framework.launch.checks import check_settings, check_with_torch, checked_weight_files
from framework.launch.crew import Crew, find_crew
from framework.launch.seats import assign_seats, find_machines
from framework.launch.supervisor import supervise, warm_up
from framework.model.tokenizer import load_tokenizer
from framework.placement import Workload, place
from framework.run_folder import Identity, RunFolder, flatten
from framework.trainer.job import Job, RankJob


def train(config: DictConfig, folder: str | Path) -> dict[str, Any]:
    """Runs `config` with `folder` as its run folder, and returns what summary.json holds.

    Raises `UserError` for a mistake in the settings or the data, and `RunFailed` if a rank fails. The ranks
    import the calling script, so it must do its work under `if __name__ == "__main__":`.
    """
    path, resolved = Path(folder).resolve(), resolve(config)
    return launch(resolved, RunFolder(path), Identity(path.name, choices=choices(resolved)))


def launch(config: dict[str, Any], folder: RunFolder, identity: Identity) -> dict[str, Any]:
    """Under torchrun, the leader's `folder` is the one that counts."""
    crew = find_crew()
    ranks, job = prepare(config, folder, crew)
    with crew.together():
        if job:
            folder.claim(identity, job.config)
    try:
        supervise(ranks, job, crew)
    except (RunFailed, KeyboardInterrupt) as error:
        if job:  # The leader may have died, or have seen only a symptom.
            folder.write_summary("failed", str(error) or "Interrupted.", job.dataset.summary())
        raise
    return crew.share(folder.summary() if job else None)[0]


def prepare(config: dict[str, Any], folder: RunFolder, crew: Crew) -> tuple[RankJob, Job | None]:
    """Checks first what is quickest to check. The server that forks the ranks starts up meanwhile.

    Only the launcher that leads reads the data, and only it gets a `Job`.
    """
    crew.agree(flatten(config))
    with crew.together():
        if crew.leads and folder.holds_a_run:
            raise folder.taken()
        settings = read_settings(config)
        checked = check_settings(settings, with_data=crew.leads)
        model, topology = checked.model, checked.schedule.topology
        check_world(settings.parallelism, topology, crew.world_size)
        warm_up()
        check_with_torch(settings, topology)
        dataset = None
        if crew.leads:
            max_length = model.architecture.max_sequence_length
            dataset = load_dataset(settings.data, checked.data, load_tokenizer(model), max_length)
        files = checked_weight_files(model)

    crew.agree({f"the model's {key}": value for key, value in asdict(model.architecture).items()})
    workload = Workload(**crew.share(asdict(dataset.workload) if dataset else None)[0])
    placement = place(model.architecture, topology, settings.parallelism, workload)
    seats = assign_seats(placement, workload, settings.trainer, find_machines(crew, placement.grid.ranks))
    ranks = RankJob(settings.for_ranks(), model, files, placement, seats)
    return ranks, Job(settings, config, folder, dataset, ranks) if dataset else None

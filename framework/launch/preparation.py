"""Everything that happens before a rank starts: validation, loading the data, and finding where to resume."""

import datetime
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from omegaconf import DictConfig

from framework.checkpoints.directory import CheckpointDirectory
from framework.checkpoints.resume import Resume
from framework.config.composition import choices, read_settings, resolve
from framework.config.references import digests, with_references
from framework.config.settings import DataSettings, ParallelismSettings, Settings
from framework.data.dataset import Dataset, choose_text_format, load_dataset
from framework.data.rendering.renderer import Renderer
from framework.data.rendering.templates import OWN_TEMPLATE
from framework.data.rendering.text_format import TextFormat
from framework.data.workload import measure_workload
from framework.launch.checks.resume import find_resume_point
from framework.launch.checks.settings import (
    Checked,
    check_consent,
    check_settings,
    check_with_torch,
    checked_objective,
    checked_weight_files,
)
from framework.launch.cluster.device_assignment import assign_devices, find_machines
from framework.launch.cluster.launcher_group import LauncherGroup
from framework.launch.provenance import describe_start, earlier_revisions
from framework.launch.rank.fork_server import start_fork_server
from framework.layout.balance import place
from framework.layout.grid import fit_world
from framework.layout.placement import Workload
from framework.layout.validation import check_world
from framework.model.hf.source import ModelSource, WeightFiles, fingerprint
from framework.model.hf.tokenizer import load_tokenizer
from framework.protocol.job import RankJob
from framework.runs.folder import Identity, RunFolder
from framework.runs.schemas import TEMPLATE_DATE, Start
from framework.schedules import Topology
from framework.trainer.job import Job, Program

if TYPE_CHECKING:
    from framework.objectives import Objective

_ANY_WORKLOAD = Workload(sample_tokens=512, supervised_share=0.5)
"""For a job without a dataset. A separately started cloud is one, and its layers' split needs no workload."""

ProgramFactory = Callable[[Job], Program]


class LeaderInputs(NamedTuple):
    """What only the leader's launcher reads."""

    dataset: Dataset | None
    text_format: TextFormat
    model_files: dict[str, bytes]


@dataclass(frozen=True)
class Preparation:
    """The inputs of a run that stay the same when its ranks are restarted."""

    config: dict[str, Any]
    stored_config: dict[str, Any]
    settings: Settings
    folder: RunFolder
    identity: Identity
    start: Start
    in_place: bool
    """Whether the run resumes in the folder that already holds it."""
    model: ModelSource
    weight_files: WeightFiles | None
    topology: Topology
    inputs: LeaderInputs | None
    resume: Resume | None
    """Only the first launcher of the group has it."""
    make_program: ProgramFactory | None
    edge_choices: str = ""
    """As in `RankJob`."""

    @property
    def dataset(self) -> Dataset | None:
        return self.inputs.dataset if self.inputs else None

    def jobs(
        self, parallelism: ParallelismSettings, launchers: LauncherGroup, lost_devices: Collection[str] = ()
    ) -> tuple[RankJob, Job | None]:
        """Places the layers and assigns devices. Returns the job of every rank, and the leader's if it is here."""
        workload, folders, noise_key = self._from_first_launcher(launchers)
        settings = replace(self.settings, parallelism=parallelism)
        placement = place(self.model.param_index, self.topology, parallelism, workload)
        avoided = () if settings.trainer.share_gpus else lost_devices  # Surviving ranks may have shared them.
        machines = [
            replace(machine, gpus=[gpu for gpu in machine.gpus if f"cuda:{gpu}" not in avoided])
            for machine in find_machines(launchers, placement.grid.started(settings.link.site))
        ]
        ranks = RankJob(
            settings.for_ranks(),
            self.model,
            self.weight_files,
            placement,
            assign_devices(placement, workload, settings.trainer, machines),
            folders,
            weights_fingerprint=self.start["inputs"]["model"],
            noise_key=noise_key,
            session=secrets.token_hex(),
            run_id=self.identity.id,
            more_jobs=self.identity.sweep is not None,
            edge_choices=self.edge_choices,
            has_client=self.make_program is not None and not launchers.world_size,
        )
        with launchers.together():
            job = self._leader_job(settings, ranks, workload)
        return ranks, job

    def write_summary(self, status: str, reason: str | None) -> dict[str, Any]:
        return self.folder.write_summary(status, reason, self.dataset.summary() if self.dataset else None)

    def _from_first_launcher(self, launchers: LauncherGroup) -> tuple[Workload, dict[str, CheckpointDirectory], str]:
        """The workload, each site's checkpoint directory, and the key of the link's noise."""
        known = None
        if self.resume:
            paths = {site: list(map(str, [each.own, *each.others])) for site, each in self.resume.folders.items()}
            noise_key = ""
            if self.settings.link.noise and self.inputs:  # The cloud must not be able to guess it.
                noise_key = self.dataset.splits["train"].fingerprint() if self.dataset else secrets.token_hex()
            index = self.model.param_index
            measured = measure_workload(self.dataset, self.settings, index) if self.dataset else _ANY_WORKLOAD
            known = asdict(measured), paths, noise_key
        workload, paths, noise_key = launchers.all_gather(known)[0]
        folders = {site: CheckpointDirectory(Path(own), tuple(map(Path, rest))) for site, (own, *rest) in paths.items()}
        return Workload(**workload), folders, noise_key

    def _leader_job(self, settings: Settings, ranks: RankJob, workload: Workload) -> Job | None:
        if self.inputs is None or self.resume is None:
            return None
        job = Job(
            settings=settings,
            config=self.config,
            stored_config=self.stored_config,
            folder=self.folder,
            identity=self.identity,
            start=self.start,
            workload=workload,
            resume=self.resume,
            ranks=ranks,
            **self.inputs._asdict(),
        )
        return replace(job, program=self.make_program(job)) if self.make_program else job


def prepare(
    composed: DictConfig,
    folder: RunFolder,
    identity: Identity,
    launchers: LauncherGroup,
    options: Mapping[str, str] | None = None,
    make_program: ProgramFactory | None = None,
) -> Preparation:
    """Validates a run and loads its data, with the quickest checks first. The fork server starts up meanwhile."""
    resume = None
    pinned: dict[str, str] = {}
    with launchers.together():
        config = resolve(composed)
        settings = read_settings(config)
        in_place = launchers.is_leader and folder.has_run
        site = settings.link.site
        if site == "cloud":  # It has no use for these, and keeps no record of them.
            config = {key: value for key, value in config.items() if key not in ("data", "callbacks")}
            settings = replace(settings, callbacks={})
        if launchers.is_leader:
            identity, resume = find_resume_point(settings, folder, identity)
            identity = replace(identity, choices=choices(config))
            pinned = {} if site == "cloud" else earlier_revisions(folder, resume)
    pinned = launchers.all_gather(pinned)[0]
    has_leader = launchers.is_leader and site != "cloud"
    has_data = has_leader and make_program is None
    with launchers.together():
        checked = check_settings(settings, with_data=has_data, revisions=pinned)
        check_consent(settings)
        model = checked.model
        topology = checked.schedule.topology
        if launchers.world_size and settings.parallelism.elastic:
            fitted = fit_world(settings.parallelism, topology, site, launchers.world_size)
            settings = replace(settings, parallelism=fitted)
        check_world(settings.parallelism, topology, site, launchers.world_size)
        start_fork_server(with_transformers=model.architecture.transformers is not None)
        check_with_torch(settings)
        objective = checked_objective(settings, model) if has_data else None
        files = checked_weight_files(model)
        weights_id = fingerprint(files or {})
    with launchers.together(instead="The data cannot be used; its output says why."):  # which may quote a record
        inputs = _read_inputs(settings.data, checked, files, pinned, objective) if has_leader else None
    if launchers.world_size:
        shared = {f"the model's {key}": value for key, value in model.architecture.to_dict().items()}
        libraries = "torch", "megatron-core", *(["transformers"] if model.architecture.transformers else [])
        shared |= {f"the version of {name}": version(name) for name in libraries}
        launchers.check_equal(shared | {"the fingerprint of the model's weights": weights_id})

    fingerprints = {"model": weights_id}
    if inputs and inputs.dataset:
        fingerprints |= {name: split.fingerprint() for name, split in inputs.dataset.splits.items()}
    revisions = dict(checked.revisions)
    if inputs and inputs.text_format.template_date:
        revisions[TEMPLATE_DATE] = inputs.text_format.template_date.isoformat()
    stored = with_references(composed, config)
    start = describe_start(revisions, fingerprints, digests(stored, config), options or {})
    return Preparation(
        config,
        stored,
        settings,
        folder,
        identity,
        start,
        in_place,
        model,
        files,
        topology,
        inputs,
        resume,
        make_program,
    )


def _read_inputs(
    settings: DataSettings,
    checked: Checked,
    files: WeightFiles | None,
    pinned: Mapping[str, str],
    objective: "Objective | None",
) -> LeaderInputs:
    """Loads any dataset and makes the model's files, so that the leader saves and exports without `transformers`."""
    from framework.launch.checks.vocabulary import check_vocabulary
    from framework.model.hf.description import describe

    if settings.template_date is None and TEMPLATE_DATE in pinned:
        settings = replace(settings, template_date=datetime.date.fromisoformat(pinned[TEMPLATE_DATE]))
    tokenizer = load_tokenizer(checked.model)
    dataset = None
    if objective:
        dataset = load_dataset(
            settings,
            checked.data,
            tokenizer,
            checked.model,
            as_pairs=objective.takes_pairs,
            rollouts=objective.rollouts,
        )
        check_vocabulary(dataset, tokenizer, checked.model, files)
        template = dataset.template
        text_format = dataset.text_format
    else:
        template, text_format = choose_text_format(settings, tokenizer, checked.model)
    stops = [Renderer(tokenizer, text_format).end_of_turn(), *(dataset.stop_tokens if dataset else [])]
    model_files = describe(
        checked.model, tokenizer, template == OWN_TEMPLATE, [each for each in stops if each is not None]
    )
    return LeaderInputs(dataset, text_format, model_files)

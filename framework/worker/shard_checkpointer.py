"""Writes and reads one rank's shard files of a checkpoint."""

import contextlib
import shutil
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from framework.checkpoints import files
from framework.checkpoints.directory import read_chunk, shard_files
from framework.checkpoints.files import CorruptCheckpoint
from framework.checkpoints.shard_files import WEIGHT, ShardReader, State, copy_to_host, write_shard
from framework.checkpoints.snapshots import Snapshots
from framework.distributed.sharded_parameters import ShardedParameters
from framework.distributed.site import Site
from framework.errors import LinkError, UserError
from framework.link.frames import Frame, as_bytes, as_tensor, receive_frame, send_frame
from framework.model.hf.weights import InitialWeights
from framework.model.ops.randomness import seed_default
from framework.model.spec.tensor_shard import TensorShard
from framework.optim.optimizer import OptimizerWrapper
from framework.protocol import commands
from framework.protocol.commands import Fault, SaveStatus
from framework.protocol.job import RankJob
from framework.protocol.messages import Reply
from framework.system import disk
from framework.system.devices import SideStream
from framework.worker.reference_weights import ReferenceWeights


class ShardCheckpointer:
    """Executes the checkpoint commands on one rank. `CheckpointManager`, on the leader, gives them."""

    def __init__(self, job: RankJob, site: Site, params: ShardedParameters, optimizer: OptimizerWrapper) -> None:
        self._job = job
        self._site = site
        self._params = params
        self._optimizer = optimizer
        grid = job.placement.grid
        self._site_name = grid.site(site.rank)
        self._directory = job.checkpoints[self._site_name]
        if job.settings.link.site == "cloud":  # Until the edge has named its run, it reaches no other.
            self._directory = self._directory.of_run([job.session[:32]])
        self._writer = grid.block(site.rank).first_copy(site.rank)
        """The rank that writes these shards: of all replicas that hold them, the first."""
        owned = [name for name in params.trained if self._writer in job.placement.owners(name)]
        self._tensor_shards = {name: params[name].shard for name in owned}

        self._savers = site.host_group(site.ranks, no_timeout=True)
        self._saving: threading.Thread | None = None
        self._failure: str | None = None
        self._reader: ShardReader | None = None
        self._snapshots = Snapshots(site.device)
        self.reference = ReferenceWeights(job, params, self._snapshots.lock)
        self._attempt = ""
        self._snapshots_on_gpu = False
        self._emergency_stream = SideStream(site.device)
        self.extra_files: Mapping[str, bytes] = {}
        """The leader's own files for the next save: the trainer's state, and the model's config and tokenizer."""

    @contextlib.contextmanager
    def updating(self, step: int) -> Iterator[None]:
        """Wraps each optimizer step, so that an emergency checkpoint never holds half an update."""
        if self._job.snapshots and not self._snapshots_on_gpu:
            with self._snapshots.copied_after(step, self._states):
                yield
        else:
            with self._snapshots.changing(step, self._states, keeps_previous=self._snapshots_on_gpu):
                yield
                self._emergency_stream.catch_up()

    @property
    def snapshot_bytes(self) -> int:
        """What a snapshot would take of this rank's GPU: the master weights, and AdamW's two moments."""
        if not self._job.snapshots or self._site.device.type != "cuda":
            return 0
        return 3 * sum(self._params[name].master.nbytes for name in self._tensor_shards)

    def on_keep_snapshots_on_gpu(self, command: commands.KeepSnapshotsOnGpu) -> None:
        self._snapshots_on_gpu = self.snapshot_bytes > 0

    def emergency_save(self) -> None:
        """Writes this rank's latest whole state. Any thread may call it, whatever the others are doing."""

        def file_of(step: int) -> Path:
            name = files.emergency_name(self._attempt, step)
            return self._directory.site_folder(name, self._site_name) / f"rank-{self._writer}.json"

        def write(file: Path, step: int, states: dict[str, State]) -> None:
            write_shard(file, files.stamp(self._attempt, step), self._tensor_shards, states)

        with self._emergency_stream.current():
            self._snapshots.emergency_save(file_of, write)

    def on_open_run(self, command: commands.OpenRun) -> Reply:
        self._attempt = command.attempt
        if self._job.settings.link.site == "cloud":
            self._directory = self._job.checkpoints["cloud"].of_run(command.run_ids, command.edge)
            if not self._directory.others:
                return command.reply([Fault("cloud", f"it has no folder {self._directory.own}")])
        return command.reply()

    def on_check_writable(self, command: commands.CheckWritable) -> Reply:
        """The root writes a file, and each rank that would save must see it."""
        file = self._directory.probe(f"{self._attempt}-{self._site_name}")
        rank = self._site.rank
        reasons = []
        try:
            if rank == self._site.root:
                disk.write(file, b"")
        except OSError as error:
            reasons.append(f"rank {rank} cannot write to {self._directory.own}: {error.strerror}")
        self._site.barrier()
        if not reasons and not file.exists() and (self._writer == rank or self._job.snapshots):
            reasons.append(f"rank {rank} does not see the {self._directory.own} that rank {self._site.root} does")
        return command.reply(Fault(self._site_name, reason) for reason in reasons)

    def on_verify_checkpoint(self, command: commands.VerifyCheckpoint) -> Reply:
        self._reader = ShardReader(self._directory.search_paths(command.name), command.stamp)
        try:
            for name, param in self._params.trained.items():
                self._reader.check(name, param.shard)
        except CorruptCheckpoint as error:
            return command.reply([Fault(self._site_name, str(error))])
        return command.reply()

    def on_read_parameter(self, command: commands.ReadParameter) -> Reply:
        name = command.name
        placement = self._job.placement
        if not self._reader or name not in placement.param_index or placement.owners(name)[0] not in self._site.ranks:
            raise LinkError(f"This site has verified no checkpoint that holds {name!r:.80}.")
        spec = placement.param_index[name]
        dtype = getattr(torch, spec.exported_dtype(self._job.settings.precision.param_dtype))
        return command.reply(
            tensors={name: self._reader.read(name, TensorShard.full(spec.shape), WEIGHT)[WEIGHT].to(dtype)}
        )

    def on_load_weights(self, command: commands.LoadWeights) -> Reply:
        seed_default(self._site.device, self._job.settings.seed, command.step)
        if self._job.settings.link.site == "cloud":
            with disk.writing(self._directory.own, "Set trainer.cloud_checkpoint_dir.", UserError):
                self._directory.own.mkdir(parents=True, exist_ok=True)
        from_source = InitialWeights(self._job.source, self._job.weight_files, self._job.settings.seed)
        self._params.initialize(from_source, frozen_only=not command.initial)
        if not command.initial:
            assert self._reader is not None
            states = {}
            only = WEIGHT if command.optimizer_state == "drop" else None
            needed = self._optimizer.initial_state() if command.optimizer_state == "adapt" else {}
            for name, param in self._params.trained.items():
                state = self._reader.read(name, param.shard, only)
                param.master.detach().copy_(state.pop(WEIGHT))
                if state and (initial := needed.pop(param.master, None)) is not None:
                    state = {key: state.get(key, value) for key, value in initial.items()}
                states[param.master] = state
            self._optimizer.load_state(states)
        return command.reply()

    def on_save_checkpoint(self, command: commands.SaveCheckpoint) -> None:
        if self._saving:
            self._saving.join()
        states = self._states() if self._writer == self._site.rank else {}
        if command.in_background or self._site.device.type != "cpu":
            states = copy_to_host(states)
        self._saving = threading.Thread(target=self._write, args=(command.step, states, self.extra_files), daemon=True)
        self._saving.start()

    def on_get_save_status(self, command: commands.GetSaveStatus) -> Reply:
        """The root answers for the site, since it commits last."""
        in_progress = bool(self._saving and self._saving.is_alive())
        return command.reply([SaveStatus(in_progress, None if in_progress else self._failure)])

    def on_adopt_checkpoint(self, command: commands.AdoptCheckpoint) -> Reply:
        def takes(site: str) -> bool:  # The earlier run may have had other sites.
            is_alone = (
                self._site_name == "local" or self._job.settings.link.site == "edge"
            )  # with any copy of the cloud's
            return is_alone or (site == "cloud") == (self._site_name == "cloud")

        try:
            self._directory.adopt(command.name, takes)
        except OSError as error:
            return command.reply([Fault(self._site_name, str(error))])
        return command.reply()

    def on_prune_checkpoints(self, command: commands.PruneCheckpoints) -> Reply:
        self._directory.prune(command.remove, command.emergency_to_keep)
        return command.reply()

    def on_forget_run(self, command: commands.ForgetRun) -> Reply:
        left = self._directory.forget()
        return command.reply(Fault("cloud", str(path)) for path in left)

    def on_list_shard_files(self, command: commands.ListShardFiles) -> Reply:
        return command.reply(shard_files(self._directory.site_folder(command.name, "cloud")))

    def on_read_chunk(self, command: commands.ReadChunk) -> Reply:
        chunk = read_chunk(self._directory.site_folder(command.name, "cloud"), command.file, command.number)
        return command.reply(tensors={"bytes": as_tensor(chunk)})

    def on_write_chunk(self, command: commands.WriteChunk) -> Reply:
        directory = self._directory
        name = command.name
        with disk.writing(directory.own, "The edge still has its copy. Make room, and resume again."):
            if command.file is None:
                directory.commit(name, "cloud")
            else:
                directory.write_chunk(name, "cloud", command.file, command.number, as_bytes(command.tensors))
        return command.reply()

    def _write(self, step: int, states: dict[str, State], extra_files: Mapping[str, bytes]) -> None:
        """Writes this rank's files to a staging folder. The root commits that once all ranks have reported."""
        name = files.step_name(step)
        rank = self._site.rank
        staging = self._directory.staging(name, self._site_name)
        written = []
        failure = None
        try:
            if self._writer == rank:
                write_shard(
                    staging / f"rank-{rank}.json", files.stamp(self._attempt, step), self._tensor_shards, states
                )
                written.append(f"rank-{rank}.json")
            for file, content in extra_files.items():
                disk.write(staging / file, content, private=True)
        except Exception as error:  # The run decides what that means. Here, it would only end a thread.
            failure = f"rank {rank} could not write it: {error}"
        states.clear()
        self._failure = "a rank died during the save"
        with contextlib.suppress(RuntimeError):  # as gloo raises for a dead peer; the main thread will report it
            if rank == self._site.root:
                others = [receive_frame(self._savers, peer).fields for peer in range(1, len(self._site.ranks))]
                written += [file for other in others for file in other["written"]]
                self._failure = failure or next(filter(None, (other["failure"] for other in others)), None)
                self._failure = self._failure or self._commit(name, written)
                shutil.rmtree(staging, ignore_errors=True)
            else:
                send_frame(Frame("written", {"written": written, "failure": failure}), self._savers, peer=0)

    def _commit(self, name: str, written: list[str]) -> str | None:
        if set(written) - set(shard_files(self._directory.staging(name, self._site_name))):
            return f"the ranks of a site must share a folder for checkpoints, and not all see {self._directory.own}"
        try:
            self._directory.commit(name, self._site_name)
        except OSError as error:
            return str(error)
        return None

    def _states(self) -> dict[str, State]:
        return {
            name: {WEIGHT: self.reference.trained(name), **self._optimizer.state(self._params[name].master)}
            for name in self._tensor_shards
        }

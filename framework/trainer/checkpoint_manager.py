"""The leader's side of checkpoints."""

import contextlib
import hashlib
import json
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from framework.checkpoints import files
from framework.checkpoints.changes import same_optimizer, same_optimizer_options, same_validation
from framework.checkpoints.directory import remove_checkpoint
from framework.checkpoints.files import CorruptCheckpoint, UnreadableCheckpoint
from framework.checkpoints.metadata import MODEL, CheckpointMetadata
from framework.errors import HorseshoeError, StorageError, UserError
from framework.protocol import commands
from framework.runs.monitor import Mode, Monitor
from framework.system import disk
from framework.system.terminal import print_warning
from framework.trainer.cloud_copy import check_room, checkpoints_that_move, fetch_cloud_copy, take_from_cloud
from framework.trainer.command_client import CommandClient
from framework.trainer.job import Job
from framework.trainer.recovery import choose_checkpoint, verify
from framework.trainer.retention import Retention, SavedStep


class CheckpointManager:
    """Starts the saves and loads of all ranks, learns how they went, and prunes old checkpoints."""

    def __init__(self, job: Job, client: CommandClient) -> None:
        self._job = job
        self._client = client
        self._site = job.ranks.placement.grid.site(0)
        self._directory = job.resume.folders[self._site]
        self._attempt = secrets.token_hex(4)
        self._retention = Retention(monitor=Monitor.of_config(job.config))
        self._copies_cloud = False
        self._takes_from_cloud = job.settings.link.site == "edge" and not job.settings.link.leave_shards
        self.saves_best = False
        """Whether a callback saves each step that would be the best."""
        self._pending: tuple[int, SavedStep] | None = None
        self._inherited: dict[int, CheckpointMetadata] = {}
        """The comparable checkpoints of the run that this one has resumed from, until it has one of its own."""
        self._failure: str | None = None
        self._is_failing = False
        # The emergency checkpoints that a restart may need: the one that this attempt came from, and its last two.
        self._origin: list[str] = []
        self._emergency_saves: list[str] = []

    def retain(
        self, newest: int | None, best: bool, copy_cloud: bool, monitor: str = "val/loss", mode: Mode = "auto"
    ) -> None:
        """Sets by which metric a checkpoint is the best, and which are kept: without a count of the `newest`, all."""
        self._retention = Retention(newest, best, Monitor.of(monitor, mode), self._retention.saved)
        self._copies_cloud = copy_cloud and self._site == "edge"
        self._write_index()

    @property
    def monitor(self) -> Monitor:
        return self._retention.monitor

    def check_directories(self) -> None:
        """Raises `UserError` if a rank could not save, so that a run learns it at its start and not at its end."""
        faults = self._client.ask(commands.CheckWritable())
        self._remove([], None)
        for site, fault in faults:
            key = "cloud_checkpoint_dir" if site == "cloud" else "checkpoint_dir"
            raise UserError(
                f"No checkpoint could be saved: {fault}. Set trainer.{key} to a folder that all ranks of the site "
                "can write to, or leave checkpoint out of callbacks."
            )

    def check_room(self) -> None:
        """Raises `UserError` if the edge has no room for the checkpoints that would move to it at the end."""
        if self._takes_from_cloud:
            count = checkpoints_that_move(self._retention.newest, self._retention.keeps_best, self._job.total_steps)
            check_room(self._job.ranks, self._directory, count)

    def take_from_cloud(self) -> None:
        """At the end of a job, moves the shards of a separately started cloud to the edge."""
        if self._takes_from_cloud:
            take_from_cloud(self._client, self._job.ranks, self._directory, has_trained=self._job.total_steps > 0)

    def restore(self) -> CheckpointMetadata | None:
        """Has all ranks load the newest checkpoint that is whole on both sites, or else the initial weights."""
        chosen = choose_checkpoint(self._job, self._client, self._attempt)
        self._origin = [chosen.name] if chosen and files.is_emergency(chosen.name) else []
        # Only a run that does not train may have another optimizer, which could make nothing of the old one's state.
        optimizer_state: Literal["load", "adapt", "drop"] = "drop"
        if chosen and same_optimizer(chosen.content["config"], self._job.stored_config):
            is_same = same_optimizer_options(chosen.content["config"], self._job.stored_config)
            optimizer_state = "load" if is_same else "adapt"
        self._client.ask(commands.LoadWeights(chosen.step if chosen else 0, not chosen, optimizer_state))
        self._read_saved_steps()
        if chosen and not self._retention.saved:
            earlier = self._job.resume.earlier(self._site, chosen.step)
            self._inherited = {each.step: each for each in earlier if same_validation(each.content, self._job.terms)}
        self._remove([], self._origin or None)
        return chosen

    def load(self, step: int) -> None:
        """Gives the ranks the weights and the optimizer's state of one of this run's checkpoints."""
        self.poll(wait=True)
        if step not in self._retention.saved:
            raise UserError(
                f"Step {step!r} has no checkpoint. Those that have one are {sorted(self._retention.saved)}."
            )
        if fault := self.fault(step):
            raise UserError(f"Step {step} cannot be loaded: {fault}.")
        self._client.ask(commands.LoadWeights(step, initial=False, optimizer_state="adapt"))

    def save(self, state: Mapping[str, Any], in_background: bool) -> None:
        """Saves this step, unless it is saved. In the background a failure warns, and else `finish` raises."""
        self.poll(wait=True)
        if (step := state["step"]) in self._retention.saved:
            return
        extra_files = {f"{MODEL}/{name}": content for name, content in self._job.model_files.items()}
        extra_files[files.TRAINER] = self._metadata(state, extra_files)
        self._client.leader.worker.checkpointer.extra_files = extra_files
        self._client.tell(commands.SaveCheckpoint(step, in_background))
        self._pending = step, SavedStep(dict(state["metrics"]), self.monitor)
        if not in_background:
            self._failure = self._wait_for_save()

    def poll(self, wait: bool = False) -> None:
        """Completes a background save if its files are written, or with `wait` once they are."""
        if not self._pending or (not wait and self._save_status().in_progress):
            return
        if failure := self._wait_for_save():
            if not self._is_failing:
                print_warning(f"{failure} Training continues, and tries again at each save.")
            self._is_failing = True

    def prepare_emergency_save(self, state: Mapping[str, Any]) -> None:
        """Writes the trainer's state for an emergency checkpoint now, since the leader may be the one that dies.

        The callbacks have yet to see this step, so that it counts even if they never get through it.
        """
        name = files.emergency_name(self._attempt, state["step"])
        self._emergency_saves.append(name)
        with contextlib.suppress(OSError):  # On a full disk, the ranks could not write their shards either.
            disk.write(
                self._directory.site_folder(name, self._site) / files.TRAINER, self._metadata(state, {}), private=True
            )
        if len(self._emergency_saves) > 2:
            remove_checkpoint(self._directory.own / self._emergency_saves.pop(0))

    def finish(self) -> None:
        """Waits for the last save, and raises if one that was not in the background has failed."""
        self.poll(wait=True)
        if self._failure:
            raise StorageError(f"{self._failure} Make room, and resume.")

    def take_failure(self) -> str | None:
        """Why the last save that was not in the background has failed, if it has. `finish` then does not raise."""
        failure = self._failure
        self._failure = None
        return failure

    def has(self, step: int) -> bool:
        return step in self._retention.saved

    def close(self) -> None:
        """Removes the emergency checkpoints of a run that has ended well. A run that only evaluates keeps them."""
        self._remove([], emergency_to_keep=[] if self._job.total_steps else None)

    def would_be_best(self, metrics: Mapping[str, float]) -> bool:
        """Whether the monitored metric in `metrics` is better than that of every checkpoint."""
        return self._retention.would_be_best(metrics, *([self._pending[1].metrics] if self._pending else []))

    def newest(self) -> Path | None:
        return self._path(max(self._retention.saved)) if self._retention.saved else None

    def best_step(self) -> int | None:
        """The step of the best checkpoint, once any save that is under way has ended."""
        self.poll(wait=True)
        return self._best_of_all()

    def metrics(self, step: int) -> Mapping[str, float]:
        """Those that the checkpoint of a step holds."""
        saved = self._retention.saved
        return saved[step].metrics if step in saved else self._inherited[step].content["state"]["metrics"]

    def fault(self, step: int) -> Exception | None:
        """Has the ranks verify the checkpoint of a step, from which they then read. Returns what is wrong with it."""
        try:
            metadata = self._inherited.get(step) or CheckpointMetadata.read(self._path(step))
            return verify(self._job, self._client, metadata)
        except (CorruptCheckpoint, UnreadableCheckpoint) as error:
            return error

    def _best_of_all(self) -> int | None:
        steps = [step for step in (*self._inherited, self._retention.best()) if step is not None]
        return self.monitor.best_step({step: self.metrics(step) for step in steps})

    def _path(self, step: int) -> Path:
        return self._directory.own / files.step_name(step)

    def _read_saved_steps(self) -> None:
        """Learns which checkpoints the run has, and writes their index anew. An unreadable one is never pruned."""
        for path in self._directory.own.glob("step-*"):
            with contextlib.suppress(CorruptCheckpoint, UnreadableCheckpoint):
                kept = CheckpointMetadata.read(path)
                content = kept.content
                other = None if same_validation(content, self._job.terms) else str(content.get("validation"))
                self._retention.saved[kept.step] = SavedStep(content["state"]["metrics"], kept.monitor, other)
        self._write_index()

    def _wait_for_save(self) -> str | None:
        """Waits for the save that is under way. Earlier checkpoints go only once it is whole on both sites."""
        assert self._pending is not None
        step, saved = self._pending
        self._pending = None
        timeout_s = self._job.settings.trainer.timeout_s
        deadline = self._client.uptime() + timeout_s
        while (status := self._save_status()).in_progress:
            if self._client.uptime() > deadline:
                raise HorseshoeError(
                    f"The checkpoint of step {step} is still not written after {timeout_s:g} s. If the disk is merely "
                    "slow, raise trainer.timeout_s."
                )
            time.sleep(0.02)
        if status.failure:
            self._remove([files.step_name(step)], None)  # One site may have its half.
            return f"The checkpoint of step {step} was not saved: {status.failure}. Earlier ones are intact."
        if self._is_failing:
            print_warning(f"The checkpoint of step {step} is saved.", "Recovered")
        self._retention.saved[step] = saved
        self._origin = []
        self._is_failing = False
        self._adopt_the_best()
        if self._copies_cloud and not self._has_cloud_copy(step):
            self._copy_cloud(files.step_name(step))
        self._prune()
        return None

    def _adopt_the_best(self) -> None:
        """Takes over the best of the inherited checkpoints, if this run has none that is better.

        That waits for its first own save, since a run with a checkpoint resumes from no other run's.
        """
        step = self._best_of_all()
        inherited = self._inherited
        self._inherited = {}
        if step is None or step in self._retention.saved or not self._retention.keeps_best:
            return
        best = inherited[step]
        faults = [fault.reason for fault in self._client.ask(commands.AdoptCheckpoint(best.name))]
        try:
            if not faults:
                content = {key: value for key, value in best.content.items() if key != "checksum"} | self._home()
                disk.write(self._path(step) / best.folder.name / files.TRAINER, files.seal(content), private=True)
                self._retention.saved[step] = SavedStep(best.content["state"]["metrics"], best.monitor)
        except OSError as error:
            faults.append(str(error))
        if faults:
            self._remove([best.name], None)
            print_warning(f"The best checkpoint, {best.folder.parent}, could not be copied into this run: {faults[0]}")

    def _save_status(self) -> commands.SaveStatus:
        sites = self._client.ask(commands.GetSaveStatus())
        failure = next((site.failure for site in sites if site.failure), None)
        return commands.SaveStatus(any(site.in_progress for site in sites), failure)

    def _remove(self, remove: list[str], emergency_to_keep: list[str] | None) -> None:
        self._client.ask(commands.PruneCheckpoints(remove, emergency_to_keep))

    def _has_cloud_copy(self, step: int) -> bool:
        return self._directory.site_folder(files.step_name(step), "cloud").exists()

    def _copy_cloud(self, name: str) -> None:
        try:
            fetch_cloud_copy(self._client, self._job.ranks, self._directory, name)
        except (OSError, CorruptCheckpoint, UnreadableCheckpoint) as error:
            print_warning(f"The edge could not keep a copy of the cloud's shards of {name}: {error}")

    def _prune(self) -> None:
        saved = self._retention.saved
        copied = list(filter(self._has_cloud_copy, sorted(saved))) if self._copies_cloud else []
        pruned = sorted(saved.keys() - self._retention.kept() - set(copied[-1:]))
        for step in pruned:
            del saved[step]
        self._write_index()
        self._remove(list(map(files.step_name, pruned)), self._emergency_saves)

    def _write_index(self) -> None:
        if saved := self._retention.saved:
            best = self._retention.best() if self._retention.keeps_best else None
            names = files.step_name(max(saved)), None if best is None else files.step_name(best)
            self._job.folder.write_checkpoints({"newest": names[0], "best": names[1], "folders": self._site_folders()})

    def _metadata(self, state: Mapping[str, Any], extra_files: Mapping[str, bytes]) -> bytes:
        """The content of the leader's file in a checkpoint."""
        for name, remembered in {"The clipping policy": state["clip"], **state["callbacks"]}.items():
            try:
                json.dumps(remembered, default=float)
            except (TypeError, ValueError) as error:
                raise UserError(f"{name}'s state_dict must be plain JSON: {error}") from None
        return files.seal(
            {
                "stamp": files.stamp(self._attempt, state["step"]),
                **self._home(),
                "files": {name: hashlib.sha256(content).hexdigest() for name, content in extra_files.items()},
                **self._job.terms,
                "monitor": list(self.monitor),
                "state": state,
            }
        )

    def _home(self) -> dict[str, Any]:
        """Which run a checkpoint belongs to."""
        job = self._job
        return {"run_id": job.identity.id, "run_folder": str(job.folder.path), "folders": self._site_folders()}

    def _site_folders(self) -> dict[str, str]:
        """The sites' checkpoint directories that lie outside the run folder. The others move with it."""
        sites = [self._site] if self._job.ranks.sites_are_separate else self._job.ranks.placement.grid.sites
        folders = {site: self._job.resume.folders[site].own for site in sites}
        return {site: str(own) for site, own in folders.items() if own != self._job.folder.checkpoint_root}

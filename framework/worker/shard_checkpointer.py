"""One rank's share of the commands that save and load."""

import contextlib
import functools
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from framework.checkpoints import files
from framework.checkpoints.directory import read_chunk, shard_files
from framework.checkpoints.files import Damaged
from framework.checkpoints.shard_files import WEIGHT, ShardReader, State, on_host, write_shard
from framework.checkpoints.snapshots import Snapshots
from framework.distributed.sharded_parameters import ShardedParameters
from framework.distributed.site import Site
from framework.link.frames import Frame, as_bytes, as_tensor, receive_frame, send_frame
from framework.model.hf.weights import initializer
from framework.model.ops.randomness import seed_default
from framework.optim.optimizer import OptimizerWrapper
from framework.protocol.job import RankJob
from framework.settings import CountOrZero
from framework.system import disk
from framework.system.devices import SideStream

_Attempt = Annotated[str, Field(pattern="^[0-9a-f]{1,32}$")]
"""Tells apart the files of each set of ranks that a run has had."""


class ShardCheckpointer:
    def __init__(self, job: RankJob, site: Site, params: ShardedParameters, optimizer: OptimizerWrapper) -> None:
        self._job, self._site, self._params, self._optimizer = job, site, params, optimizer
        grid = job.placement.grid
        self._site_name, block, position = grid.site(site.rank), grid.block(site.rank), grid.position(site.rank)
        self._folders = job.checkpoints[self._site_name]
        self._twin = block.rank(position.dp_rank % block.shards, position.tp_rank)
        """The rank of the first copy that holds what this one does. It writes for all."""
        owned = [name for name in params.trained if self._twin in job.placement.owners(name)]
        self._tensor_shards = {name: params[name].shard for name in owned}

        self._savers = site.host_group(site.ranks, patient=True)
        self._saving: threading.Thread | None = None
        self._failure: str | None = None
        self._checked: ShardReader | None = None
        self._snapshots, self._attempt = Snapshots(), ""
        self._emergency_stream = SideStream(site.device)
        self.extra_files: Mapping[str, bytes] = {}
        """The leader's own files for the next save."""

    def handlers(self, data: Mapping[str, Tensor]) -> dict[str, Callable[..., Frame | None]]:
        return {
            "open": self._open,
            "probe": self._probe,
            "check": self._check,
            "load": self._load,
            "save": self._save,
            "saved": self._saved,
            "tidy": self._tidy,
            "list": self._list,
            "fetch": self._fetch,
            "put": functools.partial(self._put, data),
        }

    @contextlib.contextmanager
    def updating(self, step: int) -> Iterator[None]:
        """Around each step's verdict."""
        if self._job.snapshots:
            yield
            self._snapshots.take(step, self._states())
        else:
            with self._snapshots.changing(step, self._states):
                yield
                self._emergency_stream.catch_up()

    def emergency_save(self) -> None:
        """Call from any thread, whatever the others are doing."""

        def file_of(step: int) -> Path:
            return (
                self._folders.part(files.emergency_name(self._attempt, step), self._site_name)
                / f"rank-{self._twin}.json"
            )

        def write(file: Path, step: int, states: dict[str, State]) -> None:
            write_shard(file, files.stamp(self._attempt, step), self._tensor_shards, states)

        with self._emergency_stream.current():
            self._snapshots.emergency_save(file_of, write)

    def _open(self, run_ids: Annotated[list[str], Field(min_length=1)], attempt: _Attempt) -> Frame:
        """A cloud of its own reports it if it has never heard of this run."""
        self._attempt, faults = attempt, []
        if self._job.settings.link.site == "cloud":
            self._folders = self._job.checkpoints["cloud"].of_run(run_ids)
            faults = [] if self._folders.others else [["cloud", f"it has no folder {self._folders.own}"]]
        return self._site.collect(faults)

    def _tidy(self, remove: list[str], emergency_saves: list[str] | None) -> Frame:
        if self._site.rank == self._site.root:
            self._folders.tidy(remove, emergency_saves)
        return Frame("report", {"rows": []})

    def _list(self, name: str) -> Frame:
        return Frame("report", {"rows": shard_files(self._folders.part(name, "cloud"))})

    def _probe(self) -> Frame:
        """Reports what would keep this rank from saving."""
        file, faults = self._folders.probe(f"{self._attempt}-{self._site_name}"), []
        try:
            if self._site.rank == self._site.root:
                disk.write(file, b"")
        except OSError as error:
            faults.append(f"rank {self._site.rank} cannot write to {self._folders.own}: {error.strerror}")
        self._site.barrier()
        if not faults and not file.exists() and (self._twin == self._site.rank or self._job.snapshots):
            faults.append(
                f"rank {self._site.rank} does not see the {self._folders.own} that rank {self._site.root} does"
            )
        return self._site.collect([[self._site_name, fault] for fault in faults])

    def _check(self, name: str, stamp: str) -> Frame:
        """Reports what keeps this rank from loading that checkpoint."""
        self._checked, faults = ShardReader(self._folders.searched(name), stamp), []
        try:
            for parameter, param in self._params.trained.items():
                self._checked.check(parameter, param.shard)
        except Damaged as error:
            faults.append([self._site_name, str(error)])
        return self._site.collect(faults)

    @torch.no_grad()
    def _load(self, step: int, initial: bool, with_optimizer: bool) -> Frame:
        """The initial weights, or the checkpoint that was checked last."""
        seed_default(self._site.device, self._job.settings.seed, step)
        if self._job.settings.link.site == "cloud":
            self._folders.own.mkdir(parents=True, exist_ok=True)
        from_source = initializer(self._job.source, self._job.weight_files, self._job.settings.seed)
        self._params.initialize(from_source, frozen_only=not initial)
        if not initial:
            assert self._checked is not None
            states = {}
            for name, param in self._params.trained.items():
                state = self._checked.read(name, param.shard, only=None if with_optimizer else WEIGHT)
                states[param.master] = state
                param.master.copy_(state.pop(WEIGHT))
            self._optimizer.load_state(states)
            self._params.copy_masters_to_model()
        return self._site.collect([])

    def _save(self, step: int, in_background: bool) -> None:
        """Has no reply. Unless it is `in_background`, no update may come until `saved` says so."""
        if self._saving:
            self._saving.join()
        states = self._states() if self._twin == self._site.rank else {}
        if in_background or self._site.device.type != "cpu":
            states = on_host(states, reuse={})
        self._saving = threading.Thread(target=self._write, args=(step, states, self.extra_files), daemon=True)
        self._saving.start()

    def _saved(self) -> Frame:
        """Whether the site is still saving, and else what went wrong."""
        busy = bool(self._saving and self._saving.is_alive())
        return Frame("report", {"rows": [[busy, None if busy else self._failure]]})

    def _write(self, step: int, states: dict[str, State], extra_files: Mapping[str, bytes]) -> None:
        name, rank = files.step_name(step), self._site.rank
        staging, written, failure = self._folders.staging(name, self._site_name), [], None
        try:
            if self._twin == rank:
                write_shard(
                    staging / f"rank-{rank}.json", files.stamp(self._attempt, step), self._tensor_shards, states
                )
                written.append(f"rank-{rank}.json")
            for file, content in extra_files.items():
                disk.write(staging / file, content)
        except Exception as error:  # The run decides what that means. Here, it would only end a thread.
            failure = f"rank {rank} could not write it: {error}"
        states.clear()
        self._failure = "a rank has gone"
        with contextlib.suppress(RuntimeError):  # gloo's word for that, which the main thread will report
            if rank == self._site.root:
                others = [receive_frame(self._savers, peer).fields for peer in range(1, len(self._site.ranks))]
                written += [file for other in others for file in other["written"]]
                self._failure = failure or next(filter(None, (other["failure"] for other in others)), None)
                self._failure = self._failure or self._commit(name, written)
                shutil.rmtree(staging, ignore_errors=True)
            else:
                send_frame(Frame("written", {"written": written, "failure": failure}), self._savers, peer=0)

    def _commit(self, name: str, written: list[str]) -> str | None:
        if set(written) - set(shard_files(self._folders.staging(name, self._site_name))):
            return f"the ranks of a site must share a folder for checkpoints, and not all see {self._folders.own}"
        try:
            self._folders.commit(name, self._site_name)
        except OSError as error:
            return str(error)
        return None

    def _fetch(self, name: str, file: str, number: CountOrZero) -> Frame | None:
        """A chunk of the cloud's part, for the edge's copy."""
        if self._site.rank != self._site.root:
            return None
        return Frame("chunk", {}, {"bytes": as_tensor(read_chunk(self._folders.part(name, "cloud"), file, number))})

    def _put(self, data: Mapping[str, Tensor], name: str, file: str | None, number: CountOrZero) -> Frame:
        """A chunk from the edge's copy or, without a `file`, the end of it."""
        if self._site.rank == self._site.root and file is None:
            self._folders.commit(name, "cloud")
        elif self._site.rank == self._site.root and file:
            self._folders.write_chunk(name, "cloud", file, number, as_bytes(data))
        return Frame("report", {"rows": []})

    def _states(self) -> dict[str, State]:
        masters = {name: self._params[name].master for name in self._tensor_shards}
        return {name: {WEIGHT: master.detach(), **self._optimizer.state(master)} for name, master in masters.items()}

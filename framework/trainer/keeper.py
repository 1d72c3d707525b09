"""The leader's side of checkpoints: it starts saves, learns how they went, and picks the one to go on from."""

import contextlib
import hashlib
import math
import secrets
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.checkpoints import files
from framework.checkpoints.files import Damaged
from framework.checkpoints.resume import Record, checkpoints_in
from framework.errors import HorseshoeError, UserError
from framework.terminal import complain, short_path
from framework.trainer.engine import Engine
from framework.trainer.job import Job


class Keeper:
    def __init__(self, job: Job, engine: Engine) -> None:
        self._job, self._engine, self._site = job, engine, job.ranks.placement.grid.site(0)
        self._folders, self._attempt = job.resume.folders[self._site], secrets.token_hex(4)
        self.retain(newest=None, best=True, copy_cloud=False)
        self.losses: dict[int, float | None] = {}
        """The validation loss of each step that has a checkpoint."""
        self._pending: tuple[int, float | None] | None = None
        # The rescues that a restart may need: the one that this attempt came from, and its last two steps.
        self._origin: list[str] = []
        self._rescues: list[str] = []

    def retain(self, newest: int | None, best: bool, copy_cloud: bool) -> None:
        """Without a count of the `newest`, all are kept."""
        self._newest, self._keeps_best, self._copies_cloud = newest, best, copy_cloud and self._site == "edge"

    def restore(self) -> Record | None:
        """Has all ranks load the newest checkpoint that is whole on both sites, or else the initial weights."""
        chosen, faults = None, {}
        for path, record in self._job.resume.records(self._site):
            if isinstance(record, Damaged):
                faults[path] = record
            elif fault := self._fault(record):
                faults[path] = fault
            else:
                chosen = record
                break
        damaged = {path: fault for path, fault in faults.items() if path.name.startswith("step")}
        if chosen is None and (self._job.resume.required or self._job.folder.checkpoints()):
            reasons = "".join(f"\n  {path.name}: {fault}" for path, fault in damaged.items())
            raise UserError(f"There is no whole checkpoint to go on from.{reasons}")
        for path, fault in damaged.items():
            complain(f"The checkpoint {short_path(path)} is passed over: {fault}.", "Warning")
            if path.parent == self._folders.own:
                path.rename(path.with_name(f"damaged-{self._attempt}-{path.name}"))
        reached = max((row["step"] for row in self._job.folder.metrics()), default=0)
        is_rescue = chosen is not None and chosen.name.startswith("rescue")
        if self._job.settings.parallelism.elastic and not is_rescue and reached > (chosen.step if chosen else 0):
            back = f"the checkpoint of step {chosen.step}" if chosen else "the start, for want of a checkpoint"
            complain(f"No whole copy of the state survived, so the run falls back to {back}.", "Warning")

        self._engine.load(self._attempt, initial=chosen is None)
        for path in checkpoints_in(self._folders.own):
            with contextlib.suppress(Damaged):
                if path.name.startswith("step"):
                    kept = Record.read(path)
                    self.losses[kept.step] = _loss(kept.content["state"]["metrics"])
        self._origin = [chosen.name] if chosen and is_rescue else []
        self._engine.tidy([*(path.name for path in self._folders.own.glob("step-*")), *self._origin])
        return chosen

    def save(self, state: Mapping[str, Any], in_background: bool) -> None:
        """If it is not `in_background`, a failure raises. Otherwise it is a warning, and the run goes on."""
        self.look(wait=True)
        if (step := state["step"]) in self.losses:
            return
        enclosures = {f"model/{name}": content for name, content in self._job.model_files.items()}
        self._engine.save(step, enclosures | {files.TRAINER: self._record(state, enclosures)}, in_background)
        self._pending = step, _loss(state["metrics"])
        if not in_background and (failure := self._settle()):
            raise HorseshoeError(failure)

    def look(self, wait: bool = False) -> None:
        """At a save that is under way."""
        if self._pending and (wait or not self._engine.saved()[0]) and (failure := self._settle()):
            complain(failure, "Warning")

    def note(self, state: Mapping[str, Any]) -> None:
        """Writes the leader's part of a rescue now, since the leader may be the one that dies."""
        self._rescues.append(name := files.rescue_name(self._attempt, state["step"]))
        files.write(self._folders.part(name, self._site) / files.TRAINER, self._record(state, {}))
        if len(self._rescues) > 2:
            shutil.rmtree(self._folders.own / self._rescues.pop(0), ignore_errors=True)

    def close(self) -> None:
        """Call when the run has ended well."""
        self.look(wait=True)
        self._rescues, self._origin = [], []
        self._prune()

    def would_be_best(self, metrics: Mapping[str, float]) -> bool:
        rivals = [*self.losses.values(), self._pending[1] if self._pending else None]
        return (loss := _loss(metrics)) is not None and all(rival is None or loss < rival for rival in rivals)

    def newest(self) -> Path | None:
        return self._folders.own / files.step_name(max(self.losses)) if self.losses else None

    def _best(self) -> int | None:
        return min(((loss, step) for step, loss in self.losses.items() if loss is not None), default=(0, None))[1]

    def _settle(self) -> str | None:
        """Waits for the save that is under way. Earlier checkpoints go only once it is whole on both sites."""
        assert self._pending is not None
        while (outcome := self._engine.saved())[0]:
            time.sleep(0.02)
        (step, loss), self._pending = self._pending, None
        if outcome[1] is None:
            self.losses[step], self._origin = loss, []
            if self._copies_cloud and not self._folders.part(files.step_name(step), "cloud").exists():
                self._copy_cloud(files.step_name(step))
        self._prune()
        return outcome[1] and f"The checkpoint of step {step} was not saved: {outcome[1]}. Earlier ones are unharmed."

    def _copy_cloud(self, name: str) -> None:
        try:
            for file, number, chunk in self._engine.cloud_part(name):
                self._folders.write_chunk(name, "cloud", file, number, chunk)
            self._folders.commit(name, "cloud")
        except OSError as error:
            complain(f"The edge could not keep a copy of the cloud's part of {name}: {error}", "Warning")

    def _prune(self) -> None:
        newest = sorted(self.losses)[-(self._newest or len(self.losses)) :]
        kept = {*newest, self._best() if self._keeps_best else None}
        self.losses = {step: loss for step, loss in self.losses.items() if step in kept}
        if self.losses:
            best = self._best()
            names = {"newest": files.step_name(newest[-1]), "best": None if best is None else files.step_name(best)}
            with contextlib.suppress(OSError):  # A full disk has been reported already.
                self._job.folder.write_checkpoints({**names, "folders": self._site_folders()})
        self._engine.tidy([*map(files.step_name, self.losses), *self._origin, *self._rescues])

    def _fault(self, record: Record) -> Damaged | None:
        """If only the cloud's part is wanting and the edge has a copy, the cloud gets that back."""
        faults, copy = self._engine.check(record.name, record.content["stamp"]), record.folder.parent / "cloud"
        apart = record.folder.parent not in self._job.resume.folders["cloud"].searched(record.name)
        if {site for site, _ in faults} == {"cloud"} and apart and copy.is_dir():
            self._engine.restore_cloud_part(record.name, copy)
            faults = self._engine.check(record.name, record.content["stamp"])
        return Damaged(faults[0][1]) if faults else None

    def _record(self, state: Mapping[str, Any], enclosures: Mapping[str, bytes]) -> bytes:
        return files.seal(
            {
                "stamp": f"{self._attempt}-{state['step']}",
                "run_id": self._job.identity.id,
                "run_folder": str(self._job.folder.path),
                "folders": self._site_folders(),
                "files": {name: hashlib.sha256(content).hexdigest() for name, content in enclosures.items()},
                **self._job.terms,
                "state": state,
            }
        )

    def _site_folders(self) -> dict[str, str]:
        return {site: str(self._job.resume.folders[site].own) for site in self._job.ranks.placement.grid.sites}


def _loss(metrics: Mapping[str, float]) -> float | None:
    loss = metrics.get("val/loss")
    return loss if loss is not None and math.isfinite(loss) else None

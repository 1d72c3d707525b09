"""The run folder: the files that every run writes, whatever its callbacks."""

import fcntl
import json
import math
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import IO, Any

import yaml

from framework.config.references import comparable
from framework.errors import StorageError, UserError
from framework.runs import schemas
from framework.runs.metrics import cap_of, figures
from framework.runs.migration import upgraded, upgraded_run
from framework.system import backlog, disk
from framework.system.terminal import print_warning_once, short_path

FORMAT = 1
SAMPLES = "samples.json"
_RUN = "run.json"
_CONFIG = "config.yaml"
_METRICS = "metrics.jsonl"
_SUPERSEDED = "metrics.superseded.jsonl"
WRITTEN = (
    *(_RUN, _CONFIG, _METRICS, _SUPERSEDED, "config.superseded.yaml", "ranks.json", "summary.json"),
    *("tensor_norms.jsonl", "reference.safetensors", SAMPLES, "scores.jsonl", "report.html", "timeline.json"),
    *("timeline.png", "checkpoints.json", "checkpoints/step-*", "checkpoints/rescue-*", "hf/[!.]*", "adapter/[!.]*"),
)
"""Patterns of all that a run may overwrite or delete. A new run refuses a folder that has any of it."""


class DamagedFile(UserError):
    """A file of a run folder does not hold what it should."""


@dataclass(frozen=True)
class Identity:
    """A run's name, id and origin, as run.json stores them and as W&B and the reports show them."""

    name: str
    sweep: str | None = None
    overrides: list[str] = field(default_factory=list)
    choices: dict[str, str] = field(default_factory=dict)
    """The option of each group of components, such as `adaptive` for `optimizer/clip`."""
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    resumes: str | None = None
    """The other run's folder, or its checkpoint, from which this run resumed."""


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes a run's config, metrics, summary and index of checkpoints.

    Once the folder is claimed, writes go through the `backlog`, and do not raise. What is read is validated.
    """

    path: Path

    @property
    def has_run(self) -> bool:
        """An empty run.json is only the lock of a start that got no further, unless the folder has results."""
        results = self.path / _METRICS, self.path / "checkpoints.json"
        return bool(self._read(_RUN)) or (any(map(Path.exists, results)) and (self.path / _CONFIG).exists())

    @property
    def checkpoint_root(self) -> Path:
        """The run's checkpoint directory, unless the settings name another."""
        return self.path / "checkpoints"

    @contextmanager
    def claimed(
        self,
        identity: Identity,
        config: Mapping[str, Any],
        start: schemas.Start | None = None,
        again: bool = False,
        private: bool = True,
    ) -> Iterator[None]:
        """Locks the folder for one run, and records how it starts. A run that resumes in place claims it `again`.

        The settings must stay `private` if they may hold text from the data.
        """
        if not self.has_run:
            self.check_unused()
        with ExitStack() as locks:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                _lock(locks.enter_context((self.path / _RUN).open("a")))
                if self.has_run and not again:
                    raise self.taken()
                self._write_start(identity, config, start, private)
                _lock(locks.enter_context((self.path / _RUN).open("a")))  # It is a new file now.
            except BlockingIOError:
                raise self._busy() from None
            except OSError as error:
                with suppress(OSError):
                    for name in () if self.has_run else (_RUN, _CONFIG):
                        (self.path / name).unlink()
                raise UserError(
                    f"The run folder {self.path} cannot be written: {error}. Fix that, or set hydra.run.dir."
                ) from None
            yield

    def _write_start(
        self, identity: Identity, config: Mapping[str, Any], start: schemas.Start | None, private: bool
    ) -> None:
        earlier = self._read(_CONFIG)
        if earlier and self.has_run and not self.has_config(config, start):
            superseded = b"---\n".join([self._read("config.superseded.yaml") or b"", earlier])
            disk.write(self.path / "config.superseded.yaml", superseded, private=True)
        settings = yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
        disk.write(self.path / _CONFIG, settings.encode(), private)
        starts = self.starts()
        if start and start not in starts[-1:]:
            starts.append(start)
        disk.write(self.path / _RUN, _json({"format": FORMAT, **vars(identity), "starts": starts}, indent=2), private)

    def check_unused(self) -> None:
        """Refuses a folder in which a new run would overwrite something."""
        is_abandoned = self._read(_RUN) == b""  # A start that got no further may have left its config too.
        patterns = [pattern for pattern in WRITTEN if not (is_abandoned and pattern in (_RUN, _CONFIG))]
        if found := [str(path.relative_to(self.path)) for pattern in patterns for path in self.path.glob(pattern)]:
            raise UserError(
                f"{self.path} holds no run of Horseshoe's, but has {', '.join(found[:3])}, which a run would "
                "overwrite. Choose another hydra.run.dir."
            )

    @property
    def has_own_config(self) -> bool:
        """Whether its config.yaml is one that Horseshoe has written."""
        with suppress(DamagedFile):
            return self.config().keys() >= {"trainer", "parallelism", "link"}
        return False

    def check_idle(self) -> None:
        try:
            with suppress(FileNotFoundError), (self.path / _RUN).open() as file:
                _lock(file)
        except BlockingIOError:
            raise self._busy() from None

    def _busy(self) -> UserError:
        return UserError(f"The run in {self.path} is still running. Stop it first.")

    def taken(self) -> UserError:
        return UserError(
            f"{self.path} already holds a run. Set trainer.resume=auto to resume it, or choose another hydra.run.dir."
        )

    def identity(self) -> Identity:
        if (version := self._load(_RUN, schemas.Versioned)["format"]) > FORMAT:
            raise UserError(f"{self.path} is of format {version}, from a newer Horseshoe than this one.")
        run = upgraded_run(self._load(_RUN, schemas.Run), self.path)
        return Identity(**{each.name: run[each.name] for each in fields(Identity)})

    def starts(self) -> list[schemas.Start]:
        """The software and the inputs that the run has been started with, oldest first."""
        with suppress(DamagedFile):
            return upgraded_run(self._load(_RUN, schemas.Run), self.path)["starts"]
        return []

    def revisions(self) -> dict[str, str]:
        """The Hub revisions of the last start."""
        starts = self.starts()
        return starts[-1]["revisions"] if starts else {}

    def config(self) -> dict[str, Any]:
        """The settings of the last start, with today's keys, and with references for what the environment gave."""
        return upgraded(self._load(_CONFIG, dict[str, Any], yaml.safe_load))

    def configs(self) -> Iterator[dict[str, Any]]:
        """The settings of the last start, and then those that it has superseded, newest first."""
        yield self.config()
        earlier = self._load(
            "config.superseded.yaml", list[dict[str, Any]], lambda text: list(yaml.safe_load_all(text))
        )
        yield from map(upgraded, reversed(earlier))

    def has_config(self, config: Mapping[str, Any], start: schemas.Start | None) -> bool:
        """Whether a `start` with this config has the settings of the last one."""
        starts = self.starts()
        stored_digests = starts[-1]["environment"] if starts else {}
        with suppress(DamagedFile):
            stored, given = comparable(self.config(), stored_digests, config, start["environment"] if start else {})
            return stored == given
        return False

    def write_ranks(self, ranks: Sequence[Mapping[str, Any]]) -> None:
        backlog.write(self.path / "ranks.json", _json(ranks, indent=2))

    def append_metrics(self, metrics: Mapping[str, float]) -> None:
        backlog.append(self.path / _METRICS, _json(metrics))

    def metrics(self) -> list[dict[str, Any]]:
        """Reads the undamaged rows of metrics.jsonl. A number that was not finite is `None`."""
        return self._rows(_METRICS)

    def furthest_step(self, ever: bool = False) -> int:
        """Returns the highest logged step, or -1. `ever` also counts the steps that a resumed run rolled back."""
        rows = self.metrics() + (self._rows(_SUPERSEDED) if ever else [])
        return max((row["step"] for row in rows), default=-1)

    def rewind(self, step: int, past: "RunFolder") -> None:
        """Replaces the metrics by those of `past` before `step`. Rows of steps to be repeated are set aside."""
        rows = [row for row in past.metrics() if row["step"] < step]
        if later := [row for row in self.metrics() if row["step"] > step or not step]:
            backlog.append(self.path / _SUPERSEDED, b"".join(map(_json, later)))
        if rows or self._read(_METRICS):
            backlog.write(self.path / _METRICS, b"".join(map(_json, rows)))

    def delete_metrics(self) -> None:
        for name in _METRICS, _SUPERSEDED:
            backlog.remove(self.path / name)

    def write_checkpoints(self, index: schemas.CheckpointIndex) -> None:
        backlog.write(self.path / "checkpoints.json", _json(index, indent=2))

    def checkpoints(self) -> dict[str, Any]:
        """Reads the index of checkpoints, which is empty until one has been complete on all sites."""
        return self._load_optional("checkpoints.json", schemas.CheckpointIndex, missing={}, damaged={"folders": {}})

    def samples(self) -> list[dict[str, str | None]]:
        return self._load_optional(SAMPLES, list[dict[str, str | None]], missing=[], damaged=[])

    def forget_summary(self) -> None:
        backlog.remove(self.path / "summary.json")

    def write_summary(
        self,
        status: str,
        reason: str | None,
        data: Mapping[str, Any] | None,
        exports: schemas.Exports | None = None,
        exported_step: int | None = None,
    ) -> dict[str, Any]:
        cap = None
        with suppress(DamagedFile):
            cap = cap_of(self.config())
        summary = {"status": status, "reason": reason, **figures(self.metrics(), cap), "data": data, "exports": exports}
        summary["exported_step"] = exported_step
        is_private = status == "failed"  # The reason may quote a sample.
        backlog.write(self.path / "summary.json", _json(summary, indent=2), is_private)
        return summary

    def remove_exports(self) -> None:
        """Deletes the files that the summary lists as exported, unless someone has changed or linked any since."""
        summary = self.summary() or {}
        summary_file = self.path / "summary.json"
        files = [self.path / name for name in summary.get("exports") or ()]
        with suppress(OSError):
            for file in files:
                is_own = file.resolve().is_relative_to(self.path.resolve())
                if not is_own or file.stat().st_mtime > summary_file.stat().st_mtime:
                    return
            disk.write(summary_file, _json(summary | {"exports": {}, "exported_step": None}, indent=2))
            for file in files:
                file.unlink()
            for folder in sorted({file.parent for file in files}, reverse=True):
                if not any(folder.iterdir()):
                    folder.rmdir()

    def summary(self) -> dict[str, Any] | None:
        return self._load_optional("summary.json", schemas.Summary, missing=None, damaged=None)

    def check_written(self) -> None:
        """Raises `StorageError` if the disk still refuses some of the run's files."""
        if failures := {file.name: error for file, error in backlog.flush().items() if file.parent == self.path}:
            reason = next(iter(failures.values())).strerror
            raise StorageError(f"{', '.join(failures)} in {self.path} could not be written: {reason}.")

    def _read(self, name: str) -> bytes | None:
        try:
            return backlog.read(self.path / name)
        except OSError as error:
            raise UserError(f"{self.path / name} cannot be read: {error.strerror}. Fix that and try again.") from None

    def _load(self, name: str, schema: Any, parse: Callable[[bytes], Any] = json.loads) -> Any:
        try:
            return schemas.validated(schema, parse(self._read(name) or b""))
        except (ValueError, yaml.YAMLError):
            raise DamagedFile(f"{short_path(self.path / name)} is damaged.") from None

    def _load_optional(self, name: str, schema: Any, missing: Any, damaged: Any) -> Any:
        """Reads a JSON file that a resumed run writes anew."""
        try:
            return missing if self._read(name) is None else self._load(name, schema)
        except DamagedFile as error:
            print_warning_once(f"{error} It is ignored.")
            return damaged

    def _rows(self, name: str) -> list[dict[str, Any]]:
        """Reads a JSONL file of metrics. A last line without its end may still be being written."""
        lines = (self._read(name) or b"").split(b"\n")[:-1]
        rows = []
        for line in lines:
            with suppress(ValueError):
                rows.append(schemas.metrics_row(json.loads(line)))
        if damaged := len(lines) - len(rows):
            print_warning_once(f"{short_path(self.path / name)} has {damaged} damaged lines, which are left out.")
        return rows


def _lock(file: IO[str]) -> None:
    """Locks `file` for as long as it is open. On a network file system without locks, it does nothing."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if isinstance(error, BlockingIOError):
            raise


def _json(content: Any, indent: int | None = None) -> bytes:
    return json.dumps(_finite(content), indent=indent, default=float).encode() + b"\n"


def _finite(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, by `None`."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""The run folder: the files that every run writes, whatever its callbacks."""

import fcntl
import json
import math
import secrets
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import yaml

from framework.errors import UserError
from framework.runs.metrics import figures
from framework.settings import same_settings
from framework.system import disk

FORMAT = 1
SAMPLES = "samples.json"
_SUPERSEDED = "metrics.superseded.jsonl"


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
    """Reads and writes a run's config, metrics, summary and index of checkpoints."""

    path: Path

    @property
    def has_run(self) -> bool:
        return (self.path / "run.json").exists()

    @property
    def checkpoint_root(self) -> Path:
        """The run's checkpoint directory, unless the settings name another."""
        return self.path / "checkpoints"

    @contextmanager
    def claimed(self, identity: Identity, config: Mapping[str, Any], again: bool = False) -> Iterator[None]:
        """Locks the folder for one run, and writes its config. A run that resumes in place claims it `again`."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context((self.path / "run.json").open("a" if again else "x"))
                _lock(file)
                if not again:
                    print(_json({"format": FORMAT, **vars(identity)}, indent=2), end="", file=file, flush=True)
                elif not self.has_config(config):
                    with (self.path / "config.superseded.yaml").open("ab") as earlier:
                        earlier.write(b"---\n" + (self.path / "config.yaml").read_bytes())
                self._replace("config.yaml", yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))
            except FileExistsError:
                raise self.taken() from None
            except BlockingIOError:
                raise self._busy() from None
            except OSError as error:
                raise UserError(f"The run folder {self.path} cannot be written: {error}. Set hydra.run.dir.") from None
            yield

    def check_idle(self) -> None:
        try:
            with (self.path / "run.json").open() as file:
                _lock(file)
        except BlockingIOError:
            raise self._busy() from None

    def _busy(self) -> UserError:
        return UserError(f"The run in {self.path} is still going. Stop it first.")

    def taken(self) -> UserError:
        return UserError(
            f"{self.path} already holds a run. Set trainer.resume=auto to resume it, or choose another hydra.run.dir."
        )

    def identity(self) -> Identity:
        fields = json.loads((self.path / "run.json").read_bytes())
        if fields["format"] > FORMAT:
            raise UserError(f"{self.path} is of format {fields['format']}, from a newer Horseshoe than this one.")
        return Identity(
            fields["name"], fields["sweep"], fields["overrides"], fields["choices"], fields["id"], fields["resumes"]
        )

    def config(self) -> dict[str, Any]:
        return yaml.safe_load((self.path / "config.yaml").read_bytes())

    def has_config(self, config: Mapping[str, Any]) -> bool:
        """Whether `config` is the stored config, apart from `trainer.resume`."""
        return same_settings(self.config(), config)

    def write_ranks(self, ranks: Sequence[Mapping[str, Any]]) -> None:
        self._replace("ranks.json", _json(ranks, indent=2))

    def append_metrics(self, metrics: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(_json(metrics))

    def metrics(self) -> list[dict[str, Any]]:
        """Reads the complete rows of metrics.jsonl. A number that was not finite is `None`."""
        return _lines(self.path / "metrics.jsonl")

    def furthest_step(self, ever: bool = False) -> int:
        """Returns the highest logged step, or -1. `ever` also counts the steps that a resumed run rolled back."""
        rows = self.metrics() + (_lines(self.path / _SUPERSEDED) if ever else [])
        return max((row["step"] for row in rows), default=-1)

    def rewind(self, step: int, past: "RunFolder") -> None:
        """Replaces the metrics by those of `past` before `step`. Rows of steps to be repeated are set aside."""
        rows, own = [row for row in past.metrics() if row["step"] < step], self.metrics()
        if later := [row for row in own if row["step"] > step or not step]:
            with (self.path / _SUPERSEDED).open("a") as file:
                file.writelines(map(_json, later))
        if rows or (self.path / "metrics.jsonl").exists():
            self._replace("metrics.jsonl", "".join(map(_json, rows)))

    def write_checkpoints(self, index: Mapping[str, Any]) -> None:
        self._replace("checkpoints.json", _json(index, indent=2))

    def checkpoints(self) -> dict[str, Any]:
        """Reads the index of checkpoints, which is empty until one has been complete on all sites."""
        return self._read_json("checkpoints.json", missing={})

    def samples(self) -> list[dict[str, str | None]]:
        return self._read_json(SAMPLES, missing=[])

    def forget_summary(self) -> None:
        (self.path / "summary.json").unlink(missing_ok=True)

    def write_summary(self, status: str, reason: str | None, data: Mapping[str, Any] | None) -> dict[str, Any]:
        summary = {"status": status, "reason": reason, **figures(self.metrics()), "data": data}
        self._replace("summary.json", _json(summary, indent=2))
        return summary

    def summary(self) -> dict[str, Any] | None:
        return self._read_json("summary.json", missing=None)

    def _read_json(self, name: str, missing: Any) -> Any:
        return json.loads(file.read_bytes()) if (file := self.path / name).exists() else missing

    def _replace(self, name: str, text: str) -> None:
        disk.write(self.path / name, text.encode())


def _lines(file: Path) -> list[dict[str, Any]]:
    """Reads a JSONL file, skipping the lines of zeros that a power cut can leave."""
    lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    return [json.loads(line) for line in lines if b"\0" not in line]


def _lock(file: IO[str]) -> None:
    """Locks `file` for as long as it is open. Some network file systems have no locks, and go without."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if isinstance(error, BlockingIOError):
            raise


def _json(content: Any, indent: int | None = None) -> str:
    return json.dumps(_finite(content), indent=indent, default=float) + "\n"


def _finite(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, by `None`."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def rank_entry(site: str, rank: int, pid: int) -> dict[str, str | int]:
    """Returns the entry in ranks.json of a rank on this machine."""
    return {"site": site, "rank": rank, "host": socket.gethostname(), "pid": pid}

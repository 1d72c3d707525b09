"""The files that every run leaves behind, whatever its callbacks."""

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
    """What a run is called in W&B and in reports."""

    name: str
    sweep: str | None = None
    overrides: list[str] = field(default_factory=list)
    choices: dict[str, str] = field(default_factory=dict)
    """The option of each group of components, such as `adaptive` for `optimizer/clip`."""
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    resumes: str | None = None
    """The other run's folder, or its checkpoint, that this run went on from."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def has_run(self) -> bool:
        return (self.path / "run.json").exists()

    @property
    def checkpoint_root(self) -> Path:
        """Where its checkpoints go, unless the settings name another folder."""
        return self.path / "checkpoints"

    @contextmanager
    def claimed(self, identity: Identity, config: Mapping[str, Any], again: bool = False) -> Iterator[None]:
        """Of two runs that want the same folder, only one gets it. A run that resumes in place claims it `again`."""
        with ExitStack() as holding:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                file = holding.enter_context((self.path / "run.json").open("a" if again else "x"))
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
            f"{self.path} already holds a run. Set trainer.resume=auto to go on, or choose another hydra.run.dir."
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
        """Whether these are its settings, however it was told to resume."""
        return same_settings(self.config(), config)

    def write_ranks(self, ranks: Sequence[Mapping[str, Any]]) -> None:
        self._replace("ranks.json", _json(ranks, indent=2))

    def append_metrics(self, metrics: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(_json(metrics))

    def metrics(self) -> list[dict[str, Any]]:
        """The whole lines so far. A number that was not finite is `None`."""
        return _lines(self.path / "metrics.jsonl")

    def furthest_step(self, ever: bool = False) -> int:
        """That has a line, or -1. `ever` also counts steps that a resumed run went back on."""
        rows = self.metrics() + (_lines(self.path / _SUPERSEDED) if ever else [])
        return max((row["step"] for row in rows), default=-1)

    def rewind(self, step: int, past: "RunFolder") -> None:
        """Makes the metrics those of `past` before `step`. Lines that are to be done again are set aside."""
        rows, own = [row for row in past.metrics() if row["step"] < step], self.metrics()
        if later := [row for row in own if row["step"] > step or not step]:
            with (self.path / _SUPERSEDED).open("a") as file:
                file.writelines(map(_json, later))
        if rows or (self.path / "metrics.jsonl").exists():
            self._replace("metrics.jsonl", "".join(map(_json, rows)))

    def write_checkpoints(self, index: Mapping[str, Any]) -> None:
        self._replace("checkpoints.json", _json(index, indent=2))

    def checkpoints(self) -> dict[str, Any]:
        """Empty until a checkpoint has been whole on all sites."""
        file = self.path / "checkpoints.json"
        return json.loads(file.read_bytes()) if file.exists() else {}

    def samples(self) -> list[dict[str, str | None]]:
        file = self.path / SAMPLES
        return json.loads(file.read_bytes()) if file.exists() else []

    def forget_summary(self) -> None:
        (self.path / "summary.json").unlink(missing_ok=True)

    def write_summary(self, status: str, reason: str | None, data: Mapping[str, Any] | None) -> dict[str, Any]:
        summary = {"status": status, "reason": reason, **figures(self.metrics()), "data": data}
        self._replace("summary.json", _json(summary, indent=2))
        return summary

    def summary(self) -> dict[str, Any] | None:
        file = self.path / "summary.json"
        return json.loads(file.read_bytes()) if file.exists() else None

    def _replace(self, name: str, text: str) -> None:
        disk.write(self.path / name, text.encode())


def _lines(file: Path) -> list[dict[str, Any]]:
    """A power cut can leave a line of zeros."""
    lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    return [json.loads(line) for line in lines if b"\0" not in line]


def _lock(file: IO[str]) -> None:
    """For as long as it is open. Some network file systems have no locks, and go without."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if isinstance(error, BlockingIOError):
            raise


def _json(content: Any, indent: int | None = None) -> str:
    return json.dumps(_finite(content), indent=indent, default=float) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def rank_entry(site: str, rank: int, pid: int) -> dict[str, str | int]:
    """Of a rank on this machine, for ranks.json."""
    return {"site": site, "rank": rank, "host": socket.gethostname(), "pid": pid}

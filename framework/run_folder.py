"""The files that every run leaves behind, whatever its callbacks."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from framework.errors import UserError

FORMAT = 1
EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 3}


@dataclass(frozen=True)
class Identity:
    """What a run is called in W&B and in reports."""

    name: str
    sweep: str | None = None
    overrides: list[str] = field(default_factory=list)
    choices: dict[str, str] = field(default_factory=dict)
    """The option of each group of components, such as `adaptive` for `optimizer/clip`."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def holds_a_run(self) -> bool:
        return (self.path / "run.json").exists()

    def claim(self, identity: Identity, config: Mapping[str, Any]) -> None:
        """Of two runs that want the same folder, only one gets it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with (self.path / "run.json").open("x") as file:
                file.write(_json({"format": FORMAT, **vars(identity)}, indent=2))
            (self.path / "config.yaml").write_text(
                yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True), "utf-8"
            )
        except FileExistsError:
            raise self.taken() from None
        except OSError as error:
            raise UserError(f"The run folder {self.path} cannot be written: {error}. Set hydra.run.dir.") from None

    def taken(self) -> UserError:
        return UserError(f"{self.path} already holds a run. Move it away, or choose another hydra.run.dir.")

    def identity(self) -> Identity:
        fields = json.loads((self.path / "run.json").read_bytes())
        if fields["format"] > FORMAT:
            raise UserError(f"{self.path} is of format {fields['format']}, from a newer Horseshoe than this one.")
        return Identity(fields["name"], fields["sweep"], fields["overrides"], fields["choices"])

    def config(self) -> dict[str, Any]:
        return yaml.safe_load((self.path / "config.yaml").read_bytes())

    def write_ranks(self, ranks: Sequence[Mapping[str, Any]]) -> None:
        self._replace("ranks.json", ranks)

    def append_metrics(self, metrics: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(_json(metrics))

    def metrics(self) -> list[dict[str, Any]]:
        """The whole lines so far. A number that was not finite is `None`."""
        file = self.path / "metrics.jsonl"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def write_summary(self, status: str, reason: str | None, data: Mapping[str, Any] | None) -> dict[str, Any]:
        summary = {"status": status, "reason": reason, **figures(self.metrics()), "data": data}
        self._replace("summary.json", summary)
        return summary

    def summary(self) -> dict[str, Any] | None:
        file = self.path / "summary.json"
        return json.loads(file.read_bytes()) if file.exists() else None

    def _replace(self, name: str, content: Any) -> None:
        """A reader sees the old file or the new one, and never a part."""
        partial = self.path / f"{name}.partial"
        partial.write_text(_json(content, indent=2))
        partial.replace(self.path / name)


def figures(metrics: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What a run's metrics come to."""
    steps = [row for row in metrics if "train/tokens" in row]
    speeds = [row["perf/tokens_per_second"] for row in steps]
    return {
        "steps": len(steps),
        "clipped_steps": sum(map(was_clipped, steps)),
        "dropped_steps": sum(map(was_dropped, steps)),
        "overflowed_steps": sum(row.get("precision/overflow", 0) for row in steps),
        "tokens_per_second": statistics.median(speeds) if speeds else None,
        "initial": {
            name: value for row in metrics if row["step"] == 0 for name, value in row.items() if name != "step"
        },
        "final": {name: value for row in metrics for name, value in row.items() if name != "step"},
    }


def was_clipped(row: Mapping[str, Any]) -> bool:
    return row.get("clip/clip_coef", 1) != 1


def was_dropped(row: Mapping[str, Any]) -> bool:
    """By the clipping policy, which never hears of an overflow of fp16."""
    return bool(row["clip/zero_grad_flag"] and not row.get("precision/overflow"))


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config by the keys that the command line uses."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def _json(content: Any, indent: int | None = None) -> str:
    return json.dumps(_finite(content), indent=indent, default=float) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value

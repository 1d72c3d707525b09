"""The results so far, one small file each, so that a check that is cut short loses none."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch


@dataclass(frozen=True)
class Results:
    folder: Path

    def get(self, *key: str) -> Any:
        file = self._file(key)
        return json.loads(file.read_text()) if file.exists() else None

    def put(self, *key: str, value: object) -> None:
        file = self._file(key)
        file.parent.mkdir(exist_ok=True)
        (draft := file.with_suffix(".draft")).write_text(json.dumps(value))
        draft.replace(file)

    def _file(self, key: tuple[str, ...]) -> Path:
        return self.folder / "results" / f"{'_'.join(key)}.json"


def used_gb() -> float:
    """What all processes take of the GPU. Torch keeps what it frees, so after a run this is its peak."""
    if not torch.cuda.is_available():
        return psutil.Process().memory_info().rss / 1e9
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 1e9

"""tensor_norms.jsonl: each logical tensor's gradient norm and clip coefficient, where the policy asks for them.

Its first line has the `names`. Each further line has a `step`, and `norms` and `clip_coefs` in the order of the names.
"""

import contextlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from framework.system import backlog

_FILE = "tensor_norms.jsonl"


class TensorStep(NamedTuple):
    norms: dict[str, float]
    clip_coefs: dict[str, float]


@dataclass
class TensorLog:
    """The log of one run folder. A resumed run that has other tensors gives their names again."""

    folder: Path
    _names: list[str] | None = None

    def append(self, step: int, norms: Mapping[str, float], clip_coefs: Mapping[str, float]) -> None:
        backlog.append(self.folder / _FILE, self._lines(step, norms, clip_coefs))

    def read(self) -> dict[int, TensorStep]:
        """The undamaged lines, by step."""
        steps = {}
        names = []
        for line in (backlog.read(self.folder / _FILE) or b"").splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                if "names" in row:
                    names = row["names"]
                    continue
                columns = (
                    [math.nan if value is None else float(value) for value in row[key]] for key in TensorStep._fields
                )
                steps[row["step"]] = TensorStep(*(dict(zip(names, column, strict=True)) for column in columns))
        return steps

    def rewind(self, step: int, past: "TensorLog") -> None:
        """Replaces the log by that of `past`, up to and including `step`."""
        earlier = past.read()
        if earlier or backlog.read(self.folder / _FILE):
            self._names = None
            kept = (self._lines(number, *row) for number, row in earlier.items() if number <= step)
            backlog.write(self.folder / _FILE, b"".join(kept))

    def _lines(self, step: int, norms: Mapping[str, float], clip_coefs: Mapping[str, float]) -> bytes:
        header = [] if self._names == list(norms) else [{"names": list(norms)}]
        self._names = list(norms)
        columns = {"norms": list(norms.values()), "clip_coefs": [clip_coefs.get(name, 1) for name in norms]}
        finite = {key: [value if math.isfinite(value) else None for value in each] for key, each in columns.items()}
        return "".join(f"{json.dumps(row, default=float)}\n" for row in (*header, {"step": step, **finite})).encode()

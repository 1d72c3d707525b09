"""What the JSON files of a run folder must hold. A file that holds anything else is damaged."""

import functools
from typing import Annotated, Any, Literal, NamedTuple, NotRequired

from pydantic import Field, TypeAdapter
from typing_extensions import TypedDict

Exports = dict[str, str | None]
"""The exported files, by their paths in the run folder. The weights have their SHA-256."""


class Start(TypedDict):
    """The software and the inputs with which a run was started."""

    versions: dict[str, str]
    git: dict[str, str]
    """The commits of Horseshoe's checkout and of the working folder, with `-dirty` if tracked files were changed."""
    revisions: dict[str, str]
    """The commit to which each `models/ID@REVISION` and `datasets/ID@REVISION` on the Hub resolved."""
    inputs: dict[str, str]
    """The fingerprints of the model's weights and of each split's samples."""
    scheduler_job: str | None
    environment: NotRequired[dict[str, str]]
    """A short hash of each setting that the environment gave, by its key."""
    options: NotRequired[dict[str, str]]
    """The shipped option that each section of the settings started from."""
    working_folder: NotRequired[str]


TEMPLATE_DATE = "template_date"
"""Kept among a run's revisions: like a commit, it is resolved at the first start and stays the same on a resume."""


def revision_key(kind: Literal["models", "datasets"], name: str | None, revision: str | None) -> str:
    return f"{kind}/{name}@{revision or 'main'}"


class Versioned(TypedDict):
    format: int


class Run(Versioned):
    """run.json"""

    name: str
    sweep: str | None
    overrides: list[str]
    choices: dict[str, str]
    id: Annotated[str, Field(pattern="^[0-9a-f]+$")]
    resumes: str | None
    starts: NotRequired[list[Start]]


class RankInfo(NamedTuple):
    """Where and how one rank runs: a row of ranks.json."""

    site: str
    rank: int
    host: str
    pid: int
    precision: str


class CheckpointIndex(TypedDict):
    """checkpoints.json"""

    newest: str
    best: str | None
    folders: dict[str, str]


class Summary(TypedDict):
    """summary.json"""

    status: Literal["finished", "stopped", "failed"]
    reason: str | None
    steps: int
    clipped_steps: int
    dropped_steps: int
    tokens_per_second: float | None
    initial: dict[str, Any]
    final: dict[str, Any]
    exports: NotRequired[Exports | None]


_OF_EVERY_STEP = frozenset({"train/tokens", "train/loss", "clip/zero_grad_flag", "perf/tokens_per_second"})
_adapter = functools.cache(TypeAdapter)


def validated(schema: Any, content: Any) -> Any:
    """Returns `content` as it is, further keys included, or raises `ValueError` if it does not fit `schema`."""
    _adapter(schema).validate_python(content, strict=True)
    return content


def metrics_row(row: Any) -> dict[str, Any]:
    """Returns a row of metrics.jsonl, or raises `ValueError` if it lacks what its readers rely on."""
    if not isinstance(row, dict) or not isinstance(row.get("step"), int):
        raise ValueError("It has no step.")
    needed = _OF_EVERY_STEP if "train/tokens" in row else {"perf/tokens_per_second"}  # A cloud knows no loss.
    if row.keys() & {"train/tokens", "clip/zero_grad_flag"} and not row.keys() >= needed:
        raise ValueError("It lacks some of a training step's metrics.")
    return row

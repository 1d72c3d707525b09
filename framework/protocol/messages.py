"""The base types of the leader's commands and of the workers' replies, and their encoding as frames."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, TypeVar, get_args

from pydantic import ConfigDict, InstanceOf, with_config
from torch import Tensor

from framework.errors import LinkError
from framework.link.frames import Frame, validated
from framework.protocol.job import Interruption

Row = TypeVar("Row")

_COMMANDS: dict[str, type["Command"]] = {}


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Command:
    """An instruction from the leader that has no reply. Its fields travel as JSON, and are validated on arrival."""

    kind: ClassVar[str]
    """Its name in a frame."""
    root_only: ClassVar[bool]
    """Whether each site's root executes it alone, and tells no other rank."""
    tensors: Mapping[str, InstanceOf[Tensor]] = field(default_factory=dict, kw_only=True)

    def __init_subclass__(cls, kind: str | None = None, root_only: bool = False) -> None:
        super().__init_subclass__()
        if kind:
            cls.kind = kind
            cls.root_only = root_only
            _COMMANDS[kind] = cls

    def to_frame(self) -> Frame:
        return Frame(self.kind, {key: value for key, value in vars(self).items() if key != "tensors"}, {**self.tensors})

    @staticmethod
    def from_frame(frame: Frame) -> "Command":
        if frame.kind not in _COMMANDS:
            raise LinkError(f"There is no command {frame.kind!r:.40}.")
        return validated(_COMMANDS[frame.kind], frame.fields | {"tensors": frame.tensors}, f"The command {frame.kind}")


@dataclass(frozen=True)
class Reply(Generic[Row]):
    """The answer of one rank, or of a whole site, to a `Query`."""

    rows: list[Row]
    stop: Interruption | None = None
    """Why the cloud asks the leader to save and stop. It cannot stop by itself."""
    tensors: Mapping[str, InstanceOf[Tensor]] = field(default_factory=dict)
    """Only the root of a site may reply with any."""

    def to_frame(self) -> Frame:
        return Frame("reply", {"rows": self.rows} | ({"stop": self.stop} if self.stop else {}), {**self.tensors})


@dataclass(frozen=True)
class Query(Command, Generic[Row]):
    """A command to which each rank replies with any number of rows. `Query[None]` is merely acknowledged."""

    def reply(self, rows: Iterable[Row] = (), tensors: Mapping[str, Tensor] | None = None) -> Reply[Row]:
        return Reply(list(rows), tensors=tensors or {})

    def read_reply(self, frame: Frame) -> Reply[Row]:
        generic: Any = Reply
        (row_type,) = get_args(self.__orig_bases__[0])  # type: ignore[attr-defined]
        reply = validated(generic[row_type], frame.fields | {"tensors": {}}, f"The reply to {self.kind}")
        return replace(reply, tensors=frame.tensors)

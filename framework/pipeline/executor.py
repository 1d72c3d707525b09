"""Executes a rank's program of actions, sends and receives. It knows no schedule, model or transport."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from framework.link.gateway import Lane
from framework.pipeline.channels import Arrival, Channel, Shape
from framework.pipeline.round import Round
from framework.pipeline.stage import Stage
from framework.pipeline.timer import SpanTimer
from framework.schedules import Action, Topology, Transfer
from framework.schedules.programs import Program, Receive, Send
from framework.schedules.spans import WAIT


@dataclass(frozen=True)
class Replica:
    """A rank's stages and channels in one data-parallel replica of the pipeline, for one round."""

    round: Round
    stages: Mapping[int, Stage]
    channels: Mapping[Lane, Channel]
    """Keyed by the sending and the receiving pipeline rank."""
    arrivals: dict[Transfer, Arrival] = field(default_factory=dict)


@dataclass(frozen=True)
class Executor:
    """Executes a pipeline schedule on one rank."""

    topology: Topology
    stream_size: int

    def execute(self, program: Program, replicas: Sequence[Replica], timer: SpanTimer) -> None:
        """Executes `program`. A rank that serves several replicas executes each action for all of them in turn."""
        for instruction, following in zip(program, [*program[1:], None], strict=True):
            for replica in replicas:
                step = replica.round.step
                match instruction:
                    case Receive(transfer):
                        shape = self._shape(replica, transfer)
                        replica.arrivals[transfer] = self._channel(replica, transfer).receive(step, transfer, shape)
                    case Action() as action:
                        output = self._execute_action(action, replica, timer)
                        if isinstance(following, Send):  # always right behind the action that made the tensor
                            assert output is not None
                            transfer = following.transfer
                            self._channel(replica, transfer).send(
                                step, transfer, self._shape(replica, transfer), output
                            )
        for replica in replicas:
            for channel in replica.channels.values():
                channel.flush()

    def _execute_action(self, action: Action, replica: Replica, timer: SpanTimer) -> Tensor | None:
        received = None
        if needed := self.topology.input_of(action):
            with timer.span(WAIT):
                received = replica.arrivals.pop(needed)()
        with timer.span(str(action)):
            return replica.stages[action.stage].execute(action, received)

    def _shape(self, replica: Replica, transfer: Transfer) -> Shape:
        return replica.round.forests[transfer.microbatch].computed_tokens, self.stream_size

    def _channel(self, replica: Replica, transfer: Transfer) -> Channel:
        return replica.channels[self.topology.ends(transfer)]

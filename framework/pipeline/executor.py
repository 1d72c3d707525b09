"""Plays any program. It knows no schedule, no model and no transport."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from framework.link.gateway import Lane
from framework.pipeline.channels import Arrival, Channel
from framework.pipeline.stage import Round, Stage
from framework.pipeline.stopwatch import Stopwatch
from framework.schedules import Action, Topology, Transfer
from framework.schedules.programs import Program, Receive, Send
from framework.schedules.spans import WAIT


@dataclass(frozen=True)
class Executor:
    topology: Topology
    channels: Mapping[Lane, Channel]
    hidden_size: int

    def play(self, program: Program, stages: Mapping[int, Stage], round: Round, stopwatch: Stopwatch) -> None:
        arrivals: dict[Transfer, Arrival] = {}
        output: Tensor | None = None
        for instruction in program:
            match instruction:
                case Receive(transfer):
                    shape = sum(round.lengths[transfer.microbatch]), self.hidden_size
                    arrivals[transfer] = self._channel(transfer).receive(round.step, transfer, shape)
                case Send(transfer):  # always right behind the action that made the tensor
                    assert output is not None
                    self._channel(transfer).send(round.step, transfer, output)
                case Action() as action:
                    received = None
                    if needed := self.topology.input_of(action):
                        with stopwatch.span(WAIT):
                            received = arrivals.pop(needed)()
                    with stopwatch.span(str(action)):
                        output = stages[action.stage].play(action, received)
        for channel in self.channels.values():
            channel.flush()

    def _channel(self, transfer: Transfer) -> Channel:
        return self.channels[self.topology.ends(transfer)]

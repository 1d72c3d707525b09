"""Checks programs for deadlock under the strictest rules that NCCL can impose."""

from collections import deque

from framework.schedules import Action
from framework.schedules.programs import Receive, Send


def deadlocks(programs, topology):
    """Whether the ranks get stuck if nothing is buffered, there are no tags, and a rank stalls at each transfer.

    Programs that end under these rules also end under gloo's and the link's.
    """
    queues = [deque(program) for program in programs]
    received = {None}

    def advance(rank):
        head = queues[rank][0]
        if isinstance(head, Receive) or (isinstance(head, Action) and topology.input_of(head) not in received):
            return False
        if isinstance(head, Send):
            receiver = topology.ends(head.transfer)[1]
            position = 1 if receiver == rank else 0
            if len(queues[receiver]) <= position or queues[receiver][position] != Receive(head.transfer):
                return False
            del queues[receiver][position]
            received.add(head.transfer)
        queues[rank].popleft()
        return True

    while any(queues):
        if not any(advance(rank) for rank in range(len(queues)) if queues[rank]):
            return True
    return False

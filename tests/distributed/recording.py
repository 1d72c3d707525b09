"""Records the collectives that each rank of a real run starts in its second step, as torch's dispatcher sees them."""

import json
from collections import deque
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from framework import WorkerCallback
from framework.protocol.commands import TrainStep
from framework.worker.worker import Worker


class Collective(NamedTuple):
    name: str
    group: str
    ranks: list[int]
    """Those of the group, by their global numbers."""
    dtype: str
    elements: int
    sent_bytes: float
    """What this rank sends to others, if an all-reduce and a broadcast go round a ring."""
    matmuls_before: int


class _Recorder(TorchDispatchMode):
    def __init__(self, rank):
        super().__init__()
        self.first = rank - dist.get_rank()
        self.collectives = []
        self.matmuls = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.overloadpacket.__name__
        self.matmuls += name in ("mm", "addmm", "_grouped_mm")
        if function.namespace == "c10d":
            self._note(name.strip("_"), arguments)
        return function(*arguments, **options or {})

    def _note(self, name, arguments):
        tensor = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)][-1]
        if name in ("send", "recv") and not tensor.is_floating_point():  # The link's frames are relayed by the hosts.
            return
        group = dist.ProcessGroup.unbox(next(each for each in arguments if isinstance(each, torch.ScriptObject)))
        others = (group.size() - 1) / group.size()
        share = {"allreduce": 2 * others, "send": 1, "recv": 0, "reduce_scatter_base": others}.get(name, others)
        if name == "allgather_base":
            share = group.size() - 1
        elif name == "alltoall_base" and arguments[4]:
            splits = arguments[4]
            share = 1 - splits[group.rank()] / max(1, sum(splits))
        ranks = [self.first + rank for rank in dist.get_process_group_ranks(group)]
        size = str(tensor.dtype).removeprefix("torch."), tensor.numel(), share * tensor.nbytes
        self.collectives.append(Collective(name, f"{self.first}/{group.group_name}", ranks, *size, self.matmuls))


class RecordCollectives(WorkerCallback):
    def __init__(self, to):
        self.to = Path(to)

    def after_backward(self, view):
        execute = Worker.execute

        def execute_recorded(worker, command):
            if not isinstance(command, TrainStep) or command.step != 2:
                return execute(worker, command)
            with _Recorder(view.rank) as recorder:
                reply = execute(worker, command)
            (self.to / f"collectives-{view.rank:03}.json").write_text(json.dumps(recorder.collectives))
            return reply

        if view.step == 1:
            Worker.execute = execute_recorded
        return {}


def recording(folder):
    """The overrides that record a run's collectives into `folder`."""
    return [
        "+worker_callbacks.record._target_=tests.distributed.recording.RecordCollectives",
        f"+worker_callbacks.record.to={folder}",
    ]


def recorded(folder):
    """Each rank's collectives, in the order in which it started them. It removes their files."""
    ranks = []
    for file in sorted(folder.glob("collectives-*.json")):
        ranks.append([Collective(*row) for row in json.loads(file.read_text())])
        file.unlink()
    return ranks


def assert_safe_under_nccl(ranks):
    """They end even if each rank stalls at every collective until all of its group have come to the same one."""
    queues = [deque(collectives) for collectives in ranks]

    def kind(collective):
        return collective.group, collective.name.replace("recv", "send"), collective.dtype

    def is_met(head):
        return all(queues[rank] and kind(queues[rank][0]) == kind(head) for rank in head.ranks)

    while any(queues):
        met = next((queue[0] for queue in queues if queue and is_met(queue[0])), None)
        assert met, [queue[0] if queue else None for queue in queues]
        for rank in met.ranks:
            queues[rank].popleft()

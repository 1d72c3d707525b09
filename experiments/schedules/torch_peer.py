"""Runs Horseshoe's model chunks under `torch.distributed.pipelining`'s 1F1B, and logs the step times.

The loss, the norms and the optimizer are Horseshoe's too, so that only the pipeline runtime differs.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from framework.config import compose, resolve
from framework.data.batches import IGNORED, Batches, Packed, pack
from framework.launch.process import take_seat
from framework.launch.run import prepare
from framework.model.architecture import EMBEDDING
from framework.model.head import head_loss
from framework.model.rank_model import RankModel
from framework.model.weights import initializer
from framework.optim.norms import statistics
from framework.optim.optimizer import Updater
from framework.run_folder import RunFolder
from framework.trainer.job import Job


class FixedShape(nn.Module):
    """PyTorch's runtime splits a batch along its first axis, into microbatches of one shape."""

    def __init__(self, chunk: nn.Module) -> None:
        super().__init__()
        self.chunk = chunk

    def forward(self, inputs: Tensor) -> Tensor:
        return self.chunk(inputs.squeeze(0), [inputs.shape[1]])[None]


def work(rank: int, job: Job, meeting: str) -> None:
    settings, architecture, cpu = job.settings, job.ranks.source.architecture, torch.device("cpu")
    take_seat(job.ranks.seats[rank], settings.seed)
    dist.init_process_group("gloo", store=dist.FileStore(meeting, 2), rank=rank, world_size=2)
    alone, _ = dist.new_subgroups(1)
    initial = initializer(job.ranks.source, job.ranks.weight_files, settings.seed)
    model = RankModel(architecture, job.ranks.placement.parts(rank), initial, alone, cpu)
    updater = Updater(model.weights.values(), settings.optimizer.algorithm)
    samples, microbatches = job.dataset.parts["train"], settings.trainer.batch_size
    batches = Batches(samples, microbatches, settings.seed, settings.data.shuffle, (), architecture.vocab_size)
    losses: list[float] = []

    def loss_of(hidden: Tensor, targets: Tensor) -> Tensor:
        rows = hidden[targets != IGNORED]
        weight = model.weights[EMBEDDING]
        loss, gradient = head_loss(rows, weight, targets[targets != IGNORED], 1 / packed.supervised_tokens)
        losses.append(float(loss) / packed.supervised_tokens)
        return (rows * gradient).sum()  # whose gradient is the one that the head worked out

    schedule = Schedule1F1B(
        PipelineStage(FixedShape(model.chunks[rank]), rank, 2, cpu), microbatches, loss_of, scale_grads=False
    )

    def play(packed: Packed) -> None:
        tokens, targets = (torch.from_numpy(array).view(microbatches, -1) for array in (packed.tokens, packed.targets))
        schedule.step(*([] if rank else [tokens]), target=targets if rank else None, return_outputs=False)

    # The first call infers shapes from uninitialised tensors, which leaves rubbish in our in-place gradients.
    play(packed := pack(batches[1], microbatches))
    updater.discard()
    for step in range(1, job.total_steps + 1):
        started = time.perf_counter()
        play(packed := pack(batches[step], microbatches))
        dist.all_reduce(model.weights[EMBEDDING].grad)
        counted = [weight for name, weight in model.weights.items() if name not in model.copies]
        dist.all_reduce(statistics(counted, 2.0, cpu))
        updater.apply(updater.peak_lr, 1.0)
        if rank:
            job.folder.append_metrics(
                {"train/loss": sum(losses[-microbatches:]), "perf/step_seconds": time.perf_counter() - started}
            )


if __name__ == "__main__":
    folder, *overrides = sys.argv[1:]
    prepared = prepare(resolve(compose(overrides)), RunFolder(Path(folder)))
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(work, (prepared, f"{scratch}/store"), 2, start_method="forkserver")

"""Measures what a rank holds at each ZeRO stage, on SmolLM2 with two replicas."""

import gc
import json
import os
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from experiments.harness import HORSESHOE, markdown, measure, read_lines
from framework.distributed.sharded_parameters import ShardedParameters
from framework.model.nn.vocab_embedding import VocabEmbedding

COMMON = ["parallelism.dp=2", "parallelism.microbatches=2", "trainer.batch_size=4", "trainer.steps=4", "callbacks=[]"]
GROUPS = {
    "single": [[f"parallelism.zero_stage={stage}"] for stage in range(4)]
    + [["parallelism.zero_stage=3", "parallelism.recompute=true"]],
    "ldt": [[f"parallelism.zero_stage={stage}"] for stage in (0, 3)],
}


class WeighingAdamW(torch.optim.AdamW):
    """Has the second rank of a site weigh all its tensors after a step's last action, when it holds no activations."""

    def __init__(self, params: Any, to: str, **settings: Any) -> None:
        super().__init__(params, **settings)
        if not (dist.is_initialized() and dist.get_rank() == 1):
            return
        reduce_gradients = ShardedParameters.reduce_gradients

        def weigh_first(params: ShardedParameters) -> None:
            tensors = [found for found in gc.get_objects() if type(found) in (torch.Tensor, torch.nn.Parameter)]
            tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
            storages = {storage.data_ptr(): storage.nbytes() for storage in (t.untyped_storage() for t in tensors)}
            storages.pop(0, None)  # of the meta device
            for table in params._model.modules():
                if isinstance(table, VocabEmbedding) and table._logits_buffer is not None:  # Logits are activations.
                    del storages[table._logits_buffer.data_ptr()]
            del tensors
            peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{os.getpid()}/status").read_text())
            Path(to).write_text(json.dumps([sum(storages.values()), int(peak[1]) * 1024]))
            reduce_gradients(params)

        ShardedParameters.reduce_gradients = weigh_first


def run(overrides: list[str]) -> tuple[int, int, float]:
    with tempfile.TemporaryDirectory() as scratch:
        weighing = ["optimizer._target_=experiments.scaling.memory.WeighingAdamW", f"+optimizer.to={scratch}/bytes"]
        measure([*HORSESHOE, "train", *COMMON, *overrides, *weighing, f"hydra.run.dir={scratch}/run"])
        steps = read_lines(Path(scratch, "run/metrics.jsonl"))[1:]
        return *json.loads(Path(scratch, "bytes").read_text()), statistics.median(s["perf/step_seconds"] for s in steps)


def main() -> None:
    rows = []
    for schedule, cases in GROUPS.items():
        results = [run([f"parallelism={schedule}", *case]) for case in cases]
        for case, (held, peak, seconds) in zip(cases, results, strict=True):
            settings = " ".join(override.removeprefix("parallelism.") for override in case)
            shares = f"{held / results[0][0]:.0%}", f"{peak / 1e9:.2f}", f"{seconds / results[0][2]:.2f}"
            rows.append([schedule, f"`{settings}`", f"{held / 1e9:.2f}", *shares])
    print(
        markdown(["schedule", "settings", "held, GB", "of stage 0", "peak resident, GB", "step time, of stage 0"], rows)
    )


if __name__ == "__main__":
    main()

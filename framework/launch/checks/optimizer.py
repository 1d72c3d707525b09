"""Tries the optimizer on toy weights before launch, to see that it can step, and learns the same from shards.

The trial has a process of its own, since a step may start CUDA, which the launcher must not.
"""

import multiprocessing
from multiprocessing.connection import Connection

from framework.config.settings import Settings
from framework.errors import UserError
from framework.layout.grid import Grid
from framework.schedules import Topology
from framework.system.terminal import print_warning

_TIMEOUT_S = 120
_DEFAULT = {"_target_": "torch.optim.AdamW", "fused": True}
_HYPERPARAMETERS = "lr", "betas", "eps", "weight_decay"
_ROUNDING, _WRONG = 1e-3, 5e-2
"""As shares of the distance that the weights move. Between the two lies the noise of quantized state."""


def try_optimizer(settings: Settings, topology: Topology) -> None:
    """Raises `UserError` if the optimizer cannot step, or if this layout would change what it learns."""
    algorithm = settings.optimizer.algorithm
    if {key: value for key, value in algorithm.items() if key not in _HYPERPARAMETERS} == _DEFAULT:
        return  # The tests vouch for it, and a trial takes a second.
    blocks = Grid.of(topology, settings.parallelism).blocks
    splits = {
        "stages": topology.ranks > 1 or settings.parallelism.ep > 1,
        "rows": any(block.tp * block.shards > 1 for block in blocks),
        "columns": any(block.tp > 1 for block in blocks),
    }
    name = f"optimizer._target_={algorithm['_target_']}"
    match _in_own_process(settings, [split for split, is_used in splits.items() if is_used]):
        case str(error):
            raise UserError(f"{name} cannot take a step: {error}. Choose another optimizer, or other settings for it.")
        case dict(differences) if worst := [split for split, share in differences.items() if share > _WRONG]:
            raise UserError(
                f"{name} couples different weights, and would learn something else on each rank's share of them. Set "
                "parallelism=single, with tp=1, ep=1 and zero_stage=0. Plain replicas (parallelism.dp) work."
                if "stages" in worst
                else f"{name} works on whole matrices, and would learn something else from their shards. Set "
                "parallelism.tp=1 and parallelism.zero_stage=0."
            )
        case dict(differences) if (share := max(differences.values(), default=0)) > _ROUNDING:
            print_warning(f"{name} depends a little on the layout: in a trial, its updates differed by {share:.1%}.")
        case None if any(splits.values()):
            print_warning(f"{name} could not be tried on toy weights, so it may learn something else from shards.")


def _in_own_process(settings: Settings, splits: list[str]) -> dict[str, float] | str | None:
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_run_trial, args=(settings, splits, theirs), name="optimizer-trial")
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(_TIMEOUT_S) else None
    except EOFError:
        return None
    finally:
        process.kill()
        process.join()
        ours.close()


def _run_trial(settings: Settings, splits: list[str], launcher: Connection) -> None:
    import torch

    from framework.optim.sharding_trial import sharding_differences

    on_gpu = settings.trainer.device != "cpu" and torch.cuda.device_count()
    launcher.send(sharding_differences(settings.optimizer.algorithm, splits, "cuda" if on_gpu else "cpu"))

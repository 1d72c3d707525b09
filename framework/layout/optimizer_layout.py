"""Refuses a layout that would change what the optimizer learns, since each rank's optimizer sees only its weights."""

from framework.config.settings import RankSettings
from framework.errors import UserError
from framework.layout.grid import Grid
from framework.schedules import Topology

_ELEMENTWISE = "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"
WORKS_ON = {
    **{f"torch.optim.{name}": "shards" for name in _ELEMENTWISE},
    "framework.optim.muon.Muon": "shards",
    "torch.optim.Adafactor": "tensors",
}
"""`optimizer.works_on` for the known classes. A subclass may step in any other way, so it does not count."""


def check_optimizer_layout(settings: RankSettings, topology: Topology) -> None:
    """Raises `UserError` unless the optimizer is known, or declared, to work on what this layout gives each rank."""
    if settings.trainer.skip_train:
        return
    target = settings.optimizer.algorithm.get("_target_", "")
    if target == "torch.optim.SparseAdam":
        raise UserError(f"optimizer._target_={target} needs sparse gradients. Choose torch.optim.Adam.")
    works_on = WORKS_ON.get(target, settings.optimizer.works_on)
    shards_tensors = any(block.tp * block.shards > 1 for block in Grid.of(topology, settings.parallelism).blocks)
    splits_model = shards_tensors or topology.ranks > 1 or settings.parallelism.ep > 1
    if works_on == "tensors" and shards_tensors:
        raise UserError(
            f"optimizer._target_={target} works on whole tensors, and would learn something else from their shards. "
            "Set parallelism.tp=1 and parallelism.zero_stage=0."
        )
    if works_on == "auto" and splits_model:
        raise UserError(
            f"Each rank's optimizer sees only a part of the model, and optimizer._target_={target} may learn "
            "something else from that. Say what it works on:\n"
            "  optimizer.works_on=shards   it updates each element by itself, as AdamW does\n"
            "  optimizer.works_on=tensors  it needs whole tensors, each by itself, as Adafactor and LAMB do\n"
            "If it needs all weights at once, set parallelism=single, with tp=1, ep=1 and zero_stage=0."
        )

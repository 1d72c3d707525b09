"""No layout changes what an optimizer learns."""

import pytest
import torch

from framework import UserError
from framework.config.components import imported
from framework.config.composition import compose, read_settings, resolve
from framework.layout.optimizer_layout import WORKS_ON, check_optimizer_layout
from framework.schedules.choice import build_schedule
from tests import oracle

SPLITTING = ["parallelism=ldt", "parallelism=pp", "parallelism.dp=2 parallelism.ep=2"]
SHARDING = ["parallelism.tp=2", "parallelism.dp=2 parallelism.zero_stage=1", "parallelism=ldt parallelism.edge_tp=2"]


class NormalizedSGD(torch.optim.SGD):
    """Divides each tensor's gradient by its norm."""

    def __init__(self, params, lr, **_):
        super().__init__(params, lr)

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad /= weight.grad.norm()
        super().step()


def movement(target, pieces):
    """How a matrix moves in five steps, if each of so many blocks of rows has an optimizer of its own."""
    generator = torch.Generator().manual_seed(0)
    initial, *gradients = torch.randn(6, 8, 8, generator=generator) * torch.logspace(-1, 0, 8)[:, None]
    shards = [shard.clone() for shard in initial.chunk(pieces)]
    optimizers = [imported(target, "target")([shard], lr=0.01) for shard in shards]
    for gradient in gradients:
        for shard, optimizer, own in zip(shards, optimizers, gradient.chunk(pieces), strict=True):
            shard.grad = own.clone()
            optimizer.step()
    return torch.cat(shards) - initial


@pytest.mark.parametrize("target", [target for target in WORKS_ON if target.startswith("torch.")])
def test_the_optimizers_that_are_listed_for_shards_learn_the_same_from_them(target):
    whole = movement(target, pieces=1)
    difference = (movement(target, pieces=2) - whole).norm() / whole.norm()
    assert difference < 1e-5 if WORKS_ON[target] == "shards" else difference > 0.05


@pytest.mark.parametrize(
    ("optimizer", "refused", "named"),
    [
        ("optimizer=muon", [], None),
        ("optimizer._target_=torch.optim.Adafactor optimizer.works_on=shards", SHARDING, "Adafactor.*tp=1"),
        ("optimizer._target_=mine.Lion", SPLITTING + SHARDING, "(?s)mine.Lion.*works_on=shards"),
        ("optimizer._target_=mine.Lion optimizer.works_on=shards", [], None),
        ("optimizer._target_=mine.Lamb optimizer.works_on=tensors", SHARDING, "mine.Lamb.*zero_stage=0"),
    ],
)
def test_a_layout_that_may_change_the_result_is_refused(optimizer, refused, named):
    for layout in "parallelism.dp=2", *SPLITTING, *SHARDING:
        settings = read_settings(resolve(compose([*optimizer.split(), *layout.split()])))
        topology = build_schedule(settings.parallelism).topology
        if layout in refused:
            with pytest.raises(UserError, match=named):
                check_optimizer_layout(settings, topology)
        else:
            check_optimizer_layout(settings, topology)


def test_an_optimizer_of_whole_tensors_learns_the_same_in_a_pipeline(train):
    common = f"optimizer._target_={__name__}.NormalizedSGD", "optimizer.lr=0.1"
    single = train(*common).metrics()[-1]["train/loss"]
    split = train(*common, "parallelism=pp", "optimizer.works_on=tensors").metrics()[-1]["train/loss"]
    assert split == pytest.approx(single, rel=1e-4)


def test_a_resumed_run_keeps_its_moments_when_an_option_adds_state(train):
    """AMSGrad's maximum starts at zero, so its first step is AdamW's, and the later ones are not."""
    common = "callbacks=[checkpoint,export]", "optimizer/lr_schedule=constant", "optimizer.lr=1e-2"
    first = train(*common)

    def resumed(steps, *more):
        run = train(*common, f"trainer.resume={first.path}", f"trainer.steps={steps}", *more)
        return oracle.flat(oracle.load(run.path / "hf").parameters())

    assert torch.equal(resumed(3, "+optimizer.amsgrad=true"), resumed(3))
    assert not torch.equal(resumed(4, "+optimizer.amsgrad=true"), resumed(4))


def test_an_optimizer_for_sparse_gradients_is_refused_before_launch(train):
    with pytest.raises(UserError, match=r"optimizer\._target_=torch\.optim\.SparseAdam"):
        train("optimizer._target_=torch.optim.SparseAdam", "~optimizer.fused", "~optimizer.weight_decay")
    assert not train.folder.path.exists()

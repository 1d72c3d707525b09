import pytest
import torch
import transformers

from framework import LrSchedule, UserError
from framework.optim.lr_schedules import Cosine, Linear, WarmupStableDecay, checked_factor


@pytest.mark.parametrize(("ours", "theirs"), [(Cosine, "cosine"), (Linear, "linear")])
def test_the_decay_is_that_of_transformers(ours, theirs):
    (factor,) = transformers.get_scheduler(theirs, torch.optim.SGD([torch.ones(1)]), 4, 20).lr_lambdas
    factors = [ours(4, 0.0, 0.0).factor(step, 20) for step in range(1, 21)]
    assert factors[:4] == [0.25, 0.5, 0.75, 1]  # Theirs spends its first step at a rate of 0.
    assert factors[4:] == pytest.approx([factor(done) for done in range(4, 20)])


def test_warmup_stable_decay_is_that_of_transformers():
    (factor,) = transformers.get_wsd_schedule(
        torch.optim.SGD([torch.ones(1)]), 4, 4, 20, decay_type="linear"
    ).lr_lambdas
    factors = [WarmupStableDecay(4, 0.0, 0.0, 0.25).factor(step, 20) for step in range(5, 21)]
    assert factors == pytest.approx([factor(done) for done in range(4, 20)])
    assert factors[-5:] == [1, 1, 0.75, 0.5, 0.25]


def test_the_run_logs_its_rate(train):
    constant = train("optimizer/lr_schedule=constant", "trainer.steps=3", "optimizer.lr=0.01")
    assert [row["train/lr"] for row in constant.metrics()] == [0.01] * 3
    warming = train("optimizer/lr_schedule=constant", "optimizer.lr_schedule.warmup_steps=4", "optimizer.lr=0.01")
    assert [row["train/lr"] for row in warming.metrics()] == [0.0025, 0.005]


@pytest.mark.parametrize("factor", [-1, float("nan"), float("inf")])
def test_a_factor_that_is_no_rate_is_named(factor):
    class Wrong(LrSchedule):
        def factor(self, step, total_steps):
            return factor

    with pytest.raises(UserError, match=f"Wrong .*step 3 .* {factor}"):
        checked_factor(Wrong(), 3, 10)

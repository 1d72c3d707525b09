import re

import pytest

from framework.config.components import build
from framework.optim.clipping import ClipPolicy
from framework.reports.replay import replay
from framework.runs.tensor_log import TensorLog

STEPS = "trainer.steps=16", "trainer.batch_size=2", "model.architecture.num_layers=2", "optimizer.lr=0.03"


@pytest.mark.parametrize("name", ["adaptive", "adagc", "skip_step", "default"])
def test_a_runs_own_policy_decides_again_as_it_did(train, name):
    sharp = {"adaptive": ["optimizer.clip.clip_sigmas=0.1"], "skip_step": ["optimizer.clip.sigmas=0.5"]}.get(name, [])
    run = train(*STEPS, f"optimizer/clip={name}", "optimizer.clip.warmup_steps=3", "data.corrupt_steps=[9]", *sharp)
    policy = build(ClipPolicy, run.config()["optimizer"]["clip"], "clip")
    played = replay(policy, run.metrics(), TensorLog(run.path).read())
    assert any(row["clip/clip_coef"] > 1 or row["clip/zero_grad_flag"] for row in played.metrics[3:])
    assert all(again.items() <= row.items() for again, row in zip(played.metrics, run.metrics(), strict=True))


def test_the_command_prints_and_draws_each_policy_and_refuses_what_it_cannot_know(train, horseshoe, capfd):
    run = train(*STEPS, "optimizer/clip=fixed")
    norms = sorted(row["clip/max_grad_norm"] for row in run.metrics())
    assert horseshoe("replay", run.path, f"optimizer.clip.max_norm={norms[-4]},{norms[-1]}") == 0
    out = capfd.readouterr().out
    assert re.findall(r"max_norm=\S+ +(\d+) \(", out) == ["3", "0"]
    assert "ignores the policies' effect on training" in out
    assert (run.path / "replay.png").read_bytes().startswith(b"\x89PNG")

    mistakes = {
        "optimizer/clip=adagc": "optimizer/clip=tensorwise",
        "optimizer.clip.norm_type=1": "norm_type=2",
        "optimizer.lr=1": "optimizer.lr=1",
        "optimizer.clip.max_nrom=1": "optimizer.clip.max_norm",
    }
    for override, message in mistakes.items():
        assert horseshoe("replay", run.path, override) == 2
        assert message in capfd.readouterr().err

    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("framework.optim.clipping.Fixed", "this.Policy"))
    assert horseshoe("replay", run.path) == 2
    assert "this.Policy" in capfd.readouterr().err

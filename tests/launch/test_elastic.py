"""A few cases of the fault campaign in experiments/faults, and what it leaves out."""

import contextlib
import random
import signal
import socket

import psutil
import pytest

import framework
from experiments.faults.campaign import COMMON, STEPS, Reference, Trial
from experiments.faults.injection import injecting
from framework.runs.folder import RunFolder
from tests.helpers import Torchrun, read_all_wandb, wait_until
from tests.plugins import callback

WITHOUT_CHECKPOINTS = [*COMMON[:-1], "callbacks=[wandb,export]", "parallelism.elastic=true"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference.make(tmp_path_factory.mktemp("reference"))


def run_with(overrides, folder):
    framework.train(framework.compose(overrides), folder / "run")
    return RunFolder(folder / "run")


def replicas(run):
    return [row["train/replicas"] for row in run.metrics()]


@pytest.mark.parametrize(
    ("layout", "fault", "how"),
    [
        ("parallelism=pp parallelism.dp=2", ("SIGKILL", "optimizer", 3, 3), "by itself"),
        ("parallelism=ldt parallelism.dp=2", ("SIGSTOP", "backward", 1, 4), "by itself"),
        ("parallelism=ldt parallelism.dp=2", ("exception", "reduction", 0, 5), "when repeated"),
        ("parallelism.dp=2 parallelism.cp=2", ("SIGKILL", "reduction", 0, 3), "by itself"),
        ("parallelism.dp=2 parallelism.tp=2", ("SIGKILL", "save", 1, 4), "by itself"),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, tuple) else value,
)
@pytest.mark.sampled(3)
def test_a_fault_changes_nothing(reference, tmp_path, layout, fault, how):
    kind, *when = fault
    trial = Trial(layout, *when, tmp_path, random.Random(0))
    assert trial.crash(kind).how == how
    assert reference.error(trial.run) < 1e-3
    assert {folder.name[:5] for folder in (trial.run.path / "checkpoints").iterdir()} <= {"step-"}


def test_it_shrinks_twice_and_loses_no_finished_step_even_with_the_leader(reference, tmp_path):
    layout = ["parallelism.dp=4", "parallelism.zero_stage=3", "parallelism.optimizer_replicas=2"]
    faults = injecting([("SIGKILL", "backward", 3, 3), ("SIGKILL", "forward", 0, 6)], tmp_path)
    run = run_with(
        [*WITHOUT_CHECKPOINTS[:-2], "callbacks=[export]", "parallelism.elastic=true", *layout, *faults], tmp_path
    )
    assert replicas(run) == [4, 4, 3, 3, 3, 2, 2]
    assert reference.error(run) < 1e-3
    assert not list(run.path.glob("checkpoints/*"))


def test_without_a_complete_replica_it_falls_back_to_the_checkpoint_and_says_so(reference, tmp_path, capfd):
    layout = ["parallelism.dp=2", "parallelism.zero_stage=1", "parallelism.elastic=true", *callback("Slow")]
    faults = injecting([("SIGKILL", "backward", 1, 6)], tmp_path)
    run = run_with([*COMMON, *layout, "callbacks.checkpoint.every=3", *faults], tmp_path)
    assert replicas(run) == [2, 2, 2, 1, 1, 1, 1]
    assert "checkpoint of step 3" in capfd.readouterr().err
    assert reference.error(run) < 1e-3


def test_it_grows_back(reference, tmp_path):
    layout = ["parallelism=ldt", "parallelism.dp=2", "parallelism.regrow_after_s=0.1"]
    run = run_with([*WITHOUT_CHECKPOINTS, *layout, *injecting([("SIGKILL", "forward", 2, 3)], tmp_path)], tmp_path)
    assert replicas(run)[-1] == 2
    assert reference.error(run) < 1e-3
    starts = read_all_wandb(run.path)
    assert len(starts) == 3  # whole, shrunk and whole again
    assert len({start["run"].run_id for start in starts}) == 1
    assert sorted(row["step"] for start in starts for row in start["history"]) == list(range(1, STEPS + 1))


@pytest.mark.slow
def test_under_torchruns_agent_a_machine_goes_and_comes_back(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}", "--rdzv-id=test"]
    options = [*rendezvous, "--nnodes=1:2", "--nproc-per-node=1", "--max-restarts=5", "--local-addr=127.0.0.1"]
    patience = "last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=3"
    run = RunFolder(tmp_path / "run")
    common = ["model=tiny", "model.architecture.num_layers=2", "trainer.steps=500", "optimizer/lr_schedule=constant"]
    elastic = ["parallelism.dp=2", "parallelism.elastic=true", "trainer.resume=auto", f"hydra.run.dir={run.path}"]
    elastic += ["callbacks=[]", *callback("Slow", seconds=0.3)]

    def agent(is_host):
        settings = [*options, f"--rdzv-conf={patience},is_host={is_host}"]
        return Torchrun(settings, *common, *elastic, cwd=tmp_path)

    def wait_for(count):
        wait_until(lambda: replicas(run)[-1:] == [count])

    first = agent(1)
    second = agent(0)
    try:
        wait_for(2)
        for process in [psutil.Process(second.process.pid), *psutil.Process(second.process.pid).children(True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_for(1)
        second = agent(0)
        wait_for(2)
    finally:
        for started in first, second:
            started.process.send_signal(signal.SIGTERM)
        assert first.wait().survivors() == second.wait().survivors() == []

    assert run.summary()["status"] == "stopped"
    assert not (run.path / "metrics.superseded.jsonl").exists()  # No finished step was done again.
    alone = run_with([*common, "callbacks=[]", f"trainer.steps={len(run.metrics())}"], tmp_path / "alone")
    for row, wanted in zip(run.metrics(), alone.metrics(), strict=True):
        assert row["train/loss"] == pytest.approx(wanted["train/loss"], rel=1e-4)


def test_adapters_on_a_mixture_of_experts_outlive_a_replica(train, tmp_path):
    experts = "num_layers=2", "moe_router_load_balancing_type=seq_aux_loss", "moe_expert_capacity_factor=null"
    common = ["model=tiny_moe", *(f"model.architecture.{field}" for field in experts), "peft=lora", "trainer.steps=4"]
    common += ["optimizer.lr=1e-2", "trainer.batch_size=4"]
    fault = injecting([("SIGKILL", "backward", 1, 3)], tmp_path)
    shrunk = train(*common, "parallelism.dp=2", "parallelism.elastic=true", *fault)
    alone = train(*common)
    assert replicas(shrunk) == [2, 2, 1, 1]
    for name in "train/loss", "train/load_balancing_loss", "clip/weight_norm":
        assert shrunk.metrics()[-1][name] == pytest.approx(alone.metrics()[-1][name], rel=1e-4)


def test_the_replicas_that_share_the_experts_go_together_and_no_step_is_lost(train, tmp_path):
    common = ["model=tiny_moe", "model.architecture.num_layers=2", "trainer.steps=4", "optimizer.lr=3e-3"]
    common += ["model.architecture.moe_aux_loss_coeff=0", "model.architecture.moe_expert_capacity_factor=null"]
    layout = "parallelism.dp=4", "parallelism.ep=2", "parallelism.elastic=true"
    shrunk = train(*common, *layout, *injecting([("SIGKILL", "backward", 1, 3)], tmp_path))
    alone = train(*common)
    assert replicas(shrunk) == [4, 4, 2, 2]
    for name in "train/loss", "clip/max_grad_norm", "clip/weight_norm":
        assert shrunk.metrics()[-1][name] == pytest.approx(alone.metrics()[-1][name], rel=1e-4)

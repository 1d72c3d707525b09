"""When anything goes wrong, all ranks end, the real cause is shown, and nothing is left running."""

import json
import os
import shlex
import signal
import time

import psutil
import pytest

import framework
from framework import RunFailed, UserError
from framework.runs.folder import RunFolder
from tests.helpers import Command, read_wandb, wait_until
from tests.plugins import callback

THREE_RANKS = "parallelism=ldt", "parallelism.pp=3", "trainer.steps=50"


def own_optimizer(name):
    return f"optimizer._target_=tests.plugins.{name}", "optimizer.works_on=shards"


def assert_failed_cleanly(run, cause):
    assert run.summary()["status"] == "failed"
    assert cause in run.summary()["reason"]
    ranks = json.loads((run.path / "ranks.json").read_text())
    assert not any(psutil.pid_exists(rank["pid"]) for rank in ranks)


@pytest.mark.parametrize(("rank", "label"), [(0, "Rank 0 (edge)"), (1, "Rank 1 (cloud)"), (2, "Rank 2 (cloud)")])
def test_a_killed_rank_is_named(train, rank, label):
    with pytest.raises(RunFailed):
        train(*THREE_RANKS, *callback("Signal", rank=rank, name="SIGKILL"))
    assert_failed_cleanly(train.folder, f"{label} was killed by SIGKILL")


def test_an_exception_in_the_cloud_is_shown_and_not_the_errors_that_it_causes(train):
    with pytest.raises(RunFailed) as caught:
        train(*THREE_RANKS, *own_optimizer("FailsInTheCloud"), "callbacks=[wandb]", *callback("Diary"))
    assert_failed_cleanly(train.folder, "Rank 2 (cloud) raised ArithmeticError: the real cause")
    assert "plugins.py" in caught.value.__notes__[0]
    assert json.loads((train.folder.path / "diary.json").read_text())[-1] == "failed"
    assert read_wandb(train.folder.path)["exit_code"] == 1


def test_callbacks_are_closed_though_the_abort_comes_while_the_leader_handles_an_error(train):
    with pytest.raises(RunFailed, match="killed by SIGKILL"):
        train("parallelism=pp", *callback("Diary"), *callback("HandlesAnErrorAtTheAbort"))
    assert json.loads((train.folder.path / "diary.json").read_text())[-1] == "failed"


def test_an_exception_in_a_callback_loses_no_metrics(train):
    with pytest.raises(RunFailed):
        train(*THREE_RANKS, *callback("Raise"))
    assert_failed_cleanly(train.folder, "ZeroDivisionError: the callback's own fault")
    assert train.folder.summary()["steps"] == 1


def test_a_frozen_rank_is_named(train):
    with pytest.raises(RunFailed):
        train(*THREE_RANKS, "trainer.timeout_s=6", *callback("Signal", rank=2, name="SIGSTOP"))
    assert_failed_cleanly(train.folder, "Rank 2 (cloud) is frozen")


def test_a_rank_that_is_stuck_is_named_with_its_line(train):
    with pytest.raises(RunFailed, match=r"Rank 2 \(cloud\) has been at .*plugins.py:\d+ for"):
        train(*THREE_RANKS, "trainer.timeout_s=6", *own_optimizer("HangsInTheCloud"))


def test_a_stuck_replica_is_named_and_not_the_one_that_waits_for_its_gradients(train):
    hanging = "model.architecture.layer_spec=tests.plugins.hang_in_a_layer", "model.architecture.num_layers=2"
    with pytest.raises(RunFailed, match=r"Rank 1 \(dp 1\) has been at .*plugins.py:\d+ for"):
        train("parallelism.dp=2", "trainer.timeout_s=6", *hanging)


def start_long_run(folder, *more):
    command = Command(
        "train", "model=tiny", *THREE_RANKS, "trainer.steps=5000", f"hydra.run.dir='{folder}'", *callback("Slow"), *more
    )
    wait_until(lambda: len(RunFolder(folder).metrics()) > 1)
    return command


def assert_saved_and_stopped(run, name):
    assert run.summary()["status"] == "stopped"
    assert name in run.summary()["reason"]
    assert run.checkpoints()["newest"] == f"step-{run.summary()['steps']:06}"
    assert read_wandb(run.path)["exit_code"] == 3


def test_a_signal_to_all_processes_saves_and_prints_the_command_that_resumes(tmp_path, horseshoe):
    run = RunFolder(tmp_path / "a folder")
    command = start_long_run(run.path, "callbacks=[wandb]")
    os.killpg(command.process.pid, signal.SIGTERM)
    assert command.wait().code == 3
    assert_saved_and_stopped(run, "SIGTERM")
    assert command.survivors() == []
    steps = run.summary()["steps"]
    program, *arguments = shlex.split(command.err.splitlines()[-1])
    assert (program, horseshoe(*arguments, f"trainer.steps={steps + 1}")) == ("horseshoe", 0)
    assert [row["step"] for row in run.metrics()] == list(range(1, steps + 2))


@pytest.mark.parametrize(
    ("name", "sending"),
    [
        ("SIGINT", callback("SignalAll", name="SIGINT")),
        ("SIGUSR1", callback("SignalAll", name="SIGUSR1")),
        ("SIGTERM", callback("Signal", rank=2, name="SIGTERM")),
    ],
    ids=["Ctrl-C", "SIGUSR1", "to one rank"],
)
def test_other_signals_save_and_stop_too(train, name, sending):
    with pytest.raises(KeyboardInterrupt):
        train(*THREE_RANKS, "callbacks=[wandb]", *sending, *callback("Slow"))
    assert_saved_and_stopped(train.folder, name)


def test_a_signal_that_ends_wandbs_helper_does_not_cost_the_checkpoint(train, capfd):
    with pytest.raises(KeyboardInterrupt):
        train(
            "trainer.steps=50",
            "callbacks=[wandb]",
            *callback("SignalAll", name="SIGTERM", helpers=True),
            *callback("Slow"),
        )
    summary = train.folder.summary()
    assert (summary["status"], train.folder.checkpoints()["newest"]) == ("stopped", f"step-{summary['steps']:06}")
    assert "W&B has failed" in capfd.readouterr().err


def test_a_second_ctrl_c_ends_it_at_once(tmp_path):
    command = start_long_run(tmp_path, "callbacks=[]", "+callbacks.slow.from_step=3", "+callbacks.slow.seconds=1000")
    for _ in range(2):
        time.sleep(1)
        os.killpg(command.process.pid, signal.SIGINT)
    assert command.wait().code == 130
    assert command.err.strip() == "Interrupted."
    assert_failed_cleanly(RunFolder(tmp_path), "Interrupted")
    assert command.survivors() == []


def test_a_run_that_is_still_going_is_not_resumed_and_its_ranks_do_not_outlive_its_launcher(train, tmp_path):
    command = start_long_run(tmp_path)
    with pytest.raises(UserError, match=f"{tmp_path.name} is still running"):
        train("trainer.resume=auto", folder=RunFolder(tmp_path))
    assert RunFolder(tmp_path).summary() is None
    command.process.kill()
    assert command.wait().survivors() == []


def test_a_run_folder_is_never_overwritten(train):
    run = train()
    before = {file: file.read_bytes() for file in run.path.iterdir()}
    with pytest.raises(UserError, match=r"trainer\.resume=auto"):
        framework.train(framework.compose(["model=tiny"]), run.path)
    assert before == {file: file.read_bytes() for file in run.path.iterdir()}

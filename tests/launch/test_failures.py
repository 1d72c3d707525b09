"""When anything goes wrong, all ranks end, the real cause is shown, and nothing is left running."""

import json
import os
import signal

import psutil
import pytest

from framework import RunFailed, UserError
from framework.run_folder import RunFolder
from tests.helpers import Command, read_wandb, wait_until
from tests.plugins import callback

THREE_RANKS = "parallelism=ldt", "parallelism.pp=3", "trainer.steps=50"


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


def test_an_exception_in_the_cloud_is_shown_and_not_its_echoes(train):
    with pytest.raises(RunFailed) as caught:
        train(*THREE_RANKS, "optimizer._target_=tests.plugins.FailsInTheCloud", "callbacks=[wandb]", *callback("Diary"))
    assert_failed_cleanly(train.folder, "Rank 2 (cloud) raised ArithmeticError: the real cause")
    assert "plugins.py" in caught.value.__notes__[0]
    assert json.loads((train.folder.path / "diary.json").read_text())[-1] == "failed"
    assert read_wandb(train.folder.path)["exit_code"] == 1


def test_an_exception_in_a_callback_loses_no_metrics(train):
    with pytest.raises(RunFailed):
        train(*THREE_RANKS, *callback("Raise"))
    assert_failed_cleanly(train.folder, "ZeroDivisionError: the callback's own fault")
    assert train.folder.summary()["steps"] == 1


def test_a_frozen_cloud_runs_into_the_timeout(train):
    with pytest.raises(RunFailed):
        train("parallelism=ldt", "trainer.timeout_s=6", *callback("Signal", rank=1, name="SIGSTOP"))
    assert_failed_cleanly(train.folder, "The cloud sent nothing for 6 s")


def start_long_run(folder):
    command = Command(
        "train", "model=tiny", *THREE_RANKS, "trainer.steps=5000", f"hydra.run.dir={folder}", *callback("Slow")
    )
    wait_until(lambda: len(RunFolder(folder).metrics()) > 1)
    return command


def test_ctrl_c(tmp_path):
    command = start_long_run(tmp_path)
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.wait().code == 130
    assert command.err.strip() == "Interrupted."
    assert_failed_cleanly(RunFolder(tmp_path), "Interrupted")
    assert read_wandb(tmp_path)["exit_code"] == 1
    assert command.survivors() == []


def test_ranks_do_not_outlive_a_killed_launcher(tmp_path):
    command = start_long_run(tmp_path)
    command.process.kill()
    assert command.wait().survivors() == []


def test_a_run_folder_is_never_overwritten(train):
    import framework

    run = train()
    before = {file: file.read_bytes() for file in run.path.iterdir()}
    with pytest.raises(UserError, match="already holds a run"):
        framework.train(framework.compose(["model=tiny"]), run.path)
    assert before == {file: file.read_bytes() for file in run.path.iterdir()}

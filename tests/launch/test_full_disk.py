"""Runs on a real file system that fills up."""

import pytest

from experiments.faults.disks import fill, make_room
from experiments.faults.injection import full_disk, injecting
from framework import RunFailed, UserError
from framework.runs.folder import RunFolder

COMMON = "trainer.steps=14", "trainer.batch_size=2", "model.architecture.num_layers=3", "trainer.resume=auto"


def losses(run):
    return [row["train/loss"] for row in run.metrics() if row["step"]]


def test_training_goes_on_says_so_once_and_catches_up(train, disk, capfd):
    callbacks = "callbacks=[console,wandb,checkpoint,export,report]", "callbacks.checkpoint.every=2"
    elastic = "parallelism.dp=2", "parallelism.elastic=true"
    run = train(*COMMON, *callbacks, *elastic, *full_disk(disk, 1, until=12), folder=RunFolder(disk / "run"))
    err = capfd.readouterr().err
    assert err.count("metrics.jsonl") == err.count("was not saved") == 1
    assert "Traceback" not in err
    assert (run.summary()["status"], run.checkpoints()["newest"]) == ("finished", "step-000014")
    assert [row["train/replicas"] for row in run.metrics()] == [2] * 14
    assert (run.path / "metrics.jsonl").read_text().count("\n") == 14
    assert losses(run) == pytest.approx(losses(train(*COMMON)), rel=1e-4)


def test_a_disk_that_stays_full_ends_the_run_plainly_and_costs_no_replica(train, disk, capfd):
    common = *COMMON, "callbacks=[checkpoint,export,report,timeline]", "callbacks.checkpoint.every=2"
    common += "parallelism.dp=2", "parallelism.elastic=true"
    run = RunFolder(disk / "run")
    with pytest.raises(RunFailed, match=r"No space left.*Make room") as failure:
        train(*common, *full_disk(disk, 3), folder=run)
    assert not hasattr(failure.value, "__notes__")
    assert "Continuing with dp" not in capfd.readouterr().err
    assert not list(run.path.rglob("*partial*"))
    make_room(disk)
    assert losses(train(*common, folder=run)) == pytest.approx(losses(train(*COMMON)), rel=1e-4)


def test_unwritten_metrics_outlive_a_restart_of_the_ranks(train, disk, tmp_path):
    """The emergency checkpoint goes to another disk."""
    common = *COMMON, "parallelism.dp=2", "parallelism.elastic=true", f"trainer.checkpoint_dir={tmp_path}/other"
    faults = *injecting([("SIGKILL", "backward", 1, 11)], tmp_path), *full_disk(disk, 1, until=13)
    run = train(*common, *faults, folder=RunFolder(disk / "run"))
    assert [row["train/replicas"] for row in run.metrics()] == [2] * 10 + [1] * 4


def test_a_run_whose_results_were_never_written_has_failed(train, disk):
    with pytest.raises(RunFailed, match=r"metrics.jsonl, tensor_norms.jsonl, summary.json .*No space left"):
        train(*COMMON, *full_disk(disk, 1), folder=RunFolder(disk / "run"))


def test_a_start_on_a_full_disk_does_not_block_the_folder(train, disk):
    run = RunFolder(disk / "run")
    fill(disk)
    with pytest.raises(UserError, match=r"cannot be written.*No space left"):
        train(folder=run)
    assert not list(run.path.iterdir())
    make_room(disk)
    (run.path / "run.json").touch()  # as a power cut can leave it
    assert train(folder=run).summary()["status"] == "finished"

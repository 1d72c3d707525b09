"""What a run has stored is checked when it is read back, and is never taken for more than it is."""

import json
import random
import shutil
import subprocess

import pytest
import torch

from experiments.faults.disks import damage
from framework import UserError
from tests import oracle
from tests.helpers import ROOT
from tests.plugins import callback

SAVING = "callbacks=[evaluate,checkpoint,export]", "trainer.resume=auto"


@pytest.fixture
def own_data(uneven, tmp_path):
    """The overrides for a copy of the data, and a function that drops a split's first record."""
    folder = shutil.copytree(uneven, tmp_path / "data")

    def change(split):
        (file := folder / f"{split}.jsonl").write_text(file.read_text().split("\n", 1)[1])

    return [f"data.path={folder}/train.jsonl", f"data.val_path={folder}/val.jsonl"], change


def weights(run):
    return oracle.flat(oracle.load(run.path / "hf").parameters())


def test_a_finished_run_makes_a_lost_export_again(train, capfd):
    run = train(*SAVING)
    expected, model = weights(run), run.path / "hf/model.safetensors"
    train(*SAVING, folder=run)
    assert "has finished already" in capfd.readouterr().out

    def as_released():
        (run.path / "summary.json").write_text(json.dumps({k: v for k, v in run.summary().items() if k != "exports"}))
        shutil.rmtree(model.parent)

    for spoil in (
        lambda: shutil.rmtree(model.parent),
        lambda: damage(model, "overwritten", random.Random(0)),
        as_released,
    ):
        spoil()
        train(*SAVING, folder=run)
        out, err = capfd.readouterr()
        assert "finished already" not in out and "had finished, but hf/" in err
        assert torch.equal(weights(run), expected)


def test_a_finished_run_notices_that_its_data_has_changed(train, own_data, capfd):
    data, change = own_data
    run = train(*SAVING, *data)
    before = run.summary()["final"]["val/loss"]
    change("val")
    assert train(*SAVING, *data, folder=run).summary()["final"]["val/loss"] != before
    assert "the val samples have changed" in capfd.readouterr().err
    change("train")
    with pytest.raises(UserError, match="had finished, but the train samples have changed"):
        train(*SAVING, *data, folder=run)
    assert run.summary()["status"] == "finished"


def test_the_best_checkpoint_is_chosen_among_losses_of_one_validation_set(train, own_data, capfd):
    data, change = own_data
    common = [*data, "callbacks=[checkpoint]", "callbacks.checkpoint.keep=1", "trainer.resume=auto"]
    common += callback("Logs", values="[1,2,3,7,5,6]")
    run = train(*common)
    assert train(*common, "trainer.steps=3", folder=run).checkpoints()["best"] == "step-000001"
    change("val")
    assert train(*common, "trainer.steps=6", folder=run).checkpoints()["best"] == "step-000005"
    assert "keep_best starts afresh" in capfd.readouterr().out
    assert sorted(int(folder.name[5:]) for folder in run.path.glob("checkpoints/*")) == [1, 5, 6]


def test_after_ctrl_c_no_earlier_validation_loss_passes_for_the_final_one(train, capfd):
    with pytest.raises(KeyboardInterrupt):
        train(
            "callbacks=[console,evaluate]", "trainer.steps=50", *callback("SignalAll", name="SIGINT"), *callback("Slow")
        )
    summary = train.folder.summary()
    assert "val/loss" not in summary["final"]
    assert ["validation", f"{summary['initial']['val/loss']:.3f}", "-"] in map(
        str.split, capfd.readouterr().out.split("\n")
    )


@pytest.mark.parametrize(
    "name", ["edge/trainer.json", "edge/model/config.json", "cloud/rank-1.json", "cloud/rank-1.safetensors"]
)
@pytest.mark.sampled(2)
def test_a_checkpoint_that_cannot_be_read_just_now_is_left_alone(train, tmp_path, name, capfd):
    common = "parallelism=ldt", "callbacks=[checkpoint]", "callbacks.checkpoint.every=1", "trainer.resume=auto"
    run = train(*common)
    file = run.path / "checkpoints/step-000002" / name
    aside = file.rename(tmp_path / "aside")
    file.symlink_to("/proc/self/mem")  # Reading it from its start is an I/O error, even for root.
    with pytest.raises(UserError, match=f"{name} .*Input/output error"):
        train(*common, "trainer.steps=3", folder=run)
    aside.replace(file)
    train(*common, "trainer.steps=3", folder=run)
    assert "Resume after step 2" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("run.json", "truncated"),
        ("run.json", "deleted"),
        ("run.json", "emptied"),
        ("config.yaml", "zeroed"),
        ("checkpoints.json", "overwritten"),
        ("summary.json", "truncated"),
        ("metrics.jsonl", "overwritten"),
        ("tensor_norms.jsonl", "overwritten"),
    ],
)
@pytest.mark.sampled(4)
def test_a_damaged_file_of_the_run_folder_is_rebuilt(train, name, how, capfd):
    run = train(*SAVING)
    run_id = run.identity().id
    damage(run.path / name, how, random.Random(1))
    train(*SAVING, "trainer.steps=3", folder=run)
    assert "Resume after step 2" in capfd.readouterr().out
    assert (run.identity().id, run.config()["trainer"]["steps"]) == (run_id, 3)
    assert (run.checkpoints()["newest"], run.summary()["steps"]) == ("step-000003", 3)
    for log in "metrics.jsonl", "tensor_norms.jsonl":
        assert [json.loads(line) for line in (run.path / log).open()][-1]["step"] == 3


def test_a_run_records_its_software(train, horseshoe, capfd, monkeypatch):
    monkeypatch.chdir(ROOT)
    (start,) = json.loads((train().path / "run.json").read_text())["starts"]
    assert start["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert horseshoe("--version") == 0
    printed = capfd.readouterr().out
    assert printed.startswith(f"horseshoe {start['versions']['horseshoe']}")
    if (ROOT / ".git").exists():
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
        assert start["git"]["horseshoe"].removesuffix("-dirty") == commit
        assert commit in printed

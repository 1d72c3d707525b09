import json
import re
import shutil

import pytest
import torch

from framework import RunFailed, UserError
from framework.runs.folder import RunFolder
from tests import oracle
from tests.helpers import read_all_wandb
from tests.plugins import callback

SAVING = "callbacks=[evaluate,checkpoint,export]"


def weights(run):
    return oracle.flat(oracle.load(run.path / "hf").parameters())


def numbers(run):
    """All but the times, and the bytes that depend on them."""
    return [
        {key: value for key, value in row.items() if not key.startswith(("perf/", "link/"))} for row in run.metrics()
    ]


def steps_of(run):
    return sorted(int(folder.name[5:]) for folder in run.path.glob("checkpoints/step-*"))


def resumed_after(capfd):
    return list(map(int, re.findall(r"Resume after step (\d+)", capfd.readouterr().out)))


def sizes(text):
    return [f"parallelism{size}" if size[0] == "=" else f"parallelism.{size}" for size in text.split()]


@pytest.mark.parametrize(
    "settings",
    [
        sizes("=ldt dp=2 zero_stage=2"),
        [*sizes("tp=2 sequence_parallel=true recompute=true"), "optimizer/clip=zclip"],
        ["precision=fp16", "precision.param_dtype=fp16", "precision.loss_scale.growth_interval=2"],
    ],
    ids=["ldt", "tp", "fp16"],
)
def test_a_resumed_run_is_bit_identical(train, settings, capfd):
    """It resumes within the clipping's warm-up, with dropout, and continues past the end of an epoch."""
    common = [*settings, "trainer.steps=10", SAVING, *callback("Tally")]
    common += ["model.architecture.hidden_dropout=0.1", "model.architecture.attention_dropout=0.2"]
    common += ["model.architecture.num_layers=3", "callbacks.checkpoint.every=3", "callbacks.checkpoint.keep=null"]
    whole = train(*common)
    assert steps_of(whole) == [3, 6, 9, 10]
    resumed = train(*common, f"trainer.resume={whole.path}/checkpoints/step-000003")
    assert resumed_after(capfd) == [3]
    assert numbers(resumed) == numbers(whole)
    assert torch.equal(weights(resumed), weights(whole))


def test_dropout_is_on_in_training_only_and_the_same_under_any_pipeline(train):
    common = "parallelism.microbatches=4", "callbacks=[evaluate]", "data.test_path=null", "trainer.steps=1"
    plain = train(*common).metrics()
    for kind in "hidden", "attention":
        dropout = f"model.architecture.{kind}_dropout=0.3"
        single, split = (train(*common, dropout, *more).metrics() for more in ([], sizes("=dualpipev recompute=true")))
        assert single[0] == plain[0]
        assert single[1]["clip/max_grad_norm"] != pytest.approx(plain[1]["clip/max_grad_norm"], rel=1e-3)
        assert single[1]["clip/max_grad_norm"] == pytest.approx(split[1]["clip/max_grad_norm"], rel=1e-5)


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        ("shallow", ["=ldt tp=2 dp=2 zero_stage=3", "=pp", "dp=3 zero_stage=1", "=ldt edge_tp=2 layers=[2,1,0]"]),
        ("untied", ["=vpp", "tp=2 dp=2 zero_stage=2"]),
    ],
)
def test_each_step_under_another_layout(train, models, uneven, model, layouts, capfd):
    common, run = [*oracle.overrides(models[model], uneven)[:-1], SAVING, "trainer.resume=auto"], None
    for step, layout in enumerate(layouts, start=1):
        stop = callback("StopAt", step=step if step < len(layouts) else 99)
        run = train(*common, *sizes(layout), *stop, folder=run)
    assert resumed_after(capfd) == list(range(1, len(layouts)))
    oracle.assert_invariant(run, oracle.fine_tune(models[model], uneven))


def test_a_crashed_job_repeats_its_command(train, tmp_path, capfd):
    common = "trainer.steps=6", "callbacks=[wandb,checkpoint]", "callbacks.checkpoint.every=2", "trainer.resume=auto"
    with pytest.raises(RunFailed):
        train(*common, *callback("Raise", step=4), *callback("Slow"))
    run = train(*common, "optimizer.lr=2e-4", folder=train.folder)
    out = capfd.readouterr().out
    assert "Resume after step 2" in out
    assert "applied: optimizer.lr: 0.0001 -> 0.0002" in out
    assert [row["step"] for row in run.metrics()] == [1, 2, 3, 4, 5, 6]
    assert [json.loads(line)["step"] for line in (run.path / "metrics.superseded.jsonl").open()] == [3, 4]
    first, second = read_all_wandb(run.path)
    assert first["run"].run_id == second["run"].run_id
    assert [row["step"] for row in first["history"] + second["history"]] == [1, 2, 3, 4, 5, 6]

    before = (run.path / "ranks.json").read_text()
    train(*common, "optimizer.lr=2e-4", folder=run)
    assert (run.path / "ranks.json").read_text() == before


def test_another_folder_continues_the_wandb_run_and_a_chosen_checkpoint_forks_it(train):
    common = "callbacks=[wandb,checkpoint]", "optimizer/lr_schedule=constant"
    first = train(*common)
    own_files = (file for file in first.path.rglob("*") if file.is_file() and not file.is_symlink())
    before = {file: file.read_bytes() for file in own_files}  # W&B links to a log that runs may share.
    second = train(*common, "trainer.steps=3", f"trainer.resume={first.path}")
    fork = train(*common, "trainer.steps=3", f"trainer.resume={first.path}/checkpoints/step-000002")
    ids = [read_all_wandb(run.path)[0]["run"].run_id for run in (first, second, fork)]
    assert ids[0] == ids[1] != ids[2]
    assert numbers(second) == numbers(fork)
    assert [row["step"] for row in second.metrics()] == [1, 2, 3]
    assert all(file.read_bytes() == content for file, content in before.items())


def test_what_cannot_be_applied_is_refused_before_launch(train, tmp_path):
    run = train("callbacks=[checkpoint]")
    refusals = {
        "seed=1": "seed .*0 .*1",
        "trainer.batch_size=4": "trainer.batch_size .*8 .*4",
        "model.architecture.num_layers=4": "num_layers .*8 .*4",
        "data.path=bundled:tickets": "data.path .*data.on_change",
        "trainer.steps=1": "step 2",
        f"trainer.resume={tmp_path}": f"trainer.resume={tmp_path} ",
    }
    for override, message in refusals.items():
        with pytest.raises(UserError, match=message):
            train(f"trainer.resume={run.path}", override)
        assert not train.folder.path.exists()
    with pytest.raises(UserError, match="has no complete checkpoint"):
        train(f"trainer.resume={train().path}")


def test_a_damaged_checkpoint_is_named_and_skipped(train, capfd):
    common = "parallelism=ldt", "callbacks=[checkpoint]", "callbacks.checkpoint.every=1", "callbacks.checkpoint.keep=9"
    run = train(*common, "trainer.steps=6")
    expected = numbers(run)
    folder = {step: run.path / f"checkpoints/step-{step:06}" for step in range(1, 7)}
    damaged = [
        folder[6] / "cloud/rank-1.safetensors",
        folder[5] / "edge/rank-0.safetensors",
        folder[4] / "edge/trainer.json",
        folder[3] / "cloud/rank-1.json",
    ]
    damaged[0].write_bytes(damaged[0].read_bytes()[:-1])
    damaged[1].write_bytes(damaged[1].read_bytes()[:-1] + b"\x55")
    damaged[2].write_text(damaged[2].read_text().replace('"accepted": 4', '"accepted": 5'))
    damaged[3].write_text(damaged[3].read_text()[:50])
    shutil.rmtree(folder[2] / "cloud")

    (run.path / "summary.json").unlink()
    train(*common, "trainer.steps=6", "trainer.resume=auto", folder=run)
    out, err = capfd.readouterr()
    assert "Resume after step 1" in out
    assert all(str(file) in err for file in damaged)
    assert "step-000002 is skipped" in err
    assert numbers(run) == expected

    for file in run.path.glob("checkpoints/step-*/cloud/*.safetensors"):
        file.unlink()
    with pytest.raises(UserError, match="no complete checkpoint"):
        train(*common, "trainer.steps=7", "trainer.resume=auto", folder=run)
    assert numbers(run) == expected

    record = folder[6] / "edge/trainer.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 2}))
    with pytest.raises(UserError, match=r"trainer\.json .*format 2"):
        train(*common, f"trainer.resume={run.path}")


def test_the_newest_and_the_best_are_kept(train):
    losses = callback("Logs", values="[5,4,1,2,3,3,3,3,3]")
    run = train("trainer.steps=9", "callbacks=[checkpoint]", "callbacks.checkpoint.every=2", *losses)
    assert steps_of(run) == [3, 8, 9]
    assert (run.checkpoints()["best"], run.checkpoints()["newest"]) == ("step-000003", "step-000009")
    timed = ["callbacks.checkpoint.every_minutes=0.002", "callbacks.checkpoint.keep=null", *callback("Slow")]
    assert steps_of(train("trainer.steps=3", "callbacks=[checkpoint]", *timed)) == [1, 2, 3]


def test_a_full_disk_harms_no_earlier_checkpoint(train, capfd):
    common = "parallelism=ldt", "trainer.steps=4", "callbacks=[checkpoint]", "callbacks.checkpoint.every=1"
    with pytest.raises(RunFailed, match=r"step 4 was not saved.*File too large"):
        train(*common, "callbacks.checkpoint.keep=1", *callback("FillDisk", step=3))
    run, expected = train.folder, numbers(train.folder)
    assert "step 3 was not saved" in capfd.readouterr().err
    assert [folder.name for folder in (run.path / "checkpoints").iterdir()] == ["step-000002"]
    assert numbers(train(*common, "trainer.resume=auto", folder=run)) == expected
    assert resumed_after(capfd) == [2]


def test_each_site_has_its_own_folder_and_the_edge_can_replace_the_clouds(train, models, uneven, tmp_path):
    common = [*oracle.overrides(models["tied"], uneven)[:-1], SAVING, *sizes("=ldt pp=3"), "trainer.resume=auto"]
    common += [f"trainer.checkpoint_dir={tmp_path}/home", f"trainer.cloud_checkpoint_dir={tmp_path}/rented"]

    def shard_files(where):
        return sorted("/".join(file.parts[-3:]) for file in (tmp_path / where).rglob("*.safetensors"))

    run = train(*common, *callback("StopAt", step=1))
    assert shard_files("home") == ["step-000001/edge/rank-0.safetensors"]
    assert shard_files("rented") == [f"step-000001/cloud/rank-{rank}.safetensors" for rank in (1, 2)]
    assert not (run.path / "checkpoints").exists()

    train(*common, *callback("StopAt", step=3), "callbacks.checkpoint.copy_cloud=true", folder=run)
    shutil.rmtree(tmp_path / "rented")
    oracle.assert_invariant(train(*common, folder=run), oracle.fine_tune(models["tied"], uneven))
    assert run.metrics()[4]["step"] == 4
    assert not (run.path / "metrics.superseded.jsonl").exists()  # It resumed from step 3.


def test_a_run_that_dies_before_its_first_checkpoint_remembers_what_it_resumed_from(train, capfd):
    first = train("callbacks=[checkpoint]")
    with pytest.raises(RunFailed):
        train("trainer.steps=4", f"trainer.resume={first.path}", *callback("Raise", step=3))
    run = train("trainer.steps=4", "trainer.resume=auto", folder=train.folder)
    assert resumed_after(capfd) == [2, 2]
    assert [row["step"] for row in run.metrics()] == [1, 2, 3, 4]


def test_a_moved_run_keeps_to_its_own_checkpoints_and_a_copy_leaves_the_originals_alone(train, tmp_path, capfd):
    run = train("callbacks=[checkpoint]")
    moved = run.path.rename(tmp_path / "moved")
    train("callbacks=[checkpoint]", "trainer.steps=3", f"trainer.checkpoint_dir={tmp_path}/disk", folder=run)
    train("trainer.steps=3", f"trainer.resume={moved}")
    assert resumed_after(capfd) == [2]
    copy = RunFolder(shutil.copytree(run.path, tmp_path / "copy"))
    with pytest.raises(UserError, match="is a copy of"):
        train("trainer.steps=4", f"trainer.checkpoint_dir={tmp_path}/disk", "trainer.resume=auto", folder=copy)


def test_a_stop_holds_until_a_setting_changes(train):
    common = "callbacks=[checkpoint,timeline]", "trainer.steps=9", "trainer.resume=auto", "optimizer.lr=1e30"
    run = train(*common, "optimizer.clip.patience=1")
    stopped = run.summary()
    assert "not finite" in stopped["reason"]
    assert train(*common, "optimizer.clip.patience=1", folder=run).summary() == stopped
    assert train(*common, "optimizer.clip.patience=2", folder=run).summary()["steps"] == stopped["steps"] + 1
    assert "NaN" not in next(run.path.glob("checkpoints/*/*/trainer.json")).read_text()  # which is not JSON


def test_a_folder_that_cannot_be_written_is_found_before_the_first_step(train, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"rank 1 .*trainer\.cloud_checkpoint_dir"):
        train("parallelism=ldt", "callbacks=[checkpoint]", f"trainer.cloud_checkpoint_dir={tmp_path}/file")
    assert train.folder.metrics() == []

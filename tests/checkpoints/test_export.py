import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from framework import UserError
from framework.checkpoints.changes import same_validation
from framework.cli.export import main
from framework.config.composition import compose, resolve
from framework.config.settings import flatten
from framework.launch.stored_settings import StoredRun, over_stored
from framework.runs.folder import RunFolder
from tests import oracle
from tests.plugins import callback

FORMAT_1 = Path(__file__).parent / "format1"
"""Run folders that every later version must open. They are never written again."""


def test_export_merges_the_shard_files_of_both_sites(train, tmp_path):
    run = train(
        *("parallelism=ldt", "parallelism.tp=2", "parallelism.dp=2", "parallelism.zero_stage=3"),
        *(
            "model.architecture.num_layers=4",
            "callbacks=[checkpoint,export]",
            f"trainer.cloud_checkpoint_dir={tmp_path}/rented",
        ),
    )
    expected = oracle.load(run.path / "hf").state_dict()
    assert main([str(run.path), "--to", str(tmp_path / "whole")]) == 0
    torch.testing.assert_close(oracle.load(tmp_path / "whole").state_dict(), expected, rtol=0, atol=0)

    edge, cloud = str(run.path / "checkpoints/step-000002"), str(next(tmp_path.glob("rented/*/step-000002")))
    main([cloud, edge, "--to", str(tmp_path / "small"), "--dtype", "bf16", "--shard-gb", "0.0001"])
    shards = list(tmp_path.glob("small/*.safetensors"))
    assert len(shards) > 2
    for name, tensor in (item for shard in shards for item in load_file(shard).items()):
        assert torch.equal(tensor, expected[name].bfloat16())
    assert AutoTokenizer.from_pretrained(tmp_path / "small").chat_template

    mistakes = {
        edge: "If the cloud's shards lie elsewhere",
        cloud: "Name the edge's too",
        str(tmp_path): "no checkpoint",
    }
    for given, message in mistakes.items():
        with pytest.raises(UserError, match=message):
            main([given, "--to", str(tmp_path / "none")])
    with pytest.raises(UserError, match=f"--to {tmp_path}/whole"):
        main([str(run.path), "--to", str(tmp_path / "whole")])


def test_format_1_still_opens(train, tmp_path, capfd):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "old")
    main([str(run), "--to", str(tmp_path / "hf")])
    assert oracle.load(tmp_path / "hf").num_parameters() == 264 * 4 + 2 * (16 * 4 + 4 * 8 + 3 * 8 * 4 + 2 * 4) + 4

    settings = (FORMAT_1 / "overrides.txt").read_text().split()
    resumed = train(*settings, f"data.path={FORMAT_1}/data.jsonl", f"trainer.resume={run}/checkpoints/step-000002")
    assert "Resume after step 2" in capfd.readouterr().out
    then = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    for row, wanted in zip(resumed.metrics(), then, strict=True):
        for name in "train/loss", "train/lr", "clip/weight_norm", "clip/moving_avg_max_grad_norm":
            assert row[name] == pytest.approx(wanted[name], rel=1e-5)


def test_a_run_of_bfe759d_is_known_as_finished_exports_and_resumes(horseshoe, tmp_path, monkeypatch, capfd):
    """That release made it, in format 1 with more keys, by these overrides and in a folder with this data."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1.with_name("format1_bfe759d"), tmp_path / "old"))
    command = "train", *Path("overrides.txt").read_text().split()
    assert horseshoe(*command, "hydra.run.dir=run", "trainer.resume=auto") == 0
    assert "has finished already" in capfd.readouterr().out
    assert horseshoe("export", "run", "--to", "again") == 0
    assert Path("again/model.safetensors").read_bytes() == Path("run/hf/model.safetensors").read_bytes()

    assert horseshoe(*command, "hydra.run.dir=fork", "trainer.resume=run/checkpoints/step-000002") == 0
    then, now = (RunFolder(Path(name)).metrics()[-1] for name in ("run", "fork"))
    assert all(now[name] == pytest.approx(then[name], rel=1e-5) for name in ("train/loss", "val/loss"))
    assert horseshoe(*command, "trainer.steps=5", "hydra.run.dir=run", "trainer.resume=auto") == 0
    assert RunFolder(Path("run")).summary()["exported_step"] == 5


def test_a_format_1_run_keeps_its_clipping_policy_until_another_is_chosen(train, tmp_path, capfd):
    old = shutil.copytree(FORMAT_1 / "run", tmp_path / "old")
    kept = [word for word in (FORMAT_1 / "overrides.txt").read_text().split() if not word.startswith("trainer.steps")]
    settings = *kept, f"data.path={FORMAT_1}/data.jsonl", "callbacks=[checkpoint]"
    first = train(*settings, "trainer.steps=5", f"trainer.resume={old}")
    second = train(*settings, "trainer.steps=6", f"trainer.resume={first.path}")
    for run in first, second:
        assert run.config()["optimizer"]["clip"] == RunFolder(old).config()["optimizer"]["clip"]
        assert run.identity().choices["optimizer/clip"] == "adaptive"
    assert "reset" not in capfd.readouterr().out

    chosen = train(*settings, "trainer.steps=6", f"trainer.resume={first.path}", "optimizer/clip=tensorwise")
    assert "the clipping statistics are reset" in capfd.readouterr().out
    assert chosen.config()["optimizer"]["clip"] == train(*settings).config()["optimizer"]["clip"]
    assert chosen.identity().choices["optimizer/clip"] == "tensorwise"


def test_a_format_1_run_has_the_same_validation_set_until_its_settings_change():
    stored = {"config": RunFolder(FORMAT_1 / "run").config()}
    settings = [*(FORMAT_1 / "overrides.txt").read_text().split(), f"data.path={stored['config']['data']['path']}"]
    for more, is_same in ([], True), (["data.system=Hi"], False):
        config = resolve(over_stored(compose([*settings, *more]), StoredRun(stored["config"]))[0])
        assert same_validation(stored, {"config": config}) == is_same


@pytest.mark.parametrize("name", ["run", "adapters"])
def test_the_command_of_a_format_1_run_still_knows_its_folder(horseshoe, tmp_path, monkeypatch, name):
    """Its config lacks the later keys, and has fp32 and 1,024 tokens where the same command now gives `auto`."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "old"))
    stored, today = (
        RunFolder(Path(name)).config(),
        resolve(compose(["model=tiny", "optimizer/clip=adaptive", "callbacks=[checkpoint]"])),
    )
    assert flatten(today).keys() <= flatten(stored).keys()
    command = "train", *Path("overrides.txt").read_text().split(), f"hydra.run.dir={name}", "trainer.resume=auto"
    assert horseshoe(*command) == 0
    assert RunFolder(Path(name)).has_config(stored, None)


def test_the_newest_of_one_run_is_taken_from_any_of_its_folders_and_two_runs_are_refused(train, tmp_path, capfd):
    run = train("callbacks=[checkpoint]")
    elsewhere = f"trainer.checkpoint_dir={tmp_path}/a", "trainer.steps=3", "trainer.resume=auto"
    train("callbacks=[checkpoint]", *elsewhere, folder=run)
    main([str(run.path), "--to", str(tmp_path / "hf")])
    assert "Step 3 is in" in capfd.readouterr().out
    with pytest.raises(UserError, match="different runs"):
        main([str(run.path), str(FORMAT_1 / "run"), "--to", str(tmp_path / "both")])


def test_format_1_with_adapters_still_opens(train, tmp_path):
    run, settings = FORMAT_1 / "adapters", (FORMAT_1 / "overrides.txt").read_text().split()
    main([str(run), "--to", str(tmp_path / "adapter"), "--adapter"])
    then, now = (load_file(folder / "adapter/adapter_model.safetensors") for folder in (run, tmp_path))
    torch.testing.assert_close(now, then, rtol=0, atol=0)

    settings += ["peft=lu_lora", "peft.rank=2", f"data.path={FORMAT_1}/data.jsonl"]
    resumed = train(*settings, f"trainer.resume={run}/checkpoints/step-000002").metrics()[-1]
    wanted = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    for name in "train/loss", "clip/max_grad_norm", "clip/weight_norm":
        assert resumed[name] == pytest.approx(wanted[name], rel=1e-5)


@pytest.mark.parametrize("layout", ["parallelism=single", "parallelism=ldt"])
def test_the_best_step_survives_resumes_into_new_folders_and_the_loss_of_the_old_ones(
    train, horseshoe, tmp_path, layout
):
    losses = callback("Logs", values="[3,1,2,2,2,2,2]")
    common = layout, "callbacks=[checkpoint,export]", "callbacks.export.best=true", *losses
    first = train(*common, "trainer.steps=3")
    best = (first.path / "hf/model.safetensors").read_bytes()
    second = train(*common, "trainer.steps=5", f"trainer.resume={first.path}")
    evaluated = train(*common[:3], "trainer.skip_train=true", f"trainer.resume={first.path}")
    assert (evaluated.path / "hf/model.safetensors").read_bytes() == best
    shutil.rmtree(first.path)
    third = train(*common, "trainer.steps=7", f"trainer.resume={second.path}")
    shutil.rmtree(second.path)
    assert (third.summary()["exported_step"], third.checkpoints()["best"]) == (2, "step-000002")
    assert horseshoe("export", third.path, "--best", "--to", tmp_path / "best") == 0
    assert all((folder / "model.safetensors").read_bytes() == best for folder in (third.path / "hf", tmp_path / "best"))

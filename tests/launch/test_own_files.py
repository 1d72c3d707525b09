"""A command deletes or overwrites only what Horseshoe wrote, and leaves the data's text to its owner."""

import json
import os
import stat
from pathlib import Path

import pytest

from framework import UserError
from framework.config.composition import compose, resolve
from framework.runs.folder import WRITTEN, RunFolder
from tests.helpers import Command, read_wandb

SHORT_ANSWERS = "callbacks.samples.max_tokens=2", "callbacks.score.max_tokens=2"


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine: true\n")


@pytest.mark.parametrize("resume", ["null", "auto"])
@pytest.mark.parametrize(
    "names",
    ["hf/model.gguf", "config.yaml", "run.json", "config.yaml metrics.jsonl", "checkpoints/step-000001/weights.pt"],
)
def test_a_folder_in_which_a_run_would_overwrite_something_is_refused(train, tmp_path, names, resume):
    folder = tmp_path / "mine"
    put(folder, *names.split())
    before = contents(folder)
    with pytest.raises(UserError, match=r"hydra\.run\.dir"):
        train("callbacks=[checkpoint,export]", f"trainer.resume={resume}", folder=RunFolder(folder))
    assert contents(folder) == before


def test_the_list_of_what_a_run_writes_is_whole_and_other_files_may_lie_beside_those(train, pairs, tmp_path):
    folder = tmp_path / "mine"
    put(folder, "notes.txt", "slurm-1.out")
    everything = "callbacks=[evaluate,samples,score,timeline,checkpoint,export,report]", *SHORT_ANSWERS
    settings = "objective=dpo", "peft=lora", f"data.path={pairs}/train.jsonl", f"data.val_path={pairs}/val.jsonl"
    train(*everything, *settings, folder=RunFolder(folder))
    listed = {path.relative_to(folder).parts[0] for pattern in WRITTEN for path in folder.glob(pattern)}
    assert {path.name for path in folder.iterdir()} - listed == {"notes.txt", "slurm-1.out"}


def test_exporting_again_keeps_the_users_files_and_drops_outdated_weights(train):
    run = train("callbacks=[checkpoint,export]")
    put(run.path, "hf/README.md", "hf/model.gguf", "hf/gguf/q4.bin", "hf/model-00001-of-00002.safetensors")
    weights = (run.path / "hf/model.safetensors").read_bytes()
    train("callbacks=[checkpoint,export]", "trainer.steps=3", "trainer.resume=auto", folder=run)
    assert all((run.path / "hf" / name).exists() for name in ("README.md", "model.gguf", "gguf/q4.bin"))
    assert [file.read_bytes() != weights for file in run.path.glob("hf/*.safetensors")] == [True]
    assert "hf/README.md" not in run.summary()["exports"]


def test_a_link_in_place_of_hf_is_followed_only_to_an_empty_folder_or_an_export(train, models, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    run = RunFolder(tmp_path / "run")
    run.path.mkdir()
    (run.path / "hf").symlink_to(elsewhere)
    for steps in 1, 2:
        train("callbacks=[checkpoint,export]", f"trainer.steps={steps}", "trainer.resume=auto", folder=run)
    assert (elsewhere / "model.safetensors").exists()

    (run.path / "hf").unlink()
    (run.path / "hf").symlink_to(models["tied"])
    before = contents(models["tied"])
    with pytest.raises(UserError, match=r"/hf|/tied"):
        train("callbacks=[checkpoint,export]", "trainer.steps=3", "trainer.resume=auto", folder=run)
    assert contents(models["tied"]) == before


def test_a_page_or_a_picture_replaces_only_one_of_ours(train, horseshoe, tmp_path):
    run = train()
    for name, command in {
        "a.html": ["compare", run.path],
        "a.png": ["replay", run.path],
        "a.svg": ["replay", run.path],
        "a.pdf": ["plan", "model=tiny", "--device=h100"],
    }.items():
        put(tmp_path, name)
        assert horseshoe(*command, "--to", tmp_path / name) == 2 and (tmp_path / name).read_text() == "mine: true\n"
        (tmp_path / name).unlink()
        assert [horseshoe(*command, "--to", tmp_path / name) for _ in range(2)] == [0, 0]
    put(tmp_path, "sweep/report.html")
    assert horseshoe("train", "-m", "model=tiny", "seed=1,2", f"hydra.sweep.dir={tmp_path}/sweep") == 2


def test_text_is_its_owners_an_export_follows_the_umask_and_nothing_is_left_in_the_temporary_folder(uneven, tmp_path):
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    data = f"data.path={uneven}/train.jsonl", f"data.val_path={uneven}/val.jsonl", "data.system=zwölf"
    callbacks = "callbacks=[wandb,samples,score,checkpoint,export,report]", "callbacks.report.data_text=true"
    settings = "model=tiny", "trainer.steps=1", "trainer.device=cpu", "callbacks.wandb.samples=true", *SHORT_ANSWERS
    environment = {"TMPDIR": str(scratch), "WANDB_PROJECT": "mine"}
    umask = os.umask(0o022)
    try:
        quoted = [word.replace("zwölf", "'zwölf'") for word in data]
        command = Command("train", *quoted, *callbacks, *settings, f"hydra.run.dir={tmp_path}/run", env=environment)
    finally:
        os.umask(umask)
    assert command.wait().code == 0, command.err

    run = tmp_path / "run"
    public = {
        file
        for file in contents(run)
        if all(each.stat().st_mode & stat.S_IROTH for each in (file, *file.parents[: len(file.parts) - len(run.parts)]))
    }
    words = "zwölf".encode(), json.dumps("zwölf")[1:-1].encode()
    with_text = {file for file, content in contents(run).items() if any(word in content for word in words)}
    assert with_text >= {run / "samples.json", run / "scores.jsonl", run / "config.yaml"} and not with_text & public
    assert public >= {run / "metrics.jsonl", *(run / "hf").iterdir()}
    assert [path.name for path in scratch.iterdir() if "wandb" in path.name] == []
    assert read_wandb(run)["run"].project == "mine"


@pytest.mark.parametrize(("own", "kinds"), [([], "all"), (["data.pseudonyms.kinds=[email]"], ["email"])])
def test_a_cloud_that_may_read_pseudonyms_turns_them_on(own, kinds):
    assert resolve(compose(["link.cloud_may_read=pseudonyms", *own]))["data"]["pseudonyms"]["kinds"] == kinds


def test_pruning_keeps_what_a_user_has_put_into_a_checkpoint(train, capfd):
    common = "parallelism=ldt", "callbacks=[checkpoint]", "callbacks.checkpoint.keep=1", "callbacks.checkpoint.every=1"
    run = train(*common)
    own = [run.checkpoint_root / "step-000002" / name for name in ("edge/model/model.gguf", "notes.txt")]
    for file in own:
        file.write_text("mine")
    train("trainer.steps=4", "trainer.resume=auto", *common, folder=run)
    assert sorted(filter(Path.is_file, (run.checkpoint_root / "step-000002").rglob("*"))) == own
    assert sorted(each.name for each in run.checkpoint_root.iterdir()) == ["step-000002", "step-000004"]

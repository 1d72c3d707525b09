import datetime
import json
import os
import shutil
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from framework import UserError
from framework.config.composition import compose, resolve
from framework.config.settings import flatten
from framework.launch.stored_settings import StoredRun, over_stored
from framework.runs.folder import RunFolder
from framework.runs.migration import options_chosen_by
from framework.runs.schemas import TEMPLATE_DATE
from tests.helpers import read_wandb

MAIN = "+exp=ldt_sft data.path=mine.jsonl data.template=plain parallelism.tp=2 callbacks.checkpoint.keep=null"
TUNED = (
    "model=tiny model.architecture.num_layers=3 peft=lora peft.rank=2 precision=bf16 link/codec=int8 trainer.steps=9"
)
SIZES = "num_layers", "hidden_size", "ffn_hidden_size", "kv_channels"
GONE = "no such key"


def over(config, stored, first=()):
    return over_stored(config, StoredRun(stored, options_chosen_by(first)))[0]


def resumed(first, second, config_dir=None):
    """What the second command changes in the settings of the first."""
    earlier, options = over_stored(compose(first.split(), config_dir), None)
    stored = resolve(earlier)
    config, _ = over_stored(compose([*second.split(), "trainer.resume=auto"], config_dir), StoredRun(stored, options))
    old = flatten(stored) | {"trainer.resume": "auto"}
    new = flatten(resolve(config))
    return {key: new.get(key, GONE) for key in old | new if old.get(key, GONE) != new.get(key, GONE)}


@pytest.mark.parametrize(
    ("first", "second", "changes"),
    [
        (MAIN, "", {}),
        (MAIN, "+exp=ldt_sft", {}),
        (MAIN, "parallelism=ldt parallelism.edge_tp=2", {"parallelism.edge_tp": 2}),
        (
            MAIN,
            "callbacks.score.count=5 callbacks.checkpoint.keep=2",
            {"callbacks.score.count": 5, "callbacks.checkpoint.keep": 2},
        ),
        (MAIN, "data=ticket_pairs", {"data.path": "bundled:ticket_pairs"}),
        ("data=ticket_pairs data.path=mine.jsonl", "data=ticket_pairs", {}),
        (f"{MAIN} parallelism.pp=3 parallelism.sequence_parallel=true", "+exp=ldt_sft parallelism=ldt", {}),
        (f"{MAIN} callbacks.score.count=100 callbacks.score.max_tokens=256", "+exp=ldt_sft", {}),
        (MAIN, "callbacks.checkpoint={every:2}", {"callbacks.checkpoint.every": 2}),
        ("optimizer.betas.1=0.9", "optimizer.betas.1=0.9", {}),
        ("optimizer.groups=[{pattern:x}]", "optimizer=adamw", {}),
        ("data.val_path={a:x}", "data.val_path={b:y}", {"data.val_path.a": GONE, "data.val_path.b": "y"}),
        ("+data.template_args={a:1,b:2}", "~data.template_args.a", {"data.template_args.a": GONE}),
        (TUNED, "model=tiny peft=lora", {}),
        ("model=tiny model.path=mine " + " ".join(f"model.architecture.{key}=6" for key in SIZES), "model=tiny", {}),
        (
            TUNED,
            "precision=auto link/codec=int4",
            {"precision.dtype": "auto", "link.codec.bits": 4, "link.codec.group_size": 32},
        ),
        (TUNED, "trainer.epochs=2", {"trainer.steps": None, "trainer.epochs": 2}),
        (TUNED, "~optimizer.eps +optimizer.amsgrad=true", {"optimizer.eps": GONE, "optimizer.amsgrad": True}),
        (
            "optimizer.lr_schedule.warmup_steps=4",
            "optimizer.lr_schedule.warmup_fraction=0.05",
            {"optimizer.lr_schedule.warmup_steps": None},
        ),
        ("+exp=ldt_dpo optimizer.lr=0.5 objective.beta=0.3", "+exp=ldt_dpo", {"optimizer.lr": 2e-5}),
        ("link.site=edge link.cloud_may_read=pseudonyms", "", {"link.cloud_may_read": None}),
        ("data.system='a\\${b}'", "", {}),
    ],
)
def test_a_command_changes_only_what_it_sets(first, second, changes):
    assert resumed(first, second) == changes


@pytest.mark.parametrize("choice", ["parallelism=pp", "parallelism=single", "optimizer/clip=fixed", "peft=qlora"])
def test_an_option_of_another_class_brings_its_whole_section(choice):
    stored = resolve(compose([*MAIN.split(), "peft=lora", "peft.rank=2", "optimizer.clip.max_norm=3"]))
    section = choice.partition("=")[0].replace("/", ".")
    expected = OmegaConf.create(stored)
    OmegaConf.update(expected, section, OmegaConf.select(compose([choice]), section), merge=False)
    assert over(compose([choice]), stored) == expected


def test_an_item_of_a_stored_list_cannot_be_changed_alone():
    with pytest.raises(UserError, match=r"optimizer\.betas\.1"):
        resumed("optimizer.betas=[0.8,0.9]", "optimizer.betas.1=0.95")


@pytest.mark.parametrize("command", ["", MAIN, TUNED, "+exp=ldt_qwen3_8b precision=fp8", "+exp=ldt_dpo optimizer=muon"])
def test_the_options_of_an_older_run_follow_from_its_overrides(command):
    assert options_chosen_by(command.split()) == over_stored(compose(command.split()), None)[1]


def test_a_run_that_has_recorded_no_start_keeps_the_date_of_its_template(tmp_path):
    run = RunFolder(shutil.copytree(Path(__file__).parents[1] / "checkpoints/format1/run", tmp_path / "run"))
    noon = datetime.datetime(2025, 3, 4, 12).timestamp()
    os.utime(run.path / "run.json", (noon, noon))
    assert run.revisions() == {TEMPLATE_DATE: "2025-03-04"}


@pytest.mark.parametrize("choice", ["data=mine", "+exp=mine"])
def test_a_file_on_hydras_search_path_sets_only_its_own_keys(tmp_path, choice):
    files = {
        "data": "defaults: [tickets, _self_]\nmax_length: 77",
        "exp": "# @package _global_\ndata: {max_length: 77}",
    }
    for group, content in files.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "mine.yaml").write_text(content)
    first = "seed=3 data.shuffle=false callbacks.checkpoint.keep=null"
    assert resumed(first, f"hydra.searchpath=['file://{tmp_path}'] {choice}") == {"data.max_length": 77}


def test_a_list_of_callbacks_says_which_there_are_and_each_keeps_its_settings():
    stored = resolve(compose([*MAIN.split(), "callbacks.score.count=5"]))
    now = resolve(over(compose(["callbacks=[score_tickets,checkpoint,parity]"]), stored, MAIN.split()))["callbacks"]
    assert list(now) == ["score", "checkpoint", "parity"]
    assert (now["score"]["count"], now["checkpoint"]["keep"], now["parity"]["every"]) == (5, None, 100)


def test_a_file_of_the_users_and_a_change_by_a_script_count_as_set(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/mine.yaml").write_text("defaults: [tickets, _self_]\nmax_length: 77\n")
    first = "data=mine data.max_length=50 data.template=plain"
    assert resumed(first, "data=mine", tmp_path) == {"data.max_length": 77}

    stored = resolve(compose(["seed=4", "trainer.steps=9"]))
    config = compose()
    config.trainer.steps = 12
    now = over(OmegaConf.merge(config, {"optimizer": {"lr": 0.5}}), stored)
    assert (now.seed, now.trainer.steps, now.optimizer.lr) == (4, 12, 0.5)


@pytest.mark.parametrize(
    "code",
    [
        "optimizer.clip._target_=framework.system.disk.write",
        "model.family=mine.Family",
        "model.architecture.layer_spec=mine.spec",
        "precision.lower_precision_safe_modules=[mine.Linear]",
        "callbacks.score.function=mine.score",
        "+optimizer.inner._target_=os.system",
        "+data.template_args.x=\"${oc.decode:${oc.env:HORSESHOE_UNSET,'{_target_:os.system}'}}\"",
    ],
)
def test_code_in_a_stored_run_must_be_named_by_the_command_too(code):
    stored = OmegaConf.to_container(compose(["model=tiny", "callbacks=[score]", code]))
    with pytest.raises(UserError, match=r"add: \S+=") as refusal:
        over(compose(["trainer.resume=auto"]), stored)
    advice = str(refusal.value).rpartition("add: ")[2]
    assert resolve(over(compose(["trainer.resume=auto", advice]), stored))["model"]["path"] is None


def test_a_run_is_evaluated_and_resumed_by_its_folder_alone(horseshoe, tmp_path, monkeypatch):
    """The release made this run, with its own template and system prompt, and kept all its checkpoints."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "checkpoints/format1_bfe759d", tmp_path / "old"))
    run = RunFolder(Path("run"))
    template = Path("run/hf/chat_template.jinja").read_text()
    loss = run.metrics()[-1]["val/loss"]
    assert horseshoe("train", "trainer.resume=run", "trainer.skip_train=true", "hydra.run.dir=evaluated") == 0
    assert RunFolder(Path("evaluated")).summary()["final"]["val/loss"] == pytest.approx(loss, rel=1e-5)
    assert Path("evaluated/hf/chat_template.jinja").read_text() == template

    in_place = "train", "trainer.resume=auto", "hydra.run.dir=run"
    assert horseshoe(*in_place, "trainer.skip_train=true", "callbacks=[evaluate]") == 0
    assert horseshoe(*in_place, "trainer.steps=8") == 0
    assert [each.name[-1] for each in sorted(run.checkpoint_root.iterdir())] == list("2468")
    assert horseshoe(*in_place, "trainer.stepz=9") == 2


def test_a_run_that_ended_before_its_first_step_has_its_settings_too(train):
    with pytest.raises(UserError, match=r"export\.best"):
        train("optimizer.lr=0.5", "callbacks=[export]", "callbacks.export.best=true")
    assert train("trainer.resume=auto", folder=train.folder).config()["optimizer"]["lr"] == 0.5


def test_a_run_finds_its_files_from_another_folder_and_an_evaluation_changes_no_setting(
    horseshoe, uneven, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(uneven, tmp_path / "project"))
    Path("names.txt").write_text("Zwölf\n")
    first = "model=tiny", "data.path=tr*.jsonl", "data.pseudonyms.names=names.txt", "trainer.checkpoint_dir=ck"
    first += "callbacks=[checkpoint,export]", "callbacks.checkpoint.every=1", "callbacks.checkpoint.keep=1"
    assert horseshoe("train", *first, "trainer.steps=1", "trainer.device=cpu", "hydra.run.dir=run") == 0
    monkeypatch.chdir(tmp_path)
    assert horseshoe("generate", "project/run/hf", "Hello", "--max-tokens=1", "trainer.device=cpu") == 0
    again = "train", "trainer.resume=auto", "hydra.run.dir=project/run"
    for more in ["callbacks.checkpoint.keep=null"], ["trainer.skip_train=true", "callbacks=[]"], ["trainer.steps=3"]:
        assert horseshoe(*again, *more) == 0
    assert len(list(tmp_path.glob("project/ck/*/step-*"))) == 3 and not Path("ck").exists()


def test_a_value_from_the_environment_is_stored_nowhere_and_is_read_again(horseshoe, tmp_path, monkeypatch, capfd):
    for name, value in {"KEY": "hunter2-secret", "BATCH": "4", "PROMPT": "zebra crossing"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    own = ["+callbacks.own._target_=tests.plugins.NeedsKey", "+callbacks.own.key='Bearer ${oc.env:KEY}'"]
    own += ["+callbacks.own.again=['${callbacks.own.key}']", "data.system=${oc.env:PROMPT}"]
    first = (
        "model=tiny",
        "data.max_samples=8",
        "trainer.batch_size='${oc.decode:${oc.env:BATCH}}'",
        "trainer.device=cpu",
    )
    assert horseshoe("train", *first, *own, "trainer.steps=1", "hydra.run.dir=run") == 0
    assert horseshoe("train", "-m", *first, *own, "trainer.steps=1", "seed=1,2", "hydra.sweep.dir=sweep") == 0
    resuming = "train", "trainer.resume=auto", "hydra.run.dir=run", own[0]
    assert horseshoe(*resuming, "trainer.steps=2") == horseshoe("export", "run", "--to", "model", "--data-text") == 0
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        assert b"hunter2" not in file.read_bytes() and b"zebra" not in file.read_bytes(), file
    assert read_wandb(Path("sweep/0"))["config"]["callbacks.own.again"] == ["Bearer ${oc.env:KEY}"]
    assert json.loads(Path("model/horseshoe.json").read_text())["data"]["system"] == "${oc.env:PROMPT}"

    capfd.readouterr()
    assert horseshoe(*resuming, "trainer.batch_size=4") == 0 and "has finished already" in capfd.readouterr().out
    monkeypatch.setenv("BATCH", "2")
    assert horseshoe(*resuming) == 2 and "trainer.batch_size" in capfd.readouterr().err
    monkeypatch.delenv("KEY")
    assert horseshoe(*resuming) == 2 and "'KEY'" in capfd.readouterr().err

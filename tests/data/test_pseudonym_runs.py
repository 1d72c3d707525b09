"""Pseudonyms in real runs: what is trained, shown, stored and resumed."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from framework import UserError
from framework.cli import data, export, generate
from framework.runs.folder import RunFolder
from framework.system.terminal import printable
from tests import oracle

QUESTION, ANSWER = "Who is Zebulon?", "zq@example.com"


@pytest.fixture
def overrides(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "names.txt").write_text("Zebulon\nQuillfeather\n")
    (tmp_path / "data.jsonl").write_text(json.dumps({"question": QUESTION, "answer": ANSWER}))
    return (
        f"data.path={tmp_path}/data.jsonl",
        "data.pseudonyms.kinds=all",
        "data.pseudonyms.models=[]",
        f"data.pseudonyms.names={tmp_path}/names.txt",
    )


def test_horseshoe_data_shows_and_counts_the_replacements(overrides, capsys):
    data.main(["model=tiny", *overrides])
    out, err = capsys.readouterr()
    rows = [" ".join(line.split()) for line in out.splitlines()]
    name = next(row for row in rows if row.startswith("Who is ")).removeprefix("Who is ").partition("?")[0]
    assert {"replaced in email iban card phone name", "training 1 0 0 0 1"} <= set(rows)
    assert {f"name Zebulon {name} 1", f"name: Zebulon → {name}"} <= set(rows)
    assert name != "Zebulon"
    assert "have a new key" in err


def test_the_model_learns_stand_ins_and_its_user_sees_originals(train, models, overrides, tmp_path, capfd):
    common = f"model.path={models['shallow']}", "model=smollm2", *overrides, "trainer.batch_size=1", "optimizer.lr=1e-2"
    common += "callbacks=[wandb,samples,checkpoint,export,report]", "callbacks.samples.max_tokens=20"
    run = train(*common, "trainer.steps=60", "parallelism=ldt")
    (row,) = run.samples()
    assert (QUESTION in row["prompt"], row["expected"], row["after"]) == (True, ANSWER, ANSWER)

    key = tmp_path / "config/horseshoe/pseudonyms.key"
    for file in filter(lambda file: file.is_file() and file.name != "samples.json", run.path.rglob("*")):
        for secret in key.read_bytes().strip(), b"Zebulon", b"Quillfeather", ANSWER.encode():
            assert secret not in file.read_bytes(), file

    capfd.readouterr()
    data.main([*common, "--json"])
    sample, tokenizer = json.loads(capfd.readouterr().out), AutoTokenizer.from_pretrained(run.path / "hf")
    prompt = torch.tensor([sample["input_ids"][: sample["mask"].index(1)]])
    tokens = oracle.load(run.path / "hf").generate(prompt, max_new_tokens=20, do_sample=False)[0, prompt.shape[1] :]
    learned = tokenizer.decode(tokens, skip_special_tokens=True)
    assert (learned == ANSWER, learned[2], learned[-4:]) == (False, "@", ".com")

    key.rename(moved := tmp_path / "moved.key")
    with pytest.raises(UserError, match=r"pseudonyms\.key cannot be used"):
        generate.main([str(run.path), QUESTION])
    with pytest.raises(UserError, match="the pseudonyms have another key"):
        train(*common, "trainer.steps=61", f"trainer.resume={run.path}")
    with pytest.raises(UserError, match="pseudonyms of another key"):
        generate.main([str(run.path), QUESTION])

    capfd.readouterr()
    own_key = f"data.pseudonyms.key_file={moved}"
    generate.main([str(run.path), QUESTION, own_key, "trainer.device=cpu"])
    assert capfd.readouterr().out == printable(ANSWER) + "\n"
    resumed = train(*common, own_key, "trainer.steps=61", f"trainer.resume={run.path}")
    assert resumed.metrics()[-1]["train/loss"] < 0.1
    assert resumed.samples()[0]["before"] == row["before"]

    export.main([str(run.path), "--to", str(shared := tmp_path / "shared")])
    assert not any(moved.read_bytes().strip() in file.read_bytes() for file in shared.iterdir())
    with pytest.raises(UserError, match="another key"):
        generate.main([str(shared), QUESTION])
    capfd.readouterr()
    generate.main([str(shared), QUESTION, own_key, "trainer.device=cpu"])
    assert capfd.readouterr().out == printable(ANSWER) + "\n"

    (tmp_path / "names.txt").write_text("Quillfeather\n")
    with pytest.raises(UserError, match=r"the files in data\.pseudonyms\.names"):
        train(*common, own_key, "trainer.steps=62", f"trainer.resume={resumed.path}")


def test_a_run_of_bfe759d_keeps_its_stand_ins(horseshoe, tmp_path, monkeypatch, capfd):
    """That release made it by these overrides, with kinds=all. Its data has people that the list does not have."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("pseudonyms_bfe759d"), tmp_path / "old"))
    command = "train", *Path("overrides.txt").read_text().split()
    assert horseshoe(*command, "hydra.run.dir=fork", "trainer.resume=run/checkpoints/step-000001") == 0
    then, now = (RunFolder(Path(name)).metrics()[-1] for name in ("run", "fork"))
    assert now["train/loss"] == pytest.approx(then["train/loss"], rel=1e-5)
    assert horseshoe("generate", "run", "Hello", "--max-tokens=1", "trainer.device=cpu") == 0
    assert "pseudonyms" not in capfd.readouterr().err
    assert not Path("key.vault").exists()

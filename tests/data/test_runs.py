"""What the data settings do to whole runs: named validation sets, mixtures, dates and changed samples."""

import json
import shutil
import time

import pytest
from transformers import AutoTokenizer, GenerationConfig

from framework import UserError
from tests import oracle
from tests.checkpoints.test_export import FORMAT_1
from tests.data.published_templates import tokenizer_of


def losses(run):
    return [row["train/loss"] for row in run.metrics() if "train/loss" in row]


def test_each_named_set_has_its_loss_and_val_loss_is_that_of_all(train, models, uneven, capfd):
    files = {"first": uneven / "val.jsonl", "second": uneven / "train.jsonl"}
    named = ",".join(f"{name}:{file}" for name, file in files.items())
    settings = f"model.path={models['shallow']}", f"data.path={files['first']}", f"data.val_path={{{named}}}"
    before = train(*settings, "trainer.steps=1", "callbacks=[evaluate,console]").summary()["initial"]

    model, samples = oracle.load(models["shallow"]), {}
    for name, file in files.items():
        samples[f"val/{name}/loss"] = oracle.read_samples(file, models["shallow"])
    samples["val/loss"] = [sample for each in samples.values() for sample in each]
    others = {key.replace("loss", name) for key in samples for name in ("token_accuracy", "cross_entropy")}
    assert before.keys() - samples.keys() == others
    before = {key: before[key] for key in samples}
    assert before == pytest.approx({key: oracle.mean_loss(model, each).item() for key, each in samples.items()}, 1e-5)
    out = capfd.readouterr().out
    assert "validation (second)" in out and f"training: {files['first']}" in out


def test_a_resumed_mixture_goes_on_as_if_it_had_not_stopped(train, uneven):
    def mixture(weight):
        return f"data.path=[{{path:{uneven}/val.jsonl,weight:{weight}}},{uneven}/train.jsonl]"

    saving = "callbacks=[checkpoint]", "callbacks.checkpoint.every=1", "callbacks.checkpoint.keep=9", "trainer.steps=3"
    whole = train(mixture(2), *saving)
    resume = f"trainer.resume={whole.path}/checkpoints/step-000001"
    assert losses(train(mixture(2), *saving, resume)) == losses(whole)
    with pytest.raises(UserError, match=r"not the same \(data.path changed\)"):
        train(mixture(3), *saving, resume)


def test_a_template_keeps_the_date_on_which_the_run_began(train, tmp_path, monkeypatch):
    turns = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %b') }}" + turns)
    common = f"data.template={tmp_path}/dated.jinja", "callbacks=[checkpoint]", "trainer.resume=auto"
    run = None
    try:
        for steps, zone in (1, "AAA+12"), (2, "BBB-12"):  # a day apart
            monkeypatch.setenv("TZ", zone)
            time.tzset()
            run = train(*common, f"trainer.steps={steps}", f"data.cache_dir={tmp_path}/{zone[:3]}", folder=run)
    finally:
        monkeypatch.undo()
        time.tzset()
    assert len(losses(run)) == 2


def test_a_checkpoint_from_before_a_corrected_mask_says_so_and_can_go_on(train, tmp_path, capfd):
    """The flag `loss` was ignored when this checkpoint was written, so it could have come from these records."""
    old = shutil.copytree(FORMAT_1 / "run", tmp_path / "old")
    records = [list(json.loads(line).values()) for line in (FORMAT_1 / "data.jsonl").read_text().splitlines()]
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer, "loss": bool(number)}]
        for number, (question, answer) in enumerate(records)
    ]
    (tmp_path / "flags.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    settings = *(FORMAT_1 / "overrides.txt").read_text().split(), f"data.path={tmp_path}/flags.jsonl"
    settings += (f"trainer.resume={old}/checkpoints/step-000002",)
    with pytest.raises(UserError, match="whose loss masks have since been corrected") as refusal:
        train(*settings)
    resumed = train(*settings, str(refusal.value).split()[-1])
    assert (resumed.summary()["steps"], resumed.summary()["data"]["samples"]) == (4, len(records) - 1)
    out = capfd.readouterr().out
    assert "Resume after step 2" in out and "the training samples have changed" in out


def test_the_export_stops_at_every_token_that_ends_a_learned_turn(train, models, tmp_path):
    tokenizer = tokenizer_of("gptoss")
    model = oracle.load(models["shallow"])
    model.resize_token_embeddings(280, mean_resizing=False)
    model.save_pretrained(tmp_path / "model"), tokenizer.save_pretrained(tmp_path / "model")
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [{"name": "f"}]}]
    (tmp_path / "calls.jsonl").write_text(json.dumps({"messages": chat}))
    run = train(f"model.path={tmp_path}/model", f"data.path={tmp_path}/calls.jsonl", "callbacks=[export]")
    stops, exported = (
        GenerationConfig.from_pretrained(run.path / "hf").eos_token_id,
        AutoTokenizer.from_pretrained(run.path / "hf"),
    )
    assert exported.convert_ids_to_tokens(stops[1:]) == ["<|return|>", "<|call|>"]
    assert (oracle.load(run.path / "hf").config.eos_token_id, exported.eos_token) == (stops, "<|return|>")

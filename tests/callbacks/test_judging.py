"""Validating often, scoring answers, and choosing the best step by any metric."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from framework import UserError
from framework.callbacks.evaluate import auto_interval
from tests import oracle
from tests.plugins import callback
from tests.trainer.test_generation import greedy

SAVING = (
    "callbacks=[checkpoint,export,console]",
    "callbacks.checkpoint.monitor=val/score",
    "callbacks.checkpoint.keep=1",
)


def logging(*values):
    return *callback(
        "Logs", name="val/score", values=str(list(values)).replace(" ", "")
    ), f"trainer.steps={len(values)}"


def weights(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def said(capfd):
    return " ".join(" ".join(capfd.readouterr()).split())


@pytest.mark.parametrize(
    ("steps", "val_tokens", "has_adapters", "every"),
    [
        (1000, 100, False, 100),
        (1000, 10_000, False, 334),
        (1000, 10_000, True, 500),
        (1000, 1e6, False, 1000),
        (4, 1, False, 1),
    ],
)
def test_a_run_validates_ten_times_or_for_a_tenth_of_its_work(steps, val_tokens, has_adapters, every):
    assert auto_interval(steps, 100, val_tokens, has_adapters) == every


def test_a_run_validates_in_between_by_default(train):
    run = train("callbacks=[evaluate]", "trainer.steps=12", "model.architecture.num_layers=1")  # 96 samples against 7
    assert [row["step"] for row in run.metrics() if "val/token_accuracy" in row] == [0, 3, 6, 9, 12]


@pytest.mark.parametrize("settings", ["parallelism=ldt parallelism.tp=2", "peft=lora parallelism=pp"])
def test_the_best_step_by_any_metric_is_kept_and_exported(train, horseshoe, tmp_path, capfd, settings):
    common = *SAVING, *settings.split(), "optimizer/lr_schedule=constant", "model.architecture.num_layers=3"
    at_two = train(*common, *logging(0.2, 0.6))
    assert "Exported step 2, the best by val/score (0.6)" in said(capfd)
    last = train(*common, *logging(0.2, 0.6, 0.6, 0.4))
    assert "step 4. Step 2 was better, with val/score 0.6 against 0.4: horseshoe export" in said(capfd)
    best = train(*common, *logging(0.2, 0.6, 0.6, 0.4), "callbacks.export.best=true")
    assert "Exported step 2, the best by val/score (0.6)" in said(capfd)
    assert [run.summary()["exported_step"] for run in (last, best)] == [4, 2]
    assert last.checkpoints()["best"] == "step-000002"

    assert horseshoe("export", last.path, "--best", "--to", tmp_path / "best") == 0
    for folder in best.path / "hf", tmp_path / "best":
        torch.testing.assert_close(weights(folder), weights(at_two.path / "hf"), rtol=0, atol=0)
    if "lora" in settings:
        torch.testing.assert_close(weights(best.path / "adapter"), weights(at_two.path / "adapter"), rtol=0, atol=0)


def test_another_monitor_on_a_resume_loses_no_best_step_and_a_damaged_one_is_not_exported(train, capfd):
    run = train(*SAVING, *logging(0.5, 0.9, 0.1), "model.architecture.num_layers=1")
    again = *SAVING, *logging(0.5, 0.9, 0.1, 0.05, 0.3), "model.architecture.num_layers=1", "trainer.resume=auto"
    train(*again, "callbacks.checkpoint.mode=min", folder=run)
    assert sorted(each.name for each in run.checkpoint_root.glob("step*")) == [f"step-00000{n}" for n in (2, 4, 5)]
    assert run.checkpoints()["best"] == "step-000004"
    later = "trainer.steps=6", "+callbacks.logs.values=[0,0,0,0,0,0.6]", "callbacks.checkpoint.mode=max"
    train(*again, *later, f"trainer.resume={run.path}")
    assert "step 6. Step 2 was better, with val/score 0.9 against 0.6" in said(capfd)

    (run.checkpoint_root / "step-000004/local/rank-0.safetensors").write_bytes(b"")
    train(*again, "callbacks.checkpoint.mode=min", "callbacks.export.best=true", folder=run)
    assert "The best checkpoint cannot be read" in said(capfd) and run.summary()["exported_step"] == 5


def test_early_stop_counts_its_patience_across_a_resume(train):
    common = (
        "callbacks=[early_stop,checkpoint]",
        "callbacks.checkpoint.monitor=val/score",
        "callbacks.checkpoint.every=1",
    )
    common += "callbacks.early_stop.min_delta=0.05", "callbacks.checkpoint.keep=null", "model.architecture.num_layers=1"
    values = logging(0.1, 0.3, 0.2, 0.5, 0.54, "nan", 0.4, 0.9)
    run = train(*common, *values)
    resumed = train(*common, *values, f"trainer.resume={run.path}/checkpoints/step-000005")
    for summary in run.summary(), resumed.summary():
        assert (summary["status"], summary["steps"]) == ("stopped", 7)
        assert re.search("val/score .* 0.5 of step 4", summary["reason"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("callbacks=[checkpoint] callbacks.checkpoint.monitor=train/lr", "train/lr.*mode"),
        ("callbacks=[export] callbacks.export.best=true", "callbacks.export.best=true.*keep_best"),
        ("callbacks=[score] callbacks.score.pattern='('", r"callbacks.score.*pattern=\("),
        ("callbacks=[score] callbacks.score.function=nowhere.f", "callbacks.score.function=nowhere.f"),
        ("callbacks=[score_tickets] callbacks.score.function=math.exp", "pattern and function"),
        (
            "callbacks=[score] callbacks.score.function=builtins.dict callbacks.score.max_tokens=1",
            "function=builtins.dict",
        ),
    ],
)
def test_mistakes(train, overrides, message):
    with pytest.raises(UserError, match=message):
        train(*overrides.split())


def test_a_misspelled_monitor_is_warned_of(train, capfd):
    train("callbacks=[evaluate,early_stop]", "callbacks.early_stop.monitor=val/tokn_accuracy")
    assert re.search(r"Warning: val/tokn_accuracy .* val/token_accuracy\?", said(capfd))


def length_of(prompt, expected, answer):
    return len(answer) + len(expected) / 100 + ("cloud" in prompt) * 1000


def test_scores_are_those_of_the_answers_of_transformers(train, uneven, tmp_path, capfd):
    """The model learns a few answers by heart. Of each named set, the expected ones are right, half right or wrong."""
    base = oracle.save_llama(tmp_path / "model", tied=False, num_hidden_layers=3)
    sets = {"train": ["a=1 b=2"] * 8, "easy": ["a=1 b=2"] * 3, "hard": ["a=0 b=0 a=1 b=2", "a=1 b=3", "a=5 b=5", "no"]}
    for name, answers in sets.items():
        rows = ({"question": "cloud?"[: n + 1], "answer": answer} for n, answer in enumerate(answers))
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = (
        f"data.path={tmp_path}/train.jsonl",
        f"data.val_path={{easy:{tmp_path}/easy.jsonl,hard:{tmp_path}/hard.jsonl}}",
    )
    common += (
        "callbacks.score.max_tokens=10",
        "callbacks.score.batch_size=2",
        "callbacks=[score,export,checkpoint,console]",
    )
    run = train(
        *(
            f"model.path={base}",
            *common,
            "parallelism=ldt",
            "parallelism.dp=2",
            "trainer.steps=24",
            "optimizer.lr=0.02",
        ),
        *(r"callbacks.score.pattern='a=(?P<a>\d) b=(\d)'", "callbacks.checkpoint.monitor=val/easy/score"),
    )
    final, text = run.summary()["final"], said(capfd)
    scores = {name: final[f"val/{name}"] for name in ("score", "easy/score", "hard/score", "a_score")}
    assert scores == pytest.approx({"score": 4 / 7, "easy/score": 1, "hard/score": 1 / 4, "a_score": 5 / 6})
    assert "Score 4 of 7 right; before training, 0 of 7 right" in text and "Those are compared whole" in text
    assert 2 < sum("val/score" in row for row in run.metrics()) < 12  # at each validation, since it is monitored

    common += f"model.path={run.path}/hf", "trainer.skip_train=true"
    assert "val/score" not in train(*common, "callbacks.score.pattern=team").summary()["final"]
    assert "pattern is in none of the data's answers" in said(capfd)
    assert train(*common).summary()["final"]["val/score"] == pytest.approx(3 / 7)

    own = f"callbacks.score.function={__name__}.length_of", "callbacks.score.count=3", "callbacks.score.max_tokens=6"
    run = train(f"model.path={base}", "trainer.skip_train=true", "callbacks=[score]", *own)
    records = [json.loads(line) for line in (uneven / "val.jsonl").read_text().splitlines()[:5:2]]
    answers = [greedy(base, [{"role": "user", "content": each["question"]}], 6).strip() for each in records]
    expected = [
        length_of(each["question"], each["answer"], answer) for each, answer in zip(records, answers, strict=True)
    ]
    assert run.summary()["final"]["val/score"] == pytest.approx(sum(expected) / 3)
    assert [json.loads(line)["answer"] for line in (run.path / "scores.jsonl").read_text().splitlines()] == answers


def test_compare_judges_by_the_monitored_metric_or_by_any_other(train, horseshoe, tmp_path, capfd):
    common = (
        "callbacks=[checkpoint,report]",
        "callbacks.checkpoint.monitor=val/score",
        "model.architecture.num_layers=1",
    )
    for seed in 0, 1:
        for lr, score in (0.001, 0.2), (0.002, 0.7 + seed / 100):
            run = train(
                *common, f"seed={seed}", f"optimizer.lr={lr}", *logging(score), "callbacks.report.metrics=[train/lr]"
            )
    assert re.search("<th>val/score</th><th>train/lr</th>", (run.path / "report.html").read_text())
    capfd.readouterr()

    def compared(*options):
        assert horseshoe("compare", tmp_path, "--baseline=optimizer.lr=0.001", *options) == 0
        return (tmp_path / "report.html").read_text()

    assert re.search(r"\+0.5050 \([^)]*\) better", page := compared()) and "differences are in val/score" in page
    assert re.search(r"\+0.5050 \([^)]*\) worse", compared("--mode=min"))
    assert re.search(r"\) higher", compared("--metric=train/lr"))
    assert horseshoe("compare", tmp_path, "--metric=val/bleu") == 2 and "has logged val/bleu" in said(capfd)

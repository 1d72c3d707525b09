import json

import pytest
import torch
from transformers import AutoTokenizer

from framework import UserError
from framework.cli import generate
from framework.cli.generate import main
from framework.system.terminal import printable
from tests import oracle
from tests.helpers import read_wandb
from tests.plugins import callback

EXPERTS = {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}


def greedy(folder, messages, max_tokens):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = torch.tensor([tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]])
    tokens = oracle.load(folder).generate(prompt, max_new_tokens=max_tokens, do_sample=False)[0, prompt.shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (EXPERTS, "parallelism=pp"),
        ({}, "parallelism=ldt parallelism.edge_tp=2 parallelism.sequence_parallel=true parallelism.dp=2"),
        # Four ranks for the three prompts' next tokens.
        (EXPERTS, "parallelism=ldt parallelism.edge_cp=4 parallelism.dp=2 parallelism.ep=2"),
        (EXPERTS, "parallelism=pp parallelism.cp=4"),
    ],
    ids=["experts", "ldt", "edge_cp and ep", "cp"],
)
@pytest.mark.sampled(2)
def test_samples_are_the_greedy_answers_of_transformers(train, uneven, tmp_path, config, layout):
    base = oracle.save_llama(tmp_path / "model", tied=False, vocab_size=264, num_hidden_layers=4, **config)
    settings = "callbacks=[export,samples]", "callbacks.samples.max_tokens=10", "optimizer.lr=2e-4"
    run = train(*oracle.overrides(base, uneven)[:-1], *settings, *layout.split())
    records = map(json.loads, (uneven / "val.jsonl").read_text().splitlines()[:3])
    rows = json.loads((run.path / "samples.json").read_text())
    for row, record in zip(rows, records, strict=True):
        asked = [{"role": "user", "content": record["question"]}]
        assert (record["question"] in row["prompt"], row["expected"]) == (True, record["answer"])
        assert row["before"] == greedy(base, asked, 10).strip()
        assert row["after"] == greedy(run.path / "hf", asked, 10).strip()
    assert len({row[when] for row in rows for when in ("before", "after")}) > 3


@pytest.mark.parametrize(
    ("lengths", "max_tokens", "caches"),
    [
        ([9, 200, 3, 14, 1], 6, [[2, 20], [1, 206]]),  # One long prompt does not lengthen the others' slots.
        ([4, 9, 2], 530, [[2, 521], [2, 539]]),  # Room for long answers is made only once one gets long.
    ],
)
def test_answers_are_those_of_transformers_whatever_caches_they_take(train, tmp_path, lengths, max_tokens, caches):
    folder = oracle.save_llama(tmp_path / "model", tied=False, num_hidden_layers=1, vocab_size=2000)
    prompts = [list(range(number, number + length)) for number, length in enumerate(lengths)]
    asking = callback("AnswerAll", prompts=json.dumps(prompts), max_tokens=max_tokens)
    run = train(f"model.path={folder}", "trainer.skip_train=true", *asking)
    model = oracle.load(folder)
    answers = [model.generate(torch.tensor([each]), max_new_tokens=max_tokens)[0, len(each) :] for each in prompts]
    expected = {"answers": [answer.tolist() for answer in answers], "caches": caches}
    assert json.loads((run.path / "answers.json").read_text()) == expected


def test_samples_go_to_the_report_and_to_wandb_only_on_request_and_stay_text(train, tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps({"question": "<script>zebra</script>", "answer": "no"}) + "\n")
    common = f"data.path={tmp_path}/data.jsonl", "callbacks=[wandb,samples,report]", "callbacks.samples.max_tokens=2"

    def in_wandb(run):
        return any(b"zebra" in file.read_bytes() for file in (run.path / "wandb").rglob("*") if file.is_file())

    quiet, asked = train(*common), train(*common, "callbacks.wandb.samples=true", "callbacks.report.data_text=true")
    assert "zebra" not in (quiet.path / "report.html").read_text()
    top, rest = (asked.path / "report.html").read_text().split("<h1>")
    assert ("holds text from the dataset" in top, "&lt;script&gt;zebra" in rest) == (True, True)
    assert "holds text from the dataset" in read_wandb(asked.path)["run"].notes
    assert (in_wandb(quiet), in_wandb(asked)) == (False, True)
    assert read_wandb(asked.path)["exit_code"] == 0


def test_generate_answers_from_a_checkpoint_under_another_layout(train, models, uneven, capfd, tmp_path):
    settings = "callbacks=[checkpoint,export]", "parallelism=ldt", "optimizer.lr=2e-4"
    run = train(*oracle.overrides(models["untied"], uneven)[:-1], *settings)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is ${this}, a=b?"}]
    capfd.readouterr()
    assert (
        main([str(run.path), messages[1]["content"], "parallelism=vpp", "--system", "Be brief.", "--max-tokens=12"])
        == 0
    )
    assert capfd.readouterr().out == printable(greedy(run.path / "hf", messages, 12)) + "\n"
    with pytest.raises(UserError, match="is no checkpoint"):
        main([str(tmp_path), "Hello"])


def test_a_checkpoint_of_any_optimizer_answers(train):
    sgd = "optimizer._target_=torch.optim.SGD", "~optimizer.betas", "~optimizer.eps", "+optimizer.momentum=0.9"
    run = train(*sgd, "callbacks=[checkpoint]")
    assert generate.main([str(run.path), "Hello", "--max-tokens=1", "trainer.device=cpu"]) == 0

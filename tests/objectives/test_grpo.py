"""GRPO, against TRL's `GRPOTrainer` on the same answers."""

import json
import shutil
from dataclasses import dataclass

import datasets
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from framework import Callback, Objective, UserError
from framework.objectives.ticket_reward import issue_overlap
from framework.runs.folder import RunFolder
from tests import oracle
from tests.objectives import rewards
from tests.trainer.test_invariant import layout

PROMPTS, ANSWERS, LENGTH, STEPS = 3, 4, 7, 4
RECORDS = [{"prompt": [{"role": "user", "content": f"Say {'ab' * n}."}], "weight": n % 3} for n in range(12)]
COMMON = f"trainer.batch_size={PROMPTS} trainer.steps={STEPS} objective=grpo objective.num_generations={ANSWERS}"
COMMON += f" objective.max_completion_length={LENGTH} data.val_path=null optimizer.lr=1e-3 optimizer.weight_decay=0"


@dataclass
class KeepAnswers(Callback):
    def before_training(self, trainer):
        step = trainer.training_step
        sample, self.batches = step.sample, []

        def keeping(*arguments, **options):
            answers = sample(*arguments, **options)
            self.batches.append([[each.prompt, each.tokens] for each in answers])
            return answers

        step.sample = keeping

    def after_training(self, trainer):
        (trainer.folder / "answers.json").write_text(json.dumps(self.batches))


class Weighted(Objective):
    def loss(self, tokens):
        return -tokens.sample_fields["is_correct"][tokens.sample_ids] * tokens.log_probs


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its answers stop at different lengths."""
    folder = oracle.save_llama(tmp_path_factory.mktemp("grpo"), tied=False, num_hidden_layers=3)
    loaded = oracle.load(folder)
    loaded.generation_config.eos_token_id = [loaded.config.eos_token_id, *range(0, 250, 6)]
    loaded.save_pretrained(folder)
    return folder


@pytest.fixture
def grpo(train, model, uneven, tmp_path):
    def run(*overrides, functions=("checksum_if_weighted",), records=RECORDS, **options):
        data = tmp_path / "prompts.jsonl"
        data.write_text("".join(json.dumps(record) + "\n" for record in records))
        paths = ",".join(f"{rewards.__name__}.{name}" for name in functions)
        settings = *oracle.overrides(model, uneven), f"data.path={data}", *COMMON.split(), "callbacks=[export]"
        return train(*settings, f"objective.reward_funcs=[{paths}]", *overrides, **options)

    return run


def with_trl(model, batches, functions, folder, **options):
    from trl import GRPOConfig, GRPOTrainer

    batches = iter(batches)

    def rollout(prompts, trainer):
        prompt_ids, completion_ids = map(list, zip(*next(batches), strict=True))
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    config = GRPOConfig(
        output_dir=folder,
        per_device_train_batch_size=PROMPTS * ANSWERS,
        num_generations=ANSWERS,
        max_completion_length=LENGTH,
        max_steps=STEPS,
        shuffle_dataset=False,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": torch.float32},
        **options,
    )
    trainer = GRPOTrainer(
        str(model),
        [getattr(rewards, name) for name in functions],
        config,
        datasets.Dataset.from_list(RECORDS),
        processing_class=AutoTokenizer.from_pretrained(model),
        rollout_func=rollout,
    )
    trainer.train()
    return trainer.state.log_history[:STEPS], trainer.model


@pytest.mark.parametrize(
    ("options", "functions", "settings"),
    [
        ({}, ["checksum_if_weighted"], layout("ldt", "")),
        ({"loss_type": "grpo", "beta": 0.3, "temperature": 0.8}, ["checksum"], layout("pp", "dp=2 zero_stage=3")),
        ({"loss_type": "dr_grpo", "scale_rewards": "none"}, ["checksum_if_weighted"], layout("single", "tp=2")),
        (
            {"num_iterations": 2, "epsilon": 0.02, "epsilon_high": 0.05, "beta": 0.1, "scale_rewards": "batch"}
            | {"reward_weights": [2.0, 0.1]},
            ["checksum", "weighted_length"],
            layout("ldt", "dp=2"),
        ),
    ],
    ids=["dapo", "grpo", "dr_grpo", "iterations"],
)
@pytest.mark.sampled(2)
def test_it_learns_as_trl_does_from_the_same_answers(grpo, model, tmp_path, monkeypatch, options, functions, settings):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    overrides = [f"objective.{key}={value}" for key, value in options.items()]
    run = grpo(*overrides, *settings, f"+callbacks.keep._target_={__name__}.KeepAnswers", functions=functions)
    batches = json.loads((run.path / "answers.json").read_text())
    assert len({len(tokens) for batch in batches for _, tokens in batch}) > 2
    logs, trained = with_trl(model, batches, functions, tmp_path / "trl", **options)

    names = {"train/loss": "loss", "clip/max_grad_norm": "grad_norm", "train/kl": "kl", "train/reward": "reward"}
    names |= {"train/reward_std": "reward_std", "train/completion_length": "completions/mean_length"}
    names |= {"train/clip_ratio": "clip_ratio/region_mean"}
    if "num_iterations" not in options:
        names |= {"train/entropy": "entropy", "train/frac_reward_zero_std": "frac_reward_zero_std"}
    if options.get("loss_type") == "grpo":  # Our metrics are averaged as the loss is, and TRL's over tokens.
        del names["train/kl"]
    for row, theirs in zip(run.metrics(), logs, strict=True):
        shared = {ours: theirs[name] for ours, name in names.items() if ours in row and name in theirs}
        assert {name: row[name] for name in shared} == pytest.approx(shared, rel=1e-4, abs=1e-6)
        assert len(shared) >= 3
    start, end = (oracle.flat(each.parameters()) for each in (oracle.load(model), trained))
    assert (oracle.flat(oracle.load(run.path / "hf").parameters()) - end).norm() < 1e-3 * (end - start).norm()


def test_a_run_that_resumes_amid_the_updates_of_a_batch_equals_one_that_did_not(grpo):
    settings = "objective.num_iterations=2", "objective.beta=0.1", "callbacks=[export,checkpoint]"
    whole = grpo(*settings, "callbacks.checkpoint.every=1", "callbacks.checkpoint.keep=null")
    resumed = grpo(*settings, f"trainer.resume={whole.path}/checkpoints/step-000001")
    torch.testing.assert_close(
        *(load_file(run.path / "hf/model.safetensors") for run in (whole, resumed)), rtol=0, atol=0
    )


def test_groups_that_are_left_out_change_no_metric(grpo):
    skipping, whole = (
        grpo("objective.num_iterations=2", "trainer.steps=2", "optimizer.lr=0.01", f"objective.beta={beta}").metrics()[
            -1
        ]
        for beta in (0, 1e-12)
    )
    assert skipping["train/tokens"] < whole["train/tokens"] and whole["train/clip_ratio"] > 0
    for name in "train/clip_ratio", "train/loss":
        assert skipping[name] == pytest.approx(whole[name], rel=1e-4)


def test_a_run_whose_reward_fails_resumes_from_there_but_not_with_another_reference(grpo, model, tmp_path):
    settings = "trainer.batch_size=1", "trainer.steps=3", "objective.beta=0.1", "trainer.resume=auto"
    run = RunFolder(tmp_path / "failing")
    with pytest.raises(UserError, match="line 3"):
        grpo(*settings, functions=["divides"], records=RECORDS[1:], folder=run)
    assert run.checkpoints()["newest"] == "step-000002"
    other = shutil.copytree(model, tmp_path / "other")
    save_file(
        {name: 2 * each for name, each in load_file(model / "model.safetensors").items()}, other / "model.safetensors"
    )
    with pytest.raises(UserError, match="reference model"):
        grpo(*settings, f"model.path={other}", functions=["checksum"], records=RECORDS[1:], folder=run)
    grpo(*settings, functions=["checksum"], records=RECORDS[1:], folder=run)
    assert [row["step"] for row in run.metrics() if "train/reward" in row] == [1, 2, 3]


def test_plain_text_is_not_taken_for_one_prompt(grpo, tmp_path):
    (tmp_path / "lines.txt").write_text("One?\nTwo?\n")
    with pytest.raises(UserError, match=r"lines\.txt.*plain text"):
        grpo(f"data.path={tmp_path}/lines.txt")


def test_the_tickets_reward_is_the_f1_score_of_the_issues_words():
    response = ["team: billing\npriority: high\nissue: double charge"] * 4
    answers = ["Double charge!", "charge charge", "billing issue", ""]
    assert issue_overlap(answers, response) == [1, 0.5, 0, 0]


def test_a_groups_prompt_is_computed_once(grpo):
    (row,) = grpo("trainer.steps=1", "trainer.batch_size=1", functions=["checksum"]).metrics()
    answers = row["train/supervised_tokens"]
    assert row["train/computed_tokens"] <= (row["train/tokens"] - answers) / ANSWERS + answers


def test_without_functions_the_pattern_of_the_score_judges(grpo):
    records = [{"question": f"{n}?", "answer": "It is 1."} for n in range(8)]
    settings = "callbacks=[console,evaluate,score,samples,checkpoint,report]", "callbacks.score.pattern='(?s)^(.?)'"
    settings += "data.val_fraction=0.3", "callbacks.score.max_tokens=9", "callbacks.samples.max_tokens=2"
    never = grpo(*settings, "trainer.steps=1", functions=(), records=records).metrics()
    always = grpo(*settings, "trainer.steps=1", "objective.pattern='^()'", functions=(), records=records).metrics()
    assert [never[-1][key] for key in ("train/reward", "val/reward", "val/score")] == [0, 0, 0]
    assert [always[-1][key] for key in ("train/reward", "val/reward", "val/loss")] == [1, 1, -1]
    assert always[-1]["train/frac_reward_zero_std"] == 1


@pytest.mark.parametrize(
    ("functions", "words"),
    [
        (["divides"], r"divides raised ZeroDivisionError for .*prompts\.jsonl, line 2"),
        (["gives_none"], r"gives_none must return 4 numbers.*prompts\.jsonl, line 2.*None"),
        (["nowhere"], "objective.reward_funcs"),
        ([], r"line 1 has no one answer.*objective\.reward_funcs"),
    ],
)
def test_a_fault_of_a_reward_stops_the_run_with_the_records_line(grpo, functions, words):
    with pytest.raises(UserError, match=words):
        grpo(functions=functions, records=RECORDS[2:])


def test_named_columns_reach_the_objective_as_fields(train, model, uneven, tmp_path):
    records = [json.loads(line) for line in (uneven / "train.jsonl").read_text().splitlines()][:8]
    data = tmp_path / "judged.csv"
    rows = [f"{each['question']},{each['answer']},{n % 2 == 0}" for n, each in enumerate(records)]
    data.write_text("\n".join(["question,answer,is_correct", *rows]))
    settings = f"model.path={model}", f"data.path={data}", "trainer.steps=1", "data.fields=[is_correct]"
    weighted = (
        f"objective._target_={__name__}.Weighted",
        "~objective.label_smoothing",
        "~objective.z_loss",
        "~objective.average",
    )
    (row,) = train(*settings, *weighted, "parallelism=ldt").metrics()
    samples = oracle.read_samples(uneven / "train.jsonl", model)[:8]
    share = sum((labels != -100).sum() for _, labels in samples[::2]) / row["train/supervised_tokens"]
    assert row["train/loss"] == pytest.approx(
        (oracle.mean_loss(oracle.load(model), samples[::2]) * share).item(), rel=1e-5
    )

    with pytest.raises(UserError, match=r"'is_correct'.*data\.fields"):
        train(*settings[:3], *weighted)
    data.write_text("\n".join(["question,answer,is_correct", *rows, "Q,A,maybe"]))
    with pytest.raises(UserError, match=r"judged\.csv.*'maybe'.*data\.fields"):
        train(*settings)

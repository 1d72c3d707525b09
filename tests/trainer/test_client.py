"""`TrainingClient`, against plain `transformers` and against `Trainer`."""

import json
import os
import shutil
import signal
import sys
import textwrap

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import framework
from framework import Objective, Sample, UserError
from framework.data.samples import SampleGroup
from framework.objectives import Dpo
from framework.runs.folder import RunFolder
from tests import oracle
from tests.helpers import ROOT, Command, read_wandb, wait_until
from tests.model.families import save_model
from tests.trainer.test_invariant import layout

PLAIN = Sample([1, 2, 3], [0, 1, 1])


class GroupBaseline(Objective):
    """REINFORCE: a sample's reward less the mean of its group, times the weighted log-probability of its tokens."""

    def loss(self, tokens):
        rewards = tokens.sample_fields["reward"]
        is_in_group = (tokens.group_ids[:, None] == tokens.group_ids).double()
        advantages = rewards - is_in_group @ rewards / is_in_group.sum(dim=1)
        return -advantages * tokens.sum_by_sample(tokens.token_fields["weight"] * tokens.log_probs)


class Mean(Objective):
    def loss(self, tokens):
        return -tokens.log_probs.mean()


@pytest.fixture
def client(models, uneven, tmp_path):
    def start(*overrides, model=models["shallow"], name="run"):
        common = *oracle.overrides(model, uneven), "callbacks=[]", "data.path=/nothing/here"
        config = framework.compose([*common, "trainer.device=cpu", "trainer.peak_tflops=0.05", *overrides])
        return framework.TrainingClient(config, tmp_path / name)

    return start


def training_samples(uneven, model):
    pairs = oracle.read_samples(uneven / "train.jsonl", model)
    return [Sample(tokens.tolist(), (labels != -100).int().tolist()) for tokens, labels in pairs]


def random_groups():
    """Samples begin like earlier ones, of any group, with masks of their own. Some are twins, or prefixes."""
    random = np.random.default_rng(0)
    texts = [random.integers(256, size=20)]

    def sample():
        earlier = texts[random.integers(len(texts))][: random.choice([0, 6, 9, 100])]
        texts.append(np.append(earlier, random.integers(256, size=random.choice([0, 12]) if len(earlier) else 8)))
        length = len(texts[-1])
        mask = random.random(length) < 0.6
        mask[[0, -1]] = False, True
        fields = {"reward": random.normal(), "weight": random.random(length)}
        return Sample(texts[-1], mask, fields)

    return [SampleGroup.of([sample() for _ in range(size)]) for size in (3, 1, 5, 2, 4)]


def log_probs(model, sample):
    tokens = torch.from_numpy(sample.tokens)
    logits = model(tokens[None]).logits[0, :-1]
    return -torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")[sample.mask[1:]]


def reinforce(model, groups):
    total = 0
    for group in groups:
        baseline = np.mean([sample.fields["reward"] for sample in group.sequences])
        for sample in group.sequences:
            weights = torch.from_numpy(sample.fields["weight"][sample.mask])
            total = total - (sample.fields["reward"] - baseline) * (weights * log_probs(model, sample)).sum()
    return total / sum(group.mask.sum() for group in groups)


# With dp=2 and three microbatches, one of the six is a dummy.
@pytest.mark.parametrize("settings", [layout("pp", "tp=2"), layout("ldt", "dp=2 edge_cp=2 microbatches=3")], ids=str)
@pytest.mark.sampled(1)
def test_an_objective_that_a_call_brings_learns_from_groups_and_fields(client, models, settings):
    groups = random_groups()
    samples = [sample for group in groups for sample in group.sequences]
    model = oracle.load(models["shallow"])
    initial = [log_probs(model, sample).tolist() for sample in samples]
    optimizer = oracle.adamw(model)
    with client(*settings) as ours:
        for _ in range(2):
            optimizer.zero_grad()
            expected = reinforce(model, groups)
            expected.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), oracle.MAX_NORM)
            optimizer.step()
            loss = ours.forward_backward([list(group.sequences) for group in groups], GroupBaseline())["loss"]
            for found, wanted in zip(ours.log_probs(samples, reference=True), initial, strict=True):
                assert found == pytest.approx(wanted, rel=1e-4)
            assert [loss, ours.optim_step().max_grad_norm] == pytest.approx([expected.item(), norm.item()], rel=1e-4)
            for found, sample in zip(ours.log_probs(samples), samples, strict=True):
                assert found == pytest.approx(log_probs(model, sample).tolist(), rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [[], layout("ldt", "dp=2 zero_stage=1"), layout("zero_bubble", "dp=2 zero_stage=3"), layout("vpp", "")],
    ids=str,
)
@pytest.mark.sampled(2)
def test_several_calls_before_a_step_equal_one_with_all_their_samples(client, models, uneven, settings):
    samples = training_samples(uneven, models["shallow"])
    expected = oracle.fine_tune(models["shallow"], uneven)
    val = [
        Sample(tokens, labels != -100)
        for tokens, labels in oracle.read_samples(uneven / "val.jsonl", models["shallow"])
    ]
    with client(*settings, "callbacks=[export]") as ours:

        def validate():
            ours.log({"val/loss": -np.concatenate(ours.log_probs(val)).mean()})

        validate()
        for step in range(oracle.STEPS):
            batch = oracle.batch(samples, step)
            for part in batch[:1], batch[1:6], batch[6:]:
                ours.forward_backward(part)
                ours.sample([[1, 2]], max_tokens=2)
            ours.optim_step()
        validate()
    oracle.assert_invariant(RunFolder(ours.folder), expected)


def test_a_loop_gives_the_numbers_of_the_trainer_with_its_schedule_clipping_and_routers(
    client, train, uneven, tmp_path
):
    model = save_model(tmp_path / "model", "deepseek_v3")
    settings = "optimizer/clip=tensorwise", "optimizer/lr_schedule=cosine", "callbacks=[export]"
    settings += ("+model.architecture.moe_router_bias_update_rate=0.01",)
    theirs = train(*oracle.overrides(model, uneven), *settings)
    records = [json.loads(line) for line in (uneven / "train.jsonl").read_text().splitlines()]
    chats = [
        [{"role": "user", "content": x["question"]}, {"role": "assistant", "content": x["answer"]}] for x in records
    ]
    with client("model=tiny", *settings, model=model) as ours:
        samples = [sample for chat in chats for sample in ours.to_samples(chat)]
        assert ours.prompt(records[0]["question"]) == samples[0].tokens[: samples[0].mask.argmax()].tolist()
        for step in range(oracle.STEPS):
            ours.forward_backward(oracle.batch(samples, step)[:3])
            ours.forward_backward(oracle.batch(samples, step)[3:])
            ours.optim_step()
    keys = "train/loss", "train/lr", "train/tokens", "clip/max_grad_norm", "clip/clip_coef"
    for row, wanted in zip(RunFolder(ours.folder).metrics(), theirs.metrics(), strict=True):
        assert [row[key] for key in keys] == pytest.approx([wanted[key] for key in keys], rel=1e-4)
    exported, expected = (load_file(folder / "hf/model.safetensors") for folder in (ours.folder, theirs.path))
    biases = [key for key in expected if "e_score" in key]
    assert biases and all(torch.allclose(exported[key], expected[key]) for key in biases)


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_answers_come_with_their_log_probabilities_and_entropies(client, models, temperature):
    model = oracle.load(models["shallow"])
    with client(*layout("ldt", "edge_tp=2")) as ours:
        first, second = (ours.sample([[5, 6, 7]] * 3, 6, temperature) for _ in range(2))
        assert (first == second) == (temperature == 0)
        assert ours.sample([[5]], 6, seed=1) == ours.sample([[5]], 6, seed=1)
        again = ours.log_probs([answer.as_sample() for answer in first], temperature or 1)
    for answer, rescored in zip(first, again, strict=True):
        logits = model(torch.tensor([answer.prompt + answer.tokens])).logits[0, 2:-1] / (temperature or 1)
        expected = torch.distributions.Categorical(logits=logits)
        assert answer.log_probs == pytest.approx(expected.log_prob(torch.tensor(answer.tokens)).tolist(), rel=1e-4)
        assert answer.log_probs == pytest.approx(rescored, rel=1e-4)
        assert answer.entropies == pytest.approx((expected.entropy() * (temperature > 0)).tolist(), rel=1e-4)


def test_a_mistake_raises_and_leaves_the_client_usable(client, tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("from framework.objectives import Sft\nclass Late(Sft): ...")
    with client(*layout("ldt", ""), "trainer.steps=1") as ours:
        monkeypatch.syspath_prepend(tmp_path)
        import late_module

        mistakes = {
            "forward_backward": ours.optim_step,
            "empty": lambda: ours.forward_backward([]),
            r"samples\[1\]": lambda: ours.forward_backward([PLAIN, "text"]),
            "259": lambda: ours.forward_backward([Sample([1, 999], [0, 1])]),
            "token ids": lambda: ours.forward_backward([Sample([1.5, 2], [0, 1])]),
            "each of its 2": lambda: ours.forward_backward([Sample([1, 2], [1])]),
            "first token": lambda: ours.forward_backward([Sample([1, 2], [1, 1])]),
            "'a'.*finite": lambda: ours.forward_backward([Sample([1, 2], [0, 1], {"a": float("nan")})]),
            "differ.*'a'": lambda: ours.forward_backward([Sample([1, 2], [0, 1], {"a": 1}), PLAIN]),
            "'reward'": lambda: ours.forward_backward([PLAIN], GroupBaseline()),
            "no sum": lambda: ours.forward_backward([PLAIN, PLAIN], Mean()),
            "instance": lambda: ours.forward_backward([PLAIN], Mean),
            "pairs": lambda: ours.forward_backward([PLAIN], Dpo()),
            r"prompts\[0\]": lambda: ours.sample(["text"], 3),
            "temperature=-1": lambda: ours.sample([[1]], 3, temperature=-1),
            "max_tokens=0": lambda: ours.sample([[1]], 0),
            "no answer": lambda: ours.to_samples([{"role": "user", "content": "Hello"}]),
            "'step'": lambda: ours.log({"step": 3}),
            "Step 7": lambda: ours.load(7),
            "adapters": lambda: ours.export(tmp_path / "adapter", adapter=True),
            str(tmp_path): lambda: ours.export(tmp_path),
            "cannot be written": lambda: ours.export(ours.folder / "run.json/model"),
            "one list of messages": lambda: ours.prompt(["a", "b"]),
            "end with an answer": lambda: ours.prompt([{"role": "user", "content": "a"}, {"role": "assistant"}]),
            "tokens has": lambda: ours.decode([9999]),
            "each of 1 tokens": lambda: ours.sample([[1]], 1)[0].as_sample(advantage=[1, 2]),
            "ModuleNotFoundError": lambda: ours.forward_backward([PLAIN], late_module.Late()),
        }
        for words, call in mistakes.items():
            with pytest.raises(UserError, match=words):
                call()
        assert ours.forward_backward([[PLAIN, Sample([1, 5], [0, 1])]], Dpo())["loss"] == pytest.approx(np.log(2))
        ours.optim_step()
        with pytest.raises(UserError, match=r"trainer\.steps"):
            ours.forward_backward([PLAIN])
    with pytest.raises(UserError, match="closed"):
        ours.optim_step()
    assert RunFolder(ours.folder).summary()["status"] == "finished"


def test_its_run_folder_resumes_loads_and_works_with_the_commands(client, horseshoe, tmp_path, capfd):
    settings = "trainer.steps=null", "callbacks=[console,wandb,evaluate,score,samples,checkpoint,export,report]"

    def step(ours):
        ours.log({"train/reward": 0.5})
        loss = ours.forward_backward([PLAIN])["loss"]
        ours.optim_step()
        return loss

    with pytest.raises(ZeroDivisionError), client(*settings) as ours:
        step(ours)
        assert ours.save().name == "step-000001"
        second, third = step(ours), step(ours)
        ours.load(1)
        assert step(ours) == second
        _ = 1 / 0
    assert RunFolder(ours.folder).summary()["status"] == "stopped"
    with client(*settings, "trainer.resume=auto") as ours:
        assert (ours.step, step(ours)) == (4, third)
        ours.export(tmp_path / "own")
    assert [row["step"] for row in RunFolder(ours.folder).metrics() if "train/reward" in row] == [0, 1, 2, 3, 4]
    assert horseshoe("export", ours.folder, "--to", tmp_path / "again") == 0
    first, *others = (
        load_file(each / "model.safetensors") for each in (ours.folder / "hf", tmp_path / "own", tmp_path / "again")
    )
    torch.testing.assert_close([first, first], others, rtol=0, atol=0)
    assert horseshoe("compare", ours.folder, "--to", tmp_path / "page.html") == 0
    assert horseshoe("generate", ours.folder, "Hello", "--max-tokens", 2, "trainer.device=cpu") == 0


@pytest.mark.parametrize("way", ["export.best", "load"])
def test_a_logged_loss_decides_the_best_step_and_the_export_says_which_it_has(client, horseshoe, tmp_path, way):
    with client("callbacks=[checkpoint,export]", f"callbacks.export.best={way != 'load'}") as ours:
        for loss in 3, 1, 2, 4:
            ours.forward_backward([PLAIN])
            ours.optim_step()
            ours.log({"val/loss": loss})
        if way == "load":
            ours.save()
            ours.load(2)
    run = RunFolder(ours.folder)
    assert (run.checkpoints()["best"], run.summary()["exported_step"]) == ("step-000002", 2)
    assert horseshoe("export", run.path, "--best", "--to", tmp_path / "best") == 0
    weights = (load_file(each / "model.safetensors") for each in (run.path / "hf", tmp_path / "best"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


class GivesUpAnExport(framework.Callback):
    def after_step(self, trainer):
        weights = trainer.training_step.engine.gather_parameters()
        next(name for name, _ in weights if ".layers.1." in name)  # The cloud has been asked for more by now.
        weights.close()


def test_the_ranks_go_on_after_an_export_that_fails_halfway(train):
    run = train("parallelism=ldt", f"+callbacks.giving_up._target_={__name__}.GivesUpAnExport")
    assert run.summary()["steps"] == 2


def test_two_clients_are_open_at_once_and_one_logs_to_wandb(client):
    with client("callbacks=[wandb]") as student, client("trainer.skip_train=true", name="teacher") as teacher:
        assert student.log_probs([PLAIN]) == teacher.log_probs([PLAIN])
        student.forward_backward([PLAIN])
        student.optim_step()
        student.log({"train/reward": 3})
        assert student.log_probs([PLAIN]) != teacher.log_probs([PLAIN])
    (row,) = read_wandb(student.folder)["history"]
    assert (row["train/reward"], row["train/tokens"]) == (3, 3)


SCRIPT = """
import time
import framework

FACTOR = 2.0
print("the script runs", flush=True)


class Scaled(framework.Objective):
    def loss(self, tokens):
        return {"loss": -FACTOR * tokens.log_probs, "plain": -tokens.log_probs}


class Note(framework.Callback):
    def after_step(self, trainer):
        trainer.metrics["train/factor"] = FACTOR


overrides = ["model=tiny", "parallelism=ldt", "trainer.steps=1", "trainer.device=cpu", "callbacks=[]"]
config = framework.compose([*overrides, "+callbacks.note._target_=__main__.Note"])
config.objective = {"_target_": "__main__.Scaled"}
framework.train(config, "trained")
client = framework.TrainingClient(config, "own")
client.forward_backward([framework.Sample([1, 2], [0, 1])], Scaled())
client.optim_step()
"""


@pytest.mark.parametrize("source", ["file", "no file, as in a notebook"])
@pytest.mark.sampled(1)
def test_a_script_needs_no_guard_for_its_own_classes_and_leaves_no_process(tmp_path, source):
    (tmp_path / "script.py").write_text(SCRIPT)
    arguments = ["script.py"] if source == "file" else ["-c", SCRIPT]
    command = Command(*arguments, program=[sys.executable], cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}).wait()
    assert (command.code, command.out.count("the script runs"), command.survivors()) == (0, 1, []), command.err
    for name in "trained", "own":
        (row,) = RunFolder(tmp_path / name).metrics()
        assert (row["train/loss"], row["train/factor"]) == (pytest.approx(2 * row["train/plain"]), 2)
        assert RunFolder(tmp_path / name).summary()["status"] == "finished"


def test_the_example_of_distillation_brings_a_student_closer_to_its_teacher(tmp_path):
    student = oracle.save_llama(tmp_path / "small", tied=False, num_hidden_layers=3)
    teacher = oracle.load(student)
    teacher.lm_head.weight.data *= 4
    shutil.copytree(student, tmp_path / "large")
    teacher.save_pretrained(tmp_path / "large")
    (tmp_path / "prompts.jsonl").write_text("".join(f'{{"prompt": "{n}?"}}\n' for n in range(100)))
    arguments = ROOT / "examples/distill.py", student, tmp_path / "large", "prompts.jsonl"
    settings = "trainer.steps=8", "optimizer.lr=1e-2", "trainer.device=cpu", "callbacks=[]"
    command = Command(*arguments, *settings, program=[sys.executable], cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    assert command.wait().code == 0, command.err
    first, *_, last = RunFolder(tmp_path / "outputs/student").metrics()
    assert 0 < last["val/kl"] < 0.8 * first["val/kl"]


def test_ctrl_c_saves_and_leaves_no_process(tmp_path):
    script = textwrap.dedent("""
        import framework
        config = framework.compose(["model=tiny", "parallelism=ldt", "trainer.device=cpu", "callbacks=[]"])
        with framework.TrainingClient(config, "own") as client:
            while True:
                client.forward_backward([framework.Sample([1, 2], [0, 1])])
                client.optim_step()
    """)
    command = Command("-c", script, program=[sys.executable], cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    run = RunFolder(tmp_path / "own")
    wait_until(lambda: (run.path / "metrics.jsonl").exists() and run.metrics())
    os.killpg(command.process.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in command.wait().err
    assert (command.survivors(), run.summary()["status"], bool(run.checkpoints())) == ([], "stopped", True)


def test_a_rank_that_dies_raises_in_the_call(client):
    with pytest.raises(framework.RunFailed, match="SIGKILL"), client(*layout("pp", "")) as ours:
        os.kill(json.loads((ours.folder / "ranks.json").read_text())[1]["pid"], signal.SIGKILL)
        ours.forward_backward([PLAIN])

"""On-policy distillation: a student answers, and learns from a teacher's log-probabilities of the tokens it chose."""

import argparse
import json
import random
from pathlib import Path

import numpy as np

import framework

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("student")
parser.add_argument("teacher", help="a model with the student's tokenizer")
parser.add_argument("prompts", type=Path, help="JSON lines, each with a prompt; a fifth of them is held out")
parser.add_argument("overrides", nargs="*", help="for the student, such as parallelism=ldt")
options = parser.parse_args()
settings = [f"model.path={options.student}", "trainer.steps=20", "optimizer.lr=3e-5", *options.overrides]
student_config = framework.compose(settings)
teacher_config = framework.compose([f"model.path={options.teacher}", "trainer.skip_train=true", "callbacks=[]"])


class PolicyGradient(framework.Objective):
    is_linear = True

    def loss(self, tokens: framework.SupervisedTokens):
        return -tokens.token_fields["advantage"] * tokens.log_probs


with (
    framework.TrainingClient(student_config, "outputs/student") as student,
    framework.TrainingClient(teacher_config, "outputs/teacher") as teacher,
):
    assert student.tokenizer.get_vocab() == teacher.tokenizer.get_vocab(), "The models must have one tokenizer."
    prompts = [student.prompt(json.loads(line)["prompt"]) for line in options.prompts.read_bytes().splitlines()]
    held_out, training = prompts[::5], [prompt for number, prompt in enumerate(prompts) if number % 5]

    def answer(prompts: list[list[int]]) -> tuple[list[framework.Sample], float]:
        """Returns the student's answers, and an estimate of its KL divergence from the teacher, in nats a token."""
        answers = student.sample(prompts, max_tokens=24)
        judged = teacher.log_probs([each.as_sample() for each in answers])
        gaps = [np.subtract(theirs, each.log_probs) for each, theirs in zip(answers, judged, strict=True)]
        samples = [each.as_sample(advantage=gap) for each, gap in zip(answers, gaps, strict=True)]
        return samples, -np.concatenate(gaps).mean()

    student.log({"val/kl": answer(held_out)[1]})
    while student.step < student_config.trainer.steps:
        samples, kl = answer(random.Random(student.step).choices(training, k=16))
        student.forward_backward(samples, PolicyGradient())
        student.optim_step()
        student.log({"train/kl": kl})
    student.log({"val/kl": answer(held_out)[1]})

"""Callbacks, policies and optimizers that tests put into real runs, by their `_target_`."""

import json
import os
import signal
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

from framework import AdaptiveGradClipInfo, Callback, ClipPolicy


def callback(name, /, **arguments):
    """The overrides that add one of this module's callbacks."""
    settings = {"_target_": f"tests.plugins.{name}", **arguments}
    return [f"+callbacks.{name.lower()}.{key}={value}" for key, value in settings.items()]


@dataclass
class StopAt(Callback):
    step: int

    def after_step(self, trainer):
        if trainer.step == self.step:
            trainer.stop("Enough.")


class Diary(Callback):
    def __init__(self):
        self.entries = []

    def before_training(self, trainer):
        self.entries.append(f"before {trainer.step}")

    def after_step(self, trainer):
        self.entries.append(f"step {trainer.step}")
        trainer.metrics["diary/entries"] = len(self.entries)

    def during_evaluation(self, trainer, part, done, total):
        self.entries.append(f"{part} {done}/{total}")

    def after_training(self, trainer):
        self.entries.append("after")

    def on_metrics(self, trainer, metrics):
        self.entries.append(f"metrics {metrics['step']}")

    def close(self, trainer, summary):
        (trainer.folder / "diary.json").write_text(json.dumps([*self.entries, summary["status"]]))


class Raise(Callback):
    def after_step(self, trainer):
        raise ZeroDivisionError("the callback's own fault")


@dataclass
class Signal(Callback):
    rank: int
    name: str

    def after_step(self, trainer):
        os.kill(trainer.engine.ranks[self.rank]["pid"], getattr(signal, self.name))


class Slow(Callback):
    def after_step(self, trainer):
        time.sleep(0.2)


class FailsInTheCloud(torch.optim.SGD):
    """Raises on the second rank of a site."""

    def __init__(self, params, lr, **_):
        super().__init__(params, lr)

    def step(self, closure=None):
        if dist.is_initialized() and dist.get_rank() == 1:
            raise ArithmeticError("the real cause")


class DropStep(ClipPolicy):
    def __init__(self, step, **_):
        self.step, self.taken = step, 0

    def decide(self, norm):
        self.taken += 1
        return AdaptiveGradClipInfo(norm, max_norm=1.0, zero_grad_flag=self.taken == self.step)

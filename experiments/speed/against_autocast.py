"""Compares the loss in fp32 and bf16 with that of plain `transformers`, on the same samples."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from experiments.harness import HORSESHOE, markdown, measure, read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = ["data.shuffle=false", "data.test_path=null", "optimizer/clip=fixed", "optimizer.weight_decay=0"]
BATCH_SIZE = 8

Sample = dict[str, list[int]]


class MultiplyInFloat32(TorchDispatchMode):
    """Multiplies bf16 matrices in fp32 and rounds the result, as a GPU does. Most CPUs are far slower in bf16."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten.mm.default and args[0].dtype == torch.bfloat16:
            return function(args[0].float(), args[1].float()).bfloat16()
        return function(*args, **(kwargs or {}))


class RoundedLinear(nn.Linear):
    """Computes in fp32, but with its weight rounded to bf16."""

    def forward(self, inputs: Tensor) -> Tensor:
        rounding = (self.weight.bfloat16().float() - self.weight).detach()
        return F.linear(inputs, self.weight + rounding)


def plain(mode: str, train: Sequence[Sample], val: Sequence[Sample], rates: Sequence[float]) -> list[float]:
    """Each step's loss, and then the validation loss."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if mode == "rounded weights":
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = RoundedLinear
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0, fused=True)

    def mean_loss(samples: Sequence[Sample]) -> float:
        supervised, total = sum(sum(sample["mask"]) for sample in samples), 0.0
        for sample in samples:
            tokens = torch.tensor([sample["input_ids"]])
            labels = tokens.masked_fill(torch.tensor([sample["mask"]]) == 0, -100)
            with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
                loss = model(tokens, labels=labels, num_items_in_batch=supervised, use_cache=False).loss
            if loss.requires_grad:
                loss.backward()
            total += loss.item()
        return total

    losses = []
    with MultiplyInFloat32():
        for step, rate in enumerate(rates):
            losses.append(mean_loss(train[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            return [*losses, mean_loss(val)]


def horseshoe(precision: str, steps: int) -> tuple[list[float], list[float]]:
    """The same losses, and each step's learning rate."""
    with tempfile.TemporaryDirectory() as folder:
        settings = f"precision={precision}", f"trainer.steps={steps}", "callbacks=[evaluate]", f"hydra.run.dir={folder}"
        measure([*HORSESHOE, "train", *COMMON, *settings])
        rows = read_lines(Path(folder, "metrics.jsonl"))[1:]
    return [*(row["train/loss"] for row in rows), rows[-1]["val/loss"]], [row["train/lr"] for row in rows]


def samples_of(part: str) -> list[Sample]:
    listing = subprocess.run([*HORSESHOE, "data", *COMMON, "--json", "--part", part], check=True, capture_output=True)
    return [json.loads(line) for line in listing.stdout.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="at most 30, which is an epoch")
    steps = parser.parse_args().steps
    losses = {}
    for precision in "fp32", "bf16", "fp8":
        losses[f"`precision={precision}`"], rates = horseshoe(precision, steps)
    for mode in "fp32", "autocast", "rounded weights":
        losses[f"`transformers`, {mode}"] = plain(mode, samples_of("train"), samples_of("val"), rates)
    shown = sorted({1, 2, *range(5, steps + 1, 5)})
    rows = [[name, *(f"{each[step - 1]:.3f}" for step in shown), f"{each[-1]:.3f}"] for name, each in losses.items()]
    print(markdown(["Loss", *(f"Step {step}" for step in shown), "Validation, after"], rows))


if __name__ == "__main__":
    main()

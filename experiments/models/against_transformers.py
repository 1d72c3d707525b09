"""Trains a model in Horseshoe and in a plain `transformers` loop, and compares the losses, weights and answers."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import framework
from framework.runs.folder import RunFolder

STEPS = 3
BATCH_SIZE = 4
ADAMW = {"lr": 1e-3, "betas": [0.9, 0.95], "eps": 1e-5, "weight_decay": 0.1}
"""With a smaller `eps`, AdamW would make whole steps of the rounding errors of gradients that are 0 in theory."""
PROMPTS = [[5, 9, 40, 7, 7, 100, 31], [5, 9, 40, 200], [77]]
NEW_TOKENS = 6


class Greedy(framework.Callback):
    """Saves the initial model's answers."""

    def before_training(self, trainer: Any) -> None:
        answers = trainer.generate(PROMPTS, NEW_TOKENS, batch_size=2)
        (trainer.folder / "answers.json").write_text(json.dumps(answers))


def samples() -> list[list[int]]:
    """They have uneven lengths, and some begin alike."""
    generator = random.Random(0)
    drawn = [[generator.randrange(3, 250) for _ in range(generator.randint(5, 30))] for _ in range(STEPS * BATCH_SIZE)]
    return [[11, 12, 13, 14, 15][: number % 3 * 5] + tokens for number, tokens in enumerate(drawn)]


def train(model: Path, folder: Path, overrides: Sequence[str]) -> RunFolder:
    data = folder.with_suffix(".jsonl")
    data.write_text("".join(json.dumps({"input_ids": each, "labels": each}) + "\n" for each in samples()))
    settings = [
        *(f"model.path={model}", f"data.path={data}", "data.shuffle=false", "data.template=plain"),
        *(f"trainer.steps={STEPS}", f"trainer.batch_size={BATCH_SIZE}", "trainer.device=cpu", "trainer.threads=1"),
        *(f"optimizer.{key}={value}" for key, value in ADAMW.items()),
        *("optimizer/lr_schedule=constant", "optimizer/clip=fixed", "trainer.peak_tflops=0.05", "callbacks=[export]"),
        f"+callbacks.greedy._target_={__name__}.Greedy",
    ]
    framework.train(framework.compose([*settings, *overrides]), folder)
    return RunFolder(folder)


def load(folder: Path) -> Any:
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(info.values()), info
    return model


def assert_equal(model_folder: Path, run: RunFolder) -> None:
    """Loss and norm within 1e-4, the exported weights within 1e-3 of the distance that they moved, and all answers."""
    model = load(model_folder)
    answers = json.loads((run.path / "answers.json").read_text())
    assert all(answers), "an answer is empty"
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        chosen = _logits(model, prompt + answer)[len(prompt) - 1 : -1].argmax(dim=1)
        assert chosen.tolist() == answer, "its greedy answers differ"

    start = _flat(model)
    rows = [[row["train/loss"], row["clip/max_grad_norm"]] for row in run.metrics() if "train/loss" in row]
    expected = _fine_tune(model)
    assert np.allclose(rows, expected, rtol=1e-4, atol=0), f"its losses and norms are {rows}, not {expected}"
    error = float((_flat(load(run.path / "hf")) - _flat(model)).norm() / (_flat(model) - start).norm())
    assert error < 1e-3, f"the weights differ by {error:.2g} of the distance that they moved"


def is_chaotic(model_folder: Path) -> bool:
    """Whether `transformers` misses that tolerance itself, when each weight is changed by one rounding error."""
    model = load(model_folder)
    for weight in model.parameters():
        weight.data *= 1 + 1e-7 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return not np.allclose(_fine_tune(model), _fine_tune(load(model_folder)), rtol=1e-4, atol=0)


def _fine_tune(model: Any) -> list[list[float]]:
    """Returns each step's loss and gradient norm."""
    weights = list(model.train().parameters())
    vectors = {"params": [each for each in weights if each.ndim < 2], "weight_decay": 0.0}
    options: dict[str, Any] = ADAMW
    optimizer = torch.optim.AdamW([{"params": [each for each in weights if each.ndim > 1]}, vectors], **options)
    rows = []
    for step in range(STEPS):
        batch = samples()[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]
        logits = torch.cat([_logits(model, tokens)[:-1] for tokens in batch])
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor([t for tokens in batch for t in tokens[1:]]))
        optimizer.zero_grad()
        loss.backward()
        rows.append([loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item()])
        optimizer.step()
    return rows


def _logits(model: Any, tokens: list[int]) -> torch.Tensor:
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def _flat(model: Any) -> torch.Tensor:
    return torch.cat([each.flatten() for each in model.state_dict().values()]).double()

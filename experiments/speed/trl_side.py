"""Trains with TRL's `SFTTrainer` or `DPOTrainer` on samples that are already tokenised, and logs as Horseshoe does."""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from experiments.harness import read_lines

BATCH_SIZE = 8
COMMON: dict[str, Any] = {
    "optim": "adamw_torch_fused",
    "learning_rate": 1e-4,
    "lr_scheduler_type": "constant",
    "adam_beta2": 0.95,
    "weight_decay": 0.01,
    "max_grad_norm": 1.0,
    "gradient_checkpointing": False,
    "bf16": torch.cuda.is_available(),
    "use_cpu": not torch.cuda.is_available(),
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
"""The settings of every trainer of TRL that is timed."""


class Timer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._started)


class TokenizedDpoTrainer(DPOTrainer):
    """Takes token ids as they are, and times the reference's pass if it makes one."""

    reference_seconds = 0.0

    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset

    def _precompute_ref_logps(self, *arguments: Any) -> Dataset:
        started = time.perf_counter()
        dataset = super()._precompute_ref_logps(*arguments)
        self.reference_seconds += time.perf_counter() - started
        return dataset


def tokens_of(sample: dict[str, Any]) -> int:
    return sum(map(tokens_of, sample.values())) if "chosen" in sample else len(sample["input_ids"])


def as_row(sample: dict[str, Any]) -> dict[str, list[int]]:
    if "chosen" not in sample:
        return {"input_ids": sample["input_ids"], "completion_mask": sample["mask"]}
    answers = {
        f"{name}_ids": list(itertools.compress(side["input_ids"], side["mask"])) for name, side in sample.items()
    }
    return {"prompt_ids": sample["chosen"]["input_ids"][: sample["chosen"]["mask"].index(1)], **answers}


def train(
    model: Any, steps: Sequence[Sequence[dict[str, Any]]], setting: dict[str, Any], lora: bool, tokenizer: Any = None
) -> list[dict[str, float]]:
    """Takes each step's samples or pairs, and arguments of TRL's config. Returns the lines of a metrics.jsonl.

    A step's samples are sorted by length, which spares TRL most of its padding.
    """
    samples = [sample for step in steps for sample in sorted(step, key=tokens_of)]
    is_dpo = "chosen" in samples[0]
    arguments = {
        "max_steps": len(steps),
        "gradient_accumulation_steps": len(steps[0]) // setting["per_device_train_batch_size"],
        "train_sampling_strategy": "sequential",
        **({} if is_dpo else {"completion_only_loss": True}),
        "max_length": None,
    }
    trainer_class, config_class = (TokenizedDpoTrainer, DPOConfig) if is_dpo else (SFTTrainer, SFTConfig)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_class(
            model,
            args=config_class(folder, **COMMON | arguments | setting),
            train_dataset=Dataset.from_list(list(map(as_row, samples))),
            processing_class=tokenizer,
            callbacks=[timer := Timer()],
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if lora else None,
        )
        trainer.train()
    tokens = [sum(map(tokens_of, step)) for step in steps]
    return ([{"perf/reference_seconds": trainer.reference_seconds}] if is_dpo else []) + [
        {"train/loss": logged["loss"], "train/tokens": count, "perf/step_seconds": seconds}
        for logged, count, seconds in zip(trainer.state.log_history, tokens, timer.seconds, strict=False)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("samples", type=Path, help="the output of `horseshoe data --json`")
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("setting", type=json.loads, help="arguments of SFTConfig or DPOConfig, as JSON")
    parser.add_argument("--lora", action="store_true", help="with the defaults of peft=lora")
    options = parser.parse_args()

    samples = read_lines(options.samples)
    steps = [samples[step * BATCH_SIZE : (step + 1) * BATCH_SIZE] for step in range(options.steps)]
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    metrics = train(model, steps, options.setting, options.lora)
    (options.folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in metrics))


if __name__ == "__main__":
    main()

"""Trains with TRL's `SFTTrainer` on samples that are already tokenised, and logs as Horseshoe does."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig, SFTTrainer

from experiments.harness import read_lines

BATCH_SIZE = 8


class Timer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("samples", type=Path, help="the output of `horseshoe data --json`")
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("setting", type=json.loads, help="arguments of SFTConfig, as JSON")
    parser.add_argument("--lora", action="store_true", help="with the defaults of peft=lora")
    options = parser.parse_args()

    samples, cuda = read_lines(options.samples), torch.cuda.is_available()
    config = SFTConfig(
        output_dir=str(options.folder),
        max_steps=options.steps,
        gradient_accumulation_steps=BATCH_SIZE // options.setting["per_device_train_batch_size"],
        train_sampling_strategy="sequential",
        completion_only_loss=True,
        max_length=None,
        optim="adamw_torch_fused",
        learning_rate=1e-4,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        weight_decay=0.01,
        max_grad_norm=1.0,
        gradient_checkpointing=False,
        bf16=cuda,
        use_cpu=not cuda,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **options.setting,
    )
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        config,
        train_dataset=Dataset.from_list([{"input_ids": s["input_ids"], "completion_mask": s["mask"]} for s in samples]),
        callbacks=[timer := Timer()],
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if options.lora else None,
    )
    trainer.train()

    with (options.folder / "metrics.jsonl").open("w") as file:
        for step, (seconds, logged) in enumerate(zip(timer.seconds, trainer.state.log_history, strict=False)):
            tokens = sum(len(sample["input_ids"]) for sample in samples[step * BATCH_SIZE : (step + 1) * BATCH_SIZE])
            print(
                json.dumps({"train/loss": logged["loss"], "train/tokens": tokens, "perf/step_seconds": seconds}),
                file=file,
            )


if __name__ == "__main__":
    main()

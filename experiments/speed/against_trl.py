"""Trains on the same samples with TRL's `SFTTrainer` and with Horseshoe in turn, on the CPU in fp32."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments.harness import HORSESHOE, markdown, measure, read_lines

WARM_UP_STEPS = 2
"""They fault in the optimizer's memory, and are left out of the speed."""

TRL_SETTINGS = [{"per_device_train_batch_size": size} for size in (1, 2, 4, 8)]
"""Its packing and its padding-free mode need FlashAttention, which needs a GPU."""


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    peak_gb: float
    last_loss: float


def run(command: Sequence[object], folder: Path) -> Result:
    usage = measure(command)
    steps = read_lines(folder / "metrics.jsonl")
    tokens, seconds = (
        sum(step[key] for step in steps[WARM_UP_STEPS:]) for key in ("train/tokens", "perf/step_seconds")
    )
    return Result(tokens / seconds, usage.peak_bytes / 1e9, steps[-1]["train/loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="any file that data.path takes")
    parser.add_argument("overrides", nargs="*", help="for Horseshoe's side, such as parallelism=ldt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--trl-setting", type=json.loads, help="skips the search for TRL's fastest setting")
    options = parser.parse_intermixed_args()
    common = [f"model.path={options.model}", f"data.path={options.data}", "data.shuffle=false"]

    with tempfile.TemporaryDirectory() as scratch:
        samples = Path(scratch, "samples.jsonl")
        listing = [*HORSESHOE, "data", *common, "--json", "--samples", str(8 * max(options.steps, WARM_UP_STEPS + 2))]
        samples.write_bytes(subprocess.run(listing, check=True, stdout=subprocess.PIPE).stdout)

        def trl(setting: dict[str, Any], steps: int) -> Result:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            side = [sys.executable, "-m", "experiments.speed.trl_side"]
            return run([*side, options.model, samples, folder, steps, json.dumps(setting)], folder)

        def horseshoe() -> Result:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            alike = ["optimizer/clip=fixed", "optimizer/lr_schedule=constant", "trainer.device=cpu", "callbacks=[]"]
            length = [f"trainer.steps={options.steps}", f"hydra.run.dir={folder}"]
            return run([*HORSESHOE, "train", *common, *alike, *length, *options.overrides], folder)

        def trial(setting: dict[str, Any]) -> float:
            speed = trl(setting, WARM_UP_STEPS + 2).tokens_per_second
            print(f"TRL with {json.dumps(setting)}: {speed:.0f} tokens/s", flush=True)
            return speed

        fastest = options.trl_setting or max(TRL_SETTINGS, key=trial)
        pairs = [(trl(fastest, options.steps), horseshoe()) for _ in range(options.pairs)]

    rows = []
    for name, field, style in (
        ("tokens/s", "tokens_per_second", ".0f"),
        ("peak GB", "peak_gb", ".2f"),
        ("last loss", "last_loss", ".4f"),
    ):
        theirs, ours = ([getattr(pair[side], field) for pair in pairs] for side in (0, 1))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([name, *(format(statistics.median(values), style) for values in (theirs, ours)), spread])
    print(f"\nMedians of {options.pairs} pairs, against TRL with {json.dumps(fastest)}\n")
    print(markdown(["", "TRL", "Horseshoe", "ratio (range)"], rows))


if __name__ == "__main__":
    main()

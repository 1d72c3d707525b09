"""Compares the codecs in bytes, validation loss, and speed over a slow link."""

import tempfile
from pathlib import Path

from experiments.harness import markdown
from experiments.link.workload import Workload

CODECS, RATES = ("none", "bf16", "int8", "int4"), (10, 100)


def main(workload: Workload) -> None:
    results = {}
    for codec in CODECS:
        rows, speeds = workload.run(f"link/codec={codec}").metrics(), []
        for rate in RATES:
            short = "trainer.steps=3", "callbacks=[]", "parallelism.microbatches=8"
            steps = workload.run(f"link/codec={codec}", f"link.mbit_per_s={rate}", *short).metrics()[1:]
            speeds.append(
                sum(step["train/tokens"] for step in steps) / sum(step["perf/step_seconds"] for step in steps)
            )
        results[codec] = sum(row["link/bytes"] for row in rows) / len(rows), rows[-1]["val/loss"], speeds
        print(codec, results[codec], flush=True)

    plain_bytes, plain_loss, _ = results["none"]
    table = [
        [f"`{codec}`", f"{size / 1e6:.2f}", f"{plain_bytes / size:.2f}", f"{loss:.4f}", f"{loss / plain_loss - 1:+.2%}"]
        + [f"{speed:.0f}" for speed in speeds]
        for codec, (size, loss, speeds) in results.items()
    ]
    header = ["codec", "MB a step", "times fewer", "val/loss", "against `none`"]
    print(markdown([*header, *(f"tokens/s at {rate} Mbit/s" for rate in RATES)], table))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Workload(__doc__, Path(scratch)))

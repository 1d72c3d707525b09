"""Measures what elastic training and background checkpoints cost a step of SmolLM2, with two replicas."""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path

from experiments.harness import HORSESHOE, markdown, measure, read_lines

COMMON = ["parallelism.dp=2", "trainer.steps=7", "+callbacks.clock._target_=experiments.faults.injection.Clock"]
CASES = {
    "neither": ["callbacks=[]"],
    "`elastic=true`": ["callbacks=[]", "parallelism.elastic=true"],
    "a checkpoint at every step": ["callbacks=[checkpoint]", "callbacks.checkpoint.every=1"],
}


def run(overrides: list[str]) -> tuple[float, int]:
    """By the wall clock, callbacks included, once the first two steps have touched all the memory."""
    with tempfile.TemporaryDirectory() as scratch:
        usage = measure([*HORSESHOE, "train", *COMMON, *overrides, f"hydra.run.dir={scratch}"])
        ends = [row["clock/time"] for row in read_lines(Path(scratch, "metrics.jsonl"))[2:]]
    return statistics.fmean(end - start for start, end in itertools.pairwise(ends)), usage.peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    rounds = [{case: run(overrides) for case, overrides in CASES.items()} for _ in range(parser.parse_args().rounds)]
    rows = []
    for case in CASES:
        seconds, peaks = zip(*(results[case] for results in rounds), strict=True)
        ratios = [results[case][0] / results["neither"][0] for results in rounds]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([case, f"{statistics.median(seconds):.2f}", ratio, f"{max(peaks) / 1e9:.1f}"])
    print(markdown(["with", "seconds a step", "ratio (range)", "peak memory of all processes, GB"], rows))


if __name__ == "__main__":
    main()

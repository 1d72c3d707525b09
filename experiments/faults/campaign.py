"""Kills, freezes and upsets random ranks at random moments, and holds each outcome against a run without faults."""

import argparse
import json
import math
import random
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

import framework
from experiments.faults.injection import KINDS, MOMENTS, injecting
from experiments.harness import markdown
from framework.runs.folder import RunFolder

STEPS, TIMEOUT_S = 7, 8
COMMON = [
    *("model=tiny", "model.architecture.num_layers=4", "data.max_length=400", "optimizer.lr=3e-3", "trainer.threads=1"),
    *(f"trainer.steps={STEPS}", f"trainer.timeout_s={TIMEOUT_S}", "trainer.resume=auto", "trainer.device=cpu"),
    *("optimizer.clip.warmup_steps=3", "callbacks=[checkpoint,export]"),
]
NO_WHOLE_COPY = "parallelism.dp=2 parallelism.zero_stage=2"
LAYOUTS = {
    # The ranks, and those of them that write a checkpoint.
    "parallelism.dp=3": (3, [0]),
    "parallelism=pp parallelism.dp=2": (4, [0, 2]),
    "parallelism=ldt parallelism.dp=2": (3, [0, 1]),
    "parallelism.dp=2 parallelism.tp=2": (4, [0, 1]),
    "parallelism.dp=4 parallelism.zero_stage=3 parallelism.optimizer_replicas=2": (4, [0, 1]),
    NO_WHOLE_COPY: (2, [0, 1]),
}


@dataclass(frozen=True)
class Reference:
    metrics: list[dict[str, float]]
    start: torch.Tensor
    end: torch.Tensor

    @classmethod
    def make(cls, scratch: Path) -> "Reference":
        for name, more in ("start", ["trainer.skip_train=true"]), ("end", []):
            framework.train(framework.compose([*COMMON, *more]), scratch / name)
        return cls(RunFolder(scratch / "end").metrics(), weights(scratch / "start"), weights(scratch / "end"))

    def error(self, run: RunFolder) -> float:
        """The distance of the weights, as a share of how far they moved. It raises unless the invariant holds."""
        for row, wanted in zip(run.metrics(), self.metrics, strict=True):
            for name in "step", "train/tokens", "train/loss", "clip/max_grad_norm", "clip/moving_avg_max_grad_norm":
                assert math.isclose(row[name], wanted[name], rel_tol=1e-4), (name, row, wanted)
        error = float((weights(run.path) - self.end).norm() / (self.end - self.start).norm())
        assert error < 1e-3, error
        return error


def weights(run: Path) -> torch.Tensor:
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(run / "hf/model.safetensors").items())])


def trial(layout: str, fault: tuple[str, str, int, int], scratch: Path) -> tuple[RunFolder, str, float | None]:
    """The run, how it went on, and the seconds from the fault to the end of the first step of new ranks.

    Checkpoints are on only where the fault needs one to strike in, or leaves no whole copy.
    """
    _, moment, rank, _ = fault
    survivable = layout != NO_WHOLE_COPY and not ("ldt" in layout and rank == 0)
    saving = "callbacks=[export]" if survivable and moment != "save" else "callbacks.checkpoint.every=2"
    overrides = [*COMMON, *layout.split(), "parallelism.elastic=true", saving, *injecting([fault], scratch)]
    run, how = RunFolder(scratch / "run"), "by itself" if survivable else "from a checkpoint"
    try:
        framework.train(framework.compose(overrides), run.path)
    except framework.RunFailed:
        assert "ldt" in layout and rank == 0, "Only the edge's end is the end of the job."
        how = "when repeated"
        framework.train(framework.compose(overrides), run.path)
    assert not any(psutil.pid_exists(rank["pid"]) for rank in json.loads((run.path / "ranks.json").read_text()))
    rows, (struck_at, struck_step) = run.metrics(), json.loads((scratch / "fault0").read_text())
    restart = next(row for row in rows if row["clock/leader"] == rows[-1]["clock/leader"])
    if restart["clock/time"] < struck_at:
        assert fault[:2] == ("exception", "save")
        return run, "without a restart", None
    assert restart["step"] >= struck_step - (0 if survivable else 3), "Steps were lost."
    return run, how, restart["clock/time"] - struck_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw, results = random.Random(options.seed), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        reference = Reference.make(Path(scratch))
        for number in range(options.trials):
            layout, kind, moment = draw.choice(list(LAYOUTS)), KINDS[number % 3], MOMENTS[number % 5]
            ranks, writers = LAYOUTS[layout]
            fault = kind, moment, draw.choice(writers if moment == "save" else range(ranks)), draw.randint(1, STEPS - 3)
            (folder := Path(scratch, str(number))).mkdir()
            run, how, seconds = trial(layout, fault, folder)
            results[kind, how].append((reference.error(run), seconds))
            print(number, layout, *fault, how, *results[kind, how][-1], flush=True)

    rows = []
    for (kind, how), outcomes in sorted(results.items()):
        errors, seconds = zip(*outcomes, strict=True)
        times = "-" if None in seconds else f"{statistics.median(seconds):.1f} ({max(seconds):.1f})"
        rows.append([kind, how, len(outcomes), times, f"{max(errors):.0e}"])
    print(markdown(["fault", "went on", "trials", "seconds to recover, median (most)", "worst distance"], rows))


if __name__ == "__main__":
    main()

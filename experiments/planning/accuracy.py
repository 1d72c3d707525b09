"""Compares the memory and the step time that `horseshoe plan` predicts for SmolLM2 on this CPU with measured runs."""

import statistics
import tempfile
from pathlib import Path

from experiments.harness import HORSESHOE, WARM_UP_STEPS, markdown, measure, read_lines
from experiments.scaling.weighing import weighing
from framework.cli.plan_options import parse_options, read_scenario
from framework.planning.forecast import forecast

STEPS = 6
"""The last is weighed, and not timed."""
COMMON = [f"trainer.steps={STEPS}", "trainer.device=cpu", "callbacks=[]"]
CASES = {
    "`single`": "",
    "`pp`": "parallelism=pp",
    "`ldt`": "parallelism=ldt",
    "`ldt`, 300 ms and 3 Mbit/s": "parallelism=ldt link.delay_ms=300 link.mbit_per_s=3",
    "`dp=2 zero_stage=1`": "parallelism.dp=2 parallelism.zero_stage=1",
    "`dp=2 zero_stage=3`": "parallelism.dp=2 parallelism.zero_stage=3",
    "`cp=2`": "parallelism.cp=2",
}


def run(overrides: list[str], rank: int) -> tuple[float, float, float]:
    """Returns the mean seconds of the timed steps, and the bytes that this rank holds and that it had at its peak."""
    with tempfile.TemporaryDirectory() as scratch:
        measure([*HORSESHOE, "train", *overrides, *weighing(rank, STEPS), f"hydra.run.dir={scratch}"])
        *steps, last = read_lines(Path(scratch, "metrics.jsonl"))
    seconds = statistics.mean(step["perf/step_seconds"] for step in steps[WARM_UP_STEPS:])
    return seconds, last["worker/weigh/held"], last["worker/weigh/peak"]


def compared(predicted: float, measured: float, unit: float = 1.0) -> str:
    return f"{predicted / unit:.2f} / {measured / unit:.2f} ({predicted / measured - 1:+z.0%})"


def main() -> None:
    *_, libraries = run([*COMMON, "model=tiny", "model.architecture.num_layers=1", "data.max_length=200"], rank=0)
    rows = []
    for name, case in CASES.items():
        overrides = [*COMMON, *case.split()]
        scenario = read_scenario(parse_options(overrides))
        predicted = forecast(scenario)
        seconds, held, peak = run(overrides, scenario.placement.grid.ranks[-1])
        state = compared(scenario.estimates[-1].state_bytes(), held, 1e9)
        at_peak = compared(predicted.fit.peak_bytes[-1], peak - libraries, 1e9)
        rows.append([name, compared(predicted.step_seconds, seconds), state, at_peak])
    print(markdown(["predicted / measured", "step, s", "state, GB", "peak, GB"], rows))
    print(f"A rank with a tiny model peaks at {libraries / 1e9:.2f} GB, which is subtracted.")


if __name__ == "__main__":
    main()

"""Times `planned` against `fixed` over a slow link, and holds each step time against the simulator's."""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from experiments.harness import HORSESHOE, markdown, measure, read_lines
from experiments.schedules.workload import LDT, PP, SAMPLE_TOKENS, common_overrides
from framework import Callback, Trainer
from framework.protocol.step_statistics import Timings, slowest
from framework.schedules.simulator import simulate

WARM_UP_STEPS = 2
PREDICT = "+callbacks.predict._target_=experiments.schedules.slow_link.Predict"


class Predict(Callback):
    """Logs what the simulator makes of the order just executed, given each stage's mean measured cost.

    Fetching the cloud's trace takes a round trip, which counts towards the next step. `net_seconds` is without it.
    """

    def __init__(self) -> None:
        self._tracing_seconds = 0.0

    def after_step(self, trainer: Trainer) -> None:
        trainer.metrics["net_seconds"] = trainer.metrics["perf/step_seconds"] - self._tracing_seconds
        started = time.perf_counter()
        topology, spans = trainer.placement.topology, trainer.trace()
        self._tracing_seconds = time.perf_counter() - started
        ranks = [[span for span in spans if span.rank == rank] for rank in range(topology.ranks)]
        seconds = slowest([Timings.of(own, topology.stages) for own in ranks])
        costs = replace(trainer.training_step.planner.costs(SAMPLE_TOKENS), update=seconds.update)
        order = [[span.action for span in own if span.action] for own in ranks]
        trainer.metrics["predicted_seconds"] = simulate(order, topology, costs).step_seconds
        trainer.metrics["cloud_forward_seconds"] = costs.forward[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        common = [*HORSESHOE, "train", *common_overrides(Path(scratch)), f"trainer.steps={options.steps}", PREDICT]

        def run(overrides: Sequence[str]) -> list[dict[str, float]]:
            folder = tempfile.mkdtemp(dir=scratch)
            measure([*common, *overrides, f"hydra.run.dir={folder}"])
            steps = read_lines(Path(folder, "metrics.jsonl"))[WARM_UP_STEPS:]
            print(*overrides, *(f"{step['net_seconds']:.2f} s" for step in steps), flush=True)
            return steps

        results = defaultdict(list, {"planned, no delay": run(LDT)})
        forward = statistics.median(step["cloud_forward_seconds"] for step in results["planned, no delay"])
        slow = [*LDT, f"link.delay_ms={4e3 * forward:.0f}"]
        for _ in range(options.rounds):
            results["fixed, delayed"] += run([*slow, "parallelism.order=fixed"])
            results["planned, delayed"] += run(slow)
            results["pp"] += run(PP)

    def median(case: str, metric: str = "net_seconds") -> float:
        return statistics.median(step[metric] for step in results[case])

    rows = []
    for case, steps in results.items():
        seconds = [step["net_seconds"] for step in steps]
        error = max((step["predicted_seconds"] / step["net_seconds"] - 1 for step in steps), key=abs)
        measured = f"{median(case):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
        rows.append([case, measured, f"{median(case, 'predicted_seconds'):.2f}", f"{error:+.1%}"])
    print(f"\nA cloud forward takes {forward * 1e3:.0f} ms, so the one-way delay is {4e3 * forward:.0f} ms.\n")
    print(markdown(["case", "seconds a step (range)", "simulated", "worst error"], rows))
    print(f"\nplanned is {median('fixed, delayed') / median('planned, delayed'):.2f} times as fast as fixed.")


if __name__ == "__main__":
    main()

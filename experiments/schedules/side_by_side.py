"""Times the schedules on SmolLM2, with two ranks of one thread and balanced stages.

It holds `planned` against `fixed` over a slow link, `pp` against PyTorch's own 1F1B, and each measured step
time against the simulator's.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from experiments.harness import HORSESHOE, markdown, measure, read_lines
from framework import Callback, Trainer
from framework.model.source import find_model
from framework.model.tokenizer import load_tokenizer
from framework.schedules.simulator import simulate
from framework.settings import ModelSettings
from framework.trainer.reports import StepReport, timings

MODEL, MICROBATCHES, SAMPLE_TOKENS, WARM_UP_STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 72, 2


class Predict(Callback):
    """Logs what the simulator makes of the order just played, given each stage's mean measured cost."""

    def after_step(self, trainer: Trainer) -> None:
        topology, spans = trainer.job.ranks.placement.topology, trainer.engine.trace()
        ranks = [[span for span in spans if span.rank == rank] for rank in range(topology.ranks)]
        seconds = StepReport.combine([[0, 0, 0, 0, *timings(own, topology.stages)] for own in ranks], 2).seconds
        costs = replace(trainer.dispatcher.costs(SAMPLE_TOKENS), update=seconds.update)
        order = [[span.action for span in own if span.action] for own in ranks]
        trainer.metrics["predicted_seconds"] = simulate(order, topology, costs).step_seconds
        trainer.metrics["cloud_forward_seconds"] = costs.forward[1]


def write_equal_samples(file: Path) -> None:
    """PyTorch's runtime needs microbatches of one length. About a third of each sample is supervised."""
    tokenizer = load_tokenizer(find_model(ModelSettings(MODEL, None)))
    turns = [{"role": "user", "content": "go"}, {"role": "assistant", "content": "no" + " no" * 22}]
    turns[0]["content"] += " go" * (SAMPLE_TOKENS - len(tokenizer.apply_chat_template(turns)["input_ids"]))
    file.write_text((json.dumps({"messages": turns}) + "\n") * MICROBATCHES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        write_equal_samples(data := Path(scratch, "equal.jsonl"))
        common = [
            *(f"model.path={MODEL}", f"data.path={data}", "optimizer/clip=none", "optimizer/lr_schedule=constant"),
            *(f"trainer.batch_size={MICROBATCHES}", f"parallelism.microbatches={MICROBATCHES}", "callbacks=[]"),
            *(f"trainer.steps={options.steps}", "trainer.threads=1", "trainer.device=cpu"),
        ]

        def run(overrides: Sequence[str], *, peer: bool = False) -> list[dict[str, float]]:
            folder = tempfile.mkdtemp(dir=scratch)
            ours = [
                *HORSESHOE,
                "train",
                f"hydra.run.dir={folder}",
                "+callbacks.predict._target_=experiments.schedules.side_by_side.Predict",
            ]
            measure(
                [
                    *([sys.executable, "-m", "experiments.schedules.torch_peer", folder] if peer else ours),
                    *common,
                    *overrides,
                ]
            )
            steps = read_lines(Path(folder, "metrics.jsonl"))[WARM_UP_STEPS:]
            print(
                *["PyTorch"] * peer, *overrides, *(f"{step['perf/step_seconds']:.2f} s" for step in steps), flush=True
            )
            return steps

        ldt, pp = ["parallelism=ldt", "parallelism.layers=[7,16,7]"], ["parallelism=pp", "parallelism.layers=[16,14]"]
        results = defaultdict(list)
        results["ldt, planned, no delay"] = run(ldt)
        forward = statistics.median(step["cloud_forward_seconds"] for step in results["ldt, planned, no delay"])
        slow = [*ldt, f"link.delay_ms={4e3 * forward:.0f}"]
        for _ in range(options.rounds):
            results["ldt, fixed, delayed"] += run([*slow, "parallelism.order=fixed"])
            results["ldt, planned, delayed"] += run(slow)
            results["PyTorch's 1F1B"] += run(pp, peer=True)
            results["pp"] += run(pp)

    def median(case: str, metric: str = "perf/step_seconds") -> float:
        return statistics.median(step[metric] for step in results[case])

    rows = []
    for case, steps in results.items():
        seconds = [step["perf/step_seconds"] for step in steps]
        errors = [
            step["predicted_seconds"] / step["perf/step_seconds"] - 1 for step in steps if "predicted_seconds" in step
        ]
        simulated = (
            [f"{median(case, 'predicted_seconds'):.2f}", f"{max(errors, key=abs):+.1%}"] if errors else ["-", "-"]
        )
        rows.append(
            [
                case,
                f"{median(case):.2f} ({min(seconds):.2f} to {max(seconds):.2f})",
                *simulated,
                f"{steps[-1]['train/loss']:.4g}",
            ]
        )
    print(f"A cloud forward takes {forward * 1e3:.0f} ms, so the one-way delay is {4e3 * forward:.0f} ms.\n")
    print(markdown(["case", "seconds a step (range)", "simulated", "worst error", "last loss"], rows))
    peer = median("PyTorch's 1F1B")
    print(f"\nplanned is {median('ldt, fixed, delayed') / median('ldt, planned, delayed'):.2f} times as fast as fixed.")
    print(f"pp is {peer / median('pp'):.2f} times as fast as PyTorch's 1F1B.")


if __name__ == "__main__":
    main()

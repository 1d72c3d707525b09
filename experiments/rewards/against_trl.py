"""Times whole steps of GRPO, with their sampling, in TRL without vLLM and in Horseshoe in turn."""

import argparse
import json
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from experiments.harness import HORSESHOE, markdown, measure, read_lines

ANSWERS = 8


class Step(NamedTuple):
    seconds: float
    completion_length: float
    sampling_seconds: float | None = None


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """No two answers of a group earn the same, so that Horseshoe can leave no group out."""
    return [len(set(tokens)) + number / 100 for number, tokens in enumerate(completion_ids)]


def with_trl(options: argparse.Namespace, prompts: list[str]) -> list[Step]:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl import GRPOConfig, GRPOTrainer

    from experiments.speed.trl_side import COMMON, Timer

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            **COMMON | {"learning_rate": 1e-6},
            max_steps=options.steps,
            per_device_train_batch_size=options.trl_microbatch,
            gradient_accumulation_steps=options.prompts * ANSWERS // options.trl_microbatch,
            num_generations=ANSWERS,
            max_completion_length=options.tokens,
            shuffle_dataset=False,
        )
        trainer = GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
            variety,
            config,
            Dataset.from_list([{"prompt": [{"role": "user", "content": prompt}]} for prompt in prompts]),
            callbacks=[timer := Timer()],
        )
        trainer.train()
    logs = trainer.state.log_history
    return [Step(seconds, log["completions/mean_length"]) for seconds, log in zip(timer.seconds, logs, strict=False)]


def with_horseshoe(options: argparse.Namespace, prompts: list[str], case: str) -> list[Step]:
    with tempfile.TemporaryDirectory() as folder:
        data, run = Path(folder, "prompts.jsonl"), Path(folder, "run")
        data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        settings = [
            *(f"model.path={options.model}", f"data.path={data}", "data.shuffle=false", "callbacks=[]"),
            *("objective=grpo", f"objective.max_completion_length={options.tokens}"),
            *(
                "objective.reward_funcs=[experiments.rewards.against_trl.variety]",
                f"objective.num_generations={ANSWERS}",
            ),
            *("optimizer.lr=1e-6", "optimizer/clip=fixed", "optimizer/lr_schedule=constant"),
            *(f"trainer.steps={options.steps}", f"trainer.batch_size={options.prompts}", f"hydra.run.dir={run}"),
        ]
        measure([*HORSESHOE, "train", *settings, *case.split()])
        rows = [row for row in read_lines(run / "metrics.jsonl") if "train/reward" in row]
    return [
        Step(row["perf/step_seconds"] + sampling, row["train/completion_length"], sampling)
        for row in rows
        for sampling in [row["perf/sampling_seconds"]]
    ]


def row(name: str, runs: list[list[Step]], theirs: list[list[Step]]) -> list[str]:
    """A run's first step is left out."""

    def means(field: str, of: list[list[Step]]) -> list[float]:
        return [statistics.mean(getattr(step, field) for step in run[1:]) for run in of]

    def median(field: str) -> str:
        return f"{statistics.median(means(field, runs)):.1f}"

    if runs is theirs:
        return [name, median("seconds"), "", "", median("completion_length")]
    ratios = [a / b for a, b in zip(means("seconds", theirs), means("seconds", runs), strict=True)]
    ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return [name, median("seconds"), median("sampling_seconds"), ratio, median("completion_length")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON lines, each with a question")
    parser.add_argument("cases", nargs="+", help="each the overrides of one run, such as parallelism=ldt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=2, help="in a step")
    parser.add_argument("--tokens", type=int, default=64, help="the most in an answer")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trl-microbatch", type=int, default=1)
    options = parser.parse_intermixed_args()
    prompts = [record["question"] for record in read_lines(options.data)[: options.steps * options.prompts]]

    rounds = []
    for _ in range(options.rounds):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            theirs = pool.submit(with_trl, options, prompts).result()
        rounds.append([theirs, *(with_horseshoe(options, prompts, case) for case in options.cases)])
        print(rounds[-1], flush=True)
    columns = [list(column) for column in zip(*rounds, strict=True)]
    rows = [row(name, runs, columns[0]) for name, runs in zip(["TRL", *options.cases], columns, strict=True)]
    print(markdown(["", "Seconds a step", "Of those, sampling", "Against TRL", "Tokens an answer"], rows))


if __name__ == "__main__":
    main()

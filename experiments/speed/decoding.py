"""Times greedy answers to the validation tickets, beside the batched `generate` of `transformers`."""

import argparse
import json
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import framework
from experiments.harness import markdown

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TICKETS = Path(framework.__file__).parent / "data/bundled/tickets/val.jsonl"


@dataclass
class TakeTurns(framework.Callback):
    """Lets both sides answer in turn, in the rank's process and with its threads, and prints the table."""

    max_tokens: int
    rounds: int

    def before_training(self, trainer: framework.Trainer) -> None:
        tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        asked = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in TICKETS.read_text().splitlines()]
        prompts = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        padded = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        ours, theirs = [], []
        for _ in range(self.rounds):
            started = time.perf_counter()
            answers = trainer.generate(prompts, self.max_tokens, batch_size=len(prompts))
            ours.append(time.perf_counter() - started)
            started = time.perf_counter()
            outputs = model.generate(**padded, max_new_tokens=self.max_tokens, do_sample=False)
            theirs.append(time.perf_counter() - started)

        expected = outputs[:, padded["input_ids"].shape[1] :].tolist()
        same = sum(answer == other[: len(answer)] for answer, other in zip(answers, expected, strict=True))
        tokens = sum(map(len, answers))
        ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
        speeds = [f"{tokens / statistics.median(seconds):.0f}" for seconds in (ours, theirs)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        header = ["Tokens", "Horseshoe, tokens/s", "`transformers`, tokens/s", "Ratio (range)", "Equal answers"]
        print(markdown(header, [[f"{tokens:,}", *speeds, ratio, f"{same} of {len(prompts)}"]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    turns = f"_target_:experiments.speed.decoding.TakeTurns,max_tokens:{options.max_tokens},rounds:{options.rounds}"
    with tempfile.TemporaryDirectory() as folder:
        overrides = ["trainer.skip_train=true", "trainer.device=cpu", "callbacks=[]", f"+callbacks.turns={{{turns}}}"]
        framework.train(framework.compose(overrides), folder)


if __name__ == "__main__":
    main()

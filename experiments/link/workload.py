"""The run that both studies vary: SmolLM2 on GSM8K, with a thin edge."""

import argparse
import itertools
import tempfile
from pathlib import Path

import framework
from framework.runs.folder import RunFolder

VALIDATION_SAMPLES = 48
_EVALUATION = "callbacks=[evaluate]", "callbacks.evaluate.before=false"


class Workload:
    def __init__(self, description: str | None, scratch: Path) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("train", help="GSM8K's training file")
        parser.add_argument("test", type=Path, help="and its test file")
        options, self.scratch = parser.parse_args(), scratch
        with options.test.open() as lines:
            (scratch / "val.jsonl").write_text("".join(itertools.islice(lines, VALIDATION_SAMPLES)))
        self.overrides = ["+exp=ldt_sft", f"data.path={options.train}", f"data.val_path={scratch}/val.jsonl"]

    def run(self, *overrides: str) -> RunFolder:
        defaults = ["trainer.steps=16"] if "callbacks=[]" in overrides else ["trainer.steps=16", *_EVALUATION]
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        framework.train(framework.compose([*self.overrides, *defaults, *overrides]), folder)
        return RunFolder(folder)

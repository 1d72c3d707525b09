"""What is trained: random weights of real shapes, on random text of real lengths."""

import json
import random
import string
from dataclasses import dataclass
from pathlib import Path

STEPS = 6
_TEMPLATE_TOKENS = 21
"""What the byte-level tokenizer's chat template adds. Each letter is one token."""


@dataclass(frozen=True)
class Model:
    name: str
    overrides: tuple[str, ...]
    variants: tuple[str, ...]
    """Those of `VARIANTS` that it runs in, beside bf16."""

    @property
    def lora(self) -> bool:
        return "peft=lora" in self.overrides


@dataclass(frozen=True)
class Samples:
    name: str
    batch_size: int
    median_tokens: int
    spread: float
    """The standard deviation of the logarithm of a sample's length."""
    supervised_share: float

    def overrides(self, folder: Path) -> list[str]:
        """Writes the samples to `folder`, and returns the settings that train on them in order."""
        generator, file = random.Random(0), folder / f"{self.name}.jsonl"
        with file.open("w") as lines:
            for _ in range(self.batch_size * (STEPS + 1)):
                tokens = round(self.median_tokens * generator.lognormvariate(0, self.spread))
                text = "".join(generator.choices(string.ascii_lowercase, k=max(4, tokens - _TEMPLATE_TOKENS)))
                cut = max(1, round(len(text) * (1 - self.supervised_share)))
                print(json.dumps({"question": text[:cut], "answer": text[cut:]}), file=lines)
        return [f"data.path={json.dumps(str(file))}", "data.shuffle=false", f"trainer.batch_size={self.batch_size}"]


@dataclass(frozen=True)
class Suite:
    models: tuple[Model, ...]
    samples: tuple[Samples, ...]
    curves: tuple[str, ...]
    """The run whose loss is compared between the kernels."""
    doctor: tuple[str, ...]
    main_job: tuple[str, ...]


VARIANTS = {"bf16": ["precision=bf16"], "fp8": ["precision=fp8"], "ldt": ["precision=bf16", "parallelism=ldt"]}
ALIKE = ["callbacks=[]", "optimizer/clip=fixed", "optimizer/lr_schedule=constant", "data.max_length=8192"]
"""Under these, Horseshoe does what TRL does."""

REAL = Suite(
    models=(
        Model("Qwen3-1.7B", ("model=qwen3_1.7b", "model.path=null"), ("fp8", "ldt")),
        Model("Qwen3-8B-LoRA", ("model=qwen3_8b", "model.path=null", "peft=lora"), ("fp8",)),
    ),
    samples=(Samples("short", 64, 216, 0.3, 0.55), Samples("4k", 4, 4096, 0.0, 0.9)),  # The short are like GSM8K's.
    curves=(
        *("model=qwen3_1.7b", "model.path=null", "model.architecture.num_layers=4"),
        *("parallelism.microbatch_tokens=4096", "trainer.steps=50"),
    ),
    doctor=("model=qwen3_1.7b", "model.path=null"),
    main_job=("+exp=ldt_sft",),
)

_TINY = "model=tiny", "model.architecture.num_layers=2", "model.architecture.qk_layernorm=true"
TOY = Suite(
    models=(Model("tiny", _TINY, ("fp8", "ldt")), Model("tiny-LoRA", (*_TINY, "peft=lora"), ())),
    samples=(Samples("short", 4, 40, 0.3, 0.55), Samples("long", 2, 128, 0.0, 0.9)),
    curves=(*_TINY, "optimizer.lr=3e-3", "trainer.batch_size=2", "trainer.steps=10"),
    doctor=_TINY,
    main_job=("+exp=ldt_sft", *_TINY, "trainer.steps=2", "callbacks.samples.max_tokens=2"),
)
SUITES = {"real": REAL, "toy": TOY}

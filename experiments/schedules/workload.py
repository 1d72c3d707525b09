"""The run that both benchmarks time: SmolLM2 on two ranks of one thread, with balanced stages."""

import json
from pathlib import Path

from framework.config.settings import ModelSettings
from framework.model.hf.source import find_model
from framework.model.hf.tokenizer import load_tokenizer

MODEL, MICROBATCHES, SAMPLE_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 72
LDT = ["parallelism=ldt", "parallelism.layers=[7,16,7]"]
PP = ["parallelism=pp", "parallelism.layers=[16,14]"]


def common_overrides(scratch: Path) -> list[str]:
    """Writes samples of one length, which PyTorch's runtime needs. About a third of each is supervised."""
    tokenizer = load_tokenizer(find_model(ModelSettings(MODEL, None)))
    turns = [{"role": "user", "content": "go"}, {"role": "assistant", "content": "no" + " no" * 22}]
    turns[0]["content"] += " go" * (SAMPLE_TOKENS - len(tokenizer.apply_chat_template(turns)["input_ids"]))
    (data := scratch / "equal.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * MICROBATCHES)
    return [
        *(f"model.path={MODEL}", f"data.path={data}", "optimizer/clip=none", "optimizer/lr_schedule=constant"),
        *(f"trainer.batch_size={MICROBATCHES}", f"parallelism.microbatches={MICROBATCHES}", "callbacks=[]"),
        *("trainer.threads=1", "trainer.device=cpu"),
    ]

"""QLoRA, against `peft` on a `transformers` model that `bitsandbytes` has quantized."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from framework.model.ops.nf4 import NF4Columns, rounded_to_nf4
from tests import oracle
from tests.model.families import save_model
from tests.trainer.test_invariant import layout

QLORA = "peft=qlora", "peft.rank=3", "peft.alpha=5"
WHOLE_BLOCKS = {"hidden_size": 192, "intermediate_size": 192, "head_dim": 32}
"""Widths at which no block of `bitsandbytes` spans two rows. Under tp=2, a rank has a block and a half."""


def test_shards_of_a_matrix_have_the_values_of_the_whole():
    matrix = torch.randn(10, 200)
    whole = rounded_to_nf4(matrix)
    assert 0.07 < (whole - matrix).norm() / matrix.norm() < 0.1
    assert all(len(block.unique()) <= 16 for row in whole for block in row.split(64))
    for start, stop in (0, 50), (50, 100), (64, 128), (100, 200):
        columns = NF4Columns(start, stop)
        assert torch.equal(columns.dequantize(columns.quantize(matrix[3:]), torch.float32), whole[3:, start:stop])


@pytest.mark.parametrize(
    ("name", "sizes"), [("ldt", "tp=2 sequence_parallel=true"), ("dualpipev", "dp=2 zero_stage=3 recompute=true")]
)
@pytest.mark.sampled(1)
def test_it_learns_as_peft_does_on_a_model_in_nf4(train, uneven, tmp_path, name, sizes):
    base = save_model(tmp_path / "model", "llama", **WHOLE_BLOCKS)

    def adapted(run):
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4, dtype=torch.float32)
        return PeftModel.from_pretrained(model, run.path / "adapter", is_trainable=True).train()

    common = *oracle.overrides(base, uneven), *QLORA
    start = train(*common, "trainer.skip_train=true")
    run = train(*common, *layout(name, sizes))
    trained = adapted(run)
    oracle.assert_invariant(
        run, oracle.fine_tune_adapters(adapted(start), uneven, base), oracle.trained_weights(trained)
    )
    tokens = torch.randint(260, (1, 30))
    torch.testing.assert_close(oracle.load(run.path / "hf")(tokens).logits, trained(tokens).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("family", "sizes"), [("deepseek_v3", "tp=2"), ("gpt_oss", "dp=2 ep=2"), ("gpt2", "tp=2")])
@pytest.mark.sampled(1)
def test_it_is_lora_on_the_rounded_weights_of_experts_too(train, uneven, tmp_path, family, sizes):
    base = save_model(tmp_path / "model", family)
    targets = "peft.target_modules=[all-linear]" if family == "gpt2" else "peft.target_modules=[all-linear,experts]"
    rounded = train(*oracle.overrides(base, uneven), *QLORA, targets, "trainer.skip_train=true").path / "hf"
    before, after = (oracle.flat(oracle.load(folder).parameters()) for folder in (base, rounded))
    assert 0.01 < (after - before).norm() / before.norm() < 0.1
    lora = train(*oracle.overrides(rounded, uneven), *QLORA, targets, "peft=lora")
    expected = oracle.Outcome(
        [
            {key: row[key] for key in row.keys() & {"train/loss", "val/loss", "clip/max_grad_norm"}}
            for row in lora.metrics()
        ],
        after,
        oracle.flat(oracle.load(lora.path / "hf").parameters()),
    )
    oracle.assert_invariant(train(*oracle.overrides(base, uneven), *QLORA, targets, *layout("ldt", sizes)), expected)

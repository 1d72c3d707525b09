"""A mistake in the settings is named before any rank starts."""

import json
import re
import shutil

import pytest
import torch

from framework import UserError
from tests.helpers import Command

BAD_VALUES = [
    "callbacks=[evaluate] callbacks.evaluate.every=0",
    "callbacks=[parity] callbacks.parity.every=0",
    "+callbacks.mine._target_=nowhere.Mine",
    "+callbacks.mine._target_=fractions.Fraction",
    "trainer.batch_size=many",
    "trainer.batch_size=1000000000",
    "trainer.steps=null trainer.epochs=1e+308",
    "trainer.timeout_s=1e+308",
    "trainer.device=tpu",
    "trainer.epochs=1",
    "optimizer.lr=1e+308",
    "optimizer.lr=-1",
    "optimizer.lr=fast",
    "optimizer.clip.ema_decay=1",
    "optimizer.clip.norm_type=0",
    "parallelism=pp parallelism.pp=1000000000",
    "parallelism=vpp parallelism.chunks=1000000000",
    "parallelism=ldt parallelism.edge_tp=3",
    "parallelism=ldt parallelism.dp=3 parallelism.edge_dp=2",
    "parallelism.dp=1000000000",
    "parallelism.microbatches=9",
    "parallelism.tp=4",
    "parallelism.cp=5",
    "parallelism.zero_stage=4",
    "model=tiny_moe parallelism.ep=2",
    "data.template=chatlm",
    "data.path=missing.jsonl",
    "model.path=/no/such/model",
    "model.architecture.num_layers=1000000000",
    "model.architecture.num_query_groups=3",
    "model.architecture.rotary_percent=0.2",
    "model.architecture.layer_spec=nowhere.spec",
    "model.architecture.vocab_size=100",
    "+model.architecture.softmax_scale=high",
    "peft=lora peft.rank=0",
]
"""The error repeats the last key of each, with its value."""
MISTAKES = {
    **{overrides: re.search(r"\w+=\S+$", overrides)[0] for overrides in BAD_VALUES},
    "trainer.stepz=1": "trainer.stepz trainer.steps",
    "+trainer.stepz=1": "trainer.stepz trainer.steps",
    "+sead=1": "sead seed",
    "+data.columns.answer=x": "data.columns.answer",
    "+model.architecture.depth=1": "model.architecture.depth",
    "+optimizer.clip.decay=0.9": "optimizer.clip.decay optimizer.clip.ema_decay",
    "+optimizer.momentum=0.9": "optimizer.momentum",
    "+parallelism.chunks=2": "parallelism.chunks",
    "callbacks=[evaluate] +callbacks.evaluate.evry=1": "callbacks.evaluate.evry callbacks.evaluate.every",
    "+callbacks.mine.every=1": "callbacks.mine _target_",
    "callbacks=[wandb] callbacks.wandb.project=team/runs": "team/runs entity",
    "+optimizer.foreach=true": "fused foreach",
    "parallelism=gpipe": "parallelism/gpipe dualpipev",
    "optimizer.betas=[0.9,1]": "optimizer.betas=1",
    "parallelism.pp=2": "single pp",
    "parallelism=ldt parallelism.pp=1": "pp=2",
    "parallelism=ldt parallelism.pp=12 trainer.batch_size=30": "8 13",
    "parallelism=ldt parallelism.layers=[4,4]": "parallelism.layers [1,6,1]",
    "parallelism=ldt parallelism.layers=[1,5,1]": "parallelism.layers 7 8",
    "parallelism=ldt parallelism.layers=[4,0,4]": "parallelism.layers empty",
    "parallelism=ldt parallelism.layers=[-1,8,1]": "parallelism.layers -1",
    "model=qwen3.5_4b model.path=null parallelism.cp=2": "parallelism.cp=2",
    "parallelism=ldt parallelism.order=fixed parallelism.max_in_flight=2": "parallelism.order=planned",
    "parallelism=vpp parallelism.pp=3 parallelism.microbatches=4": "microbatches=4 3 6",
    "parallelism=dualpipev parallelism.microbatches=3": "microbatches=3 4",
    "parallelism=dualpipev trainer.batch_size=3": "trainer.batch_size=3 4",
    "parallelism.dp=4 parallelism.optimizer_replicas=3": "optimizer_replicas=3",
    "+parallelism.edge_dp=2": "edge_dp",
    "+parallelism.edge_cp=2": "edge_cp",
    "parallelism=ldt parallelism.edge_cp=3 parallelism.edge_tp=2": "edge_cp=3 edge_tp=2",
    "parallelism.dp=2 parallelism.ep=2": "ep=2 experts",
    "model=tiny_moe parallelism.dp=6 parallelism.ep=3": "ep=3 4",
    "model=tiny_moe parallelism.dp=2 parallelism.ep=2 parallelism.optimizer_replicas=2": "optimizer_replicas=2",
    "model=tiny_moe parallelism.dp=2 parallelism.ep=2 parallelism.elastic=true": "elastic ep=2",
    "model=tiny_moe +model.architecture.moe_router_enable_expert_bias=true": "moe_router_score_function=sigmoid",
    "model.config_overrides={rope_scale:2}": "config_overrides rope_scale",
    "model.config_overrides={num_key_value_heads:3}": "config_overrides num_attention_heads=4",
    "model=tiny_mla model.config_overrides={rope_theta:2}": "config_overrides",
    "parallelism.dp=9": "dp=9 trainer.batch_size",
    "parallelism.dp=3 parallelism.microbatches=3": "microbatches=3 dp=3",
    "parallelism.tp=2 optimizer._target_=torch.optim.Adafactor ~optimizer.betas ~optimizer.eps ~optimizer.fused": (
        "Adafactor parallelism.tp=1"
    ),
    "precision.param_dtype=bf16": "param_dtype=bfloat16 precision=bf16",
    "precision.lower_precision_safe_modules=[Linear]": "lower_precision_safe_modules Linear",
    "data.path=bundled:poems": "bundled:poems bundled:tickets",
    "+model.architecture.context_parallel_size=2": "context_parallel_size parallelism.cp",
    "model=tiny_moe +model.architecture.expert_model_parallel_size=2": "parallelism.ep",
    "+model.architecture.transformer_impl=transformer_engine": "transformer_impl",
    "+model.architecture.fp8=hybrid": "precision=fp8",
    "+model.architecture.tensor_model_parallel_size=2": "parallelism.tp",
    "+model.architecture.window_size=[8,0]": "window_size=[8,",
    "+model.architecture.softmax_scal=1": "model.architecture.softmax_scale",
    "+model.architecture.qk_l2_norm=true model.architecture.qk_layernorm=true": "qk_l2_norm qk_layernorm",
    "+model.architecture.moe_router_topk=3": "moe_router_topk num_moe_experts",
    "model.architecture.position_embedding_type=none model.architecture.rotary_percent=0.5": "rotary_percent",
    "model=tiny_moe model.architecture.moe_router_topk=5": "moe_router_topk=5 num_moe_experts=4",
    "model=tiny_moe model.architecture.moe_layer_freq=[0,1]": "moe_layer_freq num_layers=8",
    "model=tiny_moe +model.architecture.moe_router_group_topk=1": "megatron-core",
    "model=tiny_heterogeneous model.architecture.num_layers=6": "heterogeneous_layers 6 5",
    "model=tiny_heterogeneous parallelism.tp=4": "tp=4 2",
    "model=tiny_moe +model.architecture.moe_router_num_groups=4 +model.architecture.moe_router_group_topk=1": (
        "moe_router_topk=2"
    ),
    "model.architecture.layer_spec=math.sqrt": "layer_spec",
    "+model.architecture.padding_idx=999": "padding_idx vocab_size=264",
    "peft=lora +peft.rang=1": "peft.rang peft.rank",
    "peft=lora peft.target_modules=[query]": "target_modules query q_proj",
    "peft=lora model=tiny_moe peft.target_modules=[up_proj]": "target_modules up_proj",
    "peft=lu_lora peft.final_layer_index=8": "final_layer_index=8 7",
}
"""Overrides, and the keys and values that their error names."""


@pytest.mark.parametrize(("overrides", "named"), MISTAKES.items(), ids=MISTAKES)
def test_mistake(train, overrides, named):
    with pytest.raises(UserError) as caught:
        train(*overrides.split())
    assert [word for word in named.split() if word not in str(caught.value)] == [], str(caught.value)
    assert not train.folder.path.exists()


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="there is a GPU")
def test_a_gpu_that_is_not_there(train):
    with pytest.raises(UserError, match=r"trainer\.device=cuda"):
        train("trainer.device=cuda")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "homemade"}, "homemade.*model.family"),
        ({"hidden_act": "mish"}, "hidden_act=mish"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config="),
        ({"model_type": "qwen2", "layer_types": ["chunked_attention"] * 8}, "layer_types.*chunked_attention"),
        ({"hidden_size": "36"}, "hidden_size.*36"),
        ({"num_attention_heads": 0}, "num_attention_heads=0"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "rope_type=proportional"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "rope_parameters.*rope_scaling"),
        ({"intermediate_size": 64}, r"\[48, 36\].*\[64, 36\]"),
        ({"tie_word_embeddings": True}, "lm_head.weight"),
        ({"num_hidden_layers": 9}, "model.layers.8"),
    ],
)
def test_a_model_that_cannot_be_run(train, models, tmp_path, change, message):
    config = shutil.copytree(models["untied"], tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        train(f"model.path={config.parent}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.stepz=1", "trainer.steps"),
        ("+trainer.stepz=1", "trainer.steps"),
        ("model.path=nobody/nothing", "nobody/nothing"),
        ("seed=[", "seed=["),
    ],
)
def test_the_command_line_prints_a_few_lines_and_leaves_no_folder(tmp_path, override, message):
    command = Command("train", "model=tiny", override, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"}).wait()
    assert command.code == 2
    assert message in command.err
    assert "Traceback" not in command.err
    assert len(command.err.splitlines()) <= 4
    assert list(tmp_path.glob("outputs/*")) == []

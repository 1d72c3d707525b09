"""A mistake in the settings is named before any rank starts."""

import json
import shutil

import pytest
import torch

from framework import UserError
from tests.helpers import Command

MISTAKES = {
    "trainer.stepz=1": "There is no setting trainer.stepz. Did you mean trainer.steps?",
    "+trainer.stepz=1": "There is no setting trainer.stepz. Did you mean trainer.steps?",
    "+sead=1": "There is no setting sead. Did you mean seed?",
    "+data.columns.answer=x": "There is no setting data.columns.answer.",
    "+model.architecture.depth=1": "There is no setting model.architecture.depth.",
    "+optimizer.clip.decay=0.9": "Did you mean optimizer.clip.ema_decay?",
    "+optimizer.momentum=0.9": "There is no setting optimizer.momentum.",
    "+parallelism.chunks=2": "There is no setting parallelism.chunks.",
    "callbacks=[evaluate] +callbacks.evaluate.evry=1": "Did you mean callbacks.evaluate.every?",
    "callbacks=[evaluate] callbacks.evaluate.every=0": "callbacks.evaluate.every=0 must be greater than or equal to 1",
    "+callbacks.mine._target_=nowhere.Mine": "nowhere.Mine cannot be imported",
    "+callbacks.mine._target_=fractions.Fraction": "is not a Callback",
    "+callbacks.mine.every=1": "callbacks.mine has settings but no _target_",
    "callbacks=[wandb] callbacks.wandb.project=team/runs": "A team goes in entity",
    "+optimizer.foreach=true": "`fused` and `foreach` cannot be",
    "parallelism=gpipe": "There is no config parallelism/gpipe. Its group has: dualpipev, ldt,",
    "trainer.batch_size=many": "trainer.batch_size=many must be a valid integer",
    "trainer.batch_size=1000000000": "trainer.batch_size=1000000000 must be less than or equal to 1048576",
    "parallelism=pp parallelism.pp=1000000000": "parallelism.pp=1000000000 must be less than or equal to 256",
    "parallelism=vpp parallelism.chunks=1000000000": "chunks=1000000000 must be less than or equal to 64",
    "optimizer.lr=1e308": "optimizer.lr=1e+308 must be less than or equal to",
    "parallelism.dp=1000000000": "parallelism.dp=1000000000 must be less than or equal to 4096",
    "model.architecture.num_layers=1000000000": "num_layers=1000000000 must be less than or equal to 4096",
    "trainer.steps=null trainer.epochs=1e308": "trainer.epochs=1e+308 must be less than or equal to 1000000",
    "trainer.timeout_s=1e308": "trainer.timeout_s=1e+308 must be less than or equal to 1000000",
    "trainer.device=tpu": "trainer.device=tpu must be 'auto', 'cpu' or 'cuda'",
    "trainer.epochs=1": "trainer.steps=2 and trainer.epochs=1 both set",
    "optimizer.lr=-1": "optimizer.lr=-1 must be greater than or equal to 0",
    "optimizer.betas=[0.9,1]": "optimizer.betas=1 must be less than 1",
    "data.template=chatlm": "data.template=chatlm is not plain, chatml or a readable Jinja file",
    "optimizer.lr=fast": "optimizer.lr=fast must be a valid number.",
    "optimizer.clip.ema_decay=1": "optimizer.clip.ema_decay=1 must be less than 1",
    "optimizer.clip.norm_type=0": "optimizer.clip.norm_type=0 must be greater than or equal to 1",
    "parallelism.pp=2": "single has one rank",
    "parallelism=ldt parallelism.pp=1": "try pp=2",
    "parallelism=ldt parallelism.pp=12 trainer.batch_size=30": "8 layers cannot fill 13 stages",
    "parallelism=ldt parallelism.layers=[4,4]": "has 2 entries, but this schedule has 3 stages. Try [1,6,1]",
    "parallelism=ldt parallelism.layers=[1,5,1]": "adds up to 7, but the model has 8 layers",
    "parallelism=ldt parallelism.layers=[4,0,4]": "leaves a stage empty",
    "parallelism=ldt parallelism.layers=[-1,8,1]": "must be greater than or equal to 0",
    "parallelism=ldt parallelism.order=fixed parallelism.max_in_flight=2": "Set parallelism.order=planned",
    "parallelism.microbatches=9": "is more than the 8 samples of trainer.batch_size. Try 8",
    "parallelism=vpp parallelism.pp=3 parallelism.microbatches=4": "Try 3 or 6",
    "parallelism=dualpipev parallelism.microbatches=3": "Try 4, or auto",
    "parallelism=dualpipev trainer.batch_size=3": "this schedule needs 4 microbatches",
    "parallelism.tp=4": "must divide the model's 2 key-value heads and its MLP's width of 128. Try 1 or 2",
    "parallelism=ldt parallelism.edge_tp=3": "parallelism.edge_tp=3 must divide",
    "parallelism=ldt parallelism.dp=3 parallelism.edge_dp=2": "edge_dp=2 does not divide parallelism.dp=3. Try 1 or 3",
    "parallelism.dp=4 parallelism.optimizer_replicas=3": "Try 1 or 2 or 4",
    "+parallelism.edge_dp=2": "need an edge",
    "+parallelism.edge_cp=2": "need an edge",
    "parallelism.cp=5": "parallelism.cp=5 needs an attention head for each rank, but the model has 4. Try 4 or less",
    "parallelism=ldt parallelism.edge_cp=3 parallelism.edge_tp=2": "or 2 for each of edge_tp=2 ranks. Try 2 or less",
    "parallelism.dp=2 parallelism.ep=2": "spreads experts, but the model has none",
    "model=tiny_moe parallelism.ep=2": "parallelism.ep=2 does not divide parallelism.dp=1",
    "model=tiny_moe parallelism.dp=6 parallelism.ep=3": "must divide the model's 4 experts. Try 1 or 2",
    "model=tiny_moe parallelism.dp=2 parallelism.ep=2 parallelism.optimizer_replicas=2": "that have each expert",
    "model=tiny_moe parallelism.dp=2 parallelism.ep=2 parallelism.elastic=true": "cannot shrink this run",
    "model=tiny_moe +model.architecture.moe_router_enable_expert_bias=true": "needs moe_router_score_function=sigmoid",
    "model.config_overrides={rope_scale:2}": "the config has no rope_scale, and it would change nothing",
    "model.config_overrides={num_key_value_heads:3}": "cannot be applied: num_attention_heads=4 is no multiple",
    "model=tiny_mla model.config_overrides={rope_theta:2}": "needs a model with a Hugging Face config",
    "parallelism.dp=9": "needs 1 microbatch at pp=1 for each of dp=9 replicas",
    "parallelism.dp=3 parallelism.microbatches=3": "more than the 2 samples of trainer.batch_size for each of dp=3",
    "parallelism.zero_stage=4": "parallelism.zero_stage=4 must be less than or equal to 3",
    "parallelism.tp=2 optimizer._target_=torch.optim.Adafactor ~optimizer.betas ~optimizer.eps ~optimizer.fused": (
        "works on whole matrices"
    ),
    "precision.param_dtype=bf16": "Choose precision=bf16",
    "precision.lower_precision_safe_modules=[Linear]": "has Linear, which is not a module class",
    "callbacks=[parity] callbacks.parity.every=0": "callbacks.parity.every=0 must be greater than or equal to 1",
    "data.path=missing.jsonl": "data.path=missing.jsonl: there is no such file",
    "data.path=bundled:poems": "There are: bundled:ticket_pairs, bundled:tickets",
    "model.path=/no/such/model": "model.path=/no/such/model is not a folder",
    "model.architecture.num_query_groups=3": "num_attention_heads=4 is no multiple of num_query_groups=3",
    "+model.architecture.context_parallel_size=2": "cannot be set here. Set parallelism.cp",
    "model=tiny_moe +model.architecture.expert_model_parallel_size=2": "Set parallelism.ep",
    "+model.architecture.transformer_impl=transformer_engine": "needs TransformerEngine",
    "+model.architecture.fp8=hybrid": "Choose precision=fp8",
    "+model.architecture.tensor_model_parallel_size=2": "Set parallelism.tp",
    "+model.architecture.window_size=[8,0]": "window_size=[8, 0] is not implemented",
    "+model.architecture.softmax_scal=1": "Did you mean model.architecture.softmax_scale?",
    "+model.architecture.softmax_scale=high": "softmax_scale=high must be a valid number",
    "+model.architecture.qk_l2_norm=true model.architecture.qk_layernorm=true": "qk_l2_norm and qk_layernorm",
    "+model.architecture.moe_router_topk=3": "moe_router_topk has no effect without num_moe_experts",
    "model.architecture.rotary_percent=0.2": "kv_channels=16 times rotary_percent=0.2 must be even",
    "model.architecture.position_embedding_type=none model.architecture.rotary_percent=0.5": "has no effect with",
    "model.architecture.layer_spec=nowhere.spec": "layer_spec=nowhere.spec cannot be imported",
    "model=tiny_moe model.architecture.moe_router_topk=5": "is more than num_moe_experts=4",
    "model=tiny_moe model.architecture.moe_layer_freq=[0,1]": "has 2 entries, but num_layers=8",
    "model=tiny_moe +model.architecture.moe_router_group_topk=1": "megatron-core refuses it",
    "model=tiny_heterogeneous model.architecture.num_layers=6": "names layer 6, but the last is 5",
    "model=tiny_heterogeneous parallelism.tp=4": "2 and 4 key-value heads",
    "model=tiny_moe +model.architecture.moe_router_num_groups=4 +model.architecture.moe_router_group_topk=1": (
        "do not fit"
    ),
    "model.architecture.layer_spec=math.sqrt": "must be a function of a layer's spec and its index",
    "+model.architecture.padding_idx=999": "is outside vocab_size=264",
    "peft=lora peft.rank=0": "peft.rank=0 must be greater than or equal to 1",
    "peft=lora +peft.rang=1": "Did you mean peft.rank?",
    "peft=lora peft.target_modules=[query]": "has query, but the model has only q_proj, k_proj",
    "peft=lora model=tiny_moe peft.target_modules=[up_proj]": "has up_proj, but the model has only",
    "peft=lu_lora peft.final_layer_index=8": "the model's last layer is 7",
    "model.architecture.vocab_size=100": "258 tokens, more than the model's vocab_size=100",
}


@pytest.mark.parametrize(("overrides", "message"), MISTAKES.items(), ids=MISTAKES)
def test_mistake(train, overrides, message):
    with pytest.raises(UserError) as caught:
        train(*overrides.split())
    assert message in str(caught.value)
    assert not train.folder.path.exists()


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="there is a GPU")
def test_a_gpu_that_is_not_there(train):
    with pytest.raises(UserError, match="finds no GPU"):
        train("trainer.device=cuda")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "is of the family mamba, and Horseshoe has llama, .* name it in model.family"),
        ({"hidden_act": "mish"}, "hidden_act=mish"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config=.* Name its bf16 weights"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30}, "final_logit_softcapping=30"),
        ({"model_type": "qwen2", "layer_types": ["chunked_attention"] * 8}, "layer_types have chunked_attention"),
        ({"hidden_size": "36"}, "hidden_size=36 must be a valid integer"),
        ({"num_attention_heads": 0}, "num_attention_heads=0 must be .* 1"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "rope_type=proportional"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "both rope_parameters and rope_scaling"),
        ({"intermediate_size": 64}, r"has the shape \[48, 36\], but config.json calls for \[64, 36\]"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs from the embedding"),
        ({"num_hidden_layers": 9}, "lacks 9 tensors, such as model.layers.8"),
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
        ("trainer.stepz=1", "Did you mean trainer.steps?"),
        ("+trainer.stepz=1", "Did you mean trainer.steps?"),
        ("model.path=nobody/nothing", "could not be had from the Hugging Face Hub"),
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

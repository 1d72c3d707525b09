"""Models that run through the layers of `transformers`, against those models as a whole."""

import functools
import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from experiments.models import against_transformers, survey
from experiments.models.small_models import default_config, save_small_model
from framework import UserError
from framework.config.settings import ModelSettings
from framework.model.hf.families import family_of
from framework.model.hf.source import find_model
from framework.model.hf.tokenizer import byte_tokenizer
from tests import oracle
from tests.model.test_loading import VISION, edit_config
from tests.trainer.test_invariant import layout


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    @functools.cache
    def make(model_type, **changes):
        config = json.dumps(json.loads(default_config(model_type)) | changes)
        return save_small_model(config, tmp_path_factory.mktemp(model_type))

    return make


def facts_of(folder):
    return find_model(ModelSettings(str(folder), None)).architecture.transformers


@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
@pytest.mark.sampled(2)
def test_a_model_is_refused_or_equals_transformers(model_type):
    result = survey.survey(model_type)
    assert result.outcome != survey.WRONG, result.reason


@pytest.mark.parametrize(
    ("model_type", "schedule", "keys"),
    [
        ("nemotron_h", "zero_bubble", "dp=2 zero_stage=3 recompute=true"),
        ("granitemoehybrid", "dualpipev", "pp=1 dp=2 zero_stage=2"),
        ("lfm2", "vpp", "microbatches=2"),
        ("glm4_moe", "zero_bubble_v", "microbatches=2 recompute=true"),
        ("olmo3", "ldt", "layers=[0,4,0] dp=2 zero_stage=1"),
        ("gemma2", "pp", "dp=2 zero_stage=3"),
        ("qwen4_text", "ldt", "pp=3"),
        ("phi", "single", "dp=2 zero_stage=3"),
        ("gemma4_text", "single", "dp=2 zero_stage=3"),
    ],
)
@pytest.mark.sampled(3)
def test_the_invariant_and_greedy_answers(small, tmp_path, model_type, schedule, keys):
    run = against_transformers.train(small(model_type), tmp_path / "run", layout(schedule, keys))
    against_transformers.assert_equal(small(model_type), run)
    exported, original = (load_file(path / "model.safetensors") for path in (run.path / "hf", small(model_type)))
    assert {key: each.shape for key, each in exported.items()} == {key: each.shape for key, each in original.items()}


def test_a_run_resumes_under_another_layout_and_exports_from_its_checkpoint(small, horseshoe, tmp_path):
    model = small("nemotron_h")
    saving = "callbacks=[export,checkpoint]", "callbacks.checkpoint.every=2"
    run = against_transformers.train(model, tmp_path / "run", ["parallelism=ldt", *saving])
    resume = f"trainer.resume={run.path}/checkpoints/step-000002"
    resumed = against_transformers.train(model, tmp_path / "resumed", ["parallelism=single", resume])
    assert horseshoe("export", run.path, "--to", tmp_path / "hf") == 0
    first, second, third = (load_file(path / "hf/model.safetensors") for path in (run.path, resumed.path, tmp_path))
    torch.testing.assert_close(first, second, rtol=0, atol=1e-5)
    torch.testing.assert_close(first, third, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["nemotron_h", "gpt_neox", "qwen4_text"])
@pytest.mark.sampled(1)
def test_adapters_learn_as_in_peft_and_load_there(small, train, uneven, model_type):
    base = small(model_type)
    common = *oracle.overrides(base, uneven), "peft=lora", "peft.rank=3", "peft.modules_to_save=[norms]"
    start = train(*common, "trainer.skip_train=true").path / "adapter"
    model = PeftModel.from_pretrained(oracle.load(base), start, is_trainable=True)
    expected = oracle.fine_tune_adapters(model, uneven, base)
    run = train(*common, f"model.path={start}", "parallelism=zero_bubble")
    trained = PeftModel.from_pretrained(oracle.load(base), run.path / "adapter", is_trainable=True)
    oracle.assert_invariant(run, expected, oracle.trained_weights(trained))
    val = oracle.read_samples(uneven / "val.jsonl", base)
    assert oracle.mean_loss(oracle.load(run.path / "hf"), val).item() == pytest.approx(
        run.metrics()[-1]["val/loss"], rel=1e-5
    )


def test_qlora_trains_the_model_that_it_exports(small, train, uneven):
    base = small("nemotron_h")
    run = train(*oracle.overrides(base, uneven), "peft=qlora")
    val = oracle.read_samples(uneven / "val.jsonl", base)
    first, last = (row["val/loss"] for row in run.metrics() if "val/loss" in row)
    assert first != pytest.approx(oracle.mean_loss(oracle.load(base), val).item(), rel=1e-5)
    assert oracle.mean_loss(oracle.load(run.path / "hf"), val).item() == pytest.approx(last, rel=1e-5) != first


def test_dropout_depends_on_neither_the_layout_nor_recomputation(small, train):
    base = small("opt", dropout=0.0)
    noisy = f"model.path={base}", "model.config_overrides={dropout:0.3,attention_dropout:0.2}"
    runs = [
        train(*noisy, "parallelism.microbatches=2"),
        train(*noisy, *layout("pp", "microbatches=2 recompute=true")),
        train(noisy[0], "parallelism.microbatches=2"),
    ]
    whole, split, without = (
        [row["clip/max_grad_norm"] for row in run.metrics() if "train/loss" in row] for run in runs
    )
    assert whole == pytest.approx(split, rel=1e-5)
    assert whole != pytest.approx(without, rel=1e-3)


@pytest.mark.parametrize("outer", ["gemma4", "llama4"])
@pytest.mark.sampled(1)
def test_the_language_model_of_a_multimodal_checkpoint(small, train, uneven, tmp_path, outer):
    parts = {"text_config": AutoConfig.from_pretrained(small(f"{outer}_text")).to_dict()}
    if outer == "llama4":
        sizes = "intermediate_size", "projector_input_dim", "projector_output_dim", "vision_output_dim"
        parts["vision_config"] = VISION | dict.fromkeys(sizes, 16)
    whole = AutoModelForImageTextToText.from_config(AutoConfig.for_model(outer, **parts)).eval()
    whole.save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    val = oracle.read_samples(uneven / "val.jsonl", tmp_path / "model")
    run = train(*oracle.overrides(tmp_path / "model", uneven), "peft=lora")
    before, after = (row["val/loss"] for row in run.metrics() if "val/loss" in row)
    assert oracle.mean_loss(whole, val).item() == pytest.approx(before, rel=1e-5)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    for trained in PeftModel.from_pretrained(base, run.path / "adapter"), oracle.load(run.path / "hf"):
        assert oracle.mean_loss(trained, val).item() == pytest.approx(after, rel=1e-5) != before


@pytest.mark.parametrize(
    ("model_type", "changes", "packed", "attention"),
    [
        ("nemotron_h", {}, [False, True, True, True], "sdpa"),  # The first is a Mamba layer.
        ("gemma2", {}, [False] * 4, "eager"),  # SDPA would leave out its soft cap.
        # Its attention is chunked, or has a temperature that changes only after 8,192 tokens.
        ("llama4_text", {}, [False] * 4, "sdpa"),
        ("llama4_text", {"attn_temperature_tuning": False}, [False, False, False, True], "sdpa"),
    ],
)
def test_only_layers_that_our_attention_equals_are_packed(small, model_type, changes, packed, attention):
    facts = facts_of(small(model_type, **changes))
    assert ([layer.is_packed for layer in facts.layers[:4]], facts.attention) == (packed, attention)


def test_routers_keep_their_precision_and_get_no_adapter(small, train):
    """AFMoE's is an `nn.Linear`, and its bias a parameter that `transformers` keeps in fp32."""
    base = small("afmoe")
    run = train(
        f"model.path={base}", "peft=lora", "precision=bf16", "callbacks=[export]", "callbacks.export.dtype=bf16"
    )
    assert not [key for key in load_file(run.path / "adapter/adapter_model.safetensors") if "router" in key]
    before, after = (load_file(path / "model.safetensors") for path in (base, run.path / "hf"))
    assert {torch.equal(before[key], after[key]) for key in before if "expert_bias" in key} == {True}


def test_the_full_sized_model_is_described_without_its_weights():
    config = json.loads(default_config("qwen4_text")) | {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    assert family_of(config).read_architecture().stream_size == 4 * config["hidden_size"]
    config = json.loads(AutoConfig.for_model("cohere", num_hidden_layers=1, logit_scale=0.125).to_json_string())
    assert family_of(config).read_architecture().logits_scaling == 8


@pytest.mark.parametrize(
    ("model_type", "override", "words"),
    [
        ("olmo3", "parallelism.tp=2", r"parallelism\.tp=2"),
        ("olmo3", "parallelism.cp=2", r"parallelism\.cp=2"),
        ("olmo3", "peft=lu_lora", "lu_lora"),
        ("olmo3", "model.architecture.hidden_dropout=0.1", r"hidden_dropout.*config_overrides"),
        ("olmo3", "model.config_overrides={rope_thetta:5}", "rope_thetta"),
        ("glm4_moe", "model.config_overrides={output_router_logits:true}", "output_router_logits=True"),
        ("gemma4_text", "parallelism=ldt", r"tokens.*cloud.*parallelism=single"),
        ("gemma4_text", "parallelism.recompute=true", r"parallelism\.recompute"),
        ("bert", "seed=0", "not causal"),
        ("rwkv", "model.config_overrides={rescale_every:2}", "one by one"),  # It halves weights to evaluate.
    ],
)
def test_what_it_cannot_do_is_refused_by_name(small, train, model_type, override, words):
    with pytest.raises(UserError, match=words):
        train(f"model.path={small(model_type)}", override)
    assert not train.folder.path.exists()


@pytest.mark.parametrize("model_type", ["olmo3", "homemade"])
def test_no_code_is_run_from_a_models_folder(small, tmp_path, model_type):
    (tmp_path / "config.json").write_bytes((small("olmo3") / "config.json").read_bytes())
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(tmp_path, model_type=model_type, auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})
    if model_type == "homemade":
        with pytest.raises(UserError, match="homemade"):
            facts_of(tmp_path)
    else:
        assert facts_of(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("key", "words"), [("experts.0.up_proj", "experts"), ("q_proj", "q_proj")])
def test_a_missing_tensor_is_an_error(small, train, tmp_path, key, words):
    folder = tmp_path / "model"
    folder.mkdir()
    for file in small("glm4_moe").iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    tensors = load_file(folder / "model.safetensors")
    del tensors[next(name for name in tensors if key in name)]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=words):
        train(f"model.path={folder}")

"""Each family, on a small random `transformers` model whose biases are not 0 and whose norms are not 1."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from framework.config.composition import compose, read_settings, resolve
from framework.model.hf.families import FAMILIES, family_of
from framework.model.hf.source import find_model
from framework.model.nn.meta_inspection import inspect_on_meta
from tests import oracle
from tests.helpers import NEED_FLASH, replaced_kernels
from tests.model.families import CASES, DENSE_GRANITE, save_model
from tests.model.test_chunks import assert_logits_match
from tests.trainer.test_invariant import layout


def test_every_family_has_a_case():
    assert {case.family for case in CASES.values()} == FAMILIES.keys()


@pytest.mark.parametrize("name", CASES)
def test_a_family_gives_the_logits_of_transformers(build, tmp_path, name):
    model = build(save_model(tmp_path / "model", name), layers=(1, 3))
    assert dict(model.source.param_index) == dict(inspect_on_meta(model.source.architecture))
    assert_logits_match(model, [torch.randint(260, (length,)) for length in (30, 7)], 2e-5)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(6)
def test_a_family_learns_resumes_and_exports_as_transformers_does(
    build, train, horseshoe, uneven, tmp_path, capfd, name
):
    folder = save_model(tmp_path / "model", name)
    expected = oracle.fine_tune(folder, uneven)
    common = oracle.overrides(folder, uneven)
    for row in expected.metrics[1:] if CASES[name].has_rounded_zeros else ():
        del row["clip/num_zero_grad"]
    saving = "callbacks=[evaluate,export,checkpoint,parity]", "callbacks.checkpoint.every=3"
    run = train(*common, *layout("ldt", "tp=2"), *saving)
    oracle.assert_invariant(run, expected)
    resumed = train(*common, *CASES[name].resumed_under.split(), f"trainer.resume={run.path}/checkpoints/step-000003")
    oracle.assert_invariant(resumed, expected)
    assert replaced_kernels(capfd) <= NEED_FLASH

    assert_logits_match(build(run.path / "hf"), [torch.randint(260, (30,))], 2e-5)
    assert horseshoe("export", run.path, "--to", tmp_path / "hf") == 0
    exported, again, original = (
        load_file(path / "model.safetensors") for path in (run.path / "hf", tmp_path / "hf", folder)
    )
    torch.testing.assert_close(exported, again, rtol=0, atol=0)
    assert {key: each.shape for key, each in exported.items()} == {key: each.shape for key, each in original.items()}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_config_that_leaves_keys_out_means_what_it_does_in_transformers(model_type):
    whole = json.loads(AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    sizes = {"vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers"}
    sizes |= {"num_attention_heads", "n_embd", "n_layer", "n_head"}
    needed = {"gemma3_text": set(), "ministral3": sizes | {"rope_parameters"}}.get(model_type, sizes)
    sparse = {key: whole[key] for key in whole.keys() & {"model_type", *needed}}
    if model_type == "granitemoehybrid":  # By default it has experts and Mamba layers.
        whole, sparse = (each | DENSE_GRANITE | {"shared_intermediate_size": 40} for each in (whole, sparse))
    if model_type == "gemma4_text":  # By default it looks tokens up in every layer.
        whole, sparse = (each | {"hidden_size_per_layer_input": 0} for each in (whole, sparse))
    assert family_of(sparse).read_architecture() == family_of(whole).read_architecture()


def test_gpt2_gives_the_logits_of_transformers_with_its_published_weights(build, gpt2):
    texts = "Where is my parcel?", "The quick brown fox jumps over the lazy dog, twice."
    samples = [torch.tensor(AutoTokenizer.from_pretrained(gpt2.path)(text)["input_ids"]) for text in texts]
    assert_logits_match(build(gpt2.path, layers=(1, 10, 1)), samples, tolerance=1e-3)  # Logits reach 150.


@pytest.mark.parametrize(
    ("override", "family"),
    [
        ("model.architecture.add_qkv_bias=true", "qwen2"),
        ("model.architecture.qk_layernorm=true", "qwen3"),
        ("model.architecture.num_attention_heads=6", "mistral"),  # Llama's heads must divide its width.
        ("+model.architecture.sliding_window=9", "mistral"),
        ("model=tiny_moe", "qwen3_moe"),
    ],
)
def test_a_random_model_exports_as_the_family_that_describes_it(train, uneven, override, family):
    run = train(override, "callbacks=[evaluate,export]")
    model = oracle.load(run.path / "hf")
    assert model.config.model_type == family
    loss = oracle.mean_loss(model, oracle.read_samples(uneven / "val.jsonl", run.path / "hf"))
    assert loss.item() == pytest.approx(run.metrics()[-1]["val/loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("preset", "billions"),
    [
        ("qwen2.5_0.5b", 0.494),
        ("qwen3_0.6b", 0.596),
        ("qwen3_1.7b", 1.721),
        ("qwen3_8b", 8.19),
        ("qwen3_32b", 32.76),
        ("gemma4_31b", 30.7),
        ("gemma4_26b_a4b", 25.23),
    ],
)
def test_a_presets_shape_has_the_published_number_of_parameters(preset, billions):
    source = find_model(read_settings(resolve(compose([f"model={preset}", "model.path=null"]))).model)
    assert sum(spec.size for spec in source.param_index.values()) == pytest.approx(billions * 1e9, rel=1e-3)


@pytest.mark.parametrize(
    ("preset", "model_type"), [("qwen3.5_9b", "qwen3_5_text"), ("qwen3.5_35b_a3b", "qwen3_5_moe_text")]
)
def test_the_presets_that_are_the_default_configs_of_transformers_have_its_parameters(preset, model_type):
    source = find_model(read_settings(resolve(compose([f"model={preset}", "model.path=null"]))).model)
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type))
    assert sum(spec.size for spec in source.param_index.values()) == theirs.num_parameters()


def test_config_overrides_extend_the_context_as_in_transformers_and_reach_the_export(train, uneven, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}
    short = oracle.save_llama(tmp_path / "short", True, num_hidden_layers=2, max_position_embeddings=32)
    long = oracle.save_llama(
        tmp_path / "long", True, num_hidden_layers=2, max_position_embeddings=256, rope_parameters=yarn
    )
    overrides = json.dumps({"max_position_embeddings": 256, "rope_scaling": yarn}).replace('"', "")
    run = train(*oracle.overrides(short, uneven), f"model.config_overrides={overrides}")
    oracle.assert_invariant(run, oracle.fine_tune(long, uneven))
    assert oracle.load(run.path / "hf").config.rope_parameters == yarn

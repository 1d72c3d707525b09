"""What `transformers` loads for one of our families, we load, with the same logits."""

import json
import shutil
from dataclasses import asdict

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from framework import UserError
from framework.checkpoints.changes import changes
from framework.checkpoints.metadata import CheckpointMetadata
from framework.config.components import checked
from framework.config.settings import ModelSettings
from framework.model.hf.source import find_model
from framework.model.hf.tokenizer import byte_tokenizer
from framework.model.spec.architecture import Architecture
from framework.runs.migration import upgraded_checkpoint
from tests import oracle
from tests.model.families import YARN, save_model
from tests.model.test_chunks import assert_logits_match

SAMPLES = [torch.arange(30) * 7 % 250, torch.arange(7)]
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def edit_config(folder, **changed):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changed))


def assert_same_weights(build, folder, original):
    torch.testing.assert_close(build(folder).weights, build(original).weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "deepseek_v3"])
def test_experts_that_are_stored_together(build, tmp_path, name):
    oracle.load(save_model(tmp_path / "apart", name)).save_pretrained(tmp_path / "fused", save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in load_file(tmp_path / "fused/model.safetensors"))
    assert_logits_match(build(tmp_path / "fused"), SAMPLES, 2e-5)


def test_a_key_that_transformers_ignores_is_a_warning(build, tmp_path, capfd):
    folder = save_model(tmp_path, "qwen2")
    edit_config(folder, rope_parameters=YARN | {"attn_factor": 0.8}, mood="sunny")
    assert_logits_match(build(folder), SAMPLES, 2e-5)
    assert "attn_factor=0.8" in capfd.readouterr().err


def test_an_override_fixes_a_key_that_would_be_refused(train, models, tmp_path):
    folder = shutil.copytree(models["shallow"], tmp_path / "model")
    edit_config(folder, quantization_config={"fmt": "e4m3"})
    overrides = "model.config_overrides={quantization_config:null}", "trainer.skip_train=true", "callbacks=[export]"
    exported = oracle.load(train(f"model.path={folder}", *overrides).path / "hf")
    torch.testing.assert_close(exported.state_dict(), oracle.load(models["shallow"]).state_dict())


def test_the_files_that_are_the_weights_are_those_that_transformers_takes(build, models, tmp_path):
    original = models["shallow"]
    folder = shutil.copytree(original, tmp_path / "model")
    zeros = {key: torch.zeros_like(each) for key, each in load_file(original / "model.safetensors").items()}
    for name in "consolidated", "model-00001-of-00001":
        save_file(zeros, folder / f"{name}.safetensors")
    stale = {"metadata": {}, "weight_map": dict.fromkeys(zeros, "model-00001-of-00001.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(stale))
    assert_logits_match(build(folder), SAMPLES, 2e-5)
    assert_same_weights(build, folder, original)

    (folder / "model.safetensors").rename(folder / "other.safetensors")
    edit_config(folder, transformers_weights="other.safetensors")
    assert_logits_match(build(folder), SAMPLES, 2e-5)
    assert_same_weights(build, folder, original)


def test_a_tied_model_that_was_saved_without_its_head(build, models, tmp_path):
    oracle.load(models["shallow"]).model.save_pretrained(tmp_path)
    assert_same_weights(build, tmp_path, models["shallow"])


@pytest.mark.parametrize(("name", "warns"), [("deepseek_v3", False), ("llama", True)])
def test_a_further_layer_is_left_out_and_only_deepseeks_is_expected(build, tmp_path, capfd, name, warns):
    original = save_model(tmp_path / "original", name)
    folder = shutil.copytree(original, tmp_path / "model")
    further = {"model.layers.4.eh_proj.weight": torch.ones(3, 3)}
    save_file(load_file(original / "model.safetensors") | further, folder / "model.safetensors")
    assert_same_weights(build, folder, original)
    assert ("model.layers.4.eh_proj.weight" in capfd.readouterr().err) == warns


@pytest.mark.parametrize(
    ("outer", "inner"),
    [("gemma3", "gemma3"), ("mistral3", "ministral3"), ("qwen3_5", "qwen3_5"), ("qwen3_5_moe", "qwen3_5_moe")],
)
def test_the_language_model_of_a_multimodal_checkpoint(train, uneven, tmp_path, outer, inner):
    text = AutoConfig.from_pretrained(save_model(tmp_path / "text", inner, tied=True)).to_dict()
    vision = VISION | {"image_size": 16, "patch_size": 8, "depth": 1, "num_heads": 2}
    config = AutoConfig.for_model(
        outer, text_config=text, vision_config=vision, mm_tokens_per_image=4, tie_word_embeddings=True
    )
    whole = AutoModelForImageTextToText.from_config(config).eval()
    base = tmp_path / "model"
    whole.save_pretrained(base)
    byte_tokenizer().save_pretrained(base)
    val = oracle.read_samples(uneven / "val.jsonl", base)

    run = train(*oracle.overrides(base, uneven), "peft=lora", "parallelism=ldt")
    before, after = (row["val/loss"] for row in run.metrics() if "val/loss" in row)
    assert oracle.mean_loss(whole, val).item() == pytest.approx(before, rel=1e-5)
    for trained in PeftModel.from_pretrained(whole, run.path / "adapter"), oracle.load(run.path / "hf"):
        assert oracle.mean_loss(trained, val).item() == pytest.approx(after, rel=1e-5) != before

    with_vision = get_peft_model(
        AutoModelForImageTextToText.from_pretrained(base), LoraConfig(target_modules=["q_proj"])
    )
    with_vision.save_pretrained(tmp_path / "adapter")
    attention_layers = 1 if "qwen" in outer else 4
    assert len(find_model(ModelSettings(str(tmp_path / "adapter"), None)).adapter.matrices) == attention_layers


def test_an_adapter_whose_matrices_disagree_in_rank_is_refused(train, models, tmp_path):
    adapter = train(f"model.path={models['shallow']}", "peft=lora", "callbacks=[export]").path / "adapter"
    file = adapter / "adapter_model.safetensors"
    tensors = load_file(file)
    key = next(key for key in tensors if "lora_B" in key)
    save_file(tensors | {key: tensors[key][:, :3].clone()}, file)
    with pytest.raises(UserError, match=r"adapter_model\.safetensors .*\b16\b.*\b3\b"):
        train(f"model.path={adapter}")
    assert not train.folder.path.exists()


def test_a_checkpoint_from_before_windows_resumes_a_model_that_has_one(train, tmp_path):
    run = train(f"model.path={save_model(tmp_path / 'model', 'mistral')}", "callbacks=[checkpoint]")
    now = CheckpointMetadata.read(run.path / "checkpoints/step-000002").content
    now["architecture"] = asdict(checked(Architecture, now["architecture"], ""))
    without = {key: value for key, value in now["architecture"].items() if not key.startswith("sliding_window")}
    assert changes(upgraded_checkpoint(now | {"architecture": without}), now) == []
    with pytest.raises(UserError, match=r"sliding_window\b.*\b5\b.*\b9\b"):
        changes(upgraded_checkpoint(now | {"architecture": without | {"sliding_window": 5}}), now)


def test_the_experts_bias_is_exported_in_full_from_bf16_weights(train, tmp_path):
    folder = save_model(tmp_path / "model", "deepseek_v3")
    run = train(f"model.path={folder}", "precision=bf16", "precision.param_dtype=bf16", "callbacks=[export]")
    before, after = (load_file(path / "model.safetensors") for path in (folder, run.path / "hf"))
    assert [torch.equal(before[key], after[key]) for key in before if "e_score" in key] == [True] * 3

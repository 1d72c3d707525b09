"""An export has its base's files, in the form in which the base has them."""

import json
import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig

from framework import UserError
from framework.model.hf.tokenizer import byte_tokenizer

CHATML = byte_tokenizer().chat_template
ENDS_IN_NEW = CHATML.replace("<|im_end|>", "<done>")


@pytest.fixture
def base(models, tmp_path):
    """A model as `transformers` 4 saved one, with its template inside tokenizer_config.json."""
    folder = shutil.copytree(models["shallow"], tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]}
    own = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHATML, "added_tokens_decoder": {}}
    config = {key.replace("dtype", "torch_dtype"): value for key, value in read(folder, "config.json").items()}
    for name, content in {"tokenizer_config": special | own, "special_tokens_map": special, "config": config}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    for name in "LICENSE", "README.md", "pytorch_model.bin", ".env":
        (folder / name).write_text(name)
    return folder


def read(folder, name):
    return json.loads((folder / name).read_text())


def changed(base, export):
    names = {file.name for folder in (base, export) for file in folder.iterdir() if file.is_file()}
    same = {name for name in names if all((each / name).exists() for each in (base, export))}
    same = {name for name in same if (base / name).read_bytes() == (export / name).read_bytes()}
    return names - same - {"model.safetensors", "horseshoe.json", "pytorch_model.bin", ".env"}


def test_what_training_did_not_change_is_carried_over_and_a_rewritten_readme_stays(train, horseshoe, base, tmp_path):
    common = f"model.path={base}", "callbacks=[checkpoint,export]", "trainer.resume=auto"
    run = train(*common)
    assert horseshoe("export", run.path, "--to", tmp_path / "half", "--dtype=bf16") == 0
    assert (changed(base, run.path / "hf"), changed(base, tmp_path / "half")) == (set(), {"config.json"})
    assert read(tmp_path / "half", "config.json") == read(base, "config.json") | {"torch_dtype": "bfloat16"}
    assert not (run.path / "hf/pytorch_model.bin").exists() and not (run.path / "hf/.env").exists()

    (run.path / "hf/README.md").write_text("Mine")
    train(*common, "trainer.steps=3", folder=run)
    assert (run.path / "hf/README.md").read_text() == "Mine"


def test_a_new_stop_is_one_for_every_reader_and_each_file_keeps_its_form(train, base, tmp_path):
    (template := tmp_path / "mine.jinja").write_text(ENDS_IN_NEW)
    run = train(f"model.path={base}", f"data.template={template}", "model.new_tokens=['<done>']", "callbacks=[export]")
    tokenizer = AutoTokenizer.from_pretrained(export := run.path / "hf")
    assert (tokenizer.eos_token, tokenizer.eos_token_id, tokenizer.chat_template) == ("<done>", 258, ENDS_IN_NEW)
    assert tokenizer.decode([65, 258], skip_special_tokens=True) == tokenizer.decode([65])
    assert (
        GenerationConfig.from_pretrained(export).eos_token_id[-1]
        == read(export, "config.json")["eos_token_id"][-1]
        == 258
    )
    assert read(export, "special_tokens_map.json")["eos_token"] == "<done>"
    assert all(read(export, name).keys() == read(base, name).keys() for name in changed(base, export))


@pytest.mark.parametrize("place", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_the_models_own(train, base, place):
    (base / place).write_text(json.dumps({"chat_template": (template := f"Own.{CHATML}")}))
    (base / "tokenizer_config.json").write_text(
        json.dumps(read(base, "tokenizer_config.json") | {"chat_template": None})
    )
    run = train(f"model.path={base}", "callbacks=[export]")
    assert AutoTokenizer.from_pretrained(run.path / "hf").chat_template == template


def test_named_templates_are_kept_and_one_can_be_chosen(train, horseshoe, base):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = named = {"default": CHATML, "rag": f"Documents.{CHATML}"}
    tokenizer.save_pretrained(base)
    common = f"model.path={base}", "callbacks=[checkpoint,export]", "trainer.resume=auto", "callbacks.checkpoint.keep=1"
    run = train(*common)
    assert AutoTokenizer.from_pretrained(run.path / "hf").chat_template == named
    assert horseshoe("generate", run.path, "Hello", "--max-tokens=1", "trainer.device=cpu") == 0
    train(*common, "data.template=rag", "data.on_change=resume", "trainer.steps=3", folder=run)
    assert AutoTokenizer.from_pretrained(run.path / "hf").chat_template == named["rag"]
    assert [each.name for each in run.checkpoint_root.iterdir()] == ["step-000003"]

    (base / "chat_template.jinja").unlink()
    with pytest.raises(UserError, match=r"data\.template.*rag"):
        train(f"model.path={base}")


def test_an_adapter_beside_its_merged_weights_counts_once_and_a_quantized_base_is_named(train, base):
    run = train(f"model.path={base}", "peft=lora", "optimizer.lr=0.03", "callbacks=[export]")
    both = shutil.copytree(run.path / "adapter", run.path / "hf", dirs_exist_ok=True)
    again = train(f"model.path={both}", "trainer.skip_train=true", "callbacks=[export]")
    assert (again.path / "hf/model.safetensors").read_bytes() == (both / "model.safetensors").read_bytes()

    (base / "config.json").write_text(json.dumps(read(base, "config.json") | {"quantization_config": {"bits": 4}}))
    with pytest.raises(UserError, match="base_model_name_or_path"):
        train(f"model.path={both}")

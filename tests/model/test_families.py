"""Each family, on a small random `transformers` model whose biases are not 0 and whose norms are not 1."""

import pytest
import torch
from safetensors.torch import load_file

from framework.config import compose, read_settings, resolve
from framework.model.families import QWEN2
from framework.model.source import find_model
from tests import oracle
from tests.model.test_chunks import assert_logits_match


@pytest.mark.parametrize(
    ("family", "tied", "layout"),
    [
        ("mistral", False, "parallelism=vpp"),
        ("qwen2", True, "parallelism=ldt parallelism.tp=2 parallelism.dp=2 parallelism.zero_stage=3"),
        ("qwen3", False, "parallelism=ldt parallelism.edge_tp=2"),
        ("qwen3", True, "parallelism.tp=2 parallelism.sequence_parallel=true"),
    ],
)
def test_a_family_computes_learns_and_exports_as_transformers_does(
    build, train, uneven, tmp_path, family, tied, layout
):
    folder = oracle.save_llama(tmp_path / "model", tied, family=family, vocab_size=264)
    assert_logits_match(build(folder, layers=(2, 6)), [torch.randint(260, (length,)) for length in (30, 7)], 2e-5)
    run = train(*oracle.overrides(folder, uneven), *layout.split())
    oracle.assert_invariant(run, oracle.fine_tune(folder, uneven))
    untrained = train(f"model.path={folder}", "trainer.skip_train=true", "callbacks=[export]")
    exported, original = (load_file(path / "model.safetensors") for path in (untrained.path / "hf", folder))
    torch.testing.assert_close(exported, original, rtol=0, atol=0)


@pytest.mark.parametrize("trait", ["add_qkv_bias", "qk_layernorm"])
def test_a_random_model_exports_as_the_family_that_it_is_of(train, trait):
    run = train(f"model.architecture.{trait}=true", "precision=bf16", "callbacks=[export]")
    assert oracle.load(run.path / "hf").config.model_type == {"add_qkv_bias": "qwen2", "qk_layernorm": "qwen3"}[trait]


def test_qwens_window_counts_only_where_a_layer_uses_it():
    config = {"num_hidden_layers": 4, "sliding_window": 64, "max_window_layers": 2}
    assert QWEN2.window(config) is None
    assert QWEN2.window(config | {"use_sliding_window": True}) == 64
    assert QWEN2.window(config | {"use_sliding_window": True, "max_window_layers": 4}) is None


@pytest.mark.parametrize(
    ("preset", "billions"), [("qwen2.5_0.5b", 0.494), ("qwen3_0.6b", 0.596), ("qwen3_8b", 8.19), ("qwen3_32b", 32.76)]
)
def test_a_presets_shape_has_the_published_number_of_parameters(preset, billions):
    source = find_model(read_settings(resolve(compose([f"model={preset}", "model.path=null"]))).model)
    shapes = map(source.architecture.shape, source.family.parameter_names(source.architecture))
    assert sum(torch.Size(shape).numel() for shape in shapes) == pytest.approx(billions * 1e9, rel=1e-3)

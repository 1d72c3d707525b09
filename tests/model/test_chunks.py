"""Model chunks in one process: logits, gradients, RoPE scaling, tied weights and the export."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoTokenizer

from framework.config.settings import ModelSettings
from framework.data.samples import Sample
from framework.data.store.packing import pack
from framework.data.store.prefix_tree import PrefixTree
from framework.model.hf.description import describe
from framework.model.hf.export import export
from framework.model.hf.source import find_model
from framework.model.hf.tokenizer import load_tokenizer
from framework.model.nn.head import Head
from framework.model.nn.microbatch import LossWeights, Microbatch
from framework.model.nn.vocab_embedding import VocabEmbedding
from framework.model.ops.fused_weights import fuse
from framework.model.ops.kernels import Runtime
from framework.model.spec.forest import Forest
from framework.objectives import Sft
from framework.pipeline.round import Round, round_data
from framework.pipeline.stage import Stage
from framework.schedules import Action, Kind
from tests import oracle

CPU = torch.device("cpu")
MATMULS = torch.ops.aten.mm, torch.ops.aten.addmm


@torch.no_grad()
def assert_logits_match(model, samples, tolerance):
    hidden = torch.cat(samples)
    for chunk in model.eval().chunks.values():
        hidden = chunk(hidden, Microbatch(Forest.of_separate([len(sample) for sample in samples])))
    theirs = oracle.load(model.source.path)
    expected = torch.cat([theirs(sample[None]).logits[0] for sample in samples])
    torch.testing.assert_close(chunk.output_layer.logits(hidden), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("options", [{}, {"family": "transformers"}], ids=["llama", "general path"])
def test_smollm2_gives_the_logits_of_transformers(build, smollm2, options):
    """It needs real text. On a run of special tokens, `transformers` itself changes by 1e-3 with the batch's shape."""
    source = find_model(ModelSettings(smollm2.path, None, **options))
    tokenizer = AutoTokenizer.from_pretrained(smollm2.path)
    chats = [[{"role": "user", "content": text}] for text in ("Where is my parcel?", "Why was I charged twice in May?")]
    samples = [torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats]
    # Logits reach 30 and activations 25,000, so 1e-3 is fp32's rounding over 30 layers.
    assert_logits_match(build(source, layers=(1, 28, 1)), samples, tolerance=1e-3)


def test_smollm2_gives_the_gradients_of_transformers(build, smollm2):
    """Its pad token, whose embedding row gets no gradient from a lookup, ends every turn."""
    chat = [{"role": "user", "content": "Where is my parcel?"}, {"role": "assistant", "content": "On its way."}]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(smollm2.path).apply_chat_template(chat)["input_ids"])
    # The oracle runs in fp64: with activations of 25,000, its own fp32 gradients are off by up to 3e-4.
    theirs, ours = oracle.load(smollm2.path).double(), build(smollm2.path)
    torch.nn.functional.cross_entropy(theirs(tokens[None]).logits[0, :-1], tokens[1:]).backward()
    packed = pack(PrefixTree([Sample(tokens.numpy(), (tokens >= 0).numpy())]), microbatches=1)
    weights = LossWeights(objective=1 / (len(tokens) - 1))
    stage = Stage(ours, 0, Round(1, packed.forests, round_data(packed), Sft(), weights), CPU)
    for kind in Kind.FORWARD, Kind.BACKWARD:
        stage.execute(Action(kind, 0, 0), None)
    ours.finish_gradients()
    for name, weight in ours.weights.items():
        parts = [theirs.get_parameter(tensor).grad for tensor in smollm2.param_index.tensor_names(name)]
        expected = fuse(parts, smollm2.param_index[name].groups)
        assert (weight.grad - expected).norm() < 1e-4 * expected.norm(), name


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 512,
            "truncate": False,
            "attention_factor": 1.5,
        },
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        {
            "rope_type": "longrope",
            "original_max_position_embeddings": 64,
            "short_factor": [1.0, 1.1, 1.2, 1.5],
            "long_factor": [1.0, 2.0, 4.0, 9.0],
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_packed_samples_do_not_see_each_other_under_any_rope(build, tmp_path, rope):
    oracle.save_llama(tmp_path, tied=False, max_shard_size="50KB", rope_parameters=rope | {"rope_theta": 500.0})
    samples = [torch.randint(260, (length,)) for length in (90, 1, 17)]
    assert_logits_match(build(tmp_path, layers=(0, 3, 5, 0)), samples, tolerance=2e-5)


def test_building_a_model_imports_transformers_only_for_rope_scaling():
    script = (
        "import sys; from framework.config.composition import compose, read_settings, resolve\n"
        "from framework.model.hf.source import find_model\n"
        "for more in [], ['model.architecture.seq_len_interpolation_factor=2']:\n"
        "    find_model(read_settings(resolve(compose(['model=tiny_mla', *more]))).model)\n"
        "    print('transformers' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]


def test_a_rank_reads_only_its_own_layers(build, models):
    files = {name: file for name, file in build(models["tied"]).source.weight_files().items() if ".3." in name}
    (chunk,) = build(models["tied"], (3, 1, 4), (0, 1, 0), rank=1, files=files).chunks.values()
    assert [layer.layer_number for layer in chunk.decoder.layers] == [4]


@pytest.mark.parametrize("name", ["tied", "untied"])
def test_a_tied_head_is_the_embedding_itself(build, models, name):
    edge = build(models[name], (1, 6, 1), (0, 1, 0))
    assert (edge.chunks[2].output_layer.weight is edge.chunks[0].embedding.word_embeddings.weight) == (name == "tied")
    assert sum(parameter.numel() for parameter in edge.parameters()) == edge.placement.parameters(0)


def test_deferred_weight_gradients_wait_and_cost_no_extra_matmul(build, models):
    def execute(*kinds):
        model = build(models["tied"], (1, 6, 1), (0, 1, 0), rank=1)
        stage = Stage(model, 1, Round(1, [Forest.of_separate([5, 7])], {}, loss_weights=LossWeights()), CPU)
        generator = torch.Generator().manual_seed(0)
        stage.execute(Action(Kind.FORWARD, 1, 0), torch.randn(12, 36, generator=generator))
        matrices = [weight for weight in model.parameters() if weight.ndim == 2]
        for kind in kinds:
            with FlopCounterMode(display=False) as counter:
                stage.execute(Action(kind, 1, 0), torch.randn(12, 36, generator=generator))
            yield (
                sum(map(counter.get_flop_counts()["Global"].get, MATMULS, (0, 0))),
                [weight.grad.clone() for weight in matrices],
            )

    ((whole, expected),) = execute(Kind.BACKWARD)
    (first, early), (second, late) = execute(Kind.INPUT_GRADIENT, Kind.WEIGHT_GRADIENT)
    assert len(early) == 24 and not any(gradient.any() for gradient in early)
    assert first == second == whole / 2 == 2 * 12 * sum(gradient.numel() for gradient in late)
    torch.testing.assert_close(late, expected, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 16, 100])
def test_the_chunked_head_equals_cross_entropy(build, models, rows):
    hidden, weight, targets = (
        (torch.randn(10, 8) * 9).requires_grad_(),
        torch.randn(50, 8, requires_grad=True),
        torch.randint(50, (10,)),
    )
    targets[::3] = (hidden @ weight.T).argmax(dim=1)[::3]
    logits, of_scores = hidden @ weight.T, torch.randn(2, 10)
    expected = torch.stack([-torch.nn.functional.cross_entropy(logits, targets, reduction="none"), logits.std(dim=1)])
    gradients = torch.autograd.grad(expected, [hidden, weight], of_scores)
    architecture = replace(build(models["tied"]).source.architecture, vocab_size=50, hidden_size=8)
    head = VocabEmbedding(architecture, torch.distributed.group.WORLD, torch.float32, rows, is_only_head=True)
    head.runtime = Runtime()
    head.weight.detach().copy_(weight)
    with Head(head, has_backward=True) as passes:
        scores, is_top, hidden_gradient = passes.score(hidden, targets, of_scores, lambda x, _: x.std(dim=1), True)
    torch.testing.assert_close([scores, hidden_gradient, head.weight.grad], [expected.detach(), *gradients])
    assert torch.equal(is_top, logits.argmax(dim=1) == targets)


def test_import_then_export_in_shards_gives_the_same_tensors(build, models, tmp_path):
    model = build(models["untied"])
    weights = ((name, weight.detach()) for name, weight in model.weights.items())
    export(
        tmp_path / "hf",
        model.source,
        describe(model.source, load_tokenizer(model.source), True, []),
        weights,
        "float32",
        shard_bytes=100_000,
    )
    assert len(list(tmp_path.glob("hf/model-*.safetensors"))) > 2
    original = load_file(models["untied"] / "model.safetensors")
    torch.testing.assert_close(dict(oracle.load(tmp_path / "hf").state_dict()), original, rtol=0, atol=0)

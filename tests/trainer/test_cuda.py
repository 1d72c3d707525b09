"""What only a GPU can show. Ranks that share one card talk by real NCCL, over sockets."""

import json

import pytest
import torch

from experiments.models.small_models import default_config, save_small_model
from framework import RunFailed, UserError
from framework.model.ops import attention
from framework.model.ops.attention import AttentionOptions, SampleBounds
from tests import oracle
from tests.helpers import replaced_kernels
from tests.model.families import save_model
from tests.model.ops import oracles
from tests.plugins import callback
from tests.trainer.test_invariant import layout

pytestmark = pytest.mark.cuda
CUDA = "trainer.device=cuda", "trainer.share_gpus=true"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("single", "recompute=true"),
        *((name, "") for name in ("ldt", "pp", "vpp", "dualpipev")),
        *(("ldt", f"dp=2 zero_stage={stage}") for stage in range(4)),
        ("ldt", "tp=2 sequence_parallel=true"),
        ("dualpipev", "dp=2 zero_stage=3"),
    ],
)
def test_every_layout_learns_what_transformers_does(train, models, uneven, capfd, name, settings):
    run = train(*oracle.overrides(models["tied"], uneven), *layout(name, settings), *CUDA, "precision=fp32")
    oracle.assert_invariant(run, oracle.fine_tune(models["tied"], uneven))
    assert replaced_kernels(capfd) <= {"attention", "cached_attention"}  # FlashAttention takes no fp32.


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("single", "cp=4 zero_stage=2"),
        ("ldt", "edge_cp=2 dp=2 ep=2 zero_stage=1 recompute=true"),
        ("dualpipev", "pp=1 dp=2 ep=2 cp=2 zero_stage=3"),
    ],
)
def test_context_and_expert_parallelism(train, mixture, uneven, name, settings):
    run = train(*oracle.overrides(mixture, uneven), *layout(name, settings), *CUDA, "precision=fp32")
    oracle.assert_invariant(run, oracle.fine_tune(mixture, uneven))


def test_context_and_expert_parallelism_with_the_kernels_of_bf16(train, capfd):
    common = "model=tiny_moe", "model.architecture.moe_expert_capacity_factor=null", "callbacks=[evaluate]", *CUDA
    one, many = (train(*common, *more).metrics()[-1] for more in ([], layout("single", "dp=2 ep=2 cp=2 zero_stage=3")))
    assert many["val/loss"] == pytest.approx(one["val/loss"], rel=2**-8) and not replaced_kernels(capfd)


@pytest.mark.parametrize(("forest", "key_size", "value_size", "options"), oracles.ATTENTION_CASES)
def test_flash_attention(forest, key_size, value_size, options):
    bounds, shapes = SampleBounds(forest, torch.device("cuda")), ((6, key_size), (2, key_size), (2, value_size))
    oracles.assert_same(
        lambda *parts: attention.fast(*parts, bounds, AttentionOptions(**options)),
        lambda *parts: oracles.attention(*parts, forest, **options),
        *(torch.randn(forest.computed_tokens, *shape, device="cuda", dtype=torch.bfloat16) for shape in shapes),
        within=2**-6,  # a few roundings to 8 bits
    )


@pytest.mark.parametrize(("forest", "window"), oracles.SINK_CASES)
def test_flash_attention_with_sinks(forest, window):
    oracles.assert_attends_with_sinks(attention.fast, forest, window, torch.device("cuda"), torch.bfloat16, 2**-6)


@pytest.mark.parametrize("name", ["gemma3", "gpt_oss", "deepseek_v3", "qwen3_5_moe", "gemma4_moe"])
def test_a_family_learns_in_bf16_as_in_fp32(train, uneven, tmp_path, name):
    common = oracle.overrides(save_model(tmp_path / "model", name, hidden_size=48), uneven)
    exact, rounded = (train(*common, *CUDA, f"precision={each}").metrics()[-1] for each in ("fp32", "bf16"))
    assert rounded["val/loss"] == pytest.approx(exact["val/loss"], rel=2**-6)


@pytest.mark.parametrize("model_type", ["olmo3", "gemma2"])  # The simulated card cannot run the library's experts.
def test_the_layers_of_transformers_learn_in_bf16_as_in_fp32(train, uneven, tmp_path, model_type):
    model = save_small_model(default_config(model_type), tmp_path / "model")
    common = *oracle.overrides(model, uneven), "callbacks=[evaluate,samples]", "callbacks.samples.max_tokens=4"
    exact, rounded = (train(*common, *CUDA, f"precision={each}").metrics()[-1] for each in ("fp32", "bf16"))
    assert rounded["val/loss"] == pytest.approx(exact["val/loss"], rel=2**-6)


@pytest.mark.parametrize("objective", ["objective=dpo", "objective.label_smoothing=0.1 objective.average=sample"])
def test_an_objective_learns_and_generates_as_on_a_cpu(train, models, pairs, objective):
    common = *oracle.overrides(models["shallow"], pairs), *objective.split(), "precision=fp32"
    common += "callbacks=[evaluate,samples]", "callbacks.samples.max_tokens=4"
    on_cpu, on_gpu = train(*common), train(*common, *CUDA, *layout("ldt", "edge_tp=2"))
    assert on_gpu.metrics()[-1]["val/loss"] == pytest.approx(on_cpu.metrics()[-1]["val/loss"], rel=1e-4)
    assert on_gpu.samples() == on_cpu.samples()


def test_qlora_learns_as_on_a_cpu(train, models, uneven):
    pytest.importorskip("bitsandbytes")
    common = *oracle.overrides(models["shallow"], uneven), "peft=qlora", "precision=fp32"
    on_cpu, on_gpu = (train(*common, *device).metrics()[-1] for device in ([], CUDA))
    assert on_gpu["val/loss"] == pytest.approx(on_cpu["val/loss"], rel=1e-4)


@pytest.mark.parametrize("settings", ["model=tiny", "model=tiny_moe", "peft=lora"])
def test_a_step_waits_for_the_gpu_once(train, capfd, settings):
    if torch.cuda.get_device_capability()[0] not in (9, 10) and "moe" in settings:
        pytest.skip("on this GPU, torch's grouped product loops over the experts")
    run = train(settings, *CUDA, "trainer.steps=4", *callback("ForbidSyncs"))
    assert run.summary()["status"] == "finished" and not replaced_kernels(capfd)
    assert json.loads((run.path / "ranks.json").read_text())[0]["precision"] == "bf16"


def test_a_card_that_ranks_share_counts_once_in_the_mfu(train):
    last = train("parallelism=ldt", *CUDA, "trainer.kernels=reference", "trainer.peak_tflops=2").metrics()[-1]
    cards = min(2, torch.cuda.device_count())
    assert last["perf/mfu"] == pytest.approx(last["perf/model_tflops"] / (2 * cards))


def test_too_few_gpus_stop_the_run(train):
    with pytest.raises(UserError, match=r"trainer\.device=cpu"):
        train(f"parallelism.dp={torch.cuda.device_count() + 1}", "trainer.device=auto", "trainer.batch_size=64")


@pytest.mark.parametrize(("own", "expected"), [(None, "expandable_segments:True"), ("backend:native",) * 2])
def test_segments_are_expandable_unless_the_user_has_set_the_allocator(train, monkeypatch, own, expected):
    for name in "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":
        monkeypatch.delenv(name, raising=False)
    if own:
        monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", own)
    run = train(*CUDA, "trainer.kernels=reference", *callback("Environment", name="PYTORCH_CUDA_ALLOC_CONF"))
    assert (run.path / "variable").read_text() == expected


def test_muon_under_zero_and_tp_learns_as_on_one_cpu(train):
    common = "optimizer=muon", "precision=fp32", "callbacks=[evaluate]", "model.architecture.num_layers=3"
    on_cpu, on_gpu = train(*common), train(*common, *CUDA, *layout("single", "dp=2 tp=2 zero_stage=1"))
    assert on_gpu.metrics()[-1]["val/loss"] == pytest.approx(on_cpu.metrics()[-1]["val/loss"], rel=1e-4)


def test_a_rank_that_dies_is_named_though_nccl_hangs(train):
    with pytest.raises(RunFailed, match=r"ank 1.* was killed by SIGKILL"):
        train("parallelism.dp=2", *CUDA, "trainer.kernels=reference", *callback("Signal", rank=1, name="SIGKILL"))

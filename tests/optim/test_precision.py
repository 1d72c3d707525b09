import json
import math
import random

import pytest
import torch

from framework.config.composition import compose, read_settings, resolve
from framework.optim.loss_scale import LossScaler
from tests import oracle
from tests.distributed.recording import recorded, recording
from tests.optim import ddp
from tests.plugins import callback

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
ON_THE_WIRE = {"bf16": "bfloat16", "fp16": "float16"}
# The sizes of gradients in the oracle's model: a norm's, those of a layer's two kinds of matrices, and an embedding's.
NORM = 36
COLUMNS = (80 + 2 * 48) * 36
ROWS = 2 * 48 * 36
EMBEDDING = 260 * 36


@pytest.fixture(scope="module")
def under_ddp(models, uneven, tmp_path_factory):
    return ddp.fine_tune(models["shallow"], uneven, tmp_path_factory.mktemp("ddp"))


def weights(run):
    return oracle.flat(oracle.load(run.path / "hf").parameters())


def reduced_elements(folder):
    """By dtype, the elements of the gradients that the first rank has reduced in a step."""
    reductions = [each for each in recorded(folder)[0] if each.name in ("allreduce", "alltoall_base")]
    return {each.dtype: sum(r.elements for r in reductions if r.dtype == each.dtype) for each in reductions}


def assert_as_good_as_ddp(run, precision, under_ddp, exact, slack=2):
    """Two runs round differently, so each is as far from the other as both are from fp32, times about the root of 2."""
    metrics, end = under_ddp[precision]
    eps = torch.finfo(DTYPES[precision]).eps
    rounding = (end - exact.end).norm()
    for row, wanted in zip(run.metrics()[1:], metrics, strict=True):
        assert row["train/loss"] == pytest.approx(wanted["train/loss"], rel=slack * eps / 2)
        assert row["clip/max_grad_norm"] == pytest.approx(wanted["clip/max_grad_norm"], rel=slack * eps * 4)
    assert (weights(run) - end).norm() < slack * rounding
    assert (weights(run) - exact.end).norm() > rounding / 4  # It did not run in fp32.


@pytest.mark.parametrize("zero_stage", range(4))
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.sampled(4)
def test_each_zero_stage_equals_ddp_with_autocast(train, models, uneven, under_ddp, tmp_path, precision, zero_stage):
    run = train(
        *oracle.overrides(models["shallow"], uneven),
        *(f"precision={precision}", f"precision.loss_scale.initial={ddp.SCALE}", *recording(tmp_path)),
        *("parallelism.dp=2", f"parallelism.zero_stage={zero_stage}", "parallelism.microbatches=2"),
    )
    assert_as_good_as_ddp(run, precision, under_ddp, oracle.fine_tune(models["shallow"], uneven))
    matrices = 3 * (COLUMNS + ROWS) * (2 if zero_stage >= 2 else 1) + EMBEDDING
    assert reduced_elements(tmp_path) == {ON_THE_WIRE[precision]: matrices, "float32": 7 * NORM}


@pytest.mark.parametrize(
    "settings",
    [
        "parallelism.tp=2 parallelism.sequence_parallel=true",
        "trainer.kernels=fast",
        pytest.param("trainer.device=cuda", marks=pytest.mark.cuda),
    ],
)
@pytest.mark.sampled(1)
def test_bf16_across_the_link(train, models, uneven, under_ddp, settings):
    layout = "parallelism=ldt", "parallelism.recompute=true", *settings.split()
    run = train(*oracle.overrides(models["shallow"], uneven), *layout, "precision=bf16")
    assert_as_good_as_ddp(run, "bf16", under_ddp, oracle.fine_tune(models["shallow"], uneven))


@pytest.mark.parametrize(
    "settings",
    [
        "parallelism=dualpipev parallelism.pp=1 trainer.kernels=fast",
        "parallelism=ldt parallelism.tp=2 parallelism.dp=2 parallelism.zero_stage=3",
        pytest.param("trainer.device=cuda", marks=pytest.mark.cuda),
    ],
)
@pytest.mark.sampled(1)
def test_fp8_learns_what_fp32_does_up_to_its_rounding(train, models, uneven, settings):
    """Its numbers have 3 bits where those of bf16 have 7."""
    common = oracle.overrides(models["shallow"], uneven)
    exact = oracle.fine_tune(models["shallow"], uneven)
    run = train(*common, "precision=fp8", *settings.split())
    bf16 = train(*common, "precision=bf16")
    for row, wanted in zip(run.metrics()[1:], exact.metrics[1:], strict=True):
        assert row["train/loss"] == pytest.approx(wanted["train/loss"], rel=2**-6)
        assert row["clip/max_grad_norm"] == pytest.approx(wanted["clip/max_grad_norm"], rel=2**-3)
    assert 2 < (weights(run) - exact.end).norm() / (weights(bf16) - exact.end).norm() < 16


def test_adapters_learn_beside_frozen_weights_in_fp8(train, models, uneven):
    common = *oracle.overrides(models["shallow"], uneven), "peft=lora", "callbacks=[evaluate]"
    runs = [train(*common, f"precision={precision}").metrics() for precision in ("fp32", "fp8")]
    (start, gain), (rounded_start, rounded_gain) = (
        (r[0]["val/loss"], r[0]["val/loss"] - r[-1]["val/loss"]) for r in runs
    )
    assert 1e-4 < abs(rounded_start / start - 1) < 2**-6 and rounded_gain == pytest.approx(gain, rel=0.1)


@pytest.mark.parametrize(
    "sizes", ["", "parallelism.dp=2 parallelism.zero_stage=1", "parallelism.dp=2 parallelism.zero_stage=3"]
)
def test_gradients_accumulate_in_fp32_under_bf16_weights(train, tmp_path, sizes):
    """Equal microbatches have equal gradients. Summed in bf16, 64 of them would be off by several percent."""
    data = tmp_path / "same.jsonl"
    data.write_text('{"question": "Why?", "answer": "So."}\n' * 128)
    common = [f"data.path={data}", "model.architecture.num_layers=1", "trainer.steps=1", "precision=bf16"]
    common += ["precision.param_dtype=bf16", "precision.lower_precision_safe_modules=[]"]
    one = train(*common, "trainer.batch_size=1")
    many = train(*common, "trainer.batch_size=128", "parallelism.microbatch_tokens=1", *sizes.split())
    norms = [run.metrics()[0]["clip/max_grad_norm"] for run in (one, many)]
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)


def test_auto_is_fp32_on_a_cpu_and_bf16_where_a_gpu_has_it(train):
    assert [rank["precision"] for rank in json.loads((train().path / "ranks.json").read_text())] == ["fp32"]
    auto, fp16 = (read_settings(resolve(compose(given))).precision for given in ([], ["precision=fp16"]))
    assert (auto.resolved(has_bf16=True).name, fp16.resolved(has_bf16=True).name) == ("bf16", "fp16")


def test_the_safe_modules_decide_the_communication_dtype_and_callbacks_can_query_it(train, models, tmp_path):
    safe = "[torch.nn.RMSNorm,megatron.core.tensor_parallel.RowParallelLinear]"
    run = train(
        *(f"model.path={models['untied']}", "precision=bf16", f"precision.lower_precision_safe_modules={safe}"),
        *("parallelism.dp=2", *recording(tmp_path), *callback("AskDtypes")),
    )
    assert reduced_elements(tmp_path) == {"bfloat16": 17 * NORM + 8 * ROWS, "float32": 8 * COLUMNS + 2 * EMBEDDING}
    assert json.loads((run.path / "dtypes.json").read_text()) == {
        "model.layers.3.mlp.up_proj.weight": "torch.float32",
        "decoder.layers.3.mlp.linear_fc2.weight": "torch.bfloat16",
        "model.norm.weight": "torch.bfloat16",
        "lm_head.weight": "torch.float32",
    }


@pytest.mark.parametrize("precision", DTYPES)
def test_param_dtype_stores_the_model_in_low_precision_and_loses_no_small_update(train, models, uneven, precision):
    common = [*oracle.overrides(models["shallow"], uneven), "parallelism=ldt", f"precision={precision}"]
    common += [f"precision.loss_scale.initial={ddp.SCALE}", "optimizer.lr=4e-5"]
    plain = train(*common)
    low = train(*common, f"precision.param_dtype={precision}", "parallelism.dp=2", "parallelism.zero_stage=3")
    assert torch.equal(weights(low), weights(low).to(DTYPES[precision]).double())
    # One update is a small part of the gap between two numbers of either dtype, and only the masters add them up.
    gains = [run.metrics()[0]["val/loss"] - run.metrics()[-1]["val/loss"] for run in (plain, low)]
    assert gains[1] == pytest.approx(gains[0], rel=0.1)
    assert low.metrics()[1]["link/bytes"] < 0.6 * plain.metrics()[1]["link/bytes"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_outer_autocast_changes_nothing(train, precision):
    common = f"precision={precision}", "precision.loss_scale.initial=256", "callbacks=[evaluate,export]"
    common += ("model.architecture.num_layers=2",)
    plain = train(*common)
    wrapped = train(*common, *callback("Autocast"))
    assert torch.equal(weights(plain), weights(wrapped))
    assert plain.summary()["final"]["val/loss"] == wrapped.summary()["final"]["val/loss"]


def test_both_sites_skip_an_overflow_and_the_clipping_policy_never_sees_it(train):
    run = train(
        *("parallelism=ldt", "parallelism.dp=2", "parallelism.zero_stage=2", "precision=fp16", "trainer.steps=16"),
        *(f"precision.loss_scale.initial={2.0**26}", "optimizer.clip.patience=2", "callbacks=[parity]"),
        *("trainer.batch_size=4", "model.architecture.num_layers=4"),
    )
    rows = run.metrics()
    skipped = run.summary()["overflowed_steps"]
    assert 2 < skipped < 14
    assert (run.summary()["status"], run.summary()["dropped_steps"]) == ("finished", 0)
    first_good = next(row for row in rows if not row["precision/overflow"])
    assert first_good["precision/loss_scale"] == 2.0**26 / 2 ** (first_good["step"] - 1)
    assert first_good["clip/weight_norm"] == rows[0]["clip/weight_norm"] != rows[-1]["clip/weight_norm"]
    assert first_good["clip/moving_avg_max_grad_norm"] == first_good["clip/max_grad_norm"] < 100


def test_at_the_lowest_scale_a_diverged_run_stops(train):
    diverging = "optimizer.lr=1e30", "model.architecture.num_layers=2"
    run = train("precision=fp16", *diverging, "precision.loss_scale.initial=8", "trainer.steps=30")
    assert (run.summary()["status"], run.summary()["overflowed_steps"]) == ("stopped", 3)


def test_the_scale_moves_as_gradscalers_does():
    ours = LossScaler(
        read_settings(resolve(compose(["precision=fp16", "precision.loss_scale.growth_interval=3"]))).precision
    )
    theirs = torch.amp.GradScaler("cpu", growth_interval=3)
    weight = torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.0)
    for norm in random.Random(0).choices([1.0, math.inf, math.nan], [8, 1, 1], k=100):
        optimizer.zero_grad()
        theirs.scale(weight * norm).backward()
        theirs.step(optimizer)
        theirs.update()
        ours.update(norm)
        assert ours.scale == theirs.get_scale()

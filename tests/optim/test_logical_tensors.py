"""What works on each logical tensor gives the numbers of a plain loop over a `transformers` model, under any layout."""

import functools
from collections import Counter

import pytest
import torch

from framework import UserError
from framework.config.composition import compose, read_settings, resolve
from framework.launch.checks.settings import check_settings
from framework.runs.tensor_log import TensorLog
from tests import oracle

LAYOUTS = [
    "",
    "parallelism=ldt parallelism.tp=2 parallelism.sequence_parallel=true",
    "parallelism=pp parallelism.dp=2 parallelism.zero_stage=1",
    "parallelism.tp=2 parallelism.dp=2 parallelism.zero_stage=3",
]


def plain_loop(folder, data, optimizers, clip):
    """`clip` changes the gradients of the named parameters, and returns their norm as it was."""
    model = oracle.load(folder)
    samples = oracle.read_samples(data / "train.jsonl", folder)
    named = dict(model.named_parameters())
    start = oracle.flat(named.values())
    optimizers = optimizers(model)
    metrics = []
    for step in range(oracle.STEPS):
        model.zero_grad()
        loss = oracle.mean_loss(model, oracle.batch(samples, step))
        loss.backward()
        metrics.append({"train/loss": loss.item(), "clip/max_grad_norm": clip(step, named)})
        for optimizer in optimizers:
            optimizer.step()
    return oracle.Outcome(metrics, start, oracle.flat(named.values()))


def clip_globally(step, named):
    return torch.nn.utils.clip_grad_norm_(named.values(), oracle.MAX_NORM).item()


def overrides(models, uneven, layout, *more):
    return [*oracle.overrides(models["shallow"], uneven)[:-1], "callbacks=[export]", *layout.split(), *more]


@functools.cache
def adagc(folder, data, p):
    means = {}
    seen = []

    def clip(step, named):
        norms = {name: weight.grad.norm(p).item() for name, weight in named.items()}
        seen.append(norms)
        total = torch.tensor(list(norms.values())).norm(p).item()
        for name, weight in named.items():
            factor = min(1, 1 / total if step < 2 else 1.04 * means[name] / norms[name])
            weight.grad *= factor
            clipped = factor * norms[name]
            means[name] = min(means.get(name, clipped), clipped) if step < 2 else 0.7 * means[name] + 0.3 * clipped
        return total

    return plain_loop(folder, data, lambda model: [oracle.adamw(model)], clip), seen


@pytest.mark.parametrize(("layout", "p"), list(zip(LAYOUTS, ["2", "inf", "1", "2"], strict=True)))
def test_adagc(train, models, uneven, layout, p):
    settings = [f"optimizer.clip.{each}" for each in ("warmup_steps=2", "ema_decay=0.7", f"norm_type={p}")]
    run = train(*overrides(models, uneven, layout, "optimizer/clip=adagc", *settings))
    expected, norms = adagc(models["shallow"], uneven, float(p))
    oracle.assert_invariant(run, expected)
    assert [row.norms for row in TensorLog(run.path).read().values()] == [pytest.approx(n, rel=2e-4) for n in norms]
    assert run.metrics()[-1]["clip/clipped_tensors"] > 0


@pytest.mark.parametrize("more", ["model=tiny_moe", "model=tiny_mla", "model=tiny_mtp", "peft=lora", "precision=fp16"])
def test_the_tensors_norms_add_up_to_the_global_one(train, more):
    run = train(more, "optimizer/clip=adagc", "optimizer.clip.warmup_steps=1", "parallelism=pp")
    for row, tensors in zip(run.metrics(), TensorLog(run.path).read().values(), strict=True):
        assert torch.tensor(list(tensors.norms.values())).norm() == pytest.approx(row["clip/max_grad_norm"], rel=1e-5)


def test_a_resumed_run_has_the_same_means_and_each_step_once_in_its_log(train):
    common = "optimizer/clip=adagc", "optimizer.clip.warmup_steps=2", "optimizer=muon", "trainer.steps=5"
    common += "callbacks=[checkpoint]", "callbacks.checkpoint.every=3"
    whole = train(*common)
    resumed = train(*common, f"trainer.resume={whole.path}/checkpoints/step-000003")
    assert (resumed.path / "tensor_norms.jsonl").read_text().count('"step"') == 5
    assert TensorLog(resumed.path).read() == TensorLog(whole.path).read()


def test_a_policy_that_does_not_ask_gets_no_tensors_measured(train):
    run = train("optimizer/clip=skip_step")
    assert "clip/clipped_tensors" not in run.metrics()[0]
    assert not (run.path / "tensor_norms.jsonl").exists()


def muon_and_adamw(model):
    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    adamw = oracle.adamw(model)
    adamw.param_groups[0]["params"] = [model.model.embed_tokens.weight]
    return [adamw, torch.optim.Muon(matrices, oracle.LR, oracle.WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_muon(train, models, uneven, layout, monkeypatch):
    run = train(*overrides(models, uneven, layout, "optimizer=muon"))
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    oracle.assert_invariant(run, plain_loop(models["shallow"], uneven, muon_and_adamw, clip_globally))


def test_the_ranks_that_shard_matrices_orthogonalize_each_once_and_equally_many(train, tmp_path):
    counting = "optimizer=muon", "optimizer._target_=tests.plugins.CountingMuon", f"+optimizer.log={tmp_path}/log"
    train(
        *counting,
        "optimizer.works_on=shards",
        "trainer.steps=1",
        "parallelism.tp=2",
        "parallelism.dp=2",
        "parallelism.zero_stage=1",
    )
    assert Counter((tmp_path / "log").read_text().split()) == dict.fromkeys("0123", 8 * 7 // 4)


def test_muon_in_bfloat16_is_pytorchs_up_to_its_rounding(train, models, uneven):
    def weights(dtype):
        run = train(*overrides(models, uneven, "", "optimizer=muon", f"optimizer.ns_dtype={dtype}"))
        return oracle.flat(oracle.load(run.path / "hf").parameters())

    expected = plain_loop(models["shallow"], uneven, muon_and_adamw, clip_globally)
    ours = weights("bfloat16")
    moved = (expected.end - expected.start).norm()
    assert (ours - expected.end).norm() < 0.1 * moved  # 15 products with 8 bits of precision, in each of five steps
    assert (ours - weights("float32")).norm() > 1e-3 * moved


@pytest.mark.parametrize(
    "layout",
    [
        *(LAYOUTS[0], LAYOUTS[2], "parallelism.dp=2 parallelism.zero_stage=3", "parallelism=zero_bubble"),
        "parallelism=ldt parallelism.layers=[1,1,1] parallelism.dp=2 parallelism.zero_stage=2",
    ],
)
@pytest.mark.sampled(3)
def test_groups_set_the_rate_and_the_decay_and_freeze(train, models, uneven, layout):
    def optimizers(model):
        model.model.embed_tokens.weight.requires_grad_(False)
        model.model.layers[0].requires_grad_(False)
        groups = []
        for name, weight in model.named_parameters():
            decay = 0.5 if "norm" in name else oracle.WEIGHT_DECAY
            groups.append({"params": [weight], "lr": oracle.LR * (0.25 if "mlp" in name else 1), "weight_decay": decay})
        return [torch.optim.AdamW(groups, betas=(0.9, 0.95))]

    groups = "{pattern:'*embed*',frozen:true},{pattern:'model.layers.0.*',frozen:true},"
    groups += "{pattern:'*norm*',weight_decay:0.5},{pattern:'*.mlp.*',lr_ratio:0.25}"
    run = train(*overrides(models, uneven, layout, f"optimizer.groups=[{groups}]"))
    oracle.assert_invariant(run, plain_loop(models["shallow"], uneven, optimizers, clip_globally))


def test_frozen_leading_layers_make_no_backward_pass():
    def input_gradient_flops(*patterns):
        groups = ",".join(f"{{pattern:'{pattern}',frozen:true}}" for pattern in patterns)
        settings = read_settings(resolve(compose(["model=tiny", f"optimizer.groups=[{groups}]"])))
        index = check_settings(settings, with_data=False).model.param_index
        return [index.layer_flops(layer, 100)[1] > 0 for layer in range(3)]

    assert input_gradient_flops("*embed*", "*.layers.[01].*") == [False, False, True]
    assert input_gradient_flops("*.layers.[01].*") == [True, True, True]


@pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[3]])
def test_a_frozen_matrix_costs_no_gradient_and_its_neighbors_still_learn(train, mixture, uneven, layout):
    """Of the first layer's experts one is frozen, and of the second layer's all."""
    patterns = "decoder.layers.0.*local_experts.0.*", "decoder.layers.1.*", "embedding.*"
    groups = ",".join(f"{{pattern:'{pattern}',frozen:true}}" for pattern in patterns)
    common = (
        f"model.path={mixture}",
        "trainer.steps=1",
        *layout.split(),
        "+worker_callbacks.raw._target_=tests.plugins.RawGradients",
    )
    (plain,), (frozen,) = train(*common).metrics(), train(*common, f"optimizer.groups=[{groups}]").metrics()
    names = [name for name in plain if name.startswith("worker/raw/")]
    skipped = [name for name in names if ".layers.1." in name or "embedding." in name]
    assert len(skipped) > 10 and any(plain[name] for name in skipped)
    assert {name: frozen[name] for name in names} == {name: 0 if name in skipped else plain[name] for name in names}
    flops = [row["perf/model_tflops"] * row["perf/step_seconds"] for row in (frozen, plain)]
    assert flops[0] < 0.95 * flops[1]


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ("pattern:'*.ffn.*'", r"optimizer.groups.*pattern=\*\.ffn\.\*"),
        ("pattern:'*q_proj*'", r"optimizer.groups.*pattern=\*q_proj\*.*\*linear_qkv\*"),
        ("pattern:'*',frozen:true", "optimizer.groups freezes"),
        ("pattern:'*',rate:2", "optimizer.groups.*rate"),
        ("pattern:'*.layers.*'},{pattern:'*.mlp.*',frozen:true", r"optimizer.groups.*pattern=\*\.mlp\.\*"),
    ],
)
def test_a_group_that_cannot_be_meant_is_refused_before_launch(train, group, message):
    with pytest.raises(UserError, match=message):
        train(f"optimizer.groups=[{{{group}}}]")
    assert not train.folder.path.exists()

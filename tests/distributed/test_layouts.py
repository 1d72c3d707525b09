"""Context and expert parallelism learn what `transformers` does, with any one other setting."""

import functools
import itertools
import json
import math
import random

import pytest
import torch

import framework
from tests import oracle
from tests.distributed.recording import assert_safe_under_nccl, recorded, recording
from tests.helpers import NEED_FLASH, replaced_kernels
from tests.model import test_adapters
from tests.plugins import callback
from tests.trainer.test_invariant import layout

AXES = {
    "schedule": ["single", "pp", "vpp", "dualpipev", "ldt"],
    "cp": [1, 2],
    "ep": [1, 2],
    "dp": [1, 2, 4],
    "tp": [1, 2],
    "sequence_parallel": [False, True],
    "zero_stage": [0, 1, 2, 3],
    "recompute": [False, True],
    "peft": ["none", "lora"],
}
MOST_RANKS = 9


def ranks(case):
    block = case["dp"] * case["cp"] * case["tp"]
    return {"single": block, "ldt": 1 + block}.get(case["schedule"], 2 * block)


def is_worth_running(case):
    has_effect = (case["tp"] > 1 or not case["sequence_parallel"]) and case["cp"] * case["ep"] > 1
    fits = case["dp"] % case["ep"] == 0 and ranks(case) <= MOST_RANKS
    return has_effect and fits and (case["schedule"], case["dp"]) != ("dualpipev", 4)  # which needs 16 samples


def pairwise(seed):
    """Cases that between them have every pair of values that any case has. Each adds the most for its cost."""
    cases = list(
        filter(is_worth_running, (dict(zip(AXES, row, strict=True)) for row in itertools.product(*AXES.values())))
    )
    random.Random(seed).shuffle(cases)
    pairs = [set(itertools.combinations(case.items(), 2)) for case in cases]
    missing = set.union(*pairs)
    while missing:
        best = max(range(len(cases)), key=lambda n: len(pairs[n] & missing) / math.sqrt(4 + ranks(cases[n])))
        missing -= pairs[best]
        yield cases[best]


@functools.cache
def initial_adapters(model, uneven, folder):
    overrides = [*oracle.overrides(model, uneven), *test_adapters.LORA, "trainer.skip_train=true", "trainer.device=cpu"]
    framework.train(framework.compose([*overrides, "callbacks=[export]"]), folder)
    return folder / "adapter"


@pytest.mark.parametrize("case", list(pairwise(seed=0)), ids=lambda case: " ".join(f"{k}={v}" for k, v in case.items()))
@pytest.mark.sampled(6)
def test_every_pair_of_settings(train, mixture, uneven, tmp_path, case):
    sizes = " ".join(f"{key}={value}" for key, value in case.items() if key not in ("schedule", "peft"))
    common = [*oracle.overrides(mixture, uneven), *layout(case["schedule"], sizes), *recording(tmp_path)]
    adapters = test_adapters.LORA if case["peft"] == "lora" else []
    run = train(*common, *adapters, "callbacks=[evaluate,export,parity]")
    if case["peft"] == "lora":
        start = initial_adapters(mixture, uneven, mixture.with_name("adapters"))
        matrices = test_adapters.adapted(mixture, run.path / "adapter")[1].values()
        oracle.assert_invariant(run, test_adapters.fine_tune(mixture, start, uneven, 0, 1), matrices)
    else:
        oracle.assert_invariant(run, oracle.fine_tune(mixture, uneven))
    collectives = recorded(tmp_path)
    assert len(collectives) == ranks(case)
    assert_safe_under_nccl(collectives)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("single", "cp=4 zero_stage=3"),  # 1, 2, 1 and 2 heads
        ("single", "dp=4 ep=2 cp=2 zero_stage=3 optimizer_replicas=2"),
        ("ldt", "edge_cp=3 cp=2 pp=3"),
        ("ldt", "edge_cp=2 edge_tp=2 sequence_parallel=true dp=2 ep=2"),
        ("ldt", "edge_dp=2 dp=4 ep=2 zero_stage=1"),
    ],
)
@pytest.mark.sampled(2)
def test_other_sizes(train, mixture, uneven, tmp_path, name, sizes):
    run = train(*oracle.overrides(mixture, uneven), *layout(name, sizes), *recording(tmp_path))
    oracle.assert_invariant(run, oracle.fine_tune(mixture, uneven))
    assert_safe_under_nccl(recorded(tmp_path))


@pytest.mark.slow
def test_with_the_fast_kernels(train, mixture, uneven, capfd):
    run = train(
        *oracle.overrides(mixture, uneven), *layout("single", "dp=2 ep=2 cp=2 zero_stage=3"), "trainer.kernels=fast"
    )
    oracle.assert_invariant(run, oracle.fine_tune(mixture, uneven))
    assert replaced_kernels(capfd) == NEED_FLASH


def test_each_step_under_other_sizes(train, mixture, uneven, capfd):
    common = [*oracle.overrides(mixture, uneven), "callbacks=[evaluate,checkpoint,export]", "trainer.resume=auto"]
    run = None
    steps = "dp=3 ep=3", "cp=2 zero_stage=1", "dp=4 ep=2 zero_stage=3", "dp=2 ep=2 cp=2", ""
    for step, sizes in enumerate(steps, start=1):
        stop = callback("StopAt", step=step) if step < len(steps) else []
        run = train(*common, *layout("single", sizes), *stop, folder=run)
    assert capfd.readouterr().out.count("Resume after step") == len(steps) - 1
    oracle.assert_invariant(run, oracle.fine_tune(mixture, uneven))


@pytest.mark.parametrize("more", ["optimizer=muon", "optimizer/clip=adagc optimizer.clip.warmup_steps=1"])
def test_what_works_on_whole_tensors_finds_each_expert(train, mixture, more):
    common = [f"model.path={mixture}", "trainer.steps=3", "optimizer.lr=3e-3", "callbacks=[export]", *more.split()]
    one = train(*common)
    many = train(*common, *layout("single", "dp=2 ep=2 cp=2 zero_stage=1"))
    start, wanted, found = (
        oracle.flat(oracle.load(f).parameters()) for f in (mixture, one.path / "hf", many.path / "hf")
    )
    assert (found - wanted).norm() < 1e-3 * (wanted - start).norm()


@pytest.mark.parametrize("kernels", ["reference", "fast"])
def test_a_rank_whose_experts_get_no_token_goes_on(train, uneven, tmp_path, kernels):
    """The first four experts are chosen by large scores of either sign, and the others have scores of 0."""
    experts = {"num_experts": 8, "num_experts_per_tok": 1, "moe_intermediate_size": 20, "num_hidden_layers": 1}
    folder = oracle.save_llama(tmp_path / "model", True, family="qwen3_moe", **experts)
    model = oracle.load(folder)
    router = model.model.layers[0].mlp.gate.weight.detach()
    router.copy_(torch.cat([10 * router[:2], -10 * router[:2], 0 * router[4:]]))
    model.save_pretrained(folder)
    run = train(*oracle.overrides(folder, uneven), *layout("single", "dp=2 ep=2"), f"trainer.kernels={kernels}")
    expected = oracle.fine_tune(folder, uneven)
    oracle.assert_invariant(run, expected)
    assert all(row["clip/num_zero_grad"] >= 4 * 3 * 20 * 36 for row in expected.metrics[1:])


def test_a_rank_that_gets_no_token_of_a_microbatch_goes_on(train, mixture, tmp_path):
    """Three of four samples have fewer tokens than there are ranks."""
    records = [{"input_ids": list(range(7, 7 + length))} for length in (2, 3, 2, 9)]
    data = tmp_path / "short.jsonl"
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    common = [f"model.path={mixture}", f"data.path={data}", f"data.val_path={data}", "callbacks=[evaluate]"]
    common += ["trainer.batch_size=4", "parallelism.microbatches=4", "optimizer.lr=3e-3"]
    common += ["+model.architecture.moe_aux_loss_coeff=0.1", "+model.architecture.moe_z_loss_coeff=0.1"]
    one, many = (train(*common, *more).metrics()[-1] for more in ([], layout("pp", "cp=4 zero_stage=2")))
    for name in "train/loss", "train/load_balancing_loss", "train/router_z_loss", "clip/max_grad_norm", "val/loss":
        assert many[name] == pytest.approx(one[name], rel=1e-4)

import json

import psutil
import pytest

from framework import RunFailed
from tests.plugins import callback

CALLBACKS = "callbacks=[evaluate,checkpoint,export,parity]", "callbacks.evaluate.before=false", "trainer.steps=5"


def flip(rank, step, matrix):
    """One bit of the first matrix or of the last norm, on one rank of a site."""
    arguments = {"rank": rank, "step": step, "matrix": matrix}
    return [
        "optimizer._target_=tests.plugins.FlipsABit",
        "optimizer.works_on=shards",
        *(f"+optimizer.{key}={value}" for key, value in arguments.items()),
    ]


@pytest.mark.parametrize(
    ("layout", "fault", "message"),
    [
        ("dp=3", flip(1, 2, True), r"step 2, embedding.* rank 1 \(dp 1\) against rank 0 \(dp 0\) and rank 2"),
        ("dp=2", flip(1, 5, False), r"step 5, decoder.final_layernorm.weight differs"),
        ("tp=2", flip(1, 1, False), r"step 2, decoder.final_layernorm.* rank 0 \(tp 0\) against rank 1 \(tp 1\)"),
        ("dp=4 zero_stage=3 optimizer_replicas=2", flip(3, 4, True), r"step 4, .* rank 1 \(dp 1\) against rank 3 "),
        ("=pp", flip(0, 3, True), r"step 4, embedding.word_embeddings.weight .* rank 0 against rank 1\.$"),
        ("=ldt dp=2", flip(1, 5, True), r"step 5, decoder.layers.1.* rank 1 \(cloud, dp 0\) against rank 2 "),
        ("cp=2", flip(1, 2, True), r"step 2, embedding.* rank 0 \(cp 0\) against rank 1 \(cp 1\)"),
    ],
    ids=["replicas", "the last step", "tp", "optimizer replicas", "tied", "cloud", "cp"],
)
@pytest.mark.sampled(3)
def test_one_flipped_bit_is_caught_and_nothing_is_made_of_it(train, layout, fault, message):
    sizes = [f"parallelism{size}" if size[0] == "=" else f"parallelism.{size}" for size in layout.split()]
    with pytest.raises(RunFailed, match=message):
        train(*sizes, *CALLBACKS, "callbacks.evaluate.every=null", "callbacks.parity.every=2", *fault)
    run = train.folder
    assert run.summary()["status"] == "failed"
    assert not any("val/loss" in row for row in run.metrics())
    assert not list(run.path.glob("hf*")) + list(run.path.glob("checkpoints/*"))
    assert not any(psutil.pid_exists(rank["pid"]) for rank in json.loads((run.path / "ranks.json").read_text()))


def test_no_checkpoint_is_made_between_two_checks_without_one(train):
    with pytest.raises(RunFailed, match="At step 2"):
        train("parallelism.dp=2", *CALLBACKS, "callbacks.checkpoint.every=1", *flip(1, 2, True))
    assert [folder.name for folder in train.folder.path.glob("checkpoints/*")] == ["step-000001"]


@pytest.mark.parametrize(
    ("layout", "compared", "line"),
    [
        (
            "parallelism.tp=2 parallelism.sequence_parallel=true",
            17,
            "the copies of 17 of 50 parameters agreed at 3 steps",
        ),
        ("parallelism=pp parallelism.dp=2 precision=bf16 precision.param_dtype=bf16", 50, "50 of 50 parameters"),
        # Of a layer's 15 parameters, 8 are the experts'.
        ("model=tiny_moe parallelism.dp=2 parallelism.ep=2", 58, "58 of 122 parameters"),
        ("model=tiny_moe parallelism.dp=4 parallelism.ep=2", 122, "122 of 122 parameters"),
        ("parallelism.dp=2 parallelism.zero_stage=1", None, "nothing to compare"),
    ],
)
@pytest.mark.sampled(3)
def test_it_reports_only_what_it_compared(train, layout, compared, line):
    run = train(
        *layout.split(), "callbacks=[parity]", "callbacks.parity.every=2", "trainer.steps=5", *callback("Results")
    )
    assert [row.get("parity/parameters") for row in run.metrics()] == [None, compared, None, compared, compared]
    assert line in json.loads((run.path / "results.json").read_text())["Parity"]

"""The settings that exist to save memory do. These are counts of the tensors' bytes, and the same on any machine."""

import json

import pytest

SHORT = "data.max_length=300", "trainer.batch_size=4"


def test_each_zero_stage_holds_less_also_with_deferred_weight_gradients(train, tmp_path):
    def held(stage):
        weighing = "optimizer._target_=experiments.scaling.memory.WeighingAdamW", f"+optimizer.to={tmp_path}/bytes"
        layout = "parallelism=dualpipev", "parallelism.pp=1", "parallelism.dp=2", f"parallelism.zero_stage={stage}"
        train(*SHORT, *layout, *weighing)
        return json.loads((tmp_path / "bytes").read_text())[0]

    whole, *sharded = map(held, range(4))
    table, matrix = 4 * 264 * 64, 4 * 256 * 64
    weights = table + 4 * (8 * (64 * (128 + 64 + 256 + 128) + 128) + 64)
    # Stages 1 and 2 have a shard of the weights beside the whole. The table's gradient stays whole, and one matrix
    # may have been fetched ahead.
    savings = [weights / 2, weights - table / 2, 2 * weights - table / 2]
    assert [whole - size for size in sharded] == pytest.approx(savings, abs=matrix)
    assert sharded[-1] < 0.6 * whole


def test_recompute_and_sequence_parallelism_keep_fewer_activations(train, tmp_path):
    def saved(*sizes):
        counting = "optimizer._target_=tests.plugins.CountsSavedBytes", f"+optimizer.to={tmp_path}/bytes"
        train(*SHORT, "trainer.steps=1", "parallelism.microbatches=1", "parallelism.tp=2", *sizes, *counting)
        return int((tmp_path / "bytes").read_text())

    plain = saved()
    assert saved("parallelism.sequence_parallel=true") < 0.8 * plain
    assert saved("parallelism.recompute=true") < 0.15 * plain

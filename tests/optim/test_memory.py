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

    whole = held(0)
    # Of the weights, the gradients and two moments. Stages 1 and 2 have a shard of the weights beside the whole.
    assert [held(stage) / whole for stage in (1, 2, 3)] == pytest.approx([3.5 / 4, 3 / 4, 2 / 4], abs=0.02)


def test_recompute_and_sequence_parallelism_keep_fewer_activations(train, tmp_path):
    def saved(*sizes):
        counting = "optimizer._target_=tests.plugins.CountsSavedBytes", f"+optimizer.to={tmp_path}/bytes"
        train(*SHORT, "trainer.steps=1", "parallelism.microbatches=1", "parallelism.tp=2", *sizes, *counting)
        return int((tmp_path / "bytes").read_text())

    plain = saved()
    assert saved("parallelism.sequence_parallel=true") < 0.8 * plain
    assert saved("parallelism.recompute=true") < 0.15 * plain

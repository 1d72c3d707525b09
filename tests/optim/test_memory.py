"""ZeRO, tensor parallelism and recomputation save memory. The tests count tensors' bytes, alike on any machine."""

import json

import pytest

SHORT = "data.path=bundled:tickets", "data.max_length=300", "trainer.batch_size=4"


def test_each_zero_stage_holds_less_also_with_deferred_weight_gradients(train, tmp_path):
    def held(stage):
        weighing = "optimizer._target_=experiments.scaling.memory.WeighingAdamW", f"+optimizer.to={tmp_path}/bytes"
        layout = "parallelism=dualpipev", "parallelism.pp=1", "parallelism.dp=2", f"parallelism.zero_stage={stage}"
        train(*SHORT, *layout, *weighing)
        return json.loads((tmp_path / "bytes").read_text())[0]

    whole, *sharded = map(held, range(4))
    embedding, matrix = 4 * 264 * 64, 4 * 256 * 64
    weights = embedding + 4 * (8 * (64 * (128 + 64 + 256 + 128) + 128) + 64)
    # Stages 1 and 2 have a shard of the weights beside the whole. The embedding's gradient stays whole, and one matrix
    # may have been fetched ahead.
    savings = [weights / 2, weights - embedding / 2, 2 * weights - embedding / 2]
    assert [whole - size for size in sharded] == pytest.approx(savings, abs=matrix)
    assert sharded[-1] < 0.6 * whole


@pytest.mark.parametrize(
    ("sizes", "numbers_a_layer"),
    [
        # Twice the residual stream; queries, keys and values; attention's output; the MLP's gate and the other half.
        ("", 2 * 64 + 128 + 64 + 256),
        ("peft=lora peft.rank=1", 2 * 64 + 128 + 64 + 256),
        ("parallelism.tp=2", 2 * 64 + (128 + 64 + 256) / 2),
        ("parallelism.tp=2 parallelism.sequence_parallel=true", (2 * 64 + 128 + 64 + 256) / 2),
        ("parallelism.recompute=true", 64),
    ],
)
def test_a_layer_saves_only_the_activations_that_it_cannot_recompute(train, tmp_path, sizes, numbers_a_layer):
    def kept(layers):
        counting = "optimizer._target_=tests.plugins.CountsSavedBytes", f"+optimizer.to={tmp_path}/bytes"
        depth = f"model.architecture.num_layers={layers}"
        run = train(*SHORT, "trainer.steps=1", "parallelism.microbatches=1", depth, *sizes.split(), *counting)
        return int((tmp_path / "bytes").read_text()) / run.metrics()[0]["train/tokens"] / 4

    # Beside those, it keeps a number for each head, norm and adapter. Any further tensor would be 32 wide or more.
    assert numbers_a_layer <= kept(2) - kept(1) < numbers_a_layer + 32

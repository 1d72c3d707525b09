import pytest

from framework.planning.bounds import savings
from framework.planning.costs import CostModel
from framework.planning.duration import run_duration
from framework.planning.forecast import forecast
from tests.planning.scenarios import scenario

LDT = "model=qwen3_0.6b parallelism=ldt trainer.batch_size=32 --sample-tokens=1024"


@pytest.mark.parametrize(
    ("command", "bound"),
    [
        (f"{LDT} --device=l4 --edge-device=h100", "the cloud"),
        (f"{LDT} --device=h100 --edge-device=l4", "the edge"),
        (f"{LDT} --device=h100 link.mbit_per_s=100 link.delay_ms=20", "the link's bandwidth"),
        (f"{LDT} --device=h100 link.mbit_per_s=10000 link.delay_ms=500", "the link's delay"),
        (f"{LDT} --device=h100 parallelism.tp=8 --node-gb-per-s=5", "the interconnect"),
        ("model=qwen3_0.6b --device=h100 --sample-tokens=16", "the GPUs' hosts"),
        ("model=qwen3_0.6b --device=l4 --sample-tokens=1024", "the devices"),
    ],
)
def test_the_bound_is_the_part_that_is_too_slow(command, bound):
    (part, saved), *_ = savings(forecast(scenario(command))).items()
    assert part == bound and 0.3 < saved < 0.51


def test_recomputation_costs_one_more_forward_pass_of_the_layers():
    """At this length attention dominates, and its backward pass takes twice as long as its forward pass."""
    command = "+exp=qwen3_8b_64k parallelism=pp --tflops=400 --sample-tokens=65536 parallelism.recompute="
    plain, again = (CostModel.of(scenario(command + each)).costs(8) for each in ("false", "true"))
    assert again.input_gradient[0] - plain.input_gradient[0] == pytest.approx(plain.forward[0])


def test_the_replica_with_the_most_samples_sets_the_pace():
    command = "model=qwen3_0.6b parallelism.dp=4 --tflops=100 --sample-tokens=2048 trainer.batch_size="
    four, five, eight = (forecast(scenario(f"{command}{samples}")).step_seconds for samples in (4, 5, 8))
    assert four < five == eight


def test_the_plan_has_the_steps_and_the_microbatch_size_of_the_run(train, uneven):
    overrides = [f"data.path={uneven}/train.jsonl", "trainer.steps=null", "trainer.epochs=0.7", "parallelism=ldt"]
    overrides += ["model.architecture.num_layers=3", "link.max_frame_mb=0.2"]
    predicted = forecast(scenario(f"model=tiny {' '.join(overrides)} --device=cpu"))
    run = train(*overrides)
    assert run_duration(predicted).steps == run.summary()["steps"] == 3
    assert predicted.microbatch_tokens == run.metrics()[0]["train/microbatch_tokens"] == 512


def test_a_runs_time_has_its_evaluations_and_the_return_of_the_clouds_weights(uneven):
    def duration(more):
        data = f"data.path={uneven}/train.jsonl data.val_path={uneven}/train.jsonl trainer.batch_size=27"
        return run_duration(forecast(scenario(f"model=tiny {data} trainer.steps=10 --tflops=0.001 {more}")))

    # An evaluation goes through one step's samples, and makes one of its three passes.
    plain = duration("callbacks.evaluate.every=null")
    assert plain.evaluation == pytest.approx(2 / 3 * plain.training / 10, rel=0.1)
    assert duration("callbacks.evaluate.every=2").evaluation == pytest.approx(3 * plain.evaluation)
    assert duration("").evaluation == pytest.approx(2 * plain.evaluation)  # Three, besides the first, take a tenth.
    bare = duration("callbacks=[] parallelism=ldt link.mbit_per_s=8")
    assert bare.seconds == bare.training
    layer = 64 * (128 + 64 + 3 * 128 + 2)
    assert duration("parallelism=ldt link.mbit_per_s=8").export == pytest.approx(6 * layer * 4 / 1e6)
    at_edge = "parallelism=ldt link.mbit_per_s=8 link.site=edge link.address=127.0.0.1 callbacks=[export,checkpoint]"
    assert duration(at_edge).export == pytest.approx(6 * layer * (4 + 3 * 12) / 1e6)
    assert duration(f"{at_edge} link.leave_shards=true").export == pytest.approx(6 * layer * 4 / 1e6)
    assert run_duration(forecast(scenario("model=tiny --tflops=1 --sample-tokens=9"))) is None

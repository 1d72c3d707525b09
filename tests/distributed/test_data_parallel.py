"""How many collectives data parallelism makes, and when it starts them."""

import itertools
from collections import Counter

import pytest

from tests.distributed.recording import Collective, assert_safe_under_nccl, recorded, recording
from tests.trainer.test_invariant import layout

MICROBATCHES = 2
LAYER_MATMULS = 4


@pytest.fixture
def collectives(train, tmp_path):
    def of_rank_0(*overrides):
        train(*overrides, "parallelism.dp=2", f"parallelism.microbatches={MICROBATCHES}", *recording(tmp_path))
        return recorded(tmp_path)[0]

    return of_rank_0


@pytest.mark.parametrize("zero_stage", range(4))
def test_collectives_grow_with_the_layers_and_not_with_the_parameters(collectives, zero_stage):
    def count(layers, experts):
        sizes = f"model.architecture.num_layers={layers}", f"model.architecture.num_moe_experts={experts}"
        names = Counter(
            each.name for each in collectives("model=tiny_moe", *sizes, f"parallelism.zero_stage={zero_stage}")
        )
        # On a CPU, an all-gather is a broadcast by each rank, and a reduce-scatter is an all-to-all.
        return names.pop("allreduce", 0) + names.pop("alltoall_base", 0), names.pop("broadcast", 0) / 2, names

    def expected(layers):
        """A layer has a bucket for its experts, and one for the rest, of which its norms are apart from stage 2."""
        embedding = final_norm = 1
        reductions = 2 * MICROBATCHES + 1 if zero_stage >= 2 else 2
        gathers = [0, 2, 3, 2 * 2 * MICROBATCHES + 1][zero_stage]
        others = [0, 2, 2, 2 * MICROBATCHES + final_norm][zero_stage]
        return layers * reductions + embedding + final_norm, layers * gathers + others, {}

    assert count(layers=1, experts=2) == expected(1)
    assert count(layers=3, experts=16) == expected(3)


@pytest.mark.parametrize(("name", "sizes"), [("single", ""), ("single", "zero_stage=1"), ("dualpipev", "pp=1")])
def test_a_bucket_is_reduced_as_soon_as_its_last_weight_gradient_is_done(collectives, name, sizes):
    untied = "model.architecture.num_layers=4", "model.architecture.share_embeddings_and_output_weights=false"
    started = [each for each in collectives(*untied, *layout(name, sizes)) if each.name != "broadcast"]
    head, *layers, final_norm, embedding = (each.matmuls_before for each in started)
    passes = 3 * MICROBATCHES * (4 * LAYER_MATMULS + 1)
    assert layers[-1] == final_norm == embedding == passes
    # Between two layers' reductions lie the weight gradients of one, and unless they are deferred its input gradients.
    gaps = {later - earlier for earlier, later in itertools.pairwise(layers)}
    assert min(gaps) == LAYER_MATMULS * (1 if name == "dualpipev" else 2)
    assert head <= passes - 4 * 2 * LAYER_MATMULS


def test_zero_3_gathers_each_layer_before_the_one_ahead_of_it_computes(collectives):
    started = collectives("model.architecture.num_layers=4", "parallelism.zero_stage=3")
    layer = max(each.elements for each in started if each.name == "broadcast")
    gathers = [each.matmuls_before for each in started if (each.name, each.elements) == ("broadcast", layer)][::2]
    forward = 4 * LAYER_MATMULS
    head = 3
    assert gathers[:4] == [0, 0, LAYER_MATMULS, 2 * LAYER_MATMULS]
    assert [count - forward - head for count in gathers[4:8]] == [0, 0, 2 * LAYER_MATMULS, 4 * LAYER_MATMULS]


def test_the_check_of_the_order_finds_ranks_that_would_wait_for_each_other():
    one, other = (Collective("allreduce", group, [0, 1], "float32", 1, 4, 0) for group in "ab")
    assert_safe_under_nccl([[one, other], [one, other]])
    with pytest.raises(AssertionError):
        assert_safe_under_nccl([[one, other], [other, one]])

"""Measures what a run's steps ask of the model: their tokens, and how many of those they share."""

import math
import statistics
from dataclasses import replace

import numpy as np

from framework.config.settings import Settings
from framework.data.dataset import Dataset
from framework.data.store.batches import Batches
from framework.data.store.prefix_tree import PrefixTree
from framework.layout.placement import Workload
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.sharing import obstacle_to_sharing, sharing_of
from framework.schedules.choice import MicrobatchCounter, build_schedule
from framework.schedules.step_size import StepSize

_MEASURED_SAMPLES = 256
_LARGEST_MEASURED_STEP = 4096
_UNLIMITED = 1 << 24


def measure_workload(dataset: Dataset, settings: Settings, index: ParameterIndex) -> Workload:
    """The data's workload, with the share of its tokens that the run's layout computes."""
    workload = measure_sharing(dataset, settings, index)
    parallelism = settings.parallelism
    step = workload.step(settings.trainer.batch_size)
    limit = _UNLIMITED if parallelism.microbatch_tokens == "auto" else parallelism.microbatch_tokens
    microbatches = MicrobatchCounter(parallelism, build_schedule(parallelism)).for_training(step, limit)
    return replace(workload, computed_share=step.computed_tokens(microbatches * parallelism.dp) / step.tokens)


def measure_sharing(dataset: Dataset, settings: Settings, index: ParameterIndex) -> Workload:
    """The lengths are those of all the training samples. What they share is measured on the first steps."""
    workload = dataset.workload
    sharing = sharing_of(index, training=True)
    if not (settings.trainer.share_prefixes and sharing):
        return replace(workload, shared_in_group=0.0)
    if dataset.rollouts:
        return workload
    samples = min(settings.trainer.batch_size, _LARGEST_MEASURED_STEP)
    batches = Batches(dataset.splits["train"], samples, settings.seed, settings.data.shuffle, (), vocab_size=0)
    steps = [PrefixTree(batches[1 + n], sharing).size for n in range(math.ceil(_MEASURED_SAMPLES / samples))]
    scale = workload.sample_tokens * samples * len(steps) / sum(step.tokens for step in steps)  # These may be longer.
    return replace(
        workload,
        shared_in_group=scale * statistics.fmean(step.shared_in_groups for step in steps) / samples,
        prefixes=[scale * float(each) for step in steps for each in np.resize(step.prefixes, max(1, samples - 1))],
        may_regroup=sharing.may_regroup,
    )


def describe_sharing(settings: Settings, index: ParameterIndex, step: StepSize, microbatches: int) -> str:
    """Says what shared prefixes save in a step with so many microbatches in all, or why they save nothing."""
    if not settings.trainer.share_prefixes:
        return "none, since trainer.share_prefixes is false"
    if obstacle := obstacle_to_sharing(index, training=True):
        return f"none in training, because of {obstacle}"
    computed = step.computed_tokens(microbatches)
    if round(computed) == round(step.tokens):
        return "none, since the samples of a microbatch do not begin alike"
    count = "one microbatch" if microbatches == 1 else f"{microbatches:,} microbatches"
    times = step.tokens / computed
    return f"in {count}, a step computes {computed:,.0f} of its {step.tokens:,.0f} tokens: {times:.2f} times fewer"

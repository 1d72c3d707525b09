"""Chooses how the ranks of a site compute on their devices: the precision, the kernels, and the size of the logits."""

from collections.abc import Sequence
from dataclasses import dataclass

from framework.distributed.precision import Precision
from framework.distributed.site import Site
from framework.layout.memory import logit_rows
from framework.model.ops.kernels import Kernels
from framework.model.ops.selection import CHECK_TOKENS, select_kernels
from framework.model.ops.trial_inputs import TrialInputs
from framework.protocol.job import RankJob
from framework.system.devices import gpu_bytes, is_gpu_with_bf16
from framework.system.terminal import print_warning


@dataclass(frozen=True)
class Compute:
    """The choices that all the ranks of a site share."""

    precision: Precision
    kernels: Kernels
    logit_rows: int


def choose_compute(job: RankJob, site: Site) -> Compute:
    """A collective over the site. Its root warns of each fast kernel that has failed its check."""
    model = job.source.architecture
    tp = job.placement.grid.block(site.rank).tp
    has_bf16, smallest_gpu = site.all_reduce_min([is_gpu_with_bf16(site.device), gpu_bytes(site.device)])
    precision = Precision(job.settings.precision.resolved(bool(has_bf16)))

    def on_all_ranks(flags: Sequence[bool]) -> list[bool]:
        return list(map(bool, site.all_reduce_min(flags)))

    tp_rank = job.placement.grid.position(site.rank).tp_rank
    tokens = CHECK_TOKENS[site.device.type]
    param_index = job.placement.param_index
    inputs = TrialInputs(param_index, tp, tp_rank, tokens, precision.dtype, precision.param_dtype, site.device)
    kernels, failed = select_kernels(job.settings.trainer.kernels, inputs, precision.settings.fp8, on_all_ranks)
    reports = site.gather_rows([(site.rank, str(comparison)) for comparison in failed])
    first_ranks = {failure: rank for rank, failure in reversed(reports)}
    for failure, rank in reversed(first_ranks.items()) if site.rank == site.root else ():
        print_warning(f"On {job.placement.grid.label(rank)}, {failure}. Its reference is used.")
    return Compute(precision, kernels, logit_rows(model.vocab_size, tp, smallest_gpu))

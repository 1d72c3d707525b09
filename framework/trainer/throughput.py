"""The metrics of a step's size and speed."""

from collections.abc import Sequence

from framework.data.store.packing import Packed
from framework.trainer.engine import Engine
from framework.trainer.job import Job


def throughput_metrics(
    job: Job, engine: Engine, packs: Sequence[Packed], seconds: float, link_bytes: int
) -> dict[str, float]:
    placement = job.ranks.placement
    tokens = sum(len(packed.tokens) for packed in packs)
    link = engine.link
    flops = sum(placement.model_flops(packed.forests, packed.count_predictions()) for packed in packs) / seconds
    over_the_link = {
        "link/bytes": link_bytes,
        "perf/link_delay_ms": 1e3 * link.delay_s,
        **({"perf/link_mbit_per_s": link.mbit_per_s} if link.seconds_per_byte else {}),  # Too fast to time.
    }
    return {
        "train/tokens": tokens,
        "train/computed_tokens": sum(packed.computed_tokens for packed in packs),
        "train/supervised_tokens": sum(packed.supervised_tokens for packed in packs),
        "perf/step_seconds": seconds,
        "perf/tokens_per_second": tokens / seconds,
        "perf/model_tflops": flops / 1e12,
        "perf/mfu": flops / engine.peak_flops,
        **(over_the_link if placement.topology.has_link else {}),
        **({"train/replicas": placement.grid.replicas} if job.settings.parallelism.elastic else {}),
    }

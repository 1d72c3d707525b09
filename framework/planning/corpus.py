"""What a forecast needs to know of a run's data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from framework.data.dataset import Dataset
from framework.layout.placement import Workload


@dataclass(frozen=True)
class Corpus:
    """The sizes of a run's data, in tokens."""

    workload: Workload
    longest: int
    samples: int | None
    """The number of training samples, if it is known."""
    spread: float = 1.0
    """How much longer a random token's sample is than the mean sample. Attention's FLOPs grow by it."""
    held_out_tokens: Mapping[str, int] = field(default_factory=dict)
    """The tokens of the `val` and `test` splits, if there are any."""
    is_read: bool = False
    """Whether these are measured on the data, and not given by flags."""

    @classmethod
    def of(cls, dataset: Dataset, workload: Workload) -> "Corpus":
        splits = dataset.splits
        lengths = splits["train"].lengths.astype(float)
        return cls(
            workload,
            longest=dataset.longest_sample,
            samples=len(lengths),
            spread=float(np.mean(lengths**2) / np.mean(lengths) ** 2),
            held_out_tokens={name: int(splits[name].lengths.sum()) for name in ("val", "test") if name in splits},
            is_read=True,
        )

    @property
    def flops_workload(self) -> Workload:
        """The workload whose FLOPs for a token are the mean of this data's."""
        return replace(self.workload, sample_tokens=self.workload.sample_tokens * self.spread)

"""Evaluates the model on a split of the data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from framework.data.dataset import Dataset
from framework.data.store.splits import SPLIT_NAMES
from framework.objectives import Objective
from framework.protocol.commands import EvaluationSums
from framework.protocol.step_statistics import summed
from framework.trainer.engine import Engine
from framework.trainer.reference import Reference
from framework.trainer.step_planner import StepPlanner


@dataclass(frozen=True)
class Evaluator:
    """Takes a split through the pipeline in rounds, and turns the ranks' sums into metrics."""

    dataset: Dataset
    objective: Objective
    engine: Engine
    planner: StepPlanner
    reference: Reference
    on_progress: Callable[[str, int, int], None]
    """Is told before each round the split, and how many of how many samples are done."""

    def metrics(self, step: int, split: str, with_parts: bool) -> dict[str, float]:
        """The metrics of a split and, on request, of its named parts. If those make it up, no sample is seen twice."""
        if split.partition("/")[0] not in SPLIT_NAMES:
            raise ValueError(f"There is no split {split!r}, only {', '.join(SPLIT_NAMES)}.")
        if split not in (splits := self.dataset.splits):
            return {}
        parts = {name: self._sums(step, name) for name in splits if with_parts and name.startswith(f"{split}/")}
        is_covered = sum(len(splits[name]) for name in parts) == len(splits[split])
        whole = _Sums.joined(parts.values()) if is_covered else self._sums(step, split)
        return {
            f"{name}/{metric}": value
            for name, sums in {split: whole, **parts}.items()
            for metric, value in sums.metrics(self.objective).items()
        }

    def _sums(self, step: int, split: str) -> "_Sums":
        samples, sums, done = self.dataset.splits[split], _Sums([], []), 0
        for packed, count in self.planner.evaluation_rounds(samples, samples.lengths):
            self.on_progress(split, done, len(samples))
            sums.rows.extend(self.engine.evaluate(step, packed, self.reference.of(packed)))
            sums.counts.extend(packed.supervised_counts)
            done += count
        return sums


@dataclass(frozen=True)
class _Sums:
    rows: list[EvaluationSums]
    counts: list[int]
    """The supervised tokens of each sample."""

    @classmethod
    def joined(cls, parts: Iterable["_Sums"]) -> "_Sums":
        whole = cls([], [])
        for part in parts:
            whole.rows.extend(part.rows)
            whole.counts.extend(part.counts)
        return whole

    def metrics(self, objective: Objective) -> dict[str, float]:
        denominator, of_chosen = objective.denominator(self.counts), self.counts[:: 1 + objective.takes_pairs]
        means = {name: total / denominator for name, total in summed(row.objective for row in self.rows).items()}
        means["cross_entropy"] = -sum(row.log_likelihood for row in self.rows) / sum(of_chosen)
        return means | {"token_accuracy": sum(row.top_tokens for row in self.rows) / sum(of_chosen)}

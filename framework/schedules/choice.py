"""Builds the configured schedule, and chooses a number of microbatches that it accepts."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from framework.config.components import build
from framework.config.settings import ParallelismSettings
from framework.errors import UserError
from framework.schedules.base import Schedule
from framework.schedules.step_size import StepSize

EVALUATION_MICROBATCHES_PER_RANK = 8
"""The size of one round of an evaluation: enough to fill the pipeline, and few enough that progress shows."""


def build_schedule(settings: ParallelismSettings) -> Schedule:
    schedule = build(Schedule, settings.schedule, "parallelism", pp=settings.pp)
    ranks = list(schedule.stage_ranks())
    if ranks[:1] != [0] or set(ranks) != set(range(settings.pp)) or (schedule.has_link and ranks[-1] != 0):
        raise UserError(
            f"{settings.schedule['_target_']} puts its stages on ranks {ranks}. Each of the {settings.pp} ranks "
            "needs a stage, and rank 0 must hold the first one and, across a link, also the last."
        )
    return schedule


def check_microbatches(settings: ParallelismSettings, schedule: Schedule, batch_size: int) -> None:
    wanted = settings.microbatches
    samples = batch_size // settings.dp
    each = f" for each of dp={settings.dp} replicas" if settings.dp > 1 else ""
    possible = [count for count in range(1, samples + 1) if schedule.accepts(count)]
    if not possible:
        fewest = next((count for count in range(samples + 1, 4096) if schedule.accepts(count)), "more")
        raise UserError(
            f"trainer.batch_size={batch_size} is too small: this schedule needs {fewest} "
            f"{'microbatch' if fewest == 1 else 'microbatches'} at pp={settings.pp}{each}, and none may be empty. "
            f"Raise trainer.batch_size or lower parallelism.{'dp' if each else 'pp'}."
        )
    if isinstance(wanted, str) or wanted in possible:
        return
    nearest = [count for count in possible if count < wanted][-1:] + [count for count in possible if count > wanted][:1]
    problem = (
        f"is more than the {samples} samples of trainer.batch_size{each}"
        if wanted > samples
        else f"does not suit this schedule at pp={settings.pp}"
    )
    raise UserError(f"parallelism.microbatches={wanted} {problem}. Try {' or '.join(map(str, nearest))}, or auto.")


@dataclass(frozen=True)
class MicrobatchCounter:
    """Chooses the number of microbatches of each replica.

    It takes the number that the schedule prefers, or more if the memory needs that, or fewer if that saves time.
    Fewer share more, and idle more. It uses nothing that is timed, so that a run can be repeated to the bit.
    """

    settings: ParallelismSettings
    schedule: Schedule
    overlap: float | None = None
    """The work of all other ranks as a multiple of the busiest's. By default they are even, which idles the most."""

    def for_training(self, step: StepSize, microbatch_tokens: int, at_least: int = 1) -> int:
        """`at_least` is a number of microbatches for all the replicas together."""
        if isinstance(self.settings.microbatches, int):
            return self.settings.microbatches
        fewest = next(
            filter(self.schedule.accepts, itertools.count(1))
        )  # Dummies fill them, if a loop has few samples.
        possible = range(1, max(fewest, step.samples // self.settings.dp) + 1)
        return self._fastest(possible, self.schedule.accepts, step.for_packing(), microbatch_tokens, at_least)

    def for_inference(self, step: StepSize, microbatch_tokens: int, at_least: int = 1) -> int:
        """The same for a round of forward passes, which takes any number."""
        possible = range(1, math.ceil(step.samples / self.settings.dp) + 1)
        return self._fastest(possible, lambda count: True, step.for_packing(), microbatch_tokens, at_least)

    def _fastest(
        self, possible: range, accepts: Callable[[int], bool], step: StepSize, microbatch_tokens: int, at_least: int
    ) -> int:
        replicas = self.settings.dp
        overlap = self.schedule.pp - 1 if self.overlap is None else self.overlap

        def accepted(wanted: int) -> int:
            return next(filter(accepts, itertools.chain(possible[wanted - 1 :], reversed(possible[:wanted]))))

        def duration(count: int) -> float:
            """As in 1F1B: the busiest rank's work, and the largest microbatch's way through the others."""
            largest_share = math.ceil(step.samples / replicas / count) * replicas / step.samples
            return step.computed_tokens(count * replicas) * (1 + overlap * largest_share)

        needed = math.ceil(max(at_least, step.fewest_microbatches(microbatch_tokens)) / replicas)
        preferred = accepted(max(needed, self.schedule.preferred_microbatches()))
        return min(filter(accepts, range(preferred, accepted(needed) - 1, -1)), key=duration)

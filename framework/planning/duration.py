"""Predicts the time of a whole run: its steps, its evaluations, and the return of the cloud's weights."""

import math
from dataclasses import dataclass

from framework.callbacks.evaluate import auto_interval
from framework.config.components import build
from framework.planning.forecast import Forecast
from framework.planning.scenario import Scenario
from framework.schedules.actions import forward_only
from framework.schedules.choice import EVALUATION_MICROBATCHES_PER_RANK
from framework.schedules.simulator import simulate


@dataclass(frozen=True)
class Duration:
    """A run's seconds, without its start, its checkpoints and the text that it generates."""

    steps: int
    training: float
    evaluation: float
    export: float
    """The time to send the cloud's trained weights to the edge, and the most checkpoints that may move there."""
    reference: float
    """The time of the reference model's pass over the data, if the objective needs one."""

    @property
    def seconds(self) -> float:
        return self.training + self.evaluation + self.export + self.reference


def run_duration(predicted: Forecast) -> Duration | None:
    """Predicts a run's time, or returns `None` if that depends on a number of samples that is not known."""
    from framework.objectives import Objective
    from framework.trainer.cloud_copy import BYTES_A_PARAMETER, checkpoints_that_move

    settings = predicted.scenario.settings
    corpus = predicted.scenario.corpus
    steps = settings.trainer.total_steps(corpus.samples or 0)
    if not steps and not settings.trainer.skip_train:
        return None
    rounds = _evaluations(predicted.scenario, steps)
    evaluation = sum(rounds[split] * _evaluation_seconds(predicted, n) for split, n in corpus.held_out_tokens.items())
    bytes_a_parameter = settings.precision.param_bytes if "export" in settings.callbacks else 0
    saves = settings.callbacks.get("checkpoint")
    if saves and settings.link.site != "both" and not settings.link.leave_shards:
        moved = checkpoints_that_move(saves.get("keep"), bool(saves.get("keep_best")), steps)
        bytes_a_parameter += BYTES_A_PARAMETER * moved
    export = bytes_a_parameter * _seconds_a_byte_of_each_parameter(predicted)
    reference = 0.0
    if build(Objective, settings.objective, "objective").needs_reference:
        tokens = min(
            steps * predicted.scenario.step_tokens, (corpus.samples or math.inf) * corpus.workload.sample_tokens
        )
        reference = _evaluation_seconds(predicted, max(1, tokens + sum(corpus.held_out_tokens.values())))
    return Duration(steps, steps * predicted.step_seconds, evaluation, export, reference)


def _evaluations(scenario: Scenario, steps: int) -> dict[str, int]:
    """How often the `evaluate` callback goes through each split."""
    if (callback := scenario.settings.callbacks.get("evaluate")) is None:
        return {"val": 0, "test": 0}
    at_the_ends = 2 if steps and callback.get("before") else 1
    if (every := callback.get("every")) == "auto":
        val_tokens = scenario.corpus.held_out_tokens.get("val", math.inf)
        every = auto_interval(steps, scenario.step_tokens, val_tokens, scenario.param_index.has_adapters)
    between = max(0, steps - 1) // every if every else 0
    return {"val": at_the_ends + between, "test": at_the_ends}


def _evaluation_seconds(predicted: Forecast, tokens: float) -> float:
    """Predicts the time to evaluate `tokens`. A long evaluation takes several rounds, and one is simulated."""
    schedule = predicted.scenario.schedule
    placement = predicted.scenario.placement
    replica_tokens = tokens * predicted.scenario.corpus.workload.computed_share / placement.grid.replicas
    microbatches = max(schedule.preferred_microbatches(), math.ceil(replica_tokens / predicted.microbatch_tokens))
    in_a_round = min(microbatches, EVALUATION_MICROBATCHES_PER_RANK * schedule.pp)
    costs = predicted.model.evaluation_costs(replica_tokens / microbatches)
    simulation = simulate(forward_only(placement.topology, in_a_round), placement.topology, costs)
    return simulation.step_seconds * microbatches / in_a_round


def _seconds_a_byte_of_each_parameter(predicted: Forecast) -> float:
    """The time to send one byte for each parameter that the cloud trains."""
    scenario = predicted.scenario
    if not scenario.schedule.has_link:
        return 0.0
    kinds = scenario.placement.kinds_held(range(1, scenario.placement.topology.stages - 1))
    trained = sum(spec.size * layers * experts for _, spec, layers, experts in kinds if spec.learns)
    return trained / predicted.model.link_bytes_per_second

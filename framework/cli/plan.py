"""Predicts whether a run fits, how long it takes and what would help. It starts no ranks and loads no weights."""

from collections.abc import Sequence
from pathlib import Path

from framework.cli.plan_options import parse_options, read_scenario
from framework.errors import UserError
from framework.planning import summary
from framework.planning.advice import advise
from framework.planning.bounds import savings
from framework.planning.duration import run_duration
from framework.planning.forecast import Forecast, forecast
from framework.planning.layouts import suggest_layouts
from framework.planning.scenario import Scenario
from framework.reports.outputs import write_output
from framework.reports.tables import duration
from framework.schedules.checker import check

_SUGGESTIONS = 3


def main(arguments: Sequence[str]) -> int:
    options = parse_options(arguments, __doc__)
    scenario, checked = read_scenario(options)
    if (codec := scenario.automatic_codec()) and (named := scenario.changed({"link/codec": codec})):
        summary.say("Codec", f"auto comes to {codec}")
        scenario = named.rebased()
    predicted = _suggest(scenario, options.suggest) if options.suggest else forecast(scenario)
    check(predicted.order, predicted.scenario.placement.topology, predicted.microbatches)

    summary.say("Model", checked.model.name)
    summary.show_step(predicted)
    summary.show_duration(run_duration(predicted))
    summary.show_bound(savings(predicted))
    summary.show_advice(predicted, advise(predicted))
    _draw(predicted, options.to)
    summary.say("Timeline", options.to)
    return 0


def _suggest(scenario: Scenario, devices: int) -> Forecast:
    if not (layouts := suggest_layouts(scenario, devices, _SUGGESTIONS)):
        edge = " The edge's own sizes are not searched, and it must fit too." * scenario.schedule.has_link
        raise UserError(
            f"--suggest {devices}: no layout on so many devices both fits their memory and divides the model and "
            f"trainer.batch_size={scenario.settings.trainer.batch_size}. Try more or larger devices, peft=lora, or a "
            f"lower data.max_length.{edge}"
        )
    summary.show_layouts(layouts)
    return layouts[0]


def _draw(predicted: Forecast, file: Path) -> None:
    from framework.reports.timeline import draw_timeline

    title = f"{predicted.microbatches} microbatches, {duration(predicted.step_seconds)} a step, as simulated"
    write_output(file, draw_timeline(predicted.spans(), predicted.scenario.placement, title, file.suffix[1:]))

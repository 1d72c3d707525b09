from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from framework.config.settings import Count
from framework.schedules.spans import Span
from framework.system.terminal import short_path
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer


class Timeline(Callback):
    """Records what every rank did and waited for, every so many steps and in the last one.

    timeline.json, for Perfetto, has all those steps. timeline.png shows the last.
    """

    def __init__(self, every: Count) -> None:
        self._every = every
        self._steps: dict[int, list[Span]] = {}
        self._earlier: dict[int, list[Span]] = {}

    def after_step(self, trainer: Trainer) -> None:
        if trainer.step % self._every == 0:
            self._record(trainer)

    def after_training(self, trainer: Trainer) -> None:
        if trainer.step not in self._steps:
            self._record(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": list((self._earlier | self._steps).items())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._earlier = {step: [Span(*span) for span in spans] for step, spans in state["steps"]}

    def close(self, trainer: Trainer, summary: Mapping[str, Any]) -> None:
        from framework.reports.timeline import draw_timeline, render_trace

        if self._steps:
            trace = render_trace(self._earlier | self._steps, trainer.placement)
            trainer.write_file("timeline.json", trace, private=False)
            step = max(self._steps)
            picture = draw_timeline(self._steps[step], trainer.placement, f"Step {step}, as measured", "png")
            trainer.write_file("timeline.png", picture, private=False)
            where = short_path(trainer.folder / "timeline.png")
            trainer.results["Timeline"] = f"{where}, and timeline.json for ui.perfetto.dev"

    def _record(self, trainer: Trainer) -> None:
        if spans := trainer.trace():  # These ranks may not have taken a step.
            self._steps[trainer.step] = spans

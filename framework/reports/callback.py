from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from framework.reports.comparison import Comparison
from framework.system.terminal import print_warning, short_path
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer


@dataclass
class Report(Callback):
    """Writes report.html: the page that `horseshoe compare` makes, for this run alone."""

    data_text: bool = False
    metrics: list[str] = field(default_factory=list)
    """Both settings are read from the stored config, so that they also apply to a later comparison."""

    def close(self, trainer: Trainer, summary: Mapping[str, Any]) -> None:
        from framework.reports.page import render_page

        if summary["status"] != "failed":
            if unknown := [name for name in self.metrics if name not in summary["initial"] | summary["final"]]:
                print_warning(f"callbacks.report.metrics has {unknown[0]}, which this run has not logged.")
            trainer.write_file("report.html", render_page(Comparison.of([trainer.folder])), private=self.data_text)
            trainer.results["Report"] = short_path(trainer.folder / "report.html")

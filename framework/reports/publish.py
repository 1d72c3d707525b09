"""Publishes a comparison of runs: in the terminal, as an HTML page, and in W&B."""

import html
import io
from dataclasses import replace
from pathlib import Path

from framework.reports.clipping_charts import clipping_chart, thresholds_chart
from framework.reports.comparison import Comparison
from framework.reports.loss_chart import loss_chart
from framework.reports.outputs import write_output
from framework.reports.page import render_page
from framework.reports.tables import table
from framework.reports.tracking import Tracker, WandbSettings, import_wandb
from framework.system.terminal import console, printable, short_path


def publish(comparison: Comparison, page: Path, tracking: WandbSettings | None) -> None:
    show = console().print
    if comparison.finding:
        show(printable(comparison.finding), "", style="bold", sep="\n")
    show(table(comparison.header, comparison.rows), "")
    for line in comparison.notes + comparison.endings:
        show(printable(line), style="yellow")
    write_output(page, render_page(comparison), private=comparison.asks_for("callbacks.report.data_text"))
    show(printable(f"Report      {short_path(page)}"))
    if tracking:
        _log_to_wandb(comparison, tracking, page.parent)


def _log_to_wandb(comparison: Comparison, tracking: WandbSettings, folder: Path) -> None:
    """Logs the table and the charts, but not the reasons for failures: an error message can quote a sample."""
    import_wandb()
    import PIL.Image
    import PIL.ImageOps
    import wandb

    tracking = replace(tracking, samples=tracking.samples and comparison.asks_for("callbacks.wandb.samples"))
    comparison = comparison if tracking.samples else comparison.without_text()
    losses = PIL.Image.open(io.BytesIO(loss_chart(comparison, "png")))
    thresholds = PIL.Image.open(io.BytesIO(thresholds_chart(comparison, "png")))
    drawn = {label: PIL.Image.open(io.BytesIO(clipping_chart(run, label, "png"))) for label, run in comparison.examples}
    size = max((chart.size for chart in drawn.values()), default=(0, 0))  # W&B wants the pictures of a list alike.
    padded = {label: PIL.ImageOps.pad(chart, size, color="white", centering=(0, 0)) for label, chart in drawn.items()}

    def log(run: wandb.Run) -> None:
        table = wandb.Table(columns=list(comparison.values[0]), data=[list(row.values()) for row in comparison.values])
        clipping = [wandb.Image(chart, caption=label) for label, chart in padded.items()]
        panels = {
            "table": table,
            "loss": wandb.Image(losses),
            "thresholds": wandb.Image(thresholds),
            "clipping": clipping,
        }
        if comparison.finding:
            panels["finding"] = wandb.Html(f"<p>{html.escape(comparison.finding)}</p>", data_is_not_path=True)
            run.notes = "\n\n".join(filter(None, [comparison.finding, run.notes]))
        run.log({f"comparison/{name}": panel for name, panel in panels.items()})
        run.summary["findings"] = list(filter(None, [comparison.finding, *comparison.notes]))

    tracker = Tracker(tracking, folder, "comparison", {"differences": comparison.differences})
    tracker.submit(log)
    if where := tracker.finish(exit_code=0):
        console().print(printable(f"W&B         {where}"))

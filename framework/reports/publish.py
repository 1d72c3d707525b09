"""Publishes a comparison of runs: in the terminal, as an HTML page, and in W&B."""

import io
from pathlib import Path

from framework.errors import UserError
from framework.reports.charts import clipping_chart, loss_chart
from framework.reports.comparison import Comparison
from framework.reports.page import write_page
from framework.reports.tables import table
from framework.reports.tracking import WandbSettings, end_run, start_run
from framework.system.terminal import console, printable, short_path


def publish(comparison: Comparison, page: Path, tracking: WandbSettings | None) -> None:
    show = console().print
    show(table(comparison.header, comparison.rows), "")
    for line in comparison.findings + comparison.endings:
        show(printable(line), style="yellow")
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        write_page(comparison, page)
    except OSError as error:
        raise UserError(f"The report cannot be written to {page}: {error.strerror}.") from None
    show(printable(f"Report      {short_path(page)}"))
    if tracking and (where := _log_to_wandb(comparison, tracking, page.parent)):
        show(printable(f"W&B         {where}"))


def _log_to_wandb(comparison: Comparison, tracking: WandbSettings, folder: Path) -> str | None:
    """Logs the table and the charts, but not the reasons for failures: an error message can quote a sample."""
    import PIL.Image
    import wandb

    def image(png: bytes, caption: str | None = None) -> wandb.Image:
        return wandb.Image(PIL.Image.open(io.BytesIO(png)), caption=caption)

    run = start_run(tracking, folder, "comparison", {"differences": comparison.differences})
    trained = [
        (label, one) for label, one in zip(comparison.labels, comparison.runs, strict=True) if one.summary["steps"]
    ]
    run.log(
        {
            "comparison/table": wandb.Table(columns=list(comparison.header), data=comparison.values),
            "comparison/loss": image(loss_chart(comparison, "png")),
            "comparison/clipping": [image(clipping_chart(one, label, "png"), label) for label, one in trained],
        }
    )
    run.summary["findings"] = comparison.findings
    return end_run(run, exit_code=0)

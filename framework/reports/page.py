"""Renders report.html: one file, with no script and nothing to fetch."""

import base64

import jinja2

from framework.reports.clipping_charts import clipping_chart, thresholds_chart
from framework.reports.comparison import Comparison
from framework.reports.loss_chart import loss_chart
from framework.reports.tables import number
from framework.runs.data_text import MARK
from framework.runs.folder import RunFolder


def render_page(comparison: Comparison) -> bytes:
    """The page has text from the data only if all its runs ask for that, and then says so at the top."""

    def embedded(svg: bytes) -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"

    has_text = comparison.asks_for("callbacks.report.data_text")
    comparison = comparison if has_text else comparison.without_text()
    runs = list(zip(comparison.labels, comparison.runs, strict=True))
    samples = [(label, rows) for label, run in runs if (rows := RunFolder(run.folder).samples())]
    templates = jinja2.Environment(loader=jinja2.PackageLoader("framework.reports", "."), autoescape=True)
    page = templates.get_template("page.html").render(
        title=comparison.runs[0].name if len(runs) == 1 else f"{len(runs)} runs compared",
        comparison=comparison,
        runs=runs,
        number=number,
        mark=MARK if has_text else None,
        samples=samples if has_text else [],
        withholds_samples=samples and not has_text,
        losses=embedded(loss_chart(comparison, "svg")),
        thresholds=embedded(thresholds_chart(comparison, "svg")) if len(runs) > 1 and comparison.examples else None,
        clipping=[(label, embedded(clipping_chart(run, label, "svg"))) for label, run in comparison.examples],
    )
    return page.encode(errors="backslashreplace")

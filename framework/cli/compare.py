"""Compares runs: a table in the terminal, and a page with their curves."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from framework.reports.comparison import Comparison
from framework.reports.tracking import WandbSettings


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("horseshoe compare", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a run folder, or one with runs below it")
    parser.add_argument(
        "--to", type=Path, metavar="FILE", help="default: report.html in DIR if there is just one, else here"
    )
    parser.add_argument("--wandb", metavar="[ENTITY/]PROJECT", help="also send the table and the charts to W&B")
    parser.add_argument("--baseline", metavar="KEY=VALUE", help="default: fixed clipping, or else the first run's")
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="NAME",
        help="a logged metric to show; repeat it for more. The first ranks the runs. Default: the monitored one",
    )
    parser.add_argument(
        "--mode", choices=["min", "max"], help="whether that is better low or high; default: by its name"
    )
    options = parser.parse_args(arguments)
    comparison = Comparison.of(options.folders, options.baseline, options.metric, options.mode or "auto")

    from framework.reports.publish import publish

    tracking = None
    if options.wandb:
        entity, _, project = options.wandb.rpartition("/")
        try:
            tracking = WandbSettings(
                project, entity or None, None, "comparison", [], "auto", compare_sweeps=True, samples=False
            )
        except ValueError as error:
            parser.error(f"--wandb: {error}")
    home = options.folders[0] if len(options.folders) == 1 else Path()
    publish(comparison, (options.to or home / "report.html").resolve(), tracking)
    return 0

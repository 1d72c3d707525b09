"""Makes certificates for an edge and a cloud that trust each other, and nobody else."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from framework.errors import UserError
from framework.link.certificates import issue, write_credentials
from framework.system import disk
from framework.system.terminal import console, printable


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("horseshoe certs", description=__doc__)
    parser.add_argument("--to", type=Path, required=True, metavar="DIR", help="gets the folders edge and cloud")
    parser.add_argument("--days", type=float, default=365.0, metavar="X", help="how long they are valid; default: 365")
    options = parser.parse_args(arguments)
    if not 0 < options.days <= 36500:
        parser.error("--days must be over 0, and at most 36500")
    edge = options.to / "edge"
    cloud = options.to / "cloud"
    if edge.exists() or cloud.exists():
        raise UserError(f"--to {options.to} holds certificates already. Remove them, or name another folder.")
    with disk.writing(options.to, "Name another folder with --to.", UserError):
        for folder, credentials in zip((edge, cloud), issue(options.days), strict=True):
            write_credentials(folder, credentials)
    console().print(printable(f"Keep {edge} here, and move {cloud} to the cloud. Each is that site's link.certs."))
    return 0

"""Makes certificates for an edge and a cloud that trust each other. A cloud's owner can add edges, and revoke them."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from framework.errors import UserError
from framework.link.certificates import EDGES, issue, issue_for_edge, named_edges, read_credentials, write_credentials
from framework.system import disk
from framework.system.terminal import console, printable


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("horseshoe certs", description=__doc__)
    parser.add_argument("--to", type=Path, metavar="DIR", help="gets the folders edge and cloud, or an added edge's")
    parser.add_argument("--days", type=float, default=365.0, metavar="X", help="how long they are valid; default: 365")
    parser.add_argument("--cloud", type=Path, metavar="DIR", help="the cloud's link.certs, for --add and --revoke")
    change = parser.add_mutually_exclusive_group()
    change.add_argument("--add", metavar="NAME", help="make a certificate for one more edge")
    change.add_argument("--revoke", metavar="NAME", help="end the access of an added edge, and any job of its")
    options = parser.parse_args(arguments)
    if not 0 < options.days <= 36500:
        parser.error("--days must be over 0, and at most 36500")
    if (options.cloud is None) != (options.add is None and options.revoke is None):
        parser.error("--cloud goes with --add or --revoke")
    if options.revoke is not None:
        done = _revoke(options.cloud, options.revoke)
    elif options.to is None:
        parser.error("--to is required")
    elif options.add is not None:
        done = _add(options.cloud, options.add, options.to / options.add, options.days)
    else:
        done = _make_pair(options.to, options.days)
    console().print(printable(done))
    return 0


def _make_pair(to: Path, days: float) -> str:
    edge = to / "edge"
    cloud = to / "cloud"
    if edge.exists() or cloud.exists():
        raise UserError(f"--to {to} holds certificates already. Remove them, or name another folder.")
    with disk.writing(to, "Name another folder with --to.", UserError):
        for folder, credentials in zip((edge, cloud), issue(days), strict=True):
            write_credentials(folder, credentials)
    return f"Keep {edge} here, and move {cloud} to the cloud. Each is that site's link.certs."


def _add(cloud: Path, name: str, to: Path, days: float) -> str:
    if not re.fullmatch("[a-z][a-z0-9-]{0,29}", name):
        raise UserError(f"--add {name} must be up to 30 lower-case letters, digits and hyphens, with a letter first.")
    clouds = read_credentials(cloud, "cloud")
    if not clouds.is_for_a_role:
        raise UserError(f"--cloud {cloud} is from your own authority. Edges can be added only to `horseshoe certs`'s.")
    if name in named_edges(cloud).values() or to.exists():
        raise UserError(f"{name} has a certificate already, or {to} exists. Revoke it, or choose another name.")
    credentials = issue_for_edge(name, clouds.authority, days)
    with disk.writing(to, "Name another folder with --to.", UserError):
        write_credentials(to, credentials)
    with disk.writing(cloud, "Run this as the cloud's owner.", UserError):
        disk.write(cloud / EDGES / f"{name}.pem", credentials.certificate.encode())
    return f"Move {to} to the edge {name}. It is that site's link.certs."


def _revoke(cloud: Path, name: str) -> str:
    if name not in (names := sorted(named_edges(cloud).values())):
        raise UserError(f"--cloud {cloud} has no added edge {name}. It has: {', '.join(names) or 'none'}.")
    with disk.writing(cloud, "Run this as the cloud's owner.", UserError):
        (cloud / EDGES / f"{name}.pem").unlink()
    return f"The cloud no longer accepts {name}."

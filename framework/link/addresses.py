"""Validates `link.address` and `link.certs`, for sites that are started separately."""

import ipaddress
import re
from pathlib import Path

from framework.errors import UserError
from framework.link.certificates import Credentials, read_credentials
from framework.settings import LinkSettings

PORT = 7443
_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[0-9a-fA-F:.]+\])(:(?P<port>\d{1,5}))?", re.ASCII)


def check_link(settings: LinkSettings, has_link: bool) -> None:
    if settings.site == "both":
        if settings.address or settings.certs:
            raise UserError(
                "link.address and link.certs are for one site of two. Set link.site=edge or link.site=cloud."
            )
    elif not has_link:
        raise UserError(f"link.site={settings.site} needs a schedule with an edge and a cloud. Choose parallelism=ldt.")
    else:
        address_and_credentials(settings)


def address_and_credentials(settings: LinkSettings) -> tuple[str, Credentials | None]:
    """Returns HOST:PORT and this site's certificates. Only a loopback address may have none."""
    match = _ADDRESS.fullmatch(settings.address or "")
    if not match or not 0 < (port := int(match["port"] or PORT)) < 65536:
        example = "0.0.0.0" if settings.site == "cloud" else "cloud.example.org"
        raise UserError(
            f"link.address={settings.address or 'null'} must be HOST or HOST:PORT, such as {example}:{PORT}."
        )
    if settings.certs is None and not _is_loopback(match["host"]):
        raise UserError(
            f"link.address={settings.address} is not on loopback, so the link may not be in plain text. Run "
            f"`horseshoe certs --to certs`, and set link.certs=certs/{settings.site}."
        )
    credentials = None if settings.certs is None else read_credentials(Path(settings.certs).expanduser(), settings.site)
    return f"{match['host']}:{port}", credentials


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"

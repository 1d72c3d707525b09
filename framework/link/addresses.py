"""Turns the `link` settings into the address, certificates and proxy of a separately started site."""

import ipaddress
import re
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from framework.config.settings import LinkSettings
from framework.errors import UserError
from framework.link.certificates import ROLE_NAMES, Credentials, loopback_certs, read_credentials, warn_of_expiry

PORT = 7443
_AUTO_STREAMS = 8
"""With Linux's default buffers, one TCP connection carries only about 3 MB per round trip."""
_AUTO_WIDEN_AT = 2e6
"""Bytes per second. If several streams shared a slower link, their keep-alives would time out behind the fragments."""
_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[0-9a-fA-F:.]+\])(:(?P<port>\d{1,5}))?", re.ASCII)


@dataclass(frozen=True)
class Access:
    """The address and the credentials with which a site listens or connects."""

    address: str
    """HOST:PORT. A cloud's port may be 0, for any free one."""
    credentials: Credentials | None = None
    secret: str = ""
    """A token that the edge must present."""
    peer_name: str | None = None
    """The name in the other site's certificate, unless that is from `horseshoe certs`."""
    streams: int = 1
    widen_at: float = 0.0
    """The bytes a second that the first stream must have carried before the others are opened."""
    proxy: SplitResult | None = None
    folder: Path | None = None
    """Where the credentials are from."""

    @property
    def proxy_address(self) -> str | None:
        """The proxy's HOST:PORT, without its credentials."""
        if self.proxy is None:
            return None
        address = self.proxy.netloc.rpartition("@")[2]
        return address if self.proxy.port else f"{address}:80"

    def expected_name(self, peer: str) -> str:
        return self.peer_name or ROLE_NAMES[peer]


def check_link(settings: LinkSettings, has_link: bool) -> None:
    if settings.site == "both":
        if settings.address or settings.certs or settings.peer_name:
            raise UserError(
                "link.address, link.certs and link.peer_name are for one site of two. Set link.site=edge or "
                "link.site=cloud."
            )
    elif not has_link:
        raise UserError(f"link.site={settings.site} needs a schedule with an edge and a cloud. Choose parallelism=ldt.")
    elif credentials := read_access(settings).credentials:
        warn_of_expiry(credentials, settings.certs)


def read_access(settings: LinkSettings) -> Access:
    """Validates the settings, and reads this site's certificates. A loopback address has the user's own by default."""
    match = _ADDRESS.fullmatch(settings.address or "")
    if not match or not 0 < int(match["port"] or PORT) < 65536:
        example = "0.0.0.0" if settings.site == "cloud" else "cloud.example.org"
        raise UserError(
            f"link.address={settings.address or 'null'} must be HOST or HOST:PORT, such as {example}:{PORT}."
        )
    address = f"{match['host']}:{int(match['port'] or PORT)}"
    host = match["host"].strip("[]")
    peer_name = settings.peer_name
    if settings.certs is None and (peer_name or not _is_loopback(host)):
        problem = "link.peer_name is set" if peer_name else f"link.address={settings.address} is not on loopback"
        raise UserError(
            f"{problem}, so the link needs certificates. Run `horseshoe certs --to certs`, and set "
            f"link.certs=certs/{settings.site}."
        )
    folder = loopback_certs(settings.site) if settings.certs is None else Path(settings.certs).expanduser()
    credentials = read_credentials(folder, settings.site)
    if not credentials.is_for_a_role and not peer_name:
        if settings.site == "cloud":
            raise UserError(
                f"link.certs={settings.certs} is from your own authority, which may also certify other clients. Set "
                "link.peer_name to the name in the edge's certificate."
            )
        peer_name = host
    proxy = _proxy(host, address) if settings.site == "edge" and not _is_loopback(host) else None
    streams, widen_at = (_AUTO_STREAMS, _AUTO_WIDEN_AT) if settings.streams == "auto" else (settings.streams, 0.0)
    return Access(address, credentials, "", peer_name, streams, widen_at, proxy, folder)


def _proxy(host: str, address: str) -> SplitResult | None:
    """The proxy that `https_proxy` or else `all_proxy` names, unless `no_proxy` exempts this address."""
    proxies = urllib.request.getproxies()
    kind = "https" if proxies.get("https") else "all"
    url = proxies.get(kind)
    if not url or any(_covers(each.strip(), host, address) for each in proxies.get("no", "").split(",")):
        return None
    try:
        proxy = urlsplit(url if "://" in url else f"http://{url}")
        if proxy.scheme == "http" and proxy.hostname and proxy.port != 0:
            return proxy
    except ValueError:
        pass
    raise UserError(  # It is not quoted, since it may hold a password.
        f"{kind}_proxy must be of the form http://[USER:PASSWORD@]HOST:PORT, with the password percent-encoded. To "
        "connect directly, add the cloud to no_proxy."
    )


def _covers(entry: str, host: str, address: str) -> bool:
    """Whether an entry of `no_proxy` names this host, its domain or its network."""
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        domain = f".{entry.lstrip('*.')}".lower()
        return entry == "*" or any(f".{name}".lower().endswith(domain) for name in (host, address))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

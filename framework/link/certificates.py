"""Certificates for mutual TLS. Ours name a role and not a host, so they work through NAT and tunnels."""

import contextlib
import itertools
import os
import tempfile
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import platformdirs
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from filelock import FileLock

from framework.errors import UserError
from framework.system import disk
from framework.system.terminal import print_warning

CLOUD_NAME = "cloud.horseshoe.invalid"
ROLE_NAMES = {"edge": "edge.horseshoe.invalid", "cloud": CLOUD_NAME}
EDGES = "edges"
"""The folder, within a cloud's, that has the certificate of each added edge."""
_FILES = {"authority": "authority.pem", "certificate": "certificate.pem", "key": "key.pem"}
_CLOCK_SKEW = timedelta(hours=1)
_WARNING_PERIOD = timedelta(days=14)
_PASSWORD = "HORSESHOE_KEY_PASSWORD"
"""The environment variable with an encrypted key's password. A setting would be stored and logged with the run."""
_USAGES = {"edge": ExtendedKeyUsageOID.CLIENT_AUTH, "cloud": ExtendedKeyUsageOID.SERVER_AUTH}
_Party = tuple[str, ec.EllipticCurvePrivateKey]


@dataclass(frozen=True)
class Credentials:
    """What one site needs for mutual TLS, as PEM."""

    authority: str
    """The certificates of the authorities that may sign the other site's certificate."""
    certificate: str
    """Its own certificate, and then those of any intermediate authorities."""
    key: str = field(repr=False)

    @property
    def chain(self) -> list[x509.Certificate]:
        return x509.load_pem_x509_certificates(self.certificate.encode())

    @property
    def is_for_a_role(self) -> bool:
        """Whether it is from `horseshoe certs`, and not from an authority of the user's."""
        return self.chain[0].subject.rfc4514_string().endswith(tuple(ROLE_NAMES.values()))


def issue(days: float) -> tuple[Credentials, Credentials]:
    """Issues the edge's and the cloud's credentials. The authority's key is discarded, so no third can be made."""
    signer = "Horseshoe", ec.generate_private_key(ec.SECP256R1())
    authority = _signed(signer, signer, days, x509.BasicConstraints(ca=True, path_length=0))

    def for_role(site: str) -> Credentials:
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName([x509.DNSName(ROLE_NAMES[site])])
        certificate = _signed((ROLE_NAMES[site], key), signer, days, names, x509.ExtendedKeyUsage([_USAGES[site]]))
        return Credentials(authority, certificate, _plain_pem(key))

    return for_role("edge"), for_role("cloud")


def issue_for_edge(name: str, clouds_authority: str, days: float) -> Credentials:
    """Issues an added edge's credentials. It signs its own certificate, and the cloud trusts exactly that one."""
    own = f"{name}.{ROLE_NAMES['edge']}", ec.generate_private_key(ec.SECP256R1())
    certificate = _signed(own, own, days, x509.ExtendedKeyUsage([_USAGES["edge"]]))
    return Credentials(clouds_authority, certificate, _plain_pem(own[1]))


def named_edges(folder: Path) -> dict[x509.Certificate, str]:
    """The certificate and the name of each edge that has been added to a cloud's folder."""
    edges = {}
    for file in (folder / EDGES).glob("*.pem"):
        with contextlib.suppress(OSError, ValueError):  # An edge whose file cannot be read has no access.
            edges[x509.load_pem_x509_certificate(file.read_bytes())] = file.stem
    return edges


def _signed(subject: _Party, issuer: _Party, days: float, *extensions: x509.ExtensionType) -> str:
    now = datetime.now(UTC)
    names = [x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]) for name, _ in (issuer, subject)]
    builder = x509.CertificateBuilder(
        names[0],
        names[1],
        subject[1].public_key(),
        x509.random_serial_number(),
        now - _CLOCK_SKEW,
        now + timedelta(days),
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
    return builder.sign(issuer[1], hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()


def write_credentials(folder: Path, credentials: Credentials) -> None:
    """Writes them to a new folder, which only its owner can read."""
    folder.mkdir(mode=0o700, parents=True)
    for part, name in _FILES.items():
        disk.write(folder / name, getattr(credentials, part).encode(), private=True)


def loopback_certs(site: str) -> Path:
    """Returns the folder of a site's default certificates for loopback. They are made once for each user."""
    both = platformdirs.user_config_path("horseshoe") / "loopback-certs"
    with disk.writing(both, "Set link.certs.", UserError):
        both.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(both.with_suffix(".lock")):
            if not both.exists():
                staging = Path(tempfile.mkdtemp(dir=both.parent))
                for name, credentials in zip(("edge", "cloud"), issue(days=36500), strict=True):
                    write_credentials(staging / name, credentials)
                staging.rename(both)
    return both / site


def read_credentials(folder: Path, site: str) -> Credentials:
    """Reads and validates a site's credentials. TLS would report their faults obscurely, or only to the other site."""
    remedy = f"It must be the {site}'s folder from `horseshoe certs`, or hold your own {', '.join(_FILES.values())}."
    try:
        found = Credentials(**{part: (folder / name).read_text() for part, name in _FILES.items()})
        chain = found.chain
        authorities = x509.load_pem_x509_certificates(found.authority.encode())
        key = _private_key(found.key, folder)
        if key.public_key() != chain[0].public_key():
            raise ValueError("the key is not that of the first certificate")
        # With a user's certificates and an added edge's, authority.pem may be for the other site alone.
        has_issuer = found.is_for_a_role and chain[0].issuer != chain[0].subject
        for issued, issuer in itertools.pairwise([*chain, authorities[0]] if has_issuer else chain):
            issued.verify_directly_issued_by(issuer)
    except (OSError, ValueError, TypeError, InvalidSignature) as error:
        raise UserError(
            f"link.certs={folder} cannot be used: {str(error).rstrip('.') or 'its files are mixed up'}. {remedy}"
        ) from None
    usages = [each.value for each in chain[0].extensions if isinstance(each.value, x509.ExtendedKeyUsage)]
    if usages and _USAGES[site] not in usages[0]:
        needed = "clientAuth" if site == "edge" else "serverAuth"
        raise UserError(f"link.certs={folder} is for another role: its certificate lacks {needed}. {remedy}")
    for each in chain:
        if not each.not_valid_before_utc <= datetime.now(UTC) <= each.not_valid_after_utc:
            raise UserError(
                f"link.certs={folder} has expired or is not valid yet: {each.subject.rfc4514_string()} runs from "
                f"{each.not_valid_before_utc:%F %R} to {each.not_valid_after_utc:%F %R} UTC. {_renewal(found)}"
            )
    return replace(found, key=_plain_pem(key))


def warn_of_expiry(credentials: Credentials, folder: str | None) -> None:
    """Warns if a certificate expires within two weeks. Of several authorities, the one that lasts longest counts."""
    authorities = x509.load_pem_x509_certificates(credentials.authority.encode())
    lasting = max(authorities, key=lambda each: each.not_valid_after_utc)
    first = min([*credentials.chain, lasting], key=lambda each: each.not_valid_after_utc)
    if first.not_valid_after_utc - datetime.now(UTC) <= _WARNING_PERIOD:
        print_warning(
            f"In link.certs={folder}, {first.subject.rfc4514_string()} expires at {first.not_valid_after_utc:%F %R} "
            f"UTC. After that, the sites cannot reconnect. {_renewal(credentials)}"
        )


def _renewal(credentials: Credentials) -> str:
    return "Make new ones for both sites with `horseshoe certs`." if credentials.is_for_a_role else "Have it renewed."


def _private_key(pem: str, folder: Path) -> PrivateKeyTypes:
    try:
        return serialization.load_pem_private_key(pem.encode(), None)
    except TypeError:  # It is encrypted.
        pass
    try:
        return serialization.load_pem_private_key(pem.encode(), os.environb.get(_PASSWORD.encode()))
    except (TypeError, ValueError):
        raise UserError(f"The key in link.certs={folder} is encrypted, and {_PASSWORD} is not its password.") from None


def _plain_pem(key: PrivateKeyTypes) -> str:
    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(*encoding).decode()

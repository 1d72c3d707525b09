"""Certificates for mutual TLS. They name a role and not a host, so they work through NAT and tunnels."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from framework.errors import UserError

EDGE_NAME, CLOUD_NAME = "edge.horseshoe.invalid", "cloud.horseshoe.invalid"
_FILES = {"authority": "authority.pem", "certificate": "certificate.pem", "key": "key.pem"}
_CLOCK_SKEW = timedelta(hours=1)


@dataclass(frozen=True)
class Credentials:
    """One site's certificate authority, certificate and private key, as PEM."""

    authority: str
    certificate: str
    key: str


def issue(days: float) -> tuple[Credentials, Credentials]:
    """Issues the edge's and the cloud's credentials. The authority's key is discarded, so no third can be made."""
    authority_key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)

    def sign(name: str, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> str:
        issuer, subject = (x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, n)]) for n in ("Horseshoe", name))
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - _CLOCK_SKEW, now + timedelta(days)
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()

    authority = sign("Horseshoe", authority_key, x509.BasicConstraints(ca=True, path_length=0))

    def for_role(name: str, usage: x509.ObjectIdentifier) -> Credentials:
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = sign(name, key, x509.SubjectAlternativeName([x509.DNSName(name)]), x509.ExtendedKeyUsage([usage]))
        encoding = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return Credentials(authority, certificate, key.private_bytes(*encoding).decode())

    return for_role(EDGE_NAME, ExtendedKeyUsageOID.CLIENT_AUTH), for_role(CLOUD_NAME, ExtendedKeyUsageOID.SERVER_AUTH)


def write_credentials(folder: Path, credentials: Credentials) -> None:
    folder.mkdir(mode=0o700, parents=True)
    for field, name in _FILES.items():
        with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:  # noqa: PTH123
            file.write(getattr(credentials, field))


def read_credentials(folder: Path, site: str) -> Credentials:
    """Reads and validates a site's credentials. TLS would report their faults obscurely, or only to the other site."""
    remedy = f"It must be the {site}'s folder from `horseshoe certs`."
    try:
        found = Credentials(**{field: (folder / name).read_text() for field, name in _FILES.items()})
        own, authority = (x509.load_pem_x509_certificate(pem.encode()) for pem in (found.certificate, found.authority))
        own.verify_directly_issued_by(authority)
        if serialization.load_pem_private_key(found.key.encode(), None).public_key() != own.public_key():
            raise ValueError("the key is not the certificate's")
    except (OSError, ValueError, TypeError, InvalidSignature) as error:
        raise UserError(
            f"link.certs={folder} cannot be used: {str(error) or 'its files are mixed up'}. {remedy}"
        ) from None
    if own.subject.rfc4514_string() != f"CN={EDGE_NAME if site == 'edge' else CLOUD_NAME}":
        raise UserError(f"link.certs={folder} is for another role. {remedy}")
    if not own.not_valid_before_utc <= datetime.now(UTC) <= own.not_valid_after_utc:
        raise UserError(
            f"link.certs={folder} has expired or is not valid yet: it runs from {own.not_valid_before_utc:%F %R} to "
            f"{own.not_valid_after_utc:%F %R} UTC. Make new ones for both sites with `horseshoe certs`."
        )
    return found

"""Certificates for mutual TLS. They name a role and not a host, so they hold through NAT and tunnels."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

EDGE_NAME, CLOUD_NAME = "edge.horseshoe.invalid", "cloud.horseshoe.invalid"
_CLOCK_SKEW = timedelta(hours=1)


@dataclass(frozen=True)
class Credentials:
    """One site's, as PEM."""

    authority: str
    certificate: str
    key: str


def issue(days: float) -> tuple[Credentials, Credentials]:
    """For an edge and a cloud. The authority's key is thrown away, so no third certificate can ever join them."""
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

"""Gives the launchers of a job one key, through a store that anyone on the network may read."""

import base64
import hashlib

from cryptography.fernet import Fernet
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey


class KeyPair:
    """One launcher's side of a Diffie-Hellman exchange."""

    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw().hex()

    def cipher_with(self, other_public: str) -> Fernet:
        shared = self._private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(other_public)))
        return Fernet(base64.urlsafe_b64encode(hashlib.sha256(shared).digest()))

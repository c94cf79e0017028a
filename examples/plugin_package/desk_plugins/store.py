import hmac
import os
from pathlib import Path
from typing import Annotated

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import Field

from openagents import registry, session_store
from openagents.journal import Encrypting, StoreWrapper

NONCE_BYTES = 12


@session_store(name="encrypted_sqlite")
class EncryptedSQLite(Encrypting, StoreWrapper):
    """Keep sessions in a SQLite file, with their conversations encrypted.

    Args:
        path: The file.
        key: 64 bytes in hexadecimal: half for the cipher, and half for digests.
    """

    def __init__(self, path: Path, key: Annotated[str, Field(pattern="^[0-9a-fA-F]{128}$")]) -> None:
        super().__init__(registry.get("session_store", "sqlite").target(path))
        secret = bytes.fromhex(key)
        self.cipher = AESGCM(secret[:32])
        self.digest_key = secret[32:]

    def encrypt(self, plain: bytes) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self.cipher.encrypt(nonce, plain, None)

    def decrypt(self, encrypted: bytes) -> bytes:
        return self.cipher.decrypt(encrypted[:NONCE_BYTES], encrypted[NONCE_BYTES:], None)

    def digest(self, plain: bytes) -> bytes:
        return hmac.digest(self.digest_key, plain, "sha256")

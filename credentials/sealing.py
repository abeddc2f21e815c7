"""Encrypting a credential with AES-256-GCM, bound to its account, user and name.

A sealed value is its key's 8-byte id, a 12-byte nonce and the ciphertext of a JSON object.
"""

import json
import os
from dataclasses import asdict, dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from ..contracts.errors import SetupError
from ..contracts.settings import Settings
from ..db.queries.credentials import Slot

KEY_ID_BYTES = 8
_NONCE_BYTES = 12
_SHORTEST_KEY = 32


@dataclass(frozen=True, slots=True, repr=False)
class Contents:
    # The secret, or the access token.
    value: str
    refresh_token: str = ""
    client_id: str = ""
    client_secret: str = ""


class Unreadable(Exception):
    """The message is for the operator."""


class SecretKeys:
    def __init__(self, settings: Settings) -> None:
        listed = settings.require("secret_keys") if settings.secret_keys else ""
        # By id, newest first.
        self._ciphers: dict[bytes, AESGCM] = {}
        for key in listed.replace(",", " ").split():
            if len(key) < _SHORTEST_KEY:
                raise SetupError(
                    f"each key in TURNGATE_SECRET_KEYS needs {_SHORTEST_KEY} characters or more; "
                    "make one with `openssl rand -hex 32`"
                )
            kdf = HKDF(SHA256(), KEY_ID_BYTES + 32, salt=None, info=b"turngate credentials")
            derived = kdf.derive(key.encode())
            self._ciphers[derived[:KEY_ID_BYTES]] = AESGCM(derived[KEY_ID_BYTES:])
        self.ids = list(self._ciphers)

    def seal(self, slot: Slot, contents: Contents) -> bytes:
        key_id, nonce = self.ids[0], os.urandom(_NONCE_BYTES)
        plain = json.dumps(asdict(contents)).encode()
        return key_id + nonce + self._ciphers[key_id].encrypt(nonce, plain, slot.label.encode())

    def open(self, slot: Slot, sealed: bytes) -> Contents:
        key_id, rest = sealed[:KEY_ID_BYTES], sealed[KEY_ID_BYTES:]
        if key_id not in self._ciphers:
            raise Unreadable("its key is not in TURNGATE_SECRET_KEYS")
        nonce, ciphertext = rest[:_NONCE_BYTES], rest[_NONCE_BYTES:]
        try:
            plain = self._ciphers[key_id].decrypt(nonce, ciphertext, slot.label.encode())
        except (InvalidTag, ValueError):
            raise Unreadable("it has been altered, or copied from another row") from None
        return Contents(**json.loads(plain))

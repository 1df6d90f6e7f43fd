"""Encrypts the secrets that the ledger's log must hold, with a key that is kept apart from the log and its backups."""

import base64
import hashlib
import os
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

from cluster.common import files
from cluster.common.ids import new_secret

SEALING_KEY_VARIABLE = "SLOTBOOK_SEALING_KEY"


class Sealer:
    """Takes its key from the environment, or else from a file that it makes when it first needs one."""

    def __init__(self, key_file: Path) -> None:
        self.key_file = key_file

    @property
    def uses_file(self) -> bool:
        return not os.environ.get(SEALING_KEY_VARIABLE, "").strip()

    def seal(self, secret: str) -> str:
        if self.uses_file and not self.key_file.exists():
            files.create(self.key_file, f"{new_secret()}\n".encode())
        return self._cipher().encrypt(secret.encode()).decode()

    def open(self, sealed: str) -> str | None:
        """Returns None if the key is missing, or is not the one that sealed the secret."""
        with suppress(OSError, InvalidToken):
            return self._cipher().decrypt(sealed).decode()
        return None

    def _cipher(self) -> Fernet:
        key = self.key_file.read_text("utf-8-sig", "replace") if self.uses_file else os.environ[SEALING_KEY_VARIABLE]
        return Fernet(base64.urlsafe_b64encode(hashlib.sha256(os.fsencode(key.strip())).digest()))

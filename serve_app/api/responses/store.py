"""Stores background runs' requests and results, in a folder or a bucket beside the log.

A run is two files, each written once: ID.OWNER.request, and then ID.OWNER.result. The id holds its time, a random
part, a digest each of its key and of that key's parent, and the end of its gateway's id. So no file is read to learn
whose it is. A file, in format 2, begins with a line that holds the SHA-256 of the rest.
"""

import hashlib
import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Refusal, Unavailable, explain
from cluster.ledger import migrations
from cluster.ledger.stores import Store
from cluster.protocol.callers import Caller, sha256
from serve_app.common.bodies import dump

logger = logging.getLogger(__name__)

DAMAGED = "run_damaged"

_ID = re.compile(r"resp_([0-9a-f]{10})[0-9a-f]{16}([0-9a-f]{16})?[0-9a-f]{8}")
_FORMAT = 2
_GATEWAY_DIGITS = 8


def run_lost() -> Unavailable:
    message = "Slotbook restarted, or could not store the result. Nothing was charged; send the request again."
    return Unavailable("run_lost", message)


def store_failed(error: OSError) -> Unavailable:
    """Logs the cause for the operator, and returns the refusal for the tenant."""
    logger.error("The store of background runs failed. %s", explain(error))
    return Unavailable("run_store_unavailable", "Background runs cannot be stored or read now. Try again later.")


class RunKey(NamedTuple):
    """Identifies a stored run. It includes the tenant, so no tenant can name another's run."""

    id: str
    owner: str
    """A digest of the tenant's name, since a file system might confuse two names that differ only in case."""

    @classmethod
    def of(cls, response_id: str, tenant: str) -> "RunKey":
        return cls(response_id, sha256(tenant)[:16])

    @property
    def created_at(self) -> int:
        """The Unix time in the id. It is 0 if the id is none of Slotbook's, which therefore counts as expired."""
        return int(found[1], 16) if (found := _ID.fullmatch(self.id)) else 0

    def is_open_to(self, caller: Caller) -> bool:
        """A restricted key may use only its own runs and its keys'. An id without digests is the whole tenant's."""
        digests = found[2] if (found := _ID.fullmatch(self.id)) else None
        return not (digests and caller.is_restricted) or _digest(caller) in (digests[:8], digests[8:])

    def was_begun_by(self, gateway: str) -> bool:
        return self.id.endswith(gateway[-_GATEWAY_DIGITS:])

    def file(self, kind: str) -> str:
        return f"{self.id}.{self.owner}.{kind}"


def new_response_id(created_at: int, caller: Caller, gateway: str) -> str:
    digests = _digest(caller) + _digest(caller.parent or caller)
    return f"resp_{created_at:010x}{secrets.token_hex(8)}{digests}{gateway[-_GATEWAY_DIGITS:]}"


def _digest(caller: Caller) -> str:
    return sha256(caller.key)[:8]


class RunStore:
    """Reads and writes the files of background runs. Every method blocks."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._staged: set[str] = set()
        """The half-written files that the last listing found."""

    def accept(self, key: RunKey, request: bytes, response: Json) -> None:
        """Stores a run before it begins, with its Response as that then stands."""
        content = {"format": _FORMAT, "request": request, "response": response}
        self._create(key.file("request"), dump(content))

    def accepted(self, key: RunKey) -> Json | None:
        """Returns the Response that was stored with the request."""
        content = self._read(key.file("request"))
        return orjson.loads(content)["response"] if content else None

    def publish(self, key: RunKey, result: bytes) -> bytes:
        """Stores the result unless the run has one, and returns the result that stands."""
        try:
            self._create(key.file("result"), result)
        except FileExistsError:
            return self.result(key) or b""
        return result

    def result(self, key: RunKey) -> bytes | None:
        return self._read(key.file("result"))

    def delete(self, key: RunKey) -> None:
        for kind in ("request", "result"):  # In the other order, a crash between them would leave a failed run.
            with suppress(FileNotFoundError):
                self._store.delete(key.file(kind))

    def files(self) -> Iterator[tuple[RunKey, int]]:
        """Yields each file's run and size. A file that stays half-written was left by a crash, and is deleted."""
        sizes = self._store.sizes()
        for file in self._staged & sizes.keys():
            self._store.delete(file)
        self._staged = {file for file in sizes if file.endswith(".tmp")} - self._staged
        for file, size in sizes.items():
            if len(parts := file.split(".")) == 3 and _ID.fullmatch(parts[0]):
                yield RunKey(*parts[:2]), size

    def _create(self, file: str, content: bytes) -> None:
        self._store.create(file, b"\n".join([hashlib.sha256(content).hexdigest().encode(), content]))

    def _read(self, file: str) -> bytes | None:
        if (stored := self._store.read(file)) is None:
            return None
        checksum, _, content = stored.partition(b"\n")
        if checksum == hashlib.sha256(content).hexdigest().encode():
            return content
        if migrations.is_run_of_format_1(stored):
            return stored
        logger.error("%s/%s, of a background run, is damaged. It is kept until it expires.", self._store, file)
        message = "This run was damaged on the server's disk, and cannot be read. Send the request again."
        raise Refusal(DAMAGED, message, headers={"x-should-retry": "false"})

"""Stores responses, in a folder or a bucket beside the log.

A response is two files, each written once: ID.OWNER.input and ID.OWNER.result. A background run has a third from its
start, ID.OWNER.request. The id holds its time, a random part, a digest each of its key and of that key's parent, and
the end of its gateway's id. So no file is read to learn whose it is. Since format 2, a file begins with a line that
holds the SHA-256 of the rest. Before format 3 there was no .input, and the input was in .request.
"""

import hashlib
import logging
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Forbidden, Refusal, Unavailable, explain
from cluster.ledger import migrations
from cluster.ledger.stores import Store
from cluster.protocol.callers import Caller, sha256
from serve_app.api.responses.translation import input_items
from serve_app.common.bodies import dump
from serve_app.pipeline.authorise import require_tenant

logger = logging.getLogger(__name__)

DAMAGED = "run_damaged"

_ID = re.compile(r"resp_([0-9a-f]{10})[0-9a-f]{16}([0-9a-f]{16})?[0-9a-f]{8}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{50}|[0-9a-f]{34})[0-9]+")
_FORMAT = 3
_GATEWAY_DIGITS = 8


def run_lost() -> Unavailable:
    message = "Slotbook restarted, or could not store the result. Nothing was charged; send the request again."
    return Unavailable("run_lost", message)


def store_failed(error: OSError) -> Unavailable:
    """Logs the cause for the operator, and returns the refusal for the tenant."""
    logger.error("The store of responses failed. %s", explain(error))
    return Unavailable("run_store_unavailable", "Responses cannot be stored or read now. Try again later.")


class RunKey(NamedTuple):
    """Identifies a stored run. It includes the tenant, so no tenant can name another's run."""

    id: str
    owner: str
    """A digest of the tenant's name, since a file system might confuse two names that differ only in case."""

    @classmethod
    def of(cls, response_id: str, tenant: str) -> "RunKey":
        return cls(response_id, sha256(tenant)[:16])

    @classmethod
    def for_caller(cls, response_id: str, caller: Caller) -> "RunKey":
        """A restricted key may use only its own runs and its keys'. An id without digests is the whole tenant's."""
        key = cls.of(response_id, require_tenant(caller))
        if (
            caller.is_restricted
            and key._digests
            and _digest(caller.acts_as) not in (key._digests[:8], key._digests[8:])
        ):
            raise Forbidden("wrong_key", "This key can use only the responses that it, or a key that it made, began.")
        return key

    @property
    def created_at(self) -> int:
        """The Unix time in the id. It is 0 if the id is none of Slotbook's, which therefore counts as expired."""
        return int(found[1], 16) if (found := _ID.fullmatch(self.id)) else 0

    @property
    def api_key(self) -> str:
        """A digest of the key that began the run."""
        return self._digests[:8]

    @property
    def _digests(self) -> str:
        return found[2] or "" if (found := _ID.fullmatch(self.id)) else ""

    def was_begun_by(self, gateway: str) -> bool:
        return self.id.endswith(gateway[-_GATEWAY_DIGITS:])

    def file(self, kind: str) -> str:
        return f"{self.id}.{self.owner}.{kind}"


class StoredFile(NamedTuple):
    key: RunKey
    size: int
    kind: str


class TurnSegment(NamedTuple):
    """Some consecutive turns of a conversation, which are stored as the input of the last one's response."""

    response_id: str
    turns: int


def join_input(segments: Sequence[TurnSegment], items: list[Json]) -> bytes:
    """Returns the content of an .input file: a line with the conversation's segments, and the last one's items."""
    return b"\n".join([orjson.dumps([list(segment) for segment in segments]), orjson.dumps(items)])


def split_input(content: bytes) -> tuple[list[TurnSegment], bytes]:
    segments, _, items = content.partition(b"\n")
    return [TurnSegment(*segment) for segment in orjson.loads(segments)], items


def response_of_item(item_id: str) -> str:
    """Returns the id of the response whose output has this item, or "" if the item is none of Slotbook's."""
    return f"resp_{found[1]}" if (found := _ITEM_ID.fullmatch(item_id)) else ""


def new_response_id(created_at: int, caller: Caller, gateway: str) -> str:
    digests = _digest(caller.key) + _digest((caller.parent or caller).key)
    return f"resp_{created_at:010x}{secrets.token_hex(8)}{digests}{gateway[-_GATEWAY_DIGITS:]}"


def _digest(key_id: str) -> str:
    return sha256(key_id)[:8]


class RunStore:
    """Reads and writes the files of responses. Every method blocks."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._staged: set[str] = set()
        """The half-written files that the last listing found."""

    def accept(self, key: RunKey, given: bytes, response: Json) -> None:
        """Stores a background run before it begins, with its input and its Response as that then stands."""
        self._create(key.file("request"), dump({"format": _FORMAT, "response": response}))
        self.keep_input(key, given)

    def accepted(self, key: RunKey) -> Json | None:
        """Returns the Response that was stored with the request."""
        content = self._read(key.file("request"))
        return orjson.loads(content)["response"] if content else None

    def keep_input(self, key: RunKey, given: bytes) -> None:
        self._create(key.file("input"), given)

    def input(self, key: RunKey) -> bytes | None:
        """Returns what `join_input` made."""
        if given := self._read(key.file("input")):
            return given
        request = orjson.loads(self._read(key.file("request")) or b"{}").get("request")
        return join_input([TurnSegment(key.id, 1)], input_items(request.get("input"))) if request else None

    def publish(self, key: RunKey, result: bytes) -> bytes:
        """Stores the result unless the run has one, and returns the result that stands."""
        try:
            self._create(key.file("result"), result)
        except FileExistsError:
            return self.result(key) or b""
        return result

    def result(self, key: RunKey) -> bytes | None:
        return self._read(key.file("result"))

    def output(self, key: RunKey) -> bytes | None:
        """Returns the result's output, which is its last field, without log probabilities.

        Those may be tens of megabytes, and parsing holds the GIL. A search will do, as quotes in a string are escaped.
        """
        if not (result := self.result(key)):
            return None
        first, *rest = result.rpartition(b',"output":')[2].removesuffix(b"}").split(b'"logprobs":')
        return b"".join([first, *(part[part.index(b'"annotations":') :] for part in rest)])

    def delete(self, key: RunKey) -> None:
        for kind in ("input", "request", "result"):  # If the result went first, a crash would leave a failed run.
            with suppress(FileNotFoundError):
                self._store.delete(key.file(kind))

    def files(self) -> Iterator[StoredFile]:
        """Yields the files of all responses. A file that stays half-written was left by a crash, and is deleted."""
        sizes = self._store.sizes()
        for file in self._staged & sizes.keys():
            self._store.delete(file)
        self._staged = {file for file in sizes if file.endswith(".tmp")} - self._staged
        for file, size in sizes.items():
            if len(parts := file.split(".")) == 3 and _ID.fullmatch(parts[0]):
                yield StoredFile(RunKey(*parts[:2]), size, parts[2])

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
        logger.error("%s/%s, of a response, is damaged. It is kept until it expires.", self._store, file)
        message = "This run was damaged on the server's disk, and cannot be read. Send the request again."
        raise Refusal(DAMAGED, message, headers={"x-should-retry": "false"})

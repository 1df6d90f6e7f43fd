"""Stores the contents of files and the results of batches, in a folder or a bucket beside the log.

Each id has a folder, in which everything is written once, and begins with a line that holds the SHA-256 of the rest:

    FILE/0, FILE/1, ...   an uploaded file's own bytes, cut at the ends of lines
    FILE/index            an `IndexEntry` for each of its requests, one on a line
    FILE/outline          its `FileOutline`
    BATCH/0, BATCH/1, ... a `ResultPart` each. Whoever creates one first has decided its requests' results
    OUTPUT/HASH           the lines that one part adds to the output file, and likewise for the error file

The ledger knows an id before anything is stored under it, so a folder that it does not know can be removed.
"""

import asyncio
import hashlib
import logging
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, TypeVar

import orjson
from pydantic import Field

from cluster.common.errors import Refusal, Unavailable, explain
from cluster.common.event_loop import in_slices
from cluster.ledger.stores import Store
from cluster.protocol.batches import BatchTerms, BatchTotals, LineProblem
from cluster.protocol.records import Stored, UsageRecord

logger = logging.getLogger(__name__)
T = TypeVar("T")

DAMAGED = "file_damaged"

_THREADS = 32
_CHECKSUM_BYTES = 65


def store_failed(error: OSError) -> Unavailable:
    """Logs the cause for the operator, and returns the refusal for the tenant."""
    logger.error("The store of files failed. %s", explain(error))
    return Unavailable("file_store_unavailable", "Files cannot be stored or read now. Try again later.")


class IndexEntry(NamedTuple):
    """Says where one request of an uploaded file is. A request's number is its place in the index, from 0."""

    custom_id: str
    line: int
    part: int
    start: int
    size: int
    crc32: int
    prefix: str
    """Hashes of ever longer beginnings of the prompt. Sorting by it puts prompts with a common prefix together."""


class FileOutline(Stored):
    """What an upload found in a file, from which a batch is accepted or refused without reading the file again."""

    requests: int
    model: str
    model_line: int | None
    """The first request is on this line."""
    lines_by_url: dict[str, list[int]]
    """Each endpoint in the file has the first few lines that name it."""
    problems: tuple[LineProblem, ...]


class ResultPart(Stored):
    """Some of a batch's results, with the usage that is to be billed for them."""

    answered: tuple[int, ...]
    """The numbers of the requests that this part gives an answer or an error."""
    totals: BatchTotals
    runs: tuple[UsageRecord, ...] = ()
    lines: dict[str, str] = Field(default={})
    """Maps the output file and the error file to the hash of the lines that this part adds to it, if it adds any."""


class FileStore:
    """The store has threads of its own, since a bucket that hangs would otherwise starve the usage journal.

    Its methods raise `Unavailable` if the store fails, and a refusal with the code `file_damaged` if its content does.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._threads = ThreadPoolExecutor(_THREADS, "files")

    # Uploaded files

    async def write_input(self, file: str, part: int, content: bytes) -> None:
        await self._call(self._create, f"{file}/{part}", content)

    async def write_index(self, file: str, index: bytes, outline: FileOutline) -> None:
        await self._call(self._create, f"{file}/index", index)
        await self._call(self._create, f"{file}/outline", outline.model_dump_json().encode())

    async def input(self, file: str, part: int) -> bytes:
        return await self._call(self._require, f"{file}/{part}")

    async def outline(self, file: str) -> FileOutline:
        return FileOutline.model_validate_json(await self._call(self._require, f"{file}/outline"))

    async def encoded_index(self, file: str) -> bytes:
        return await self._call(self._require, f"{file}/index")

    async def index(self, file: str) -> list[IndexEntry]:
        lines = (await self.encoded_index(file)).splitlines()
        return [IndexEntry(*orjson.loads(line)) async for line in in_slices(lines)]

    async def request(self, file: str, entry: IndexEntry) -> bytes:
        """Returns a request's line: a JSON object, whose `body` is an object that names the batch's model."""
        name = f"{file}/{entry.part}"
        line = await self._call(self._store.read_range, name, _CHECKSUM_BYTES + entry.start, entry.size)
        if line is None or zlib.crc32(line) != entry.crc32:
            raise self._damaged(name)
        return line

    # Results

    async def write_part(
        self, terms: BatchTerms, number: int, part: ResultPart, output: Sequence[bytes], errors: Sequence[bytes]
    ) -> ResultPart | None:
        """Stores a part with its lines, each of which ends in a newline, and returns it with their counts filled in.

        It returns None if the number has another part. Writing the same one again, after a failure, is safe.
        """
        return await self._call(self._write_part, terms, number, part, output, errors)

    async def part(self, batch: str, number: int) -> ResultPart | None:
        content = await self._call(self._read, f"{batch}/{number}")
        return ResultPart.model_validate_json(content) if content else None

    async def recorded_part(self, batch: str, number: int) -> ResultPart:
        return ResultPart.model_validate_json(await self._call(self._require, f"{batch}/{number}"))

    async def results(self, batch: str, file: str, number: int) -> bytes:
        """Returns the lines that a recorded part adds to the batch's output or error file."""
        lines = orjson.loads(await self._call(self._require, f"{batch}/{number}"))["lines"].get(file)
        return await self._call(self._require, f"{file}/{lines}") if lines else b""

    # Everything

    async def ids(self) -> list[str]:
        return await self._call(self._store.folders)

    async def remove(self, name: str) -> None:
        await self._call(self._store.delete_folder, name)

    async def _call(self, method: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.wrap_future(self._threads.submit(method, *arguments))
        except OSError as error:
            raise store_failed(error) from None

    def _write_part(
        self, terms: BatchTerms, number: int, part: ResultPart, output: Sequence[bytes], errors: Sequence[bytes]
    ) -> ResultPart | None:
        added = {terms.output_file: b"".join(output), terms.error_file: b"".join(errors)}
        lines = {file: hashlib.sha256(content).hexdigest()[:32] for file, content in added.items() if content}
        for file, name in lines.items():
            with suppress(FileExistsError):
                self._create(f"{file}/{name}", added[file])
        sizes = {"output_bytes": len(added[terms.output_file]), "error_bytes": len(added[terms.error_file])}
        totals = part.totals.model_copy(update={"completed": len(output), "failed": len(errors), **sizes})
        part = part.model_copy(update={"totals": totals, "lines": lines})
        try:
            self._create(name := f"{terms.id}/{number}", content := part.model_dump_json().encode())
        except FileExistsError:
            return part if self._read(name) == content else None
        return part

    def _create(self, name: str, content: bytes) -> None:
        self._store.create(name, b"\n".join([hashlib.sha256(content).hexdigest().encode(), content]))

    def _read(self, name: str) -> bytes | None:
        if (stored := self._store.read(name)) is None:
            return None
        checksum, _, content = stored.partition(b"\n")
        if checksum != hashlib.sha256(content).hexdigest().encode():
            raise self._damaged(name)
        return content

    def _require(self, name: str) -> bytes:
        if (content := self._read(name)) is None:
            raise self._damaged(name)
        return content

    def _damaged(self, name: str) -> Refusal:
        logger.error("%s/%s, of a file or a batch, is damaged or missing.", self._store, name)
        message = "This file was damaged on the server's disk, and cannot be read."
        return Refusal(DAMAGED, message, headers={"x-should-retry": "false"})

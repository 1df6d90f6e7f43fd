"""Moves files into the store and out of it, a part at a time, and removes those that the ledger no longer keeps.

An upload goes to a nameless file on this node first. Serve may read a request's body as fast as it comes, into a queue
with no bound, so a gateway that read only as fast as it can check and store would hold the rest in memory.
"""

import asyncio
import io
from collections import defaultdict
from collections.abc import AsyncIterable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from tempfile import TemporaryFile
from typing import IO

from anyio import CapacityLimiter, to_process

from cluster.common.errors import Refusal, TooLarge
from cluster.common.units import MIB
from cluster.control.batches.files import LARGEST_FILE, over_quota
from cluster.control.batches.records import File, FileUploaded
from cluster.control.batches.service import FileService, new_ordered_id
from cluster.control.batches.views import FileView
from cluster.protocol.callers import Caller
from serve_app.api.batches.form import FORM_BYTES, read_form
from serve_app.api.batches.lines import MOST_PROBLEMS, check_part, wrong_format
from serve_app.api.batches.outline import OutlineBuilder
from serve_app.api.batches.store import FileStore, store_failed
from serve_app.gateway.gateway import Gateway

_PART_BYTES = MIB // 2
_LINE_MARKS = 8
"""A line's byte order mark and its end take fewer bytes than this."""
_PARTS_AT_ONCE = 4
_DOWNLOADS_PER_TENANT = 8
_SWEEP_EVERY_S = 60


class Files:
    def __init__(self, gateway: Gateway, store: FileStore) -> None:
        self.download_turns = defaultdict[str | None, asyncio.Semaphore](
            partial(asyncio.Semaphore, _DOWNLOADS_PER_TENANT)
        )
        self._gateway = gateway
        self._store = store
        self._worker = CapacityLimiter(1)
        self._upload_turns = defaultdict[str | None, asyncio.Lock](asyncio.Lock)
        """A tenant has one file checked and stored at a time, which bounds its memory and its share of the worker."""
        gateway.run_housekeeping(self._sweep_when_due)

    async def upload(self, caller: Caller, content_type: str, size: int | None, body: AsyncIterable[bytes]) -> FileView:
        """Stores the file in a form of `size` bytes, if that is known. An upload that fails leaves nothing behind."""
        sizes = range(0, LARGEST_FILE) if size is None else range(max(0, size - FORM_BYTES), min(size, LARGEST_FILE))
        if sizes.start > LARGEST_FILE:
            raise _too_large()
        file_id = new_ordered_id("file-", self._gateway.clock())
        most_bytes = await self._ledger.begin_upload(caller, file_id, sizes)
        try:
            uploaded = await self._receive(caller, file_id, most_bytes, content_type, body)
            return await self._ledger.finish_upload(caller, uploaded)
        except BaseException:
            await asyncio.shield(self._abandon(caller, file_id))
            raise

    async def read(self, file: File, first: int) -> tuple[bytes, int | None]:
        """Returns the content of a few parts, and the number of the next part if there is one."""
        read = partial(self._store.results, file.batch, file.id) if file.batch else partial(self._store.input, file.id)
        end = min(first + _PARTS_AT_ONCE, file.parts)
        return b"".join(await asyncio.gather(*map(read, range(first, end)))), end if end < file.parts else None

    async def delete(self, caller: Caller, file_id: str) -> None:
        if await self._ledger.delete(caller, file_id):
            with suppress(Refusal):  # The sweep tries again.
                await self._store.remove(file_id)

    async def sweep(self) -> None:
        """Removes what has expired, and what a crash left behind."""
        for name in await self._ledger.unwanted(await self._store.ids()):
            await self._store.remove(name)

    def keep_for(self, seconds: int | None) -> timedelta:
        """Returns how long a file is kept whose tenant asked for this."""
        longest = self._gateway.snapshot.config.keep_files_for
        return min(longest, timedelta(seconds=seconds)) if seconds else longest

    @property
    def _ledger(self) -> FileService:
        return self._gateway.ledger.services.files

    async def _receive(
        self, caller: Caller, file_id: str, most_bytes: int, content_type: str, body: AsyncIterable[bytes]
    ) -> FileUploaded:
        def write(data: bytes) -> None:
            if (size := spool.tell() + len(data)) > LARGEST_FILE:
                raise _too_large()
            if size > most_bytes:
                raise over_quota(f"The tenant's quota for files has only {most_bytes} bytes left.")
            spool.write(data)

        try:
            (folder := self._gateway.paths.cache).mkdir(parents=True, exist_ok=True)  # /tmp may be in memory.
            with TemporaryFile(dir=folder) as spool:
                form, size = await read_form(content_type, body, write), spool.tell()
                async with self._upload_turns[caller.tenant]:
                    parts = await self._check_and_store(file_id, spool)
        except OSError as error:
            raise store_failed(error) from None
        expires_at = self._gateway.clock() + self.keep_for(form.seconds)
        return FileUploaded(file=file_id, filename=form.file, size=size, parts=parts, expires_at=expires_at)

    async def _check_and_store(self, file_id: str, spool: IO[bytes]) -> int:
        """Returns the number of parts. A file with bad lines is stored too, as it is the batch that reports them."""
        spool.seek(0)
        text = io.TextIOWrapper(spool, "latin-1", newline="")  # It finds every kind of line end, and changes no byte.
        longest, builder = self._gateway.snapshot.config.max_body, OutlineBuilder()
        part, is_mid_line, is_checking = 0, False, True

        def read_part() -> bytes:
            return (text.read(_PART_BYTES) + text.readline(longest + _LINE_MARKS)).encode("latin-1")

        while content := await asyncio.to_thread(read_part):
            if not part and (problem := wrong_format(content)):
                builder.problems, is_checking = [problem], False
            if is_checking and len(builder.problems) < MOST_PROBLEMS:
                check = partial(check_part, content, part, builder.next_line, longest, is_mid_line)
                await builder.add(await to_process.run_sync(check, limiter=self._worker))
            await self._store.write_input(file_id, part, content)
            part, is_mid_line = part + 1, not content.endswith((b"\n", b"\r"))
        await self._store.write_index(file_id, bytes(builder.index), builder.outline())
        return part

    async def _abandon(self, caller: Caller, file_id: str) -> None:
        with suppress(Refusal):  # The upload's part of the quota then runs out in time, and the sweep does the rest.
            await self._ledger.abandon_upload(caller, file_id)
            await self._store.remove(file_id)

    async def _sweep_when_due(self) -> None:
        await asyncio.sleep(_SWEEP_EVERY_S)
        directory = self._gateway.directory
        if (
            directory.here == directory.ledger_node
            and not directory.is_retired
            and not self._gateway.snapshot.read_only
        ):
            await self.sweep()


def _too_large() -> TooLarge:
    return TooLarge("file_too_large", f"A file may have {LARGEST_FILE} bytes. Split it.", param="file")

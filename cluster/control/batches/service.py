"""The services of files and of batches. The routes call them, and so does the gateway that runs a batch."""

import secrets
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime

from cluster.common.errors import Invalid, Unavailable
from cluster.control.batches import decisions, files, progress
from cluster.control.batches.records import (
    BATCHES,
    FILES,
    PROGRESS,
    Batch,
    BatchCreated,
    File,
    FileDeleted,
    FilesForgotten,
    FileUploaded,
    TenantFiles,
)
from cluster.control.batches.views import BatchView, FileView, batch_view, file_view
from cluster.control.common.service import LEDGER, Service
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.batches import BatchStop, BatchTotals, PublishedBatch
from cluster.protocol.callers import Caller, ChangeContext
from cluster.protocol.records import UsageRecord


def new_ordered_id(prefix: str, now: datetime) -> str:
    """Ids sort by their time, so a list can go on after one that has been deleted meanwhile."""
    return f"{prefix}{int(now.timestamp() * 1e6):014x}{secrets.token_hex(5)}"


def _page(ids: Iterable[str], after: str | None, limit: int, *, newest_first: bool) -> tuple[list[str], bool]:
    """Returns the ids of a page, and whether there are more."""
    rest = (name for name in ids if not after or (name < after if newest_first else name > after))
    ordered = sorted(rest, reverse=newest_first)
    return ordered[:limit], len(ordered) > limit


class FileService(Service):
    async def begin_upload(self, caller: Caller, file_id: str, sizes: range) -> int:
        """Returns how many bytes the file may have."""
        quota = self.context.config.gateway.file_quota
        await self.context.commit(
            caller.key, lambda state, now: files.begin_upload(state, caller, file_id, sizes, quota, now)
        )
        return self.state[FILES][file_id].size

    async def finish_upload(self, caller: Caller, uploaded: FileUploaded) -> FileView:
        await self.context.commit(caller.key, lambda state, now: files.finish_upload(state, uploaded, now))
        return file_view(self.state[FILES][uploaded.file])

    async def abandon_upload(self, caller: Caller, file_id: str) -> None:
        await self.context.commit(
            caller.key, lambda state, now: [FileDeleted(file=file_id)] if file_id in state[FILES] else []
        )

    async def find(self, caller: Caller, file_id: str) -> File:
        return files.find_file(self.state, caller, file_id, self.context.clock())

    async def find_input(self, caller: Caller, file_id: str) -> File:
        if (file := await self.find(caller, file_id)).batch:
            raise Invalid("invalid_value", "That file holds a batch's results, not requests.", param="input_file_id")
        return file

    async def page(
        self, caller: Caller, purpose: str | None, after: str | None, limit: int, *, newest_first: bool
    ) -> tuple[list[FileView], bool]:
        now, kept = self.context.clock(), self.state[TenantFiles].files_of(caller.tenant or "")
        own = (file for file in kept if files.is_available(file, now) and files.is_own(caller, file.owner_keys))
        wanted = (file.id for file in own if purpose in (None, file.purpose))
        ids, has_more = _page(wanted, after, limit, newest_first=newest_first)
        return [file_view(self.state[FILES][name]) for name in ids], has_more

    async def delete(self, caller: Caller, file_id: str) -> bool:
        """Returns whether the file's content may be removed now, which it may unless a batch still reads it."""

        def decide(state: LedgerState, now: datetime) -> Events:
            yield FileDeleted(file=files.find_file(state, caller, file_id, now).id)

        await self.context.commit(caller.key, decide)
        return all(batch.terms.input_file != file_id for batch in self.state[TenantFiles].unfinished.values())

    async def unwanted(self, stored_ids: Collection[str]) -> set[str]:
        """Forgets what has expired, and returns those of these ids whose contents the store need not keep."""
        keep_for = self.context.config.gateway.keep_files_for

        def forget(state: LedgerState, now: datetime) -> Events:
            if ids := files.expired_ids(state, keep_for, now):
                yield FilesForgotten(ids=ids)

        with suppress(Unavailable):  # The log's disk may be full of the very files that are to go.
            await self.context.commit(LEDGER, forget)
        expired = files.expired_ids(self.state, keep_for, self.context.clock())
        return set(stored_ids) - files.known_ids(self.state).difference(expired)


class BatchService(Service):
    async def create(self, origin: ChangeContext, created: BatchCreated) -> BatchView:
        caller, quota = origin.caller, self.context.config.gateway.file_quota
        batch_id = await self.context.change(
            origin, created.terms.id, lambda state, now: decisions.create_batch(state, caller, created, quota, now)
        )
        return await self.get(caller, batch_id)

    async def get(self, caller: Caller, batch_id: str) -> BatchView:
        return self._view(caller, decisions.find_batch(self.state, caller, batch_id))

    async def page(self, caller: Caller, after: str | None, limit: int) -> tuple[list[BatchView], bool]:
        batches = self.state[TenantFiles].batches_of(caller.tenant) if caller.tenant else self.state[BATCHES].values()
        own = (batch.terms.id for batch in batches if files.is_own(caller, batch.owner_keys))
        ids, has_more = _page(own, after, limit, newest_first=True)
        return [self._view(caller, self.state[BATCHES][name]) for name in ids], has_more

    async def cancel(self, origin: ChangeContext, batch_id: str) -> BatchView:
        await self.context.change(
            origin, batch_id, lambda state, now: decisions.cancel_batch(state, origin.caller, batch_id)
        )
        return await self.get(origin.caller, batch_id)

    def published(self) -> dict[str, PublishedBatch]:
        """Returns the batches that have not ended, for the snapshot."""
        unfinished = sorted(self.state[TenantFiles].unfinished.items())
        return {name: PublishedBatch(batch.terms, batch.stop) for name, batch in unfinished}

    def _view(self, caller: Caller, batch: Batch) -> BatchView:
        return batch_view(batch, self.state[PROGRESS][batch.terms.id], is_own_tenant=caller.tenant is not None)

    # The gateways that run a batch call these.

    async def recorded_parts(self, batch_id: str) -> int | None:
        """Returns None if the batch has ended."""
        return self.state[PROGRESS][batch_id].parts if batch_id in self.state[TenantFiles].unfinished else None

    async def record_part(
        self, gateway: str, batch_id: str, number: int, totals: BatchTotals, runs: tuple[UsageRecord, ...] = ()
    ) -> None:
        quota = self.context.config.gateway.file_quota

        def decide(state: LedgerState, now: datetime) -> Events:
            yield from progress.record_part(state, batch_id, number, totals, runs, quota, now)
            yield from progress.end_if_answered(state, batch_id)

        await self.context.commit(gateway, decide)

    async def stop(self, batch_id: str, stop: BatchStop) -> None:
        await self.context.commit(LEDGER, lambda state, now: decisions.stop_batch(state, batch_id, stop))

    async def end(self, batch_id: str, stop: BatchStop) -> None:
        await self.context.commit(LEDGER, lambda state, now: progress.end_early(state, batch_id, stop))

"""These decisions keep each tenant's files within its quota, and let them expire.

A file that a batch still reads outlasts its expiry and its deletion, unseen, and counts toward the quota meanwhile.
"""

from collections.abc import Collection
from datetime import datetime, timedelta

from cluster.common.errors import Conflict, Forbidden, NotFound
from cluster.common.units import MIB
from cluster.control.batches.records import (
    BATCHES,
    FILES,
    PROGRESS,
    File,
    FileUploaded,
    TenantFiles,
    UploadBegun,
)
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.callers import Caller

LARGEST_FILE = 200 * MIB
MOST_FILES = 2000
UPLOAD_WITHIN = timedelta(hours=1)


def is_own(caller: Caller, owner_keys: Collection[str]) -> bool:
    """A restricted key may use only what it, or a key that it made, has stored."""
    return not caller.is_restricted or caller.acts_as in owner_keys


def require_own(caller: Caller, owner_keys: Collection[str], things: str) -> None:
    if not is_own(caller, owner_keys):
        raise Forbidden("wrong_key", f"This key can use only its own {things}, and those of the keys that it made.")


def is_available(file: File, now: datetime) -> bool:
    return file.filename is not None and now < file.expires_at


def find_file(state: LedgerState, caller: Caller, file_id: str, now: datetime) -> File:
    """Files hold prompts and answers, so not even the operator finds a tenant's."""
    file = state[FILES].get(file_id)
    if not file or file.tenant != caller.tenant or not is_available(file, now):
        raise NotFound("file_not_found", f"There is no file with the id {file_id[:40]!r}. It may have expired.")
    require_own(caller, file.owner_keys, "files")
    return file


def _kept_files(state: LedgerState, tenant: str, now: datetime) -> list[File]:
    being_read = {batch.terms.input_file for batch in state[TenantFiles].unfinished_of(tenant)}
    return [file for file in state[TenantFiles].files_of(tenant) if now < file.expires_at or file.id in being_read]


def stored_bytes(state: LedgerState, tenant: str, now: datetime) -> int:
    """Counts a tenant's files, its uploads that are under way, and the results so far of its unfinished batches."""
    so_far = (state[PROGRESS][batch.terms.id].totals for batch in state[TenantFiles].unfinished_of(tenant))
    results = sum(totals.output_bytes + totals.error_bytes for totals in so_far)
    return results + sum(file.size for file in _kept_files(state, tenant, now))


def over_quota(cause: str) -> Conflict:
    return Conflict("file_quota_exceeded", f"{cause} Delete some files, or wait for them to expire.")


def bytes_left(state: LedgerState, tenant: str, quota: int, least: int, now: datetime) -> int:
    """Returns what is left of the quota, and refuses if that is less than `least`, or if there are too many files."""
    if len(_kept_files(state, tenant, now)) >= MOST_FILES:
        raise over_quota(f"A tenant may keep {MOST_FILES} files.")
    if (used := stored_bytes(state, tenant, now)) + max(least, 1) > quota:
        raise over_quota(f"A tenant's files may take {quota} bytes, and those of {tenant} take {used}.")
    return quota - used


def begin_upload(state: LedgerState, caller: Caller, file_id: str, sizes: range, quota: int, now: datetime) -> Events:
    """The file will have from `sizes.start` to `sizes.stop` bytes. This sets aside the latter, or all that is left."""
    assert caller.tenant
    size = min(sizes.stop, bytes_left(state, caller.tenant, quota, sizes.start, now))
    yield UploadBegun(file=file_id, tenant=caller.tenant, key=caller.key, size=size, expires_at=now + UPLOAD_WITHIN)


def finish_upload(state: LedgerState, uploaded: FileUploaded, now: datetime) -> Events:
    if not (file := state[FILES].get(uploaded.file)) or file.expires_at <= now:
        raise Conflict("upload_expired", "The upload took more than an hour. Send the file again.")
    yield uploaded


def expired_ids(state: LedgerState, keep_batches_for: timedelta, now: datetime) -> tuple[str, ...]:
    """A batch is kept at least as long as its results, which cannot be read without it."""
    being_read = {batch.terms.input_file for batch in state[TenantFiles].unfinished.values()}
    files = (file.id for file in state[FILES].values() if file.expires_at <= now and file.id not in being_read)
    batches = (
        batch.terms.id
        for batch in state[BATCHES].values()
        if batch.ended_at and batch.ended_at + max(batch.keep_results_for, keep_batches_for) <= now
    )
    return (*files, *batches)


def known_ids(state: LedgerState) -> set[str]:
    """Returns the ids under which the store may hold something."""
    running = (batch.terms for batch in state[TenantFiles].unfinished.values())
    results = (file for terms in running for file in (terms.output_file, terms.error_file))
    return {*state[FILES], *state[BATCHES], *results}

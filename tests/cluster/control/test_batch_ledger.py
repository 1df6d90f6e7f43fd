"""The ledger's part of files and batches: the quota, expiry, and what ends a batch."""

import asyncio
from datetime import timedelta

import pytest

from cluster.common.errors import Busy, Conflict, NotFound, Refusal, Unauthenticated
from cluster.control.batches import decisions, files
from cluster.control.batches.records import BATCHES, FILES, PROGRESS, BatchCreated, FileUploaded
from cluster.control.batches.service import new_ordered_id
from cluster.control.batches.views import status_of
from cluster.control.keys.records import KEYS
from cluster.control.registry import SCHEMA
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from cluster.protocol.batches import BatchStop, BatchTerms, BatchTotals, LineProblem
from cluster.protocol.callers import Caller, ChangeContext
from tests.cluster.control.webhooks.test_webhooks import Watch
from tests.support.batch_files import CHAT
from tests.support.locations import FIXTURES
from tests.support.world import AS_OPERATOR

DAY = timedelta(days=1)
EXPIRED = BatchStop(status="expired", code="batch_expired", message="Its time is up.")


class Owner:
    """Calls the ledger as a gateway does for one of acme's keys."""

    def __init__(self, w, caller):
        self.w, self.caller = w, caller

    @classmethod
    async def of(cls, w):
        return cls(w, Caller((await w.services.keys.create(AS_OPERATOR, "acme", None)).id, "acme"))

    async def begin(self, size):
        await self.w.services.files.begin_upload(self.caller, file := self._id("file-"), range(size, size))
        return file

    async def finish(self, file, size, keep_for=DAY):
        uploaded = FileUploaded(file=file, filename="f", size=size, parts=1, expires_at=self.w.clock() + keep_for)
        return (await self.w.services.files.finish_upload(self.caller, uploaded)).id

    async def upload(self, size=10):
        return await self.finish(await self.begin(size), size)

    async def batch(self, file=None, **more):
        file, now = file or await self.upload(), self.w.clock()
        terms = {"tenant": "acme", "key": self.caller.key, "endpoint": CHAT, "model": "m", "requests": 2}
        terms = BatchTerms(id=self._id("batch_"), input_file=file, created_at=now, expires_at=now + DAY, **terms)
        created = BatchCreated(terms=terms, keep_results_for=DAY, **more)
        await self.w.services.batches.create(ChangeContext(self.caller), created)
        return terms

    async def answer(self, terms, **totals):
        number = self.w.state[PROGRESS][terms.id].parts
        await self.w.services.batches.record_part("gateway", terms.id, number, BatchTotals(**totals))

    async def view(self, terms):
        return await self.w.services.batches.get(self.caller, terms.id)

    async def listed(self):
        found, _ = await self.w.services.files.page(self.caller, None, None, 100, newest_first=False)
        return [file.id for file in found]

    def _id(self, prefix):
        self.w.clock.advance(microseconds=1)
        return new_ordered_id(prefix, self.w.clock())


async def test_uploads_that_begin_together_never_pass_the_quota_and_a_dead_one_gives_way(world):
    acme = await Owner.of(w := await world(gateway={"file_quota": 100}))
    begun = await asyncio.gather(*(acme.begin(30) for _ in range(10)), return_exceptions=True)
    assert [getattr(one, "code", None) for one in begun] == [None] * 3 + ["file_quota_exceeded"] * 7
    kept = await acme.finish(begun[0], 20)
    assert (await acme.listed(), await w.services.files.unwanted([*begun[:3], "stray"])) == ([kept], {"stray"})

    await w.open(w.boot)
    with pytest.raises(Conflict, match="take 80"):
        await acme.begin(21)
    w.clock.advance(hours=1)
    with pytest.raises(Conflict, match="more than an hour"):
        await acme.finish(begun[1], 30)
    await acme.begin(80)
    assert await w.services.files.unwanted(begun[:3]) == set(begun[1:3])


async def test_a_file_outlasts_its_deletion_while_a_batch_reads_it_and_results_expire_before_their_batch(world):
    acme = await Owner.of(w := await world())
    terms = await acme.batch()
    stored = [terms.input_file, terms.output_file, terms.error_file, terms.id]
    assert await w.services.files.delete(acme.caller, terms.input_file) is False
    with pytest.raises(NotFound):
        await acme.batch(terms.input_file)
    await acme.answer(terms, completed=1, output_bytes=5)
    assert (await w.services.files.unwanted(stored), files.stored_bytes(w.state, "acme", w.clock())) == (set(), 15)

    await acme.answer(terms, completed=1, output_bytes=6)
    view = await acme.view(terms)
    assert (view.status, view.output_file_id, view.error_file_id) == ("completed", terms.output_file, None)
    assert (await acme.listed(), files.stored_bytes(w.state, "acme", w.clock())) == ([terms.output_file], 11)
    assert await w.services.files.unwanted(stored) == {terms.input_file, terms.error_file}

    w.clock.advance(days=1)
    assert (await acme.listed(), await w.services.files.unwanted(stored)) == ([], set(stored[:3]))
    assert await acme.view(terms) == view
    w.clock.advance(days=29)
    assert await w.services.files.unwanted(stored) == set(stored)
    assert not (w.state[FILES] or w.state[BATCHES] or w.state[PROGRESS])


async def test_results_that_fill_the_quota_stop_their_batch_and_are_kept(world):
    acme = await Owner.of(await world(gateway={"file_quota": 100}))
    await acme.answer(terms := await acme.batch(), completed=1, output_bytes=91)
    assert (await acme.view(terms)).status == "finalizing"
    await acme.answer(terms, failed=1, error_bytes=5)
    view = await acme.view(terms)
    assert (view.status, view.errors.data[0].code) == ("failed", "file_quota_exceeded")
    assert view.output_file_id in await acme.listed()


async def test_revoking_its_key_or_archiving_its_tenant_cancels_a_batch_and_the_first_reason_stands(world):
    w = await world()
    ann, bob = await Owner.of(w), await Owner.of(w)
    batches = [await ann.batch(), await bob.batch(), await bob.batch()]

    def stops():
        published = w.ledger.plane.snapshot.batches
        return [published[terms.id].stop and published[terms.id].stop.code for terms in batches]

    await w.services.batches.stop(batches[2].id, EXPIRED)
    await w.services.keys.revoke(AS_OPERATOR, ann.caller.key)
    assert stops() == ["key_revoked", None, "batch_expired"]
    with pytest.raises(Unauthenticated):
        await ann.batch()
    await w.services.archive.archive(AS_OPERATOR, "acme")
    assert stops() == ["key_revoked", "key_revoked", "batch_expired"]


async def test_a_tenant_has_only_so_many_files_and_batches(world, monkeypatch):
    for module, limit in ((decisions, "MOST_UNFINISHED"), (decisions, "MOST_WITHOUT_FILES"), (files, "MOST_FILES")):
        monkeypatch.setattr(module, limit, 2)
    acme = await Owner.of(w := await world())
    file, problems = await acme.upload(), (LineProblem(code="empty_file", message="Empty."),)
    failed = [(await acme.batch(file, problems=problems)).id for _ in range(4)]
    running = [(await acme.batch(file)).id for _ in range(2)]
    assert list(w.state[BATCHES]) == failed[2:] + running
    with pytest.raises(Busy, match="2 unfinished"):
        await acme.batch(file)
    await acme.upload()
    with pytest.raises(Refusal, match="2 files"):
        await acme.upload()


async def test_a_webhook_hears_once_that_a_batch_has_ended_but_not_its_metadata(world):
    acme = await Owner.of(w := await world())
    watch, terms = Watch(w), await acme.batch(metadata={"note": "private"})
    assert watch.tick() == []
    await acme.answer(terms, completed=2, output_bytes=5)
    assert (watch.tick(), watch.tick(1)) == (["batch.ended"], [])
    assert (watch.data[0]["id"], watch.data[0]["status"], watch.data[0]["metadata"]) == (terms.id, "completed", None)


def test_a_stored_log_of_batches_opens_whole():
    state = Reader(Folder(FIXTURES / "ledger-format-1-batches"), Projection(SCHEMA)).state
    assert [status_of(batch) for batch in state[BATCHES].values()] == ["completed", "expired", "failed", "cancelling"]
    assert [file.size for file in state[FILES].values()] == [10, 7, 3]
    assert [bool(key.revoked_at) for key in state[KEYS].values()] == [True]

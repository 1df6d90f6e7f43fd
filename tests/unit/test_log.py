import errno
import shutil
from pathlib import Path

import pytest

from cluster import files
from cluster.errors import SlotbookError, Unavailable
from cluster.ledger import decisions, records
from cluster.ledger.catalog import read_catalog
from cluster.ledger.log import AnotherWriter, DamagedLog, Log
from cluster.ledger.writer import Writer, read_books
from tests.support.builders import NOW, FakeClock, run


def change(name):
    return records.Change(at=NOW, actor="operator", events=(records.TenantCreated(tenant=name, prepaid=False),))


def write(folder, *names):
    log = Log(folder)
    for name in names:
        log.append([change(name)])
    return sorted(folder.iterdir())


def test_a_second_writer_is_fenced_out_but_a_retry_is_not(tmp_path):
    write(tmp_path, "a")
    Log(tmp_path).append([change("a")])
    with pytest.raises(AnotherWriter):
        Log(tmp_path).append([change("b")])
    assert list(read_books(Log(tmp_path)).tenants) == ["a"]


def test_any_altered_byte_is_found_and_its_record_named(tmp_path):
    last = write(tmp_path, "a", "b")[-1]
    whole = last.read_bytes()
    for at in range(len(whole)):
        last.write_bytes(whole[:at] + b"~" + whole[at + 1 :])
        with pytest.raises(DamagedLog, match="Record 2"):
            read_books(Log(tmp_path))


def test_a_missing_or_foreign_record_stops_the_replay(tmp_path):
    ours, theirs = write(tmp_path / "ours", "a", "b", "c"), write(tmp_path / "theirs", "x", "b")
    ours[1].unlink()
    with pytest.raises(DamagedLog, match=r"Record 2 .* is missing"):
        read_books(Log(tmp_path / "ours"))
    shutil.copy(theirs[1], ours[1])
    with pytest.raises(DamagedLog, match="does not follow"):
        read_books(Log(tmp_path / "ours"))


@pytest.mark.parametrize("keep", [0, 20, 150, -1])
async def test_a_torn_last_record_is_dropped_and_its_number_used_again(paths, keep):
    last = write(paths.ledger, "a", "b")[-1]
    last.write_bytes(last.read_bytes()[:keep])
    await Writer(paths, FakeClock()).commit("operator", lambda books, now: change("c").events)
    assert list(read_books(Log(paths.ledger)).tenants) == ["a", "c"]


def test_a_newer_format_is_refused(tmp_path):
    (record,) = write(tmp_path, "a")
    record.write_bytes(record.read_bytes().replace(b'"format":1', b'"format":2'))
    with pytest.raises(SlotbookError, match="newer Slotbook"):
        read_books(Log(tmp_path))


async def test_a_full_disk_refuses_the_change_and_keeps_the_rest(paths, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    writer = Writer(paths, FakeClock())
    await writer.commit("operator", lambda books, now: change("a").events)
    with monkeypatch.context() as disk:
        disk.setattr(files, "sync", full)
        with pytest.raises(Unavailable, match="No space left"):
            await writer.commit("operator", lambda books, now: change("b").events)
    assert "The disk is full" in writer.fault
    await writer.commit("operator", lambda books, now: change("c").events)
    assert list(writer.books.tenants) == list(read_books(Log(paths.ledger)).tenants) == ["a", "c"]
    assert len(list(paths.ledger.iterdir())) == 2


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda folder: [f.write_text("x" * 9999) for f in folder.iterdir()]])
async def test_the_projection_is_disposable(paths, harm):
    batch = records.UsageShipped(journal="j", first=0, runs=(run("a"), run("a")))
    writer = Writer(paths, FakeClock())
    await writer.commit("gateway", lambda books, now: [*change("a").events, batch])
    (before,) = await writer.usage({})
    del writer
    harm(paths.projection)
    assert await Writer(paths, FakeClock()).usage({}) == [before]
    assert (before.requests, before.input_tokens, before.output_tokens, before.nanos) == (2, 6, 10, 200)


async def test_a_run_that_is_shipped_again_is_counted_once(paths):
    writer = Writer(paths, FakeClock())
    await writer.commit("operator", lambda books, now: change("a").events)
    for first, count in [(0, 2), (0, 2), (1, 2), (0, 4)]:
        batch = records.UsageShipped(journal="j", first=first, runs=(run("a", nanos=1),) * count)
        await writer.commit("gateway", lambda books, now, batch=batch: decisions.ship(books, batch))
    assert writer.books.tenants["a"].spent_nanos == 4


async def test_a_log_of_format_1_opens_whole(paths):
    """The fixture is never made again: it is what users have stored."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/ledger-format-1", paths.ledger)
    writer = Writer(paths, FakeClock())
    books = writer.books
    assert (books.balance("acme", NOW), books.bookings["bk_1"].state) == (4 * 10**9 - 100, "completed")
    assert [key.revoked_at for key in books.keys.values()] == [None, NOW]
    assert [(row.tier, row.requests, row.nanos) for row in await writer.usage({})] == [
        ("gpu", 1, 10**9),
        ("spot", 1, 100),
    ]
    assert read_catalog([], books).models["added"].min_replicas == 0
    assert (books.fingerprints, books.profiles["p"].profile.decode_tokens_per_s) == ({}, {1: 50, 2: 40})

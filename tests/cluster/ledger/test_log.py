import asyncio
import errno
import json
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

from cluster.common import files
from cluster.common.errors import SlotbookError, Unavailable
from cluster.control import tenants
from cluster.control.capacity import capacity_at
from cluster.control.common.accounts import ACCOUNTS, QUOTA_USAGE, TENANTS, account_nanos, balance_of
from cluster.control.common.sums import EARNINGS, USAGE, ReportQuery, total
from cluster.control.devices import BLOCKS, DRAINS, drained_devices
from cluster.control.feeds import FEEDS
from cluster.control.keys.records import KEYS
from cluster.control.models.catalog import Catalog
from cluster.control.models.records import FINGERPRINTS, PROFILES, is_profiled
from cluster.control.plane.integrity import violations
from cluster.control.registry import SCHEMA
from cluster.control.sign_ins import SIGN_INS
from cluster.control.tenants import TenantCreated
from cluster.control.usage import record_usage
from cluster.ledger.log import AnotherWriter, DamagedLog, Log
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.records import Change
from cluster.ledger.stores import Folder, require_safe_store
from cluster.ledger.writer import Writer
from cluster.protocol.records import UsageShipped
from serve_app.api.responses.store import RunKey, RunStore, split_input
from tests.support.builders import NOW, FakeClock, run
from tests.support.locations import FIXTURES
from tests.support.waiting import eventually
from tests.support.world import all_bookings, booking_in


def change(name):
    return Change(at=NOW, actor="operator", events=(TenantCreated(tenant=name, prepaid=False),))


def write(folder, *names):
    log = Log(Folder(folder), SCHEMA)
    for name in names:
        log.append([change(name)])
    return sorted(folder.glob("*.record"))


def replayed(folder):
    return list(Reader(Folder(folder), Projection(SCHEMA)).state[TENANTS])


def start(paths, store=None):
    reader = Reader(store or Folder(paths.ledger), Projection(SCHEMA, paths.projection))
    reader.check_skipped()
    return reader, Writer(reader, FakeClock())


def create(writer, name):
    return writer.commit("operator", lambda state, now: tenants.create_tenant(state, name, None))


def totals(reader, *by):
    return total(reader.projection.db, USAGE, ReportQuery({}, by))


async def test_a_second_writer_is_fenced_out_for_good(paths):
    (_, first), (_, second) = (
        start(paths),
        (None, Writer(Reader(Folder(paths.ledger), Projection(SCHEMA)), FakeClock())),
    )
    await create(second, "theirs")
    for _ in range(2):
        with pytest.raises(Unavailable, match="another writer"):
            await create(first, "ours")
    assert (first.is_fenced, replayed(paths.ledger)) == (True, ["theirs"])


def test_repeating_identical_bytes_is_a_successful_retry(tmp_path):
    log = Log(Folder(tmp_path), SCHEMA)
    before, record = log.position, log.append([change("a")])
    log.position = before
    assert (log.append([change("a")]), replayed(tmp_path)) == (record, ["a"])
    with pytest.raises(AnotherWriter):
        Log(Folder(tmp_path), SCHEMA).append([change("b")])


async def test_a_write_that_seemed_to_fail_but_arrived_is_taken_up(paths):
    class LosesOneAnswer(Folder):
        has_lost = False

        def create(self, name, content):
            super().create(name, content)
            if not self.has_lost:
                self.has_lost = True
                raise OSError(errno.ETIMEDOUT, "Timed out")

    reader, writer = start(paths, LosesOneAnswer(paths.ledger))
    with pytest.raises(Unavailable):
        await create(writer, "a")
    assert reader.state[TENANTS] == {}
    await create(writer, "b")
    assert list(reader.state[TENANTS]) == replayed(paths.ledger) == ["a", "b"]


def test_a_store_that_overwrites_is_refused(tmp_path):
    class Careless(Folder):
        def create(self, name, content):
            (tmp_path / name).write_bytes(content)

    require_safe_store(Folder(tmp_path))
    with pytest.raises(SlotbookError, match="overwrites files"):
        require_safe_store(Careless(tmp_path))
    assert list(tmp_path.iterdir()) == []


async def test_changes_that_arrive_together_share_a_record_and_each_sees_those_before(paths):
    reader, writer = start(paths)
    outcomes = await asyncio.gather(*(create(writer, f"t{n % 30}") for n in range(60)), return_exceptions=True)
    assert [outcome is None for outcome in outcomes] == [True] * 30 + [False] * 30
    assert (reader.log.position.number, len(replayed(paths.ledger))) == (1, 30)


async def test_nothing_is_believed_before_it_is_durable(paths):
    class Watched(Folder):
        def create(self, name, content):
            believed.append(list(reader.state[TENANTS]))
            super().create(name, content)

    believed, (reader, writer) = [], start(paths, Watched(paths.ledger))
    await asyncio.gather(create(writer, "a"), create(writer, "b"))
    assert (believed, list(reader.state[TENANTS])) == ([[]], ["a", "b"])


def test_any_altered_byte_is_found_and_its_record_named(tmp_path):
    last = write(tmp_path, "a", "b")[-1]
    whole = last.read_bytes()
    for at in range(len(whole)):
        last.write_bytes(whole[:at] + b"~" + whole[at + 1 :])
        with pytest.raises(DamagedLog, match="Record 2"):
            list(Log(Folder(tmp_path), SCHEMA).replay())


def test_a_missing_or_foreign_record_stops_the_replay(tmp_path):
    ours, theirs = write(tmp_path / "ours", "a", "b", "c"), write(tmp_path / "theirs", "x", "b")
    ours[1].unlink()
    with pytest.raises(DamagedLog, match=r"Record 2 .* is missing"):
        replayed(tmp_path / "ours")
    shutil.copy(theirs[1], ours[1])
    with pytest.raises(DamagedLog, match="does not follow"):
        replayed(tmp_path / "ours")


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_damage_behind_the_checkpoint_stops_the_start_too(paths, harm):
    second = write(paths.ledger, *"abcd")[1]
    start(paths)
    harm(second)
    with pytest.raises(DamagedLog, match="Record 2"):
        start(paths)


async def test_damage_that_comes_after_the_start_is_a_fault(world, paths):
    w = await world()
    (paths.ledger / "000000000001.record").write_text("what\never\n")
    ledger = type(w.ledger)(w.config, paths, w.boot, w.clock)
    assert "Record 1 of the ledger" in (await eventually(ledger.plane.services.devices.faults))[0]


@pytest.fixture
def long_log(paths, monkeypatch):
    """Six blocks of records, and five more, that a start has checked."""
    monkeypatch.setattr("cluster.ledger.reader._BLOCK", 10)
    written = write(paths.ledger, *(f"t{n}" for n in range(65)))
    for _ in range(2):
        start(paths)
    return written


def test_a_start_does_not_read_again_what_it_has_checked(paths, long_log):
    class Counted(Folder):
        def read(self, name):
            read.add(name)
            return super().read(name)

    read = set()
    after, _ = start(paths, Counted(paths.ledger))
    assert (len(after.state[TENANTS]), min(read - {".last"})) == (65, "000000000060.record")


def alter_but_keep_its_size_and_time(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The kernel's clock moves in steps.
        path.write_bytes(path.read_bytes().replace(b"false", b"true "))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b""), alter_but_keep_its_size_and_time])
def test_damage_to_a_record_that_was_checked_long_ago_stops_every_start(paths, long_log, harm):
    harm(long_log[14])
    for _ in range(2):
        with pytest.raises(DamagedLog, match="Record 15 "):
            start(paths)


def test_decay_that_leaves_no_trace_is_found_while_serving_and_stops_the_next_start(paths, long_log):
    class Decayed(Folder):
        def read(self, name):
            return b"noise" if name == long_log[14].name else super().read(name)

    reader, _ = start(paths, Decayed(paths.ledger))
    with pytest.raises(DamagedLog, match="Record 15 "):
        list(reader.scrubber.check(65, everything=True))
    with pytest.raises(DamagedLog, match="Record 15 "):
        start(paths, Decayed(paths.ledger))


@pytest.mark.parametrize("note", [b"", b"\0" * 150])
async def test_a_crash_in_the_middle_of_a_write_does_not_stop_the_start(paths, note):
    last = write(paths.ledger, "a")[-1]
    (paths.ledger / ".0123456789abcdef.tmp").write_bytes(last.read_bytes()[:150])
    (paths.ledger / ".last").write_bytes(note)
    reader, writer = start(paths)
    await create(writer, "c")
    assert list(reader.state[TENANTS]) == replayed(paths.ledger) == ["a", "c"]


def test_a_newer_format_is_refused(paths):
    (record,) = write(paths.ledger, "a")
    start(paths)
    record.write_bytes(record.read_bytes().replace(b'"format":1', b'"format":2'))
    with pytest.raises(SlotbookError, match="newer Slotbook"):
        start(paths)


async def test_a_full_disk_refuses_the_change_and_keeps_the_rest(paths, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    reader, writer = start(paths)
    await create(writer, "a")
    with monkeypatch.context() as disk:
        disk.setattr(files, "sync", full)
        with pytest.raises(Unavailable, match="disk is full"):
            await create(writer, "b")
    assert "The disk is full" in writer.fault
    await create(writer, "c")
    assert list(reader.state[TENANTS]) == replayed(paths.ledger) == ["a", "c"]
    assert sorted(path.suffix or path.name for path in paths.ledger.iterdir()) == [".last", ".record", ".record"]


async def test_a_projection_that_cannot_grow_goes_on_in_memory(paths):
    reader, writer = start(paths)
    reader.projection.db.execute("PRAGMA max_page_count = 1")
    batch = UsageShipped(journal="j", first=0, runs=tuple(run("a", key=f"key {n}") for n in range(500)))
    await writer.commit("gateway", lambda state, now: [*change("a").events, batch])
    assert totals(reader)[()]["requests"] == 500
    assert (Projection(SCHEMA, paths.projection).position.number, totals(start(paths)[0])[()]["requests"]) == (0, 500)


def scribble(folder):
    for file in folder.iterdir():
        file.write_text("x" * 9999)


def garble(folder):
    with sqlite3.connect(next(folder.glob("*.sqlite"))) as db:
        db.execute("UPDATE books SET row = '[1]'")


def alter_an_amount(folder):
    with sqlite3.connect(next(folder.glob("*.sqlite"))) as db:
        db.execute("UPDATE books SET row = CAST(replace(row, '200', '900') AS BLOB)")


@pytest.mark.parametrize("harm", [shutil.rmtree, scribble, garble, alter_an_amount])
async def test_the_projection_is_disposable(paths, harm):
    batch = UsageShipped(journal="j", first=0, runs=(run("a"), run("a")))
    before, writer = start(paths)
    await writer.commit("gateway", lambda state, now: [*change("a").events, batch])
    before.projection.db.close()
    harm(paths.projection)
    after, _ = start(paths)
    counts = {"requests": 2, "input_tokens": 6, "cached_input_tokens": 0, "output_tokens": 10}
    assert totals(after)[()] == counts | {"charged_nanos": 200}
    assert after.state.differences(before.state) == []


async def test_a_run_that_is_shipped_again_is_counted_once(paths):
    reader, writer = start(paths)
    await create(writer, "a")
    for first, count in [(0, 2), (0, 2), (1, 2), (0, 4)]:
        batch = UsageShipped(journal="j", first=first, runs=(run("a", nanos=1),) * count)
        await writer.commit("gateway", lambda state, now, batch=batch: record_usage(state, batch))
    assert account_nanos(reader.state, "a", "spot") == 4


async def test_the_runs_of_a_tenant_that_a_restored_ledger_lacks_still_count(paths):
    reader, writer = start(paths)
    await create(writer, "a")
    batch = UsageShipped(journal="j", first=0, runs=(run("lost"), run("a"), run("lost")))
    for _ in range(2):
        await writer.commit("gateway", lambda state, now: record_usage(state, batch))
    counted = {name: (row["requests"], row["charged_nanos"]) for (name,), row in totals(reader, "tenant").items()}
    assert (counted, violations(reader.state)) == ({"a": (1, 100), "lost": (2, 0)}, [])
    assert replayed(paths.ledger) == ["a", "lost"]


def test_a_log_of_format_1_opens_whole():
    """The fixtures are never made again: they are what users have stored."""
    reader = Reader(Folder(FIXTURES / "ledger-format-1"), Projection(SCHEMA))
    state = reader.state
    assert (balance_of(state, "acme", NOW), booking_in(reader, "bk_1").state) == (4 * 10**9 - 100, "completed")
    assert ([key.revoked_at for key in state[KEYS].values()], violations(state)) == ([None, NOW], [])
    assert [(*tier, sums["requests"], sums["charged_nanos"]) for tier, sums in totals(reader, "tier").items()] == [
        ("gpu", 1, 10**9),
        ("spot", 1, 100),
    ]
    assert Catalog([], state).models["added"].min_replicas == 0
    assert (state[FINGERPRINTS], state[PROFILES]["p"].profile.decode_tokens_per_s) == ({}, {1: 50, 2: 40})
    assert not is_profiled(state, "p")


def test_a_log_with_the_calendars_events_opens_whole():
    reader = Reader(Folder(FIXTURES / "ledger-format-1-calendar"), Projection(SCHEMA))
    state, bookings = reader.state, all_bookings(reader)
    assert [(b.kind, b.state, b.devices, b.settled_nanos, len(b.outages)) for b in bookings] == [
        ("gpu", "cancelled", ("a",), 62500000, 1),
        ("seat", "scheduled", ("b",), None, 0),
        ("seat", "scheduled", ("a",), None, 0),
    ]
    assert (violations(state), sorted(state[ACCOUNTS].values())) == (
        [],
        [-10000000000, -62500000, 0, 100, 62500000, 200000000, 9799999900],
    )
    assert [(key.role, key.models, key.monthly_nanos) for key in state[KEYS].values()] == [
        ("operator", None, None),
        ("tenant", ("m",), 5 * 10**9),
        ("reader", None, None),
    ]
    assert (capacity_at(state, 2).gpus_at_once, len(state[BLOCKS]), state[TENANTS]["paid"].monthly_nanos) == (
        3,
        1,
        10**11,
    )


def test_a_log_with_weights_rates_and_misses_opens_whole():
    reader = Reader(Folder(FIXTURES / "ledger-format-1-seats"), Projection(SCHEMA))
    state, seat = reader.state, all_bookings(reader)[-1]
    (key,) = state[KEYS].values()
    assert (state[TENANTS]["acme"].weight, key.requests_per_minute, key.tokens_per_minute, key.concurrency) == (
        2.5,
        60,
        1000,
        2,
    )
    assert (seat.seat.input_tokens_per_s, seat.settled_nanos, violations(state)) == (50, 9_000_000, [])


def test_a_log_of_format_1_with_moves_and_drains_opens():
    reader = Reader(Folder(FIXTURES / "ledger-format-1-moves"), Projection(SCHEMA))
    state, (booking,) = reader.state, all_bookings(reader)
    earned = total(reader.projection.db, EARNINGS, ReportQuery({}, ("device",)))
    assert {device: row["booking_nanos"] for (device,), row in earned.items()} == {"a": 30_000_000, "b": 11_000_000}
    assert (list(state[DRAINS]), drained_devices(state), violations(state, [booking])) == (["two"], {"b"}, [])


def test_a_log_with_sign_ins_feeds_and_keys_that_a_tenant_made_opens():
    state = Reader(Folder(FIXTURES / "ledger-format-1-sign-ins"), Projection(SCHEMA)).state
    parent, made, person = state[KEYS].values()
    assert (made.maker, state[FEEDS]["acme"].maker, person.subject) == (parent.id, made.id, "subject")
    assert [(one.key, one.boot, one.groups) for one in state[SIGN_INS].values()] == [
        (made.id, None, ()),
        ("operator", "boot", ()),
        (person.id, None, ("search",)),
    ]
    spent = {tally.key: nanos for tally, nanos in state[QUOTA_USAGE].items() if tally.kind == "spend"}
    assert (spent, violations(state)) == (dict.fromkeys(("", made.id, parent.id), 600_000_000), [])


def test_a_log_with_a_lent_device_and_an_interrupted_run_opens_whole():
    reader = Reader(Folder(FIXTURES / "ledger-format-1-lending"), Projection(SCHEMA))
    (booking,) = all_bookings(reader)
    lost = reader.projection.db.execute("SELECT sum(interrupted), sum(paused_ms) FROM delivered").fetchone()
    assert (booking.lend, *lost) == (True, 1, 1500)
    assert violations(reader.state, [booking]) == []


def test_a_log_that_was_repaired_opens_whole():
    reader = Reader(Folder(FIXTURES / "ledger-format-1-repaired"), Projection(SCHEMA))
    assert (reader.log.last_acknowledged(), account_nanos(reader.state, "acme", "available")) == (
        reader.log.position,
        7,
    )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_background_runs_of_every_format_open(version):
    kept = RunStore(Folder(FIXTURES / f"runs-format-{version}"))
    (name,) = {file.key for file in kept.files()}
    assert (name, name.created_at) == (RunKey.of(name.id, "acme"), kept.accepted(name)["created_at"])
    assert json.loads(kept.result(name))["output"][0]["content"][0]["text"] == "Hello"
    assert json.loads(kept.output(name))[0]["content"] == [{"type": "output_text", "text": "Hello", "annotations": []}]
    assert split_input(kept.input(name)) == ([(name.id, 1)], b'[{"role":"user","content":"Hi"}]')

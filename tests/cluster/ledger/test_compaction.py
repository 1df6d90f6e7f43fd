"""Compaction changes no total, whenever it dies and whoever else uses the log. Segments have five records here."""

import asyncio
import errno
import random
import shutil
import threading
import weakref
from collections import Counter, deque
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

from cluster.booking.recurrence import Recurrence
from cluster.cli.ledger_work import open_for_serving
from cluster.common.errors import SlotbookError, Unavailable
from cluster.config.schema import Config, LedgerConfig
from cluster.control import usage
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.common import label_bounds
from cluster.control.common.accounts import ACCOUNTS
from cluster.control.common.sums import ReportQuery
from cluster.control.invoices.records import issued
from cluster.control.plane.actor import Ledger
from cluster.control.plane.read_only import ReadOnlyLedger
from cluster.control.plane.upkeep import Upkeep
from cluster.control.registry import SCHEMA
from cluster.control.run_totals import SUMMERS
from cluster.control.tenants import CreditAdded
from cluster.devices.node import find_devices
from cluster.ledger import checkpoints, location, segments
from cluster.ledger.compaction import Compactor
from cluster.ledger.copying import copy_log
from cluster.ledger.log import AnotherWriter, DamagedLog, Log
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.record_files import is_same, wrap
from cluster.ledger.records import Change, Record
from cluster.ledger.schema import Feature, Schema
from cluster.ledger.segments import TOMBSTONE, segment_name
from cluster.ledger.stores import Folder, name_of
from cluster.protocol.callers import BootInfo
from cluster.protocol.heartbeat import Heartbeat
from cluster.protocol.records import UsageShipped
from tests.support.builders import NOW, after, gpu, run
from tests.support.compaction import PACK, SUM, compact, fill, replayed, runs_in, totals
from tests.support.locations import FIXTURES
from tests.support.standalone import Standalone
from tests.support.waiting import eventually, until
from tests.support.world import AS_OPERATOR, World

CREDIT = [Change(at=NOW, actor="operator", events=(CreditAdded(tenant="acme", nanos=7),))]


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(segments, "SIZE", 5)
    monkeypatch.setattr("cluster.common.files.sync", lambda path: None)


@pytest.fixture
def store(paths):
    return Folder(paths.ledger)


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def flip(file, at=-20):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


class Watched:
    """Calls `before` ahead of each of a store's operations."""

    def __init__(self, store, before):
        self._store, self._before = store, before

    def __getattr__(self, operation):
        def call(*arguments, **keywords):
            self._before(operation, *arguments)
            return getattr(self._store, operation)(*arguments, **keywords)

        return call


def test_packing_keeps_every_byte_in_a_few_files(paths, store):
    reader = fill(store, paths.projection, 23)
    before, expected = list(Log(store, SCHEMA).contents(1)), totals(reader)
    compact(reader)
    assert (list(Log(store, SCHEMA).contents(1)), replayed(store), location.length(store)) == (before, expected, 23)
    assert sorted(number for number, _ in store.stamps()) == [1, 21, 22, 23]
    assert (len(segments.listed(store)), store.read(name_of(1))) == (4, TOMBSTONE)


def test_loose_files_outlast_a_copy_that_is_under_way(paths, store):
    reader = fill(store, paths.projection, 8)
    compact(reader, LedgerConfig())
    assert (len(list(store.stamps())), len(segments.listed(store))) == (8, 1)
    compact(reader, LedgerConfig(), after(days=400, minutes=60))
    assert len(list(store.stamps())) == 4


@pytest.mark.parametrize("seed", range(5))
def test_summing_changes_no_total(paths, store, seed):
    reader = fill(store, paths.projection, 21, seed, runs=40)
    before, expected = runs_in(store), totals(reader)
    compact(reader, SUM, summers=SUMMERS[:1])
    summed = runs_in(store)
    assert (replayed(store), sum(one.count for one in summed)) == (expected, len(before))
    assert len(summed) < 0.7 * len(before)
    assert sum(bool(one.id) for one in summed) <= 40


def test_runs_within_the_retention_stay_single(paths, store):
    reader = fill(store, paths.projection, 21)
    compactor = compact(reader, SUM, after(days=30, minutes=10))
    assert compactor.summed == 10
    assert [segments.peek(store, number).is_summed for number in (1, 6, 11, 16)] == [True, True, False, False]


def test_a_feature_that_totals_would_change_keeps_its_detail(paths, store):
    def count_records(db, events, changed):
        shipped = [len(event.runs) for event in events if isinstance(event, UsageShipped)]
        db.executemany("INSERT INTO naive VALUES (?)", [(runs,) for runs in shipped])

    naive = Feature((), lambda *_: None, [], sql="CREATE TABLE IF NOT EXISTS naive (runs);", project=count_records)
    fill(store, None, 11)
    reader, before = Reader(store, Projection(Schema(*SCHEMA.features[1:], naive), paths.projection)), runs_in(store)
    with pytest.raises(SlotbookError, match="would change a total"):
        compact(reader, SUM, summers=SUMMERS[:2])
    assert runs_in(store) == before
    compact(reader, SUM)
    assert (len(runs_in(store)), runs_in(store)[0].id) == (len(before), "")


@pytest.mark.parametrize(
    "fixture",
    [*sorted(FIXTURES.glob("ledger-format-1*")), FIXTURES / "state-projection-7/ledger"],
    ids=lambda path: path.name,
)
def test_a_log_of_an_earlier_release_loses_detail_only_if_asked(paths, store, fixture):
    shutil.copytree(fixture, paths.ledger, dirs_exist_ok=True)
    reader, before = Reader(store, Projection(SCHEMA, paths.projection)), list(Log(store, SCHEMA).contents(1))
    compact(reader, PACK, after(days=4000))
    assert list(Log(store, SCHEMA).contents(1)) == before
    compact(reader, SUM, after(days=4000))
    assert replayed(store) == totals(reader) == totals(Reader(store, Projection(SCHEMA)))


class Killed(BaseException):
    pass


def test_it_may_die_before_any_write(tmp_path):
    expected = totals(fill(Folder(tmp_path / "whole/ledger"), tmp_path / "whole/projection", 12, seed=3, runs=4))
    for last in count():
        shutil.copytree(tmp_path / "whole", folder := tmp_path / str(last))
        store, writes = Folder(folder / "ledger"), count()

        def die(operation, *_, writes=writes, last=last):
            if operation in ("create", "rename", "delete", "delete_folder") and next(writes) == last:
                raise Killed

        try:
            compact(Reader(Watched(store, die), Projection(SCHEMA, folder / "projection")), SUM)
            break
        except Killed:
            assert replayed(store) == totals(Reader(store, Projection(SCHEMA))) == expected
        assert compact(Reader(store, Projection(SCHEMA, folder / "projection")), SUM).summed == 10
        assert (replayed(store), sorted(number for number, _ in store.stamps())) == (expected, [1, 11, 12])
        assert not store.names(segments.STAGING)
    assert last > 20


@pytest.mark.parametrize("config", [PACK, SUM])
def test_a_backup_is_whole_or_fails_whenever_compaction_overtakes_it(tmp_path, config):
    expected = totals(fill(Folder(tmp_path / "whole/ledger"), tmp_path / "whole/projection", 11, runs=2))
    for moment in count():
        shutil.copytree(tmp_path / "whole", folder := tmp_path / str(moment))
        store, backup, calls = Folder(folder / "ledger"), Folder(folder / "backup"), count()

        def overtake(*_, store=store, folder=folder, calls=calls, moment=moment):
            if next(calls) == moment:
                compact(Reader(store, Projection(SCHEMA, folder / "projection")), config)

        source = Watched(store, overtake)
        source.read_from = lambda number, source=source: Folder.read_from(source, number)
        try:
            copy_log(Log(source, SCHEMA), Log(backup, SCHEMA))
        except SlotbookError as error:
            assert config is SUM and "summed meanwhile" in str(error)
            copy_log(Log(store, SCHEMA), Log(backup, SCHEMA))
        assert replayed(backup) == expected
        if next(calls) <= moment:
            break
    assert moment > 15


@pytest.mark.parametrize("has_written", [True, False])
def test_a_stale_writer_cannot_use_a_name_that_was_freed(paths, store, has_written):
    stale = (
        fill(store, None, 2) if has_written else (fill(store, paths.projection, 2), Reader(store, Projection(SCHEMA)))
    )
    if has_written:
        reader = fill(store, paths.projection, 10)
    else:
        reader, stale = stale
        for _ in range(10):
            reader.take(reader.log.append(CREDIT))
    compact(reader)
    assert store.has(name_of(3)) == has_written  # That alone keeps out a writer of an earlier release.
    with pytest.raises(AnotherWriter):
        stale.log.append(CREDIT * 2)
    assert replayed(store) == totals(reader)
    compact(reader)
    assert len(list(paths.ledger.glob("*.damaged"))) == (not has_written)


def test_a_ledger_that_was_replaced_while_idle_leaves_the_store_alone(paths, store, tmp_path):
    stale = fill(store, tmp_path / "stale", 7)
    compact(fill(store, paths.projection, 10))
    before = files_in(paths.ledger)
    compact(stale, SUM)
    assert files_in(paths.ledger) == before


def test_a_projection_that_stopped_inside_a_summed_segment_is_not_trusted(paths, store, tmp_path):
    behind = fill(store, tmp_path / "behind", 3)
    reader = fill(store, paths.projection, 10)
    compact(reader, SUM)
    with pytest.raises(SlotbookError, match="summed meanwhile"):
        behind.catch_up()
    assert totals(Reader(store, Projection(SCHEMA, tmp_path / "behind"))) == totals(reader)


def test_a_start_reads_no_more_after_ten_times_the_records(tmp_path):
    def operations(records):
        store, seen = Folder(tmp_path / str(records)), []
        compact(writer := fill(store, tmp_path / f"projection-{records}", records, runs=1))
        reader = Reader(Watched(store, lambda *call: seen.append(call)), Projection(SCHEMA), load="state")
        assert not reader.state.differences(writer.state)
        return [call[0] for call in seen]

    assert operations(12) == operations(122)


@pytest.mark.parametrize("harm", [Path.unlink, flip, lambda file: file.write_bytes(file.read_bytes()[:-9])])
@pytest.mark.parametrize("which", [0, 1])
def test_a_damaged_checkpoint_costs_only_time(paths, store, harm, which):
    compact(reader := fill(store, paths.projection, 12))
    harm(sorted((paths.ledger / checkpoints.FOLDER).iterdir())[which])
    assert totals(Reader(store, Projection(SCHEMA))) == totals(reader)


def test_a_later_release_replays_the_log_and_makes_its_own_checkpoints(paths, store, tmp_path, monkeypatch):
    compact(reader := fill(store, paths.projection, 12), SUM)
    monkeypatch.setattr(checkpoints, "VERSION", 9999)
    later = Reader(store, Projection(SCHEMA, tmp_path / "later"), load="state")
    assert (totals(later), compact(later, SUM).summed) == (totals(reader), 10)
    assert all(".9999" in name for name in store.names(checkpoints.FOLDER))


def test_two_checkpoints_are_kept(paths, store):
    for _ in range(4):
        compact(fill(store, paths.projection, 6))
    assert [number for number, _ in checkpoints.Checkpoints(store).listed()] == [24, 18]
    assert len(store.names(checkpoints.FOLDER)) == 4


def test_verify_finds_a_checkpoint_whose_history_is_wrong(paths, store, slotbook):
    reader = fill(store, paths.projection, 12)
    with reader.projection.db as db:
        db.execute("UPDATE usage SET requests = requests + 1")
    compact(reader)
    shutil.rmtree(paths.projection)
    said = slotbook("ledger", "verify", "--state-dir", paths.state, ok=False)
    assert ("differs from it in usage" in said, checkpoints.FOLDER in said) == (True, True)


def test_damage_stops_compaction_and_is_kept(paths, store):
    reader = fill(store, paths.projection, 12)
    flip(paths.ledger / name_of(3))
    before = files_in(paths.ledger)
    with pytest.raises(DamagedLog, match="Record 3 "):
        compact(reader, SUM)
    assert before.items() <= files_in(paths.ledger).items()
    assert not segments.listed(store)


def test_nothing_is_deleted_for_a_segment_that_does_not_read_back(paths, store):
    class Faulty(Folder):
        def create(self, name, content):
            super().create(name, content[:-1] if name.startswith(segments.STAGING) else content)

    with pytest.raises(SlotbookError, match="does not read back"):
        compact(fill(Faulty(paths.ledger), paths.projection, 7))
    assert (len(list(store.stamps())), segments.listed(store)) == (7, [])


def test_a_segment_that_decays_before_the_sweep_is_repaired_from_the_loose_files(paths, store, slotbook):
    compact(reader := fill(store, paths.projection, 7), LedgerConfig())
    flip(paths.ledger / segment_name(1), 400)
    with pytest.raises(DamagedLog, match="records 1 to 5"):
        compact(reader)
    assert "Lost" not in slotbook("ledger", "repair", "--state-dir", paths.state)
    assert replayed(store) == totals(reader)
    assert "keeps 1 records that were damaged" in slotbook("ledger", "verify", "--state-dir", paths.state)


@pytest.mark.parametrize("harm", [Path.unlink, flip])
@pytest.mark.parametrize("config", [PACK, SUM])
@pytest.mark.parametrize("is_backup_packed", [True, False])
def test_a_damaged_segment_is_restored(paths, store, slotbook, tmp_path, harm, config, is_backup_packed):
    reader, here = fill(store, paths.projection, 17), ("--state-dir", paths.state)
    slotbook("ledger", "backup", tmp_path / "backup", *here)
    compact(reader, config)
    if is_backup_packed:
        slotbook("ledger", "backup", tmp_path / "backup", *here)
        assert len(list((tmp_path / "backup").glob("*.record"))) == 3
    harm(paths.ledger / segment_name(6))
    assert " 6 " in slotbook("ledger", "verify", *here, ok=False)
    with pytest.raises(DamagedLog):
        deque(reader.scrubber.check(17, everything=True))
    assert "Copied 5 records" in slotbook("ledger", "restore", tmp_path / "backup", *here)
    assert "is whole" in slotbook("ledger", "verify", *here)
    assert replayed(store) == totals(reader)


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"")])
def test_a_lost_segment_is_repaired_from_the_projection_and_no_checkpoint_undoes_that(paths, store, slotbook, harm):
    compact(reader := fill(store, paths.projection, 17))
    harm(paths.ledger / segment_name(6))
    assert "Lost: usage of" in slotbook("ledger", "repair", "--state-dir", paths.state)
    accounts = open_for_serving(Config(), paths)[ACCOUNTS]
    assert accounts["acme", "credit"] == reader.state[ACCOUNTS]["acme", "credit"]
    assert accounts["acme", "spot"] < reader.state[ACCOUNTS]["acme", "spot"]
    compact(Reader(store, Projection(SCHEMA, paths.projection)), SUM)
    assert "the log has the totals of runs" in slotbook("ledger", "verify", "--state-dir", paths.state)


def test_a_new_machine_repairs_from_the_checkpoint(paths, store, slotbook):
    reader = fill(store, paths.projection, 5)
    for _ in range(12):
        reader.take(reader.log.append(CREDIT))
    compact(reader)
    shutil.rmtree(paths.projection)
    (paths.ledger / segment_name(6)).unlink()
    slotbook("ledger", "repair", "--state-dir", paths.state)
    assert open_for_serving(Config(), paths)[ACCOUNTS]["acme", "credit"] == reader.state[ACCOUNTS]["acme", "credit"]


def test_a_backup_that_ends_within_a_damaged_segment_gives_what_it_has_to_the_repair(paths, store, slotbook, tmp_path):
    here, before = ("--state-dir", paths.state), list(fill(store, paths.projection, 8).log.contents(1))
    slotbook("ledger", "backup", tmp_path / "backup", *here)
    compact(fill(store, paths.projection, 9))
    (paths.ledger / segment_name(6)).write_bytes(b"")
    assert "Copied 3 records" in slotbook("ledger", "restore", tmp_path / "backup", *here)
    slotbook("ledger", "repair", *here)
    assert list(Log(store, SCHEMA).contents(1))[:8] == before


def test_a_summed_record_does_not_pass_for_the_one_that_a_repair_put_in_its_place():
    original, known_as = wrap(b'{"number":1,"writer":"a1","changes":[1,2]}')
    summed, _ = wrap(b'{"number":1,"writer":"a1","changes":[3]}', known_as, is_summed=True)
    repaired, _ = wrap(b'{"number":1,"writer":"repair","changes":[]}', known_as)
    assert (is_same(summed, original), is_same(summed, repaired)) == (True, False)


def test_single_runs_that_a_restore_brings_back_are_summed_again(paths, store, slotbook, tmp_path):
    reader, here = fill(store, paths.projection, 12), ("--state-dir", paths.state)
    slotbook("ledger", "backup", tmp_path / "backup", *here)
    compact(reader, SUM)
    summed = runs_in(store)
    flip(paths.ledger / segment_name(6))
    slotbook("ledger", "restore", tmp_path / "backup", *here)
    compact(reader, SUM)
    assert runs_in(store) == summed


@pytest.mark.parametrize("lost", [1, 6])
def test_a_deleted_old_segment_stops_no_start_and_is_named_by_the_next_round(paths, store, lost):
    compact(reader := fill(store, paths.projection, 17))
    (paths.ledger / segment_name(lost)).unlink()
    assert not open_for_serving(Config(), paths).differences(reader.state)
    with pytest.raises(DamagedLog, match=segment_name(lost)):
        compact(reader)


def test_a_lost_segment_is_not_taken_for_the_end_of_the_log(paths, store, tmp_path, monkeypatch):
    monkeypatch.setattr("cluster.ledger.stores._PROBED", segments.SIZE)
    fill(store, tmp_path / "behind", 3)
    compact(fill(store, paths.projection, 10))
    for name in (segment_name(6), ".last"):  # `cp -r ledger/*` leaves out the second.
        (paths.ledger / name).unlink()
    with pytest.raises(DamagedLog, match="Record 6 "):
        Reader(store, Projection(SCHEMA, tmp_path / "behind"))


@pytest.mark.parametrize("is_history_whole", [True, False])
def test_a_projection_that_is_far_behind_gives_way_to_a_checkpoint(paths, store, tmp_path, is_history_whole):
    fill(store, tmp_path / "behind", 3)
    compact(reader := fill(store, paths.projection, 20))
    if not is_history_whole:
        flip(sorted((paths.ledger / checkpoints.FOLDER).iterdir())[1])
    serving = Reader(store, Projection(SCHEMA, tmp_path / "behind"), load="state")
    assert (serving.projection.is_deferred, serving.state.differences(reader.state)) == (True, [])
    assert totals(Reader(store, Projection(SCHEMA, tmp_path / "behind"))) == totals(reader)


def test_a_clock_that_was_years_ahead_keeps_no_files_for_that_long(paths, store):
    compact(reader := fill(store, paths.projection, 8), LedgerConfig(), after(days=4000))
    assert compact(reader, LedgerConfig(), NOW).swept == 5


def test_a_listing_goes_on_past_a_file_that_is_deleted_meanwhile(paths, store):
    fill(store, None, 9)
    first, second, *others = (number for number, _ in store.stamps())
    assert next(listing := store.stamps())[0] == first
    store.delete(name_of(second))
    assert [number for number, _ in listing] == others


class Full(Folder):
    """It has room for this many more files."""

    room = 1000

    def create(self, name, content):
        if self.room <= 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        self.room -= 1
        super().create(name, content)

    def delete(self, name):
        self.room += 1
        super().delete(name)


def test_a_full_disk_is_freed_of_the_files_that_are_packed(paths):
    compact(reader := fill(store := Full(paths.ledger), paths.projection, 8), LedgerConfig())
    store.room = 0
    assert compact(reader, PACK, after(days=401)).swept == 5


def test_a_checkpoint_that_does_not_fit_gives_its_room_back(paths, monkeypatch):
    monkeypatch.setattr(checkpoints, "_PART_BYTES", 4096)
    reader = fill(store := Full(paths.ledger), paths.projection, 8)
    store.room = 5
    with pytest.raises(OSError, match="No space"):
        compact(reader)
    assert (store.room, store.names(checkpoints.FOLDER)) == (4, [])


def test_no_checkpoint_takes_the_last_of_the_projections_disk(paths, store, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**6))
    with pytest.raises(SlotbookError, match=r"A checkpoint needs .* free"):
        compact(fill(store, paths.projection, 8))


def test_summing_holds_no_run_that_it_has_added_up(store):
    seen, alive = [], []

    def records():
        for first in range(20):
            batch = UsageShipped(journal="j", first=first, runs=(run(),))
            seen.append(weakref.ref(batch.runs[0]))
            yield Record(number=1, previous=None, writer="w", changes=(Change(at=NOW, actor="g", events=(batch,)),))
        alive.extend(one for one in seen if one())

    assert (sum(len(list(finished)) for finished in SUMMERS[0](records())), len(alive)) == (20, 2)


def test_no_step_of_compaction_parses_more_than_two_records(paths, store, monkeypatch):
    """A long step in its thread would hold up the ledger's loop, which waits for the GIL after every query."""
    compactor, parsed, parse = Compactor(fill(store, paths.projection, 12), SUMMERS), Counter(), Log.parse
    monkeypatch.setattr(Log, "parse", lambda *arguments: parsed.update([steps]) or parse(*arguments))
    steps = 0
    for days in (400, 401):
        for _ in compactor.work(SUM, after(days=days)):
            steps += 1
    assert (compactor.summed, max(parsed.values())) == (10, 2)


def test_the_stored_compacted_log_opens_whole(monkeypatch):
    monkeypatch.undo()
    store = Folder(FIXTURES / "ledger-format-2")
    runs, state = runs_in(store), Reader(store, Projection(SCHEMA)).state
    assert (sum(one.count for one in runs), max(one.count for one in runs) > 1, bool(runs[-1].id)) == (1433, True, True)
    assert (
        sum(one.nanos for one in runs)
        == state[ACCOUNTS]["acme", "spot"] + state[ACCOUNTS]["bolt", "spot"]
        == 478_704_774
    )


async def busy_world(paths):
    """Returns a world that has had a seat with misses, spot runs and an invoice, and has compacted all of it."""
    world = await World(paths, ledger=SUM).open()
    await world.profile()
    seat = await world.active(rate=40)
    for number in range(6):
        missed = run(
            id=f"seat-{number}", at=world.clock(), tier="seat", booking=seat.id, nanos=0, missed_ms=500, tokens_per_s=9
        )
        await world.ship(missed, run(at=world.clock()), run(at=world.clock()))
    batch = UsageShipped(journal="late", first=0, runs=(run(), run(), run()))
    await world.ledger.report(Heartbeat(world.gateway, usage=batch))
    await world.run(days=62)
    await world.services.invoices.close(AS_OPERATOR, f"{NOW:%Y-%m}")
    for number in range(5):
        await world.services.tenants.create(AS_OPERATOR, f"tenant-{number}", None)
    for _ in range(2):
        world.clock.now += SUM.keep_runs_for
        await world.ledger.upkeep.compact()
    assert world.ledger.plane.upkeep_fault is None
    return world, seat, batch


async def test_a_new_head_serves_first_and_then_gives_the_same_reports(paths, store, slotbook):
    old, seat, batch = await busy_world(paths)
    expected = await old.usage("day", "tier"), await old.statement(seat)
    assert not any(one.id for one in runs_in(store))
    assert old.ledger.plane.reader.projection.copy_of(1) is None
    shutil.rmtree(paths.projection)
    new = World(paths, ledger=SUM)
    new.clock = old.clock
    await new.open()
    await new.ledger.report(Heartbeat(new.gateway, usage=batch))
    assert (new.state[ACCOUNTS], new.state[usage.SHIPPED]["late"]) == (old.state[ACCOUNTS], 3)
    series = new.book(at=300_000, repeat=Recurrence(ZoneInfo("UTC"), count=2))
    for refused in (new.usage("day"), new.statement(seat), series):
        with pytest.raises(Unavailable, match="still loading its history"):
            await refused
    assert not new.state[LIVE_BOOKINGS]
    bookings = asyncio.gather(*(new.book(at=200_000 + 60 * hour) for hour in range(5)))
    await new.ledger.upkeep.load_history()
    booked = await bookings
    assert (await new.usage("day", "tier"), await new.statement(seat)) == expected
    assert totals(new.ledger.plane.reader) == replayed(store)
    assert (await new.view(booked[0])).id == booked[0].id
    assert "is whole" in slotbook("ledger", "verify", "--state-dir", paths.state)


async def test_summing_changes_no_report_invoice_or_hosts_statement(paths, store, slotbook, monkeypatch):
    monkeypatch.setattr(segments, "SIZE", 20)
    monkeypatch.setitem(label_bounds.MOST, "user", 2)
    world, rng = await World(paths, ledger=SUM).open(), random.Random(1)
    for host in "xy":
        await world.services.hosts.add(AS_OPERATOR, host, trusted=True, share_percent=70)
        world.devices.append(gpu(host, node=host))
    await world.look()

    def some_run():
        labels = {"key": rng.choice("kl"), "member": rng.choice([None, "ann"]), "tags": rng.choice([(), ("t", "u")])}
        kind = rng.choice([{"moved_nanos": {"y": 3}}, {"tier": "batch"}, {"user": rng.choice("pqr")}])
        at = world.clock() - timedelta(seconds=rng.randrange(60))
        return run(id=f"run-{rng.random()}", at=at, replica="m@x", nanos=rng.randrange(5, 999), **labels, **kind)

    for step in range(60):
        await world.ship(*(some_run() for _ in range(20)))
        world.clock.advance(seconds=10)
        if step == 30:  # Runs from before and after this then share batches, and must not share a total.
            await world.services.hosts.change(AS_OPERATOR, "x", share_percent=33)
    await world.run(days=62)
    await world.services.invoices.close(AS_OPERATOR, f"{NOW:%Y-%m}")
    for number in range(20):
        await world.services.tenants.create(AS_OPERATOR, f"tenant-{number}", None)

    async def reports(world):
        return (
            [await world.usage(by) for by in ("key", "member", "user", "tags", "tier", "day")],
            [await world.services.earnings.statement(host, NOW.date(), NOW.date()) for host in "xy"],
            await world.services.reports.earnings(ReportQuery({}, ("device",), NOW.date(), NOW.date())),
            next(issued(world.ledger.plane.db, "acme")),
            slotbook("ledger", "verify", "--state-dir", paths.state).partition("records,")[2].splitlines()[0],
        )

    world.clock.now += SUM.keep_runs_for
    before = await reports(world)
    for _ in range(2):
        world.clock.advance(seconds=1)
        await world.ledger.upkeep.compact()
    summed = runs_in(store)
    assert (world.ledger.plane.upkeep_fault, any(one.id for one in summed)) == (None, False)
    assert len(summed) < sum(one.count for one in summed) == 1200
    for folder in (paths.projection, paths.ledger / checkpoints.FOLDER):
        shutil.rmtree(folder)
    assert await reports(await world.open(world.boot)) == before
    assert [line.share_percent for line in before[1][0].lines] == [33, 70]


async def test_a_read_only_server_loads_a_checkpoint_and_writes_nothing(paths):
    old, *_ = await busy_world(paths)
    shutil.rmtree(paths.projection)
    before = files_in(paths.state)
    ledger = ReadOnlyLedger(old.config, paths, BootInfo("read-only", None))
    await ledger.close()
    assert ledger.plane.reader.projection.is_deferred
    await ledger._keep_log()
    assert (totals(ledger.plane.reader), files_in(paths.state)) == (totals(old.ledger.plane.reader), before)


async def test_the_ledger_compacts_by_itself(paths, store):
    fill(store, paths.projection, 7)
    ledger = Ledger(Config(), paths, BootInfo("boot", None))
    assert await eventually(lambda: asyncio.to_thread(checkpoints.Checkpoints(store).listed))
    await ledger.close()
    assert segments.is_packed(store, 1)


async def test_a_failure_is_a_fault_and_a_metric_until_it_is_over(paths):
    world = await World(paths).open()
    for number in range(6):
        await world.services.tenants.create(AS_OPERATOR, f"tenant-{number}", None)
    for is_blocked in (True, False):
        blocker = paths.ledger / segments.FOLDER
        blocker.touch() if is_blocked else blocker.unlink()
        await world.ledger.upkeep.compact()
        faults = (await world.ledger.target_state()).faults
        metrics = {sample.name: sample.value for sample in await world.ledger.metrics()}
        assert (any("not being compacted" in fault for fault in faults), metrics["ledger_compacting"]) == (
            is_blocked,
            not is_blocked,
        )


def test_a_new_head_answers_chats_before_it_has_its_history(paths, store, monkeypatch):
    compact(fill(store, paths.projection, 12))
    shutil.rmtree(paths.projection)
    may_load, read_history = threading.Event(), Upkeep._read_history
    monkeypatch.setattr(Upkeep, "_read_history", lambda *arguments: may_load.wait(60) and read_history(*arguments))
    with Standalone(paths, find_devices("node", 1), models=[{"name": "sim", "engine": "simulated"}]) as server:
        report = partial(server.api.get, "/api/v1/usage", params={"tenant": "acme", "from": "2000-01-01"})
        chat = {"model": "sim", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        answered, refused = server.http(server.tenant().key).post("/v1/chat/completions", json=chat), report()
        may_load.set()
        assert (answered.status_code, refused.status_code) == (200, 503)
        assert (refused.json()["error"]["code"], "retry-after" in refused.headers) == ("history_loading", True)
        until(lambda: report().is_success)
        assert report().json()["requests"] == sum(one.tenant == "acme" for one in runs_in(store))

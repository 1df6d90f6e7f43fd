"""Old forms of stored data still open.

`STATE` is a state directory as the first release left it when it was killed. Its last record is a credit of 500.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from cluster.cli.ledger_work import open_for_serving
from cluster.common.errors import SlotbookError
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.common.accounts import ACCOUNTS, TENANTS, account_nanos
from cluster.control.keys.records import KEYS
from cluster.control.models.records import ENGINE_LOADS, MODEL_CHANGES
from cluster.control.registry import SCHEMA
from cluster.control.tenants import CreditAdded
from cluster.ledger import journal_file, location
from cluster.ledger.log import DamagedLog
from cluster.ledger.migrations import last_served_at
from cluster.ledger.next_projection import NextProjection
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.records import Change
from cluster.ledger.stores import Folder, name_of
from tests.support.locations import FIXTURES

STATE = FIXTURES / "state-projection-7"
LAST, USAGE = 19, 18


def lay_out(paths):
    shutil.rmtree(paths.state)
    shutil.copytree(STATE, paths.state)
    paths.projection.mkdir()
    with closing(sqlite3.connect(paths.projection / "projection-7.sqlite")) as db:
        db.executescript(f"PRAGMA synchronous = OFF; {(STATE / 'projection-7.sql').read_text()}")


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-3])


def test_it_opens_whole_and_its_old_projection_goes(paths):
    lay_out(paths)
    state = open_for_serving(Config(), paths)
    assert (account_nanos(state, "tenant-0", "credit"), len(state[KEYS]), len(state[LIVE_BOOKINGS])) == (
        -600 * 10**9,
        5,
        2,
    )
    assert not list(paths.projection.glob("projection-7*"))


def test_a_release_that_was_prepared_beside_the_earlier_one_replays_only_what_came_since(paths, slotbook, monkeypatch):
    lay_out(paths)
    old = (paths.projection / "projection-7.sqlite").read_bytes()
    assert "is prepared" in slotbook("ledger", "prepare", "--state-dir", paths.state)
    assert (paths.projection / "projection-7.sqlite").read_bytes() == old
    writer = Reader(Folder(paths.ledger), Projection(SCHEMA))
    credit = Change(at=writer.state.status.changed_at, actor="op", events=(CreditAdded(tenant="tenant-0", nanos=1),))
    writer.take(writer.log.append([credit]))
    taken, take = [], Reader.take
    monkeypatch.setattr(Reader, "take", lambda reader, record: (taken.append(record.number), take(reader, record)))
    assert (open_for_serving(Config(), paths).differences(writer.state), taken) == ([], [LAST + 1])
    assert Projection(SCHEMA, paths.projection).digests() == writer.projection.digests()
    assert "nothing to prepare" in slotbook("ledger", "prepare", "--state-dir", paths.state)


def test_a_first_start_says_that_it_replays_and_may_be_stopped_at_no_cost(paths, monkeypatch, capsys):
    def take_ten(reader, record):
        if record.number == 11 and not is_resumed:
            raise KeyboardInterrupt
        taken.append(record.number)
        take(reader, record)

    lay_out(paths)
    taken, take, is_resumed = [], Reader.take, False
    monkeypatch.setattr(Reader, "take", take_ten)
    with pytest.raises(KeyboardInterrupt):
        open_for_serving(Config(), paths)
    assert ("ledger prepare" in capsys.readouterr().err, location.last_projected(paths)) == (True, LAST)
    is_resumed = True
    open_for_serving(Config(), paths)
    assert taken == list(range(1, LAST + 1))


def test_two_processes_never_fill_one_projection(paths):
    lay_out(paths)
    with NextProjection(paths.projection).claim(), pytest.raises(SlotbookError, match="Another Slotbook is making"):
        open_for_serving(Config(), paths)


@pytest.mark.parametrize("harm", [Path.unlink, cut_short])
@pytest.mark.parametrize("numbers", [[LAST], [5, 6, 7], [14, 16, 17, LAST], range(1, USAGE)])
def test_damage_before_the_first_start_stops_it_and_is_repaired(paths, slotbook, numbers, harm):
    lay_out(paths)
    whole = open_for_serving(Config(), paths)
    lay_out(paths)
    for number in numbers:
        harm(paths.ledger / name_of(number))
    assert f"Record {numbers[0]} of" in slotbook("ledger", "verify", "--state-dir", paths.state, ok=False)
    for _ in range(2):
        with pytest.raises(DamagedLog, match=f"Record {numbers[0]} of"):
            open_for_serving(Config(), paths)
    assert "Lost" not in slotbook("ledger", "repair", "--state-dir", paths.state)
    repaired = open_for_serving(Config(), paths)
    assert (repaired[ACCOUNTS], repaired[KEYS]) == (whole[ACCOUNTS], whole[KEYS])
    assert repaired[LIVE_BOOKINGS].keys() == whole[LIVE_BOOKINGS].keys()


def test_the_repair_says_what_usage_is_lost(paths, slotbook):
    lay_out(paths)
    (paths.ledger / name_of(USAGE)).unlink()
    assert "Lost: usage of tenant-1" in slotbook("ledger", "repair", "--state-dir", paths.state)


def test_nothing_is_taken_from_the_old_projection_of_another_log(paths, slotbook):
    lay_out(paths)
    shutil.rmtree(paths.ledger)
    shutil.copytree(FIXTURES / "ledger-format-1", paths.ledger)
    assert "of another, longer log" in slotbook("ledger", "repair", "--state-dir", paths.state)
    assert "tenant-0" not in open_for_serving(Config(), paths)[TENANTS]


def test_a_stored_projection_of_this_version_is_what_its_log_gives_today():
    """A start goes on from such a file. If this fails, undo the change or raise the projection's version."""

    def rows(db):
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {table: set(db.execute(f"SELECT * FROM {table}")) for table in tables}

    with closing(sqlite3.connect(":memory:")) as stored:
        stored.executescript((FIXTURES / "projection-12" / "of-ledger-format-1-calendar.sql").read_text())
        fresh = rows(Reader(Folder(FIXTURES / "ledger-format-1-calendar"), Projection(SCHEMA)).projection.db)
        assert rows(stored).items() <= fresh.items()


@pytest.mark.parametrize("name", ["projection-9", "projection-10", "projection-11"])
def test_a_projection_of_an_earlier_release_is_made_again(paths, name):
    usage = "SELECT tenant, day, key, model, tier, requests, input_tokens, output_tokens, charged_nanos FROM usage"
    shutil.copytree(FIXTURES / "ledger-format-1-calendar", paths.ledger, dirs_exist_ok=True)
    paths.projection.mkdir(exist_ok=True)
    with closing(sqlite3.connect(paths.projection / f"{name}.sqlite")) as db:
        db.executescript((FIXTURES / name / "of-ledger-format-1-calendar.sql").read_text())
        before = db.execute(usage).fetchall()
    open_for_serving(Config(), paths)
    (file,) = paths.projection.glob("*.sqlite")
    with closing(sqlite3.connect(file)) as db:
        assert db.execute(usage).fetchall() == before != []


def test_a_log_keeps_its_wakes():
    state = Reader(Folder(FIXTURES / "ledger-format-1-wakes"), Projection(SCHEMA)).state
    (booking,) = state[LIVE_BOOKINGS].values()
    assert (booking.wakes_engine, state[ENGINE_LOADS]["x@a"].value.slowest_wake_s) == (True, 2)


def test_a_log_keeps_the_sizes_that_it_sold():
    state = Reader(Folder(FIXTURES / "ledger-format-1-engine-sizes"), Projection(SCHEMA)).state
    (booking,) = state[LIVE_BOOKINGS].values()
    assert (booking.context, booking.slots, state[ENGINE_LOADS]["m@a"].value.slots) == (131_072, 64, 64)


def test_a_log_keeps_its_cached_input():
    db = Reader(Folder(FIXTURES / "ledger-format-1-cached-input"), Projection(SCHEMA)).projection.db
    assert db.execute("SELECT input_tokens, cached_input_tokens FROM usage").fetchall() == [(1000, 800)]


def test_a_log_keeps_its_users_and_tags():
    db = Reader(Folder(FIXTURES / "ledger-format-1-labels"), Projection(SCHEMA)).projection.db
    assert db.execute("SELECT user, tags, requests FROM usage").fetchall() == [("ann", "eval,prod", 1)]


def test_the_lines_of_a_journal_without_positions_keep_their_places_around_damage():
    first, second, *rest = lines = (FIXTURES / "journals" / "plain.jsonl").read_bytes().splitlines(keepends=True)
    whole = journal_file.decode(b"".join(lines))
    damaged = journal_file.decode(b"".join([first, second.replace(b'"tenant"', b'"te~ant"'), *rest]))
    assert (list(whole.runs), whole.is_damaged) == (list(range(len(lines))), False)
    assert (damaged.runs | {1: whole.runs[1]}, len(damaged.runs), damaged.is_damaged) == (
        whole.runs,
        len(lines) - 1,
        True,
    )


def test_only_a_log_that_records_its_openings_says_until_when_it_served():
    old, new = (
        Reader(Folder(FIXTURES / name), Projection(SCHEMA)).state.status
        for name in ("ledger-format-1", "ledger-format-1-calendar")
    )
    assert (old.changed_at is not None, last_served_at(old), last_served_at(new)) == (True, None, new.changed_at)


def test_verify_names_a_record_that_the_first_release_set_aside(paths, slotbook):
    lay_out(paths)
    (paths.ledger / "000000000020.torn").write_bytes(b"{")
    assert "000000000020.torn" in slotbook("ledger", "verify", "--state-dir", paths.state)


def test_a_log_keeps_its_adapters():
    state = Reader(Folder(FIXTURES / "ledger-format-1-adapters"), Projection(SCHEMA)).state
    adapter = ModelConfig(**state[MODEL_CHANGES]["m"].value.config).adapters["sql"]
    assert (adapter.source, adapter.tenants, adapter.prices.output_mtok) == ("acme/sql", ("acme",), 3)

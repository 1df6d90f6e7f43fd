"""The audit log says who did what, and shows no secret."""

import asyncio
import re
import shutil
from datetime import timedelta

from cluster.control.audit import audit_view
from cluster.control.devices import QUARANTINES
from cluster.control.maintenance import BlockEnded, BlockSet
from cluster.control.plane.actor import Ledger
from cluster.control.registry import SCHEMA
from cluster.ledger.audit_log import AuditEntry, page
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.records import Change
from cluster.ledger.stores import Folder
from cluster.protocol.callers import BootInfo, ChangeContext, sha256
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.reconcile import ReconcileStatus
from tests.support.builders import NOW, actual_state, model, run
from tests.support.locations import FIXTURES
from tests.support.world import AS_OPERATOR, MINUTE


async def test_it_says_who_did_what_and_shows_no_secret(world):
    w = await world()
    ((last,), _) = await w.services.audit.page(1)
    key = await w.services.keys.create(AS_OPERATOR, "acme", "ci", monthly_nanos=100 * MINUTE, concurrency=2)
    origin = ChangeContext(await w.services.sign_ins.with_key(sha256(key.key), sha256("cookie")))
    booking = await w.book(at=60, origin=origin)
    await w.ship(run())
    await w.services.bookings.cancel(origin, booking.id)
    await w.services.feeds.create(origin, "acme")
    await w.services.models.add(AS_OPERATOR, model("new", engine_env={"TOKEN": "hush"}), replace=False)

    entries, _ = await w.services.audit.page(100, after=last.id)
    assert [(entry.by_name, entry.summary.replace(key.id, "KEY")) for entry in reversed(entries[1:])] == [
        ("operator: on the server", "Created KEY (acme: ci)"),
        (
            "operator: on the server",
            "Changed the limits of KEY (acme: ci): monthly budget none → 6.00; concurrency none → 2",
        ),
        ("acme: ci", "Signed in with a key"),
        ("acme: ci", "Booked m for acme: 10m from 2030-01-01T13:00:00Z, on a"),
        ("acme: ci", "Cancelled the booking of m for acme, at a charge of 0.00"),
        ("acme: ci", "Made a new address for the calendar feed of acme"),
    ]
    assert re.match("Added or replaced the model new: .*engine env changed", entries[0].summary)
    ended = entries[2]
    assert (ended.at, ended.by, ended.action, ended.subject) == (
        NOW,
        key.id,
        "booking_ended",
        booking.id,
    )
    assert not re.search("hush|sk-|[0-9a-f]{64}", repr(entries))


async def test_an_entry_has_the_old_and_new_values_of_what_it_changed(world):
    w = await world()

    async def last():
        ((entry,), _) = await w.services.audit.page(1)
        return entry

    async def changed(change):
        await change
        return [(one.field, one.old, one.new) for one in (await last()).changes]

    await w.services.tenants.change(AS_OPERATOR, "acme", monthly_nanos=10**12)
    assert await changed(w.services.tenants.change(AS_OPERATOR, "acme", weight=2.5)) == [("weight", 1, 2.5)]
    lifted = w.services.tenants.change(AS_OPERATOR, "acme", monthly_nanos=None)
    assert await changed(lifted) == [("monthly_budget_nanos", 10**12, None)]
    key = await w.services.keys.create(AS_OPERATOR, "acme", None, concurrency=2, models=("m",))
    assert await changed(w.services.keys.set_limits(AS_OPERATOR, key.id, {"concurrency": 3})) == [("concurrency", 2, 3)]
    await w.services.capacity.change(AS_OPERATOR, {"furthest_start": timedelta(days=7)})
    assert (await last()).summary == "Set version 2 of the limits on bookings: furthest start 90d → 7d"

    extension = w.services.bookings.extend(AS_OPERATOR, (await w.book(at=60)).id, timedelta(minutes=5))
    assert await changed(extension) == [("end", "2030-01-01T13:10:00Z", "2030-01-01T13:15:00Z")]

    def priced(price, token):
        other = model("other", prices={"input_mtok": price}, engine_env={"TOKEN": token})
        return w.services.models.add(AS_OPERATOR, other, replace=True)

    w.ledger.plane.until_observed = lambda: asyncio.sleep(0)  # No reconciler runs here.
    from_the_file = {("prices.input_mtok", "1", "3"), ("prices.output_mtok", "2", None)}
    assert from_the_file <= set(await changed(priced("3", "one")))
    assert await changed(priced("4", "two")) == [("engine_env", "hidden", "hidden"), ("prices.input_mtok", "3", "4")]


async def test_pages_miss_nothing_in_either_direction_and_are_the_same_from_a_new_projection(world, paths):
    w = await world()
    for number in range(7):
        await w.services.tenants.create(AS_OPERATOR, f"team{number}", None)
    everything, has_more = await w.services.audit.page(1000)
    assert ([entry.id for entry in everything], has_more) == (list(range(len(everything), 0, -1)), False)

    older, newer, has_more = [], [], True
    while has_more:
        back, has_more = await w.services.audit.page(3, before=older[-1].id if older else None)
        forth, also = await w.services.audit.page(3, after=newer[0].id if newer else 0)
        older, newer = older + back, forth + newer
        assert has_more == also
    assert older == newer == everything

    shutil.rmtree(paths.projection)
    assert await (await w.open()).services.audit.page(1000, before=everything[0].id + 1) == (everything, False)


async def test_a_start_opens_the_ledger_once_however_many_changes_come_first(world, paths):
    w = await world()
    ((last,), _) = await w.services.audit.page(1)
    ledger = Ledger(w.config, paths, BootInfo("another", None), w.clock)
    await asyncio.gather(*(ledger.plane.services.tenants.create(AS_OPERATOR, name, None) for name in "xyz"))
    await ledger.close()
    entries, _ = await ledger.plane.services.audit.page(100, after=last.id)
    assert [entry.action for entry in entries].count("ledger_opened") == 1


async def test_a_quarantine_is_recorded_once_and_ends_only_when_its_device_is_seen_ready(world):
    w = await world()
    for state in ("restart_required", "unreachable", "restart_required", "ready", "ready"):
        await w.ledger.observe(actual_state([DeviceStatus(w.devices[0], state, "It leaked.")]), ReconcileStatus())
    entries, _ = await w.services.audit.page(100)
    assert [(entry.action, entry.subject) for entry in entries if "quarantine" in entry.action] == [
        ("quarantine_ended", "a"),
        ("quarantine_begun", "a"),
    ]


def test_a_log_with_quarantines_opens():
    reader = Reader(Folder(FIXTURES / "ledger-format-1-quarantines"), Projection(SCHEMA))
    entries, _ = page(reader.projection.db, SCHEMA, 4, None, None)
    assert [audit_view(SCHEMA, reader.state, reader.projection.db, entry).summary for entry in reversed(entries)] == [
        "Quarantined a. Its memory did not come back.",
        "Quarantined b. Its memory did not come back.",
        "Cleared the quarantine of a",
        "Saw a ready again after its quarantine",
    ]
    assert list(reader.state[QUARANTINES]) == ["b"]


def test_every_kind_of_event_has_a_summary_of_one_line():
    views = []
    for folder in FIXTURES.glob("ledger-*"):
        reader = Reader(Folder(folder), Projection(SCHEMA))
        entries, _ = page(reader.projection.db, SCHEMA, 1000, None, None)
        views += [audit_view(SCHEMA, reader.state, reader.projection.db, entry) for entry in entries]
    hostile = BlockSet(block="b", devices=("a",) * 500, start=NOW, end=NOW, reason="one\ntwo\x1b[2J\u202e")
    for event in (hostile, BlockEnded(block="b")):
        entry = AuditEntry(1, Change(at=NOW, actor="a key that is gone", events=(event,)))
        views.append(audit_view(SCHEMA, reader.state, reader.projection.db, entry))

    assert {view.action for view in views} == {kind.model_fields["type"].default for kind in SCHEMA.audited}
    assert all(view.summary.isprintable() and len(view.summary) <= 400 for view in views)

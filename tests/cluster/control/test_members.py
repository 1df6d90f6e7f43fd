"""A member's limits hold across their keys, admins manage members, and archiving ends them all."""

import csv
import io
from datetime import timedelta

import pytest

from cluster.common.errors import Conflict, Forbidden, NotFound, OutOfFunds
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.members.terms import MemberTerms, Roster
from cluster.control.plane.integrity import violations
from cluster.protocol.callers import ChangeContext, sha256
from tests.support.world import AS_OPERATOR, MINUTE


def acting(w, secret):
    return ChangeContext(w.ledger.plane.snapshot.callers[sha256(secret)])


async def enrol(w, member, **terms):
    return acting(w, (await w.services.members.add(AS_OPERATOR, "acme", MemberTerms(member, terms))).key)


async def key_from(w, origin, **terms):
    return acting(w, (await w.services.keys.create(origin, "acme", None, **terms)).key)


def working(w):
    return {caller.key for caller in w.ledger.plane.snapshot.callers.values()}


def roster(*members, remove_absent=False, **terms):
    return Roster("Login", [MemberTerms(member, terms) for member in members], remove_absent)


async def test_a_budget_holds_across_keys_and_outlasts_them_and_a_removal(world):
    w = await world()
    first = await enrol(w, "student001", monthly_nanos=25 * MINUTE)
    second = await key_from(w, first)
    await w.active(origin=first)
    await w.book(at=60, origin=second)
    await w.services.keys.revoke(second, first.caller.key)
    assert working(w) == {second.caller.key}
    with pytest.raises(OutOfFunds, match="the budget of acme/student001 for 2030-01"):
        await w.book(at=120, origin=await key_from(w, second))
    await w.book(at=120, origin=await enrol(w, "student002", monthly_nanos=25 * MINUTE))

    await w.run(minutes=11)
    await w.services.members.remove(AS_OPERATOR, "acme", "student001")
    again = await enrol(w, "student001", monthly_nanos=25 * MINUTE)
    with pytest.raises(OutOfFunds):
        await w.book(at=180, minutes=16, origin=again)
    assert second.caller.key not in working(await w.open())


async def test_a_members_booking_serves_all_their_keys_and_an_admins_the_whole_tenant(world):
    w = await world()
    student, other = await enrol(w, "student001"), await enrol(w, "student002")
    own = await w.active(origin=student)
    shared = await w.active(origin=await enrol(w, "teacher001", role="admin"))
    later = await key_from(w, student)
    published = {booking.id: booking for booking in w.ledger.plane.snapshot.routes["m"].bookings}
    served = [[published[b.id].is_for("acme", who.caller.key) for who in (later, other)] for b in (own, shared)]
    assert served == [[True, False], [True, True]]
    await w.services.bookings.extend(later, own.id, timedelta(minutes=1))

    for member in ("student001", "teacher001"):
        await w.services.members.remove(AS_OPERATOR, "acme", member)
    assert list(w.state[LIVE_BOOKINGS]) == [shared.id]


async def test_a_member_may_be_denied_booking_and_never_takes_all_that_the_tenant_may(world):
    w = await world()
    student = await enrol(w, "student001")
    booking = await w.book(at=60, origin=student)
    for asked in ({"at": 65}, {"at": 120, "minutes": 365 * 1440}):
        with pytest.raises(Conflict, match="student001 shares the GPUs with the rest of acme"):
            await w.book(origin=student, **asked)
    await w.services.members.change(AS_OPERATOR, "acme", "student001", {"may_book": False})
    denied = await key_from(w, student)
    for attempt in (w.book(at=90, origin=denied), w.services.bookings.extend(denied, booking.id, timedelta(hours=1))):
        with pytest.raises(Forbidden, match="student001 may not book"):
            await attempt
    assert (await w.services.bookings.cancel(denied, booking.id)).state == "cancelled"


async def test_only_an_admin_with_an_unlimited_key_manages_members(world):
    w = await world()
    teacher, student = await enrol(w, "teacher001", role="admin", concurrency=5), await enrol(w, "student001")
    tenant_key = await key_from(w, AS_OPERATOR)
    refused = [student, await key_from(w, teacher, concurrency=1), await key_from(w, tenant_key)]
    for origin in refused:
        for attempt in (
            w.services.members.change(origin, "acme", "student001", {"role": "admin"}),
            w.services.members.add(origin, "acme", MemberTerms("new", {})),
            w.services.members.preview_import(origin.caller, "acme", roster("new")),
            w.services.members.remove(origin, "acme", "student001"),
            w.services.keys.create(origin, "acme", None, member="teacher001"),
        ):
            with pytest.raises(Forbidden):
                await attempt
    for number, origin in enumerate((teacher, tenant_key)):
        assert (await w.services.members.add(origin, "acme", MemberTerms(f"new{number}", {}))).keys == 1

    given = await key_from(w, teacher, member="student001")
    await w.services.keys.revoke(AS_OPERATOR, teacher.caller.key)
    assert (given.caller.key in working(w), refused[1].caller.key in working(w)) == (True, False)
    with pytest.raises(NotFound):
        await w.services.keys.revoke(student, "acme/student001")


async def test_where_only_the_operator_makes_keys_an_admin_adds_nobody(world):
    w = await world(gateway={"made_keys": 0})
    with pytest.raises(Forbidden, match="only the operator"):
        await w.services.members.import_roster(await enrol(w, "teacher001", role="admin"), "acme", roster("new"))


async def test_a_roster_of_200_is_imported_once_and_a_dry_run_or_a_repeat_records_nothing(world, paths):
    w = await world()
    people = roster(*(f"student{n:03}" for n in range(200)), monthly_nanos=5, name="=1+1")
    before = sorted(paths.ledger.iterdir())
    shown = await w.services.members.preview_import(AS_OPERATOR.caller, "acme", people)
    assert (len(shown.added), sorted(paths.ledger.iterdir())) == (200, before)

    done = await w.services.members.import_roster(AS_OPERATOR, "acme", people, shown.confirmation)
    rows = list(csv.DictReader(io.StringIO(done.keys_csv.removeprefix("\ufeff"))))
    assert [acting(w, row["key"]).caller.member for row in rows] == [row["member"] for row in rows] == shown.added
    assert {row["name"] for row in rows} == {"'=1+1"}
    assert not any(rows[0]["key"].encode() in file.read_bytes() for file in paths.ledger.iterdir())

    before = sorted(paths.ledger.iterdir())
    again = await w.services.members.import_roster(AS_OPERATOR, "acme", people)
    assert (again.unchanged, again.keys_csv, sorted(paths.ledger.iterdir())) == (200, None, before)
    with pytest.raises(Conflict, match="changed since"):
        await w.services.members.import_roster(AS_OPERATOR, "acme", people, shown.confirmation)


async def test_a_later_roster_changes_only_what_it_gives_and_removes_only_when_asked(world):
    w = await world()
    await enrol(w, "teacher001", role="admin")
    await w.services.members.import_roster(AS_OPERATOR, "acme", roster("stays", "leaves", concurrency=2))
    kept = await w.services.members.import_roster(AS_OPERATOR, "acme", roster("stays", "joins", monthly_nanos=5))
    assert (kept.added, kept.changed) == (["joins"], {"stays": ["monthly_budget"]})
    assert (kept.absent, kept.removed, len(working(w))) == (["leaves"], [], 4)
    done = await w.services.members.import_roster(AS_OPERATOR, "acme", roster("stays", "joins", remove_absent=True))
    assert (done.removed, done.keys, done.unchanged, len(working(w))) == (["leaves"], 1, 2, 3)


async def test_archiving_ends_everything_as_previewed_and_keeps_the_history(world):
    w = await world(capacity={"cancel_fee_percent": 100})
    secret = (await w.services.members.add(AS_OPERATOR, "acme", MemberTerms("student001", {}))).key
    await w.services.sign_ins.with_key(sha256(secret), "cookie")
    for origin in (AS_OPERATOR, student := acting(w, secret)):
        await w.services.feeds.create(origin, "acme")
    running = await w.active(origin=student)
    stale = await w.services.archive.preview(AS_OPERATOR.caller, "acme")
    await w.book(at=60)
    await w.run(minutes=2)
    with pytest.raises(Conflict, match="changed since"):
        await w.services.archive.archive(AS_OPERATOR, "acme", stale.confirmation)
    shown = await w.services.archive.preview(AS_OPERATOR.caller, "acme")
    assert (shown.members, shown.keys, shown.sign_ins, shown.feeds, len(shown.bookings)) == (1, 1, 1, 2, 2)

    await w.services.archive.archive(AS_OPERATOR, "acme", shown.confirmation)
    snapshot = (await w.open()).ledger.plane.snapshot
    assert (snapshot.callers, snapshot.sign_ins, snapshot.feeds, w.state[LIVE_BOOKINGS]) == ({}, {}, {}, {})
    (group,) = (await w.usage("member", tenant="acme")).groups
    assert (group["group"], group["charged_nanos"]) == ({"member": "student001"}, 2 * MINUTE)
    assert ((await w.statement(running)).charged_nanos, violations(w.state)) == (2 * MINUTE, [])
    for attempt in (w.book(), key_from(w, AS_OPERATOR), enrol(w, "new"), w.services.feeds.create(AS_OPERATOR, "acme")):
        with pytest.raises(Conflict, match="acme is archived"):
            await attempt

    await w.services.tenants.create(AS_OPERATOR, "sole", None)
    await w.book("pair", at=60, minutes=365 * 1440, tenant="sole")
    await w.services.archive.restore(AS_OPERATOR, "acme")
    assert {(await enrol(w, "student001")).caller.key} == working(w)

"""The waitlist on the real ledger: who gets room when it appears, on what terms, and what ends an entry."""

import asyncio
from datetime import timedelta

import pytest

from cluster.booking.recurrence import Recurrence
from cluster.common.errors import Refusal, Unavailable
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.calendar import CalendarQuery, CalendarView
from cluster.control.keys.records import KEYS
from cluster.control.members.terms import MemberTerms
from cluster.control.plane.integrity import violations
from cluster.control.registry import SCHEMA
from cluster.control.waitlist import decisions, seller
from cluster.control.waitlist.records import WAITING, all_entries
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from cluster.protocol.booking import NO_MODEL, Seat
from cluster.protocol.callers import OPERATOR, ChangeContext, QuotaKey, sha256
from cluster.protocol.heartbeat import Heartbeat
from tests.support.builders import NOW, after, gpu
from tests.support.locations import FIXTURES
from tests.support.world import AS_ACME, AS_OPERATOR, BERLIN, MINUTE, World


async def refusal(call):
    with pytest.raises(Refusal) as refused:
        await call
    return refused.value


async def full(paths, minutes=60, **config):
    """Returns a world whose one device is booked from minute 60, and that booking."""
    w = await World(paths, "a", **config).open()
    return w, await w.book(at=60, minutes=minutes)


async def cancel(w, booking):
    await w.services.bookings.cancel(AS_OPERATOR, booking.id)
    await w.look()


async def shown(w, entry):
    return await w.services.waitlist.get(OPERATOR, entry.id)


async def states(w, *entries):
    return [(await shown(w, entry)).state for entry in entries]


async def booking_of(w, entry):
    return await w.services.bookings.get(OPERATOR, (await shown(w, entry)).booking)


async def key_of(w, tenant="acme", **terms):
    key = await w.services.keys.create(AS_OPERATOR, tenant, None, **terms)
    return ChangeContext(w.ledger.plane.callers()[sha256(key.key)])


@pytest.mark.parametrize("what", [{}, {"seat": Seat(30)}, {"name": NO_MODEL, "gpus": 1}], ids=["gpu", "seat", "bare"])
async def test_every_kind_waits_for_its_window_and_is_booked_and_served(paths, what):
    w = await World(paths, "a").open()
    await w.profile()
    taken = await w.book("other", at=60, minutes=60)
    entry = await w.wait(at=70, **what)
    await w.run(minutes=10)
    assert await states(w, entry) == ["waiting"]

    await cancel(w, taken)
    booking = await booking_of(w, entry)
    assert (booking.kind, booking.start, booking.waitlist_entry) == (entry.kind, after(minutes=70), entry.id)
    assert booking.price_nanos == entry.max_price_nanos
    await w.run(minutes=75)
    assert ((await w.view(booking)).state, violations(w.state)) == ("completed", [])


async def test_entries_are_booked_in_order_and_one_that_cannot_use_the_room_blocks_nobody(paths):
    w, taken = await full(paths)
    await w.book(at=120)
    entries = [await w.wait(at=60, minutes=minutes) for minutes in (65, *[30] * 9)]
    entries.append(await w.wait(at=90, minutes=30))
    await cancel(w, taken)
    assert await states(w, *entries) == ["waiting", "booked", *["waiting"] * 8, "booked"]


@pytest.mark.parametrize("newcomer", ["book", "extend", "wait"])
async def test_no_new_request_takes_the_room_even_in_the_same_record_as_the_cancellation(paths, newcomer):
    w, taken = await full(paths)
    before = await w.book(at=50)
    others = [await w.wait(at=55) for _ in range(9)]
    entry = await w.wait(at=60)
    await w.look()
    new = {
        "book": lambda: w.book(at=60),
        "extend": lambda: w.services.bookings.extend(AS_OPERATOR, before.id, timedelta(minutes=5)),
        "wait": lambda: w.wait(at=60),
    }[newcomer]
    _, late = await asyncio.gather(w.services.bookings.cancel(AS_OPERATOR, taken.id), new(), return_exceptions=True)
    assert (late.state == "waiting") if newcomer == "wait" else (late.code == "no_capacity")
    assert await states(w, entry, *others) == ["booked", *["waiting"] * 9]


async def test_room_that_appears_unnoticed_goes_to_the_earlier_entry_though_a_later_one_finds_it(paths, monkeypatch):
    """A changeover that has become shorter is such room. Here a cancellation is taken to be too far away to matter."""
    w, taken = await full(paths)
    await w.book(at=120)
    entries = [await w.wait(at=60, minutes=minutes) for minutes in (*[65] * 5, 30)]
    await w.look()
    entries.append(await w.wait(at=60, minutes=30))
    monkeypatch.setattr(seller, "reach_of_moves", lambda *_: (after(days=9), after(days=9)))
    await cancel(w, taken)
    assert await states(w, *entries) == [*["waiting"] * 5, "booked", "waiting"]


async def test_moves_carry_room_to_an_entry_for_another_day(paths):
    w = await World(paths, "ab").open()
    taken = await w.active(minutes=70)
    long = await w.book(at=60, minutes=3000)
    await w.services.maintenance.schedule(
        AS_OPERATOR, tuple(taken.devices), after(minutes=3070), timedelta(hours=1), None
    )
    entry = await w.wait(at=3050, minutes=60)
    await w.look()
    assert await states(w, entry) == ["waiting"]
    await cancel(w, taken)
    assert (await booking_of(w, entry)).devices == long.devices


async def test_a_deadline_takes_the_earliest_window_at_once_or_when_it_appears(paths):
    w, taken = await full(paths)
    at_once, entry = await w.wait(at=60, by=130), await w.wait(at=55, minutes=20, by=125)
    assert (await booking_of(w, at_once)).start == after(minutes=120)
    assert (await booking_of(w, at_once)).no_fee_until is None and entry.state == "waiting"
    await w.run(minutes=80)
    await cancel(w, taken)
    assert (await booking_of(w, entry)).booked_start == after(minutes=80)


@pytest.mark.parametrize("room", ["new device", "returning device", "ended maintenance", "undone drain"])
async def test_room_also_comes_of_devices(paths, room):
    w = await World(paths, [gpu("a"), gpu("b", "two")][: 1 + (room != "new device")]).open()
    if room == "ended maintenance":
        block = await w.services.maintenance.schedule(AS_OPERATOR, ("b",), None, timedelta(days=1), None)
    if room == "undone drain":
        await w.services.nodes.drain(AS_OPERATOR, "two")
    w.lost = {"b"} if room == "returning device" else set()
    await w.look()
    await w.book(at=60)
    entry = await w.wait(at=60)
    await w.look()
    assert await states(w, entry) == ["waiting"]

    w.lost, w.devices = set(), [gpu("a"), gpu("b", "two")]
    if room == "ended maintenance":
        await w.services.maintenance.end(AS_OPERATOR, block.id)
    if room == "undone drain":
        await w.services.nodes.undo_drain(AS_OPERATOR, "two")
    await w.look()
    assert (await booking_of(w, entry)).devices == ["b"]


async def test_with_no_device_in_service_an_entry_needs_its_own_highest_price(paths):
    w = await World(paths, "a").open()
    w.lost = {"a"}
    await w.look()
    assert (await refusal(w.wait(at=60))).param == "max_price_nanos"
    entry = await w.wait(at=60, max_price_nanos=10 * MINUTE)
    w.lost = set()
    await w.look()
    assert await states(w, entry) == ["booked"]


async def test_a_booking_that_has_lost_its_device_gets_room_before_the_waitlist(paths):
    w = await World(paths, "ab").open()
    first, stranded = await w.book(at=60), await w.book(at=60)
    entry = await w.wait(at=60)
    w.lost = set(stranded.devices)
    await w.look()
    await cancel(w, first)
    assert ((await w.view(stranded)).devices, await states(w, entry)) == (first.devices, ["waiting"])


async def test_an_entry_above_its_price_says_so_and_takes_a_cheaper_device_when_that_is_free(paths):
    devices = [gpu("a", type="Small"), gpu("b", type="Big")]
    w = await World(paths, devices, prices={"gpu_hour": {"Small": "3.60", "Big": "7.20"}}).open()
    cheap, dear = await w.book(at=60), await w.book(at=60)
    thrifty, anything = await w.wait(at=60, max_price_nanos=15 * MINUTE), await w.wait(at=60)
    assert anything.max_price_nanos == 20 * MINUTE
    await cancel(w, dear)
    assert await states(w, thrifty, anything) == ["waiting", "booked"]
    assert "at least 1.20, above its highest price of 0.90" in (await shown(w, thrifty)).hindrance.message
    await cancel(w, cheap)
    assert (await booking_of(w, thrifty)).price_nanos == 10 * MINUTE


async def test_the_balance_of_that_moment_counts_and_credit_lets_the_entry_through(paths):
    w, taken = await full(paths)
    await w.services.tenants.create(AS_OPERATOR, "paid", MINUTE)
    poor, too_late = await w.wait(at=60, tenant="paid"), await w.wait(at=80, minutes=20, tenant="paid")
    await cancel(w, taken)
    assert (await shown(w, poor)).hindrance.code == "insufficient_quota"
    await w.services.tenants.add_credit(AS_OPERATOR, "paid", 9 * MINUTE)
    await w.look()
    assert await states(w, poor) == ["booked"]
    await w.run(minutes=81)
    assert "It could not be booked. This costs 1.20" in (await shown(w, too_late)).reason


async def test_money_that_gateways_hold_idle_is_recalled_before_the_next_entry_is_tried(paths):
    w, taken = await full(paths)
    await w.services.tenants.create(AS_OPERATOR, "paid", 10 * MINUTE)
    first, second, balance = await w.wait(at=60, tenant="paid"), await w.wait(at=60), QuotaKey("balance", "paid")
    await w.services.bookings.cancel(AS_OPERATOR, taken.id)
    assert (await w.ledger.report(Heartbeat(w.gateway, wanted={balance: MINUTE}))).granted[balance]

    async def give_back(**_):
        if "paid" in w.ledger.plane.snapshot.recalled:
            await w.ledger.report(Heartbeat(w.gateway))

    w.ledger.plane.publisher.until_known = give_back
    await w.ledger.plane.waitlist.catch_up()
    assert await states(w, first, second) == ["booked", "waiting"]


async def test_a_limit_holds_an_entry_back_or_moves_it_behind_the_tenants_own_booking(paths):
    w = await World(paths, "ab", capacity={"gpus_at_once": 1}).open()
    await w.services.tenants.create(AS_OPERATOR, "rival", None)
    await w.book(at=60, minutes=30)
    taken = await w.book(at=60, minutes=60, tenant="rival")
    await w.services.maintenance.schedule(AS_OPERATOR, ("a",), after(minutes=90), timedelta(hours=1), None)
    fixed, flexible = await w.wait(at=60), await w.wait(at=60, by=110)
    await cancel(w, taken)
    assert (await shown(w, fixed)).hindrance.code == "limit_exceeded"
    assert (await booking_of(w, flexible)).start == after(minutes=90)


async def test_only_a_lack_of_room_may_wait(paths):
    w, _ = await full(paths, capacity={"longest_booking": "1h", "furthest_start": "1d"})
    await w.services.tenants.create(AS_OPERATOR, "paid", MINUTE)
    refused = {
        "model_not_found": w.wait("unknown", at=60),
        "limit_exceeded": w.wait(at=60, minutes=61),
        "not_profiled": w.wait(at=60, seat=Seat(30)),
        "does_not_fit": w.wait(NO_MODEL, at=60, gpus=2),
        "price_too_high": w.wait(at=60, max_price_nanos=9 * MINUTE),
        "insufficient_quota": w.wait(at=200, tenant="paid"),
        "in_the_past": w.wait(at=-5, by=100),
        "model_not_allowed": w.wait(at=60, origin=await key_of(w, models=("other",))),
    }
    assert [(await refusal(call)).code for call in refused.values()] == list(refused)
    assert (await refusal(w.wait(at=60, by=2000))).code == "limit_exceeded"
    for terms in (
        {},
        {"at": 60, "by": 69},
        {"at": 60, "notice": 61},
        {"at": 60, "repeat": Recurrence(BERLIN, count=2)},
    ):
        assert (await refusal(w.wait(**terms))).code == "invalid_value"
    assert all_entries(w.state) == []


async def test_an_entry_lapses_when_its_notice_can_no_longer_be_given(paths):
    w, taken = await full(paths)
    early, late, later = await w.wait(at=70, notice=30), await w.wait(at=70), await w.wait(at=60, by=125, notice=40)
    await w.run(minutes=41)
    assert (await shown(w, early)).reason == "No room came in time."
    await w.run(minutes=28)
    await cancel(w, taken)
    assert await states(w, early, late) == ["lapsed", "booked"]
    assert (await booking_of(w, later)).start == after(minutes=109)


async def test_a_booking_that_came_unannounced_can_be_cancelled_with_no_fee_for_the_time_of_notice(paths):
    w = await World(paths, "a", capacity={"cancel_notice": "2h", "cancel_fee_percent": 50}).open()
    taken = await w.book(at=150)
    entry = await w.wait(at=150, origin=AS_ACME)
    await cancel(w, taken)
    await w.run(minutes=119)
    assert (await booking_of(w, entry)).cancel_fee_nanos == 0
    await w.run(minutes=1)
    assert (await booking_of(w, entry)).cancel_fee_nanos == 5 * MINUTE


async def test_the_booking_is_the_members_own_and_comes_out_of_their_budget(paths):
    w, taken = await full(paths)
    await w.services.members.add(AS_OPERATOR, "acme", MemberTerms("ann", {"monthly_nanos": 15 * MINUTE}))
    ann = await key_of(w, member="ann")
    first, second = await w.wait(at=60, origin=ann), await w.wait(at=70, origin=ann)
    await cancel(w, taken)
    booking = await booking_of(w, first)
    assert (booking.member, booking.keys, booking.owner_keys) == ("ann", ["acme/ann"], [ann.caller.key, "acme/ann"])
    assert "the budget of acme/ann" in (await shown(w, second)).hindrance.message


@pytest.mark.parametrize("cause", ["revoked", "expired", "removed", "archived", "no longer served"])
async def test_an_entry_lapses_with_whatever_it_rests_on(paths, cause):
    w, taken = await full(paths)
    await w.services.members.add(AS_OPERATOR, "acme", MemberTerms("ann", {}))
    ann = await key_of(w, member="ann", expires_at=after(minutes=30))
    entry = await w.wait("other", at=60, origin=ann)
    await {
        "revoked": lambda: w.services.keys.revoke(AS_OPERATOR, ann.caller.key),
        "expired": lambda: w.run(minutes=31),
        "removed": lambda: w.services.members.remove(AS_OPERATOR, "acme", "ann"),
        "archived": lambda: w.services.archive.archive(AS_OPERATOR, "acme"),
        "no longer served": lambda: w.services.models.remove(AS_OPERATOR, "other"),
    }[cause]()
    await cancel(w, taken)
    assert cause in (await shown(w, entry)).reason and not w.state[LIVE_BOOKINGS]


async def test_an_entry_is_seen_and_withdrawn_only_by_those_whose_it_is(paths):
    w, taken = await full(paths)
    await w.services.tenants.create(AS_OPERATOR, "rival", None)
    for name in ("ann", "bob"):
        await w.services.members.add(AS_OPERATOR, "acme", MemberTerms(name, {}))
    ann, bob, rival = await key_of(w, member="ann"), await key_of(w, member="bob"), await key_of(w, "rival")
    waitlist, gone, kept = w.services.waitlist, await w.wait(at=60, origin=ann), await w.wait(at=60, origin=ann)
    for stranger in (bob, rival):
        assert await waitlist.find(stranger.caller, None, None, None, 10) == []
        assert (await refusal(waitlist.withdraw(stranger, gone.id))).code == "entry_not_found"
    assert (await refusal(waitlist.withdraw(await key_of(w, concurrency=1), gone.id))).code == "wrong_key"
    assert [(await waitlist.withdraw(ann, gone.id)).state for _ in range(2)] == ["withdrawn"] * 2
    assert await waitlist.find(ann.caller, None, None, kept.id, 10) == [await shown(w, gone)]
    await cancel(w, taken)
    assert (await refusal(waitlist.withdraw(ann, kept.id))).code == "already_booked"


async def test_only_the_operator_sees_unmet_demand(paths):
    w, _ = await full(paths)
    lapsed, waiting, withdrawn = await w.wait(at=60), await w.wait(NO_MODEL, at=90, gpus=1), await w.wait(at=90)
    await w.services.waitlist.withdraw(AS_OPERATOR, withdrawn.id)
    await w.run(minutes=61)

    async def unmet(caller, start=NOW):
        page = await w.services.calendar.page(caller, CalendarQuery(start, after(minutes=200)))
        demand = CalendarView.model_validate_json(page).unmet_demand
        return demand and [(one.id, one.state, one.gpus) for one in demand]

    assert await unmet(OPERATOR) == [(lapsed.id, "lapsed", 1), (waiting.id, "waiting", 1)]
    assert await unmet(OPERATOR, after(minutes=80)) == [(waiting.id, "waiting", 1)]
    assert await unmet(AS_ACME.caller) is None


async def test_entries_are_bounded_for_a_member_for_a_tenant_and_in_all(paths, monkeypatch):
    for name, most in {"MOST_OF_A_MEMBER": 1, "MOST_OF_A_TENANT": 2, "MOST_IN_ALL": 3, "_TURNOVER": 2}.items():
        monkeypatch.setattr(decisions, name, most)
    w, _ = await full(paths)
    await w.services.tenants.create(AS_OPERATOR, "rival", None)
    await w.services.members.add(AS_OPERATOR, "acme", MemberTerms("ann", {}))
    ann = await key_of(w, member="ann")
    await w.services.waitlist.withdraw(ann, (await w.wait(at=60, origin=ann)).id)
    for terms, text in (({"origin": ann}, "ann may have 1"), ({}, "acme may have 2"), ({"tenant": "rival"}, "is full")):
        await w.wait(at=60, **terms)
        assert text in (await refusal(w.wait(at=60, **terms))).message
    await w.services.waitlist.withdraw(ann, (await w.services.waitlist.find(ann.caller, None, True, None, 1))[0].id)
    assert "2 times in 7 days" in (await refusal(w.wait(at=60, origin=ann))).message


async def test_a_repeated_request_a_failed_write_and_a_restart_book_the_first_entry_once(paths, monkeypatch):
    w, taken = await full(paths)
    once = ChangeContext(OPERATOR, "key", "request")
    first, again, second = await w.wait(at=60, origin=once), await w.wait(at=60, origin=once), await w.wait(at=60)
    await w.services.bookings.cancel(AS_OPERATOR, taken.id)

    def fail(changes):
        raise OSError("The disk is full.")

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(w.ledger.plane.reader.log, "append", fail)
        await w.ledger.plane.waitlist.catch_up()
    await w.look()
    assert (again.id, await states(w, first, second)) == (first.id, ["booked", "waiting"])
    third = await w.wait(at=60)
    await w.services.bookings.cancel(AS_OPERATOR, (await shown(w, first)).booking)
    w.ledger.plane.reader.projection.db.close()
    await w.open()
    assert (await states(w, second, third), len(w.state[LIVE_BOOKINGS])) == (["booked", "waiting"], 1)


async def test_idle_ticks_quotes_and_bookings_that_end_on_time_try_no_entry(paths, monkeypatch):
    w, _ = await full(paths)
    await w.profile()
    await w.wait(at=60)
    await w.look()
    tried = []
    monkeypatch.setattr(seller, "booking_events", lambda sale, entry: tried.append(entry) or ())
    await w.active(minutes=1)
    await w.run(minutes=2)
    await w.services.bookings.preview_cancellation(OPERATOR, next(iter(w.state[LIVE_BOOKINGS])))
    await w.book(at=200)
    await w.look()
    assert tried == []


def test_a_stored_log_of_the_waitlist_opens_whole():
    state = Reader(Folder(FIXTURES / "ledger-format-1-waitlist"), Projection(SCHEMA)).state
    found = [(entry.state, entry.terms.request.kind) for entry in all_entries(state)]
    assert found == [("withdrawn", "gpu"), ("lapsed", "gpu"), ("booked", "seat"), ("waiting", "bare")]
    (key,) = state[KEYS]
    assert [b.made_by for b in state[LIVE_BOOKINGS].values() if b.waited] == [key]
    assert [entry.terms.notice for entry in state[WAITING].values()] == [timedelta(minutes=5)]

"""These tests cover keys, roles, and requests that are repeated."""

import asyncio

import pytest

from cluster.common.errors import Conflict, Forbidden, Invalid, NotFound, OutOfFunds, Unauthenticated
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.protocol.callers import OPERATOR, Caller, ChangeContext, QuotaKey, sha256
from cluster.protocol.heartbeat import Heartbeat
from tests.support.builders import after
from tests.support.world import AS_OPERATOR, MINUTE


async def callers(w):
    return (await w.ledger.watch(None)).callers


async def key_from(w, origin, **limits):
    made = await w.services.keys.create(origin, "acme", None, **limits)
    return ChangeContext((await callers(w))[sha256(made.key)])


async def now_known(w, origin):
    return next((caller for caller in (await callers(w)).values() if caller.key == origin.caller.key), None)


async def test_a_repeated_request_changes_nothing_even_after_a_restart(world):
    w = await world()
    for_key, for_booking = ChangeContext(OPERATOR, "one", "body"), ChangeContext(OPERATOR, "two", "body")
    key = await w.services.keys.create(for_key, "acme", None)
    racing = await asyncio.gather(*(w.book(at=60, origin=for_booking) for _ in range(5)))

    again = await (await w.open()).services.keys.create(for_key, "acme", None)
    assert (again.id, again.key, len(await w.services.keys.find("acme"))) == (key.id, None, 1)
    assert {booking.id for booking in (*racing, await w.book(at=60, origin=for_booking))} == w.state[
        LIVE_BOOKINGS
    ].keys()
    with pytest.raises(Conflict, match="different request"):
        await w.services.keys.create(ChangeContext(OPERATOR, "one", "another body"), "acme", None)


async def test_keys_are_stored_hashed(world, paths):
    w = await world()
    key = await w.services.keys.create(AS_OPERATOR, "acme", None)
    stored = b"".join(path.read_bytes() for path in paths.state.rglob("*") if path.is_file())
    assert (sha256(key.key).encode() in stored, key.key.encode() in stored) == (True, False)
    with pytest.raises(NotFound):
        await w.services.keys.revoke(ChangeContext(Caller("k", "rival")), key.id)


async def test_a_change_of_limits_leaves_the_others_alone(world):
    w = await world()
    key = await w.services.keys.create(AS_OPERATOR, "acme", None, models=("m",), expires_at=after(days=1))
    changed = await w.services.keys.set_limits(AS_OPERATOR, key.id, {"monthly_nanos": 5, "expires_at": None})
    assert (changed.models, changed.expires_at, changed.monthly_budget_nanos) == (["m"], None, 5)
    with pytest.raises(Invalid, match="expired already"):
        await w.services.keys.create(AS_OPERATOR, "acme", None, expires_at=after(days=-1))
    with pytest.raises(NotFound):
        await w.services.keys.set_limits(AS_OPERATOR, key.id, {"models": ("typo",)})
    assert len(await w.services.keys.find("acme")) == 1


async def test_the_operators_key_is_recorded_once_replaced_by_a_new_one_and_never_revived(world):
    w = await world()
    for given, known in [("first", "first"), ("first", "first"), (None, "first"), ("second", "second")]:
        await w.open(operator_sha256=given)
        assert list(await callers(w)) == [known]
    (key,) = await w.services.keys.find(None, "operator")
    reader = await w.services.keys.create(AS_OPERATOR, None, "auditor", "reader")
    await w.services.keys.revoke(AS_OPERATOR, key.id)
    assert await callers(await w.open(operator_sha256="second")) == {
        sha256(reader.key): Caller(reader.id, is_reader=True)
    }


async def test_a_key_that_a_tenant_made_stays_within_what_the_operator_later_does_to_its_parent(world):
    w = await world()
    parent = await key_from(w, AS_OPERATOR, models=("m", "other"), expires_at=after(days=2))
    plain, narrow = await key_from(w, parent), await key_from(w, parent, models=("m",), expires_at=after(days=9))
    assert (plain.caller.models, narrow.caller.expires_at) == ({"m", "other"}, after(days=2))
    with pytest.raises(Forbidden, match="may use only m, other"):
        await key_from(w, parent, models=("pair",))

    await w.services.keys.set_limits(AS_OPERATOR, parent.caller.key, {"models": ("other",), "expires_at": None})
    assert not any(map((await now_known(w, narrow)).may_use, ("m", "other", "pair")))
    assert [(key.models, key.expires_at) for key in await w.services.keys.find("acme")] == [
        (["other"], None),
        (["other"], None),
        ([], after(days=9)),
    ]

    await w.services.keys.revoke(AS_OPERATOR, parent.caller.key)
    assert await callers(await w.open()) == {}
    with pytest.raises(Unauthenticated):  # as from a gateway that has not heard yet
        await key_from(w, parent)


async def test_a_parents_budget_covers_the_bookings_and_unshipped_usage_of_its_keys(world):
    w = await world()
    parent = await key_from(w, AS_OPERATOR, monthly_nanos=25 * MINUTE)
    first, second = await key_from(w, parent), await key_from(w, parent, monthly_nanos=99 * MINUTE)
    booking = await w.book(at=60, origin=first)
    await w.ledger.report(Heartbeat("far", leased={QuotaKey("spend", "acme", first.caller.key, "2030-01"): 6 * MINUTE}))
    with pytest.raises(OutOfFunds, match=f"key {parent.caller.key} for 2030-01 has 0.54 left"):
        await w.book(at=120, origin=second)
    with pytest.raises(Forbidden):
        await w.services.bookings.cancel(second, booking.id)
    await w.services.bookings.cancel(ChangeContext(await now_known(w, parent)), booking.id)
    assert (await w.book(at=120, origin=second)).state == "scheduled"


async def test_who_may_make_and_revoke_keys_and_how_many(world):
    w = await world(gateway={"made_keys": 1})
    parent, other = await key_from(w, AS_OPERATOR, models=("m",)), await key_from(w, AS_OPERATOR)
    made = await key_from(w, other)
    with pytest.raises(Forbidden, match="cannot make others"):
        await key_from(w, made)
    for origin, key in [(made, other), (parent, made)]:
        with pytest.raises(Forbidden, match="revoke only itself"):
            await w.services.keys.revoke(origin, key.caller.key)
    with pytest.raises(Conflict, match="Revoke one"):
        await key_from(w, other)

    for _ in range(4):
        await w.services.keys.revoke(parent, (await key_from(w, parent)).caller.key)
    with pytest.raises(Conflict, match="4 keys in a day"):
        await key_from(w, parent)
    w.clock.advance(days=1)
    assert (await key_from(w, parent)).caller.parent.key == parent.caller.key

    with pytest.raises(Forbidden, match="only the operator"):
        await key_from(await world(gateway={"made_keys": 0}), other)

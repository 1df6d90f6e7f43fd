"""Keys, roles, and requests that are repeated."""

import asyncio

import pytest

from cluster.errors import Conflict, Invalid, NotFound
from cluster.ledger.callers import OPERATOR, Ask, Caller, sha256
from tests.support.builders import after
from tests.support.world import ASK


async def callers(w):
    return (await w.ledger.watch(None)).callers


async def test_a_repeated_request_changes_nothing_even_after_a_restart(world):
    w = await world()
    for_key, for_booking = Ask(OPERATOR, "one", "body"), Ask(OPERATOR, "two", "body")
    key = await w.ledger.create_key(for_key, "acme", None)
    racing = await asyncio.gather(*(w.book(at=60, ask=for_booking) for _ in range(5)))

    again = await (await w.open()).ledger.create_key(for_key, "acme", None)
    assert (again.id, again.key, len(await w.ledger.keys("acme"))) == (key.id, None, 1)
    assert {booking.id for booking in (*racing, await w.book(at=60, ask=for_booking))} == w.books.live.keys()
    with pytest.raises(Conflict, match="different request"):
        await w.ledger.create_key(Ask(OPERATOR, "one", "another body"), "acme", None)


async def test_keys_are_stored_hashed(world, paths):
    w = await world()
    key = await w.ledger.create_key(ASK, "acme", None)
    stored = b"".join(path.read_bytes() for path in paths.state.rglob("*") if path.is_file())
    assert (sha256(key.key).encode() in stored, key.key.encode() in stored) == (True, False)
    with pytest.raises(NotFound):
        await w.ledger.revoke_key(Ask(Caller("k", "rival")), key.id)


async def test_a_change_of_limits_leaves_the_others_alone(world):
    w = await world()
    key = await w.ledger.create_key(ASK, "acme", None, models=("m",), expires_at=after(days=1))
    changed = await w.ledger.limit_key(ASK, key.id, {"monthly_nanos": 5, "expires_at": None})
    assert (changed.models, changed.expires_at, changed.monthly_budget_nanos) == (["m"], None, 5)
    with pytest.raises(Invalid, match="expired already"):
        await w.ledger.create_key(ASK, "acme", None, expires_at=after(days=-1))
    with pytest.raises(NotFound):
        await w.ledger.limit_key(ASK, key.id, {"models": ("typo",)})
    assert len(await w.ledger.keys("acme")) == 1


async def test_the_operators_key_is_recorded_once_replaced_by_a_new_one_and_never_revived(world):
    w = await world()
    for given, known in [("first", "first"), ("first", "first"), (None, "first"), ("second", "second")]:
        await w.open(operator_sha256=given)
        assert list(await callers(w)) == [known]
    (key,) = await w.ledger.keys(None, "operator")
    reader = await w.ledger.create_key(ASK, None, "auditor", "reader")
    await w.ledger.revoke_key(ASK, key.id)
    assert await callers(await w.open(operator_sha256="second")) == {
        sha256(reader.key): Caller(reader.id, is_reader=True)
    }

"""A key acts only on itself and on what it made, unless it is its tenant's unrestricted one."""

from datetime import timedelta

import pytest

from cluster.common.errors import Forbidden
from cluster.protocol.callers import ChangeContext
from tests.cluster.control.test_keys import key_from
from tests.cluster.control.test_sign_ins import ISSUER, MEMBER, OIDC
from tests.support.builders import after
from tests.support.world import AS_OPERATOR, MINUTE

LIMITS = {
    "expires_at": after(days=1),
    "models": ("m",),
    "monthly_nanos": 1000 * MINUTE,
    "requests_per_minute": 5,
    "tokens_per_minute": 5,
    "concurrency": 5,
}


async def restricted(w, kind, main):
    if kind == "person":
        await w.services.sign_ins.with_oidc(ISSUER, MEMBER, "cookie")
        return ChangeContext((await w.ledger.watch(None)).sign_ins["cookie"].caller)
    return await (key_from(w, main) if kind == "application" else key_from(w, AS_OPERATOR, **{kind: LIMITS[kind]}))


@pytest.mark.parametrize("kind", [*LIMITS, "person", "application"])
async def test_a_restricted_key_leaves_others_keys_bookings_and_feed_alone(world, kind):
    w = await world(oidc=OIDC)
    main = await key_from(w, AS_OPERATOR)
    origin, booking = await restricted(w, kind, main), await w.book(at=60, origin=main)
    await w.services.feeds.create(main, "acme")
    for action in (
        lambda: w.services.keys.revoke(origin, main.caller.key),
        lambda: w.services.feeds.create(origin, "acme"),
        lambda: w.services.feeds.revoke(origin, "acme"),
        lambda: w.services.bookings.cancel(origin, booking.id),
        lambda: w.services.bookings.extend(origin, booking.id, timedelta(minutes=1)),
    ):
        with pytest.raises(Forbidden) as refusal:
            await action()
        assert refusal.value.code == "wrong_key"

    await w.services.feeds.revoke(main, "acme")
    assert all([await w.services.feeds.create(one, "acme") for one in (origin, origin, main)])
    for one in (origin, main):
        assert (await w.services.bookings.cancel(one, (await w.book(at=120, origin=origin)).id)).state == "cancelled"


async def test_a_parent_can_cancel_what_a_key_that_it_has_revoked_booked(world):
    w = await world()
    parent = await key_from(w, AS_OPERATOR, models=("m",))
    booking = await w.book(at=60, origin=(leaked := await key_from(w, parent)))
    await w.services.keys.revoke(parent, leaked.caller.key)
    assert (await w.services.bookings.cancel(parent, booking.id)).state == "cancelled"

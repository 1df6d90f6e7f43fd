"""These tests check what a list of keys says of each."""

import pytest

from cluster.common.errors import Invalid
from cluster.protocol.callers import Caller, ChangeContext
from tests.cluster.control.test_keys import key_from
from tests.cluster.control.test_sign_ins import ISSUER, MEMBER, OIDC
from tests.support.builders import after, run
from tests.support.world import AS_OPERATOR, MINUTE


async def test_spending_adds_up_and_a_tenant_sees_parents_but_not_which_operator(world):
    w = await world()
    operator = await w.services.keys.create(AS_OPERATOR, None, "admin@example.org", "operator")
    main = await key_from(w, ChangeContext(Caller(operator.id)))
    for origin, at in ((main, 60), (await key_from(w, main), 120), (ChangeContext(Caller(operator.id)), 180)):
        await w.book(at=at, origin=origin)
    seen = await w.services.keys.find("acme", caller=main.caller)
    assert [(key.own_month_nanos // MINUTE, key.month_nanos // MINUTE) for key in seen] == [(10, 20), (10, 10)]
    assert [(key.created_by, key.created_by_name) for key in seen] == [
        ("operator", "the operator"),
        (main.caller.key,) * 2,
    ]
    assert (await w.services.keys.find("acme"))[0].created_by_name == "admin@example.org"
    w.clock.advance(minutes=175)
    await w.run(minutes=10)
    assert [group["key_name"] for group in (await w.usage("key", key=operator.id)).groups] == ["the operator"]


async def test_a_key_that_cannot_be_used_does_not_read_active(world):
    w = await world(oidc=OIDC)
    parent = await key_from(w, AS_OPERATOR, monthly_nanos=100)
    narrow, _ = await key_from(w, parent, models=("m",)), await key_from(w, parent)
    await key_from(w, AS_OPERATOR, expires_at=after(minutes=1))
    await key_from(w, AS_OPERATOR, models=("pair",))
    await w.services.sign_ins.with_oidc(ISSUER, MEMBER, "cookie")
    assert {key.state for key in await w.services.keys.find("acme")} == {"active"}

    await w.services.keys.set_limits(AS_OPERATOR, parent.caller.key, {"models": ("other",)})
    with pytest.raises(Invalid, match="may use only other"):
        await w.services.keys.set_limits(AS_OPERATOR, narrow.caller.key, {"models": ("pair",)})
    await w.ship(run("acme", key=parent.caller.key, nanos=100))
    await w.services.models.remove(AS_OPERATOR, "pair")
    w = await world()
    w.clock.advance(minutes=1)
    states = ["no_funds", "no_models", "no_funds", "expired", "no_models", "no_role"]
    assert [key.state for key in await w.services.keys.find("acme")] == states

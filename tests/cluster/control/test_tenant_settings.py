import pytest

from cluster.common.errors import Forbidden, NotFound
from cluster.protocol.callers import ChangeContext, sha256
from tests.support.world import AS_OPERATOR


async def test_a_change_keeps_the_other_settings_and_reaches_the_gateways(world):
    w = await world()
    key = await w.services.keys.create(AS_OPERATOR, "acme", None)
    await w.services.tenants.change(AS_OPERATOR, "acme", models=("m",), cost_centre="0042", weight=2)
    await w.services.tenants.change(AS_OPERATOR, "acme", keep_in_cluster=True)
    await w.open()
    shown, caller = await w.services.tenants.get("acme"), w.ledger.plane.snapshot.callers[sha256(key.key)]
    assert (shown.models, shown.cost_centre, shown.weight, shown.keep_in_cluster) == (["m"], "0042", 2, True)
    assert (caller.may_use("m"), caller.keep_in_cluster, caller.is_restricted) == (True, True, False)
    with pytest.raises(Forbidden, match=r"may use only m\."):
        await w.book("other", origin=ChangeContext(caller))
    ((entry,), _) = await w.services.audit.page(1, before=(await w.services.audit.page(1))[0][0].id)
    assert [(one.field, one.old, one.new) for one in entry.changes] == [("keep_in_cluster", False, True)]


async def test_a_model_that_is_not_served_is_refused_and_no_tenant_is_made(world):
    w = await world()
    with pytest.raises(NotFound, match="missing"):
        await w.services.tenants.create(AS_OPERATOR, "new", None, models=("missing",))
    with pytest.raises(NotFound, match="no tenant"):
        await w.services.tenants.get("new")

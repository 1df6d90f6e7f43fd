"""These tests check which other keys end when an operator's key is revoked."""

import shutil

import pytest

from cluster.common.errors import Conflict, Invalid, Unauthenticated
from cluster.protocol.callers import Caller, ChangeContext, Person
from tests.cluster.control.test_sign_ins import ISSUER, OIDC
from tests.support.locations import FIXTURES
from tests.support.world import AS_OPERATOR


async def make(w, origin, name, role="operator"):
    tenant = "acme" if role == "tenant" else None
    return ChangeContext(Caller((await w.services.keys.create(origin, tenant, name, role)).id, tenant))


async def working(w):
    return {caller.name for caller in (await w.ledger.watch(None)).callers.values()}


def names(outcome):
    return [key.name for key in outcome.ended], [key.name for key in outcome.kept]


async def family(world):
    w = await world()
    leaver, _ = await make(w, AS_OPERATOR, "leaver"), await make(w, AS_OPERATOR, "colleague")
    deputy = await make(w, leaver, "deputy")
    await make(w, deputy, "dashboard", "reader")
    await make(w, await make(w, leaver, "production", "tenant"), "application", "tenant")
    return w, leaver, deputy


async def test_operators_and_readers_that_came_of_it_end_and_tenants_keys_are_shown(world):
    w, leaver, _ = await family(world)
    revoked = await w.services.keys.revoke(AS_OPERATOR, leaver.caller.key)
    assert await working(w) == {"colleague", "production", "application"}
    assert names(revoked) == (["deputy", "dashboard"], ["production", "application"])
    with pytest.raises(Unauthenticated):  # as from a gateway that has not heard yet
        await make(w, leaver, "last")


async def test_they_can_be_kept_and_ended_later(world):
    w, leaver, _ = await family(world)
    kept = (await w.services.keys.revoke(AS_OPERATOR, leaver.caller.key, keep_made=True)).kept
    assert await working(w) == {"colleague", *(key.name for key in kept)} > {"deputy", "dashboard"}
    assert names(await w.services.keys.revoke(AS_OPERATOR, leaver.caller.key))[0] == ["deputy", "dashboard"]
    with pytest.raises(Invalid, match="cannot be kept"):
        await w.services.keys.revoke(AS_OPERATOR, next(key.id for key in kept if key.tenant), keep_made=True)


async def test_a_key_that_revokes_its_own_parent_keeps_itself_and_what_it_made(world):
    w, leaver, deputy = await family(world)
    await make(w, leaver, "spare")
    assert names(await w.services.keys.revoke(deputy, leaver.caller.key))[0] == ["spare"]


async def test_a_key_that_was_made_since_the_preview_has_it_asked_again(world):
    w, leaver, deputy = await family(world)
    before, shown = await working(w), await w.services.keys.preview_revocation(AS_OPERATOR.caller, leaver.caller.key)
    await make(w, deputy, "late")
    with pytest.raises(Conflict, match="changed since it was shown"):
        await w.services.keys.revoke(AS_OPERATOR, leaver.caller.key, shown.confirmation)
    assert await working(w) == before | {"late"}


async def test_what_a_person_made_with_an_earlier_key_ends_with_their_present_one(world):
    w = await world(oidc=OIDC | {"grants": [{"subjects": "admin", "role": "operator"}]})
    for name, keep_made in (("first", True), ("second", False)):
        await w.services.sign_ins.with_oidc(ISSUER, Person("admin", "admin@example.org", ()), name)
        person = (await w.ledger.watch(None)).sign_ins[name].caller
        await make(w, ChangeContext(person), name)
        await w.services.keys.revoke(AS_OPERATOR, person.key, keep_made=keep_made)
    assert await working(w) == set()


async def test_a_log_in_which_only_the_operator_was_revoked_shows_and_ends_the_rest(world, paths):
    shutil.copytree(FIXTURES / "ledger-format-1-operators", paths.ledger, dirs_exist_ok=True)
    w = await world()
    leaver, deputy = await w.services.keys.find(None, "operator")
    assert await working(w) == {"deputy", "dashboard", "production"}
    await w.services.keys.revoke(AS_OPERATOR, leaver.id)
    assert (await working(w), deputy.created_by_name) == ({"production"}, "leaver (revoked)")

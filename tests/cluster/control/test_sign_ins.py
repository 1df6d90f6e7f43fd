"""These tests check what the ledger keeps of sign-ins, and of the keys of people."""

import asyncio

import pytest
from pydantic import ValidationError

from cluster.common.errors import Forbidden, SlotbookError, Unauthenticated
from cluster.config.schema import Config, OidcConfig
from cluster.config.secrets import require_oidc_secret
from cluster.control import sign_ins
from cluster.control.members.terms import MemberTerms
from cluster.control.sign_ins import SIGN_INS
from cluster.protocol.callers import BootInfo, ChangeContext, Person, sha256
from tests.support.builders import after
from tests.support.world import AS_OPERATOR

ISSUER = "https://id.example.org"
OIDC = {"issuer": ISSUER, "client_id": "slotbook", "grants": [{"groups": "search", "tenant": "acme"}]}
MEMBER = Person("subject", "search@example.org", ("search",))


async def signed_in(w):
    return {cookie: sign_in.caller.key for cookie, sign_in in (await w.ledger.watch(None)).sign_ins.items()}


async def test_sign_ins_outlast_a_restart_unless_their_key_does_not(world):
    w = await world()
    await w.open(boot := BootInfo("one", sha256("first"), sha256("local")))
    key = await w.services.keys.create(AS_OPERATOR, "acme", None)
    for secret, cookie in [(key.key, "kept"), (key.key, "ended"), ("first", "operator's"), ("local", "local")]:
        caller = await w.services.sign_ins.with_key(sha256(secret), cookie)
    await w.services.sign_ins.sign_out(caller, "ended")
    assert list(await signed_in(await w.open(boot))) == ["kept", "operator's", "local"]
    assert await signed_in(await w.open(BootInfo("two", sha256("second"), sha256("local again")))) == {"kept": key.id}


async def test_a_key_has_only_so_many_and_expired_ones_are_forgotten(world, monkeypatch):
    monkeypatch.setattr(sign_ins, "MOST_FOR_A_KEY", 2)
    w = await world()
    one, other = [sha256((await w.services.keys.create(AS_OPERATOR, "acme", None)).key) for _ in range(2)]
    for key, cookie in [(other, "a"), (one, "b"), (one, "c"), (one, "d")]:
        await w.services.sign_ins.with_key(key, cookie)
        w.clock.advance(hours=1)
    assert list(await signed_in(w)) == ["a", "c", "d"]
    w.clock.advance(hours=10)
    await w.services.sign_ins.with_key(other, "e")
    assert list(w.state[SIGN_INS]) == ["d", "e"]


async def test_a_person_has_one_key_whose_limits_they_cannot_shed(world):
    w = await world(oidc=OIDC)
    await asyncio.gather(*(w.services.sign_ins.with_oidc(ISSUER, MEMBER, cookie) for cookie in "ab"))
    (key,) = await w.services.keys.find("acme")
    assert (key.subject, await signed_in(w)) == ("subject", {"a": key.id, "b": key.id})
    await w.services.keys.set_limits(AS_OPERATOR, key.id, {"concurrency": 2, "expires_at": after(hours=1)})
    with pytest.raises(Forbidden, match="Only the operator"):
        await w.services.keys.revoke(ChangeContext((await w.ledger.watch(None)).sign_ins["a"].caller), key.id)

    await w.services.keys.revoke(AS_OPERATOR, key.id)
    await w.services.sign_ins.with_oidc(ISSUER, MEMBER, "c")
    _, next_key = await w.services.keys.find("acme")
    assert (next_key.concurrency, await signed_in(w)) == (2, {"c": next_key.id})

    w.clock.advance(hours=1)
    for _ in range(2):
        with pytest.raises(Unauthenticated, match="expired"):
            await w.services.sign_ins.with_oidc(ISSUER, MEMBER, "d")
        await w.services.keys.revoke(AS_OPERATOR, next_key.id)
    await w.services.keys.set_limits(AS_OPERATOR, next_key.id, {"expires_at": None})
    await w.services.sign_ins.with_oidc(ISSUER, MEMBER, "d")
    assert list(await signed_in(w)) == ["d"]


@pytest.mark.parametrize(
    "oidc",
    [
        None,
        OIDC | {"issuer": "https://other.example.org"},
        OIDC | {"grants": [{"groups": "search", "role": "operator"}]},
        OIDC | {"grants": [{"subjects": "subject", "tenant": "other"}, *OIDC["grants"]]},
    ],
)
async def test_a_start_with_another_mapping_ends_a_sign_in_for_good(world, oidc):
    await (await world(oidc=OIDC)).services.sign_ins.with_oidc(ISSUER, MEMBER, "a")
    assert [list(await signed_in(await world(oidc=one))) for one in (OIDC, oidc, OIDC)] == [["a"], [], []]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"issuer": "http://id.example.org"}, "https URL"),
        ({"grants": [{"role": "operator"}]}, "needs subjects or groups"),
        ({"grants": [{"role": "operator", "member_claim": "email"}]}, "needs a tenant"),
        ({"grants": [{"groups": "search"}]}, "needs either a tenant"),
        ({"grants": [{"groups": "search", "role": "reader", "tenant": "search"}]}, "needs either a tenant"),
        ({"grants": [{"subjects": [7], "role": "reader"}]}, "valid string"),
    ],
)
def test_a_mapping_that_may_not_mean_what_it_says_is_refused(changes, problem):
    with pytest.raises(ValidationError, match=problem):
        Config(oidc=OIDC | changes)


def test_a_secret_in_place_of_its_variable_is_refused_without_being_repeated():
    with pytest.raises(SlotbookError) as refusal:
        require_oidc_secret(OidcConfig(**OIDC, client_secret_env="Zq81secret"))
    assert "Zq81" not in str(refusal.value)


BY_ROSTER = OIDC | {"grants": [{"tenant": "acme", "member_claim": "email"}]}


async def test_a_person_acts_as_the_member_whom_a_claim_names_for_as_long_as_they_are_one(world):
    w = await world(oidc=BY_ROSTER)
    student = Person("first", "Student 001", (), {"email": "Student001@Example.org"})
    with pytest.raises(Forbidden, match="no role"):
        await w.services.sign_ins.with_oidc(ISSUER, student, "a")
    terms = MemberTerms("student001@example.org", {"concurrency": 2, "may_book": False})
    await w.services.members.add(AS_OPERATOR, "acme", terms)
    await w.services.sign_ins.with_oidc(ISSUER, student, "a")
    caller = (await (await w.open()).ledger.watch(None)).sign_ins["a"].caller
    assert (caller.only_member, caller.may_book, list(caller.rate_limits)) == (terms.member, False, [caller.acts_as])

    successor = student._replace(subject="second")
    with pytest.raises(Forbidden, match="Somebody else"):
        await w.services.sign_ins.with_oidc(ISSUER, successor, "b")
    await w.services.keys.revoke(AS_OPERATOR, caller.key)
    await w.services.sign_ins.with_oidc(ISSUER, successor, "b")
    assert list(await signed_in(w)) == ["b"]
    await w.services.members.remove(AS_OPERATOR, "acme", terms.member)
    await w.services.members.add(AS_OPERATOR, "acme", terms)
    assert await signed_in(w) == {}


async def test_a_grant_for_an_archived_tenant_gives_way_to_the_next(world):
    w = await world(oidc=OIDC | {"grants": [*OIDC["grants"], {"groups": "search", "tenant": "next"}]})
    await w.services.tenants.create(AS_OPERATOR, "next", None)
    await w.services.sign_ins.with_oidc(ISSUER, MEMBER, "a")
    await w.services.archive.archive(AS_OPERATOR, "acme")
    await w.services.sign_ins.with_oidc(ISSUER, MEMBER, "b")
    assert {c: one.caller.tenant for c, one in (await w.ledger.watch(None)).sign_ins.items()} == {"b": "next"}

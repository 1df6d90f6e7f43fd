"""A gateway that takes only changes has the same snapshot as one that is worked out from the whole ledger state."""

import pickle
import random
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest

from cluster.common.build import encode
from cluster.common.errors import Refusal
from cluster.control.feeds import FEEDS, working_feed
from cluster.control.keys.decisions import caller_of
from cluster.control.keys.records import KEYS
from cluster.control.members.terms import MemberTerms
from cluster.control.plane import publisher
from cluster.control.sign_ins import SIGN_INS, is_mapped
from cluster.protocol.callers import OPERATOR, BootInfo, ChangeContext, Person, SignIn, sha256
from cluster.protocol.changes import ChangeLog, TableCopy
from cluster.protocol.snapshot import Snapshot
from tests.support.builders import model
from tests.support.world import AS_OPERATOR

ISSUER = "https://id.example.org"
GRANTS = [{"member_claim": "email", "tenant": "lab"}, {"groups": "search", "tenant": "acme"}]
OIDC = {"issuer": ISSUER, "client_id": "slotbook", "grants": GRANTS}
MEMBERS = ("a@example.org", "b@example.org")


class Follower:
    def __init__(self):
        self.copy, self.snapshot = TableCopy(), None

    async def take_page(self, w, *, for_any_build=False, is_lost=False):
        """Returns the number of rows that came."""
        seen = self.snapshot and self.snapshot.version
        if seen == w.ledger.plane.snapshot.version:
            return 0
        sent = encode(await w.ledger.watch_changes(seen, self.copy.position), for_any_build=for_any_build)
        version, page = pickle.loads(sent)
        if not is_lost:
            self.copy.take(page)
            self.snapshot = Snapshot.of(version, self.copy.tables) if page.is_last else self.snapshot
        return sum(map(len, page.rows.values()))

    async def catch_up(self, w):
        rows = 0
        while not self.snapshot or self.snapshot.version != w.ledger.plane.snapshot.version:
            rows += await self.take_page(w)
        return rows


def from_scratch(w):
    plane, state = w.ledger.plane, w.state
    working = (key for key in state[KEYS].values() if not (key.revoked_at or key.is_member))
    callers = {key.sha256: caller_of(state, key.id, plane.model_names, plane.models.values()) for key in working}
    given = {w.boot.local_sha256, w.boot.operator_sha256} - {None, *(key.sha256 for key in state[KEYS].values())}
    callers |= dict.fromkeys(given, OPERATOR)
    by_id = {caller.key: caller for caller in callers.values()}
    sign_ins = {
        cookie: SignIn(by_id[one.key], one.expires_at)
        for cookie, one in state[SIGN_INS].items()
        if one.key in by_id and one.boot in (None, w.boot.id) and is_mapped(state, one, w.config.oidc)
    }
    feeds = {feed.sha256: name for name in state[FEEDS] if (feed := working_feed(state, name, w.clock()))}
    return replace(plane.snapshot, callers=callers, sign_ins=sign_ins, feeds=feeds, keyring=None)


async def change_something(w, chance):
    services, pick = w.services, chance.choice
    tenant, member, cookie = pick(("acme", "lab")), pick(MEMBERS), str(chance.random())
    secret, caller = pick([("", OPERATOR), *w.ledger.plane.snapshot.callers.items()])
    origin, models = ChangeContext(caller), pick((None, ["m"], ["extra"], ["other", "latest"]))
    limits = pick(({"models": models}, {"concurrency": chance.randint(1, 3)}, {"tags": ["t"]}, {"monthly_nanos": 5}))
    setting = pick(({"models": models}, {"weight": chance.randint(1, 3)}, {"keep_in_cluster": pick((True, False))}))
    extra = model("extra", min_replicas=0, aliases=["latest"])
    person = Person(member, "", ("search",), {"email": member})
    boot = BootInfo(cookie, sha256(pick("xy")), sha256(cookie))
    changes = (
        lambda: services.keys.create(AS_OPERATOR, tenant, None, **limits),
        lambda: services.keys.create(origin, caller.tenant or tenant, None),
        lambda: services.keys.set_limits(AS_OPERATOR, caller.key, limits),
        lambda: services.keys.revoke(AS_OPERATOR, caller.key),
        lambda: services.tenants.change(AS_OPERATOR, tenant, **setting),
        lambda: pick((services.archive.archive, *[services.archive.restore] * 3))(AS_OPERATOR, tenant),
        lambda: services.members.add(AS_OPERATOR, tenant, MemberTerms(member, {})),
        lambda: services.members.change(AS_OPERATOR, tenant, member, pick((limits, {"role": "admin"}))),
        lambda: services.members.remove(AS_OPERATOR, tenant, member),
        lambda: services.sign_ins.with_key(secret, cookie),
        lambda: services.sign_ins.with_oidc(ISSUER, person, cookie),
        lambda: services.sign_ins.sign_out(caller, pick(["", *w.state[SIGN_INS]])),
        lambda: pick((services.feeds.create,) * 3 + (services.feeds.revoke,))(origin, caller.tenant or tenant),
        lambda: w.ledger.plane.change(AS_OPERATOR, "", lambda *_: w.ledger.plane.catalog.add(extra, replace=True)),
        lambda: services.models.remove(AS_OPERATOR, "extra"),
        lambda: pick((w.book, w.look, w.look))(),
        lambda: pick((w.look, w.look, partial(w.open, w.boot), partial(w.open, boot)))(),
    )
    with suppress(Refusal):
        await pick(changes)()


@pytest.mark.parametrize("seed", range(8))
async def test_changes_add_up_to_the_whole_snapshot_despite_lost_replies_and_restarts(world, monkeypatch, seed):
    monkeypatch.setattr(publisher, "ChangeLog", partial(ChangeLog, page_rows=7, kept_changes=5))
    chance, w = random.Random(seed), await world(oidc=OIDC)
    await w.services.tenants.create(AS_OPERATOR, "lab", None)
    followers, published = {0.9: Follower(), 0.4: Follower(), 0.03: Follower()}, {}
    for _ in range(120):
        await change_something(w, chance)
        published[w.ledger.plane.snapshot.version] = whole = from_scratch(w)
        assert pickle.loads(encode(await w.ledger.watch(None), for_any_build=True)) == whole
        for diligence, follower in followers.items():
            while chance.random() < diligence:
                await follower.take_page(w, for_any_build=chance.random() < 0.2, is_lost=chance.random() < 0.2)
            assert not follower.snapshot or follower.snapshot == published[follower.snapshot.version]
    for follower in (*followers.values(), Follower()):
        await follower.catch_up(w)
        assert follower.snapshot == whole and list(follower.snapshot.routes) == list(whole.routes)
        assert follower.snapshot.callers_by_id == whole.callers_by_id


async def test_a_change_sends_only_its_own_rows_however_many_keys_its_tenant_has(world):
    w, follower = await world(), Follower()
    keys = [await w.services.keys.create(AS_OPERATOR, "acme", None) for _ in range(20)]
    assert await follower.catch_up(w) > 40
    await w.services.keys.revoke(AS_OPERATOR, keys[0].id)
    assert (await follower.catch_up(w), sha256(keys[0].key) in follower.snapshot.callers) == (2, False)
    await w.services.tenants.change(AS_OPERATOR, "acme", weight=3)
    assert await follower.catch_up(w) <= 2  # The other row names the tenants whose leases are recalled.
    assert {caller.weight for caller in follower.snapshot.callers.values()} == {3}


@pytest.mark.parametrize("seed", range(20))
def test_a_copy_shows_only_states_that_the_log_had_and_the_log_stays_short(seed):
    chance, log, copy, had = random.Random(seed), ChangeLog("", page_rows=3, kept_changes=4), TableCopy(), {}
    for _ in range(2000):
        for _ in range(chance.choice((0, 0, 0, 0, 0, 1, 1, 2, 12))):
            log.put("table", chance.randrange(12), chance.choice((None, None, 1, 2)))
        copy.take(page := log.since(copy.position))
        had = dict(log.tables["table"]) if page.is_last else had
        assert copy.tables["table"] == had
    assert len(log._changes) <= 2 * (12 + 4)

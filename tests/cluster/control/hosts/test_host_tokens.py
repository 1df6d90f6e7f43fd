"""A host's token opens one tunnel, for as long as the operator lets it."""

import asyncio

import pytest

from cluster.common.errors import Conflict, Invalid, Unauthenticated
from cluster.common.event_loop import within
from cluster.control.common.host_offers import HOST_OFFERS, OWNER_BLOCKS, OwnerBlock, closed_devices
from cluster.control.devices import FORMER_HOSTS
from cluster.control.hosts.decisions import add_host
from cluster.control.hosts.records import HOSTS
from cluster.control.registry import SCHEMA
from cluster.deploy import node_actors
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from cluster.protocol.callers import OPERATOR, ChangeContext, sha256
from cluster.protocol.hosts import HostToken
from tests.support.builders import after
from tests.support.host_world import HostWorld
from tests.support.locations import FIXTURES
from tests.support.world import AS_OPERATOR


async def test_the_token_is_shown_once_and_stored_nowhere(world, paths):
    w, again = await world(), ChangeContext(OPERATOR, "idempotency")
    first, second = await w.services.hosts.add(again, "lab"), await w.services.hosts.add(again, "lab")
    token = HostToken.parse(first.token)
    assert (second.token, first.trusted, first.share_percent, first.state) == (None, False, 70, "new")
    assert token.certificate == (await w.ledger.certificates.view()).sha256
    assert not [f for f in paths.state.rglob("*") if f.is_file() and token.secret.encode() in f.read_bytes()]
    assert not {sha256(token.secret), sha256(first.token)} & w.ledger.plane.snapshot.callers.keys()


@pytest.mark.parametrize("form", ["{}", " {}\r\n", '"{}"', "\ufeff{}", "‘{}’", "{}\u200b"])  # noqa: RUF001
def test_a_token_is_read_as_people_paste_it(form):
    token = HostToken.new("a_b-1", "f" * 64)
    assert HostToken.parse(form.format(token)) == HostToken.parse(f"{str(token)[:60]}\n  {str(token)[60:]}") == token
    with pytest.raises(Invalid, match="not a whole"):
        HostToken.parse(form.format(str(token)[:-1]))


@pytest.mark.parametrize("name", ["node", "LAB", "", "a/b", "-a", "a" * 64, "é"])
async def test_a_name_that_is_taken_or_unfit_is_refused(world, name):
    w = await world()
    await w.add("lab")
    with pytest.raises((Conflict, Invalid)):
        await w.services.hosts.add(AS_OPERATOR, name)
    assert list(w.state[HOSTS]) == ["lab"]


@pytest.mark.parametrize("revoke", ["replace_token", "remove"])
async def test_revoking_a_token_ends_the_long_poll_of_its_tunnel(world, revoke):
    w = await world()
    host = await w.add()
    await host.turn()
    polling = asyncio.create_task(w.ledger.tunnels.calls(host.tunnel, {call.id for call in host.calls}))
    await asyncio.sleep(0)
    assert not polling.done()
    await getattr(w.services.hosts, revoke)(AS_OPERATOR, "lab")
    with pytest.raises(Conflict, match="revoked"):
        await within(20, polling)
    with pytest.raises(Unauthenticated):
        await host.connect()


async def test_a_machine_replaces_its_own_tunnel_but_not_that_of_another(world):
    w = await world()
    host = await w.add()
    old = host.tunnel
    await host.connect()
    with pytest.raises(Conflict, match="replaced"):
        await w.ledger.tunnels.calls(old)
    host.machine = "another"
    with pytest.raises(Conflict, match="Another machine"):
        await host.connect()
    await host.cut()
    await host.connect()


async def test_a_single_use_token_works_for_the_first_machine_alone_even_after_a_restart(world):
    w = await world()
    await w.ledger.plane.commit("test", lambda state, now: add_host(state, "rented", sha256("s"), is_single_use=True))
    await w.ledger.tunnels.admit(sha256("s"), sha256("first"), w.gateway)
    await w.open()
    with pytest.raises(Unauthenticated, match="another machine"):
        await w.ledger.tunnels.admit(sha256("s"), sha256("second"), w.gateway)
    assert (await w.ledger.tunnels.admit(sha256("s"), sha256("first"), w.gateway)).terms.name == "rented"


async def test_a_removed_host_leaves_the_lists_and_its_name_can_be_added_again(world):
    w = await world()
    await w.add()
    first = w.state[HOSTS]["lab"].id
    await w.services.nodes.drain(AS_OPERATOR, "lab")
    await w.services.hosts.remove(AS_OPERATOR, w.hosts.pop("lab").name)
    await w.look()
    assert [node.name for node in await w.services.nodes.all()] == ["node"]
    await w.add()
    shown = await w.services.hosts.get("lab")
    assert (shown.state, shown.drained, shown.gateway) == ("connected", False, "node")
    assert w.state[HOSTS]["lab"].id != first


def test_a_stored_log_with_hosts_opens_whole():
    state = Reader(Folder(FIXTURES / "ledger-format-1-hosts"), Projection(SCHEMA)).state
    assert [(host.name, host.trusted, host.share_percent) for host in state[HOSTS].values()] == [("lab", True, 80)]
    assert (list(state[FORMER_HOSTS]), state[HOST_OFFERS]["lab"].value.hours.zone) == (["once"], "Europe/Berlin")
    assert closed_devices(state, after(days=4)) == {"simulated-lab-0", "simulated-lab-1"}
    assert not closed_devices(state, after(days=1))


async def test_the_owners_blocks_come_back_from_the_projection_as_what_they_were(world):
    w = await world()
    await w.add(state="paused")
    await w.open()
    assert [type(block) for block in w.state[OWNER_BLOCKS].values()] == [OwnerBlock]


async def test_a_tunnels_long_poll_does_not_hold_up_an_upgrade(paths, monkeypatch):
    monkeypatch.setattr("tests.support.world.Ledger", node_actors.Ledger)
    w = await HostWorld(paths).open()
    host = await w.add()
    await host.turn()
    received = {call.id for call in host.calls}
    polling = asyncio.create_task(w.ledger.call_fenced(None, "tunnels.calls", host.tunnel, received))
    assert "lab" in (await w.ledger.retire()).actual.tunnels
    assert polling.cancel()
    w.ledger._retirement.cancel()

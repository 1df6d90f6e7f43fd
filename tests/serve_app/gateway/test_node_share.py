"""A node's several gateways agree on who schedules each engine, and the ledger waits for them all."""

import random
from datetime import timedelta

import pytest

from cluster.control.common.gateways import GatewayRegistry
from cluster.protocol.heartbeat import Heartbeat, Peer, SlotCapacity
from cluster.protocol.hosts import HostTerms
from cluster.protocol.snapshot import Replica, Route, SnapshotVersion
from serve_app.gateway.journal import Journal
from serve_app.gateway.node_share import NodeShare, default_count
from serve_app.scheduler.node_directory import NodeDirectory
from serve_app.scheduler.request import ScheduledRequest
from tests.support.builders import NOW, run


def engine(device, node="one", **fields):
    return Replica(f"m@{device}", 2, "vllm", "m", node, devices=frozenset([device]), **fields)


def route(*replicas):
    return Route("m", 4096, 2, replicas=replicas)


@pytest.mark.parametrize(("cores", "gpus", "count"), [(2, 8, 1), (64, 0, 1), (64, 3, 1), (16, 8, 2), (192, 8, 4)])
def test_only_a_node_with_many_cores_and_gpus_has_several_gateways(cores, gpus, count):
    assert default_count(cores, gpus, int(gpus > 0)) == count


def test_siblings_add_few_gateways_to_a_large_cluster_even_if_it_grew_node_by_node():
    assert [default_count(64, 8, nodes) for nodes in (8, 10, 16, 17, 125)] == [4, 3, 2, 1, 1]
    assert sum(default_count(64, 8, nodes) - 1 for nodes in range(1, 1000)) < 40


@pytest.mark.parametrize(("siblings", "listed"), [((), ["one"]), (("one+1",), ["one+1", "one"])])
def test_a_dead_sibling_keeps_its_engines_only_while_its_node_is_to_have_it(siblings, listed):
    gateways, later = GatewayRegistry("this"), NOW + timedelta(seconds=5)
    dead, first = (
        Peer("dead", "one+1", "", siblings=("one",), devices=("b",)),
        Peer("new", "one", "", siblings=siblings),
    )
    for peer, heard_at in ((dead, NOW), (first, later)):
        gateways.record_heartbeat(Heartbeat(peer.gateway, SnapshotVersion("this", 1), 1, peer.node, peer), heard_at)
    assert list(gateways.peers(later, ["one"])) == listed


@pytest.mark.parametrize("seed", range(10))
def test_each_device_has_one_gateway_in_whatever_order_they_see_devices_or_restart(tmp_path, seed):
    rng, devices = random.Random(seed), [f"gpu-{number}" for number in range(8)]
    shares, holders = [NodeShare(tmp_path, number, 4) for number in range(4)], {}
    for _ in range(200):
        number, device = rng.randrange(4), rng.choice(devices)
        shares[number] = NodeShare(tmp_path, number, 4) if rng.random() < 0.2 else shares[number]
        if shares[number].holds(device):
            assert holders.setdefault(device, number) == number
    assert [sum(share.holds(device) for share in shares) for device in devices] == [1] * 8
    assert [len(share.devices) for share in shares] == [2] * 4


def test_every_replica_is_scheduled_once_and_is_asked_for_there(tmp_path):
    hosted = engine("theirs", "one+1", host=HostTerms("lab", True))
    provider = Replica("m@provider", 2, "openai", "m", is_provider=True)
    whole = route(engine("a"), engine("b"), hosted, provider)
    shares = [NodeShare(tmp_path, number, 2) for number in range(2)]
    directories = [*(NodeDirectory("one", share.number, share.holds) for share in shares), NodeDirectory("two")]
    for directory in directories:
        directory.ledger_node = "one"
    held = {one.name: [replica.id for replica in one.local_route(whole).replicas] for one in directories}
    assert held == {"one": ["m@a", "m@provider"], "one+1": ["m@b", "m@theirs"], "two": []}

    free = {"m": SlotCapacity(2, 2)}
    peers = {name: Peer(name, name, "", free, devices=one.devices) for name, one in zip(held, shares, strict=False)}
    for directory in directories:
        directory.update(peers)
        for name, replica in ((name, replica) for name, replicas in held.items() for replica in replicas):
            assert directory.ranked(ScheduledRequest("acme", 1, 0, only_replica=replica), whole, free, 0) == [name]


def test_a_retired_sibling_asks_its_nodes_next_gateway_and_never_itself():
    directory, request = NodeDirectory("one", 1), ScheduledRequest("acme", 1, 0)
    directory.rename(Peer("old", "one~old", "", retired_from="one"))
    directory.update({"one": Peer("new", "one", "")})
    for whole in (route(), route(engine("a"))):
        assert [directory.peers[name].gateway for name in directory.ranked(request, whole, {}, 0)] == ["new"]
    directory.rename(Peer("old", "one+1", ""))
    assert (directory.is_retired, directory.here, list(directory.peers)) == (False, "one+1", ["one"])


def test_a_new_ledger_leases_no_money_until_it_has_heard_each_sibling():
    gateways, heard = GatewayRegistry("this"), []
    for name, sibling in (("one", "one+1"), ("one+1", "one")):
        peer = Peer(name, name, "", siblings=(sibling,))
        gateways.record_heartbeat(Heartbeat(name, SnapshotVersion("this", 1), 1, name, peer), NOW)
        heard.append(gateways.has_heard_all(["one"]))
    assert heard == [False, True]


@pytest.mark.parametrize(("count", "adopted"), [(3, [1, 2, 4]), (2, [5, 2]), (1, [7])])
def test_a_dead_gateways_usage_goes_to_its_own_successor_whichever_starts_first(tmp_path, count, adopted):
    for number in range(3):
        journal = Journal(tmp_path, number, 3)
        for _ in range(2**number):
            journal.append(dict(run()))
        journal.close()
    successors = {number: Journal(tmp_path, number, count) for number in reversed(range(count))}
    assert [successors[number].unshipped for number in range(count)] == adopted
    for journal in successors.values():
        journal.close()

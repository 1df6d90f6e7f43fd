"""A heartbeat that comes late, twice, or from a gateway that has died changes nothing."""

from itertools import permutations

import pytest

from cluster.control.common.gateways import GatewayRegistry
from cluster.protocol.callers import QuotaKey
from cluster.protocol.heartbeat import Heartbeat
from cluster.protocol.snapshot import SnapshotVersion
from tests.support.builders import NOW

BALANCE = QuotaKey("balance", "paid")


def heartbeat(gateway, seen, number=1, leased=0, epoch="this"):
    return Heartbeat(gateway, seen and SnapshotVersion(epoch, seen), number, "node", leased={BALANCE: leased})


def test_a_repeated_heartbeat_does_not_undo_what_it_was_granted():
    gateways = GatewayRegistry("this")
    assert gateways.record_heartbeat(heartbeat("one", 1), NOW)
    gateways.grant("one", BALANCE, 70, 100, sparingly=True)
    assert not gateways.record_heartbeat(heartbeat("one", 1), NOW)
    assert gateways.leased(BALANCE) == 70


@pytest.mark.parametrize(
    "last_words", [heartbeat("dead", 4, leased=5), heartbeat("dead", 9, leased=5, epoch="earlier")]
)
def test_a_dead_gateways_heartbeat_never_displaces_the_one_that_came_after_it(last_words):
    for order in permutations([last_words, heartbeat("live", None, 1, leased=30), heartbeat("live", 4, 2, leased=30)]):
        gateways = GatewayRegistry("this")
        for late in order:
            gateways.record_heartbeat(late, NOW)
        assert gateways.leased(BALANCE) >= 30
        assert gateways.record_heartbeat(heartbeat("live", 4 + gateways.handovers, 3, leased=30), NOW)
        assert not gateways.record_heartbeat(last_words, NOW)
        assert gateways.leased(BALANCE) == 30


def test_a_new_ledger_knows_a_nodes_leases_only_from_a_heartbeat_of_its_own_time():
    gateways = GatewayRegistry("this")
    gateways.record_heartbeat(heartbeat("one", 9, epoch="earlier"), NOW)
    assert not gateways.has_heard_all(["node"])
    gateways.record_heartbeat(heartbeat("one", 1, 2), NOW)
    assert gateways.has_heard_all(["node"])

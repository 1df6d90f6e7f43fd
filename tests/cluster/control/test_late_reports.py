"""Reports that come late, twice, or from a gateway that has died."""

from itertools import permutations

import pytest

from cluster.control.common.gateways import GatewayRegistry
from cluster.protocol.callers import QuotaKey
from cluster.protocol.heartbeat import Heartbeat
from cluster.protocol.snapshot import SnapshotVersion
from tests.support.builders import NOW

BALANCE = QuotaKey("balance", "paid")


def report(gateway, seen, number=1, leased=0, epoch="this"):
    return Heartbeat(gateway, seen and SnapshotVersion(epoch, seen), number, "node", leased={BALANCE: leased})


def test_a_repeated_report_does_not_undo_what_it_was_granted():
    gateways = GatewayRegistry("this")
    assert gateways.record_heartbeat(report("one", 1), NOW)
    gateways.grant("one", BALANCE, 70, 100, sparingly=True)
    assert not gateways.record_heartbeat(report("one", 1), NOW)
    assert gateways.leased(BALANCE) == 70


@pytest.mark.parametrize("last_words", [report("dead", 4, leased=5), report("dead", 9, leased=5, epoch="earlier")])
def test_a_dead_gateways_report_never_displaces_the_one_that_came_after_it(last_words):
    for order in permutations([last_words, report("live", None, 1, leased=30), report("live", 4, 2, leased=30)]):
        gateways = GatewayRegistry("this")
        for late in order:
            gateways.record_heartbeat(late, NOW)
        assert gateways.leased(BALANCE) >= 30
        assert gateways.record_heartbeat(report("live", 4 + gateways.handovers, 3, leased=30), NOW)
        assert not gateways.record_heartbeat(last_words, NOW)
        assert gateways.leased(BALANCE) == 30


def test_a_new_ledger_knows_a_nodes_leases_only_from_a_report_of_its_own_time():
    gateways = GatewayRegistry("this")
    gateways.record_heartbeat(report("one", 9, epoch="earlier"), NOW)
    assert gateways.nodes == set()
    gateways.record_heartbeat(report("one", 1, 2), NOW)
    assert gateways.nodes == {"node"}

"""The proxy on a worker has the same limits on idle connections as that of `slotbook up`."""

from tests.support.idle_connections import assert_it_answers_beside_idle_connections_and_closes_them
from tests.support.waiting import until


def test_a_worker_closes_idle_connections(deployed):
    until(lambda: deployed.gateway_states() == ["RUNNING"] * 3)
    assert_it_answers_beside_idle_connections_and_closes_them(deployed.node("one").url)

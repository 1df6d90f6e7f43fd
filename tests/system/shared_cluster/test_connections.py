"""Idle connections cannot keep clients from the endpoint, and slow requests are not taken for idle ones."""

from tests.support.idle_connections import assert_it_answers_beside_idle_connections_and_closes_them, slow_requests


def test_the_gateway_closes_idle_connections_and_no_slow_request(server, tenant):
    with slow_requests(tenant):
        assert_it_answers_beside_idle_connections_and_closes_them(server.url)

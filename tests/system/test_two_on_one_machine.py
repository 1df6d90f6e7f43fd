"""Two `up`s with their own ports and state directories. Nowhere else do two Ray clusters run at once."""

from contextlib import suppress

import psutil

from cluster.common.paths import Paths
from tests.support.idle_connections import assert_it_answers_beside_idle_connections_and_closes_them, slow_requests
from tests.support.server import Server


def serving(model, folder, **options):
    (folder := folder / model).mkdir()
    return Server(
        folder, {"models": [{"name": model, "engine": "simulated", "slots": 2, "context": 100_000}]}, **options
    )


def under_ulimit(flags, server):
    return "bash", "-c", f'ulimit {flags} && exec "$@"', "-", server.command, "up", *server.flags


def ports_of(server):
    ports = set()
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            ports |= {c.laddr.port for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    return ports


def assert_they_are_apart(servers):
    for model, server in servers.items():
        tenant = server.tenant()
        assert {tenant.chat(model).raise_for_status().json()["model"] for _ in range(10)} == {model}
        # Ray carries on without some of its listeners, and only logs that it could not start them.
        logs = (Paths.find(server.state).run / "ray/session_latest/logs").rglob("*.*")
        assert [log.name for log in logs if log.is_file() and b"already in use" in log.read_bytes()] == []
    assert set.intersection(*map(ports_of, servers.values())) == set()


def test_started_together_or_in_turn_each_serves_its_own_and_outlives_the_other(tmp_path):
    with serving("first", tmp_path) as first, serving("second", tmp_path) as second:
        first.launch()
        second.launch(*under_ulimit("-n 1024", second))  # With Ray's own settings, HAProxy would refuse to start.
        assert_they_are_apart({"first": first.wait_until_ready(), "second": second.wait_until_ready()})

        tenant = second.tenant()
        assert (first.stop(), first.processes()) == (0, set())
        tenant.chat("second").raise_for_status()

        # On this address Serve's own proxy stands in for HAProxy. Its limits are tested here to save a start.
        with serving("sim", tmp_path, host="127.0.0.2") as third:
            assert_they_are_apart({"second": second, "sim": third.start(*under_ulimit("-Sn 1024", third))})
            assert (second.stop(), second.processes()) == (0, set())
            with slow_requests(third.tenant()):
                assert_it_answers_beside_idle_connections_and_closes_them(third.url)

"""The tests in this folder share one `slotbook up`, with two simulated GPUs, a provider and a model that does not fit.

Those marked `without_ray` mostly wait for engines or for the clock. They share the same configuration without Ray.
"""

import pytest

from tests.support.fake_provider import FakeProvider
from tests.support.local_http import free_port
from tests.support.server import Server
from tests.support.waiting import until
from tests.support.without_ray import WithoutRay

PRICES = {"input_mtok": "1", "output_mtok": "2", "seat_tok_s_hour": "0.01"}  # 1,000 and 2,000 nanos a token


def simulated(name, gib=2, **keys):
    arguments = {"memory-gib": gib, "step-ms": 5} | keys.pop("engine_args", {})
    return {"name": name, "engine": "simulated", "prices": PRICES, "engine_args": arguments, **keys}


@pytest.fixture(scope="package")
def running_provider():
    provider = FakeProvider()
    yield provider
    provider.close()


@pytest.fixture
def provider(running_provider):
    running_provider.reset()
    return running_provider


@pytest.fixture(scope="package")
def config(running_provider):
    attached = {"url": running_provider.url, "served_name": "theirs", "slots": 2, "api_key_env": "THEIR_KEY"}
    return {
        "prices": {"gpu_hour": "3.60"},
        "capacity": {"gpus_at_once": 1000},
        "gateway": {
            "queue_size": 8,
            "max_body": "64KiB",
            "drain_timeout": "1s",
            "slow_reader_timeout": "2s",
            "background_runs": 3,
            "media_hosts": ["127.0.0.1:9"],
        },
        "models": [
            simulated("sim", slots=2, context=100_000),
            simulated("pair", gpus=2, min_replicas=0),
            simulated("cold", min_replicas=0, idle_timeout="1s"),
            simulated("huge", gib=30),
            simulated("broken", min_replicas=0, engine_args={"no-such-flag": True}),
            {"name": "team/big:1.5", "providers": [attached], "prices": PRICES},
        ],
    }


@pytest.fixture(scope="package")
def on_ray(tmp_path_factory, config):
    env = {"THEIR_KEY": "their-secret", "SLOTBOOK_ADMIN_KEY": "operator-secret"}
    flags = "--simulate", "2", "--tls-port", str(free_port())
    with Server(tmp_path_factory.mktemp("cluster"), config | {"tls": {"host": "127.0.0.1"}}, *flags, env=env) as server:
        yield server.start()
        assert server.stop() == 0
        assert server.processes() == set()
        assert "is whole" in server.cli("ledger", "verify", "--state-dir", server.state)
        assert "Traceback" not in server.output


@pytest.fixture(scope="package")
def without_ray(tmp_path_factory, config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THEIR_KEY", "their-secret")
        with WithoutRay(tmp_path_factory.mktemp("cluster"), config, simulate=2) as server:
            yield server


@pytest.fixture
def server(request):
    """Each test finds the server with no booking and no request under way."""
    cluster = request.getfixturevalue("without_ray" if request.node.get_closest_marker("without_ray") else "on_ray")
    yield cluster
    for booking in cluster.api.get("/api/v1/bookings", params={"limit": 1000, "live": True}).json()["data"]:
        cluster.api.delete(f"/api/v1/bookings/{booking['id']}")
    until(lambda: [(e["state"], e["slots_in_use"]) for e in cluster.engines("sim", None)] == [("ready", 0)])


@pytest.fixture
def tenant(server):
    return server.tenant()

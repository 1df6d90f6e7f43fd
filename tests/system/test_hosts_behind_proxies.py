"""A real `slotbook join` reaches a deployment through each of Serve's proxies, and holds up none of Serve's stops.

Meanwhile a client asks without pause, and gets no answer but Slotbook's while the proxy and the gateway come and go.
"""

import threading
from contextlib import contextmanager, suppress

import httpx
import pytest

from cluster.deploy.proxy_answers import NO_GATEWAY
from cluster.protocol.hosts import HostToken
from loadtest.ray_cluster import Node, RayCluster
from tests.support.joined import Joined, add_host
from tests.support.local_http import free_port
from tests.support.waiting import until
from tests.system.nodes.conftest import SIM, Deployed

CONFIG = {"cluster": {"book_cpus": False}, "models": [SIM | {"min_replicas": 1, "engine_args": "--step-ms 2"}]}
DELETE_GATEWAYS = "import ray; from ray import serve; ray.init('auto'); serve.delete('slotbook', _blocking=False)"


class WithServesDefaults(RayCluster):
    def _environment(self, node):
        return {name: value for name, value in super()._environment(node).items() if not name.startswith("RAY_SERVE_")}


@contextmanager
def refusals_from(url):
    """Gives the set of the statuses and bodies that a client without a key is answered with."""

    def ask():
        with httpx.Client(base_url=url, timeout=2, trust_env=False) as http:
            while not stop.wait(0.05):
                with suppress(httpx.TransportError):
                    seen.add(((answer := http.get("/v1/models")).status_code, answer.text))

    seen, stop = set(), threading.Event()
    (thread := threading.Thread(target=ask)).start()
    try:
        yield seen
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("cluster", [WithServesDefaults, RayCluster], ids=["default", "haproxy"])
def test_a_host_serves_through_the_proxy_and_follows_a_new_gateway(tmp_path, cluster):
    head, env = Node("head", 0, free_port()), {"SLOTBOOK_ADMIN_KEY": "operator-secret"}
    env["RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S"] = "1"
    with (
        cluster(tmp_path, [head], [free_port(), free_port()], env) as ray,
        Joined(tmp_path / "home") as host,
        refusals_from(head.url) as refusals,
    ):
        ray.start(head)
        deployed = Deployed(tmp_path, ray)
        assert "Slotbook is ready" in deployed.deploy(CONFIG)
        token, tenant = add_host(deployed), deployed.tenant(credit="100")
        assert host.join(deployed.url, "--simulate", "1", token=str(HostToken.new("home"))).process.wait(60) == 78

        host.join(deployed.url, "--simulate", "1", token=token)
        until(lambda: deployed.engines("sim"))
        answer = tenant.chat("sim", 500, messages=[{"role": "user", "content": "lengthy " * 30_000}])
        assert answer.json()["usage"]["completion_tokens"] == 500
        assert "home" in answer.headers["x-slotbook-replica"]

        engines, gateways = host.engines(), head.processes("ray::ServeReplica")
        assert "Dialling again" not in host.output.partition("Joined")[2]
        ray.run("python", "-c", DELETE_GATEWAYS)
        host.until_said("Dialling again")
        until(lambda: not head.processes("ray::ServeReplica") & gateways)
        until(lambda: deployed.faults() != "restarting" and tenant.chat("sim").status_code == 200)
        assert host.engines() == engines
        assert "Traceback" not in host.output + ray.output(deployed.job)
    assert (503, NO_GATEWAY) in refusals
    assert [body for _, body in refusals if '"code":' not in body] == []

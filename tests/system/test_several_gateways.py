"""Slots, rate limits and money stay exact on a node with several gateways, also when they are killed or replaced."""

import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil

from cluster.common.paths import Paths
from loadtest.ray_cluster import Node, RayCluster
from tests.support.local_http import free_port
from tests.support.locations import ROOT
from tests.support.next_build import install_next_build
from tests.support.server import HI, Server
from tests.support.waiting import until
from tests.system.nodes.conftest import SIM, Deployed

SLOTS, CLIENTS, SIBLING = 2, 8, "ray::GatewayProcess"
MODEL = SIM | {"min_replicas": 2, "slots": SLOTS, "context": 4096, "engine_args": "--step-ms 10"}


def with_gateways(count):
    return {"models": [MODEL], "gateway": {"per_node": count}}


def chat(tenant, key=None, max_tokens=20):
    """Each request has a connection of its own, so that any gateway may get it."""
    headers = {"connection": "close", "authorization": f"Bearer {key or tenant.key}"}
    body = {"model": "sim", "messages": HI, "max_tokens": max_tokens}
    return tenant.http.post("/v1/chat/completions", json=body, headers=headers)


def cost(usage):
    return 1000 * usage["prompt_tokens"] + 2000 * usage["completion_tokens"]


class Load:
    """Keeps more requests in flight than there are slots, and watches how many each engine has at once."""

    def __init__(self, tenant, run_folder):
        self.tenant, self._sockets = tenant, list((run_folder / "engines").glob("*.sock"))
        self.answers, self.failures, self.most_at_once = [], [], Counter()
        self._stop = threading.Event()

    def __enter__(self):
        self._threads = ThreadPoolExecutor(CLIENTS + 1)
        self._work = [self._threads.submit(work) for work in [self._watch] + [self._send] * CLIENTS]
        return self

    def __exit__(self, *error):
        self._stop.set()
        self._threads.shutdown()
        print(len(self.answers), "answers.", Counter(self.failures), self.most_at_once)
        assert [work.result() for work in self._work]

    def until_all_have_served(self, gateways):
        """Waits for answers through that many gateways, and from both engines."""
        earlier = len(self.answers)

        def count(header):
            return len({answer.headers[f"x-slotbook-{header}"] for answer in self.answers[earlier:]})

        until(lambda: (count("gateway"), count("replica")) == (gateways, 2))

    def require_exact(self, credit_nanos):
        """A request that was cut off may have been charged, but each that was answered is charged exactly once."""
        assert list(self.most_at_once.values()) == [SLOTS, SLOTS]
        answered, cut = [answer.json()["usage"] for answer in self.answers], len(self.failures)
        usage = until(lambda: (found := self.tenant.usage())["requests"] >= len(answered) and found)
        assert usage["requests"] <= len(answered) + cut
        assert 0 <= usage["charged_nanos"] - sum(map(cost, answered)) <= cut * cost(answered[0])
        assert usage["charged_nanos"] == 1000 * usage["input_tokens"] + 2000 * usage["output_tokens"]
        assert usage["balance_nanos"] == credit_nanos - usage["charged_nanos"]

    def _send(self):
        while not self._stop.is_set():
            try:
                self.answers.append(chat(self.tenant).raise_for_status())
            except httpx.HTTPError as error:
                self.failures.append(error.response.text if isinstance(error, httpx.HTTPStatusError) else repr(error))

    def _watch(self):
        engines = [httpx.Client(transport=httpx.HTTPTransport(uds=str(one)), timeout=60) for one in self._sockets]
        while not self._stop.wait(0.1):
            for number, engine in enumerate(engines):
                most = re.search(r"most_requests_at_once (\S+)", engine.get("http://engine/metrics").text)[1]
                self.most_at_once[number] = max(self.most_at_once[number], float(most))
        for engine in engines:
            engine.close()


def require_exact_rate_limits(tenant):
    def statuses(key):
        with ThreadPoolExecutor(24) as pool:
            return Counter(pool.map(lambda _: chat(tenant, key, 1).status_code, range(24)))

    made = tenant.http.post(f"/api/v1/tenants/{tenant.name}/keys", json={"requests_per_minute": 1})
    assert statuses(made.raise_for_status().json()["key"]) == {200: 1, 429: 23}


def spend_all(tenant):
    """Returns what the answers cost that the tenant got before its money ran out."""

    def spend(_):
        spent = 0
        while True:
            with suppress(httpx.TransportError):
                if (answer := chat(tenant, max_tokens=3)).is_success:
                    spent += cost(answer.json()["usage"])
                elif answer.headers.get("x-should-retry") != "true" and answer.status_code < 500:
                    return spent
            time.sleep(0.05)

    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(spend, range(4)))


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_up_with_three_gateways_of_which_the_siblings_and_then_the_first_are_killed(tmp_path):
    with Server(tmp_path, with_gateways(3), "--simulate", "2") as server:
        server.start()
        until(lambda: len(server.engines("sim")) == 2)
        require_exact_rate_limits(server.tenant())
        poor = server.tenant(credit="0.001")

        with Load(server.tenant(credit="10"), Paths.find(server.state).run) as load, ThreadPoolExecutor() as pool:
            load.until_all_have_served(3)
            assert load.failures == []
            metrics = server.api.get("/metrics").text
            assert len(re.findall(rf"(?m)^slotbook_slots\{{.*\}} {SLOTS}\b", metrics)) == 2

            spending = pool.submit(spend_all, poor)
            until(lambda: poor.usage()["requests"])
            kill(siblings := server.processes(SIBLING))
            until(lambda: len(server.processes(SIBLING) - siblings) == 2)
            load.until_all_have_served(3)
            spent = spending.result()

            siblings = server.processes(SIBLING)
            kill([server.actor("ServeReplica")])
            until(lambda: not server.processes(SIBLING) & siblings)
            load.until_all_have_served(3)

        load.require_exact(10**10)
        usage = poor.usage()
        assert 0 <= usage["balance_nanos"] == 10**6 - usage["charged_nanos"] <= 10**6 - spent
        require_exact_rate_limits(server.tenant())
        last = chat(load.tenant).headers["x-request-id"]
        assert all(load.tenant.http.get(f"/api/v1/requests/{last}").is_success for _ in range(6))
        assert server.api.get("/api/v1/faults").json()["data"] == []
        assert server.stop() == 0
        assert not server.processes()


def test_an_upgrade_behind_haproxy_from_two_gateways_to_one(tmp_path):
    """So an engine changes gateways while its slots are full."""
    head, env = Node("head", 2, free_port()), {"SLOTBOOK_ADMIN_KEY": "operator-secret"}
    env["RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S"] = "1"
    install_next_build(environment := tmp_path / "next")
    with RayCluster(tmp_path, [head], [free_port(), free_port()], env) as ray:
        ray.start(head)
        deployed, log = Deployed(tmp_path, ray), tmp_path / "upgrade.log"
        assert "Slotbook is ready" in deployed.deploy(with_gateways(2))
        until(lambda: len(deployed.engines("sim")) == 2)

        with Load(deployed.tenant(credit="10"), ray.paths(head).run) as load:
            load.until_all_have_served(2)
            file = ray.config_file("next", with_gateways(1))
            ray.spawn("upgrade", "env", f"SLOTBOOK_ENV={environment}", ROOT / "configs/keep-driver.sh", file)
            until(lambda: any(word in log.read_text() for word in ("Slotbook is ready", "Error", "failed")), 400)
            assert re.search("(?s)Upgrading from.*Slotbook is ready", log.read_text())
            until(lambda: not head.processes(SIBLING))
            load.until_all_have_served(1)

        assert load.failures == []
        load.require_exact(10**10)
        assert deployed.faults() == ""

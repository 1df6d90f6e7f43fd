"""A host behind a real NAT router joins a real `slotbook up` over TLS, and serves a booking with real llama.cpp.

The cluster, the router and the host each have a network namespace, and none has a route out. So the test runs this
module as a program inside the first, where a stand-in for the hub serves the real model's files.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from cluster.common.paths import Paths
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.models.store import ModelStore
from cluster.protocol.models import ignore_progress
from loadtest.chaos import network
from tests.support.fake_hub import FakeHub
from tests.support.joined import Joined, add_host
from tests.support.locations import ROOT
from tests.support.server import Server
from tests.support.smol import ANSWER, ANSWER_TOKENS, QUESTION, SMOL
from tests.support.waiting import until

CLUSTER, ROUTER, GATEWAY, HOME = "10.77.2.1", "10.77.2.2", "192.168.77.1", "192.168.77.2"
TLS_PORT = 8443
RULES = """
table ip router {
    chain out { type nat hook postrouting priority srcnat; oifname "wan" masquerade; }
    chain through { type filter hook forward priority filter; iifname "wan" ct state new reject; }
}
"""


def test_a_host_behind_nat_serves_a_booking_with_llama_cpp(tmp_path, llama_server):
    try:
        network.require_support()
    except SystemExit as reason:
        pytest.skip(str(reason))
    store = ModelStore(Paths.find().models, CacheConfig())
    weights = store.fetch(ModelConfig(name="m", source=SMOL), ignore_progress, as_gguf=False)
    inside = [sys.executable, "-m", "tests.system.test_behind_nat", tmp_path, weights.folder, llama_server]
    subprocess.run(network.isolated(inside), cwd=ROOT, check=True)


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def namespace():
    """Returns the id of a process that keeps a new network namespace, and the command that enters that."""
    pid = subprocess.Popen(["unshare", "--net", "sleep", "infinity"]).pid
    until(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
    return str(pid), ("nsenter", f"--target={pid}", "--net")


def wire():
    """Returns the commands that enter the router and the host."""
    assert os.getppid() == 1 and not run("ip", "-brief", "link", "show", "up"), "This is no new namespace."
    (router_pid, router), (home_pid, home) = namespace(), namespace()
    run("ip", "link", "add", "world", "type", "veth", "peer", "name", "wan", "netns", router_pid)
    run(*router, "ip", "link", "add", "lan", "type", "veth", "peer", "name", "eth0", "netns", home_pid)
    links = [((), "world", CLUSTER), (router, "wan", ROUTER), (router, "lan", GATEWAY), (home, "eth0", HOME)]
    for enter, link, address in links:
        run(*enter, "ip", "address", "add", f"{address}/24", "dev", link)
        run(*enter, "ip", "link", "set", link, "up")
        run(*enter, "ip", "link", "set", "lo", "up")
    run(*home, "ip", "route", "add", "default", "via", GATEWAY)
    forward(router, True)
    run(*router, "nft", "-f", "-", input=RULES)
    return router, home


def forward(router, is_on):
    run(*router, "sh", "-c", f"echo {int(is_on)} > /proc/sys/net/ipv4/ip_forward")


def require_no_way_in(router, home):
    """Even a port that the host opens on purpose, and that its own network reaches, is closed to the cluster."""
    listen = f"import socket, time; s = socket.create_server(('{HOME}', 9000)); print(flush=True); time.sleep(600)"
    listener = subprocess.Popen([*home, sys.executable, "-Sc", listen], stdout=subprocess.PIPE)
    listener.stdout.readline()
    run(*router, sys.executable, "-Sc", f"import socket; socket.create_connection(('{HOME}', 9000))")
    run("ip", "route", "add", HOME, "via", ROUTER)
    for address in (HOME, ROUTER):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((address, 9000), timeout=30)


class PublicHub(FakeHub):
    address = CLUSTER


def inside(folder, weights, llama_server):
    router, home = wire()
    (hub := PublicHub()).publish(SMOL, {path.name: path.read_bytes() for path in weights.iterdir() if path.is_file()})
    env = {"HF_ENDPOINT": hub.url, "NO_PROXY": "*", "no_proxy": "*"}
    config = {"prices": {"gpu_hour": "3.60"}, "models": [{"name": "smol", "source": SMOL, "min_replicas": 0}]}
    server_env = env | {"SLOTBOOK_CACHE_DIR": str(folder / "cache")}
    host_env = env | {"PATH": f"{llama_server.parent}:{os.environ['PATH']}", "HF_TOKEN": "hf_owners"}
    with (
        Server(folder, config, "--tls-port", str(TLS_PORT), env=server_env) as server,
        Joined(folder / "home", **host_env) as host,
    ):
        server.start()
        (head,) = server.api.get("/api/v1/nodes").json()["data"]
        server.cli("drain", head["name"])
        tenant = server.tenant()
        server.cli("tenant", "set", tenant.name, "untrusted_hosts=true")
        host.join(f"{CLUSTER}:{TLS_PORT}", token=add_host(server, trusted=False), enter=home).until_said("Joined https")

        until(lambda: tenant.http.post("/api/v1/quotes", json={"model": "smol", "duration": "30m"}).is_success)
        booking = tenant.book("smol")
        assert booking["devices"] == ["cpu-home"]

        def ask():
            question = [{"role": "user", "content": QUESTION}]
            return tenant.chat("smol", ANSWER_TOKENS, messages=question, temperature=0)

        assert ask().json()["choices"][0]["message"]["content"] == ANSWER
        (engine,) = host.engines()
        assert not server.processes("llama-server")
        assert ("model.safetensors", 0) in hub.downloads and "Bearer hf_owners" not in hub.authorizations
        assert run(*home, "ss", "--listening", "--tcp", "--udp", "--no-header") == ""
        assert {c.raddr.ip for c in psutil.net_connections() if c.raddr and c.laddr.port == TLS_PORT} == {ROUTER}

        forward(router, False)
        host.until_said("Dialling again")
        forward(router, True)
        assert (
            until(lambda: (answer := ask()).is_success and answer).json()["choices"][0]["message"]["content"] == ANSWER
        )
        assert host.engines() == {engine}
        assert tenant.booking_in("active", booking)["devices"] == ["cpu-home"]
        require_no_way_in(router, home)


if __name__ == "__main__":
    inside(*map(Path, sys.argv[1:]))
